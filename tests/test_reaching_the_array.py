"""A step reaches the user's own array, and has done so before its owner reads it."""

import numpy as np
import pytest
from numba import njit
from numpy.lib.stride_tricks import as_strided
from test_cuda_interop import CudaDlpack

from fusestep import kernels, optim
from support.devices import Gpu, GpuArray


@njit
def jit_sgd(param, grad):
    kernels.jit.sgd(param, grad, lr=1.0)


def test_compiled_code_refuses_strided_views_that_meet():
    values = np.arange(12, dtype="f4")
    with pytest.raises(ValueError, match="must not share memory"):
        jit_sgd(values[2::2], values[:-2:2])
    assert values.tolist() == list(range(12))
    jit_sgd(values[1::2], values[::2])
    assert values[1::2].tolist() == [1] * 6


def test_compiled_code_tests_overlap_exactly(rng):
    arena, outcomes = np.zeros(400, "f4"), set()
    for _ in range(2000):
        shape = rng.integers(2, 5, 2)
        starts, strides = rng.integers(180, 220, 2), rng.integers(-14, 15, (2, 2))
        param, grad = (as_strided(arena[at:], shape, 4 * by) for at, by in zip(starts, strides, strict=True))
        if param.flags.forc or grad.flags.forc:  # Each would be another compilation.
            continue
        written, read = (starts[k] + strides[k] @ np.indices(shape).reshape(2, -1) for k in range(2))
        is_wrong = len(set(written)) < param.size or bool(set(written) & set(read))
        outcomes.add(is_wrong)
        if is_wrong:
            with pytest.raises(ValueError, match="share memory"):
                jit_sgd(param, grad)
        else:
            jit_sgd(param, grad)
    assert outcomes == {False, True}


class ExportsCopies:
    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, stream=None):
        return np.ones(3).__dlpack__()


@pytest.mark.parametrize("step", [optim.SGD(1).step, lambda *arrays: kernels.sgd(*arrays, lr=1)])
def test_an_old_export_of_a_copy_is_only_a_gradient(step):
    with pytest.raises(ValueError, match="exports only a copy"):
        step(ExportsCopies(), np.ones(3))
    step(param := np.ones(3), ExportsCopies())
    assert not param.any()


class LikeNumbas(GpuArray):
    __cuda_ndarray__ = True


def unnamed(array):
    array.stream = None
    return array


HIDDEN = {
    "dlpack": CudaDlpack,
    "interface": unnamed,
    "view": lambda array: kernels.view(unnamed(array), "float32"),
    "address": lambda array: kernels.view(array.start, "float32", 5, device=0),
}


def waits(driver, step, *arrays, **options):
    for _ in range(2):
        step(*arrays, **options)
    driver.calls.clear()
    step(*arrays, **options)
    return driver.waits


@pytest.mark.parametrize("kind", HIDDEN)
def test_the_host_waits_if_a_written_array_names_no_stream(driver, kind):
    named, other = Gpu().full(5, 1), Gpu().full(5, 1)
    hidden = HIDDEN[kind](other)
    for step in (kernels.sgd, optim.SGD(0.5).step):
        assert waits(driver, step, hidden, named) == 1
        assert waits(driver, step, named, hidden, zero_grads=True) == 1
        assert waits(driver, step, named, hidden) == waits(driver, step, hidden, named, stream=1) == 0


def test_numbas_none_is_the_default_stream(driver):
    param = LikeNumbas(np.ones(5, "f4"), stream=None)
    assert waits(driver, kernels.sgd, param, grad := Gpu().full(5, 1)) == 0
    assert waits(driver, optim.SGD().step, param, grad) == 0
