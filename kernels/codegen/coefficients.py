"""The scalar work of a step, which turns a row of options into the row of constants that the loop reads.

A row is an array of 8-byte words. The same code fills the constants on the CPU and on the GPU.
"""

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numba import typeof, types
from numba.core import cgutils
from numba.core.errors import TypingError

from .. import hyperparams, update
from ..common.checks import Check
from ..common.work import MAX_SUMS, StepInputs
from ..compiler.compiling import Subject
from ..compiler.intrinsics import (
    F32,
    F64,
    Builder,
    Compiled,
    Context,
    Value,
    emit_call,
    emits,
    expanded,
    float64s,
    int64s,
    word,
)
from ..definition import Algorithm, Options, Progress
from ..formats.noise import key_of_step, noise_key

# A row of options holds float64s: the common options, PAUSED, and then the algorithm's own from LR on.
# PAUSED has a bit for each slot whose option is currently off. The rule sees such a slot as absent, and the
# slot keeps its values.
_IN_ROW = hyperparams.offered(hyperparams.ROW)
_CommonOptions: Any = collections.namedtuple("CommonOptions", [option.name for option in _IN_ROW])  # type: ignore[misc]
_COMMON_DEFAULTS = _CommonOptions._make(option.check.as_numbers(option.default) for option in _IN_ROW)
PAUSED = sum(map(np.size, _COMMON_DEFAULTS))
LR = PAUSED + 1
# These index a row of constants. From SCALE on, each word starts with a value of the compute type:
# `update.Constants`, the mask of paused slots, and then the algorithm's own coefficients.
SCALE_IN_FLOAT64, NOISE_KEY, SCALE = range(3)
SHARED = len(update.Constants._fields) + 1  # the words from SCALE up to the algorithm's own coefficients
# Code that Numba inlines passes `StepInputs` as this tuple, which stays in registers.
InputsTuple = cast(Any, collections.namedtuple("InputsTuple", [*StepInputs.__annotations__]))


class Place(NamedTuple):
    """An option's first index in a row of options, and the check that turns its value into numbers."""

    first: int
    check: Check

    def write(self, row: Any, value: Any) -> Any:
        """Write a value's numbers, and return them. Keep them while the row is in use: one may be a key."""
        numbers = self.check.as_numbers(value)
        for index, number in enumerate(numbers if type(numbers) is tuple else (numbers,), self.first):
            row[index] = float(number)
        return numbers


def _starts(sample: Options, first: int) -> dict[str, int]:
    return dict(zip(sample._fields, itertools.accumulate(map(np.size, sample), initial=first), strict=False))


_LR_SCALE = _starts(_COMMON_DEFAULTS, 0)["lr_scale"]


def places(algorithm: Algorithm) -> dict[str, Place]:
    """Return the place of each option that the algorithm has in a row, common or its own."""
    common = _starts(_COMMON_DEFAULTS, 0)
    of_algorithm = _starts(algorithm.sample_options, LR)
    return {option.name: Place(common[option.name], option.check) for option in _IN_ROW} | {
        name: Place(first, algorithm.checks[name]) for name, first in of_algorithm.items()
    }


def default_row(algorithm: Algorithm) -> list[float]:
    row: list[float] = np.hstack((*_COMMON_DEFAULTS, 0.0, *algorithm.sample_options)).tolist()
    return row


def options_in(algorithm: Algorithm, row: Sequence[float]) -> Options:
    """Return the algorithm's own options, from a row."""
    values = list[Any]()
    word = LR
    for default in algorithm.defaults.values():
        if type(default) is tuple:
            values.append(tuple(row[word : (word := word + len(default))]))
        else:
            values.append(row[word] != 0 if type(default) is bool else row[word])
            word += 1
    return algorithm.options_type._make(values)


def option_words(algorithm: Algorithm) -> int:
    return len(default_row(algorithm))


def first_carried(algorithm: Algorithm) -> int:
    """Return the index of the carried values: float64s that end a row of constants, for the next step."""
    return SCALE + SHARED + len(algorithm.sample_coefficients)


def constant_words(algorithm: Algorithm) -> int:
    return first_carried(algorithm) + len(algorithm.carries)


def options_reader(sample: Options, first: int = LR) -> Compiled:
    """Return `read(row)`, which makes a named tuple like `sample` from the words that start at `first`.

    The algorithm's own options get their `lr` multiplied by `lr_scale`.
    """
    kind = typeof(sample)

    @emits(kind, types.int64)
    def read(context: Context, builder: Builder, row: Value) -> Value:
        positions = itertools.count(first)

        def field(member: Any) -> Value:
            if isinstance(member, types.BaseTuple):
                return context.make_tuple(builder, member, [field(item) for item in member])
            number = builder.load(word(builder, row, position := next(positions), F64))
            if position == LR:
                number = builder.fmul(number, builder.load(word(builder, row, _LR_SCALE, F64)))
            return context.cast(builder, number, types.float64, member)

        return field(kind)

    return read


