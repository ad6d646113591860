"""Several algorithms as one optimizer."""

import copy
import json
import math
import pickle

import numpy as np
import pytest

from fusestep import optim
from support import runs

SHAPES = {"embed": (9, 4), "blocks/0/weight": (4, 6), "blocks/0/bias": (6,), "head": (6, 2)}


def tree(device, seed, dtype="f8", scale=1):
    rng = np.random.default_rng(seed)
    return {
        path: device.put(rng.normal(scale / 2, scale, shape).astype(dtype)) for path, shape in SHAPES.items()
    }


def parts(device):
    rest = optim.NAdam(optim.schedules.linear(0.1, 9), groups={"*bias": {"lr_scale": 2}})
    return {"*": rest, "blocks/*": optim.Muon(0.02), "head": optim.Prodigy(d0=0.01), "*bias": rest}


def bits(device, opt, params):
    saved = opt.state_dict()
    state = {path: {k: a.tobytes() for k, a in own.items()} for path, own in saved.pop("state").items()}
    return [device.get(p).tobytes() for p in params.values()], state, saved


def test_each_path_gets_the_last_part_that_matches(device):
    opt, alone = optim.Partition(parts(device)), parts(device)
    params, expected = tree(device, 99), tree(device, 99)
    for step in range(4):
        opt.step(params, grads := tree(device, step))
        for key, paths in (
            ("*", ["embed", "blocks/0/bias"]),
            ("blocks/*", ["blocks/0/weight"]),
            ("head", ["head"]),
        ):
            alone[key].step(*({path: own[path] for path in paths} for own in (expected, grads)))
    np.testing.assert_equal([*map(device.get, params.values())], [*map(device.get, expected.values())])
    assert (
        opt.steps == 4
        and opt.parts["*"].lr == alone["*"].lr
        and opt.parts["head"].d == alone["head"].d > 0.01
    )
    assert opt.state["blocks/0/bias"].keys() == {"exp_avg", "exp_avg_sq"}


def test_clipping_scaling_skipping_and_accumulating_are_the_wholes(device):
    opt = optim.Partition(parts(device), clip_norm=2, clip_value=0.3, loss_scale="dynamic", accumulate=2)
    plain, params, expected = optim.Partition(parts(device)), tree(device, 99), tree(device, 99)
    for step in range(4):
        scale, before = opt.loss_scale, bits(device, opt, params)
        halves = [tree(device, 2 * step + half, scale=scale) for half in (0, 1)]
        means = {path: sum(device.get(half[path]) for half in halves) / 2 / scale for path in SHAPES}
        if step == 2:
            halves[0]["head"][0, 0] = np.inf
        first, result = (opt.step(params, half, zero_grads=True) for half in halves)
        assert not first.applied and not any(device.get(g).any() for half in halves for g in half.values())
        if step == 2:
            assert (
                not result.applied and opt.loss_scale == scale / 2 and result.grad_norms["head"] == math.inf
            )
            assert bits(device, opt, params)[:2] == before[:2]
            continue
        assert result.grad_norms == pytest.approx({path: np.linalg.norm(g) for path, g in means.items()})
        factor = 2 / math.hypot(*result.grad_norms.values())
        plain.step(expected, {path: device.put(np.clip(g * factor, -0.3, 0.3)) for path, g in means.items()})
    assert opt.steps == 3
    for path, param in params.items():
        np.testing.assert_allclose(device.get(param), device.get(expected[path]), rtol=0, atol=1e-12)


def through_a_file(opt, folder):
    opt.save(folder / "opt")
    return optim.load(folder / "opt")


def through_a_config(opt, folder):
    other = optim.from_config(json.loads(json.dumps(opt.get_config())))
    other.load_state_dict(opt.state_dict())
    return other


@pytest.mark.parametrize(
    "resume",
    [
        through_a_file,
        through_a_config,
        lambda opt, _: pickle.loads(pickle.dumps(opt)),
        lambda opt, _: copy.copy(opt),
    ],
)
def test_it_resumes_to_the_same_bits_from_any_call(device, tmp_path, resume):
    def run(stop):
        opt = optim.Partition(parts(device), clip_norm=2, accumulate=2, ema=0.5)
        params = tree(device, 99, "bfloat16")
        for call in range(7):
            if call == 3:
                opt.parts["blocks/*"].lr, opt.clip_norm = 0.05, 1
            opt = resume(opt, tmp_path) if call == stop else opt
            opt.step(params, tree(device, call, "f4"))
        assert opt.parts["*"] is opt.parts["*bias"]
        with opt.averaged(params):
            averages = [device.get(param).tobytes() for param in params.values()]
        return averages, bits(device, opt, params)

    assert all(run(stop) == run(None) for stop in (1, 2, 5))


def test_options_are_set_on_the_parts_and_act_at_once():
    sgd, params, ones = optim.SGD(1), {"a": np.zeros(2), "b": np.zeros(2)}, dict.fromkeys("ab", np.ones(2))
    opt = optim.Partition([("*", sgd), ("b", optim.SGD(2))])
    step = opt.bind(params, ones)
    step()
    sgd.lr = 10
    step()
    sgd.momentum, opt.maximize = 0.5, True
    step()
    assert (params["a"][0], params["b"][0]) == (-1, -2) and [*opt.state["a"]] == ["momentum_buffer"]
    del opt.state["a"]
    step()
    assert params["a"][0] == 9 and opt.state_dict()["counts"] == {"a": 1, "b": 4}
    assert repr(opt) == "Partition({'*': SGD(lr=10.0, momentum=0.5), 'b': SGD(lr=2.0)}, maximize=True)"


