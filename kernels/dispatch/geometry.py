"""How the operands of one tensor line up in memory.

Elements are visited in the first operand's memory order, or in C order if the state is quantized.
When every operand is dense in that order, the tensor is flat and the loop needs only addresses. Otherwise a
geometry has each operand's strides.
"""

import functools
import math

from ..common.work import IN_BLOCKS, INDEXED, STAGED, SWAPPED, WRITTEN, Geometry
from ..formats.layout import Layout, dense_strides, memory_order

_SHORT_ROW = 128  # Below this, a call of the loop for each row costs more than copying the rows together.
_SHORT_CHOSEN_ROW = 32  # Chosen rows are copied for every operand, and back again.


@functools.lru_cache(maxsize=4096)
def line_up(
    layouts: tuple[Layout, ...],
    written: tuple[bool, ...],
    compact: int | None,
    mask_stride: int | None = None,
) -> Geometry | None:
    """Return the operands' geometry, with adjacent axes merged where possible, or None for a flat tensor.

    When only some rows are updated, operand number `compact` holds those rows alone, and the first axis of
    every other operand goes through an index. With a `mask_stride` that one is whole too.
    """
    indexed = compact is not None
    full_shape = layouts[compact or 0].shape
    coded = [layout for layout in layouts if layout.block_format is not None]
    axes = [
        axis for axis in memory_order((coded or layouts)[0]) if full_shape[axis] > 1 and (axis or not indexed)
    ]
    merged: list[tuple[int, tuple[int, ...]]] = []  # each axis's size, and its stride in each operand
    for axis in axes:
        size = full_shape[axis]
        inner = tuple(layout.strides[axis] for layout in layouts)
        if merged and merged[-1][1] == tuple(stride * size for stride in inner):
            size *= merged.pop()[0]
        merged.append((size, inner))
    itemsizes = tuple(layout.itemsize for layout in layouts)
    merged = merged or [(1, itemsizes)]
    if indexed:
        rows = coded[0].shape[0] if coded else full_shape[0]  # The table's size tells its last block's.
        merged.insert(0, (rows, tuple(layout.strides[0] for layout in layouts)))
    elif len(merged) == 1:
        if merged[0][1] == itemsizes and not any(layout.swapped for layout in layouts):
            return None
        merged.insert(0, (1, (0,) * len(layouts)))

    shape = tuple(size for size, _ in merged)
    strides = tuple(zip(*(per_operand for _, per_operand in merged), strict=True))
    whole_rows = bool(coded) or shape[-1] < (_SHORT_CHOSEN_ROW if indexed else _SHORT_ROW)
    flags = []
    for number, (layout, operand_strides, itemsize) in enumerate(
        zip(layouts, strides, itemsizes, strict=True)
    ):
        in_place = (
            operand_strides == dense_strides(shape, itemsize)
            if whole_rows
            else operand_strides[-1] == itemsize
        )
        in_place |= whole_rows and shape[0] == 1 and operand_strides[1:] == (itemsize,)
        is_indexed = indexed and (number != compact or mask_stride is not None)
        in_place &= not (whole_rows and is_indexed)
        in_place |= layout.block_format is not None
        flags.append(
            STAGED * (layout.swapped or not in_place)
            | SWAPPED * layout.swapped
            | IN_BLOCKS * (layout.block_format is not None)
            | WRITTEN * written[number]
            | INDEXED * is_indexed
        )
    return Geometry(shape, strides, tuple(flags), whole_rows, mask_stride)


def gaps(layout: Layout) -> tuple[int, int]:
    """Return `(period, run)`: the elements lie in the first `run` bytes of every `period` bytes.

    The result is (0, 0) if the layout has no such gaps.
    """
    run = layout.itemsize
    period = 0
    for axis in reversed(memory_order(layout)):
        stride = abs(layout.strides[axis])
        if stride == run and not period:
            run *= layout.shape[axis]
        else:
            period = math.gcd(period, stride)
    return (period, run) if period > run else (0, 0)
