"""Prodigy, as in the authors' code.

The authors' moments include factors of d, which starts so small that they would underflow in narrow formats.
Here each moment is stored without those factors, and is rescaled when d has grown.
"""

import math
from typing import Any, NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Slot
from ..sums import Sums
from .adam import moments
from .epsilon import beside_root

CARRIES = ("d", "d_max", "d_of_moments", "d_numerator", "d_denominator")
_LEAST_DENOMINATOR = 2.0**-1000  # Near float64's subnormals, the ratio of the two sums is mere rounding.


class Coefficients(NamedTuple):
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    beta3: float
    gain3: float
    rate: float
    eps: float
    decay: float
    is_first: float
    d: float
    d_max: float
    d_of_moments: float
    d_numerator: float
    d_denominator: float


def estimate(o: Options, d: float, progress: Progress) -> tuple[float, float]:
    """Return the next d, and the greatest estimate so far."""
    _, _, _, numerator, denominator = progress.totals
    guess = o.d_coef * numerator / denominator if denominator > _LEAST_DENOMINATOR else 0.0
    d_max = progress.peaks[1] if progress.peaks[1] > d else d
    d_max = guess if guess > d_max else d_max
    limit = o.growth_rate * (guess if d == o.d0 and guess > d else d)
    return d_max if d_max < limit else limit, d_max


def coefficients(o: Options, progress: Progress) -> Coefficients:
    beta1, beta2 = o.betas
    step = progress.step
    beta3 = math.sqrt(beta2) if math.isnan(o.beta3) else o.beta3
    d = progress.peaks[0] if progress.peaks[0] > 0 else o.d0
    _, _, earlier_d, numerator, denominator = progress.carried
    rescale, numerator = (earlier_d / d, numerator) if earlier_d > 0 else (1.0, 0.0)
    lr = o.lr * math.sqrt(1 - beta2**step) / (1 - beta1**step) if o.use_bias_correction else o.lr
    gain3 = 1.0 if o.safeguard_warmup else lr
    # In exact arithmetic, sum(abs(s)) cannot fall below this. Stored values can, as they underflow or are
    # rounded, and d would then run away.
    least = beta3 * denominator - d * d * gain3 * progress.sums[2]
    measured = d * d * progress.sums[1]
    next_d, d_max = estimate(o, d, progress)
    return Coefficients(
        beta1 * rescale,
        1 - beta1,
        beta2 * rescale * rescale,
        1 - beta2,
        beta3 * rescale * rescale,
        gain3,
        d * lr,
        beside_root(o.eps * next_d / d, progress),
        progress.weight_decay,
        1.0 if step == 1 else 0.0,
        next_d,
        d_max,
        d,
        beta3 * numerator + d * d * lr * progress.sums[0],
        least if least > measured else measured,
    )


def history(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, float]:
    return c.beta3 * state[2] + c.gain3 * grad, param if c.is_first else state[3]


def terms(param: float, grad: float, state: State, c: Coefficients) -> State:
    s, start = history(param, grad, state, c)
    return grad * (start - param), abs(s), abs(grad)


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    m, v = moments(grad, state, c)
    s, start = history(param, grad, state, c)
    return param - c.rate * (m / (math.sqrt(v) + c.eps) + c.decay * param), (m, v, s, start)


def check(o: Options) -> None:
    if o.d0 == 0:
        raise ValueError("d0 must be above 0")
    if o.growth_rate < 1:
        raise ValueError("growth_rate must be at least 1")
    if o.beta3 >= 1:
        raise ValueError("beta3 must be below 1")


@algorithm(
    coefficients,
    rule,
    slots={"exp_avg_sq": Slot(squared=True), "p0": Slot(initial="param", wide=True)},
    check=check,
    carries=CARRIES,
    sums=Sums(terms, 3, over_all=True),
    decays=True,
    defaults={"decoupled_weight_decay": True},
)
def prodigy(
    param: Buffers,
    grad: Buffers,
    exp_avg: Buffers,
    exp_avg_sq: Buffers,
    s: Buffers,
    p0: Buffers,
    *,
    step: Step,
    carried: Any,
    lr: Each = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    beta3: float | None = None,
    eps: float = 1e-8,
    use_bias_correction: bool = False,
    safeguard_warmup: bool = False,
    d0: float = 1e-6,
    d_coef: float = 1.0,
    growth_rate: float = math.inf,
    **common: Unpack[Common],
) -> None:
    """Take one step of Prodigy, in place. Pass all tensors at once: they share `d`, `carried[0, 0]`.

    `m` and `v` are Adam's moments of `d * g`, and the sums are over all the tensors.

        a = d * lr,  times sqrt(1 - beta2**step) / (1 - beta1**step) with use_bias_correction
        N = beta3 * N + d * a * sum(g * (p0 - p))
        s = beta3 * s + d * a * g,  with d in place of a under safeguard_warmup
        d = the greatest d_coef * N / sum(abs(s)) so far, from d0 up, and at most growth_rate * d
        p -= a * (m / (sqrt(v) + d * eps) + weight_decay * p)

    Args:
        s: The weighted sum `s` of the gradients.
        p0: The weights that training began with.
        beta3: The decay rate of `N` and `s`. None means `sqrt(beta2)`.
        use_bias_correction: Apply Adam's bias correction.
        safeguard_warmup: Keep a warm-up of `lr` from making `d` too large.
        d0: The first step size.
        d_coef: A factor on the estimate of `d`.
        growth_rate: The greatest factor by which `d` may grow in one step.

    Paper:
        Mishchenko and Defazio (2024), "Prodigy: An Expeditiously Adaptive Parameter-Free Learner",
        https://arxiv.org/abs/2306.06101
    """
