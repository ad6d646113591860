"""Queues a step's passes in one turn: an upload of what has changed, and a launch for each kind of kernel."""

from ctypes import sizeof
from typing import Annotated, cast

from ...codegen.decision import SUMS
from ...common.records import CELL, Object, Pointer, Record, record
from ...common.work import (
    CLEAR,
    MARGINS,
    MEASURE,
    SURVEY,
    UPDATE,
    WHOLE_STEP,
    Job,
    Ledger,
    Norm,
    TensorSums,
    Triple,
    Work,
)
from ...compiler.routines import inlined, routine
from ...native.capi import room
from ...native.tasks import count_step
from .batches import Batch, Stint, arrange, count_pieces
from .blocks import Block, forget, put, reserve, send_changes, unsent_size
from .compiler import BLOCK
from .queues import Turn, begin, copy, fetch_reply, finish, launch, look_at

_PASSES = MARGINS  # Those before it go piece by piece.
_ADDRESSES = Job.addresses.offset  # type: ignore[attr-defined]
_ROW_OF_SUMS = SUMS * CELL


@record
class Launches(Record):
    """One pass's."""

    batches: Pointer[Batch]
    count: int
    stints: int  # on the device


@record
class Places(Record):
    """Where this step has each of its tables on the device."""

    options: int
    overall: int
    jobs: int
    first_pieces: int
    tensor_sums: int
    constants: int  # a row for each job
    pieces: int  # a row of sums for each
    totals: int  # of a measure that decides nothing. The norms follow.


@record
class Machinery(Record):
    """One plan's, on one GPU."""

    turn: Turn
    device: int
    memory: Object  # a bytearray
    tables: Block  # what the host writes
    counts: Block  # The norms follow them, and come back with them.
    scratch: Block  # what only kernels write

    fill: int  # These three are kernels.
    decide: int
    add_pieces: int
    constant_bytes: int  # in each job's row

    places: Places
    passes: Annotated[Pointer[Launches], _PASSES]
    total: Triple  # of the last measure


@record
class Means(Record):
    """A launch that comes before a job's survey. Its route has a row of these, ended by no kernel."""

    kernel: int
    blocks: int
    reduction: int  # the address of its cells


# Each kernel's arguments, in its order.


@record
class _ForPass(Record):
    stints: int
    count: int
    jobs: int
    rows: int
    ledger: int


@record
class _ForDecide(Record):
    partial_sums: int
    first_pieces: int
    jobs: int
    job_count: int
    norms: int
    result: int
    decides: int
    overflows: int
    clip_norm: float
    weight: float


@record
class _ForFill(Record):
    jobs: int
    job_count: int
    options: int
    rows: int
    ledger_row: int
    decided: int
    counting: int
    first_carried: int
    sums: int
    overall: int
    step: float
    factor: float


@record
class _ForMeans(Record):
    row: int
    addresses: int
    constants: int
    ledger: int


@record
class _ForAddPieces(Record):
    pieces: int
    first_pieces: int
    jobs: int
    sums: int


@inlined
def _passes_of(work: Work, kind: int) -> int:
    """A bit for each."""
    passes = 1 << (UPDATE if kind == WHOLE_STEP else kind)
    if kind == WHOLE_STEP and work.guarded:
        passes |= 1 << MEASURE | (work.zero_grads != 0) << CLEAR
    return passes | (passes & 1 << UPDATE and work.sums and not work.is_surveyed) << SURVEY


