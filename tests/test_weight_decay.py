"""Cautious weight decay, which acts only where it agrees with the step."""

import numpy as np
import pytest

from fusestep import kernels, optim
from support import runs
from support.algorithms import every_algorithm, every_case

DECAY = {"weight_decay": 0.3}


@every_case(refuses_caution=False)
def test_cautious_decay_follows_its_formula(device, algorithm, options):
    options = options | {"decoupled_weight_decay": True, "weight_decay": 0}
    plain, cautious = algorithm.cls(**options), algorithm.cls(**options | DECAY, cautious_decay=True)
    (start,) = runs.arrays([(7, 33)], 99, "f8")
    for step in range(4):
        without, param, grad = map(device.put, (start, start, *runs.arrays([(7, 33)], step, "f8")))
        plain.step(without, grad)
        cautious.step(param, grad)
        u = start - device.get(without)
        expected = start - u - options["lr"] * 0.3 * start * (u * start >= 0)
        np.testing.assert_allclose(start := device.get(param), expected, atol=1e-14)
    assert 0.2 < np.mean(u * start >= 0) < 0.8


@every_algorithm(refuses_caution=True)
def test_a_rule_with_its_own_decay_refuses_caution(algorithm):
    algorithm.cls(cautious_decay=False)
    state = kernels.new_state(algorithm.kernel, param := np.ones(2))
    for action in (
        lambda: algorithm.cls(cautious_decay=True),
        lambda: algorithm.kernel(param, np.ones(2), **state, step=1, cautious_decay=True),
    ):
        with pytest.raises(ValueError, match="own weight decay, and cannot take cautious_decay"):
            action()


def test_caution_in_one_group_and_turned_off_again(device):
    opt = optim.Lion(0.5, weight_decay=1, groups={"a": {"cautious_decay": True}})
    params, grads = ({path: device.array(values) for path in "ab"} for values in ([2, 2, np.inf], [1, -1, 0]))
    opt.step(params, grads)
    assert [device.read(own)[:2].tolist() for own in params.values()] == [[0.5, 2.5], [0.5, 1.5]]
    opt.groups, params["a"] = {"a": {"cautious_decay": False}}, device.array([2, 2, np.inf])
    opt.step(params, grads)
    assert device.read(params["a"]).tolist() == [0.5, 1.5, np.inf]


@pytest.mark.parametrize(("cls", "lr", "grad"), [(optim.SGD, 0.1, 1e-8), (optim.AdamW, 1e-8, 1)])
def test_cautious_decay_follows_a_step_too_small_to_move_the_weight(device, cls, lr, grad):
    param = device.array([1, 1, -1, -1], "f4")
    opt = cls(lr, weight_decay=0.25 / lr, decoupled_weight_decay=True, cautious_decay=True)
    opt.step(param, device.array([grad, -grad, grad, -grad], "f4"))
    assert device.read(param).tolist() == [0.75, 1, -1, -0.75]
