"""`scalar`: an algorithm's rule as a function of one element, for users' own kernels."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numba import types
from numba.core.errors import TypingError
from numba.extending import intrinsic

from .. import hyperparams
from ..backends.cpu.loop import constants_for
from ..codegen import coefficients as rows
from ..codegen.element import Update
from ..codegen.variant import Variant
from ..common import checks
from ..compiler.intrinsics import Builder, Compiled, Context, Value
from ..definition import Algorithm
from ..formats.dtypes import HALVES, compute_type, float_name
from .declare import algorithm_of


def scalar(
    kernel: Callable[..., None], dtype: Any = "float32", *, slots: Iterable[str] = ()
) -> tuple[Callable[..., tuple[Any, ...]], Compiled]:
    """Return `(coefficients, update)`, to fuse an algorithm's rule into a compiled loop of your own.

    `coefficients(step=..., lr=..., ...)` takes the kernel function's options, runs in Python once a step, and
    returns a tuple of scalars. `update(param, grad, state, coefficients)` returns one element's new
    `(param, state)`, inside `@cuda.jit` or `@njit`. The state is a tuple, in the order of the kernel
    function's arguments.

    Args:
        kernel: The kernel function of an elementwise algorithm.
        dtype: The type of the weight and the gradient. With float16 or bfloat16 they are uint16 bits, the
            state is float32, and the new weight is rounded to nearest.
        slots: The optional state arguments to include, such as `"max_exp_avg_sq"`.

    Example:
        >>> from numba import njit
        >>> from fusestep import kernels
        >>> coefficients, update = kernels.scalar(kernels.sgd, "float64")
        >>> njit(lambda c: update(1.0, 2.0, (), c))(coefficients(lr=0.25))
        (0.5, ())
    """
    algorithm, dtype = algorithm_of(kernel), float_name("dtype", dtype)
    if algorithm.sums:
        raise TypeError(f"{algorithm.name} takes sums over a whole tensor, so it has no rule for one element")
    chosen = {slots} if isinstance(slots, str) else set(slots)
    for name in chosen.difference(algorithm.slots):
        raise ValueError(f"{algorithm.name} has no slot {name!r}; its slots are {', '.join(algorithm.slots)}")
    present = tuple(name for name, slot in algorithm.slots.items() if not slot.when or name in chosen)
    # The options are unknown until `coefficients` is called, so compile the update with all their flags on.
    flags = {option.flag: True for option in hyperparams.offered(hyperparams.SCALAR) if option.flag}
    variant = Variant(algorithm, dtype, dtype, compute_type(dtype), present, flags=hyperparams.Flags(**flags))
    return _coefficients(kernel, algorithm, variant), _update(variant)


def _coefficients(
    kernel: Callable[..., None], algorithm: Algorithm, variant: Variant
) -> Callable[..., tuple[Any, ...]]:
    declared = inspect.signature(kernel).parameters
    common = hyperparams.keywords(hyperparams.SCALAR)
    wanted = {"step", "carried", *algorithm.defaults, *common}
    signature = inspect.Signature(
        [p for p in declared.values() if p.kind is p.KEYWORD_ONLY and p.name in wanted]
    )
    places, default_row = rows.places(algorithm), rows.default_row(algorithm)
    defaults = {name: p.default for name, p in signature.parameters.items() if p.default is not p.empty}
    switches = {
        s.when: name in variant.slots
        for name, s in algorithm.slots.items()
        if s.when and s.when not in declared
    }

    def coefficients(**keywords: Any) -> tuple[Any, ...]:
        if (given := defaults | keywords).keys() != signature.parameters.keys():
            signature.bind_partial(**keywords)  # Report a misspelt name before a missing one.
            signature.bind(**keywords)
        row = default_row.copy()
        values = switches | given
        checked = {name: places[name].check(name, values[name]) for name in values if name in places}
        for name, value in checked.items():
            places[name].write(row, value)
        algorithm.flags_for(checked)
        chosen = rows.options_in(algorithm, row)
        if algorithm.check:
            algorithm.check(chosen)
        for name in set(algorithm.slots_for(chosen)).difference(variant.slots):
            raise ValueError(f"{algorithm.slots[name].when} needs its state: pass slots=[{name!r}] to scalar")
        if given["step"] is None and algorithm.depends_on_count(chosen):
            raise TypeError(f"{algorithm.name} needs step= (counted from 1) with these options")
        step = 1 if given["step"] is None else checks.count("step", given["step"], 1)
        carried = None
        if algorithm.carries:
            carried = algorithm.checked_carried(
                given["carried"], (len(algorithm.carries),), "carried" not in defaults
            )
        return constants_for(algorithm, row, step, variant.state, carried)

    vars(coefficients).update(__signature__=signature)
    return coefficients


def _update(variant: Variant) -> Compiled:
    real, count = getattr(types, variant.state), len(variant.slots)
    stored = types.uint16 if variant.param in HALVES else real
    state_type = types.BaseTuple.from_types([real] * count)
    result = types.BaseTuple.from_types((stored, state_type))

    def update(typing_context: Any, param: Any, grad: Any, state: Any, coefficients: Any) -> Any:
        emitter = Update(variant)
        expected = emitter.constants_type[2]
        if not isinstance(state, types.BaseTuple) or len(state) != count:
            raise TypingError(f"the state must be a tuple of {count} values, {variant.slots}, not {state}")
        if stored != real and not all(isinstance(kind, types.Integer) for kind in (param, grad)):
            raise TypingError(
                f"the weight and the gradient must be uint16 bits of {variant.param}, not {param} and {grad}"
            )
        if coefficients != expected:
            raise TypingError(
                f"the last argument must come from this update's own `coefficients`, not be {coefficients}"
            )

        def lower(context: Context, b: Builder, signature: Any, given: Sequence[Value]) -> Value:
            values = [*given[:2], *(b.extract_value(given[2], k) for k in range(count))]
            kinds = zip(values, (param, grad, *state), (stored, stored, *[real] * count), strict=True)
            values = [context.cast(b, *conversion) for conversion in kinds]
            fields = (b.extract_value(given[3], 0), context.get_constant(types.int64, 0), given[3])
            with variant.algorithm.explaining_errors():
                weight, *slots = emitter.by_value(
                    context, b, values, context.make_tuple(b, emitter.constants_type, fields)
                )
            return context.make_tuple(b, result, (weight, context.make_tuple(b, state_type, slots)))

        return result(param, grad, state, coefficients), lower

    made: Compiled = intrinsic(update)
    return made
