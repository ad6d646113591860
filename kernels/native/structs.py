"""The C structs of NumPy's arrays and torch's tensors. No other module defines these layouts.

Each is verified on a sample before any routine relies on it. If it differs, Python describes the arrays.
"""

import ctypes
import functools
import sys
from typing import Annotated, Any

import numpy as np

from ..arrays.located import dtype_code
from ..common.records import WORD, Header, Int32, Object, Pointer, Record, UInt8, address_of, record

NUMPY_C_ORDER, NUMPY_WRITABLE = 0x1, 0x400
FOREIGN_ORDER = ord(">" if sys.byteorder == "little" else "<")
NUMPY_TYPES, TORCH_TYPES = 512, 64  # Higher type numbers go through Python.
_TORCH_WORDS = 22  # A tensor's C++ object has at least this many words.
_READABLE = (
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "complex128",
    "complex64",
    "int16",
    "uint16",
    "uint8",
)


@record
class NumpyDtype(Record):
    header: Header
    scalar_type: Object
    kind: UInt8
    letter: UInt8
    byte_order: UInt8
    unused: UInt8
    number: Int32
    flags: int
    itemsize: int


@record
class NumpyArray(Record):
    header: Header
    data: int
    ndim: Int32
    shape: Pointer[int]
    strides: Pointer[int]
    base: Object
    dtype: Pointer[NumpyDtype]
    flags: Int32


@record
class NumpyCodes(Record):
    """Our dtype code for each NumPy type number that has been seen."""

    is_known: int
    by_number: Annotated[Pointer[int], NUMPY_TYPES]


@record
class TorchApi(Record):
    """Getters of torch's stable C interface, each `status get(handle, *result)`, and its constants.

    DLPack's exchange table would give most of this, but not the storage's size, which every step checks.
    """

    handle_offset: int  # the byte offset, in the Python object, of the pointer to the C++ tensor
    # This word of the C++ tensor has the bits for lazy negation and conjugation, which no getter shows.
    keys_word: int
    lazy_bits: int
    untyped_storage: Object
    strided: int
    cpu: int
    cuda: int
    codes: Annotated[Pointer[int], TORCH_TYPES]
    itemsizes: Annotated[Pointer[int], TORCH_TYPES]
    get_layout: int
    get_device_type: int
    get_device_index: int
    get_dtype: int
    get_data_ptr: int
    get_dim: int
    get_sizes: int
    get_strides: int
    get_storage_offset: int
    get_storage_size: int


NUMPY, TORCH = NumpyCodes(), TorchApi()


@functools.cache
def numpy_is_as_expected() -> bool:
    if np.ndarray.__basicsize__ < ctypes.sizeof(NumpyArray):
        return False
    sample = np.zeros((6, 10), np.dtype("f4").newbyteorder())[::2, 1::2]
    array: Any = NumpyArray.from_address(id(sample))
    dtype = NumpyDtype.from_address(id(sample.dtype))
    # Plain values come first, so that no pointer is followed unless the struct is as expected.
    return (
        (array.data, array.ndim, array.base, array.dtype, array.flags)
        == (address_of(sample), 2, id(sample.base), id(sample.dtype), sample.flags.num)
        and sample.flags.num & (NUMPY_C_ORDER | NUMPY_WRITABLE) == NUMPY_WRITABLE
        and (dtype.byte_order, dtype.number, dtype.itemsize) == (FOREIGN_ORDER, sample.dtype.num, 4)
        and [_pair(array.shape), _pair(array.strides)] == [sample.shape, sample.strides]
    )


def _pair(address: int) -> tuple[int, ...]:
    return tuple((ctypes.c_int64 * 2).from_address(address))


def learn_numpy_dtype(number: int, name: str) -> None:
    if name in _READABLE and 0 <= number < NUMPY_TYPES and numpy_is_as_expected():
        NUMPY.by_number[number], NUMPY.is_known = dtype_code(name), True


def _words_of(tensor: Any) -> Any:
    return (ctypes.c_int64 * _TORCH_WORDS).from_address(tensor._cdata)


def _ask_torch(getter: int, tensor: Any) -> int:
    result, call = ctypes.c_int64(), ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(getter)
    call(id(tensor) + TORCH.handle_offset, ctypes.byref(result))
    return result.value


def _changed_by(switch: Any, sample: Any) -> list[tuple[int, int]]:
    """Call `switch(sample, True)`, and return `(word, bit)` for each C++ word in which it set one bit."""
    words = _words_of(sample)
    before = list(words)
    switch(sample, True)
    bits = [new & ~old for old, new in zip(before, words, strict=True)]
    return [(word, bit) for word, bit in enumerate(bits) if bit.bit_count() == 1]


@functools.cache
def torch_is_as_expected(tensor_type: type) -> bool:
    """Fill `TORCH`, and return whether its getters give the right answers for a sample tensor."""
    torch = sys.modules["torch"]
    try:
        library = ctypes.CDLL(torch._C.__file__)
        getters = {
            name: library[f"aoti_torch_{name}"]
            for name in TorchApi.__annotations__
            if name.startswith("get_")
        }
        TORCH.strided, TORCH.cpu, TORCH.cuda = (
            library[f"aoti_torch_{name}"]()
            for name in ("layout_strided", "device_type_cpu", "device_type_cuda")
        )
        for name in ("float64", "float32", "float16", "bfloat16", "complex128", "complex64", "int16", "uint8"):
            number = library[f"aoti_torch_dtype_{name}"]()
            TORCH.codes[number], TORCH.itemsizes[number] = dtype_code(name), getattr(torch, name).itemsize
        sample = torch.empty(6, 10, dtype=torch.float32, device="cpu")[1::2, ::2]
        words = list((ctypes.c_int64 * (tensor_type.__basicsize__ // WORD)).from_address(id(sample)))
        TORCH.handle_offset = WORD * words.index(sample._cdata)
        ((TORCH.keys_word, negated),) = _changed_by(torch._C._set_neg, sample.detach())
        ((_, conjugated),) = _changed_by(
            torch._C._set_conj, torch.empty(1, dtype=torch.complex64, device="cpu")
        )
        TORCH.lazy_bits = negated | conjugated
    except (AttributeError, OSError, RuntimeError, ValueError):
        return False

    def get(name: str) -> int:
        return _ask_torch(getattr(TORCH, name), sample)

    for name, function in getters.items():
        setattr(TORCH, name, ctypes.cast(function, ctypes.c_void_p).value)
    TORCH.untyped_storage = id(torch.Tensor.untyped_storage)
    return (
        type(sample) is torch.Tensor  # This is false under a mode that makes fake tensors.
        and [get(f"get_{name}") for name in ("data_ptr", "dim", "storage_offset", "storage_size")]
        == [sample.data_ptr(), 2, 10, 240]
        and [_pair(get("get_sizes")), _pair(get("get_strides"))] == [(3, 5), (20, 2)]
    )
