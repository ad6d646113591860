"""Gradients in the parameter's full shape, of which a mask chooses the rows."""

import numpy as np
import pytest

from fusestep import optim
from support import devices, runs
from support.algorithms import every_case


def masked_run(device, opt, shape, dtype="f4", order="C", as_rows=False, steps=4, **how):
    rng, results = np.random.default_rng(0), []
    param = device.put(np.array(rng.normal(size=shape), dtype, order=order))
    for _ in range(steps):
        grad, mask = np.array(rng.normal(size=shape), dtype, order=order), rng.random(shape[0]) < 0.4
        grad[~mask] = np.nan
        rows = optim.Rows(np.flatnonzero(mask), grad[mask])
        result = opt.step(param, rows if as_rows else optim.Masked(device.put(grad), device.put(mask)), **how)
        results.append(result.grad_norm or 0)
    return [device.get(array) for array in (param, *opt.state["0"].values())], results


def assert_as_rows(device, make, *arguments, **options):
    found, norms = masked_run(device, make(), *arguments, **options)
    expected, expected_norms = masked_run(devices.Cpu(), make(), *arguments, as_rows=True, **options)
    np.testing.assert_allclose(norms, expected_norms, 1e-6)
    for ours, theirs in zip(found, expected, strict=True):
        if not device.is_gpu:
            assert ours.tobytes() == theirs.tobytes()
        elif ours.dtype != np.int16:  # A residual jumps whenever its weight rounds the other way.
            tolerance = 1e-2 if ours.itemsize == 2 else 1e-5
            np.testing.assert_allclose(*(a.astype("c16") for a in (ours, theirs)), tolerance, tolerance)


@pytest.mark.integration
@every_case(takes_sums=False)
def test_each_rule_gives_what_rows_do(device, algorithm, options):
    assert_as_rows(device, lambda: algorithm.cls(**options), (50, 3))


@pytest.mark.parametrize(
    ("shape", "order"),
    [((9000,), "C"), ((3000, 3), "C"), ((700, 15, 3), "C"), ((40, 200), "C"), ((300, 5), "F"), ((1, 4), "C")],
)
def test_any_width_and_order(device, shape, order):
    assert_as_rows(device, lambda: optim.Adam(0.1, clip_norm=2), shape, order=order)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bfloat16", {"ema": 0.5, "bounds": (-1, 1)}),
        ("complex64", {"clip_norm": 1}),
        ("f4", {"accumulate": 2, "clip_norm": 1}),
    ],
)
def test_with_other_features(device, dtype, options):
    assert_as_rows(device, lambda: optim.Adam(0.1, **options), (30, 3), dtype)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((40_000,), "f4", {}),
        ((20_001, 3), "f4", {}),
        ((900, 2, 4), "f4", {}),
        ((900, 2), "complex64", {}),
        ((900, 3), "f8", {"ema": 0.5, "bounds": (-1, 1), "weight_decay": 0.1}),
    ],
)
def test_narrow_rows_without_a_norm(device, shape, dtype, options):
    assert_as_rows(device, lambda: optim.Adam(0.1, **options), shape, dtype)


@pytest.mark.parametrize("dtype", ["f4", "complex64"])
def test_the_loss_scale_may_change_within_an_accumulation_of_rows(device, dtype):
    param, opt = device.full((3, 2), 0, dtype), optim.SGD(1, accumulate=2, loss_scale=2)
    opt.step(param, optim.Masked(device.full((3, 2), 2, dtype), [True, True, False]))
    opt.loss_scale = 8
    opt.step(param, optim.Masked(device.full((3, 2), 8, dtype), [False, True, True]))
    assert device.get(param)[:, 0].tolist() == [-0.5, -1, -0.5]


def test_on_the_cpu_a_mask_draws_the_random_bits_of_rows():
    assert_as_rows(devices.Cpu(), lambda: optim.Adam(0.1, state_dtype="bfloat16"), (900, 3))


