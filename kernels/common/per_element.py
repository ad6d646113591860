"""An option that is an array, and so has a value for each element of the parameters that it broadcasts to."""

import array
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import limits

_handed_out: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # portable arrays, by id


class PerElement:
    """The array, which each step reads afresh. Its values are checked then, when its parameter is known.

    An array that `is_portable` was made from a list or a checkpoint, so it serves parameters on any device.
    """

    __module__ = "fusestep.kernels.pickled_names"

    def __init__(self, array: Any, is_portable: bool = False) -> None:
        self.array = array
        self.is_portable = is_portable

    def for_user(self) -> Any:
        """Return the array. If it is portable, it still is when the user assigns it again."""
        if self.is_portable:
            _handed_out[id(self.array)] = self.array
        return self.array

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PerElement):
            return False
        if self.is_portable and other.is_portable:
            return bool(np.array_equal(self.array, other.array))
        if type(self.array) is type(other.array) is np.ndarray:  # Two views may show the same memory.
            return bool(self.array.__array_interface__ == other.array.__array_interface__)
        return self.array is other.array

    def __repr__(self) -> str:
        return repr(self.array)


def has_arrays(checked: Any) -> bool:
    return PerElement in map(type, checked if type(checked) is tuple else (checked,))


def per_element(name: str, value: Any, if_none: float | None) -> PerElement | None:
    """Return an array or a nest of lists as a `PerElement`, and anything else as None.

    `if_none` is the number that a None in a list stands for, if that is allowed.
    """
    if isinstance(value, PerElement):
        return value
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return _from_lists(name, value.tolist(), if_none)
        return PerElement(value, is_portable=id(value) in _handed_out)
    if hasattr(value, "__cuda_array_interface__") or hasattr(value, "__dlpack__"):
        return PerElement(value)
    if isinstance(value, array.array | memoryview) or hasattr(value, "__array__"):
        return per_element(name, np.asarray(value), if_none)
    return _from_lists(name, value, if_none) if _is_list(value) else None


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def _from_lists(name: str, nest: Any, if_none: float | None) -> PerElement:
    limits.check_nest(name, nest, _is_list, lambda items: items, limits.MOST_AXES, limits.MOST_LISTED_NUMBERS)
    try:
        values = np.array(nest)
        if values.dtype == object:
            items: list[Any] = [if_none if item is None else item for item in values.flat]
            values = np.reshape([*map(float, items)], values.shape)
        return PerElement(values.astype(np.float64, casting="same_kind"), is_portable=True)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{name} must be a number or an array of numbers, not {limits.shown(nest)}") from None
