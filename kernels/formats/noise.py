"""Random bits for stochastic rounding, from the seed, the path, the step and the element's position.

There is no generator to save or to share between threads. Each element has a 64-bit number, with the keys of
its tensor and of the step in the high half, and its position in the low half. A strong hash of each block of
elements gives every store an odd multiplier. Two neighbours each take 16 bits of the product
`multiplier * u`, where `u` is a cheap scramble of that hash and their position in the block.
"""

import zlib
from typing import Any

import numpy as np
from numba import types

from ..compiler.intrinsics import I32, I64, Builder, Context, Value, emits, jitable

BLOCK = 1024  # elements
_GOLDEN_RATIO = 0x9E3779B1
_CRC_POLYNOMIAL = 0xEDB88320
_CRC_MASK = 0xFFFFFFFF
_CRC_AFTER_MINUS = zlib.crc32(b"-") ^ _CRC_MASK
_DIGIT_ZERO = ord("0")


def noise_key(name: object) -> int:
    """Return a 31-bit key for a seed or a path. It is the same in every process."""
    return zlib.crc32(str(name).encode(errors="backslashreplace")) >> 1


@jitable
def integer_key(seed: Any) -> int:
    """Return an integer's `noise_key` in compiled code, which has no zlib, as the CRC-32 of its digits."""
    ten = np.uint64(10)
    magnitude = np.uint64(0) - np.uint64(seed) if seed < 0 else np.uint64(seed)
    unit = np.uint64(1)
    while magnitude // unit >= ten:
        unit *= ten
    crc = _CRC_AFTER_MINUS if seed < 0 else _CRC_MASK
    while unit:
        crc ^= _DIGIT_ZERO + np.int64(magnitude // unit % ten)  # type: ignore[assignment]
        for _ in range(8):
            crc = (crc >> 1) ^ (crc & 1) * _CRC_POLYNOMIAL
        unit //= ten
    return (crc ^ _CRC_MASK) >> 1


def tensor_key(name: object, first_element: int = 0) -> int:
    """Return the 64-bit number of a tensor's first element, before the step's key is added."""
    return (noise_key(name) << 32) + first_element


def _mix(b: Builder, word: Value) -> Value:
    word = b.mul(b.xor(word, b.lshr(word, I32(16))), I32(0x7FEB352D))
    word = b.mul(b.xor(word, b.lshr(word, I32(15))), I32(0x846CA68B))
    return b.xor(word, b.lshr(word, I32(16)))


def block_hash(b: Builder, number: Value) -> Value:
    block = b.udiv(b.trunc(number, I32), I32(BLOCK))
    return _mix(b, b.add(_mix(b, b.trunc(b.lshr(number, I64(32)), I32)), b.mul(block, I32(_GOLDEN_RATIO))))


def place_in_block(b: Builder, number: Value) -> Value:
    return b.and_(b.trunc(number, I32), I32(BLOCK - 1))


def spread(b: Builder, place: Value) -> Value:
    """Return the first half of the scramble. It grows by a constant from each pair to the next."""
    return b.mul(b.lshr(place, I32(1)), I32(_GOLDEN_RATIO))


class Noise:
    """The random draws of one element. Each value that the element stores takes the next draw."""

    def __init__(self, b: Builder, block: Value, seed: Value, place: Value) -> None:
        self._b = b
        self._block = block
        self._seed = seed
        self._place = place
        self._stores = 0

    def __next__(self) -> Value:
        """Return 16 random bits."""
        b = self._b
        word = b.mul(b.or_(self._hash(), I32(1)), b.xor(self._seed, b.lshr(self._seed, I32(15))))
        return b.and_(b.lshr(word, b.shl(b.and_(self._place, I32(1)), I32(4))), I32(0xFFFF))

    def _hash(self) -> Value:
        self._stores += 1
        return _mix(self._b, self._b.add(self._block, I32(self._stores * _GOLDEN_RATIO % 2**32)))


def ramp_at(b: Builder, place: Value) -> Value:
    return b.mul(place, I32(_GOLDEN_RATIO))


class Ramp(Noise):
    """Draws that cost one addition. They are unbiased and new in each step, but neighbours correlate."""

    def __init__(self, b: Builder, block: Value, ramp: Value) -> None:
        self._b = b
        self._block = block
        self._ramp = ramp
        self._stores = 0

    def __next__(self) -> Value:
        return self._b.lshr(self.word(), I32(16))

    def word(self) -> Value:
        return self._b.add(self._hash(), self._ramp)


def single(b: Builder, block: Value, place: Value) -> list[Noise]:
    return [Noise(b, block, b.add(block, spread(b, place)), place)]


def pair(b: Builder, block: Value, seed: Value) -> list[Noise]:
    """Return what `single` would for an even place and the next. `seed` is `block` plus their `spread`."""
    return [Noise(b, block, seed, I32(is_odd)) for is_odd in (0, 1)]


@emits(types.int64, types.float64, types.float64)
def key_of_step(context: Context, b: Builder, seed_key: Value, step: Value) -> Value:
    seed_key, step = (b.trunc(b.fptosi(value, I64), I32) for value in (seed_key, step))
    word = _mix(b, b.add(_mix(b, seed_key), b.mul(step, I32(_GOLDEN_RATIO))))
    return b.shl(b.zext(word, I64), I64(32))