@routine
def _lay_out(machinery: Machinery, work: Work, passes: int) -> None:
    """The tables follow each other in one block, so that all their changes take one upload."""
    tables, places, count = machinery.tables, machinery.places, work.job_count
    option_bytes, overall_bytes = work.group_count * work.option_bytes, 2 * work.carried * CELL
    job_bytes = sizeof(Job) + CELL + _PASSES * sizeof(Stint) + sizeof(TensorSums)
    reserve(tables, option_bytes + overall_bytes + count * job_bytes + CELL)
    start = room(machinery.memory, (count + 1) * (CELL + sizeof(Stint) + _PASSES * sizeof(Batch)))
    first_pieces, stints = cast(Pointer[int], start), cast(Pointer[Stint], start + (count + 1) * CELL)

    places.options, end = put(tables, 0, work.options, option_bytes), option_bytes
    if work.overall:
        places.overall, end = put(tables, end, work.overall, overall_bytes), end + overall_bytes
    places.jobs, end = put(tables, end, work.jobs, count * sizeof(Job)), end + count * sizeof(Job)
    first_pieces[count] = 0
    if passes & (1 << MEASURE | 1 << SURVEY):
        count_pieces(work, machinery.device, first_pieces)
        places.first_pieces = put(tables, end, first_pieces, (count + 1) * CELL)
        end += (count + 1) * CELL
    for kind in range(_PASSES):
        own = machinery.passes[kind]
        own.batches = cast(Pointer[Batch], stints + count * (sizeof(Stint) + kind * sizeof(Batch)))
        own.count = arrange(work, kind, machinery.device, stints, own.batches) if passes >> kind & 1 else 0
        if own.count:
            last = own.batches[own.count - 1]
            size = (last.first_stint + last.stint_count) * sizeof(Stint)
            own.stints, end = put(tables, end, stints, size), end + size

    constant_bytes, piece_bytes = count * machinery.constant_bytes, first_pieces[count] * _ROW_OF_SUMS
    sum_bytes = count * sizeof(TensorSums)
    reserve(machinery.scratch, constant_bytes + piece_bytes + sum_bytes + _ROW_OF_SUMS + count * sizeof(Norm))
    places.constants = machinery.scratch.address
    places.pieces = places.constants + constant_bytes
    places.tensor_sums = places.pieces + piece_bytes
    places.totals = places.tensor_sums + sum_bytes
    if work.is_surveyed and passes == 1 << UPDATE:
        places.tensor_sums = put(tables, end, work.sums, sum_bytes)


