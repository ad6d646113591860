"""The scalar work of a step: from a row of options to the row of constants that the loop reads.

The same code fills it on the CPU and on the GPU.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numba import typeof, types
from numba.core import cgutils
from numba.core.errors import TypingError

from ..common.tables import MAX_SUMS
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

# A row of options, in float64. The algorithm's own follow from LR on. PAUSED has a bit for each of its slots
# whose option is off for now: the rule sees it as absent, and it keeps its values.
WEIGHT_DECAY, DECOUPLED, MAXIMIZE, CLIP_VALUE, SEED, EMA_DECAY, LOW, HIGH, PAUSED, LR = range(10)
# A row of constants. From SCALE on, each cell starts with a value of the compute type.
SCALE_IN_FLOAT64, NOISE_KEY, SCALE = range(3)
UNBOUNDED = (-math.inf, math.inf)


class Shared(NamedTuple):
    """The constants of every algorithm, from SCALE on. Its own coefficients follow."""

    scale: Any
    clip: Any
    l2: Any
    keep: Any
    ema_gain: Any
    low: Any
    high: Any
    paused: Any


SHARED = len(Shared._fields)


def options_row(
    chosen: Options,
    weight_decay: float = 0.0,
    decoupled: bool = False,
    maximize: bool = False,
    clip_value: float | None = None,
    seed: int = 0,
    ema_decay: float | None = None,
    bounds: tuple[float, float] | None = None,
) -> list[float]:
    row = [weight_decay, decoupled, maximize, clip_value or math.inf, noise_key(seed)]
    row += (1.0 if ema_decay is None else ema_decay, *(bounds or UNBOUNDED), 0.0)
    for value in chosen:
        row += value if type(value) is tuple else (value,)
    return row


def first_cells(algorithm: Algorithm) -> dict[str, int]:
    """Where each of the algorithm's own options starts in a row."""
    sizes = [len(default) if isinstance(default, tuple) else 1 for default in algorithm.defaults.values()]
    return dict(zip(algorithm.defaults, itertools.accumulate(sizes, initial=LR), strict=False))


def options_in(algorithm: Algorithm, row: Sequence[float]) -> Options:
    values, cell = list[Any](), LR
    for default in algorithm.defaults.values():
        if type(default) is tuple:
            values.append(tuple(row[cell : (cell := cell + len(default))]))
        else:
            values.append(row[cell] != 0 if type(default) is bool else row[cell])
            cell += 1
    return algorithm.options_type._make(values)


def option_cells(algorithm: Algorithm) -> int:
    return len(options_row(algorithm.sample_options))


def first_carried(algorithm: Algorithm) -> int:
    """A row of constants ends with those that the tensor's next step will see, in float64."""
    return SCALE + SHARED + len(algorithm.sample_coefficients)


def constant_cells(algorithm: Algorithm) -> int:
    return first_carried(algorithm) + len(algorithm.carries)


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


def _cells_reader(count: int, absent: float, first: int = 0) -> Compiled:
    kind = types.BaseTuple.from_types([types.float64] * count)

    @emits(kind, types.int64)
    def read(context: Context, b: Builder, address: Value) -> Value:
        cells = [cgutils.alloca_once_value(b, F64(absent)) for _ in range(count)]
        with b.if_then(cgutils.is_true(b, address)):
            for index, own in enumerate(cells, first):
                b.store(b.load(cell(b, address, index, F64)), own)
        return context.make_tuple(b, kind, [*map(b.load, cells)])

    return read


def row_filler(algorithm: Algorithm) -> Callable[..., None]:
    """A function to compile, whose `factor` multiplies the gradient. The last three are addresses, or 0."""
    read_options, coefficients = options_reader(algorithm), algorithm.coefficients.compilable
    kinds = (typeof(algorithm.sample_options), typeof(algorithm.first_progress))
    places = _carried_places(algorithm)

    first, decays = algorithm.first_progress, algorithm.decays
    read_carried, read_sums = _cells_reader(len(places), math.nan), _cells_reader(len(first.sums), 0.0)
    read_size, read_totals = _cells_reader(1, 0.0, MAX_SUMS), _cells_reader(len(first.totals), 0.0)
    read_peaks = _cells_reader(len(first.peaks), math.nan, len(first.totals))

    @emits(types.void, types.int64, types.UniTuple(types.float64, SHARED), *kinds)
    def store(context: Context, b: Builder, row: Value, common: Value, chosen: Value, at: Value) -> None:
        returned, result = emit_call(context, b, coefficients, kinds, (chosen, at))
        if not isinstance(returned, types.BaseTuple) or len(returned) != len(algorithm.sample_coefficients):
            raise TypingError(f"coefficients must always return the same tuple of numbers, not {returned}")
        values = [b.extract_value(common, index) for index in range(SHARED)]
        for index, kind in enumerate(returned):
            values.append(context.cast(b, b.extract_value(result, index), kind, types.float64))
        _store(b, row, SCALE, values, b.extract_value(at, Progress._fields.index("in_float64")))
        for index, place in enumerate(places, first_carried(algorithm)):
            b.store(values[SHARED + place], cell(b, row, index, F64))

    def fill(
        options: int,
        constants: int,
        step: float,
        optimizer_step: float,
        in_float64: int,
        factor: float,
        carried: int,
        sums: int,
        overall: int,
    ) -> None:
        row = float64s(options)
        scale = -factor if row[MAXIMIZE] else factor
        l2, decay = (0.0, row[WEIGHT_DECAY]) if row[DECOUPLED] else (row[WEIGHT_DECAY], 0.0)
        keep = 1.0 if decays else 1 - row[LR] * decay
        progress = Progress(
            step,
            optimizer_step,
            in_float64 != 0,
            read_carried(carried if step > 1 else 0),
            read_sums(sums),
            read_size(sums)[0],
            read_totals(overall),
            read_peaks(overall),
            decay,
        )
        float64s(constants)[SCALE_IN_FLOAT64] = scale
        int64s(constants)[NOISE_KEY] = key_of_step(row[SEED], step)
        shared = (scale, row[CLIP_VALUE], l2, keep, 1 - row[EMA_DECAY], row[LOW], row[HIGH], row[PAUSED])
        store(constants, shared, read_options(options), progress)

    fill.__qualname__ = f"fill_{algorithm.coefficients.digest}_{noise_key(identity(algorithm))}"
    return fill


def identity(algorithm: Algorithm) -> tuple[object, ...]:
    """All that the code compiled from an algorithm's coefficients depends on."""
    kinds = [(name, _kind(value)) for name, value in algorithm.sample_options._asdict().items()]
    return (
        algorithm.coefficients.digest,
        tuple(kinds),
        algorithm.carries,
        algorithm.decays,
        str(typeof(algorithm.first_progress)),
    )


def _carried_places(algorithm: Algorithm) -> list[int]:
    return [getattr(algorithm.sample_coefficients, "_fields", ()).index(name) for name in algorithm.carries]


def _kind(value: Any) -> object:
    return len(value) if isinstance(value, tuple) else type(value).__name__
