"""The loads and stores around `update.py`, as LLVM IR for both devices.

Each element is loaded and widened, goes through the update, and is rounded once and stored. The loops only
decide which elements a thread takes, and how many at a time (the `lanes`).

Throughout, `fixed` is the tuple that `Update.constants_reader` reads. A `peak` is the greatest magnitude in
the new state, which tells `StateStores` whether any of it may have overflowed.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

from numba import typeof, types
from numba.core import cgutils
from numba.core.errors import TypingError

from .. import update as plain
from ..common.work import FIRST_SLOT, GRAD, PARAM, UPDATE
from ..compiler.intrinsics import (
    F64,
    I32,
    I64,
    Builder,
    Compiled,
    Context,
    Value,
    emit_call,
    emits,
    higher,
    resolve_call,
    word,
)
from ..formats.dtypes import compute_type
from ..formats.floats import ROUNDING, STORAGE, Formats, rounding_value
from ..formats.noise import Noise, block_hash, pair, place_in_block, single, spread
from ..hyperparams import HIGH, LOW, LR_SCALE, Flags
from ..slots import Maximum, Unfactored
from ..sums import Sums, Transformed
from . import coefficients
from .operands import InBlocks, Operands
from .state_stores import StateStores
from .variant import Variant

_FLAGS = typeof(Flags())
_LITERALS = "A literal such as 1 or 0.5 widens float32: pass it in as a coefficient"


class Update:
    """The intrinsics that a loop over one variant calls."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._real = getattr(types, compute_type(variant.param))
        self._count = coefficients.first_carried(variant.algorithm) - coefficients.SCALE
        # float64 gradients are scaled before they are narrowed, so that huge ones can still be clipped.
        self._scale = types.float64 if variant.grad == "float64" else self._real
        state_count = len(variant.algorithm.slots) + variant.algorithm.derives
        self._state_type = types.BaseTuple.from_types([self._real] * state_count)
        self.stores = StateStores(variant)
        self.constants_type = types.Tuple((self._scale, types.int64, types.UniTuple(self._real, self._count)))

    def constants_reader(self) -> Compiled:
        """Return `read(row, key)`, which loads a row of constants and mixes in the tensor's noise key."""

        @emits(self.constants_type, types.int64, types.int64)
        def read(context: Context, b: Builder, row: Value, key: Value) -> Value:
            real = context.get_value_type(self._real)
            values = [b.load(word(b, row, coefficients.SCALE + k, real)) for k in range(self._count)]
            wide = self._scale == types.float64
            scale = b.load(word(b, row, coefficients.SCALE_IN_FLOAT64, F64)) if wide else values[0]
            key = b.add(key, b.load(word(b, row, coefficients.NOISE_KEY, I64)))
            packed = context.make_tuple(b, self.constants_type[2], values)
            return context.make_tuple(b, self.constants_type, (scale, key, packed))

        return read

    def noise_number(self, b: Builder, constants: Value, position: Value) -> Value:
        return b.add(b.extract_value(constants, 1), position)

    def updater(self, lanes: int) -> Compiled:
        """Return `update(addresses, index, position, constants)`, which updates `lanes` elements.

        `position` is the first element's position in its tensor, and is a multiple of `lanes`. `update`
        returns the constants unchanged.
        """
        addresses = types.UniTuple(types.int64, len(self._variant.dtypes))

        @emits(self.constants_type, addresses, types.int64, types.int64, self.constants_type)
        def update(
            context: Context, b: Builder, where: Value, index: Value, position: Value, fixed: Value
        ) -> Value:
            number = self.noise_number(b, fixed, position)
            block = block_hash(b, number)
            place = place_in_block(b, number)
            noises = single(b, block, place) if lanes == 1 else []
            for lane in range(0, lanes - 1, 2):
                noises += pair(b, block, b.add(b.add(block, spread(b, place)), spread(b, I32(lane))))
            self.stores.saturate(
                context, b, where, index, I64(lanes), self.emit(context, b, where, index, fixed, *noises)
            )
            return fixed

        return update

    def by_value(
        self, context: Context, b: Builder, values: Sequence[Value], position: Value, fixed: Value
    ) -> list[Value]:
        """Return one element's new weight and state.

        `values` holds its weight, gradient and state. The state may not be in a 16-bit format.
        """
        number = self.noise_number(b, fixed, position)
        (noise,) = single(b, block_hash(b, number), place_in_block(b, number))
        (weight, _, *state), _ = self._element(context, b, values, noise, fixed)
        slots = dict(zip(self._variant.slots, state, strict=True))
        grad = (formats := Formats(context, b)).widen(values[GRAD], self._variant.grad)
        return [weight, *(slots | self.stores.saturated(formats, grad, slots, watches_squares=True)).values()]

    def emit(
        self, context: Context, b: Builder, addresses: Value, index: Value, fixed: Value, *noises: Noise
    ) -> Value:
        """Update one element for each of `noises`, from `index` on, and return the peak."""
        operands = Operands(b, self._variant.dtypes, addresses, index, len(noises))
        columns, peak = self.results(context, b, operands.load_all(), fixed, *noises)
        is_chosen = operands.is_chosen()
        self.store(operands, columns)
        return peak if is_chosen is None else b.select(is_chosen, peak, self.stores.no_peak)

    def results(
        self, context: Context, b: Builder, loaded: Sequence[Sequence[Value]], fixed: Value, *noises: Noise
    ) -> tuple[list[Sequence[Value]], Value]:
        """Return each operand's new lanes, and the peak. 8-bit state is dithered but not yet truncated."""
        lanes = zip(zip(*loaded, strict=True), noises, strict=True)
        results, peaks = zip(*(self._element(context, b, *lane, fixed) for lane in lanes), strict=True)
        return [*zip(*results, strict=True)], functools.reduce(partial(higher, b), peaks)

    def store(self, operands: Operands, columns: Sequence[Sequence[Value]]) -> None:
        """Store each operand that the update writes, except 8-bit state, which needs its whole block."""
        written = self._variant.written(UPDATE)
        with operands.where_chosen():
            for operand, values in enumerate(columns):
                if written[operand] and operand not in self._variant.quantized_operands:
                    operands.store(operand, values)

    def weight(self, formats: Formats, stored: Value, residual: Value | None) -> Value:
        dtype = self._variant.param
        return formats.widen(stored, dtype) if residual is None else formats.join(stored, residual, dtype)

    def gradient(self, context: Context, b: Builder, stored: Value, param: Value, fixed: Value) -> Value:
        """Return the gradient as the rule will see it, for the passes that come before the update."""
        (kind, constants) = self._constants(context, b, fixed)
        scales = self._variant.algorithm.scales_gradient
        given = (self._widened_gradient(context, b, stored), param, constants, self._flags(context, b))
        kinds = (self._scale, self._real, kind, _FLAGS, types.boolean)
        return emit_call(context, b, plain.effective_gradient, kinds, (*given, cgutils.bool_t(scales)))[1]

    def own_coefficients(
        self, context: Context, b: Builder, fixed: Value, lr_scale: Value | None = None
    ) -> tuple[Any, Value]:
        """Return the Numba type and the value of the algorithm's coefficient tuple.

        An element's `lr_scale` goes into the rates, so the step is scaled before it meets the weight.
        """
        rule_coefficients = [b.extract_value(fixed, [2, k]) for k in range(coefficients.SHARED, self._count)]
        sample: Any = self._variant.algorithm.sample_coefficients
        if lr_scale is not None:
            for place in map(sample._fields.index, self._variant.algorithm.rates):
                rule_coefficients[place] = b.fmul(rule_coefficients[place], lr_scale)
        kind = types.BaseTuple.from_types([self._real] * len(rule_coefficients), type(sample))
        return kind, context.make_tuple(b, kind, rule_coefficients)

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
        """Return what each of `lanes` elements adds to the sums, in float64.

        If the sums are `Transformed`, also store each element's first term in the derived buffer.
        """
        variant = self._variant
        formats = Formats(context, b)
        algorithm = self._variant.algorithm
        operands = Operands(b, variant.dtypes, addresses, index, lanes, blocks)
        found = []
        sums = cast(Sums, algorithm.sums)
        terms = algorithm.function_of("terms").compilable
        (coefficients_type, rule_coefficients) = self.own_coefficients(context, b, fixed)
        for stored in zip(*operands.load_all(), strict=True):
            param, state = self._inputs(formats, stored, fixed)
            grad = self.gradient(context, b, stored[GRAD], param, fixed)
            given = (param, grad, context.make_tuple(b, self._state_type, state), rule_coefficients)
            returned, result = emit_call(
                context, b, terms, (self._real, self._real, self._state_type, coefficients_type), given
            )
            if returned != types.UniTuple(self._real, sums.count):
                raise TypingError(
                    f"its terms must be a tuple of {sums.count} {self._real}, not {returned}. {_LITERALS}"
                )
            found.append([b.extract_value(result, k) for k in range(sums.count)])
        if isinstance(sums, Transformed):
            operands.store(len(variant.dtypes) - 1, [lane[0] for lane in found])
        wide = [[formats.convert(term, F64) for term in lane] for lane in found]
        return [[b.fmul(term, term) if sums.squared else term for term in lane] for lane in wide]

    def _flags(self, context: Context, b: Builder) -> Value:
        return context.make_tuple(b, _FLAGS, [*map(cgutils.bool_t, self._variant.flags)])

    def _widened_gradient(self, context: Context, b: Builder, stored: Value) -> Value:
        formats = Formats(context, b)
        return formats.convert(formats.widen(stored, self._variant.grad), context.get_value_type(self._scale))

    def _arrays(self, formats: Formats, stored: Sequence[Value]) -> dict[str, Value]:
        """Return this element's value of each option that is an array, in the compute type."""
        variant = self._variant
        real = STORAGE[compute_type(variant.param)]
        return {
            name: formats.as_real(value, dtype, real)
            for (name, dtype), value in zip(variant.arrays, stored[variant.first_array :], strict=False)
        }

    def _constants(
        self, context: Context, b: Builder, fixed: Value, arrays: Mapping[str, Value] = {}
    ) -> tuple[Any, Value]:
        """Return the Numba type and the value of `update.Constants`."""
        formats = Formats(context, b)
        dtype = self._variant.param
        count = len(plain.Constants._fields)
        c = plain.Constants(*(b.extract_value(fixed, [2, k]) for k in range(count)))
        # Round the bounds to the weight's dtype, so that rounding a clamped weight cannot cross them.
        ends = (arrays.get(LOW, c.low), arrays.get(HIGH, c.high))
        low, high = (formats.widen(formats.narrow(end, dtype), dtype) for end in ends)
        c = c._replace(scale=b.extract_value(fixed, 0), low=low, high=high)
        kind = types.BaseTuple.from_types([self._scale, *[self._real] * (count - 1)], plain.Constants)
        if LR_SCALE in arrays:
            given = (context.make_tuple(b, kind, c), arrays[LR_SCALE])
            _, scaled = emit_call(context, b, plain.scaled_decay, (kind, self._real), given)
            c = c._replace(keep=b.extract_value(scaled, 0), caution=b.extract_value(scaled, 1))
        return kind, context.make_tuple(b, kind, c)

    def _inputs(self, formats: Formats, stored: Sequence[Value], fixed: Value) -> tuple[Value, list[Value]]:
        """Return the weight and the state, widened to the compute type."""
        variant = self._variant
        b = formats.b
        residual = stored[variant.first_array - 1] if variant.compensated else None
        param = self.weight(formats, stored[PARAM], residual)
        real = param.type
        is_paused = self._paused(b, fixed)
        state = {
            name: real(math.nan if isinstance(slot, Maximum | Unfactored) else 0)
            for name, slot in variant.algorithm.slots.items()
        }
        for name, value in zip(variant.slots, stored[FIRST_SLOT:], strict=False):
            value = formats.convert(formats.widen(value, variant.dtype_of(name)), real)
            state[name] = b.select(is_paused[name], state[name], value)
        if variant.algorithm.derives:
            return param, [*state.values(), stored[-1] if variant.has_derived else real(0)]
        return param, [*state.values()]

    def _element(
        self, context: Context, b: Builder, stored: Sequence[Value], noise: Noise, fixed: Value
    ) -> tuple[list[Value], Value]:
        """Return what to store in each operand, given what was there, and the peak."""
        variant = self._variant
        formats = Formats(context, b, only_bfloat16=set(variant.dtypes) == {"bfloat16"})
        draw = next(noise) if variant.rounding == "stochastic" else None
        param, grad, state, ema = self._update(context, formats, stored, draw, fixed)

        if variant.compensated:
            weight, *residual = formats.split(param, variant.param)
        else:
            weight = formats.narrow(param, variant.param, draw, may_be_past_range=True)
            residual = []
        slots, peak = self.stores.rounded(formats, state, grad, noise)
        is_paused = self._paused(b, fixed)
        slots = [
            b.select(is_paused[name], old, new)
            for name, old, new in zip(variant.slots, stored[FIRST_SLOT:], slots, strict=False)
        ]
        if variant.flags.ema:
            slots.append(b.select(formats.is_subnormal(formats.size(ema), str(self._real)), ema.type(0), ema))
        return [weight, STORAGE[variant.grad](0), *slots, *residual], peak

    def _update(
        self, context: Context, formats: Formats, stored: Sequence[Value], draw: Value | None, fixed: Value
    ) -> tuple[Value, Value, dict[str, Value], Value]:
        """Call `update.py`. Return the weight, the gradient that the rule saw, the slots and the average."""
        variant = self._variant
        b = formats.b
        real = self._real
        state_type = self._state_type
        (param, state) = self._inputs(formats, stored, fixed)
        arrays = self._arrays(formats, stored)
        coefficients_type, rule_coefficients = self.own_coefficients(context, b, fixed, arrays.get(LR_SCALE))
        arguments = (
            (real, param),
            (self._scale, self._widened_gradient(context, b, stored[GRAD])),
            (state_type, context.make_tuple(b, state_type, state)),
            (real, stored[FIRST_SLOT + len(variant.slots)] if variant.flags.ema else param),
            self._constants(context, b, fixed, arrays),
            (coefficients_type, rule_coefficients),
            (_FLAGS, self._flags(context, b)),
            (ROUNDING, rounding_value(context, b, variant.param, variant.rounding, draw)),
        )
        update = plain.element_update(variant.algorithm, variant.flags.cautious, variant.flags.ema)
        (kinds, values) = zip(*arguments, strict=True)
        try:
            returned, result = emit_call(context, b, update, kinds, values)
        except TypingError:
            self._check_rule(context, coefficients_type)
            raise
        if returned != types.BaseTuple.from_types((real, real, state_type, real)):
            self._check_rule(context, coefficients_type)
        param, grad, slots, ema = cgutils.unpack_tuple(b, result, 4)
        return (
            param,
            grad,
            {name: b.extract_value(slots, k) for k, name in enumerate(variant.algorithm.slots)},
            ema,
        )

    def _check_rule(self, context: Context, coefficients_type: Any) -> None:
        """Raise a readable error if the user's rule returns the wrong types."""
        real = self._real
        state_type = self._state_type
        rule = self._variant.algorithm.rule.compilable
        returned = resolve_call(context, rule, (real, real, state_type, coefficients_type))[1].return_type
        if returned != types.Tuple((real, state_type)):
            raise TypingError(
                f"its rule must return (param, state) with {len(state_type)} state values, all {real}, "
                f"not {returned}. {_LITERALS}"
            )

    def _paused(self, b: Builder, fixed: Value) -> dict[str, Value]:
        word = b.fptosi(b.extract_value(fixed, [2, coefficients.SHARED - 1]), I32)
        return {
            name: cgutils.is_true(b, b.and_(word, I32(bool(slot.when) << number)))
            for number, (name, slot) in enumerate(self._variant.algorithm.slots.items())
        }
