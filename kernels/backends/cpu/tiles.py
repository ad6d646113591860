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
    I32,
    I64,
    Builder,
    Context,
    Value,
    emits,
    int64s,
    jitable,
    pointer,
    quotient,
    record_view,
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
_STRIP_ROWS, _STRIP_COLUMNS = 64, 4096
_GATHERED = 1 << 12  # elements in a tile of chosen rows, all of whose operands are staged
_PADDING = 16  # These extra elements keep staged rows off the same cache sets.
_OPERAND_SCRATCH = 8 * _STRIP_ROWS * (_STRIP_COLUMNS + _PADDING) + 64  # A strip is the largest tile.
SCRATCH_BYTES = MAX_OPERANDS * _OPERAND_SCRATCH  # Only the part that is used becomes resident.
_BLOCK = 16  # the side of a square that is transposed in registers
# Scattered rows are prefetched 6 rows ahead. After 512 bytes of a row, the CPU's own prefetcher takes over.
_ROWS_AHEAD, _PREFETCHED = 6, 512
_INT = types.int64


def tiling(geometry: Geometry) -> tuple[int, int, int]:
    """Return the width of the tensor's rows, and the numbers of rows and columns in a tile."""
    if geometry.by_ranges and geometry.is_indexed:  # The size varies, so treat the tensor as one column.
        return 1, _GATHERED, 1
    if geometry.by_ranges:  # Treat the whole tensor as one row.
        return math.prod(geometry.shape), 1, _STRIP_ROWS * _STRIP_COLUMNS if geometry.transposes else TILE
    width = geometry.shape[-1]
    columns = min(width, _STRIP_COLUMNS if geometry.transposes else TILE)
    padded = columns if geometry.whole_rows else max(columns, 8 * _PADDING)
    is_gathered = geometry.whole_rows and geometry.is_indexed
    rows = max((_GATHERED if is_gathered else TILE) // padded, _STRIP_ROWS if geometry.transposes else 1)
    return width, rows - rows % _BLOCK if rows > _BLOCK else rows, columns


def _for_each_itemsize(b: Builder, itemsize: Value) -> Any:
    """Emit a branch for each item size, and yield its integer type while the builder is inside it."""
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


@emits(types.void, *[_INT] * 4)
def _broadcast(
    context: Context, b: Builder, source: Value, target: Value, count: Value, itemsize: Value
) -> None:
    for word in _for_each_itemsize(b, itemsize):
        value = b.load(pointer(b, source, word), align=1)
        with cgutils.for_range(b, count) as loop:
            b.store(value, b.gep(pointer(b, target, word), [loop.index]), align=1)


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
def _is_one_to_a_row(geometry: Any, operand: int) -> bool:
    """Return whether an operand is a read-only, staged one that has a single value for each row.

    Such an operand is broadcast over one row of scratch at a time, unless the rows are short.
    """
    at = flags_word(geometry, operand)
    return bool(not geometry[at + geometry[NDIM]] and geometry[at] & (STAGED | SWAPPED | WRITTEN) == STAGED)


@jitable
def _stage(
    geometry: Any, operand: int, base: int, itemsize: int, tile: Any, scratch: int, pitch: int, back: bool
) -> None:
    """Copy a tile of one operand to scratch memory, or from it if `back` is true."""
    start, rows, columns, row_indices = tile
    ndim, at = geometry[NDIM], flags_word(geometry, operand)
    width, step, flags = geometry[SHAPE + ndim - 1], geometry[at + ndim], geometry[at]
    block_rows = block_columns = 0
    if _is_one_to_a_row(geometry, operand):
        if geometry[WHOLE_ROWS]:
            for row in range(rows):
                first = base + byte_offset(geometry, operand, start + row * width, row_indices)
                _broadcast(first, scratch + row * pitch, columns, itemsize)
        return
    if ndim == 2 and columns == width and step == itemsize and flags & (SWAPPED | INDEXED) == INDEXED:
        indices = row_indices + quotient(start, width) * WORD
        copy_rows(base, geometry[at + 1], indices, rows, scratch, width * itemsize, back)
        return
    if ndim == 2 and geometry[at + 1] == itemsize and not flags & (SWAPPED | INDEXED):
        block_rows, block_columns = rows & -_BLOCK, columns & -_BLOCK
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
        task, launch, addresses = task_at(task_row, 0), launch_at(launch_row, 0), new_words()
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
                itemsize, done = operand_at(operands, k).itemsize, 0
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
                            _broadcast(source, place, length, operand_at(operands, k).itemsize)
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
