"""Builds a step's tasks from its leaves: it finds ties, picks launch plans and checks for overlap.

This runs in every step, and nothing in it depends on which tensors the last step had. It calls the
dispatcher, in Python, only for a tensor or a combination of layouts that the dispatcher has not seen.
"""

import sys
from ctypes import sizeof
from typing import cast

from numpy import ndarray

from ..arrays.located import Reading
from ..common.records import WORD, Object, Pointer, Record, record
from ..common.work import FIRST_SLOT, GRAD, ONLY_CPU, PARAM, StepCounters, Task, Work
from ..compiler.routines import call_address, checked, inlined, routine
from ..formats.layout import CPU
from .capi import PyType_IsSubtype, attribute_is, boolean, room, type_of
from .context import COMPACT, StepContext, Tensor
from .keep_alive import LOOK, READ, WRITE, WRITE_UNNOTICED
from .known_types import OWN_ARRAY, how_to_read
from .overlap import check_overlap
from .reader import address_if_like, mix, model_of, read

AGAIN = -1  # The dispatcher returns this in place of a plan when it has changed the tensor's operands.
ZEROS = ...  # a gradient that takes part in a dry run, but has no memory
_READS, _WRITES = 1, 2  # bits of `context.moved`: the operands that moved since the last overlap check
_GRAD, _REQUIRES_GRAD = map(sys.intern, ("grad", "requires_grad"))
_SOME_ROWS = 0x524F5753  # "ROWS" in ASCII, mixed into the key of a sparse gradient
_ARRAYS = 0x41525259  # "ARRY", likewise for options that are arrays


@record
class Key(Record):
    """The facts that select a tensor's launch plan, gathered while its operands are read."""

    digest: int
    any_size: int  # whether the operands are in C order and of one shape, so one plan serves every shape
    size: int
    lacks_address: int
    arrays: int  # `PlacedArrays.key`


@routine
def begin(context: StepContext, keep_alive: Object) -> None:
    """Reset the context for a new step."""
    context.reader.keep_alive = keep_alive
    context.reader.stream = 0
    context.serial += 1
    context.leaf_count = context.last_type = context.reader.torch_written = context.reader.has_run_python = 0


@inlined
def _is_same_array(one: Reading, other: Reading) -> bool:
    alike = one.kind == other.kind and one.shape == other.shape and one.strides == other.strides
    return alike and one.address == other.address and one.size != 0


@routine
def _ask_autograd(context: StepContext, index: int, tensor: Tensor) -> None:
    """Drop the gradient of a frozen parameter, and report one that has ceased to be its `.grad`."""
    if type_of(tensor.param) is not tensor.param_type:
        context.pairing.meet_param(index)
    is_suspect = tensor.may_freeze and attribute_is(tensor.param, _REQUIRES_GRAD, boolean(False))
    if is_suspect and context.pairing.is_frozen(index):
        tensor.grad = None
    elif tensor.grad is tensor.own_gradient and not attribute_is(tensor.param, _GRAD, tensor.grad):
        context.pairing.gradient_differs(index)


@routine
def read_params(context: StepContext) -> None:
    """Read each parameter's address and layout, and search for tied weights if they may have changed."""
    # A gradient that is read from its leaf, or has been accumulated, is never stale nor a frozen layer's.
    are_explicit = context.shares_state and not (
        context.has_own_gradients or context.is_accumulated or context.borrows_state
    )
    for leaf in range(context.leaf_count):
        tensor = context.tensors[context.leaves[leaf]]
        address = tensor.reading.address
        tensor.owner = context.leaves[leaf]
        if are_explicit and type_of(tensor.param) is not ndarray and tensor.grad is not None:
            _ask_autograd(context, context.leaves[leaf], tensor)
        is_idle = tensor.grad is None
        read(
            tensor.param,
            tensor.reading,
            context.reader,
            LOOK if is_idle else READ if context.reads_only or context.keeps_params else WRITE,
        )
        if tensor.reading.address != address:
            context.may_tie = True
        if tensor.is_followed and tensor.reading.address != tensor.followed_address and not is_idle:
            context.pairing.param_moved(context.reader.keep_alive, context.leaves[leaf])
    if (
        (context.may_tie or context.leaf_count > context.distinct_count)
        and context.leaf_count > 1
        and not context.reads_only
    ):
        _find_ties(context)


