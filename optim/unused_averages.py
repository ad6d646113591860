"""Recognises an `ema` that no step has updated yet.

An average starts as its weight was just before its first update. But `bind` or a skipped step makes it
earlier, and the user may then load other weights, or fill the average in place. A checksum tells which.
The mark belongs to the array, so it goes wherever that is put.
"""

import weakref
import zlib
from typing import Any

import numpy as np

from ..kernels.interface import describe, on_host

_marks: dict[int, tuple[weakref.ref[Any], int]] = {}  # by the array's id


def _checksum(array: Any) -> int:
    return zlib.crc32(np.ravel(on_host(describe(array, "")), "K").view(np.uint8).data)


def mark_unused(average: Any) -> None:
    key = id(average)
    forget = _marks.pop  # A module's globals may be gone when the array is freed at exit.
    _marks[key] = weakref.ref(average, lambda _: forget(key, None)), _checksum(average)


def mark_used(average: Any) -> None:
    _marks.pop(id(average), None)


def is_unused(average: Any) -> bool:
    if id(average) in _marks and _marks[id(average)][1] != _checksum(average):
        mark_used(average)
    return id(average) in _marks
