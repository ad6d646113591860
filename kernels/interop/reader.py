"""Reads any array from a routine. Every step reads every array, so no stale address is ever used.

Asking an array for its address from Python takes longer than updating a small tensor. So the first array
of a type goes through `describe`, and teaches the routines to read the rest directly where they can.
"""

import ctypes
import sys
from typing import Annotated, Any, cast

import numpy as np
from numpy import ndarray

from ..codegen.cpython import (
    Out,
    Py_DecRef,
    PyDict_GetItem,
    PyList_Append,
    PyLong_AsLongLong,
    PyLong_AsSsize_t,
    PyLong_FromLongLong,
    PyObject_CallOneArg,
    PyObject_HasAttr,
    attribute_or_null,
    type_of,
)
from ..codegen.routines import call_address, checked, inlined, routine
from ..common.layout import CPU, Buffer
from ..common.lazy import lazy
from ..common.records import CELL, Object, Pointer, Record, address_of, record
from . import cuda_interface, structs
from .buffers import describe, is_inexact_scalar, is_numpy, is_torch, refuse_scalar
from .cuda import cupy_stream, is_cupy, torch_stream
from .cuda_interface import ENTRY, INTERFACE, Found
from .foreign import WRITABLE_IN_TORCH, bump_versions, torch_allows_writing
from .located import DEVICE_SHIFT, SWAPPED, WRITABLE, Located, OwnArray, OwnObject, OwnPlace, Reading, packed
from .structs import (
    FOREIGN_ORDER,
    NUMPY,
    NUMPY_C_ORDER,
    NUMPY_TYPES,
    NUMPY_WRITABLE,
    TORCH,
    TORCH_TYPES,
    NumpyArray,
)

# What a step does with an array. It joins the stream of none that it only looks at. Autograd hears
# of each WRITE, which takes longer than updating a small tensor.
LOOK, READ, WRITE, WRITE_UNNOTICED = range(4)
_NO_ARRAY, _NUMPY_SUBCLASS, _TORCH, _OWN, _CUDA, _CUPY = range(1, 7)
_READERS: dict[type, int] = dict.fromkeys((type(None), type(...), bool, int, str), _NO_ARRAY)
_MOST_TYPES = 1024  # It keeps them alive, and a program may make classes without end.
_RECENT_CELLS, _HOW_BITS = 256, 7
_TORCHS, _CUPYS = -1, -2  # in place of a stream: that library's current one
_PLAIN = NUMPY_C_ORDER | NUMPY_WRITABLE
_LOW_HALF = 0xFFFFFFFF


@record
class RecentTypes(Record):
    """In front of `_READERS`, whose lookups would take a sixth of the reading."""

    cells: Annotated[Pointer[int], _RECENT_CELLS]  # a type's address, plus how it is read


_RECENT = RecentTypes()


