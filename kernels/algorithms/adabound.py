"""AdaBound and AMSBound, as in the authors' code."""

import math
from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from .adam import SLOTS, corrected, moments
from .epsilon import beside_root


class Coefficients(NamedTuple):
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    rate: float
    eps: float
    lowest: float
    highest: float


def bounded(o: Options, rate: float, final_rate: float, step: float, progress: Progress) -> Coefficients:
    beta1, beta2 = o.betas
    lowest = final_rate * (1 - 1 / (o.gamma * step + 1))
    highest = final_rate * (1 + 1 / (o.gamma * step))
    return Coefficients(
        beta1, 1 - beta1, beta2, 1 - beta2, rate, beside_root(o.eps, progress), lowest, highest
    )


def coefficients(o: Options, progress: Progress) -> Coefficients:
    rate = corrected(o.lr, o.betas, 0.0, 0.0, progress.step, progress).rate
    return bounded(o, rate, o.final_lr * o.lr / o.base_lr, progress.step, progress)


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    m, v = moments(grad, state, c)
    peak = state[2] if state[2] > v else v
    rate = c.rate / (math.sqrt(peak) + c.eps)
    if rate < c.lowest:
        rate = c.lowest
    if rate > c.highest:
        rate = c.highest
    return param - rate * m, (m, v, peak)


def check_gamma(o: Options) -> None:
    if o.gamma == 0:
        raise ValueError("gamma must be above 0")


def check(o: Options) -> None:
    check_gamma(o)
    if o.base_lr == 0:
        raise ValueError("base_lr must be above 0")


@algorithm(coefficients, rule, slots=SLOTS, check=check, rates=["rate", "lowest", "highest"])
def adabound(
    param: Buffers,
    grad: Buffers,
    exp_avg: Buffers,
    exp_avg_sq: Buffers,
    max_exp_avg_sq: Buffers = None,
    *,
    step: Step,
    lr: Each = 1e-3,
    base_lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    final_lr: float = 0.1,
    gamma: float = 1e-3,
    eps: float = 1e-8,
    **common: Unpack[Common],
) -> None:
    """Take one step of AdaBound, in place.

    `m` and `v` are Adam's moments.

        f = final_lr * lr / base_lr
        r = lr * sqrt(1 - beta2**step) / (1 - beta1**step) / (sqrt(v) + eps)
        p -= clamp(r, f * (1 - 1 / (gamma * step + 1)), f * (1 + 1 / (gamma * step))) * m

    Args:
        base_lr: The learning rate that training began with, so that the bounds follow a schedule.
        final_lr: The rate that both bounds close in on.
        gamma: How fast the bounds close in.

    Paper:
        Luo et al. (2019), "Adaptive Gradient Methods with Dynamic Bound of Learning Rate",
        https://arxiv.org/abs/1902.09843
    """
