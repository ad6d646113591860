"""Reads a list of NumPy arrays through their C structs, in compiled code.

Asking each array for its address from Python takes a microsecond, several times longer than updating a
small tensor. This is the only file that knows CPython's and NumPy's struct layouts. They are verified
before use, and where they differ the portable watcher takes over.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import types

from ..backends.cpu.native import compile_native
from ..codegen.intrinsics import CELL, int32s, int64s
from ..common.tables import Table, address_of

SAME, MOVED, CHANGED = range(3)

_HEADER = object.__basicsize__ // CELL
_TYPE = _HEADER - 1
_LENGTH, _ITEMS = _HEADER, _HEADER + 1  # PyListObject
_DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(_HEADER, _HEADER + 7)  # PyArrayObject_fields
_WRITABLE = 0x400
_ANYTHING, _NONE = 0, 1  # On the tape, in place of a type.


@cache
def layouts_are_known() -> bool:
    if sys.implementation.name != "cpython" or ctypes.sizeof(ctypes.c_void_p) != CELL:
        return False
    probe = np.zeros((6, 10), np.float32)[::2, 1::2]
    holder = [probe, None]

    def read(address: int, index: int, kind: Any = ctypes.c_int64) -> int:
        return int(kind.from_address(address + index * CELL).value)

    # Plain values come first, so that no pointer is followed unless the struct is as expected.
    return (
        np.ndarray.__basicsize__ > _FLAGS * CELL
        and [read(id(probe), k) for k in (_TYPE, _DATA, _BASE, _DTYPE)]
        == [id(np.ndarray), address_of(probe), id(probe.base), id(probe.dtype)]
        and [read(id(probe), k, ctypes.c_int32) for k in (_NDIM, _FLAGS)] == [2, probe.flags.num]
        and probe.flags.num & _WRITABLE != 0
        and [read(read(id(probe), k), axis) for k in (_SHAPE, _STRIDES) for axis in (0, 1)] == [3, 5, 80, 8]
        and read(id(holder), _LENGTH) == len(holder)
        and read(read(id(holder), _ITEMS), 1) == id(None)
    )


def _compare(leaves: int, tape_address: int, address_list: int) -> int:
    tape, addresses = int64s(tape_address), int64s(address_list)
    if int64s(leaves)[_LENGTH] != tape[0]:
        return CHANGED
    items = int64s(int64s(leaves)[_ITEMS])
    verdict, at = SAME, 2
    for index in range(tape[0]):
        leaf, expected = items[index], tape[at]
        if expected <= _NONE:
            if expected == _NONE and leaf != tape[1]:
                return CHANGED
            at += 1
            continue
        array, ndim, needs = int64s(leaf), tape[at + 2], tape[at + 3]
        if array[_TYPE] != expected or array[_DTYPE] != tape[at + 1]:
            return CHANGED
        if int32s(leaf + _NDIM * CELL)[0] != ndim or int32s(leaf + _FLAGS * CELL)[0] & needs != needs:
            return CHANGED
        shape, strides = int64s(array[_SHAPE]), int64s(array[_STRIDES])
        at += 4
        for axis in range(ndim):
            if shape[axis] != tape[at] or strides[axis] != tape[at + 1]:
                return CHANGED
            at += 2
        if addresses[index] != array[_DATA]:
            addresses[index] = array[_DATA]
            verdict = MOVED
    return verdict


@cache
def _compiled() -> Callable[..., Any]:
    signature = types.int64(types.int64, types.int64, types.int64)
    return compile_native(lambda: _compare, signature, "census", _HEADER, entry="gil").call


class Census:
    """The types, dtypes, shapes and strides of a list of arrays, to compare later lists with."""

    def __init__(self, leaves: Sequence[Any], used: Sequence[bool], addresses: Table) -> None:
        tape = [len(leaves), id(None)]
        self._kept: dict[int, object] = {}  # While these live, no other object can have their ids.
        for leaf, is_used in zip(leaves, used, strict=True):
            if not is_used:
                tape.append(_NONE if leaf is None else _ANYTHING)
                continue
            kind, dtype = type(leaf), leaf.dtype
            self._kept[id(kind)], self._kept[id(dtype)] = kind, dtype
            tape += (id(kind), id(dtype), leaf.ndim, leaf.flags.num & _WRITABLE)
            for axis in zip(leaf.shape, leaf.strides, strict=True):
                tape += axis
        self._tables = (np.array(tape, np.int64), addresses)
        self._tape, self._addresses = map(address_of, self._tables)

    def compare(self, leaves: list[Any]) -> int:
        """Also brings the addresses up to date."""
        verdict: int = _compiled()(id(leaves), self._tape, self._addresses)
        return verdict
