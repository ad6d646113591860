"""Turns a `Rows`, `Masked` or sparse gradient into what its task needs.

On the CPU, each gives sorted row indices, except that a mask which chooses many narrow rows is blended:
the dense loop runs over every row, and stores nothing where the mask is false. A GPU reads the
mask itself, so that the host need not wait to learn how many rows are chosen.
"""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays.buffers import describe
from ..backends import backend_type, on_host
from ..common.records import WORD, address_of, object_at
from ..common.work import GRAD
from ..formats.layout import CPU, Buffer, Layout, extent
from ..native.context import BLENDED, COMPACT, GPU_MASK, INDEXED, Tensor
from ..native.keep_alive import KeepAlive
from . import rows, validate
from .tables import Tables

_WIDEST_BLENDED = 8
_ELEMENTS_A_MOVE = 24  # Gathering and scattering one row takes as long as updating this many elements.


class RowTasks:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._layouts = dict[int, tuple[bytes, Layout]]()
        self.lists_every_row = False  # whether `summed_rows` must have the rows of masks too

    def prepare(self, keep_alive: KeepAlive, index: int, describe_param: Callable[[], Buffer]) -> None:
        tensor = self._tables.tensors[index]
        label = self._tables.label(index, GRAD)
        outline = bytes(tensor.reading)[WORD:]  # all but the address
        if self._layouts.get(index, (b"",))[0] != outline:
            self._layouts[index] = outline, describe_param().layout
        given = self._tables.grad(index)
        table = self._layouts[index][1]
        tensor.cleared_high = tensor.mask_stride = 0
        tensor.row_mode = COMPACT
        if isinstance(given, rows.Masked):
            values, mask = rows.describe_masked(given, label, table, keep_alive)
            self._check_tie(keep_alive, index, mask)
            if not table.is_on_cpu:
                return self._mask_on_gpu(keep_alive, index, given, mask)
            if table.is_complex:
                values = values._replace(layout=values.layout.in_reals())
            work = self._tables.parts[0].work
            chosen = given.mask if type(given.mask) is np.ndarray else on_host(mask)
            # A norm has the bits that it has with Rows only if the rows are gathered first.
            stays_whole = not (work.guarded or work.zero_grads or self.lists_every_row)
            if stays_whole and self._gains_by_blending(index, chosen):
                spread = rows.for_each_element(chosen, math.prod(values.layout.shape[1:]))
                keep_alive += (spread, given.grad)
                tensor.row_mode = BLENDED
                tensor.chosen_size = spread.size
                return _point_to(tensor, address_of(spread), given.grad)
            if (key := (id(given.mask), CPU)) not in keep_alive.masks:
                keep_alive.masks[key] = given.mask, np.flatnonzero(chosen)
            indices = keep_alive.masks[key][1]
            if stays_whole:
                keep_alive.append(given.grad)
                tensor.row_mode = INDEXED
                tensor.chosen_size = len(indices) * math.prod(values.layout.shape[1:])
                return _point_to(tensor, address_of(indices), given.grad)
            coalesced = rows.gather(values, indices)
        else:
            given = given if isinstance(given, rows.Rows) else rows.from_sparse(given, label, table)
            values = rows.describe_values(given, label, table)
            indices, coalesced = rows.coalesce(given.indices, values, label, table.in_reals())
        if self._tables.context.zero_grads:
            validate.check_writable(values.layout, f"with zero_grads, {label}")
            keep_alive.cleared[index] = values
            if values.layout.size:
                tensor.cleared_low, tensor.cleared_high = (
                    values.address + end for end in extent(values.layout)
                )
        keep_alive += (indices, coalesced)
        keep_alive.summed_rows[self._tables.owner_path(index)] = indices, coalesced
        _point_to(tensor, address_of(indices), coalesced)

    def _check_tie(self, keep_alive: KeepAlive, index: int, mask: Buffer) -> None:
        """Refuse two masks for one weight. Their tasks have the same operands, and would pass for repeats."""
        owner = self._tables.tensors[index].owner
        first, first_mask = keep_alive.first_masks.setdefault(owner, (index, mask))
        if first == index or (first_mask.address, first_mask.layout) == (mask.address, mask.layout):
            return
        if not np.array_equal(on_host(first_mask), on_host(mask)):
            raise ValueError(
                f"{self._tables.label(first, GRAD)} and {self._tables.label(index, GRAD)} have different "
                "masks, but their parameters share memory; give a tied weight one gradient and one mask"
            )

    def _gains_by_blending(self, index: int, mask: NDArray[np.bool_]) -> bool:
        table = self._layouts[index][1].in_reals()
        owner = self._tables.state_owner(index)
        if math.prod(table.shape[1:]) > _WIDEST_BLENDED or not _can_blend(table):
            return False
        if not 0 < table.size < _ELEMENTS_A_MOVE * int(np.count_nonzero(mask)):
            return False
        state = [object_at(owner.state[slot]) for slot in range(owner.state_count)]
        return all(_can_blend_state(array) for array in state if array is not None)

    def _mask_on_gpu(self, keep_alive: KeepAlive, index: int, given: rows.Masked, mask: Buffer) -> None:
        tables = self._tables
        device = self._layouts[index][1].device
        if self.lists_every_row:
            keep_alive.gpu_masks[tables.owner_path(index)] = mask
        if mask.layout.is_on_cpu:
            if (key := (id(given.mask), device)) not in keep_alive.masks:
                backend = tables.parts[tables.state_owner(index).part].backend_for(device)
                keep_alive.masks[key] = given.mask, backend.from_host(on_host(mask))
            mask = keep_alive.masks[key][1]
        else:
            keep_alive.wait_for(mask)
        keep_alive += (mask, given.grad)
        tables.tensors[index].row_mode = GPU_MASK
        tables.tensors[index].mask_stride = mask.layout.strides[0]
        tables.tensors[index].chosen_size = self._layouts[index][1].in_reals().size
        _point_to(tables.tensors[index], mask.address, given.grad)


def list_masked_rows(keep_alive: KeepAlive) -> None:
    """Add the true rows of `gpu_masks` to `summed_rows`. This waits once for each GPU that holds a mask."""
    by_device: dict[int, dict[int, Buffer]] = collections.defaultdict(dict)
    for mask in keep_alive.gpu_masks.values():
        by_device[mask.layout.device][id(mask)] = mask
    true_rows: dict[int, NDArray[np.int64]] = {}
    for device, masks in by_device.items():
        copies = backend_type(device).all_on_host(list(masks.values()))
        true_rows.update(zip(masks, map(np.flatnonzero, copies), strict=True))
    for path, mask in keep_alive.gpu_masks.items():
        keep_alive.summed_rows[path] = true_rows[id(mask)], None


def _can_blend(layout: Layout) -> bool:
    # 16-bit values may be rounded stochastically, and would get other random bits than with Rows. An array
    # with gaps or swapped bytes is updated in a copy, which is written back whole.
    return layout.itemsize >= 4 and layout.is_c_contiguous and not layout.swapped


def _can_blend_state(array: Any) -> bool:
    if type(array) is np.ndarray:  # Describing it would take as long as updating a small table.
        return array.itemsize >= 4 and array.flags.c_contiguous and array.dtype.isnative
    return getattr(array, "itemsize", 0) >= 4 and _can_blend(describe(array, "the state").layout)


def _point_to(tensor: Tensor, chosen_rows: int, grad: object) -> None:
    # An empty array may have no address, but 0 would mean a dense gradient.
    tensor.row_indices = chosen_rows or WORD
    tensor.coalesced = id(grad)
