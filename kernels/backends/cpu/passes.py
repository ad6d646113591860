"""A step on the CPU: every pass over every tensor, whatever its dtypes, in one compiled call.

A pass cuts its jobs into pieces by their sizes alone, so no result depends on the number of threads. Pieces
stand in a line, by cost, and a task is the pieces that start in one stretch of it.
"""

from ctypes import sizeof
from typing import Annotated, cast

from ...common.records import CELL, Object, Pointer, Record, record
from ...common.work import (
    CLEAR,
    MAX_OPERANDS,
    MEASURE,
    ONLY_COUNT,
    SURVEY,
    UPDATE,
    WHOLE_STEP,
    Job,
    Ledger,
    Triple,
    Work,
)
from ...compiler.routines import address_of_routine, call_address, call_numba, inlined, routine
from ...formats.blockwise import BLOCK_BITS
from ...formats.layout import CPU
from ...native.capi import (
    PyErr_NoMemory,
    PyEval_RestoreThread,
    PyEval_SaveThread,
    PyMem_RawFree,
    PyMem_RawMalloc,
    room,
)
from ...native.tasks import count_step
from .pool import hire, share_out
from .primitives import DEFAULT_FLOAT_MODE, Atomic, exchange, fetch_add, swap_float_mode
from .tiles import SCRATCH_BYTES, TILE

_PIECE = 1 << 14  # elements of a flat tensor
_WAKING = 18_000  # Waking a worker takes about as long as this many elements.
_TENSOR_OVERHEAD = 64  # Starting on a tensor takes about as long as this many elements.
_WORTH_THE_GIL = 1 << 13  # Fewer elements are done sooner than another thread could take it.
_MOST_LANES = 64
_TASKS_PER_THREAD = 16  # Enough for the threads to finish together.
_RECENT_GROUPS = 16


@record
class _Line(Record):
    """What the stints were last worked out for, and their totals."""

    cut: int
    version: int
    total_cost: int
    piece_count: int


@record
class Machinery(Record):
    """What one plan needs on the CPU: the addresses of Numba's functions, and memory."""

    fill: int
    decide: int
    take_norm: int
    run_tile: int  # 0 while every tensor is flat
    run_stages: int  # 0 unless the algorithm takes sums
    constant_bytes: int
    memory: Object  # a bytearray
    line: _Line
    total: Triple


@record
class Stint(Record):
    """A job's place in a pass."""

    first_cost: int
    piece_cost: int
    piece_count: int
    first_piece: int
    constants: int


@record
class _Lane(Record):
    """A stretch of tasks that is one thread's first, so that it meets the same data in every step."""

    next_task: Atomic
    padding: Annotated[Pointer[int], 7]  # to a cache line


@record
class Sweep(Record):
    lanes: Annotated[Pointer[_Lane], _MOST_LANES]
    lane_count: int
    lane_tasks: int
    work: Pointer[Work]
    kind: int
    stints: Pointer[Stint]
    sums: Pointer[Triple]
    task_cost: int
    line: Pointer[_Line]
    run_tile: int
    scratch: int
    helpers: int


@record
class _Cells(Record):
    at: Annotated[Pointer[int], max(MAX_OPERANDS, _RECENT_GROUPS)]


@record
class _Spare(Record):
    scratch: Atomic


_SPARE = _Spare()


