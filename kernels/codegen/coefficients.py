"""The scalar work of a step: from a row of options to the row of constants that the loop reads.

The same code fills it on the CPU and on the GPU.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from numba import typeof, types
from numba.core.errors import TypingError

from .definition import Algorithm, Options, Progress
from .intrinsics import (
    F32,
    F64,
    Builder,
    Compiled,
    Context,
    Value,
    cell,
    emit_call,
    emits,
    float64s,
    int64s,
)
from .noise import key_of_step, noise_key

# A row of options, in float64. The algorithm's own follow from LR on.
WEIGHT_DECAY, DECOUPLED, MAXIMIZE, CLIP_VALUE, SEED, LR = range(6)
# A row of constants. From SCALE on, each cell starts with a value of the compute type.
SCALE_IN_FLOAT64, NOISE_KEY, SCALE, CLIP, L2, KEEP, FIRST_COEFFICIENT = range(7)


def options_row(
    chosen: Options, weight_decay: float, decoupled: bool, maximize: bool, clip_value: float | None, seed: int
) -> list[float]:
    row = [weight_decay, decoupled, maximize, clip_value or math.inf, noise_key(seed)]
    for value in chosen:
        row += value if type(value) is tuple else (value,)
    return row


def option_cells(algorithm: Algorithm) -> int:
    return len(options_row(algorithm.sample_options, 0, False, False, None, 0))


def constant_cells(algorithm: Algorithm) -> int:
    return FIRST_COEFFICIENT + len(algorithm.sample_coefficients)


def options_reader(algorithm: Algorithm) -> Compiled:
    """`read(row)`: the algorithm's named tuple of options."""
    kind = typeof(algorithm.sample_options)

    @emits(kind, types.int64)
    def read(context: Context, builder: Builder, row: Value) -> Value:
        positions = iter(range(LR, option_cells(algorithm)))

        def field(member: Any) -> Value:
            if isinstance(member, types.BaseTuple):
                return context.make_tuple(builder, member, [field(item) for item in member])
            number = builder.load(cell(builder, row, next(positions), F64))
            return context.cast(builder, number, types.float64, member)

        return field(kind)

    return read


def _store(builder: Builder, row: Value, first: int, values: Sequence[Value], in_float64: Value) -> None:
    with builder.if_else(in_float64) as branches:
        for branch, kind in zip(branches, (F64, F32), strict=True):
            with branch:
                for index, value in enumerate(values, first):
                    builder.store(builder.fptrunc(value, kind), cell(builder, row, index, kind))


def row_filler(algorithm: Algorithm) -> Callable[..., None]:
    """A function to compile, whose `factor` multiplies the gradient."""
    read_options, coefficients = options_reader(algorithm), algorithm.coefficients.compilable
    kinds = (typeof(algorithm.sample_options), typeof(Progress(1.0, 1.0, True)))

    @emits(types.void, types.int64, types.UniTuple(types.float64, 4), *kinds)
    def store(context: Context, b: Builder, row: Value, common: Value, chosen: Value, at: Value) -> None:
        returned, result = emit_call(context, b, coefficients, kinds, (chosen, at))
        if not isinstance(returned, types.BaseTuple) or len(returned) != len(algorithm.sample_coefficients):
            raise TypingError(f"coefficients must always return the same tuple of numbers, not {returned}")
        values = [b.extract_value(common, index) for index in range(4)]
        for index, kind in enumerate(returned):
            values.append(context.cast(b, b.extract_value(result, index), kind, types.float64))
        _store(b, row, SCALE, values, b.extract_value(at, Progress._fields.index("in_float64")))

    def fill(
        options: int, constants: int, step: float, optimizer_step: float, in_float64: int, factor: float
    ) -> None:
        row, progress = float64s(options), Progress(step, optimizer_step, in_float64 != 0)
        scale = -factor if row[MAXIMIZE] else factor
        l2 = 0.0 if row[DECOUPLED] else row[WEIGHT_DECAY]
        keep = 1 - row[LR] * row[WEIGHT_DECAY] if row[DECOUPLED] else 1.0
        float64s(constants)[SCALE_IN_FLOAT64] = scale
        int64s(constants)[NOISE_KEY] = key_of_step(row[SEED], step)
        store(constants, (scale, row[CLIP_VALUE], l2, keep), read_options(options), progress)

    fill.__qualname__ = f"fill_{algorithm.coefficients.digest}_{noise_key(identity(algorithm))}"
    return fill


def identity(algorithm: Algorithm) -> tuple[object, ...]:
    """All that the code compiled from an algorithm's coefficients depends on."""
    kinds = [(name, _kind(value)) for name, value in algorithm.sample_options._asdict().items()]
    return algorithm.coefficients.digest, tuple(kinds)


def _kind(value: Any) -> object:
    return len(value) if isinstance(value, tuple) else type(value).__name__
