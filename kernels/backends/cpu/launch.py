"""A plan's work on the CPU: every tensor, whatever its dtypes, in one compiled call."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from ...codegen import coefficients
from ...codegen.definition import Algorithm
from ...codegen.intrinsics import CELL, float64s, int64s
from ...codegen.verdict import STEPS, SUMS, Sums
from ...common import tables
from ...common.tables import Share, Work, address_of
from . import pool, tiles
from .loop import call_loop, clear_loop, norm_loop, update_loop
from .native import Native, caller, compile_native
from .primitives import fetch_add, stack_cells

CHUNK = tiles.TILE  # elements in a task
_ELEMENTS_PER_THREAD = 1 << 17  # With less, waking a worker costs about what it saves.
_TENSOR_OVERHEAD = 64  # Starting on a tensor takes about as long as this many elements.

_NEXT_TASK = 0  # On a cache line of its own, since every thread writes it.
_TASK_COUNT, _TASKS, _PIECES, _TENSORS, _RECORDS, _ADDRESSES, _ARGUMENTS = range(8, 15)
_TENSOR_BYTES, _ARGUMENT_BYTES, _DRAIN, _RUN_TILE = range(15, 19)
_FILL, _OPTIONS, _COHORTS, _COHORT_COUNT, _LEDGER, _JOB_CELLS = range(19, 25)

_FILL_COHORTS = types.void(*[types.int64] * 6, types.float64, types.float64)
_call_fill = caller(_FILL_COHORTS)
_stream_cells = stack_cells(tiles.MAX_STREAMS)


def _drain(job_address: int, scratch: int) -> None:
    job, streams = int64s(job_address), _stream_cells()
    tasks, addresses = int64s(job[_TASKS]), int64s(job[_ADDRESSES])
    while True:
        task = fetch_add(job_address + _NEXT_TASK * CELL, 1)
        if task >= job[_TASK_COUNT]:
            return
        for number in range(tasks[task], tasks[task + 1]):
            piece_row = job[_PIECES] + number * tables.PIECE_CELLS * CELL
            piece = int64s(piece_row)
            tensor_row = job[_TENSORS] + piece[tables.TENSOR] * job[_TENSOR_BYTES]
            tensor, start = int64s(tensor_row), piece[tables.START]
            argument = job[_ARGUMENTS] + piece[tables.CONSTANTS] * job[_ARGUMENT_BYTES]
            if tensor[tables.RECORD] != tables.FLAT:
                record = job[_RECORDS] + tensor[tables.RECORD] * CELL
                tiles.call_run_tile(
                    job[_RUN_TILE], tensor_row, piece_row, record, job[_ADDRESSES], argument, scratch
                )
                continue
            for stream in range(tensor[tables.STREAM_COUNT]):
                at = tables.FIRST_STREAM + 2 * stream
                int64s(streams)[stream] = addresses[tensor[at]] + start * tensor[at + 1]
            call_loop(
                tensor[tables.KERNEL],
                streams,
                piece[tables.COUNT],
                argument,
                tensor[tables.NOISE_KEY] + start,
            )


def _run(job_address: int, scratch: int, board: int, helpers: int, step: float, factor: float) -> None:
    job = int64s(job_address)
    if job[_FILL]:
        _call_fill(
            job[_FILL], job[_OPTIONS], job[_COHORTS], job[_ARGUMENTS], 0, job[_COHORT_COUNT], 1, step, factor
        )
        # Counted here, where Ctrl-C cannot come between the update and its count.
        float64s(job[_LEDGER])[STEPS] = step
    job[_NEXT_TASK] = 0
    pool.share_out(job[_DRAIN], job_address, scratch, board, helpers)


@cache
def _machinery() -> tuple[Callable[..., Any], int]:
    signature = types.void(*[types.int64] * 4, types.float64, types.float64)
    run = compile_native(lambda: _run, signature, "run", entry="nogil")
    return run.call, compile_native(lambda: _drain, pool.DRAIN, "drain").address


@cache
def _filler(algorithm: Algorithm) -> Native:
    return compile_native(
        lambda: coefficients.cohort_filler(algorithm),
        _FILL_COHORTS,
        "fill",
        coefficients.identity(algorithm),
        cacheable=algorithm.coefficients.cacheable,
    )


_per_thread = threading.local()


def _scratch() -> int:
    if not hasattr(_per_thread, "scratch"):
        _per_thread.memory = np.empty(tiles.SCRATCH_BYTES, np.uint8)
        _per_thread.scratch = address_of(_per_thread.memory)
    address: int = _per_thread.scratch
    return address


def _tiling(work: Work) -> tuple[int, int, int]:
    return (work.size, 1, CHUNK) if work.geometry is None else tiles.tiling(work.geometry)


class Job:
    """One kind of loop over many tensors, as tasks of about CHUNK elements that any thread may take."""

    def __init__(
        self, works: Sequence[Work], loop_for: Callable[[Any], Native], addresses: tables.Table
    ) -> None:
        tensors, self.pieces, records = tables.tabulate(
            works, lambda work: loop_for(work.kernel).address, _tiling
        )
        costs = self.pieces[:, tables.COUNT] * self.pieces[:, tables.ROWS] + _TENSOR_OVERHEAD
        totals = np.cumsum(costs)
        task_of_piece = (totals - costs) // CHUNK
        tasks = np.flatnonzero(np.concatenate(([True], task_of_piece[1:] != task_of_piece[:-1], [True])))
        self._useful_threads = min(int(totals[-1]) // _ELEMENTS_PER_THREAD, len(tasks) - 1)
        self._staged = any(work.geometry for work in works)
        self._kept: list[Any] = []
        self.cells = np.zeros(_JOB_CELLS, np.int64)
        self._address = address_of(self.cells)
        self._call, self.cells[_DRAIN] = _machinery()
        self.cells[_RUN_TILE] = tiles.tile_runner().address if self._staged else 0
        self.cells[_TASK_COUNT], self.cells[_TENSOR_BYTES] = len(tasks) - 1, tensors.strides[0]
        self.point(
            {_TASKS: tasks, _PIECES: self.pieces, _TENSORS: tensors, _RECORDS: records, _ADDRESSES: addresses}
        )

    def point(self, arrays: dict[int, NDArray[Any]]) -> None:
        for index, array in arrays.items():
            self._kept.append(array)
            self.cells[index] = address_of(array)

    def set_arguments(self, rows: NDArray[np.float64]) -> None:
        """Each piece's loop gets the address of the row that the piece names."""
        self.point({_ARGUMENTS: rows})
        self.cells[_ARGUMENT_BYTES] = rows.strides[0]

    def run(self, step: float = 0.0, factor: float = 0.0) -> None:
        board, helpers = pool.helpers(self._useful_threads) if self._useful_threads > 1 else (0, 0)
        self._call(self._address, _scratch() if self._staged else 0, board, helpers, step, factor)


