"""The GPU's kernels for an algorithm that takes sums. They use no atomics, so the bits never vary."""

import ctypes
import math
from functools import cache
from typing import Any

import numpy as np
from numba import cuda, types

from ...codegen import coefficients
from ...codegen.decision import SUMS
from ...codegen.element import Update
from ...codegen.means import Means, advance
from ...codegen.operands import in_blocks
from ...codegen.variant import Variant
from ...common.records import WORD
from ...common.work import MEAN_OPERANDS, AxisMean, Geometry, Task
from ...compiler.intrinsics import Builder, Compiled, Context, Value, emits, float64s, int64s
from .compiler import BLOCK, Capability, compile_ptx
from .loop import PASS, counters_at, grand_total, store_chunk_total
from .strided import advancer, geometry_words
from .walks import INT, address_reader, own_work_item, task_at, walker

# These index the words that describe an `AxisMean`. The geometry of the other axes follows them.
_COUNT, _LENGTH, _TEAM_BITS, _IS_ALONG, _OPERANDS = range(5)
_STEPS = _OPERANDS + MEAN_OPERANDS
_GEOMETRY = _STEPS + MEAN_OPERANDS
_TASK_BYTES = ctypes.sizeof(Task)
_ADDRESSES = Task.addresses.offset  # type: ignore[attr-defined]
_BLOCK_BITS = BLOCK.bit_length() - 1


@cache
def reduce_ptx(variant: Variant, strided: bool, capability: Capability) -> str:
    """Compile the reduction kernel, which writes each chunk's sums to its own row of `chunks`."""

    def build() -> Any:
        update = Update(variant)
        triple = types.UniTuple(types.float64, SUMS)
        carry_type = types.Tuple((update.constants_type, triple))

        def adder(lanes: int) -> Compiled:
            @emits(carry_type, types.UniTuple(INT, len(variant.dtypes)), INT, INT, carry_type)
            def add(
                context: Context, b: Builder, where: Value, index: Value, position: Value, carry: Value
            ) -> Value:
                for terms in update.terms(
                    context, b, where, index, b.extract_value(carry, 0), lanes, in_blocks(b, position)
                ):
                    for k, term in enumerate(terms):
                        carry = b.insert_value(carry, b.fadd(b.extract_value(carry, [1, k]), term), [1, k])
                return carry

            return add

        read_constants = update.constants_reader()
        walk = walker(variant.dtypes, 0, strided, adder)
        row_bytes = coefficients.constant_words(variant.algorithm) * WORD

        @cuda.jit
        def reduce_chunks(work_items: int, count: int, tasks: int, rows: int, chunks: int) -> None:
            work_item = own_work_item(work_items, count)
            fixed = read_constants(rows + work_item.task * row_bytes, 0)
            store_chunk_total(chunks, work_item, walk(work_item, tasks, (fixed, (0.0, 0.0, 0.0)))[1])

        return reduce_chunks

    return compile_ptx(build, PASS, capability, "reduce", strided, blocks=2, subject=variant.subject)


@cuda.jit
def _add_chunks(chunks: int, first_chunks: int, tasks: int, sums: int) -> None:
    number = np.int64(cuda.blockIdx.x)
    first = int64s(first_chunks)[number]
    total = grand_total(chunks + first * SUMS * WORD, int64s(first_chunks)[number + 1] - first)
    if cuda.threadIdx.x == 0:
        row = float64s(sums + number * (SUMS + 1) * WORD)
        row[0], row[1], row[2] = total
        row[SUMS] = task_at(tasks, number).size


@cache
def add_chunks_ptx(capability: Capability) -> str:
    """Compile the kernel that adds up the sums of each task's chunks, with one block for each task."""
    return compile_ptx(lambda: _add_chunks, (INT,) * 4, capability, "add_chunks", blocks=1)


def axis_mean_words(axis_mean: AxisMean) -> tuple[list[int], int]:
    """Return the words that describe `axis_mean` to the kernel, and the number of blocks to launch.

    A team of threads takes each mean. Teams are laid out so that neighbouring threads read neighbouring
    memory.
    """
    count = math.prod(axis_mean.shape)
    is_along = axis_mean.steps[1] == axis_mean.itemsizes[1]
    team_bits = min((axis_mean.length // 16).bit_length(), _BLOCK_BITS if is_along else _BLOCK_BITS - 3)
    geometry = geometry_words(Geometry(axis_mean.shape, axis_mean.strides, (0,) * MEAN_OPERANDS, False))
    words = [count, axis_mean.length, team_bits, is_along, *axis_mean.operands, *axis_mean.steps, *geometry]
    return words, -(-count // (BLOCK >> team_bits))


@cache
def means_ptx(variant: Variant, of_rows: bool, capability: Capability) -> str:
    def build() -> Any:
        means = Means(variant, of_rows, (False,) * MEAN_OPERANDS)
        read_constants = means.read_constants
        term = means.term_reader()
        store = means.storer()
        locate = advancer(MEAN_OPERANDS)
        read = address_reader(MEAN_OPERANDS)
        row_bytes = coefficients.constant_words(variant.algorithm) * WORD

        @cuda.jit
        def take_means(work_items: int, count: int, tasks: int, rows: int, counters: int) -> None:
            if counters and not counters_at(counters, 0).applied:
                return
            work_item = own_work_item(work_items, count)
            row = work_item.geometry
            words = int64s(row)
            given = int64s(tasks + work_item.task * _TASK_BYTES + _ADDRESSES)
            thread = np.int64(cuda.threadIdx.x)
            team = 1 << words[_TEAM_BITS]
            mean_bits = _BLOCK_BITS - words[_TEAM_BITS]
            mean_in_block = thread & (1 << mean_bits) - 1
            member = thread >> mean_bits
            apart = 1 << mean_bits
            if words[_IS_ALONG]:
                mean_in_block = thread >> words[_TEAM_BITS]
                member = thread & team - 1
                apart = 1
            number = (cuda.blockIdx.x - work_item.first_block << mean_bits) + mean_in_block
            fixed = read_constants(rows + work_item.task * row_bytes, 0)
            k = read(row + _OPERANDS * WORD)
            is_used = number < words[_COUNT]
            at = locate(
                (given[k[0]], given[k[1]], given[k[2]], given[k[3]]), row + _GEOMETRY * WORD, number * is_used
            )
            shared = cuda.shared.array(BLOCK, np.float64)
            steps = read(row + _STEPS * WORD)
            total = 0.0
            index = member
            while is_used and index < words[_LENGTH]:
                total = total + term(advance(at, steps, index), 0, fixed)
                index = index + team
            shared[thread] = total
            half = team >> 1
            while half:
                cuda.syncthreads()
                if member < half:
                    shared[thread] += shared[thread + half * apart]
                half >>= 1
            if is_used and member == 0:
                store(at, shared[thread] / words[_LENGTH], fixed)

        return take_means

    return compile_ptx(build, PASS, capability, "means", of_rows, blocks=2, subject=variant.subject)
