"""Routines that list a dry run's tensors in arrays, in the order of their paths."""

from ..common.records import Object, Pointer, Record, record
from ..common.work import GRAD, PARAM
from ..compiler.routines import routine
from .context import Frame
from .keep_alive import WRITE
from .reader import read
from .tasks import ZEROS, make_jobs


@record
class Lists(Record):
    path_count: int
    by_path: Pointer[int]
    leaves: Pointer[int]
    owners: Pointer[int]
    present: Pointer[int]  # whether the leaf owns a weight that has a gradient
    job_owners: Pointer[int]
    job_forms: Pointer[int]
    params: Pointer[int]
    grads: Pointer[int]


@routine
def list_leaves(frame: Frame, lists: Lists) -> None:
    for leaf in range(frame.leaf_count):  # A serial number that no job has marks the owners.
        tensor = frame.tensors[frame.leaves[leaf]]
        if tensor.grad is not None:
            frame.tensors[tensor.owner].job_serial = -frame.serial
    count = 0
    for place in range(lists.path_count):
        tensor = frame.tensors[lists.by_path[place]]
        if tensor.param_serial == frame.serial:
            lists.leaves[count], lists.owners[count] = lists.by_path[place], tensor.owner
            lists.present[count], count = tensor.job_serial == -frame.serial, count + 1


@routine
def list_jobs(frame: Frame, lists: Lists, held: Object, wanted: Pointer[int]) -> None:
    frame.reader.held, count = held, 0
    for leaf in range(frame.leaf_count):
        if wanted[leaf] and not lists.present[leaf]:
            tensor = frame.tensors[lists.leaves[leaf]]
            tensor.grad = ZEROS
            read(tensor.param, tensor.reading, frame.reader, WRITE)
    make_jobs(frame)
    for leaf in range(frame.leaf_count):
        tensor = frame.tensors[lists.leaves[leaf]]
        if tensor.job_serial == frame.serial:
            job = frame.parts[0].jobs[tensor.job]
            lists.job_owners[count], lists.job_forms[count] = lists.leaves[leaf], job.form
            lists.params[count], lists.grads[count], count = (
                job.addresses[PARAM],
                job.addresses[GRAD],
                count + 1,
            )
