"""ADOPT, as in timm."""

import math
from typing import Annotated, NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..common import checks
from ..definition import Options, Progress, State
from ..slots import Slot
from .caution import is_spared
from .epsilon import beside_root

_EXPONENT = checks.Number(0.0, checks.LARGEST, "be at least 0, or None for no clipping", if_none=math.nan)


class Coefficients(NamedTuple):
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    eps: float
    limit: float
    lr: float
    decay: float
    one: float
    caution: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    beta1, beta2 = o.betas
    eps = beside_root(o.eps, progress)
    if progress.step == 1:  # The first step only measures the gradient.
        return Coefficients(1.0, 0.0, 1.0, 1.0, eps, 0.0, 0.0, 0.0, 1.0, 0.0)
    limit = math.inf if math.isnan(o.clip_exp) else (progress.step - 1) ** o.clip_exp
    return Coefficients(
        beta1,
        1 - beta1,
        beta2,
        1 - beta2,
        eps,
        limit,
        o.lr,
        o.lr * progress.weight_decay,
        1.0,
        progress.caution,
    )


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    root = math.sqrt(state[1])
    scaled = grad / (c.eps if root < c.eps else root)
    scaled = c.limit if scaled > c.limit else -c.limit if scaled < -c.limit else scaled
    m = c.beta1 * state[0] + c.gain1 * scaled
    kept = param if is_spared(param, m, c.caution) else (c.one - c.decay) * param
    return kept - c.lr * m, (m, c.beta2 * state[1] + c.gain2 * grad * grad)


@algorithm(
    coefficients, rule, slots={"exp_avg_sq": Slot(squared=True)}, decays="masked", rates=["lr", "decay"]
)
def adopt(
    param: Buffers,
    grad: Buffers,
    exp_avg: Buffers,
    exp_avg_sq: Buffers,
    *,
    step: Step,
    lr: Each = 1e-3,
    betas: tuple[float, float] = (0.9, 0.9999),
    eps: float = 1e-6,
    clip_exp: Annotated[float | None, _EXPONENT] = 0.333,
    **common: Unpack[Common],
) -> None:
    """Take one step of ADOPT, in place.

    The first step only sets `v` to `g**2`.

        m = beta1 * m + (1 - beta1) * clip(g / max(sqrt(v), eps), (step - 1)**clip_exp)
        p -= lr * m
        v = beta2 * v + (1 - beta2) * g**2

    Args:
        clip_exp: The exponent of the growing limit on the scaled gradient, or None for no limit.

    Paper:
        Taniguchi et al. (2024), "ADOPT: Modified Adam Can Converge with Any beta2 with the Optimal Rate",
        https://arxiv.org/abs/2411.02853
    """
