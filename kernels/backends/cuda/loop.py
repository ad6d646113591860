"""The GPU's kernels. Each block takes one chunk of one tensor, so one launch covers any number of tensors."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import cuda, types

from ...codegen import coefficients, decision
from ...codegen.decision import SUMS, Squares
from ...codegen.element import Update
from ...codegen.operands import Operands
from ...codegen.variant import Variant
from ...common.records import WORD
from ...common.work import GRAD, Norm, StepCounters, Task, TensorSums
from ...compiler.intrinsics import (
    I64,
    Builder,
    Compiled,
    Context,
    Value,
    emits,
    float64s,
    int64s,
    jitable,
    record_view,
    word,
)
from ...definition import Algorithm
from ...formats.blockwise import HEADER, format_of
from ...formats.dtypes import ITEMSIZE, compute_type
from ...formats.floats import STORAGE, Formats
from .batches import CHUNK, WorkItem
from .compiler import BLOCK, Capability, compile_ptx
from .strided import advancer

INT = types.int64
# A pass's kernel takes the work items, their count, the tasks, rows of constants or sums, and counters or 0.
PASS = (INT,) * 5
_TASK_BYTES, _COUNTERS_BYTES = ctypes.sizeof(Task), ctypes.sizeof(StepCounters)
_ADDRESSES = Task.addresses.offset  # type: ignore[attr-defined]
_work_item_at, task_at, counters_at, _norm_at = map(record_view, (WorkItem, Task, StepCounters, Norm))
_SUM_BYTES = ctypes.sizeof(TensorSums)
_WIDEST_ACCESS = 16  # bytes
_OPERANDS_IN_64_REGISTERS, _VALUES_IN_80_REGISTERS = 4, 24

# A thread keeps the norm's three sums of squares in float32, since many GPUs are slow at float64. It adds few
# enough squares for one of the three to stay in range.
_SHRINK32, _MAGNIFY32, _LEAST_ACCURATE32 = 2.0**-70, 2.0**95, 2.0**-80


def address_reader(count: int) -> Compiled:
    result = types.UniTuple(INT, count)

    @emits(result, INT)
    def read(context: Context, b: Builder, row: Value) -> Value:
        return context.make_tuple(b, result, [b.load(word(b, row, k, I64)) for k in range(count)])

    return read


def _alignment_test(dtypes: Sequence[str], lanes: int) -> Compiled:
    @emits(types.boolean, types.UniTuple(INT, len(dtypes)))
    def are_aligned(context: Context, b: Builder, addresses: Value) -> Value:
        stray = I64(0)
        for operand, dtype in enumerate(dtypes):
            stray = b.or_(
                stray, b.and_(b.extract_value(addresses, operand), I64(ITEMSIZE[dtype] * lanes - 1))
            )
        return b.icmp_unsigned("==", stray, I64(0))

    return are_aligned


def _lanes(dtypes: Sequence[str]) -> int:
    """Return how many consecutive elements a thread loads or stores at once."""
    lanes = _WIDEST_ACCESS // max(ITEMSIZE[dtype] for dtype in dtypes)
    # Quantized codes follow their block's header, so they are aligned only to its size.
    return min(lanes, HEADER) if any(map(format_of, dtypes)) else lanes


def task_addresses(first_operand: int, count: int) -> Compiled:
    """Return `read(work_item, tasks)`, which loads `count` of the addresses of a work item's task."""
    read_words, offset = address_reader(count), _ADDRESSES + first_operand * WORD
    return jitable(lambda work_item, tasks: read_words(tasks + work_item.task * _TASK_BYTES + offset))


