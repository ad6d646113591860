"""Passes that are not optimizers, written as rules so that they support every dtype, layout and device."""

from typing import Unpack

from ..api.declare import Buffers, Common, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Exact, Tally


def _no_coefficients(o: Options, progress: Progress) -> tuple[float]:
    return (0.0,)


def _add(param: float, grad: float, state: State, c: tuple[float]) -> tuple[float, State]:
    return param, (state[0] + grad,)


def _swap(param: float, grad: float, state: State, c: tuple[float]) -> tuple[float, State]:
    return grad, (param,)


def _exchange(param: float, grad: float, state: State, c: tuple[float]) -> tuple[float, State]:
    return state[0], (param,)


def _push_of(o: Options, progress: Progress) -> tuple[float]:
    return (-o.pull,)


def _push(param: float, grad: float, state: State, c: tuple[float]) -> tuple[float, State]:
    return param, (param + c[0] * (param - grad),)


@algorithm(_push_of, _push, slots={"beyond": Tally()})
def extrapolate(
    param: Buffers,
    grad: Buffers,
    beyond: Buffers,
    *,
    step: Step | None = None,
    lr: float = 0.0,
    pull: float = -1.0,
    **common: Unpack[Common],
) -> None:
    """Set `beyond = param + pull * (grad - param)`. The parameter is only read."""


@algorithm(_no_coefficients, _add, slots={"grad_sum": Tally()})
def add_gradient(
    param: Buffers,
    grad: Buffers,
    grad_sum: Buffers,
    *,
    step: Step | None = None,
    lr: float = 0.0,
    **common: Unpack[Common],
) -> None:
    """Add `grad` to `grad_sum`. The parameter is checked, but neither read nor written."""


@algorithm(_no_coefficients, _swap, slots={"former": Exact(when="keeps_former")})
def replace(
    param: Buffers,
    grad: Buffers,
    former: Buffers = None,
    *,
    step: Step | None = None,
    lr: float = 0.0,
    **common: Unpack[Common],
) -> None:
    """Overwrite `param` with `grad`, and save the old values in `former` if it is given."""


@algorithm(_no_coefficients, _exchange, slots={"other": Exact()})
def exchange(
    param: Buffers,
    grad: Buffers,
    other: Buffers,
    *,
    step: Step | None = None,
    lr: float = 0.0,
    **common: Unpack[Common],
) -> None:
    """Swap `param` and `other`. The gradient is checked, but not used."""
