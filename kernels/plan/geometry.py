"""How the buffers of one tensor line up in memory.

Elements are visited in the first buffer's memory order. When every buffer is dense in that order, the
tensor is flat and the loop needs only addresses. Otherwise a record describes each buffer's strides.
"""

import functools
import math
from typing import Any, NamedTuple

from ..codegen.intrinsics import int64s, jitable, quotient
from ..common.dtypes import ITEMSIZE
from ..interop.buffers import Layout, dense_strides

# A record is this header, the shape, then for each buffer its flags and its strides.
NDIM, ROW_INDEX, WHOLE_ROWS, SHAPE = range(4)
STAGED, SWAPPED, WRITTEN, INDEXED = 1, 2, 4, 8
_SHORT_ROW = 128  # Below this, a call of the loop for each row costs more than copying the rows together.


class Geometry(NamedTuple):
    shape: tuple[int, ...]  # at least two axes
    strides: tuple[tuple[int, ...], ...]
    flags: tuple[int, ...]
    whole_rows: bool  # a tile of several rows is one run of memory, in place or once staged

    @property
    def transposes(self) -> bool:
        return any(abs(strides[-1]) > abs(strides[-2]) > 0 for strides in self.strides)

    def record(self, row_index: int) -> list[int]:
        cells = [len(self.shape), row_index, self.whole_rows, *self.shape]
        for flags, strides in zip(self.flags, self.strides, strict=True):
            cells += (flags, *strides)
        return cells


@functools.lru_cache(maxsize=4096)
def memory_order(layout: Layout) -> tuple[int, ...]:
    """The axes from outermost to innermost."""
    return tuple(sorted(range(len(layout.shape)), key=lambda axis: -abs(layout.strides[axis])))


@functools.lru_cache(maxsize=4096)
def extent(layout: Layout) -> tuple[int, int]:
    """The first byte and the one after the last, from the buffer's address."""
    if 0 in layout.shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + ITEMSIZE[layout.dtype]


@functools.lru_cache(maxsize=4096)
def overlaps_itself(layout: Layout) -> bool:
    if 0 in layout.shape:
        return False
    covered = ITEMSIZE[layout.dtype]
    for axis in reversed(memory_order(layout)):
        size, stride = layout.shape[axis], abs(layout.strides[axis])
        if size > 1 and stride < covered:
            return True
        covered += (size - 1) * stride
    return False


@functools.lru_cache(maxsize=4096)
def line_up(layouts: tuple[Layout, ...], written: tuple[bool, ...], compact: int | None) -> Geometry | None:
    """None for a flat tensor.

    When only some rows are updated, buffer number `compact` holds those rows alone, and the first axis of
    every other buffer goes through an index.
    """
    indexed = compact is not None
    full_shape = layouts[compact or 0].shape
    axes = [axis for axis in memory_order(layouts[0]) if full_shape[axis] > 1 and (axis or not indexed)]
    merged: list[tuple[int, tuple[int, ...]]] = []  # Each axis's size, and its stride in each buffer.
    for axis in axes:
        size, inner = full_shape[axis], tuple(layout.strides[axis] for layout in layouts)
        if merged and merged[-1][1] == tuple(stride * size for stride in inner):
            size *= merged.pop()[0]
        merged.append((size, inner))
    itemsizes = tuple(ITEMSIZE[layout.dtype] for layout in layouts)
    merged = merged or [(1, itemsizes)]
    if indexed:
        merged.insert(0, (full_shape[0], tuple(layout.strides[0] for layout in layouts)))
    elif len(merged) == 1:
        if merged[0][1] == itemsizes and not any(layout.swapped for layout in layouts):
            return None
        merged.insert(0, (1, (0,) * len(layouts)))

    shape = tuple(size for size, _ in merged)
    strides = tuple(zip(*(per_buffer for _, per_buffer in merged), strict=True))
    whole_rows = shape[-1] < _SHORT_ROW and not indexed
    flags = []
    for number, (layout, own, itemsize) in enumerate(zip(layouts, strides, itemsizes, strict=True)):
        in_place = own == dense_strides(shape, itemsize) if whole_rows else own[-1] == itemsize
        flags.append(
            STAGED * (layout.swapped or not in_place)
            | SWAPPED * layout.swapped
            | WRITTEN * written[number]
            | INDEXED * (indexed and number != compact)
        )
    return Geometry(shape, strides, tuple(flags), whole_rows)


def size_of(layout: Layout) -> int:
    return math.prod(layout.shape)


@jitable
def flags_cell(record: Any, stream: int) -> int:
    """Where a buffer's flags are in the record. Its strides follow them."""
    ndim: int = record[NDIM]
    return SHAPE + ndim + stream * (ndim + 1)


@jitable
def byte_offset(record: Any, stream: int, position: int) -> int:
    """From a buffer's address to the element that is visited at `position`."""
    flags = flags_cell(record, stream)
    offset, axis = 0, record[NDIM] - 1
    while axis > 0:
        size = record[SHAPE + axis]
        outer = quotient(position, size)
        offset += (position - outer * size) * record[flags + 1 + axis]
        position, axis = outer, axis - 1
    if record[flags] & INDEXED:
        position = int64s(record[ROW_INDEX])[position]
    total: int = offset + position * record[flags + 1]
    return total
