"""`bounds` clamp the new weight."""

import numpy as np
import pytest
from numba import njit

from fusestep import kernels, optim
from support import reference
from support.algorithms import cases


@pytest.mark.parametrize("bounds", [(-0.5, 0.25), (0, None), [None, 0], np.array([0.5, 0.5])], ids=str)
def test_each_step_is_clamped_and_the_state_is_not(device, rng, bounds):
    algorithm, options = cases()["adamw"]
    opt, expected, state = optim.AdamW(**options, bounds=bounds), rng.normal(size=99), {}
    param = device.put(expected)
    for step in range(1, 4):
        opt.step(param, device.put(grad := rng.normal(size=99)))
        expected, state = algorithm.reference_step(expected, grad, state, step, **options)
        expected = np.clip(expected, *bounds)
    np.testing.assert_allclose(device.get(param), expected, rtol=0, atol=1e-14)
    np.testing.assert_allclose(device.get(opt.state["0"]["exp_avg"]), state["exp_avg"], rtol=0, atol=1e-14)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "compensated"])
@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_a_weight_stops_at_the_bound_as_its_dtype_has_it(device, dtype, rounding):
    param, grad = device.full(200, 0.2, dtype), device.array([1, -1] * 100)
    optim.SGD(1, bounds=(0.1, 0.3), rounding=rounding).step(param, grad)
    np.testing.assert_array_equal(device.get(param), np.array([0.1, 0.3] * 100).astype(dtype))


def test_a_bound_hides_no_nan(device):
    param = device.full(2, 0)
    optim.SGD(1, bounds=(-1, 1)).step(param, device.array([np.nan, np.inf]))
    np.testing.assert_array_equal(device.get(param), [np.nan, -1])


def test_in_groups_and_kernel_functions(device):
    params, grads = ([device.full(1, value) for _ in range(3)] for value in (0, 9))
    optim.SGD(1, bounds=(-1, 1), groups={"1": {"bounds": None}, "2": {"bounds": [-2, 2]}}).step(params, grads)
    assert [device.read(param)[0] for param in params] == [-1, -9, -2]
    for low in (-10, -12.5):
        kernels.sgd(params, grads, lr=1, bounds=(low, None))
        assert min(device.read(param)[0] for param in params) == low


def test_in_a_users_own_kernel():
    coefficients, update = kernels.scalar(kernels.sgd, "float64")
    step = njit(lambda c: update(0.0, 9.0, (), c)[0])
    assert (step(coefficients(lr=1, bounds=(-2, 2))), step(coefficients(lr=1))) == (-2, -9)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((1, 0), "low at most high"),
        ((np.nan, 1), "low at most high"),
        (1, "None for an open end"),
        ("01", "low"),
    ],
)
def test_bounds_that_have_no_meaning(bounds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optim.SGD(bounds=bounds)
    with pytest.raises((TypeError, ValueError), match=message):
        kernels.sgd(np.ones(2), np.ones(2), bounds=bounds)


def test_bounds_hold_for_the_schedule_free_average(device):
    param, opt, goal = (
        device.full(3, 0.3),
        optim.ScheduleFreeAdamW(0.01, bounds=(0, 1)),
        np.array([-1, 2, 0.5]),
    )
    for _ in range(1000 if device.is_gpu else 5000):
        opt.step(param, device.array(device.read(param) - goal))
    with opt.averaged(param):
        np.testing.assert_allclose(device.read(param), [0, 1, 0.5], atol=0.04 if device.is_gpu else 0.01)
