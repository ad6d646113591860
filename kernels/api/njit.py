"""Makes a kernel function callable from users' own `@njit` code, on float32 and float64 arrays."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import overload

from ..backends.cpu.primitives import stack_cells
from ..codegen import coefficients
from ..codegen.definition import Algorithm, Options
from ..codegen.element import Update
from ..codegen.intrinsics import F64, I64, Builder, Compiled, Context, Value, cell, emits, float64s, jitable
from ..codegen.noise import noise_key
from ..codegen.snapshot import Snapshot
from ..codegen.variant import Variant
from ..common.records import CELL
from ..common.tables import GRAD
from .prange import aloud

_OUTSIDE_ONLY = ("rounding", "seed", "residual", "dtype", "stream")
_FINE, _SHAPES_DIFFER, _SHARED, _BROADCAST = range(4)


def register(
    kernel: Callable[..., None],
    algorithm: Algorithm,
    signature: inspect.Signature,
    needs_step: Callable[[Options], bool] | None,
) -> None:
    parameters = {name: p for name, p in signature.parameters.items() if name not in _OUTSIDE_ONLY}
    defaults = {name: None if p.default is p.empty else p.default for name, p in parameters.items()}
    required = [name for name, p in parameters.items() if p.default is p.empty]
    # Numba reads real signatures, and takes no keyword-only arguments, so this one has to be source text.
    header = ", ".join(f"{name}=defaults[{name!r}]" for name in parameters)

    def define(body: str, **scope: Any) -> Any:
        scope.update(defaults=defaults, __name__=__name__)
        exec(f"def {algorithm.name}({header}):\n    {body}", scope)
        return scope[algorithm.name]

    def implement(given: Mapping[str, Any]) -> Any:
        if algorithm.sums:
            raise TypingError(f"{algorithm.name} takes sums over whole tensors; call it outside @njit")
        for name in algorithm.choices:
            raise TypingError(
                f"{algorithm.name} has the option {name}, which is a word; call it outside @njit"
            )
        kinds = {name: given[name] for name in parameters}
        absent = {n for n, kind in kinds.items() if getattr(kind, "value", kind) in (None, types.none)}
        for name in absent.intersection(required):
            raise TypingError(f"{algorithm.name}() needs {name}")
        slots = tuple(name for name in algorithm.slots if name not in absent)
        has_ema, has_bounds = (
            name in algorithm.features and name not in absent for name in ("ema", "bounds")
        )
        if "ema" in algorithm.features and has_ema == ("ema_decay" in absent):
            raise TypingError("ema and ema_decay go together")
        arrays = ("param", "grad", *slots, *["ema"] * has_ema)
        row = ["weight_decay", "decoupled_weight_decay", "maximize"]
        row += ["math.inf" if "clip_value" in absent else "clip_value", "0", "ema_decay" if has_ema else "1"]
        ends = [
            f"bounds[{k}]" if has_bounds and kinds["bounds"][k] != types.none else open_end
            for k, open_end in enumerate(("-math.inf", "math.inf"))
        ]
        row += [*ends, "0"]
        checks = ["if not 0 <= weight_decay < math.inf: raise ValueError('weight_decay must be at least 0')"]
        checks.append("if not abs(grad_scale) < math.inf: raise ValueError('grad_scale must be finite')")
        if "clip_value" not in absent:
            checks.append("if not clip_value > 0: raise ValueError('clip_value must be above 0')")
        if has_ema:
            checks.append(
                "if not 0 <= ema_decay < 1: raise ValueError('ema_decay must be from 0 to below 1')"
            )
        if has_bounds:
            wrong = f"len(bounds) != 2 or not {ends[0]} <= {ends[1]}"
            checks.append(f"if {wrong}: raise ValueError('bounds must be (low, high) with low at most high')")
        if "step" not in absent:
            checks.append("if not step >= 1 or step % 1: raise ValueError('step must be an integer from 1')")
        for name in (name for name, default in defaults.items() if isinstance(default, bool)):
            checks.append(f"if {name} != 0 and {name} != 1: raise TypeError('{name} must be True or False')")
        for name, default in algorithm.defaults.items():
            if name not in parameters:
                row.append(str(any(algorithm.slots[slot].when == name for slot in slots)))
                continue
            if isinstance(default, tuple):
                checks.append(
                    f"if len({name}) != {len(default)}: raise ValueError('{name} has the wrong length')"
                )
            least, limit = algorithm.range_of(name)
            words = "finite" if least else "at least 0 and " + ("below 1" if limit == 1 else "finite")
            parts = (
                {f"{name}[{k}]": own for k, own in enumerate(default)}
                if type(default) is tuple
                else {name: default}
            )
            for item, usual in parts.items():
                row.append(f"math.nan if {item} is None else {item}" if usual is None else item)
                unless = (
                    f"{item} is not None and "
                    if usual is None
                    else f"{item} != inf and " * (usual == math.inf)
                )
                checks.append(
                    f"if {unless}not {least} <= {item} < {limit}: raise ValueError('{name} must be {words}')"
                )
        for name, slot in algorithm.slots.items():
            if name in absent and slot.when in parameters:
                checks.append(f"if {slot.when}: raise ValueError('{slot.when} needs the buffer {name}')")
        has_carried, count = bool(algorithm.carries) and "carried" not in absent, len(algorithm.carries)
        if has_carried:
            if getattr(kinds["carried"], "dtype", None) != types.float64:
                raise TypingError(f"carried must be a float64 array, not {kinds['carried']}")
            checks.append(
                f"if carried.shape != ({count},): raise ValueError('carried must have shape ({count},)')"
            )
        zeroes = getattr(kinds["zero_grads"], "value", kinds["zero_grads"]) is not False
        buffers = {name: kinds[name] for name in arrays}
        variant = _variant(algorithm, buffers, slots, zeroes)._replace(
            clips="clip_value" not in absent, ema=has_ema, bounded=has_bounds
        )
        run = _runner(variant, tuple(buffers.values()), zeroes, needs_step)
        numbers = ", ".join(f"np.float64({item})" for item in row)
        step = "0.0" if "step" in absent else "np.float64(step)"
        rest = f"{step}, np.float64(grad_scale), zero_grads, {'carried' if has_carried else None}"
        call = f"run(({', '.join(arrays)}), ({numbers}), {rest})"
        passed = ", ".join(name for name in parameters if name not in absent or name in algorithm.defaults)
        scope: dict[str, Any] = {"run": run, "math": math, "inf": math.inf, "np": np, "__name__": __name__}
        exec("\n    ".join([f"def checked_step({passed}):", *checks, call]), scope)
        return define(f"step_aloud({passed})", step_aloud=aloud(scope["checked_step"], algorithm.name))

    typer = define("return implement(locals())", implement=implement)
    overload(kernel, jit_options={"forceinline": True, "_nrt": False, "error_model": "numpy"})(typer)


def _variant(
    algorithm: Algorithm, arrays: Mapping[str, Any], slots: tuple[str, ...], zeroes: bool
) -> Variant:
    for name, kind in arrays.items():
        if not isinstance(kind, types.Array) or kind.dtype not in (types.float32, types.float64):
            raise TypingError(f"inside @njit, {name} must be a float32 or float64 array, not {kind}")
        if kind.ndim != arrays["param"].ndim:
            raise TypingError(f"{name} has {kind.ndim} dimensions, but param has {arrays['param'].ndim}")
        if not kind.mutable and (name != "grad" or zeroes):
            raise TypingError(f"{name} is read-only, but the step writes to it")
    param, grad, *state = (str(kind.dtype) for kind in arrays.values())
    state, averages = state[: len(slots)], state[len(slots) :]
    wide = {name: dtype for name, dtype in zip(slots, state, strict=True) if algorithm.slots[name].wide}
    for name, dtype in [*wide.items(), *(("ema", dtype) for dtype in averages)]:
        if dtype != param:
            raise TypingError(f"{name} must be {param}, as param is")
    state = [dtype for name, dtype in zip(slots, state, strict=True) if name not in wide]
    if len(set(state)) > 1:
        raise TypingError("one tensor's state must share a dtype")
    return Variant(algorithm, param, grad, (state or [param])[0], slots, l2=True)


def _views(context: Context, builder: Builder, kinds: Sequence[Any], arrays: Value) -> list[Any]:
    return [
        context.make_array(kind)(context, builder, builder.extract_value(arrays, k))
        for k, kind in enumerate(kinds)
    ]


def _span(b: Builder, kind: Any, view: Any) -> tuple[Value, Value, Value]:
    """Where the bytes that are surely the array's start and end, and whether it repeats an element.

    An array with gaps may interleave with another, so only its first byte counts.
    """
    start, length = b.ptrtoint(view.data, I64), b.mul(view.nitems, view.itemsize)
    repeats = cgutils.false_bit
    if kind.layout != "A":
        return start, b.add(start, length), repeats
    low, high, filled = start, b.add(start, view.itemsize), cgutils.is_true(b, length)
    for axis in range(kind.ndim):
        last, stride = b.sub(b.extract_value(view.shape, axis), I64(1)), b.extract_value(view.strides, axis)
        reach, backwards = b.mul(last, stride), b.icmp_signed("<", stride, I64(0))
        low = b.select(backwards, b.add(low, reach), low)
        high = b.select(backwards, high, b.add(high, reach))
        repeats = b.or_(repeats, b.and_(cgutils.is_true(b, last), cgutils.is_false(b, stride)))
    repeats = b.or_(repeats, b.icmp_signed("<", b.sub(high, low), length))
    dense, first_end = b.icmp_signed("==", b.sub(high, low), length), b.add(start, b.zext(filled, I64))
    return b.select(dense, low, start), b.select(dense, high, first_end), b.and_(repeats, filled)


def _inspector(kinds: Sequence[Any], zeroes: bool) -> Compiled:
    """`inspect(arrays)`: what is wrong with them, if anything."""

    @emits(types.int64, types.Tuple(kinds))
    def inspect_arrays(context: Context, b: Builder, arrays: Value) -> Value:
        views, verdict = _views(context, b, kinds, arrays), I64(_FINE)
        starts, ends, repeats = zip(
            *(_span(b, *pair) for pair in zip(kinds, views, strict=True)), strict=True
        )
        for operand, repeated in enumerate(repeats):
            if operand != GRAD or zeroes:
                verdict = b.select(repeated, I64(_BROADCAST), verdict)
        for one in range(len(views)):
            for other in range(one):
                meet = b.and_(
                    b.icmp_signed("<", starts[one], ends[other]), b.icmp_signed("<", starts[other], ends[one])
                )
                verdict = b.select(meet, I64(_SHARED), verdict)
        for view in views[1:]:
            for axis in range(kinds[0].ndim):
                sizes = (b.extract_value(view.shape, axis), b.extract_value(views[0].shape, axis))
                verdict = b.select(b.icmp_signed("!=", *sizes), I64(_SHAPES_DIFFER), verdict)
        return verdict

    return inspect_arrays


def _locator(kinds: Sequence[Any]) -> Compiled:
    """`locate(arrays, index)`: the address of that element in each array."""
    result, ndim = types.UniTuple(types.int64, len(kinds)), kinds[0].ndim

    @emits(result, types.Tuple(kinds), types.UniTuple(types.int64, ndim))
    def locate(context: Context, b: Builder, arrays: Value, index: Value) -> Value:
        indices = [b.extract_value(index, axis) for axis in range(ndim)]
        pairs = zip(kinds, _views(context, b, kinds, arrays), strict=True)
        places = [b.ptrtoint(cgutils.get_item_pointer(context, b, *pair, indices), I64) for pair in pairs]
        return context.make_tuple(b, result, places)

    return locate


def _never(options: Options) -> bool:
    return False


def _runner(
    variant: Variant,
    kinds: tuple[Any, ...],
    zeroes: bool,
    needs_step: Callable[[Options], bool] | None,
) -> Compiled:
    algorithm = variant.algorithm
    flat = {kind.layout for kind in kinds} in ({"C"}, {"F"})
    inspect_arrays, locate, origin = _inspector(kinds, zeroes), _locator(kinds), (0,) * kinds[0].ndim
    check, lacks_step = (
        Snapshot(function or _never).compilable for function in (algorithm.check, needs_step)
    )
    fill, read_options = jitable(coefficients.row_filler(algorithm)), coefficients.options_reader(algorithm)
    update = Update(variant)
    read_constants, keeping = update.constants_reader(), update.run_updater()
    clearing = Update(variant._replace(zero_grads=True)).run_updater()
    option_count, in_float64 = coefficients.option_cells(algorithm), variant.param == "float64"
    first_carried = coefficients.first_carried(algorithm)
    new_options, new_constants = (
        stack_cells(option_count),
        stack_cells(coefficients.constant_cells(algorithm)),
    )

    @emits(types.void, types.int64, types.UniTuple(types.float64, option_count))
    def store_options(context: Context, builder: Builder, address: Value, row: Value) -> None:
        for index in range(option_count):
            builder.store(builder.extract_value(row, index), cell(builder, address, index, F64))

    def run(buffers: Any, row: Any, step: float, factor: float, zero_grads: bool, carried: Any) -> None:
        verdict = inspect_arrays(buffers)
        if verdict == _SHAPES_DIFFER:
            raise ValueError("param, grad and state must have the same shape")
        if verdict == _SHARED:
            raise ValueError("param, grad and state must not share memory")
        if verdict == _BROADCAST:
            raise ValueError("an array that the step writes has elements that share memory; pass a copy")
        options, constant_row = new_options(), new_constants()
        store_options(options, row)
        check(read_options(options))
        if step == 0:
            if lacks_step(read_options(options)):
                raise TypeError("these options need step= (counted from 1)")
            step = 1.0
        tail = constant_row + first_carried * CELL
        if carried is not None:
            for k in range(len(carried)):
                float64s(tail)[k] = carried[k]
        fill(options, constant_row, step, step, in_float64, factor, 0 if carried is None else tail, 0, 0)
        if carried is not None:
            for k in range(len(carried)):
                carried[k] = float64s(tail)[k]
        constants = read_constants(constant_row, 0)
        if flat:
            if zeroes and zero_grads:
                clearing(locate(buffers, origin), buffers[GRAD].size, constants)
            else:
                keeping(locate(buffers, origin), buffers[GRAD].size, constants)
        else:
            for index in np.ndindex(buffers[GRAD].shape):
                if zeroes and zero_grads:
                    clearing(locate(buffers, index), 1, constants)
                else:
                    keeping(locate(buffers, index), 1, constants)

    facts = (variant.identity, coefficients.identity(algorithm), zeroes)
    run.__qualname__ = f"run_{algorithm.rule.digest}_{noise_key(facts)}"
    return jitable(run)
