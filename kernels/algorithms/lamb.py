"""LAMB, as in optax."""

import math
from typing import NamedTuple, Unpack

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, State
from ..slots import Sensitive, Slot
from ..sums import Sums
from .adam import corrected, moments
from .caution import is_spared
from .epsilon import within_range


class Coefficients(NamedTuple):
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    unbias: float
    eps: float
    eps_root: float
    decay: float
    rate: float
    caution: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    a = corrected(1.0, o.betas, o.eps, o.eps_root, progress.step, progress)
    weight_norm = math.sqrt(progress.sums[0])
    update_norm = math.sqrt(progress.sums[1])
    adapts = (o.adapt_without_decay or progress.has_decay) and weight_norm != 0 and update_norm != 0
    trust = weight_norm / update_norm if adapts else 1.0
    if adapts and math.isinf(weight_norm):  # The sum has overflowed, so the step's length is unknown.
        trust = 0.0
    rate = within_range(o.lr * trust, progress)
    return Coefficients(
        a.beta1,
        a.gain1,
        a.beta2,
        a.gain2,
        a.rate,
        a.eps,
        a.eps_root,
        progress.weight_decay,
        rate,
        progress.caution,
    )


def direction(param: float, m: float, v: float, c: Coefficients) -> float:
    update = c.unbias * m / (math.sqrt(v + c.eps_root) + c.eps)
    return update if is_spared(param, update, c.caution) else update + c.decay * param


def terms(param: float, grad: float, state: State, c: Coefficients) -> State:
    m, v = moments(grad, state, c)
    return param, direction(param, m, v, c)


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    m, v = moments(grad, state, c)
    return param - c.rate * direction(param, m, v, c), (m, v)


@algorithm(
    coefficients,
    rule,
    # Beside an outlier, 8 bits lose a block's other updates, and the trust ratio would make up for them.
    slots={"exp_avg": Sensitive(), "exp_avg_sq": Slot(squared=True)},
    sums=Sums(terms, 2, squared=True),
    decays="masked",
    defaults={"decoupled_weight_decay": True},
)
def lamb(
    param: Buffers,
    grad: Buffers,
    exp_avg: Buffers,
    exp_avg_sq: Buffers,
    *,
    step: Step,
    lr: Each = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-6,
    eps_root: float = 0.0,
    adapt_without_decay: bool = True,
    **common: Unpack[Common],
) -> None:
    """Take one step of LAMB, in place.

    `m` and `v` are Adam's moments, and the norms are those of the whole tensor.

        u = m / (1 - beta1**step) / (sqrt(v / (1 - beta2**step) + eps_root) + eps) + weight_decay * p
        p -= lr * norm(p) / norm(u) * u      (the ratio is 1 if either norm is 0)

    Args:
        adapt_without_decay: If false, a tensor that has no weight decay takes a ratio of 1, as in timm.

    Paper:
        You et al. (2020), "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes",
        https://arxiv.org/abs/1904.00962
    """
