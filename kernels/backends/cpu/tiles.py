"""Runs a loop over a tile of a tensor that is not flat.

Buffers whose rows are contiguous are used in place. The others are staged: copied to the thread's scratch
memory, which stays in the cache, and back again if they are written.
"""

from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...codegen.definition import MAX_SLOTS
from ...codegen.intrinsics import I32, I64, Builder, Context, Value, emits, int64s, jitable, pointer
from ...common.tables import COUNT, FIRST_STREAM, KERNEL, NOISE_KEY, ROWS, START, STREAM_COUNT
from ...plan.geometry import (
    INDEXED,
    NDIM,
    SHAPE,
    STAGED,
    SWAPPED,
    WHOLE_ROWS,
    WRITTEN,
    Geometry,
    byte_offset,
    flags_cell,
)
from .loop import call_loop
from .native import Native, caller, compile_native
from .primitives import prefetch, stack_cells

MAX_STREAMS = MAX_SLOTS + 3
TILE = 1 << 16  # elements
# A transposed buffer is read in runs as long as a strip is high; the others, as long as it is wide.
_STRIP_ROWS, _STRIP_COLUMNS = 64, 4096
_PADDING = 16  # Keeps staged rows off the same cache sets.
_STREAM_SCRATCH = 8 * _STRIP_ROWS * (_STRIP_COLUMNS + _PADDING) + 64  # A strip is the largest tile.
SCRATCH_BYTES = MAX_STREAMS * _STREAM_SCRATCH  # Only the part that is used becomes resident.
_BLOCK = 16
_INT = types.int64

RUN_TILE = types.void(*[_INT] * 6)
call_run_tile = caller(RUN_TILE)
_stream_cells = stack_cells(MAX_STREAMS)


