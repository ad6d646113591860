"""Stochastic gradient descent, as in torch."""

from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Slot


class Coefficients(NamedTuple):
    momentum: float
    gain: float  # the gradient's weight in the velocity
    velocity_rate: float
    grad_rate: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    gain = 1 - o.dampening if o.momentum != 0 and progress.step > 1 else 1.0
    if o.nesterov:
        return Coefficients(o.momentum, gain, o.lr * o.momentum, o.lr)
    return Coefficients(o.momentum, gain, o.lr, 0.0)


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    velocity = c.momentum * state[0] + c.gain * grad
    change = c.velocity_rate * velocity
    if c.grad_rate:  # Skip a rate of 0, since 0 times an infinite gradient is NaN.
        change += c.grad_rate * grad
    return param - change, (velocity,)


def check(o: Options) -> None:
    if o.dampening > 1:
        raise ValueError("dampening must be at most 1")
    if o.nesterov and (o.momentum == 0 or o.dampening != 0):
        raise ValueError("nesterov needs momentum above 0, and no dampening")


def needs_step(o: Options) -> bool:
    return bool(o.momentum != 0 and o.dampening != 0)


SLOTS = {"momentum_buffer": Slot(when="momentum")}


@algorithm(
    coefficients, rule, slots=SLOTS, check=check, needs_step=needs_step, rates=["velocity_rate", "grad_rate"]
)
def sgd(
    param: Buffers,
    grad: Buffers,
    momentum_buffer: Buffers = None,
    *,
    step: Step | None = None,
    lr: Each = 1e-3,
    momentum: float = 0.0,
    dampening: float = 0.0,
    nesterov: bool = False,
    **common: Unpack[Common],
) -> None:
    """Take one step of SGD, in place.

    The update is:

        b = momentum * b + (1 - dampening) * g      (no dampening at step 1)
        p -= lr * b,  or with nesterov  p -= lr * (g + momentum * b)

    Args:
        momentum_buffer: The momentum `b`. It is needed if `momentum` is not 0.
        momentum: The decay rate of the momentum.
        dampening: The share of each gradient that is kept out of the momentum.

    Paper:
        Sutskever et al. (2013), "On the Importance of Initialization and Momentum in Deep Learning"
    """