def range_walker(
    dtypes: Sequence[str], strided: bool, visitor: Callable[[int], Compiled], team: int
) -> Compiled:
    """Return `walk(addresses, geometry, start, count, member, carry)`, which visits one thread's elements.

    A team of `team` threads shares the `count` elements from `start`, and `member` is the thread's index.
    `visitor(lanes)` gives `visit(addresses, index, position, carry)`, which returns the next carry. The
    widest operand moves 128 bits a thread and the others less, so that every access is fully coalesced.
    """
    lanes, advance = _lanes(dtypes), advancer(len(dtypes))
    are_aligned, visit_one, visit_many = _alignment_test(dtypes, lanes), visitor(1), visitor(lanes)

    def walk_flat(addresses: Any, geometry: int, start: int, count: int, member: int, carry: Any) -> Any:
        tail = start + (count & -lanes) if are_aligned(addresses) else start
        index = start + member * lanes
        while index < tail:
            carry = visit_many(addresses, index, index, carry)
            index += team * lanes
        index = tail + member
        while index < start + count:
            carry = visit_one(addresses, index, index, carry)
            index += team
        return carry

    def walk_strided(addresses: Any, geometry: int, start: int, count: int, member: int, carry: Any) -> Any:
        position = start + member
        while position < start + count:
            carry = visit_one(advance(addresses, geometry, position), 0, position, carry)
            position += team
        return carry

    return jitable(walk_strided if strided else walk_flat)


def walker(
    dtypes: Sequence[str], first_operand: int, strided: bool, visitor: Callable[[int], Compiled]
) -> Compiled:
    """Return `walk(work_item, tasks, carry)`, which visits this thread's part of this block's chunk."""
    read_addresses, walk_range = (
        task_addresses(first_operand, len(dtypes)),
        range_walker(dtypes, strided, visitor, BLOCK),
    )

    def walk(work_item: Any, tasks: int, carry: Any) -> Any:
        start, count = own_chunk(work_item, tasks)
        return walk_range(
            read_addresses(work_item, tasks),
            work_item.geometry,
            start,
            count,
            np.int64(cuda.threadIdx.x),
            carry,
        )

    return jitable(walk)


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


def _blocks(variant: Variant) -> int:
    """Return the most blocks that fit on a multiprocessor without spilling registers.

    Four blocks leave a thread 64 registers, and three leave it 80.
    """
    dtypes, slots = variant.dtypes, variant.algorithm.slots
    # A slot that can be paused keeps its old value in registers too.
    operands = len(dtypes) + 1.5 * sum(bool(slots[name].when) for name in variant.slots)
    if variant.param == "float64":
        return 2
    if len(set(dtypes)) == 1 and not variant.flags.bounded and operands <= _OPERANDS_IN_64_REGISTERS:
        return 4
    return 3 if len(variant.slots) < 3 and _lanes(dtypes) * operands <= _VALUES_IN_80_REGISTERS else 2


@cache
def update_ptx(variant: Variant, strided: bool, capability: Capability) -> str:
    def build() -> Any:
        update = Update(variant)
        read_constants, walk = update.constants_reader(), walker(variant.dtypes, 0, strided, update.updater)
        row_bytes = coefficients.constant_words(variant.algorithm) * WORD

        @cuda.jit
        def update_chunks(work_items: int, count: int, tasks: int, rows: int, counters: int) -> None:
            if not counters or counters_at(counters, 0).applied:
                work_item = own_work_item(work_items, count)
                walk(
                    work_item,
                    tasks,
                    read_constants(
                        rows + work_item.task * row_bytes, task_at(tasks, work_item.task).noise_key
                    ),
                )

        return update_chunks

    cacheable = variant.algorithm.is_cacheable
    identity = ("update", variant.identity, strided)
    return compile_ptx(build, PASS, capability, *identity, cacheable=cacheable, blocks=_blocks(variant))


