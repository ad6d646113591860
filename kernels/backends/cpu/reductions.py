"""The update of an algorithm that takes sums first. Only those who use one wait for this to compile."""

from ctypes import sizeof
from typing import Annotated, cast

from ...common.records import CELL, Pointer, Record, record
from ...common.work import MARGINS, MEAN_OPERANDS, SURVEY, UPDATE, Job, TensorSums, Triple
from ...compiler.routines import address_of_routine, call_numba, routine
from ...formats.layout import CPU
from .means import AXES, COUNT, EACH, KERNEL, NDIM, OPERANDS
from .passes import Machinery, Stint, Sweep, add_up, fill_constants, share_pass, useful_threads
from .pool import share_out
from .primitives import Atomic, fetch_add

_BATCH = 1 << 18  # elements that go through all the stages together, and so are read from memory once


@record
class _Share(Record):
    cells: Pointer[int]
    bases: Annotated[Pointer[int], MEAN_OPERANDS]
    constants: int
    taken: Atomic


@routine
def _drain(share: _Share, scratch: int, thread: int) -> None:
    cells = share.cells
    while True:
        first = fetch_add(share.taken, cells[EACH])
        if first >= cells[COUNT]:
            return
        call_numba(
            cells[KERNEL],
            cells,
            share.bases,
            share.constants,
            first,
            min(first + cells[EACH], cells[COUNT]),
        )


@routine
def _take_means(cells: Pointer[int], job: Job, constants: int, helpers: int) -> None:
    """Of each reduction in a row of them, which ends with a 0."""
    share = _Share()
    while cells[KERNEL]:
        share.cells, share.constants, share.taken[0] = cells, constants, 0
        for k in range(MEAN_OPERANDS):
            share.bases[k] = job.addresses[cells[OPERANDS + k]]
        share_out(
            address_of_routine(_drain), cast(int, share), 0, helpers if cells[COUNT] > cells[EACH] else 0
        )
        cells = cast(Pointer[int], cells + (AXES + cells[NDIM] * (1 + MEAN_OPERANDS)) * CELL)


@routine
def _survey(machinery: Machinery, sweep: Sweep, rows: int) -> None:
    work, total = sweep.work[0], Triple()
    fill_constants(machinery, sweep, rows, False)
    for number in range(work.job_count):
        job = work.jobs[number]
        cells = work.forms[job.form].routes[MARGINS].geometry
        if cells and work.forms[job.form].device == CPU:
            helpers = min(sweep.helpers, useful_threads(job.size) - 1)
            _take_means(cast(Pointer[int], cells), job, sweep.stints[number].constants, helpers)
    share_pass(sweep, SURVEY)
    for number in range(work.job_count):
        add_up(sweep, sweep.stints[number].first_piece, sweep.stints[number].piece_count, total)
        own = work.sums[number]
        own.values[0], own.values[1], own.values[2] = total.plain, total.shrunk, total.magnified
        own.size = float(work.jobs[number].size)


@routine
def _run(machinery: Machinery, sweep: Sweep, kind: int, rows: int) -> None:
    """Takes the jobs a batch at a time, by narrowing the work to them."""
    work, stints, helpers, first = sweep.work[0], sweep.stints, sweep.helpers, 0
    jobs, sums, count = work.jobs, work.sums, work.job_count
    while first < count:
        end, cost = first, 0
        while end < count and cost < _BATCH:
            end, cost = end + 1, cost + jobs[end].size
        work.jobs, work.job_count = cast(Pointer[Job], jobs + first * sizeof(Job)), end - first
        work.sums = cast(Pointer[TensorSums], sums + first * sizeof(TensorSums))
        sweep.stints = cast(Pointer[Stint], stints + first * sizeof(Stint))
        sweep.helpers, sweep.line[0].cut = min(helpers, useful_threads(cost) - 1), 0
        _survey(machinery, sweep, rows + first * machinery.constant_bytes)
        if kind == UPDATE:
            fill_constants(machinery, sweep, rows + first * machinery.constant_bytes, True)
            share_pass(sweep, UPDATE)
        first = end
    work.jobs, work.sums, work.job_count = jobs, sums, count
    sweep.stints, sweep.helpers, sweep.line[0].cut = stints, helpers, 0


@routine
def locate() -> int:
    return address_of_routine(_run)
