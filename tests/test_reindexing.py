"""State that follows a parameter whose rows are pruned, cloned and added to."""

import copy
import pickle

import numpy as np
import pytest

from fusestep import optim
from support import runs
from support.algorithms import every_case

INDEX = np.array([4, -1, 0, 0, 2, -1, 5])


def reindexed(device, opt, param, index, path="0"):
    values = device.get(param)[index]
    values[index < 0] = 0.25
    opt.reindex(path, new := device.put(values), index)
    return new


@every_case()
def test_each_slot_follows_its_rows(device, algorithm, options):
    opt, (param,) = runs.take_steps(device, algorithm.cls(**options, ema=0.5), [(6, 3)], range(2))
    before = opt.state_dict()
    new, fresh = reindexed(device, opt, param, INDEX), algorithm.cls(**options, ema=0.5)
    fresh.bind([new], [device.full((7, 3), 1)])
    assert opt.state["0"].keys() == before["state"]["0"].keys() and opt.counts["0"] == 2
    for name, old in before["state"]["0"].items():
        start = device.get(fresh.state["0"][name])
        expected = old if name == "col_var" else np.where(INDEX[:, None] < 0, start, old[INDEX])
        np.testing.assert_array_equal(device.get(opt.state["0"][name]), expected, name, strict=True)
    runs.take_steps(device, opt, [(7, 3)], [2], [new])
    assert np.isfinite(device.read(new)).all() and opt.counts["0"] == 3


@pytest.mark.parametrize(("dtype", "state_dtype"), [("bfloat16", "bfloat16"), ("f2", None), ("f4", "8bit")])
def test_formats_stay(device, dtype, state_dtype):
    opt, (param,) = runs.take_steps(device, optim.Adam(state_dtype=state_dtype), [(20, 768)], dtype=dtype)
    before, kinds = opt.state_dict()["state"]["0"], [*map(type, opt.state["0"].values())]
    new = reindexed(device, opt, param, INDEX)
    assert [*map(type, opt.state["0"].values())] == kinds
    for name, array in (after := opt.state_dict()["state"]["0"]).items():
        assert array.nbytes * 20 == before[name].nbytes * 7 and not np.asarray(array)[INDEX < 0].any()
        np.testing.assert_array_equal(
            np.asarray(array)[INDEX >= 0], np.asarray(before[name])[INDEX[INDEX >= 0]]
        )
    resumed, other = pickle.loads(pickle.dumps(opt)), device.put(device.get(new))
    found = [
        runs.take_steps(device, o, [(7, 768)], [5], [p], dtype) for o, p in ((opt, new), (resumed, other))
    ]
    assert runs.bits(device, *found[0]) == runs.bits(device, *found[1])
    assert opt.state["0"]["exp_avg"].nbytes == after["exp_avg"].nbytes


def test_pruning_everything_and_growing_again(device):
    opt, (param,) = runs.take_steps(device, optim.Adagrad(initial_accumulator_value=2), [(6, 3)])
    opt.reindex("0", device.full((0, 3), 0), [])
    opt.reindex("0", param, [-1.0] * 6)
    assert (device.read(opt.state["0"]["sum"]) == 2).all()


def test_in_a_partition_and_in_the_middle_of_an_accumulation(device):
    opt, param = optim.Partition({"*": optim.SGD(1, momentum=0.5)}, accumulate=2), device.full(3, 0)
    opt.step({"t": param}, {"t": optim.Masked(device.array([2, 4, 6]), [True, False, True])})
    new = reindexed(device, opt, param, np.array([2, 1, -1, 2]), "t")
    copy.deepcopy(opt).step({"t": new}, {"t": optim.Masked(device.full(4, 2), [True, False, False, False])})
    assert device.read(new).tolist() == [-4, 0, 0.25, -3]


@pytest.mark.parametrize(
    ("path", "shape", "index", "cause"),
    [
        ("0", (2, 3), [0, 6], "index 6 is out of range for 6 old rows"),
        ("0", (2, 3), [0, -2], "index -2 is out of range"),
        ("0", (2, 3), [0], "a number for each of the 2 new rows"),
        ("0", (2, 3), [0, 0.5], "must be integers"),
        ("0", (2, 3), [True, False], "numbers of its true rows"),
        ("0", (2, 4), [0, 1], "do not fit"),
        ("w", (2, 3), [0, 1], "no state has the path 'w'"),
    ],
)
def test_bad_input_changes_nothing(device, path, shape, index, cause):
    opt, params = runs.take_steps(device, optim.Adam(), [(6, 3)])
    before = runs.bits(device, opt, params)
    with pytest.raises((TypeError, ValueError), match=cause):
        opt.reindex(path, device.full(shape, 0), index)
    assert runs.bits(device, opt, params) == before


