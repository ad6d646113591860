"""Single values at the places where two features of the plain classes meet."""

import copy
import tracemalloc
import types
import weakref

import numpy as np
import pytest

from fusestep import kernels, optim
from fusestep.optim.checkpoint import file as checkpoint
from support.processes import python


def ones(device, *names, dtype="float32"):
    return {name: device.full(2, 1, dtype) for name in names}


def stepped(opt, params, steps, device):
    for _ in range(steps):
        opt.step(params, ones(device, *params))
    return opt


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


# Saving and loading


def test_prodigy_forgets_deleted_state_with_or_without_a_reload_and_recalls_it_if_it_is_put_back(device):
    def run(reloads=False, puts_back=False, deletes=True):
        params = ones(device, "a", "b")
        opt = stepped(optim.Prodigy(d0=0.01), params, 8, device)
        aside = opt.state.pop("b") if deletes else None
        if puts_back:
            assert opt.d
            opt.state["b"] = aside
        opt = stepped(copy.deepcopy(opt) if reloads else opt, {"a": params["a"]}, 4, device)
        return opt.d, device.read(params["a"])[0]

    assert run() == run(reloads=True) != run(deletes=False) == run(puts_back=True)


def test_a_header_too_long_to_load_replaces_nothing(tmp_path, monkeypatch):
    opt, table = optim.SGD(accumulate=2), np.zeros((1000, 1))
    opt.save(file := tmp_path / "opt")
    opt.step(table, optim.Rows(range(1000), np.ones((1000, 1))))
    monkeypatch.setattr(checkpoint, "_LONGEST_HEADER", 4000)
    with pytest.raises(ValueError, match="save after the step that applies them"):
        opt.save(file)
    assert not optim.load(file).state_dict()["state"]


@pytest.mark.parametrize("cls", [optim.Prodigy, optim.ScheduleFreeAdamW, optim.NAdam])
def test_carried_numbers_left_under_an_old_path_are_refused(cls):
    (opt := cls()).step({"old": np.ones(2)}, {"old": np.ones(2)})
    saved = opt.state_dict()
    renamed = saved | {key: {"new": saved[key]["old"]} for key in ("state", "counts")}
    with pytest.raises(ValueError, match="no .carried. numbers for 'new'"):
        cls().load_state_dict(renamed)


@pytest.mark.parametrize("make", [optim.ScheduleFreeAdamW, optim.ASGD, lambda: optim.SGD(ema=0.5)])
def test_saving_inside_averaged_is_refused(device, tmp_path, make):
    opt = stepped(make(), params := ones(device, "a"), 2, device)
    with opt.averaged(params), pytest.raises(ValueError, match="save both outside the block"):
        opt.save(tmp_path / "opt")
    assert not (tmp_path / "opt").exists()


# Edits of the state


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


def test_8_bit_state_that_an_edit_has_widened_is_named(device):
    (opt := optim.Adam(state_dtype="8bit")).step(device.full(8000, 1), device.full(8000, 1))
    values = {name: np.asarray(array)[:5000].copy() for name, array in opt.state["0"].items()}
    other, pruned = copy.deepcopy(opt), device.full(5000, 1)
    opt.state["0"] = {name: device.put(own) for name, own in values.items()}
    with pytest.warns(UserWarning, match="8-bit state of '0' was replaced by float32"):
        opt.step(pruned, device.full(5000, 1))
    other.state["0"] = kernels.new_state(kernels.adam, pruned, dtype="8bit")
    for name, own in values.items():
        other.state["0"][name][...] = own
    other.step(pruned, device.full(5000, 1))


