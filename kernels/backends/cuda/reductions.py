"""The GPU's kernels for an algorithm that takes sums. No atomics, so the bits never vary."""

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
from ...common.records import CELL
from ...common.work import MEAN_OPERANDS, Geometry, Reduction
from ...compiler.intrinsics import Builder, Compiled, Context, Value, emits, float64s, int64s
from . import loop
from .compiler import BLOCK, Capability, compile_ptx
from .loop import INT, PASS, block_total, grand_total, job_at, ledger_at, own_stint
from .strided import advancer, geometry_cells

# A reduction's cells. A geometry of the other axes follows.
_COUNT, _LENGTH, _TEAM_BITS, _IS_ALONG, _OPERANDS = range(5)
_STEPS = _OPERANDS + MEAN_OPERANDS
_GEOMETRY = _STEPS + MEAN_OPERANDS
_BLOCK_BITS = BLOCK.bit_length() - 1


@cache
def survey_ptx(variant: Variant, strided: bool, capability: Capability) -> str:
    """Writes each piece's sums to a row of its own. Its last argument is those rows."""

    def build() -> Any:
        update, triple = Update(variant), types.UniTuple(types.float64, SUMS)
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

        read_constants, walk = update.constants_reader(), loop.walker(variant.dtypes, 0, strided, adder)
        row_bytes = coefficients.constant_cells(variant.algorithm) * CELL

        @cuda.jit
        def survey_pieces(stints: int, count: int, jobs: int, rows: int, pieces: int) -> None:
            stint = own_stint(stints, count)
            total = block_total(
                walk(stint, jobs, (read_constants(rows + stint.job * row_bytes, 0), (0.0, 0.0, 0.0)))[1]
            )
            if cuda.threadIdx.x == 0:
                row = float64s(
                    pieces + (stint.first_piece + cuda.blockIdx.x - stint.first_block) * SUMS * CELL
                )
                row[0], row[1], row[2] = total

        return survey_pieces

    cacheable = variant.algorithm.is_cacheable
    return compile_ptx(
        build, PASS, capability, "survey", variant.identity, strided, cacheable=cacheable, blocks=2
    )


@cuda.jit
def _add_pieces(pieces: int, first_pieces: int, jobs: int, sums: int) -> None:
    number = np.int64(cuda.blockIdx.x)
    first = int64s(first_pieces)[number]
    total = grand_total(pieces + first * SUMS * CELL, int64s(first_pieces)[number + 1] - first)
    if cuda.threadIdx.x == 0:
        row = float64s(sums + number * (SUMS + 1) * CELL)
        row[0], row[1], row[2] = total
        row[SUMS] = job_at(jobs, number).size


@cache
def add_pieces_ptx(capability: Capability) -> str:
    """A block for each job."""
    return compile_ptx(lambda: _add_pieces, (INT,) * 4, capability, "add_pieces", blocks=1)


def reduction_cells(reduction: Reduction) -> tuple[list[int], int]:
    """And the blocks to launch. A team of threads takes each mean, and neighbours read side by side."""
    count, is_along = math.prod(reduction.shape), reduction.steps[1] == reduction.itemsizes[1]
    team_bits = min((reduction.length // 16).bit_length(), _BLOCK_BITS if is_along else _BLOCK_BITS - 3)
    geometry = geometry_cells(Geometry(reduction.shape, reduction.strides, (0,) * MEAN_OPERANDS, False))
    cells = [count, reduction.length, team_bits, is_along, *reduction.operands, *reduction.steps, *geometry]
    return cells, -(-count // (BLOCK >> team_bits))


@cache
def means_ptx(variant: Variant, of_rows: bool, capability: Capability) -> str:
    def build() -> Any:
        means = Means(variant, of_rows, (False,) * MEAN_OPERANDS)
        read_constants, term, store = means.read_constants, means.term_reader(), means.storer()
        locate, read = advancer(MEAN_OPERANDS), loop.address_reader(MEAN_OPERANDS)

        @cuda.jit
        def take_means(row: int, addresses: int, constants: int, ledger: int) -> None:
            if ledger and not ledger_at(ledger, 0).applied:
                return
            cells, given, thread = int64s(row), int64s(addresses), np.int64(cuda.threadIdx.x)
            team, mean_bits = 1 << cells[_TEAM_BITS], _BLOCK_BITS - cells[_TEAM_BITS]
            own, member, apart = thread & (1 << mean_bits) - 1, thread >> mean_bits, 1 << mean_bits
            if cells[_IS_ALONG]:
                own, member, apart = thread >> cells[_TEAM_BITS], thread & team - 1, 1
            number, fixed = (np.int64(cuda.blockIdx.x) << mean_bits) + own, read_constants(constants, 0)
            k, is_used = read(row + _OPERANDS * CELL), number < cells[_COUNT]
            at = locate(
                (given[k[0]], given[k[1]], given[k[2]], given[k[3]]), row + _GEOMETRY * CELL, number * is_used
            )
            shared, steps = cuda.shared.array(BLOCK, np.float64), read(row + _STEPS * CELL)
            total, index = 0.0, member
            while is_used and index < cells[_LENGTH]:
                total, index = total + term(advance(at, steps, index), 0, fixed), index + team
            shared[thread], half = total, team >> 1
            while half:
                cuda.syncthreads()
                if member < half:
                    shared[thread] += shared[thread + half * apart]
                half >>= 1
            if is_used and member == 0:
                store(at, shared[thread] / cells[_LENGTH], fixed)

        return take_means

    cacheable = variant.algorithm.is_cacheable
    return compile_ptx(
        build, (INT,) * 4, capability, "means", variant.identity, of_rows, cacheable=cacheable, blocks=2
    )
