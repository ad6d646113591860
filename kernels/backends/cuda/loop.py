"""The GPU's kernels. Each block takes one chunk of one tensor, so one launch covers any number of tensors."""

import ctypes
import math
from functools import cache, partial
from typing import Any

import numpy as np
from numba import cuda, types

from ...codegen import coefficients, decision
from ...codegen.coefficients import InputsTuple
from ...codegen.decision import SUMS, Squares
from ...codegen.element import Update
from ...codegen.operands import Operands
from ...codegen.variant import Variant
from ...common.records import WORD
from ...common.work import GRAD, Norm, StepCounters, TensorSums
from ...compiler.intrinsics import (
    Builder,
    Compiled,
    Context,
    Value,
    emits,
    float64s,
    int64s,
    jitable,
    record_view,
)
from ...definition import Algorithm
from ...formats.dtypes import compute_type
from ...formats.floats import Formats
from .compiler import BLOCK, Capability, compile_ptx
from .walks import INT, clearer, lanes_of, masked_walker, own_work_item, task_at, walker

# A pass's kernel takes the work items, their count, the tasks, rows of constants or sums, and counters or 0.
PASS = (INT,) * 5
_COUNTERS_BYTES = ctypes.sizeof(StepCounters)
counters_at, _norm_at = map(record_view, (StepCounters, Norm))
_SUM_BYTES = ctypes.sizeof(TensorSums)
_OPERANDS_IN_64_REGISTERS = 4
_VALUES_IN_80_REGISTERS = 24

# A thread keeps the norm's three sums of squares in float32, since many GPUs are slow at float64. It adds few
# enough squares for one of the three to stay in range.
_SHRINK32 = 2.0**-70
_MAGNIFY32 = 2.0**95
_LEAST_ACCURATE32 = 2.0**-80


def _blocks(variant: Variant) -> int:
    """Return the most blocks that fit on a multiprocessor without spilling registers.

    Four blocks leave a thread 64 registers, and three leave it 80.
    """
    dtypes = variant.dtypes
    slots = variant.algorithm.slots
    # A slot that can be paused keeps its old value in registers too.
    operands = len(dtypes) + 1.5 * sum(bool(slots[name].when) for name in variant.slots)
    if variant.param == "float64":
        return 2
    if len(set(dtypes)) == 1 and not variant.flags.bounded and operands <= _OPERANDS_IN_64_REGISTERS:
        return 4
    return 3 if len(variant.slots) < 3 and lanes_of(dtypes) * operands <= _VALUES_IN_80_REGISTERS else 2


@cache
def update_ptx(variant: Variant, strided: bool, capability: Capability, masked: bool = False) -> str:
    def build() -> Any:
        update = Update(variant)
        read_constants = update.constants_reader()
        walk = walker(variant.dtypes, 0, strided, update.updater)
        if masked:
            walk = masked_walker(variant.dtypes, 0, update.updater, variant.zero_grads)
        row_bytes = coefficients.constant_words(variant.algorithm) * WORD

        @cuda.jit
        def update_chunks(work_items: int, count: int, tasks: int, rows: int, counters: int) -> None:
            if not counters or counters_at(counters, 0).applied:
                work_item = own_work_item(work_items, count)
                key = task_at(tasks, work_item.task).noise_key
                walk(work_item, tasks, read_constants(rows + work_item.task * row_bytes, key))

        return update_chunks

    return compile_ptx(
        build, PASS, capability, "update", strided, masked, blocks=_blocks(variant), subject=variant.subject
    )


@cache
def clear_ptx(dtype: str, strided: bool, capability: Capability) -> str:
    """Compile the kernel that zeroes gradients.

    Given the step counters, it clears only after a skipped step, since an update clears them itself.
    """

    def build() -> Any:
        walk = walker((dtype,), GRAD, strided, partial(clearer, dtype))

        @cuda.jit
        def clear_chunks(work_items: int, count: int, tasks: int, rows: int, counters: int) -> None:
            if not counters or not counters_at(counters, 0).applied:
                walk(own_work_item(work_items, count), tasks, 0)

        return clear_chunks

    return compile_ptx(build, PASS, capability, "clear", dtype, strided)


