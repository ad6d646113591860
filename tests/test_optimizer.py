"""Trees, state, counts, groups and schedules."""

import array
import collections
import copy
import math
import warnings

import numpy as np
import pytest

from fusestep import optim
from fusestep.optim import schedules
from support import runs


def test_state_is_keyed_by_path(device):
    def tree():
        layer = collections.OrderedDict(w=device.full((2, 3), 1), b=None)
        return {"encoder": [layer, (device.full(2, 1),)], 7: device.full(1, 1)}

    opt = optim.Adam()
    result = opt.step(tree(), tree())
    assert (result.applied, result.grad_norm) == (True, None)
    assert list(opt.state) == ["encoder/0/w", "encoder/1/0", "7"]
    assert device.get(opt.state["encoder/0/w"]["exp_avg"]) == pytest.approx(np.full((2, 3), 0.1))


def test_gradients_may_use_other_containers_and_order(device):
    params, opt = {"a": [device.full(1, 0)], "b": device.full(1, 0)}, optim.SGD(1)
    for _ in range(2):
        opt.step(params, {"b": device.full(1, 2), "a": (device.full(1, 1),)})
    opt.step(params, {"a": None, "b": device.full(1, 2)})
    assert (device.get(params["a"][0]), device.get(params["b"])) == (-2, -6)


def test_a_none_gradient_leaves_the_count_alone(device):
    opt, a, b, grad = optim.Adam(0.01), device.full(1, 1), device.full(1, 1), device.full(1, 1)
    opt.step([a, b, "frozen"], [grad, None, None])
    assert list(opt.state) == ["0"]
    opt.step([a, b, "frozen"], [grad, grad, None])
    assert (device.get(a), device.get(b), opt.steps) == (pytest.approx(0.98), pytest.approx(0.99), 2)
    assert opt.state_dict()["counts"] == {"0": 2, "1": 1}


def test_nothing_to_do_is_still_a_step():
    opt = optim.Adam(clip_norm=1)
    assert opt.step({}, {}).grad_norm == 0 and opt.step([np.ones(1)], [None]).applied and opt.steps == 2


def test_gradients_are_written_only_when_asked(device):
    opt, param, grad = optim.SGD(1, weight_decay=0.5, clip_value=0.5), device.full(41, 1), device.full(41, 1)
    opt.step(param, grad)
    assert (device.get(grad) == 1).all()
    opt.step(param, grad, zero_grads=True)
    assert (device.get(grad) == 0).all() and (device.get(param) == -0.5).all()


def test_state_can_be_edited_replaced_and_deleted(device):
    opt, param, grad = optim.SGD(1, momentum=0.5, dampening=0.5), device.full(2, 0), device.full(2, 2)

    def velocity_after_a_step():
        opt.step(param, grad)
        return device.get(opt.state["0"]["momentum_buffer"])[0]

    assert velocity_after_a_step() == 2
    opt.state["0"]["momentum_buffer"][...] = 10
    assert velocity_after_a_step() == 6
    opt.state["0"]["momentum_buffer"] = own = device.full(2, 20, "f8")
    assert velocity_after_a_step() == 11 == device.get(own)[0]
    opt.state["0"].update(momentum_buffer=device.full(2, 30))
    assert velocity_after_a_step() == 16
    opt.state["0"] = {"momentum_buffer": device.full(2, 40)}
    assert velocity_after_a_step() == 21
    opt.state = {"0": {"momentum_buffer": device.full(2, 50)}}
    assert velocity_after_a_step() == 26
    opt.state.pop("0")
    assert velocity_after_a_step() == 2