@cache
def clear_ptx(dtype: str, strided: bool, capability: Capability) -> str:
    """Compile the kernel that zeroes gradients.

    Given the step counters, it clears only after a skipped step, since an update clears them itself.
    """

    def clearer(lanes: int) -> Compiled:
        @emits(INT, types.UniTuple(INT, 1), INT, INT, INT)
        def clear(
            context: Context, b: Builder, addresses: Value, index: Value, position: Value, carry: Value
        ) -> Value:
            Operands(b, (dtype,), addresses, index, lanes).store(0, [STORAGE[dtype](0)] * lanes)
            return carry

        return clear

    def build() -> Any:
        walk = walker((dtype,), GRAD, strided, clearer)

        @cuda.jit
        def clear_chunks(work_items: int, count: int, tasks: int, rows: int, counters: int) -> None:
            if not counters or not counters_at(counters, 0).applied:
                walk(own_work_item(work_items, count), tasks, 0)

        return clear_chunks

    return compile_ptx(build, PASS, capability, "clear", dtype, strided)


@jitable
def block_total(sums: Squares) -> Squares:
    """Return a block's totals, valid in thread 0 only. A fixed tree and no atomics keep the bits the same."""
    shared, thread = cuda.shared.array((SUMS, BLOCK), np.float64), cuda.threadIdx.x
    shared[0, thread], shared[1, thread], shared[2, thread] = sums
    half = BLOCK // 2
    while half:
        cuda.syncthreads()
        if thread < half:
            for which in range(SUMS):
                shared[which, thread] += shared[which, thread + half]
        half >>= 1
    return shared[0, thread], shared[1, thread], shared[2, thread]


@jitable
def _widened(sums: Squares) -> Squares:
    """Convert a thread's three float32 sums to the float64 ones, using whichever of them is in range."""
    plain, shrunk, magnified = np.float64(sums[0]), np.float64(sums[1]), np.float64(sums[2])
    if plain < _LEAST_ACCURATE32:
        plain = magnified * _MAGNIFY32**-2
    elif not plain < math.inf:
        plain = shrunk * _SHRINK32**-2
    return decision.three_sums(plain)


@cache
def norm_ptx(dtype: str, strided: bool, capability: Capability) -> str:
    """Compile the measure kernel, which writes each chunk's three sums of squares to its own row."""
    narrow, real = dtype != "float64", getattr(types, compute_type(dtype))
    scales = (1.0, _SHRINK32, _MAGNIFY32) if narrow else (1.0, decision.SHRINK, decision.MAGNIFY)
    triple = types.UniTuple(real, SUMS)

    def adder(lanes: int) -> Compiled:
        @emits(triple, types.UniTuple(INT, 1), INT, INT, triple)
        def add(
            context: Context, b: Builder, addresses: Value, index: Value, position: Value, sums: Value
        ) -> Value:
            totals = [b.extract_value(sums, which) for which in range(SUMS)]
            for stored in Operands(b, (dtype,), addresses, index, lanes).load(0):
                value = Formats(context, b).widen(stored, dtype)
                scaled = [b.fmul(value, value.type(scale)) for scale in scales]
                totals = [b.fadd(total, b.fmul(x, x)) for total, x in zip(totals, scaled, strict=True)]
            return context.make_tuple(b, triple, totals)

        return add

    def build() -> Any:
        walk, zero = walker((dtype,), GRAD, strided, adder), np.dtype(compute_type(dtype)).type(0)

        @cuda.jit
        def measure_chunks(work_items: int, count: int, tasks: int, rows: int, counters: int) -> None:
            work_item = own_work_item(work_items, count)
            own = walk(work_item, tasks, (zero, zero, zero))
            total = block_total(_widened(own) if narrow else own)
            if cuda.threadIdx.x == 0:
                row = float64s(
                    rows + (work_item.first_chunk + cuda.blockIdx.x - work_item.first_block) * SUMS * WORD
                )
                row[0], row[1], row[2] = total

        return measure_chunks

    return compile_ptx(build, PASS, capability, "norm", dtype, strided)