@routine
def _line_up(sweep: Sweep, kind: int) -> None:
    work, line, cost, pieces = sweep.work[0], sweep.line[0], 0, 0
    sweep.kind = kind
    # Flat tensors are cut alike for the measure and the update.
    cut = 1 + (UPDATE if kind == SURVEY or (kind == MEASURE and not sweep.run_tile) else kind)
    if line.cut == cut and line.version == work.version:
        return
    for number in range(work.job_count):
        job, stint = work.jobs[number], sweep.stints[number]
        form = work.forms[job.form]
        route, count, each = form.routes[kind], 0, _PIECE
        if form.device == CPU and job.size and route.kernel:
            count = (job.size + _PIECE - 1) // _PIECE
            if route.geometry:
                across = (route.width + route.tile_columns - 1) // route.tile_columns
                count = across * ((job.size // route.width + route.tile_rows - 1) // route.tile_rows)
                each = job.size // count
        stint.first_cost, stint.piece_cost, stint.piece_count, stint.first_piece = cost, each, count, pieces
        if count:
            cost, pieces = cost + job.size + _TENSOR_OVERHEAD, pieces + count
    line.cut, line.version, line.total_cost, line.piece_count = cut, work.version, cost, pieces


@inlined
def _run_piece(sweep: Sweep, job: Job, stint: Stint, piece: int, scratch: int) -> None:
    form = sweep.work[0].forms[job.form]
    route, argument = form.routes[sweep.kind], stint.constants if sweep.kind == UPDATE else 0
    if sweep.kind == MEASURE or sweep.kind == SURVEY:  # Sums of its own for every piece.
        sums = sweep.sums[stint.first_piece + piece]
        sums.plain = sums.shrunk = sums.magnified = 0.0
        sums.constants, argument = stint.constants, cast(int, sums)
    addresses, start = _Cells(), 0 if route.geometry else piece * _PIECE
    for k in range(route.operand_count):
        skipped = (start >> BLOCK_BITS) * form.operands[route.first_operand + k].block_bytes
        addresses.at[k] = job.addresses[route.first_operand + k] + skipped
    if not route.geometry:
        call_numba(route.kernel, addresses, min(_PIECE, job.size - start), argument, job.noise_key + start)
        return
    across = (route.width + route.tile_columns - 1) // route.tile_columns
    row, column = piece // across * route.tile_rows, piece % across * route.tile_columns
    rows = min(route.tile_rows, job.size // route.width - row)
    columns = min(route.tile_columns, route.width - column)
    start = row * route.width + column
    operands = form.operands[route.first_operand]
    call_numba(sweep.run_tile, job, route, addresses, operands, start, rows, columns, argument, scratch)


@routine
def _drain(sweep: Sweep, scratch: int, thread: int) -> None:
    work, lanes_done = sweep.work[0], 0
    while lanes_done < sweep.lane_count:
        lane = (thread + lanes_done) % sweep.lane_count
        task = fetch_add(sweep.lanes[lane].next_task, 1)
        if task >= sweep.lane_tasks:
            lanes_done += 1
            continue
        low = (lane * sweep.lane_tasks + task) * sweep.task_cost
        high, number, after = low + sweep.task_cost, 0, work.job_count
        while low and after - number > 1:  # The last job that starts before this task.
            middle = number + after >> 1
            if sweep.stints[middle].first_cost < low:
                number = middle
            else:
                after = middle
        while number < work.job_count and sweep.stints[number].first_cost < high:
            stint, piece = sweep.stints[number], 0
            if stint.first_cost < low:
                piece = (low - stint.first_cost + stint.piece_cost - 1) // stint.piece_cost
            while piece < stint.piece_count and stint.first_cost + piece * stint.piece_cost < high:
                _run_piece(sweep, work.jobs[number], stint, piece, scratch)
                piece += 1
            number += 1


@routine
def share_pass(sweep: Sweep, kind: int) -> None:
    _line_up(sweep, kind)
    sweep.lane_count, sweep.lane_tasks = min(max(sweep.helpers, 0) + 1, _MOST_LANES), 1
    lane_cost = sweep.line[0].total_cost // sweep.lane_count + 1
    if sweep.helpers > 0:
        sweep.lane_tasks = max(lane_cost // TILE, _TASKS_PER_THREAD)
    sweep.task_cost = lane_cost // sweep.lane_tasks + 1
    for lane in range(sweep.lane_count):
        sweep.lanes[lane].next_task[0] = 0
    share_out(address_of_routine(_drain), cast(int, sweep), sweep.scratch, sweep.helpers)


@inlined
def add_up(sweep: Sweep, first: int, count: int, total: Triple) -> None:
    plain = shrunk = magnified = 0.0
    for piece in range(first, first + count):
        sums = sweep.sums[piece]
        plain, shrunk, magnified = plain + sums.plain, shrunk + sums.shrunk, magnified + sums.magnified
    total.plain, total.shrunk, total.magnified = plain, shrunk, magnified


@routine
def _measure(machinery: Machinery, sweep: Sweep) -> None:
    share_pass(sweep, MEASURE)
    add_up(sweep, 0, sweep.line[0].piece_count, machinery.total)
    work, own = sweep.work[0], Triple()
    if work.norms:
        for number in range(work.job_count):
            job, stint = work.jobs[number], sweep.stints[number]
            if work.forms[job.form].device == CPU:
                add_up(sweep, stint.first_piece, stint.piece_count, own)
                call_numba(
                    machinery.take_norm, work.norms[number], job.tensor, own.plain, own.shrunk, own.magnified
                )


@inlined
def _stand_alike(work: Work, job: Job, other: Job) -> bool:
    """Whether they get the same constants."""
    cells = cast(Pointer[int], work.ledger + sizeof(Ledger))  # As bits, by which NaN equals itself.
    alike = job.group == other.group and job.in_float64 == other.in_float64
    alike &= cells[job.counter] == cells[other.counter]
    for k in range(work.carried):
        alike &= cells[job.counter + work.first_carried + k] == cells[other.counter + work.first_carried + k]
    return alike


@routine
def fill_constants(machinery: Machinery, sweep: Sweep, rows: int, with_sums: int) -> None:
    """Most tensors have the count of the last one in their group, and share its row."""
    work, recent = sweep.work[0], _Cells()
    ledger, counts = work.ledger[0], cast(Pointer[float], work.ledger + sizeof(Ledger))
    for place in range(_RECENT_GROUPS):
        recent.at[place] = -1
    jobs, stints = work.jobs, sweep.stints
    for number in range(work.job_count):
        job = jobs[number]
        if not job.size and not work.carried:
            continue
        last = recent.at[job.group & _RECENT_GROUPS - 1]
        if last >= 0 and not with_sums and _stand_alike(work, job, jobs[last]):
            row = stints[last].constants
        else:
            row, rows = rows, rows + machinery.constant_bytes
            options, step = work.options + job.group * work.option_bytes, counts[job.counter] + 1
            carried = cast(int, counts) + (job.counter + work.first_carried) * CELL
            sums = cast(int, work.sums[number]) if with_sums else 0
            call_numba(
                machinery.fill,
                options,
                row,
                step,
                ledger.steps + 1,
                job.in_float64,
                ledger.factor,
                carried,
                sums,
                work.overall,
            )
            recent.at[job.group & _RECENT_GROUPS - 1] = number
        if stints[number].constants != row:  # A write would take it out of a worker's cache.
            stints[number].constants = row


@routine
def _count(machinery: Machinery, sweep: Sweep) -> None:
    work = sweep.work[0]
    counts, jobs = cast(Pointer[float], work.ledger + sizeof(Ledger)), work.jobs
    count_step(work)
    if not work.carried:
        return
    for number in range(work.job_count):
        row = cast(
            Pointer[float], sweep.stints[number].constants + machinery.constant_bytes - work.carried * CELL
        )
        for k in range(work.carried):
            counts[jobs[number].counter + work.first_carried + k] = row[k]


@routine
def _run_passes(machinery: Machinery, sweep: Sweep, kind: int, rows: int) -> None:
    work = sweep.work[0]
    ledger, is_whole, total = work.ledger[0], kind == WHOLE_STEP, machinery.total
    if kind == MEASURE or (is_whole and work.guarded):
        _measure(machinery, sweep)
    if is_whole:
        kind = UPDATE
        if work.guarded:
            call_numba(machinery.decide, work, total.plain, total.shrunk, total.magnified)
            kind = UPDATE if ledger.applied else CLEAR if work.zero_grads else MEASURE
    if kind == SURVEY or (kind == UPDATE and work.sums and not work.is_surveyed):
        call_address(machinery.run_stages, machinery, sweep, kind, rows)
    elif kind != MEASURE:
        if kind != CLEAR:
            fill_constants(machinery, sweep, rows, work.is_surveyed)
        if kind != ONLY_COUNT:
            share_pass(sweep, kind)
    if kind == ONLY_COUNT or (is_whole and kind == UPDATE):
        _count(machinery, sweep)


@inlined
def useful_threads(cost: int) -> int:
    """The caller wakes them one by one, so n threads take `cost / n + n * _WAKING`."""
    count = 1
    while (count + 1) * (count + 1) * _WAKING <= cost:
        count += 1
    return count


@routine
def run(machinery: Machinery, work: Work, kind: int) -> int:
    """One pass or the whole step. All that can fail or be interrupted comes before the first write."""
    sweep, stint_bytes = Sweep(), work.job_count * sizeof(Stint)
    sweep.work, sweep.run_tile, sweep.scratch = cast(Pointer[Work], work), machinery.run_tile, 0
    sweep.line = cast(Pointer[_Line], machinery.line)
    sweep.stints = cast(Pointer[Stint], room(machinery.memory, stint_bytes))
    if work.sums:
        _line_up(sweep, SURVEY)
    pieces = sweep.line[0].piece_count if work.sums else 0
    _line_up(sweep, kind if kind >= 0 else MEASURE if work.guarded else UPDATE)
    sum_bytes = max(pieces, sweep.line[0].piece_count) * sizeof(Triple)
    memory = room(machinery.memory, stint_bytes + sum_bytes + work.job_count * machinery.constant_bytes)
    sweep.stints, sweep.sums = cast(Pointer[Stint], memory), cast(Pointer[Triple], memory + stint_bytes)
    sweep.helpers = hire(useful_threads(sweep.line[0].total_cost))
    if machinery.run_tile:
        sweep.scratch = exchange(_SPARE.scratch, 0)
        if not sweep.scratch:
            sweep.scratch = PyMem_RawMalloc(SCRATCH_BYTES)
        if not sweep.scratch:
            PyErr_NoMemory()
    thread = PyEval_SaveThread() if sweep.line[0].total_cost >= _WORTH_THE_GIL else 0
    callers_mode = swap_float_mode(DEFAULT_FLOAT_MODE)
    _run_passes(machinery, sweep, kind, memory + stint_bytes + sum_bytes)
    swap_float_mode(callers_mode)
    if thread:
        PyEval_RestoreThread(thread)
    if sweep.scratch:
        PyMem_RawFree(exchange(_SPARE.scratch, sweep.scratch))
    return 0


@routine
def _step(machinery: Machinery, work: Work) -> int:
    return run(machinery, work, WHOLE_STEP)


@routine
def run_or_locate(machinery: Machinery, work: Work, kind: int) -> int:
    """`run`. Given no work, the address of the whole step, so that both come from one compilation."""
    return run(machinery, work, kind) if work else address_of_routine(_step)
