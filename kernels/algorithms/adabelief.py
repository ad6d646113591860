"""AdaBelief, as in timm without rectification."""

import math
from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Maximum, Slot
from .adam import corrected


class Coefficients(NamedTuple):
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    rate: float
    eps: float
    growth: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    a = corrected(o.lr, o.betas, o.eps, 0.0, progress.step, progress)
    return Coefficients(a.beta1, a.gain1, a.beta2, a.gain2, a.rate, a.eps, o.eps)


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    m = c.beta1 * state[0] + c.gain1 * grad
    s = c.beta2 * state[1] + c.gain2 * (grad - m) * (grad - m) + c.growth
    peak = state[2] if state[2] > s else s  # Without AMSGrad, state[2] is NaN, so this is s.
    return param - c.rate * m / (math.sqrt(peak) + c.eps), (m, s, peak)


@algorithm(
    coefficients,
    rule,
    slots={"exp_avg_var": Slot(squared=True), "max_exp_avg_var": Maximum(when="amsgrad", squared=True)},
    defaults={"decoupled_weight_decay": True},
    rates=["rate"],
)
def adabelief(
    param: Buffers,
    grad: Buffers,
    exp_avg: Buffers,
    exp_avg_var: Buffers,
    max_exp_avg_var: Buffers = None,
    *,
    step: Step,
    lr: Each = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-16,
    **common: Unpack[Common],
) -> None:
    """Take one step of AdaBelief, in place.

    Weight decay is decoupled by default.

        m = beta1 * m + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * (g - m)**2 + eps
        p -= lr * m / (1 - beta1**step) / (sqrt(s / (1 - beta2**step)) + eps)

    Args:
        exp_avg_var: The moving variance `s` of the gradient.
        max_exp_avg_var: The greatest `s` so far. If it is passed, the step divides by it, as AMSGrad does.

    Paper:
        Zhuang et al. (2020), "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed Gradients",
        https://arxiv.org/abs/2010.07468
    """
