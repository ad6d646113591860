"""One compiled call that takes a kernel function's arguments, checks them and runs the step.

It handles plain numbers that are in range, and leaves every other value to Python, which converts it or
raises the error. The arguments come as one tuple, in the order of the constants below.
"""

from ctypes import sizeof
from typing import NoReturn, Protocol, cast

from numpy import float32, ndarray

from ..codegen import coefficients
from ..common.records import Object, Pointer, Record, record
from ..common.work import FIRST_SLOT, GRAD, PARAM, StepCounters
from ..compiler.routines import inlined, routine
from ..hyperparams import SLOW_GAIN
from .capi import (
    Out,
    PyDict_GetItem,
    PyFloat_AsDouble,
    PyLong_AsLongLongAndOverflow,
    PyObject_Size,
    PySequence_Tuple,
    PyType_IsSubtype,
    hold,
    is_true,
    items_of,
    type_of,
)
from .context import StepContext
from .tasks import begin, make_tasks, read_params, run_at_once

STEP, STREAM, FIRST_BUFFER = range(3)  # The options follow the buffers, of which the residual is last.
_NOT_PLAIN = float("nan")  # NaN fails every range check.
_MAX_COUNT = 2**53
_SLOW_DECAY = 1 - SLOW_GAIN
_FIRST_OWN_WORD = coefficients.LR


class CallerCalls(Protocol):
    """The Python methods that these routines call for any argument that is not plain."""

    def take_option(self, number: int, value: Object) -> None: ...
    def take_spec(self, given: Object) -> None: ...
    def spread_options(self) -> None: ...
    def forget_arrays(self) -> None: ...
    def check_options(self) -> None: ...
    def take_steps(self, step: Object) -> None: ...
    def reserve(self, tensors: int) -> None: ...
    def lists_buffers(self, value: Object) -> bool: ...
    def check_sequence(self, given: Object, place: int) -> None: ...
    def refuse_lists(self, given: Object, place: int) -> NoReturn: ...


@record
class Range(Record):
    """A `checks.Number` in the layout that routines read."""

    least: float
    greatest: float
    if_none: float  # the number that None stands for, or NaN if Python must handle None
    is_flag: int


@record
class Option(Record):
    """One keyword of a kernel function. For `betas`, `member_count` is 2 and `is_tuple` is true."""

    word: int  # the index of its first word in the row of options
    ranges: Pointer[Range]
    member_count: int  # 0 if only Python can check it
    is_tuple: int
    is_interval: int
    sets_flag: int  # whether it chooses the kernel, as `hyperparams.flags_for` describes
    is_optional: int  # whether None, and not 0, turns that flag off
    unless_word: int  # the word of another option that keeps that flag off if nonzero, or -1
    approved: Object  # the last value that Python has checked, if it has no ranges
    default: Object  # its default, if that is immutable; or null
    holds_default: int  # whether the row has that already, which spares most options their check


@record
class KernelCall(Record):
    """A kernel function's signature, and a cache of what Python checked in its previous call."""

    context: Pointer[StepContext]
    python: CallerCalls
    listing: Object  # a dict from each type seen so far to whether it is a list of buffers
    buffer_count: int
    options: Pointer[Option]
    option_count: int
    zero_grads_word: int
    ema_decay_word: int
    has_checks: int  # whether the algorithm checks its own options beyond their ranges
    capacity: int  # the number of tensors that the tables have room for
    switches: int  # a bit for each flag and optional argument that `spec` was made for, or 0
    spec: int  # the index of the kernel spec
    has_lists: int  # whether an option of this call has a value for each tensor


@inlined
def _number(value: Object) -> float:
    kind = type_of(value)
    if kind is int:
        number = PyLong_AsLongLongAndOverflow(value, Out().number)
        return float(number) if number != -1 and -_MAX_COUNT < number < _MAX_COUNT else _NOT_PLAIN
    if kind is float or kind is float32 or PyType_IsSubtype(kind, float):
        return PyFloat_AsDouble(value)
    return _NOT_PLAIN


@routine
def _whole_number(value: Object) -> float:
    return _number(value) if type_of(value) is int else _NOT_PLAIN


@routine
def _lists_buffers(call: KernelCall, value: Object) -> bool:
    if type_of(value) is ndarray:
        return False
    known = PyDict_GetItem(call.listing, type_of(value))
    return is_true(known) if known else call.python.lists_buffers(value)


@inlined
def _in_range(value: Object, limits: Range) -> float:
    """Return the value as a number, or NaN if Python has to look at it."""
    if value is None:
        return limits.if_none
    if limits.is_flag:
        return float(is_true(value)) if type_of(value) is bool else _NOT_PLAIN
    number = _number(value)
    return number if limits.least <= number <= limits.greatest else _NOT_PLAIN


@inlined
def _take_option(call: KernelCall, number: int, option: Option, value: Object, row: Pointer[float]) -> bool:
    """Check an option and write it to the row. Return whether it may have changed."""
    if not option.member_count:
        is_same = value is option.approved or (
            option.approved and _whole_number(value) == _whole_number(option.approved)
        )
        plain = is_same != 0
        changed = False
    else:
        if option.is_tuple and type_of(value) is list:
            value = hold(call.context[0].reader.keep_alive, PySequence_Tuple(value))
        has_items = (
            option.is_tuple and type_of(value) is tuple and PyObject_Size(value) == option.member_count
        )
        plain = has_items or not option.is_tuple or (option.is_interval and value is None)
        changed = False
        for member in range(option.member_count):
            given = _in_range(items_of(value)[member] if has_items else value, option.ranges[member])
            plain &= given == given
            changed |= row[option.word + member] != given
            row[option.word + member] = given
        if option.is_interval and row[option.word] > row[option.word + 1]:
            plain = False
    if not plain:
        call.python.take_option(number, value)
    return changed or not plain


