"""`scalar`: an algorithm's rule as a function of one element, for users' own kernels."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic

from .. import hyperparams
from ..backends.cpu.loop import filler
from ..codegen import coefficients as rows
from ..codegen.element import Update
from ..codegen.variant import Variant
from ..common import checks
from ..common.per_element import has_arrays
from ..common.records import WORD, address_of
from ..common.work import StepInputs
from ..compiler.intrinsics import F32, I16, I32, I64, Builder, Compiled, Context, Value, emits
from ..compiler.routines import entry_point
from ..formats.dtypes import HALVES, ITEMSIZE, compute_type, float_name
from ..formats.noise import tensor_key
from ..native.copies import fill_row
from ..native.strided_overlap import FINE
from ..update import Constants
from .declare import algorithm_of
from .njit_call import register_intrinsic
from .njit_options import checked_options, preparer
from .scalar_types import FACTORS, CoefficientsType, class_for, used_by, used_in

_MISSING_SLOT = "{option} needs its state: pass slots=[{slot!r}] to scalar"
_KEY_SHIFTS = (48, 32)  # These bring down the two halves of the key in an element's 64-bit number.


def scalar(
    kernel: Callable[..., None],
    dtype: Any = "float32",
    *,
    slots: Iterable[str] = (),
    rounding: str | None = None,
) -> tuple[Callable[..., tuple[Any, ...]], Compiled]:
    """Return `(coefficients, update)`, to fuse an algorithm's rule into a compiled loop of your own.

    `coefficients(step=..., lr=..., ...)` takes the kernel function's options, runs once a step in Python or
    in `@njit`, and returns a tuple of scalars. `update(param, grad, state, coefficients, position)` returns
    one element's new `(param, state)`, inside `@cuda.jit` or `@njit`. The state is a tuple, in the order of
    the kernel function's arguments. Only stochastic rounding needs `position`, the element's flat index.

    Args:
        kernel: The kernel function of an elementwise algorithm.
        dtype: The type of the weight and the gradient. With float16 or bfloat16 they are uint16 bits, and
            the state is float32.
        slots: The optional state arguments to include, such as `"max_exp_avg_sq"`.
        rounding: How a 16-bit weight is rounded: `"stochastic"`, which needs `step`, or `"nearest"`. None
            is stochastic for bfloat16, and otherwise nearest.

    Example:
        >>> from numba import njit
        >>> from fusestep import kernels
        >>> coefficients, update = kernels.scalar(kernels.sgd, "float64")
        >>> njit(lambda: update(1.0, 2.0, (), coefficients(lr=0.25)))()
        (0.5, ())
    """
    algorithm = algorithm_of(kernel)
    dtype = float_name("dtype", dtype)
    rounding = hyperparams.BY_NAME["rounding"].check("rounding", rounding)
    if algorithm.sums:
        raise TypeError(f"{algorithm.name} takes sums over a whole tensor, so it has no rule for one element")
    if rounding == "compensated" and dtype in HALVES:
        raise ValueError(
            'scalar keeps no residual, so it has no rounding="compensated"; use "stochastic", or kernels.jit'
        )
    chosen = {slots} if isinstance(slots, str) else set(slots)
    for name in chosen.difference(algorithm.slots):
        raise ValueError(f"{algorithm.name} has no slot {name!r}; its slots are {', '.join(algorithm.slots)}")
    present = tuple(name for name, slot in algorithm.slots.items() if not slot.when or name in chosen)
    is_stochastic = rounding == "stochastic" if rounding else dtype == "bfloat16"
    variant = Variant(
        algorithm, dtype, dtype, compute_type(dtype), present, "stochastic" if is_stochastic else "nearest"
    )
    return _functions(kernel, variant, rounding)


@functools.cache  # Numba never forgets a function that is registered with it.
def _functions(
    kernel: Callable[..., None], variant: Variant, rounding: str | None
) -> tuple[Callable[..., tuple[Any, ...]], Compiled]:
    return _coefficients(kernel, variant, rounding), _update(variant)


def _coefficients(
    kernel: Callable[..., None], variant: Variant, rounding: str | None
) -> Callable[..., tuple[Any, ...]]:
    """Return `coefficients`, for Python and for `@njit`. `rounding` is the user's own choice, or None."""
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
            if has_arrays(value):
                raise TypeError(
                    f"in kernels.scalar, {name} cannot be an array; give each element's own number"
                )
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