@routine
def _put_counts(counts: Block, work: Work, size: int, decides: bool, is_ahead: bool) -> None:
    reserve(counts, size + size // CELL * sizeof(Norm))  # No counter has two jobs.
    if not decides:  # Then no kernel reads the ledger, and none keeps it up to date.
        put(counts, sizeof(Ledger), work.ledger + sizeof(Ledger), size - sizeof(Ledger))
        return
    forget(counts)
    if not is_ahead:
        put(counts, 0, work.ledger, size)
        counts.known = 0


@routine
def _launch_pass(machinery: Machinery, kind: int, rows: int, ledger: int) -> None:
    own, given = machinery.passes[kind], _ForPass()
    given.jobs, given.rows, given.ledger = machinery.places.jobs, rows, ledger
    for number in range(own.count):
        batch = own.batches[number]
        given.stints, given.count = own.stints + batch.first_stint * sizeof(Stint), batch.stint_count
        launch(machinery.turn, batch.kernel, batch.blocks, given, sizeof(_ForPass))


@routine
def _measure(machinery: Machinery, work: Work, result: int, norms: int, decides: bool) -> None:
    places, given = machinery.places, _ForDecide()
    _launch_pass(machinery, MEASURE, places.pieces, 0)
    given.partial_sums, given.first_pieces = places.pieces, places.first_pieces
    given.jobs, given.job_count, given.norms, given.result = places.jobs, work.job_count, norms, result
    given.decides, given.overflows = decides, work.overflows
    given.clip_norm, given.weight = work.clip_norm, work.weight
    launch(machinery.turn, machinery.decide, 1 + work.job_count if norms else 1, given, sizeof(_ForDecide))


@routine
def _fill_constants(machinery: Machinery, work: Work, verdict: int, counting: bool, sums: int) -> None:
    """`verdict`: the ledger's address if the step is decided on the device, and else 0."""
    places, given = machinery.places, _ForFill()
    given.jobs, given.job_count, given.options = places.jobs, work.job_count, places.options
    given.rows, given.ledger_row = places.constants, machinery.counts.address
    given.decided, given.counting, given.first_carried = verdict != 0, counting, work.first_carried
    given.sums, given.overall = sums, places.overall if work.overall else 0
    given.step, given.factor = work.ledger[0].steps + 1, work.ledger[0].factor
    launch(machinery.turn, machinery.fill, (work.job_count + BLOCK - 1) // BLOCK, given, sizeof(_ForFill))


@routine
def _take_means(machinery: Machinery, work: Work, verdict: int) -> None:
    given = _ForMeans()
    for number in range(work.job_count):
        form = work.forms[work.jobs[number].form]
        means = cast(Means, form.routes[MARGINS].geometry if form.device == machinery.device else 0)
        given.addresses, given.ledger = machinery.places.jobs + number * sizeof(Job) + _ADDRESSES, verdict
        given.constants = machinery.places.constants + number * machinery.constant_bytes
        while means and means.kernel:
            given.row = means.reduction
            launch(machinery.turn, means.kernel, means.blocks, given, sizeof(_ForMeans))
            means = cast(Means, cast(int, means) + sizeof(Means))


@routine
def _survey(machinery: Machinery, work: Work, verdict: int) -> None:
    places, given = machinery.places, _ForAddPieces()
    _fill_constants(machinery, work, verdict, False, 0)
    _take_means(machinery, work, verdict)
    _launch_pass(machinery, SURVEY, places.constants, places.pieces)
    given.pieces, given.first_pieces = places.pieces, places.first_pieces
    given.jobs, given.sums = places.jobs, places.tensor_sums
    launch(machinery.turn, machinery.add_pieces, work.job_count, given, sizeof(_ForAddPieces))


@routine
def _count(counts: Block, work: Work) -> None:
    """On the host, what the device has been told to count for itself."""
    count_step(work)
    mirrored = cast(Pointer[float], counts.mirror + sizeof(Ledger))
    for number in range(work.job_count):
        mirrored[work.jobs[number].counter] += 1


@routine
def _await_reply(machinery: Machinery, work: Work, kind: int, size: int) -> None:
    turn, total = machinery.turn, machinery.total
    staging = turn.staging[0]
    turn.status = look_at(turn.queue, staging.event, True)
    if kind == SURVEY:
        copy(work.sums, staging.address, size)
    else:
        copy(cast(int, total), staging.address, _ROW_OF_SUMS)
        norms = cast(Pointer[Norm], staging.address + _ROW_OF_SUMS)
        if work.norms:
            for number in range(work.job_count):
                work.norms[number].value += norms[number].value  # Those of other devices' jobs are 0 here.
    staging.is_lent = False


@routine
def run(machinery: Machinery, work: Work, kind: int, count_bytes: int, is_ahead: bool) -> int:
    """One pass, or the WHOLE_STEP. Returns the driver's status.

    A MEASURE or a SURVEY waits for its results. A guarded step leaves its counts and norms on their way to
    the turn's staging. `is_ahead`: whether the device has such counts that the host has yet to read.
    """
    turn, counts, places, passes = machinery.turn, machinery.counts, machinery.places, _passes_of(work, kind)
    decides, norm_bytes = kind == WHOLE_STEP and work.guarded != 0, work.job_count * sizeof(Norm)
    turn.has_begun = False
    _lay_out(machinery, work, passes)
    if passes & (1 << UPDATE | 1 << SURVEY):
        _put_counts(counts, work, count_bytes, decides, is_ahead)
    verdict = reply = reply_size = 0
    if decides:
        verdict, reply, reply_size = counts.address, counts.address, count_bytes + norm_bytes
    elif kind == MEASURE:
        reply, reply_size = places.totals, _ROW_OF_SUMS + (norm_bytes if work.norms else 0)
    elif kind == SURVEY:
        reply, reply_size = places.tensor_sums, work.job_count * sizeof(TensorSums)

    begin(turn, reply_size, unsent_size(machinery.tables) + unsent_size(counts))
    send_changes(turn, machinery.tables)
    send_changes(turn, counts)
    if decides:
        _measure(machinery, work, reply, reply + count_bytes, True)
    elif kind == MEASURE:
        _measure(machinery, work, reply, reply + _ROW_OF_SUMS if work.norms else 0, False)
    if passes >> SURVEY & 1:
        _survey(machinery, work, verdict)
    if passes >> UPDATE & 1:
        _fill_constants(machinery, work, verdict, kind == WHOLE_STEP, places.tensor_sums if work.sums else 0)
        _launch_pass(machinery, UPDATE, places.constants, verdict)
    _launch_pass(machinery, CLEAR, 0, verdict)
    fetch_reply(turn, reply, reply_size)
    finish(turn)

    if turn.status:
        forget(counts)  # The device may have counted.
    elif kind == WHOLE_STEP and not decides:
        _count(counts, work)
    elif reply_size and not decides:
        _await_reply(machinery, work, kind, reply_size)
    return turn.status
