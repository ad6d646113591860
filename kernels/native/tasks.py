"""From a step's leaves to its jobs: ties, a form for each tensor, and no shared memory.

This runs in every step, and nothing in it depends on which tensors the last one had. It calls the plan, in
Python, only for a tensor or a combination of layouts that the plan has not met.
"""

import sys
from ctypes import sizeof
from typing import cast

from numpy import ndarray

from ..arrays.located import Reading
from ..common.records import CELL, Object, Pointer, Record, record
from ..common.work import FIRST_SLOT, GRAD, ONLY_CPU, PARAM, Job, Ledger, Work
from ..compiler.routines import call_address, checked, inlined, routine
from ..formats.layout import CPU
from .capi import PyType_IsSubtype, attribute_is, boolean, room, type_of
from .context import Frame, Tensor
from .keep_alive import LOOK, READ, WRITE, WRITE_UNNOTICED
from .known_types import OWN_ARRAY, how_to_read
from .overlap import check_overlap
from .reader import address_if_like, mix, model_of, read

AGAIN = -1  # The plan's answer when it has changed the tensor's operands, in place of a form.
ZEROS = ...  # a gradient that takes part in a dry run, but has no memory
_READS, _WRITES = 1, 2  # What has moved since the last check for overlap.
_GRAD, _REQUIRES_GRAD = map(sys.intern, ("grad", "requires_grad"))
_SOME_ROWS = 0x524F5753


@record
class Key(Record):
    """All about a tensor's operands that decides its form, while they are being read."""

    digest: int
    any_size: int  # Operands in C order and of one shape have one form, whatever the shape is.
    size: int
    lacks_address: int


@routine
def begin(frame: Frame, held: Object) -> None:
    frame.reader.held, frame.reader.stream = held, 0
    frame.serial += 1
    frame.leaf_count = frame.last_type = frame.reader.torch_written = frame.reader.has_run_python = 0


@inlined
def _is_same_array(one: Reading, other: Reading) -> bool:
    alike = one.kind == other.kind and one.shape == other.shape and one.strides == other.strides
    return alike and one.address == other.address and one.size != 0


@routine
def read_params(frame: Frame) -> None:
    for leaf in range(frame.leaf_count):
        tensor = frame.tensors[frame.leaves[leaf]]
        address, tensor.owner = tensor.reading.address, frame.leaves[leaf]
        is_idle = tensor.grad is None
        read(
            tensor.param,
            tensor.reading,
            frame.reader,
            LOOK if is_idle else READ if frame.reads_only or frame.keeps_params else WRITE,
        )
        if tensor.reading.address != address:
            frame.may_tie = True
            if tensor.is_followed and tensor.grad is not None:
                frame.warnings.param_moved(frame.leaves[leaf])
    if (
        (frame.may_tie or frame.leaf_count > frame.distinct_count)
        and frame.leaf_count > 1
        and not frame.reads_only
    ):
        _find_ties(frame)


@routine
def _find_ties(frame: Frame) -> None:
    """A tied weight's owner is its first path that has state, or else its first."""
    size, tied = 2, False
    while size < 2 * frame.leaf_count:
        size *= 2
    by_address = cast(Pointer[int], room(frame.tie_memory, size * CELL))
    for place in range(size):
        by_address[place] = -1
    frame.may_tie, frame.distinct_count = False, frame.leaf_count
    for leaf in range(frame.leaf_count):
        index = frame.leaves[leaf]
        tensor = frame.tensors[index]
        tensor.first_of_tie = index
        if not tensor.reading.address:
            continue
        place = mix(0, tensor.reading.address) >> 32 & size - 1
        while by_address[place] >= 0:
            other = frame.tensors[by_address[place]].reading
            frame.may_tie |= other.address == tensor.reading.address
            if _is_same_array(other, tensor.reading):
                break
            place = place + 1 & size - 1
        if by_address[place] < 0:
            by_address[place] = index
            continue
        tied, tensor.first_of_tie = True, by_address[place]
        first = frame.tensors[tensor.first_of_tie]
        if (
            frame.shares_state
            and not frame.dispatcher.has_state(first.owner)
            and frame.dispatcher.has_state(index)
        ):
            first.owner = index
    if not tied:
        return
    for leaf in range(frame.leaf_count):
        index = frame.leaves[leaf]
        tensor = frame.tensors[index]
        tensor.owner = frame.tensors[tensor.first_of_tie].owner
        if frame.shares_state and tensor.owner != index and tensor.agreed_owner != tensor.owner + 1:
            frame.dispatcher.check_tie(tensor.owner, index)
            tensor.agreed_owner = tensor.owner + 1