@pytest.mark.parametrize("name", ["Adam", "NAdam", "SGD", "ScheduleFreeAdamW"])
@pytest.mark.parametrize("options", [{}, {"state_dtype": "8bit", "ema": 0.5, "accumulate": 2}], ids=str)
def test_a_torch_class_does_as_the_plain_one(name, options):
    torch = pytest.importorskip("torch")
    from fusestep.optim import torch as drop_ins
    from support.torch_runs import through_a_file

    arrays, plain = runs.arrays([(20, 256), (3,)], 0), getattr(optim, name)(0.1, **options)
    params = [torch.tensor(array, requires_grad=True) for array in arrays]
    opt = getattr(drop_ins, name)(params, 0.1, **options)
    for step in range(6):
        if step == 3:
            old, arrays[0] = params[0], arrays[0][INDEX]
            params[0] = torch.nn.Parameter(old[INDEX])
            plain.reindex("0/0", arrays[0], INDEX)
            opt.reindex(old, params[0], torch.from_numpy(INDEX))
            assert old not in opt.state and opt.param_groups[0]["params"][0] is params[0]
        if step == 4:
            saved, opt = through_a_file(opt.state_dict()), type(opt)(params, 0.1, **options)
            opt.load_state_dict(saved)
        for param, grad in zip(params, grads := runs.arrays([a.shape for a in arrays], step), strict=True):
            param.grad = torch.from_numpy(grad)
        opt.step()
        plain.step([arrays], [grads])
    np.testing.assert_equal([param.detach().numpy() for param in params], arrays)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_torch_class_knows_which_averages_are_fresh_after_a_parameter_changes(by_hand):
    torch = pytest.importorskip("torch")
    from fusestep.optim.torch import SGD

    old, fresh, filled, new = (torch.zeros(2, requires_grad=True) for _ in range(4))
    opt = SGD([old, fresh, filled], 0.0, ema=0.5, skip_nonfinite=True)
    for param in old, fresh, filled:
        param.grad = torch.full([2], torch.inf)
    opt.step()  # The skipped step makes the averages, and leaves them fresh.
    opt.state[filled]["ema"].fill_(2)
    if by_hand:
        del opt.state[old]
        opt.param_groups[0]["params"][0] = new
    else:
        opt.reindex(old, new, [1, 0])
    for param in new, fresh, filled:
        param.detach().fill_(4)
        param.grad = torch.ones(2)
    opt.step()
    assert [own["ema"][0] for _, own in sorted(opt.state_dict()["state"].items())] == [4, 4, 3]


def test_a_torch_class_checks_the_parameters():
    torch = pytest.importorskip("torch")
    from fusestep.optim.torch import Adam

    one, other, new = (torch.zeros(2, requires_grad=True) for _ in range(3))
    opt = Adam([one, other])
    for arguments, cause in [
        ((new, one, [0, 1]), "not one of"),
        ((one, other, [0, 1]), "already one of"),
        ((one, new * 2, [0, 1]), "must be a leaf"),
        ((one, new, [0, 2]), "out of range for 2 old rows"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            opt.reindex(*arguments)
    assert opt.param_groups[0]["params"][0] is one


def test_a_frozen_parameter_has_nothing_to_reindex():
    opt = optim.Adam()
    opt.step({"a": np.ones(3), "b": np.ones(3)}, {"a": np.ones(3), "b": None})
    opt.reindex("b", np.ones(2), [0, 1])
    assert [*opt.state] == ["a"]


def test_packed_state_in_torch_refuses_another_width():
    torch = pytest.importorskip("torch")
    from fusestep.optim.torch import AdamW

    param = torch.ones(32, 256)
    param.grad, opt = torch.ones(32, 256), AdamW([param], state_dtype="8bit")
    opt.step()
    with pytest.raises(ValueError, match="rows do not fit"):
        opt.reindex(param, torch.ones(32, 128), range(32))


@pytest.mark.parametrize("reloads", [False, True])
def test_a_residual_that_pruning_has_left_behind_starts_again(device, reloads):
    (opt := optim.Adam(0.1)).step(device.full(4, 1, "bfloat16"), device.full(4, 1))
    opt.state["0"].update(
        {name: device.put(device.get(opt.state["0"][name])[:3]) for name in ("exp_avg", "exp_avg_sq")}
    )
    (opt := copy.deepcopy(opt) if reloads else opt).step(
        pruned := device.full(3, 1, "bfloat16"), device.full(3, 1)
    )
    np.testing.assert_allclose(device.read(pruned), 0.9, atol=2e-3)
    assert opt.state["0"]["residual"].shape == (3,)