def _store(builder: Builder, row: Value, first: int, values: Sequence[Value], in_float64: Value) -> None:
    with builder.if_else(in_float64) as branches:
        for branch, kind in zip(branches, (F64, F32), strict=True):
            with branch:
                for index, value in enumerate(values, first):
                    builder.store(builder.fptrunc(value, kind), word(builder, row, index, kind))


def _words_reader(count: int, absent: float, first: int = 0) -> Compiled:
    """Return `read(address)`, which loads `count` float64s, or gives `absent` for each if `address` is 0."""
    kind = types.BaseTuple.from_types([types.float64] * count)

    @emits(kind, types.int64)
    def read(context: Context, b: Builder, address: Value) -> Value:
        words = [cgutils.alloca_once_value(b, F64(absent)) for _ in range(count)]
        with b.if_then(cgutils.is_true(b, address)):
            for index, variable in enumerate(words, first):
                b.store(b.load(word(b, address, index, F64)), variable)
        return context.make_tuple(b, kind, [*map(b.load, words)])

    return read


_read_common = options_reader(_COMMON_DEFAULTS, 0)
_constants_for = expanded(update.constants_for)


def row_filler(algorithm: Algorithm) -> Callable[..., None]:
    """Return the function, not yet compiled, that fills a row of constants from a row of options."""
    read_options = options_reader(algorithm.sample_options)
    coefficients = algorithm.coefficients.compilable
    kinds = (typeof(algorithm.sample_options), typeof(algorithm.first_progress))
    carried_places = _carried_places(algorithm)

    first = algorithm.first_progress
    decays = algorithm.decays
    masks = algorithm.masks_decay
    read_carried = _words_reader(len(carried_places), math.nan)
    read_sums = _words_reader(len(first.sums), 0.0)
    read_size = _words_reader(1, 0.0, MAX_SUMS)
    read_totals = _words_reader(len(first.totals), 0.0)
    read_peaks = _words_reader(len(first.peaks), math.nan, len(first.totals))

    @emits(
        types.void,
        types.int64,
        types.NamedUniTuple(types.float64, SHARED - 1, update.Constants),
        types.float64,
        *kinds,
    )
    def store(
        context: Context, b: Builder, row: Value, shared: Value, paused: Value, chosen: Value, at: Value
    ) -> None:
        returned, result = emit_call(context, b, coefficients, kinds, (chosen, at))
        if not isinstance(returned, types.BaseTuple) or len(returned) != len(algorithm.sample_coefficients):
            raise TypingError(f"coefficients must always return the same tuple of numbers, not {returned}")
        values = [*cgutils.unpack_tuple(b, shared), paused]
        for index, kind in enumerate(returned):
            values.append(context.cast(b, b.extract_value(result, index), kind, types.float64))
        _store(b, row, SCALE, values, b.extract_value(at, Progress._fields.index("in_float64")))
        for index, place in enumerate(carried_places, first_carried(algorithm)):
            b.store(values[SHARED + place], word(b, row, index, F64))

    def fill(options: int, constants: int, inputs: StepInputs) -> None:
        common = _read_common(options)
        chosen = read_options(options)
        shared, decay = _constants_for(
            common, chosen.lr, inputs.factor, inputs.norm, inputs.step, decays, masks
        )
        progress = Progress(
            inputs.step,
            inputs.optimizer_step,
            inputs.in_float64 != 0,
            read_carried(inputs.carried if inputs.step > 1 else 0),
            read_sums(inputs.sums),
            read_size(inputs.sums)[0],
            read_totals(inputs.overall),
            read_peaks(inputs.overall),
            decay,
            1 / (1 << inputs.state_bits) if inputs.state_bits else 0.0,
            common.weight_decay != 0,
            1.0 if common.cautious_decay else 0.0,
        )
        float64s(constants)[SCALE_IN_FLOAT64] = shared.scale
        int64s(constants)[NOISE_KEY] = key_of_step(common.seed, inputs.step)
        store(constants, shared, float64s(options)[PAUSED], chosen, progress)

    fill.__qualname__ = f"fill_{algorithm.coefficients.digest}_{noise_key(subject(algorithm).identity)}"
    return fill


def subject(algorithm: Algorithm) -> Subject:
    """Describe everything that the code compiled from an algorithm's coefficients depends on."""
    kinds = tuple((name, _kind(value)) for name, value in algorithm.sample_options._asdict().items())
    progress = str(typeof(algorithm.first_progress))
    decays = (algorithm.decays, algorithm.masks_decay)
    identity = (algorithm.coefficients.digest, kinds, algorithm.carries, decays, progress)
    return Subject(algorithm.name, identity, algorithm.coefficients.cacheable)


def _carried_places(algorithm: Algorithm) -> list[int]:
    return [getattr(algorithm.sample_coefficients, "_fields", ()).index(name) for name in algorithm.carries]


def _kind(value: Any) -> object:
    return len(value) if isinstance(value, tuple) else type(value).__name__
