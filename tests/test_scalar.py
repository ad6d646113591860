"""The rules by value, inside users' own kernels."""

import inspect

import numba
import numpy as np
import pytest

from fusestep import kernels
from support import devices
from support.adabelief import adabelief
from support.algorithms import carried_for, every_algorithm, where

COMMON = {"step": 7, "lr": 0.1, "weight_decay": 0.1, "maximize": True, "grad_scale": 2, "clip_value": 1.5}
# A row's last option set is the one with the most slots.
OPTIONS = {row.kernel: row.keywords([*row.cases.values()][-1]) for row in where(takes_sums=False)}


def slots_of(kernel):
    return [name for name, p in inspect.signature(kernel).parameters.items() if p.kind is not p.KEYWORD_ONLY][
        2:
    ]


@pytest.mark.parametrize("kernel", [*OPTIONS, adabelief], ids=lambda kernel: kernel.__name__)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_in_njit_it_gives_the_kernel_functions_bits(rng, kernel, dtype):
    slots, options = slots_of(kernel), OPTIONS.get(kernel, {}) | COMMON
    coefficients, update = kernels.scalar(kernel, dtype, slots=slots)
    one = numba.njit(lambda param, grad, state, c: update(param, grad, state, c))
    buffers = rng.uniform(0.1, 1, (2 + len(slots), 9)).astype(dtype)
    found = [
        one(p, g, tuple(state), coefficients(**options, **carried_for(kernel))) for p, g, *state in buffers.T
    ]
    kernel(*buffers, **options, **carried_for(kernel))
    assert [[p, *state] for p, state in found] == np.delete(buffers, 1, 0).T.tolist()


def test_without_state_and_with_a_gradient_whose_square_overflows():
    coefficients, update = kernels.scalar(kernels.sgd)
    assert numba.njit(lambda c: update(1, 2.0, (), c))(coefficients(lr=0.25)) == (0.5, ())
    coefficients, adam = kernels.scalar(kernels.adam)
    assert np.isfinite(numba.njit(lambda c: adam(0, 1e30, (0, 0), c))(coefficients(step=1))[1]).all()


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: kernels.scalar(len), "made by kernels.algorithm"),
        (lambda: kernels.scalar(kernels.adam, "int8"), "dtype must be one of"),
        (lambda: kernels.scalar(kernels.adam, slots=["velocity"]), "no slot 'velocity'"),
        (lambda: kernels.scalar(kernels.adam)[0](lr=1), "missing.*'step'"),
        (lambda: kernels.scalar(kernels.adam)[0](step=1, beta=1), "unexpected.*'beta'"),
        (lambda: kernels.scalar(kernels.adam)[0](step=1, lr=-1), "lr must be finite"),
        (lambda: kernels.scalar(kernels.adagrad)[0](lr_decay=1), "needs step="),
        (lambda: kernels.scalar(kernels.sgd)[0](momentum=0.5), r"slots=\['momentum_buffer'\]"),
    ],
)
def test_mistakes_are_named(mistake, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mistake()


def test_other_state_or_coefficients_are_refused():
    coefficients, update = kernels.scalar(kernels.adam)
    with pytest.raises(numba.TypingError, match="tuple of 2 values"):
        numba.njit(lambda c: update(1.0, 1.0, (1.0,), c))(coefficients(step=1))
    with pytest.raises(numba.TypingError, match="own `coefficients`"):
        numba.njit(lambda c: update(1.0, 1.0, (1.0, 1.0), c))(kernels.scalar(kernels.adam, "f8")[0](step=1))


def test_the_examples_kernel_has_no_float64_and_matches_the_kernel_function(driver, monkeypatch, rng):
    from fusestep.bench.cuda_scalar import Launcher
    from fusestep.bench.inspection import examine
    from fusestep.kernels.backends.cuda import compiler
    from support.processes import ROOT

    monkeypatch.syspath_prepend(ROOT / "examples")
    import fused_backward_cuda as example

    gpu, (images, errors) = devices.Gpu(), (rng.normal(size=(5, n)).astype("f4") for n in (64, 10))
    start, c = rng.uniform(0.1, 1, (3, 640)).astype("f4"), example.coefficients(step=3, lr=0.1)
    kinds = tuple(map(numba.typeof, (*start, images, errors, c)))
    ptx = compiler.compile_ptx(lambda: example.backward_and_step, kinds, (9, 0), cacheable=False)
    assert examine(ptx, "sm_90")["f64_ops"] == 0

    arrays, arguments = [*map(gpu.put, (*start, images, errors))], []
    for array in arrays:  # As Numba passes them.
        arguments += [0, 0, int(np.prod(array.shape)), 4, array.start, *array.shape, *array.strides]
    device = arrays[0].device
    with device.current():
        Launcher()(device.function(ptx), 3, arguments + np.array(c).view("u4").tolist())
    kernels.adamw(start[0], (images.T @ errors).ravel(), *start[1:], step=3, lr=0.1)
    np.testing.assert_allclose([*map(gpu.get, arrays[:3])], start, rtol=1e-5, atol=1e-6)


@every_algorithm(takes_sums=True)
def test_a_rule_that_takes_sums_is_refused(algorithm):
    with pytest.raises(TypeError, match=f"{algorithm.kernel.__name__} takes sums over a whole tensor"):
        kernels.scalar(algorithm.kernel)