@routine
def _find_ties(context: StepContext) -> None:
    """Give leaves that are the same array one owner: the first that has state, or else the first."""
    size = 2
    tied = False
    while size < 2 * context.leaf_count:
        size *= 2
    by_address = cast(Pointer[int], room(context.tie_memory, size * WORD))
    for place in range(size):
        by_address[place] = -1
    context.may_tie = False
    context.distinct_count = context.leaf_count
    for leaf in range(context.leaf_count):
        index = context.leaves[leaf]
        tensor = context.tensors[index]
        tensor.first_of_tie = index
        if not tensor.reading.address:
            continue
        place = mix(0, tensor.reading.address) >> 32 & size - 1
        while by_address[place] >= 0:
            other = context.tensors[by_address[place]].reading
            context.may_tie |= other.address == tensor.reading.address
            if _is_same_array(other, tensor.reading):
                break
            place = place + 1 & size - 1
        if by_address[place] < 0:
            by_address[place] = index
            continue
        tied = True
        tensor.first_of_tie = by_address[place]
        first = context.tensors[tensor.first_of_tie]
        if (
            context.shares_state
            and not context.dispatcher.has_state(first.owner)
            and context.dispatcher.has_state(index)
        ):
            first.owner = index
    if not tied:
        return
    for leaf in range(context.leaf_count):
        index = context.leaves[leaf]
        tensor = context.tensors[index]
        tensor.owner = context.tensors[tensor.first_of_tie].owner
        if context.shares_state and tensor.owner != index and tensor.agreed_owner != tensor.owner + 1:
            context.dispatcher.check_tie(tensor.owner, index)
            tensor.agreed_owner = tensor.owner + 1


@inlined
def _place(context: StepContext, task: Task, operand: int, address: int) -> None:
    """Set an operand's address in a task, and note in `context.moved` if it changed.

    A task is written only where it differs from the last step's, which keeps it in a worker's CPU cache.
    """
    if task.addresses[operand] != address:
        task.addresses[operand] = address
        context.moved |= _READS if operand == GRAD and not context.zero_grads else _WRITES


@routine
def _read_operand(
    context: StepContext, tensor: Tensor, operand: int, value: Object, task: Task, key: Key
) -> None:
    """Read an operand whose layout may differ from its parameter's, and mix any difference into `key`."""
    param = tensor.reading
    reading = Reading()
    is_rows = operand == GRAD and tensor.row_indices
    use = WRITE_UNNOTICED if context.borrows_state else WRITE
    reading.address = 0
    if operand == GRAD:
        use = WRITE if context.zero_grads else READ
    read(tensor.coalesced if is_rows else value, reading, context.reader, use)
    _place(context, task, operand, reading.address)
    key.lacks_address |= not reading.address
    if is_rows and tensor.row_mode != COMPACT:
        key.digest = mix(mix(mix(key.digest, _SOME_ROWS), tensor.row_mode), tensor.mask_stride)
        key.any_size = False
    if is_rows and tensor.row_mode == COMPACT:
        key.digest = mix(mix(key.digest, _SOME_ROWS), reading.kind)
        key.size = reading.size
        key.any_size = False
    elif not reading.kind:  # It is not an array. Only the dispatcher knows whether the step needs it.
        key.digest = mix(mix(key.digest, -operand), type_of(value))
    elif reading.strides or param.strides or reading.shape != param.shape or reading.size != param.size:
        key.digest = mix(mix(mix(mix(key.digest, operand), reading.kind), reading.shape), reading.strides)
        key.any_size = False
    elif reading.kind != param.kind:
        key.digest = mix(mix(key.digest, -operand), reading.kind)


@inlined
def _plain_key(context: StepContext, state_owner: Tensor, param: Reading) -> int:
    """Return the key of the launch plan whose operands are all in C order with the parameter's dtype."""
    return mix(mix(-1, state_owner.spec << 8 | state_owner.state_count << 1 | context.zero_grads), param.kind)


@inlined
def _with_layout(key: int, param: Reading) -> int:
    return mix(mix(key, param.shape), param.strides)


