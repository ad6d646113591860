"""A resumed run is the run that was saved, or else the load or the step is refused."""

import copy

import numpy as np
import pytest

from fusestep import optim
from fusestep.optim import compat


def ones(*paths, size=1):
    return {path: np.ones(size, "f4") for path in paths}


def trained(opt, steps, path="w", size=1):
    params = ones(path, size=size)
    for _ in range(steps):
        opt.step(params, ones(path, size=size))
    return opt


def next_weight(opt, path="w"):
    opt.step(params := ones(path), ones(path))
    return pytest.approx(params[path][0], abs=1e-5)


def moments():
    """Return Adam's moments after 1,000 steps on a gradient of 1."""
    return {"exp_avg": np.ones(1, "f4"), "exp_avg_sq": np.full(1, 1 - 0.999**1000, "f4")}


def by_function(part):
    return optim.Partition({(lambda path, param: True): part})


def test_a_rate_that_was_set_is_resumed():
    (opt := optim.SGD(0.1)).lr = 0.001
    (resumed := optim.SGD(0.1)).load_state_dict(opt.state_dict())
    assert next_weight(resumed) == 0.999


def test_a_schedule_free_optimizer_is_saved_outside_averaged():
    opt = optim.ScheduleFreeAdamW(0.1)
    params = ones("w")
    for _ in range(3):
        opt.step(params, ones("w"))
    with opt.averaged(params), pytest.raises(ValueError, match="outside"):
        opt.state_dict()
    (resumed := optim.ScheduleFreeAdamW(0.1)).load_state_dict(opt.state_dict())
    resumed.step(params, ones("w"))
    assert params["w"] == pytest.approx(0.735, abs=1e-5)


@pytest.mark.parametrize("wrap", [lambda opt: opt, by_function])
def test_state_under_another_name_is_refused_but_a_new_expert_is_not(wrap):
    saved = trained(wrap(optim.SGD(0.1, momentum=0.9)), 100, "_orig_mod.w").state_dict()
    (opt := wrap(optim.SGD(0.1, momentum=0.9))).load_state_dict(saved)
    with pytest.raises(ValueError, match="claims"):
        next_weight(opt)
    opt.state["w"] = opt.state.pop("_orig_mod.w")
    opt.step(params := ones("w", "expert"), ones("w", "expert"))
    assert [params["w"][0], params["expert"][0]] == pytest.approx([0, 0.9], abs=1e-4)


def test_a_count_follows_its_entry():
    opt = trained(optim.Adam(0.1), 1000)
    opt.state["v"] = opt.state.pop("w")
    assert next_weight(opt, "v") == 0.9


@pytest.mark.parametrize("wrap", [lambda opt: opt, by_function])
def test_moments_without_a_count_are_neither_stepped_nor_saved(wrap):
    (opt := wrap(optim.Adam(0.1))).state["w"] = moments()
    for call in (opt.state_dict, lambda: next_weight(opt)):
        with pytest.raises(ValueError, match="without a step count"):
            call()
    opt.counts["w"] = 1000
    assert next_weight(opt) == 0.9


def test_prodigy_needs_its_carried_numbers_renamed_too():
    saved = trained(optim.Prodigy(), 5).state_dict()
    for key in ("state", "counts"):
        saved[key]["v"] = saved[key].pop("w")
    with pytest.raises(ValueError, match="carried"):
        optim.Prodigy().load_state_dict(saved)
    saved["carried"]["v"] = saved["carried"].pop("w")
    (opt := optim.Prodigy()).load_state_dict(saved)
    assert next_weight(opt, "v") == next_weight(trained(optim.Prodigy(), 5)).expected


@pytest.mark.parametrize("wrap", [lambda opt: opt, by_function])
def test_compat_takes_the_count_from_the_group_or_asks_for_it(wrap):
    saved = {"state": {0: moments()}, "param_groups": [{"params": [0]}]}
    with pytest.raises(ValueError, match="steps="):
        compat.load_state(wrap(optim.Adam(0.1)), "torch", saved)
    compat.load_state(opt := wrap(optim.Adam(0.1)), "torch", saved, steps=1000)
    assert next_weight(opt, "0") == 0.9
    saved["param_groups"][0]["step"] = 1000  # This is Apex's layout.
    compat.load_state(opt := wrap(optim.Adam(0.1)), "torch", saved)
    assert next_weight(opt, "0") == 0.9


def test_compat_needs_no_count_for_sgd_with_dampening():
    opt = optim.SGD(0.1, momentum=0.9, dampening=0.5)
    compat.load_state(opt, "torch", {"state": {0: {"momentum_buffer": np.ones(1, "f4")}}})
    assert next_weight(opt, "0") == 0.86


CLASSES = [
    pytest.param(name, marks=() if name in ("SGD", "Adam") else pytest.mark.integration)
    for name, cls in vars(optim).items()
    if getattr(cls, "__module__", "") == optim.SGD.__module__ and isinstance(cls, type)
]


