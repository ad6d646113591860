"""Averaged SGD, as in torch."""

from typing import Any, NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Average


class Coefficients(NamedTuple):
    rate: float
    shrink: float
    gain: float
    # These are the next step's rate and gain. Only torch reads them, when it takes over a run.
    eta: float
    mu: float


def rate_and_gain(o: Options, earlier_steps: float) -> tuple[float, float]:
    averaged = earlier_steps - o.t0
    return o.lr / (1 + o.lambd * o.lr * earlier_steps) ** o.alpha, 1 / averaged if averaged > 1 else 1.0


def coefficients(o: Options, progress: Progress) -> Coefficients:
    rate, gain = rate_and_gain(o, progress.step - 1)
    eta, mu = rate_and_gain(o, progress.step)
    return Coefficients(rate, o.lambd * rate, gain, eta, mu)


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    return param - (c.shrink * param + c.rate * grad), (c.gain,)


@algorithm(coefficients, rule, slots={"ax": Average(initial="param", wide=True)}, carries=["eta", "mu"])
def asgd(
    param: Buffers,
    grad: Buffers,
    ax: Buffers,
    *,
    step: Step,
    lr: Each = 1e-2,
    lambd: float = 1e-4,
    alpha: float = 0.75,
    t0: float = 1e6,
    carried: Any = None,
    **common: Unpack[Common],
) -> None:
    """Take one step of averaged SGD, in place.

    The update is:

        eta = lr / (1 + lambd * lr * (step - 1))**alpha
        p -= eta * (lambd * p + g)
        ax += (p - ax) / max(1, step - 1 - t0)

    Args:
        ax: The average of the weights, to evaluate with.
        lambd: A weight decay, which also makes the rate fall.
        alpha: The power with which the rate falls.
        t0: The step at which averaging starts.

    Paper:
        Polyak and Juditsky (1992), "Acceleration of Stochastic Approximation by Averaging"
    """
