"""Options that change during a run, groups by function, and schedules."""

import copy
import math
from unittest import mock

import numpy as np
import pytest

from fusestep import kernels, optim
from fusestep.optim import schedules
from support.algorithms import every_algorithm, every_case
from support.lessons import lessons


def scaled(value, step):
    if isinstance(value, tuple):
        return tuple(scaled(part, step) for part in value)
    return value if isinstance(value, bool) else value * (1 - 0.03 * step)


def as_schedule(value):
    if isinstance(value, tuple):
        return tuple(map(as_schedule, value))
    return value if isinstance(value, bool) else lambda step: scaled(value, step)


@pytest.mark.parametrize("how", ["schedule", "assignment", "group"])
@every_case(plain=True, remembers_options=False)  # The next test has the others.
def test_every_option_may_change_in_every_step(device, rng, algorithm, options, how):
    options = {"weight_decay": 0.1} | options
    varying = {key: as_schedule(value) for key, value in options.items()}
    given = {"schedule": varying, "assignment": options, "group": options | {"groups": {"0": varying}}}[how]
    opt, expected, state = algorithm.cls(**given), rng.normal(size=19), {}
    param = device.put(expected)
    for step in range(7):
        now, grad = {key: scaled(value, step) for key, value in options.items()}, rng.normal(size=19)
        for key in now if how == "assignment" else ():
            setattr(opt, key, now[key])
        assert how == "group" or {key: getattr(opt, key) for key in now} == now
        opt.step(param, device.put(grad))
        expected, state = algorithm.reference_step(expected, grad, state, step + 1, **now)
    np.testing.assert_allclose(device.get(param), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("guards", [{}, {"skip_nonfinite": True}])
@every_algorithm(plain=True, in_torch=True)
def test_changing_options_match_torch(device, rng, algorithm, guards):
    torch = pytest.importorskip("torch")
    start, first = rng.normal(size=19), {key: values[0] for key, values in algorithm.torch_changes.items()}
    param, tensor = device.put(start), torch.tensor(start)
    ours, theirs = algorithm.cls(**first, **guards), getattr(torch.optim, algorithm.name)([tensor], **first)
    for step in range(9):
        for key, values in algorithm.torch_changes.items():
            theirs.param_groups[0][key] = value = values[step % len(values)]
            setattr(ours, key, value)
        tensor.grad = torch.tensor(grad := rng.normal(size=19))
        theirs.step()
        ours.step(param, device.put(grad))
        ours = copy.copy(ours) if step == 4 else ours
        np.testing.assert_allclose(
            device.get(param), tensor, rtol=0, atol=1e-8 if algorithm.torch_rounds else 1e-12
        )


def test_the_guards_may_be_schedules_too(device):
    opt = optim.SGD(1, clip_norm=lambda n: 1 + n, loss_scale=lambda n: 2.0**n, clip_value=lambda n: 2.5)
    param, seen = device.full(1, 0), []
    for _ in range(3):
        norm = opt.step(param, device.full(1, 10 * opt.loss_scale)).grad_norm
        seen.append((norm, device.read(param)[0]))
    assert np.allclose(seen, [(10, -1), (10, -3), (10, -5.5)])


def test_guards_can_be_turned_on_and_off(device):
    opt, param, grad = optim.SGD(1), device.full(1, 0), device.full(1, 8)
    for name, value, expected in (
        ("clip_norm", 2, -2),
        ("clip_norm", None, -10),
        ("loss_scale", 4, -12),
        ("loss_scale", None, -20),
        ("clip_value", 1, -21),
        ("clip_value", None, -29),
    ):
        setattr(opt, name, value)
        result = opt.step(param, grad)
        assert device.read(param)[0] == pytest.approx(expected)
        assert (result.grad_norm is None) == (value is None or name == "clip_value")


def test_a_change_makes_no_plan_and_compiles_nothing(device):
    opt = optim.Adam(weight_decay=0.1, ema=0.9, bounds=(-9, 9), clip_norm=1, clip_value=5)
    param, grad = device.full(5, 1), device.full(5, 1)
    opt.step(param, grad)
    changes = {"betas": (0.5, 0.6), "weight_decay": 0, "ema": 0.5, "bounds": None, "clip_value": None}
    changes |= {"eps": lambda n: 1, "clip_norm": None, "maximize": True, "decoupled_weight_decay": True}
    with lessons() as learnt:
        for name, value in changes.items():
            setattr(opt, name, value)
            opt.step(param, grad)
    assert not learnt and opt.steps == 1 + len(changes)


def test_a_change_that_needs_a_slot_makes_it(device, tmp_path):
    opt, param, grad = optim.Adam(), device.full(2, 1), device.full(2, 1)
    opt.step(param, grad)
    opt.amsgrad, opt.ema = True, 0.5
    opt.save(tmp_path / "opt")
    for own in (opt, optim.load(tmp_path / "opt")):
        own.step(param, grad)
        assert set(own.state["0"]) == {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "ema"}


def test_assigned_options_and_nested_schedules_are_saved(tmp_path):
    joined = schedules.join([schedules.inverse_sqrt(0.9, 2), 0.5, schedules.wsd(0.9, 9, 3)], [4, 6])
    opt = optim.AdamW()
    opt.betas, opt.bounds, opt.groups = (joined, 0.5), (None, 3), {"0": {"weight_decay": joined}}
    opt.step(np.ones(2), np.ones(2))
    opt.save(tmp_path / "opt")
    loaded = optim.load(tmp_path / "opt")
    assert loaded.get_config() == opt.get_config() and loaded.groups["0"]["weight_decay"] == joined
    assert loaded.betas == (0.45, 0.5) and loaded.bounds == (-math.inf, 3)


def test_a_function_is_passed_again_on_loading(tmp_path):
    optim.Adam(eps=lambda n: 0.5).save(tmp_path / "opt")
    with pytest.raises(ValueError, match="pass eps= again"):
        optim.load(tmp_path / "opt")
    assert optim.load(tmp_path / "opt", eps=lambda n: 0.25).eps == 0.25


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"betas": (lambda n: n / 2, 0.9)}, "betas that the schedule gave for step 2 must each be below 1"),
        ({"weight_decay": lambda n: 1 - n}, "weight_decay that the schedule gave for step 2"),
        ({"eps": lambda n: [1, 1, math.nan][n]}, "eps that the schedule gave for step 2"),
        ({"ema": lambda n: n / 2}, "ema that the schedule gave for step 2"),
        ({"clip_norm": lambda n: 2 - n}, "clip_norm that the schedule gave for step 2"),
        ({"accumulate": lambda n: n < 2 and 1}, "accumulate that the schedule gave for step 2"),
        ({"bounds": (lambda n: n, 1)}, "bounds that the schedule gave for step 2"),
        ({"groups": {"b": {"eps": lambda n: 1 - n}}}, "group.*'b'.*eps that the schedule gave for step 2"),
    ],
)
def test_a_schedule_that_leaves_its_range_stops_the_step(device, options, message):
    opt = optim.Adam(**options)
    params, grads = ({name: device.full(2, 1) for name in "ab"} for _ in range(2))
    for _ in range(2):
        opt.step(params, grads)
    before = opt.state_dict(), [*map(device.get, params.values())]
    with pytest.raises((TypeError, ValueError), match=message):
        opt.step(params, grads, zero_grads=True)
    np.testing.assert_equal((opt.state_dict(), [*map(device.get, params.values())]), before)
    assert device.read(grads["a"]).all()


