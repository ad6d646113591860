"""A weight is never stepped with another's state, nor with a gradient that has been replaced."""

import numpy as np
import pytest

from fusestep import optim

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def sgd(**options):
    return optim.SGD(1, momentum=0.5, **options)


def in_parts(opt):
    def step(*trees):
        with opt.in_parts():
            opt.step(*trees)

    return step


WAYS = {
    "plain": lambda: sgd().step,
    "accumulate": lambda: sgd(accumulate=2).step,
    "in parts": lambda: in_parts(sgd()),
    "Partition": lambda: (
        optim.Partition(
            {"*": sgd(), "0": optim.SGD(2, momentum=0.5)},
        ).step
    ),
}


def refused_twice(match, device, arrays, step, *trees):
    before = [device.get(array).copy() for array in arrays]
    for _ in range(2):
        with pytest.raises(ValueError, match=match):
            step(*trees)
    assert np.array_equal([device.get(array) for array in arrays], before)


@pytest.mark.parametrize(("count", "stay"), [(2, 1), (2, 4), (30, 2)])
@pytest.mark.parametrize("way", ["plain", "accumulate", "in parts"])
def test_arrays_that_take_turns_are_refused_when_the_first_comes_back(device, way, count, stay):
    step = WAYS[way]()
    arrays = [device.full(2, 100 * number) for number in range(count)]
    for array in arrays:
        for _ in range(stay):
            step(array, device.full(2, 1))
    refused_twice("take turns under the path '0'", device, arrays, step, arrays[0], device.full(2, 1))


def test_arrays_of_zeros_end_right_once_they_have_names(device):
    opt = sgd()
    first, second = device.full(1, 0), device.full(1, 0)
    opt.step(first, device.full(1, 1))
    opt.step(second, device.full(1, -1))
    refused_twice("take turns", device, [first, second], opt.step, first, device.full(1, 1))
    opt.reset()
    first[...] = second[...] = 0
    for _ in range(4):
        opt.step({"first": first}, {"first": device.full(1, 1)})
        opt.step({"second": second}, {"second": device.full(1, -1)})
    assert [device.get(first)[0], device.get(second)[0]] == [-6.125, 6.125]


def test_unequal_turns_are_refused_when_both_have_come_back():
    opt, critic, generator = sgd(), np.zeros(2), np.ones(2)
    for array in [critic] * 5 + [generator] + [critic] * 5:
        opt.step(array, np.ones(2))
    with pytest.raises(ValueError, match="take turns"):
        opt.step(generator, np.ones(2))


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_views_that_are_made_afresh_are_recognised(kind, request):
    opt = sgd()
    rows = np.zeros((2, 3), "f4") if kind == "numpy" else request.getfixturevalue("torch").zeros(2, 3)
    for row in (0, 1):
        opt.step({"w": rows[row]}, {"w": np.ones(3)})
    with pytest.raises(ValueError, match="take turns under the path 'w'"):
        opt.step({"w": rows[0]}, {"w": np.ones(3)})


@pytest.mark.parametrize("stay", [1, 20])
@pytest.mark.parametrize("way", ["plain", "accumulate", "in parts"])
def test_going_back_to_the_best_weights_is_no_mistake(device, way, stay):
    step, best, grad, trials = WAYS[way](), device.full(2, 0), device.full(2, 1), []
    for _ in range(4):
        for _ in range(stay):
            step(best, grad)
        trials.append(device.put(device.get(best)))
        for _ in range(stay):
            step(trials[-1], grad)
    assert (device.get(trials[-1]) < 0).all()


def test_other_ways_back_to_the_best_weights():
    opt, grad = sgd(), np.ones(2)
    weights, best = np.zeros(2), np.zeros(2)
    for step in range(60):  # Two buffers swap places.
        opt.step(weights, grad)
        if step % 10 == 4:
            best[...] = weights
        elif step % 10 == 9:
            weights, best = best, weights
    opt, kept = sgd(), [np.zeros(2)]
    for step in range(30):  # Every step has a new array, and all are kept.
        opt.step(kept[-1], grad)
        kept.append(kept[-1] * 0.9)
        if step % 10 == 9:
            opt.step(kept[3], grad)
    assert opt.steps == 33