def test_bind_checks_at_once_and_follows_the_optimizer(device):
    opt, param, grad = optim.SGD(1, momentum=0.5), device.full(2, 0), device.full(2, 1)
    with pytest.raises(ValueError, match="shape"):
        opt.bind(param, device.full(3, 1))
    step = opt.bind({"w": param}, {"w": grad}, zero_grads=True)
    assert step().applied and (device.get(grad) == 0).all()
    opt.lr = 2
    step()
    assert (device.get(param) == -2).all()
    opt.reset()
    assert (opt.steps, opt.state) == (0, {})
    step()
    assert (device.get(param) == -2).all() and opt.steps == 1


def test_groups_merge_and_the_later_wins(device):
    groups = {
        "*bias": {"weight_decay": 0, "lr_scale": 2},
        "head/*": {"lr_scale": 10},
        "own": {"lr": 0.5, "momentum": 0.5},
    }
    opt = optim.SGD(0.1, weight_decay=1, groups=groups)
    paths = ["body/w", "body/deep/bias", "head/w", "head/bias", "own"]

    def changes():
        params = {path: device.full(1, 1, "f8") for path in paths}
        opt.step(params, {path: device.full(1, 1, "f8") for path in paths})
        return [1 - device.get(param)[0] for param in params.values()]

    assert changes() == pytest.approx([0.2, 0.2, 2, 1, 1])
    opt.lr = 0.01
    assert changes() == pytest.approx([0.02, 0.02, 0.2, 0.1, 1.5])
    assert [path for path in paths if opt.state[path]] == ["own"]


def test_groups_choose_state_dtype_rounding_and_a_schedule(device):
    groups = {"0": {"state_dtype": "bfloat16", "rounding": "nearest", "lr": lambda n: 2.0**-n}}
    opt, params = optim.SGD(0, momentum=0.5, groups=groups), [device.full(1, 0, "bfloat16") for _ in range(2)]
    for _ in range(2):
        opt.step(params, [device.full(1, 1, "bfloat16")] * 2)
    assert [[str(a.dtype) for a in slots.values()] for slots in opt.state.values()] == [
        ["bfloat16"],
        ["float32", "int16"],
    ]
    assert [device.read(param)[0] for param in params] == [-1.75, 0]


def test_a_group_that_matches_nothing_warns_once():
    opt = optim.SGD(groups={"*bias": {"lr": 0}})
    with pytest.warns(UserWarning, match=r"\*bias") as caught:
        for size in (1, 2):
            opt.step({"w": np.ones(size)}, {"w": np.ones(size)})
    assert len(caught) == 1 and caught[0].filename == __file__


def test_a_schedule_counts_applied_steps_and_can_be_replaced(device):
    opt, param, grad = optim.SGD(lambda n: 10.0**n), device.full(1, 0), device.full(1, 1)
    for rate in (1, 10, 100):
        assert opt.lr == rate
        opt.step(param, grad)
    opt.lr = lambda n: -1
    with pytest.raises(ValueError, match="schedule"):
        opt.step(param, grad)
    opt.lr = 1000
    opt.step(param, grad)
    assert device.get(param) == -1111


def test_changing_lr_compiles_nothing(device):
    from numba.core import event

    opt, param, grad = optim.Adam(), device.full(3, 1), device.full(3, 1)
    for _ in range(2):
        opt.step(param, grad)
    with event.install_recorder("numba:compiler_lock") as recorded:
        for opt.lr in (1, np.float32(0.5), 0, schedules.constant(0.1)):
            opt.step(param, grad)
    assert not recorded.buffer


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (schedules.constant(2, warmup=4), {0: 0, 1: 0.5, 4: 2, 99: 2}),
        (schedules.linear(2, 10, end=1, warmup=2), {1: 1, 2: 2, 6: 1.5, 10: 1, 99: 1}),
        (schedules.linear(2, 2, warmup=2), {1: 1, 2: 0}),
        (schedules.cosine(2, 8), {0: 2, 2: 1 + math.sqrt(0.5), 4: 1, 8: 0, 99: 0}),
        (schedules.exponential(8, 0.25, 2), {0: 8, 1: 4, 4: 0.5}),
        (schedules.staircase(8, 0.5, 3, warmup=2), {1: 4, 4: 8, 5: 4, 8: 2}),
    ],
    ids=str,
)
def test_schedules(schedule, values):
    assert {step: schedule(step) for step in values} == pytest.approx(values)


