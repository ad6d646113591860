"""Queues a step's passes as one submission: an upload of what has changed, and a launch for each kernel."""

from ctypes import sizeof
from typing import Annotated, cast

from ...codegen.decision import SUMS
from ...common.records import WORD, Object, Pointer, Record, record
from ...common.work import (
    CLEAR,
    MEANS,
    MEASURE,
    REDUCE,
    UPDATE,
    WHOLE_STEP,
    Norm,
    StepCounters,
    Task,
    TensorSums,
    Triple,
    Work,
)
from ...compiler.routines import inlined, routine
from ...native.capi import room
from ...native.tasks import count_step
from .batches import Batch, WorkItem, arrange, count_chunks
from .blocks import Block, forget, put, reserve, send_changes, unsent_size
from .compiler import BLOCK
from .queues import Submission, begin, copy, fetch_reply, finish, launch_kernel, poll_event

AXIS_MEANS = 3  # A factored moment needs the means of the rows, of the columns, and of the rows' means.
_PASSES = MEANS + AXIS_MEANS
_ROW_OF_SUMS = SUMS * WORD
ONLY_DECIDE = -3  # This is the start of a guarded WHOLE_STEP, up to the readback of its norms.


@record
class PassBatches(Record):
    """The kernel launches of one pass."""

    batches: Pointer[Batch]
    count: int
    work_items: int  # their address on the device


@record
class Places(Record):
    """The device address of each of this step's tables."""

    options: int
    overall: int
    tasks: int
    first_chunks: int
    tensor_sums: int
    norms: int  # each task's, if its constants depend on it; or 0
    constants: int  # a row for each task
    chunks: int  # a row of sums for each chunk
    totals: int  # the sums of a measure pass that makes no skip decision, followed by the norms


@record
class BackendContext(Record):
    """The lasting state of one CUDA back end."""

    submission: Submission
    device: int
    memory: Object  # a bytearray in which the host builds the tables
    tables: Block  # what the host writes
    counts: Block  # the step counters and counts, then the norms, which are read back with them
    scratch: Block  # what only kernels write

    fill: int  # These three are kernels.
    decide: int
    add_chunks: int
    constant_bytes: int  # the size of a row of constants

    places: Places
    passes: Annotated[Pointer[PassBatches], _PASSES]
    total: Triple  # the result of the last measure pass


# Each of the next records holds one kernel's arguments, in the order of its parameters.


@record
class _ForPass(Record):
    work_items: int
    count: int
    tasks: int
    rows: int
    counters: int


@record
class _ForDecide(Record):
    partial_sums: int
    first_chunks: int
    tasks: int
    task_count: int
    norms: int
    result: int
    decides: int
    overflows: int
    clip_norm: float
    weight: float


@record
class _ForFill(Record):
    tasks: int
    task_count: int
    options: int
    rows: int
    counters_row: int
    decided: int
    counting: int
    first_carried: int
    sums: int
    overall: int
    norms: int
    step: float
    factor: float


@record
class _ForAddChunks(Record):
    chunks: int
    first_chunks: int
    tasks: int
    sums: int


@inlined
def _passes_of(work: Work, kind: int) -> int:
    """Return a mask with a bit for each pass that must run."""
    if kind == ONLY_DECIDE:
        return 1 << MEASURE
    passes = 1 << (UPDATE if kind == WHOLE_STEP else kind)
    if kind == WHOLE_STEP and work.guarded:
        passes |= 1 << MEASURE | (work.zero_grads != 0) << CLEAR
    if kind == REDUCE and work.clips_tensors and not work.norms:
        passes |= 1 << MEASURE
    return passes | (passes & 1 << UPDATE and work.sums and not work.is_reduced) << REDUCE


