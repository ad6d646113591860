"""Widening and rounding of each stored format, as LLVM IR for both targets.

Numba has no 16-bit floats on the CPU, so they travel as 16-bit integers. Nothing here branches, which
is what lets the loops vectorise.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..compiler.intrinsics import F32, F64, I16, I32, I64, Builder, Context, Value, on_gpu
from .blockwise import BY_NAME
from .dtypes import INTEGERS

STORAGE = {
    "float64": F64,
    "float32": F32,
    "float16": I16,
    "bfloat16": I16,
    **{name: ir.IntType(8 * size) for name, size in INTEGERS.items()},
    **{name: codec.storage for name, codec in BY_NAME.items()},
}
LARGEST = {
    "float64": sys.float_info.max,
    "float32": (2 - 2**-23) * 2.0**127,
    "float16": 65504.0,
    "bfloat16": (2 - 2**-7) * 2.0**127,
    **{name: codec.largest for name, codec in BY_NAME.items()},
}

_SIGN = 0x80000000
_MAGNITUDE = 0x7FFFFFFF
_EXPONENT = 0x7F800000
# These float32 bit patterns mark the ends of float16's normal range.
_HALF_MIN_NORMAL = 113 << 23
_HALF_OVERFLOW = 0x477FF000
_LARGEST_FLOAT32 = 0x7F7FFFFF
_HALF_REBIAS = 112 << 23


def shaped_like(value: Value, element: Any) -> Any:
    """Return the type `element`, or a vector of it when `value` is a vector."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def top_binade(dtype: str, width: int) -> int:
    """Return the bits of the largest power of two that both `dtype` and a float of `width` bits can hold.

    The result is a `Formats.size` of that width. Only values from there up may round to infinity in `dtype`.
    """
    power = math.frexp(min(LARGEST[dtype], LARGEST[f"float{width}"]))[1] - 1
    return power + 1023 << 52 if width == 64 else power + 127 << 23


def _converts_float16(context: Context) -> bool:
    """Return whether the CPU has instructions that convert float16.

    Without them, LLVM calls a helper that Numba does not link, and the process crashes.
    """
    triple, _, features = context.codegen().magic_tuple()
    return bool(triple.startswith(("aarch64", "arm64")) or "+f16c" in features.split(","))


