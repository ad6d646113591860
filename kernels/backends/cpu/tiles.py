"""Runs a loop over a tile of a tensor that is not flat.

Buffers whose rows are contiguous are used in place. The others are staged: copied to the thread's scratch
memory, which stays in the cache, and back again if they are written.
"""

import ctypes
import math
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...codegen.strides import byte_offset, flags_word
from ...common.records import WORD
from ...common.work import (
    BY_RANGES,
    IN_BLOCKS,
    INDEXED,
    MAX_OPERANDS,
    NDIM,
    SHAPE,
    STAGED,
    SWAPPED,
    WHOLE_ROWS,
    WRITTEN,
    Geometry,
    Launch,
    Operand,
    Task,
)
from ...compiler.intrinsics import (
    I8,
    I32,
    I64,
    Builder,
    Context,
    Value,
    emits,
    higher,
    int64s,
    jitable,
    pointer,
    quotient,
    record_view,
    scalar_loop,
)
from ...formats.blockwise import BLOCK_BITS
from .compiler import Native, compile_native
from .loop import call_loop
from .primitives import prefer_wide_vectors, prefetch, prefetch_run, stack_words
from .quantized import ChosenRange, block_boundary
from .row_loops import copy_rows

TILE = 1 << 16  # elements
# A strip is the tile of a tensor with a transposed operand. That operand is read in runs as long as the strip
# is high, and the others in runs as long as it is wide.
_STRIP_ROWS = 64
_STRIP_COLUMNS = 4096
_GATHERED = 1 << 12  # elements in a tile whose staged operands should stay in the nearest caches
_PADDING = 16  # These extra elements keep staged rows off the same cache sets.
_OPERAND_SCRATCH = 8 * _STRIP_ROWS * (_STRIP_COLUMNS + _PADDING) + 64  # A strip is the largest tile.
SCRATCH_BYTES = MAX_OPERANDS * _OPERAND_SCRATCH  # Only the part that is used becomes resident.
_BLOCK = 16  # the side of a square that is transposed in registers
# Scattered rows are prefetched 6 rows ahead. After 512 bytes of a row, the CPU's own prefetcher takes over.
_ROWS_AHEAD = 6
_PREFETCHED = 512
_SPLAT = 32  # bytes that one store fills with a value
_INT = types.int64