@routine
def _lay_out(context: BackendContext, work: Work, passes: int, sends_norms: bool) -> None:
    """Build the step's tables one after another in one block, so that all their changes take one upload."""
    tables = context.tables
    places = context.places
    count = work.task_count
    option_bytes = work.group_count * work.option_bytes
    overall_bytes = 2 * work.carried * WORD
    task_bytes = sizeof(Task) + WORD + _PASSES * sizeof(WorkItem) + sizeof(TensorSums) + sizeof(Norm)
    reserve(tables, option_bytes + overall_bytes + count * task_bytes + WORD)
    start = room(context.memory, (count + 1) * (WORD + sizeof(WorkItem) + _PASSES * sizeof(Batch)))
    first_chunks = cast(Pointer[int], start)
    work_items = cast(Pointer[WorkItem], start + (count + 1) * WORD)

    places.options = put(tables, 0, work.options, option_bytes)
    end = option_bytes
    if work.overall:
        places.overall = put(tables, end, work.overall, overall_bytes)
        end = end + overall_bytes
    places.tasks = put(tables, end, work.tasks, count * sizeof(Task))
    end = end + count * sizeof(Task)
    first_chunks[count] = 0
    if passes & (1 << MEASURE | 1 << REDUCE):
        count_chunks(work, context.device, first_chunks)
        places.first_chunks = put(tables, end, first_chunks, (count + 1) * WORD)
        end += (count + 1) * WORD
    for kind in range(_PASSES):
        arranged = context.passes[kind]
        arranged.batches = cast(
            Pointer[Batch], work_items + count * (sizeof(WorkItem) + kind * sizeof(Batch))
        )
        is_due = passes >> (kind if kind < MEANS else REDUCE) & 1
        arranged.count = arrange(work, kind, context.device, work_items, arranged.batches) if is_due else 0
        if arranged.count:
            last = arranged.batches[arranged.count - 1]
            size = (last.first_work_item + last.work_item_count) * sizeof(WorkItem)
            arranged.work_items = put(tables, end, work_items, size)
            end = end + size

    constant_bytes = count * context.constant_bytes
    chunk_bytes = first_chunks[count] * _ROW_OF_SUMS
    sum_bytes = count * sizeof(TensorSums)
    reserve(context.scratch, constant_bytes + chunk_bytes + sum_bytes + _ROW_OF_SUMS + count * sizeof(Norm))
    places.constants = context.scratch.address
    places.chunks = places.constants + constant_bytes
    places.tensor_sums = places.chunks + chunk_bytes
    places.totals = places.tensor_sums + sum_bytes
    places.norms = 0
    if sends_norms:
        places.norms = put(tables, end, work.norms, count * sizeof(Norm))
        end = end + count * sizeof(Norm)
    if work.is_reduced and passes == 1 << UPDATE:
        places.tensor_sums = put(tables, end, work.sums, sum_bytes)