def _holds_bits(kind: Any) -> bool:
    return isinstance(kind, types.Integer) and kind.bitwidth <= 16


def _check_element(variant: Variant, param: Any, grad: Any, state: Any, position: Any) -> None:
    """Raise unless the update can take arguments of these Numba types."""
    count = len(variant.slots)
    if not isinstance(state, types.BaseTuple) or len(state) != count:
        raise TypingError(f"the state must be a tuple of {count} values, {variant.slots}, not {state}")
    for name, kind in zip(variant.slots, state, strict=True):
        if _holds_bits(kind):
            raise TypingError(f"{name} must be a {variant.state} number, not {kind} bits")
    if variant.param in HALVES:
        if not all(isinstance(kind, types.Integer) and kind.bitwidth >= 16 for kind in (param, grad)):
            raise TypingError(
                f"the weight and the gradient must be uint16 bits of {variant.param}, not {param} and {grad}"
            )
    elif _holds_bits(param) or _holds_bits(grad):
        raise TypingError(
            f"the weight and the gradient must be {variant.param} numbers, not {param} and {grad}; for "
            '16-bit bits, give scalar dtype="bfloat16" or "float16"'
        )
    if position is None and variant.draws_noise:
        raise TypingError(
            f"{variant.param} is rounded stochastically; pass the element's position as a fifth argument, or "
            'give scalar rounding="nearest", which loses small updates'
        )
    if position is not None and not isinstance(position, types.Integer):
        raise TypingError(f"the position must be an integer, not {position}")


def _noise_key(b: Builder, halves: Sequence[Value]) -> Value:
    """Return the 64-bit number of the element at position 0, from the halves of its key."""
    key = I64(0)
    for half in halves:
        key = b.add(b.shl(key, I64(16)), b.zext(b.fptosi(half, I32), I64))
    return b.shl(key, I64(32))


def _update(variant: Variant) -> Compiled:
    real = getattr(types, variant.state)
    count = len(variant.slots)
    stored = types.uint16 if variant.param in HALVES else real
    state_type = types.BaseTuple.from_types([real] * count)
    result = types.BaseTuple.from_types((stored, state_type))

    def update(
        typing_context: Any, param: Any, grad: Any, state: Any, coefficients: Any, position: Any = None
    ) -> Any:
        position = None if isinstance(position, types.NoneType | types.Omitted) else position
        _check_element(variant, param, grad, state, position)
        used = used_in(coefficients, variant)
        if used is None or getattr(coefficients, "dtype", None) != real:
            raise TypingError(
                f"this update of {variant.algorithm.name} needs the result of its own `coefficients`, for "
                f"the same dtype, slots and rounding, not {coefficients}"
            )
        flags = hyperparams.Flags._make(name in used for name in hyperparams.Flags._fields)
        emitter = Update(variant._replace(flags=flags))
        constants_type = emitter.constants_type[2]

        def lower(context: Context, b: Builder, signature: Any, given: Sequence[Value]) -> Value:
            values = [*given[:2], *(b.extract_value(given[2], k) for k in range(count))]
            kinds = zip(values, (param, grad, *state), (stored, stored, *[real] * count), strict=True)
            values = [context.cast(b, *conversion) for conversion in kinds]
            numbers = cgutils.unpack_tuple(b, given[3])
            for factor in FACTORS.keys() - used:
                numbers[Constants._fields.index(factor)] = context.get_constant(real, 1)
            constants = context.make_tuple(b, constants_type, numbers[: len(constants_type)])
            fields = (numbers[0], _noise_key(b, numbers[len(constants_type) :]), constants)
            fixed = context.make_tuple(b, emitter.constants_type, fields)
            place = I64(0) if position is None else context.cast(b, given[4], position, types.int64)
            with variant.algorithm.explaining_errors():
                weight, *slots = emitter.by_value(context, b, values, place, fixed)
            return context.make_tuple(b, result, (weight, context.make_tuple(b, state_type, slots)))

        return result(param, grad, state, coefficients, position or types.none), lower

    made: Compiled = intrinsic(update)
    return made
