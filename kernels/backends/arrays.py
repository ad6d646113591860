"""Making and viewing whole arrays on either device, for those who keep state."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from ..common.dtypes import ITEMSIZE
from ..common.layout import Buffer, Layout, dense_strides, make_layout, memory_order
from . import backend_type
from .protocol import Backend

Allocator = Callable[[Backend, Layout, str, Any, int], Any]  # as `allocate_like`


def on_host(buffer: Buffer) -> NDArray[Any]:
    """A view of a buffer on the CPU; a copy of one on a GPU, once that has finished its work."""
    return backend_type(buffer.layout.device).on_host(buffer)


def is_laid_out_like(layout: Layout, model: Layout) -> bool:
    return layout.device == model.device and memory_order(layout) == memory_order(model)


def allocate_like(
    backend: Backend, model: Layout, dtype: str, content: float | NDArray[Any], number: int
) -> Any:
    """The `number`-th array of state for a parameter: on its device, dense, and in its memory order."""
    strides = dense_strides(model.shape, ITEMSIZE[dtype], memory_order(model))
    layout = make_layout(dtype, ITEMSIZE[dtype], model.shape, strides, model.device)
    return backend.allocate(layout, content, number)
