"""The 8-bit format of state, which docs/checkpoints.md describes, and its codec for the host.

A code is a float32 cut to three bits of mantissa, less its block's offset. So the grid of values never moves,
and neither direction needs a table or a division.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

SIGNED, UNSIGNED = EIGHT_BIT = ("8bit", "unsigned 8bit")  # The first is also the name of both.
BLOCK_BITS, HEADER = 8, 4  # A block has an int32 offset, and then 256 codes.
BLOCK = 1 << BLOCK_BITS
FEWEST_ELEMENTS = 4096  # Smaller tensors, such as biases and norms, are not worth the noise.
CUT = 20  # bits of a float32
SIZE_BITS, NOT_FINITE = 0x7FF, 0x7F8  # in what is left of one
TOP_CODE = {SIGNED: 127, UNSIGNED: 255}
# These keep the values, and an idle second moment as it decays, clear of slow subnormal arithmetic.
LEAST_OFFSET = {SIGNED: 7, UNSIGNED: 56}


def packed_size(elements: int) -> int:
    return elements + HEADER * -(-elements // BLOCK)


def decode(packed: NDArray[np.uint8], size: int, dtype: str) -> NDArray[np.float32]:
    blocks = np.pad(packed, (0, -len(packed) % (HEADER + BLOCK))).reshape(-1, HEADER + BLOCK)
    offsets, codes = blocks[:, :HEADER].copy().view("<u4"), blocks[:, HEADER:]
    bits = (codes & TOP_CODE[dtype]) + offsets << CUT
    if dtype == SIGNED:
        bits = np.where(codes & 127, bits, 0) | (codes >> 7).astype(np.uint32) << 31
    values: NDArray[np.float32] = bits.view(np.float32).reshape(-1)[:size]
    return values


def encode(values: Any, dtype: str) -> NDArray[np.uint8]:
    """Rounds to nearest, where a step rounds by chance."""
    flat = np.asarray(values, np.float32).reshape(-1)
    if dtype == UNSIGNED and (flat < 0).any():
        raise ValueError("this 8-bit state holds magnitudes, which cannot be negative")
    rows = np.pad(flat, (0, -len(flat) % BLOCK)).reshape(-1, BLOCK)
    sizes = np.minimum((np.abs(rows).view(np.uint32) + (1 << CUT - 1) >> CUT).view(np.int32), SIZE_BITS)
    sizes[np.isfinite(rows) & (sizes >= NOT_FINITE)] = NOT_FINITE - 1
    tops = sizes.max(axis=1, keepdims=True, initial=0)
    offsets = np.where(tops, np.maximum(tops - TOP_CODE[dtype], LEAST_OFFSET[dtype]), 0).astype("<i4")
    codes = np.maximum(sizes - offsets, 0).astype(np.uint8) | (rows < 0).astype(np.uint8) << 7
    return np.hstack((offsets.view(np.uint8), codes)).reshape(-1)[: packed_size(len(flat))]