class Formats:
    """Emits conversions at a builder's position."""

    def __init__(self, context: Context, builder: Builder, only_bfloat16: bool = False) -> None:
        self.b = builder
        self._gpu = on_gpu(builder)
        self._float16_in_hardware = self._gpu or _converts_float16(context)
        # A CPU yields the default NaN or an input's. If all inputs are bfloat16, the low 16 bits of a NaN
        # are therefore 0, and rounding cannot carry out of them.
        self._nans_are_safe = only_bfloat16 and not self._gpu

    def widen(self, stored: Value, dtype: str) -> Value:
        """Return the exact value of a stored scalar or vector. The 16-bit formats become float32."""
        b = self.b
        word = shaped_like(stored, I32)
        single = shaped_like(stored, F32)
        if dtype == "bfloat16":
            return b.bitcast(b.shl(b.zext(stored, word), word(16)), single)
        if dtype != "float16":
            return stored
        if self._gpu:
            return b.asm(ir.FunctionType(F32, [I16]), "cvt.f32.f16 $0, $1;", "=f,h", [stored], False)
        if self._float16_in_hardware:
            return b.fpext(b.bitcast(stored, shaped_like(stored, ir.HalfType())), single)
        return self._widen_float16_with_integers(stored)

    def convert(self, value: Value, kind: Any) -> Value:
        """Convert between float32 and float64."""
        if value.type == kind:
            return value
        return self.b.fpext(value, kind) if kind == F64 else self.b.fptrunc(value, kind)

    def as_real(self, stored: Value, dtype: str, kind: Any) -> Value:
        """Convert a stored float, integer or boolean to float32 or float64."""
        if dtype == "bool":
            return self.b.uitofp(cgutils.is_true(self.b, stored), kind)
        if dtype in INTEGERS:
            return (self.b.uitofp if dtype.startswith("u") else self.b.sitofp)(stored, kind)
        return self.convert(self.widen(stored, dtype), kind)

    def narrow(
        self, value: Value, dtype: str, noise: Value | None = None, may_be_past_range: bool = False
    ) -> Value:
        """Round to nearest even or, to a 16-bit format, stochastically by 16 bits of `noise`.

        With `may_be_past_range`, the noise never rounds a finite value up to infinity.
        """
        if STORAGE[dtype] != I16:
            return self.convert(value, STORAGE[dtype])
        if value.type == F64:
            value = self._round_to_odd(value)
        if dtype == "float16":
            return self._narrow_float16(value if noise is None else self._onto_float16_grid(value, noise))
        b = self.b
        bits = b.bitcast(value, I32)
        if noise is None:
            return self._cut_bfloat16(value, b.add(b.and_(b.lshr(bits, I32(16)), I32(1)), I32(0x7FFF)))
        return self._cut_bfloat16(value, noise, stays_finite=may_be_past_range)

    def size(self, value: Value, is_square: bool = False) -> Value:
        """Return the bits of the magnitude as an integer, which sorts as the magnitude does."""
        return self.b.bitcast(
            value if is_square else self.magnitude(value), I64 if value.type == F64 else I32
        )

    def is_subnormal(self, size: Value, dtype: str) -> Value:
        """Return whether a value of this `size` is subnormal or 0 once it is stored in `dtype`.

        Callers flush such values, because decaying state would stick at a subnormal, which slows many CPUs.
        """
        if dtype == "float16":  # Keep its subnormals: they are normal in float32, and much of its range.
            return ir.IntType(1)(0)
        real = F32 if size.type == I32 else F64
        return self.b.fcmp_ordered(
            "<",
            self.b.bitcast(size, real),
            real(2.0 ** (-1022 if (dtype, real) == ("float64", F64) else -126)),
        )

    def limit(self, value: Value, largest: Value) -> Value:
        """Clamp `value` between `-largest` and `largest`. A NaN passes through."""
        b = self.b
        least = b.fsub(largest.type(0), largest)
        value = b.select(b.fcmp_ordered(">", value, largest), largest, value)
        return b.select(b.fcmp_ordered("<", value, least), least, value)

    def join(self, stored: Value, residual: Value, dtype: str) -> Value:
        """Return the float32 sum of a 16-bit weight and its residual, the part that rounding took from it.

        A residual that does not belong to the weight, because the user has written the weight since,
        is dropped wherever it could change what the weight rounds to.
        """
        b = self.b
        weight = self.widen(stored, dtype)
        if dtype == "bfloat16":
            joined = b.bitcast(b.add(b.bitcast(weight, I32), b.sext(residual, I32)), F32)
            return b.select(self.is_nan(joined), weight, joined)
        unit = self._power_of_two(self._float16_binade(weight), -26)
        joined = b.fadd(weight, b.fmul(b.sitofp(residual, F32), unit))
        belongs = b.icmp_unsigned("==", self._narrow_float16(joined), stored)
        return b.select(belongs, joined, weight)

    def split(self, value: Value, dtype: str) -> tuple[Value, Value]:
        """Split a float32 into a 16-bit weight and its residual. This is the inverse of `join`.

        For bfloat16 the residual is the signed low half of the float32, so nothing is lost. For float16
        it counts 65536ths of the weight's last place.
        """
        b = self.b
        if dtype == "bfloat16":
            return self._cut_bfloat16(value, I32(0x8000)), b.trunc(b.bitcast(value, I32), I16)
        stored = self._narrow_float16(value)
        weight = self.widen(stored, dtype)
        units = b.fmul(b.fsub(value, weight), self._reciprocal(self._float16_binade(weight), -26))
        units = b.select(b.fcmp_ordered("<", units, F32(32767)), units, F32(32767))  # NaN goes here too.
        # Adding 1.5 * 2**23 leaves the nearest integer in the low bits.
        return stored, b.trunc(b.bitcast(b.fadd(units, F32(1.5 * 2**23)), I32), I16)

    def is_nan(self, value: Value) -> Value:
        return self.b.fcmp_unordered("uno", value, value)

    def magnitude(self, value: Value) -> Value:
        b = self.b
        word = I64 if value.type == F64 else I32
        return b.bitcast(b.and_(b.bitcast(value, word), word(2 ** (word.width - 1) - 1)), value.type)

    def _cut_bfloat16(self, value: Value, increment: Value, stays_finite: bool = False) -> Value:
        b = self.b
        bits = b.add(b.bitcast(value, I32), increment)
        if stays_finite:
            # The cap is the largest finite float32 only if the exponent is even. A value with an odd
            # exponent needs no cap: it is either far from overflowing or already not finite.
            highest = b.or_(b.bitcast(value, I32), I32(_LARGEST_FLOAT32))
            bits = b.select(b.icmp_unsigned("<", bits, highest), bits, highest)
        if not self._nans_are_safe:  # The increment would turn some NaNs into infinity or zero.
            bits = b.select(self.is_nan(value), I32(0x7FC00000), bits)
        return b.trunc(b.lshr(bits, I32(16)), I16)

    def _round_to_odd(self, double: Value) -> Value:
        """Round to float32 such that rounding again, to 16 bits, gives what a single rounding would."""
        b = self.b
        single = b.fptrunc(double, F32)
        back = b.fpext(single, F64)
        overshot = b.fcmp_ordered(">", self.magnitude(back), self.magnitude(double))
        truncated = b.sub(b.bitcast(single, I32), b.zext(overshot, I32))
        return b.bitcast(b.or_(truncated, b.zext(b.fcmp_ordered("!=", back, double), I32)), F32)

    def _float16_binade(self, value: Value) -> Value:
        """Return the exponent bits of `value`, or of float16's least normal number if those are greater.

        Below that number, float16's spacing is constant.
        """
        b = self.b
        exponent = b.and_(b.bitcast(value, I32), I32(_EXPONENT))
        lowest = I32(_HALF_MIN_NORMAL)
        return b.select(b.icmp_unsigned("<", exponent, lowest), lowest, exponent)

    def _power_of_two(self, binade: Value, shift: int) -> Value:
        return self.b.bitcast(self.b.add(binade, I32(shift << 23)), F32)

    def _reciprocal(self, binade: Value, shift: int) -> Value:
        return self.b.bitcast(self.b.sub(I32((254 - shift << 23) - 2**32), binade), F32)

    def _onto_float16_grid(self, value: Value, noise: Value) -> Value:
        """Return one of the two float16 neighbours of `value`, chosen at random so that the mean is `value`.

        A value beyond the largest float16 is returned unchanged.
        """
        b = self.b
        binade = self._float16_binade(value)
        # Count units in float16's last place, with 13 bits of fraction: all that float32 has beyond float16.
        places = b.fptosi(b.fmul(self.magnitude(value), self._reciprocal(binade, -23)), I32)
        whole = b.lshr(b.add(places, b.lshr(noise, I32(3))), I32(13))
        rounded = b.bitcast(b.fmul(b.sitofp(whole, F32), self._power_of_two(binade, -10)), I32)
        signed = b.bitcast(b.or_(rounded, b.and_(b.bitcast(value, I32), I32(_SIGN))), F32)
        return b.select(b.fcmp_ordered("<", self.magnitude(value), F32(LARGEST["float16"])), signed, value)

    def _narrow_float16(self, value: Value) -> Value:
        b = self.b
        if self._gpu:
            return b.asm(ir.FunctionType(I16, [F32]), "cvt.rn.f16.f32 $0, $1;", "=h,f", [value], False)
        if self._float16_in_hardware:
            return b.bitcast(b.fptrunc(value, ir.HalfType()), I16)
        bits = b.bitcast(value, I32)
        size = b.and_(bits, I32(_MAGNITUDE))
        to_even = b.add(b.and_(b.lshr(size, I32(13)), I32(1)), I32(0xFFF - _HALF_REBIAS))
        half = b.lshr(b.add(size, to_even), I32(13))
        # From 0.5 up, float32's spacing is that of float16's subnormals, so the addition rounds for us.
        subnormal = b.sub(b.bitcast(b.fadd(b.bitcast(size, F32), F32(0.5)), I32), I32(126 << 23))
        half = b.select(b.icmp_unsigned("<", size, I32(_HALF_MIN_NORMAL)), subnormal, half)
        half = b.select(b.icmp_unsigned(">=", size, I32(_HALF_OVERFLOW)), I32(0x7C00), half)
        half = b.select(self.is_nan(value), I32(0x7E00), half)
        return b.trunc(b.or_(half, b.lshr(b.and_(bits, I32(_SIGN)), I32(16))), I16)

    def _widen_float16_with_integers(self, stored: Value) -> Value:
        b = self.b
        word = shaped_like(stored, I32)
        single = shaped_like(stored, F32)
        half = b.zext(stored, word)
        size = b.and_(half, word(0x7FFF))
        special = b.icmp_unsigned(">=", size, word(0x7C00))
        bits = b.add(b.shl(size, word(13)), b.select(special, word(2 * _HALF_REBIAS), word(_HALF_REBIAS)))
        subnormal = b.bitcast(b.fmul(b.sitofp(size, single), single(2.0**-24)), word)
        bits = b.select(b.icmp_unsigned("<", size, word(0x400)), subnormal, bits)
        return b.bitcast(b.or_(bits, b.shl(b.xor(half, size), word(16))), single)


