"""The types of array that routines can read without Python, each learnt from its first instance."""

import sys
from typing import Any

from numpy import ndarray

from ..arrays.buffers import is_numpy, is_torch
from ..arrays.cuda import is_cupy, is_numba
from ..arrays.located import OwnArray, OwnObject
from ..common.records import Object
from ..compiler.routines import inlined
from ..formats.layout import CPU, Buffer
from . import cuda_interface, structs
from .capi import PyDict_GetItem, PyLong_AsLongLong

NO_ARRAY, NUMPY_SUBCLASS, TORCH_TENSOR, OWN_ARRAY, DEVICE_VIEW, CUDA_ARRAY, CUPY_ARRAY, NUMBA_ARRAY = range(
    1, 9
)
_READERS: dict[type, int] = dict.fromkeys((type(None), type(...), bool, int, str), NO_ARRAY)
_MOST_TYPES = 1024  # `_READERS` keeps its types alive, and a program may create classes without end.


def learn_type(value: Any, buffer: Buffer) -> None:
    """Record how routines can read later arrays of this type, if they can."""
    kind = type(value)
    how = None
    if is_numpy(value):
        structs.learn_numpy_dtype(value.dtype.num, buffer.layout.dtype)
        how = NUMPY_SUBCLASS if kind is not ndarray and structs.numpy_is_as_expected() else None
    elif isinstance(value, OwnArray):
        if OwnObject.from_address(id(value)).located == id(value.located):
            how = DEVICE_VIEW if value.has_foreign_stream else OWN_ARRAY
    elif is_torch(value):
        torch = sys.modules["torch"]
        # Any other subclass may override, in Python, what its C++ object says.
        is_plain = kind is torch.Tensor or kind is torch.nn.Parameter
        how = TORCH_TENSOR if is_plain and structs.torch_is_as_expected(torch.Tensor) else None
        structs.warn_if_torch_is_slow()
    elif buffer.layout.device != CPU and not buffer.unordered:
        cuda_interface.learn(value, buffer.layout.dtype)
        how = CUPY_ARRAY if is_cupy(value) else NUMBA_ARRAY if is_numba(value) else CUDA_ARRAY
    if how and _READERS.get(kind) != how and len(_READERS) < _MOST_TYPES:
        _READERS[kind] = how


@inlined
def how_to_read(kind: Object) -> int:
    """Return the reader code for this array type, or 0 if the type is new."""
    known = PyDict_GetItem(_READERS, kind)
    return PyLong_AsLongLong(known) if known else 0
