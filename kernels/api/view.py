"""`view`: memory that is known by an address, a pointer or its bytes, as an array that a kernel takes."""

import ctypes
import math
import sys
from typing import Any

import numpy as np

from ..arrays.block_array import BlockArray
from ..arrays.buffers import describe, is_cffi, is_ctypes_pointer, is_torch
from ..arrays.cuda import device_of, require_cuda
from ..arrays.views import typed_view
from ..common import checks, limits
from ..formats.blockwise import BY_NAME, HEADER, BlockFormat, format_of
from ..formats.dtypes import COMPONENTS, FLOATS, ITEMSIZE, RESIDUAL, dtype_name
from ..formats.layout import CPU, Buffer, device_name, make_layout

_DTYPES = (*FLOATS, *COMPONENTS, RESIDUAL, "uint16", "uint8", "bool", *BY_NAME)


def view(source: Any, dtype: Any, shape: Any = None, *, device: int | None = None) -> Any:
    """Return memory as an array in C order, with no copy.

    On the CPU the result is a NumPy array. On a GPU it has the CUDA array interface. A view of 8-bit state
    is like the 8-bit arrays of `new_state`, and zero bytes are zero state.

    Args:
        source: An integer address, a ctypes or cffi pointer, or any buffer. The view keeps a buffer alive,
            but cannot keep or check the memory behind an address or a pointer.
        dtype: The type of the elements, such as `"bfloat16"`. State may be `"8bit"`, or `"unsigned 8bit"`
            for a second moment. Those take a byte for each element, and 4 more for each block of up to 256.
        shape: The array's shape, which an address, a pointer or 8-bit state requires. Without it, a buffer
            keeps its own shape if its elements have the size of `dtype`, and is otherwise flat.
        device: The number of the GPU that an address or a pointer is on.

    Example:
        >>> from fusestep import kernels
        >>> kernels.view(bytearray(48), "bfloat16", (8, 3)).shape
        (8, 3)
    """
    given = dtype
    dtype = dtype_name("dtype", dtype, _DTYPES)
    if str(given).startswith(">" if sys.byteorder == "little" else "<"):
        raise ValueError(f"view reads this machine's byte order, not {given}; use np.frombuffer")
    if shape is not None:
        sizes = limits.listed("shape", shape, limits.MOST_AXES) if checks.is_sequence(shape) else [shape]
        shape = tuple([checks.count("each size in shape", size) for size in sizes])
    device = device if device is None else checks.count("device", device)
    if codec := format_of(dtype):
        return _in_blocks(source, codec, shape, device)
    if is_cffi(source) and (backend := sys.modules["_cffi_backend"]).typeof(source).kind == "array":
        source = backend.buffer(source)  # Unlike a pointer, it knows its size.
    if is_torch(source):
        source = source.detach()  # This keeps the memory alive, even if the tensor's `.data` is replaced.
    if (address := _address_in(source)) is None:
        buffer = _over_buffer(describe(source, "source"), dtype, shape, device)
        if is_torch(source) and source.is_cpu:
            _pin(source)
    else:
        buffer = _at_address(address, source, dtype, shape, device)
    if buffer.layout.is_on_cpu:
        return typed_view(buffer)
    from ..backends.cuda.arrays import DeviceView  # This import is late because it loads the CUDA bindings.

    return DeviceView(buffer, source if address is None else None)


def _in_blocks(source: Any, codec: BlockFormat, shape: tuple[int, ...] | None, device: int | None) -> Any:
    if shape is None:
        raise TypeError(f"the bytes of {codec.name} state do not tell its shape, so view needs one")
    size = codec.packed_size(math.prod(shape))
    try:
        packed = view(source, "uint8", size, device=device)
    except ValueError as error:
        raise ValueError(f"{codec.name} state of shape {shape} is {size} bytes: {error}") from None
    buffer = describe(packed, "source")
    if not buffer.layout.is_c_contiguous:
        raise ValueError(f"source has gaps, so it cannot hold {codec.name} state")
    if size and buffer.address % HEADER:
        raise ValueError(f"{codec.name} state must start at an address that is a multiple of {HEADER}")
    if isinstance(packed, np.ndarray):
        return BlockArray(packed, shape, codec.name)
    from ..backends.cuda.arrays import BlockView

    return BlockView(packed, shape, codec.name)


def _pin(tensor: Any) -> None:
    """Make torch refuse to resize the tensor's storage, which would free the memory. Only `numpy` does so."""
    torch = sys.modules["torch"]
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()


def _address_in(source: Any) -> int | None:
    """Return the address that `source` holds, or None if it is itself memory."""
    if is_ctypes_pointer(source):
        return ctypes.cast(source, ctypes.c_void_p).value or 0
    if is_cffi(source):
        backend = sys.modules["_cffi_backend"]
        return int(backend.cast(backend.new_primitive_type("uintptr_t"), source))
    if source is None or isinstance(source, int | float | np.number):  # ctypes gives None for a null pointer.
        return 0 if source is None else checks.integer("the address", source)
    return None


def _at_address(
    address: int, owner: Any, dtype: str, shape: tuple[int, ...] | None, device: int | None
) -> Buffer:
    if not address:
        raise ValueError("source is a null address, or None, as the buf of a closed SharedMemory is")
    if shape is None:
        raise TypeError("an address or a pointer does not tell its size, so view needs a shape")
    if not 0 < address <= 2**63 - math.prod(shape) * ITEMSIZE[dtype]:
        raise ValueError(f"no array of shape {shape} can start at the address {address}")
    if device is not None:
        require_cuda("source")
        if (found := device_of(address, f"the address {address:#x}")) != device:
            raise ValueError(f"the address {address:#x} is on {device_name(found)}, but device is {device}")
    return Buffer(
        address, make_layout(dtype, ITEMSIZE[dtype], shape, None, CPU if device is None else device), owner
    )


def _over_buffer(buffer: Buffer, dtype: str, shape: tuple[int, ...] | None, device: int | None) -> Buffer:
    layout = buffer.layout
    itemsize = ITEMSIZE[dtype]
    if device not in (None, layout.device):
        raise ValueError(f"source is on {device_name(layout.device)}, but device is {device}")
    if layout.block_format or layout.dtype == "object":
        raise TypeError(f"source has dtype {layout.dtype}, whose memory is not plain numbers")
    if layout.itemsize == itemsize and shape in (None, layout.shape):
        return buffer._replace(layout=layout._replace(dtype=dtype))
    if layout.swapped:
        raise ValueError("source is in the other byte order, so it cannot take another shape or item size")
    if not layout.is_c_contiguous:
        raise ValueError("source has gaps or is not in C order, so it cannot take another shape or item size")
    size = layout.size * layout.itemsize
    if shape is None and size % itemsize:
        raise ValueError(f"source has {size} bytes, which is no whole number of {dtype} values")
    shape = (size // itemsize,) if shape is None else shape
    if math.prod(shape) * itemsize > size:
        raise ValueError(
            f"{dtype} of shape {shape} takes {math.prod(shape) * itemsize} bytes, but source has {size}"
        )
    return buffer._replace(layout=make_layout(dtype, itemsize, shape, None, layout.device, layout.writable))
