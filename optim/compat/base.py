"""The helpers that the modules for the individual systems share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...kernels.interface import algorithms, declare, definition
from ..optimizer import Optimizer


class Foreign(Optimizer):
    """An optimizer of another system."""


class Recipe(NamedTuple):
    """How one class of another system maps to ours."""

    cls: type[Optimizer]
    defaults: Mapping[str, Any]  # under that system's option names
    translate: Callable[..., Mapping[str, Any]] = dict  # This turns their keywords into our options.


def adam_kernel(
    name: str, coefficients: Callable[[definition.Options, definition.Progress], algorithms.adam.Coefficients]
) -> Any:
    """Return a kernel function with our Adam's rule and state, and another system's coefficients."""

    def declaration(
        param: Any,
        grad: Any,
        exp_avg: Any,
        exp_avg_sq: Any,
        max_exp_avg_sq: Any,
        *,
        step: int,
        lr: float,
        eps: float,
        eps_root: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None: ...

    declaration.__name__ = name  # Checkpoints tell algorithms apart by this name.
    decorate = declare.algorithm(
        coefficients, algorithms.adam.rule, slots=algorithms.adam.SLOTS, rates=["rate"]
    )
    return decorate(declaration)


def uncorrected_eps(o: definition.Options, progress: definition.Progress) -> algorithms.adam.Coefficients:
    """Return Adam's coefficients by the global step count, with bias correction in the rate, not in eps."""
    c = algorithms.adam.corrected(o.lr, o.betas, 0.0, 0.0, progress.optimizer_step, progress)
    return algorithms.adam.Coefficients(
        c.beta1,
        c.gain1,
        c.beta2,
        c.gain2,
        c.rate,
        algorithms.epsilon.beside_root(o.eps, progress),
        o.eps_root,
    )


def adam_options(lr: Any, beta1: float, beta2: float, **rest: Any) -> dict[str, Any]:
    return {"lr": lr, "betas": (beta1, beta2), **rest}
