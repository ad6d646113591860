"""The algorithms with sums, averages or a step size of their own, in float64 NumPy.

They are written from the papers' formulas, and share nothing with the library.
"""

import numpy as np

from .reference import average, moments

# Values far enough from the defaults to show in a few steps.
CASES = {
    "LAMB": {"lr": 0.1, "betas": (0.8, 0.7), "eps": 0.02, "eps_root": 0.05, "weight_decay": 0.2},
    "LARS": {
        "lr": 0.5,
        "momentum": 0.8,
        "nesterov": True,
        "trust_coefficient": 0.1,
        "eps": 3,
        "weight_decay": 0.2,
    },
    "Adafactor": {"lr": 0.5, "beta2_decay": -0.5, "eps": (0.3, 0.9), "d": 1.02, "weight_decay": 0.2},
    "Muon": {
        "lr": 0.1,
        "momentum": 0.8,
        "ns_coefficients": (2, -1.5, 0.5),
        "ns_steps": 3,
        "eps": 50,
        "adjust_lr_fn": "match_rms_adamw",
        "weight_decay": 0.2,
    },
    "Prodigy": {
        "lr": 0.9,
        "betas": (0.8, 0.7),
        "beta3": 0.6,
        "eps": 0.02,
        "use_bias_correction": True,
        "d0": 0.01,
        "d_coef": 4,
        "growth_rate": 1.5,
        "weight_decay": 0.2,
    },
    "ScheduleFreeAdamW": {
        "lr": 0.1,
        "betas": (0.8, 0.7),
        "eps": 0.02,
        "warmup_steps": 3,
        "r": 0.5,
        "weight_lr_power": 1,
        "weight_decay": 0.2,
    },
    "AdEMAMix": {
        "lr": 0.1,
        "betas": (0.8, 0.7, 0.9),
        "alpha": 2,
        "eps": 0.02,
        "eps_root": 0.05,
        "weight_decay": 0.2,
    },
    "ASGD": {"lr": 0.1, "lambd": 0.5, "alpha": 0.5, "t0": 1, "weight_decay": 0.2},
    "Rprop": {"lr": 0.1, "etas": (0.4, 1.5), "step_sizes": (0.03, 0.2)},
}
WITH_SUMS = ("LAMB", "LARS", "Adafactor", "Muon", "Prodigy")
norm = np.linalg.norm


def rms(x):
    return norm(x) / np.sqrt(x.size)


def lamb(p, g, s, n, lr, betas, eps, eps_root, weight_decay):
    m, v, c1, c2 = moments(g, s, n, betas)
    u = m / c1 / (np.sqrt(v / c2 + eps_root) + eps) + weight_decay * p
    return p - lr * norm(p) / norm(u) * u


def lars(p, g, s, n, lr, momentum, nesterov, trust_coefficient, eps, weight_decay):
    u = g + weight_decay * p
    d = lr * trust_coefficient * norm(p) / (norm(u) + eps) * u
    b = s["momentum_buffer"] = momentum * s.get("momentum_buffer", 0) + d
    return p - (d + momentum * b if nesterov else b)


def adafactor(p, g, s, n, lr, beta2_decay, eps, d, weight_decay):
    beta = 1 - n**beta2_decay
    if p.ndim < 2:
        v = s["variance"] = average(s.get("variance", 0), beta, g**2)
    else:
        for slot, axis in (("row_var", -1), ("col_var", -2)):
            s[slot] = average(s.get(slot, 0), beta, np.mean(g**2, axis, keepdims=True))
        v = s["row_var"] * s["col_var"] / np.maximum(s["row_var"].mean(-2, keepdims=True), eps[0])
    u = g / np.sqrt(np.maximum(v, eps[0] ** 2))
    return p * (1 - lr * weight_decay) - min(lr, n**-0.5) * max(eps[1], rms(p)) * u / max(1, rms(u) / d)


