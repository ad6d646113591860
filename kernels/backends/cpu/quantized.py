"""The CPU's update with quantized state. New state waits on the stack until its block's offsets are known."""

from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...codegen.element import Update
from ...codegen.operands import Operands
from ...codegen.variant import Variant
from ...common.records import Record, record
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
    int64s,
    jitable,
    keep_maximum,
    quotient,
    record_view,
    scalar_loop,
)
from ...formats.blockwise import BLOCK, BLOCK_BITS, BY_NAME
from ...formats.floats import Formats
from ...formats.noise import Ramp, block_hash, place_in_block, ramp_at
from .primitives import blocks, stack_words, vector_loop

_WIDTH = 32  # Decoding, updating and encoding form a long dependency chain, so keep many elements in flight.
_INT = types.int64
_PER_WORD = 4  # waiting values, which have 16 bits


@record
class ChosenRange(Record):
    """Where the elements that a loop is given lie in their table."""

    indices: int  # the address of the chosen rows' sorted indices
    row_size: int
    table_size: int
    start: int  # the first element's position among those of the chosen rows


class _Run(NamedTuple):
    """Consecutive elements of one block."""

    index: Value  # of the first, in the operands that are not quantized
    lane: Value  # of the first, in the block
    length: Value


class _Block:
    """Emits the update of block `number`. The new state waits at the address `waiting`, slot after slot."""

    def __init__(
        self, variant: Variant, context: Context, b: Builder, addresses: Value, number: Value, waiting: Value
    ) -> None:
        self._variant = variant
        self._context = context
        self._b = b
        self._addresses = addresses
        self._number = number
        self._codecs = {k: BY_NAME[variant.dtypes[k]] for k in variant.quantized_operands}
        self._waiting = b.bitcast(waiting, ir.ArrayType(I16, BLOCK).as_pointer())
        self._tops = {k: cgutils.alloca_once_value(b, I32(0)) for k in self._codecs}

    def decode(self, length: Value) -> None:
        """Make the old state wait, for the sake of the elements that will not be updated."""
        with vector_loop(self._b, length, _WIDTH) as lane:
            operands = self._operands(I64(0), lane)
            for operand in self._codecs:
                self._keep(operand, lane, operands.load(operand)[0])

    def update(self, update: Update, run: _Run, constants: Value) -> None:
        """Update some elements, and store everything but their quantized state."""
        b = self._b
        number = update.noise_number(b, constants, b.shl(self._number, I64(BLOCK_BITS)))
        hashed = block_hash(b, number)
        place = b.add(place_in_block(b, number), b.trunc(run.lane, I32))
        ramp = cgutils.alloca_once_value(b, ramp_at(b, place))
        with vector_loop(b, run.length, _WIDTH) as ahead:
            noise = Ramp(b, hashed, b.load(ramp))
            b.store(b.add(b.load(ramp), ramp_at(b, I32(1))), ramp)
            lane = b.add(run.lane, ahead)
            operands = self._operands(b.add(run.index, ahead), lane)
            columns, _ = update.results(self._context, b, operands.load_all(), constants, noise)
            update.store(operands, columns)
            for operand in self._codecs:
                self._keep(operand, lane, columns[operand][0])
        has_overflowed = cgutils.false_bit
        for operand, codec in self._codecs.items():
            is_beyond = b.icmp_signed(">=", b.load(self._tops[operand]), I32(codec.not_finite))
            has_overflowed = b.or_(has_overflowed, is_beyond)
        with b.if_then(has_overflowed, likely=False):
            for top in self._tops.values():
                b.store(I32(0), top)
            with scalar_loop(b, run.length) as ahead:
                self._saturate(update, b.add(run.index, ahead), b.add(run.lane, ahead))

    def find_tops(self, length: Value) -> None:
        """Find each slot's greatest magnitude, which an update of the whole block does by the way."""
        b = self._b
        with vector_loop(b, length, _WIDTH) as lane:
            for operand, codec in self._codecs.items():
                bits = b.zext(b.load(self._waiting_at(operand, lane)), I32)
                keep_maximum(b, self._tops[operand], codec.magnitude(b, bits))

    def encode(self, length: Value) -> None:
        b = self._b
        for operand, codec in self._codecs.items():
            address = b.extract_value(self._addresses, operand)
            offset = codec.offset_for(b, b.load(self._tops[operand]))
            b.store(offset, codec.header_at(b, address, self._number), align=1)
            codes = codec.codes_at(b, address, self._number)
            with vector_loop(b, length, 2 * _WIDTH) as lane:
                code = codec.code_of(b, b.load(self._waiting_at(operand, lane)), b.trunc(offset, I16))
                b.store(code, b.gep(codes, [lane], inbounds=True))

    def _operands(self, index: Value, lane: Value) -> Operands:
        return Operands(self._b, self._variant.dtypes, self._addresses, index, 1, (self._number, lane))

    def _waiting_at(self, operand: int, lane: Value) -> Value:
        return self._b.gep(self._waiting, [I64([*self._codecs].index(operand)), lane], inbounds=True)

    def _keep(self, operand: int, lane: Value, value: Value) -> None:
        b = self._b
        bits = self._codecs[operand].truncate(b, value)
        b.store(b.trunc(bits, I16), self._waiting_at(operand, lane))
        keep_maximum(b, self._tops[operand], self._codecs[operand].magnitude(b, bits))

    def _saturate(self, update: Update, index: Value, lane: Value) -> None:
        b = self._b
        formats = Formats(self._context, b)
        grad = formats.widen(self._operands(index, lane).load(GRAD)[0], self._variant.grad)
        state = {
            self._variant.slots[k - FIRST_SLOT]: codec.untruncate(b, b.load(self._waiting_at(k, lane)))
            for k, codec in self._codecs.items()
        }
        saturated = update.stores.saturated(formats, grad, state)
        for operand, value in zip(self._codecs, saturated.values(), strict=True):
            self._keep(operand, lane, value)