@pytest.mark.parametrize("name", CLASSES)
def test_a_torch_class_without_step_goes_on_exactly_or_refuses(torch, drop_ins, name):
    options = {
        "SGD": {"momentum": 0.9, "dampening": 0.5},
        "Adagrad": {"lr_decay": 0.1},
        "AdaBound": {"base_lr": 0.1},
    }

    def make(param):
        param.grad = torch.tensor([[1.0, 2.0], [-3.0, 0.5]])
        return getattr(drop_ins, name)([param], lr=0.1, **options.get(name, {}))

    opt = make(param := torch.ones(2, 2))
    for _ in range(7):
        opt.step()
    saved = copy.deepcopy(opt.state_dict())
    saved["state"][0].pop("step", None)
    resumed = make(twin := param.clone())
    try:
        resumed.load_state_dict(saved)
    except ValueError as error:
        refusal = str(error)
    else:
        refusal = None
        opt.step()
        resumed.step()
    assert torch.equal(twin, param)
    assert refusal is None or ('"step"' in refusal and name != "SGD")


def test_param_names_in_another_order_are_refused(torch, drop_ins):
    def make(*names):
        return drop_ins.Adam([{"params": [(name, torch.ones(1))]} for name in names])

    saved = make("module.a", "module.b").state_dict()
    with pytest.raises(ValueError, match="another order"):
        make("b", "a").load_state_dict(saved)
    make("a", "b").load_state_dict(saved)
    make("b", "c").load_state_dict(saved)  # The layers were renumbered.


@pytest.mark.parametrize(("state_dtype", "size"), [(None, 8), ("bfloat16", 4), ("8bit", 2.03)])
def test_a_state_dtype_that_was_passed_converts_loaded_state(state_dtype, size):
    saved = trained(optim.Adam(0.1), 3, size=8192).state_dict()
    (opt := optim.Adam(0.1, state_dtype=state_dtype)).load_state_dict(saved)
    (late := by_function(optim.Adam(0.1, state_dtype=state_dtype))).load_state_dict(
        saved | {"algorithm": by_function(optim.Adam()).state_dict()["algorithm"]}
    )
    assert sum(array.nbytes for array in opt.state["w"].values()) / 8192 == pytest.approx(size, abs=0.01)
    for each in (opt, late):
        each.step(params := ones("w", size=8192), ones("w", size=8192))
        assert sum(array.nbytes for array in each.state["w"].values()) / 8192 == pytest.approx(size, abs=0.01)
        np.testing.assert_allclose(params["w"], 0.9, atol=0.01)


@pytest.mark.parametrize(("state_dtype", "size"), [(None, 8), ("bfloat16", 4), ("8bit", 2.03)])
def test_a_torch_class_converts_loaded_state(torch, drop_ins, state_dtype, size):
    param = torch.nn.Parameter(torch.ones(64, 128))
    param.grad = torch.ones(64, 128)
    (first := drop_ins.Adam([param], 0.1, state_dtype="float32")).step()
    (opt := drop_ins.Adam([param], 0.1, state_dtype=state_dtype)).load_state_dict(first.state_dict())
    assert 2 * opt.state[param]["exp_avg"].nbytes / 8192 == pytest.approx(size, abs=0.01)
    opt.step()
    np.testing.assert_allclose(param.detach(), 0.8, atol=0.01)


@pytest.mark.parametrize(("before", "after"), [(4000, 5000), (5000, 4000)])
def test_a_tensor_that_crosses_the_size_for_8_bits_resumes_to_the_same_bits(device, before, after):
    opt = optim.Adam(0.1, state_dtype="8bit")
    opt.step(device.full(before, 1), device.put(np.linspace(1, 2, before, dtype="f4")))
    opt.reindex("0", param := device.full(after, 1), np.arange(after) % before)
    assert (opt.state["0"]["exp_avg"].nbytes < 2 * after) == (after > before)
    (resumed := optim.Adam(0.1, state_dtype="8bit")).load_state_dict(opt.state_dict())
    opt.step(param, device.full(after, 1))
    resumed.step(twin := device.full(after, 1), device.full(after, 1))
    np.testing.assert_array_equal(device.get(twin), device.get(param))


def test_an_average_that_pruning_left_behind_is_refused():
    opt = trained(optim.Adam(0.1, ema=0.999), 3, size=4)
    saved = opt.state_dict()
    for slots in (opt.state["w"], saved["state"]["w"]):
        slots.update({name: slots[name][:1].copy() for name in ("exp_avg", "exp_avg_sq")})
    for call in (
        lambda: next_weight(opt),
        opt.state_dict,
        lambda: opt.averaged(ones("w")).__enter__(),
        lambda: optim.Adam(ema=0.999).load_state_dict(saved),
    ):
        with pytest.raises(ValueError, match="reindex"):
            call()
    del opt.state["w"]["ema"]
    assert next_weight(opt) == 0.9


def test_a_torch_class_refuses_such_an_average_too(torch, drop_ins):
    param = torch.ones(4)
    param.grad = torch.ones(4)
    (opt := drop_ins.Adam([param], 0.1, ema=0.999)).step()
    param.data = param.data[:2].clone()
    param.grad = torch.ones(2)
    opt.state[param].update({name: opt.state[param][name][:2].clone() for name in ("exp_avg", "exp_avg_sq")})
    for call in (opt.step, opt.state_dict, lambda: opt.averaged().__enter__()):
        with pytest.raises(ValueError, match="reindex"):
            call()
    del opt.state[param]["ema"]
    opt.load_state_dict(opt.state_dict())
    opt.step()
    np.testing.assert_allclose(param, 0.8, atol=1e-5)
