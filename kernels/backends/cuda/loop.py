"""The GPU's kernels. Each block takes one piece of one tensor, so one launch covers any number of them."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import cuda, types

from ...codegen import coefficients
from ...codegen import verdict as gate
from ...codegen.definition import Algorithm
from ...codegen.element import Streams, Update, Variant
from ...codegen.formats import STORAGE, Formats
from ...codegen.intrinsics import (
    CELL,
    I64,
    Builder,
    Compiled,
    Context,
    Value,
    emit_call,
    emits,
    float64s,
    int64s,
    jitable,
)
from ...codegen.verdict import SUMS
from ...common import tables
from ...common.dtypes import ITEMSIZE, compute_type
from ...plan.geometry import byte_offset
from .compiler import BLOCK, Capability, compile_ptx

_INT = types.int64
# (pieces, tensors, bytes in a tensor's row, records, addresses, arguments, ledger or 0)
_SWEEP = (_INT,) * 7
_WIDEST_ACCESS = 16  # bytes
_VALUES_IN_80_REGISTERS = 24  # Three blocks leave a thread that many registers, and two leave it 128.

# The gate's three sums in float32, since many GPUs are slow at float64. A thread adds few enough squares
# for one of the three to stay in range.
_SHRINK32, _MAGNIFY32, _LEAST_ACCURATE32 = 2.0**-70, 2.0**95, 2.0**-80


@jitable
def _stream_address(stream: int, tensor_row: int, address_list: int, record: int, position: int) -> int:
    address: int = int64s(address_list)[int64s(tensor_row)[tables.FIRST_STREAM + 2 * stream]]
    return address + byte_offset(int64s(record), stream, position) if record else address


def _locator(count: int) -> Compiled:
    """`locate(tensor_row, address_list, record, position)`: that element in each stream, or with no record,
    each stream's start."""
    result = types.UniTuple(_INT, count)

    @emits(result, *[_INT] * 4)
    def locate(context: Context, b: Builder, *where: Value) -> Value:
        found = [
            emit_call(context, b, _stream_address, [_INT] * 5, [I64(k), *where])[1] for k in range(count)
        ]
        return context.make_tuple(b, result, found)

    return locate


def _alignment_test(dtypes: Sequence[str], lanes: int) -> Compiled:
    @emits(types.boolean, types.UniTuple(_INT, len(dtypes)))
    def are_aligned(context: Context, b: Builder, addresses: Value) -> Value:
        stray = I64(0)
        for stream, dtype in enumerate(dtypes):
            stray = b.or_(stray, b.and_(b.extract_value(addresses, stream), I64(ITEMSIZE[dtype] * lanes - 1)))
        return b.icmp_unsigned("==", stray, I64(0))

    return are_aligned


def _lanes(dtypes: Sequence[str]) -> int:
    return _WIDEST_ACCESS // max(ITEMSIZE[dtype] for dtype in dtypes)


def _walker(dtypes: Sequence[str], strided: bool, visitor: Callable[[int], Compiled]) -> Compiled:
    """`walk(piece_row, tensor_row, records, address_list, carry)` over this thread's part of a piece.

    `visitor(lanes)` gives `visit(addresses, index, position, carry)`, which returns the next carry. The
    widest stream moves 128 bits a thread and the others less, so that every access is fully coalesced.
    """
    lanes = _lanes(dtypes)
    locate, are_aligned = _locator(len(dtypes)), _alignment_test(dtypes, lanes)
    visit_one, visit_many = visitor(1), visitor(lanes)

    def walk_flat(piece_row: int, tensor_row: int, records: int, address_list: int, carry: Any) -> Any:
        start, count = int64s(piece_row)[tables.START], int64s(piece_row)[tables.COUNT]
        addresses, thread = locate(tensor_row, address_list, 0, 0), np.int64(cuda.threadIdx.x)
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

    def walk_strided(piece_row: int, tensor_row: int, records: int, address_list: int, carry: Any) -> Any:
        start, count = int64s(piece_row)[tables.START], int64s(piece_row)[tables.COUNT]
        record = records + int64s(tensor_row)[tables.RECORD] * CELL
        position = start + np.int64(cuda.threadIdx.x)
        while position < start + count:
            carry = visit_one(locate(tensor_row, address_list, record, position), 0, position, carry)
            position += BLOCK
        return carry

    return jitable(walk_strided if strided else walk_flat)


@jitable
def _own_rows(pieces: int, tensors: int, tensor_bytes: int) -> tuple[Value, Value]:
    piece_row = pieces + np.int64(cuda.blockIdx.x) * tables.PIECE_CELLS * CELL
    return piece_row, tensors + int64s(piece_row)[tables.TENSOR] * tensor_bytes


@cache
def update_ptx(variant: Variant, strided: bool, capability: Capability) -> str:
    def build() -> Any:
        update = Update(variant)
        read_constants, walk = update.constants_reader(), _walker(variant.streams, strided, update.updater)
        row_bytes = coefficients.constant_cells(variant.algorithm) * CELL

        def update_pieces(
            pieces: int, tensors: int, tensor_bytes: int, records: int, addresses: int, rows: int, ledger: int
        ) -> None:
            if ledger and not int64s(ledger)[gate.APPLIED]:  # As bits, which keeps float64 out of the kernel.
                return
            piece_row, tensor_row = _own_rows(pieces, tensors, tensor_bytes)
            row = rows + int64s(piece_row)[tables.CONSTANTS] * row_bytes
            walk(
                piece_row,
                tensor_row,
                records,
                addresses,
                read_constants(row, int64s(tensor_row)[tables.NOISE_KEY]),
            )

        return update_pieces

    cacheable = variant.algorithm.rule.cacheable
    roomy = (
        variant.param == "float64" or _lanes(variant.streams) * len(variant.streams) > _VALUES_IN_80_REGISTERS
    )
    identity = ("update", variant.identity, strided)
    return compile_ptx(build, _SWEEP, capability, *identity, cacheable=cacheable, blocks=2 if roomy else 3)


