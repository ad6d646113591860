"""What a step does to one element, for every algorithm and both devices.

Load and widen, scale, clip, decay, apply the rule, bound, round once, average and store. The loops only
decide which elements a thread takes, and how many at a time.
"""

import functools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError

from ..common.dtypes import HALVES, ITEMSIZE, RESIDUAL, compute_type
from ..common.tables import ALWAYS, FIRST_SLOT, GRAD, IF_MAGNIFIED, NEVER, PARAM, SURVEY, UPDATE
from . import coefficients
from .definition import Algorithm, Average, Exact, Margin, Maximum, Tally, Unfactored
from .formats import LARGEST, STORAGE, Formats, top_binade
from .intrinsics import (
    F64,
    I16,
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
    pointer,
    raise_to,
    scalar_loop,
)
from .noise import Noise, block_hash, pair, place_in_block, single, spread
from .snapshot import Snapshot
from .sums import Sums, Transformed

_LITERALS = "A literal such as 1 or 0.5 widens float32: pass it in as a coefficient"


class Variant(NamedTuple):
    """All that an update kernel is specialised on."""

    algorithm: Algorithm
    param: str
    grad: str
    state: str
    slots: tuple[str, ...]
    rounding: str = "nearest"
    clips: bool = False
    zero_grads: bool = False
    l2: bool = False  # weight decay that is added to the gradient
    ema: bool = False
    bounded: bool = False

    @property
    def keeps_param(self) -> bool:
        return any(isinstance(slot, Tally) for slot in self.algorithm.slots.values())

    @property
    def is_exact(self) -> bool:
        return any(isinstance(slot, Exact) for slot in self.algorithm.slots.values())

    @property
    def compensated(self) -> bool:
        return self.rounding == "compensated" and self.param in HALVES

    @property
    def draws_noise(self) -> bool:
        in_state = self.rounding != "nearest" and bool(self.narrow_slots) and self.state in HALVES
        return in_state or (self.rounding == "stochastic" and self.param in HALVES)

    @property
    def narrow_slots(self) -> tuple[str, ...]:
        """Those in the dtype `state`, whatever that is."""
        return tuple(name for name in self.slots if not self.algorithm.slots[name].wide)

    @property
    def has_derived(self) -> bool:
        has_margins = any(isinstance(self.algorithm.slots[name], Margin) for name in self.slots)
        return has_margins or isinstance(self.algorithm.sums, Transformed)

    def dtype_of(self, slot: str) -> str:
        return compute_type(self.param) if self.algorithm.slots[slot].wide else self.state

    def written(self, kind: int) -> tuple[bool, ...]:
        """For each operand, whether the UPDATE or the SURVEY writes it."""
        slots = [not isinstance(self.algorithm.slots[name], Margin) for name in self.slots]
        kept = [not self.keeps_param, self.zero_grads, *slots, *[True] * self.ema]
        kept += [not self.keeps_param] * self.compensated
        derived = kind == SURVEY and isinstance(self.algorithm.sums, Transformed)
        return (*(own and kind == UPDATE for own in kept), *[derived] * self.has_derived)

    @property
    def squared(self) -> tuple[str, ...]:
        """The slots that hold squares of the gradient."""
        return tuple(name for name in self.narrow_slots if self.algorithm.slots[name].squared)

    @property
    def overflows(self) -> int:
        """When a finite gradient can become infinite on its way to the compute type."""
        if self.param == "float64" or self.clips:
            return NEVER
        return ALWAYS if self.grad == "float64" else IF_MAGNIFIED

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Of each operand."""
        real = compute_type(self.param)
        others = [real] * self.ema + [RESIDUAL] * self.compensated + [real] * self.has_derived
        return (self.param, self.grad, *map(self.dtype_of, self.slots), *others)

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for variants that compile to the same code, in any process."""
        algorithm, sample = self.algorithm, self.algorithm.sample_coefficients
        present = tuple(
            (name in self.slots, slot.squared, slot.wide, bool(slot.when), type(slot).__name__)
            for name, slot in algorithm.slots.items()
        )
        rounding = self.rounding if any(dtype in HALVES for dtype in (self.param, self.state)) else "nearest"
        names = getattr(sample, "_fields", len(sample))
        switches = (self.clips, self.zero_grads, self.l2, self.ema, self.bounded)
        sums = algorithm.sums and (
            type(algorithm.sums).__name__,
            algorithm.sums.count,
            algorithm.sums.squared,
        )
        return (
            [function.digest for function in algorithm.elementwise],
            sums,
            names,
            self.dtypes,
            present,
            rounding,
            switches,
        )