@pytest.mark.parametrize("steps", [1, 2, 3, 25])
def test_one_cycle_is_torchs(steps):
    torch = pytest.importorskip("torch")
    sgd = torch.optim.SGD([torch.ones(1)], lr=1)
    theirs = torch.optim.lr_scheduler.OneCycleLR(sgd, 0.1, total_steps=steps, cycle_momentum=False)
    for step in range(steps):
        assert schedules.one_cycle(0.1, steps)(step) == pytest.approx(theirs.get_last_lr()[0])
        sgd.step()
        theirs.step()


def test_adabound_needs_base_lr_with_a_schedule():
    with pytest.raises(ValueError, match="base_lr"):
        optim.AdaBound(schedules.constant(0.1))


def test_hundreds_of_types_in_one_tree_are_each_read_in_their_own_way():
    def leaves(value):
        for number in range(150):
            yield np.full(3, value, np.float32).view(type(f"View{number}", (np.ndarray,), {}))
            yield type(f"Buffer{number}", (array.array,), {})("f", [value] * 3)

    params, grads, opt = list(leaves(4.0)), list(leaves(1.0)), optim.SGD(0.5)
    for _ in range(3):
        opt.step(params, grads)
    assert [list(param) for param in params] == [[2.5] * 3] * 300


def test_subclasses_of_containers_are_branches():
    class Layers(list): ...

    class Weights(dict): ...

    opt, params = optim.SGD(1, momentum=0.5), Layers([Weights(w=np.zeros(1), b=np.zeros(1))])
    opt.step(params, [{"b": np.ones(1), "w": np.full(1, 2.0)}])
    for grads in (Weights(w=np.full(1, 2.0), b=np.ones(1)), Weights(b=np.ones(1), w=np.full(1, 2.0))):
        opt.step(params, Layers([grads]))
    assert list(opt.state) == ["0/w", "0/b"] and params == [{"w": -8.5, "b": -4.25}]


def test_a_tie_ends_when_its_idle_owner_is_rebound(device):
    opt, weight, grads = optim.SGD(momentum=0.5), device.full(2, 0), {"a": None, "b": device.full(2, 1)}
    opt.step({"a": weight, "b": weight}, grads)
    assert list(opt.state) == ["a"]
    opt.step({"a": device.full(2, 0), "b": weight}, grads)
    assert list(opt.state) == ["a", "b"]


def after_three_steps(cls, device):
    opt, param = cls(0.1), device.full(2, 1)
    for _ in range(3):
        opt.step({"old": param}, {"old": device.full(2, 1)})
    return opt, param


def renamed(opt, param, device):
    opt.state["new"] = opt.state.pop("old")
    return opt


def handed_over(opt, param, device):
    (heir := type(opt)(0.1)).state["new"] = opt.state["old"]
    heir.steps = opt.steps
    return heir


def replaced(opt, param, device):
    opt.state = {"new": opt.state["old"]}
    return opt


def rolled_back(opt, param, device):
    state, weights = copy.deepcopy(opt.state), device.get(param)
    opt.step({"old": param}, {"old": device.full(2, 7)})
    opt.state.update(state)
    opt.steps, param[...] = 3, weights
    return renamed(opt, param, device)


@pytest.mark.parametrize("move", [renamed, handed_over, replaced, rolled_back])
@pytest.mark.parametrize("cls", [optim.NAdam, optim.Prodigy, optim.ScheduleFreeAdamW])
def test_an_entry_takes_its_count_and_its_carried_numbers_along(device, cls, move):
    (opt, param), (twin, expected) = (after_three_steps(cls, device) for _ in range(2))
    (opt := move(opt, param, device)).step({"new": param}, {"new": device.full(2, -3)})
    twin.step({"old": expected}, {"old": device.full(2, -3)})
    assert opt.counts["new"] == 4 and device.get(param).tobytes() == device.get(expected).tobytes()


