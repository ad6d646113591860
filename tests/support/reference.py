"""Every algorithm in float64 NumPy, as plain formulas that share nothing with the library."""

import ml_dtypes
import numpy as np

DTYPES = ("float64", "float32", "float16", "bfloat16")

# Each variant, with values far enough from the defaults to show in a few steps.
CASES = {
    "sgd": ("SGD", {"lr": 0.1}),
    "momentum": ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3}),
    "nesterov": ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    "adagrad": (
        "Adagrad",
        {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.25, "eps": 0.02, "eps_root": 0.05},
    ),
    "rmsprop": (
        "RMSprop",
        {"lr": 0.1, "alpha": 0.8, "eps": 0.02, "eps_root": 0.05, "initial_square_avg": 0.5},
    ),
    "centered": ("RMSprop", {"lr": 0.1, "alpha": 0.8, "eps": 0.02, "centered": True}),
    "rmsprop-momentum": ("RMSprop", {"lr": 0.1, "alpha": 0.8, "eps": 0.02, "momentum": 0.7}),
    "centered-momentum": (
        "RMSprop",
        {"lr": 0.1, "alpha": 0.8, "eps": 0.02, "momentum": 0.7, "centered": True},
    ),
    "adadelta": ("Adadelta", {"lr": 0.7, "rho": 0.8, "eps": 0.02}),
    "adam": ("Adam", {"lr": 0.1, "betas": (0.8, 0.7), "eps": 0.02, "eps_root": 0.05}),
    "amsgrad": ("Adam", {"lr": 0.1, "betas": (0.8, 0.7), "eps": 0.02, "amsgrad": True}),
    "adamw": ("AdamW", {"lr": 0.1, "betas": (0.8, 0.7), "eps": 0.02, "weight_decay": 0.2}),
    "adabound": (
        "AdaBound",
        {"lr": 0.1, "betas": (0.8, 0.7), "eps": 0.02, "final_lr": 0.2, "gamma": 0.5, "base_lr": 0.2},
    ),
    "amsbound": (
        "AdaBound",
        {"lr": 0.1, "betas": (0.8, 0.7), "eps": 0.02, "gamma": 0.5, "base_lr": 0.05, "amsgrad": True},
    ),
    # With a round beta1, a blend of 16-bit values can be exactly 0, where the sign depends on rounding.
    "lion": ("Lion", {"lr": 0.1, "betas": (0.8137, 0.7), "weight_decay": 0.2}),
    "nadam": ("NAdam", {"lr": 0.1, "betas": (0.8, 0.7), "eps": 0.02, "momentum_decay": 0.5}),
    "radam": ("RAdam", {"lr": 0.1, "betas": (0.8, 0.99), "eps": 0.02}),
    "adamax": ("Adamax", {"lr": 0.1, "betas": (0.8, 0.7), "eps": 0.02}),
}


def average(old, weight, new):
    return weight * old + (1 - weight) * new


def sgd(g, s, n, lr, momentum=0, dampening=0, nesterov=False):
    if not momentum:
        return lr * g
    s["momentum_buffer"] = b = g if n == 1 else momentum * s["momentum_buffer"] + (1 - dampening) * g
    return lr * (g + momentum * b if nesterov else b)


def adagrad(g, s, n, lr, eps, lr_decay=0, initial_accumulator_value=0, eps_root=0):
    s["sum"] = s.get("sum", initial_accumulator_value) + g**2
    return lr / (1 + (n - 1) * lr_decay) * g / (np.sqrt(s["sum"] + eps_root) + eps)


def rmsprop(g, s, n, lr, alpha, eps, eps_root=0, momentum=0, centered=False, initial_square_avg=0):
    variance = s["square_avg"] = average(s.get("square_avg", initial_square_avg), alpha, g**2)
    if centered:
        s["grad_avg"] = average(s.get("grad_avg", 0), alpha, g)
        variance = np.maximum(variance - s["grad_avg"] ** 2, 0)
    direction = g / (np.sqrt(variance + eps_root) + eps)
    if momentum:
        direction = s["momentum_buffer"] = momentum * s.get("momentum_buffer", 0) + direction
    return lr * direction


