"""Real torch, CuPy and Numba arrays on a real GPU, with work pending on a stream of their own."""

import numpy as np
import pytest

from fusestep import optim
from support.devices import real_gpu

pytestmark = pytest.mark.gpu
SIZE, STEPS = 1 << 24, 20
EXPECTED = -sum(range(STEPS))


@pytest.fixture
def opt():
    real_gpu()
    return optim.SGD(1, skip_nonfinite=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch(opt, dtype):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        param = torch.nn.Parameter(torch.zeros(SIZE, dtype=getattr(torch, dtype), device="cuda"))
        for step in range(STEPS):
            opt.step(param, torch.full_like(param, step))
        assert (param == EXPECTED).all()


def test_cupy(opt):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        param = cupy.zeros(SIZE, "f4")
        for step in range(STEPS):
            opt.step(param, cupy.full(SIZE, step, "f4"))
        assert (param == EXPECTED).all()


def test_numba(opt):
    from numba import cuda

    stream = cuda.stream()
    param = cuda.to_device(np.zeros(SIZE, "f4"), stream)
    for step in range(STEPS):
        opt.step(param, cuda.to_device(np.full(SIZE, step, "f4"), stream))
    result = param.copy_to_host(stream=stream)
    stream.synchronize()
    assert (result == EXPECTED).all()
