"""The GPU's update with quantized state.

A warp takes a block of codes. Each thread updates its share of the elements, and holds their new state in
registers until the warp has found the block's greatest magnitudes, which give the offsets.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import cuda, types
from numba.core import cgutils

from ...codegen import coefficients
from ...codegen.element import Update
from ...codegen.operands import Operands
from ...codegen.variant import Variant
from ...common.records import WORD
from ...common.work import GRAD
from ...compiler.intrinsics import I32, I64, Builder, Context, Value, emits, higher, scalar_loop
from ...formats import blockwise
from ...formats.floats import STORAGE
from ...formats.noise import Ramp, block_hash, place_in_block, ramp_at
from .compiler import BLOCK, Capability, compile_ptx
from .loop import PASS, counters_at
from .strided import MASK_BYTES, advanced, mask_at
from .walks import INT, alignment_test, lanes_of, own_chunk, own_work_item, task_addresses, task_at

_WARP = 32
_CODES = blockwise.BLOCK
_SHARE = _CODES // _WARP  # a thread's elements in one block of codes
_ROUND = BLOCK * _SHARE  # the elements that all the warps take together
_OPERANDS_IN_80_REGISTERS = 4
_OPERANDS_IN_128_REGISTERS = 6
_QUANTIZED_IN_128_REGISTERS = 3
_EVERY_THREAD = I32(-1)
_BUTTERFLY = 3  # the shuffle mode in which threads swap with those whose index differs in a given bit

State = dict[int, list[Value]]  # for each quantized operand, some elements' new values, truncated


class _Held(NamedTuple):
    """The new state of `lanes` neighbouring elements, which waits for the block's offsets."""

    place: Value
    lanes: int
    exists: Value  # It is false past the end of the tensor, where the state is 0.
    state: State


def _call_nvvm(b: Builder, name: str, result: Any, *arguments: Value) -> Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.nvvm.{name}"), arguments)


def _highest_in_warp(b: Builder, value: Value) -> Value:
    result = ir.LiteralStructType((I32, ir.IntType(1)))
    shuffle = partial(_call_nvvm, b, "shfl.sync.i32", result, _EVERY_THREAD, I32(_BUTTERFLY))
    for bit in range(_WARP.bit_length() - 1):
        theirs = shuffle(value, I32(1 << bit), I32(_WARP - 1))
        value = higher(b, value, b.extract_value(theirs, 0))
    return value


