"""The Python side of a kernel function's call: its dispatcher, and arguments that routines cannot check."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from .. import hyperparams
from ..codegen import coefficients
from ..common import checks, eager, limits
from ..common.counts import Counts
from ..common.records import Table, address_of
from ..common.result import StepResult
from ..common.work import FIRST_SLOT
from ..compiler.routines import entry_point
from ..definition import Algorithm
from ..dispatch.containers import lists_buffers, may_hand_out_copies, refuse_copies
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.tables import KernelSpec
from ..formats.noise import tensor_key
from ..native import arguments
from ..native.arguments import FIRST_BUFFER, CallerCalls, KernelCall, Option, Range
from ..native.keep_alive import KeepAlive
from ..slots import EMA_SLOT, RESIDUAL_SLOT
from .per_tensor import PerTensorOptions

GUARDS = hyperparams.keywords(hyperparams.GUARD)
_PER_TENSOR = frozenset(("lr", *hyperparams.keywords(hyperparams.EACH)))


def reserve_tensors(dispatcher: Dispatcher, counts: Counts, tensors: int) -> None:
    """Make room for tensors that are identified by position and whose state the caller passes in."""
    tables = dispatcher.tables
    width = 1 + counts.carried
    known = len(tables.tensors)
    tables.reserve(tensors)
    for index in range(known, len(tables.tensors)):
        tensor = tables.tensors[index]
        tensor.noise_key = tensor_key(index)
        tensor.ready = True
        tensor.count_offset = index * width
    counts.reserve(len(tables.tensors) * width)
    tables.parts[0].work.counters = counts.address


class Caller:
    """Runs the calls of one kernel function. `order` names the items of the tuple that `call` takes."""

    def __init__(self, algorithm: Algorithm, signature: inspect.Signature) -> None:
        parameters = signature.parameters
        self.algorithm = algorithm
        self.buffers = ("param", "grad", *algorithm.slots, EMA_SLOT, RESIDUAL_SLOT)
        self.common = {option.name: option for option in hyperparams.offered(hyperparams.KERNEL)}
        self.checks = {name: option.check for name, option in self.common.items()}
        self.checks |= {name: check for name, check in algorithm.checks.items() if name in parameters}
        self.order = (
            "step",
            "stream",
            *self.buffers,
            *self.checks,
            *(["carried"] if algorithm.carries else []),
        )
        self._needs_carried = bool(algorithm.carries) and parameters["carried"].default is not None
        self.defaults = {name: parameters[name].default for name in self.checks}
        self._idle: list[_CallState] = []  # Each call pops one, so threads never share one.
        self._idle_guarded: list[_CallState] = []

    def call(self, given: tuple[Any, ...]) -> None:
        if eager.is_traced():
            return eager.call_untraced(self.call, given)
        try:
            state = self._idle.pop()
        except IndexError:
            state = _CallState(self)
        if not state.run(state.address, keep_alive := KeepAlive(), given):
            self._run_from_python(state, keep_alive, given)
        if not state.dispatcher.is_stale:
            self._idle.append(state)

    @eager.untraced
    def call_guarded(self, given: tuple[Any, ...], clip_norm: Any, skip_nonfinite: Any) -> StepResult:
        """Measure the norm of all the gradients first, and clip or skip the step by it, as a class does."""
        clip_norm = hyperparams.BY_NAME["clip_norm"].check("clip_norm", clip_norm)
        if not checks.flag("skip_nonfinite", skip_nonfinite) and clip_norm is None:
            self.call(given)
            return StepResult()
        # The norm is that of the scaled gradients, so the decision applies all of the scale but its sign.
        place = self.order.index("grad_scale")
        scale = self.checks["grad_scale"]("grad_scale", given[place])
        given = (*given[:place], math.copysign(1, scale), *given[place + 1 :])
        try:
            state = self._idle_guarded.pop()
        except IndexError:
            state = _CallState(self, is_guarded=True)
        state.counts.catch_up()  # A GPU's answer to the last call would overwrite this one's counts.
        state.run(state.address, keep_alive := KeepAlive(), given)
        state.dispatcher.options(0).clip_norm = clip_norm
        state.dispatcher.weigh_gradients(abs(scale))
        result = self._run_from_python(state, keep_alive, given)
        if not state.dispatcher.is_stale:
            self._idle_guarded.append(state)
        return result

    def _run_from_python(
        self, state: "_CallState", keep_alive: KeepAlive, given: tuple[Any, ...]
    ) -> StepResult:
        carried = state.take_carried(given[-1], self._needs_carried) if self.algorithm.carries else None
        if self.algorithm.derives:
            state.dispatcher.warn_of_slow_products()
        state.dispatcher.choose_streams(keep_alive, given[arguments.STREAM])
        result = state.dispatcher.run(keep_alive)
        if carried is not None:
            state.counts.catch_up()
            carried[...] = state.counts.rows()[: state.context.leaf_count, 1:].reshape(carried.shape)
        return result


class _CallState(CallerCalls):
    """The tables that calls of a kernel function reuse, one call at a time. No result depends on them.

    The routines in `native/arguments.py` call its methods for whatever they cannot handle themselves.
    """

    def __init__(self, caller: Caller, is_guarded: bool = False) -> None:
        algorithm = caller.algorithm
        self._caller = caller
        self._algorithm = algorithm
        self._places = coefficients.places(algorithm)
        self._names = list(caller.checks)
        self._options = Table(Option)
        self._ranges = list[Any]()
        self._call = KernelCall(buffer_count=len(caller.buffers), option_count=len(caller.checks))
        self._call.options = self._options.reserve(len(caller.checks))
        self._call.zero_grads_word = self._places["zero_grads"].first
        self._call.ema_decay_word = self._places["ema_decay"].first
        for number, name in enumerate(caller.checks):
            self._options[number] = self._describe(name)
        self.counts = Counts(len(algorithm.carries))
        self.dispatcher = Dispatcher([algorithm], self.counts, can_guard=is_guarded)
        self._tables = self.dispatcher.tables
        self.context = self.dispatcher.tables.context
        options = self.dispatcher.options(0)
        self._tables.argument_names = ("param", "grad")
        options.add_group()
        self._row = options.rows[0]
        self._per_tensor = PerTensorOptions(algorithm, options)
        self._call.context = address_of(self.context)
        self._call.python = id(self)  # type: ignore[assignment]
        self._spec = KernelSpec()
        self._approved: dict[str, Any] = {}  # This keeps alive what `Option.approved` points to.
        self._checked: dict[str, Any] = {}  # the options that are not in the row
        self._written: dict[str, Any] = {}
        self._absent: list[str] = []
        self._listing: dict[type, bool] = {}
        self._call.listing = id(self._listing)
        self.reserve(1)
        self.address = int(address_of(self._call))
        self.run = entry_point(arguments.run)

    def reserve(self, tensors: int) -> None:
        reserve_tensors(self.dispatcher, self.counts, tensors)
        self._call.capacity = len(self._tables.tensors)
        paths = self._tables.paths
        paths[:] = map(str, range(self._call.capacity))  # These are the keys of `grad_norms`.

    def _describe(self, name: str) -> Option:
        """Return the record that tells routines an option's allowed range and its place in the row."""
        check = self._caller.checks[name]
        common = self._caller.common.get(name)
        ranges = (Range * len(check.ranges))()
        default = self._caller.defaults[name]
        for number, member in enumerate(check.ranges):
            if_none = math.nan if member.if_none is None else member.if_none
            ranges[number] = Range(member.least, member.greatest, if_none, isinstance(member, checks.Flag))
        self._ranges.append(ranges)
        return Option(
            word=self._places[name].first if name in self._places else -1,
            default=id(default) if default is None or type(default) in (bool, int, float, str) else 0,
            ranges=address_of(ranges),
            member_count=len(ranges),
            is_tuple=isinstance(check, checks.Numbers),
            is_interval=isinstance(check, checks.Interval),
            sets_flag=bool(common and common.flag),
            is_optional=bool(common and common.default is None),
            unless_word=self._places[common.unless].first if common and common.unless else -1,
        )

    def take_option(self, number: int, value: Any) -> None:
        """Check and store an option that the routines could not accept by themselves."""
        name = self._names[number]
        if name in _PER_TENSOR and checks.is_sequence(value) and not checks.is_array_of_one(value):
            if not self._call.has_lists:
                self._per_tensor.start_call()
            value = self._per_tensor.take(name, value, self._caller.checks[name])
            self._call.has_lists = True
        checked = self._caller.checks[name](name, value)
        if name in self._places:
            self._written[name] = self._places[name].write(self._row, checked)
            if name in hyperparams.OPERANDS:
                self.dispatcher.options(0).note_arrays(0, name, checked)
        else:  # This option selects the kernel, so force a new kernel spec.
            self._checked[name] = checked
            self._call.switches = 0
        # An immutable value needs no second check if the same object is passed again.
        if value is None or isinstance(value, int | str | type | np.dtype | np.generic):
            self._approved[name] = value
            self._options[number].approved = id(value)
        else:
            self._options[number].approved = 0

    def take_spec(self, given: tuple[Any, ...]) -> None:
        """Build and check the kernel spec that this call's buffers and options select."""
        caller = self._caller
        row = self._row
        all_slots = self._algorithm.slots
        step = given[arguments.STEP]
        common = dict(zip(caller.common, given[FIRST_BUFFER + len(caller.buffers) :], strict=False))
        common |= {name: row[self._places[name].first] for name in _PER_TENSOR.intersection(common)}
        if common["ema_decay"] is not None:
            common["ema_decay"] = row[self._call.ema_decay_word]
        buffers = zip(caller.buffers, given[FIRST_BUFFER:], strict=False)
        names = [
            name for place, (name, value) in enumerate(buffers) if value is not None or place < FIRST_SLOT
        ]
        slots = tuple([name for name in all_slots if name in names])
        self._spec = KernelSpec(
            slots,
            self._checked["rounding"],
            self._algorithm.flags_for(common),
            self._checked["dtype"],
            step is not None,
        )
        if self._spec.flags.ema != (EMA_SLOT in names):
            raise ValueError(
                "ema and ema_decay go together: a buffer that starts as param's copy, and its decay"
            )
        if RESIDUAL_SLOT in names and self._spec.rounding != "compensated":
            raise ValueError('residual is only used with rounding="compensated"')
        for name, slot in all_slots.items():
            if slot.when and slot.when not in caller.checks:  # Passing its buffer turns AMSGrad on.
                row[self._places[slot.when].first] = float(name in slots)
        self._absent = [name for name in all_slots if name not in (*slots, *self._algorithm.slots_by_rank)]
        self.check_options()
        depends_on_options = any(all_slots[name].when in caller.checks for name in self._absent)
        self._call.has_checks = bool(
            self._algorithm.check or depends_on_options or (step is None and self._algorithm.needs_step)
        )
        self._call.spec = self._tables.spec_number(self._spec)

    def spread_options(self) -> None:
        """Give each tensor the row of options that has its own values."""
        groups = self._per_tensor.write_rows(self.context.leaf_count)
        self._row = self.dispatcher.options(0).rows[0]
        self._tables.tensors.columns()["group"][: len(groups)] = groups

    def forget_arrays(self) -> None:
        """Let go of this call's arrays. The routines take the next call's numbers without asking Python."""
        for name in hyperparams.OPERANDS:
            self.dispatcher.options(0).note_arrays(0, name, None)

    def check_options(self) -> None:
        algorithm = self._algorithm
        chosen = coefficients.options_in(algorithm, self._row.tolist())
        if algorithm.check:
            algorithm.check(chosen)
        for name in self._absent:
            if not (when := algorithm.slots[name].when) or getattr(chosen, when):
                raise ValueError(f"{when or algorithm.name} needs the buffer {name}")
        needs_step = algorithm.depends_on_count(chosen) or self._spec.rounding == "stochastic"
        if needs_step and not self._spec.has_step:
            raise TypeError(f"{algorithm.name} needs step= (counted from 1) with these options")

    def take_steps(self, step: Any) -> None:
        """Check `step=`, and set each tensor's count to the number of steps before this one."""
        count = self.context.leaf_count
        if not (isinstance(step, Sequence) or np.ndim(step)):
            steps = [checks.count("step", step, 1)] * count
        elif (entries := limits.length(step)) != count:
            raise ValueError(f"step has {entries} entries, but there are {count} parameters")
        else:
            steps = [checks.count("step", one, 1) for one in step]
        self.counts.rows()[:count, 0] = np.subtract(steps, 1)

    def take_carried(self, given: Any, is_needed: bool) -> Any:
        """Check `carried=`, copy it in after each tensor's count, and return it."""
        count = self.context.leaf_count
        rows = self.counts.rows()
        shape = (count, self.counts.carried) if self.context.listed else (self.counts.carried,)
        given = self._algorithm.checked_carried(given, shape, is_needed)
        rows[:count, 1:] = math.nan if given is None else given
        rows[count:] = 0
        return given

    def lists_buffers(self, value: Any) -> bool:
        return self._listing.setdefault(type(value), lists_buffers(value))

    def check_sequence(self, given: Any, place: int) -> None:
        if may_hand_out_copies(given):
            refuse_copies(given, self._caller.buffers[place])

    def refuse_lists(self, given: tuple[Any, ...], place: int) -> NoReturn:
        name = self._caller.buffers[place]
        value = given[FIRST_BUFFER + place]
        params = given[FIRST_BUFFER]
        if lists_buffers(value) != lists_buffers(params):
            raise TypeError(f"{name} and param must both be single buffers, or both lists of buffers")
        raise ValueError(f"{name} has {len(value)} buffers, but param has {len(params)}")
