"""Exact tests, for `@njit` code, of whether strided views of one shape share memory.

Two elements meet if a sum of strides, each taken a bounded number of times, falls in a range of bytes. The
search for such a sum takes the longest stride first, which leaves very few choices for ordinary views.

These are routines, since Numba would take as long to compile them as all the rest of a step.
"""

from typing import cast

from ..common.records import WORD, Pointer, Record, record
from ..compiler.intrinsics import Builder, Value
from ..compiler.routines import primitive, routine

FINE, SHAPES_DIFFER, SHARED, BROADCAST = range(4)
_ADDRESS, _ITEMSIZE, _IS_WRITTEN, _STRIDES = range(4)  # the words of a view's outline


@record
class Term(Record):
    """One stride of a sum, and the search's state at that stride."""

    stride: int
    limit: int  # how often the sum may take the stride
    reach: int  # the most that this term and the later ones can add
    left: int  # what the earlier terms have left of the target
    taken: int


@primitive
def _quotient(b: Builder, dividend: Value, divisor: Value) -> Value:
    """Divide without `//`, whose check for 0 needs a symbol that a caller's cached code would not find."""
    return b.udiv(dividend, divisor)


@routine
def _add_term(terms: Pointer[Term], count: int, stride: int, limit: int) -> int:
    """Let the sum take `stride` up to `limit` times, and return the number of terms. The longest is first."""
    stride = max(stride, -stride)
    if stride == 0 or limit == 0:
        return count
    for term in range(count):
        if terms[term].stride == stride:
            terms[term].limit += limit
            return count
    place = count
    while place > 0 and terms[place - 1].stride < stride:
        terms[place].stride = terms[place - 1].stride
        terms[place].limit = terms[place - 1].limit
        place -= 1
    terms[place].stride = stride
    terms[place].limit = limit
    return count + 1


@routine
def _can_reach(terms: Pointer[Term], count: int, high: int, slack: int) -> bool:
    """Return whether the terms can add up to anything from `high - slack` to `high`."""
    terms[count].reach = 0
    level = count
    while level > 0:
        level -= 1
        terms[level].reach = terms[level + 1].reach + terms[level].stride * terms[level].limit
    if high < 0 or high - slack > terms[0].reach:
        return False
    terms[0].left = high
    is_new = True
    while level >= 0 and level < count:
        term = terms[level]
        term.taken = min(term.limit, _quotient(term.left, term.stride)) if is_new else term.taken - 1
        rest = term.left - term.taken * term.stride
        is_new = term.taken >= 0 and rest - slack <= terms[level + 1].reach
        terms[level + 1].left = rest
        level += 1 if is_new else -1
    return level == count


@routine
def _meet(
    terms: Pointer[Term], one: Pointer[int], other: Pointer[int], shape: Pointer[int], ndim: int
) -> bool:
    slack = one[_ITEMSIZE] + other[_ITEMSIZE] - 2
    high = other[_ADDRESS] + other[_ITEMSIZE] - 1 - one[_ADDRESS]
    low = high - slack
    for axis in range(ndim):
        last = shape[axis] - 1
        high += (max(other[_STRIDES + axis], 0) - min(one[_STRIDES + axis], 0)) * last
        low += (min(other[_STRIDES + axis], 0) - max(one[_STRIDES + axis], 0)) * last
    if high < 0 or low > 0:  # One view ends before the other starts.
        return False
    count = 0
    for axis in range(ndim):
        count = _add_term(terms, count, one[_STRIDES + axis], shape[axis] - 1)
        count = _add_term(terms, count, other[_STRIDES + axis], shape[axis] - 1)
    return _can_reach(terms, count, high, slack)


@routine
def _repeats(terms: Pointer[Term], one: Pointer[int], shape: Pointer[int], ndim: int) -> bool:
    for first in range(ndim):  # the first axis along which two elements' indices differ
        if shape[first] == 1:
            continue
        count = 0
        high = one[_ITEMSIZE] - 1
        for axis in range(first, ndim):
            stride = one[_STRIDES + axis]
            last = shape[axis] - 1
            least = 1 if axis == first else -last
            count = _add_term(terms, count, stride, last - least)
            high -= min(stride * least, stride * last)
        if _can_reach(terms, count, high, 2 * one[_ITEMSIZE] - 2):
            return True
    return False


@routine
def problem_among(outlines: int, views: int, shape: Pointer[int], ndim: int, terms: Pointer[Term]) -> int:
    """Return `SHARED`, `BROADCAST` or `FINE` for views that are not empty.

    The views' outlines follow one another from the address `outlines`. `terms` has room for `2 * ndim + 1`.
    """
    size = (_STRIDES + ndim) * WORD
    for number in range(views):
        one = cast(Pointer[int], outlines + number * size)
        if one[_IS_WRITTEN] and _repeats(terms, one, shape, ndim):
            return BROADCAST
        for earlier in range(number):
            if _meet(terms, one, cast(Pointer[int], outlines + earlier * size), shape, ndim):
                return SHARED
    return FINE