class _Share:
    """Emits one thread's share in the update of the block of codes that starts at the element `first`.

    `member` is the thread's index in its warp, and a `place` is an element's index in the block.
    """

    def __init__(
        self,
        variant: Variant,
        context: Context,
        b: Builder,
        addresses: Value,
        first: Value,
        member: Value,
        fixed: Value,
    ) -> None:
        self._update = Update(variant)
        self._dtypes = variant.dtypes
        self._zero_grads = variant.zero_grads
        self._codecs = {k: blockwise.BY_NAME[variant.dtypes[k]] for k in variant.quantized_operands}
        self._context = context
        self._b = b
        self._addresses = addresses
        self._first = first
        self._block = b.lshr(first, I64(blockwise.BLOCK_BITS))
        self._member = member
        self._fixed = fixed
        number = self._update.noise_number(b, fixed, first)
        self._hash = block_hash(b, number)
        self._first_in_noise = place_in_block(b, number)

    def update_whole(self) -> None:
        """Update a whole block whose operands are flat and aligned."""
        lanes = lanes_of(self._dtypes)
        places = [self._place(I64(0), I64(turn), lanes) for turn in range(_SHARE // lanes)]
        operands = [self._flat(place, lanes) for place in places]
        # No load can move past a store, so they all come first, and wait for the memory together.
        loads = [vector.load_all() for vector in operands]
        states = [self._step(*vector) for vector in zip(operands, loads, places, strict=True)]
        held = [
            _Held(place, lanes, cgutils.true_bit, state) for place, state in zip(places, states, strict=True)
        ]
        self._store_state(held, cgutils.true_bit)

    def update_flat(self, length: Value, is_aligned: Value) -> None:
        """Update the block's first `length` elements, if any, in vectors as far as that is possible."""
        b = self._b
        lanes = lanes_of(self._dtypes)
        tail = b.select(is_aligned, b.and_(higher(b, length, I64(0)), I64(-lanes)), I64(0))
        held = self._walk(I64(0), tail, lanes, self._flat) + self._walk(tail, length, 1, self._flat)
        self._store_state(held, b.icmp_signed(">", length, I64(0)))

    def update_strided(self, length: Value, geometry: Value) -> None:
        """Update the block's first `length` elements, if any, one at a time."""
        held = self._walk(I64(0), length, 1, partial(self._strided, geometry))
        self._store_state(held, self._b.icmp_signed(">", length, I64(0)))

    def update_masked(self, length: Value, geometry: Value, mask: Value) -> None:
        """Update those of the first `length` elements that are chosen. If none is, read no state."""
        b = self._b
        locate = partial(self._strided, b.add(geometry, I64(MASK_BYTES)))

        def is_chosen(place: Value) -> Value:
            return mask_at(b, mask, geometry, b.add(self._first, place))

        has_chosen = cgutils.alloca_once_value(b, I32(0))
        with scalar_loop(b, I64(_SHARE)) as turn:
            place = self._place(I64(0), turn, 1)
            with b.if_then(b.icmp_signed("<", place, length)), b.if_else(is_chosen(place)) as (yes, no):
                with yes:
                    b.store(I32(1), has_chosen)
                with no:
                    if self._zero_grads:
                        locate(place, 1).store(GRAD, [STORAGE[self._dtypes[GRAD]](0)])
        is_touched = cgutils.is_true(b, _highest_in_warp(b, b.load(has_chosen)))
        held = self._walk(I64(0), b.select(is_touched, length, I64(0)), 1, locate, is_chosen)
        self._store_state(held, is_touched)

    def _walk(
        self,
        begin: Value,
        end: Value,
        lanes: int,
        locate: Callable[[Value, int], Operands],
        is_chosen: Callable[[Value], Value] | None = None,
    ) -> list[_Held]:
        """Update the places from `begin` to `end` in a loop, which compiles faster than copies of its body.

        Registers cannot be indexed, so the new state moves along a queue of them as the loop turns.
        """
        b = self._b
        turns = _SHARE // lanes
        queues = {k: [cgutils.alloca_once_value(b, I32(0)) for _ in range(_SHARE)] for k in self._codecs}

        def enqueue(state: State) -> None:
            for k, values in state.items():
                for value, register in zip(values, queues[k][-lanes:], strict=True):
                    b.store(value, register)

        with scalar_loop(b, I64(turns)) as turn:
            for queue in queues.values():
                moved = [*map(b.load, queue[lanes:]), *[I32(0)] * lanes]
                for value, register in zip(moved, queue, strict=True):
                    b.store(value, register)
            place = self._place(begin, turn, lanes)
            with b.if_then(b.icmp_signed("<", place, end)):
                if is_chosen:
                    old = self._flat(place, lanes)
                    enqueue({k: [codec.truncate(b, *old.load(k))] for k, codec in self._codecs.items()})
                with b.if_then(is_chosen(place)) if is_chosen else nullcontext():
                    operands = locate(place, lanes)
                    enqueue(self._step(operands, operands.load_all(), place))
        held = []
        for turn in range(turns):
            place = self._place(begin, I64(turn), lanes)
            state = {k: [*map(b.load, queue[turn * lanes :][:lanes])] for k, queue in queues.items()}
            held.append(_Held(place, lanes, b.icmp_signed("<", place, end), state))
        return held

    def _place(self, begin: Value, turn: Value, lanes: int) -> Value:
        b = self._b
        return b.add(begin, b.mul(b.add(self._member, b.mul(turn, I64(_WARP))), I64(lanes)))

    def _flat(self, place: Value, lanes: int) -> Operands:
        index = self._b.add(self._first, place)
        return Operands(self._b, self._dtypes, self._addresses, index, lanes, (self._block, place))

    def _strided(self, geometry: Value, place: Value, lanes: int) -> Operands:
        addresses = advanced(self._b, self._addresses, geometry, self._b.add(self._first, place))
        return Operands(self._b, self._dtypes, addresses, I64(0), lanes, (self._block, place))

    def _step(self, operands: Operands, loaded: list[list[Value]], place: Value) -> State:
        """Update the `loaded` elements, and store everything but their quantized state."""
        b = self._b
        in_noise = b.add(self._first_in_noise, b.trunc(place, I32))
        ramps = [ramp_at(b, b.add(in_noise, I32(lane))) for lane in range(len(loaded[0]))]
        noises = [Ramp(b, self._hash, ramp) for ramp in ramps]
        columns, _ = self._update.results(self._context, b, loaded, self._fixed, *noises)
        self._update.store(operands, columns)
        return {k: [codec.truncate(b, value) for value in columns[k]] for k, codec in self._codecs.items()}

    def _store_state(self, held: Sequence[_Held], exists: Value) -> None:
        """Agree on the offsets with the rest of the warp, and store the codes and the block's headers."""
        b = self._b
        offsets = {}
        for k, codec in self._codecs.items():
            sizes = [codec.magnitude(b, bits) for piece in held for bits in piece.state[k]]
            offsets[k] = codec.offset_for(b, _highest_in_warp(b, reduce(partial(higher, b), sizes)))
        for piece in held:
            with b.if_then(piece.exists):
                operands = self._flat(piece.place, piece.lanes)  # Codes are flat in any geometry.
                for k, codec in self._codecs.items():
                    operands.store(k, [codec.code_of(b, bits, offsets[k]) for bits in piece.state[k]])
        # Every thread must be done with the old offsets before they are overwritten.
        _call_nvvm(b, "bar.warp.sync", ir.VoidType(), _EVERY_THREAD)
        with b.if_then(b.and_(exists, b.icmp_signed("==", self._member, I64(0)))):
            for k, codec in self._codecs.items():
                b.store(offsets[k], codec.header_at(b, b.extract_value(self._addresses, k), self._block))


def _build(variant: Variant, strided: bool, masked: bool) -> Any:
    update = Update(variant)
    share_types = (types.UniTuple(INT, len(variant.dtypes)), INT, INT, update.constants_type)

    @emits(types.void, *share_types)
    def update_whole(context: Context, b: Builder, *share: Value) -> None:
        _Share(variant, context, b, *share).update_whole()

    @emits(types.void, INT, types.boolean, INT, INT, *share_types)
    def update_any(
        context: Context,
        b: Builder,
        length: Value,
        is_aligned: Value,
        geometry: Value,
        mask: Value,
        *share: Value,
    ) -> None:
        if masked:
            _Share(variant, context, b, *share).update_masked(length, geometry, mask)
        elif strided:
            _Share(variant, context, b, *share).update_strided(length, geometry)
        else:
            _Share(variant, context, b, *share).update_flat(length, is_aligned)

    read_constants = update.constants_reader()
    read_addresses = task_addresses(0, len(variant.dtypes))
    are_aligned = alignment_test(variant.dtypes, lanes_of(variant.dtypes))
    row_bytes = coefficients.constant_words(variant.algorithm) * WORD

    @cuda.jit
    def update_blocks(work_items: int, count: int, tasks: int, rows: int, counters: int) -> None:
        if counters and not counters_at(counters, 0).applied:
            return
        work_item = own_work_item(work_items, count)
        fixed = read_constants(rows + work_item.task * row_bytes, task_at(tasks, work_item.task).noise_key)
        addresses = read_addresses(work_item, tasks)
        start, left = own_chunk(work_item, tasks)
        thread = np.int64(cuda.threadIdx.x)
        member = thread & _WARP - 1
        skipped = (thread - member) * _SHARE  # what the warps before this one take in each round
        is_aligned = are_aligned(addresses)
        if not strided:
            while is_aligned and left >= _ROUND:
                update_whole(addresses, start + skipped, member, fixed)
                start += _ROUND
                left -= _ROUND
        mask = task_at(tasks, work_item.task).row_indices
        while left > 0:
            length = min(left - skipped, _CODES)
            update_any(
                length, is_aligned, work_item.geometry, mask, addresses, start + skipped, member, fixed
            )
            start += _ROUND
            left -= _ROUND

    return update_blocks


def _blocks(variant: Variant) -> int:
    """Return the most blocks that fit on a multiprocessor without spilling registers.

    A thread holds its share of every operand at once. Three blocks leave it 80 registers, and two leave 128.
    """
    dtypes = variant.dtypes
    has_many = (
        len(dtypes) > _OPERANDS_IN_128_REGISTERS
        or len(variant.quantized_operands) > _QUANTIZED_IN_128_REGISTERS
    )
    if has_many or "float64" in dtypes:
        return 1
    is_plain = not (variant.flags.bounded or variant.flags.cautious)
    return 3 if is_plain and len(dtypes) <= _OPERANDS_IN_80_REGISTERS else 2


@cache
def update_ptx(variant: Variant, strided: bool, capability: Capability, masked: bool = False) -> str:
    ptx = compile_ptx(
        lambda: _build(variant, strided, masked),
        PASS,
        capability,
        "quantized update",
        strided,
        masked,
        blocks=_blocks(variant),
        subject=variant.subject,
    )
    # Unless an operation names its rounding, ptxas may fuse it with the next. It does so for some of a
    # thread's elements and not for others, so the bits would depend on the layout.
    return re.sub(r"\b(add|sub|mul)\.(f32|f64)\b", r"\1.rn.\2", ptx)
