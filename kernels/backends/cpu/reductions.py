"""The CPU's passes for an algorithm that takes sums. They are compiled only if such an algorithm is used."""

from ctypes import sizeof
from typing import Annotated, cast

from ...common.records import WORD, Pointer, Record, record
from ...common.work import MEAN_OPERANDS, MEANS, REDUCE, UPDATE, Norm, Task, TensorSums, Triple
from ...compiler.routines import address_of_routine, call_numba, routine
from ...formats.layout import CPU
from .means import AXES, COUNT, EACH, KERNEL, NDIM, OPERANDS
from .passes import BackendContext, ParallelLoop, WorkItem, add_up, fill_constants, share_pass, useful_threads
from .pool import share_out
from .primitives import Atomic, fetch_add

_BATCH = 1 << 18  # elements that go through all the stages together, and so are read from memory once


@record
class _Share(Record):
    """The means of one `AxisMean`, which the threads claim a portion at a time."""

    words: Pointer[int]
    bases: Annotated[Pointer[int], MEAN_OPERANDS]
    constants: int
    taken: Atomic


@routine
def _drain(share: _Share, scratch: int, thread: int) -> None:
    words = share.words
    while True:
        first = fetch_add(share.taken, words[EACH])
        if first >= words[COUNT]:
            return
        call_numba(
            words[KERNEL],
            words,
            share.bases,
            share.constants,
            first,
            min(first + words[EACH], words[COUNT]),
        )


@routine
def _take_means(words: Pointer[int], task: Task, constants: int, helpers: int) -> None:
    """Compute a task's axis means. `words` describes one `AxisMean` after another, and ends with a 0."""
    share = _Share()
    while words[KERNEL]:
        share.words = words
        share.constants = constants
        share.taken[0] = 0
        for k in range(MEAN_OPERANDS):
            share.bases[k] = task.addresses[words[OPERANDS + k]]
        share_out(
            address_of_routine(_drain), cast(int, share), 0, helpers if words[COUNT] > words[EACH] else 0
        )
        words = cast(Pointer[int], words + (AXES + words[NDIM] * (1 + MEAN_OPERANDS)) * WORD)


@routine
def _reduce_pass(context: BackendContext, loop: ParallelLoop, rows: int) -> None:
    """Take the axis means, run the reduction pass, and store each task's sums in `work.sums`."""
    work = loop.work[0]
    total = Triple()
    fill_constants(context, loop, rows, False)
    for number in range(work.task_count):
        task = work.tasks[number]
        words = work.plans[task.plan].launches[MEANS].geometry
        if words and work.plans[task.plan].device == CPU:
            helpers = min(loop.helpers, useful_threads(task.size) - 1)
            _take_means(cast(Pointer[int], words), task, loop.work_items[number].constants, helpers)
    share_pass(loop, REDUCE)
    for number in range(work.task_count):
        add_up(loop, loop.work_items[number].first_chunk, loop.work_items[number].chunk_count, total)
        tensor_sums = work.sums[number]
        tensor_sums.values[0] = total.plain
        tensor_sums.values[1] = total.shrunk
        tensor_sums.values[2] = total.magnified
        tensor_sums.size = float(work.tasks[number].size)


@routine
def _run(context: BackendContext, loop: ParallelLoop, kind: int, rows: int) -> None:
    """Reduce the tasks, and update them if `kind` is UPDATE, by narrowing `work` to one batch at a time."""
    work = loop.work[0]
    work_items = loop.work_items
    helpers = loop.helpers
    first = 0
    tasks = work.tasks
    sums = work.sums
    norms = work.norms
    count = work.task_count
    while first < count:
        end = first
        cost = 0
        while end < count and cost < _BATCH:
            cost = cost + tasks[end].size
            end = end + 1
        work.tasks = cast(Pointer[Task], tasks + first * sizeof(Task))
        work.task_count = end - first
        work.sums = cast(Pointer[TensorSums], sums + first * sizeof(TensorSums))
        work.norms = cast(Pointer[Norm], norms + first * sizeof(Norm))
        loop.work_items = cast(Pointer[WorkItem], work_items + first * sizeof(WorkItem))
        loop.helpers = min(helpers, useful_threads(cost) - 1)
        loop.line[0].cut = 0
        _reduce_pass(context, loop, rows + first * context.constant_bytes)
        if kind == UPDATE:
            fill_constants(context, loop, rows + first * context.constant_bytes, True)
            share_pass(loop, UPDATE)
        first = end
    work.tasks = tasks
    work.sums = sums
    work.norms = norms
    work.task_count = count
    loop.work_items = work_items
    loop.helpers = helpers
    loop.line[0].cut = 0


@routine
def locate() -> int:
    return address_of_routine(_run)
