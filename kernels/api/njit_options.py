"""Turns keywords inside `@njit` into a loop's constants, for `kernels.jit` and `scalar`'s `coefficients`.

Numba gives only each argument's type, so the checks of their values are written as source text to compile.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numba import typeof, types
from numba.core import cgutils
from numba.core.errors import TypingError

from .. import hyperparams
from ..backends.cpu.primitives import stack_words
from ..codegen import coefficients
from ..codegen.coefficients import InputsTuple
from ..codegen.element import Update
from ..codegen.variant import Variant
from ..common.checks import Check, Flag, Interval, NumberOrArray, Numbers
from ..compiler.intrinsics import F64, Builder, Compiled, Context, Value, emits, float64s, jitable, word
from ..compiler.snapshot import Snapshot
from ..definition import Algorithm, Options
from ..formats.noise import integer_key, noise_key, tensor_key
from ..hyperparams import SLOW_GAIN
from ..native.strided_overlap import BROADCAST, SHAPES_DIFFER, SHARED
from .generated import define, variables_for
from .njit_call import constant_of

_LOOKALIKES = (types.Boolean, types.Complex, types.StringLiteral, types.UnicodeType)  # of real numbers
_KEY = tensor_key(0)  # A kernel function's only array is its tensor 0.


def constant_word(name: str, kind: Any, example: str) -> str | None:
    """Return the word that a common option of this Numba type names."""
    if (value := constant_of(kind)) is None:
        return None
    if isinstance(kind, types.StringLiteral):
        value = kind.literal_value
    elif isinstance(value, types.Type):
        # Numba then tries again, with the values of any arguments that are constants.
        raise TypingError(f'inside @njit, {name} must be a constant string such as "{example}", not {kind}')
    return str(_checked_constant(name, value, hyperparams.BY_NAME[name].check))


def given_in(kinds: Mapping[str, Any]) -> list[str]:
    """Return the names of the arguments whose values are known only at run time."""
    return [name for name, kind in kinds.items() if isinstance(constant_of(kind), types.Type)]


class CheckedOptions(NamedTuple):
    """One call's options, as source text."""

    variables: dict[str, str]  # for each argument that is given
    known: dict[str, Any]  # the values of the common options that are not
    flags: hyperparams.Flags
    lines: list[str]  # the checks
    words: dict[str, Any]  # each option's first number
    arguments: str  # the row, the step and the carried values, for `preparer`

    def then(self, line: str, **scope: Any) -> Callable[..., Any]:
        """Return a function of the given arguments, which makes the checks and then runs `line`."""
        scope |= {"integer_key": integer_key, "inf": math.inf, "nan": math.nan, "np": np}
        return define("checked_step", self.variables, [*self.lines, line], **scope)


def checked_options(
    algorithm: Algorithm, kinds: Mapping[str, Any], slots: Collection[str], missing_slot: str
) -> CheckedOptions:
    """Write the checks of arguments of these Numba types.

    `missing_slot` is the format of the error for an `{option}` whose `{slot}` is not among `slots`.
    """
    if name := next((name for name, check in algorithm.checks.items() if not check.ranges), None):
        raise TypingError(f"{algorithm.name} has the option {name}, which is a word; call it outside @njit")
    given = given_in(kinds)
    variables = variables_for(given)
    common = [option for option in hyperparams.offered(hyperparams.ROW) if option.name in kinds]
    known = {option.name: constant_of(kinds[option.name]) for option in common if option.name not in given}
    # A value known only at run time may be anything, so it turns its own flag on and keeps no other flag off.
    assumed = known | {option.name: 1 for option in common if option.flag and option.name in given}
    flags = hyperparams.flags_for(assumed)

    row: list[Any] = coefficients.default_row(algorithm)
    lines: list[str] = []
    places = coefficients.places(algorithm)
    for name, place in places.items():
        if name == "seed" and name in given:
            lines += _write_seed(variables[name], kinds[name], row, place.first)
        elif name in given:
            lines += _write_option(name, variables[name], kinds[name], place.check, row, place.first)
        elif name in kinds:
            place.write(row, _checked_constant(name, constant_of(kinds[name]), place.check))
    for name, slot in algorithm.slots.items():
        if slot.when and slot.when not in kinds:  # A mode such as AMSGrad is turned on by its buffer.
            row[places[slot.when].first] = float(
                any(algorithm.slots[present].when == slot.when for present in slots)
            )
        elif slot.when and name not in slots:
            message = missing_slot.format(option=slot.when, slot=name)
            lines.append(f"if {row[places[slot.when].first]}: raise ValueError({message!r})")
    words = {name: row[place.first] for name, place in places.items()}
    for names, message in algorithm.clashes_in(assumed).items():  # Only the values can tell if they do clash.
        tests = [_is_on_source(hyperparams.BY_NAME[name], variables, words) for name in names]
        lines.append(f"if {' and '.join(tests)}: raise ValueError({message!r})")
    if step := variables.get("step"):
        message = "step must be an integer from 1, and below 2**53"
        if isinstance(kinds["step"], _LOOKALIKES):
            raise TypingError(f"{message}, not {kinds['step']}")
        lines.append(f"if not 1 <= {step} < {2**53} or {step} % 1: raise ValueError({message!r})")
    if has_carried := bool(algorithm.carries) and "carried" in given:
        if getattr(kinds["carried"], "dtype", None) != types.float64:
            raise TypingError(f"carried must be a float64 array, not {kinds['carried']}")
        shape = (len(algorithm.carries),)
        message = f"carried must have shape {shape}"
        lines.append(f"if {variables['carried']}.shape != {shape}: raise ValueError({message!r})")

    arguments = (
        f"({', '.join(map(str, row))})",
        f"np.float64({step})" if step else "0.0",
        variables["carried"] if has_carried else "None",
    )
    return CheckedOptions(variables, known, flags, lines, words, ", ".join(arguments))


