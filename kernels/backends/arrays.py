"""Making and viewing whole arrays on either device, for those who keep state."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common.dtypes import ITEMSIZE
from ..common.layout import Buffer, Layout, dense_strides, make_layout, memory_order
from ..formats.blockwise import (
    BLOCK,
    BY_NAME,
    format_of,
)
from ..interop.block_array import BlockArray
from . import backend_type
from .protocol import Backend

Allocator = Callable[[Backend, Layout, str, Any, int], Any]  # as `allocate_like`


def on_host(buffer: Buffer) -> NDArray[Any]:
    """A view of a buffer on the CPU; a copy of one on a GPU, once that has finished its work."""
    return backend_type(buffer.layout.device).on_host(buffer)


def allocate_like(backend: Backend, model: Layout, dtype: str, content: Any, number: int) -> Any:
    """The `number`-th array of state for a parameter: on its device, dense, and in its memory order."""
    if format_of(dtype):
        return BlockArray(
            allocate_like(backend, *as_packed(model, dtype, content), number), model.shape, dtype
        )
    strides = dense_strides(model.shape, ITEMSIZE[dtype], memory_order(model))
    layout = make_layout(dtype, ITEMSIZE[dtype], model.shape, strides, model.device)
    return backend.allocate(layout, content, number)


def as_packed(model: Layout, dtype: str, content: Any) -> tuple[Layout, str, Any]:
    """The model, dtype and content of the bytes of 8-bit state."""
    layout = model._replace(dtype=dtype).in_bytes()
    if isinstance(content, BlockArray):
        content = content.packed()
    elif isinstance(content, np.ndarray):
        content = BY_NAME[dtype].encode(content)
    elif content != 0:
        content = np.resize(BY_NAME[dtype].encode(np.full(BLOCK, content)), layout.size)
    return layout, "uint8", content
