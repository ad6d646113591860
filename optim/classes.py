"""The built-in optimizers. Each kernel function's docstring has the formula."""

from collections.abc import Callable, Sequence
from typing import Unpack

from ..kernels.interface import functions, options
from .optimizer import Optimizer
from .options import Common, Rate

Betas = Sequence[Rate] | Callable[[int], Sequence[float]]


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
        super().__init__(lr, momentum=momentum, dampening=dampening, nesterov=nesterov, **common)


class Adagrad(Optimizer, kernel=functions.adagrad):
    """Divides by the root of the sum of all squared gradients so far."""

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
        super().__init__(
            lr,
            lr_decay=lr_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            eps_root=eps_root,
            **common,
        )


class RMSprop(Optimizer, kernel=functions.rmsprop):
    """Divides by the root of a moving average of squared gradients, or if centered, of their variance."""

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
        super().__init__(
            lr,
            alpha=alpha,
            eps=eps,
            eps_root=eps_root,
            momentum=momentum,
            centered=centered,
            initial_square_avg=initial_square_avg,
            **common,
        )


class Adadelta(Optimizer, kernel=functions.adadelta):
    """Scales each gradient by the ratio of recent updates to recent gradients."""

    def __init__(
        self, lr: Rate = 1.0, *, rho: Rate = 0.9, eps: Rate = 1e-6, **common: Unpack[Common]
    ) -> None:
        super().__init__(lr, rho=rho, eps=eps, **common)


class Adam(Optimizer, kernel=functions.adam):
    """Adam, or AMSGrad."""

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
        super().__init__(lr, betas=betas, eps=eps, eps_root=eps_root, amsgrad=amsgrad, **common)


class AdamW(Optimizer, kernel=functions.adamw):
    """Adam with decoupled weight decay, 0.01 by default."""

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
        super().__init__(lr, betas=betas, eps=eps, eps_root=eps_root, amsgrad=amsgrad, **common)


class AdaBound(Optimizer, kernel=functions.adabound):
    """Adam with rates clamped ever closer to `final_lr`. `base_lr` is `lr` unless given."""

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
            base_lr = options.positive("lr, which is also base_lr,", lr)
        super().__init__(
            lr,
            betas=betas,
            final_lr=final_lr,
            gamma=gamma,
            eps=eps,
            amsgrad=amsgrad,
            base_lr=base_lr,
            **common,
        )


class Lion(Optimizer, kernel=functions.lion):
    """Steps by the sign of a blend of momentum and gradient. Weight decay is decoupled."""

    def __init__(self, lr: Rate = 1e-4, *, betas: Betas = (0.9, 0.99), **common: Unpack[Common]) -> None:
        super().__init__(lr, betas=betas, **common)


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
        super().__init__(lr, betas=betas, eps=eps, momentum_decay=momentum_decay, **common)


class RAdam(Optimizer, kernel=functions.radam):
    """Adam that waits until its second moment can be trusted."""

    def __init__(
        self, lr: Rate = 1e-3, *, betas: Betas = (0.9, 0.999), eps: Rate = 1e-8, **common: Unpack[Common]
    ) -> None:
        super().__init__(lr, betas=betas, eps=eps, **common)


class Adamax(Optimizer, kernel=functions.adamax):
    """Adam with a decaying maximum in place of the second moment."""

    def __init__(
        self, lr: Rate = 2e-3, *, betas: Betas = (0.9, 0.999), eps: Rate = 1e-8, **common: Unpack[Common]
    ) -> None:
        super().__init__(lr, betas=betas, eps=eps, **common)
