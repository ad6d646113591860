"""NumPy views of memory that is known only by its address."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common.records import address_of as address_of
from ..formats.dtypes import numpy_dtype
from ..formats.layout import Buffer

_WRITE = 0x200
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def raw_view(buffer: Buffer) -> NDArray[Any]:
    """Return a view of the buffer's memory as opaque elements."""
    layout = buffer.layout
    kind = f"|V{layout.itemsize}"
    if 0 in layout.shape:
        return np.empty(layout.shape, kind)
    data = (buffer.address, not layout.writable)
    interface = {
        "version": 3,
        "data": data,
        "typestr": kind,
        "shape": layout.shape,
        "strides": layout.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=buffer.owner))


def typed_view(buffer: Buffer) -> NDArray[Any]:
    dtype = numpy_dtype(buffer.layout.dtype)
    return raw_view(buffer).view(dtype.newbyteorder() if buffer.layout.swapped else dtype)


def flat_view(address: int, size: int, dtype: str) -> NDArray[Any]:
    """Return a 1-D view of `size` elements at `address`. The view does not keep the memory alive."""
    kind = numpy_dtype(dtype)
    return np.ndarray((size,), kind, _memory_at(address, size * kind.itemsize, _WRITE) if size else None)
