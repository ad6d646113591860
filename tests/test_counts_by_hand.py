"""Counts and state that are set by hand, and blocks that overlap, in the plain and the torch classes."""

import copy

import numpy as np
import pytest

from fusestep import optim

torch = pytest.importorskip("torch")

from fusestep.optim.torch import SGD, NAdam  # noqa: E402


def step(opt, param, grad=1.0):
    param.grad = torch.full_like(param, grad)
    opt.step()


@pytest.mark.parametrize("is_in_place", [True, False])
def test_a_torch_class_rolls_nadam_back_as_torchs_own_does(is_in_place):
    def run(cls):
        opt = cls([param := torch.ones(1, dtype=torch.float64, requires_grad=True)], 0.1)
        step(opt, param)
        saved = copy.deepcopy(opt.state[param])
        for _ in range(3):
            step(opt, param, 2)
        for name, value in saved.items():
            if is_in_place:
                opt.state[param][name].copy_(value)
            else:
                opt.state[param][name] = value
        step(opt, param)
        return param.item()

    assert run(NAdam) == pytest.approx(run(torch.optim.NAdam), rel=1e-6)


def test_a_rolled_back_nadam_steps_as_a_new_one_that_is_given_the_same():
    used, param = optim.NAdam(0.1), np.ones(1)
    used.step([param], [np.ones(1)])
    saved = {name: array.copy() for name, array in used.state["0"].items()}
    for _ in range(3):
        used.step([param], [np.ones(1)])
    results = []
    for opt in (used, optim.NAdam(0.1)):
        opt.state["0"] = copy.deepcopy(saved)
        opt.counts["0"] = opt.steps = 1
        opt.step([param := np.ones(1)], [np.ones(1)])
        results.append(param[0])
    assert results[0] == results[1] < 1


def test_overlapping_averaged_blocks_of_a_torch_class_restore_the_weight():
    opt = SGD([param := torch.ones(1, requires_grad=True)], 0.1, ema=0.5)
    for _ in range(3):
        step(opt, param)
    first, second = opt.averaged(), opt.averaged()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert param.item() == pytest.approx(0.7875)
    assert param.item() == pytest.approx(0.7)
