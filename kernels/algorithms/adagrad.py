"""Adagrad, as in torch."""

import math
from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Slot
from .epsilon import beside_root


class Coefficients(NamedTuple):
    rate: float
    eps: float
    eps_root: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    return Coefficients(
        o.lr / (1 + (progress.step - 1) * o.lr_decay), beside_root(o.eps, progress), o.eps_root
    )


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    total = state[0] + grad * grad
    return param - c.rate * grad / (math.sqrt(total + c.eps_root) + c.eps), (total,)


def needs_step(o: Options) -> bool:
    return bool(o.lr_decay != 0)


@algorithm(
    coefficients,
    rule,
    slots={"sum": Slot(initial="initial_accumulator_value", squared=True)},
    needs_step=needs_step,
    rates=["rate"],
)
def adagrad(
    param: Buffers,
    grad: Buffers,
    sum: Buffers,
    *,
    step: Step | None = None,
    lr: Each = 1e-2,
    lr_decay: float = 0.0,
    eps: float = 1e-10,
    eps_root: float = 0.0,
    **common: Unpack[Common],
) -> None:
    """Take one step of Adagrad, in place.

    The update is:

        sum += g**2
        p -= lr / (1 + (step - 1) * lr_decay) * g / (sqrt(sum + eps_root) + eps)

    Args:
        sum: The sum of all the squared gradients so far.
        lr_decay: How fast the learning rate falls with the steps.

    Paper:
        Duchi, Hazan and Singer (2011), "Adaptive Subgradient Methods for Online Learning and Stochastic
        Optimization"
    """
