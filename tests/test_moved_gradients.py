"""An entry that moves in the middle of an accumulation takes its accumulated gradient along."""

import copy

import numpy as np
import pytest

from fusestep import optim


@pytest.mark.parametrize("is_saved", [False, True])
def test_two_entries_swap_their_accumulated_gradients(device, is_saved):
    a, b, opt = device.full(1, 0), device.full(1, 0), optim.SGD(1, momentum=0.5, accumulate=2)
    for _ in range(3):
        opt.step({"a": a, "b": b}, {"a": device.full(1, 1), "b": device.full(1, 10)})
    opt.state["a"], opt.state["b"] = opt.state["b"], opt.state["a"]
    opt.state["c"] = opt.state.pop("b")
    opt = copy.deepcopy(opt) if is_saved else opt
    opt.step({"c": a, "a": b}, {"c": device.full(1, 1), "a": device.full(1, 10)})
    assert np.concatenate([device.get(a), device.get(b)]).tolist() == [-2.5, -25]


def test_a_torch_entry_brings_back_no_gradient_of_an_accumulation_that_is_over():
    torch = pytest.importorskip("torch")
    from fusestep.optim.torch import SGD

    opt = SGD([param := torch.nn.Parameter(torch.zeros(1))], lr=1, accumulate=2)

    def step(*grads):
        for grad in grads:
            param.grad = torch.tensor([float(grad)])
            opt.step()

    step(1, 1, 100)
    entry = copy.deepcopy(opt.state[param])
    step(1)
    param.detach().zero_()
    opt.state[param] = entry
    step(1, 1)
    assert param.item() == -1
