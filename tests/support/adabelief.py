"""An algorithm as a user would write it."""

import math

from fusestep import kernels, optim


def coefficients(o, progress):
    b1, b2 = o.betas
    return b1, 1 - b1, b2, 1 - b2, o.lr / (1 - b1**progress.step), 1 / (1 - b2**progress.step), o.eps


def rule(param, grad, state, c):
    b1, gain1, b2, gain2, rate, unbias, eps = c
    m = b1 * state[0] + gain1 * grad
    s = b2 * state[1] + gain2 * (grad - m) * (grad - m) + eps
    return param - rate * m / (math.sqrt(s * unbias) + eps), (m, s)


@kernels.algorithm(coefficients, rule)
def adabelief(param, grad, exp_avg, exp_avg_var, *, step, lr=1e-3, betas=(0.9, 0.999), eps=1e-16): ...


class AdaBelief(optim.Optimizer, kernel=adabelief): ...