# `as_stored` takes this pair: an index into _LOSSY (-1 if storing loses nothing), and 16 bits of noise.
ROUNDING = types.UniTuple(types.int32, 2)
_LOSSY = [(dtype, rounding) for dtype in ("float16", "bfloat16") for rounding in ("nearest", "stochastic")]


def rounding_value(context: Context, b: Builder, dtype: str, rounding: str, noise: Value | None) -> Value:
    place = _LOSSY.index((dtype, rounding)) if (dtype, rounding) in _LOSSY else -1
    return context.make_tuple(b, ROUNDING, (I32(place), I32(0) if noise is None else noise))


def _as_stored(typing_context: Any, weight: Any, rounding: Any) -> Any:
    """Return what a weight is once it is stored. LLVM drops the other formats, since each loop has one."""

    def emit(context: Context, b: Builder, signature: Any, given: Any) -> Value:
        formats = Formats(context, b)
        result = cgutils.alloca_once_value(b, given[0])
        place, noise = cgutils.unpack_tuple(b, given[1], 2)
        for number, (dtype, mode) in enumerate(_LOSSY if weight == types.float32 else ()):
            with b.if_then(b.icmp_signed("==", place, I32(number))):
                draw = noise if mode == "stochastic" else None
                b.store(formats.widen(formats.narrow(given[0], dtype, draw, True), dtype), result)
        return b.load(result)

    return weight(weight, rounding), emit


