"""Muon when its library rounds the inputs of float32 products, as with TF32.

The settings are real torch's. The products run on the CPU, on inputs that are rounded as the setting allows.
"""

import sys
import types

import numpy as np
import pytest

from fusestep.kernels.algorithms import newton_schulz
from fusestep.kernels.arrays.products import CupyProducts, TorchProducts
from fusestep.kernels.formats.layout import CPU, DEFAULT_STREAM
from support import libraries
from support.libraries import BFLOAT16_BITS, TF32_BITS
from support.processes import run

GPU = 0
TRIPLES = newton_schulz.POLAR_EXPRESS[:5]
ERRORS = {None: 1e-3, TF32_BITS: 0.01, BFLOAT16_BITS: 0.08}
VARIABLES = ("NVIDIA_TF32_OVERRIDE", "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def torch(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(TorchProducts, "_new_bytes", lambda _, size: torch.empty(size, dtype=torch.uint8))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: types.SimpleNamespace(cuda_stream=0))
    yield torch
    torch.set_float32_matmul_precision("highest")
    if hasattr(torch.backends, "fp32_precision"):
        backends = torch.backends
        for level in (
            backends,
            backends.cudnn,
            backends.cuda.matmul,
            backends.mkldnn,
            backends.mkldnn.matmul,
        ):
            level.fp32_precision = "none"


def check(monkeypatch, products, bits, put=np.asarray, dtype="float32"):
    """Assert that the result is as good as `bits` allow, and that full precision keeps the shortcut."""
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(side, 128)))[0] for side in (128, 256))
    values = 1 / np.arange(1, 129)
    values /= np.linalg.norm(values)
    matrices = put((left * values @ right.T).astype(dtype)[None])
    for a, b, c in TRIPLES:
        values = a * values + b * values**3 + c * values**5
    shapes = []

    def matmul(first, second, out):
        shapes.append(second.shape[1:])
        np.matmul(*(libraries.shortened(np.asarray(side), bits) for side in (first, second)), np.asarray(out))
        return out

    monkeypatch.setattr(products.library, "matmul", matmul)
    products.reserve(0, 8 * newton_schulz.spare_size(*matrices.shape))
    found = np.asarray(newton_schulz.iterate(products, matrices, TRIPLES, dtype))[0]
    assert np.linalg.norm(found - left * values @ right.T) / np.linalg.norm(values) < ERRORS[bits]
    if bits is None:
        assert shapes.count((128, 256)) < len(TRIPLES)


@pytest.mark.parametrize(
    ("setting", "device", "bits"),
    [
        ("pass", GPU, None),
        ("pass", CPU, None),
        ("torch.set_float32_matmul_precision('high')", GPU, TF32_BITS),
        ("torch.set_float32_matmul_precision('high')", CPU, TF32_BITS),
        ("torch.set_float32_matmul_precision('medium')", GPU, TF32_BITS),
        ("torch.set_float32_matmul_precision('medium')", CPU, BFLOAT16_BITS),
        ("torch.backends.cuda.matmul.allow_tf32 = True", GPU, TF32_BITS),
        ("torch.backends.fp32_precision = 'tf32'", GPU, TF32_BITS),
        ("torch.backends.fp32_precision = 'bf16'", CPU, BFLOAT16_BITS),
        ("torch.backends.fp32_precision = 'ieee'", GPU, None),
        ("torch.backends.cudnn.fp32_precision = 'tf32'", GPU, TF32_BITS),  # It is all of CUDA's setting.
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", GPU, TF32_BITS),
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", CPU, None),
        ("torch.backends.mkldnn.fp32_precision = 'bf16'", CPU, BFLOAT16_BITS),
        ("torch.backends.mkldnn.matmul.fp32_precision = 'bf16'", CPU, BFLOAT16_BITS),
        ("torch.backends.mkldnn.matmul.fp32_precision = 'tf32'", CPU, TF32_BITS),
        ("torch.backends.mkldnn.matmul.fp32_precision = 'bf16'", GPU, None),
        ("setenv('NVIDIA_TF32_OVERRIDE', '1')", GPU, TF32_BITS),
        ("setenv('NVIDIA_TF32_OVERRIDE', '0')", GPU, None),
        ("setenv('ONEDNN_DEFAULT_FPMATH_MODE', 'any')", CPU, BFLOAT16_BITS),
        ("setenv('DNNL_DEFAULT_FPMATH_MODE', 'BF16')", CPU, BFLOAT16_BITS),
        ("setenv('DNNL_DEFAULT_FPMATH_MODE', 'strict')", CPU, None),
    ],
)
def test_each_of_torchs_settings(torch, monkeypatch, setting, device, bits):
    if "fp32_precision" in setting and not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("needs torch 2.9")
    exec(setting, {"torch": torch, "setenv": monkeypatch.setenv})
    check(monkeypatch, TorchProducts(device, DEFAULT_STREAM), bits, torch.from_numpy)


def test_float64_keeps_the_shortcut(torch, monkeypatch):
    torch.set_float32_matmul_precision("high")
    check(monkeypatch, TorchProducts(GPU, DEFAULT_STREAM), None, torch.from_numpy, "float64")


@pytest.mark.parametrize("device", [CPU, GPU])
@pytest.mark.parametrize(("precision", "bits"), [("highest", None), ("medium", BFLOAT16_BITS)])
def test_a_torch_with_only_the_older_setting(torch, monkeypatch, device, precision, bits):
    torch.set_float32_matmul_precision(precision)
    older = types.SimpleNamespace(mkldnn=object(), cuda=types.SimpleNamespace(matmul=object()))
    with monkeypatch.context() as patch:
        patch.setattr(torch, "backends", older)
        check(patch, TorchProducts(device, DEFAULT_STREAM), bits, torch.from_numpy)


@pytest.mark.integration
def test_the_variable_that_torch_reads_as_it_starts(torch, monkeypatch):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    imports = "import torch; from fusestep.kernels.arrays.products import TorchProducts"
    run(sys.executable, "-c", f"{imports}; assert TorchProducts(0, 1).shortens_float32()")


@pytest.mark.parametrize(
    ("settings", "forces", "bits"),
    [
        ({}, "0", None),
        ({}, "1", TF32_BITS),
        ({"compute_type": 7}, "0", TF32_BITS),  # as with CUPY_TF32=1
        ({"compute_type": 6}, "0", BFLOAT16_BITS),
        ({"math_mode": 3}, "0", TF32_BITS),
    ],
)
def test_each_of_cupys_settings(monkeypatch, settings, forces, bits):
    libraries.cupy(monkeypatch, **settings)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", forces)
    check(monkeypatch, CupyProducts(GPU, DEFAULT_STREAM), bits)


def test_a_cupy_that_does_not_tell_its_setting(monkeypatch):
    del libraries.cupy(monkeypatch)._core
    check(monkeypatch, CupyProducts(GPU, DEFAULT_STREAM), TF32_BITS)