@jitable
def block_total(sums: Squares) -> Squares:
    """Return a block's totals, valid in thread 0 only. A fixed tree and no atomics keep the bits the same."""
    shared = cuda.shared.array((SUMS, BLOCK), np.float64)
    thread = cuda.threadIdx.x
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
def store_chunk_total(rows: int, work_item: Any, thread_sums: Squares) -> None:
    """Add up the sums of a block's threads, and write them to its chunk's row."""
    total = block_total(thread_sums)
    if cuda.threadIdx.x == 0:
        row = float64s(rows + (work_item.first_chunk + cuda.blockIdx.x - work_item.first_block) * SUMS * WORD)
        row[0], row[1], row[2] = total


@jitable
def _widened(sums: Squares) -> Squares:
    """Convert a thread's three float32 sums to the float64 ones, using whichever of them is in range."""
    plain = np.float64(sums[0])
    shrunk = np.float64(sums[1])
    magnified = np.float64(sums[2])
    if plain < _LEAST_ACCURATE32:
        plain = magnified * _MAGNIFY32**-2
    elif not plain < math.inf:
        plain = shrunk * _SHRINK32**-2
    return decision.three_sums(plain)


@cache
def norm_ptx(dtype: str, strided: bool, capability: Capability, masked: bool = False) -> str:
    """Compile the measure kernel, which writes each chunk's three sums of squares to its own row."""
    narrow = dtype != "float64"
    real = getattr(types, compute_type(dtype))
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
        walk = masked_walker((dtype,), GRAD, adder) if masked else walker((dtype,), GRAD, strided, adder)
        zero = np.dtype(compute_type(dtype)).type(0)

        @cuda.jit
        def measure_chunks(work_items: int, count: int, tasks: int, rows: int, counters: int) -> None:
            work_item = own_work_item(work_items, count)
            thread_sums = walk(work_item, tasks, (zero, zero, zero))
            store_chunk_total(rows, work_item, _widened(thread_sums) if narrow else thread_sums)

        return measure_chunks

    return compile_ptx(build, PASS, capability, "norm", dtype, strided, masked)


@jitable
def grand_total(partial_sums: int, count: int) -> Squares:
    """Return the totals of `count` rows of partial sums, valid in thread 0 only."""
    plain = shrunk = magnified = 0.0
    index = np.int64(cuda.threadIdx.x)
    while index < count:
        row = float64s(partial_sums + index * SUMS * WORD)
        plain = plain + row[0]
        shrunk = shrunk + row[1]
        magnified = magnified + row[2]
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
        norm.tensor = task_at(tasks, number).tensor
        norm.value = decision.norm_of(total)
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
        tail = coefficients.first_carried(algorithm)
        carries = len(algorithm.carries)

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
            norms: int,
            step: float,
            factor: float,
        ) -> None:
            number = np.int64(cuda.blockIdx.x) * BLOCK + cuda.threadIdx.x
            counters = counters_at(counters_row, 0)
            if number >= task_count or (decided and not counters.applied):
                return
            if decided:
                step = counters.steps
                factor = counters.factor
            task = task_at(tasks, number)
            counts = float64s(counters_row + _COUNTERS_BYTES)
            count = counts[task.count_offset] + 1
            row = rows + number * row_bytes
            carried = counters_row + _COUNTERS_BYTES + (task.count_offset + first_carried) * WORD
            inputs = InputsTuple(
                step=count,
                optimizer_step=step,
                in_float64=task.in_float64,
                state_bits=task.state_bits,
                factor=factor,
                norm=_norm_at(norms, number).value if norms else 0.0,
                carried=carried,
                sums=sums and sums + number * _SUM_BYTES,
                overall=overall,
            )
            fill_row(options + task.group * option_bytes, row, inputs)
            if counting:
                counts[task.count_offset] = count
                for k in range(carries):
                    float64s(carried)[k] = float64s(row)[tail + k]

        return fill

    arguments = (*[INT] * 11, types.float64, types.float64)
    return compile_ptx(
        build, arguments, capability, "fill", blocks=1, subject=coefficients.subject(algorithm)
    )
