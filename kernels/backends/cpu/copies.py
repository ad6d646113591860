"""Moves ranges of many flat tensors into and out of one run of memory, in one compiled call."""

from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from ...codegen.formats import STORAGE, Formats
from ...codegen.intrinsics import I64, Builder, Context, Value, emits, pointer
from ...codegen.routines import entry, primitive, routine
from ...common.records import Pointer, Record, address_of, numpy_record, record
from .native import compile_native
from .primitives import call_numba

SKIP, ZEROS = 0, 1  # in place of an address
_BYTE = ir.IntType(8)


@record
class _Range(Record):
    itemsize: int
    divider: int  # the loop that converts and divides it, or 0 for a plain copy
    start: int
    stop: int


RANGE = numpy_record(_Range)


@primitive
def _move_bytes(b: Builder, target: Value, source: Value, count: Value) -> Value:
    cgutils.raw_memmove(b, pointer(b, target, _BYTE), pointer(b, source, _BYTE), count, 1)
    return I64(0)


@primitive
def _zero_bytes(b: Builder, target: Value, count: Value) -> Value:
    cgutils.memset(b, pointer(b, target, _BYTE), count, 0)
    return I64(0)


@cache
def converter(source: str, target: str, adds: bool = False) -> int:
    """The loop `(origin, run, count, divisor)` that writes `source` values as `target` ones, each divided.

    One that `adds` puts them on top of what is there, and does not divide.
    """

    @emits(types.void, types.int64, types.int64, types.int64, types.float64)
    def emit(context: Context, b: Builder, origin: Value, run: Value, count: Value, divisor: Value) -> None:
        formats, real = Formats(context, b), STORAGE[target]
        with cgutils.for_range(b, count) as loop:
            stored = b.load(b.gep(pointer(b, origin, STORAGE[source]), [loop.index]), align=1)
            value, place = (
                formats.convert(formats.widen(stored, source), real),
                b.gep(pointer(b, run, real), [loop.index]),
            )
            b.store(
                b.fadd(b.load(place), value) if adds else b.fdiv(value, formats.convert(divisor, real)), place
            )

    def convert(origin: int, run: int, count: int, divisor: float) -> None:
        emit(origin, run, count, divisor)

    signature = types.void(*[types.int64] * 3, types.float64)
    return compile_native(lambda: convert, signature, "convert", source, target, adds).address


@routine
def _copy(
    addresses: Pointer[int],
    ranges: Pointer[_Range],
    count: int,
    skipped: int,
    run: int,
    length: int,
    itemsize: int,
    divisor: float,
    inwards: int,
) -> None:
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


def copy_ranges(
    addresses: NDArray[Any],
    ranges: NDArray[Any],
    skipped: int,
    run: NDArray[Any],
    inwards: bool,
    divisor: float = 1.0,
) -> None:
    """Laid end to end, the `ranges` of the tensors at `addresses`, from element number `skipped`
    on, go into `run` or come out of it."""
    entry(_copy)(
        address_of(addresses),
        address_of(ranges),
        len(ranges),
        skipped,
        address_of(run),
        len(run),
        run.itemsize,
        divisor,
        inwards,
    )


@routine
def convert_run(loop: int, origin: int, run: int, count: int) -> None:
    call_numba(loop, origin, run, count, 1.0)
