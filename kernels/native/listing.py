"""Routines that list a dry run's tensors in arrays, in the order of their paths."""

from ..common.records import Object, Pointer, Record, record
from ..common.work import GRAD, PARAM
from ..compiler.routines import routine
from .context import StepContext
from .keep_alive import WRITE
from .reader import read
from .tasks import ZEROS, make_tasks


@record
class Lists(Record):
    """The arrays that these routines fill. All but `by_path` are outputs."""

    path_count: int
    by_path: Pointer[int]  # every tensor's index, sorted by path
    leaves: Pointer[int]
    owners: Pointer[int]
    present: Pointer[int]  # whether the leaf owns a weight that has a gradient
    task_owners: Pointer[int]
    task_plans: Pointer[int]
    params: Pointer[int]
    grads: Pointer[int]


@routine
def list_leaves(context: StepContext, lists: Lists) -> None:
    """Fill `leaves`, `owners` and `present` for this step's leaves."""
    # The negated serial number, which no task has, marks each owner whose weight has a gradient.
    for leaf in range(context.leaf_count):
        tensor = context.tensors[context.leaves[leaf]]
        if tensor.grad is not None:
            context.tensors[tensor.owner].task_serial = -context.serial
    count = 0
    for place in range(lists.path_count):
        tensor = context.tensors[lists.by_path[place]]
        if tensor.param_serial == context.serial:
            lists.leaves[count] = lists.by_path[place]
            lists.owners[count] = tensor.owner
            lists.present[count] = tensor.task_serial == -context.serial
            count = count + 1


@routine
def list_tasks(context: StepContext, lists: Lists, keep_alive: Object, wanted: Pointer[int]) -> None:
    """Make the tasks and list them. A `wanted` leaf gets a task even if it has no gradient."""
    context.reader.keep_alive = keep_alive
    count = 0
    for leaf in range(context.leaf_count):
        if wanted[leaf] and not lists.present[leaf]:
            tensor = context.tensors[lists.leaves[leaf]]
            tensor.grad = ZEROS
            read(tensor.param, tensor.reading, context.reader, WRITE)
    make_tasks(context)
    for leaf in range(context.leaf_count):
        tensor = context.tensors[lists.leaves[leaf]]
        if tensor.task_serial == context.serial:
            task = context.parts[0].tasks[tensor.task]
            lists.task_owners[count] = lists.leaves[leaf]
            lists.task_plans[count] = task.plan
            lists.params[count] = task.addresses[PARAM]
            lists.grads[count] = task.addresses[GRAD]
            count = count + 1
