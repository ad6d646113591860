"""What a kernel function does with its arguments: check them, find or make a plan, and run it."""

import inspect
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..codegen.coefficients import options_row
from ..codegen.definition import Algorithm, Options
from ..codegen.element import Variant
from ..codegen.noise import noise_key
from ..codegen.verdict import root_and_unit
from ..common.dtypes import HALVES, RESIDUAL, compute_type, float_name
from ..interop.buffers import Buffer, describe
from ..plan import checks
from ..plan.plan import Plan, Tensor
from ..plan.watch import Section
from . import options

_PLANS_KEPT = 256


class _Plans(threading.local):
    """Recent plans. They hold layouts but no arrays or values, so calls still depend on arguments alone."""

    def __init__(self) -> None:
        self._recent: dict[Hashable, Plan] = {}

    def take(self, key: Hashable, leaves: list[Any], held: list[Buffer]) -> Plan | None:
        """Taken out and later put back, which keeps the plans in order of last use."""
        plan = self._recent.pop(key, None)
        return plan if plan is not None and plan.refresh((leaves,), held) else None

    def keep(self, key: Hashable, plan: Plan) -> None:
        self._recent[key] = plan
        if len(self._recent) > _PLANS_KEPT:
            del self._recent[next(iter(self._recent))]


_plans = _Plans()


def _hint(leaves: list[Any]) -> tuple[Any, ...]:
    """Tells most calls apart cheaply. The plan itself checks the rest."""
    first: Any = leaves[0] if leaves else None
    return len(leaves), type(first), tuple(getattr(first, "shape", ())), getattr(first, "dtype", None)


class _Arguments:
    """The buffers of one call as a single list: all the parameters, then all the gradients, and so on."""

    def __init__(self, names: Sequence[str], values: Mapping[str, Any]) -> None:
        self.names = names
        first = values[names[0]]
        self._listed = isinstance(first, list | tuple)
        self.count = len(first) if self._listed else 1
        self.leaves: list[Any] = []
        for name in names:
            value = values[name]
            if isinstance(value, list | tuple) != self._listed:
                raise TypeError(
                    f"{name} and {names[0]} must both be single buffers, or both lists of buffers"
                )
            if self._listed and len(value) != self.count:
                raise ValueError(f"{name} has {len(value)} buffers, but {names[0]} has {self.count}")
            self.leaves += value if self._listed else (value,)

    def label(self, leaf: int) -> str:
        name, index = divmod(leaf, self.count)
        return f"{self.names[name]}[{index}]" if self._listed else self.names[name]