def test_without_state_arrays_may_take_turns_between_updates():
    opt, pair = optim.SGD(1, accumulate=2), np.zeros((2, 1))
    for call in range(12):
        opt.step(pair[call // 2 % 2], np.full(1, 1.0 + call // 2 % 2))
    assert pair.tolist() == [[-3], [-6]]
    with pytest.raises(ValueError, match="take turns"):  # Now their gradients would be mixed.
        for call in range(6):
            opt.step(pair[call % 2], np.ones(1))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("lists", [("ab", "b"), ("b", "ab"), ("ab", "ba")], ids=str)
def test_an_array_that_leaves_its_state_behind_is_refused(device, lists, way):
    step, params = WAYS[way](), {name: device.full(2, 1) for name in "ab"}
    before, after = (
        [[params[name] for name in names], [device.full(2, 1) for _ in names]] for names in lists
    )
    for _ in range(2):
        step(*before)
    refused_twice("was under the path", device, params.values(), step, *after)
    step(*before)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_filtered_list_is_accepted_once_the_entry_has_moved_too(device, accumulate):
    opt, first, second = (
        optim.SGD(1, momentum=0.9, accumulate=accumulate),
        device.full(1, 1),
        device.full(1, 1),
    )
    for _ in range(accumulate):
        opt.step([first, second], [device.full(1, 100), device.full(1, 0)])
    refused_twice("'0' was under the path '1'", device, [second], opt.step, [second], [device.full(1, 0)])
    opt.state["0"] = opt.state.pop("1")
    for _ in range(accumulate):
        opt.step([second], [device.full(1, 0)])
    assert device.get(second) == 1


@pytest.mark.parametrize("buffers", [1, 2])
def test_buffers_may_be_staged_under_many_paths(device, buffers):
    opt, weights, staging = sgd(), np.zeros((3, 2), "f4"), [device.full(2, 0) for _ in range(buffers)]
    for call in range(12):
        layer, buffer = call % 3, staging[call % buffers]
        buffer[...] = weights[layer]
        opt.step({str(layer): buffer}, {str(layer): device.full(2, layer)})
        weights[layer] = device.get(buffer)
    assert weights[:, 0].tolist() == [0, -6.125, -12.25]


def test_weights_may_be_tied_and_untied():
    opt, first, second, grad = sgd(), np.zeros(1), np.ones(1), np.ones(1)
    for params in ([first, second], [second, second], [first, second]):
        opt.step(params, [grad, grad])
    other = sgd()
    for params in ([first, first], [second, first]):
        other.step(params, [grad, grad])
    assert opt.steps + other.steps == 5


@pytest.mark.parametrize(
    "given", [lambda g: g, lambda g: g.detach(), lambda g: g.numpy()], ids=["itself", "detached", "numpy"]
)
@pytest.mark.parametrize("way", ["bind", "late bind", "bind and load", "step", "accumulate"])
def test_a_gradient_that_is_no_longer_the_parameters_is_refused(torch, given, way):
    param = torch.nn.Parameter(torch.ones(1))
    opt = optim.SGD(0.1, accumulate=2 if way == "accumulate" else 1)
    if way == "late bind":
        opt.step({"w": param}, {"w": torch.zeros(1)})
    param.grad = torch.ones(1)
    trees = {"w": param}, {"w": given(old := param.grad)}
    step = (lambda: opt.step(*trees)) if way == "step" else opt.bind(*trees)
    for _ in range(opt.accumulate):
        step()
    if way == "bind and load":
        opt.load_state_dict(opt.state_dict())
    for param.grad in (None, torch.full((1,), -3.0)):
        with pytest.raises(ValueError, match="'w'.*not any more.*clone"):
            step()
    for _ in range(opt.accumulate):
        opt.step({"w": param})
    assert param.item() == pytest.approx(1.2)
    for _ in range(opt.accumulate):
        opt.step({"w": param}, {"w": old.clone()})
    assert param.item() == pytest.approx(1.1)


def test_a_bound_none_is_refused_once_it_hides_a_gradient(torch):
    used, unused, left_out = params = [torch.nn.Parameter(torch.ones(1)) for _ in range(3)]
    used.grad, left_out.grad = torch.ones(1), torch.ones(1)
    step = optim.SGD(1).bind(params, [used.grad, None, None])
    step()
    unused.grad = torch.ones(1)
    for _ in range(2):
        with pytest.raises(ValueError, match="'1' had no .grad when it was bound"):
            step()
    assert [param.item() for param in params] == [0, 1, 1]


@pytest.mark.parametrize("way", ["step", "bind", "in parts", "new optimizer"])
def test_a_frozen_parameter_is_skipped(torch, way):
    frozen, free = params = [torch.nn.Parameter(torch.ones(1)) for _ in range(2)]
    frozen.grad, free.grad = grads = [torch.ones(1), torch.ones(1)]
    opt = optim.SGD(0.1)
    step = {
        "step": lambda: opt.step(params, grads),
        "bind": opt.bind(params, grads),
        "in parts": lambda: in_parts(opt)(params, grads),
        "new optimizer": lambda: optim.SGD(0.1).step(params, grads),
    }[way]
    step()
    frozen.requires_grad_(False)
    for _ in range(5):
        step()
    assert [frozen.item(), free.item()] == pytest.approx([0.9, 0.4])
    opt.step([frozen.data], [frozen.grad])
    frozen.requires_grad_(True)
    step()
    assert frozen.item() == pytest.approx(0.7)
