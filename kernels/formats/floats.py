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

STORAGE = {
    "float64": F64,
    "float32": F32,
    "float16": I16,
    "bfloat16": I16,
    "int16": I16,
    **{name: own.storage for name, own in BY_NAME.items()},
}
LARGEST = {
    "float64": sys.float_info.max,
    "float32": (2 - 2**-23) * 2.0**127,
    "float16": 65504.0,
    "bfloat16": (2 - 2**-7) * 2.0**127,
    **{name: own.largest for name, own in BY_NAME.items()},
}

_SIGN, _MAGNITUDE, _EXPONENT = 0x80000000, 0x7FFFFFFF, 0x7F800000
# Bit patterns of float32 that mark out float16's range.
_HALF_MIN_NORMAL, _HALF_OVERFLOW = 113 << 23, 0x477FF000
_LARGEST_FLOAT32 = 0x7F7FFFFF
_HALF_REBIAS = 112 << 23


def shaped_like(value: Value, element: Any) -> Any:
    """`element`, or a vector of it when `value` is a vector."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def top_binade(dtype: str, width: int) -> int:
    """The size, of a float of `width` bits, from which a value may round to infinity in `dtype`."""
    power = math.frexp(min(LARGEST[dtype], LARGEST[f"float{width}"]))[1] - 1
    return power + 1023 << 52 if width == 64 else power + 127 << 23


def _converts_float16(context: Context) -> bool:
    """Without the instructions, LLVM calls a helper that Numba does not link, and the process crashes."""
    triple, _, features = context.codegen().magic_tuple()
    return bool(triple.startswith(("aarch64", "arm64")) or "+f16c" in features.split(","))


class Formats:
    """Emits conversions at a builder's position."""

    def __init__(self, context: Context, builder: Builder, only_bfloat16: bool = False) -> None:
        self.b = builder
        self._gpu = on_gpu(builder)
        self._float16_in_hardware = self._gpu or _converts_float16(context)
        # A CPU's NaN is the default one or an input's, so from bfloat16 inputs its low half is empty.
        self._nans_are_safe = only_bfloat16 and not self._gpu

    def widen(self, stored: Value, dtype: str) -> Value:
        """The exact value of a scalar or vector: float32 for the 16-bit formats."""
        b, word, single = self.b, shaped_like(stored, I32), shaped_like(stored, F32)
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
        """Between float32 and float64."""
        if value.type == kind:
            return value
        return self.b.fpext(value, kind) if kind == F64 else self.b.fptrunc(value, kind)

    def narrow(
        self, value: Value, dtype: str, noise: Value | None = None, may_be_past_range: bool = False
    ) -> Value:
        """Round to nearest even or, to a 16-bit format, stochastically by 16 bits of `noise`.

        With `may_be_past_range`, chance never takes a value to infinity.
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
        """An integer that grows with the magnitude."""
        return self.b.bitcast(
            value if is_square else self._magnitude(value), I64 if value.type == F64 else I32
        )

    def is_subnormal(self, size: Value, dtype: str) -> Value:
        """Or 0, once stored. Decaying state would stick at a subnormal, which slows many CPUs."""
        if dtype == "float16":  # Its subnormals are normal in float32, and a third of its range.
            return ir.IntType(1)(0)
        real = F32 if size.type == I32 else F64
        return self.b.fcmp_ordered(
            "<",
            self.b.bitcast(size, real),
            real(2.0 ** (-1022 if (dtype, real) == ("float64", F64) else -126)),
        )

    def limit(self, value: Value, largest: Value) -> Value:
        return self.clamp(value, self.b.fsub(largest.type(0), largest), largest)

    def clamp(self, value: Value, least: Value, largest: Value) -> Value:
        """NaN stays."""
        b = self.b
        value = b.select(b.fcmp_ordered(">", value, largest), largest, value)
        return b.select(b.fcmp_ordered("<", value, least), least, value)

    def join(self, stored: Value, residual: Value, dtype: str) -> Value:
        """A 16-bit weight plus what rounding took from it.

        A residual that does not belong to the weight, because the user has written the weight since,
        is dropped wherever it could change what the weight rounds to.
        """
        b, weight = self.b, self.widen(stored, dtype)
        if dtype == "bfloat16":
            joined = b.bitcast(b.add(b.bitcast(weight, I32), b.sext(residual, I32)), F32)
            return b.select(self._is_nan(joined), weight, joined)
        unit = self._power_of_two(self._float16_binade(weight), -26)
        joined = b.fadd(weight, b.fmul(b.sitofp(residual, F32), unit))
        belongs = b.icmp_unsigned("==", self._narrow_float16(joined), stored)
        return b.select(belongs, joined, weight)

    def split(self, value: Value, dtype: str) -> tuple[Value, Value]:
        """The inverse of `join`.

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

    def _is_nan(self, value: Value) -> Value:
        return self.b.fcmp_unordered("uno", value, value)

    def _magnitude(self, value: Value) -> Value:
        b, word = self.b, I64 if value.type == F64 else I32
        return b.bitcast(b.and_(b.bitcast(value, word), word(2 ** (word.width - 1) - 1)), value.type)

    def _cut_bfloat16(self, value: Value, increment: Value, stays_finite: bool = False) -> Value:
        b = self.b
        bits = b.add(b.bitcast(value, I32), increment)
        if stays_finite:  # With the low bit of its exponent set, a value is far from the top or not finite.
            highest = b.or_(b.bitcast(value, I32), I32(_LARGEST_FLOAT32))
            bits = b.select(b.icmp_unsigned("<", bits, highest), bits, highest)
        if not self._nans_are_safe:  # The increment would carry some into infinity or zero.
            bits = b.select(self._is_nan(value), I32(0x7FC00000), bits)
        return b.trunc(b.lshr(bits, I32(16)), I16)

    def _round_to_odd(self, double: Value) -> Value:
        """To float32 in a way that lets a second rounding give what a single one would."""
        b = self.b
        single = b.fptrunc(double, F32)
        back = b.fpext(single, F64)
        overshot = b.fcmp_ordered(">", self._magnitude(back), self._magnitude(double))
        truncated = b.sub(b.bitcast(single, I32), b.zext(overshot, I32))
        return b.bitcast(b.or_(truncated, b.zext(b.fcmp_ordered("!=", back, double), I32)), F32)

    def _float16_binade(self, value: Value) -> Value:
        """The exponent bits of `value`, no lower than those from which float16's spacing is constant."""
        b = self.b
        exponent, lowest = b.and_(b.bitcast(value, I32), I32(_EXPONENT)), I32(_HALF_MIN_NORMAL)
        return b.select(b.icmp_unsigned("<", exponent, lowest), lowest, exponent)

    def _power_of_two(self, binade: Value, shift: int) -> Value:
        return self.b.bitcast(self.b.add(binade, I32(shift << 23)), F32)

    def _reciprocal(self, binade: Value, shift: int) -> Value:
        return self.b.bitcast(self.b.sub(I32((254 - shift << 23) - 2**32), binade), F32)

    def _onto_float16_grid(self, value: Value, noise: Value) -> Value:
        """One of the two float16 neighbours, chosen so that the mean is `value`; or itself, past the last."""
        b, binade = self.b, self._float16_binade(value)
        # In last places, with 13 bits of fraction: all that float32 has beyond float16.
        places = b.fptosi(b.fmul(self._magnitude(value), self._reciprocal(binade, -23)), I32)
        whole = b.lshr(b.add(places, b.lshr(noise, I32(3))), I32(13))
        rounded = b.bitcast(b.fmul(b.sitofp(whole, F32), self._power_of_two(binade, -10)), I32)
        signed = b.bitcast(b.or_(rounded, b.and_(b.bitcast(value, I32), I32(_SIGN))), F32)
        return b.select(b.fcmp_ordered("<", self._magnitude(value), F32(LARGEST["float16"])), signed, value)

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
        half = b.select(self._is_nan(value), I32(0x7E00), half)
        return b.trunc(b.or_(half, b.lshr(b.and_(bits, I32(_SIGN)), I32(16))), I16)

    def _widen_float16_with_integers(self, stored: Value) -> Value:
        b, word, single = self.b, shaped_like(stored, I32), shaped_like(stored, F32)
        half = b.zext(stored, word)
        size = b.and_(half, word(0x7FFF))
        special = b.icmp_unsigned(">=", size, word(0x7C00))
        bits = b.add(b.shl(size, word(13)), b.select(special, word(2 * _HALF_REBIAS), word(_HALF_REBIAS)))
        subnormal = b.bitcast(b.fmul(b.sitofp(size, single), single(2.0**-24)), word)
        bits = b.select(b.icmp_unsigned("<", size, word(0x400)), subnormal, bits)
        return b.bitcast(b.or_(bits, b.shl(b.xor(half, size), word(16))), single)


# What `as_stored` takes: a place in _LOSSY, or -1 for a weight that is stored whole, and 16 bits of noise.
ROUNDING = types.UniTuple(types.int32, 2)
_LOSSY = [(dtype, rounding) for dtype in ("float16", "bfloat16") for rounding in ("nearest", "stochastic")]


def rounding_value(context: Context, b: Builder, dtype: str, rounding: str, noise: Value | None) -> Value:
    place = _LOSSY.index((dtype, rounding)) if (dtype, rounding) in _LOSSY else -1
    return context.make_tuple(b, ROUNDING, (I32(place), I32(0) if noise is None else noise))


def _as_stored(typing_context: Any, weight: Any, rounding: Any) -> Any:
    """Return what a weight is once it is stored. LLVM drops the other formats, since each loop has one."""

    def emit(context: Context, b: Builder, signature: Any, given: Any) -> Value:
        formats, result = Formats(context, b), cgutils.alloca_once_value(b, given[0])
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


as_stored: Callable[[float, Any], float] = intrinsic(_as_stored)
like: Callable[[float, float], float] = intrinsic(_like)
