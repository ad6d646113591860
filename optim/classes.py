"""The built-in optimizers. `docstrings.complete` adds each one's update, arguments, example and paper."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from ..kernels.interface import checks, functions
from . import docstrings
from .holds import whole_of
from .optimizer import Optimizer, stepper_of
from .options import Common, Rate

Betas = Sequence[Rate] | Callable[[int], Sequence[float]]


def _options_in(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a constructor's `locals()` as keywords, so that its signature alone lists the options."""
    names = [name for name in arguments if name not in ("self", "common") and not name.startswith("_")]
    return {**{name: arguments[name] for name in names}, **arguments["common"]}


class SGD(Optimizer, kernel=functions.sgd):
    """Gradient descent, with plain or Nesterov momentum."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        momentum: Rate = 0.0,
        dampening: Rate = 0.0,
        nesterov: bool = False,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class Adagrad(Optimizer, kernel=functions.adagrad):
    """Gradient descent that divides by the root of the sum of all squared gradients so far.

    Args:
        initial_accumulator_value: The value that `sum` starts at.
    """

    def __init__(
        self,
        lr: Rate = 1e-2,
        *,
        lr_decay: Rate = 0.0,
        initial_accumulator_value: Rate = 0.0,
        eps: Rate = 1e-10,
        eps_root: Rate = 0.0,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class RMSprop(Optimizer, kernel=functions.rmsprop):
    """Gradient descent that divides by the root of a moving average of squared gradients.

    Args:
        centered: Divide by the root of the gradient's variance instead.
        initial_square_avg: The value that `s` starts at.
    """

    def __init__(
        self,
        lr: Rate = 1e-2,
        *,
        alpha: Rate = 0.99,
        eps: Rate = 1e-8,
        eps_root: Rate = 0.0,
        momentum: Rate = 0.0,
        centered: bool = False,
        initial_square_avg: Rate = 0.0,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class Adadelta(Optimizer, kernel=functions.adadelta):
    """Gradient descent that scales each gradient by the ratio of recent updates to recent gradients."""

    def __init__(
        self, lr: Rate = 1.0, *, rho: Rate = 0.9, eps: Rate = 1e-6, **common: Unpack[Common]
    ) -> None:
        super().__init__(**_options_in(locals()))


class Adam(Optimizer, kernel=functions.adam):
    """Gradient descent with momentum, which divides each element's step by the size of its gradients."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        betas: Betas = (0.9, 0.999),
        eps: Rate = 1e-8,
        eps_root: Rate = 0.0,
        amsgrad: bool = False,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class AdamW(Optimizer, kernel=functions.adamw):
    """Adam with decoupled weight decay. It is the usual first choice."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        betas: Betas = (0.9, 0.999),
        eps: Rate = 1e-8,
        eps_root: Rate = 0.0,
        amsgrad: bool = False,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class AdaBound(Optimizer, kernel=functions.adabound):
    """Adam with rates clamped ever closer to `final_lr`, so that it turns into SGD.

    Args:
        base_lr: The learning rate that training began with. It defaults to `lr`, but a schedule requires it.
    """

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        betas: Betas = (0.9, 0.999),
        final_lr: Rate = 0.1,
        gamma: Rate = 1e-3,
        eps: Rate = 1e-8,
        amsgrad: bool = False,
        base_lr: float | None = None,
        **common: Unpack[Common],
    ) -> None:
        if base_lr is None:
            if callable(lr):
                raise ValueError(
                    "with a schedule, AdaBound needs base_lr: the rate at which the bounds meet at final_lr"
                )
            base_lr = checks.positive("lr, which is also base_lr,", lr)
        super().__init__(**_options_in(locals()))


class Lion(Optimizer, kernel=functions.lion):
    """An optimizer that steps by the sign of a blend of momentum and gradient, with half Adam's state."""

    def __init__(self, lr: Rate = 1e-4, *, betas: Betas = (0.9, 0.99), **common: Unpack[Common]) -> None:
        super().__init__(**_options_in(locals()))


