"""AdEMAMix, as in optax."""

import math
from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Slot
from .adam import corrected, moments


class Coefficients(NamedTuple):
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    gain3: float
    rate: float
    slow_rate: float
    eps: float
    eps_root: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    beta1, beta2, beta3 = o.betas
    a = corrected(o.lr, (beta1, beta2), o.eps, o.eps_root, progress.step, progress)
    slow_rate = o.alpha * o.lr * math.sqrt(1 - beta2**progress.step)
    return Coefficients(beta1, a.gain1, beta2, a.gain2, 1 - beta3, a.rate, slow_rate, a.eps, a.eps_root)


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    m, v = moments(grad, state, c)
    slow = state[2] + (c.gain3 * grad - c.gain3 * state[2])  # float32 has too few digits for beta3 itself.
    return param - (c.rate * m + c.slow_rate * slow) / (math.sqrt(v + c.eps_root) + c.eps), (m, v, slow)


@algorithm(
    coefficients,
    rule,
    slots={"exp_avg_sq": Slot(squared=True)},
    defaults={"decoupled_weight_decay": True},
    rates=["rate", "slow_rate"],
)
def ademamix(
    param: Buffers,
    grad: Buffers,
    exp_avg: Buffers,
    exp_avg_sq: Buffers,
    exp_avg_slow: Buffers,
    *,
    step: Step,
    lr: Each = 1e-3,
    betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
    alpha: float = 5.0,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    **common: Unpack[Common],
) -> None:
    """Take one step of AdEMAMix, in place.

    Weight decay is decoupled by default. `m` and `v` are Adam's moments.

        s = beta3 * s + (1 - beta3) * g
        p -= lr * (m / (1 - beta1**step) + alpha * s) / (sqrt(v / (1 - beta2**step) + eps_root) + eps)

    Args:
        exp_avg_slow: The slow moving average `s` of the gradient.
        alpha: The weight of the slow average.

    Paper:
        Pagliardini et al. (2024), "The AdEMAMix Optimizer: Better, Faster, Older",
        https://arxiv.org/abs/2409.03137
    """