@routine
def _put_counts(counts: Block, work: Work, size: int, decides: bool, is_ahead: bool) -> None:
    """Put the host's counts in the mirror, unless the device is ahead and already has newer ones."""
    reserve(counts, size + size // WORD * sizeof(Norm))  # A count has at most one task, and so one norm.
    if not decides:  # No kernel then reads or updates the step counters, so they are left out.
        put(counts, sizeof(StepCounters), work.counters + sizeof(StepCounters), size - sizeof(StepCounters))
        return
    forget(counts)
    if not is_ahead:
        put(counts, 0, work.counters, size)
        counts.known = 0


@routine
def _launch_pass(context: BackendContext, kind: int, rows: int, counters: int) -> None:
    arranged = context.passes[kind]
    given = _ForPass()
    given.tasks = context.places.tasks
    given.rows = rows
    given.counters = counters
    for number in range(arranged.count):
        batch = arranged.batches[number]
        given.work_items = arranged.work_items + batch.first_work_item * sizeof(WorkItem)
        given.count = batch.work_item_count
        launch_kernel(context.submission, batch.kernel, batch.blocks, given, sizeof(_ForPass))


@routine
def _measure(context: BackendContext, work: Work, result: int, norms: int, decides: bool) -> None:
    places = context.places
    given = _ForDecide()
    _launch_pass(context, MEASURE, places.chunks, 0)
    given.partial_sums = places.chunks
    given.first_chunks = places.first_chunks
    given.tasks = places.tasks
    given.task_count = work.task_count
    given.norms = norms
    given.result = result
    given.decides = decides
    given.overflows = work.overflows
    given.clip_norm = work.clip_norm
    given.weight = work.weight
    launch_kernel(
        context.submission, context.decide, 1 + work.task_count if norms else 1, given, sizeof(_ForDecide)
    )


@routine
def _fill_constants(context: BackendContext, work: Work, decision: int, counting: bool, sums: int) -> None:
    """Launch the fill kernel. `decision` is the step counters' address if the device decides, or else 0."""
    places = context.places
    given = _ForFill()
    given.tasks = places.tasks
    given.task_count = work.task_count
    given.options = places.options
    given.rows = places.constants
    given.counters_row = context.counts.address
    given.decided = decision != 0
    given.counting = counting
    given.first_carried = work.first_carried
    given.sums = sums
    given.overall = places.overall if work.overall else 0
    given.norms = places.norms
    given.step = work.counters[0].steps + 1
    given.factor = work.counters[0].factor
    launch_kernel(
        context.submission, context.fill, (work.task_count + BLOCK - 1) // BLOCK, given, sizeof(_ForFill)
    )


@routine
def _reduce_pass(context: BackendContext, work: Work, decision: int) -> None:
    places = context.places
    given = _ForAddChunks()
    _fill_constants(context, work, decision, False, 0)
    for kind in range(MEANS, _PASSES):
        _launch_pass(context, kind, places.constants, decision)
    _launch_pass(context, REDUCE, places.constants, places.chunks)
    if not work.sums:
        return
    given.chunks = places.chunks
    given.first_chunks = places.first_chunks
    given.tasks = places.tasks
    given.sums = places.tensor_sums
    launch_kernel(context.submission, context.add_chunks, work.task_count, given, sizeof(_ForAddChunks))


@routine
def _count(counts: Block, work: Work) -> None:
    """Count the step on the host and in the mirror, as the fill kernel does on the device."""
    count_step(work)
    mirrored = cast(Pointer[float], counts.mirror + sizeof(StepCounters))
    for number in range(work.task_count):
        mirrored[work.tasks[number].count_offset] += 1


@routine
def _await_reply(context: BackendContext, work: Work, kind: int, size: int) -> None:
    """Wait for the results of a MEASURE or a REDUCE, and copy them out of the staging buffer."""
    submission = context.submission
    total = context.total
    staging = submission.staging[0]
    submission.status = poll_event(submission.queue, staging.event, True)
    if kind == REDUCE:
        copy(work.sums, staging.address, size)
    else:
        copy(cast(int, total), staging.address, _ROW_OF_SUMS)
        norms = cast(Pointer[Norm], staging.address + _ROW_OF_SUMS)
        if work.norms:
            for number in range(work.task_count):
                work.norms[number].value += norms[number].value  # Other devices' tasks have a norm of 0 here.
    staging.is_lent = False


@routine
def run(context: BackendContext, work: Work, kind: int, count_bytes: int, is_ahead: bool) -> int:
    """Queue one pass or the WHOLE_STEP, and return the driver's status.

    A MEASURE waits for its results, and so does a REDUCE if `work.sums` has room for them. A guarded step
    returns while its counts and norms are on their way to the submission's staging buffer. `is_ahead` says
    that the device has such counts, which the host has yet to read. If tensors are clipped by norms that the
    host does not have, a REDUCE measures them, and leaves them on the device for the UPDATE that follows.
    """
    submission = context.submission
    counts = context.counts
    places = context.places
    passes = _passes_of(work, kind)
    decides = kind == ONLY_DECIDE or (kind == WHOLE_STEP and work.guarded != 0)
    norm_bytes = work.task_count * sizeof(Norm)
    keeps_norms = work.clips_tensors != 0 and (decides or not work.norms)
    submission.has_begun = False
    _lay_out(context, work, passes, work.clips_tensors != 0 and not keeps_norms and kind != MEASURE)
    if decides or passes & (1 << UPDATE | 1 << REDUCE):
        _put_counts(counts, work, count_bytes, decides, is_ahead)
    if keeps_norms:
        places.norms = counts.address + count_bytes
    decision = reply = reply_size = 0
    if decides:
        decision = counts.address
        reply = counts.address
        reply_size = count_bytes + norm_bytes
    elif kind == MEASURE:
        reply = places.totals
        reply_size = _ROW_OF_SUMS + (norm_bytes if work.norms else 0)
    elif kind == REDUCE and work.sums:
        reply = places.tensor_sums
        reply_size = work.task_count * sizeof(TensorSums)

    begin(submission, reply_size, unsent_size(context.tables) + unsent_size(counts))
    send_changes(submission, context.tables)
    send_changes(submission, counts)
    if decides:
        _measure(context, work, reply, reply + count_bytes, True)
    elif kind == MEASURE:
        _measure(context, work, reply, reply + _ROW_OF_SUMS if work.norms else 0, False)
    elif passes >> MEASURE & 1:
        _measure(context, work, places.totals, places.norms, False)
    if passes >> REDUCE & 1:
        _reduce_pass(context, work, decision)
    if passes >> UPDATE & 1:
        _fill_constants(context, work, decision, kind == WHOLE_STEP, places.tensor_sums if work.sums else 0)
        _launch_pass(context, UPDATE, places.constants, decision)
    _launch_pass(context, CLEAR, 0, decision)
    fetch_reply(submission, reply, reply_size)
    finish(submission)

    if submission.status:
        forget(counts)  # The device may have counted.
    elif kind == WHOLE_STEP and not decides:
        _count(counts, work)
    elif reply_size and not decides:
        _await_reply(context, work, kind, reply_size)
    return submission.status
