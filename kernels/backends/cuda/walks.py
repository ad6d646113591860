"""How a block finds its chunk, and how its threads share out the elements of that chunk."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import cuda, types

from ...codegen.operands import Operands
from ...common.records import WORD
from ...common.work import GRAD, Task
from ...compiler.intrinsics import (
    I64,
    Builder,
    Compiled,
    Context,
    Value,
    emits,
    jitable,
    record_view,
    word,
)
from ...formats.blockwise import HEADER, format_of
from ...formats.dtypes import ITEMSIZE
from ...formats.floats import STORAGE
from .batches import CHUNK, WorkItem
from .compiler import BLOCK
from .strided import MASK_BYTES, advancer, is_chosen

INT = types.int64
_TASK_BYTES, _ADDRESSES = ctypes.sizeof(Task), Task.addresses.offset  # type: ignore[attr-defined]
_work_item_at, task_at = map(record_view, (WorkItem, Task))
_WIDEST_ACCESS = 16  # bytes


def address_reader(count: int) -> Compiled:
    result = types.UniTuple(INT, count)

    @emits(result, INT)
    def read(context: Context, b: Builder, row: Value) -> Value:
        return context.make_tuple(b, result, [b.load(word(b, row, k, I64)) for k in range(count)])

    return read


def alignment_test(dtypes: Sequence[str], lanes: int) -> Compiled:
    @emits(types.boolean, types.UniTuple(INT, len(dtypes)))
    def are_aligned(context: Context, b: Builder, addresses: Value) -> Value:
        stray = I64(0)
        for operand, dtype in enumerate(dtypes):
            stray = b.or_(
                stray, b.and_(b.extract_value(addresses, operand), I64(ITEMSIZE[dtype] * lanes - 1))
            )
        return b.icmp_unsigned("==", stray, I64(0))

    return are_aligned


def lanes_of(dtypes: Sequence[str]) -> int:
    """Return how many consecutive elements a thread loads or stores at once."""
    lanes = _WIDEST_ACCESS // max(ITEMSIZE[dtype] for dtype in dtypes)
    # Quantized codes follow their block's header, so they are aligned only to its size.
    return min(lanes, HEADER) if any(map(format_of, dtypes)) else lanes


def task_addresses(first_operand: int, count: int) -> Compiled:
    """Return `read(work_item, tasks)`, which loads `count` of the addresses of a work item's task."""
    read_words = address_reader(count)
    offset = _ADDRESSES + first_operand * WORD
    return jitable(lambda work_item, tasks: read_words(tasks + work_item.task * _TASK_BYTES + offset))


def walker(
    dtypes: Sequence[str], first_operand: int, strided: bool, visitor: Callable[[int], Compiled]
) -> Compiled:
    """Return `walk(work_item, tasks, carry)`, which visits this thread's part of this block's chunk.

    `visitor(lanes)` gives `visit(addresses, index, position, carry)`, which returns the next carry. The
    widest operand moves 128 bits a thread and the others less, so that every access is fully coalesced.
    """
    lanes = lanes_of(dtypes)
    read_addresses = task_addresses(first_operand, len(dtypes))
    advance = advancer(len(dtypes))
    are_aligned = alignment_test(dtypes, lanes)
    visit_one = visitor(1)
    visit_many = visitor(lanes)

    def walk_flat(work_item: Any, tasks: int, carry: Any) -> Any:
        start, count = own_chunk(work_item, tasks)
        addresses = read_addresses(work_item, tasks)
        thread = np.int64(cuda.threadIdx.x)
        tail = start + (count & -lanes) if are_aligned(addresses) else start
        index = start + thread * lanes
        while index < tail:
            carry = visit_many(addresses, index, index, carry)
            index += BLOCK * lanes
        index = tail + thread
        while index < start + count:
            carry = visit_one(addresses, index, index, carry)
            index += BLOCK
        return carry

    def walk_strided(work_item: Any, tasks: int, carry: Any) -> Any:
        start, count = own_chunk(work_item, tasks)
        addresses = read_addresses(work_item, tasks)
        geometry = work_item.geometry
        position = start + np.int64(cuda.threadIdx.x)
        while position < start + count:
            carry = visit_one(advance(addresses, geometry, position), 0, position, carry)
            position += BLOCK
        return carry

    return jitable(walk_strided if strided else walk_flat)


def masked_walker(
    dtypes: Sequence[str], first_operand: int, visitor: Callable[[int], Compiled], clears: bool = False
) -> Compiled:
    """Return a `walker` of the rows of the task's mask. If it `clears`, it zeroes the other gradients."""
    read_addresses = task_addresses(first_operand, len(dtypes))
    advance = advancer(len(dtypes))
    visit = visitor(1)
    clear = clearer(dtypes[GRAD - first_operand], 1)

    def walk(work_item: Any, tasks: int, carry: Any) -> Any:
        start, count = own_chunk(work_item, tasks)
        addresses = read_addresses(work_item, tasks)
        mask = task_at(tasks, work_item.task).row_indices
        position = start + np.int64(cuda.threadIdx.x)
        while position < start + count:
            if is_chosen(mask, work_item.geometry, position):
                carry = visit(
                    advance(addresses, work_item.geometry + MASK_BYTES, position), 0, position, carry
                )
            elif clears:
                clear((advance(addresses, work_item.geometry + MASK_BYTES, position)[GRAD],), 0, position, 0)
            position += BLOCK
        return carry

    return jitable(walk)


def clearer(dtype: str, lanes: int) -> Compiled:
    @emits(INT, types.UniTuple(INT, 1), INT, INT, INT)
    def clear(
        context: Context, b: Builder, addresses: Value, index: Value, position: Value, carry: Value
    ) -> Value:
        Operands(b, (dtype,), addresses, index, lanes).store(0, [STORAGE[dtype](0)] * lanes)
        return carry

    return clear


@jitable
def own_work_item(work_items: int, count: int) -> Any:
    """Return this block's work item: the last one that starts at or before the block."""
    first = 0
    while count - first > 1:
        middle = (first + count) >> 1
        if _work_item_at(work_items, middle).first_block <= cuda.blockIdx.x:
            first = middle
        else:
            count = middle
    return _work_item_at(work_items, first)


@jitable
def own_chunk(work_item: Any, tasks: int) -> tuple[int, int]:
    """Return the first element and the length of this block's chunk."""
    start = (cuda.blockIdx.x - work_item.first_block) * CHUNK
    left = task_at(tasks, work_item.task).size - start
    return start, left if left < CHUNK else CHUNK
