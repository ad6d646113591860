"""Makes a kernel function callable from users' own `@njit` code."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import overload

from .. import hyperparams
from ..codegen import coefficients
from ..codegen.variant import Variant
from ..common.checks import Check, Flag, Interval, Numbers
from ..definition import Algorithm
from ..formats.dtypes import HALVES, compute_type
from ..slots import EMA_SLOT
from .generated import define, variables_for
from .njit_step import compiled_step
from .prange import warning_on_errors


def register(kernel: Callable[..., None], algorithm: Algorithm, signature: inspect.Signature) -> None:
    """Register the Numba overload that implements `kernel` inside `@njit` code."""
    outside = {*hyperparams.keywords(hyperparams.KERNEL), *hyperparams.keywords(hyperparams.GUARD), "stream"}
    left_out = outside.difference(hyperparams.keywords(hyperparams.JIT))
    parameters = {name: p for name, p in signature.parameters.items() if name not in left_out}
    parameters["dtype"] = signature.parameters["dtype"]  # It goes last, since these are positional too.
    variables = variables_for(parameters)

    def calling(function: Any, arguments: Iterable[str]) -> Any:
        """Return a function that passes on some arguments. Numba reads real signatures, not `*args`."""
        body = f"return function({', '.join(variables[name] for name in arguments)})"
        made = define(algorithm.name, variables, [body], function=function)
        made.__defaults__ = tuple(None if p.default is p.empty else p.default for p in parameters.values())
        return made

    def implement(*given: Any) -> Any:
        kinds = dict(zip(parameters, given, strict=True))
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty and _is_none(kinds[name]):
                raise TypingError(f"{algorithm.name}() needs {name}")
        step = _checked_step(algorithm, kinds)
        return calling(warning_on_errors(step, algorithm.name), inspect.signature(step).parameters)

    typer = calling(implement, parameters)
    overload(kernel, jit_options={"forceinline": True, "_nrt": False, "error_model": "numpy"})(typer)


def _is_omitted(kind: Any) -> bool:
    """Return whether an argument was left out. Numba passes one either as its default or as an `Omitted`."""
    return isinstance(kind, types.Omitted) or not isinstance(kind, types.Type)


def _default(kind: Any) -> Any:
    return kind.value if isinstance(kind, types.Omitted) else kind


def _is_none(kind: Any) -> bool:
    return _default(kind) in (None, types.none)


def untyped_dtype(kind: Any) -> str | None:
    """Return the dtype that an argument `dtype=` of this Numba type names."""
    if _is_none(kind):
        return None
    if not isinstance(kind, types.StringLiteral) and not _is_omitted(kind):
        # Numba then tries again, with the values of any arguments that are constants.
        raise TypingError(f'inside @njit, dtype must be a constant string such as "bfloat16", not {kind}')
    name: str = _checked_constant(
        "dtype", getattr(kind, "literal_value", _default(kind)), hyperparams.BY_NAME["dtype"].check
    )
    return name


def dtype_in(kind: Any, name: str, untyped: str | None) -> str:
    """Return the dtype of the values in an array of this Numba type."""
    if isinstance(kind, types.Array) and kind.dtype in (types.float32, types.float64):
        return str(kind.dtype)
    if isinstance(kind, types.Array) and kind.dtype in (types.uint16, types.int16) and untyped in HALVES:
        return str(untyped)
    raise TypingError(
        f"inside @njit, {name} must be a float32 or float64 array, or one of 16-bit integers with "
        f'dtype="float16" or "bfloat16", not {kind}'
    )


def _checked_step(algorithm: Algorithm, kinds: Mapping[str, Any]) -> Callable[..., None]:
    """Return a function to compile, which checks arguments of these Numba types and then takes the step."""
    if algorithm.sums:
        raise TypingError(f"{algorithm.name} takes sums over whole tensors; call it outside @njit")
    for name in (name for name, check in algorithm.checks.items() if not check.ranges):
        raise TypingError(f"{algorithm.name} has the option {name}, which is a word; call it outside @njit")
    untyped, kinds = untyped_dtype(kinds["dtype"]), {name: kinds[name] for name in kinds if name != "dtype"}
    given = [name for name, kind in kinds.items() if not _is_omitted(kind) and not _is_none(kind)]
    variables = variables_for(given)
    slots = tuple(name for name in algorithm.slots if name in given)
    common = hyperparams.offered(hyperparams.JIT)
    known = {
        option.name: None if _is_none(kinds[option.name]) else _default(kinds[option.name])
        for option in common
        if option.name not in given
    }
    # A value known only at run time may be anything, so it turns its own flag on and keeps no other flag off.
    assumed = known | {option.name: 1 for option in common if option.flag and option.name in given}
    flags = hyperparams.flags_for(assumed)
    if flags.ema != (EMA_SLOT in given):
        raise TypingError("ema and ema_decay go together")

    row: list[Any] = coefficients.default_row(algorithm)
    lines, places = list[str](), coefficients.places(algorithm)
    for name, place in places.items():
        if name in given:
            lines += _write_option(name, variables[name], kinds[name], place.check, row, place.first)
        elif name in kinds:
            place.write(
                row,
                _checked_constant(
                    name, None if _is_none(kinds[name]) else _default(kinds[name]), place.check
                ),
            )
    for name, slot in algorithm.slots.items():
        if slot.when and slot.when not in kinds:  # A mode such as AMSGrad is turned on by its buffer.
            row[places[slot.when].first] = float(
                any(algorithm.slots[present].when == slot.when for present in slots)
            )
        elif slot.when and name not in slots:
            message = f"{slot.when} needs the buffer {name}"
            lines.append(f"if {row[places[slot.when].first]}: raise ValueError({message!r})")
    words = {name: row[place.first] for name, place in places.items()}
    for names, message in algorithm.clashes_in(assumed).items():  # Only the values can tell if they do clash.
        tests = [_is_on_source(hyperparams.BY_NAME[name], variables, words) for name in names]
        lines.append(f"if {' and '.join(tests)}: raise ValueError({message!r})")
    if step := variables.get("step"):
        lines.append(f"if not {step} >= 1 or {step} % 1: raise ValueError('step must be an integer from 1')")
    if has_carried := bool(algorithm.carries) and "carried" in given:
        if getattr(kinds["carried"], "dtype", None) != types.float64:
            raise TypingError(f"carried must be a float64 array, not {kinds['carried']}")
        shape = (len(algorithm.carries),)
        message = f"carried must have shape {shape}"
        lines.append(f"if {variables['carried']}.shape != {shape}: raise ValueError({message!r})")

    zeroes = "zero_grads" in given or bool(known["zero_grads"])
    arrays = {name: kinds[name] for name in ("param", "grad", *slots, *([EMA_SLOT] if flags.ema else []))}
    variant = _variant(algorithm, arrays, slots, zeroes, untyped)._replace(flags=flags)
    arguments = (
        f"({', '.join(variables[name] for name in arrays)})",
        f"({', '.join(map(str, row))})",
        f"np.float64({step})" if step else "0.0",
        f"{row[places['zero_grads'].first]} != 0",
        variables["carried"] if has_carried else "None",
    )
    run = compiled_step(variant, tuple(arrays.values()), zeroes)
    lines.append(f"run({', '.join(arguments)})")
    return define("checked_step", variables, lines, run=run, inf=math.inf, nan=math.nan, np=np)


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
        error = (
            f"{'TypeError' if isinstance(member, Flag) else 'ValueError'}({f'{name} must {member.rule}'!r})"
        )
        is_wrong = f"not {member.least} <= {item} <= {member.greatest}"
        if isinstance(member, Flag):
            is_wrong = f"{item} != 0 and {item} != 1"
        row[word] = f"np.float64({item})"
        if isinstance(item_kind, types.Optional) and member.if_none is not None:
            is_wrong = f"{item} is not None and {is_wrong}"
            row[word] = f"np.float64({member.if_none} if {item} is None else {item})"
        lines.append(f"if {is_wrong}: raise {error}")
    if isinstance(check, Interval):
        lines.append(f"if {row[first]} > {row[first + 1]}: raise ValueError({f'{name} must {check.rule}'!r})")
    return lines


def _variant(
    algorithm: Algorithm, arrays: Mapping[str, Any], slots: tuple[str, ...], zeroes: bool, untyped: str | None
) -> Variant:
    param, grad, *state = dtypes = [dtype_in(kind, name, untyped) for name, kind in arrays.items()]
    if untyped and untyped not in dtypes:
        raise TypingError(f"dtype={untyped} is for 16-bit integers, but param is already {param}")
    for name, kind in arrays.items():
        if kind.ndim != arrays["param"].ndim:
            raise TypingError(f"{name} has {kind.ndim} dimensions, but param has {arrays['param'].ndim}")
        if not kind.mutable and (name != "grad" or zeroes):
            raise TypingError(f"{name} is read-only, but the step writes to it")
    state, averages = state[: len(slots)], state[len(slots) :]
    wide = {name: dtype for name, dtype in zip(slots, state, strict=True) if algorithm.slots[name].wide}
    for name, dtype in [*wide.items(), *((EMA_SLOT, dtype) for dtype in averages)]:
        if dtype != compute_type(param):
            raise TypingError(f"{name} must be {compute_type(param)}, beside a param of {param}")
    state = [dtype for name, dtype in zip(slots, state, strict=True) if name not in wide]
    if len(set(state)) > 1:
        raise TypingError("one tensor's state must share a dtype")
    return Variant(algorithm, param, grad, (state or [compute_type(param)])[0], slots)
