"""How an algorithm looks at more than one element: sums that a pass takes before the update."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .common.work import MAX_SUMS


@dataclass(frozen=True)
class Sums:
    """Sums over each tensor, in float64, which reach the coefficients as `progress.sums`.

    terms: `(param, grad, state, coefficients)` to a tuple of `count` numbers, for one element. It sees the
        old state, the weight before any decoupled decay, and coefficients that were made from sums of 0.
    squared: add up the terms' squares, which then cannot overflow in float32.
    over_all: the coefficients also need `progress.totals` or `progress.peaks`.
    """

    terms: Callable[..., Any]
    count: int = 1
    squared: bool = field(default=False, kw_only=True)
    over_all: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.terms) or self.count not in range(1, MAX_SUMS + 1):
            raise ValueError(f"Sums takes a function, and a count from 1 to {MAX_SUMS}")


# The rule and the terms of the two below get one more state value, which is derived in each step, not kept.


@dataclass(frozen=True, kw_only=True)
class Factored(Sums):
    """First the `Margin` slots take in the mean squares of the gradient's rows and columns.

    fold: `(old, mean_square, coefficients)` to a margin's new value.
    derive: `(mean, coefficients)` to the derived value, from the mean of one matrix's row margin.
    """

    fold: Callable[..., Any]
    derive: Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Transformed(Sums):
    """The first terms make up a matrix, which Python turns into the derived values. CPU only.

    transform: `(matrix, spare, sums, options)`, in place. `spare` has `spare_size(*matrix.shape)` elements.
    """

    transform: Callable[..., None]
    spare_size: Callable[[int, int], int]
