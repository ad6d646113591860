"""NVIDIA's compilers when their releases do not match each other, the GPU or an earlier run."""

import re
import tomllib
from pathlib import Path

import pytest

from support.devices import require_cuda_compiler

# The releases of nvJitLink or NVRTC that the builds of torch 2.6 to 2.16 pin.
TORCHS_PINS = {"cu12": ["12.4.127", "12.6.85", "12.8.93"], "cu13": ["13.0.88", "13.2.86"]}


@pytest.fixture
def compiler():
    require_cuda_compiler()
    from fusestep.kernels.backends.cuda import compiler

    yield compiler
    compiler.toolchain.cache_clear()
    compiler._target_for.cache_clear()


def compile_empty(compiler, capability, cacheable=False):
    from numba import cuda

    def empty():
        pass

    return compiler.compile_ptx(lambda: cuda.jit(empty), (), capability, "empty", cacheable=cacheable)


def test_another_release_of_nvvm_does_not_get_the_cached_kernel(compiler, monkeypatch):
    from numba.cuda.cudadrv.nvvm import CompilationUnit

    def compile_as_newer(unit):
        return re.sub(rb"release [\d.]+, V[\d.]+", b"release 99.0, V99.0.1", original(unit))

    before = compile_empty(compiler, (8, 0), cacheable=True)
    original = CompilationUnit.compile
    with monkeypatch.context() as patch:
        patch.setattr(CompilationUnit, "compile", compile_as_newer)
        compiler.toolchain.cache_clear()
        assert "release 99.0" in compile_empty(compiler, (8, 0), cacheable=True)
    compiler.toolchain.cache_clear()
    monkeypatch.setattr("numba.cuda.compile_ptx", None)
    assert compile_empty(compiler, (8, 0), cacheable=True) == before and "release 99.0" not in before


def test_a_gpu_that_nvrtc_knows_and_nvvm_does_not(compiler, monkeypatch):
    monkeypatch.setattr("numba.cuda.cudadrv.nvrtc.get_supported_ccs", lambda: [(8, 0), (9, 0), (99, 0)])
    compiler.toolchain.cache_clear()
    compiler._target_for.cache_clear()
    assert ".target sm_90" in compile_empty(compiler, (99, 0))
    with pytest.raises(ValueError, match="compute capability 7.5.*`cu12` extra"):
        compile_empty(compiler, (7, 5))


def test_an_nvjitlink_that_is_too_old_is_explained(compiler):
    from fusestep.kernels.backends.cuda.driver import assemble

    ptx = compile_empty(compiler, (8, 0))
    assert assemble(ptx, (8, 0)).startswith(b"\x7fELF")
    with pytest.raises(RuntimeError, match=r"too old for .* NVVM 1\d\.\d.*`cu13` extra.*version 1.*99\.0"):
        assemble(re.sub(r"\.version \S+", ".version 99.0", ptx), (8, 0))
    with pytest.raises(RuntimeError, match="update the driver"):
        assemble(ptx, (99, 0))


@pytest.mark.parametrize(("extra", "nvvm"), [("cu12", "nvidia-cuda-nvcc-cu12"), ("cu13", "nvidia-nvvm")])
def test_an_extra_admits_torchs_pins_and_no_nvvm_newer_than_them(extra, nvvm):
    from packaging.requirements import Requirement

    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    allowed = {
        line.name: line.specifier for line in map(Requirement, project["optional-dependencies"][extra])
    }
    releases = [f"{extra[2:]}.{minor}.1" for minor in range(20)]
    (nvvm_release,) = allowed[nvvm].filter(releases)
    for name in ("nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-nvjitlink"):
        specifier = allowed[name + "-cu12" * (extra == "cu12")]
        assert all(pin in specifier for pin in TORCHS_PINS[extra])
        assert next(specifier.filter(releases)) == nvvm_release
