"""NAdam, as in torch."""

import math
from typing import Any, NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Slot
from .adam import moments
from .epsilon import beside_root

NEGLIGIBLE = 2.0**-54  # From here down, 1 - product is exactly 1.


class Coefficients(NamedTuple):
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    grad_rate: float
    moment_rate: float
    eps: float
    mu_product: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    beta1, beta2 = o.betas
    ratio = 0.96**o.momentum_decay
    # The product of all momenta so far vanishes within about 60 terms, so it is cheap to recompute. That is
    # why a caller of the kernel function may leave out `carried`.
    product = 1.0
    earlier = 1.0
    fading = 1.0
    terms = 0.0
    while terms < progress.step and product > NEGLIGIBLE:
        fading *= ratio
        earlier = product
        product = product * (beta1 * (1 - 0.5 * fading))
        terms += 1
    fading = 0.96 ** (progress.step * o.momentum_decay)
    mu = beta1 * (1 - 0.5 * fading)
    mu_next = beta1 * (1 - 0.5 * fading * ratio)
    if abs(progress.carried[0] - earlier) > 4 * NEGLIGIBLE:  # The options have changed.
        product = progress.carried[0] * mu
    root = math.sqrt(1 - beta2**progress.step)
    grad_rate = o.lr * root * (1 - mu) / (1 - product)
    moment_rate = o.lr * root * mu_next / (1 - product * mu_next)
    return Coefficients(
        beta1,
        1 - beta1,
        beta2,
        1 - beta2,
        grad_rate,
        moment_rate,
        beside_root(o.eps * root, progress),
        product,
    )


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    m, v = moments(grad, state, c)
    return param - (c.grad_rate * grad + c.moment_rate * m) / (math.sqrt(v) + c.eps), (m, v)


@algorithm(
    coefficients,
    rule,
    slots={"exp_avg_sq": Slot(squared=True)},
    carries=["mu_product"],
    rates=["grad_rate", "moment_rate"],
)
def nadam(
    param: Buffers,
    grad: Buffers,
    exp_avg: Buffers,
    exp_avg_sq: Buffers,
    *,
    step: Step,
    lr: Each = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    momentum_decay: float = 4e-3,
    carried: Any = None,
    **common: Unpack[Common],
) -> None:
    """Take one step of NAdam, in place.

    `m` and `v` are Adam's moments, `n` is the step, and `P = mu(1) * ... * mu(n)`.

        mu(i) = beta1 * (1 - 0.5 * 0.96**(i * momentum_decay))
        d = (1 - mu(n)) / (1 - P) * g + mu(n + 1) / (1 - P * mu(n + 1)) * m
        p -= lr * d / (sqrt(v / (1 - beta2**n)) + eps)

    Args:
        momentum_decay: How fast the momentum `mu` rises to `beta1`.

    Paper:
        Dozat (2016), "Incorporating Nesterov Momentum into Adam"
    """
