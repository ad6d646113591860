"""Makes a kernel function callable from users' own `@njit` code."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

from numba import types
from numba.core.errors import TypingError

from .. import hyperparams
from ..codegen.variant import Variant
from ..definition import Algorithm
from ..dispatch.plan_builder import Named, checked_variant
from ..dispatch.tables import KernelSpec
from ..formats.dtypes import HALVES
from ..formats.layout import Buffer, make_layout
from ..slots import EMA_SLOT, RESIDUAL_SLOT
from .njit_arrays import inspector, updater
from .njit_call import register_intrinsic
from .njit_options import checked_options, constant_word, given_in, preparer


def register(kernel: Callable[..., None], algorithm: Algorithm, signature: inspect.Signature) -> None:
    """Register the Numba intrinsic that implements `kernel` inside `@njit` code."""
    outside = {*hyperparams.keywords(hyperparams.KERNEL), *hyperparams.keywords(hyperparams.GUARD), "stream"}
    left_out = outside.difference(hyperparams.keywords(hyperparams.JIT))
    parameters = {name: p for name, p in signature.parameters.items() if name not in left_out}
    register_intrinsic(kernel, algorithm.name, parameters, partial(_checked_step, algorithm))


def untyped_dtype(kind: Any) -> str | None:
    """Return the dtype that an argument `dtype=` of this Numba type names."""
    return constant_word("dtype", kind, "bfloat16")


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
    untyped = untyped_dtype(kinds["dtype"])
    rounding = constant_word("rounding", kinds["rounding"], "stochastic")
    kinds = {name: kind for name, kind in kinds.items() if name not in ("dtype", "rounding")}
    given = given_in(kinds)
    slots = tuple(name for name in algorithm.slots if name in given)
    options = checked_options(algorithm, kinds, slots, "{option} needs the buffer {slot}")
    if options.flags.ema != (EMA_SLOT in given):
        raise TypingError("ema and ema_decay go together")

    zeroes = "zero_grads" in given or bool(options.known["zero_grads"])
    spec = KernelSpec(slots, rounding, options.flags, untyped, has_step="step" in given)
    buffers = [name for name in ("param", "grad", *spec.state, RESIDUAL_SLOT) if name in given]
    variant = _variant(algorithm, spec, {name: kinds[name] for name in buffers}, zeroes)
    operands = buffers[: len(variant.dtypes)]  # Only a 16-bit weight has use for its residual.
    arrays = f"({', '.join(options.variables[name] for name in operands)})"
    array_kinds = [kinds[name] for name in operands]
    constants = f"prepare(inspect({arrays}), {options.arguments})"
    return options.then(
        f"update({arrays}, {constants}, {options.words['zero_grads']} != 0)",
        inspect=inspector(array_kinds, zeroes),
        prepare=preparer(variant),
        update=updater(variant, array_kinds, zeroes),
    )


def _variant(algorithm: Algorithm, spec: KernelSpec, arrays: Mapping[str, Any], zeroes: bool) -> Variant:
    """Put arrays of these Numba types through a kernel function's checks, and return its variant for them."""
    if RESIDUAL_SLOT in arrays and spec.rounding != "compensated":
        raise TypingError('residual is only used with rounding="compensated"')
    if spec.rounding == "stochastic" and not spec.has_step:
        raise TypingError('rounding="stochastic" needs step= (counted from 1)')
    operands = []
    for name, kind in arrays.items():
        if name == RESIDUAL_SLOT and getattr(kind, "dtype", None) != types.int16:
            raise TypingError(f"residual must be an int16 array, not {kind}")
        dtype = "int16" if name == RESIDUAL_SLOT else dtype_in(kind, name, spec.untyped)
        if kind.ndim != arrays["param"].ndim:
            raise TypingError(f"{name} has {kind.ndim} dimensions, but param has {arrays['param'].ndim}")
        layout = make_layout(dtype, kind.dtype.bitwidth // 8, (1,), writable=kind.mutable)
        operands.append(Named(Buffer(0, layout, None), name))
    # Whether an average is slow is known only at run time, and is checked then.
    checkable = spec._replace(flags=spec.flags._replace(slow_ema=False))
    try:
        variant = cast(Variant, checked_variant(algorithm, checkable, operands, zeroes, some_rows=False))
    except (TypeError, ValueError) as error:
        raise TypingError(str(error)) from None
    return variant._replace(flags=spec.flags, zero_grads=False)
