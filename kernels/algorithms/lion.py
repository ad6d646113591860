"""Lion, as in the paper."""

import math
from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State


class Coefficients(NamedTuple):
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    lr: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    beta1, beta2 = o.betas
    return Coefficients(beta1, 1 - beta1, beta2, 1 - beta2, o.lr)


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    blend = c.beta1 * state[0] + c.gain1 * grad
    change = math.copysign(c.lr, blend) if abs(blend) > -abs(blend) else blend  # 0 and NaN have no sign.
    return param - change, (c.beta2 * state[0] + c.gain2 * grad,)


@algorithm(coefficients, rule, defaults={"decoupled_weight_decay": True}, rates=["lr"])
def lion(
    param: Buffers,
    grad: Buffers,
    exp_avg: Buffers,
    *,
    step: Step | None = None,
    lr: Each = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99),
    **common: Unpack[Common],
) -> None:
    """Take one step of Lion, in place.

    Weight decay is decoupled by default.

        p -= lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    Paper:
        Chen et al. (2023), "Symbolic Discovery of Optimization Algorithms", https://arxiv.org/abs/2302.06675
    """
