"""What a kernel function does across a list of tensors: clipping, skipping, and options for each."""

import numpy as np
import pytest

from fusestep import kernels, optim
from support import runs
from support.algorithms import every_algorithm

RATES, DECAYS = [0.1, 0.3, 0.1, 0.05], [0.2, 0, 0.4, 0.2]


@every_algorithm()
@pytest.mark.integration
def test_a_call_has_the_bits_of_the_class(device, algorithm):
    options = [*algorithm.cases.values()][-1] | {"clip_norm": 20}
    rates = RATES if algorithm.name != "Rprop" else [options["lr"]] * 4  # Its rate is where a slot starts.
    # A constant decay of 0 would be compiled away, and a GPU would then fuse other multiply-adds.
    groups = {str(k): {"lr": rates[k], "weight_decay": optim.schedules.constant(DECAYS[k])} for k in range(4)}
    opt, expected = runs.take_steps(device, algorithm.cls(**options, groups=groups), runs.MATRICES)
    params = [*map(device.put, runs.arrays(runs.MATRICES, 99))]
    state = kernels.new_state(algorithm.kernel, params, **options)
    keywords = algorithm.keywords(options) | {"lr": np.array(rates), "weight_decay": tuple(DECAYS)}
    for step in range(4):
        grads = [*map(device.put, runs.arrays(runs.MATRICES, step, mean=0.5))]
        result = algorithm.kernel(params, grads, **state, step=step + 1, **keywords)
    np.testing.assert_equal([*map(device.get, params)], [*map(device.get, expected)])
    assert result.applied and result.grad_norm == opt.step(expected, grads).grad_norm > 20


def test_clipping_sees_the_scaled_gradients_of_all_tensors(device):
    params, grads = [device.full(1, 0), device.full(1, 0)], [device.full(1, 3), device.full(1, 4)]
    result = kernels.sgd(params, grads, lr=[1, 2], grad_scale=-2, clip_norm=5)
    assert (result.applied, result.grad_norm, result.grad_norms) == (True, 10, {"0": 6, "1": 8})
    assert [device.read(param).item() for param in params] == [3, 8]
    assert kernels.sgd(params, grads, lr=1, grad_scale=0, clip_norm=5).grad_norm == 0
    assert kernels.sgd(params, grads, lr=1) is None
    assert [device.read(param).item() for param in params] == [0, 4]


@pytest.mark.parametrize("guard", [{"clip_norm": 1}, {"skip_nonfinite": True}])
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_bad_gradient_skips_the_call(device, guard, bad):
    params, grads = [device.full(3, 1), device.full(2, 1)], [device.full(3, 1), device.array([1, bad])]
    state = kernels.new_state(kernels.nadam, params)
    for _ in range(30):  # Calls share nothing, so a long run of skips gives no warning.
        assert not kernels.nadam(params, grads, **state, step=1, **guard).applied
    assert not kernels.nadam(params, grads, **state, step=1, zero_grads=True, **guard).applied
    assert all((device.read(param) == 1).all() for param in params) and not state["carried"].any()
    assert not any(device.read(array).any() for array in (*grads, *state["exp_avg"], *state["exp_avg_sq"]))


def test_lists_may_change_from_call_to_call(device):
    params, grads, expected = [device.full(2, 1) for _ in range(3)], [device.full(2, 1)] * 3, np.ones(3)
    rates = [0.5, 0.25, 0.5]
    for lr, decay in [(rates, 0), (0.125, [0, 0.5, 0]), (rates, [0, 0, 0]), (0.5, 0), (rates, range(3))]:
        kernels.sgd(params, grads, lr=lr, weight_decay=decay)
        expected -= np.multiply(lr, 1 + np.multiply(decay, expected))
        rates[0] /= 2
    assert [device.read(param)[0] for param in params] == expected.tolist()


def test_options_for_each_tensor_take_one_launch(driver):
    from support.devices import tensors

    params, grads, launches = tensors(20), tensors(20), []
    for lr in (0.1, 0.1, np.linspace(0, 1, 20)):
        driver.calls.clear()
        kernels.sgd(params, grads, lr=lr)
        launches.append(driver.calls["cuLaunchKernel"])
    assert launches[2] == launches[1] > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lr": [0.1]}, "lr has 1 entries, but there are 2"),
        ({"weight_decay": np.zeros(3)}, "weight_decay has 3 entries, but there are 2"),
        ({"lr": []}, "lr has 0 entries"),
        ({"lr": [0.1, -1]}, r"lr\[1\] must be finite and at least 0"),
        ({"lr": [0.1, None]}, r"lr\[1\] must be a real number"),
        ({"lr": [True, 1]}, r"lr\[0\] must be a real number"),
        ({"momentum": [0.1, 0.2]}, "momentum must be a real number"),
        ({"clip_norm": 0}, "clip_norm must be above 0"),
        ({"skip_nonfinite": "yes"}, "skip_nonfinite must be True or False"),
    ],
)
def test_bad_options_write_nothing(options, cause):
    params, grads = [np.ones(2), np.ones(2)], [np.ones(2)] * 2
    kernels.sgd(params, grads, lr=[0, 0])
    with pytest.raises((TypeError, ValueError), match=cause):
        kernels.sgd(params, grads, **options)
    assert (np.array(params) == 1).all()


def test_a_tied_weight_must_have_one_rate(device):
    param, grad = device.full(2, 1), device.full(2, 1)
    kernels.sgd([param, param], [grad, grad], lr=[0.5, 0.5])
    with pytest.raises(ValueError, match="tied weight.*step and options"):
        kernels.sgd([param, param], [grad, grad], lr=[0, 0.5])
    assert device.read(param).tolist() == [0.5, 0.5]
