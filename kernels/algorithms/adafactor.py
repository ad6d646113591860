"""Adafactor, as in torch."""

import math
from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import FactoredMoment, Unfactored
from ..sums import Factored
from .epsilon import under_root


class Coefficients(NamedTuple):
    beta: float
    gain: float
    least_mean: float
    least_variance: float
    rate: float
    one: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    gain = progress.step**o.beta2_decay
    eps, least_size = o.eps
    if math.isnan(eps):
        eps = 2.0**-52 if progress.in_float64 else 2.0**-23
    size = math.sqrt(progress.sums[0] / progress.size)
    excess = math.sqrt(progress.sums[1] / progress.size) / o.d
    cap = 1 / math.sqrt(progress.step)
    rate = (cap if cap < o.lr else o.lr) * (least_size if size < least_size else size)
    rate /= 1.0 if excess < 1 else excess
    if math.isinf(size):  # The sum has overflowed, so the step's length is unknown.
        rate = 0.0
    return Coefficients(1 - gain, gain, under_root(eps, progress), under_root(eps * eps, progress), rate, 1.0)


def fold(old: float, square: float, c: Coefficients) -> float:
    return c.beta * old + c.gain * square


def reciprocal(mean: float, c: Coefficients) -> float:
    return c.one / (c.least_mean if mean < c.least_mean else mean)


def variances(grad: float, state: State, c: Coefficients) -> tuple[float, float]:
    """Return the variance to store, and the same with a floor applied, to divide by."""
    whole, row, column, per_mean = state
    variance = row * per_mean * column if math.isnan(whole) else fold(whole, grad * grad, c)
    return variance, c.least_variance if variance < c.least_variance else variance


def terms(param: float, grad: float, state: State, c: Coefficients) -> State:
    return param * param, grad / variances(grad, state, c)[1] * grad


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    variance, divisor = variances(grad, state, c)
    return param - c.rate * (grad / math.sqrt(divisor)), (variance, state[1], state[2], state[3])


def check(o: Options) -> None:
    if o.beta2_decay > 0:
        raise ValueError("beta2_decay must be at most 0")
    if o.d < 1:
        raise ValueError("d must be at least 1")


@algorithm(
    coefficients,
    rule,
    slots={
        "variance": Unfactored(squared=True),
        "row_var": FactoredMoment(axis=-1, wide=True),
        "col_var": FactoredMoment(axis=-2, wide=True),
    },
    check=check,
    sums=Factored(terms, 2, fold=fold, derive=reciprocal),
    defaults={"decoupled_weight_decay": True},
)
def adafactor(
    param: Buffers,
    grad: Buffers,
    variance: Buffers = None,
    row_var: Buffers = None,
    col_var: Buffers = None,
    *,
    step: Step,
    lr: Each = 1e-2,
    beta2_decay: float = -0.8,
    eps: tuple[float | None, float] = (None, 1e-3),
    d: float = 1.0,
    **common: Unpack[Common],
) -> None:
    """Take one step of Adafactor, in place.

    Weight decay is decoupled by default. The state is a moving average of `g**2` that gives each new value
    the weight `step**beta2_decay`.

        V = variance,  or  row_var * col_var / max(mean(row_var), eps[0])
        u = g / sqrt(max(V, eps[0]**2))
        p -= min(lr, 1 / sqrt(step)) * max(eps[1], rms(p)) * u / max(1, rms(u) / d)

    Args:
        variance: The average for each element, in a tensor that has fewer than two axes.
        row_var: The average for each row, in any other tensor. Its shape is the tensor's, with a last size
            of 1.
        col_var: The same for each column, with a second-to-last size of 1.
        beta2_decay: The exponent that makes the averages slow down. It is at most 0.
        eps: The floors of the divisor and of the weights' size. A first value of None means the machine
            epsilon of the arithmetic.
        d: The greatest root mean square that `u` may have. It is at least 1.

    Paper:
        Shazeer and Stern (2018), "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost",
        https://arxiv.org/abs/1804.04235
    """