def _write_seed(variable: str, kind: Any, row: list[Any], index: int) -> list[str]:
    """Put the source text of the seed's key in `row`, and return the lines that check the seed."""
    if not isinstance(kind, types.Integer | types.Float):
        raise TypingError(f"seed must be an integer, not {kind}")
    if isinstance(kind, types.Integer):
        row[index] = f"np.float64(integer_key({variable}))"
        return []
    row[index] = f"np.float64(integer_key(np.int64({variable})))"
    is_wrong = f"{variable} % 1 or not {-(2.0**63)} <= {variable} < {2.0**63}"
    return [f"if {is_wrong}: raise TypeError('seed must be an integer of 64 bits')"]


def _is_on_source(
    option: hyperparams.Hyperparam, variables: Mapping[str, str], words: Mapping[str, Any]
) -> str:
    """Return `Hyperparam.is_on` as source text, given the source text of each option's first number."""
    if option.default is not None:
        is_set = f"{words[option.name]} != 0"
    elif option.name in variables:
        is_set = f"{variables[option.name]} is not None"
    else:
        is_set = "True"  # The algorithm's own default has turned it on.
    return f"{is_set} and not {words[option.unless]}" if option.unless else is_set


def _checked_constant(name: str, value: Any, check: Check) -> Any:
    try:
        return check(name, value)
    except (TypeError, ValueError) as error:
        raise TypingError(str(error)) from None


def _is_array(kind: Any) -> bool:
    return isinstance(kind, types.Sequence | types.BaseTuple) or getattr(kind, "ndim", 0) > 0


def _item_of(kind: Any) -> Any:
    """Return the type of an item of a list or an array. A matrix stands for its rows."""
    return kind if getattr(kind, "ndim", 1) > 1 else getattr(kind, "dtype", kind)