class CpuLaunch:
    def __init__(self, share: Share) -> None:
        self._addresses, self._gradients = share.addresses, share.gradients
        if share.algorithm:
            job = Job(share.updates, update_loop, share.addresses)
            job.set_arguments(np.zeros((len(share.cohorts), coefficients.constant_cells(share.algorithm))))
            job.point(
                {_OPTIONS: share.options, _COHORTS: share.cohorts, _LEDGER: np.asarray(share.gate.ledger)}
            )
            job.cells[_FILL], job.cells[_COHORT_COUNT] = _filler(share.algorithm).address, len(share.cohorts)
            self.update = job.run

    def measure(self) -> Sums:
        job, partial_sums = self._norm
        partial_sums.fill(0)
        job.run()
        with np.errstate(all="ignore"):  # Two of the three sums may well be out of range.
            plain, shrunk, magnified = np.add.reduce(partial_sums).tolist()
        return plain, shrunk, magnified

    def clear(self) -> None:
        self._clearing.run()

    @cached_property
    def _norm(self) -> tuple[Job, NDArray[np.float64]]:
        job = Job(self._gradients(False), norm_loop, self._addresses)
        job.pieces[:, tables.CONSTANTS] = np.arange(len(job.pieces))  # Sums of its own for every piece.
        partial_sums = np.zeros((len(job.pieces), SUMS))
        job.set_arguments(partial_sums)
        return job, partial_sums

    @cached_property
    def _clearing(self) -> Job:
        return Job(self._gradients(True), clear_loop, self._addresses)