@inlined
def _is_as_before(context: StepContext, tensor: Tensor, task: Task) -> bool:
    """Return whether last step's task still holds, because at most its gradient has moved, and set that.

    This covers only NumPy arrays in C order. It saves a quarter of a step on 1,000 tiny tensors.
    """
    model = model_of(tensor.param)
    param = tensor.reading
    if not model or not tensor.has_plan or tensor.plan != task.plan:
        return False
    if task.size != param.size or task.group != tensor.group:
        return False
    key = _plain_key(context, tensor, param)
    if task.addresses[PARAM] != param.address or context.plans[task.plan].key != key:
        return False
    for slot in range(tensor.state_count):
        if address_if_like(tensor.state[slot], model) != task.addresses[FIRST_SLOT + slot]:
            return False
    address = address_if_like(tensor.grad, model)
    if address:
        _place(context, task, GRAD, address)
    return address != 0


@inlined
def _fit(context: StepContext, index: int, tensor: Tensor, state_owner: Tensor, task: Task, key: Key) -> int:
    """Read a tensor's operands into its task, and return their launch plan or AGAIN.

    `state_owner` is the tensor whose state is used: the owner of a tied weight, or else `tensor` itself.
    """
    param = tensor.reading
    model = model_of(tensor.param)
    key.digest = _plain_key(context, state_owner, param)
    key.any_size = param.size != 0 and not param.strides and not context.parts[state_owner.part].per_shape
    if key.arrays:
        key.digest = mix(mix(key.digest, _ARRAYS), key.arrays)
        key.any_size = False
    key.size = param.size
    key.lacks_address = not param.address
    _place(context, task, PARAM, param.address)
    address = param.address if context.reads_only else address_if_like(tensor.grad, model)
    if address or context.reads_only:
        _place(context, task, GRAD, address)
    else:
        _read_operand(context, tensor, GRAD, tensor.grad, task, key)
    # Our own arrays never move or change shape, so they are read once. Replacing one resets `has_plan`.
    is_settled = context.shares_state and not context.borrows_state and state_owner is tensor and not model
    outline = 0
    if is_settled:
        outline = _with_layout(key.digest, param) | 1
        if tensor.has_plan and tensor.settled_for == outline:
            for slot in range(tensor.state_count):
                _place(context, task, FIRST_SLOT + slot, tensor.settled_addresses[slot])
            return tensor.plan
    for slot in range(state_owner.state_count):
        address = address_if_like(state_owner.state[slot], model)
        if address:
            _place(context, task, FIRST_SLOT + slot, address)
        else:
            _read_operand(context, tensor, FIRST_SLOT + slot, state_owner.state[slot], task, key)
        if is_settled:
            tensor.settled_addresses[slot] = task.addresses[FIRST_SLOT + slot]
            kind = type_of(state_owner.state[slot])
            is_settled = kind is not ndarray and how_to_read(kind) == OWN_ARRAY
    tensor.settled_for = outline if is_settled else 0
    digest = key.digest if key.any_size else _with_layout(key.digest, param)
    if not tensor.has_plan or context.plans[tensor.plan].key != digest:
        tensor.plan = context.dispatcher.plan_for(context.reader.keep_alive, index, digest, key.any_size)
        tensor.has_plan = tensor.plan != AGAIN
    return tensor.plan


@routine
def _arrays_key(context: StepContext, index: int, state_owner: Tensor) -> int:
    """Fill `context.arrays` with the arrays among this tensor's options, and return their key."""
    param = context.tensors[index].reading
    if not param.size:
        return 0
    source = mix(mix(mix(mix(0, context.serial), state_owner.part), state_owner.group), param.kind)
    if context.arrays.source != source:
        context.dispatcher.place_arrays(context.reader.keep_alive, index)
        context.arrays.source = source
    return context.arrays.key


