"""The types of array that routines can read without Python, each learnt from its first instance."""

import ctypes
import sys
from typing import Annotated, Any, cast

from numpy import ndarray

from ..codegen.cpython import PyDict_GetItem, PyLong_AsLongLong
from ..codegen.routines import inlined
from ..common.layout import CPU, Buffer
from ..common.records import Object, Pointer, Record, address_of, record
from . import cuda_interface, structs
from .buffers import is_numpy, is_torch
from .cuda import is_cupy
from .located import OwnArray, OwnObject

NO_ARRAY, NUMPY_SUBCLASS, TORCH_TENSOR, OWN_ARRAY, CUDA_ARRAY, CUPY_ARRAY = range(1, 7)
_READERS: dict[type, int] = dict.fromkeys((type(None), type(...), bool, int, str), NO_ARRAY)
_MOST_TYPES = 1024  # It keeps them alive, and a program may make classes without end.
_RECENT_CELLS = 256
_HOW_MASK = 7  # These bits are free in a type's address, which is aligned.


@record
class RecentTypes(Record):
    """In front of `_READERS`, whose lookups would take a sixth of the reading."""

    cells: Annotated[Pointer[int], _RECENT_CELLS]  # a type's address, plus how it is read


_RECENT = RecentTypes()


def learn_type(value: Any, buffer: Buffer) -> None:
    kind, how = type(value), None
    if is_numpy(value):
        structs.learn_numpy_dtype(value.dtype.num, buffer.layout.dtype)
        how = NUMPY_SUBCLASS if kind is not ndarray and structs.numpy_is_as_expected() else None
    elif isinstance(value, OwnArray):
        how = OWN_ARRAY if OwnObject.from_address(id(value)).located == id(value.located) else None
    elif is_torch(value):
        torch = sys.modules["torch"]
        # Another subclass may answer for itself in Python.
        is_plain = kind is torch.Tensor or kind is torch.nn.Parameter
        how = TORCH_TENSOR if is_plain and structs.torch_is_as_expected(torch.Tensor) else None
    elif buffer.layout.device != CPU and not buffer.unordered:
        cuda_interface.learn(value, buffer.layout.dtype)
        how = CUPY_ARRAY if is_cupy(value) else CUDA_ARRAY
    if how and _READERS.get(kind) != how and len(_READERS) < _MOST_TYPES:
        _READERS[kind] = how
        ctypes.memset(address_of(_RECENT), 0, ctypes.sizeof(_RECENT))


@inlined
def how_to_read(kind: Object) -> int:
    """Or 0."""
    address = cast(int, kind)
    cell = address >> 4 & _RECENT_CELLS - 1
    if _RECENT.cells[cell] | _HOW_MASK != address | _HOW_MASK:
        known = PyDict_GetItem(_READERS, kind)
        if not known:
            return 0
        _RECENT.cells[cell] = address | PyLong_AsLongLong(known)
    return _RECENT.cells[cell] & _HOW_MASK
