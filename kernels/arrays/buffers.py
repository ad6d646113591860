"""Describes any array as an address, a dtype, a shape, strides and a device, without copying it."""

import ctypes
import functools
import math
import sys
from typing import Any

import numpy as np

from ..formats.dtypes import ITEMSIZE
from ..formats.layout import CPU, DEFAULT_STREAM, Buffer, Layout, extent, make_layout
from .cuda import cupy_stream, device_of, is_cupy, is_numba, require_cuda, torch_stream
from .dlpack import NO_ROCM, from_dlpack
from .located import OwnArray

_BYTES = ("uint8", "int8", "bytes8", "void8")
_POINTERS = (ctypes._Pointer, ctypes.c_void_p, ctypes.c_char_p, type(ctypes.byref(ctypes.c_int())))
_VIEW = "wrap it with kernels.view(source, dtype, shape)"
_WORDS = ("uint16", "int16", "void16")


def is_numpy(value: Any) -> bool:
    """Return whether `value` is a NumPy array, but not a managed or mapped one that a GPU may be using."""
    return type(value) is np.ndarray or (
        isinstance(value, np.ndarray) and not hasattr(value, "__cuda_array_interface__")
    )


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_sparse(value: Any) -> bool:
    return is_torch(value) and getattr(value, "is_sparse", False)


def is_buffer(value: Any) -> bool:
    """Return whether `value` is of an array type, even if this particular array would be refused."""
    if isinstance(value, np.ndarray | OwnArray) or is_torch(value) or hasattr(value, "__dlpack__"):
        return True
    try:
        return hasattr(value, "__cuda_array_interface__") or memoryview(value) is not None
    except TypeError:
        return False


def describe(value: Any, label: str) -> Buffer:
    """Return the address and layout of any supported array. `label` names it in error messages."""
    buffer = _as_it_is(value, label)
    if not buffer.address and 0 not in buffer.layout.shape:
        raise ValueError(f"{label} has no memory of its own; pass a plain, dense array")
    return buffer


def is_inexact_scalar(value: Any) -> bool:
    return isinstance(value, float | complex | np.inexact) or (
        isinstance(value, np.generic) and value.dtype.name == "bfloat16"
    )


def is_ctypes_pointer(value: Any) -> bool:
    return isinstance(value, _POINTERS)


def is_cffi(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("_cffi_backend"), "_CDataBase", ()))


def refuse_scalar(value: Any, label: str) -> None:
    if isinstance(value, int | np.integer) and value not in (0, 1):
        raise TypeError(
            f"{label} is a scalar ({type(value).__name__}), not an array; if it is an address, {_VIEW}"
        )
    if isinstance(value, np.generic | int | float | complex):
        raise TypeError(
            f"{label} is a scalar ({type(value).__name__}), not an array; use an array of shape (), "
            "such as np.array(1.0)"
        )


def read_as(buffer: Buffer, label: str, dtype: str, shape: tuple[int, ...] | None) -> Buffer:
    """Reinterpret untyped memory as `dtype`. Raw bytes also take `shape`, if it has the right size."""
    layout = buffer.layout
    if layout.dtype in _BYTES:
        return buffer._replace(layout=_typed(layout, label, dtype, shape))
    if layout.dtype in _WORDS and ITEMSIZE[dtype] == 2:
        return buffer._replace(layout=layout._replace(dtype=dtype))
    return buffer


def is_untyped(layout: Layout) -> bool:
    return layout.dtype in _BYTES + _WORDS


def _typed(layout: Layout, label: str, dtype: str, shape: tuple[int, ...] | None) -> Layout:
    size, spare = divmod(layout.size, ITEMSIZE[dtype])
    if spare or not layout.is_c_contiguous:
        raise ValueError(f"{label} must be contiguous bytes that hold a whole number of {dtype} values")
    if shape is None or math.prod(shape) != size:
        shape = (size,)
    return make_layout(dtype, ITEMSIZE[dtype], shape, None, layout.device, layout.writable)


@functools.lru_cache(maxsize=256)
def _name(dtype: np.dtype[Any]) -> str:
    """Return the dtype's name, which NumPy builds afresh, slowly. A record with pointers counts as one."""
    return "object" if dtype.hasobject else dtype.name


def _as_it_is(value: Any, label: str) -> Buffer:
    if is_numpy(value):
        return _from_numpy(value, label)
    if is_torch(value):
        return _from_torch(value, label)
    if isinstance(value, OwnArray):
        return value.buffer()
    refuse_scalar(value, label)
    if is_ctypes_pointer(value) or is_cffi(value):
        raise TypeError(f"{label} is a C pointer or array, not a typed buffer; {_VIEW}")
    if (interface := getattr(value, "__cuda_array_interface__", None)) is not None:
        return _from_cuda_interface(value, interface, label)
    try:
        return _from_numpy(np.asarray(memoryview(value)), label)
    except (TypeError, ValueError, BufferError, NotImplementedError) as error:
        if hasattr(value, "__dlpack__"):
            return from_dlpack(value, label)
        if isinstance(error, ValueError) and any(word in str(error) for word in ("released", "closed")):
            raise ValueError(
                f"the memory of {label} has been released or closed; keep its owner, such as a "
                "SharedMemory or an mmap, alive and open"
            ) from None
    raise TypeError(
        f"{label} is a {type(value).__name__}, not an array; pass a NumPy array, a torch tensor, "
        "a CUDA array, or an object with the buffer protocol or DLPack"
    )