def _like(typing_context: Any, model: Any, value: Any) -> Any:
    """Return `value` in the type of `model`."""
    return model(model, value), lambda context, b, signature, given: context.cast(b, given[1], value, model)


def _dithered_sum(typing_context: Any, value: Any, change: Any, dither: Any) -> Any:
    """Return `value + change`, rounded so that its mean is exact as `dither` ranges from 0 to 1.

    A float64 sum is rounded to nearest, which is fine enough.
    """

    def emit(context: Context, b: Builder, signature: Any, given: Any) -> Value:
        total = b.fadd(given[0], given[1])
        if value != types.float32:
            return total
        lost = b.fsub(given[1], b.fsub(total, given[0]))
        bits = b.bitcast(total, I32)
        direction = b.or_(b.ashr(b.xor(bits, b.bitcast(lost, I32)), I32(31)), I32(1))
        neighbour = b.bitcast(b.add(bits, direction), F32)
        formats = Formats(context, b)
        threshold = b.fmul(formats.magnitude(b.fsub(neighbour, total)), given[2])
        return b.select(b.fcmp_ordered(">", formats.magnitude(lost), threshold), neighbour, total)

    return value(value, value, value), emit


dithered_sum: Callable[[float, float, float], float] = intrinsic(_dithered_sum)
as_stored: Callable[[float, Any], float] = intrinsic(_as_stored)
like: Callable[[float, float], float] = intrinsic(_like)