def test_a_refused_assignment_changes_nothing():
    opt = optim.SGD(momentum=0.5, nesterov=True)
    opt.step(np.ones(2), np.ones(2))
    config = opt.get_config()
    for name, value, error, message in (
        ("momentum", -1, ValueError, "at least 0"),
        ("momentum", 0, ValueError, "nesterov"),
        ("accumulate", 1.5, TypeError, "integer"),
        ("groups", {"0": {"moment": 1}}, TypeError, "did you mean 'momentum'"),
        ("groups", {"0": {"rounding": "nearest"}}, ValueError, "fixed"),
        ("seed", 1, AttributeError, "fixed"),
    ):
        with pytest.raises(error, match=message):
            setattr(opt, name, value)
    assert opt.get_config() == config


def test_groups_can_be_replaced_but_not_edited(device):
    opt, params = optim.SGD(1, groups={"a": {"lr": 2}}), {name: device.full(1, 0) for name in "ab"}
    grads = {name: device.full(1, 1) for name in "ab"}
    opt.step(params, grads)
    with pytest.raises(TypeError, match="does not support item assignment"):
        opt.groups["a"]["lr"] = 0
    opt.groups = {**opt.groups, "b": {"lr_scale": 10}}
    opt.step(params, grads)
    opt.groups = None
    opt.step(params, grads)
    assert [device.read(param)[0] for param in params.values()] == [-5, -12]


