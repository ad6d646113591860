"""Cautious weight decay, which acts only where it agrees with the step."""

import numpy as np
import pytest

from fusestep import kernels, optim
from support import runs
from support.algorithms import every_algorithm, every_case

DECAY = {"weight_decay": 0.3}


@every_case(refuses_caution=False, scales_decay=False)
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


@every_case(scales_decay=True)
def test_a_rule_scales_its_cautious_decay_as_it_does_any_other(device, algorithm, options):
    def run(sign, **decay):
        opt = algorithm.cls(**options | {"decoupled_weight_decay": True} | decay)
        param = device.array([100, -90, 80], "f8")
        for step in range(1, 4):
            opt.step(param, device.array(np.array([1, -2, 3]) * sign * 3**step, "f8"))
        return device.read(param).tolist()

    towards_zero = -1 if options.get("maximize") else 1
    cautious = DECAY | {"cautious_decay": True}
    assert run(towards_zero, **cautious) == run(towards_zero, **DECAY) != run(towards_zero, weight_decay=0)
    assert run(-towards_zero, **cautious) == run(-towards_zero, weight_decay=1e-300)


def test_lamb_takes_the_norm_of_the_masked_update():
    param = np.array([3.0, 4.0])
    optim.LAMB(0.1, eps=0, weight_decay=0.5, cautious_decay=True).step(param, np.array([1.0, -1.0]))
    update = np.array([1 + 0.5 * 3, -1])
    np.testing.assert_allclose(param, [3, 4] - 0.1 * 5 * update / np.linalg.norm(update))


def test_a_users_rule_hands_over_only_plain_decay():
    def declared(coefficients):
        @kernels.algorithm(
            coefficients, lambda p, g, s, c: (p - c[0] * g - c[1] * p, s), decays="unless cautious"
        )
        def descend(param, grad, *, step=None, lr=0.25): ...

        return descend

    options = {"weight_decay": 1, "decoupled_weight_decay": True, "cautious_decay": True}
    plain = declared(lambda o, progress: (o.lr, o.lr * progress.weight_decay))
    plain(param := np.ones(2), np.array([1.0, -1.0]), **options)
    assert param.tolist() == [0.5, 1.25]
    with pytest.raises(ValueError, match="cannot take cautious_decay"):
        declared(lambda o, progress: (o.lr, progress.weight_decay))(param, np.ones(2), **options)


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
