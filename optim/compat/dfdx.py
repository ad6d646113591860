"""The optimizers of dfdx 0.13.

Options are rounded to the compute dtype before use, Adam's count is global, and state has the parameter's
dtype.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...kernels.interface import algorithms, declare, definition, functions
from .base import Foreign, Recipe, adam_kernel


def _narrowed(value: float, progress: definition.Progress) -> float:
    """Round `value` to the compute dtype, since 1 - 0.999 differs in its fifth digit in float32."""
    return value if progress.in_float64 else np.float64(np.float32(value))


def _adam_coefficients(o: definition.Options, progress: definition.Progress) -> algorithms.adam.Coefficients:
    betas = _narrowed(o.betas[0], progress), _narrowed(o.betas[1], progress)
    return algorithms.adam.corrected(o.lr, betas, o.eps, o.eps_root, progress.optimizer_step, progress)


def _rmsprop_coefficients(
    o: definition.Options, progress: definition.Progress
) -> algorithms.rmsprop.Coefficients:
    alpha = _narrowed(o.alpha, progress)
    return algorithms.rmsprop.Coefficients(
        alpha,
        1 - alpha,
        1 - alpha if o.centered else 0.0,
        o.momentum,
        o.lr,
        algorithms.epsilon.beside_root(0.0, progress),
        o.eps,
        *algorithms.rmsprop.limits(progress),
    )


@declare.algorithm(
    _rmsprop_coefficients,
    algorithms.rmsprop.rule,
    slots=algorithms.rmsprop.SLOTS,
    check=algorithms.rmsprop.check,
    rates=["lr"],
)
def dfdx_rmsprop(
    param: Any,
    grad: Any,
    square_avg: Any,
    grad_avg: Any,
    momentum_buffer: Any,
    *,
    step: int,
    lr: float,
    alpha: float,
    eps: float,
    momentum: float,
) -> None: ...


dfdx_adam = adam_kernel("dfdx_adam", _adam_coefficients)
for _kernel in (dfdx_adam, dfdx_rmsprop):  # dfdx lets a float16 second moment underflow to 0.
    declare.algorithm_of(_kernel).floored_slots = frozenset()


class Adam(Foreign, kernel=dfdx_adam, name="dfdx.Adam"): ...


class RMSprop(Foreign, kernel=dfdx_rmsprop, name="dfdx.RMSprop"): ...


class Sgd(Foreign, kernel=functions.sgd, name="dfdx.Sgd"): ...


def _variant(option: str, value: Any, kinds: tuple[str, str]) -> tuple[Any, bool]:
    """Parse a dfdx enum such as {"L2": 0.1}. Return its value, and whether it is of the second kind."""
    if value is None:
        return 0.0, False
    if not isinstance(value, Mapping) or len(value) != 1 or not value.keys() <= set(kinds):
        raise ValueError(f'{option} must be None, {{"{kinds[0]}": x}} or {{"{kinds[1]}": x}}, not {value!r}')
    return next(iter(value.values())), kinds[1] in value


def _options(weight_decay: Any, **rest: Any) -> dict[str, Any]:
    decay, decoupled = _variant("weight_decay", weight_decay, ("L2", "Decoupled"))
    return {
        "weight_decay": decay,
        "decoupled_weight_decay": decoupled,
        "state_dtype": "param",
        "rounding": "nearest",
        **rest,
    }


def _rmsprop_options(momentum: float | None, **rest: Any) -> dict[str, Any]:
    return _options(momentum=momentum or 0.0, initial_square_avg=1.0, **rest)


def _sgd_options(momentum: Any, **rest: Any) -> dict[str, Any]:
    momentum, nesterov = _variant("momentum", momentum, ("Classic", "Nesterov"))
    return _options(momentum=momentum, nesterov=nesterov and momentum != 0, **rest)


RECIPES = {
    "RMSprop": Recipe(
        RMSprop,
        {"lr": 0.01, "alpha": 0.9, "eps": 1e-8, "momentum": None, "centered": False, "weight_decay": None},
        _rmsprop_options,
    ),
    "Adam": Recipe(Adam, {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": None}, _options),
    "Sgd": Recipe(Sgd, {"lr": 0.01, "momentum": None, "weight_decay": None}, _sgd_options),
}
