"""ruby-dnn 0.13: velocities hold the learning rate, Adam's count is global, and clipping has an epsilon."""

from typing import Any

from ...kernels.interface import algorithms, declare, definition, functions
from .base import Foreign, Recipe, adam_kernel, adam_options, uncorrected_eps


def _sgd_coefficients(o: definition.Options, progress: definition.Progress) -> algorithms.sgd.Coefficients:
    return algorithms.sgd.Coefficients(o.momentum, o.lr, 1.0, 0.0)


def _nesterov_coefficients(
    o: definition.Options, progress: definition.Progress
) -> algorithms.sgd.Coefficients:
    return algorithms.sgd.Coefficients(o.momentum, -o.lr, -o.momentum * o.momentum, (1 + o.momentum) * o.lr)


def _adabound_coefficients(
    o: definition.Options, progress: definition.Progress
) -> algorithms.adabound.Coefficients:
    correction = algorithms.adam.corrected(1.0, o.betas, 0.0, 0.0, progress.optimizer_step, progress).rate
    return algorithms.adabound.bounded(
        o, o.lr * correction, o.final_lr * correction, progress.optimizer_step, progress
    )


@declare.algorithm(_sgd_coefficients, algorithms.sgd.rule, slots=algorithms.sgd.SLOTS, rates=["gain"])
def ruby_dnn_sgd(
    param: Any, grad: Any, momentum_buffer: Any, *, step: int, lr: float, momentum: float
) -> None: ...


@declare.algorithm(_nesterov_coefficients, algorithms.sgd.rule, rates=["gain", "grad_rate"])
def ruby_dnn_nesterov(
    param: Any, grad: Any, momentum_buffer: Any, *, step: int, lr: float, momentum: float
) -> None: ...


@declare.algorithm(
    _adabound_coefficients,
    algorithms.adabound.rule,
    slots=algorithms.adam.SLOTS,
    check=algorithms.adabound.check_gamma,
    rates=["rate"],
)
def ruby_dnn_adabound(
    param: Any,
    grad: Any,
    exp_avg: Any,
    exp_avg_sq: Any,
    max_exp_avg_sq: Any,
    *,
    step: int,
    lr: float,
    eps: float,
    final_lr: float,
    gamma: float,
    betas: tuple[float, float] = (0.9, 0.999),
) -> None: ...


class _RubyDnn(Foreign):
    _clip_eps = 1e-7


class SGD(_RubyDnn, kernel=ruby_dnn_sgd, name="ruby-dnn.SGD"): ...


class Nesterov(_RubyDnn, kernel=ruby_dnn_nesterov, name="ruby-dnn.Nesterov"): ...


class AdaGrad(_RubyDnn, kernel=functions.adagrad, name="ruby-dnn.AdaGrad"): ...


class RMSProp(_RubyDnn, kernel=functions.rmsprop, name="ruby-dnn.RMSProp"): ...


class AdaDelta(_RubyDnn, kernel=functions.adadelta, name="ruby-dnn.AdaDelta"): ...


class RMSPropGraves(_RubyDnn, kernel=functions.rmsprop, name="ruby-dnn.RMSPropGraves"): ...


class Adam(_RubyDnn, kernel=adam_kernel("ruby_dnn_adam", uncorrected_eps), name="ruby-dnn.Adam"): ...


class AdaBound(_RubyDnn, kernel=ruby_dnn_adabound, name="ruby-dnn.AdaBound"): ...


def _eps_in_root(eps: float, **rest: Any) -> dict[str, Any]:
    return {"eps": 0.0, "eps_root": eps, **rest}


def _adam_options(alpha: Any, **rest: Any) -> dict[str, Any]:
    return adam_options(lr=alpha, **rest)


# Every ruby-dnn class also takes clip_norm, which has the same name as ours and needs no translation.
_ADAM = {"alpha": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-7, "amsgrad": False}
RECIPES = {
    "SGD": Recipe(SGD, {"lr": 0.01, "momentum": 0}),
    "Nesterov": Recipe(Nesterov, {"lr": 0.01, "momentum": 0.9}),
    "AdaGrad": Recipe(AdaGrad, {"lr": 0.01, "eps": 1e-7}, _eps_in_root),
    "RMSProp": Recipe(RMSProp, {"lr": 1e-3, "alpha": 0.9, "eps": 1e-7}, _eps_in_root),
    "AdaDelta": Recipe(AdaDelta, {"rho": 0.95, "eps": 1e-6}),
    "RMSPropGraves": Recipe(
        RMSPropGraves, {"lr": 1e-4, "alpha": 0.95, "eps": 1e-4}, lambda **o: _eps_in_root(centered=True, **o)
    ),
    "Adam": Recipe(Adam, _ADAM, lambda **o: _adam_options(**_eps_in_root(**o))),
    "AdaBound": Recipe(AdaBound, _ADAM | {"final_lr": 0.1, "gamma": 1e-3}, _adam_options),
}

# These map the slot names in a dump's status to ours.
_ADAM_SLOTS = {"m": "exp_avg", "v": "exp_avg_sq", "s": "max_exp_avg_sq"}
DUMPED_SLOTS: dict[type, dict[str, str]] = {
    SGD: {"v": "momentum_buffer"},
    Nesterov: {"v": "momentum_buffer"},
    AdaGrad: {"g": "sum"},
    RMSProp: {"g": "square_avg"},
    AdaDelta: {"h": "square_avg", "s": "acc_delta"},
    RMSPropGraves: {"m": "grad_avg", "v": "square_avg"},
    Adam: _ADAM_SLOTS,
    AdaBound: _ADAM_SLOTS,
}
