"""The C structs of NumPy's arrays and torch's tensors. No other module defines these layouts.

Each is verified on a sample before any routine relies on it. If it differs, Python describes the arrays.
"""

import ctypes
import functools
import inspect
import itertools
import sys
from typing import Annotated, Any

import numpy as np

from ..arrays.located import dtype_code
from ..common.records import WORD, Header, Int32, Object, Pointer, Record, UInt8, address_of, record
from ..common.stdlib import warn_user
from ..formats.dtypes import COMPONENTS, FLOATS, RESIDUAL

NUMPY_C_ORDER = 0x1
NUMPY_WRITABLE = 0x400
FOREIGN_ORDER = ord(">" if sys.byteorder == "little" else "<")
NUMPY_TYPES, TORCH_TYPES = 512, 64  # Higher type numbers go through Python.
_READABLE = (*FLOATS, *COMPONENTS, RESIDUAL, "uint8")  # NumPy's uint16 is read too.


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
    # This word of the C++ tensor is its dispatch keys. No getter shows lazy negation and conjugation, and
    # older releases have none for the layout.
    keys_word: int
    dense_bit: int
    lazy_bits: int
    untyped_storage: Object
    cpu: int
    cuda: int
    codes: Annotated[Pointer[int], TORCH_TYPES]
    itemsizes: Annotated[Pointer[int], TORCH_TYPES]
    get_device_type: int
    get_device_index: int
    get_dtype: int
    get_data_ptr: int
    get_dim: int
    get_sizes: int
    get_strides: int
    get_storage_offset: int
    get_storage_size: int


NUMPY = NumpyCodes()
TORCH = TorchApi()
_UNREPORTED: list[str] = []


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
    if name in (*_READABLE, "uint16") and 0 <= number < NUMPY_TYPES and numpy_is_as_expected():
        NUMPY.by_number[number] = dtype_code(name)
        NUMPY.is_known = True


def _word_of(tensor: Any, word: int) -> int:
    return ctypes.c_int64.from_address(tensor._cdata + word * WORD).value


def _ask_torch(getter: int, tensor: Any) -> int:
    result = ctypes.c_int64()
    call = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(getter)
    call(id(tensor) + TORCH.handle_offset, ctypes.byref(result))
    return result.value


def _only_bit(bits: int) -> int:
    if bits.bit_count() != 1:
        raise ValueError("its dispatch keys are not as expected")
    return bits


def _find_keys(torch: Any) -> None:
    """Find the dispatch keys in the C++ tensor, and the bits of them that matter."""
    plain, *others = (torch.empty(1, dtype=torch.complex64, device="cpu") for _ in range(64))
    # No two structs overlap, so the least distance between two bounds their size. The keys come last, so the
    # search stops there, and reads up to that bound only on a torch that it does not know.
    tensors = sorted(others, key=lambda tensor: tensor._cdata)
    sample, after = min(itertools.pairwise(tensors), key=lambda pair: pair[1]._cdata - pair[0]._cdata)
    for word in range((after._cdata - sample._cdata) // WORD):
        before = _word_of(sample, word)
        torch._C._set_neg(sample, True)
        negated = _word_of(sample, word) & ~before
        torch._C._set_neg(sample, False)
        if negated:
            sparse = torch.empty(1, layout=torch.sparse_coo, device="cpu")
            conjugated = _word_of(plain.conj(), word) & ~before
            TORCH.lazy_bits = _only_bit(negated) | _only_bit(conjugated)
            TORCH.keys_word = word
            TORCH.dense_bit = _only_bit(before & ~_word_of(sparse, word))
            return
    raise ValueError("its dispatch keys were not found")


def _fill_torch_api(torch: Any) -> None:
    """Fill `TORCH`, and raise unless its getters give the right answers for a sample tensor."""
    # Other systems also search the libraries that a library depends on.
    is_windows = sys.platform == "win32"
    library = ctypes.CDLL("torch_cpu.dll" if is_windows else torch._C.__file__)
    for name in inspect.get_annotations(TorchApi):
        if name.startswith("get_"):
            setattr(TORCH, name, ctypes.cast(library[f"aoti_torch_{name}"], ctypes.c_void_p).value)
    TORCH.cpu, TORCH.cuda = (library[f"aoti_torch_device_type_{name}"]() for name in ("cpu", "cuda"))
    TORCH.cuda = -1 if torch.version.hip else TORCH.cuda  # Python then refuses a ROCm tensor by name.
    for name in _READABLE:
        number = library[f"aoti_torch_dtype_{name}"]()
        TORCH.codes[number] = dtype_code(name)
        TORCH.itemsizes[number] = getattr(torch, name).itemsize
    sample = torch.empty(6, 10, dtype=torch.float32, device="cpu")[1::2, ::2]
    words = list((ctypes.c_int64 * (torch.Tensor.__basicsize__ // WORD)).from_address(id(sample)))
    TORCH.handle_offset = WORD * words.index(sample._cdata)
    TORCH.untyped_storage = id(torch.Tensor.untyped_storage)
    _find_keys(torch)
    names = ("data_ptr", "dim", "storage_offset", "storage_size", "sizes", "strides")
    *numbers, sizes, strides = (_ask_torch(getattr(TORCH, f"get_{name}"), sample) for name in names)
    if numbers != [sample.data_ptr(), 2, 10, 240] or [_pair(sizes), _pair(strides)] != [(3, 5), (20, 2)]:
        raise ValueError("its getters give other answers")


@functools.cache
def torch_is_as_expected(tensor_type: type) -> bool:
    """Fill `TORCH`, and return whether routines can read this torch's tensors. If not, warn once."""
    torch = sys.modules["torch"]
    try:
        if type(torch.empty(0)) is not tensor_type:
            raise ValueError("a mode is making fake tensors")
        _fill_torch_api(torch)
    except (AttributeError, OSError, RuntimeError, ValueError) as error:
        _UNREPORTED.append(
            f"fusestep cannot read the tensors of torch {torch.__version__} directly ({error}), so a step "
            "takes a few microseconds more for each tensor; torch 2.6 to 2.16 are known to work"
        )
        return False
    return True


def warn_if_torch_is_slow() -> None:
    """Give the warning apart from the cached check, which would be run again if the warning were raised."""
    while _UNREPORTED:
        warn_user(_UNREPORTED.pop())
