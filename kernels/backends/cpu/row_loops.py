"""Loops that move chosen rows of a table, however narrow, without a call for each row."""

from functools import cache

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...compiler.intrinsics import I8, I32, I64, Builder, Context, Value, emits, pointer, scalar_loop
from ...formats.dtypes import ITEMSIZE
from ...formats.floats import STORAGE, Formats
from .compiler import compile_native
from .primitives import prefetch

_INT = types.int64
_MOVE = types.void(*[_INT] * 6)
_WIDEST = 32  # bytes in one move
_ROWS_AHEAD = 8


def _index_at(b: Builder, indices: Value, number: Value) -> Value:
    return b.load(b.gep(pointer(b, indices, I64), [number]))


@emits(types.void, *[_INT] * 6, types.boolean)
def copy_rows(context: Context, b: Builder, *arguments: Value) -> None:
    """Copy the rows `indices` of a table to consecutive memory at `packed`, or from there if `back`."""
    table, stride, indices, count, packed, row_bytes, back = arguments

    def row_at(number: Value) -> Value:
        return b.add(table, b.mul(_index_at(b, indices, number), stride))

    def move(number: Value, offset: Value, size: int) -> None:
        kind = ir.IntType(8 * size) if size <= 8 else ir.VectorType(I64, size // 8)
        ends = [b.add(start, offset) for start in (row_at(number), b.add(packed, b.mul(number, row_bytes)))]
        value = b.load(pointer(b, b.select(back, *ends[::-1]), kind), align=1)
        b.store(value, pointer(b, b.select(back, *ends), kind), align=1)

    # A row of at least `size` bytes and under twice that is two moves, which may overlap.
    for size in (2, 4, 8, 16, _WIDEST):
        with (
            b.if_then(b.icmp_unsigned("<", b.sub(row_bytes, I64(size)), I64(size))),
            scalar_loop(b, count) as number,
        ):
            move(number, I64(0), size)
            with b.if_then(b.icmp_unsigned("!=", row_bytes, I64(size))):
                move(number, b.sub(row_bytes, I64(size)), size)
    with b.if_then(b.icmp_unsigned(">=", row_bytes, I64(2 * _WIDEST))), scalar_loop(b, count) as number:
        later = b.add(number, I64(_ROWS_AHEAD))
        last = b.sub(row_bytes, I64(_WIDEST))
        ahead = row_at(b.select(b.icmp_signed("<", later, count), later, number))
        with scalar_loop(b, b.udiv(b.sub(row_bytes, I64(1)), I64(_WIDEST))) as piece:
            prefetch(b, b.add(ahead, offset := b.mul(piece, I64(_WIDEST))))
            move(number, offset, _WIDEST)
        prefetch(b, b.add(ahead, b.sub(row_bytes, I64(1))))
        move(number, last, _WIDEST)


@cache
def gatherer() -> int:
    """Return the address of a loop that copies chosen rows of a table to consecutive memory."""

    def gather(table: int, stride: int, indices: int, count: int, packed: int, row_bytes: int) -> None:
        copy_rows(table, stride, indices, count, packed, row_bytes, False)

    return compile_native(lambda: gather, _MOVE, "gather").address


@cache
def row_adder(source: str, target: str) -> int:
    """Return the address of a loop that adds consecutive rows of `source` values to a table's rows."""

    @emits(types.void, *[_INT] * 6)
    def emit(context: Context, b: Builder, *arguments: Value) -> None:
        table, stride, indices, count, values, width = arguments
        formats = Formats(context, b)
        real = STORAGE[target]
        with scalar_loop(b, count) as number:
            row = b.add(table, b.mul(_index_at(b, indices, number), stride))
            source_row = b.add(values, b.mul(b.mul(number, width), I64(ITEMSIZE[source])))
            with cgutils.for_range(b, width) as column:
                stored = b.load(b.gep(pointer(b, source_row, STORAGE[source]), [column.index]), align=1)
                place = b.gep(pointer(b, row, real), [column.index])
                b.store(b.fadd(b.load(place), formats.convert(formats.widen(stored, source), real)), place)

    def add_rows(table: int, stride: int, indices: int, count: int, values: int, width: int) -> None:
        emit(table, stride, indices, count, values, width)

    return compile_native(lambda: add_rows, _MOVE, "add rows", source, target).address


@cache
def mask_spreader(width: int) -> int:
    """Return the address of a loop that writes `width` bytes for each row: -1 if it is true, else 0."""

    @emits(types.void, *[_INT] * 3)
    def emit(context: Context, b: Builder, mask: Value, count: Value, spread: Value) -> None:
        whole = b.and_(count, I64(-16))
        for first, end, rows in ((I64(0), whole, 16), (whole, count, 1)):
            kind = ir.VectorType(I8, rows)
            places = [place // width for place in range(rows * width)]
            with cgutils.for_range_slice(b, first, end, I64(rows)) as (row, _):
                mask_bytes = b.load(pointer(b, b.add(mask, row), kind), align=1)
                mask_bytes = b.sext(b.icmp_unsigned("!=", mask_bytes, kind(None)), kind)
                mask_bytes = b.shuffle_vector(mask_bytes, mask_bytes, ir.VectorType(I32, len(places))(places))
                b.store(
                    mask_bytes, pointer(b, b.add(spread, b.mul(row, I64(width))), mask_bytes.type), align=1
                )

    def spread_mask(mask: int, stride: int, indices: int, count: int, spread: int, row_bytes: int) -> None:
        emit(mask, count, spread)

    return compile_native(lambda: spread_mask, _MOVE, "spread mask", width).address
