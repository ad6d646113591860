"""Schedule-free AdamW, as in the authors' code."""

import math
from typing import Any, NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Anchor, Slot
from .epsilon import beside_root


class Coefficients(NamedTuple):
    beta2: float
    gain2: float
    unbias: float
    eps: float
    decay: float
    mix: float
    rate: float
    z_rate: float
    reach: float
    is_first: float
    lr_max: float
    weight_sum: float
    pull: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    beta1, beta2 = o.betas
    step = progress.step
    lr_max, weight_sum, _ = progress.carried
    lr = o.lr * step / o.warmup_steps if step < o.warmup_steps else o.lr
    lr_max = lr_max if lr_max > lr else lr
    weight = step**o.r * lr_max**o.weight_lr_power
    weight_sum = weight_sum + weight if weight_sum > 0 else weight
    mix = weight / weight_sum if weight_sum > 0 else 0.0
    unbias = math.sqrt(1 - beta2**step)
    return Coefficients(
        beta2,
        1 - beta2,
        unbias,
        beside_root(o.eps * unbias, progress),
        progress.weight_decay,
        mix,
        lr * (1 - beta1 * (1 - mix)),
        lr,
        1 - beta1 * (1 - mix),
        1.0 if step == 1 else 0.0,
        lr_max,
        weight_sum,
        1 - 1 / beta1,
    )


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    z = param if c.is_first else state[0]
    v = c.beta2 * state[1] + c.gain2 * grad * grad
    direction = c.unbias * grad / (math.sqrt(v) + c.eps) + c.decay * param
    return param + (c.mix * (z - param) - c.rate * direction), (z - c.z_rate * direction, v)


def check(o: Options) -> None:
    if o.betas[0] == 0:
        raise ValueError("betas[0] must be above 0, or the weights to evaluate with cannot be worked out")


@algorithm(
    coefficients,
    rule,
    slots={"z": Anchor(initial="param", wide=True), "exp_avg_sq": Slot(squared=True)},
    check=check,
    carries=["lr_max", "weight_sum", "pull"],
    decays=True,
    defaults={"decoupled_weight_decay": True},
)
def schedulefreeadamw(
    param: Buffers,
    grad: Buffers,
    z: Buffers,
    exp_avg_sq: Buffers,
    *,
    step: Step,
    carried: Any,
    lr: Each = 0.0025,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    warmup_steps: float = 0,
    r: float = 0.0,
    weight_lr_power: float = 2.0,
    **common: Unpack[Common],
) -> None:
    """Take one step of schedule-free AdamW, in place. Evaluate with `(p - (1 - beta1) * z) / beta1`.

    `v` is Adam's second moment, and `a = lr * min(1, step / warmup_steps)`.

        w = step**r * (the greatest a so far)**weight_lr_power,  c = w / (the sum of all w so far)
        u = g / (sqrt(v / (1 - beta2**step)) + eps) + weight_decay * p
        p += c * (z - p) - a * (1 - beta1 * (1 - c)) * u
        z -= a * u

    Args:
        z: The weights without averaging. They start as a copy of `param`.
        warmup_steps: The number of steps over which the rate rises from 0.
        r: The power of the step number in each step's weight `w`.
        weight_lr_power: The power of the learning rate in `w`.

    Paper:
        Defazio et al. (2024), "The Road Less Scheduled", https://arxiv.org/abs/2405.15682
    """