def test_moments_that_arrive_without_a_count_are_refused(device):
    opt, param = after_three_steps(optim.Adam, device)
    heir, before = optim.Adam(0.1), device.get(param)
    heir.state["new"] = dict(opt.state["old"])
    with pytest.raises(ValueError, match=r"'new'.*step count.*opt.counts\['new'\]"):
        heir.step({"new": param}, {"new": device.full(2, 1)})
    assert (device.get(param) == before).all()
    heir.counts["new"] = 0
    heir.step({"new": param}, {"new": device.full(2, 1)})
    for seeded, slots in ((optim.Adagrad(), {"sum": 1}), (optim.Adam(), {"exp_avg": 0, "exp_avg_sq": 1})):
        seeded.state = {"0": {name: device.full(2, value) for name, value in slots.items()}}
        assert seeded.step(param, device.full(2, 1)).applied


def test_a_lower_count_takes_the_carried_numbers_back_or_is_refused(device):
    (opt, param), (fresh, expected) = (after_three_steps(optim.NAdam, device) for _ in range(2))
    fresh, slots = optim.NAdam(0.1), dict(fresh.state["old"])
    fresh.state["old"] = slots
    for each, weight in ((opt, param), (fresh, expected)):
        each.counts["old"] = each.steps = 1
        each.step({"old": weight}, {"old": device.full(2, 1)})
    assert device.get(param).tobytes() == device.get(expected).tobytes()
    with pytest.raises(ValueError, match="a lower count would not undo"):
        after_three_steps(optim.Prodigy, device)[0].counts["old"] = 1
    with pytest.raises(TypeError, match="a path is a string"):
        opt.counts.update({"old": 9, 1: 9})
    assert opt.counts["old"] == 2


@pytest.mark.parametrize("way", ["state_dict", "save", "deepcopy"])
def test_state_that_leaves_without_a_count_is_refused(device, way, tmp_path):
    opt, seeded = optim.Adam(), optim.Adagrad()
    take = {
        "state_dict": optim.Optimizer.state_dict,
        "save": lambda opt: opt.save(tmp_path / "opt.safetensors"),
        "deepcopy": copy.deepcopy,
    }[way]
    opt.step({"old": device.full(2, 1)}, {"old": device.full(2, 1)})
    seeded.state = {"0": {"sum": device.full(2, 1)}}
    with warnings.catch_warnings(action="error"):
        take(opt)
        take(seeded)
    opt.state["new"] = dict(opt.state.pop("old"))
    with pytest.raises(ValueError, match="'new'.*step count"):
        take(opt)


def test_binding_before_there_are_gradients_is_refused():
    with pytest.raises(ValueError, match="no gradient"):
        optim.SGD().bind({"w": np.ones(2)}, {"w": None})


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


@pytest.mark.parametrize("cls", [optim.Prodigy, optim.ScheduleFreeAdamW])
def test_state_that_is_handed_over_without_its_carried_numbers_is_refused(cls):
    first, second, param = cls(), cls(), np.zeros(2)
    first.step(param, np.ones(2))
    second.state["0"], second.counts["0"] = dict(first.state["0"]), 1
    with pytest.raises(ValueError, match="also keeps numbers between steps"):
        second.step(param, np.ones(2))


def test_bad_counts():
    opt = optim.Adam()
    for path, count, cause in (("w", -1, "at least 0"), ("w", 0.5, "an integer"), (0, 1, "is a string")):
        with pytest.raises((TypeError, ValueError), match=cause):
            opt.counts[path] = count
    with pytest.raises(ValueError, match="steps must be at least 0"):
        opt.steps = -1
    assert not opt.counts and "w" not in opt.counts and opt.steps == 0
