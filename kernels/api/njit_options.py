"""Keywords inside `@njit`, for `kernels.jit` and for `scalar`'s `coefficients`.

Numba gives only each argument's type, so the checks of their values are written as source text to compile.
"""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.core.typing.templates import infer_global, make_intrinsic_template

from .. import hyperparams
from ..codegen import coefficients
from ..common.checks import Check, Flag, Interval, Numbers
from ..definition import Algorithm
from ..formats.noise import integer_key
from .generated import define, variables_for
from .njit_call import inlined_call

_LOOKALIKES = (types.Boolean, types.Complex, types.StringLiteral, types.UnicodeType)  # of real numbers


def register_intrinsic(
    function: Callable[..., Any],
    title: str,
    parameters: Mapping[str, inspect.Parameter],
    build: Callable[[Mapping[str, Any]], Callable[..., Any]],
) -> None:
    """Let `@njit` code call `function`. `build` takes each argument's type, and returns what to compile."""
    buffers = [name for name, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]

    def implement(*given: Any) -> Any:
        kinds = dict(zip(parameters, given, strict=True))
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty and _constant(kinds[name]) is None:
                raise TypingError(f"{title}() needs {name}")
        step = build(kinds)
        return inlined_call(step, title, kinds, [*inspect.signature(step).parameters])

    # Numba reads a real signature, not `*args`. It passes its typing context first, for which "stream" is a
    # name that no algorithm can have taken.
    variables = variables_for(["stream", *parameters])
    body = f"return implement({', '.join(variables[name] for name in parameters)})"
    typer = define(title, variables, [body], implement=implement)
    typer.__defaults__ = tuple(None if p.default is p.empty else p.default for p in parameters.values())
    template = make_intrinsic_template(function, typer, typer.__name__)
    resolve = template.generic

    def resolve_with_keywords(self: Any, arguments: Any, keywords: Any) -> Any:
        if len(arguments) > len(buffers):
            allowed = f"{', '.join(buffers)} by position" if buffers else "keywords"
            raise TypingError(
                f"{title}() takes only {allowed}. Inside `try`, Numba can lose the names of keywords, so put "
                "the call in a function of its own, and try that"
            )
        return resolve(self, arguments, keywords)

    template.generic = resolve_with_keywords
    infer_global(function, types.Function(template))


def _constant(kind: Any) -> Any:
    """Return the value of an argument that is left out or is None. For any other, return its type.

    Numba passes one that is left out either as its default or as an `Omitted`.
    """
    if isinstance(kind, types.Omitted):
        return kind.value
    return None if kind == types.none else kind


def constant_word(name: str, kind: Any, example: str) -> str | None:
    """Return the word that a common option of this Numba type names."""
    if (value := _constant(kind)) is None:
        return None
    if isinstance(kind, types.StringLiteral):
        value = kind.literal_value
    elif isinstance(value, types.Type):
        # Numba then tries again, with the values of any arguments that are constants.
        raise TypingError(f'inside @njit, {name} must be a constant string such as "{example}", not {kind}')
    return str(_checked_constant(name, value, hyperparams.BY_NAME[name].check))


def given_in(kinds: Mapping[str, Any]) -> list[str]:
    """Return the names of the arguments whose values are known only at run time."""
    return [name for name, kind in kinds.items() if isinstance(_constant(kind), types.Type)]


class CheckedOptions(NamedTuple):
    """One call's options, as source text."""

    variables: dict[str, str]  # for each argument that is given
    known: dict[str, Any]  # the values of the common options that are not
    flags: hyperparams.Flags
    lines: list[str]  # the checks
    words: dict[str, Any]  # each option's first number
    arguments: str  # the row, the step and the carried values, for `njit_step.preparer`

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
    known = {option.name: _constant(kinds[option.name]) for option in common if option.name not in given}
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
            place.write(row, _checked_constant(name, _constant(kinds[name]), place.check))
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


def _write_seed(variable: str, kind: Any, row: list[Any], word: int) -> list[str]:
    """Put the source text of the seed's key in `row`, and return the lines that check the seed."""
    if not isinstance(kind, types.Integer | types.Float):
        raise TypingError(f"seed must be an integer, not {kind}")
    if isinstance(kind, types.Integer):
        row[word] = f"np.float64(integer_key({variable}))"
        return []
    row[word] = f"np.float64(integer_key(np.int64({variable})))"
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


def _write_option(name: str, variable: str, kind: Any, check: Check, row: list[Any], first: int) -> list[str]:
    """Put the source text of each of an option's numbers in `row`, and return the lines that check them."""
    lines, items = [], [(variable, kind)]
    if isinstance(check, Numbers):
        count, is_tuple = len(check.ranges), isinstance(kind, types.BaseTuple)
        message = f"{name} must be {check.expected}"
        lines.append(f"if len({variable}) != {count}: raise ValueError({message!r})")
        if is_tuple and len(kind) != count:
            return lines
        items = [(f"{variable}[{k}]", kind[k] if is_tuple else kind) for k in range(count)]
    for word, ((item, item_kind), member) in enumerate(zip(items, check.ranges, strict=True), first):
        if item_kind == types.none:
            row[word] = member.as_numbers(_checked_constant(name, None, member))
            continue
        is_flag = isinstance(member, Flag) and isinstance(item_kind, types.Boolean)
        if isinstance(item_kind, _LOOKALIKES) and not is_flag:
            raise TypingError(f"{name} must {member.rule}, not {item_kind}")
        error = "ValueError"
        is_wrong = f"not {member.least} <= {item} <= {member.greatest}"
        if isinstance(member, Flag):
            error = "TypeError"
            is_wrong = f"{item} != 0 and {item} != 1"
        row[word] = f"np.float64({item})"
        if isinstance(item_kind, types.Optional) and member.if_none is not None:
            is_wrong = f"{item} is not None and {is_wrong}"
            row[word] = f"np.float64({member.if_none} if {item} is None else {item})"
        lines.append(f"if {is_wrong}: raise {error}({f'{name} must {member.rule}'!r})")
    if isinstance(check, Interval):
        lines.append(f"if {row[first]} > {row[first + 1]}: raise ValueError({f'{name} must {check.rule}'!r})")
    return lines
