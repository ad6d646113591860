"""tfjs's Adadelta, which divides by the old accumulator, and tensor-js's Adam, whose count is global."""

import math
from typing import Any

from ...kernels.interface import algorithms, declare, definition
from .base import Foreign, Recipe, adam_kernel, adam_options


def _tfjs_rule(
    param: float, grad: float, state: definition.State, c: algorithms.adadelta.Coefficients
) -> tuple[float, definition.State]:
    square, past_deltas = state
    delta = math.sqrt(past_deltas + c.eps) / math.sqrt(square + c.eps) * grad
    return param - c.lr * delta, (
        c.rho * square + c.gain * grad * grad,
        c.rho * past_deltas + c.gain * delta * delta,
    )


def _tensor_js_coefficients(
    o: definition.Options, progress: definition.Progress
) -> algorithms.adam.Coefficients:
    return algorithms.adam.corrected(o.lr, o.betas, o.eps, o.eps_root, progress.optimizer_step, progress)


@declare.algorithm(
    algorithms.adadelta.coefficients, _tfjs_rule, check=algorithms.adadelta.check, rates=["lr"]
)
def tfjs_adadelta(
    param: Any, grad: Any, square_avg: Any, acc_delta: Any, *, step: int, lr: float, rho: float, eps: float
) -> None: ...


class AdadeltaOptimizer(Foreign, kernel=tfjs_adadelta, name="tfjs.AdadeltaOptimizer"): ...


class Adam(Foreign, kernel=adam_kernel("tensor_js_adam", _tensor_js_coefficients), name="tensor-js.Adam"): ...


def _tfjs_options(learningRate: Any, rho: float, epsilon: float) -> dict[str, Any]:
    return {"lr": learningRate, "rho": rho, "eps": epsilon}


def _tensor_js_options(backend: str, epsilon: float, **rest: Any) -> dict[str, Any]:
    if backend not in ("webgl", "cpu"):
        raise ValueError(f'backend must be "webgl" or "cpu", not {backend!r}')
    eps, eps_root = (epsilon, 0.0) if backend == "webgl" else (0.0, epsilon)
    return adam_options(eps=eps, eps_root=eps_root, **rest)


_ADADELTA = Recipe(AdadeltaOptimizer, {"learningRate": 1e-3, "rho": 0.95, "epsilon": 1e-7}, _tfjs_options)
TFJS = {"AdadeltaOptimizer": _ADADELTA, "Adadelta": _ADADELTA}  # Saved models use the second name.
TENSOR_JS = {
    "Adam": Recipe(
        Adam,
        {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-7, "backend": "webgl"},
        _tensor_js_options,
    )
}
