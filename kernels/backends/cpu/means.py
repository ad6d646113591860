"""Means along one axis, on the CPU. One thread computes each mean, so no result depends on the threads."""

import math
from functools import cache
from typing import Any

from numba import types
from numba.core import cgutils

from ...codegen.means import ADDRESSES, Means, advance
from ...codegen.variant import Variant
from ...common.records import WORD
from ...common.work import MEAN_OPERANDS, AxisMean
from ...compiler.intrinsics import (
    F64,
    Builder,
    Compiled,
    Context,
    Value,
    emits,
    float64s,
    int64s,
    pointer,
    quotient,
)
from .compiler import Native, compile_native
from .primitives import LANES, lane_sums, prefer_wide_vectors, stack_words, tuple_reader, vector_loop

# The mode says which axis of the source is contiguous: none, the summed axis, or the last of the others.
_SCATTERED, _ALONG, _ACROSS = range(3)
_STRIP = 1536  # the most means that are taken together
_PORTION = 1 << 15  # the elements that a thread takes at a time
# These index the words that describe an `AxisMean`. COUNT is the number of means, and a thread takes EACH of
# them at a time. From AXES on come the size and strides of each other axis, innermost first.
KERNEL, COUNT, EACH, _LENGTH, _MODE, NDIM, OPERANDS = range(7)
_STEPS = OPERANDS + MEAN_OPERANDS
AXES = _STEPS + MEAN_OPERANDS


def axis_mean_words(variant: Variant, axis_mean: AxisMean) -> list[int]:
    shape = axis_mean.shape
    count = math.prod(axis_mean.shape)
    length = axis_mean.length
    read = [k for k in range(MEAN_OPERANDS - 1) if k == 1 or (variant.flags.l2 and not axis_mean.of_rows)]
    mode = _SCATTERED
    each = max(_PORTION // length, 1)
    if length >= LANES and all(axis_mean.steps[k] == axis_mean.itemsizes[k] for k in read):
        mode = _ALONG
    elif all(axis_mean.strides[k][-1] == axis_mean.itemsizes[k] for k in read):
        mode = _ACROSS
        each = max(each, min(max(-(-count // 2), 128), _STRIP))
    kernel = _mean_loop(variant, axis_mean.of_rows, axis_mean.swapped).address
    words = [kernel, count, each, length, mode, len(shape), *axis_mean.operands, *axis_mean.steps]
    for axis in reversed(range(len(shape))):
        words += (shape[axis], *(strides[axis] for strides in axis_mean.strides))
    return words


@cache
def _mean_loop(variant: Variant, of_rows: bool, swapped: tuple[bool, ...]) -> Native:
    """Compile the loop that computes and stores the means from `number` up to `end` of one `AxisMean`."""

    def build() -> Any:
        means = Means(variant, of_rows, swapped)
        read = tuple_reader(MEAN_OPERANDS)
        new_totals = stack_words(_STRIP)
        read_constants = means.read_constants
        term = means.term_reader()
        store = means.storer()

        def adder(rows: int) -> Compiled:
            """Return `add(totals, starts, count, fixed)`, which adds each of `rows` runs in turn."""

            @emits(
                types.void, types.int64, types.UniTuple(ADDRESSES, rows), types.int64, means.constants_type
            )
            def add(
                context: Context, b: Builder, totals: Value, at: Value, count: Value, fixed: Value
            ) -> None:
                with vector_loop(b, count, 16) as iteration:
                    total = b.load(place := b.gep(pointer(b, totals, F64), [iteration]))
                    for row in cgutils.unpack_tuple(b, at, rows):
                        total = b.fadd(total, means.term(context, b, row, iteration, fixed))
                    b.store(total, place)

            return add

        add_one = adder(1)
        add_four = adder(4)

        @emits(types.float64, ADDRESSES, types.int64, means.constants_type)
        def sum_of_run(context: Context, b: Builder, at: Value, count: Value, fixed: Value) -> Value:
            return lane_sums(b, count, 1, lambda index: [means.term(context, b, at, index, fixed)])[0]

        def take_means(row: int, bases: int, constants: int, number: int, end: int) -> None:
            prefer_wide_vectors()
            words = int64s(row)
            fixed = read_constants(constants, 0)
            totals = new_totals()
            length = words[_LENGTH]
            mode = words[_MODE]
            steps = read(row + _STEPS * WORD)
            while number < end:
                at = read(bases)
                rest = number
                width = 1
                for axis in range(words[NDIM]):
                    axis_word = AXES + axis * (1 + MEAN_OPERANDS)
                    outer = quotient(rest, words[axis_word])
                    index = rest - outer * words[axis_word]
                    rest = outer
                    at = advance(at, read(row + (axis_word + 1) * WORD), index)
                    if axis == 0 and mode == _ACROSS:
                        width = min(words[axis_word] - index, end - number, _STRIP)
                for k in range(width):
                    float64s(totals)[k] = 0.0
                if mode == _SCATTERED:
                    for k in range(length):
                        float64s(totals)[0] += term(advance(at, steps, k), 0, fixed)
                elif mode == _ACROSS:
                    for k in range(0, length - 3, 4):  # Four rows share each load and store of the totals.
                        first = advance(at, steps, k)
                        third = advance(at, steps, k + 2)
                        add_four(
                            totals,
                            (first, advance(first, steps, 1), third, advance(third, steps, 1)),
                            width,
                            fixed,
                        )
                    for k in range(length & -4, length):
                        add_one(totals, (advance(at, steps, k),), width, fixed)
                else:
                    float64s(totals)[0] = sum_of_run(at, length, fixed)
                for k in range(width):
                    store(advance(at, read(row + (AXES + 1) * WORD), k), float64s(totals)[k] / length, fixed)
                number += width

        return take_means

    identity = ("means", of_rows, swapped)
    return compile_native(build, types.void(*[types.int64] * 5), *identity, subject=variant.subject)
