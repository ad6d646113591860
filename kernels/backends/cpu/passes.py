"""A step on the CPU: every pass over every tensor, whatever its dtypes, in one compiled call.

A pass cuts its tasks into chunks by their sizes alone, so no result depends on the number of threads. The
chunks are ordered by cumulative cost, counted in elements. A thread claims a portion at a time: the chunks
that start in one interval of that cost.
"""

from ctypes import sizeof
from typing import Annotated, cast

from ...common.records import WORD, Object, Pointer, Record, record
from ...common.work import (
    CLEAR,
    MAX_OPERANDS,
    MEASURE,
    ONLY_COUNT,
    REDUCE,
    UPDATE,
    WHOLE_STEP,
    StepCounters,
    StepInputs,
    Task,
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
from .pool import share_out, spawn_workers
from .primitives import DEFAULT_FLOAT_MODE, Atomic, exchange, fetch_add, swap_float_mode
from .tiles import SCRATCH_BYTES, TILE

CHUNK = 1 << 14  # elements in a chunk of a flat tensor
_WAKING = 18_000  # Waking a worker takes about as long as this many elements.
_TENSOR_OVERHEAD = 64  # Starting on a tensor takes about as long as this many elements.
_WORTH_THE_GIL = 1 << 13  # Fewer elements are done before another thread could take the released GIL.
_MOST_LANES = 64
_PORTIONS_PER_THREAD = 16  # This is enough for the threads to finish together.
_RECENT_GROUPS = 16


@record
class _ChunkPlan(Record):
    """The cache key of the current work items, and their totals."""

    cut: int  # 1 + the pass that they were cut for, or 0 if they are invalid
    version: int  # the `Work.version` that they were cut for
    total_cost: int
    chunk_count: int


@record
class BackendContext(Record):
    """The CPU back end's lasting state: the addresses of the functions that Numba compiled, and memory."""

    fill: int
    decide: int
    take_norm: int
    run_tile: int  # 0 while every tensor is flat
    run_reductions: int  # 0 unless the algorithm takes sums
    constant_bytes: int  # the size of a row of constants
    memory: Object  # a bytearray for the work items, the chunks' sums and the rows of constants
    line: _ChunkPlan
    total: Triple  # the result of the last measure pass


@record
class WorkItem(Record):
    """A task's range of chunks in a pass."""

    first_cost: int  # the total cost of the tasks before it
    chunk_cost: int
    chunk_count: int
    first_chunk: int
    constants: int  # the address of its row of constants


@record
class _Lane(Record):
    """A range of portions that one thread takes first, so that it works on the same data in every step."""

    next_portion: Atomic
    padding: Annotated[Pointer[int], 7]  # the rest of a cache line


@record
class ParallelLoop(Record):
    """The state that the threads share while they run a pass."""

    lanes: Annotated[Pointer[_Lane], _MOST_LANES]
    lane_count: int
    lane_portions: int
    work: Pointer[Work]
    kind: int
    work_items: Pointer[WorkItem]
    sums: Pointer[Triple]  # one for each chunk
    portion_cost: int
    line: Pointer[_ChunkPlan]
    run_tile: int
    scratch: int  # the calling thread's memory for staging tiles
    helpers: int  # the number of workers to wake


@record
class _Words(Record):
    at: Annotated[Pointer[int], max(MAX_OPERANDS + 1, _RECENT_GROUPS)]


@record
class _Spare(Record):
    scratch: Atomic


_SPARE = _Spare()


@routine
def _plan_chunks(loop: ParallelLoop, kind: int) -> None:
    """Cut the tasks into chunks for a pass and fill in their work items, unless those are still valid."""
    work = loop.work[0]
    line = loop.line[0]
    cost = 0
    chunks = 0
    loop.kind = kind
    # REDUCE is cut like UPDATE, and so is MEASURE while every tensor is flat.
    cut = 1 + (UPDATE if kind == REDUCE or (kind == MEASURE and not loop.run_tile) else kind)
    if line.cut == cut and line.version == work.version:
        return
    for number in range(work.task_count):
        task = work.tasks[number]
        work_item = loop.work_items[number]
        plan = work.plans[task.plan]
        launch = plan.launches[kind]
        count = 0
        each = CHUNK
        if plan.device == CPU and task.size and launch.kernel:
            count = (task.size + CHUNK - 1) // CHUNK
            if launch.geometry:
                across = (launch.width + launch.tile_columns - 1) // launch.tile_columns
                count = across * ((task.size // launch.width + launch.tile_rows - 1) // launch.tile_rows)
                each = task.size // count
        work_item.first_cost = cost
        work_item.chunk_cost = each
        work_item.chunk_count = count
        work_item.first_chunk = chunks
        if count:
            cost = cost + task.size + _TENSOR_OVERHEAD
            chunks = chunks + count
    line.cut = cut
    line.version = work.version
    line.total_cost = cost
    line.chunk_count = chunks


@inlined
def _run_chunk(loop: ParallelLoop, task: Task, work_item: WorkItem, chunk: int, scratch: int) -> None:
    plan = loop.work[0].plans[task.plan]
    launch = plan.launches[loop.kind]
    argument = work_item.constants if loop.kind == UPDATE else 0
    if loop.kind == MEASURE or loop.kind == REDUCE:  # Each chunk has its own sums, to add up in order.
        sums = loop.sums[work_item.first_chunk + chunk]
        sums.plain = sums.shrunk = sums.magnified = 0.0
        sums.constants = work_item.constants
        argument = cast(int, sums)
    addresses = _Words()
    start = 0 if launch.geometry else chunk * CHUNK
    for k in range(launch.operand_count):
        skipped = (start >> BLOCK_BITS) * plan.operands[launch.first_operand + k].block_bytes
        addresses.at[k] = task.addresses[launch.first_operand + k] + skipped
    if not launch.geometry:
        addresses.at[launch.operand_count] = task.row_indices + start  # the mask, for a loop that blends
        call_numba(launch.kernel, addresses, min(CHUNK, task.size - start), argument, task.noise_key + start)
        return
    across = (launch.width + launch.tile_columns - 1) // launch.tile_columns
    row = chunk // across * launch.tile_rows
    column = chunk % across * launch.tile_columns
    rows = min(launch.tile_rows, task.size // launch.width - row)
    columns = min(launch.tile_columns, launch.width - column)
    start = row * launch.width + column
    operands = plan.operands[launch.first_operand]
    call_numba(loop.run_tile, task, launch, addresses, operands, start, rows, columns, argument, scratch)


@routine
def _drain(loop: ParallelLoop, scratch: int, thread: int) -> None:
    """Run portions until none is left, first from this thread's own lane and then from the others."""
    work = loop.work[0]
    lanes_done = 0
    while lanes_done < loop.lane_count:
        lane = (thread + lanes_done) % loop.lane_count
        portion = fetch_add(loop.lanes[lane].next_portion, 1)
        if portion >= loop.lane_portions:
            lanes_done += 1
            continue
        low = (lane * loop.lane_portions + portion) * loop.portion_cost
        high = low + loop.portion_cost
        number = 0
        after = work.task_count
        while low and after - number > 1:  # Find the last task that starts before this portion.
            middle = number + after >> 1
            if loop.work_items[middle].first_cost < low:
                number = middle
            else:
                after = middle
        while number < work.task_count and loop.work_items[number].first_cost < high:
            work_item = loop.work_items[number]
            chunk = 0
            if work_item.first_cost < low:
                chunk = (low - work_item.first_cost + work_item.chunk_cost - 1) // work_item.chunk_cost
            while (
                chunk < work_item.chunk_count and work_item.first_cost + chunk * work_item.chunk_cost < high
            ):
                _run_chunk(loop, work.tasks[number], work_item, chunk, scratch)
                chunk += 1
            number += 1


@routine
def share_pass(loop: ParallelLoop, kind: int) -> None:
    """Run one pass on the calling thread and its helpers."""
    _plan_chunks(loop, kind)
    loop.lane_count = min(max(loop.helpers, 0) + 1, _MOST_LANES)
    loop.lane_portions = 1
    lane_cost = loop.line[0].total_cost // loop.lane_count + 1
    if loop.helpers > 0:
        loop.lane_portions = max(lane_cost // TILE, _PORTIONS_PER_THREAD)
    loop.portion_cost = lane_cost // loop.lane_portions + 1
    for lane in range(loop.lane_count):
        loop.lanes[lane].next_portion[0] = 0
    share_out(address_of_routine(_drain), cast(int, loop), loop.scratch, loop.helpers)


@inlined
def add_up(loop: ParallelLoop, first: int, count: int, total: Triple) -> None:
    plain = shrunk = magnified = 0.0
    for chunk in range(first, first + count):
        sums = loop.sums[chunk]
        plain = plain + sums.plain
        shrunk = shrunk + sums.shrunk
        magnified = magnified + sums.magnified
    total.plain = plain
    total.shrunk = shrunk
    total.magnified = magnified


@routine
def _measure(context: BackendContext, loop: ParallelLoop) -> None:
    share_pass(loop, MEASURE)
    add_up(loop, 0, loop.line[0].chunk_count, context.total)
    work = loop.work[0]
    squares = Triple()
    if work.norms:
        for number in range(work.task_count):
            task = work.tasks[number]
            work_item = loop.work_items[number]
            if work.plans[task.plan].device == CPU:
                add_up(loop, work_item.first_chunk, work_item.chunk_count, squares)
                call_numba(
                    context.take_norm,
                    work.norms[number],
                    task.tensor,
                    squares.plain,
                    squares.shrunk,
                    squares.magnified,
                )


@inlined
def _stand_alike(work: Work, task: Task, other: Task) -> bool:
    """Return whether two tasks get the same constants."""
    words = cast(Pointer[int], work.counters + sizeof(StepCounters))  # Compare bits, so NaN equals itself.
    alike = task.group == other.group and task.in_float64 == other.in_float64
    alike &= task.state_bits == other.state_bits
    alike &= words[task.count_offset] == words[other.count_offset]
    for k in range(work.carried):
        alike &= (
            words[task.count_offset + work.first_carried + k]
            == words[other.count_offset + work.first_carried + k]
        )
    return alike


@routine
def fill_constants(context: BackendContext, loop: ParallelLoop, rows: int, with_sums: int) -> None:
    """Give each task a row of constants, written at `rows`.

    Most tensors have the same step count as the previous one in their group, and share its row.
    """
    work = loop.work[0]
    recent = _Words()
    counters = work.counters[0]
    counts = cast(Pointer[float], work.counters + sizeof(StepCounters))
    for place in range(_RECENT_GROUPS):
        recent.at[place] = -1
    tasks = work.tasks
    work_items = loop.work_items
    inputs = StepInputs()
    inputs.optimizer_step = counters.steps + 1
    inputs.factor = counters.factor
    inputs.overall = work.overall
    for number in range(work.task_count):
        task = tasks[number]
        if not task.size and not work.carried:
            continue
        last = recent.at[task.group & _RECENT_GROUPS - 1]
        if last >= 0 and not (with_sums or work.clips_tensors) and _stand_alike(work, task, tasks[last]):
            row = work_items[last].constants
        else:
            row = rows
            rows = rows + context.constant_bytes
            inputs.step = counts[task.count_offset] + 1
            inputs.in_float64 = task.in_float64
            inputs.state_bits = task.state_bits
            inputs.norm = work.norms[number].value if work.clips_tensors else 0.0
            inputs.carried = cast(int, counts) + (task.count_offset + work.first_carried) * WORD
            inputs.sums = cast(int, work.sums[number]) if with_sums else 0
            call_numba(context.fill, work.options + task.group * work.option_bytes, row, cast(int, inputs))
            recent.at[task.group & _RECENT_GROUPS - 1] = number
        if work_items[number].constants != row:  # A needless write would evict it from a worker's cache.
            work_items[number].constants = row


@routine
def _count(context: BackendContext, loop: ParallelLoop) -> None:
    """Count the step, and copy each task's carried coefficients back from its row of constants."""
    work = loop.work[0]
    counts = cast(Pointer[float], work.counters + sizeof(StepCounters))
    tasks = work.tasks
    count_step(work)
    if not work.carried:
        return
    for number in range(work.task_count):
        row = cast(
            Pointer[float], loop.work_items[number].constants + context.constant_bytes - work.carried * WORD
        )
        for k in range(work.carried):
            counts[tasks[number].count_offset + work.first_carried + k] = row[k]


@routine
def _run_passes(context: BackendContext, loop: ParallelLoop, kind: int, rows: int) -> None:
    work = loop.work[0]
    counters = work.counters[0]
    is_whole = kind == WHOLE_STEP
    total = context.total
    if kind == MEASURE or (is_whole and work.guarded):
        _measure(context, loop)
    if is_whole:
        kind = UPDATE
        if work.guarded:
            call_numba(context.decide, work, total.plain, total.shrunk, total.magnified)
            kind = UPDATE if counters.applied else CLEAR if work.zero_grads else MEASURE
    if kind == REDUCE or (kind == UPDATE and work.sums and not work.is_reduced):
        call_address(context.run_reductions, context, loop, kind, rows)
    elif kind != MEASURE:
        if kind != CLEAR:
            fill_constants(context, loop, rows, work.is_reduced)
        if kind != ONLY_COUNT:
            share_pass(loop, kind)
    if kind == ONLY_COUNT or (is_whole and kind == UPDATE):
        _count(context, loop)


@inlined
def useful_threads(cost: int) -> int:
    """Return how many threads are worth using. Woken one by one, n take `cost / n + n * _WAKING`."""
    count = 1
    while (count + 1) * (count + 1) * _WAKING <= cost:
        count += 1
    return count


@routine
def run(context: BackendContext, work: Work, kind: int) -> int:
    """Run one pass or the whole step. All that can fail or be interrupted comes before the first write."""
    loop = ParallelLoop()
    work_item_bytes = work.task_count * sizeof(WorkItem)
    loop.work = cast(Pointer[Work], work)
    loop.run_tile = context.run_tile
    loop.scratch = 0
    loop.line = cast(Pointer[_ChunkPlan], context.line)
    loop.work_items = cast(Pointer[WorkItem], room(context.memory, work_item_bytes))
    if work.sums:
        _plan_chunks(loop, REDUCE)
    chunks = loop.line[0].chunk_count if work.sums else 0
    _plan_chunks(loop, kind if kind >= 0 else MEASURE if work.guarded else UPDATE)
    sum_bytes = max(chunks, loop.line[0].chunk_count) * sizeof(Triple)
    memory = room(context.memory, work_item_bytes + sum_bytes + work.task_count * context.constant_bytes)
    loop.work_items = cast(Pointer[WorkItem], memory)
    loop.sums = cast(Pointer[Triple], memory + work_item_bytes)
    loop.helpers = spawn_workers(useful_threads(loop.line[0].total_cost))
    if context.run_tile:
        loop.scratch = exchange(_SPARE.scratch, 0)
        if not loop.scratch:
            loop.scratch = PyMem_RawMalloc(SCRATCH_BYTES)
        if not loop.scratch:
            PyErr_NoMemory()
    thread = PyEval_SaveThread() if loop.line[0].total_cost >= _WORTH_THE_GIL else 0
    callers_mode = swap_float_mode(DEFAULT_FLOAT_MODE)
    _run_passes(context, loop, kind, memory + work_item_bytes + sum_bytes)
    swap_float_mode(callers_mode)
    if thread:
        PyEval_RestoreThread(thread)
    if loop.scratch:
        PyMem_RawFree(exchange(_SPARE.scratch, loop.scratch))
    return 0


@routine
def _step(context: BackendContext, work: Work) -> int:
    return run(context, work, WHOLE_STEP)


@routine
def run_or_locate(context: BackendContext, work: Work, kind: int) -> int:
    """Call `run`, or return the address of `_step` if `work` is null, so that one compilation gives both."""
    return run(context, work, kind) if work else address_of_routine(_step)
