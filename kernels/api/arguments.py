"""One compiled call that takes a kernel function's arguments, checks them and runs the step.

It takes plain numbers that are in range, and leaves every other value to Python, which converts it or words
the error. The arguments come as one tuple, in the order of the constants below.
"""

from ctypes import sizeof
from typing import cast

from numpy import float32, ndarray

from ..codegen import coefficients
from ..codegen.cpython import (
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
from ..codegen.routines import inlined, routine
from ..common.records import Object, Pointer, Record, record
from ..common.tables import FIRST_SLOT, GRAD, PARAM, Ledger
from ..plan.admission import begin, make_jobs, read_params
from ..plan.engine import NOT_RUN, run_at_once
from ..plan.frame import Frame

FIXED = (
    "step",
    "grad_scale",
    "clip_value",
    "zero_grads",
    "rounding",
    "seed",
    "dtype",
    "stream",
    "bounds",
    "ema_decay",
)
STEP, GRAD_SCALE, CLIP_VALUE, ZERO_GRADS, ROUNDING, SEED, DTYPE, STREAM, BOUNDS, EMA_DECAY, FIRST_BUFFER = (
    range(11)
)
# Then the buffers, with the average and the residual last, and then the options.

FLAG = -1  # in place of an option's length
_INFINITY = float("inf")
_NOT_PLAIN = float("nan")  # Fails every test of a range.
_MAX_COUNT = 2**53
_CLIP_CELL, _DECAY_CELL, _DECOUPLED_CELL = (
    coefficients.CLIP_VALUE,
    coefficients.WEIGHT_DECAY,
    coefficients.DECOUPLED,
)
_EMA_CELL, _LOW_CELL, _HIGH_CELL = coefficients.EMA_DECAY, coefficients.LOW, coefficients.HIGH
_FIRST_OWN_CELL = coefficients.LR


@record
class Option(Record):
    cell: int  # in the row of options
    length: int  # of a tuple; 0 for a number
    least: float
    limit: float  # that it must stay below


@record
class Call(Record):
    """A kernel function's signature, and what Python has approved of its last arguments."""

    frame: Pointer[Frame]
    buffer_count: int
    options: Pointer[Option]
    option_count: int
    has_checks: int  # whether the algorithm has more to say about its own options than their ranges
    capacity: int  # in tensors
    switches: int
    rounding: Object
    dtype: Object
    seed: float
    template: int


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
def _lists_buffers(frame: Frame, value: Object) -> bool:
    if type_of(value) is ndarray:
        return False
    known = PyDict_GetItem(frame.containers, type_of(value))
    return is_true(known) if known else cast(bool, frame.plan.lists_buffers(value))


@routine
def _take_options(call: Call, arguments: Object, row: Pointer[float]) -> bool:
    """Whether one of the algorithm's own may have changed."""
    changed = False
    for number in range(call.option_count):
        option = call.options[number]
        value = items_of(arguments)[FIRST_BUFFER + call.buffer_count + number]
        if option.length > 0 and type_of(value) is list:
            value = hold(call.frame[0].reader.held, PySequence_Tuple(value))
        plain = option.length <= 0 or (type_of(value) is tuple and PyObject_Size(value) == option.length)
        for part in range(max(option.length, 1) if plain else 0):
            if option.length == FLAG:
                given = float(is_true(value)) if type_of(value) is bool else _NOT_PLAIN
            else:
                given = _number(items_of(value)[part] if option.length else value)
            plain &= option.least <= given < option.limit
            changed |= row[option.cell + part] != given and option.cell >= _FIRST_OWN_CELL
            row[option.cell + part] = given
        if not plain:
            call.frame[0].plan.take_option(number, value)
            changed = True
    return changed


@routine
def _take_weight_options(frame: Frame, bounds: Object, decay: Object, row: Pointer[float]) -> None:
    plain = bounds is None or (type_of(bounds) is tuple and PyObject_Size(bounds) == 2)
    if plain and bounds is not None:
        low, high = items_of(bounds)[0], items_of(bounds)[1]
        row[_LOW_CELL] = -_INFINITY if low is None else _number(low)
        row[_HIGH_CELL] = _INFINITY if high is None else _number(high)
        plain = row[_LOW_CELL] < row[_HIGH_CELL]
    row[_EMA_CELL] = 0.0 if decay is None else _number(decay)
    if not plain or not 0 <= row[_EMA_CELL] < 1:
        frame.plan.take_weight_options(bounds, decay)


@routine
def _take_settings(call: Call, arguments: Object) -> None:
    frame = call.frame[0]
    row, ledger = cast(Pointer[float], frame.work.options), frame.work.ledger[0]
    changed = _take_options(call, arguments, row)
    clip_value, zero_grads = items_of(arguments)[CLIP_VALUE], items_of(arguments)[ZERO_GRADS]
    ledger.factor = _number(items_of(arguments)[GRAD_SCALE])
    row[_CLIP_CELL] = _INFINITY if clip_value is None else _number(clip_value)
    if -_INFINITY < ledger.factor < _INFINITY and row[_CLIP_CELL] > 0 and type_of(zero_grads) is bool:
        frame.work.zero_grads = is_true(zero_grads)
    else:
        frame.plan.take_gradient_options(arguments)
    seed = items_of(arguments)[SEED]
    if _whole_number(seed) != call.seed:
        frame.plan.take_seed(seed)
        call.seed = _whole_number(seed)
    bounds, decay = items_of(arguments)[BOUNDS], items_of(arguments)[EMA_DECAY]
    if bounds is not None or decay is not None:
        _take_weight_options(frame, bounds, decay, row)
    switches = 32 | (bounds is None) << 4 | (decay is None) << 3
    switches |= (clip_value is None) << 2 | (items_of(arguments)[STEP] is None) << 1
    switches |= row[_DECAY_CELL] != 0 and not row[_DECOUPLED_CELL]
    for place in range(FIRST_SLOT, call.buffer_count):
        switches = switches << 1 | (items_of(arguments)[FIRST_BUFFER + place] is None)
    same = call.rounding is items_of(arguments)[ROUNDING] and call.dtype is items_of(arguments)[DTYPE]
    if switches != call.switches or not same:
        frame.plan.take_template(arguments)
        call.switches = switches
    elif changed and call.has_checks:
        frame.plan.check_options()


@routine
def _take_buffers(call: Call, arguments: Object) -> None:
    frame, params = call.frame[0], items_of(arguments)[FIRST_BUFFER]
    listed = frame.listed = _lists_buffers(frame, params)
    count, operand = PyObject_Size(params) if listed else 1, 0
    if count > call.capacity:
        frame.plan.reserve(count)
    for place in range(call.buffer_count):
        given = items_of(arguments)[FIRST_BUFFER + place]
        if given is None and place >= FIRST_SLOT:
            continue
        is_list = _lists_buffers(frame, given)
        if is_list:  # A copy, which keeps the items alive and which no other thread can change.
            given = hold(frame.reader.held, PySequence_Tuple(given))
        if is_list != listed or (listed and PyObject_Size(given) != count):
            frame.plan.refuse_lists(arguments, place)
        for index in range(count):
            tensor, value = frame.tensors[index], items_of(given)[index] if listed else given
            if operand == PARAM:
                tensor.param, tensor.template, frame.leaves[index] = value, call.template, index
            elif operand == GRAD:
                tensor.grad, tensor.state_count = value, 0
            else:
                tensor.state[tensor.state_count] = value
                tensor.state_count += 1
        operand += 1
    frame.leaf_count = count


@routine
def _take_steps(frame: Frame, step: Object) -> None:
    """Counts stand one short of the step that is taken. The optimizer's is the first tensor's."""
    counts, listed = (
        cast(Pointer[float], frame.work.ledger + sizeof(Ledger)),
        type_of(step) is list or type_of(step) is tuple,
    )
    if listed:
        step = hold(frame.reader.held, PySequence_Tuple(step))
    plain = not listed or PyObject_Size(step) == frame.leaf_count
    count = 1.0 if step is None or listed else _whole_number(step)
    for index in range(frame.leaf_count if plain else 0):
        if listed:
            count = _whole_number(items_of(step)[index])
        plain, counts[frame.tensors[index].counter] = plain and count >= 1, count - 1
    if not plain or not count >= 1:
        frame.plan.take_steps(step)
    frame.work.ledger[0].steps = counts[0]


@routine
def run(call: Call, plan: Object, held: Object, arguments: Object) -> int:
    """NOT_RUN leaves the frame for the engine."""
    frame = call.frame[0]
    begin(frame, plan, held)
    _take_settings(call, arguments)
    _take_buffers(call, arguments)
    _take_steps(frame, items_of(arguments)[STEP])
    read_params(frame)
    make_jobs(frame)
    return run_at_once(frame) if items_of(arguments)[STREAM] is None else NOT_RUN


@routine
def take_gradients(frame: Frame, plan: Object, held: Object, grads: Object, template: int) -> None:
    """For the norm of a tuple of them."""
    begin(frame, plan, held)
    frame.leaf_count = PyObject_Size(grads)
    for index in range(frame.leaf_count):
        tensor = frame.tensors[index]
        tensor.param = tensor.grad = items_of(grads)[index]
        tensor.template, frame.leaves[index] = template, index
    read_params(frame)
    make_jobs(frame)