def test_a_function_as_a_key_and_each_parts_own_average(tmp_path):
    def make():
        return {
            "*": optim.ScheduleFreeAdamW(0.1),
            (lambda path, param: param.ndim == 2): optim.ASGD(0.1, t0=0),
        }

    opt, params, grads = optim.Partition(make()), [np.ones(3), np.ones((2, 2))], [np.ones(3), np.ones((2, 2))]
    alone, expected = make().values(), copy.deepcopy(params)
    for _ in range(4):
        opt.step(params, grads)
        for part, param, grad in zip(alone, expected, grads, strict=True):
            part.step(param, grad)
    opt.save(tmp_path / "opt")
    with pytest.raises(ValueError, match="was the function .* pass parts= again"):
        optim.load(tmp_path / "opt")
    with optim.load(tmp_path / "opt", parts=make()).averaged(params):
        for part, param, right in zip(alone, params, expected, strict=True):
            assert not np.array_equal(param, right)
            with part.averaged(right):
                np.testing.assert_array_equal(param, right)


def test_rows_ties_and_missing_gradients():
    opt, table, tied = (
        optim.Partition({"table": optim.SGD(1), "w*": optim.LARS(1)}),
        np.zeros((3, 2)),
        np.zeros(2),
    )
    params, grad = {"table": table, "w1": tied, "w2": tied, "frozen": np.ones(1)}, np.ones(2)
    opt.step(params, {"table": optim.Rows([1, 1], np.ones((2, 2))), "w1": grad, "w2": grad, "frozen": None})
    assert table[:, 0].tolist() == [0, -2, 0] and tied.tolist() == [-1, -1]
    opt.step(params, dict.fromkeys(params))
    assert opt.steps == 2 and opt.state_dict()["counts"] == {"table": 1, "w1": 1}


def test_a_key_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="'blokcs/.' matches no path"):
        optim.Partition({"*": optim.SGD(), "blokcs/*": optim.Muon()}).step(
            {"blocks/0": np.ones(1)}, {"blocks/0": np.ones(1)}
        )


def stepped():
    (opt := optim.Adam()).step(np.ones(1), np.ones(1))
    return opt


ONES = dict.fromkeys("ab", np.ones(2))


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (
            lambda opt, p: opt.step({"a": p[:2], "c": p[2:]}, {"a": ONES["a"], "c": ONES["a"]}),
            "no key .* matches 'c'",
        ),
        (lambda opt, p: opt.step({"a": p[:2], "b": p[1:3]}, ONES), "'a' and parameter 'b' share memory"),
        (
            lambda opt, p: opt.step(dict.fromkeys("ab", p[:2]), ONES),
            "one tied weight, but are in different parts",
        ),
        (
            lambda opt, p: opt.step({"a": p[:2], "b": p[2:]}, ONES),
            "'b' has shape .* muon steps only matrices",
        ),
        (lambda opt, p: opt.parts["a"].step(p, p * 1), "a part of a Partition"),
        (lambda opt, p: opt.parts["a"].state_dict(), "a part of a Partition"),
        (lambda opt, p: opt.lr, r"use opt.parts\[key\].lr"),
        (lambda opt, p: setattr(opt, "weight_decay", 1), r"use opt.parts\[key\].weight_decay"),
        (lambda opt, p: setattr(opt.parts["a"], "clip_norm", 1), "clip_norm belongs to the whole"),
        (lambda opt, p: opt.load_state_dict(stepped().state_dict()), "not partition of sgd, muon"),
        (
            lambda opt, p: optim.Partition({"*": optim.SGD(clip_norm=1)}),
            "clip_norm, which belongs to the whole",
        ),
        (lambda opt, p: optim.Partition({"*": optim.SGD()}, lr=1), "lr is an option of each part"),
        (lambda opt, p: optim.Partition({"*": optim.SGD()}, clip_nrom=1), "did you mean 'clip_norm'"),
        (lambda opt, p: optim.Partition({"*": stepped()}), "has state"),
        (lambda opt, p: optim.Partition({"*": opt}), "is a Partition itself"),
        (lambda opt, p: optim.Partition({"*": optim.SGD}), "must map patterns to optimizers"),
        (lambda opt, p: optim.Partition({}), "must map patterns to optimizers"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(mistake, cause):
    opt, param = optim.Partition({"a": optim.SGD(momentum=0.5), "b": optim.Muon()}), np.ones(4)
    with pytest.raises((TypeError, ValueError, AttributeError), match=cause):
        mistake(opt, param)
    assert (param == 1).all() and not opt.state and not opt.steps


def test_one_part_of_a_partition_may_clip_its_tensors(device):
    opt = optim.Partition({"*": optim.SGD(1, clip_tensor_norm=1), "b": optim.SGD(1)})
    params = {path: device.full(4, 0) for path in "ab"}
    opt.step(params, {path: device.full(4, 3) for path in "ab"})
    assert [device.read(own)[0] for own in params.values()] == [-0.5, -3]


def test_an_optimizer_is_a_part_of_one_partition_at_a_time(device):
    part = optim.SGD(optim.schedules.linear(1, 4))
    first = optim.Partition({"*": part})
    runs.stepped(first, runs.ones(device, "a"), 2, device)
    assert (part.steps, part.lr) == (2, 0.5)
    with pytest.raises(ValueError, match="is a part already"):
        optim.Partition({"*": part})
    del first
    assert optim.Partition({"*": part}).parts["*"].lr == 1
