"""What is particular to one algorithm's formula, mostly with values worked out by hand."""

import math

import numpy as np
import pytest

from fusestep import kernels, optim
from support.algorithms import ALGORITHMS


@pytest.mark.parametrize("step", [40, 70, 5000])
@pytest.mark.parametrize("momentum_decay", [0.004, 30.0])
def test_nadam_late_in_a_run(device, step, momentum_decay):
    options = {"lr": 0.1, "betas": (0.99, 0.999), "eps": 1e-8, "momentum_decay": momentum_decay}
    buffers = [device.full(1, value, "f8") for value in (1, 2, 3, 4)]
    kernels.nadam(*buffers, step=step, **options)
    expected, _ = ALGORITHMS["NAdam"].reference_step(
        1.0, 2.0, {"exp_avg": 3.0, "exp_avg_sq": 4.0}, step, **options
    )
    np.testing.assert_allclose(device.get(buffers[0]), expected, rtol=1e-12)


@pytest.mark.parametrize(("eps", "eps_root", "expected"), [(1, 0, -0.759747), (0, 1, -0.953463)])
def test_rmsprop_eps_placement(device, eps, eps_root, expected):
    param = device.full(1, 0)
    optim.RMSprop(1, alpha=0.9, eps=eps, eps_root=eps_root).step(param, device.full(1, 1))
    assert device.get(param)[0] == pytest.approx(expected, abs=1e-6)


def test_adabound_bounds_follow_the_rate(device):
    param = device.full(1, 0)
    optim.AdaBound(1e-4, base_lr=1e-3).step(param, device.full(1, 1000))
    assert device.get(param)[0] == pytest.approx(-9.99e-4, rel=1e-4)


def test_centered_variance_is_clamped(device):
    param = device.full(64, 0)
    step = optim.RMSprop(alpha=0.9, centered=True).bind(param, device.array(np.linspace(0.1, 10, 64)))
    for _ in range(3000):
        step()
    assert np.isfinite(device.get(param)).all()


def test_lion_stands_still_without_a_gradient(device):
    param = device.full(9, 1)
    optim.Lion().step(param, device.full(9, 0))
    assert (device.get(param) == 1).all()


@pytest.mark.parametrize(
    ("start", "grad", "expected"),
    [([0, 0], 1, [-0.1, -0.1]), ([3, 4], 0, [3, 4]), ([3, 4], 1, [2.6464, 3.6464])],
)
def test_lambs_ratio(device, start, grad, expected):
    optim.LAMB(0.1).step(param := device.array(start), device.full(2, grad))
    np.testing.assert_allclose(device.get(param), expected, atol=1e-4)


def test_adafactor_with_a_row_of_zeros(device):
    optim.Adafactor(0.01).step(param := device.full((2, 3), 1), device.array([[0] * 3, [1] * 3]))
    np.testing.assert_allclose(device.get(param), [[1] * 3, [0.99] * 3], rtol=1e-6)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_muon_takes_a_filter_as_its_first_axis_by_the_rest(axes):
    matrix, grad = np.zeros((16, 4), "f4"), np.eye(16, 4, dtype="f4")
    param = np.zeros((16, 1, 2, 2), "f4").transpose(axes).copy().transpose(np.argsort(axes))
    optim.Muon(weight_decay=0).step([matrix, param], [grad, grad.reshape(param.shape)])
    np.testing.assert_array_equal(param.reshape(16, 4), matrix)
    assert 0.6 < -matrix[0, 0] / (1e-3 * math.sqrt(16 / 4)) < 1.3


def test_schedule_free_from_a_rate_of_zero(device):
    opt, param = optim.ScheduleFreeAdamW(lambda n: 0.1 * n), device.full(1, 1)
    step = opt.bind(param, device.full(1, 1))
    for expected in (1, 1, 0.9):
        with opt.averaged(param):
            assert device.get(param)[0] == pytest.approx(expected)
        step()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_prodigy_finds_its_step_size(device, dtype):
    opt, param = optim.Prodigy(), device.full(64, 1, dtype)
    assert opt.d == 1e-6
    for _ in range(10):
        opt.step(param, device.full(64, 1, dtype))
    assert opt.d == pytest.approx(3.86e-3, rel=0.01) and device.read(param)[0] == pytest.approx(
        0.989, abs=2e-3
    )


def test_prodigy_counts_an_idle_tensor_as_it_last_stood(device):
    opt, params = optim.Prodigy(d0=0.01), [device.full(1000, 1), device.full(1, 1)]
    for _ in range(5):
        opt.step(params, [device.full(1000, 1), device.full(1, 1)])
    before = opt.d
    opt.step(params, [None, device.full(1, 1)])
    assert (
        before <= opt.d < 1.1 * before
    )  # Without the idle one's denominator, it would be 1,000 times as much.


def test_lamb_counts_coupled_decay_as_decay():
    def step(**options):
        opt = optim.LAMB(0.1, weight_decay=0.1, decoupled_weight_decay=False, **options)
        opt.step(param := np.full(2, 5.0), np.ones(2))
        return param.tolist()

    assert step(adapt_without_decay=False) == step() == pytest.approx([4.5] * 2)
