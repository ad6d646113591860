"""Every algorithm in float64 NumPy, written from the papers' formulas and sharing nothing with the library.

A reference takes the parameter `p`, its gradient `g`, its state `s` and the step's number `n`, from 1.
It updates `s` and returns the new parameter.
"""

import functools

import ml_dtypes
import numpy as np

DTYPES = ("float64", "float32", "float16", "bfloat16")

norm = np.linalg.norm


def average(old, weight, new):
    return weight * old + (1 - weight) * new


def plain(change, decoupled=False):
    """Make a reference, with weight decay and `maximize`, from a formula for the change that needs no `p`."""

    def step(p, g, s, n, *, weight_decay=0, decoupled_weight_decay=decoupled, maximize=False, **options):
        g = -g if maximize else g
        if decoupled_weight_decay:
            p = p * (1 - options["lr"] * weight_decay)
        else:
            g = g + weight_decay * p
        return p - change(g, s, n, **options)

    step.is_plain = True
    return step


@plain
def sgd(g, s, n, lr, momentum=0, dampening=0, nesterov=False):
    if not momentum:
        return lr * g
    s["momentum_buffer"] = b = g if n == 1 else momentum * s["momentum_buffer"] + (1 - dampening) * g
    return lr * (g + momentum * b if nesterov else b)


@plain
def adagrad(g, s, n, lr, eps, lr_decay=0, initial_accumulator_value=0, eps_root=0):
    s["sum"] = s.get("sum", initial_accumulator_value) + g**2
    return lr / (1 + (n - 1) * lr_decay) * g / (np.sqrt(s["sum"] + eps_root) + eps)


@plain
def rmsprop(g, s, n, lr, alpha, eps, eps_root=0, momentum=0, centered=False, initial_square_avg=0):
    variance = s["square_avg"] = average(s.get("square_avg", initial_square_avg), alpha, g**2)
    if centered:
        s["grad_avg"] = average(s.get("grad_avg", 0), alpha, g)
        variance = np.maximum(variance - s["grad_avg"] ** 2, 0)
    direction = g / (np.sqrt(variance + eps_root) + eps)
    if momentum:
        direction = s["momentum_buffer"] = momentum * s.get("momentum_buffer", 0) + direction
    return lr * direction


@plain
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


def adam_change(g, s, n, lr, betas=(0.9, 0.999), eps=1e-8, eps_root=0, amsgrad=False):
    m, v, c1, c2 = moments(g, s, n, betas, amsgrad)
    return lr * (m / c1) / (np.sqrt(v / c2 + eps_root) + eps)


adam, adamw = plain(adam_change), plain(adam_change, decoupled=True)


@plain
def adabound(g, s, n, lr, betas, eps, gamma, base_lr, final_lr=0.1, amsgrad=False):
    m, v, c1, c2 = moments(g, s, n, betas, amsgrad)
    final = final_lr * lr / base_lr
    bounds = final * (1 - 1 / (gamma * n + 1)), final * (1 + 1 / (gamma * n))
    return np.clip(lr * np.sqrt(c2) / c1 / (np.sqrt(v) + eps), *bounds) * m


@functools.partial(plain, decoupled=True)
def lion(g, s, n, lr, betas):
    direction = np.sign(average(s.get("exp_avg", 0), betas[0], g))
    s["exp_avg"] = average(s.get("exp_avg", 0), betas[1], g)
    return lr * direction


@plain
def nadam(g, s, n, lr, betas, eps, momentum_decay):
    m, v, _, c2 = moments(g, s, n, betas)
    mu = betas[0] * (1 - 0.5 * 0.96 ** (np.arange(1, n + 2) * momentum_decay))
    blend = (1 - mu[-2]) / (1 - mu[:-1].prod()) * g + mu[-1] / (1 - mu.prod()) * m
    return lr * blend / (np.sqrt(v / c2) + eps)


@plain
def radam(g, s, n, lr, betas, eps):
    m, v, c1, c2 = moments(g, s, n, betas)
    limit = 2 / (1 - betas[1]) - 1
    rho = limit - 2 * n * betas[1] ** n / c2
    if rho <= 5:
        return lr * m / c1
    rectifier = np.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    return lr * m / c1 * rectifier * np.sqrt(c2) / (np.sqrt(v) + eps)


@plain
def adamax(g, s, n, lr, betas, eps):
    s["exp_avg"] = average(s.get("exp_avg", 0), betas[0], g)
    s["exp_inf"] = np.maximum(betas[1] * s.get("exp_inf", 0), np.abs(g) + eps)
    return lr / (1 - betas[0] ** n) * s["exp_avg"] / s["exp_inf"]