@jitable
def grand_total(partial_sums: int, count: int) -> Squares:
    """Return the totals of `count` rows of partial sums, valid in thread 0 only."""
    plain = shrunk = magnified = 0.0
    index = np.int64(cuda.threadIdx.x)
    while index < count:
        row = float64s(partial_sums + index * SUMS * WORD)
        plain, shrunk, magnified = plain + row[0], shrunk + row[1], magnified + row[2]
        index += BLOCK
    return block_total((plain, shrunk, magnified))


@cuda.jit
def _decide(
    partial_sums: int,
    first_chunks: int,
    tasks: int,
    task_count: int,
    norms: int,
    result: int,
    decides: int,
    overflows: int,
    clip_norm: float,
    weight: float,
) -> None:
    number = np.int64(cuda.blockIdx.x) - 1
    first = int64s(first_chunks)[number] if number >= 0 else 0
    end = int64s(first_chunks)[number + 1 if number >= 0 else task_count]
    total = grand_total(partial_sums + first * SUMS * WORD, end - first)
    if cuda.threadIdx.x != 0:
        return
    if number >= 0:
        norm = _norm_at(norms, number)
        norm.tensor, norm.value = task_at(tasks, number).tensor, decision.norm_of(total)
    elif decides:
        counters = counters_at(result, 0)
        decision.decide(counters, total, overflows, clip_norm, weight)
        counters.steps += counters.applied
    else:
        row = float64s(result)
        row[0], row[1], row[2] = total


@cache
def decide_ptx(capability: Capability) -> str:
    """Compile the kernel that finishes the measure pass.

    The first block adds up all the chunks. If `decides` is set, it records the skip and clip decision in the
    step counters at `result`, and otherwise it writes the three sums there. Each further block takes one
    task's norm.
    """
    arguments = (*[INT] * 8, types.float64, types.float64)
    return compile_ptx(lambda: _decide, arguments, capability, "decide", blocks=1)


@cache
def fill_ptx(algorithm: Algorithm, capability: Capability) -> str:
    """Compile the kernel in which each thread fills one task's row of constants.

    If `counting` is set, it also advances the task's count and carried coefficients. If the step was
    `decided` on the device, the skip decision, the step number and the factor come from the step counters.
    """

    def build() -> Any:
        fill_row = jitable(coefficients.row_filler(algorithm))
        option_bytes = coefficients.option_words(algorithm) * WORD
        row_bytes = coefficients.constant_words(algorithm) * WORD
        tail, carries = coefficients.first_carried(algorithm), len(algorithm.carries)

        @cuda.jit
        def fill(
            tasks: int,
            task_count: int,
            options: int,
            rows: int,
            counters_row: int,
            decided: int,
            counting: int,
            first_carried: int,
            sums: int,
            overall: int,
            step: float,
            factor: float,
        ) -> None:
            number, counters = (
                np.int64(cuda.blockIdx.x) * BLOCK + cuda.threadIdx.x,
                counters_at(counters_row, 0),
            )
            if number >= task_count or (decided and not counters.applied):
                return
            if decided:
                step, factor = counters.steps, counters.factor
            task, counts = task_at(tasks, number), float64s(counters_row + _COUNTERS_BYTES)
            count = counts[task.count_offset] + 1
            row, carried = (
                rows + number * row_bytes,
                counters_row + _COUNTERS_BYTES + (task.count_offset + first_carried) * WORD,
            )
            own_options = options + task.group * option_bytes
            fill_row(
                own_options,
                row,
                count,
                step,
                task.precision,
                factor,
                carried,
                sums and sums + number * _SUM_BYTES,
                overall,
            )
            if counting:
                counts[task.count_offset] = count
                for k in range(carries):
                    float64s(carried)[k] = float64s(row)[tail + k]

        return fill

    arguments = (*[INT] * 10, types.float64, types.float64)
    identity, cacheable = coefficients.identity(algorithm), algorithm.coefficients.cacheable
    return compile_ptx(build, arguments, capability, "fill", identity, cacheable=cacheable, blocks=1)