class NAdam(Optimizer, kernel=functions.nadam):
    """Adam with Nesterov momentum."""

    def __init__(
        self,
        lr: Rate = 2e-3,
        *,
        betas: Betas = (0.9, 0.999),
        eps: Rate = 1e-8,
        momentum_decay: Rate = 4e-3,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class RAdam(Optimizer, kernel=functions.radam):
    """Adam that waits until its second moment can be trusted."""

    def __init__(
        self, lr: Rate = 1e-3, *, betas: Betas = (0.9, 0.999), eps: Rate = 1e-8, **common: Unpack[Common]
    ) -> None:
        super().__init__(**_options_in(locals()))


class Adamax(Optimizer, kernel=functions.adamax):
    """Adam with a decaying maximum in place of the second moment."""

    def __init__(
        self, lr: Rate = 2e-3, *, betas: Betas = (0.9, 0.999), eps: Rate = 1e-8, **common: Unpack[Common]
    ) -> None:
        super().__init__(**_options_in(locals()))


class LAMB(Optimizer, kernel=functions.lamb):
    """Adam with each tensor's update scaled to that tensor's norm, for large batches."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        betas: Betas = (0.9, 0.999),
        eps: Rate = 1e-6,
        eps_root: Rate = 0.0,
        adapt_without_decay: bool = True,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class LARS(Optimizer, kernel=functions.lars):
    """SGD with each tensor's gradient scaled to that tensor's norm, for large batches."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        momentum: Rate = 0.9,
        nesterov: bool = False,
        trust_coefficient: Rate = 1e-3,
        eps: Rate = 0.0,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class Adafactor(Optimizer, kernel=functions.adafactor):
    """An optimizer that keeps only the row and column means of a matrix's second moment."""

    def __init__(
        self,
        lr: Rate = 1e-2,
        *,
        beta2_decay: Rate = -0.8,
        eps: Sequence[Rate | None] = (None, 1e-3),
        d: Rate = 1.0,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class Muon(Optimizer, kernel=functions.muon):
    """An optimizer that steps each matrix by its orthogonalised momentum.

    Use a `Partition` to give the other tensors to another optimizer.
    """

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        momentum: Rate = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[Rate] | Sequence[Sequence[float]] | str = (3.4445, -4.775, 2.0315),
        eps: Rate = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        stack_axes: int | None = None,
        ns_dtype: Any = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class ScheduleFreeAdamW(Optimizer, kernel=functions.schedulefreeadamw):
    """AdamW that averages the weights instead of decaying its learning rate.

    Evaluate and export the model inside `with opt.averaged(...)`. To resume training, save it outside.
    """

    def __init__(
        self,
        lr: Rate = 0.0025,
        *,
        betas: Betas = (0.9, 0.999),
        eps: Rate = 1e-8,
        warmup_steps: Rate = 0,
        r: Rate = 0.0,
        weight_lr_power: Rate = 2.0,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class AdEMAMix(Optimizer, kernel=functions.ademamix):
    """AdamW with a further, much slower average of the gradients."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        betas: Betas = (0.9, 0.999, 0.9999),
        alpha: Rate = 5.0,
        eps: Rate = 1e-8,
        eps_root: Rate = 0.0,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class ASGD(Optimizer, kernel=functions.asgd):
    """SGD that keeps the mean of the weights from step `t0` on. Use the mean through `averaged`."""

    def __init__(
        self,
        lr: Rate = 1e-2,
        *,
        lambd: Rate = 1e-4,
        alpha: Rate = 0.75,
        t0: Rate = 1e6,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class Rprop(Optimizer, kernel=functions.rprop):
    """An optimizer for full batches that steps by the gradient's sign.

    Each element has its own step size, which starts at `lr`.
    """

    def __init__(
        self,
        lr: Rate = 1e-2,
        *,
        etas: Sequence[Rate] = (0.5, 1.2),
        step_sizes: Sequence[Rate] = (1e-6, 50.0),
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class Prodigy(Optimizer, kernel=functions.prodigy):
    """AdamW that finds its own step size, `d`. Leave `lr` at 1, or use a schedule that starts from 1."""

    def __init__(
        self,
        lr: Rate = 1.0,
        *,
        betas: Betas = (0.9, 0.999),
        beta3: Rate | None = None,
        eps: Rate = 1e-8,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: Rate = 1.0,
        growth_rate: Rate = math.inf,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))

    @property
    def d(self) -> float:
        """Return the step size estimated so far, which `lr` multiplies."""
        whole, prefix = whole_of(stepper_of(self))
        with whole.lock:
            found = whole.state.counts.greatest_carried(f"{prefix}d")
        return float(self.d0) if math.isnan(found) else found


class ADOPT(Optimizer, kernel=functions.adopt):
    """Adam that divides by the second moment as it was before this gradient."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        betas: Betas = (0.9, 0.9999),
        eps: Rate = 1e-6,
        clip_exp: Rate | None = 0.333,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class Adan(Optimizer, kernel=functions.adan):
    """Adam with a further moment, of the change from one gradient to the next."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        betas: Betas = (0.98, 0.92, 0.99),
        eps: Rate = 1e-8,
        no_prox: bool = False,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class AdaBelief(Optimizer, kernel=functions.adabelief):
    """AdamW that divides by the gradient's spread around its mean."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        betas: Betas = (0.9, 0.999),
        eps: Rate = 1e-16,
        amsgrad: bool = False,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class CautiousAdamW(Optimizer, kernel=functions.cautiousadamw):
    """AdamW that moves only the elements whose momentum agrees with their gradient."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        betas: Betas = (0.9, 0.999),
        eps: Rate = 1e-8,
        amsgrad: bool = False,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**_options_in(locals()))


class StableAdamW(Optimizer, kernel=functions.stableadamw):
    """AdamW that lowers a tensor's rate while its second moment lags behind its gradient."""

    def __init__(
        self, lr: Rate = 1e-3, *, betas: Betas = (0.9, 0.99), eps: Rate = 1e-6, **common: Unpack[Common]
    ) -> None:
        super().__init__(**_options_in(locals()))


if not TYPE_CHECKING:  # A type checker cannot read such a list, and takes all that is defined here.
    __all__ = [
        name
        for name, value in vars().copy().items()
        if isinstance(value, type) and value.__module__ == __name__
    ]
    for _name in __all__:
        docstrings.complete(vars()[_name])