def tiling(geometry: Geometry, has_arrays: bool) -> tuple[int, int, int]:
    """Return the width of the tensor's rows, and the numbers of rows and columns in a tile."""
    size = _GATHERED if geometry.whole_rows and (geometry.is_indexed or has_arrays) else TILE
    if geometry.by_ranges and geometry.is_indexed:  # The size varies, so treat the tensor as one column.
        return 1, _GATHERED, 1
    if geometry.by_ranges:  # Treat the whole tensor as one row.
        return math.prod(geometry.shape), 1, _STRIP_ROWS * _STRIP_COLUMNS if geometry.transposes else size
    width = geometry.shape[-1]
    columns = min(width, _STRIP_COLUMNS if geometry.transposes else TILE)
    padded = columns if geometry.whole_rows else max(columns, 8 * _PADDING)
    rows = max(size // padded, _STRIP_ROWS if geometry.transposes else 1)
    return width, rows - rows % _BLOCK if rows > _BLOCK else rows, columns


def _for_each_itemsize(b: Builder, itemsize: Value, sizes: tuple[int, ...] = (1, 2, 4, 8)) -> Any:
    """Emit a branch for each item size, and yield its integer type while the builder is inside it."""
    for size in sizes:
        with b.if_then(b.icmp_signed("==", itemsize, I64(size))):
            yield ir.IntType(8 * size)


@emits(types.void, *[_INT] * 6, types.boolean)
def _copy_run(context: Context, b: Builder, *arguments: Value) -> None:
    source, source_step, target, target_step, count, itemsize, swap = arguments
    for word in _for_each_itemsize(b, itemsize):
        with cgutils.for_range(b, count) as loop:
            value = b.load(pointer(b, b.add(source, b.mul(loop.index, source_step)), word), align=1)
            value = b.select(swap, b.bswap(value), value) if word.width > 8 else value
            b.store(value, pointer(b, b.add(target, b.mul(loop.index, target_step)), word), align=1)


@emits(types.void, *[_INT] * 6)
def _broadcast(context: Context, b: Builder, *arguments: Value) -> None:
    """Fill consecutive rows of `pitch` bytes, each with one value. This may write past the last one's end."""
    source, source_step, target, pitch, rows, itemsize = arguments
    for word in _for_each_itemsize(b, itemsize):
        line = ir.VectorType(word, 8 * _SPLAT // word.width)
        with scalar_loop(b, rows) as row:
            value = b.load(pointer(b, b.add(source, b.mul(row, source_step)), word), align=1)
            first = b.insert_element(line(ir.Undefined), value, I32(0))
            splat = b.shuffle_vector(first, first, ir.VectorType(I32, line.count)(None))
            start = b.add(target, b.mul(row, pitch))
            b.store(splat, pointer(b, start, line), align=1)
            with cgutils.for_range_slice(b, I64(_SPLAT), pitch, I64(_SPLAT)) as (offset, _):
                b.store(splat, pointer(b, b.add(start, offset), line), align=1)


@emits(types.void, *[_INT] * 3)
def _repeat(context: Context, b: Builder, start: Value, period: Value, size: Value) -> None:
    """Repeat the first `period` bytes until there are `size`, by doubling what has been written."""
    done = cgutils.alloca_once_value(b, period)
    with scalar_loop(b, b.sub(I64(64), b.ctlz(b.udiv(b.sub(size, I64(1)), period), cgutils.false_bit))):
        written = b.load(done)
        count = b.sub(size, higher(b, written, b.sub(size, written)))
        cgutils.raw_memcpy(b, pointer(b, b.add(start, written), I8), pointer(b, start, I8), count, 1)
        b.store(b.add(written, count), done)


@emits(types.void, *[_INT] * 5)
def _transpose_block(context: Context, b: Builder, *arguments: Value) -> None:
    """Transpose a square in registers, by zipping the upper half of its rows with the lower four times."""
    source, source_pitch, target, target_pitch, itemsize = arguments
    half = _BLOCK // 2
    zips = [
        ir.VectorType(I32, _BLOCK)([start + lane // 2 + _BLOCK * (lane % 2) for lane in range(_BLOCK)])
        for start in (0, half)
    ]
    # Prefetch the next square, since no CPU predicts reads that are so short and so far apart.
    for k in range(_BLOCK, 2 * _BLOCK):
        prefetch(b, b.add(source, b.add(b.mul(source_pitch, I64(k)), I64(63))))
    for word in _for_each_itemsize(b, itemsize, (2, 4, 8)):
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
def _is_one_to_a_row(geometry: Any, operand: int) -> bool:
    """Return whether an operand is a read-only, staged one that has a single value for each row.

    Such an operand is broadcast over one row of scratch at a time, unless the rows are short.
    """
    at = flags_word(geometry, operand)
    return bool(not geometry[at + geometry[NDIM]] and geometry[at] & (STAGED | SWAPPED | WRITTEN) == STAGED)


@jitable
def _is_one_row(geometry: Any, operand: int) -> bool:
    """Return whether an operand is read-only, and has the same values in every row."""
    at = flags_word(geometry, operand)
    moves = geometry[at] & WRITTEN
    for axis in range(1, geometry[NDIM]):
        moves |= geometry[at + axis]
    return not moves


@jitable
def _stage(
    geometry: Any, operand: int, base: int, itemsize: int, tile: Any, scratch: int, pitch: int, back: bool
) -> None:
    """Copy a tile of one operand to scratch memory, or from it if `back` is true."""
    start, rows, columns, row_indices = tile
    ndim = geometry[NDIM]
    at = flags_word(geometry, operand)
    width = geometry[SHAPE + ndim - 1]
    step = geometry[at + ndim]
    flags = geometry[at]
    block_rows = block_columns = 0
    if _is_one_to_a_row(geometry, operand):
        together = rows if ndim == 2 and not flags & INDEXED else 1
        for row in range(0, rows if geometry[WHOLE_ROWS] else 0, together):
            first = base + byte_offset(geometry, operand, start + row * width, row_indices)
            _broadcast(first, geometry[at + 1], scratch + row * pitch, columns * itemsize, together, itemsize)
        return
    if _is_one_row(geometry, operand) and geometry[WHOLE_ROWS]:
        first = base + byte_offset(geometry, operand, start, 0)
        _copy_run(first, step, scratch, itemsize, columns, itemsize, flags & SWAPPED != 0)
        _repeat(scratch, columns * itemsize, rows * columns * itemsize)
        return
    is_matrix = ndim == 2 and itemsize > 1
    if is_matrix and columns == width and step == itemsize and flags & (SWAPPED | INDEXED) == INDEXED:
        indices = row_indices + quotient(start, width) * WORD
        copy_rows(base, geometry[at + 1], indices, rows, scratch, width * itemsize, back)
        return
    if is_matrix and geometry[at + 1] == itemsize and not flags & (SWAPPED | INDEXED):
        block_rows = rows & -_BLOCK
        block_columns = columns & -_BLOCK
        corner = base + byte_offset(geometry, operand, start, row_indices)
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
            source = base + byte_offset(geometry, operand, start + row * width + done, row_indices), step
            target = scratch + row * pitch + done * itemsize, itemsize
            if back:
                source, target = target, source
            _copy_run(
                source[0], source[1], target[0], target[1], columns - done, itemsize, flags & SWAPPED != 0
            )


@jitable
def _box(start: int, count: int, width: int) -> tuple[int, int]:
    """Return the numbers of rows and columns of the first rectangle in a range of elements."""
    column = start - quotient(start, width) * width
    return (1, min(width - column, count)) if column or count < width else (quotient(count, width), width)


def _build() -> Any:
    task_at, launch_at, operand_at, range_at = map(record_view, (Task, Launch, Operand, ChosenRange))
    new_words = stack_words(MAX_OPERANDS + ctypes.sizeof(ChosenRange) // WORD)

    def run_tile(
        task_row: int,
        launch_row: int,
        bases: int,
        operands: int,
        start: int,
        rows: int,
        columns: int,
        argument: int,
        scratch: int,
    ) -> None:
        task = task_at(task_row, 0)
        launch = launch_at(launch_row, 0)
        addresses = new_words()
        prefer_wide_vectors()
        spread_from = int64s(new_words())
        geometry = int64s(launch.geometry)
        width = geometry[SHAPE + geometry[NDIM] - 1]
        is_chosen_range = geometry[BY_RANGES] != 0 and task.row_indices != 0
        if is_chosen_range:
            chosen = range_at(addresses + launch.operand_count * WORD, 0)
            row_size = 1
            for axis in range(1, geometry[NDIM]):
                row_size *= geometry[SHAPE + axis]
            # A block is encoded as a whole, so it belongs to the tile that has its first chosen element.
            end = block_boundary(start + rows, task.size, task.row_indices, row_size)
            start = block_boundary(start, task.size, task.row_indices, row_size)
            rows = 1
            columns = end - start
            chosen.indices = task.row_indices
            chosen.row_size = row_size
            chosen.table_size = geometry[SHAPE] * row_size
            chosen.start = start
            if not columns:
                return
        pitch = width if geometry[BY_RANGES] else columns if geometry[WHOLE_ROWS] else columns + _PADDING
        runs, length = (1, rows * columns) if geometry[WHOLE_ROWS] else (rows, columns)
        for phase in range(2):  # Staging in and out share a loop, so that `_stage` is compiled once.
            wanted = STAGED | WRITTEN if phase else STAGED
            for k in range(launch.operand_count):
                itemsize = operand_at(operands, k).itemsize
                done = 0
                while geometry[flags_word(geometry, k)] & wanted == wanted and done < rows * columns:
                    high, wide = (
                        _box(start + done, columns - done, width) if geometry[BY_RANGES] else (rows, columns)
                    )
                    tile = (start + done, high, wide, task.row_indices)
                    staging = scratch + k * _OPERAND_SCRATCH + done * itemsize
                    _stage(
                        geometry, k, int64s(bases)[k], itemsize, tile, staging, pitch * itemsize, phase == 1
                    )
                    done += high * wide
            if phase:  # The second phase only copies back.
                continue
            for run in range(runs):
                position = start + run * launch.width
                skipped = 0 if is_chosen_range else position  # That loop finds its own blocks and noise.
                for k in range(launch.operand_count):
                    if _is_one_to_a_row(geometry, k) and not geometry[WHOLE_ROWS]:
                        place = scratch + k * _OPERAND_SCRATCH
                        source = int64s(bases)[k] + byte_offset(geometry, k, position, task.row_indices)
                        if not run or source != spread_from[k]:
                            itemsize = operand_at(operands, k).itemsize
                            _broadcast(source, 0, place, length * itemsize, 1, itemsize)
                        spread_from[k] = source
                    elif geometry[flags_word(geometry, k)] & IN_BLOCKS:
                        place = (
                            int64s(bases)[k] + (skipped >> BLOCK_BITS) * operand_at(operands, k).block_bytes
                        )
                    elif geometry[flags_word(geometry, k)] & STAGED:
                        place = (
                            scratch + k * _OPERAND_SCRATCH + run * pitch * operand_at(operands, k).itemsize
                        )
                    else:
                        place = int64s(bases)[k] + byte_offset(geometry, k, position, task.row_indices)
                    int64s(addresses)[k] = place
                    if geometry[flags_word(geometry, k)] & INDEXED and run + _ROWS_AHEAD < runs:
                        ahead = byte_offset(
                            geometry, k, position + _ROWS_AHEAD * launch.width, task.row_indices
                        )
                        prefetch_run(
                            int64s(bases)[k] + ahead,
                            min(length * operand_at(operands, k).itemsize, _PREFETCHED),
                        )
                if not is_chosen_range:  # This is the mask, as in `_run_chunk`.
                    int64s(addresses)[launch.operand_count] = task.row_indices + position
                call_loop(launch.kernel, addresses, length, argument, task.noise_key + skipped)

    return run_tile


@cache
def tile_runner() -> Native:
    return compile_native(_build, types.void(*[_INT] * 9), "tile")
