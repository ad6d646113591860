"""Arrays for `lr_scale` and `bounds` in every way to save and load, and in the torch classes."""

import copy
import io
import json
import pickle

import numpy as np
import pytest
import safetensors

from fusestep import optim
from support.copies import COPIES, through_a_file

GRADS = np.random.default_rng(0).normal(size=(4, 5, 3)).astype("f4")
SCALE = np.arange(5, dtype="i1")[:, None]
LOW = np.array([-0.1, -np.inf, -0.3])
HIGH = np.linspace(0.05, 0.4, 15).reshape(5, 3).astype("bfloat16")


@pytest.mark.parametrize("route", COPIES)
@pytest.mark.parametrize("place", ["class", "group", "partition"])
def test_a_resumed_run_has_the_same_bits(device, route, place, tmp_path):
    def run(resume):
        arrays = {"lr_scale": device.put(SCALE), "bounds": (device.put(LOW), device.put(HIGH))}
        opt = {
            "class": lambda: optim.Adam(0.1, **arrays),
            "group": lambda: optim.Adam(0.1, groups={"*": arrays}),
            "partition": lambda: optim.Partition({"*": optim.Adam(0.1)}, **arrays),
        }[place]()
        param = device.full((5, 3), 0)
        for grad in GRADS:
            opt.step(param, device.put(grad))
            opt = resume(opt, tmp_path)
        return device.get(param)

    np.testing.assert_equal(run(COPIES[route]), run(lambda opt, _: opt))


def test_a_file_keeps_each_array_as_a_tensor_and_never_expands_it(tmp_path):
    scale = np.broadcast_to(SCALE, (5, 10**6))
    optim.Adam(lr_scale=scale, bounds=(LOW.astype(">f8"), 1)).save(tmp_path / "opt")
    with safetensors.safe_open(tmp_path / "opt", "np") as opened:
        assert json.loads(opened.metadata()["requires"]) == ["option arrays"]
        options = json.loads(opened.metadata()["config"])["options"]
        np.testing.assert_array_equal(opened.get_tensor(options["lr_scale"]["tensor"]), SCALE, strict=True)
        np.testing.assert_array_equal(opened.get_tensor(options["bounds"][0]["tensor"]), LOW, strict=True)


def test_no_way_to_save_repeats_an_array(tmp_path):
    scale = np.broadcast_to(np.arange(1000.0), (10**6, 1000))
    opt = optim.SGD()
    opt.groups = {path: {"lr_scale": scale} for path in "abcd"}
    opt.save(tmp_path / "opt")
    assert (tmp_path / "opt").stat().st_size < 12_000
    assert len(pickle.dumps(optim.SGD(lr_scale=scale))) < 12_000
    groups = optim.load(tmp_path / "opt").groups
    groups["a"]["lr_scale"][...] = 0
    np.testing.assert_equal(groups["b"]["lr_scale"], scale[:1])


def test_an_array_that_cannot_be_saved_or_read_is_named(tmp_path):
    with pytest.raises(TypeError, match="lr_scale .* complex"):
        optim.SGD(lr_scale=np.ones(2, complex)).save(tmp_path / "opt")
    config = optim.SGD(lr_scale=[1, 2]).get_config()
    config["options"]["lr_scale"]["shape"] = [3]
    with pytest.raises(ValueError, match="lr_scale is damaged"):
        optim.from_config(config)


def test_loaded_arrays_can_be_edited_assigned_again_or_replaced(device, tmp_path):
    optim.SGD(1, lr_scale=device.array([1, 2]), bounds=(0, device.array([9, 9]))).save(tmp_path / "opt")
    opt = optim.load(tmp_path / "opt")
    opt.lr_scale[0] = 3
    opt.bounds = (2.5, opt.bounds[1])
    opt.step(param := device.full(2, 0), grad := device.full(2, -1))
    assert device.get(param).tolist() == [3, 2.5]
    optim.load(tmp_path / "opt", lr_scale=device.array([0, 1])).step(param, grad)
    assert device.get(param).tolist() == [3, 3.5]