def test_a_groups_function_is_asked_once_for_each_path(device, tmp_path):
    is_flat = mock.Mock(side_effect=lambda path, param: len(param.shape) < 2)
    groups = {is_flat: {"weight_decay": 0}, "late": {"weight_decay": 0.25}}
    opt = optim.AdamW(1, weight_decay=0.5, groups=groups)
    params = {"w": device.full((2, 2), 1), "b": device.full(2, 1), "late": device.full(2, 1)}
    grads = {path: device.full(param.shape, 0) for path, param in params.items()}
    opt.step(params, grads)
    opt.eps = 1
    opt.step(params, grads)
    assert [call.args for call in is_flat.mock_calls] == list(params.items())
    opt.save(tmp_path / "opt")
    with pytest.raises(ValueError, match="pass groups= again"):
        optim.load(tmp_path / "opt")
    optim.load(tmp_path / "opt", groups=groups).step(params, grads)
    assert [device.read(param).max() for param in params.values()] == [0.5**3, 1, 0.75**3]


def test_a_groups_function_must_give_one_answer():
    with pytest.raises(TypeError, match="True or False.*'w'"):
        optim.SGD(groups={lambda path, param: param > 0: {"lr": 1}}).step(
            {"w": np.ones(2)}, {"w": np.ones(2)}
        )


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (schedules.wsd(4, 8, decay=3, warmup=2, end=1), [0, 2, 4, 4, 4, 4, 3, 2, 1, 1]),
        (schedules.wsd(4, 2, decay=0), [4, 4, 0]),
        (schedules.inverse_sqrt(2, 2), [0, 1, 2, 2 * (2 / 3) ** 0.5, 2**0.5]),
        (schedules.join([schedules.linear(4, 4), 9, lambda n: n], (2, 3.0)), [4, 3, 9, 0, 1]),
    ],
)
def test_schedules(schedule, values):
    assert [*map(schedule, range(len(values)))] == pytest.approx(values)


def test_schedules_refuse_what_has_no_meaning():
    for make, message in (
        (lambda: schedules.wsd(1, 10, decay=8, warmup=3), "together cannot exceed"),
        (lambda: schedules.inverse_sqrt(1, 0), "warmup must be at least 1"),
        (lambda: schedules.join([1, 2], []), "one fewer boundaries"),
        (lambda: schedules.join([1, 2, 3], [5, 4]), "rising order"),
    ):
        with pytest.raises(ValueError, match=message):
            make()


@kernels.algorithm(lambda o, progress: (o.lr, o.shift), lambda p, g, state, c: (p - c[0] * g + c[1], state))
def shifted(param, grad, *, step=None, lr=1.0, shift=-1.0): ...


class Shifted(optim.Optimizer, kernel=shifted): ...


def test_a_users_options_may_be_negative_and_the_features_are_theirs_too(device):
    param, grad = device.full(1, 0), device.full(1, 1)
    shifted(param, grad, shift=-2)
    opt = Shifted(shift=lambda n: -n - 1.0, accumulate=2, ema=0.5, bounds=(-7, None))
    for _ in range(4):
        opt.step(param, grad)
    assert (device.read(param)[0], device.read(opt.state["0"]["ema"])[0]) == (-7, -5.5)


def test_an_option_takes_effect_on_a_subclass_that_reads_it():
    class Mine(optim.SGD):
        def describe(self):
            return self.bounds

    opt, param = Mine(5), np.ones(2)
    opt.bounds = (0, 1)
    opt.step(param, np.ones(2))
    assert opt.describe() == (0, 1) and (param == 0).all()


@pytest.mark.parametrize("guards", [{}, {"skip_nonfinite": True}])
def test_nadam_remembers_each_tensors_own_momenta(device, guards):
    """Two tensors reach one count under different options."""
    opt, params = (
        optim.NAdam(betas=(lambda n: 0.9 - 0.2 * n, 0.9), **guards),
        [device.full(1, 0), np.zeros(1)],
    )
    for used in ((0,), (1,), (0, 1)):
        opt.step(
            params, [grad if k in used else None for k, grad in enumerate((device.full(1, 1), np.ones(1)))]
        )
    common = 0.5 * (1 - 0.5 * 0.96**0.004) * (1 - 0.5 * 0.96**0.008)
    found = [own["mu_product"] for own in opt.state_dict()["carried"].values()]
    assert found == pytest.approx([0.9 * common, 0.7 * common], rel=1e-14)