@inlined
def _place(frame: Frame, job: Job, operand: int, address: int) -> None:
    """Jobs are written only where they differ from the last step's, which keeps them in a worker's cache."""
    if job.addresses[operand] != address:
        job.addresses[operand] = address
        frame.moved |= _READS if operand == GRAD and not frame.zero_grads else _WRITES


@routine
def _read_operand(frame: Frame, tensor: Tensor, operand: int, value: Object, job: Job, key: Key) -> None:
    """One that may differ from its parameter."""
    param, reading, is_rows = tensor.reading, Reading(), operand == GRAD and tensor.row_indices
    use = WRITE_UNNOTICED if frame.borrows_state else WRITE
    if operand == GRAD:
        use = WRITE if frame.zero_grads else READ
    read(tensor.row_sums if is_rows else value, reading, frame.reader, use)
    _place(frame, job, operand, reading.address)
    key.lacks_address |= not reading.address
    if is_rows:
        key.digest, key.size, key.any_size = (
            mix(mix(key.digest, _SOME_ROWS), reading.kind),
            reading.size,
            False,
        )
    elif not reading.kind:  # Only a plan can say whether the step can do without it.
        key.digest = mix(mix(key.digest, -operand), type_of(value))
    elif reading.strides or param.strides or reading.shape != param.shape or reading.size != param.size:
        key.digest = mix(mix(mix(mix(key.digest, operand), reading.kind), reading.shape), reading.strides)
        key.any_size = False
    elif reading.kind != param.kind:
        key.digest = mix(mix(key.digest, -operand), reading.kind)


@inlined
def _plain_key(frame: Frame, keeper: Tensor, param: Reading) -> int:
    """Of the form in which every operand is in C order, and has the parameter's dtype."""
    return mix(mix(-1, keeper.template << 8 | keeper.state_count << 1 | frame.zero_grads), param.kind)


@inlined
def _with_layout(key: int, param: Reading) -> int:
    return mix(mix(key, param.shape), param.strides)


@inlined
def _fit(frame: Frame, index: int, tensor: Tensor, keeper: Tensor, job: Job, key: Key) -> int:
    """Read the operands. Returns their form, or AGAIN."""
    param, model = tensor.reading, model_of(tensor.param)
    key.digest = _plain_key(frame, keeper, param)
    key.any_size, key.size = (
        param.size != 0 and not param.strides and not frame.parts[keeper.part].per_shape,
        param.size,
    )
    key.lacks_address = not param.address
    _place(frame, job, PARAM, param.address)
    address = param.address if frame.reads_only else address_if_like(tensor.grad, model)
    if address or frame.reads_only:
        _place(frame, job, GRAD, address)
    else:
        _read_operand(frame, tensor, GRAD, tensor.grad, job, key)
    # Our own arrays never move or change shape, and replacing one makes the plan forget the form.
    is_settled, outline = frame.shares_state and not frame.borrows_state and keeper is tensor and not model, 0
    if is_settled:
        outline = _with_layout(key.digest, param) | 1
        if tensor.form and tensor.settled_for == outline:
            for slot in range(tensor.state_count):
                _place(frame, job, FIRST_SLOT + slot, tensor.settled_addresses[slot])
            return tensor.form - 1
    for slot in range(keeper.state_count):
        address = address_if_like(keeper.state[slot], model)
        if address:
            _place(frame, job, FIRST_SLOT + slot, address)
        else:
            _read_operand(frame, tensor, FIRST_SLOT + slot, keeper.state[slot], job, key)
        if is_settled:
            tensor.settled_addresses[slot] = job.addresses[FIRST_SLOT + slot]
            is_settled = how_to_read(type_of(keeper.state[slot])) == OWN_ARRAY
    tensor.settled_for = outline if is_settled else 0
    digest = key.digest if key.any_size else _with_layout(key.digest, param)
    if not tensor.form or frame.forms[tensor.form - 1].key != digest:
        tensor.form = frame.dispatcher.form_for(frame.reader.held, index, digest, key.any_size) + 1
    return tensor.form - 1


@routine
def _ask_autograd(frame: Frame, index: int, tensor: Tensor) -> None:
    if type_of(tensor.param) is not tensor.learner_type:  # Rebound to one that may lack these attributes.
        tensor.may_freeze = tensor.own_gradient = 0
    if tensor.may_freeze and attribute_is(tensor.param, _REQUIRES_GRAD, boolean(False)):
        frame.warnings.is_frozen(index)
    if tensor.grad is tensor.own_gradient and not attribute_is(tensor.param, _GRAD, tensor.grad):
        frame.warnings.gradient_differs(index)


