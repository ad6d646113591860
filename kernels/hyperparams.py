"""The one table of the options that all algorithms share.

Every entry point takes its keywords, defaults and checks from here: kernel functions, `kernels.jit`,
`kernels.scalar`, the classes, their groups, `Partition` and the torch classes. To add an option, give it a
row here, use it in `update.py`, and list it in the two TypedDicts named `Common`, which type checkers read.
"""

import enum
import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from .common import checks
from .common.checks import BELOW_ONE, TINIEST, Check, Choice, Custom, Number
from .formats.blockwise import STATE_DTYPES
from .formats.dtypes import FLOATS, float_name
from .formats.noise import noise_key
from .slots import COMMON_SLOTS, EMA_SLOT, RESIDUAL_SLOT, SUM_SLOT

# A float32 average whose gain is below this would stall, so it is rounded up or down by turns.
SLOW_GAIN = 2.0**-11


class Flags(NamedTuple):
    """The optional branches of `update.py` that a kernel is compiled with."""

    clips: bool = False
    l2: bool = False
    ema: bool = False
    bounded: bool = False
    cautious: bool = False
    slow_ema: bool = False


class Scope(enum.Flag):
    """The places where an option can be given, and how it behaves there."""

    KERNEL = enum.auto()  # A kernel function takes it.
    JIT = enum.auto()  # A kernel function takes it inside @njit.
    SCALAR = enum.auto()  # The `coefficients` function from `kernels.scalar` takes it.
    CLASS = enum.auto()
    GROUP = enum.auto()  # A parameter group of an optimizer class takes it.
    SCHEDULE = enum.auto()  # A class takes a function of the step in place of a value.
    FIXED = enum.auto()  # It cannot be assigned once the optimizer is made.
    WHOLE = enum.auto()  # It belongs to a Partition, and its parts may not have it.
    INHERITED = enum.auto()  # A Partition passes it to each part that has left it at the default.
    GUARD = enum.auto()  # A kernel function takes it outside @njit.
    EACH = enum.auto()  # A kernel function also takes one for each tensor.
    ROW = enum.auto()  # Compiled code reads it from the row of options.


KERNEL, JIT, SCALAR, CLASS, GROUP, SCHEDULE, FIXED, WHOLE, INHERITED, GUARD, EACH, ROW = Scope
_PER_ELEMENT = KERNEL | JIT | SCALAR | ROW


class Hyperparam(NamedTuple):
    name: str
    default: Any
    check: Check
    scope: Scope
    doc: str  # its description in every docstring
    flag: str | None = None  # the field of Flags that is on while the option is neither None nor 0
    unless: str | None = None  # a boolean option that keeps that flag off while it is true
    buffer: str | None = None  # the name of the array that the option needs, such as "residual"
    in_classes: Mapping[str, Any] = {}  # the fields that are different in the classes
    clashes: Mapping[str, str] = {}  # the error for each option whose flag cannot be on with this one's

    def is_on(self, values: Mapping[str, Any]) -> bool:
        """Return whether these values turn the option's flag on. A schedule counts as on."""
        value = values.get(self.name, self.default)
        is_set = value is not None if self.default is None else value != 0
        return bool(is_set) and not (self.unless and values.get(self.unless))

    def for_classes(self) -> "Hyperparam":
        return self._replace(**self.in_classes)


def _state_dtype(name: str, value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, str) and (bare := re.sub(r"[-_ ]", "", value.lower())) in ("param", *STATE_DTYPES):
        return bare
    try:
        return float_name(name, value)
    except ValueError:
        words = ", ".join((*FLOATS, *(f'"{dtype}"' for dtype in STATE_DTYPES)))
        raise ValueError(f'{name} must be one of {words} or "param", not {value!r}') from None


def _dtype(name: str, value: Any) -> str | None:
    return None if value is None else float_name(name, value)


_THRESHOLD = Number(TINIEST, math.inf, "be above 0, or None for no clipping", if_none=math.inf)
_DECAY = Number(0.0, BELOW_ONE, "be at least 0 and below 1, or None for no average", if_none=1.0)
_ROUNDING = Choice(("nearest", "stochastic", "compensated"))
_ROUNDING_OR_NONE = Choice(_ROUNDING.words, may_be_none=True)
_ROUNDING_DOC = (
    'How 16-bit weights are rounded. `"compensated"` keeps what rounding loses, in 2 more bytes a weight. '
    '`"stochastic"` is right on average. `"nearest"` loses small updates.'
)

