"""Reads any array from a routine. Every step reads every array, so no stale address is ever used.

Asking an array for its address from Python takes longer than updating a small tensor. So the first array
of a type goes through `describe` in Python, and routines read later ones directly where they can.
"""

from typing import cast

from numpy import ndarray

from ..arrays.foreign import RECENT_MASK, RECENTLY_WRITABLE, WRITABLE_IN_TORCH
from ..arrays.located import (
    CUPYS_STREAM,
    DESCRIBED_STREAM,
    DEVICE_SHIFT,
    HIDDEN_STREAM,
    SWAPPED,
    TORCHS_STREAM,
    WRITABLE,
    Located,
    OwnObject,
    OwnPlace,
    Reading,
)
from ..common.records import WORD, Object, Pointer, Record, record
from ..compiler.routines import call_address, checked, inlined, routine
from ..formats.layout import DEFAULT_STREAM
from .capi import (
    Out,
    Py_DecRef,
    PyDict_GetItem,
    PyList_Append,
    PyLong_AsSsize_t,
    PyLong_FromLongLong,
    PyObject_CallOneArg,
    PyObject_HasAttr,
    attribute_or_null,
    type_of,
)
from .cuda_interface import INTERFACE, READER, Found
from .keep_alive import LOOK, WRITE
from .known_types import (
    CUDA_ARRAY,
    CUPY_ARRAY,
    DEVICE_VIEW,
    NO_ARRAY,
    NUMBA_ARRAY,
    NUMPY_SUBCLASS,
    OWN_ARRAY,
    TORCH_TENSOR,
    how_to_read,
)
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

_PLAIN = NUMPY_C_ORDER | NUMPY_WRITABLE
_LOW_HALF = 0xFFFFFFFF


@record
class Reader(Record):
    keep_alive: Object
    torch_written: Object  # the list `keep_alive.torch_written`, or null until it is needed
    has_run_python: int
    stream: int  # the last stream that was passed to `keep_alive.join_stream`, or 0
    stream_device: int
    last_type: Object  # the last type that had a known way to read it, which `last_how` is
    last_how: int


@inlined
def mix(digest: int, value: int) -> int:
    """Return a 64-bit digest that combines `digest` with one more value."""
    digest = (digest ^ value) * 0x9E3779B97F4A7C15
    return (digest ^ digest >> 32 & _LOW_HALF) * 0xD6E8FEB86659FD93


@inlined
def _summarise_shape(reading: Reading, ndim: int, shape: Pointer[int]) -> None:
    size = 1
    digest = (ndim + 1) * 0x2545F4914F6CDD1D
    for axis in range(ndim):
        size = size * shape[axis]
        digest = mix(digest, shape[axis])
    reading.size = size
    reading.shape = digest
    reading.strides = 0


@routine
def _summarise(
    reading: Reading, ndim: int, shape: Pointer[int], strides: Pointer[int], unit: int, itemsize: int
) -> None:
    """Fill in a reading's size and its digests of the shape and strides. A stride of 1 is `unit` bytes."""
    _summarise_shape(reading, ndim, shape)
    irregular = itemsize == 1 or reading.kind & SWAPPED != 0
    dense = itemsize
    digest = reading.shape
    while ndim:
        ndim -= 1
        if shape[ndim] != 1:
            irregular |= strides[ndim] * unit != dense
            dense = dense * shape[ndim]
            digest = mix(digest, strides[ndim] * unit)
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
    """Return the 64-bit result of one of torch's C getters, or -1 if it fails."""
    out = Out()
    return -1 if call_address(getter, handle, out.number) & _LOW_HALF else out.number[0]


@inlined
def _ask_int32(getter: int, handle: int) -> int:
    out = Out()
    return -1 if call_address(getter, handle, out.int32) & _LOW_HALF else out.int32[0]


@routine
def _is_known_writable(tensor: Object, address: int, has_moved: bool) -> bool:
    """Return whether a CPU tensor's memory has passed the write test, or was allocated by torch itself.

    Asking torch is slow, so a tensor that stays where it is goes to Python once, which notes its address.
    """
    key = PyLong_FromLongLong(address)
    known = PyDict_GetItem(WRITABLE_IN_TORCH, key)
    Py_DecRef(key)
    if known:
        RECENTLY_WRITABLE.addresses[address >> 6 & RECENT_MASK] = address
        return True
    if not has_moved:
        return False
    storage = PyObject_CallOneArg(TORCH.untyped_storage, tensor)
    is_torchs_own = cast(bool, storage.resizable())
    Py_DecRef(storage)
    return is_torchs_own


@inlined
def _join_stream(reader: Reader, device: int, stream: int) -> None:
    if stream != reader.stream or device != reader.stream_device:
        reader.stream = stream
        reader.stream_device = device
        reader.keep_alive.join_stream(device, stream)


