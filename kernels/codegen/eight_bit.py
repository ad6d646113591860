"""The 8-bit format as LLVM IR. A "short" is what is left of a float32 after the cut, in the low 12 bits."""

from ..common.eight_bit import BLOCK, CUT, HEADER, LEAST_OFFSET, SIGNED, SIZE_BITS, TOP_CODE
from .formats import I8
from .intrinsics import F32, I32, I64, Builder, Value, higher, on_gpu, pointer


def header_of(b: Builder, address: Value, block: Value) -> Value:
    return pointer(b, b.add(address, b.mul(block, I64(HEADER + BLOCK))), I32)


def codes_of(b: Builder, address: Value, block: Value) -> Value:
    return pointer(b, b.add(address, b.add(b.mul(block, I64(HEADER + BLOCK)), I64(HEADER))), I8)


def decoded(b: Builder, code: Value, offset: Value, dtype: str) -> Value:
    base = b.shl(offset, I32(CUT))
    if dtype != SIGNED:
        return b.bitcast(b.add(b.shl(b.zext(code, I32), I32(CUT)), base), F32)
    bits = b.and_(b.shl(b.sext(code, I32), I32(CUT)), I32(1 << 31 | TOP_CODE[SIGNED] << CUT))
    is_zero = b.icmp_unsigned("==", b.and_(bits, I32(TOP_CODE[SIGNED] << CUT)), I32(0))
    return b.bitcast(b.select(is_zero, bits, b.add(bits, base)), F32)


def shaken(b: Builder, value: Value, noise: Value) -> Value:
    """A float32 that the cut then rounds without bias. `noise` is a whole random word."""
    bits = b.add(b.bitcast(value, I32), b.lshr(noise, I32(32 - CUT)))
    if on_gpu(b):  # Its NaN has every bit set, and would be carried to 0.
        bits = b.select(b.fcmp_unordered("uno", value, value), I32(0x7FC00000), bits)
    return b.bitcast(bits, F32)


def short_of(b: Builder, value: Value) -> Value:
    return b.lshr(b.bitcast(value, I32), I32(CUT))


def value_of(b: Builder, short: Value) -> Value:
    return b.bitcast(b.shl(b.zext(short, I32), I32(CUT)), F32)


def size_of(b: Builder, short: Value) -> Value:
    return b.and_(short, short.type(SIZE_BITS))


def offset_for(b: Builder, top: Value, dtype: str) -> Value:
    """That gives the block's greatest size the top code."""
    offset = higher(b, b.sub(top, I32(TOP_CODE[dtype])), I32(LEAST_OFFSET[dtype]))
    return b.select(b.icmp_unsigned("==", top, I32(0)), top, offset)


def code_of(b: Builder, short: Value, offset: Value, dtype: str) -> Value:
    """Below the block's range, a signed value becomes 0 and a magnitude the least. Both shorten a step."""
    size, word = size_of(b, short), short.type
    code = b.select(b.icmp_unsigned(">", size, offset), b.sub(size, offset), word(0))
    return b.trunc(b.or_(code, b.and_(b.lshr(short, word(4)), word(128))) if dtype == SIGNED else code, I8)