class Caller:
    def __init__(
        self, algorithm: Algorithm, signature: inspect.Signature, needs_step: Callable[[Options], bool] | None
    ) -> None:
        self._algorithm, self._signature, self._needs_step = algorithm, signature, needs_step
        parameters = signature.parameters
        self._positional = ("param", "grad", *algorithm.slots)
        self._names = frozenset(parameters)
        self._required = frozenset(name for name, p in parameters.items() if p.default is p.empty)
        self._defaults = {**algorithm.defaults, **{name: p.default for name, p in parameters.items()}}
        # A variant such as AMSGrad has no keyword here: passing its buffer chooses it.
        slots = algorithm.slots.items()
        self._switches = [(s.when, name) for name, s in slots if s.when and s.when not in parameters]

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        values = self._bind(args, kwargs)
        algorithm = self._algorithm
        chosen = algorithm.options(values)
        slots = [name for name in algorithm.slots if values[name] is not None]
        if len(slots) < len(algorithm.slots):
            for name in set(algorithm.slots_for(chosen)).difference(slots):
                raise ValueError(f"{algorithm.slots[name].when or algorithm.name} needs the buffer {name}")
        rounding, clip_value = (
            options.rounding(values["rounding"]),
            options.bound("clip_value", values["clip_value"]),
        )
        residual = ["residual"] if values["residual"] is not None else []
        if residual and rounding != "compensated":
            raise ValueError('residual is only used with rounding="compensated"')
        decay = options.non_negative("weight_decay", values["weight_decay"])
        decoupled = options.flag("decoupled_weight_decay", values["decoupled_weight_decay"])
        maximize, seed = options.flag("maximize", values["maximize"]), options.integer("seed", values["seed"])
        factor = options.finite("grad_scale", values["grad_scale"])
        dtype = None if values["dtype"] is None else float_name("dtype", values["dtype"])
        zero_grads = options.flag("zero_grads", values["zero_grads"])
        arguments = _Arguments(("param", "grad", *slots, *residual), values)
        step, offsets = self._steps(values["step"], arguments.count, chosen, rounding)
        switches = (clip_value is not None, zero_grads, decay != 0 and not decoupled)
        template = Variant(algorithm, "", "", "", tuple(slots), rounding, *switches)

        held: list[Buffer] = []
        key = (template, offsets, dtype, bool(residual), step is None, _hint(arguments.leaves))
        plan = _plans.take(key, arguments.leaves, held)
        if plan is None:
            plan, held = _plan(arguments, template, offsets, dtype, step is not None)
        plan.options[0] = options_row(chosen, decay, decoupled, maximize, clip_value, seed)
        plan.update(step or 1, factor, held, values["stream"])
        _plans.keep(key, plan)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """`Signature.bind` takes longer than a small step, so it runs only to word the error."""
        given = dict(zip(self._positional, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or not self._required <= given.keys() <= self._names:
            try:
                self._signature.bind_partial(*args, **kwargs)  # A misspelt name, before what it left missing.
                self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self._algorithm.name}() {error}") from None
        values = self._defaults | given
        for switch, slot in self._switches:
            values[switch] = values[slot] is not None
        return values

    def _steps(
        self, step: Any, count: int, chosen: Options, rounding: str
    ) -> tuple[int | None, tuple[int, ...]]:
        """The first tensor's step, and if there is one for each, how far each is from the first."""
        if step is None:
            always = "step" in self._required or rounding == "stochastic"
            if always or (self._needs_step and self._needs_step(chosen)):
                raise TypeError(f"{self._algorithm.name} needs step= (counted from 1) with these options")
            return None, ()
        if type(step) is int or not (isinstance(step, Sequence) or np.ndim(step)):
            return options.count("step", step, 1), ()
        steps = [options.count("step", one, 1) for one in step]
        if len(steps) != count:
            raise ValueError(f"step has {len(steps)} entries, but there are {count} parameters")
        return (steps or [1])[0], tuple([one - steps[0] for one in steps])


def _plan(
    arguments: _Arguments, template: Variant, offsets: tuple[int, ...], dtype: str | None, has_step: bool
) -> tuple[Plan, list[Buffer]]:
    buffers: list[Buffer | None] = [None] * len(arguments.leaves)
    held: list[Buffer] = []

    def read(leaf: int, dtype: str | None, shape: tuple[int, ...] | None = None) -> tuple[Any, str]:
        label = arguments.label(leaf)
        buffers[leaf] = buffer = describe(arguments.leaves[leaf], label, dtype, shape)
        held.append(buffer)
        return buffer.layout, label

    tensors = []
    for index in range(arguments.count):
        leaves = range(index, len(buffers), arguments.count)
        # Untyped bytes have no shape of their own, and take that of any buffer that has one.
        shapes = [tuple(getattr(arguments.leaves[leaf], "shape", ())) for leaf in leaves if dtype]
        param, label = read(index, dtype, max(shapes, key=len, default=()) or None)
        checks.check_param(param, label)
        grad, grad_label = read(leaves[1], dtype, param.shape)
        checks.check_gradient(grad, grad_label, param, template.zero_grads)
        slots = [read(leaf, dtype, param.shape) for leaf in leaves[2 : 2 + len(template.slots)]]
        checks.check_slots(slots, param)
        state = slots[0][0].dtype if slots else compute_type(param.dtype)
        if dtype and dtype not in (param.dtype, grad.dtype, state):
            raise ValueError(f"dtype={dtype} is for untyped memory, but {label} is already {param.dtype}")
        if template.rounding == "compensated" and state in HALVES and not has_step:
            raise TypeError(f"{slots[0][1]} is rounded stochastically, which needs step= (counted from 1)")
        variant = template._replace(param=param.dtype, grad=grad.dtype, state=state)
        if variant.compensated:
            if "residual" not in arguments.names or arguments.leaves[leaves[-1]] is None:
                raise ValueError(
                    f'rounding="compensated" needs residual=, int16 zeros in the shape of {label}'
                )
            checks.check_residual(*read(leaves[-1], dtype and RESIDUAL, param.shape), param)
        used = tuple(leaves[: len(variant.streams)])
        tensors.append(Tensor(used, variant, 0, offsets[index] if offsets else 0, noise_key(index)))
    sections = [Section(arguments.leaves, buffers)]
    return Plan(template.algorithm, sections, tensors, arguments.label, untyped=dtype), held


def grad_norm(grads: Any, *, dtype: Any = None, stream: Any = None) -> float:
    """The L2 norm of one buffer, or of a list of them together; entries that are None are left out.

    No intermediate overflows, and the result is the same for any number of threads. On a GPU this waits.
    """
    dtype = None if dtype is None else float_name("dtype", dtype)
    arguments = _Arguments(("grads",), {"grads": grads})
    held: list[Buffer] = []
    key = ("norm", dtype, _hint(arguments.leaves))
    plan = _plans.take(key, arguments.leaves, held)
    if plan is None:
        buffers: list[Buffer | None] = [None] * arguments.count
        for index, leaf in enumerate(arguments.leaves):
            if leaf is not None:
                buffers[index] = buffer = describe(leaf, arguments.label(index), dtype)
                checks.check_float(buffer.layout, arguments.label(index))
        held = [buffer for buffer in buffers if buffer]
        tensors = [Tensor((index,)) for index, buffer in enumerate(buffers) if buffer]
        sections = [Section(arguments.leaves, buffers)]
        plan = Plan(None, sections, tensors, arguments.label, untyped=dtype)
    root, unit = root_and_unit(plan.measure(held, stream))
    _plans.keep(key, plan)
    return root * unit
