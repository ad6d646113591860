"""The Python side of a kernel function's call: its plan, and the arguments that are not plain."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ..codegen import coefficients
from ..codegen.definition import Algorithm, Options
from ..codegen.noise import noise_key, tensor_key
from ..codegen.routines import entry
from ..codegen.verdict import norm_of
from ..common.counts import Counts
from ..common.dtypes import float_name
from ..common.records import Table, address_of
from ..common.tables import FIRST_SLOT
from ..interop.held import Held
from ..plan.containers import lists_buffers
from ..plan.forms import Template
from ..plan.plan import Plan
from . import arguments, options
from .arguments import FIRST_BUFFER, FIXED, FLAG, Call, Option

FEATURE_KEYWORDS = {"bounds": "bounds", "ema": "ema", "ema_decay": "ema"}
_COMMON_CELLS = {
    "weight_decay": coefficients.WEIGHT_DECAY,
    "decoupled_weight_decay": coefficients.DECOUPLED,
    "maximize": coefficients.MAXIMIZE,
}


class _ListPlan(Plan):
    """Knows its tensors by position. It holds no values between calls that a later one depends on."""

    def __init__(self, algorithm: Algorithm | None, names: Sequence[str]) -> None:
        super().__init__(algorithm, Counts(len(algorithm.carries) if algorithm else 0), guarded=False)
        self.names = names

    def reserve(self, tensors: int) -> None:
        known, width = len(self.tensors), 1 + self.counts.carried
        super().reserve(tensors)
        for index in range(known, len(self.tensors)):
            tensor = self.tensors[index]
            tensor.ready, tensor.counter, tensor.noise_key = True, index * width, tensor_key(index)
        self.counts.reserve(len(self.tensors) * width)
        self.work.ledger = self.counts.address

    def label(self, index: int, operand: int) -> str:
        return f"{self.names[operand]}[{index}]" if self.frame.listed else self.names[operand]


class Caller:
    """One kernel function. `order` names the items of the tuple that `call` takes."""

    def __init__(
        self, algorithm: Algorithm, signature: inspect.Signature, needs_step: Callable[[Options], bool] | None
    ) -> None:
        parameters = signature.parameters
        self.algorithm, self.needs_step = algorithm, needs_step
        self.always_needs_step = parameters["step"].default is inspect.Parameter.empty
        self.buffers = ("param", "grad", *algorithm.slots, *algorithm.features & {"ema"}, "residual")
        own = {name: default for name, default in algorithm.defaults.items() if name in parameters}
        self.defaults = {"weight_decay": 0.0, "decoupled_weight_decay": False, "maximize": False, **own}
        lacking = {name for name, feature in FEATURE_KEYWORDS.items() if feature not in algorithm.features}
        self.order = (*("None" if name in lacking else name for name in FIXED), *self.buffers, *self.defaults)
        self.order += ("carried",) * bool(algorithm.carries)
        self._needs_carried = bool(algorithm.carries) and parameters["carried"].default is not None
        self._idle: list[_CallPlan] = []  # A call takes one out, so threads never share one.

    def call(self, given: tuple[Any, ...]) -> None:
        try:
            plan = self._idle.pop()
        except IndexError:
            plan = _CallPlan(self)
        held = Held()
        if plan.run(plan.call_address, plan, held, given):
            carried = plan.take_carried(given[-1], self._needs_carried) if self.algorithm.carries else None
            plan.engine.step(plan.engine.choose_streams(held, given[arguments.STREAM]), held)
            if carried is not None:
                carried[...] = plan.counts.rows()[: plan.frame.leaf_count, 1:].reshape(carried.shape)
        if not plan.is_worn:
            self._idle.append(plan)


class _CallPlan(_ListPlan):
    """`arguments.py` calls the methods from `take_option` on."""

    def __init__(self, caller: Caller) -> None:
        algorithm = caller.algorithm
        self._caller, self._algorithm = caller, algorithm
        self._cells = _COMMON_CELLS | coefficients.first_cells(algorithm)
        self._options = Table(Option)
        self._call = Call(buffer_count=len(caller.buffers), option_count=len(caller.defaults), seed=math.nan)
        self._call.options = self._options.reserve(len(caller.defaults))
        for number, (name, default) in enumerate(caller.defaults.items()):
            length = FLAG if isinstance(default, bool) else len(default) if isinstance(default, tuple) else 0
            limits = (0, 0) if name in algorithm.choices else algorithm.range_of(name)  # A word is no number.
            self._options[number] = Option(self._cells[name], length, *limits)
        super().__init__(algorithm, caller.buffers)
        self.add_group(coefficients.options_row(algorithm.sample_options))
        self._row: Any = memoryview(self.options[0])  # Quicker than NumPy for single cells.
        self._call.frame = address_of(self.frame)
        self._template, self._approved = Template(), (None, None)
        self._absent: list[str] = []
        self.listing: dict[type, bool] = {}
        self.frame.containers = id(self.listing)
        self.reserve(1)
        self.call_address, self.run = int(address_of(self._call)), entry(arguments.run)

    def reserve(self, tensors: int) -> None:
        super().reserve(tensors)
        self._call.capacity = len(self.tensors)

    def take_option(self, number: int, value: Any) -> None:
        name, default = list(self._caller.defaults.items())[number]
        for cell, part in enumerate(
            np.ravel(
                self._algorithm.as_numbers(name, options.own_option(self._algorithm, name, value, default))
            ).tolist(),
            self._cells[name],
        ):
            self._row[cell] = float(part)

    def take_gradient_options(self, given: tuple[Any, ...]) -> None:
        self._row[coefficients.CLIP_VALUE] = (
            options.bound("clip_value", given[arguments.CLIP_VALUE]) or math.inf
        )
        self.counts.ledger.factor = options.finite("grad_scale", given[arguments.GRAD_SCALE])
        self.work.zero_grads = options.flag("zero_grads", given[arguments.ZERO_GRADS])

    def take_weight_options(self, bounds: Any, decay: Any) -> None:
        self._row[coefficients.EMA_DECAY] = options.decay("ema_decay", decay) or 0.0
        ends = options.interval("bounds", bounds) or coefficients.UNBOUNDED
        self._row[coefficients.LOW], self._row[coefficients.HIGH] = ends

    def take_seed(self, seed: Any) -> None:
        self._row[coefficients.SEED] = float(noise_key(options.integer("seed", seed)))

    def take_template(self, given: tuple[Any, ...]) -> None:
        caller, row, all_slots = self._caller, self._row, self._algorithm.slots
        step, _, clip_value, _, rounding, _, dtype, _, bounds, ema_decay = given[:FIRST_BUFFER]
        buffers = zip(caller.buffers, given[FIRST_BUFFER:], strict=False)
        self.names = [
            name for place, (name, value) in enumerate(buffers) if value is not None or place < FIRST_SLOT
        ]
        slots = tuple([name for name in all_slots if name in self.names])
        self._template = Template(
            slots,
            options.rounding(rounding),
            clips=clip_value is not None,
            l2=row[coefficients.WEIGHT_DECAY] != 0 and not row[coefficients.DECOUPLED],
            untyped=None if dtype is None else float_name("dtype", dtype),
            has_step=step is not None,
            ema="ema" in self.names and "ema" in self._algorithm.features,
            bounded=bounds is not None,
        )
        if self._template.ema != (ema_decay is not None):
            raise ValueError(
                "ema and ema_decay go together: a buffer that starts as param's copy, and its decay"
            )
        if "residual" in self.names and self._template.rounding != "compensated":
            raise ValueError('residual is only used with rounding="compensated"')
        for name, slot in all_slots.items():
            if (
                slot.when and slot.when not in caller.defaults
            ):  # A variant such as AMSGrad: its buffer chooses it.
                row[self._cells[slot.when]] = float(name in slots)
        self._absent = [name for name in all_slots if name not in (*slots, *self._algorithm.slots_by_rank)]
        self.check_options()
        depends_on_options = any(all_slots[name].when in caller.defaults for name in self._absent)
        self._call.has_checks = bool(
            self._algorithm.check or depends_on_options or (step is None and caller.needs_step)
        )
        self._call.template, self._approved = self.template_number(self._template), (rounding, dtype)
        self._call.rounding, self._call.dtype = id(rounding), id(dtype)

    def check_options(self) -> None:
        algorithm, caller = self._algorithm, self._caller
        chosen = coefficients.options_in(algorithm, self._row.tolist())
        if algorithm.check:
            algorithm.check(chosen)
        for name in self._absent:
            if not (when := algorithm.slots[name].when) or getattr(chosen, when):
                raise ValueError(f"{when or algorithm.name} needs the buffer {name}")
        if not self._template.has_step and (
            caller.always_needs_step
            or self._template.rounding == "stochastic"
            or (caller.needs_step and caller.needs_step(chosen))
        ):
            raise TypeError(f"{algorithm.name} needs step= (counted from 1) with these options")

    def take_steps(self, step: Any) -> None:
        count = self.frame.leaf_count
        if not (isinstance(step, Sequence) or np.ndim(step)):
            steps = [options.count("step", step, 1)] * count
        elif len(steps := [options.count("step", one, 1) for one in step]) != count:
            raise ValueError(f"step has {len(steps)} entries, but there are {count} parameters")
        self.counts.rows()[:count, 0] = np.subtract(steps, 1)

    def take_carried(self, given: Any, is_needed: bool) -> Any:
        count, rows = self.frame.leaf_count, self.counts.rows()
        shape = (*[count] * self.frame.listed, self.counts.carried)
        given = options.carried(self._algorithm, given, shape, is_needed)
        rows[:count, 1:], rows[count:] = math.nan if given is None else given, 0
        return given

    def lists_buffers(self, value: Any) -> bool:
        return self.listing.setdefault(type(value), lists_buffers(value))

    def refuse_lists(self, given: tuple[Any, ...], place: int) -> NoReturn:
        name, value, params = self._caller.buffers[place], given[FIRST_BUFFER + place], given[FIRST_BUFFER]
        if lists_buffers(value) != lists_buffers(params):
            raise TypeError(f"{name} and param must both be single buffers, or both lists of buffers")
        raise ValueError(f"{name} has {len(value)} buffers, but param has {len(params)}")


_idle_norm_plans: list[_ListPlan] = []


def grad_norm(grads: Any, *, dtype: Any = None, stream: Any = None) -> float:
    """The L2 norm of one buffer, or of a list of them together; entries that are None are left out.

    No intermediate overflows, and the result is the same for any number of threads. On a GPU this waits.
    """
    template = Template(untyped=None if dtype is None else float_name("dtype", dtype))
    try:
        plan = _idle_norm_plans.pop()
    except IndexError:
        plan = _ListPlan(None, ("grads", "grads"))
        plan.frame.reads_only = plan.frame.skips_none = True
    plan.frame.listed = lists_buffers(grads)
    held, grads = Held(), tuple(grads) if plan.frame.listed else (grads,)
    plan.reserve(len(grads) or 1)
    entry(arguments.take_gradients)(plan.address, plan, held, grads, plan.template_number(template))
    norm = norm_of(plan.engine.measure(plan.engine.choose_streams(held, stream)))
    if not plan.is_worn:
        _idle_norm_plans.append(plan)
    return norm
