"""LARS, as in optax."""

import math
from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Slot
from ..sums import Sums
from .epsilon import within_range


class Coefficients(NamedTuple):
    rate: float
    momentum: float
    nesterov: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    weight_norm = math.sqrt(progress.sums[0])
    grad_norm = math.sqrt(progress.sums[1])
    if weight_norm == 0 or grad_norm == 0:
        trust = 1.0
    elif math.isinf(weight_norm):  # The sum has overflowed, so the step's length is unknown.
        trust = 0.0
    else:
        trust = o.trust_coefficient * weight_norm / (grad_norm + o.eps)
    return Coefficients(within_range(o.lr * trust, progress), o.momentum, 1.0 if o.nesterov else 0.0)


def terms(param: float, grad: float, state: State, c: Coefficients) -> State:
    return param, grad


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    velocity = c.momentum * state[0] + c.rate * grad
    return param - (c.rate * grad + c.momentum * velocity if c.nesterov else velocity), (velocity,)


@algorithm(
    coefficients, rule, slots={"momentum_buffer": Slot(when="momentum")}, sums=Sums(terms, 2, squared=True)
)
def lars(
    param: Buffers,
    grad: Buffers,
    momentum_buffer: Buffers = None,
    *,
    step: Step | None = None,
    lr: Each = 1e-3,
    momentum: float = 0.9,
    nesterov: bool = False,
    trust_coefficient: float = 1e-3,
    eps: float = 0.0,
    **common: Unpack[Common],
) -> None:
    """Take one step of LARS, in place.

    `g` includes the weight decay, and the norms are those of the whole tensor.

        d = lr * trust_coefficient * norm(p) / (norm(g) + eps) * g      (lr * g if either norm is 0)
        b = momentum * b + d
        p -= b,  or with nesterov  p -= d + momentum * b

    Args:
        momentum_buffer: The momentum `b`. It is needed if `momentum` is not 0.
        momentum: The decay rate of the momentum.
        trust_coefficient: The length of a step, as a share of the weights' norm, at `lr=1`.

    Paper:
        You et al. (2017), "Large Batch Training of Convolutional Networks", https://arxiv.org/abs/1708.03888
    """