class Held(list[Any]):
    """Keeps one step's arrays alive, and has what Python found out about those that it had to describe."""

    @lazy
    def described(self) -> dict[int, Buffer]:
        return {}

    @lazy
    def streams(self) -> list[tuple[int, int]]:
        """Each with its device, in the order that their arrays were read."""
        return []

    @lazy
    def exports(self) -> list[Buffer]:
        """Those whose producer may reuse the memory as soon as they are dropped."""
        return []

    @lazy
    def torch_written(self) -> list[Any]:
        return []

    @lazy
    def cleared(self) -> dict[int, Buffer]:
        """By tensor: the values of Rows that are to be zeroed, of which the kernels see only sums."""
        return {}

    def describe(self, value: Any, label: str, use: int = READ) -> Buffer:
        """Once a step, since each DLPack export may be other memory."""
        if use >= WRITE:
            refuse_scalar(value, label)
        if (buffer := self.described.get(id(value))) is None:
            # NumPy's arithmetic on an array without axes gives a scalar.
            buffer = self.described[id(value)] = describe(
                np.array(value) if is_inexact_scalar(value) else value, label
            )
        is_lent = use >= WRITE and buffer.layout.writable and buffer.layout.device == CPU and is_torch(value)
        if is_lent and not torch_allows_writing(value, buffer):
            buffer = self.described[id(value)] = buffer._replace(
                layout=buffer.layout._replace(writable=False)
            )
        return buffer

    def locate(self, value: Any, place: int, use: int) -> bool:
        """Fill a `Located`, or return False. Whoever needs the array will raise, under the right name."""
        try:
            buffer = self.describe(value, "", use)
        except (TypeError, ValueError):
            return False
        _learn(value, buffer)
        if use != LOOK and buffer.stream:
            self.join_stream(buffer.layout.device, buffer.stream)
        if use != LOOK and buffer.unordered:
            self.exports.append(buffer)
        if use == WRITE and is_torch(value):
            self.torch_written.append(value)
        self.append(layout := packed(buffer.layout))
        located = Located.from_address(place)
        located.address, located.layout = buffer.address, address_of(layout)
        return True

    def list_for_torch(self) -> int:
        return id(self.torch_written)

    def before_writing(self) -> None:
        if vars(self).get("torch_written"):
            bump_versions(self.torch_written)

    def join_stream(self, device: int, stream: int) -> None:
        if stream < 0:
            stream = torch_stream(device) if stream == _TORCHS else cupy_stream(device)
        self.streams.append((device, stream))


@record
class Reader(Record):
    held: Object
    torch_written: Object  # `held`'s list, or null
    has_run_python: int
    stream: int  # the last that `held` was told of, or 0
    stream_device: int


def _learn(value: Any, buffer: Buffer) -> None:
    kind, how = type(value), None
    if is_numpy(value):
        structs.learn_numpy_dtype(value.dtype.num, buffer.layout.dtype)
        how = _NUMPY_SUBCLASS if kind is not ndarray and structs.numpy_is_as_expected() else None
    elif isinstance(value, OwnArray):
        how = _OWN if OwnObject.from_address(id(value)).located == id(value.located) else None
    elif is_torch(value):
        torch = sys.modules["torch"]
        # Another subclass may answer for itself in Python.
        is_plain = kind is torch.Tensor or kind is torch.nn.Parameter
        how = _TORCH if is_plain and structs.torch_is_as_expected(torch.Tensor) else None
    elif buffer.layout.device != CPU and not buffer.unordered:
        cuda_interface.learn(value, buffer.layout.dtype)
        how = _CUPY if is_cupy(value) else _CUDA
    if how and _READERS.get(kind) != how and len(_READERS) < _MOST_TYPES:
        _READERS[kind] = how
        ctypes.memset(address_of(_RECENT), 0, ctypes.sizeof(_RECENT))


@inlined
def mix(digest: int, value: int) -> int:
    digest = (digest ^ value) * 0x9E3779B97F4A7C15
    return (digest ^ digest >> 32 & _LOW_HALF) * 0xD6E8FEB86659FD93


@inlined
def _summarise_shape(reading: Reading, ndim: int, shape: Pointer[int]) -> None:
    size, digest = 1, (ndim + 1) * 0x2545F4914F6CDD1D
    for axis in range(ndim):
        size, digest = size * shape[axis], mix(digest, shape[axis])
    reading.size, reading.shape, reading.strides = size, digest, 0


@routine
def _summarise(
    reading: Reading, ndim: int, shape: Pointer[int], strides: Pointer[int], unit: int, itemsize: int
) -> None:
    """`strides` count in `unit` bytes."""
    _summarise_shape(reading, ndim, shape)
    irregular, dense, digest = itemsize == 1 or reading.kind & SWAPPED != 0, itemsize, reading.shape
    while ndim:
        ndim -= 1
        if shape[ndim] != 1:
            irregular |= strides[ndim] * unit != dense
            dense, digest = dense * shape[ndim], mix(digest, strides[ndim] * unit)
    if irregular and reading.size:
        reading.strides = digest | 1