def muon(p, g, s, n, lr, momentum, ns_coefficients, ns_steps, eps, adjust_lr_fn, weight_decay):
    m = s["momentum_buffer"] = average(s.get("momentum_buffer", 0), momentum, g)
    x, (a, b, c) = average(m, momentum, g).reshape(len(p), -1), ns_coefficients
    left, values, right = np.linalg.svd(x / max(norm(x), eps), full_matrices=False)
    for _ in range(ns_steps):
        values = a * values + b * values**3 + c * values**5
    change = (left * values @ right).reshape(p.shape)
    return p * (1 - lr * weight_decay) - lr * 0.2 * np.sqrt(max(x.shape)) * change


def schedulefreeadamw(p, g, s, n, lr, betas, eps, warmup_steps, r, weight_lr_power, weight_decay):
    steps = np.arange(1, n + 1)
    rates = lr * np.minimum(1, steps / warmup_steps)
    weights = steps**r * rates**weight_lr_power
    c, z = weights[-1] / weights.sum(), s.get("z", p)
    v = s["exp_avg_sq"] = average(s.get("exp_avg_sq", 0), betas[1], g**2)
    s["z"] = z - rates[-1] * (g / (np.sqrt(v / (1 - betas[1] ** n)) + eps) + weight_decay * p)
    x = (p - (1 - betas[0]) * z) / betas[0]
    return average(average(x, 1 - c, s["z"]), betas[0], s["z"])


def ademamix(p, g, s, n, lr, betas, alpha, eps, eps_root, weight_decay):
    m, v, c1, c2 = moments(g, s, n, betas)
    slow = s["exp_avg_slow"] = average(s.get("exp_avg_slow", 0), betas[2], g)
    return p - lr * ((m / c1 + alpha * slow) / (np.sqrt(v / c2 + eps_root) + eps) + weight_decay * p)


def asgd(p, g, s, n, lr, lambd, alpha, t0, weight_decay):
    eta = lr / (1 + lambd * lr * (n - 1)) ** alpha
    p = p * (1 - lambd * eta) - eta * (g + weight_decay * p)
    s["ax"] = average(p, 1 / max(1, n - 1 - t0), s.get("ax", 0))
    return p


def rprop(p, g, s, n, lr, etas, step_sizes):
    turn = g * s.get("prev", 0)
    s["step_size"] = np.clip(
        s.get("step_size", lr) * np.select([turn > 0, turn < 0], etas[::-1], 1), *step_sizes
    )
    s["prev"] = np.where(turn < 0, 0, g)
    return p - np.sign(s["prev"]) * s["step_size"]


class Reference:
    """For lists of tensors, all of which have a gradient."""

    def __init__(self, name, count):
        self.name, self.options, self.states, self.n = name, CASES[name], [{} for _ in range(count)], 0
        self.d = self.d_max = self.options.get("d0")
        self.numerator = 0

    def step(self, params, grads):
        self.n += 1
        if self.name == "Prodigy":
            return self.prodigy([*zip(params, grads, self.states, strict=True)], **self.options)
        rule = globals()[self.name.lower()]
        return [rule(*own, self.n, **self.options) for own in zip(params, grads, self.states, strict=True)]

    def prodigy(
        self, tensors, lr, betas, beta3, eps, use_bias_correction, d0, d_coef, growth_rate, weight_decay
    ):
        d = self.d
        rate = d * lr * np.sqrt(1 - betas[1] ** self.n) / (1 - betas[0] ** self.n)
        dot = sum(np.sum(g * (s.setdefault("p0", p) - p)) for p, g, s in tensors)
        self.numerator = beta3 * self.numerator + d / d0 * rate * dot
        for _, g, s in tensors:
            moments(d * g, s, self.n, betas)
            s["s"] = beta3 * s.get("s", 0) + d / d0 * rate * g
        guess = d_coef * self.numerator / sum(np.abs(s["s"]).sum() for *_, s in tensors)
        self.d_max = max(self.d_max, guess)
        self.d = min(self.d_max, growth_rate * (max(d, guess) if d == d0 else d))
        self.units = {"exp_avg": d, "exp_avg_sq": d * d, "s": d * d / d0}  # in which the library keeps them
        return [
            p * (1 - rate * weight_decay) - rate * s["exp_avg"] / (np.sqrt(s["exp_avg_sq"]) + self.d * eps)
            for p, _, s in tensors
        ]