@routine
def _make_job(frame: Frame, work: Work, index: int, keeper: Tensor, job: Job) -> None:
    tensor, key, number = frame.tensors[index], Key(), AGAIN
    tensor.row_indices, kind = 0, type_of(tensor.grad)
    if kind is not ndarray and frame.rows_type and PyType_IsSubtype(kind, frame.rows_type):
        frame.dispatcher.sum_rows(frame.reader.held, index)
    while number == AGAIN:
        number = _fit(frame, index, tensor, keeper, job, key)
    if tensor.may_freeze or tensor.grad is tensor.own_gradient:
        _ask_autograd(frame, index, tensor)
    form = frame.forms[number]
    if tensor.row_indices:
        frame.moved |= _WRITES if frame.zero_grads else _READS
    size = form.size if form.size >= 0 else key.size * form.parts
    if job.form != number or job.size != size:
        frame.moved |= _READS if job.form == number and tensor.row_indices else _WRITES
        job.form, job.size = number, size
        work.version += 1
    alike = job.tensor == index and job.group == keeper.group and job.counter == keeper.counter
    if (
        not alike
        or job.noise_key != keeper.noise_key
        or job.row_indices != tensor.row_indices
        or job.in_float64 != form.in_float64
    ):
        job.tensor, job.group, job.counter, job.in_float64 = (
            index,
            keeper.group,
            keeper.counter,
            form.in_float64,
        )
        job.noise_key, job.row_indices = keeper.noise_key, tensor.row_indices
    if size and (key.lacks_address or form.device != CPU):
        for operand in range(form.operand_count):
            address = job.addresses[operand]
            if not address or (form.device != CPU and address & form.operands[operand].itemsize - 1):
                frame.dispatcher.refuse_address(frame.reader.held, index, operand)


@routine
def _repeats(frame: Frame, job: Job, earlier: Job) -> bool:
    counts = cast(Pointer[float], frame.parts[0].ledger + sizeof(Ledger))
    same = job.form == earlier.form and job.size == earlier.size
    for operand in range(frame.forms[job.form].operand_count):
        same &= job.addresses[operand] == earlier.addresses[operand]
    return same and (frame.shares_state != 0 or counts[job.counter] == counts[earlier.counter])


@routine
def make_jobs(frame: Frame) -> None:
    """Give each leaf that has a gradient a job in its part, unless it repeats a tied weight's exactly."""
    frame.moved = 0
    for part in range(frame.part_count):
        work = frame.parts[part]
        work.made_count = work.devices = work.overflows = 0
        work.zero_grads = frame.zero_grads
    for leaf in range(frame.leaf_count):
        index = frame.leaves[leaf]
        tensor = frame.tensors[index]
        if tensor.grad is None and frame.skips_none:
            continue
        owner = frame.tensors[tensor.owner]
        keeper = owner if frame.shares_state else tensor
        if not keeper.ready:
            frame.dispatcher.adopt(frame.reader.held, index)
        work, is_second = frame.parts[keeper.part], owner.job_serial == frame.serial
        if (
            is_second
            and frame.shares_state
            and tensor.grad is frame.tensors[work.jobs[owner.job].tensor].grad
        ):
            continue
        job = work.jobs[work.made_count]
        _make_job(frame, work, index, keeper, job)
        if is_second and _repeats(frame, job, work.jobs[owner.job]):
            continue
        form = frame.forms[job.form]
        owner.job_serial, owner.job = frame.serial, work.made_count
        work.devices |= (job.size != 0) << form.device + 1
        work.overflows, work.made_count = max(work.overflows, form.overflows), work.made_count + 1
    for part in range(frame.part_count):
        work = frame.parts[part]
        if work.made_count != work.job_count:
            frame.moved, work.job_count, work.version = _WRITES, work.made_count, work.version + 1
    if frame.moved and not frame.reads_only:
        check_overlap(frame, frame.moved & _WRITES != 0)


@routine
def run_at_once(frame: Frame) -> bool:
    """Run a step of one part with no return to Python, if it is all on the CPU. Return whether it ran."""
    work = frame.parts[0]
    if not work.step_code or work.devices != ONLY_CPU:
        return False
    if frame.reader.torch_written or frame.reader.has_run_python:
        frame.reader.held.before_writing()
    checked(call_address(work.step_code, work.step_state, work))
    return True


@routine
def count_step(work: Work) -> None:
    """Count a step that was applied, in the host's counters."""
    counts = cast(Pointer[float], work.ledger + sizeof(Ledger))
    work.ledger[0].steps += 1
    for number in range(work.job_count):
        counts[work.jobs[number].counter] += 1