class Operands:
    """Emits loads and stores of `lanes` neighbouring elements in each of a tensor's buffers."""

    def __init__(self, builder: Builder, dtypes: Sequence[str], addresses: Value, index: Value, lanes: int):
        self._b, self._dtypes, self._lanes = builder, dtypes, lanes
        self._addresses, self._index = addresses, index

    def load(self, operand: int) -> list[Value]:
        b, words = self._b, []
        for place, alignment in self._places(operand):
            loaded = self._mark(b.load(place, align=alignment), operand)
            if isinstance(loaded.type, ir.VectorType):
                words += [b.extract_element(loaded, I32(lane)) for lane in range(loaded.type.count)]
            else:
                words.append(loaded)
        if len(words) == self._lanes:
            return words
        return [b.trunc(b.lshr(word, I32(shift)), I16) for word in words for shift in (0, 16)]

    def store(self, operand: int, values: Sequence[Value]) -> None:
        b = self._b
        if self._word(operand) == I32:
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [b.or_(b.zext(low, I32), b.shl(b.zext(high, I32), I32(16))) for low, high in pairs]
        remaining = iter(values)
        for place, alignment in self._places(operand):
            kind = place.type.pointee
            if isinstance(kind, ir.VectorType):
                packed = kind(ir.Undefined)
                for lane in range(kind.count):
                    packed = b.insert_element(packed, next(remaining), I32(lane))
            else:
                packed = next(remaining)
            self._mark(b.store(packed, place, align=alignment), operand)

    def _word(self, operand: int) -> Any:
        """16-bit lanes move in pairs: NVVM splits a load that is cast to a vector of them."""
        stored = STORAGE[self._dtypes[operand]]
        return I32 if stored == I16 and self._lanes > 1 else stored

    def _places(self, operand: int) -> list[tuple[Value, int]]:
        """A pointer and its alignment for each access: up to 16 aligned bytes on CUDA, a word on the CPU."""
        b, dtype, word = self._b, self._dtypes[operand], self._word(operand)
        word_bytes, total = 4 if word == I32 else ITEMSIZE[dtype], ITEMSIZE[dtype] * self._lanes
        base = pointer(b, b.extract_value(self._addresses, operand), STORAGE[dtype])
        first = b.gep(base, [self._index], inbounds=True)
        size = min(total, 16) if on_gpu(b) else word_bytes
        kind = word if size == word_bytes else ir.VectorType(word, size // word_bytes)
        first = b.bitcast(first, kind.as_pointer(first.type.addrspace))
        alignment = size if on_gpu(b) else 1
        return [(b.gep(first, [I64(part)], inbounds=True), alignment) for part in range(total // size)]

    def _mark(self, access: Value, operand: int) -> Value:
        """Plans refuse overlapping buffers. Told so, LLVM vectorises without checks of its own."""
        if not on_gpu(self._b):
            module = self._b.module
            domain = module.add_metadata(["operands"])
            scopes = [module.add_metadata([f"operand {k}", domain]) for k in range(len(self._dtypes))]
            access.set_metadata("alias.scope", module.add_metadata([scopes.pop(operand)]))
            access.set_metadata("noalias", module.add_metadata(scopes))
        return access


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
        (weight, _, *state), _ = self._element(context, b, values, iter(()), fixed)
        slots = dict(zip(self._variant.slots, state, strict=True))
        return [weight, *(slots | self._mended(Formats(context, b), values[GRAD], slots)).values()]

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
        dtypes = self._variant.dtypes
        operands = Operands(b, dtypes, addresses, index, len(noises))
        loaded = [operands.load(operand) for operand in range(len(dtypes))]  # Every load before any store.
        lanes = zip(zip(*loaded, strict=True), noises, strict=True)
        results, peaks = zip(*(self._element(context, b, *lane, fixed) for lane in lanes), strict=True)
        for operand, values in enumerate(zip(*results, strict=True)):
            if self._variant.written(UPDATE)[operand]:
                operands.store(operand, values)
        return functools.reduce(partial(higher, b), peaks)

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
            for name, value in self._mended(
                formats, grad, dict(zip(variant.slots, state, strict=True))
            ).items():
                operands.store(FIRST_SLOT + variant.slots.index(name), [formats.narrow(value, variant.state)])

    def _mended(self, formats: Formats, grad: Value, state: dict[str, Value]) -> dict[str, Value]:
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
        self, context: Context, b: Builder, addresses: Value, index: Value, fixed: Value, lanes: int
    ) -> list[list[Value]]:
        """What each of `lanes` elements adds to the sums, in float64."""
        variant, formats, algorithm = self._variant, Formats(context, b), self._variant.algorithm
        operands, found, sums = (
            Operands(b, variant.dtypes, addresses, index, lanes),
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
