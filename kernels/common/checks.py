"""Checks of single options. Each returns a plain Python value, or raises an error that names the option.

A `Check` also describes its range as data. Compiled code tests the same ranges, so no entry point can accept
what another refuses.
"""

import contextlib
import math
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .limits import length, shown
from .per_element import PerElement, per_element

LARGEST = sys.float_info.max
TINIEST = math.ulp(0.0)
BELOW_ONE = math.nextafter(1.0, 0.0)
_MAX_COUNT = 2**53  # Counts are stored as float64, which is exact up to here.


def real(name: str, value: Any) -> float:
    lookalikes = (bool, np.bool_, str, bytes, bytearray, np.complexfloating)
    try:
        number = value.item() if is_array_of_one(value) else value
        if not isinstance(number, lookalikes) and getattr(number, "ndim", 0) == 0:
            return float(number)
    except (TypeError, ValueError, OverflowError):
        pass
    raise TypeError(f"{name} must be a real number, not {shown(value)}")


def is_array_of_one(value: Any) -> bool:
    shape = getattr(value, "shape", None)
    return isinstance(shape, tuple) and math.prod(shape) == 1 and hasattr(value, "item")


def is_sequence(value: Any) -> bool:
    if isinstance(value, str | bytes | bytearray):
        return False
    return isinstance(value, Sequence) or (getattr(value, "ndim", 0) == 1 and hasattr(value, "__len__"))


def integer(name: str, value: Any) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            with contextlib.suppress(TypeError):
                if (number := real(name, value)).is_integer():
                    return int(number)
    raise TypeError(f"{name} must be an integer, not {shown(value)}")


def count(name: str, value: Any, least: int = 0) -> int:
    if not least <= (number := integer(name, value)) < _MAX_COUNT:
        raise ValueError(f"{name} must be at least {least} and below 2**53, not {shown(value)}")
    return number


class Check:
    """The base class of option checks, which are called as `check(name, value)`.

    A check that has no `ranges` can be applied only in Python.
    """

    @property
    def ranges(self) -> tuple["Number", ...]:
        """The allowed range of each float64 that the value is converted to."""
        return ()

    def __call__(self, name: str, value: Any) -> Any:
        raise NotImplementedError

    def as_numbers(self, value: Any) -> Any:
        """Return a checked value as compiled code sees it: a number, a flag or a tuple of numbers."""
        return value


@dataclass(frozen=True)
class Number(Check):
    """A number from `least` to `greatest` inclusive. If `if_none` is set, None is allowed and maps to it."""

    least: float
    greatest: float
    rule: str  # completes "lr must ..."
    if_none: float | None = None

    @property
    def ranges(self) -> tuple["Number", ...]:
        return (self,)

    def __call__(self, name: str, value: Any) -> Any:
        if value is None and self.if_none is not None:
            return None
        if (
            not self.least
            <= (number := value if type(value) is float else real(name, value))
            <= self.greatest
        ):
            raise ValueError(f"{name} must {self.rule}, not {shown(value)}")
        return number

    def as_numbers(self, value: Any) -> Any:
        return self.if_none if value is None else value


class Flag(Number):
    def __call__(self, name: str, value: Any) -> bool:
        if value is True or value is False:
            return value
        if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
            return bool(value)
        raise TypeError(f"{name} must {self.rule}, not {shown(value)}")


@dataclass(frozen=True)
class NumberOrArray(Number):
    """A number, or an array of them. In place of an array, a row of options has the number `beside_array`."""

    beside_array: float = 1.0

    def __call__(self, name: str, value: Any) -> Any:
        is_number = value is None or type(value) is float or is_array_of_one(value)
        return (not is_number and per_element(name, value, self.if_none)) or super().__call__(name, value)

    def as_numbers(self, value: Any) -> Any:
        return self.beside_array if isinstance(value, PerElement) else super().as_numbers(value)


