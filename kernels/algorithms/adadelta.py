"""Adadelta, as in torch."""

import math
from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Sensitive, Slot
from .epsilon import under_root


class Coefficients(NamedTuple):
    rho: float
    gain: float
    lr: float
    eps: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    return Coefficients(o.rho, 1 - o.rho, o.lr, under_root(o.eps, progress))


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    square, past_deltas = state
    square = c.rho * square + c.gain * grad * grad
    delta = math.sqrt(past_deltas + c.eps) / math.sqrt(square + c.eps) * grad
    return param - c.lr * delta, (square, c.rho * past_deltas + c.gain * delta * delta)


def check(o: Options) -> None:
    if o.rho > 1:
        raise ValueError("rho must be at most 1")


SLOTS = {
    "square_avg": Slot(squared=True),
    "acc_delta": Sensitive(squared=True),  # Past steps feed on their own rounding errors.
}


@algorithm(coefficients, rule, slots=SLOTS, check=check, rates=["lr"])
def adadelta(
    param: Buffers,
    grad: Buffers,
    square_avg: Buffers,
    acc_delta: Buffers,
    *,
    step: Step | None = None,
    lr: Each = 1.0,
    rho: float = 0.9,
    eps: float = 1e-6,
    **common: Unpack[Common],
) -> None:
    """Take one step of Adadelta, in place.

    The update is:

        s = rho * s + (1 - rho) * g**2
        d = sqrt(u + eps) / sqrt(s + eps) * g
        u = rho * u + (1 - rho) * d**2
        p -= lr * d

    Args:
        square_avg: The moving average `s` of the squared gradient.
        acc_delta: The moving average `u` of the squared update.
        rho: The decay rate of both averages.

    Paper:
        Zeiler (2012), "ADADELTA: An Adaptive Learning Rate Method", https://arxiv.org/abs/1212.5701
    """
