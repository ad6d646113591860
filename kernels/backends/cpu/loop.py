"""The CPU's loops over one run of contiguous elements: update, reduce, sum of squares and clear.

The scalar work between passes is here too. All the loops have the signature `(addresses, count, argument,
key)`, so the code that shares out chunks is compiled once and calls them by address.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...codegen import coefficients
from ...codegen.decision import MAGNIFY, SHRINK, Squares, decide, norm_of, three_sums
from ...codegen.element import Update
from ...codegen.variant import Variant
from ...common.records import WORD
from ...common.work import Norm, StepCounters, StepInputs, Triple, Work
from ...compiler.intrinsics import (
    F64,
    I32,
    I64,
    Builder,
    Compiled,
    Context,
    Value,
    emits,
    float64s,
    higher,
    int64s,
    jitable,
    keep_maximum,
    pointer,
    record_view,
    word,
)
from ...definition import Algorithm
from ...formats.dtypes import ITEMSIZE
from ...formats.floats import STORAGE, Formats, shaped_like
from ...formats.noise import BLOCK, block_hash, pair, place_in_block, single, spread
from .compiler import Native, caller, compile_native
from .primitives import LANES, add_lanes, blocks, lane_sums, prefer_wide_vectors, tuple_reader, vector_loop
from .quantized import block_updater, row_updater

LOOP = types.void(types.int64, types.int64, types.int64, types.int64)
call_loop = caller(LOOP)


def _width(variant: Variant) -> int:
    """Return the elements per iteration. Unguided, LLVM halves the vectors if any buffer is float64."""
    if variant.param == "float64":
        return 8
    # Long chains of dependent instructions need more elements in flight to keep the core busy.
    return 32 if variant.state == "bfloat16" or variant.compensated else 16


def run_emitter(variant: Variant, is_inlined: bool = False) -> Callable[..., None]:
    """Return `emit(context, b, addresses, count, constants)`, for elements whose state is not quantized.

    A loop that `is_inlined` in a user's code must compile quickly and suit short rows. So it takes no pairs,
    and LLVM chooses its width.
    """
    update = Update(variant)
    # bfloat16 state is cheaper in 32-bit pairs: masks take the place of shuffles, and one hash serves both.
    paired = (
        not is_inlined
        and variant.narrow_slots
        and variant.state == "bfloat16"
        and not {"float64", "float16"} & {*variant.dtypes}
    )

    def update_stretch(
        context: Context,
        b: Builder,
        addresses: Value,
        first: Value,
        count: Value,
        constants: Value,
        peak: Value,
    ) -> None:
        """Emit the update of a range of elements that lies in one block of noise, or draws no noise."""
        number = update.noise_number(b, constants, first)
        block = block_hash(b, number)
        place = place_in_block(b, number)

        def update_singles(skipped: Value, length: Value, width: int | None) -> None:
            with vector_loop(b, length, width) as iteration:
                ahead = b.add(skipped, iteration)
                noise = single(b, block, b.add(place, b.trunc(ahead, I32)))
                keep_maximum(
                    b, peak, update.emit(context, b, addresses, b.add(first, ahead), constants, *noise)
                )

        if not paired:
            update_singles(I64(0), count, None if is_inlined else _width(variant))
            return
        # A pair starts at an even place, so an odd first element goes alone. `count` is never 0.
        head = b.zext(b.and_(place, I32(1)), I64)
        pairs = b.lshr(b.sub(count, head), I64(1))
        update_singles(I64(0), head, 1)
        counter = cgutils.alloca_once_value(b, b.add(block, spread(b, b.add(place, b.trunc(head, I32)))))
        with vector_loop(b, pairs, _width(variant)) as iteration:
            seed = b.load(counter)
            b.store(b.add(seed, spread(b, I32(2))), counter)
            index = b.add(b.add(first, head), b.shl(iteration, I64(1)))
            keep_maximum(b, peak, update.emit(context, b, addresses, index, constants, *pair(b, block, seed)))
        done = b.add(head, b.shl(pairs, I64(1)))
        update_singles(done, b.sub(count, done), 1)

    def run(context: Context, b: Builder, addresses: Value, count: Value, constants: Value) -> None:
        peak = cgutils.alloca_once_value(b, update.stores.no_peak)
        if variant.draws_noise:
            lead = b.zext(place_in_block(b, update.noise_number(b, constants, I64(0))), I64)
            with cgutils.for_range_slice(b, b.neg(lead), count, I64(BLOCK)) as (start, _):
                first = higher(b, start, I64(0))
                end = b.add(start, I64(BLOCK))
                end = b.select(b.icmp_signed("<", end, count), end, count)
                update_stretch(context, b, addresses, first, b.sub(end, first), constants, peak)
        else:
            update_stretch(context, b, addresses, I64(0), count, constants, peak)
        update.stores.saturate(context, b, addresses, I64(0), count, b.load(peak))

    return run


@cache
def update_loop(variant: Variant) -> Native:
    """Compile the update loop, whose `argument` is the address of a row of constants."""

    def build() -> Any:
        update = Update(variant)
        read_addresses = tuple_reader(len(variant.dtypes) + variant.blends)
        read_constants = update.constants_reader()
        if variant.quantized_operands:
            run = block_updater(variant, update)
        else:
            where = types.UniTuple(types.int64, len(variant.dtypes) + variant.blends)
            run = emits(types.void, where, types.int64, update.constants_type)(run_emitter(variant))

        def update_run(operands: int, count: int, argument: int, key: int) -> None:
            prefer_wide_vectors()
            run(read_addresses(operands), count, read_constants(argument, key))

        return update_run

    return compile_native(build, LOOP, "update", subject=variant.subject)


@cache
def quantized_rows_loop(variant: Variant) -> Native:
    """Compile the update of chosen rows with quantized state. A `ChosenRange` follows the addresses."""

    def build() -> Any:
        update = Update(variant)
        read_addresses = tuple_reader(len(variant.dtypes))
        read_constants = update.constants_reader()
        run = row_updater(variant, update)
        address_bytes = len(variant.dtypes) * WORD

        def update_run(operands: int, count: int, argument: int, key: int) -> None:
            prefer_wide_vectors()
            run(read_addresses(operands), count, read_constants(argument, key), operands + address_bytes)

        return update_run

    return compile_native(build, LOOP, "update rows", subject=variant.subject)


@cache
def reduce_loop(variant: Variant) -> Native:
    """Compile the reduction loop, which adds the algorithm's sums to the `Triple` at `argument`."""

    def build() -> Any:
        update = Update(variant)
        sum_count = len(variant.algorithm.first_progress.sums)
        read_addresses = tuple_reader(len(variant.dtypes))
        read_constants = update.constants_reader()
        triple_at = record_view(Triple)
        where = types.UniTuple(types.int64, len(variant.dtypes))

        @emits(types.void, types.int64, where, types.int64, update.constants_type)
        def add_run(context: Context, b: Builder, row: Value, at: Value, count: Value, fixed: Value) -> None:
            is_coded = variant.quantized_operands
            with (
                blocks(b, count) if is_coded else nullcontext((None, I64(0), count)) as (block, first, length)
            ):

                def terms(k: Value) -> list[Value]:
                    return update.terms(context, b, at, b.add(first, k), fixed, 1, (block, k))[0]

                for k, lane_sum in enumerate(lane_sums(b, length, sum_count, terms)):
                    b.store(b.fadd(b.load(word(b, row, k, F64)), lane_sum), word(b, row, k, F64))

        def reduce_run(operands: int, count: int, argument: int, key: int) -> None:
            prefer_wide_vectors()
            add_run(
                argument, read_addresses(operands), count, read_constants(triple_at(argument, 0).constants, 0)
            )

        return reduce_run

    return compile_native(build, LOOP, "reduce", subject=variant.subject)


