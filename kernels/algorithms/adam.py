"""Adam, AMSGrad and AdamW, as in torch."""

import math
from typing import Any, NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Maximum, Slot
from .epsilon import beside_root


class Coefficients(NamedTuple):
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    rate: float
    eps: float
    eps_root: float


def corrected(
    lr: float, betas: tuple[float, float], eps: float, eps_root: float, step: float, progress: Progress
) -> Coefficients:
    """Return Adam's coefficients, with both bias corrections folded into the rate and the epsilons."""
    beta1, beta2 = betas
    bias1 = 1 - beta1**step
    bias2 = 1 - beta2**step
    root = math.sqrt(bias2)
    eps = beside_root(eps * root, progress)
    return Coefficients(beta1, 1 - beta1, beta2, 1 - beta2, lr * root / bias1, eps, eps_root * bias2)


def coefficients(o: Options, progress: Progress) -> Coefficients:
    return corrected(o.lr, o.betas, o.eps, o.eps_root, progress.step, progress)


def moments(grad: float, state: State, c: Any) -> tuple[float, float]:
    return c.beta1 * state[0] + c.gain1 * grad, c.beta2 * state[1] + c.gain2 * grad * grad


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    m, v = moments(grad, state, c)
    peak = state[2] if state[2] > v else v  # Without AMSGrad, state[2] is NaN, so this is v.
    return param - c.rate * m / (math.sqrt(peak + c.eps_root) + c.eps), (m, v, peak)


SLOTS = {"exp_avg_sq": Slot(squared=True), "max_exp_avg_sq": Maximum(when="amsgrad", squared=True)}


@algorithm(coefficients, rule, slots=SLOTS, rates=["rate"])
def adam(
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
    eps_root: float = 0.0,
    **common: Unpack[Common],
) -> None:
    """Take one step of Adam, in place.

    The update is:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        p -= lr * m / (1 - beta1**step) / (sqrt(v / (1 - beta2**step) + eps_root) + eps)

    Paper:
        Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization", https://arxiv.org/abs/1412.6980
    """


@algorithm(
    coefficients,
    rule,
    slots=SLOTS,
    defaults={"weight_decay": 1e-2, "decoupled_weight_decay": True},
    rates=["rate"],
)
def adamw(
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
    eps_root: float = 0.0,
    **common: Unpack[Common],
) -> None:
    """Take one step of AdamW, in place.

    `m` and `v` are Adam's moments.

        p *= 1 - lr * weight_decay
        p -= lr * m / (1 - beta1**step) / (sqrt(v / (1 - beta2**step) + eps_root) + eps)

    Paper:
        Loshchilov and Hutter (2019), "Decoupled Weight Decay Regularization",
        https://arxiv.org/abs/1711.05101
    """
