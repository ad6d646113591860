"""RAdam, as in torch."""

import math
from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Slot
from .adam import moments
from .epsilon import beside_root


class Coefficients(NamedTuple):
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    rate: float
    eps: float
    adaptive: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    beta1, beta2 = o.betas
    bias2 = 1 - beta2**progress.step
    rate = o.lr / (1 - beta1**progress.step)
    limit = 2 / (1 - beta2) - 1
    length = limit - 2 * progress.step * beta2**progress.step / bias2
    if length > 5:
        rate *= math.sqrt(bias2 * (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
    return Coefficients(
        beta1, 1 - beta1, beta2, 1 - beta2, rate, beside_root(o.eps, progress), 1.0 if length > 5 else 0.0
    )


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    m, v = moments(grad, state, c)
    change = c.rate * m
    if c.adaptive:
        change /= math.sqrt(v) + c.eps
    return param - change, (m, v)


@algorithm(coefficients, rule, slots={"exp_avg_sq": Slot(squared=True)}, rates=["rate"])
def radam(
    param: Buffers,
    grad: Buffers,
    exp_avg: Buffers,
    exp_avg_sq: Buffers,
    *,
    step: Step,
    lr: Each = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    **common: Unpack[Common],
) -> None:
    """Take one step of RAdam, in place.

    `m` and `v` are Adam's moments, and `n` is the step.

        R = 2 / (1 - beta2) - 1;  r = R - 2 * n * beta2**n / (1 - beta2**n)
        d = lr * m / (1 - beta1**n)
        if r > 5:  d *= sqrt((r - 4) * (r - 2) * R / ((R - 4) * (R - 2) * r))
                   d *= sqrt(1 - beta2**n) / (sqrt(v) + eps)
        p -= d

    Paper:
        Liu et al. (2020), "On the Variance of the Adaptive Learning Rate and Beyond",
        https://arxiv.org/abs/1908.03265
    """
