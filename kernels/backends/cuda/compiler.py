"""Compiles Python to PTX with numba-cuda, through the disk cache. This needs no GPU and no driver."""

import contextlib
import importlib.metadata
import os
from collections.abc import Callable, Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from ...compiler import cache as disk
from ...compiler.compiling import NO_SUBJECT, Subject, compiling, kernel_name, logged

BLOCK = 256  # threads in a block
Capability = tuple[int, int]
_EMPTY_MODULE = """
target triple = "nvptx64-nvidia-cuda"
target datalayout = "{layout}"
!nvvmir.version = !{{!0}}
!0 = !{{i32 {major}, i32 {minor}}}
"""


@cache
def toolchain() -> tuple[Any, ...]:
    """Return the compilers' versions and targets. Raise ImportError or ValueError if they cannot be used."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0":
        raise ValueError("Numba's CUDA simulator cannot run these kernels; unset NUMBA_ENABLE_CUDASIM")
    version = importlib.metadata.version("numba-cuda")  # Without it, `numba.cuda` is a deprecated target.
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs this, and NumPy 2.5 lacks it.
    from numba.cuda.cudadrv import nvrtc

    try:
        return version, _nvvm_release(), nvrtc.get_supported_ccs()
    except Exception as error:
        raise ValueError(
            "CUDA kernels need NVVM and NVRTC: install the CUDA toolkit, or fusestep's `cu12` or `cu13` "
            f"extra to match your driver ({error})"
        ) from None


def _nvvm_release() -> str:
    """Return the header that NVVM puts on its PTX. It names the release, which `get_version` does not."""
    from numba.cuda.cudadrv import nvvm

    library = nvvm.NVVM()
    major, minor, *_ = library.get_ir_version()
    unit = nvvm.CompilationUnit({})
    unit.add_module(_EMPTY_MODULE.format(layout=library.data_layout, major=major, minor=minor).encode())
    header: bytes = unit.compile()
    return header.rstrip(b"\0").decode()


@cache
def _target_for(capability: Capability) -> Capability:
    """Return the newest architecture that both compilers know and that the GPU can run.

    NVVM may be older than NVRTC and the GPU. The driver compiles an older architecture's PTX for a newer one.
    """
    from numba.cuda.cudadrv import nvvm

    for target in sorted(toolchain()[-1], reverse=True):
        if target <= capability and nvvm.NVVM().check_options(["-arch=compute_{}{}".format(*target)]):
            return cast(Capability, target)
    raise ValueError(
        "the installed CUDA compilers do not support a GPU of compute capability {}.{}; "
        "those of fusestep's `cu12` extra go back to 5.0".format(*capability)
    )


@contextlib.contextmanager
def _aimed_at(capability: Capability) -> Iterator[None]:
    """Make nested functions compile for `capability`. numba-cuda would use the current GPU's, if any."""
    from numba.cuda import dispatcher

    original = dispatcher.get_current_device
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    try:
        yield
    finally:
        dispatcher.get_current_device = original


def compile_ptx(
    build: Callable[[], Any],
    arguments: tuple[Any, ...],
    capability: Capability,
    *identity: object,
    cacheable: bool = True,
    blocks: int = 4,
    subject: Subject = NO_SUBJECT,
) -> str:
    """Return the PTX of the `@cuda.jit` kernel that `build()` returns.

    `identity`, `subject` and fusestep's source must fully describe the kernel. `blocks` should fit on a
    multiprocessor together. Without that bound, ptxas spills registers to fit in one more block.
    """
    key = disk.key("ptx", identity, subject.identity, capability, toolchain())
    cacheable = cacheable and subject.is_cacheable
    if cacheable and (saved := disk.load(key)):
        return saved.decode()
    target = _target_for(capability)
    from numba import cuda

    with compiling(), _aimed_at(target), logged(kernel_name("CUDA", identity, subject)):
        ptx: str
        ptx, _ = cuda.compile_ptx(build().py_func, arguments, cc=target, launch_bounds=(BLOCK, blocks))
    if cacheable:
        disk.save(key, ptx.encode())
    return ptx
