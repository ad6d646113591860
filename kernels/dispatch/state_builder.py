"""The one place where state is made: for `kernels.new_state`, the classes and the torch classes."""

from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from ..arrays.block_array import BlockArray
from ..arrays.buffers import describe
from ..backends import on_host, open_backend
from ..backends.protocol import Backend
from ..definition import Algorithm
from ..formats import blockwise
from ..formats.dtypes import HALVES, ITEMSIZE, state_type
from ..formats.layout import Buffer, Layout, dense_strides, make_layout, memory_order
from ..slots import EMA_SLOT, RESIDUAL_SLOT

# A framework can supply `allocate(layout, content, ours)`, where `ours()` makes fusestep's default array.
Allocator = Callable[[Layout, Any, Callable[[], Any]], Any]


def needs_residual(rounding: str | None, param: Layout) -> bool:
    return rounding == "compensated" and param.dtype in HALVES


class StateBuilder:
    needs_residual = staticmethod(needs_residual)

    def __init__(
        self,
        algorithm: Algorithm,
        backend_for: Callable[[int], Backend] | None = None,
        allocator: Allocator | None = None,
    ) -> None:
        """Create a builder. For quantized state, an `allocator` gets the content and `ours()` as bytes."""
        self._algorithm = algorithm
        self._allocator = allocator
        self._backend_for = backend_for or cache(partial(open_backend, algorithm=None))

    def slots_for(self, param: Layout, enabled: Collection[str], has_ema: bool, rounding: str) -> list[str]:
        """Return every slot that a tensor needs, given the algorithm's `enabled` slots."""
        names = [name for name in enabled if self._algorithm.shape_of(name, param.shape) is not None]
        if has_ema:
            names.append(EMA_SLOT)
        if needs_residual(rounding, param):
            names.append(RESIDUAL_SLOT)
        return names

    def missing(
        self,
        param: Buffer,
        names: Collection[str],
        present: Mapping[str, Any],
        state_dtype: str | None,
        option_value: Callable[[str], float],
        whole_size: int | None = None,
    ) -> dict[str, Any]:
        """Return a new array, at its starting value, for each slot in `names` that is not `present`.

        `option_value` reads an option that gives a slot's starting value. `whole_size` is the size of the
        whole tensor, if `param` is one rank's share of it.
        """
        algorithm = self._algorithm
        layout = param.layout
        new = {}
        size = layout.size if whole_size is None else whole_size
        for number, name in enumerate(names):
            if name in present:
                continue
            dtype = self._dtype_beside(name, present)
            dtype = dtype or algorithm.dtype_of(name, layout.dtype, size, state_dtype)
            content = self.starting_value(name, param, option_value)
            new[name] = self.like(
                layout._replace(shape=algorithm.shape_of(name, layout.shape) or ()), dtype, content, number
            )
        return new

    def moved_to(self, param: Layout, name: str, array: Any, label: str, number: int) -> Any:
        """Return a loaded slot on its parameter's device and in its memory order, copying only if it must."""
        algorithm = self._algorithm
        buffer = describe(array, label)
        layout = buffer.layout
        model = param._replace(shape=algorithm.shape_of(name, param.shape) or ())
        is_wide = name in algorithm.wide_slots and layout.is_complex == param.is_complex
        dtype = state_type(param.dtype) if is_wide else layout.dtype
        is_in_place = layout.device == param.device if layout.block_format else layout.is_laid_out_like(model)
        maps_a_file = isinstance(array, np.memmap) and layout.device == param.device
        if maps_a_file or (dtype == layout.dtype and is_in_place) or layout.shape != model.shape:
            return array  # A wrong shape is left for the step, whose error names the array.
        return self.like(model, dtype, array if layout.block_format else on_host(buffer), number)

    def like(self, model: Layout, dtype: str, content: Any, number: int = 0) -> Any:
        """Return a dense array on the model's device and in its memory order.

        `number` is its index among the tensor's arrays, which are staggered to avoid CPU cache conflicts.
        """
        strides = dense_strides(model.shape, ITEMSIZE[dtype], memory_order(model))
        layout = make_layout(dtype, ITEMSIZE[dtype], model.shape, strides, model.device)
        if codec := layout.block_format:
            content = _packed(codec, content, layout.size)
        allocate = partial(self._backend_for(model.device).allocate, layout.in_bytes(), content, number)
        if self._allocator:
            return self._allocator(layout, content, allocate)
        return BlockArray(allocate(), model.shape, dtype) if codec else allocate()

    def _dtype_beside(self, name: str, present: Mapping[str, Any]) -> str | None:
        """Return the dtype that a slot must have to match its tensor's other narrow slots, if it has any."""
        slots = self._algorithm.slots
        narrow = self._algorithm.slots.keys() - self._algorithm.wide_slots
        if name in narrow:
            for sibling in present.keys() & narrow:
                dtype = describe(present[sibling], "").layout.dtype
                return blockwise.slot_dtype(blockwise.state_dtype_of(dtype), slots[name].is_signed)
        return None

    def starting_value(self, name: str, param: Buffer, option_value: Callable[[str], float]) -> Any:
        initial = self._algorithm.all_slots[name].initial
        if initial is None:
            return 0.0
        if initial == "param":
            return on_host(param)
        value = option_value(initial)
        return complex(value, value) if param.layout.is_complex else value


def _packed(codec: blockwise.BlockFormat, content: Any, size: int) -> Any:
    if isinstance(content, BlockArray):
        return content.packed()
    if isinstance(content, np.ndarray):
        return codec.encode(content)
    if content == 0:
        return 0.0
    return np.resize(codec.encode(np.full(blockwise.BLOCK, content)), codec.packed_size(size))
