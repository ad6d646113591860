"""`accumulate=k` is a step on the mean of k calls' gradients."""

import copy
import weakref

import numpy as np
import pytest

from fusestep import optim
from support import runs
from support.algorithms import every_case
from support.lessons import lessons
from support.reference import DTYPES


def test_the_calls_between_move_nothing(device):
    opt = optim.AdamW(lambda n: 0.1, weight_decay=0.1, accumulate=2, ema=0.5)
    param, seen = device.full(1, 1, "f8"), []
    for grad in (1, 3, 1, 3):
        result = opt.step(param, device.full(1, grad))
        seen.append((device.read(param)[0], result.applied, opt.steps))
    assert np.allclose(seen, [(1, 0, 0), (0.89, 1, 1), (0.89, 0, 1), (0.7811, 1, 2)])
    assert device.read(opt.state["0"]["ema"])[0] == pytest.approx((1 + 0.89) / 4 + 0.7811 / 2)


@pytest.mark.parametrize("guards", [{}, {"clip_norm": 2, "loss_scale": 4, "clip_value": 0.2}])
@every_case(plain=True)
def test_it_matches_a_step_on_the_mean(device, rng, algorithm, options, guards):
    opt, plain = (algorithm.cls(**options, **guards, accumulate=k) for k in (3, 1))
    expected = {path: rng.normal(size=(5, 9)) for path in "abc"}
    params = {path: device.put(array) for path, array in expected.items()}
    for step in range(4):
        calls = [{path: rng.normal(size=(9, 5)).T for path in "abc"} for _ in range(3)]
        calls[step % 3]["b"] = None
        for grads in calls if step % 2 == 0 else ():
            grads["c"] = None
        for grads in calls:
            result = opt.step(params, {path: g if g is None else device.put(g) for path, g in grads.items()})
        present = {path: [grads[path] for grads in calls if grads[path] is not None] for path in "abc"}
        wanted = plain.step(expected, {path: sum(own) / 3 if own else None for path, own in present.items()})
        assert result.grad_norm == pytest.approx(wanted.grad_norm)
        assert result.grad_norms == pytest.approx(wanted.grad_norms)
    for path, param in params.items():
        np.testing.assert_allclose(device.get(param), expected[path], rtol=0, atol=1e-12)
    assert opt.state_dict()["counts"] == plain.state_dict()["counts"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_sums_are_kept_in_the_compute_type(device, dtype):
    opt, param = optim.SGD(2**-12, accumulate=4, state_dtype="bfloat16"), device.full(3, 0, dtype)
    for value in (2**15, 2**15, 1):  # Either 16-bit type would lose the 1, or overflow.
        opt.step(param, grad := device.full(3, value, dtype), zero_grads=True)
        assert not device.read(grad).any()
    assert (opt.state_dict()["state"]["0"]["grad_sum"] == 2**16 + 1).all()
    opt.step(param, device.full(3, -(2**15), dtype))
    assert device.read(param) == pytest.approx(-2, abs=1e-3)


def test_a_skip_clears_the_sums(device):
    opt, param = optim.SGD(1, accumulate=2, loss_scale=optim.DynamicScale(4)), device.full(1, 0)
    seen = [(opt.step(param, device.full(1, grad)).applied, opt.loss_scale) for grad in (np.inf, 4, 2, 6)]
    assert seen == [(False, 4), (False, 2), (False, 2), (True, 2)] and device.read(param)[0] == -2


def test_the_count_may_change_at_any_call(device):
    opt, param, seen = optim.SGD(1, accumulate=lambda n: 1 + n), device.full(1, 0), []
    for call in range(1, 10):
        if call == 6:
            opt.accumulate = 1
        if call == 8:
            opt.accumulate = 2
        opt.step(param, device.full(1, call))
        seen.append(-device.read(param)[0])
    assert seen == [1, 1, 3.5, 3.5, 3.5, 8.5, 15.5, 15.5, 24]


def test_rows_are_summed_and_only_they_are_stepped():
    def rows(*indices):
        return optim.Rows(indices, np.ones((len(indices), 2)))

    (table, expected), plain = np.ones((2, 5, 2)), optim.AdamW(0.1)
    opt = optim.AdamW(0.1, accumulate=2)
    for first, second, mean in (
        (rows(0, 1, 1), rows(1, 3), optim.Rows([0, 1, 3], np.outer([0.5, 1.5, 0.5], [1, 1]))),
        (rows(4), None, optim.Rows([4], np.full((1, 2), 0.5))),
        (rows(2), np.ones((5, 2)), np.outer([0.5, 0.5, 1, 0.5, 0.5], [1, 1])),
        (None, rows(0), optim.Rows([0], np.full((1, 2), 0.5))),
    ):
        opt.step(table, first)
        for own, weights in ((copy.copy(opt), twin := table.copy()), (opt, table)):
            own.step(weights, second)
        plain.step(expected, mean)
        np.testing.assert_allclose([table, twin], [expected] * 2, rtol=0, atol=1e-15)


def test_a_refused_call_adds_nothing(device):
    opt, params = optim.SGD(1, accumulate=2), {name: device.full(2, 0) for name in "ab"}
    grads = {name: device.full(2, 1) for name in "ab"}
    for _ in range(2):
        with pytest.raises(ValueError, match="gradient 'b'.*shape"):
            opt.step(params, grads | {"b": device.full(3, 1)})
        if not opt.step(params, grads).applied:
            with pytest.raises(ValueError, match="summed gradients for 'b'.*pass it"):
                opt.step({"a": params["a"]}, {"a": grads["a"]})
    assert [device.read(param)[0] for param in params.values()] == [-1, -1]


def test_reset_drops_the_sums(device):
    opt, param = optim.SGD(1, accumulate=2), device.full(1, 0)
    opt.step(param, device.full(1, 100))
    opt.reset()
    assert [opt.step(param, device.full(1, 1)).applied for _ in range(2)] == [False, True]
    assert device.read(param)[0] == -1


def test_it_plans_nothing_once_each_tensor_has_been_seen(device, rng):
    opt, params = optim.Adam(accumulate=2), [device.full(3, 0) for _ in range(6)]
    for _ in range(2):
        opt.step(params, [device.full(3, 1) for _ in params])
    with lessons() as learnt:
        for _ in range(12):
            opt.step(params, [device.full(3, 1) if rng.random() < 0.4 else None for _ in params])
    assert not learnt


def everything_on():
    return optim.AdamW(
        optim.schedules.wsd(0.1, 6, decay=3, warmup=1),
        betas=(optim.schedules.linear(0.9, 9, end=0.5), 0.9),
        accumulate=3,
        ema=optim.schedules.constant(0.9, warmup=3),
        bounds=(-1, 1.5),
        clip_norm=5,
        loss_scale=optim.DynamicScale(4, interval=2),
        groups=GROUPS,
    )


GROUPS = {
    lambda path, param: len(param.shape) < 2: {"weight_decay": 0, "bounds": (0, None)},
    "bfloat16": {"rounding": "stochastic", "state_dtype": "param"},
}


def test_a_run_with_every_feature_resumes_from_any_call(device, tmp_path):
    def tree(seed):
        rng = np.random.default_rng(seed)
        arrays = {dtype: rng.normal(size=(5, 3)).T.astype(dtype) for dtype in DTYPES}
        arrays |= {"complex": rng.normal(size=6).view("c16"), "late": rng.normal(size=4)}
        return {path: device.put(array) for path, array in arrays.items()}

    def run(stop):
        opt, params = everything_on(), tree(0)
        for call in range(13):
            if call == 8:
                opt.amsgrad, opt.weight_decay = True, 0.3
            if call == stop:
                opt.save(tmp_path / "opt")
                opt = optim.load(tmp_path / "opt", groups=GROUPS)
            grads = tree(call + 1) | dict.fromkeys(["late"] * (call < 7) + ["float32"] * (call % 4 == 1))
            if call == 4:
                grads["float16"][0, 0] = np.inf
            opt.step(params, grads)
        saved = opt.state_dict()
        state = {(path, slot): a for path, slots in saved.pop("state").items() for slot, a in slots.items()}
        return saved, {key: device.get(array).tobytes() for key, array in (params | state).items()}

    expected = run(None)
    assert (expected[0]["steps"], expected[0]["accumulated"]) == (3, 1)
    for stop in range(13):
        assert run(stop) == expected, stop


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize(("first", "second"), [(1024, 1), (1024, None), (None, "dynamic"), ("dynamic", 2)])
def test_the_loss_scale_may_change_within_an_accumulation(device, first, second, reloads):
    param, opt = device.full(2, 1), optim.SGD(1, accumulate=2, loss_scale=first)
    opt.step(param, device.full(2, opt.loss_scale))
    opt.loss_scale = second
    opt = copy.deepcopy(opt) if reloads else opt
    opt.step(param, device.full(2, opt.loss_scale))
    assert not device.read(param).any()


def test_a_warning_raised_as_an_error_leaves_the_accumulation_in_phase(device):
    param, opt = device.full(2, 1), optim.SGD(1, accumulate=2, skip_nonfinite=True)
    with pytest.raises(RuntimeWarning, match="25 steps"):
        for _ in range(50):
            opt.step(param, device.full(2, np.nan))
        assert not opt.steps  # A GPU's skips are known once the host has waited for it.
    assert [opt.step(param, device.full(2, 1)).applied for _ in range(2)] == [False, True]
    assert not device.read(param).any()


@pytest.mark.parametrize(
    ("opt", "earlier", "grad", "cause"),
    [
        (lambda: optim.Muon(accumulate=3), 0, np.ones(4), "only matrices"),
        (lambda: optim.LAMB(accumulate=3), 0, optim.Rows([0], np.ones(1)), "Rows"),
        (lambda: optim.LAMB(accumulate=3), 3, optim.Rows([0], np.ones(1)), "Rows"),
    ],
)
def test_what_the_update_would_refuse_is_refused_in_the_first_call(opt, earlier, grad, cause):
    opt, param = opt(), np.ones(4)
    for _ in range(earlier):
        opt.step(param, np.ones(4))
    with pytest.raises((TypeError, ValueError), match=cause):
        opt.step(param, grad)
    assert "accumulated" not in opt.state_dict()


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize("calls", [2, 3])
def test_deleting_state_frees_its_sum_once_that_has_been_applied(device, calls, is_listed):
    opt = runs.stepped(optim.SGD(0.25, accumulate=2), params := runs.ones(device, "a", "b"), calls, device)
    total = weakref.ref(opt._accumulator.gradients.state.entries["b"]["grad_sum"])
    del opt.state["b"]
    opt.step(
        params if is_listed else {"a": params["a"]},
        runs.ones(device, "a") | ({"b": None} if is_listed else {}),
    )
    assert total() is None
    assert device.read(params["b"])[0] == (0.625 if is_listed and calls == 3 else 0.75)
