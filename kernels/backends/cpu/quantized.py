"""The CPU's update with quantized state. New state waits on the stack until its block's offsets are known."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...codegen.element import Update
from ...codegen.operands import Operands
from ...codegen.variant import Variant
from ...common.work import FIRST_SLOT, GRAD
from ...compiler.intrinsics import (
    I16,
    I32,
    I64,
    Builder,
    Compiled,
    Context,
    Value,
    emits,
    keep_maximum,
    scalar_loop,
)
from ...formats.blockwise import BLOCK, BY_NAME
from ...formats.floats import Formats
from ...formats.noise import Ramp, block_hash, place_in_block, ramp_at
from .primitives import blocks, vector_loop

_WIDTH = 32  # Decoding, updating and encoding form a long dependency chain, so keep many elements in flight.


def block_updater(variant: Variant, update: Update) -> Compiled:
    """Return the update `run(addresses, count, constants)`, which must begin at the start of a block."""
    dtypes, coded = variant.dtypes, variant.quantized_operands
    codecs = {operand: BY_NAME[dtypes[operand]] for operand in coded}

    @emits(types.void, types.UniTuple(types.int64, len(dtypes)), types.int64, update.constants_type)
    def run(context: Context, b: Builder, addresses: Value, count: Value, constants: Value) -> None:
        waiting = {operand: cgutils.alloca_once(b, ir.ArrayType(I16, BLOCK)) for operand in coded}

        def waiting_at(operand: int, lane: Value) -> Value:
            return b.gep(waiting[operand], [I64(0), lane], inbounds=True)

        def keep(operand: int, lane: Value, value: Value) -> None:
            b.store(b.trunc(bits := codecs[operand].truncate(b, value), I16), waiting_at(operand, lane))
            keep_maximum(b, tops[operand], codecs[operand].magnitude(b, bits))

        def saturate(lane: Value) -> None:
            formats, names = Formats(context, b), {k: variant.slots[k - FIRST_SLOT] for k in coded}
            grad = formats.widen(
                Operands(b, dtypes, addresses, b.add(first, lane), 1).load(GRAD)[0], variant.grad
            )
            state = {names[k]: codecs[k].untruncate(b, b.load(waiting_at(k, lane))) for k in coded}
            for operand, value in zip(
                coded, update.stores.saturated(formats, grad, state).values(), strict=True
            ):
                keep(operand, lane, value)

        with blocks(b, count) as (block, first, length):
            tops = {operand: cgutils.alloca_once_value(b, I32(0)) for operand in coded}
            number = update.noise_number(b, constants, first)
            hashed = block_hash(b, number)
            ramp = cgutils.alloca_once_value(b, ramp_at(b, place_in_block(b, number)))
            with vector_loop(b, length, _WIDTH) as lane:
                noise = Ramp(b, hashed, b.load(ramp))
                b.store(b.add(b.load(ramp), ramp_at(b, I32(1))), ramp)
                operands = Operands(b, dtypes, addresses, b.add(first, lane), 1, (block, lane))
                columns, _ = update.results(context, b, operands.load_all(), constants, noise)
                update.store(operands, columns)
                for operand in coded:
                    keep(operand, lane, columns[operand][0])
            has_overflowed = cgutils.false_bit
            for operand, top in tops.items():
                has_overflowed = b.or_(
                    has_overflowed, b.icmp_signed(">=", b.load(top), I32(codecs[operand].not_finite))
                )
            with b.if_then(has_overflowed, likely=False):
                for top in tops.values():
                    b.store(I32(0), top)
                with scalar_loop(b, length) as lane:
                    saturate(lane)
            for operand in coded:
                address = b.extract_value(addresses, operand)
                offset = codecs[operand].offset_for(b, b.load(tops[operand]))
                b.store(offset, codecs[operand].header_at(b, address, block), align=1)
                codes = codecs[operand].codes_at(b, address, block)
                with vector_loop(b, length, 2 * _WIDTH) as lane:
                    code = codecs[operand].code_of(b, b.load(waiting_at(operand, lane)), b.trunc(offset, I16))
                    b.store(code, b.gep(codes, [lane], inbounds=True))

    return run
