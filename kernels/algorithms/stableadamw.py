"""StableAdamW, as in torch-optimi."""

import math
from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Slot
from ..sums import Sums
from .adam import moments
from .caution import is_spared
from .epsilon import beside_root, under_root


class Coefficients(NamedTuple):
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    rate: float
    eps: float
    least: float
    keep: float
    caution: float


def debiased(beta: float, step: float) -> float:
    """Return the decay that keeps a moment free of bias."""
    return (beta - math.pow(beta, step)) / (1 - math.pow(beta, step))


def coefficients(o: Options, progress: Progress) -> Coefficients:
    beta1 = debiased(o.betas[0], progress.step)
    beta2 = debiased(o.betas[1], progress.step)
    rms = math.sqrt(progress.sums[0] / progress.size)
    rate = o.lr / rms if rms > 1 else o.lr
    eps = beside_root(o.eps, progress)
    least = under_root(o.eps * o.eps, progress)
    return Coefficients(
        beta1,
        1 - beta1,
        beta2,
        1 - beta2,
        rate,
        eps,
        least,
        1 - rate * progress.weight_decay,
        progress.caution,
    )


def terms(param: float, grad: float, state: State, c: Coefficients) -> State:
    v = moments(grad, state, c)[1]
    return (grad / (c.least if v < c.least else v) * grad,)


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    m, v = moments(grad, state, c)
    kept = param if is_spared(param, m, c.caution) else c.keep * param
    return kept - c.rate * m / (math.sqrt(v) + c.eps), (m, v)


@algorithm(
    coefficients,
    rule,
    slots={"exp_avg_sq": Slot(squared=True)},
    sums=Sums(terms),
    decays="masked",
    defaults={"weight_decay": 1e-2, "decoupled_weight_decay": True},
)
def stableadamw(
    param: Buffers,
    grad: Buffers,
    exp_avg: Buffers,
    exp_avg_sq: Buffers,
    *,
    step: Step,
    lr: Each = 1e-3,
    betas: tuple[float, float] = (0.9, 0.99),
    eps: float = 1e-6,
    **common: Unpack[Common],
) -> None:
    """Take one step of StableAdamW, in place.

    Weight decay is decoupled by default. `m` and `v` are Adam's moments, stored with their bias corrected,
    and the mean is over the whole tensor.

        a = lr / max(1, sqrt(mean(g**2 / max(v, eps**2))))
        p -= a * (m / (sqrt(v) + eps) + weight_decay * p)

    Paper:
        Wortsman et al. (2023), "Stable and Low-Precision Training for Large-Scale Vision-Language Models",
        https://arxiv.org/abs/2304.13013
    """
