"""Finds an element of a tensor that is not flat. It avoids division, for which a GPU has no instruction."""

import math

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...common.records import WORD
from ...common.work import IN_BLOCKS, Geometry
from ...compiler.intrinsics import I64, Builder, Compiled, Context, Value, emits, pointer, scalar_loop, word

_STRIDES = 2  # An axis's words are its size, that size's reciprocal, and then each operand's stride.
MASK_BYTES = 3 * WORD


def _reciprocal(size: int) -> int:
    return (2**64 - 1) // max(size, 2)


def geometry_words(geometry: Geometry) -> list[int]:
    """Return a geometry as kernels read it: the number of axes, then each axis's words, innermost first."""
    axes = [axis for axis in reversed(range(len(geometry.shape))) if geometry.shape[axis] > 1] or [0]
    words = [len(axes)]
    if geometry.mask_stride is not None:  # These MASK_BYTES come first.
        row_size = math.prod(geometry.shape[1:])
        words[:0] = (row_size, _reciprocal(row_size), geometry.mask_stride)
    # Quantized state gets strides of 0, since it is found from its start and the element's position.
    pairs = [
        (operand_strides, not flags & IN_BLOCKS)
        for operand_strides, flags in zip(geometry.strides, geometry.flags, strict=True)
    ]
    for axis in axes:
        reciprocal = _reciprocal(geometry.shape[axis])
        words += (geometry.shape[axis], reciprocal, *(strides[axis] * moves for strides, moves in pairs))
    return words


def _divide(b: Builder, number: Value, size: Value, reciprocal: Value) -> tuple[Value, Value]:
    """Return the quotient and the remainder. Multiplying by the reciprocal falls short by one at most."""
    guess = b.asm(
        ir.FunctionType(I64, [I64, I64]), "mul.hi.u64 $0, $1, $2;", "=l,l,l", [number, reciprocal], False
    )
    rest = b.sub(number, b.mul(guess, size))
    is_short = b.icmp_unsigned(">=", rest, size)
    return b.add(guess, b.zext(is_short, I64)), b.select(is_short, b.sub(rest, size), rest)


def advanced(b: Builder, addresses: Value, geometry: Value, position: Value) -> Value:
    """Return a tuple of addresses, each moved to its operand's element at `position`."""
    count = addresses.type.count
    places = [cgutils.alloca_once_value(b, b.extract_value(addresses, k)) for k in range(count)]
    outer = cgutils.alloca_once_value(b, position)
    with scalar_loop(b, b.load(word(b, geometry, 0, I64))) as axis:
        row = b.add(b.add(geometry, I64(WORD)), b.mul(axis, I64((_STRIDES + count) * WORD)))
        size, reciprocal, *strides = (b.load(word(b, row, k, I64)) for k in range(_STRIDES + count))
        quotient, index = _divide(b, b.load(outer), size, reciprocal)
        b.store(quotient, outer)
        for place, stride in zip(places, strides, strict=True):
            b.store(b.add(b.load(place), b.mul(index, stride)), place)
    return cgutils.pack_array(b, [*map(b.load, places)])


def advancer(count: int) -> Compiled:
    """Return `advance(addresses, geometry, position)`, which is `advanced` for `count` addresses."""
    addresses_type = types.UniTuple(types.int64, count)

    @emits(addresses_type, addresses_type, types.int64, types.int64)
    def advance(context: Context, b: Builder, addresses: Value, geometry: Value, position: Value) -> Value:
        return advanced(b, addresses, geometry, position)

    return advance


def mask_at(b: Builder, mask: Value, geometry: Value, position: Value) -> Value:
    """Return the mask's value for the row that has the element at `position`."""
    size, reciprocal, stride = (b.load(word(b, geometry, k, I64)) for k in range(MASK_BYTES // WORD))
    row = b.select(b.icmp_unsigned("==", size, I64(1)), position, _divide(b, position, size, reciprocal)[0])
    return cgutils.is_true(b, b.load(pointer(b, b.add(mask, b.mul(row, stride)), ir.IntType(8))))


@emits(types.boolean, types.int64, types.int64, types.int64)
def is_chosen(context: Context, b: Builder, mask: Value, geometry: Value, position: Value) -> Value:
    return mask_at(b, mask, geometry, position)