def adadelta(g, s, n, lr, rho, eps):
    s["square_avg"] = average(s.get("square_avg", 0), rho, g**2)
    delta = np.sqrt((s.get("acc_delta", 0) + eps) / (s["square_avg"] + eps)) * g
    s["acc_delta"] = average(s.get("acc_delta", 0), rho, delta**2)
    return lr * delta


def moments(g, s, n, betas, amsgrad=False):
    m = s["exp_avg"] = average(s.get("exp_avg", 0), betas[0], g)
    v = s["exp_avg_sq"] = average(s.get("exp_avg_sq", 0), betas[1], g**2)
    if amsgrad:
        v = s["max_exp_avg_sq"] = np.maximum(s.get("max_exp_avg_sq", 0), v)
    return m, v, 1 - betas[0] ** n, 1 - betas[1] ** n


def adam(g, s, n, lr, betas=(0.9, 0.999), eps=1e-8, eps_root=0, amsgrad=False):
    m, v, c1, c2 = moments(g, s, n, betas, amsgrad)
    return lr * (m / c1) / (np.sqrt(v / c2 + eps_root) + eps)


adamw = adam


def adabound(g, s, n, lr, betas, eps, gamma, base_lr, final_lr=0.1, amsgrad=False):
    m, v, c1, c2 = moments(g, s, n, betas, amsgrad)
    final = final_lr * lr / base_lr
    bounds = final * (1 - 1 / (gamma * n + 1)), final * (1 + 1 / (gamma * n))
    return np.clip(lr * np.sqrt(c2) / c1 / (np.sqrt(v) + eps), *bounds) * m


def lion(g, s, n, lr, betas):
    direction = np.sign(average(s.get("exp_avg", 0), betas[0], g))
    s["exp_avg"] = average(s.get("exp_avg", 0), betas[1], g)
    return lr * direction


def nadam(g, s, n, lr, betas, eps, momentum_decay):
    m, v, _, c2 = moments(g, s, n, betas)
    mu = betas[0] * (1 - 0.5 * 0.96 ** (np.arange(1, n + 2) * momentum_decay))
    blend = (1 - mu[-2]) / (1 - mu[:-1].prod()) * g + mu[-1] / (1 - mu.prod()) * m
    return lr * blend / (np.sqrt(v / c2) + eps)


def radam(g, s, n, lr, betas, eps):
    m, v, c1, c2 = moments(g, s, n, betas)
    limit = 2 / (1 - betas[1]) - 1
    rho = limit - 2 * n * betas[1] ** n / c2
    if rho <= 5:
        return lr * m / c1
    rectifier = np.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    return lr * m / c1 * rectifier * np.sqrt(c2) / (np.sqrt(v) + eps)


def adamax(g, s, n, lr, betas, eps):
    s["exp_avg"] = average(s.get("exp_avg", 0), betas[0], g)
    s["exp_inf"] = np.maximum(betas[1] * s.get("exp_inf", 0), np.abs(g) + eps)
    return lr / (1 - betas[0] ** n) * s["exp_avg"] / s["exp_inf"]


def step(name, p, g, state, n, *, weight_decay=0, decoupled_weight_decay=None, maximize=False, **options):
    """The new parameter and state."""
    state, g = dict(state), -g if maximize else g
    if name in ("AdamW", "Lion") if decoupled_weight_decay is None else decoupled_weight_decay:
        p = p * (1 - options["lr"] * weight_decay)
    else:
        g = g + weight_decay * p
    return p - globals()[name.lower()](g, state, n, **options), state


def assert_rounded_once(actual, expected, compute_dtype, label=""):
    """Within half a unit of the stored format, plus the error of a few operations in the compute type."""
    stored = ml_dtypes.finfo(actual.dtype)
    half_unit = np.maximum(
        2.0 ** np.frexp(expected)[1] * float(stored.eps) / 4, float(stored.smallest_subnormal) / 2
    )
    arithmetic = 16 * float(np.finfo(compute_dtype).eps) * max(np.abs(expected).max(initial=0), 1)
    excess = np.abs(actual.astype(np.float64) - expected) - half_unit - arithmetic
    assert actual.shape == np.shape(expected) and (excess <= 0).all(), (
        f"{label} is off by {excess.max()} too much"
    )
