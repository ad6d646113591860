"""Rprop, as in torch."""

import math
from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Sensitive, Slot


class Coefficients(NamedTuple):
    shrink: float
    growth: float
    least: float
    largest: float
    first_size: float  # the step size to use where `step_size` starts at 0
    zero: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    first_size = o.lr if progress.step == 1 else 0.0
    return Coefficients(o.etas[0], o.etas[1], o.step_sizes[0], o.step_sizes[1], first_size, 0.0)


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    size = state[1] if state[1] != c.zero else c.first_size
    # This has the sign of `prev * grad`. The product itself could underflow.
    agreement = state[0] if grad > c.zero else -state[0] if grad < c.zero else c.zero
    if agreement > c.zero:
        size *= c.growth
    if agreement < c.zero:
        size = size * c.shrink
        grad = c.zero
    size = c.least if size < c.least else c.largest if size > c.largest else size
    return param - (math.copysign(size, grad) if abs(grad) > c.zero else grad), (grad, size)


def check(o: Options) -> None:
    if not 0 < o.etas[0] < 1 < o.etas[1]:
        raise ValueError("etas must be a factor between 0 and 1, and one above 1")
    if o.step_sizes[0] > o.step_sizes[1]:
        raise ValueError("step_sizes must be (least, largest), in that order")


SLOTS = {
    "prev": Sensitive(),  # In a block, a gradient beside a far larger one would lose its sign.
    "step_size": Slot(initial="lr", wide=True),
}


@algorithm(coefficients, rule, slots=SLOTS, check=check)
def rprop(
    param: Buffers,
    grad: Buffers,
    prev: Buffers,
    step_size: Buffers,
    *,
    step: Step | None = None,
    lr: Each = 1e-2,
    etas: tuple[float, float] = (0.5, 1.2),
    step_sizes: tuple[float, float] = (1e-6, 50.0),
    **common: Unpack[Common],
) -> None:
    """Take one step of Rprop, in place.

    The update is:

        step_size *= etas[1] where g * prev > 0, and etas[0] where g * prev < 0
        step_size = clamp(step_size, *step_sizes)
        prev = 0 where g * prev < 0, and g elsewhere
        p -= sign(prev) * step_size

    Args:
        prev: The last step's gradient.
        step_size: Each element's step size.
        lr: The value that each `step_size` starts at. The step itself does not use it.
        etas: The factors by which a step size shrinks and grows.
        step_sizes: The least and the greatest step size.

    Paper:
        Riedmiller and Braun (1993), "A Direct Adaptive Method for Faster Backpropagation Learning: The RPROP
        Algorithm"
    """
