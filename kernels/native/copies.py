"""Routines that move memory on the CPU. They call Numba's conversion loops by address."""

from ctypes import sizeof
from typing import cast

from llvmlite import ir
from numba.core import cgutils

from ..common.records import WORD, Pointer, Record, record
from ..compiler.intrinsics import I64, Builder, Value, pointer
from ..compiler.routines import call_numba, primitive, routine
from .overlap import Span, sort_spans

SKIP, ZEROS = 0, 1  # in place of a tensor's address: leave its range alone, or fill it with zeros
_BYTE = ir.IntType(8)


@record
class Range(Record):
    """The elements of one flat tensor that `copy_ranges` copies."""

    itemsize: int
    divider: int  # the address of the loop that converts and divides them, or 0 for a plain copy
    start: int
    stop: int


@primitive
def _move_bytes(b: Builder, target: Value, source: Value, count: Value) -> Value:
    cgutils.raw_memmove(b, pointer(b, target, _BYTE), pointer(b, source, _BYTE), count, 1)
    return I64(0)


@primitive
def _zero_bytes(b: Builder, target: Value, count: Value) -> Value:
    cgutils.memset(b, pointer(b, target, _BYTE), count, 0)
    return I64(0)


@routine
def copy_ranges(
    addresses: Pointer[int],
    ranges: Pointer[Range],
    count: int,
    skipped: int,
    run: int,
    length: int,
    itemsize: int,
    divisor: float,
    inwards: int,
) -> None:
    """Copy ranges of `count` tensors into the contiguous buffer at `run` if `inwards`, or else out of it.

    The ranges are laid end to end. The first `skipped` elements are left out, and the next `length` copied.
    """
    for number in range(count):
        own, address = ranges[number], addresses[number]
        start = min(own.start + skipped, own.stop)
        size, skipped = min(own.stop - start, length), skipped - (start - own.start)
        place = address + start * own.itemsize
        if address == ZEROS:
            _zero_bytes(run, size * itemsize)
        elif address != SKIP and own.divider:
            call_numba(own.divider, place, run, size, divisor)
        elif address != SKIP:
            _move_bytes(run if inwards else place, place if inwards else run, size * itemsize)
        run, length = run + size * itemsize, length - size


@routine
def sum_rows(
    indices: Pointer[int],
    count: int,
    height: int,
    width: int,
    values: int,
    value_bytes: int,
    copy: int,
    add: int,
    sums: int,
    sum_bytes: int,
) -> int:
    """Add up the rows of `values` that share an index into `sums`, and return the number of distinct indices.

    The distinct indices replace `indices`, in sorted order. The result is -1 if an index is out of range.
    `indices` must be followed by room for `2 * count` spans, which the sort uses.
    """
    spans, distinct = cast(Pointer[Span], indices + count * WORD), 0
    for position in range(count):
        if not 0 <= indices[position] < height:
            return -1
        spans[position].low, spans[position].high = indices[position], position
    spans = sort_spans(spans, cast(Pointer[Span], spans + count * sizeof(Span)), count)
    for number in range(count):
        is_first = not number or spans[number].low != spans[number - 1].low
        distinct += is_first
        indices[distinct - 1] = spans[number].low
        call_numba(
            copy if is_first else add,
            values + spans[number].high * value_bytes,
            sums + (distinct - 1) * sum_bytes,
            width,
            1.0,
        )
    return distinct


@routine
def fill_row(fill: int, options: int, constants: int, step: float, precision: int, carried: int) -> None:
    """Compute one row of constants from a row of options, by calling the compiled function at `fill`."""
    call_numba(fill, options, constants, step, step, precision, 1.0, carried, 0, 0)
