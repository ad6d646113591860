"""Making, viewing and copying whole arrays on either device, for those who keep state."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common.dtypes import ITEMSIZE, numpy_dtype
from ..common.tables import address_of
from ..interop.buffers import CPU, Buffer, Layout, dense_strides
from ..plan.geometry import extent, memory_order

_LINE, _PAGE = 64, 4096
_STAGGERED_FROM = 1 << 18  # bytes


def raw_view(buffer: Buffer) -> NDArray[Any]:
    """The buffer's memory as opaque elements."""
    layout = buffer.layout
    kind = f"|V{ITEMSIZE[layout.dtype]}"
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


def on_host(buffer: Buffer) -> NDArray[Any]:
    """A view of a buffer on the CPU; a copy of one on a GPU, once that has finished its work."""
    layout = buffer.layout
    if layout.device != CPU:
        from .cuda import driver

        low, high = extent(layout)
        memory = np.empty(high - low, np.uint8)
        driver.device(layout.device).download(memory, buffer.address + low)
        buffer = Buffer(address_of(memory) - low, layout._replace(writable=True), memory)
    dtype = numpy_dtype(layout.dtype)
    return raw_view(buffer).view(dtype.newbyteorder() if layout.swapped else dtype)


def is_laid_out_like(layout: Layout, model: Layout) -> bool:
    return layout.device == model.device and memory_order(layout) == memory_order(model)


def allocate_like(model: Buffer, dtype: str, content: float | NDArray[Any], number: int) -> Any:
    """The `number`-th array of state for a parameter: on its device, dense, and in its memory order."""
    shape, itemsize = model.layout.shape, ITEMSIZE[dtype]
    strides = dense_strides(shape, itemsize, memory_order(model.layout))
    filled = isinstance(content, np.ndarray) or content != 0
    if model.layout.device != CPU:
        from .cuda.arrays import DeviceArray

        on_gpu = DeviceArray(model.layout.device, dtype, shape, strides)
        if filled:
            on_gpu.copy_to_device(content)
        return on_gpu
    size = math.prod(shape) * itemsize
    # Large allocations all start at one offset in a page, so their streams would compete for cache sets.
    period = _PAGE if size >= _STAGGERED_FROM else _LINE
    memory = np.zeros(size + period, np.uint8)
    start = ((number + 1) * 13 * _LINE - address_of(memory)) % period
    array: NDArray[Any] = np.ndarray(shape, numpy_dtype(dtype), memory, start, strides if size else None)
    if filled:
        array[...] = content
    return array