def _squares_adder(dtype: str, lanes: int) -> Compiled:
    """Return `add(address, groups)`, which returns the sums of squares of `groups * lanes` values."""
    # Only float64 needs the two scaled sums: anything narrower squares safely in float64.
    scales = (1.0, SHRINK, MAGNIFY) if dtype == "float64" else (1.0,)
    stored = ir.VectorType(STORAGE[dtype], lanes)
    result = types.UniTuple(types.float64, len(scales))

    @emits(result, types.int64, types.int64)
    def add(context: Context, b: Builder, address: Value, groups: Value) -> Value:
        wide = ir.VectorType(F64, lanes)
        totals = [cgutils.alloca_once_value(b, wide(0.0)) for _ in scales]
        with cgutils.for_range(b, groups) as loop:
            place = b.add(address, b.mul(loop.index, I64(lanes * ITEMSIZE[dtype])))
            values = Formats(context, b).widen(b.load(pointer(b, place, stored), align=1), dtype)
            values = b.fpext(values, shaped_like(values, F64))
            for scale, total in zip(scales, totals, strict=True):
                scaled = b.fmul(values, wide(scale))
                b.store(b.fadd(b.load(total), b.fmul(scaled, scaled)), total)
        return context.make_tuple(b, result, [add_lanes(b, b.load(total)) for total in totals])

    return add


