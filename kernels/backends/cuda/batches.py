"""Groups a pass's tasks into launches: one for each kernel, with a block for each chunk of each task."""

from typing import cast

from ...common.records import Pointer, Record, record
from ...common.work import MEANS, Launch, LaunchPlan, Work
from ...compiler.routines import inlined, routine

CHUNK = 8192  # elements for a block: few enough that the last blocks leave little of the GPU idle


@record
class WorkItem(Record):
    """A task's range of blocks in a launch. Blocks find their task by bisection, to keep the table small."""

    first_block: int
    task: int
    geometry: int
    first_chunk: int  # its first chunk's index among all those of the pass, in task order


@record
class Batch(Record):
    """One launch, which covers all the work items that share a kernel."""

    kernel: int
    first_work_item: int
    work_item_count: int
    blocks: int


@routine
def count_chunks(work: Work, device: int, first_chunks: Pointer[int]) -> None:
    """Fill `first_chunks` with the index of each task's first chunk, followed by the number of chunks."""
    first_chunks[0] = 0
    for number in range(work.task_count):
        task = work.tasks[number]
        count = (task.size + CHUNK - 1) // CHUNK if work.plans[task.plan].device == device else 0
        first_chunks[number + 1] = first_chunks[number] + count


@inlined
def _launch_of(plan: LaunchPlan, kind: int) -> Launch:
    """Return a plan's launch for a pass. The kinds from MEANS on are its means, which it lists apart."""
    if kind < MEANS:
        return plan.launches[kind]
    means = cast(Pointer[Launch], plan.launches[MEANS].geometry)
    return means[kind - MEANS] if means else plan.launches[MEANS]


@routine
def arrange(
    work: Work, kind: int, device: int, work_items: Pointer[WorkItem], batches: Pointer[Batch]
) -> int:
    """Fill in the work items and the batches of a pass, and return the number of batches.

    Each iteration collects the tasks of one kernel, and finds the kernel with the next higher address.
    """
    kernel = batch_count = work_item_count = 0
    while True:
        following = chunks = blocks = 0
        first_work_item = work_item_count
        for number in range(work.task_count):
            task = work.tasks[number]
            if work.plans[task.plan].device != device or not task.size:
                continue
            launch = _launch_of(work.plans[task.plan], kind)
            count = (task.size + CHUNK - 1) // CHUNK if kind < MEANS else launch.width
            if launch.kernel == kernel:
                work_item = work_items[work_item_count]
                work_item.first_block = blocks
                work_item.task = number
                work_item.geometry = launch.geometry
                work_item.first_chunk = chunks
                work_item_count = work_item_count + 1
                blocks = blocks + count
            elif launch.kernel > kernel and (not following or launch.kernel < following):
                following = launch.kernel
            chunks += count
        if blocks:
            batch = batches[batch_count]
            batch.kernel = kernel
            batch.first_work_item = first_work_item
            batch.blocks = blocks
            batch.work_item_count = work_item_count - first_work_item
            batch_count = batch_count + 1
        if not following:
            return batch_count
        kernel = following
