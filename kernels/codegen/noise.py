"""Random bits for stochastic rounding, from the seed, the path, the step and the element's number.

There is no generator to save or to share between threads. Keys are even, because two neighbouring
elements share one word.
"""

import zlib
from collections.abc import Iterator

from numba import types

from .intrinsics import I32, I64, Builder, Context, Value, emits

_GOLDEN_RATIO = 0x9E3779B1
Noise = Iterator[Value]  # 16 bits for each of an element's stores


def noise_key(name: object) -> int:
    """Stands for a seed or a path, and is the same in every process."""
    return zlib.crc32(str(name).encode(errors="backslashreplace")) & ~1


def spread(b: Builder, number: Value) -> Value:
    """The first half of the hash of an element's number. For consecutive pairs it is a running sum."""
    return b.mul(b.lshr(number, I32(1)), I32(_GOLDEN_RATIO))


def _mix(b: Builder, word: Value) -> Value:
    word = b.mul(b.xor(word, b.lshr(word, I32(16))), I32(0x7FEB352D))
    return b.xor(word, b.lshr(word, I32(15)))


def _draws(b: Builder, word: Value, is_odd: Value) -> Noise:
    while True:
        yield b.and_(b.lshr(word, b.shl(is_odd, I32(4))), I32(0xFFFF))
        word = b.mul(word, I32(_GOLDEN_RATIO))  # Mixes for less than a new hash.


def single(b: Builder, number: Value) -> list[Noise]:
    return [_draws(b, _mix(b, spread(b, number)), b.and_(number, I32(1)))]


def pair(b: Builder, spread_number: Value) -> list[Noise]:
    """What `single` gives for an even number and the next."""
    word = _mix(b, spread_number)
    return [_draws(b, word, I32(0)), _draws(b, word, I32(1))]


@emits(types.int64, types.float64, types.float64)
def key_of_step(context: Context, b: Builder, seed_key: Value, step: Value) -> Value:
    seed_key, step = b.fptosi(seed_key, I64), b.fptosi(step, I64)
    word = b.add(_mix(b, b.trunc(seed_key, I32)), b.mul(b.trunc(step, I32), I32(_GOLDEN_RATIO)))
    return b.zext(b.and_(_mix(b, _mix(b, word)), I32(~1)), I64)
