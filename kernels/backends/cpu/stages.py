"""The update of an algorithm that takes sums first. Only those who use one wait for this to compile."""

from ctypes import sizeof
from typing import cast

from ...codegen.routines import address_of_routine, routine
from ...common.layout import CPU
from ...common.records import Pointer
from ...common.tables import MARGINS, SURVEY, UPDATE, Job, TensorSums, Triple
from .means import take_means
from .passes import Machinery, Stint, Sweep, add_up, fill_constants, share_pass, useful_threads

_BATCH = 1 << 18  # elements that go through all the stages together, and so are read from memory once


@routine
def _survey(machinery: Machinery, sweep: Sweep, rows: int) -> None:
    work, total = sweep.work[0], Triple()
    fill_constants(machinery, sweep, rows, False)
    for number in range(work.job_count):
        job = work.jobs[number]
        cells = work.forms[job.form].routes[MARGINS].geometry
        if cells and work.forms[job.form].device == CPU:
            helpers = min(sweep.helpers, useful_threads(job.size) - 1)
            take_means(cast(Pointer[int], cells), job, sweep.stints[number].constants, helpers)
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