@inlined
def _read_numpy(array: NumpyArray, reading: Reading) -> bool:
    dtype = array.dtype[0]
    if not 0 <= dtype.number < NUMPY_TYPES or not NUMPY.by_number[dtype.number] or not array.data:
        return False
    writable = WRITABLE if array.flags & NUMPY_WRITABLE else 0
    reading.kind = (
        NUMPY.by_number[dtype.number] | writable | (SWAPPED if dtype.byte_order == FOREIGN_ORDER else 0)
    )
    reading.address = array.data
    if array.flags & NUMPY_C_ORDER and dtype.itemsize > 1 and dtype.byte_order != FOREIGN_ORDER:
        _summarise_shape(reading, array.ndim, array.shape)
    else:
        _summarise(reading, array.ndim, array.shape, array.strides, 1, dtype.itemsize)
    return True


@inlined
def _ask(getter: int, handle: int) -> int:
    """Or -1."""
    out = Out()
    return -1 if call_address(getter, handle, out.number) & _LOW_HALF else out.number[0]


@inlined
def _ask_int32(getter: int, handle: int) -> int:
    out = Out()
    return -1 if call_address(getter, handle, out.int32) & _LOW_HALF else out.int32[0]


@routine
def _is_known_writable(tensor: Object, address: int) -> bool:
    key = PyLong_FromLongLong(address)
    known = PyDict_GetItem(WRITABLE_IN_TORCH, key)
    Py_DecRef(key)
    if known:
        return True
    storage = PyObject_CallOneArg(TORCH.untyped_storage, tensor)
    is_torchs_own = cast(bool, storage.resizable())
    Py_DecRef(storage)
    return is_torchs_own


@inlined
def _join_stream(reader: Reader, device: int, stream: int) -> None:
    if stream != reader.stream or device != reader.stream_device:
        reader.stream, reader.stream_device = stream, device
        reader.held.join_stream(device, stream)


@routine
def _read_torch(tensor: Object, reading: Reading, reader: Reader, use: int) -> bool:
    handle = cast(int, tensor) + TORCH.handle_offset
    dtype, place = _ask_int32(TORCH.get_dtype, handle), _ask_int32(TORCH.get_device_type, handle)
    if not 0 <= dtype < TORCH_TYPES or not TORCH.codes[dtype] or (place != TORCH.cpu and place != TORCH.cuda):
        return False
    if _ask_int32(TORCH.get_layout, handle) != TORCH.strided:
        return False
    address, shape = _ask(TORCH.get_data_ptr, handle), _ask(TORCH.get_sizes, handle)
    if address == 0 or address == -1 or shape == -1:
        return False
    is_lazy = cast(Pointer[Pointer[int]], handle)[0][TORCH.keys_cell] & TORCH.lazy_bits
    sizes, strides = cast(Pointer[int], shape), cast(Pointer[int], _ask(TORCH.get_strides, handle))
    ndim, last = _ask(TORCH.get_dim, handle), _ask(TORCH.get_storage_offset, handle)
    for axis in range(ndim):
        last += (sizes[axis] - 1) * strides[axis]
    itemsize = TORCH.itemsizes[dtype]
    if is_lazy or (last + 1) * itemsize > _ask(TORCH.get_storage_size, handle):
        return False
    device = _ask_int32(TORCH.get_device_index, handle) if place == TORCH.cuda else -1
    if use != LOOK and device >= 0:
        _join_stream(reader, device, _TORCHS)
    if use >= WRITE and device < 0 and not _is_known_writable(tensor, address):
        return False
    if use == WRITE:
        if not reader.torch_written:
            reader.torch_written = reader.held.list_for_torch()
        PyList_Append(reader.torch_written, tensor)
    reading.address, reading.kind = address, TORCH.codes[dtype] | WRITABLE | device + 1 << DEVICE_SHIFT
    _summarise(reading, ndim, sizes, strides, itemsize, itemsize)
    return True