def _write_option(name: str, variable: str, kind: Any, check: Check, row: list[Any], first: int) -> list[str]:
    """Put the source text of each of an option's numbers in `row`, and return the lines that check them."""
    lines = []
    items = [(variable, kind)]
    if isinstance(check, Numbers):
        count = len(check.ranges)
        is_tuple = isinstance(kind, types.BaseTuple)
        message = f"{name} must be {check.expected}"
        lines.append(f"if len({variable}) != {count}: raise ValueError({message!r})")
        if is_tuple and len(kind) != count:
            return lines
        items = [(f"{variable}[{k}]", kind[k] if is_tuple else _item_of(kind)) for k in range(count)]
    for index, ((item, item_kind), member) in enumerate(zip(items, check.ranges, strict=True), first):
        if item_kind == types.none:
            row[index] = member.as_numbers(_checked_constant(name, None, member))
            continue
        if isinstance(member, NumberOrArray) and _is_array(item_kind):
            raise TypingError(
                f"inside @njit, {name} cannot be an array; call the kernel function from Python"
            )
        is_flag = isinstance(member, Flag) and isinstance(item_kind, types.Boolean)
        if isinstance(item_kind, _LOOKALIKES) and not is_flag:
            raise TypingError(f"{name} must {member.rule}, not {item_kind}")
        error = "ValueError"
        is_wrong = f"not {member.least} <= {item} <= {member.greatest}"
        if isinstance(member, Flag):
            error = "TypeError"
            is_wrong = f"{item} != 0 and {item} != 1"
        row[index] = f"np.float64({item})"
        if isinstance(item_kind, types.Optional) and member.if_none is not None:
            is_wrong = f"{item} is not None and {is_wrong}"
            row[index] = f"np.float64({member.if_none} if {item} is None else {item})"
        lines.append(f"if {is_wrong}: raise {error}({f'{name} must {member.rule}'!r})")
    if isinstance(check, Interval):
        lines.append(f"if {row[first]} > {row[first + 1]}: raise ValueError({f'{name} must {check.rule}'!r})")
    return lines


def _compilable(function: Callable[[Options], Any] | None, sample: Options) -> Compiled:
    """Return a function of the options. If there is none, return one that is false and needs no compiling."""
    if function:
        return Snapshot(function).compilable
    return emits(types.boolean, typeof(sample))(lambda context, b, options: cgutils.false_bit)


def preparer(variant: Variant) -> Compiled:
    """Return a compilable function that makes a step's last checks, and returns its constants.

    The rows on the stack are reached only at constant offsets. So LLVM keeps them in registers, and moves
    what does not change, such as Adam's powers, out of the caller's loop.
    """
    algorithm = variant.algorithm
    check = _compilable(algorithm.check, algorithm.sample_options)
    lacks_step = _compilable(algorithm.needs_step, algorithm.sample_options)
    fill = jitable(coefficients.row_filler(algorithm))
    read_options = coefficients.options_reader(algorithm.sample_options)
    read_constants = Update(variant).constants_reader()
    option_count = coefficients.option_words(algorithm)
    in_float64 = variant.param == "float64"
    state_bits = variant.state_bits
    first_carried = coefficients.first_carried(algorithm)
    dithers = variant.flags.ema and not in_float64
    ema_decay_word = coefficients.places(algorithm)["ema_decay"].first
    new_options = stack_words(option_count)
    new_carried = stack_words(len(algorithm.carries))
    new_constants = stack_words(coefficients.constant_words(algorithm))

    @emits(types.void, types.int64, types.UniTuple(types.float64, option_count))
    def store_options(context: Context, builder: Builder, address: Value, row: Value) -> None:
        for index in range(option_count):
            builder.store(builder.extract_value(row, index), word(builder, address, index, F64))

    def prepare(problem: int, row: Any, step: float, carried: Any) -> Any:
        options = new_options()
        constant_row = new_constants()
        store_options(options, row)
        check(read_options(options))
        if step == 0:
            if lacks_step(read_options(options)) or (dithers and row[ema_decay_word] > 1 - SLOW_GAIN):
                raise TypeError("these options need step= (counted from 1)")
            step = 1.0
        earlier = new_carried()
        if carried is not None:
            for k in range(len(carried)):
                float64s(earlier)[k] = carried[k]
        inputs = InputsTuple(
            step=step,
            optimizer_step=step,
            in_float64=in_float64,
            state_bits=state_bits,
            factor=1.0,
            norm=0.0,
            carried=0 if carried is None else earlier,
            sums=0,
            overall=0,
        )
        fill(options, constant_row, inputs)
        # These come after the arithmetic, which LLVM moves out of a loop only if it always runs.
        if problem == SHAPES_DIFFER:
            raise ValueError("param, grad and state must have the same shape")
        if problem == SHARED:
            raise ValueError("param, grad and state must not share memory")
        if problem == BROADCAST:
            raise ValueError("an array that the step writes has elements that share memory; pass a copy")
        if carried is not None:
            for k in range(len(carried)):
                carried[k] = float64s(constant_row)[first_carried + k]
        return read_constants(constant_row, _KEY)

    facts = (variant.identity, coefficients.subject(algorithm).identity)
    prepare.__qualname__ = f"prepare_{algorithm.rule.digest}_{noise_key(facts)}"
    return jitable(prepare)
