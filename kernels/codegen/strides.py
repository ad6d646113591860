"""Locate an element of a tensor that is not flat, from the words of its geometry."""

from typing import Any

from ..common.work import INDEXED, NDIM, SHAPE
from ..compiler.intrinsics import int64s, jitable, quotient


@jitable
def flags_word(geometry: Any, operand: int) -> int:
    """Return the index of an operand's flags in `geometry`. Its strides follow them."""
    ndim: int = geometry[NDIM]
    return SHAPE + ndim + operand * (ndim + 1)


@jitable
def byte_offset(geometry: Any, operand: int, position: int, row_indices: int) -> int:
    """Return the offset in bytes from an operand's address to the element that is visited at `position`."""
    flags = flags_word(geometry, operand)
    offset = 0
    axis = geometry[NDIM] - 1
    while axis > 0:
        size = geometry[SHAPE + axis]
        outer = quotient(position, size)
        offset += (position - outer * size) * geometry[flags + 1 + axis]
        position = outer
        axis = axis - 1
    if row_indices and geometry[flags] & INDEXED:
        position = int64s(row_indices)[position]
    total: int = offset + position * geometry[flags + 1]
    return total
