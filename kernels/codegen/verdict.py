"""Whether a step goes ahead, and by what factor its gradients are scaled.

The decision reads and writes one row of float64, the ledger. The same functions run in Python on the
host and compiled on the GPU, where the host need not wait for them.
"""

import array
import collections
import math
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

from .intrinsics import jitable

STEPS, LOSS_SCALE, GOOD_STEPS, SKIPS_IN_A_ROW, APPLIED, NORM, FACTOR = range(7)
CLIP_NORM, CLIP_EPS, GROWTH, BACKOFF, INTERVAL, LARGEST_NORM, LEDGER_CELLS = range(7, 14)

# A sum of squares is kept three times: as it is, of the values times SHRINK, and of the values times
# MAGNIFY. One of the three is in range for any finite float64, so a single read of them is enough.
SHRINK, MAGNIFY = 2.0**-600, 2.0**600
SUMS = 3
_LEAST_ACCURATE_SUM = 2.0**-900
_LOWEST_SCALE, _HIGHEST_SCALE = 2.0**-24, 2.0**64
_LONG_RUN = 25  # A dynamic scale may skip 16 steps on its way down from 2**16.

Sums = tuple[float, float, float]


@jitable
def three_sums(squares: float) -> Sums:
    """From a sum of squares that is known to be in range."""
    return squares, squares * SHRINK * SHRINK, squares * MAGNIFY * MAGNIFY


@jitable
def root_and_unit(sums: Sums) -> tuple[float, float]:
    """The norm as two factors. The first is finite exactly when all the values were."""
    plain, shrunk, magnified = sums
    if plain < _LEAST_ACCURATE_SUM:
        return math.sqrt(magnified), SHRINK
    if plain < math.inf:
        return math.sqrt(plain), 1.0
    return math.sqrt(shrunk), MAGNIFY


@jitable
def decide(ledger: Any, sums: Sums) -> None:
    """Record the verdict and move the loss scale. The step is counted by whoever applies it."""
    root, unit = root_and_unit(sums)
    factor = 1 / ledger[LOSS_SCALE]
    norm = root * factor * unit
    if norm > ledger[CLIP_NORM]:
        factor = ledger[CLIP_NORM] / (root + ledger[CLIP_EPS] / factor / unit) / unit
    ledger[NORM], ledger[FACTOR] = norm, factor
    if root < math.inf and root * factor * unit <= ledger[LARGEST_NORM]:
        ledger[APPLIED], ledger[SKIPS_IN_A_ROW] = 1.0, 0.0
        ledger[GOOD_STEPS] += 1
        if ledger[GOOD_STEPS] >= ledger[INTERVAL]:
            ledger[GOOD_STEPS] = 0.0
            if ledger[LOSS_SCALE] < _HIGHEST_SCALE:
                ledger[LOSS_SCALE] *= ledger[GROWTH]
    else:
        ledger[APPLIED], ledger[GOOD_STEPS] = 0.0, 0.0
        ledger[SKIPS_IN_A_ROW] += 1
        if ledger[LOSS_SCALE] > _LOWEST_SCALE:
            ledger[LOSS_SCALE] *= ledger[BACKOFF]


def add_sums(parts: Sequence[Sequence[float]]) -> Sums:
    """In the order given, so that everyone who adds the same parts gets the same bits."""
    plain = shrunk = magnified = 0.0
    for part in parts:
        plain, shrunk, magnified = plain + part[0], shrunk + part[1], magnified + part[2]
    return plain, shrunk, magnified


class Receipt(Protocol):
    """A copy of the ledger that is on its way back from a device."""

    def done(self) -> bool: ...
    def read(self) -> Sequence[float]: ...


class StepResult:
    """What a step did. On a GPU, reading either field waits for that step."""

    __slots__ = ("_applied", "_grad_norm", "_receipt")

    def __init__(self, applied: bool = True, grad_norm: float | None = None, receipt: Receipt | None = None):
        self._applied, self._grad_norm, self._receipt = applied, grad_norm, receipt

    @property
    def applied(self) -> bool:
        """False if the step was skipped because a gradient was NaN or infinite."""
        return bool(self._receipt.read()[APPLIED]) if self._receipt else self._applied

    @property
    def grad_norm(self) -> float | None:
        """The global L2 norm after unscaling and before clipping, or None if it was not measured."""
        return self._receipt.read()[NORM] if self._receipt else self._grad_norm

    def __repr__(self) -> str:
        return f"StepResult(applied={self.applied}, grad_norm={self.grad_norm})"

    def __reduce__(self) -> tuple[Any, ...]:
        return StepResult, (self.applied, self.grad_norm)


class Gate:
    """The host's ledger, and the newer ones that a device has yet to report."""

    def __init__(self) -> None:
        self.ledger = array.array("d", [0.0] * LEDGER_CELLS)
        for index in (LOSS_SCALE, GROWTH, BACKOFF):
            self.ledger[index] = 1.0
        self.ledger[CLIP_NORM] = self.ledger[INTERVAL] = math.inf
        self.address = self.ledger.buffer_info()[0]
        self.in_flight: collections.deque[Receipt] = collections.deque()

    @property
    def may_magnify(self) -> bool:
        """Whether the loss scale is, or can fall, below 1."""
        return min(self.ledger[LOSS_SCALE], self.ledger[BACKOFF]) < 1

    def catch_up(self, wait: bool = True) -> None:
        while self.in_flight and (wait or self.in_flight[0].done()):
            self.ledger[:] = array.array("d", self.in_flight[0].read())
            self.in_flight.popleft()
            self.warn_of_a_long_run()

    def warn_of_a_long_run(self) -> None:
        if self.ledger[SKIPS_IN_A_ROW] == _LONG_RUN:
            warnings.warn(
                f"the last {_LONG_RUN} steps were all skipped because a gradient was NaN or infinite; "
                "the model is not learning",
                RuntimeWarning,
                stacklevel=4,
            )
