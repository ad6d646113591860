"""Routines that sort the row indices of a sparse gradient, and find those that repeat."""

from ctypes import sizeof
from typing import cast

from ..common.records import WORD, Pointer
from ..compiler.intrinsics import Builder, Value
from ..compiler.routines import call_numba, primitive, routine
from .overlap import Span, sort_spans

OUT_OF_RANGE = -1
ALREADY_SORTED = -2
SCRATCH_PER_INDEX = 2 * sizeof(Span) // WORD  # words


@primitive
def _count_ones(b: Builder, bits: Value) -> Value:
    return b.ctpop(bits)


@routine
def _rank_by_sorting(indices: Pointer[int], count: int, distinct: Pointer[int], scratch: int) -> int:
    spans = cast(Pointer[Span], scratch)
    found = 0
    for position in range(count):
        spans[position].low = indices[position]
        spans[position].high = position
    spans = sort_spans(spans, cast(Pointer[Span], scratch + count * sizeof(Span)), count)
    for number in range(count):
        found += not number or spans[number].low != spans[number - 1].low
        distinct[found - 1] = spans[number].low
        indices[spans[number].high] = found - 1
    return found


@routine
def _rank_by_marking(
    indices: Pointer[int], count: int, distinct: Pointer[int], scratch: int, words: int
) -> int:
    """Set a bit for each row. A row's rank is then the number of bits before its own."""
    marks = cast(Pointer[int], scratch)
    before = cast(Pointer[int], scratch + words * WORD)
    found = 0
    for number in range(words):
        marks[number] = 0
    for position in range(count):
        marks[indices[position] >> 6] |= 1 << (indices[position] & 63)
    for number in range(words):
        before[number] = found
        found += _count_ones(marks[number])
    for position in range(count):
        index = indices[position]
        rank = before[index >> 6] + _count_ones(marks[index >> 6] & (1 << (index & 63)) - 1)
        distinct[rank] = index
        indices[position] = rank
    return found


@routine
def rank_rows(indices: Pointer[int], count: int, height: int, distinct: Pointer[int], scratch: int) -> int:
    """Write the distinct indices, in order, and replace each index by its place among them.

    Return how many there are, or OUT_OF_RANGE, or ALREADY_SORTED if nothing needs doing.
    """
    last = -1
    is_sorted = True
    for position in range(count):
        index = indices[position]
        if not 0 <= index < height:
            return OUT_OF_RANGE
        is_sorted = is_sorted & (index > last)
        last = index
    if is_sorted:
        return ALREADY_SORTED
    words = (height >> 6) + 1
    if 2 * words <= SCRATCH_PER_INDEX * count:
        return _rank_by_marking(indices, count, distinct, scratch, words)
    return _rank_by_sorting(indices, count, distinct, scratch)


@routine
def move_rows(loop: int, table: int, stride: int, indices: int, count: int, packed: int, width: int) -> None:
    """Call one of the loops in `backends/cpu/row_loops.py`."""
    call_numba(loop, table, stride, indices, count, packed, width)
