"""Reads the plain cases of the CUDA array interface from a routine, as `arrays/buffers.py` does.

It is compiled on its own and called by address, so that a program without a GPU never compiles it.
"""

import functools
import sys
from collections.abc import Hashable
from typing import Annotated, Any, cast

import numpy as np

from ..arrays.cuda import DEVICE_ORDINAL, driver_function
from ..arrays.located import DEVICE_SHIFT, HIDDEN_STREAM, WRITABLE, Located, PackedLayout, dtype_code
from ..common.records import Object, Pointer, Record, record
from ..compiler.routines import address_of_routine, call_address, entry_point, inlined, routine
from ..formats.dtypes import ITEMSIZE
from .capi import (
    Out,
    Py_DecRef,
    PyDict_GetItem,
    PyLong_AsLongLong,
    PyLong_AsLongLongAndOverflow,
    PyObject_Size,
    attribute_or_null,
    is_true,
    items_of,
    type_of,
)

INTERFACE, _VERSION, _MASK, _DATA, _SHAPE, _STRIDES, _TYPESTR, _STREAM, _DTYPE = map(
    sys.intern,
    ("__cuda_array_interface__", "version", "mask", "data", "shape", "strides", "typestr", "stream", "dtype"),
)
_MOST_AXES = 16
_LOW_HALF = 0xFFFFFFFF
# Each value is a dtype's code times 256, plus its item size.
_BY_TYPESTR = {
    np.dtype(name).str: dtype_code(name) << 8 | size
    for name, size in ITEMSIZE.items()
    if size > 1 and name != "bfloat16"
}
_BY_DTYPE: dict[Any, int] = {}  # for bfloat16, which the interface cannot name


@record
class Found(Record):
    located: Located
    device: int
    stream: int
    layout: PackedLayout
    axes: Annotated[Pointer[int], 2 * _MOST_AXES]  # storage for `layout.axes`


@record
class ReaderCode(Record):
    code: int  # the address of `_read`
    pointer_attribute: int  # the address of the driver's cuPointerGetAttribute


READER = ReaderCode()


@inlined
def _whole(value: Object) -> int:
    """Return the value of an int, or -1 for null, another type, or an int beyond 64 bits."""
    return PyLong_AsLongLongAndOverflow(value, Out().number) if value and type_of(value) is int else -1


@inlined
def _length(value: Object) -> int:
    """Return the length of a tuple, or -1 for null or another type."""
    return PyObject_Size(value) if value and type_of(value) is tuple else -1


@routine
def _element(value: Object, interface: Object) -> int:
    """Return the array's dtype code times 256 plus its item size, or 0 if the dtype is unknown."""
    typestr = PyDict_GetItem(interface, _TYPESTR)
    known = PyDict_GetItem(_BY_TYPESTR, typestr) if typestr else typestr
    if not known:
        dtype = attribute_or_null(value, _DTYPE)
        known = PyDict_GetItem(_BY_DTYPE, dtype) if dtype else dtype
        Py_DecRef(dtype)
    return PyLong_AsLongLong(known) if known else 0


@routine
def _is_broadcast(value: Object) -> bool:
    """Return whether any of the array's `.strides` is not positive.

    Numba's interface reports such an array as contiguous.
    """
    strides = attribute_or_null(value, _STRIDES)
    found = False
    for axis in range(_length(strides)):
        found |= _whole(items_of(strides)[axis]) <= 0
    Py_DecRef(strides)
    return found


@routine
def _read(value: Object, interface: Object, found: Found, asks_for_strides: int) -> bool:
    """Fill `found` from an array's interface dict. Return False if Python has to describe the array."""
    if type_of(interface) is not dict or _whole(PyDict_GetItem(interface, _VERSION)) < 3:
        return False
    data = PyDict_GetItem(interface, _DATA)
    shape = PyDict_GetItem(interface, _SHAPE)
    mask = PyDict_GetItem(interface, _MASK)
    ndim = _length(shape)
    element = _element(value, interface)
    if (mask and mask is not None) or _length(data) != 2 or not 0 <= ndim <= _MOST_AXES or not element:
        return False
    strides = PyDict_GetItem(interface, _STRIDES)
    stream = PyDict_GetItem(interface, _STREAM)
    is_dense = not strides or strides is None
    if (asks_for_strides and _is_broadcast(value)) if is_dense else _length(strides) != ndim:
        return False
    axis = ndim
    dense = element & 255
    while axis:
        axis -= 1
        size = _whole(items_of(shape)[axis])
        stride = dense if is_dense else _whole(items_of(strides)[axis])
        if size < 1 or stride == -1:
            return False
        found.axes[axis] = size
        found.axes[ndim + axis] = stride
        dense = dense * size
    address = _whole(items_of(data)[0])
    out = Out()
    names_stream = stream and stream is not None
    found.stream = _whole(stream) if names_stream else HIDDEN_STREAM
    if address <= 0 or (names_stream and found.stream <= 0) or type_of(items_of(data)[1]) is not bool:
        return False
    # The device is looked up in every step, since a freed address may be reused on another GPU.
    if call_address(READER.pointer_attribute, out.int32, DEVICE_ORDINAL, address) & _LOW_HALF:
        return False
    found.device = out.int32[0]
    found.layout.itemsize = element & 255
    found.layout.ndim = ndim
    writable = 0 if is_true(items_of(data)[1]) else WRITABLE
    found.layout.kind = element >> 8 | writable | found.device + 1 << DEVICE_SHIFT
    found.located.address = address
    found.located.layout = cast(Pointer[PackedLayout], found.layout)
    return True


@routine
def _locate_code() -> int:
    return address_of_routine(_read)


@functools.cache
def _compile() -> None:
    READER.pointer_attribute = driver_function("cuPointerGetAttribute")
    READER.code = entry_point(_locate_code)()


def learn(value: Any, dtype: str) -> None:
    """Prepare the compiled reader for arrays like this one."""
    _compile()
    if (
        dtype == "bfloat16"
        and (library_dtype := getattr(value, "dtype", None)) is not None
        and isinstance(library_dtype, Hashable)
    ):
        _BY_DTYPE[library_dtype] = dtype_code(dtype) << 8 | 2