# fmt: off
TABLE = (
    Hyperparam("weight_decay", 0.0, checks.non_negative, _PER_ELEMENT | CLASS | GROUP | SCHEDULE | EACH,
               "The strength of weight decay. Unless it is decoupled, `weight_decay * p` is added to `g`.",
               flag="l2", unless="decoupled_weight_decay"),
    Hyperparam("decoupled_weight_decay", False, checks.flag, _PER_ELEMENT | CLASS | GROUP,
               "Decay by multiplying `p` by `1 - lr * weight_decay`, as AdamW does."),
    Hyperparam("maximize", False, checks.flag, _PER_ELEMENT | CLASS | GROUP | INHERITED,
               "Negate the gradient, to maximise the objective."),
    Hyperparam("lr_scale", 1.0, checks.scale, _PER_ELEMENT | CLASS | GROUP | SCHEDULE | INHERITED,
               "A factor on `lr`: a number, or an array that broadcasts to each parameter."),
    Hyperparam("clip_norm", None, _THRESHOLD, CLASS | SCHEDULE | WHOLE | GUARD,
               "Scale all the gradients down so that their joint L2 norm is at most this. It implies "
               "`skip_nonfinite`."),
    Hyperparam("grad_scale", 1.0, checks.finite, _PER_ELEMENT, "Multiply the gradient by this first."),
    Hyperparam("clip_value", None, _THRESHOLD, _PER_ELEMENT | CLASS | SCHEDULE | WHOLE,
               "Clamp each element of the gradient to this magnitude.", flag="clips"),
    Hyperparam("zero_grads", False, checks.flag, KERNEL | JIT | ROW,
               "Set the gradients to 0 in the same pass, even if the step is skipped."),
    Hyperparam("loss_scale", None, checks.positive, CLASS | SCHEDULE | WHOLE,
               'Divide the gradients by this: a number, `"dynamic"` or a `DynamicScale`. Multiply each loss '
               "by `opt.loss_scale`. It implies `skip_nonfinite`."),
    Hyperparam("skip_nonfinite", False, checks.flag, CLASS | WHOLE | GUARD,
               "Skip the step if any gradient is NaN or infinite. The step's result then has the norms."),
    Hyperparam("state_dtype", None, Custom(_state_dtype), CLASS | GROUP | FIXED | INHERITED,
               'The dtype of the state: a float dtype, `"8bit"`, or `"param"` for each parameter\'s own. '
               "The default is float32, or float64 for float64 weights."),
    Hyperparam("rounding", None, _ROUNDING_OR_NONE, KERNEL | JIT | CLASS | GROUP | FIXED | INHERITED,
               _ROUNDING_DOC + " None is stochastic for a tensor whose weight or state is bfloat16, which "
               "needs `step`, and otherwise nearest.", buffer=RESIDUAL_SLOT,
               in_classes={"default": "compensated", "check": _ROUNDING, "doc": _ROUNDING_DOC}),
    Hyperparam("seed", 0, Custom(checks.integer, noise_key),
               _PER_ELEMENT | CLASS | FIXED | INHERITED,
               "The seed of stochastic rounding."),
    Hyperparam("dtype", None, Custom(_dtype), KERNEL | JIT,
               "The float dtype of the buffers that are untyped bytes, or 16-bit integers that hold floats."),
    Hyperparam("bounds", None, checks.interval, _PER_ELEMENT | CLASS | GROUP | SCHEDULE | INHERITED,
               "Clamp each new weight to `(low, high)`. An end is a number, an array that broadcasts to each "
               "parameter, or None if it is open.", flag="bounded"),
    Hyperparam("ema_decay", None, _DECAY, KERNEL | JIT | ROW | CLASS | GROUP | SCHEDULE | INHERITED,
               "The decay rate of `ema`, such as 0.999.", flag="ema", buffer=EMA_SLOT,
               in_classes={"name": "ema", "doc": "Keep a moving average of the weights, with this decay "
                           "rate, such as 0.999. `averaged` puts it in place."}),
    Hyperparam("accumulate", 1, Custom(partial(checks.count, least=1)), CLASS | SCHEDULE | WHOLE,
               "Take one step for this many calls, on the mean of their gradients.",
               buffer=SUM_SLOT),
    Hyperparam("cautious_decay", False, checks.flag, _PER_ELEMENT | CLASS | GROUP | INHERITED,
               "Leave out the decay of each weight that the update moves away from 0. It needs decoupled "
               "decay.", flag="cautious", clashes={
                   "weight_decay": "cautious_decay needs decoupled decay; pass decoupled_weight_decay=True"}),
    Hyperparam("clip_tensor_norm", None, _THRESHOLD, ROW | CLASS | GROUP | SCHEDULE | INHERITED,
               "Scale each tensor's gradient down so that its own L2 norm is at most this."),
)
# fmt: on
CLASHES: dict[tuple[str, ...], str] = {
    (option.name, other): error for option in TABLE for other, error in option.clashes.items()
}
BY_NAME = {option.name: option for option in TABLE}
# These options may be arrays. Each number of theirs then becomes the operand that has this name.
LR_SCALE = "lr_scale"
LOW = "bounds[0]"
HIGH = "bounds[1]"
OPERANDS = {"lr_scale": (LR_SCALE,), "bounds": (LOW, HIGH)}
# A common name means one thing everywhere, so no algorithm may give it to an option or a slot of its own.
RESERVED = frozenset(
    (*BY_NAME, *(option.for_classes().name for option in TABLE), *COMMON_SLOTS, "groups", "stream")
)


def offered(scope: Scope) -> list[Hyperparam]:
    """Return the options that have all of `scope`."""
    return [option for option in TABLE if scope in option.scope]


def keywords(scope: Scope) -> dict[str, Any]:
    """Return the keywords that a kernel function has in `scope`, buffers included, with their defaults."""
    found: dict[str, Any] = {}
    for option in offered(scope):
        if option.buffer:
            found[option.buffer] = None
        found[option.name] = option.default
    return found


def flags_for(values: Mapping[str, Any]) -> Flags:
    """Return the flags that these common options need."""
    flags = Flags(**{option.flag: option.is_on(values) for option in TABLE if option.flag})
    decay = values.get("ema_decay")
    is_quick = isinstance(decay, float) and decay <= 1 - SLOW_GAIN  # A schedule may become slow.
    return flags._replace(slow_ema=flags.ema and not is_quick)
