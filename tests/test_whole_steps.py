"""Kernel functions that take a whole step: clipping, skipping, and options for each tensor."""

import copy

import numba
import numpy as np
import pytest

from fusestep import kernels, optim
from support import runs
from support.algorithms import every_algorithm, every_case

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


def test_warm_moments_and_counts_can_be_handed_over(device):
    theirs, params = runs.take_steps(device, optim.Adam(lambda step: 0.1 / (step + 1)), [(5,), (3,)])
    ours, copies = optim.Adam(lambda step: 0.1 / (step + 1)), [device.put(device.get(p)) for p in params]
    for path, slots in theirs.state_dict()["state"].items():
        ours.counts[path] = float(theirs.counts[path])
        ours.state[path] = moments = {name: device.put(array) for name, array in slots.items()}
    ours.steps = theirs.steps
    for opt, own in ((ours, copies), (theirs, params)):
        runs.take_steps(device, opt, [(5,), (3,)], range(4, 6), own)
    assert runs.bits(device, ours, copies) == runs.bits(device, theirs, params)
    assert ours.state["1"]["exp_avg"] is moments["exp_avg"] and dict(ours.counts) == {"0": 6, "1": 6}


def test_a_count_that_is_set_before_the_first_step_is_saved(tmp_path):
    opt, params = optim.Adam(0.1), np.zeros((3, 1))
    opt.counts.update([("0", 1000)])
    opt.save(tmp_path / "opt")
    for own, param in zip((copy.deepcopy(opt), optim.load(tmp_path / "opt"), opt), params, strict=True):
        own.step(param, np.ones(1))
        assert own.counts["0"] == 1001 and param == pytest.approx(-0.2515, abs=1e-4)


@pytest.mark.parametrize("cls", [optim.Prodigy, optim.ScheduleFreeAdamW])
def test_state_that_is_handed_over_without_its_carried_numbers_is_refused(cls):
    first, second, param = cls(), cls(), np.zeros(2)
    first.step(param, np.ones(2))
    second.state["0"], second.counts["0"] = dict(first.state["0"]), 1
    with pytest.raises(ValueError, match="also keeps numbers between steps"):
        second.step(param, np.ones(2))


def test_a_tied_weight_must_have_one_rate(device):
    param, grad = device.full(2, 1), device.full(2, 1)
    kernels.sgd([param, param], [grad, grad], lr=[0.5, 0.5])
    with pytest.raises(ValueError, match="tied weight.*step and options"):
        kernels.sgd([param, param], [grad, grad], lr=[0, 0.5])
    assert device.read(param).tolist() == [0.5, 0.5]


def test_bad_counts():
    opt = optim.Adam()
    for path, count, cause in (("w", -1, "at least 0"), ("w", 0.5, "an integer"), (0, 1, "is a string")):
        with pytest.raises((TypeError, ValueError), match=cause):
            opt.counts[path] = count
    with pytest.raises(ValueError, match="steps must be at least 0"):
        opt.steps = -1
    assert not opt.counts and "w" not in opt.counts and opt.steps == 0


def halves(dtype):
    param, grad = runs.arrays([(77,), (77,)], 0, dtype)
    grad[:3], param[3] = (np.inf, 0, np.nan), 65504
    return param, grad, *np.abs(runs.arrays([(77,)] * 2, 1))


@pytest.mark.parametrize(("dtype", "words"), [("float16", "i2"), ("bfloat16", "u2")])
def test_sixteen_bits_in_compiled_code(dtype, words):
    options = {"step": 3, "lr": 0.1, "weight_decay": 0.2, "clip_value": 1.5}
    kernels.adamw(*(expected := halves(dtype)), **options)
    (coefficients, update), found = kernels.scalar(kernels.adamw, dtype), [halves(dtype), halves(dtype)]

    @numba.njit
    def by_jit(p, g, m, v):
        kernels.jit.adamw(p, g, m, v, step=3, lr=0.1, weight_decay=0.2, clip_value=1.5, dtype=dtype)
        return kernels.jit.grad_norm(g[3:], dtype=dtype), kernels.jit.grad_norm(g[3::2], dtype=dtype)

    @numba.njit
    def by_scalar(p, g, m, v, c):
        for k in range(len(p)):
            p[k], (m[k], v[k]) = update(p[k], g[k], (m[k], v[k]), c)

    (p, g, *state), (q, h, *others) = found
    norms = by_jit(p.view(words), g.view(words), *state)
    by_scalar(q.view(words), h.view(words), *others, coefficients(**options))
    for own in found:
        np.testing.assert_equal([a.astype("f8") for a in own], [a.astype("f8") for a in expected])
    assert norms == (kernels.grad_norm(g[3:]), pytest.approx(kernels.grad_norm(g[3::2])))


@pytest.mark.integration
@every_case(takes_sums=False)
def test_every_rule_takes_bfloat16_bits(algorithm, options):
    (param, grad, *_), keywords = halves("bfloat16"), algorithm.keywords(options) | {"step": 1}
    state, expected = (kernels.new_state(algorithm.kernel, param, **options) for _ in range(2))
    given = ", ".join([*(f"{name}={name}" for name in state), *(f"{k}={v!r}" for k, v in keywords.items())])
    step = eval(
        f"lambda p, g, {', '.join(state)}: f(p, g, {given}, dtype='bfloat16')", {"f": algorithm.kernel}
    )
    numba.njit(step)((found := param.copy()).view("u2"), grad.view("u2"), *state.values())
    algorithm.kernel(param, grad, **expected, **keywords)
    np.testing.assert_equal([found.astype("f8"), state], [param.astype("f8"), expected])


def test_the_norm_in_compiled_code_cannot_overflow(rng):
    norm = numba.njit(lambda grad: kernels.jit.grad_norm(grad))
    for grad in (rng.normal(size=(200, 300)), np.full((2, 2), 1e200), np.zeros((0, 3))):
        assert norm(grad) == kernels.grad_norm(grad)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda w, x: kernels.jit.sgd(w, w[::-1]), 'with dtype="float16" or "bfloat16"'),
        (lambda w, x: kernels.jit.sgd(x, x[::-1], dtype="float16"), "param is already float32"),
        (lambda w, x: kernels.jit.sgd(w, x, dtype="int8"), "dtype must be one of"),
    ],
)
def test_bad_words_in_compiled_code(call, cause):
    with pytest.raises(numba.TypingError, match=cause):
        numba.njit(call)(np.zeros(2, "u2"), np.zeros(2, "f4"))
