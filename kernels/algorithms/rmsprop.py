"""RMSprop, as in torch."""

import math
from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Slot, Subtracted
from .epsilon import beside_root


class Coefficients(NamedTuple):
    alpha: float
    square_gain: float
    mean_gain: float
    momentum: float
    lr: float
    eps: float
    eps_root: float
    largest: float
    least_share: float  # of the mean square, that the variance may be


def limits(progress: Progress) -> tuple[float, float]:
    """Return the coefficients `largest` and `least_share`."""
    return 1e308 if progress.in_float64 else 3e38, 4 * progress.state_eps


def coefficients(o: Options, progress: Progress) -> Coefficients:
    gain = 1 - o.alpha
    return Coefficients(
        o.alpha,
        gain,
        gain if o.centered else 0.0,
        o.momentum,
        o.lr,
        beside_root(o.eps, progress),
        o.eps_root,
        *limits(progress),
    )


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    square, mean, velocity = state
    square = c.alpha * square + c.square_gain * grad * grad
    mean = c.alpha * mean + c.mean_gain * grad
    spread = mean * mean
    variance = square - (c.largest if spread > c.largest else spread)  # The cap avoids inf - inf, a NaN.
    # Once the gradient is steady, the difference is smaller than the rounding of the stored terms.
    if variance < c.least_share * square:
        variance = c.least_share * square
    velocity = c.momentum * velocity + grad / (math.sqrt(variance + c.eps_root) + c.eps)
    return param - c.lr * velocity, (square, mean, velocity)


def check(o: Options) -> None:
    if o.alpha > 1:
        raise ValueError("alpha must be at most 1")


SLOTS = {
    "square_avg": Slot(initial="initial_square_avg", squared=True),
    "grad_avg": Subtracted(when="centered"),
    "momentum_buffer": Slot(when="momentum"),
}


@algorithm(coefficients, rule, slots=SLOTS, check=check, rates=["lr"])
def rmsprop(
    param: Buffers,
    grad: Buffers,
    square_avg: Buffers,
    grad_avg: Buffers = None,
    momentum_buffer: Buffers = None,
    *,
    step: Step | None = None,
    lr: Each = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    momentum: float = 0.0,
    **common: Unpack[Common],
) -> None:
    """Take one step of RMSprop, in place.

    The update is:

        s = alpha * s + (1 - alpha) * g**2
        a = alpha * a + (1 - alpha) * g             (0 unless centered)
        b = momentum * b + g / (sqrt(max(s - a**2, 0) + eps_root) + eps)
        p -= lr * b

    Args:
        square_avg: The moving average `s` of the squared gradient.
        grad_avg: The moving average `a` of the gradient. Passing it makes the algorithm centered.
        momentum_buffer: The momentum `b`. It is needed if `momentum` is not 0.
        alpha: The decay rate of the averages.
        momentum: The decay rate of the momentum.

    Paper:
        Tieleman and Hinton (2012), lecture notes. The centered form is from Graves (2013),
        https://arxiv.org/abs/1308.0850
    """
