"""Leaves that bring their own gradients, and the containers that frameworks keep them in."""

import collections
import dataclasses
import functools
import types

import numpy as np
import pytest

from fusestep import optim
from support.lessons import lessons


class Tensor:
    def __init__(self, data, grad=None, **others):
        self.data, self.grad = data, grad
        vars(self).update(others)


class Slotted:
    __slots__ = ("_grad", "data")

    def __init__(self, data, grad):
        self.data, self._grad = data, grad

    grad = property(lambda self: self._grad)


@dataclasses.dataclass
class Record:
    data: object
    grad: object


class Subclass(np.ndarray):
    pass


def nested(data, grad):
    return Tensor(data, Tensor(grad))


@pytest.mark.parametrize("leaf", [Tensor, Slotted, Record, nested])
@pytest.mark.parametrize("pack", [list, iter, lambda leaves: dict(enumerate(leaves)).values()])
def test_leaves_bring_their_gradients(device, leaf, pack):
    leaves = [leaf(device.full(3, 1), device.full(3, k)) for k in (1, 2)]
    opt = optim.SGD(0.25, momentum=0.5)
    opt.step(pack(leaves))
    assert [device.read(own.data)[0] for own in leaves] == [0.75, 0.5] and list(opt.state) == ["0", "1"]


def test_an_array_with_a_grad_is_its_own_data():
    leaf = np.ones(3).view(Subclass)
    leaf.grad = np.ones(3)
    optim.SGD(0.25).step(leaf, zero_grads=True)
    assert (leaf == 0.75).all() and not leaf.grad.any()


@pytest.mark.parametrize("is_bound", [False, True])
def test_every_step_reads_them_again_and_plans_nothing(device, is_bound):
    a, b = (Tensor(device.full(2, 0), requires_grad=True) for _ in range(2))
    opt = optim.SGD(1)
    step = opt.bind([a, b]) if is_bound else lambda: opt.step([a, b])
    a.grad, b.grad = device.full(2, 1), device.full(2, 1)
    step()
    with lessons() as learnt:
        a.grad, b.grad = device.full(2, 2), None
        step()
        a.requires_grad, b.grad, b.data = False, device.full(2, 4), device.full(2, 100)
        step()
    assert (device.read(a.data)[0], device.read(b.data)[0]) == (-3, 96) and not learnt


def test_a_torch_model_by_position_and_by_name():
    torch = pytest.importorskip("torch")
    models = [torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)).double() for _ in range(3)]
    for model in models:
        model.load_state_dict(models[0].state_dict())
        model[0].bias.requires_grad = False
    theirs, listed, named = torch.optim.AdamW(models[0].parameters(), 0.1), optim.AdamW(0.1), optim.AdamW(0.1)
    for _ in range(3):
        for model in models:
            model.zero_grad()
            model(torch.ones(3).double()).square().sum().backward()
        theirs.step()
        listed.step(models[1].parameters())
        named.step(models[2].named_parameters())
    for model in models[1:]:
        torch.testing.assert_close(model.state_dict(), models[0].state_dict(), rtol=0, atol=1e-12)
    assert list(named.state) == ["0.weight", "1.weight", "1.bias"]


def test_what_is_wrong_with_a_leaf_is_named(device):
    good, opt = Tensor(device.full(2, 1), device.full(2, 1)), optim.SGD(1)
    for bad, message in (
        (device.full(2, 1), r"'bad' is a \w+, which has no \.grad; pass the gradients too"),
        (Tensor(device.full(2, 1), device.full(3, 1)), "gradient 'bad'.*shape"),
        (Tensor("text", device.full(2, 1)), "parameter 'bad'"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            opt.step({"good": good, "bad": bad})
    spent = iter([good])
    list(spent)
    with pytest.raises(ValueError, match="nothing left"):
        opt.step(spent)
    assert (device.read(good.data) == 1).all() and not opt.steps


@dataclasses.dataclass(frozen=True)
class Linear:
    weight: object
    bias: object = None
    width: int = 3
    activation: object = np.tanh


@dataclasses.dataclass(slots=True)
class Network:
    layers: object
    name: str = "net"


class Pair:
    def __init__(self, left, right):
        self.left, self.right = left, right

    def __tree_flatten__(self):
        return (self.left, self.right), None, ("left", "right")

    @classmethod
    def __tree_unflatten__(cls, metadata, children):
        return cls(*children)


@functools.cache
def register_pair():
    pytest.importorskip("optree").register_pytree_node_class(Pair, namespace="fusestep-tests")


def model(make):
    register_pair()
    extra = types.MappingProxyType({"pair": Pair(make(), collections.deque([make()]))})
    return Network([Linear(make(), make()), Linear(make()), extra])


PATHS = [
    *("layers/0/weight", "layers/0/bias", "layers/1/weight"),
    *("layers/2/pair/left", "layers/2/pair/right/0"),
]


@pytest.mark.parametrize("are_own", [False, True])
def test_dataclasses_and_registered_classes_are_branches(device, are_own):
    made, opt = [], optim.SGD(0.25, momentum=0.5)

    def param():
        made.append(device.full(3, 1))
        return Tensor(made[-1], device.full(3, 1)) if are_own else made[-1]

    opt.step(model(param), *[] if are_own else [model(lambda: device.full(3, 1))])
    assert list(opt.state) == PATHS and all((device.read(array) == 0.75).all() for array in made)


def test_a_dict_may_hold_a_dataclasses_gradients():
    layer = Linear(np.ones(2), np.ones(2))
    optim.SGD(1).step(layer, {"weight": np.ones(2), "bias": None})
    assert (layer.weight[0], layer.bias[0]) == (0, 1)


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