@pytest.mark.parametrize("present", [1.0, np.ones(1), np.array([5, 5]), np.array([1, 2])], ids=str)
def test_a_state_dict_has_an_array_that_was_assigned(present, tmp_path):
    opt = optim.SGD(1)
    opt.lr_scale = np.array([1, 2])
    resumed = optim.SGD(1, lr_scale=present)
    resumed.load_state_dict(json.loads(json.dumps(through_a_file(opt, tmp_path).state_dict())))
    assert resumed.lr_scale.tolist() == [1, 2]
    assert (resumed.lr_scale is present) == np.array_equal(present, [1, 2])


def test_an_array_that_is_pickled_beside_the_optimizer_stays_its_array():
    scale, opt = pickle.loads(pickle.dumps((SCALE, optim.SGD(lr_scale=SCALE))))
    assert opt.lr_scale is scale


def torch_run(torch, drop_ins, bounds, resume=None):
    param = torch.nn.Parameter(torch.zeros(5, 3))
    opt = drop_ins.Adam([param], 0.1, bounds=bounds)
    for grad in GRADS:
        param.grad = torch.tensor(grad)
        opt.step()
        if resume:
            torch.save(opt.state_dict(), file := io.BytesIO())
            opt = drop_ins.Adam([param], **resume)
            opt.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return param.detach().numpy()


@pytest.mark.parametrize("form", ["tensors", "arrays", "lists", "one tensor", "scipy"])
def test_a_torch_class_clamps_as_torch_would(torch, drop_ins, form):
    low, high = LOW.astype("f4"), np.array([0.2, 0.1, np.inf], "f4")
    bounds = {
        "tensors": (torch.tensor(low), torch.tensor(high)),
        "arrays": [low, high],
        "lists": (low.tolist(), high.tolist()),
        "one tensor": torch.tensor(np.array([low, high])),
        "scipy": pytest.importorskip("scipy.optimize").Bounds(low, high),
    }[form]
    theirs = torch.nn.Parameter(torch.zeros(5, 3))
    opt = torch.optim.Adam([theirs], 0.1)
    for grad in GRADS:
        theirs.grad = torch.tensor(grad)
        opt.step()
        theirs.data.clamp_(torch.tensor(low), torch.tensor(high))
    found = torch_run(torch, drop_ins, bounds)
    np.testing.assert_allclose(found, theirs.detach(), atol=1e-6)
    np.testing.assert_equal(torch_run(torch, drop_ins, bounds, resume={"lr": 1.0}), found)


def test_a_torch_group_saves_an_open_end_inside_an_array(torch, drop_ins):
    opt = drop_ins.SGD([{"params": [torch.zeros(2)], "bounds": (np.array([0, None]), np.array([None, 1]))}])
    assert [end.tolist() for end in opt.state_dict()["param_groups"][0]["bounds"]] == [
        [0, -np.inf],
        [np.inf, 1],
    ]
    opt.load_state_dict(opt.state_dict())


def test_a_torch_group_may_change_its_bounds_in_any_way(torch, drop_ins):
    param = torch.nn.Parameter(torch.zeros(2))
    high = torch.tensor([1.0, 2])
    opt = drop_ins.SGD([{"params": [param], "bounds": (None, high)}], lr=100)

    def step():
        param.grad = -torch.ones(2)
        opt.step()
        return param.tolist()

    assert step() == [1, 2] and high._version == 0
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    high += 1
    assert step() == [2, 3]
    for ends in ([4, 5], [6, 7]):
        opt.param_groups[0]["bounds"] = (0, torch.tensor(ends))
        assert step() == ends
    opt = drop_ins.SGD([{"params": [param], "bounds": (0, ends)}], lr=100)
    assert step() == [6, 7]
    ends[0] = 8
    assert step() == [8, 7]


def test_the_torch_classes_leave_lr_scale_to_timm(torch, drop_ins):
    param = torch.nn.Parameter(torch.zeros(2))
    param.grad = -torch.ones(2)
    opt = drop_ins.SGD([{"params": [param], "lr_scale": 0.5}], lr=1)
    drop_ins.Partition([opt]).step()
    assert param.tolist() == [1, 1]
    for make in (
        lambda: drop_ins.SGD([param], lr_scale=2),
        lambda: drop_ins.Partition([drop_ins.SGD([param])], lr_scale=2),
    ):
        with pytest.raises(TypeError, match="lr_scale.*timm"):
            make()
    with pytest.raises(AttributeError, match="lr_scale would have no effect"):
        drop_ins.SGD([param]).lr_scale = 2