INDICES = [
    3,
    -1,
    (2, 299),
    (np.int64(1), slice(None, None, -7)),
    slice(2, 5),
    (..., 0),
    slice(3, 3),
    [4, 0],
    ...,
]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_part_of_8_bit_state_is_read_and_written_as_in_an_array(device, rng, index):
    moment = kernels.new_state(kernels.adam, device.full((15, 300), 1), dtype="8bit")["exp_avg"]
    moment[...] = expected = rng.integers(1, 16, (15, 300)).astype("f4")
    np.testing.assert_array_equal(moment[index], expected[index], strict=True)
    moment[index] = expected[index] = -2
    np.testing.assert_array_equal(moment, expected)


# Averages


def test_bounds_hold_for_the_schedule_free_average(device):
    param, opt, goal = (
        device.full(3, 0.3),
        optim.ScheduleFreeAdamW(0.01, bounds=(0, 1)),
        np.array([-1, 2, 0.5]),
    )
    for _ in range(1000 if device.is_gpu else 5000):
        opt.step(param, device.array(device.read(param) - goal))
    with opt.averaged(param):
        np.testing.assert_allclose(device.read(param), [0, 1, 0.5], atol=0.04 if device.is_gpu else 0.01)


@pytest.mark.parametrize("ema", [None, 0.5])
def test_schedule_free_shows_its_own_average_once_however_deep_the_blocks(device, ema):
    opt = stepped(optim.ScheduleFreeAdamW(0.1, ema=ema), params := ones(device, "a"), 3, device)
    opt.ema = None
    with opt.averaged(params):
        with opt.averaged(params):
            assert device.read(params["a"]) == pytest.approx(0.8)
        assert device.read(params["a"]) == pytest.approx(0.8)
    assert device.read(params["a"]) == pytest.approx(0.79)


def test_every_weight_that_can_be_is_restored():
    leaves = {name: types.SimpleNamespace(data=np.ones(2), grad=np.ones(2)) for name in "abcd"}
    (opt := optim.SGD(1, ema=0.5)).step(leaves)
    with (
        pytest.raises(ValueError, match=r"\['a', 'd'\] still hold their averages") as caught,
        opt.averaged(leaves),
    ):
        leaves["a"].data.flags.writeable = False
        leaves["c"].data, leaves["d"].data = leaves["c"].data.copy(), leaves["d"].data[:1].copy()
    assert [leaf.data[0] for leaf in leaves.values()] == [0.5, 0, 0, 0.5]
    np.testing.assert_array_equal(caught.value.weights["a"], [0, 0])


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize("early", ["bind", "a skipped step"])
def test_an_average_starts_from_the_weights_of_its_first_step(device, early, reloads):
    param, opt = device.full(2, 0), optim.SGD(0, ema=0.999, skip_nonfinite=True)
    opt.bind(param, device.full(2, 1)) if early == "bind" else opt.step(param, device.full(2, np.nan))
    opt = copy.deepcopy(opt) if reloads else opt
    param[...] = 5
    for _ in range(2):
        with opt.averaged(param):
            assert (device.read(param) == 5).all()
        opt.step(param, device.full(2, 1))


def test_an_average_that_the_user_has_filled_in_is_kept(device):
    opt = optim.SGD(0, ema=0.5)
    step = opt.bind(device.full(2, 0), device.full(2, 1))
    opt.state["0"]["ema"][...] = 8
    step()
    assert (device.read(opt.state["0"]["ema"]) == 4).all()


# Accumulation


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
    opt = stepped(optim.SGD(0.25, accumulate=2), params := ones(device, "a", "b"), calls, device)
    total = weakref.ref(opt._accumulator.gradients.state.entries["b"]["grad_sum"])
    del opt.state["b"]
    opt.step(
        params if is_listed else {"a": params["a"]}, ones(device, "a") | ({"b": None} if is_listed else {})
    )
    assert total() is None
    assert device.read(params["b"])[0] == (0.625 if is_listed and calls == 3 else 0.75)


# The user's own arrays


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("lists", [("ab", "b"), ("b", "ab"), ("ab", "ba")], ids=str)
def test_an_array_that_moves_to_another_path_is_named_once(device, lists, accumulate):
    params, opt = ones(device, "a", "b"), optim.Adam(accumulate=accumulate)
    with pytest.warns(UserWarning, match="under other paths in an earlier step") as caught:
        for names in lists:
            for _ in range(2):
                opt.step([params[name] for name in names], [*ones(device, *names).values()])
    assert len(caught) == 1