@routine
def _make_task(context: StepContext, work: Work, index: int, state_owner: Tensor, task: Task) -> None:
    tensor = context.tensors[index]
    key = Key()
    number = AGAIN
    kind = type_of(tensor.grad)
    tensor.row_indices = 0
    is_array = kind is ndarray or kind is context.reader.last_type
    if not is_array and context.rows_type and PyType_IsSubtype(kind, context.rows_type):
        context.dispatcher.sum_rows(context.reader.keep_alive, index)
    key.arrays = _arrays_key(context, index, state_owner) if work.has_arrays else 0
    while number == AGAIN:
        number = _fit(context, index, tensor, state_owner, task, key)
    plan = context.plans[number]
    if key.arrays:
        for k in range(context.arrays.count):
            _place(context, task, plan.operand_count - context.arrays.count + k, context.arrays.addresses[k])
    if tensor.row_indices and tensor.row_mode == COMPACT:
        context.moved |= _WRITES if context.zero_grads else _READS
    size = plan.size if plan.size >= 0 else key.size * plan.components
    size = tensor.chosen_size if tensor.row_indices and tensor.row_mode != COMPACT else size
    if task.plan != number or task.size != size:
        context.moved |= _READS if task.plan == number and tensor.row_indices else _WRITES
        task.plan = number
        task.size = size
        work.version += 1
    alike = (
        task.tensor == index
        and task.group == state_owner.group
        and task.count_offset == state_owner.count_offset
    )
    if (
        not alike
        or task.noise_key != state_owner.noise_key
        or task.row_indices != tensor.row_indices
        or task.in_float64 != plan.in_float64
        or task.state_bits != plan.state_bits
    ):
        task.tensor = index
        task.group = state_owner.group
        task.count_offset = state_owner.count_offset
        task.in_float64 = plan.in_float64
        task.state_bits = plan.state_bits
        task.noise_key = state_owner.noise_key
        task.row_indices = tensor.row_indices
    if size and (key.lacks_address or plan.device != CPU):
        for operand in range(plan.operand_count):
            address = task.addresses[operand]
            if not address or (plan.device != CPU and address & plan.operands[operand].itemsize - 1):
                context.dispatcher.refuse_address(context.reader.keep_alive, index, operand)


@routine
def _repeats(context: StepContext, task: Task, earlier: Task) -> bool:
    """Return whether a tied weight's task would do exactly the same as its earlier one."""
    counts = cast(Pointer[float], context.parts[0].counters + sizeof(StepCounters))
    same = task.plan == earlier.plan and task.size == earlier.size and task.group == earlier.group
    for operand in range(context.plans[task.plan].operand_count):
        same &= task.addresses[operand] == earlier.addresses[operand]
    return same and (context.shares_state != 0 or counts[task.count_offset] == counts[earlier.count_offset])


@routine
def make_tasks(context: StepContext) -> None:
    """Give each leaf that has a gradient a task in its part, unless it exactly repeats a tied weight's."""
    context.moved = 0
    for part in range(context.part_count):
        work = context.parts[part]
        work.made_count = work.devices = work.overflows = 0
        work.zero_grads = context.zero_grads
    for leaf in range(context.leaf_count):
        index = context.leaves[leaf]
        tensor = context.tensors[index]
        if tensor.grad is None and context.skips_none:
            continue
        owner = context.tensors[tensor.owner]
        state_owner = owner if context.shares_state else tensor
        if not state_owner.ready:
            context.dispatcher.init_state(context.reader.keep_alive, index)
        work = context.parts[state_owner.part]
        is_second = owner.task_serial == context.serial
        if (
            is_second
            and context.shares_state
            and tensor.grad is context.tensors[work.tasks[owner.task].tensor].grad
        ):
            continue
        task = work.tasks[work.made_count]
        is_own = task.tensor == index == tensor.owner and not (tensor.row_indices or work.has_arrays)
        if not (is_own and _is_as_before(context, tensor, task)):
            _make_task(context, work, index, state_owner, task)
        if is_second and _repeats(context, task, work.tasks[owner.task]):
            continue
        plan = context.plans[task.plan]
        owner.task_serial = context.serial
        owner.task = work.made_count
        work.devices |= (task.size != 0) << plan.device + 1
        work.overflows = work.overflows | plan.overflows
        work.made_count = work.made_count + 1
    for part in range(context.part_count):
        work = context.parts[part]
        if work.made_count != work.task_count:
            context.moved = _WRITES
            work.task_count = work.made_count
            work.version = work.version + 1
    if context.moved and not context.reads_only:
        check_overlap(context, context.moved & _WRITES != 0)


@routine
def run_at_once(context: StepContext) -> bool:
    """Run a one-part step without returning to Python, if it is all on the CPU. Return whether it ran."""
    work = context.parts[0]
    if not work.step_code or work.devices != ONLY_CPU:
        return False
    if context.reader.torch_written or context.reader.has_run_python:
        context.reader.keep_alive.before_writing()
    checked(call_address(work.step_code, work.step_state, work))
    return True


@routine
def count_step(work: Work) -> None:
    """Count a step that was applied, in the host's counters."""
    counts = cast(Pointer[float], work.counters + sizeof(StepCounters))
    work.counters[0].steps += 1
    for number in range(work.task_count):
        counts[work.tasks[number].count_offset] += 1
