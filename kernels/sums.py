"""Sums over whole tensors, which a reduction pass computes for an algorithm before the update."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .common.work import MAX_SUMS


@dataclass(frozen=True)
class Sums:
    """Sums over each tensor that your own algorithm needs before its update, such as a norm.

    They are taken in float64, and reach the coefficients as `progress.sums`.

    Args:
        terms: Maps one element's `(param, grad, state, coefficients)` to a tuple of numbers. It sees the old
            state, the weight before any decoupled decay, and coefficients computed with sums of 0.
        count: How many numbers `terms` returns.
        squared: Add up the terms' squares, which then cannot overflow in float32.
        over_all: The coefficients also need `progress.totals` or `progress.peaks`, over all the tensors.

    Example:
        >>> from fusestep import kernels
        >>> square_of_norm = kernels.Sums(lambda param, grad, state, c: (grad,), squared=True)
    """

    terms: Callable[..., Any]
    count: int = 1
    squared: bool = field(default=False, kw_only=True)
    over_all: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.terms) or self.count not in range(1, MAX_SUMS + 1):
            raise ValueError(f"Sums takes a function, and a count from 1 to {MAX_SUMS}")


# With the two classes below, the rule and the terms get one extra state value, the derived value. It is
# computed afresh in each step and is not saved.


@dataclass(frozen=True, kw_only=True)
class Factored(Sums):
    """Sums for an algorithm with factored second moments, such as Adafactor.

    Before the sums, the `FactoredMoment` slots absorb the mean squares of the gradient's rows and columns.

    fold: maps `(old, mean_square, coefficients)` to a factored moment's new value.
    derive: maps `(mean, coefficients)` to the derived value. `mean` is the mean of one matrix's row moment.
    """

    fold: Callable[..., Any]
    derive: Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Transformed(Sums):
    """Sums for an algorithm that transforms whole matrices, such as Muon.

    Each element's one term is stored, and Python turns the matrices of those terms into the derived values.

    matrices_in: maps `(shape, options)` to a tensor's `(count, rows, columns)`, or raises ValueError.
    spare_size: maps `(count, rows, columns)` to the elements of scratch memory that `transform` needs.
    transform: takes `(products, matrices, norms, options)`, and overwrites that array of matrices. `norms`
        is None unless the reduction pass has left them on the host.
    """

    matrices_in: Callable[..., tuple[int, int, int]]
    spare_size: Callable[[int, int, int], int]
    transform: Callable[..., None]