@routine
def _take_options(call: KernelCall, arguments: Object) -> None:
    """Check the options and write them to their row. Ask Python for a new kernel spec if a switch changed."""
    context = call.context[0]
    values = items_of(arguments)
    row = cast(Pointer[float], context.parts[0].options)
    first = FIRST_BUFFER + call.buffer_count
    own_changed = False
    for number in range(call.option_count):
        option = call.options[number]
        value = values[first + number]
        if value is not option.default or not option.holds_default:
            own_changed |= _take_option(call, number, option, value, row) and option.word >= _FIRST_OWN_WORD
            option.holds_default = value is option.default
    context.zero_grads = row[call.zero_grads_word] != 0

    switches = 2 | (values[STEP] is None)
    for place in range(FIRST_SLOT, call.buffer_count):
        switches = switches << 1 | (values[FIRST_BUFFER + place] is None)
    for number in range(call.option_count):
        option = call.options[number]
        if option.sets_flag:
            is_on = values[first + number] is not None if option.is_optional else row[option.word] != 0
            switches = switches << 1 | (is_on and (option.unless_word < 0 or not row[option.unless_word]))
    switches = switches << 1 | (row[call.ema_decay_word] > _SLOW_DECAY)
    if switches != call.switches:
        call.python.take_spec(arguments)
        call.switches = switches
    elif own_changed and call.has_checks:
        call.python.check_options()


@routine
def _take_buffers(call: KernelCall, arguments: Object) -> None:
    """Store the buffer arguments, each one array or a list of them, in the table of tensors."""
    context = call.context[0]
    params = items_of(arguments)[FIRST_BUFFER]
    listed = context.listed = _lists_buffers(call, params)
    count = PyObject_Size(params) if listed else 1
    operand = 0
    if count > call.capacity:
        call.python.reserve(count)
    for place in range(call.buffer_count):
        given = items_of(arguments)[FIRST_BUFFER + place]
        if given is None and place >= FIRST_SLOT:
            continue
        is_list = _lists_buffers(call, given)
        if is_list and place != GRAD and type_of(given) is not list and type_of(given) is not tuple:
            call.python.check_sequence(given, place)
        if is_list:  # A copy keeps the items alive, and no other thread can change it.
            given = hold(context.reader.keep_alive, PySequence_Tuple(given))
        if is_list != listed or (listed and PyObject_Size(given) != count):
            call.python.refuse_lists(arguments, place)
        for index in range(count):
            tensor = context.tensors[index]
            value = items_of(given)[index] if listed else given
            if operand == PARAM:
                tensor.param = value
                tensor.spec = call.spec
                context.leaves[index] = index
            elif operand == GRAD:
                tensor.grad = value
                tensor.state_count = 0
                tensor.group = 0
            else:
                tensor.state[tensor.state_count] = value
                tensor.state_count += 1
        operand += 1
    context.leaf_count = count


@routine
def _take_steps(call: KernelCall, step: Object) -> None:
    """Set each tensor's count to `step - 1`. The optimizer's own count is the first tensor's."""
    context = call.context[0]
    counts = cast(Pointer[float], context.parts[0].counters + sizeof(StepCounters))
    listed = type_of(step) is list or type_of(step) is tuple
    if listed:
        step = hold(context.reader.keep_alive, PySequence_Tuple(step))
    plain = not listed or PyObject_Size(step) == context.leaf_count
    count = 1.0 if step is None or listed else _whole_number(step)
    for index in range(context.leaf_count):
        if listed and plain:
            count = _whole_number(items_of(step)[index])
        plain = plain and count >= 1
        counts[context.tensors[index].count_offset] = count - 1
    if not plain or not count >= 1:
        call.python.take_steps(step)
    context.parts[0].counters[0].steps = counts[0]


@routine
def run(call: KernelCall, keep_alive: Object, arguments: Object) -> bool:
    """Check a call and make its tasks. Return whether the step has run too; if not, Python runs it."""
    context = call.context[0]
    begin(context, keep_alive)
    call.has_lists = False
    _take_options(call, arguments)
    _take_buffers(call, arguments)
    if call.has_lists:
        call.python.spread_options()
    _take_steps(call, items_of(arguments)[STEP])
    read_params(context)
    make_tasks(context)
    if context.parts[0].has_arrays:
        call.python.forget_arrays()
    return items_of(arguments)[STREAM] is None and not context.parts[0].guarded and run_at_once(context)


@routine
def take_gradients(context: StepContext, keep_alive: Object, grads: Object, spec: int) -> None:
    """Make a task for each gradient in the tuple `grads`, so that their norm can be measured."""
    begin(context, keep_alive)
    context.leaf_count = PyObject_Size(grads)
    for index in range(context.leaf_count):
        tensor = context.tensors[index]
        tensor.param = tensor.grad = items_of(grads)[index]
        tensor.spec = spec
        context.leaves[index] = index
    read_params(context)
    make_tasks(context)