@routine
def _read_torch(tensor: Object, reading: Reading, reader: Reader, use: int) -> bool:
    """Read a tensor through torch's C interface. Return False if Python has to describe it."""
    handle = cast(int, tensor) + TORCH.handle_offset
    dtype = _ask_int32(TORCH.get_dtype, handle)
    place = _ask_int32(TORCH.get_device_type, handle)
    if not 0 <= dtype < TORCH_TYPES or not TORCH.codes[dtype] or (place != TORCH.cpu and place != TORCH.cuda):
        return False
    keys = cast(Pointer[Pointer[int]], handle)[0][TORCH.keys_word]
    if keys & (TORCH.dense_bit | TORCH.lazy_bits) != TORCH.dense_bit:
        return False
    address = _ask(TORCH.get_data_ptr, handle)
    shape = _ask(TORCH.get_sizes, handle)
    if address == 0 or address == -1 or shape == -1:
        return False
    sizes = cast(Pointer[int], shape)
    strides = cast(Pointer[int], _ask(TORCH.get_strides, handle))
    ndim = _ask(TORCH.get_dim, handle)
    last = _ask(TORCH.get_storage_offset, handle)
    for axis in range(ndim):
        last += (sizes[axis] - 1) * strides[axis]
    itemsize = TORCH.itemsizes[dtype]
    if (last + 1) * itemsize > _ask(TORCH.get_storage_size, handle):
        return False
    device = _ask_int32(TORCH.get_device_index, handle) if place == TORCH.cuda else -1
    if use != LOOK and device >= 0:
        _join_stream(reader, device, TORCHS_STREAM)
    needs_test = (
        use >= WRITE and device < 0 and RECENTLY_WRITABLE.addresses[address >> 6 & RECENT_MASK] != address
    )
    if needs_test and not _is_known_writable(tensor, address, address != reading.address):
        return False
    if use == WRITE:
        if not reader.torch_written:
            reader.torch_written = reader.keep_alive.list_for_torch()
        PyList_Append(reader.torch_written, tensor)
    reading.address = address
    reading.kind = TORCH.codes[dtype] | WRITABLE | device + 1 << DEVICE_SHIFT
    _summarise(reading, ndim, sizes, strides, itemsize, itemsize)
    return True


@routine
def _read_located(located: Located, reading: Reading) -> None:
    layout = located.layout[0]
    reading.address = located.address
    reading.kind = layout.kind
    strides = cast(Pointer[int], layout.axes + layout.ndim * WORD)
    _summarise(reading, layout.ndim, layout.axes, strides, 1, layout.itemsize)


@inlined
def _read_cuda(value: Object, reading: Reading, reader: Reader, use: int, how: int) -> bool:
    interface = attribute_or_null(value, INTERFACE)
    found = Found()
    is_plain = call_address(READER.code, value, interface, found, how != CUPY_ARRAY) if interface else 0
    Py_DecRef(interface)
    if not checked(is_plain):
        return False
    if found.stream == HIDDEN_STREAM and (use < WRITE or how == NUMBA_ARRAY):
        found.stream = DEFAULT_STREAM
    if use != LOOK:
        _join_stream(reader, found.device, CUPYS_STREAM if how == CUPY_ARRAY else found.stream)
    _read_located(found.located, reading)
    return True


@inlined
def read(value: Object, reading: Reading, reader: Reader, use: int) -> None:
    """Fill `reading` with an array's address and layout, or zeros if it is unusable. This may run Python."""
    if (
        type_of(value) is not ndarray
        or not NUMPY.is_known
        or not _read_numpy(cast(NumpyArray, value), reading)
    ):
        _read_other(value, reading, reader, use)


@inlined
def _read_own(array: OwnObject, reading: Reading, reader: Reader, use: int) -> bool:
    """Read one of our arrays or views. Return False if Python has to find out a view's stream."""
    place = cast(OwnPlace, PyLong_AsSsize_t(array.located))
    if place.stream == DESCRIBED_STREAM:
        return False
    known = place.reading
    if not known.kind:
        _read_located(place.located, known)
    reading.address = known.address
    reading.kind = known.kind
    reading.size = known.size
    reading.shape = known.shape
    reading.strides = known.strides
    if place.stream and use != LOOK:
        stream = DEFAULT_STREAM if place.stream == HIDDEN_STREAM and use < WRITE else place.stream
        _join_stream(reader, (known.kind >> DEVICE_SHIFT) - 1, stream)
    return True


@routine
def _read_other(value: Object, reading: Reading, reader: Reader, use: int) -> None:
    how = reader.last_how
    if type_of(value) is not reader.last_type:
        how = reader.last_how = how_to_read(type_of(value))
        reader.last_type = type_of(value) if how else cast(Object, 0)
    if OWN_ARRAY <= how <= DEVICE_VIEW and _read_own(cast(OwnObject, value), reading, reader, use):
        return
    if how == TORCH_TENSOR and _read_torch(value, reading, reader, use):
        return
    if how >= CUDA_ARRAY and _read_cuda(value, reading, reader, use, how):
        return
    on_host = how == NUMPY_SUBCLASS and not PyObject_HasAttr(value, INTERFACE)
    if on_host and _read_numpy(cast(NumpyArray, value), reading):
        return
    located = Located()
    reader.has_run_python = True
    if how == NO_ARRAY or not reader.keep_alive.locate(value, located, use):
        reading.address = reading.kind = reading.size = reading.shape = reading.strides = 0
        return
    _read_located(located, reading)


@inlined
def model_of(value: Object) -> NumpyArray:
    """Return a writable, C-order NumPy array as the model for `address_if_like`, or else null."""
    array = cast(NumpyArray, value)
    is_plain = type_of(value) is ndarray and NUMPY.is_known and array.flags & _PLAIN == _PLAIN
    return array if is_plain else cast(NumpyArray, 0)


@inlined
def address_if_like(value: Object, model: NumpyArray) -> int:
    """Return the address of a writable, C-order NumPy array with the model's dtype and shape, or 0.

    This is the fast path for the common case, in which `read` would give the same layout as the model's.
    """
    array = cast(NumpyArray, value)
    if not model or type_of(value) is not ndarray:
        return 0
    if array.dtype != model.dtype or array.flags & _PLAIN != _PLAIN or array.ndim != model.ndim:
        return 0
    for axis in range(array.ndim):
        if array.shape[axis] != model.shape[axis]:
            return 0
    return array.data
