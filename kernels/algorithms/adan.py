"""Adan, as in timm."""

import math
from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Slot
from .caution import is_spared
from .epsilon import beside_root


class Coefficients(NamedTuple):
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    beta3: float
    gain3: float
    rate: float
    diff_rate: float
    eps: float
    before: float
    after: float
    has_past: float
    caution: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    beta1, beta2, beta3 = o.betas
    step = progress.step
    decay = o.lr * progress.weight_decay
    root = math.sqrt(1 - beta3**step)
    return Coefficients(
        beta1,
        1 - beta1,
        beta2,
        1 - beta2,
        beta3,
        1 - beta3,
        o.lr * root / (1 - beta1**step),
        o.lr * root * beta2 / (1 - beta2**step),
        beside_root(o.eps * root, progress),
        1 - decay if o.no_prox else 1.0,
        1.0 if o.no_prox else 1 / (1 + decay),
        0.0 if step == 1 else 1.0,
        progress.caution,
    )


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    change = c.has_past * (grad + state[3])
    ahead = grad + c.beta2 * change
    m = c.beta1 * state[0] + c.gain1 * grad
    d = c.beta2 * state[2] + c.gain2 * change
    v = c.beta3 * state[1] + c.gain3 * ahead * ahead
    update = (c.rate * m + c.diff_rate * d) / (math.sqrt(v) + c.eps)
    decayed = c.after * (c.before * param - update)
    return param - update if is_spared(param, update, c.caution) else decayed, (m, v, d, -grad)


@algorithm(
    coefficients,
    rule,
    slots={"exp_avg_sq": Slot(squared=True)},
    decays="masked",
    defaults={"decoupled_weight_decay": True},
)
def adan(
    param: Buffers,
    grad: Buffers,
    exp_avg: Buffers,
    exp_avg_sq: Buffers,
    exp_avg_diff: Buffers,
    neg_pre_grad: Buffers,
    *,
    step: Step,
    lr: Each = 1e-3,
    betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
    eps: float = 1e-8,
    no_prox: bool = False,
    **common: Unpack[Common],
) -> None:
    """Take one step of Adan, in place.

    Weight decay is decoupled by default. `D` is the change in `g` since the last step, or 0 at step 1, and
    `_hat` marks a value whose bias is corrected.

        m = beta1 * m + (1 - beta1) * g
        d = beta2 * d + (1 - beta2) * D
        v = beta3 * v + (1 - beta3) * (g + beta2 * D)**2
        u = lr * (m_hat + beta2 * d_hat) / (sqrt(v_hat) + eps)
        p = (p - u) / (1 + lr * weight_decay),  or with no_prox  p * (1 - lr * weight_decay) - u

    Args:
        exp_avg_diff: The moving average `d` of the change in the gradient.
        neg_pre_grad: The last step's gradient, negated.
        no_prox: Decay as AdamW does, in place of dividing after the update.

    Paper:
        Xie et al. (2022), "Adan: Adaptive Nesterov Momentum Algorithm for Faster Optimizing Deep Models",
        https://arxiv.org/abs/2208.06677
    """