def test_a_staging_buffer_and_state_that_moves_with_its_array_are_no_mistakes():
    (first, second), opt = np.ones((2, 3)), optim.Adam()
    for layer in "abab":
        opt.step({layer: first}, {layer: np.ones(3)})
    (opt := optim.Adam()).step([first, second], [np.ones(3)] * 2)
    opt.state["0"], opt.state["1"] = opt.state["1"], opt.state["0"]
    opt.step([second, first], [np.ones(3)] * 2)


def test_a_leaf_whose_data_is_a_copy_is_refused():
    class Leaf:
        grad = np.ones(2)

        def __init__(self, read):
            self.array, self.read = np.ones(2), read

        data = property(lambda self: self.read(self.array))

    optim.SGD(1).step([leaf := Leaf(np.ravel)])
    assert not leaf.array.any()
    with pytest.raises(TypeError, match=r"\.data of parameter '1' is a copy"):
        optim.SGD(1).step([leaf, Leaf(np.copy)])


def test_deep_and_cyclic_trees_on_a_small_stack():
    code = """
        import threading
        def run():
            try:
                opt.step(cycle, cycle)
            except ValueError as error:
                print(error)
            opt.step(deep, deep_grads)
        opt, cycle, deep, deep_grads = optim.SGD(1), [], (param := np.ones(1)), np.ones(1)
        opt.step([np.ones(1)], [np.ones(1)])
        cycle.append(cycle)
        for _ in range(990):
            deep, deep_grads = [deep], [deep_grads]
        threading.stack_size(128 * 1024)
        (thread := threading.Thread(target=run)).start()
        thread.join()
        print(param)
    """
    assert python(code).splitlines() == ["params contains itself (a cycle), or is nested too deeply", "[0.]"]


def test_an_optimizer_is_a_part_of_one_partition_at_a_time(device):
    part = optim.SGD(optim.schedules.linear(1, 4))
    first = optim.Partition({"*": part})
    stepped(first, ones(device, "a"), 2, device)
    assert (part.steps, part.lr) == (2, 0.5)
    with pytest.raises(ValueError, match="is a part already"):
        optim.Partition({"*": part})
    del first
    assert optim.Partition({"*": part}).parts["*"].lr == 1


# Memory


def test_8_bit_state_is_read_and_edited_with_little_memory():
    size = 1 << 22
    moment = kernels.new_state(kernels.adam, np.ones((size // 512, 512), "f4"), dtype="8bit")["exp_avg"]
    assert max(peak_of(lambda: moment[7, 3]), peak_of(lambda: moment.__setitem__((7, 3), 1))) < 20_000
    for edit in (
        lambda: moment.__imul__(0.5),
        lambda: moment.__setitem__([1, 5], 0),
        lambda: np.asarray(moment),
    ):
        assert peak_of(edit) < 4.2 * size


@pytest.mark.parametrize("state_dtype", ["float32", "8bit"])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_takes_one_states_worth_of_memory(duplicate, state_dtype):
    (opt := optim.Adam(state_dtype=state_dtype)).step(*np.ones((2, 1 << 20), "f4"))
    assert peak_of(lambda: duplicate(opt)) < 1.1 * sum(own.nbytes for own in opt.state["0"].values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("reloads", [False, True])
def test_averaged_holds_one_copy_of_the_weights(dtype, reloads):
    def enter():
        with opt.averaged(param):
            pass

    (opt := optim.ScheduleFreeAdamW()).step(param := np.ones(1 << 20, dtype), np.ones(1 << 20, dtype))
    enter()
    opt = copy.deepcopy(opt) if reloads else opt
    assert peak_of(enter) < 1.1 * param.nbytes
