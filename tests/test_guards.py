"""Clipping, loss scaling and skipped steps."""

import math

import numpy as np
import pytest

from fusestep import kernels, optim
from support import runs
from support.algorithms import every_algorithm, every_case
from support.reference import DTYPES
from support.runs import arrays, bits, shapes_for


@pytest.mark.parametrize(
    ("param_dtype", "grad_dtype", "grad", "expected"),
    [
        ("f4", "f2", [6e4, 6e4], [0.5**0.5] * 2),
        ("f4", "f4", [3e19, 4e19], [0.6, 0.8]),
        ("f4", "bfloat16", [3 * 2.0**100, 4 * 2.0**100], [0.6, 0.8]),
        ("f8", "f8", [3e200, 4e200], [0.6, 0.8]),
        ("f4", "f8", [3e200, 4e200], [0.6, 0.8]),
        ("f8", "f8", [1.2e308, 1.6e308], [0.6, 0.8]),
        ("f4", "f4", [0.3, 0.4], [0.3, 0.4]),
    ],
)
def test_clip_norm_cannot_overflow(device, param_dtype, grad_dtype, grad, expected):
    param = device.full(2, 0, param_dtype)
    assert optim.SGD(1, clip_norm=1).step(param, device.array(grad, grad_dtype)).applied
    assert -device.get(param) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("dtype", "unit"), [("f4", 2.0**-140), ("f4", 2.0**124), ("f8", 1e-300), ("f8", 1e-160), ("f8", 1e300)]
)
def test_grad_norm_at_the_ends_of_the_range(device, dtype, unit):
    assert kernels.grad_norm(device.full(10_000, unit, dtype)) / unit == pytest.approx(100, rel=1e-6)


def test_grad_norm_over_dtypes_and_layouts(device, rng):
    grads = [rng.normal(size=(130, 141)).astype(dtype) for dtype in DTYPES]
    grads += [grads[0].T, grads[1][::2, 1::3], grads[2][0, 1:], np.zeros(0)]
    expected = np.sqrt(sum((grad.astype("f8") ** 2).sum() for grad in grads))
    assert kernels.grad_norm([None, *map(device.put, grads)]) == pytest.approx(expected, rel=1e-7)
    assert kernels.grad_norm([]) == 0


def test_the_order_within_a_step(device):
    grads, start = np.array([[24.0, 0], [0, -32.0]]), np.array([2.0, 2.0])
    params = [device.put(start) for _ in grads]
    opt = optim.SGD(0.5, loss_scale=8, clip_norm=1, clip_value=0.7, maximize=True, weight_decay=0.25)
    assert opt.step(params, [device.put(grad) for grad in grads]).grad_norm == 5
    for param, clipped in zip(params, np.array([[0.6, 0], [0, -0.7]]), strict=True):
        assert device.get(param) == pytest.approx(start - 0.5 * (-clipped + 0.25 * start))


def test_functions_scale_then_clip(device):
    param = device.full(4, 0)
    kernels.sgd(param, device.array([1, -8, np.inf, np.nan]), lr=1, grad_scale=0.5, clip_value=2)
    np.testing.assert_array_equal(device.get(param), [-0.5, 2, -2, np.nan])


def test_a_tied_gradient_counts_once(device):
    param, grad = device.full(4, 0), device.full(4, 1)
    assert optim.SGD(clip_norm=1).step([param, param], [grad, grad]).grad_norm == 2


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("option", ["skip_nonfinite", "clip_norm", "loss_scale"])
def test_a_skipped_step_changes_nothing(device, option, dtype, bad):
    opt, params = optim.Adam(**{option: 1}), [device.full(size, 1, dtype) for size in (3, 8200)]
    grads = [device.full(size, 1, dtype) for size in (3, 8200)]
    opt.step(params, grads)
    before = [device.get(param) for param in params], opt.state_dict()
    grads[1][-1] = bad
    assert not opt.step(params, grads).applied
    np.testing.assert_equal(
        ([device.get(p) for p in params], opt.state_dict()),
        (before[0], before[1] | {"good_steps": 0, "skips_in_a_row": 1}),
    )


def test_a_skip_holds_the_schedule_and_still_clears(device):
    opt, param = optim.SGD(lambda n: 0.01 if n else 0.1, skip_nonfinite=True), device.full((2, 2), 1)
    for value, applied in ((np.inf, False), (1, True)):
        base, grad = device.views(np.full((2, 4), value, "f4"), lambda base: base[:, ::2])
        assert opt.step(param, grad, zero_grads=True).applied is applied
        assert device.get(base).tolist() == [[0, value] * 2] * 2
    assert device.get(param) == pytest.approx(np.full((2, 2), 0.9)) and opt.steps == 1


def test_a_skip_does_not_count_for_bias_correction(device):
    opt, param = optim.Adam(0.01, skip_nonfinite=True), device.full(1, 1)
    grads = [device.full(1, value) for value in (np.nan, 1, np.nan, np.nan, 1)]
    results = [opt.step(param, grad) for grad in grads]
    assert [result.applied for result in results] == [False, True, False, False, True]
    assert device.get(param) == pytest.approx(0.98) and opt.state_dict()["counts"] == {"0": 2}