def _from_numpy(array: np.ndarray[Any, Any], label: str) -> Buffer:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            f"{label} is a masked array, whose mask would be ignored; pass its .data or .filled()"
        )
    dtype = array.dtype
    address, read_only = array.__array_interface__["data"]
    layout = make_layout(
        _name(dtype), dtype.itemsize, array.shape, array.strides, CPU, not read_only, not dtype.isnative
    )
    return Buffer(address, layout, array)


def check_torch_device(tensor: Any, label: str) -> None:
    if tensor.is_cuda and sys.modules["torch"].version.hip:  # torch calls AMD's GPUs "cuda" too.
        raise TypeError(f"{label} is on an AMD GPU, {NO_ROCM}")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"{label} is on the device {tensor.device}; only the CPU and CUDA are supported")


@functools.lru_cache(maxsize=4096)
def _torch_layout(
    dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], device: int
) -> tuple[Layout, int]:
    """Return a tensor's layout, and how many bytes it reaches past its first element."""
    name = str(dtype).removeprefix("torch.")
    in_bytes = tuple([stride * dtype.itemsize for stride in strides])
    return (layout := make_layout(name, dtype.itemsize, tuple(shape), in_bytes, device)), extent(layout)[1]


def _from_torch(tensor: Any, label: str) -> Buffer:
    """Read a tensor directly. DLPack and the array interface refuse a Parameter; one mistypes bfloat16."""
    if not (is_on_cpu := tensor.is_cpu):
        check_torch_device(tensor, label)
        require_cuda(label)
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested or tensor.is_neg():
        raise TypeError(f"{label} is a sparse, nested or lazily negated tensor; pass a plain dense one")
    if (dtype := tensor.dtype).is_complex and tensor.is_conj():  # Autograd can leave a gradient like this.
        copy = _from_torch(tensor.resolve_conj(), label)
        return copy._replace(layout=copy.layout._replace(writable=False))
    device = CPU if is_on_cpu else tensor.get_device()
    layout, reach = _torch_layout(dtype, tensor.shape, tensor.stride(), device)
    try:
        address = tensor.data_ptr()
        storage = tensor.untyped_storage()
        end = storage.data_ptr() + storage.nbytes()  # Storage can shrink under its views without moving.
    except RuntimeError:  # A wrapper tensor, as inside torch.func, has no storage.
        address = end = 0
    if address and reach and address + reach > end:
        raise ValueError(f"{label} reaches past the end of its storage, which has been shrunk or freed")
    return Buffer(address, layout, tensor, None if is_on_cpu else torch_stream(device))


def _from_cuda_interface(value: Any, interface: dict[str, Any], label: str) -> Buffer:
    require_cuda(label)
    if interface.get("mask") is not None:
        raise TypeError(f"{label} is a masked array, whose mask would be ignored")
    address, read_only = interface["data"]
    shape = tuple(interface["shape"])
    if interface.get("version", 0) < 3 and hasattr(value, "__dlpack__"):
        # Before version 3 the interface names no stream, but JAX may have work pending, so use DLPack.
        buffer = from_dlpack(value, label)
        return buffer._replace(layout=buffer.layout._replace(writable=False)) if read_only else buffer
    dtype = np.dtype(interface["typestr"])
    # The interface has no name for bfloat16, and calls it two opaque bytes.
    is_bfloat16 = dtype.kind == "V" and "bfloat16" in str(getattr(value, "dtype", ""))
    name = "bfloat16" if is_bfloat16 else _name(dtype)
    device = device_of(address, label) if address and 0 not in shape else 0
    strides = interface.get("strides")
    if (
        strides is None
        and isinstance(declared_strides := getattr(value, "strides", None), tuple)
        and 0 in declared_strides
    ):
        strides = declared_strides  # Numba's interface calls a broadcast array contiguous.
    strides = None if strides is None else tuple(strides)
    layout = make_layout(name, dtype.itemsize, shape, strides, device, not read_only, not dtype.isnative)
    # CuPy's interface names the current device's stream, which may not be the stream of the array's device.
    stream = cupy_stream(device) if is_cupy(value) else interface.get("stream")
    hides_stream = stream is None and not is_numba(value)
    return Buffer(address or 0, layout, value, stream or DEFAULT_STREAM, hides_stream=hides_stream)