@functools.partial(plain, decoupled=True)
def adabelief(g, s, n, lr, betas, eps, amsgrad=False):
    m = s["exp_avg"] = average(s.get("exp_avg", 0), betas[0], g)
    v = s["exp_avg_var"] = average(s.get("exp_avg_var", 0), betas[1], (g - m) ** 2) + eps
    if amsgrad:
        v = s["max_exp_avg_var"] = np.maximum(s.get("max_exp_avg_var", 0), v)
    return lr * m / (1 - betas[0] ** n) / (np.sqrt(v / (1 - betas[1] ** n)) + eps)


def adopt(p, g, s, n, lr, betas, eps, clip_exp, weight_decay, decoupled_weight_decay=False):
    g, m, v = (
        g + weight_decay * p * (not decoupled_weight_decay),
        s.get("exp_avg", 0 * g),
        s.get("exp_avg_sq", 0),
    )
    if n == 1:
        s.update(exp_avg=m, exp_avg_sq=v + g**2)
        return p
    limit = (n - 1) ** clip_exp
    s["exp_avg"] = average(m, betas[0], np.clip(g / np.maximum(np.sqrt(v), eps), -limit, limit))
    s["exp_avg_sq"] = average(v, betas[1], g**2)
    return p * (1 - lr * weight_decay * decoupled_weight_decay) - lr * s["exp_avg"]


def adan(p, g, s, n, lr, betas, eps, weight_decay, no_prox=False):
    change, s["neg_pre_grad"] = g + s["neg_pre_grad"] if n > 1 else 0 * g, -g
    inputs = {"exp_avg": g, "exp_avg_diff": change, "exp_avg_sq": (g + betas[1] * change) ** 2}
    for (name, value), beta in zip(inputs.items(), betas, strict=True):
        s[name] = average(s.get(name, 0), beta, value)
    m, d, v = (s[name] / (1 - beta**n) for name, beta in zip(inputs, betas, strict=True))
    u = lr * (m + betas[1] * d) / (np.sqrt(v) + eps)
    return p * (1 - lr * weight_decay) - u if no_prox else (p - u) / (1 + lr * weight_decay)


def cautiousadamw(p, g, s, n, lr, betas, eps, weight_decay):
    u = adam_change(g, s, n, lr, betas, eps)
    mask = s["exp_avg"] * g > 0
    return p * (1 - lr * weight_decay) - u * mask / max(np.mean(mask), 1e-3)


def stableadamw(p, g, s, n, lr, betas, eps, weight_decay):
    m, v, *_ = moments(g, s, n, [1 - (1 - beta) / (1 - beta**n) for beta in betas])
    rate = lr / max(1, np.sqrt(np.mean(g**2 / np.maximum(v, eps**2))))
    return p - rate * (m / (np.sqrt(v) + eps) + weight_decay * p)


def rms(x):
    return norm(x) / np.sqrt(x.size)


def lamb(p, g, s, n, lr, betas, eps, eps_root, weight_decay, adapt_without_decay=True):
    m, v, c1, c2 = moments(g, s, n, betas)
    u = m / c1 / (np.sqrt(v / c2 + eps_root) + eps) + weight_decay * p
    return p - lr * (norm(p) / norm(u) if np.any(weight_decay) or adapt_without_decay else 1) * u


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


def muon(p, g, s, n, lr, momentum, ns_coefficients, ns_steps, eps, adjust_lr_fn, weight_decay, stack_axes=0):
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


class EachTensor:
    """A run over a list of tensors, all of which have a gradient and none of which affects another."""

    def __init__(self, formula, count, options):
        self.formula, self.options, self.states, self.n = formula, options, [{} for _ in range(count)], 0
        self.units = {}  # The library keeps a slot that is named here in multiples of this value.

    def step(self, params, grads):
        self.n += 1
        return [
            self.formula(*own, self.n, **self.options) for own in zip(params, grads, self.states, strict=True)
        ]


class Prodigy:
    """A run like `EachTensor`, with a step size `d` that all the tensors share."""

    def __init__(self, count, options):
        self.options, self.states, self.n = options, [{} for _ in range(count)], 0
        self.d = self.d_max = options["d0"]
        self.numerator = 0

    def step(self, params, grads):
        self.n += 1
        return self.formula([*zip(params, grads, self.states, strict=True)], **self.options)

    def formula(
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
        self.units = {"exp_avg": d, "exp_avg_sq": d * d, "s": d * d / d0}
        return [
            p * (1 - rate * weight_decay) - rate * s["exp_avg"] / (np.sqrt(s["exp_avg_sq"]) + self.d * eps)
            for p, _, s in tensors
        ]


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