def test_dynamic_loss_scale(device):
    assert optim.SGD(loss_scale="dynamic").loss_scale == 2**16 and optim.SGD().loss_scale == 1
    opt, param, scales = optim.SGD(1, loss_scale=optim.DynamicScale(8, interval=2)), device.full(1, 0), []
    for grad in (1, np.inf, 1, 1, 1, 1):
        opt.step(param, device.full(1, grad * opt.loss_scale))
        scales.append(opt.loss_scale)
    assert scales == [8, 4, 4, 8, 8, 16] and device.get(param) == -5
    opt.reset()
    assert opt.loss_scale == 8


def test_a_long_run_of_skips_warns_and_the_scale_stays_usable(device):
    opt = optim.SGD(loss_scale="dynamic")
    step = opt.bind(device.full(1, 0), device.full(1, np.nan))
    with pytest.warns(RuntimeWarning, match="skipped") as caught:
        for _ in range(1200):
            step()
        assert opt.steps == 0
    assert len(caught) == 1 and opt.loss_scale == 2.0**-24


def test_a_gradient_that_is_infinite_in_the_compute_type_skips(device):
    grad = device.array([1e50, 1], "f8")
    for dtype, options, applied in (("f4", {}, False), ("f4", {"clip_value": 1}, True), ("f8", {}, True)):
        param = device.full(2, 0, dtype)
        assert optim.Adam(skip_nonfinite=True, **options).step(param, grad).applied is applied
        assert device.get(param) == pytest.approx([-1e-3 * applied] * 2)
    assert not optim.SGD(loss_scale=2**-10).step(device.full(1, 0), device.full(1, 1e37)).applied


@every_case(plain=False)
def test_guards_and_accumulation_act_on_the_gradient_and_a_skip_leaves_no_trace(device, algorithm, options):
    shapes, cls = shapes_for(algorithm), algorithm.cls
    features = {
        "clip_norm": 9,
        "clip_value": 0.8,
        "loss_scale": 4,
        "maximize": True,
        "accumulate": 2,
        "ema": 0.5,
    }
    opt, plain = cls(**options, **features), cls(**options, ema=0.5)
    params, expected = ([*map(device.put, arrays(shapes, 99, "f8"))] for _ in range(2))
    for step in range(4):
        halves = [arrays(shapes, 2 * step + half, "f8") for half in (0, 1)]
        if step == 2:
            halves[0][0][0, 0], before = np.nan, bits(device, opt, params)
        results = [opt.step(params, [device.put(np.asarray(4 * g)) for g in half]) for half in halves]
        if step == 2:
            assert not results[1].applied and bits(device, opt, params) == before
            continue
        means = [(a + b) / 2 for a, b in zip(*halves, strict=True)]
        factor = 9 / math.sqrt(sum(np.sum(g * g) for g in means))
        assert factor < 1
        plain.step(expected, [device.put(np.asarray(-np.clip(g * factor, -0.8, 0.8))) for g in means])
    with opt.averaged(params), plain.averaged(expected):
        for param, right in zip(params, expected, strict=True):
            np.testing.assert_allclose(device.read(param), device.read(right), rtol=0, atol=1e-12)


@every_algorithm()
def test_each_tensor_is_clipped_by_its_own_norm_after_the_global_one(device, algorithm):
    options, shapes = [*algorithm.cases.values()][-1], runs.MATRICES
    groups = {"1": {"clip_tensor_norm": None}, "2": {"clip_tensor_norm": lambda step: 1 + step}}
    opt = algorithm.cls(**options, clip_norm=10, clip_tensor_norm=4, groups=groups)
    _, params = runs.take_steps(device, opt, shapes, dtype="f8")
    by_hand, expected = algorithm.cls(**options), runs.arrays(shapes, 99, "f8")
    for step in range(4):
        grads = runs.arrays(shapes, step, "f8", 0.5)
        grads = [grad * 10 / kernels.grad_norm(grads) for grad in grads]
        limits = zip(grads, (4, np.inf, 1 + step, 4), strict=True)
        by_hand.step(expected, [grad / max(1, np.linalg.norm(grad) / limit) for grad, limit in limits])
    for param, own in zip(params, expected, strict=True):
        np.testing.assert_allclose(device.get(param), own, atol=1e-11)


def test_clipping_each_tensor_skips_nothing(device):
    opt, params = optim.SGD(1), [device.full(4, 0), device.full(1, 0), device.full(2, 0)]
    grads = [device.full(4, 3), device.full(1, np.nan), device.full(2, 0)]
    opt.step(params[:1], grads[:1])
    opt.clip_tensor_norm = 1
    result = opt.step(params, grads)
    assert result.applied and result.grad_norms["0"] == 6 and opt.steps == 2
    np.testing.assert_equal([*map(device.read, params)], [[-3.5] * 4, [np.nan], [0, 0]])
    opt.skip_nonfinite = True
    assert not opt.step(params, grads).applied
