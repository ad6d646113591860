"""How new state is stored: it is rounded, flushed to 0 when subnormal, and saturated when it overflows."""

import functools
import math
from functools import partial
from typing import cast

from llvmlite import ir
from numba.core import cgutils

from ..common.work import FIRST_SLOT, GRAD
from ..compiler.intrinsics import F32, I32, I64, Builder, Context, Value, higher, on_gpu, scalar_loop
from ..formats.blockwise import format_of
from ..formats.dtypes import compute_type
from ..formats.floats import LARGEST, Formats, top_binade
from ..formats.noise import Noise, Ramp
from .operands import Operands
from .variant import Variant

_LEAST_FLOAT16 = 2.0**-24


class StateStores:
    """Emits the rounding and saturation of one variant's state.

    A loop tracks a `peak`, the greatest magnitude that it has stored, to know whether any value overflowed.
    """

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._real = compute_type(variant.param)
        self.no_peak = (I64 if self._real == "float64" else I32)(0)

    def rounded(
        self, formats: Formats, state: dict[str, Value], grad: Value, noise: Noise
    ) -> tuple[list[Value], Value]:
        """Return the value to store in each slot, and their peak. 8-bit state is only dithered."""
        variant = self._variant
        b = formats.b
        real = grad.type
        if variant.algorithm.is_exact:
            return [formats.narrow(state[name], variant.state) for name in variant.slots], self.no_peak
        narrow = variant.narrow_slots
        if narrow and (codec := format_of(variant.state)):
            singles = {name: formats.convert(state[name], F32) for name in narrow}
            if on_gpu(b):  # The CPU looks for an overflow afterwards, in the whole block.
                singles = self._ready_to_dither(formats, grad, singles)
            ramp = cast(Ramp, noise)
            dithered = {name: codec.dither(b, value, ramp.word()) for name, value in singles.items()}
            return [(state | dithered)[name] for name in variant.slots], self.no_peak
        sizes = {name: formats.size(state[name], name in variant.squared) for name in narrow}
        is_small = {name: formats.is_subnormal(sizes[name], variant.state) for name in narrow}
        # A second moment is a divisor, so it is flushed only if its numerator is 0 too. The numerator is
        # the other slots, or the gradient if there are none.
        others = [is_small[name] for name in narrow if name not in variant.squared]
        is_idle = functools.reduce(b.and_, others) if others else b.fcmp_ordered("==", grad, real(0))
        slots = []
        for name in variant.slots:
            if name not in narrow:
                slots.append(state[name])
                continue
            vanishes = b.and_(is_small[name], is_idle) if name in variant.squared else is_small[name]
            value = b.select(vanishes, real(0), state[name])
            if name in variant.floored:
                least = b.select(b.fcmp_ordered(">", value, real(0)), real(_LEAST_FLOAT16), value)
                value = b.select(b.fcmp_ordered("<", value, least), least, value)
            slots.append(
                formats.narrow(value, variant.state, None if variant.rounding == "nearest" else next(noise))
            )
        # Except in float16, watching the squares is enough: they overflow before the other moments do.
        watched = narrow if variant.state == "float16" else variant.squared or narrow
        peak = functools.reduce(partial(higher, b), [sizes[name] for name in watched], self.no_peak)
        return slots, peak

    def _ready_to_dither(self, formats: Formats, grad: Value, state: dict[str, Value]) -> dict[str, Value]:
        """Return float32 state, saturated. Few elements need that, so a branch costs less than the limits."""
        b = formats.b
        largest = F32(LARGEST[self._variant.state])
        beyond = [b.fcmp_unordered(">", formats.magnitude(value), largest) for value in state.values()]
        results = {name: cgutils.alloca_once_value(b, value) for name, value in state.items()}
        with b.if_then(functools.reduce(b.or_, beyond), likely=False):
            for name, value in self.saturated(formats, grad, state).items():
                # A GPU's NaN has every bit set, and the dither's carry would turn it into 0.
                b.store(b.select(formats.is_nan(value), F32(math.nan), value), results[name])
        return {name: b.load(result) for name, result in results.items()}

    def _may_have_overflowed(self, b: Builder, peak: Value) -> Value:
        return b.icmp_signed(">=", peak, peak.type(top_binade(self._variant.state, peak.type.width)))

    def saturate(
        self, context: Context, b: Builder, addresses: Value, first: Value, count: Value, peak: Value
    ) -> None:
        """Replace any infinity that a finite gradient left in the state by the largest number.

        The loops only track the peak, which is far cheaper than limiting each value.
        """
        variant = self._variant
        formats = Formats(context, b)
        if not variant.narrow_slots or variant.algorithm.is_exact:
            return
        with b.if_then(self._may_have_overflowed(b, peak), likely=False), scalar_loop(b, count) as iteration:
            operands = Operands(b, variant.dtypes, addresses, b.add(first, iteration), 1)
            grad, *state = (
                formats.widen(operands.load(place)[0], variant.dtypes[place])
                for place in range(GRAD, FIRST_SLOT + len(variant.slots))
            )
            saturated = self.saturated(formats, grad, dict(zip(variant.slots, state, strict=True)))
            with operands.where_chosen():
                for name, value in saturated.items():
                    place = FIRST_SLOT + variant.slots.index(name)
                    operands.store(place, [formats.narrow(value, variant.state)])

    def saturated(
        self, formats: Formats, grad: Value, state: dict[str, Value], watches_squares: bool = False
    ) -> dict[str, Value]:
        """Return the narrow slots, limited to the finite range of their dtype if `grad` is finite.

        `watches_squares` is for code that has no peak to test first. Like the peak, it ignores the other
        slots until a square has overflowed, which halves the instructions.
        """
        variant = self._variant
        b = formats.b
        largest = min(LARGEST[variant.state], LARGEST[self._real])
        slots = {name: state[name] for name in variant.narrow_slots}
        is_finite = b.fcmp_ordered("==", b.fsub(grad, grad), grad.type(0))
        cut = {name: b.fcmp_ordered(">", slots[name], slots[name].type(largest)) for name in variant.squared}
        is_saturated = functools.reduce(b.or_, cut.values(), ir.IntType(1)(0))
        saturated = {}
        for name, value in slots.items():
            # If v saturates but m does not, m / sqrt(v) explodes, so limit m to about sqrt(largest).
            lower = value.type(largest if name in cut else 2.0 ** (math.frexp(largest)[1] // 2))
            if watches_squares and cut:
                limited = lower if name in cut else formats.limit(value, lower)
                saturated[name] = b.select(b.and_(is_finite, cut.get(name, is_saturated)), limited, value)
            else:
                limit = b.select(is_saturated, lower, value.type(largest))
                saturated[name] = b.select(is_finite, formats.limit(value, limit), value)
        return saturated