def test_narrow_rows_leave_the_others_alone_at_any_density_and_layout(rng):
    params, (ours, theirs) = np.ones((2, 30_000, 3), "f4"), (optim.Adam(0.1), optim.Adam(0.1))
    for opt in (ours, theirs):  # A huge gradient in a neighbouring row must not saturate this infinity.
        opt.state["0"] = {"exp_avg": np.zeros((30_000, 3), "f4"), "exp_avg_sq": np.ones((30_000, 3), "f4")}
        opt.state["0"]["exp_avg_sq"][0], opt.counts["0"] = np.inf, 1
    for share, order in ((0.5, "C"), (0.01, "C"), (1, "F"), (0.5, "F"), (0, "C")):
        grad, mask = np.array(rng.normal(size=(30_000, 3)), "f4", order=order), rng.random(30_000) < share
        grad[1], mask[:2] = 1e30, (False, share > 0)
        ours.step(params[0], optim.Masked(grad, np.repeat(mask, 2)[::2]))
        theirs.step(params[1], optim.Rows(np.flatnonzero(mask), grad[mask]))
        np.testing.assert_equal((params[0], ours.state), (params[1], theirs.state))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_rows_of_every_size_in_bytes_and_indices_in_any_order(rng, dtype):
    for width in range(1, 40):
        table, values = np.zeros((300, width), dtype), rng.integers(-9, 9, (200, width)).astype(dtype)
        expected, indices = table.copy(), rng.integers(0, 300 if width % 2 else 30, 200)
        np.subtract.at(expected, indices, values)
        optim.SGD(1, rounding="nearest").step(table, optim.Rows(indices, values))
        np.testing.assert_array_equal(table, expected)


@pytest.mark.parametrize("kind", [list, np.array, lambda mask: np.repeat(mask, 2)[::2]])
def test_a_mask_may_be_on_the_host_and_zero_grads_clears_every_row(device, kind):
    param, grad = device.full((3, 2), 0), device.array([[1, 1], [np.nan, 5], [2, 2]])
    optim.SGD(1).step(param, optim.Masked(grad, kind([True, False, True])), zero_grads=True)
    assert device.read(param)[:, 0].tolist() == [-1, 0, -2] and not device.read(grad).any()


def test_a_bound_mask_is_read_afresh_and_may_be_empty(device):
    param, mask = device.full(2, 0), device.array([True, False], bool)
    step = optim.SGD(1, clip_norm=9).bind(param, optim.Masked(device.full(2, 1), mask))
    for values in ([True, False], [False, False], [True, True]):
        mask[...] = values
        assert step().grad_norm == pytest.approx(sum(values) ** 0.5)
    assert device.read(param).tolist() == [-2, -1]


@pytest.mark.parametrize(
    ("grad", "mask", "cause"),
    [
        ((3, 2), [True, False], "one entry for each of 3 rows"),
        ((3, 2), np.ones((3, 2), bool), "one entry for each of 3 rows"),
        ((3, 2), np.array([0, 1, 2]), "must be booleans"),
        ((3, 2), None, "not an array"),
        ((2, 2), [True, False, True], r"has shape \(2, 2\)"),
    ],
)
def test_bad_masks_write_nothing(device, grad, mask, cause):
    opt, params = optim.Adam(), {"a": device.full(2, 0), "t": device.full((3, 2), 0)}
    with pytest.raises((TypeError, ValueError), match=f"'t'.*{cause}"):
        opt.step(params, {"a": device.full(2, 1), "t": optim.Masked(device.full(grad, 1), mask)})
    assert not opt.state and not any(device.read(param).any() for param in params.values())


def test_what_refuses_rows_refuses_a_mask(device):
    with pytest.raises(TypeError, match="has Rows or Masked"):
        masked_run(device, optim.LAMB(), (100, 50))


def test_a_torch_class_takes_one_mask_for_all():
    torch = pytest.importorskip("torch")
    from fusestep.optim.torch import Adam

    start, grads = (runs.arrays([(6, 3), (6,)], seed) for seed in (0, 1))
    params, mask = [torch.tensor(array, requires_grad=True) for array in start], torch.arange(6) % 2 == 0
    opt, seen = Adam([*params, torch.zeros(2, requires_grad=True)], 0.1), []
    for param, grad in zip(params, grads, strict=True):
        param.grad = torch.from_numpy(grad)
    plain, scheduler = optim.Adam(0.1), torch.optim.lr_scheduler.StepLR(opt, 9)
    for _ in range(2):
        opt.step(mask=mask)
        scheduler.step()
        plain.step(start, [optim.Rows([0, 2, 4], grad[::2]) for grad in grads])
        opt.register_step_post_hook(lambda *arguments: seen.append(1))
    np.testing.assert_equal([param.detach().numpy() for param in params], start)
    assert seen == [1]
