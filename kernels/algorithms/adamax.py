"""Adamax, as in torch."""

from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Magnitude
from .epsilon import beside_magnitude


class Coefficients(NamedTuple):
    beta1: float
    gain1: float
    beta2: float
    rate: float
    eps: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    beta1, beta2 = o.betas
    return Coefficients(
        beta1, 1 - beta1, beta2, o.lr / (1 - beta1**progress.step), beside_magnitude(o.eps, progress)
    )


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    m = c.beta1 * state[0] + c.gain1 * grad
    faded = c.beta2 * state[1]
    size = abs(grad) + c.eps
    peak = faded if faded > size else size
    return param - c.rate * m / peak, (m, peak)


@algorithm(coefficients, rule, slots={"exp_inf": Magnitude()}, rates=["rate"])
def adamax(
    param: Buffers,
    grad: Buffers,
    exp_avg: Buffers,
    exp_inf: Buffers,
    *,
    step: Step,
    lr: Each = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    **common: Unpack[Common],
) -> None:
    """Take one step of Adamax, in place.

    The update is:

        m = beta1 * m + (1 - beta1) * g
        u = max(beta2 * u, abs(g) + eps)
        p -= lr / (1 - beta1**step) * m / u

    Args:
        exp_inf: The decaying maximum `u` of the gradient's magnitude.

    Paper:
        Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization", https://arxiv.org/abs/1412.6980,
        section 7
    """