@cache
def clear_ptx(dtype: str, strided: bool, capability: Capability) -> str:
    """Given a ledger, clears only after a skipped step: an applied one has done so itself."""

    def clearer(lanes: int) -> Compiled:
        @emits(_INT, types.UniTuple(_INT, 1), _INT, _INT, _INT)
        def clear(
            context: Context, b: Builder, addresses: Value, index: Value, position: Value, carry: Value
        ) -> Value:
            Streams(b, (dtype,), addresses, index, lanes).store(0, [STORAGE[dtype](0)] * lanes)
            return carry

        return clear

    def build() -> Any:
        walk = _walker((dtype,), strided, clearer)

        def clear_pieces(
            pieces: int, tensors: int, tensor_bytes: int, records: int, addresses: int, rows: int, ledger: int
        ) -> None:
            if not ledger or not int64s(ledger)[gate.APPLIED]:
                piece_row, tensor_row = _own_rows(pieces, tensors, tensor_bytes)
                walk(piece_row, tensor_row, records, addresses, 0)

        return clear_pieces

    return compile_ptx(build, _SWEEP, capability, "clear", dtype, strided)


@jitable
def _block_total(sums: gate.Sums) -> gate.Sums:
    """Added along a fixed tree, with no atomics, so the bits never vary. Only thread 0's result counts."""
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
def _widened(sums: gate.Sums) -> gate.Sums:
    plain, shrunk, magnified = np.float64(sums[0]), np.float64(sums[1]), np.float64(sums[2])
    if plain < _LEAST_ACCURATE32:
        plain = magnified * _MAGNIFY32**-2
    elif not plain < math.inf:
        plain = shrunk * _SHRINK32**-2
    return gate.three_sums(plain)


@cache
def norm_ptx(dtype: str, strided: bool, capability: Capability) -> str:
    """Writes each piece's three sums to the row that the piece names."""
    narrow, real = dtype != "float64", getattr(types, compute_type(dtype))
    scales = (1.0, _SHRINK32, _MAGNIFY32) if narrow else (1.0, gate.SHRINK, gate.MAGNIFY)
    triple = types.UniTuple(real, SUMS)

    def adder(lanes: int) -> Compiled:
        @emits(triple, types.UniTuple(_INT, 1), _INT, _INT, triple)
        def add(
            context: Context, b: Builder, addresses: Value, index: Value, position: Value, sums: Value
        ) -> Value:
            totals = [b.extract_value(sums, which) for which in range(SUMS)]
            for stored in Streams(b, (dtype,), addresses, index, lanes).load(0):
                value = Formats(context, b).widen(stored, dtype)
                scaled = [b.fmul(value, value.type(scale)) for scale in scales]
                totals = [b.fadd(total, b.fmul(x, x)) for total, x in zip(totals, scaled, strict=True)]
            return context.make_tuple(b, triple, totals)

        return add

    def build() -> Any:
        walk, zero = _walker((dtype,), strided, adder), np.dtype(compute_type(dtype)).type(0)

        def measure_pieces(
            pieces: int, tensors: int, tensor_bytes: int, records: int, addresses: int, rows: int, ledger: int
        ) -> None:
            piece_row, tensor_row = _own_rows(pieces, tensors, tensor_bytes)
            own = walk(piece_row, tensor_row, records, addresses, (zero, zero, zero))
            total = _block_total(_widened(own) if narrow else own)
            if cuda.threadIdx.x == 0:
                row = float64s(rows + int64s(piece_row)[tables.CONSTANTS] * SUMS * CELL)
                row[0], row[1], row[2] = total

        return measure_pieces

    return compile_ptx(build, _SWEEP, capability, "norm", dtype, strided)


def _decide(partial_sums: int, count: int, ledger_row: int) -> None:
    plain = shrunk = magnified = 0.0
    index = np.int64(cuda.threadIdx.x)
    while index < count:
        row = float64s(partial_sums + index * SUMS * CELL)
        plain, shrunk, magnified = plain + row[0], shrunk + row[1], magnified + row[2]
        index += BLOCK
    total = _block_total((plain, shrunk, magnified))
    if cuda.threadIdx.x == 0:
        ledger = float64s(ledger_row)
        gate.decide(ledger, total)
        ledger[gate.STEPS] += ledger[gate.APPLIED]


@cache
def decide_ptx(capability: Capability) -> str:
    """For one block."""
    return compile_ptx(lambda: _decide, (_INT,) * 3, capability, "decide", blocks=1)


@cache
def fill_ptx(algorithm: Algorithm, capability: Capability) -> str:
    """For one block. The step and the factor come from the ledger, if there is one."""

    def build() -> Any:
        fill_cohorts = jitable(coefficients.cohort_filler(algorithm))

        def fill(
            options: int, cohorts: int, rows: int, count: int, ledger: int, step: float, factor: float
        ) -> None:
            if ledger:
                step, factor = float64s(ledger)[gate.STEPS], float64s(ledger)[gate.FACTOR]
            fill_cohorts(options, cohorts, rows, np.int64(cuda.threadIdx.x), count, BLOCK, step, factor)

        return fill

    arguments = (*[_INT] * 5, types.float64, types.float64)
    identity, cacheable = coefficients.identity(algorithm), algorithm.coefficients.cacheable
    return compile_ptx(build, arguments, capability, "fill", identity, cacheable=cacheable, blocks=1)
