"""Cautious AdamW, as in timm."""

import math
from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..sums import Sums
from .adam import SLOTS, corrected, moments

_LEAST_SHARE = 1e-3


class Coefficients(NamedTuple):
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    rate: float
    eps: float
    zero: float
    one: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    a = corrected(o.lr, o.betas, o.eps, 0.0, progress.step, progress)
    share = progress.sums[0] / progress.size
    rate = a.rate / (share if share > _LEAST_SHARE else _LEAST_SHARE)
    return Coefficients(a.beta1, a.gain1, a.beta2, a.gain2, rate, a.eps, 0.0, 1.0)


def mask(m: float, grad: float, c: Coefficients) -> float:
    """Compare the signs, since the product of two small values could underflow."""
    return c.one if ((m > c.zero) & (grad > c.zero)) | ((m < c.zero) & (grad < c.zero)) else c.zero


def terms(param: float, grad: float, state: State, c: Coefficients) -> State:
    return (mask(moments(grad, state, c)[0], grad, c),)


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    m, v = moments(grad, state, c)
    peak = state[2] if state[2] > v else v
    return param - c.rate * (mask(m, grad, c) * m) / (math.sqrt(peak) + c.eps), (m, v, peak)


@algorithm(
    coefficients,
    rule,
    slots=SLOTS,
    sums=Sums(terms),
    defaults={"weight_decay": 1e-2, "decoupled_weight_decay": True},
)
def cautiousadamw(
    param: Buffers,
    grad: Buffers,
    exp_avg: Buffers,
    exp_avg_sq: Buffers,
    max_exp_avg_sq: Buffers = None,
    *,
    step: Step,
    lr: Each = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    **common: Unpack[Common],
) -> None:
    """Take one step of cautious AdamW, in place.

    Weight decay is decoupled by default. `m` and `v` are Adam's moments, and `_hat` marks a value whose bias
    is corrected.

        mask = m * g > 0
        p -= lr * mask / max(mean(mask), 0.001) * m_hat / (sqrt(v_hat) + eps)

    Paper:
        Liang et al. (2024), "Cautious Optimizers", https://arxiv.org/abs/2411.16085
    """
