"""Replacements for two tools of the standard library that do not quite fit."""

import sys
import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    """`cached_property` without Python 3.11's lock, which is slow and may be held across a fork."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._compute = make

    def __set_name__(self, kind: type, name: str) -> None:
        self._name = name

    def __get__(self, owner: Any, kind: type | None = None) -> T:
        if owner is None:
            return self  # type: ignore[return-value]
        value: T = vars(owner).setdefault(self._name, self._compute(owner))
        return value


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Give a warning that points at the user's own line, however deep in fusestep it starts."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("fusestep.kernels", "fusestep.optim")
    ):
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, category, stacklevel=level)