@routine
def _read_located(located: Located, reading: Reading) -> None:
    layout = located.layout[0]
    reading.address, reading.kind = located.address, layout.kind
    strides = cast(Pointer[int], layout.axes + layout.ndim * CELL)
    _summarise(reading, layout.ndim, layout.axes, strides, 1, layout.itemsize)


@inlined
def _read_cuda(value: Object, reading: Reading, reader: Reader, use: int, how: int) -> bool:
    interface, found = attribute_or_null(value, INTERFACE), Found()
    is_plain = call_address(ENTRY.code, value, interface, found, how != _CUPY) if interface else 0
    Py_DecRef(interface)
    if not checked(is_plain):
        return False
    if use != LOOK:
        _join_stream(reader, found.device, _CUPYS if how == _CUPY else found.stream)
    _read_located(found.located, reading)
    return True


@inlined
def read(value: Object, reading: Reading, reader: Reader, use: int) -> None:
    """May run Python."""
    if (
        type_of(value) is not ndarray
        or not NUMPY.is_known
        or not _read_numpy(cast(NumpyArray, value), reading)
    ):
        _read_other(value, reading, reader, use)


@inlined
def _how_to_read(kind: Object) -> int:
    """Or 0."""
    address = cast(int, kind)
    cell = mix(0, address) >> 32 & _RECENT_CELLS - 1
    if _RECENT.cells[cell] | _HOW_BITS != address | _HOW_BITS:
        known = PyDict_GetItem(_READERS, kind)
        if not known:
            return 0
        _RECENT.cells[cell] = address | PyLong_AsLongLong(known)
    return _RECENT.cells[cell] & _HOW_BITS


@inlined
def _read_own(array: OwnObject, reading: Reading) -> None:
    place = cast(OwnPlace, PyLong_AsSsize_t(array.located))
    known = place.reading
    if not known.kind:
        _read_located(place.located, known)
    reading.address, reading.kind, reading.size = known.address, known.kind, known.size
    reading.shape, reading.strides = known.shape, known.strides


@routine
def _read_other(value: Object, reading: Reading, reader: Reader, use: int) -> None:
    how = _how_to_read(type_of(value))
    if how == _OWN:
        _read_own(cast(OwnObject, value), reading)
        return
    if how == _TORCH and _read_torch(value, reading, reader, use):
        return
    if how >= _CUDA and _read_cuda(value, reading, reader, use, how):
        return
    on_host = how == _NUMPY_SUBCLASS and not PyObject_HasAttr(value, INTERFACE)
    if on_host and _read_numpy(cast(NumpyArray, value), reading):
        return
    located, reader.has_run_python = Located(), True
    if how == _NO_ARRAY or not reader.held.locate(value, located, use):
        reading.address = reading.kind = reading.size = reading.shape = reading.strides = 0
        return
    _read_located(located, reading)


@inlined
def model_of(value: Object) -> NumpyArray:
    """For `address_if_like`, or null."""
    array = cast(NumpyArray, value)
    is_plain = type_of(value) is ndarray and NUMPY.is_known and array.flags & _PLAIN == _PLAIN
    return array if is_plain else cast(NumpyArray, 0)


@inlined
def address_if_like(value: Object, model: NumpyArray) -> int:
    """The short way with the common case: a NumPy array that would read as the model does. Otherwise 0."""
    array = cast(NumpyArray, value)
    if not model or type_of(value) is not ndarray:
        return 0
    if array.dtype != model.dtype or array.flags & _PLAIN != _PLAIN or array.ndim != model.ndim:
        return 0
    for axis in range(array.ndim):
        if array.shape[axis] != model.shape[axis]:
            return 0
    return array.data
