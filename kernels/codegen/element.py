"""What a step does to one element, for every algorithm and both devices.

Load and widen, scale, clip, decay, apply the rule, bound, round once, average and store. The loops only
decide which elements a thread takes, and how many at a time.
"""

import functools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError

from ..common.dtypes import compute_type
from ..common.tables import FIRST_SLOT, GRAD, PARAM, UPDATE
from . import coefficients, eight_bit
from .definition import Average, Maximum, Unfactored
from .formats import LARGEST, STORAGE, Formats, top_binade
from .intrinsics import (
    F32,
    F64,
    I32,
    I64,
    Builder,
    Compiled,
    Context,
    Value,
    cell,
    emit_call,
    emits,
    higher,
    on_gpu,
    raise_to,
    scalar_loop,
)
from .noise import Noise, Ramp, block_hash, pair, place_in_block, single, spread
from .operands import InBlocks, Operands
from .snapshot import Snapshot
from .sums import Sums, Transformed
from .variant import Variant

_LITERALS = "A literal such as 1 or 0.5 widens float32: pass it in as a coefficient"


class Update:
    """The intrinsics that a loop over one variant calls."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._real = getattr(types, compute_type(variant.param))
        self._count = coefficients.first_carried(variant.algorithm) - coefficients.SCALE
        # float64 gradients are scaled before they are narrowed, so that huge ones can still be clipped.
        self._scale = types.float64 if variant.grad == "float64" else self._real
        self.no_peak = (I64 if self._real == types.float64 else I32)(0)
        self.constants_type = types.Tuple((self._scale, types.int64, types.UniTuple(self._real, self._count)))

    def constants_reader(self) -> Compiled:
        """`read(row, key)`: a row of constants, with the tensor's own noise key mixed in."""

        @emits(self.constants_type, types.int64, types.int64)
        def read(context: Context, b: Builder, row: Value, key: Value) -> Value:
            real = context.get_value_type(self._real)
            values = [b.load(cell(b, row, coefficients.SCALE + k, real)) for k in range(self._count)]
            wide = self._scale == types.float64
            scale = b.load(cell(b, row, coefficients.SCALE_IN_FLOAT64, F64)) if wide else values[0]
            key = b.add(key, b.load(cell(b, row, coefficients.NOISE_KEY, I64)))
            packed = context.make_tuple(b, self.constants_type[2], values)
            return context.make_tuple(b, self.constants_type, (scale, key, packed))

        return read

    def noise_number(self, b: Builder, constants: Value, position: Value) -> Value:
        return b.add(b.extract_value(constants, 1), position)

    def updater(self, lanes: int) -> Compiled:
        """`update(addresses, index, position, constants)`, which returns the constants.

        `position` is the first element's place in its tensor, and a multiple of the lanes.
        """
        addresses = types.UniTuple(types.int64, len(self._variant.dtypes))

        @emits(self.constants_type, addresses, types.int64, types.int64, self.constants_type)
        def update(
            context: Context, b: Builder, where: Value, index: Value, position: Value, fixed: Value
        ) -> Value:
            number = self.noise_number(b, fixed, position)
            block, place = block_hash(b, number), place_in_block(b, number)
            noises = single(b, block, place) if lanes == 1 else []
            for lane in range(0, lanes - 1, 2):
                noises += pair(b, block, b.add(b.add(block, spread(b, place)), spread(b, I32(lane))))
            self.mend(
                context, b, where, index, I64(lanes), self.emit(context, b, where, index, fixed, *noises)
            )
            return fixed

        return update

    def by_value(self, context: Context, b: Builder, values: Sequence[Value], fixed: Value) -> list[Value]:
        """One element's new weight and state, from its weight, gradient and state. None may be 16-bit."""
        (weight, _, *state), _ = self._element(context, b, values, single(b, I32(0), I32(0))[0], fixed)
        slots = dict(zip(self._variant.slots, state, strict=True))
        return [weight, *(slots | self.mended(Formats(context, b), values[GRAD], slots)).values()]

    def run_updater(self) -> Compiled:
        """`update(addresses, count, constants)` for a run of elements that draw no noise."""
        addresses = types.UniTuple(types.int64, len(self._variant.dtypes))

        @emits(types.void, addresses, types.int64, self.constants_type)
        def update(context: Context, b: Builder, where: Value, count: Value, fixed: Value) -> None:
            peak = cgutils.alloca_once_value(b, self.no_peak)
            with cgutils.for_range(b, count) as loop:
                raise_to(b, peak, self.emit(context, b, where, loop.index, fixed, *single(b, I32(0), I32(0))))
            self.mend(context, b, where, I64(0), count, b.load(peak))

        return update

    def emit(
        self, context: Context, b: Builder, addresses: Value, index: Value, fixed: Value, *noises: Noise
    ) -> Value:
        """Update one element for each of `noises`, from `index` on. Returns the state's greatest size."""
        operands = Operands(b, self._variant.dtypes, addresses, index, len(noises))
        columns, peak = self.results(context, b, operands, fixed, *noises)
        self.store(operands, columns)
        return peak

    def results(
        self, context: Context, b: Builder, operands: Operands, fixed: Value, *noises: Noise
    ) -> tuple[list[Sequence[Value]], Value]:
        """Each operand's new lanes, and the state's greatest size. 8-bit state has yet to be cut."""
        loaded = [operands.load(operand) for operand in range(len(self._variant.dtypes))]
        lanes = zip(zip(*loaded, strict=True), noises, strict=True)
        results, peaks = zip(*(self._element(context, b, *lane, fixed) for lane in lanes), strict=True)
        return [*zip(*results, strict=True)], functools.reduce(partial(higher, b), peaks)

    def store(self, operands: Operands, columns: Sequence[Sequence[Value]]) -> None:
        """All but 8-bit state, which needs its whole block."""
        for operand, values in enumerate(columns):
            if self._variant.written(UPDATE)[operand] and operand not in self._variant.eight_bit_operands:
                operands.store(operand, values)

    def may_have_overflowed(self, b: Builder, peak: Value) -> Value:
        return b.icmp_signed(">=", peak, peak.type(top_binade(self._variant.state, peak.type.width)))

    def mend(
        self, context: Context, b: Builder, addresses: Value, first: Value, count: Value, peak: Value
    ) -> None:
        """Replace any infinity that a finite gradient left in the state by the largest number.

        The loops only note the greatest size, which is far cheaper than limiting each value.
        """
        variant, formats = self._variant, Formats(context, b)
        if not variant.narrow_slots or variant.is_exact:
            return
        with b.if_then(self.may_have_overflowed(b, peak), likely=False), scalar_loop(b, count) as turn:
            operands = Operands(b, variant.dtypes, addresses, b.add(first, turn), 1)
            grad, *state = (
                formats.widen(operands.load(place)[0], variant.dtypes[place])
                for place in range(GRAD, FIRST_SLOT + len(variant.slots))
            )
            for name, value in self.mended(
                formats, grad, dict(zip(variant.slots, state, strict=True))
            ).items():
                operands.store(FIRST_SLOT + variant.slots.index(name), [formats.narrow(value, variant.state)])

    def mended(self, formats: Formats, grad: Value, state: dict[str, Value]) -> dict[str, Value]:
        variant, b = self._variant, formats.b
        largest = min(LARGEST[variant.state], LARGEST[str(self._real)])
        slots = {name: state[name] for name in variant.narrow_slots}
        is_finite = b.fcmp_ordered("==", b.fsub(grad, grad), grad.type(0))
        cut = [b.fcmp_ordered(">", slots[name], slots[name].type(largest)) for name in variant.squared]
        is_cut, mended = functools.reduce(b.or_, cut, ir.IntType(1)(0)), {}
        for name, value in slots.items():
            # Beside a square that has been cut short, a moment that has not would give a huge step.
            lower = largest if name in variant.squared else 2.0 ** (math.frexp(largest)[1] // 2)
            limit = b.select(is_cut, value.type(lower), value.type(largest))
            mended[name] = b.select(is_finite, formats.limit(value, limit), value)
        return mended

    def weight(self, formats: Formats, stored: Value, residual: Value | None) -> Value:
        dtype = self._variant.param
        return formats.widen(stored, dtype) if residual is None else formats.join(stored, residual, dtype)

    def gradient(self, formats: Formats, stored: Value, param: Value, fixed: Value) -> Value:
        """As the rule sees it."""
        variant, b = self._variant, formats.b
        scale, shared = b.extract_value(fixed, 0), self._shared(b, fixed)
        grad = formats.convert(formats.widen(stored, variant.grad), scale.type)
        if variant.keeps_param or not variant.is_exact:  # Even a product with 1 changes some bits.
            grad = b.fmul(grad, scale)
        grad = formats.convert(grad, shared.scale.type)
        if variant.clips:
            grad = formats.limit(grad, shared.clip)
        return b.fadd(grad, b.fmul(shared.l2, param)) if variant.l2 else grad

    def own_coefficients(self, context: Context, b: Builder, fixed: Value) -> tuple[Any, Value]:
        """With their type."""
        own = [b.extract_value(fixed, [2, k]) for k in range(coefficients.SHARED, self._count)]
        sample = self._variant.algorithm.sample_coefficients
        kind = types.BaseTuple.from_types([self._real] * len(own), type(sample))
        return kind, context.make_tuple(b, kind, own)

    def terms(
        self,
        context: Context,
        b: Builder,
        addresses: Value,
        index: Value,
        fixed: Value,
        lanes: int,
        blocks: InBlocks,
    ) -> list[list[Value]]:
        """What each of `lanes` elements adds to the sums, in float64."""
        variant, formats, algorithm = self._variant, Formats(context, b), self._variant.algorithm
        operands, found, sums = (
            Operands(b, variant.dtypes, addresses, index, lanes, blocks),
            [],
            cast(Sums, algorithm.sums),
        )
        for stored in zip(*map(operands.load, range(len(variant.dtypes))), strict=True):
            returned, result = self._call(
                context, b, algorithm.function_of("terms"), *self._inputs(formats, stored, fixed), fixed
            )
            if returned != types.UniTuple(self._real, sums.count):
                raise TypingError(
                    f"its terms must be a tuple of {sums.count} {self._real}, not {returned}. {_LITERALS}"
                )
            found.append([b.extract_value(result, k) for k in range(sums.count)])
        if isinstance(sums, Transformed):
            operands.store(len(variant.dtypes) - 1, [own[0] for own in found])
        wide = [[formats.convert(term, F64) for term in own] for own in found]
        return [[b.fmul(term, term) if sums.squared else term for term in own] for own in wide]

    def _shared(self, b: Builder, fixed: Value) -> coefficients.Shared:
        return coefficients.Shared(*(b.extract_value(fixed, [2, k]) for k in range(coefficients.SHARED)))

    def _inputs(
        self, formats: Formats, stored: Sequence[Value], fixed: Value
    ) -> tuple[Value, Value, list[Value]]:
        """The weight, the gradient and the state."""
        variant, b = self._variant, formats.b
        residual = stored[-1 - variant.has_derived] if variant.compensated else None
        param = self.weight(formats, stored[PARAM], residual)
        real, is_paused = param.type, self._paused(b, self._shared(b, fixed).paused)
        state = {
            name: real(math.nan if isinstance(slot, Maximum | Unfactored) else 0)
            for name, slot in variant.algorithm.slots.items()
        }
        for name, value in zip(variant.slots, stored[FIRST_SLOT:], strict=False):
            value = formats.convert(formats.widen(value, variant.dtype_of(name)), real)
            state[name] = b.select(is_paused[name], state[name], value)
        derived = [stored[-1] if variant.has_derived else real(0)] * variant.algorithm.derives
        return param, self.gradient(formats, stored[GRAD], param, fixed), [*state.values(), *derived]

    def _element(
        self, context: Context, b: Builder, stored: Sequence[Value], noise: Noise, fixed: Value
    ) -> tuple[list[Value], Value]:
        """What to store in each operand, given what was there; and the greatest size in the state."""
        variant, shared = self._variant, self._shared(b, fixed)
        formats = Formats(context, b, only_bfloat16=set(variant.dtypes) == {"bfloat16"})
        is_paused, before = (
            self._paused(b, shared.paused),
            dict(zip(variant.slots, stored[FIRST_SLOT:], strict=False)),
        )
        param, grad, values = self._inputs(formats, stored, fixed)
        real, param = param.type, param if variant.is_exact else b.fmul(param, shared.keep)

        param, state = self._apply_rule(context, b, param, grad, values, fixed)

        if variant.bounded:  # By numbers that the weight can hold, which no rounding then crosses.
            ends = (formats.narrow(end, variant.param) for end in (shared.low, shared.high))
            param = formats.clamp(param, *(formats.widen(end, variant.param) for end in ends))
        if variant.compensated:
            weight, *residual = formats.split(param, variant.param)
        else:
            draw = next(noise) if variant.rounding == "stochastic" else None
            weight = formats.narrow(param, variant.param, draw, may_be_past_range=True)
            param, residual = formats.widen(weight, variant.param), []
        for name in variant.slots:
            if isinstance(variant.algorithm.slots[name], Average):
                moved = b.fadd(before[name], b.fmul(state[name], b.fsub(param, before[name])))
                # Not a test of the gain alone, or the slot is only written, which CPUs foresee less well.
                is_whole = b.and_(
                    b.fcmp_ordered("==", state[name], real(1)), b.fcmp_unordered("!=", moved, param)
                )
                state[name] = b.select(is_whole, param, moved)
        slots, peak = self._state_to_store(formats, state, grad, noise)
        slots = [
            b.select(is_paused[name], before[name], new) for name, new in zip(before, slots, strict=True)
        ]
        if variant.ema:
            # Not `d * ema + (1 - d) * weight`, whose two factors do not add up to 1 once they are rounded.
            mean = stored[FIRST_SLOT + len(slots)]
            mean = b.fadd(mean, b.fmul(shared.ema_gain, b.fsub(param, mean)))
            slots.append(b.select(formats.is_subnormal(formats.size(mean), str(self._real)), real(0), mean))
        return [weight, STORAGE[variant.grad](0), *slots, *residual], peak

    def _paused(self, b: Builder, bits: Value) -> dict[str, Value]:
        word = b.fptosi(bits, I32)
        return {
            name: cgutils.is_true(b, b.and_(word, I32(bool(slot.when) << number)))
            for number, (name, slot) in enumerate(self._variant.algorithm.slots.items())
        }

    def _state_to_store(
        self, formats: Formats, state: dict[str, Value], grad: Value, noise: Noise
    ) -> tuple[list[Value], Value]:
        variant, b, real = self._variant, formats.b, grad.type
        if variant.is_exact:
            return [formats.narrow(state[name], variant.state) for name in variant.slots], self.no_peak
        narrow = variant.narrow_slots
        if variant.eight_bit_operands:
            singles = {name: formats.convert(state[name], F32) for name in narrow}
            if on_gpu(b):  # The CPU looks for an overflow afterwards, in the whole block.
                singles = self.mended(formats, grad, singles)
            ramp = cast(Ramp, noise)
            shaken = {name: eight_bit.shaken(b, value, ramp.word()) for name, value in singles.items()}
            return [(state | shaken)[name] for name in variant.slots], self.no_peak
        sizes = {name: formats.size(state[name], name in variant.squared) for name in narrow}
        is_small = {name: formats.is_subnormal(sizes[name], variant.state) for name in narrow}
        # A square is flushed only with what it divides: the other slots, or else the gradient.
        others = [is_small[name] for name in narrow if name not in variant.squared]
        is_idle = functools.reduce(b.and_, others) if others else b.fcmp_ordered("==", grad, real(0))
        slots = []
        for name in variant.slots:
            if name not in narrow:
                slots.append(state[name])
                continue
            vanishes = b.and_(is_small[name], is_idle) if name in variant.squared else is_small[name]
            value = b.select(vanishes, real(0), state[name])
            slots.append(
                formats.narrow(value, variant.state, None if variant.rounding == "nearest" else next(noise))
            )
        # With one range for all, a square overflows before the moments of the same gradient do.
        watched = narrow if variant.state == "float16" else variant.squared or narrow
        peak = functools.reduce(partial(higher, b), [sizes[name] for name in watched], self.no_peak)
        return slots, peak

    def _call(
        self,
        context: Context,
        b: Builder,
        function: Snapshot,
        param: Value,
        grad: Value,
        state: list[Value],
        fixed: Value,
    ) -> tuple[Any, Value]:
        real, (own_type, own) = self._real, self.own_coefficients(context, b, fixed)
        state_type = types.BaseTuple.from_types([real] * len(state))
        given = (param, grad, context.make_tuple(b, state_type, state), own)
        return emit_call(context, b, function.compilable, (real, real, state_type, own_type), given)

    def _apply_rule(
        self, context: Context, b: Builder, param: Value, grad: Value, state: list[Value], fixed: Value
    ) -> tuple[Value, dict[str, Value]]:
        algorithm, real = self._variant.algorithm, self._real
        returned, result = self._call(context, b, algorithm.rule, param, grad, state, fixed)
        if returned != types.Tuple((real, types.BaseTuple.from_types([real] * len(state)))):
            raise TypingError(
                f"its rule must return (param, state) with {len(state)} state values, all {real}, "
                f"not {returned}. {_LITERALS}"
            )
        slots = {name: b.extract_value(result, [1, index]) for index, name in enumerate(algorithm.slots)}
        return b.extract_value(result, 0), slots