@cache
def squares_in(dtype: str) -> Compiled:
    """Return `squares(address, count)`, which gives the three sums of the squares of consecutive values."""
    add_groups = _squares_adder(dtype, LANES)
    add_singles = _squares_adder(dtype, 1)
    itemsize = ITEMSIZE[dtype]
    all_three = dtype == "float64"

    def squares(address: int, count: int) -> Squares:
        groups = count // LANES
        body = add_groups(address, groups)
        tail = add_singles(address + groups * LANES * itemsize, count - groups * LANES)
        if all_three:
            return body[0] + tail[0], body[-2] + tail[-2], body[-1] + tail[-1]
        return three_sums(body[0] + tail[0])

    squares.__qualname__ = f"squares_in_{dtype}"
    return jitable(squares)


@cache
def norm_loop(dtype: str) -> Native:
    """Compile the loop that adds a gradient's squares to the three sums at `argument`."""

    def build() -> Any:
        squares = squares_in(dtype)

        def add_squares(operands: int, count: int, argument: int, key: int) -> None:
            prefer_wide_vectors()
            sums = squares(int64s(operands)[0], count)
            totals = float64s(argument)
            for which in range(3):
                totals[which] += sums[which]

        return add_squares

    return compile_native(build, LOOP, "norm", dtype)


@emits(types.void, types.int64, types.int64)
def _zero_bytes(context: Context, builder: Builder, address: Value, count: Value) -> None:
    cgutils.memset(builder, pointer(builder, address, ir.IntType(8)), count, 0)


@cache
def clear_loop(dtype: str) -> Native:
    itemsize = ITEMSIZE[dtype]

    def clear(operands: int, count: int, argument: int, key: int) -> None:
        _zero_bytes(int64s(operands)[0], count * itemsize)

    return compile_native(lambda: clear, LOOP, "clear", itemsize)


@cache
def filler(algorithm: Algorithm) -> Native:
    """Compile the function that computes a task's row of constants from its options and step count."""

    def build() -> Any:
        fill_from = jitable(coefficients.row_filler(algorithm))
        inputs_at = record_view(StepInputs)

        def fill(options: int, constants: int, inputs: int) -> None:
            fill_from(options, constants, inputs_at(inputs, 0))

        return fill

    signature = types.void(types.int64, types.int64, types.int64)
    return compile_native(build, signature, "fill", subject=coefficients.subject(algorithm))


@cache
def decider() -> Native:
    """Compile the function that makes the skip and clip decision from the three sums of squares."""

    def build() -> Any:
        work_at = record_view(Work)
        counters_at = record_view(StepCounters)

        def decide_at(row: int, plain: float, shrunk: float, magnified: float) -> None:
            work = work_at(row, 0)
            sums = (plain, shrunk, magnified)
            decide(counters_at(work.counters, 0), sums, work.overflows, work.clip_norm, work.weight)

        return decide_at

    return compile_native(build, types.void(types.int64, *[types.float64] * 3), "decide")


@cache
def norm_taker() -> Native:
    def build() -> Any:
        norm_at = record_view(Norm)

        def take_norm(row: int, tensor: int, plain: float, shrunk: float, magnified: float) -> None:
            norm = norm_at(row, 0)
            norm.value = norm_of((plain, shrunk, magnified))
            norm.tensor = tensor

        return take_norm

    return compile_native(build, types.void(types.int64, types.int64, *[types.float64] * 3), "take_norm")
