"""The step that `@njit` code takes: the checks of its arrays, and the loop over them."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from ..backends.cpu.primitives import stack_words
from ..codegen import coefficients
from ..codegen.coefficients import InputsTuple
from ..codegen.element import Update
from ..codegen.variant import Variant
from ..common.records import WORD
from ..common.work import GRAD
from ..compiler.intrinsics import F64, I64, Builder, Compiled, Context, Value, emits, float64s, jitable, word
from ..compiler.snapshot import Snapshot
from ..definition import Options
from ..formats.noise import noise_key
from ..hyperparams import SLOW_GAIN
from .njit_overlap import outliner, overlap_tests

_FINE, _SHAPES_DIFFER, _SHARED, _BROADCAST = range(4)


def _views(context: Context, builder: Builder, kinds: Sequence[Any], arrays: Value) -> list[Any]:
    return [
        context.make_array(kind)(context, builder, builder.extract_value(arrays, k))
        for k, kind in enumerate(kinds)
    ]


def _inspector(kinds: Sequence[Any], zeroes: bool) -> Compiled:
    """Return a compiled `inspect(arrays)`, which gives the code of what is wrong with them, or `_FINE`."""
    contiguous = [number for number, kind in enumerate(kinds) if kind.layout != "A"]

    @emits(types.int64, types.Tuple(kinds))
    def inspect_contiguous(context: Context, b: Builder, arrays: Value) -> Value:
        views = _views(context, b, kinds, arrays)
        problem = I64(_FINE)
        starts = {number: b.ptrtoint(views[number].data, I64) for number in contiguous}
        ends = {
            number: b.add(start, b.mul(views[number].nitems, views[number].itemsize))
            for number, start in starts.items()
        }
        for one, other in itertools.combinations(contiguous, 2):
            overlaps = b.and_(
                b.icmp_signed("<", starts[one], ends[other]), b.icmp_signed("<", starts[other], ends[one])
            )
            problem = b.select(overlaps, I64(_SHARED), problem)
        for view in views[1:]:
            for axis in range(kinds[0].ndim):
                sizes = (b.extract_value(view.shape, axis), b.extract_value(views[0].shape, axis))
                problem = b.select(b.icmp_signed("!=", *sizes), I64(_SHAPES_DIFFER), problem)
        return problem

    if len(contiguous) == len(kinds) or not kinds[0].ndim:
        return inspect_contiguous
    outline = outliner(kinds)
    meet, repeats = overlap_tests(kinds[0].ndim)

    def inspect_strided(arrays: Any) -> int:
        problem: int = inspect_contiguous(arrays)
        if problem != _FINE or not arrays[GRAD].size:
            return problem
        views = outline(arrays)
        shape = arrays[GRAD].shape
        for one in range(len(views)):
            if (one != GRAD or zeroes) and repeats(views[one], shape):
                return _BROADCAST
            for other in range(one):
                if meet(views[one], views[other], shape):
                    return _SHARED
        return _FINE

    inspect_strided.__qualname__ = f"inspect_strided_{int(zeroes)}"
    return jitable(inspect_strided)


def locator(kinds: Sequence[Any]) -> Compiled:
    """Return a compiled `locate(arrays, index)`, which gives that element's address in each array."""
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


def compiled_step(variant: Variant, kinds: tuple[Any, ...], zeroes: bool) -> Compiled:
    """Return a compilable function that checks arrays of the Numba types `kinds` and then updates them."""
    algorithm = variant.algorithm
    flat = {kind.layout for kind in kinds} in ({"C"}, {"F"})
    inspect_arrays, locate, origin = _inspector(kinds, zeroes), locator(kinds), (0,) * kinds[0].ndim
    check, lacks_step = (
        Snapshot(function or _never).compilable for function in (algorithm.check, algorithm.needs_step)
    )
    fill = jitable(coefficients.row_filler(algorithm))
    read_options = coefficients.options_reader(algorithm.sample_options)
    update = Update(variant)
    read_constants, keeping = update.constants_reader(), update.run_updater()
    clearing = Update(variant._replace(zero_grads=True)).run_updater()
    option_count = coefficients.option_words(algorithm)
    in_float64, state_bits = variant.param == "float64", variant.state_bits
    first_carried = coefficients.first_carried(algorithm)
    dithers = variant.flags.ema and not in_float64
    ema_decay_word = coefficients.places(algorithm)["ema_decay"].first
    new_options = stack_words(option_count)
    new_constants = stack_words(coefficients.constant_words(algorithm))

    @emits(types.void, types.int64, types.UniTuple(types.float64, option_count))
    def store_options(context: Context, builder: Builder, address: Value, row: Value) -> None:
        for index in range(option_count):
            builder.store(builder.extract_value(row, index), word(builder, address, index, F64))

    def run(buffers: Any, row: Any, step: float, zero_grads: bool, carried: Any) -> None:
        problem = inspect_arrays(buffers)
        if problem == _SHAPES_DIFFER:
            raise ValueError("param, grad and state must have the same shape")
        if problem == _SHARED:
            raise ValueError("param, grad and state must not share memory")
        if problem == _BROADCAST:
            raise ValueError("an array that the step writes has elements that share memory; pass a copy")
        options, constant_row = new_options(), new_constants()
        store_options(options, row)
        check(read_options(options))
        if step == 0:
            if lacks_step(read_options(options)) or (dithers and row[ema_decay_word] > 1 - SLOW_GAIN):
                raise TypeError("these options need step= (counted from 1)")
            step = 1.0
        tail = constant_row + first_carried * WORD
        if carried is not None:
            for k in range(len(carried)):
                float64s(tail)[k] = carried[k]
        inputs = InputsTuple(
            step=step,
            optimizer_step=step,
            in_float64=in_float64,
            state_bits=state_bits,
            factor=1.0,
            norm=0.0,
            carried=0 if carried is None else tail,
            sums=0,
            overall=0,
        )
        fill(options, constant_row, inputs)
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

    facts = (variant.identity, coefficients.subject(algorithm).identity, zeroes)
    run.__qualname__ = f"run_{algorithm.rule.digest}_{noise_key(facts)}"
    return jitable(run)
