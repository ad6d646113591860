"""Muon: Jordan et al. (2024), as in torch, but with its matrix products in the compute type."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Unpack, get_args

import numpy as np
from numpy.typing import NDArray

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..definition import Options, Progress, Sensitive, State
from ..sums import Transformed

Adjustment = Literal["original", "match_rms_adamw"]


class Coefficients(NamedTuple):
    momentum: float
    gain: float
    nesterov: float
    lr: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    return Coefficients(o.momentum, 1 - o.momentum, 1.0 if o.nesterov else 0.0, o.lr)


def average(old: float, grad: float, c: Coefficients) -> float:
    return c.momentum * old + c.gain * grad


def terms(param: float, grad: float, state: State, c: Coefficients) -> State:
    m = average(state[0], grad, c)
    return (average(m, grad, c) if c.nesterov else m,)


def spare_size(rows: int, columns: int) -> int:
    return rows * columns + 2 * min(rows, columns) ** 2


def orthogonalise(matrix: NDArray[Any], spare: NDArray[Any], sums: Sequence[float], o: Options) -> None:
    (rows, columns), (a, b, c), limits = matrix.shape, o.ns_coefficients, np.finfo(matrix.dtype)
    side, other = min(rows, columns), spare[: matrix.size].reshape(matrix.shape)
    gram, factor = spare[matrix.size :].reshape(2, side, side)
    matrix /= min(max(math.sqrt(sums[0]), o.eps, float(limits.tiny)), float(limits.max))
    x, other = (matrix, other) if rows <= columns else (matrix.T, other.T)
    for _ in range(int(o.ns_steps)):
        # NumPy sees that a product with the transpose is symmetric, and has BLAS do half the work.
        np.matmul(x, x.T, out=gram)
        np.matmul(gram, gram.T, out=factor)
        factor *= c
        factor += np.multiply(gram, b, out=gram)
        factor.reshape(-1)[:: side + 1] += a
        x, other = np.matmul(factor, x, out=other), x
    matches_adamw = o.adjust_lr_fn == get_args(Adjustment).index("match_rms_adamw")
    scale = 0.2 * math.sqrt(max(rows, columns)) if matches_adamw else math.sqrt(max(1, rows / columns))
    np.multiply(x if rows <= columns else x.T, scale, out=matrix)


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    return param - c.lr * state[1], (average(state[0], grad, c), state[1])


def check(o: Options) -> None:
    if o.momentum >= 1:
        raise ValueError("momentum must be below 1")
    if o.ns_steps % 1 or o.ns_steps >= 100:
        raise ValueError("ns_steps must be an integer below 100")


@algorithm(
    coefficients,
    rule,
    slots={"momentum_buffer": Sensitive(because="it amplifies the rounding of a momentum of low rank")},
    check=check,
    sums=Transformed(terms, squared=True, transform=orthogonalise, spare_size=spare_size),
    defaults={"weight_decay": 0.1, "decoupled_weight_decay": True},
)
def muon(
    param: Buffers,
    grad: Buffers,
    momentum_buffer: Buffers,
    *,
    step: Step | None = None,
    lr: Each = 1e-3,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Adjustment | None = None,
    **common: Unpack[Common],
) -> None:
    """Take one step of Muon, in place, on the CPU. Weight decay is decoupled, and 0.1 by default.

    The tensor is treated as a matrix whose rows are its first axis. With (a, b, c) = ns_coefficients:

        m = momentum * m + (1 - momentum) * g
        X = m,  or with nesterov  momentum * m + (1 - momentum) * g;  then  X /= max(norm(X), eps)
        ns_steps times:  A = X @ X.T,  X = a * X + (b * A + c * A @ A) @ X
        p -= lr * sqrt(max(1, rows / columns)) * X,  or 0.2 * sqrt(max(rows, columns)) for "match_rms_adamw"
    """
