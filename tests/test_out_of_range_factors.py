"""A factor that the arithmetic cannot hold never gives a step of the wrong length."""

import pytest

from fusestep import kernels, optim


@pytest.mark.parametrize(
    ("dtype", "unit", "clip_norm", "is_applied"),
    [
        ("f4", 5e37, 1, True),
        ("f4", 5e37, 1e-6, False),
        ("f4", 1e30, 1e-20, False),
        ("f8", 5e37, 1e-6, True),
        ("f8", 3e307, 1, True),
        ("f8", 3e307, 1e-14, False),
    ],
)
def test_a_clip_is_right_or_skipped(device, dtype, unit, clip_norm, is_applied):
    expected = [-0.6 * is_applied, -0.8 * is_applied]
    grad = device.array([3 * unit, 4 * unit], dtype)
    for step in (
        optim.SGD(1 / clip_norm, clip_norm=clip_norm).step,
        lambda param, grad: kernels.sgd(param, grad, lr=1 / clip_norm, clip_norm=clip_norm),
    ):
        param = device.full(2, 0, dtype)
        assert step(param, grad).applied is is_applied
        assert device.get(param) == pytest.approx(expected, rel=1e-5)


def test_other_options_and_dtypes_do_not_hide_a_factor_that_underflows(device):
    params, grads = [device.full(1, 0), device.full(1, 0)], [device.full(1, 1e38), device.full(1, 1, "f8")]
    assert not optim.SGD(1, clip_norm=1e-6).step(params, grads).applied
    assert not optim.SGD(1, clip_norm=1e-6, clip_value=1).step(params[0], grads[0]).applied


def test_a_huge_float64_gradient_is_clipped_beside_a_float32_one(device):
    params = [device.full(1, 0, "f8"), device.full(1, 0, "f4")]
    assert optim.SGD(1, clip_norm=1).step(params, [device.full(1, 1e200, "f8"), device.full(1, 1)]).applied
    assert [device.get(param)[0] for param in params] == pytest.approx([-1, 0])


@pytest.mark.parametrize(
    ("cls", "options"), [(optim.LARS, {"trust_coefficient": 1}), (optim.LAMB, {}), (optim.Adafactor, {})]
)
@pytest.mark.parametrize(("weight", "expected"), [(1e150, 0.9), (1e160, 1)])
def test_weights_whose_norm_overflows_are_left_alone(device, cls, options, weight, expected):
    param = device.full(2, weight, "f8")
    cls(0.1, **options).step(param, device.full(2, 1, "f8"))
    assert device.get(param) / weight == pytest.approx([expected] * 2)
