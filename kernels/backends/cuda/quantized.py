"""The GPU's update with quantized state.

A warp takes a block of codes. It works out the new state once to find the block's offsets, and then again,
from the cache, to store it. Holding that state in between would take too many registers.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda, types
from numba.core import cgutils

from ...codegen import coefficients
from ...codegen.element import Update
from ...codegen.operands import Operands, in_blocks
from ...codegen.variant import Variant
from ...common.records import WORD
from ...compiler.intrinsics import I32, I64, Builder, Compiled, Context, Value, emits, higher
from ...formats import blockwise
from ...formats.noise import Ramp, block_hash, place_in_block, ramp_at
from .compiler import BLOCK, Capability, compile_ptx
from .loop import PASS, counters_at
from .walks import INT, own_chunk, own_work_item, range_walker, task_addresses, task_at

_WARP, _CODES = 32, blockwise.BLOCK
_BUTTERFLY = 3  # the shuffle mode in which lanes swap with those whose index differs in a given bit


def _highest_in_warp(b: Builder, value: Value) -> Value:
    kind = ir.FunctionType(ir.LiteralStructType((I32, ir.IntType(1))), [I32] * 5)
    shuffle = cgutils.get_or_insert_function(b.module, kind, "llvm.nvvm.shfl.sync.i32")
    for bit in range(_WARP.bit_length() - 1):
        theirs = b.call(shuffle, [I32(-1), I32(_BUTTERFLY), value, I32(1 << bit), I32(_WARP - 1)])
        value = higher(b, value, b.extract_value(theirs, 0))
    return value


def _build(variant: Variant, strided: bool) -> Any:
    update, dtypes, coded = Update(variant), variant.dtypes, variant.quantized_operands
    formats = {operand: blockwise.BY_NAME[dtypes[operand]] for operand in coded}
    where, numbers = types.UniTuple(INT, len(dtypes)), types.UniTuple(types.int32, len(coded))
    # The numbers are each quantized operand's greatest magnitude in the first walk, and then its offset.
    carry_type = types.Tuple((update.constants_type, numbers))

    def visitor(stores: bool, lanes: int) -> Compiled:
        @emits(carry_type, where, INT, INT, carry_type)
        def visit(
            context: Context, b: Builder, at: Value, index: Value, position: Value, carry: Value
        ) -> Value:
            fixed = b.extract_value(carry, 0)
            number = update.noise_number(b, fixed, position)
            hashed, place = block_hash(b, number), place_in_block(b, number)
            noises = [Ramp(b, hashed, ramp_at(b, b.add(place, I32(lane)))) for lane in range(lanes)]
            operands = Operands(b, dtypes, at, index, lanes, in_blocks(b, position))
            columns, _ = update.results(context, b, operands, fixed, *noises)
            if stores:
                update.store(operands, columns)
            for k, operand in enumerate(coded):
                own, truncated = (
                    b.extract_value(carry, [1, k]),
                    [formats[operand].truncate(b, v) for v in columns[operand]],
                )
                if stores:
                    operands.store(operand, [formats[operand].code_of(b, bits, own) for bits in truncated])
                for bits in () if stores else truncated:
                    own = higher(b, own, formats[operand].magnitude(b, bits))
                carry = b.insert_value(carry, own, [1, k])
            return carry

        return visit

    @emits(numbers, numbers)
    def offsets_for(context: Context, b: Builder, tops: Value) -> Value:
        highest = [_highest_in_warp(b, b.extract_value(tops, k)) for k in range(len(coded))]
        offsets = [formats[k].offset_for(b, top) for top, k in zip(highest, coded, strict=True)]
        return context.make_tuple(b, numbers, offsets)

    @emits(types.void, where, INT, numbers)
    def store_headers(context: Context, b: Builder, at: Value, first: Value, offsets: Value) -> None:
        for k, operand in enumerate(coded):
            header = formats[operand].header_at(
                b, b.extract_value(at, operand), b.lshr(first, I64(blockwise.BLOCK_BITS))
            )
            b.store(b.extract_value(offsets, k), header)

    find_tops = range_walker(dtypes, strided, lambda lanes: visitor(False, lanes), _WARP)
    store = range_walker(dtypes, strided, lambda lanes: visitor(True, lanes), _WARP)
    read_constants, read_addresses = update.constants_reader(), task_addresses(0, len(dtypes))
    row_bytes, no_tops = coefficients.constant_words(variant.algorithm) * WORD, (np.int32(0),) * len(coded)

    @cuda.jit
    def update_blocks(work_items: int, count: int, tasks: int, rows: int, counters: int) -> None:
        if counters and not counters_at(counters, 0).applied:
            return
        work_item, thread = own_work_item(work_items, count), np.int64(cuda.threadIdx.x)
        fixed = read_constants(rows + work_item.task * row_bytes, task_at(tasks, work_item.task).noise_key)
        (start, left), addresses, lane = (
            own_chunk(work_item, tasks),
            read_addresses(work_item, tasks),
            thread & _WARP - 1,
        )
        while left > 0:
            skipped = (thread - lane) * (_CODES // _WARP)
            first, length = start + skipped, max(min(left - skipped, _CODES), 0)
            offsets = offsets_for(
                find_tops(addresses, work_item.geometry, first, length, lane, (fixed, no_tops))[1]
            )
            store(addresses, work_item.geometry, first, length, lane, (fixed, offsets))
            cuda.syncwarp()  # Every lane must be done with the old offsets before they are overwritten.
            if length and not lane:
                store_headers(addresses, first, offsets)
            start, left = start + BLOCK // _WARP * _CODES, left - BLOCK // _WARP * _CODES

    return update_blocks


@cache
def update_ptx(variant: Variant, strided: bool, capability: Capability) -> str:
    identity, cacheable = ("quantized update", variant.identity, strided), variant.algorithm.is_cacheable
    return compile_ptx(
        lambda: _build(variant, strided),
        PASS,
        capability,
        *identity,
        cacheable=cacheable,
        blocks=2,
        subject=variant.label,
    )
