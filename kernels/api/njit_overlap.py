"""Exact tests, for `@njit` code, of whether strided views of one shape share memory.

Two elements meet if a sum of strides, each taken a bounded number of times, falls in a range of bytes. The
search for such a sum takes the longest stride first, which leaves very few choices for ordinary views.
"""

from collections.abc import Sequence
from typing import Any

from numba import types

from ..backends.cpu.primitives import stack_words
from ..common.records import WORD
from ..compiler.intrinsics import I64, Builder, Compiled, Context, Value, emits, int64s, jitable

_ADDRESS, _ITEMSIZE, _STRIDES = range(3)  # the places in a view's outline


def outliner(kinds: Sequence[Any]) -> Compiled:
    """Return a compiled `outline(arrays)`, which gives each array's address, item size and strides."""
    ndim = kinds[0].ndim
    one = types.UniTuple(types.int64, _STRIDES + ndim)
    result = types.UniTuple(one, len(kinds))

    @emits(result, types.Tuple(kinds))
    def outline(context: Context, b: Builder, arrays: Value) -> Value:
        outlines = []
        for number, kind in enumerate(kinds):
            view = context.make_array(kind)(context, b, b.extract_value(arrays, number))
            strides = [b.extract_value(view.strides, axis) for axis in range(ndim)]
            outlines.append(context.make_tuple(b, one, [b.ptrtoint(view.data, I64), view.itemsize, *strides]))
        return context.make_tuple(b, result, outlines)

    return outline


def overlap_tests(ndim: int) -> tuple[Compiled, Compiled]:
    """Return compilable `meet(one, other, shape)` and `repeats(one, shape)`, for views that are not empty."""
    most = 2 * ndim + 1
    new_scratch = stack_words(5 * most)

    def add_term(scratch: int, count: int, stride: int, least: int, greatest: int) -> tuple[int, int]:
        """Let the sum take `stride` from `least` to `greatest` times.

        Return the new number of terms, and the least that this one adds. The terms are kept longest first.
        """
        strides = int64s(scratch)
        limits = int64s(scratch + most * WORD)
        lowest = min(stride * least, stride * greatest)
        if stride == 0 or least == greatest:
            return count, lowest
        place = 0
        while place < count and strides[place] > abs(stride):
            place += 1
        if place < count and strides[place] == abs(stride):
            limits[place] += greatest - least
            return count, lowest
        for later in range(count, place, -1):
            strides[later] = strides[later - 1]
            limits[later] = limits[later - 1]
        strides[place] = abs(stride)
        limits[place] = greatest - least
        return count + 1, lowest

    def can_reach(scratch: int, count: int, high: int, slack: int) -> bool:
        """Return whether the terms can add up to anything from `high - slack` to `high`."""
        strides = int64s(scratch)
        limits = int64s(scratch + most * WORD)
        reach = int64s(scratch + 2 * most * WORD)  # the most that this term and the later ones can add
        left = int64s(scratch + 3 * most * WORD)  # what the earlier terms have left of `high`
        taken = int64s(scratch + 4 * most * WORD)
        reach[count] = 0
        for term in range(count - 1, -1, -1):
            reach[term] = reach[term + 1] + strides[term] * limits[term]
        if high < 0 or high - slack > reach[0]:
            return False
        level = 0
        left[0] = high
        is_new = True
        while 0 <= level < count:
            taken[level] = min(limits[level], left[level] // strides[level]) if is_new else taken[level] - 1
            rest = left[level] - taken[level] * strides[level]
            is_new = taken[level] >= 0 and rest - slack <= reach[level + 1]
            left[level + 1] = rest
            level += 1 if is_new else -1
        return level == count

    add = jitable(add_term)
    search = jitable(can_reach)

    def meet(one: Any, other: Any, shape: Any) -> bool:
        scratch = new_scratch()
        count = 0
        high = other[_ADDRESS] + other[_ITEMSIZE] - 1 - one[_ADDRESS]
        for term in range(2 * ndim):
            axis = term // 2
            stride = -other[_STRIDES + axis] if term % 2 else one[_STRIDES + axis]
            count, lowest = add(scratch, count, stride, 0, shape[axis] - 1)
            high -= lowest
        return search(scratch, count, high, one[_ITEMSIZE] + other[_ITEMSIZE] - 2)

    def repeats(one: Any, shape: Any) -> bool:
        scratch = new_scratch()
        for first in range(ndim):  # the first axis along which two elements' indices differ
            if shape[first] == 1:
                continue
            count = 0
            high = one[_ITEMSIZE] - 1
            for axis in range(first, ndim):
                least = 1 if axis == first else 1 - shape[axis]
                count, lowest = add(scratch, count, one[_STRIDES + axis], least, shape[axis] - 1)
                high -= lowest
            if search(scratch, count, high, 2 * one[_ITEMSIZE] - 2):
                return True
        return False

    return jitable(meet), jitable(repeats)
