"""The scalar work of a step inside `@njit`, which turns its options into the loop's constants.

The rows on the stack are reached only at constant offsets. So LLVM keeps them in registers, and moves what
does not change, such as Adam's powers, out of the caller's loop.
"""

from collections.abc import Callable
from typing import Any

from numba import typeof, types
from numba.core import cgutils

from ..backends.cpu.primitives import stack_words
from ..codegen import coefficients
from ..codegen.coefficients import InputsTuple
from ..codegen.element import Update
from ..codegen.variant import Variant
from ..compiler.intrinsics import F64, Builder, Compiled, Context, Value, emits, float64s, jitable, word
from ..compiler.snapshot import Snapshot
from ..definition import Options
from ..formats.noise import noise_key, tensor_key
from ..hyperparams import SLOW_GAIN
from ..native.strided_overlap import BROADCAST, SHAPES_DIFFER, SHARED

_KEY = tensor_key(0)  # A kernel function's only array is its tensor 0.


def _compilable(function: Callable[[Options], Any] | None, sample: Options) -> Compiled:
    """Return a function of the options. If there is none, return one that is false and needs no compiling."""
    if function:
        return Snapshot(function).compilable
    return emits(types.boolean, typeof(sample))(lambda context, b, options: cgutils.false_bit)


def preparer(variant: Variant) -> Compiled:
    """Return a compilable function that makes a step's last checks, and returns its constants."""
    algorithm = variant.algorithm
    check = _compilable(algorithm.check, algorithm.sample_options)
    lacks_step = _compilable(algorithm.needs_step, algorithm.sample_options)
    fill = jitable(coefficients.row_filler(algorithm))
    read_options = coefficients.options_reader(algorithm.sample_options)
    read_constants = Update(variant).constants_reader()
    option_count = coefficients.option_words(algorithm)
    in_float64, state_bits = variant.param == "float64", variant.state_bits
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
        options, constant_row = new_options(), new_constants()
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