@dataclass(frozen=True)
class Numbers(Check):
    """A fixed count of numbers, such as `betas`."""

    members: tuple[Number, ...]
    expected: str  # completes "betas must be ...", for a value of the wrong length

    @property
    def ranges(self) -> tuple[Number, ...]:
        return self.members

    def __call__(self, name: str, value: Any) -> Any:
        if not (type(value) is tuple or is_sequence(value)) or length(value) != len(self.members):
            raise TypeError(f"{name} must be {self.expected}, not {shown(value)}")
        return tuple([check(name, member) for check, member in zip(self.members, value, strict=True)])

    def as_numbers(self, value: Any) -> Any:
        return tuple(map(Number.as_numbers, self.members, value)) if None in value else value


class Interval(Numbers):
    """A pair `(low, high)`, SciPy's `Bounds`, or None. An end that is None is unbounded."""

    rule = "be (low, high) with low at most high"

    def __call__(self, name: str, value: Any) -> Any:
        if value is None:
            return None
        if _could_be_two_ranges(value):
            raise ValueError(
                f"{name}={shown(value)} could be (low, high), or a (min, max) for each of two parameters; "
                "make each end a list, as in ([low0, low1], [high0, high1])"
            )
        ends = super().__call__(name, self.as_pair(value))
        low, high = numbers = self.as_numbers(ends)
        if low > high:
            raise ValueError(f"{name} must {self.rule}, not {shown(value)}")
        return tuple([number if end is None else end for end, number in zip(ends, numbers, strict=True)])

    def as_numbers(self, value: Any) -> Any:
        low, high = value or (None, None)
        return self.members[0].as_numbers(low), self.members[1].as_numbers(high)

    @staticmethod
    def as_pair(value: Any) -> Any:
        if hasattr(value, "lb") and hasattr(value, "ub"):
            return value.lb, value.ub
        return (value[0], value[1]) if getattr(value, "ndim", 0) > 1 and len(value) == 2 else value


def _could_be_two_ranges(value: Any) -> bool:
    """Return whether bounds make sense, and differ, in the form that `scipy.optimize.minimize` takes."""
    if not isinstance(value, list | tuple) or len(value) != 2:
        return False
    if not all(type(pair) is tuple and len(pair) == 2 for pair in value):
        return False
    with contextlib.suppress(TypeError, ValueError):
        are_ranges = all(low is None or high is None or low < high for low, high in value)
        return are_ranges and (value[0][1] is None or value[0][1] != value[1][0])
    return False


@dataclass(frozen=True)
class Choice(Check):
    """One of a set of words, in any letter case. Compiled code sees the word's index, or NaN for None."""

    words: tuple[str, ...]
    may_be_none: bool = False

    def __call__(self, name: str, value: Any) -> Any:
        if value is None and self.may_be_none:
            return None
        if not isinstance(value, str) or value.lower() not in self.words:
            words = ", ".join(map(repr, self.words))
            raise ValueError(f"{name} must be one of {words}, not {shown(value)}")
        return value.lower()

    def as_numbers(self, value: Any) -> float:
        return math.nan if value is None else float(self.words.index(value))


@dataclass(frozen=True)
class Custom(Check):
    """A check that calls `function(name, value)`."""

    function: Callable[[str, Any], Any]
    to_number: Callable[[Any], float] = float

    def __call__(self, name: str, value: Any) -> Any:
        return self.function(name, value)

    def as_numbers(self, value: Any) -> float:
        return float(self.to_number(value))


finite = Number(-LARGEST, LARGEST, "be finite")
non_negative = Number(0.0, LARGEST, "be finite and at least 0")
positive = Number(TINIEST, LARGEST, "be above 0, and finite")
fractions = Number(0.0, BELOW_ONE, "each be below 1, and at least 0")
flag = Flag(0.0, 1.0, "be True or False")
interval = Interval(
    (
        NumberOrArray(-math.inf, LARGEST, Interval.rule, if_none=-math.inf, beside_array=-math.inf),
        NumberOrArray(-LARGEST, math.inf, Interval.rule, if_none=math.inf, beside_array=math.inf),
    ),
    "(low, high), with None for an open end, or np.transpose of a (min, max) for each parameter",
)
scale = NumberOrArray(0.0, LARGEST, non_negative.rule)
