"""scikit-learn's MLP optimizers: the velocity holds the learning rate, and Adam's count is global."""

from typing import Any

from ...kernels.interface import algorithms, declare, definition
from .base import Foreign, Recipe, adam_kernel, adam_options, uncorrected_eps


def _sgd_coefficients(o: definition.Options, progress: definition.Progress) -> algorithms.sgd.Coefficients:
    if o.nesterov:
        return algorithms.sgd.Coefficients(o.momentum, -o.lr, -o.momentum, o.lr)
    return algorithms.sgd.Coefficients(o.momentum, -o.lr, -1.0, 0.0)


@declare.algorithm(
    _sgd_coefficients, algorithms.sgd.rule, slots=algorithms.sgd.SLOTS, rates=["gain", "grad_rate"]
)
def sklearn_sgd(
    param: Any,
    grad: Any,
    momentum_buffer: Any,
    *,
    step: int,
    lr: float,
    momentum: float,
    nesterov: bool = True,
) -> None: ...


class SGDOptimizer(Foreign, kernel=sklearn_sgd, name="sklearn.SGDOptimizer"): ...


class AdamOptimizer(
    Foreign, kernel=adam_kernel("sklearn_adam", uncorrected_eps), name="sklearn.AdamOptimizer"
): ...


def _sgd_options(learning_rate_init: Any, lr_schedule: str, power_t: float, **rest: Any) -> dict[str, Any]:
    if lr_schedule != "constant":
        raise ValueError(
            f"lr_schedule={lr_schedule!r} follows samples seen or the loss, which a step does not know; "
            'use "constant", and set opt.lr at the end of each epoch'
        )
    return {"lr": learning_rate_init, **rest}


def _adam_options(learning_rate_init: Any, beta_1: float, beta_2: float, epsilon: float) -> dict[str, Any]:
    return adam_options(learning_rate_init, beta_1, beta_2, eps=epsilon)


RECIPES = {
    "SGDOptimizer": Recipe(
        SGDOptimizer,
        {
            "learning_rate_init": 0.1,
            "lr_schedule": "constant",
            "momentum": 0.9,
            "nesterov": True,
            "power_t": 0.5,
        },
        _sgd_options,
    ),
    "AdamOptimizer": Recipe(
        AdamOptimizer,
        {"learning_rate_init": 1e-3, "beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-8},
        _adam_options,
    ),
}