def tiling(geometry: Geometry) -> tuple[int, int, int]:
    width = geometry.shape[-1]
    columns = min(width, _STRIP_COLUMNS if geometry.transposes else TILE)
    padded = columns if geometry.whole_rows else max(columns, 8 * _PADDING)
    rows = max(TILE // padded, _STRIP_ROWS if geometry.transposes else 1)
    return width, rows - rows % _BLOCK if rows > _BLOCK else rows, columns


def _for_each_itemsize(b: Builder, itemsize: Value) -> Any:
    """Yields each integer type while the builder is in the branch for its size."""
    for size in (2, 4, 8):
        with b.if_then(b.icmp_signed("==", itemsize, I64(size))):
            yield ir.IntType(8 * size)


@emits(types.void, *[_INT] * 6, types.boolean)
def _copy_run(context: Context, b: Builder, *arguments: Value) -> None:
    source, source_step, target, target_step, count, itemsize, swap = arguments
    for word in _for_each_itemsize(b, itemsize):
        with cgutils.for_range(b, count) as loop:
            value = b.load(pointer(b, b.add(source, b.mul(loop.index, source_step)), word), align=1)
            value = b.select(swap, b.bswap(value), value)
            b.store(value, pointer(b, b.add(target, b.mul(loop.index, target_step)), word), align=1)


@emits(types.void, *[_INT] * 5)
def _transpose_block(context: Context, b: Builder, *arguments: Value) -> None:
    """A square in registers. Zipping the upper half of the rows with the lower, four times, transposes it."""
    source, source_pitch, target, target_pitch, itemsize = arguments
    half = _BLOCK // 2
    zips = [
        ir.VectorType(I32, _BLOCK)([start + lane // 2 + _BLOCK * (lane % 2) for lane in range(_BLOCK)])
        for start in (0, half)
    ]
    for k in range(_BLOCK, 2 * _BLOCK):  # The next square: no CPU foresees such short runs, so far apart.
        prefetch(b, b.add(source, b.add(b.mul(source_pitch, I64(k)), I64(63))))
    for word in _for_each_itemsize(b, itemsize):
        line = ir.VectorType(word, _BLOCK)
        rows = [
            b.load(pointer(b, b.add(source, b.mul(source_pitch, I64(k))), line), align=1)
            for k in range(_BLOCK)
        ]
        for _ in range(_BLOCK.bit_length() - 1):
            rows = [b.shuffle_vector(rows[k], rows[half + k], mask) for k in range(half) for mask in zips]
        for k, row in enumerate(rows):
            b.store(row, pointer(b, b.add(target, b.mul(target_pitch, I64(k))), line), align=1)


@jitable
def _stage(
    record: Any, stream: int, base: int, itemsize: int, piece: Any, scratch: int, pitch: int, back: bool
) -> None:
    """Copy a tile of one buffer to scratch memory, or `back`."""
    start, rows, columns = piece[START], piece[ROWS], piece[COUNT]
    ndim, at = record[NDIM], flags_cell(record, stream)
    width, step, flags = record[SHAPE + ndim - 1], record[at + ndim], record[at]
    block_rows = block_columns = 0
    if ndim == 2 and record[at + 1] == itemsize and not flags & (SWAPPED | INDEXED):
        block_rows, block_columns = rows & -_BLOCK, columns & -_BLOCK
        corner = base + byte_offset(record, stream, start)
        for column in range(0, block_columns, _BLOCK):
            for row in range(0, block_rows, _BLOCK):
                source = corner + row * itemsize + column * step, step
                target = scratch + row * pitch + column * itemsize, pitch
                if back:
                    source, target = target, source
                _transpose_block(source[0], source[1], target[0], target[1], itemsize)
    for row in range(rows):
        done = block_columns if row < block_rows else 0
        if done < columns:
            source = base + byte_offset(record, stream, start + row * width + done), step
            target = scratch + row * pitch + done * itemsize, itemsize
            if back:
                source, target = target, source
            _copy_run(
                source[0], source[1], target[0], target[1], columns - done, itemsize, flags & SWAPPED != 0
            )


def _run_tile(
    tensor_row: int, piece_row: int, record_row: int, address_list: int, argument: int, scratch: int
) -> None:
    tensor, piece, record = int64s(tensor_row), int64s(piece_row), int64s(record_row)
    addresses, streams = int64s(address_list), _stream_cells()
    width, whole = record[SHAPE + record[NDIM] - 1], record[WHOLE_ROWS]
    pitch = piece[COUNT] if whole else piece[COUNT] + _PADDING
    runs, length = (1, piece[ROWS] * piece[COUNT]) if whole else (piece[ROWS], piece[COUNT])
    for phase in range(2):  # A loop, so that staging is compiled once and not twice.
        wanted = STAGED | WRITTEN if phase else STAGED
        for stream in range(tensor[STREAM_COUNT]):
            if record[flags_cell(record, stream)] & wanted == wanted:
                base, itemsize = (
                    addresses[tensor[FIRST_STREAM + 2 * stream]],
                    tensor[FIRST_STREAM + 2 * stream + 1],
                )
                own = scratch + stream * _STREAM_SCRATCH
                _stage(record, stream, base, itemsize, piece, own, pitch * itemsize, phase == 1)
        for run in range(0 if phase else runs):
            position = piece[START] + run * width
            for stream in range(tensor[STREAM_COUNT]):
                base, itemsize = (
                    addresses[tensor[FIRST_STREAM + 2 * stream]],
                    tensor[FIRST_STREAM + 2 * stream + 1],
                )
                if record[flags_cell(record, stream)] & STAGED:
                    int64s(streams)[stream] = scratch + stream * _STREAM_SCRATCH + run * pitch * itemsize
                else:
                    int64s(streams)[stream] = base + byte_offset(record, stream, position)
            call_loop(tensor[KERNEL], streams, length, argument, tensor[NOISE_KEY] + position)


@cache
def tile_runner() -> Native:
    return compile_native(lambda: _run_tile, RUN_TILE, "tile")