def block_updater(variant: Variant, update: Update) -> Compiled:
    """Return the update `run(addresses, count, constants)`, which must begin at the start of a block."""

    @emits(types.void, types.UniTuple(_INT, len(variant.dtypes)), _INT, update.constants_type)
    def run(context: Context, b: Builder, addresses: Value, count: Value, constants: Value) -> None:
        with b.goto_entry_block():  # `alloca_once` would clear it in each call.
            waiting = b.alloca(ir.ArrayType(I16, BLOCK * len(variant.quantized_operands)))
        with blocks(b, count) as (number, first, length):
            block = _Block(variant, context, b, addresses, number, waiting)
            block.update(update, _Run(first, I64(0), length), constants)
            block.encode(length)

    return run


def row_updater(variant: Variant, update: Update) -> Compiled:
    """Return `run(addresses, count, constants, chosen)`, which updates the `ChosenRange` at `chosen`.

    The quantized operands are the whole table's, and the others hold only the range. No other range may have
    an element in the same block, which `block_boundary` ensures.
    """
    block_types = (types.UniTuple(_INT, len(variant.dtypes)), _INT, _INT)

    def block_at(context: Context, b: Builder, addresses: Value, number: Value, waiting: Value) -> _Block:
        return _Block(variant, context, b, addresses, number, b.inttoptr(waiting, I16.as_pointer()))

    @emits(types.void, _INT, *block_types)
    def decode(context: Context, b: Builder, length: Value, *block: Value) -> None:
        block_at(context, b, *block).decode(length)

    @emits(types.void, types.UniTuple(_INT, 3), update.constants_type, *block_types)
    def update_run(context: Context, b: Builder, run: Value, constants: Value, *block: Value) -> None:
        block_at(context, b, *block).update(update, _Run(*cgutils.unpack_tuple(b, run, 3)), constants)

    @emits(types.void, _INT, *block_types)
    def encode(context: Context, b: Builder, length: Value, *where: Value) -> None:
        block = block_at(context, b, *where)
        block.find_tops(length)
        block.encode(length)

    new_waiting = stack_words(BLOCK * len(variant.quantized_operands) // _PER_WORD)
    range_at = record_view(ChosenRange)

    def update_rows(addresses: tuple[int, ...], count: int, constants: object, where: int) -> None:
        chosen = range_at(where, 0)
        indices = int64s(chosen.indices)
        row_size = chosen.row_size
        waiting = new_waiting()
        row = quotient(chosen.start, row_size)
        column = chosen.start - row * row_size
        done = 0
        while done < count:
            number = (indices[row] * row_size + column) >> BLOCK_BITS
            first = number << BLOCK_BITS
            length = min(BLOCK, chosen.table_size - first)
            decode(length, addresses, number, waiting)
            while done < count:
                lane = indices[row] * row_size + column - first
                if lane >= length:
                    break
                run_length = min(row_size - column, length - lane)
                update_run((done, lane, run_length), constants, addresses, number, waiting)
                done += run_length
                column += run_length
                if column == row_size:
                    row += 1
                    column = 0
            encode(length, addresses, number, waiting)

    return jitable(update_rows)


@jitable
def block_boundary(position: int, size: int, indices: int, row_size: int) -> int:
    """Move a position among the chosen rows' `size` elements forward, until no block is on both its sides."""
    if position == 0:
        return 0
    row: int = quotient(position - 1, row_size)
    previous = position - 1 + (int64s(indices)[row] - row) * row_size
    next_block = (previous | BLOCK - 1) + 1
    while row * row_size < size:
        column: int = next_block - int64s(indices)[row] * row_size
        if column < row_size:
            return row * row_size + max(column, 0)
        row += 1
    return size
