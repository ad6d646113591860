"""The `coefficients` function that `scalar` returns, for Python and for `@njit` code."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numba.core import cgutils
from numba.core.errors import TypingError

from .. import hyperparams
from ..backends.cpu.loop import filler
from ..codegen import coefficients as rows
from ..codegen.element import Update
from ..codegen.variant import Variant
from ..common import checks
from ..common.records import WORD, address_of
from ..common.work import StepInputs
from ..compiler.intrinsics import F32, I16, I64, Builder, Context, Value, emits
from ..compiler.routines import entry_point
from ..formats.dtypes import ITEMSIZE
from ..formats.noise import tensor_key
from ..native.copies import fill_row
from ..native.strided_overlap import FINE
from .njit_options import checked_options, register_intrinsic
from .njit_step import preparer
from .scalar_types import CoefficientsType, class_for, used_by

_MISSING_SLOT = "{option} needs its state: pass slots=[{slot!r}] to scalar"
_KEY_SHIFTS = (48, 32)  # These bring down the two halves of the key in an element's 64-bit number.


def coefficients_function(
    kernel: Callable[..., None], variant: Variant, rounding: str | None
) -> Callable[..., tuple[Any, ...]]:
    """Return the function. `rounding` is the user's own choice, which may be None."""
    algorithm = variant.algorithm
    declared = inspect.signature(kernel).parameters
    wanted = {"step", "carried", *algorithm.defaults, *hyperparams.keywords(hyperparams.SCALAR)}
    signature = inspect.Signature(
        [p for p in declared.values() if p.kind is p.KEYWORD_ONLY and p.name in wanted]
    )
    places = rows.places(algorithm)
    default_row = rows.default_row(algorithm)
    defaults = {name: p.default for name, p in signature.parameters.items() if p.default is not p.empty}
    switches = {
        s.when: name in variant.slots
        for name, s in algorithm.slots.items()
        if s.when and s.when not in declared
    }
    lacks_step = _missing_step_error(variant, rounding)
    class_with = functools.cache(functools.partial(class_for, variant))

    def coefficients(**keywords: Any) -> tuple[Any, ...]:
        if (given := defaults | keywords).keys() != signature.parameters.keys():
            signature.bind_partial(**keywords)  # Report a misspelt name before a missing one.
            signature.bind(**keywords)
        row = default_row.copy()
        values = switches | given
        checked = {name: places[name].check(name, values[name]) for name in values if name in places}
        for name, value in checked.items():
            places[name].write(row, value)
        used = used_by(algorithm.flags_for(checked), checked)
        chosen = rows.options_in(algorithm, row)
        if algorithm.check:
            algorithm.check(chosen)
        if absent := [name for name in algorithm.slots_for(chosen) if name not in variant.slots]:
            raise ValueError(_MISSING_SLOT.format(option=algorithm.slots[absent[0]].when, slot=absent[0]))
        if given["step"] is None and lacks_step:
            raise TypeError(lacks_step)
        if given["step"] is None and algorithm.depends_on_count(chosen):
            raise TypeError(f"{algorithm.name} needs step= (counted from 1) with these options")
        step = 1 if given["step"] is None else checks.count("step", given["step"], 1)
        carried = None
        if algorithm.carries:
            carried = algorithm.checked_carried(
                given["carried"], (len(algorithm.carries),), "carried" not in defaults
            )
        made: tuple[Any, ...] = class_with(used)._make(_constants(variant, row, step, carried))
        return made

    vars(coefficients).update(__signature__=signature)
    build = functools.partial(_compilable, variant, lacks_step)
    register_intrinsic(coefficients, f"{algorithm.name}'s coefficients", signature.parameters, build)
    return coefficients


def _compilable(variant: Variant, lacks_step: str | None, kinds: Mapping[str, Any]) -> Callable[..., Any]:
    """Return `coefficients` as a function to compile, for arguments of these Numba types."""
    options = checked_options(variant.algorithm, kinds, variant.slots, _MISSING_SLOT)
    if lacks_step and "step" not in options.variables:
        raise TypingError(lacks_step)
    result = CoefficientsType(class_for(variant, used_by(options.flags, options.known)))

    @emits(result, Update(variant).constants_type)
    def pack(context: Context, b: Builder, fixed: Value) -> Value:
        _, key, constants = cgutils.unpack_tuple(b, fixed)
        values = cgutils.unpack_tuple(b, constants)
        if variant.draws_noise:
            values += [b.uitofp(b.trunc(b.lshr(key, I64(shift)), I16), F32) for shift in _KEY_SHIFTS]
        return cgutils.pack_array(b, values)

    line = f"return pack(prepare({FINE}, {options.arguments}))"
    return options.then(line, pack=pack, prepare=preparer(variant))


def _missing_step_error(variant: Variant, rounding: str | None) -> str | None:
    """Return the error for a call without `step`, or None if the rounding needs none."""
    if variant.rounding != "stochastic":
        return None
    if rounding:
        return "stochastic rounding needs step= (counted from 1)"
    return (
        "bfloat16 is rounded stochastically; pass step= (counted from 1), or give scalar "
        'rounding="nearest", which loses small updates'
    )


def _constants(variant: Variant, row: Sequence[float], step: int, carried: Any) -> list[Any]:
    """Return the constants that a kernel function's loop would read in this step, as NumPy scalars.

    `row` holds the options. `carried` is None, or an array that this advances by one step in place.
    """
    algorithm = variant.algorithm
    dtype = variant.state
    with algorithm.explaining_errors():
        fill = filler(algorithm).address
    first_carried = rows.first_carried(algorithm)
    words = np.array([*row, *[0.0] * first_carried, *[math.nan] * len(algorithm.carries)])
    constants = words[len(row) :]
    tail = constants[first_carried:]
    if carried is not None:
        tail[:] = carried
    start = address_of(words)
    inputs = StepInputs(
        step=step, optimizer_step=step, in_float64=dtype == "float64", factor=1.0, carried=address_of(tail)
    )
    entry_point(fill_row)(fill, start, start + len(row) * WORD, address_of(inputs))
    if carried is not None:
        carried[:] = tail
    values = list(constants[rows.SCALE : first_carried].view(dtype)[:: WORD // ITEMSIZE[dtype]])
    if variant.draws_noise:
        key = int(constants.view(np.uint64)[rows.NOISE_KEY]) + tensor_key(0)
        values += [np.float32(key >> shift & 0xFFFF) for shift in _KEY_SHIFTS]
    return values
