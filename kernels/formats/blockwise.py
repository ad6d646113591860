"""State that is quantized in blocks: its sizes, its codec for the host, and the same codec as LLVM IR.

A code is a float32 truncated to a few bits of mantissa, less its block's offset. So the grid of values never
moves, and neither direction needs a table or a division. docs/checkpoints.md describes the bytes.

Other code knows these formats only through `format_of`. A new one is an item of `_FORMATS`; if its codes are
not whole bytes, the two `quantized.py` loops and `codegen/operands.py` must also pack them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from ..compiler.intrinsics import F32, I32, I64, Builder, Value, higher, pointer

BLOCK_BITS = 8
BLOCK = 1 << BLOCK_BITS  # elements in a block, in every format
FEWEST_ELEMENTS = 4096  # Smaller tensors, such as biases and norms, are not worth the noise.
_SLICE = 64 * BLOCK
HEADER = 4  # A block starts with its offset, as an int32.


@dataclass(frozen=True)
class BlockFormat:
    name: str  # the dtype of a slot in this format, in layouts and files
    state_dtype: str  # what the user asks for, which is also the name of the signed format
    is_signed: bool
    bits: int  # the width of a code
    mantissa_bits: int
    least_offset: int  # It keeps values, and an idle second moment as it decays, clear of slow subnormals.

    # Sizes

    @property
    def block_bytes(self) -> int:
        return self.packed_size(BLOCK)

    def packed_size(self, elements: int) -> int:
        """Return the bytes that this many elements take. After whole blocks, the next starts there."""
        return -(-elements * self.bits // 8) + HEADER * -(-elements // BLOCK)

    def elements_in(self, packed_size: int) -> int:
        return (packed_size - HEADER * -(-packed_size // self.block_bytes)) * 8 // self.bits

    @property
    def largest(self) -> float:
        return (2 - 2.0**-self.mantissa_bits) * 2.0**127

    @property
    def not_finite(self) -> int:
        """Return the least magnitude of a truncated float that is infinite or NaN."""
        return 0xFF << self.mantissa_bits

    @property
    def _dropped_bits(self) -> int:
        return 23 - self.mantissa_bits

    @property
    def _magnitude_mask(self) -> int:
        return (1 << 31 - self._dropped_bits) - 1

    @property
    def _top_code(self) -> int:
        return (1 << self.bits - self.is_signed) - 1

    # On the host

    def decode(self, packed: NDArray[np.uint8], size: int) -> NDArray[np.float32]:
        values = np.empty(size, np.float32)
        for elements, own_bytes in self._slices(size):
            values[elements] = self._decode_slice(packed[own_bytes], len(values[elements]))
        return values

    def encode(self, values: NDArray[Any], out: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
        """Return the packed bytes. This rounds to nearest, whereas a step rounds stochastically."""
        flat = values.reshape(-1)
        if not self.is_signed and np.fmin.reduce(flat, initial=0) < 0:
            raise ValueError(f"this {self.bits}-bit state holds magnitudes, which cannot be negative")
        out = np.empty(self.packed_size(len(flat)), np.uint8) if out is None else out
        for elements, own_bytes in self._slices(len(flat)):
            out[own_bytes] = self._encode_slice(np.asarray(flat[elements], np.float32))
        return out

    def _slices(self, size: int) -> Iterator[tuple[slice, slice]]:
        """Yield ranges of elements, and of their bytes, that are short enough to keep temporaries small."""
        for start in range(0, size, _SLICE):
            stop = min(start + _SLICE, size)
            yield slice(start, stop), slice(self.packed_size(start), self.packed_size(stop))

    def _decode_slice(self, packed: NDArray[np.uint8], size: int) -> NDArray[np.float32]:
        blocks = np.pad(packed, (0, -len(packed) % self.block_bytes)).reshape(-1, self.block_bytes)
        offsets = blocks[:, :HEADER].copy().view("<u4")
        codes = blocks[:, HEADER:]
        bits = (codes & self._top_code) + offsets << self._dropped_bits
        if self.is_signed:
            signs = (codes >> self.bits - 1).astype(np.uint32) << 31
            bits = np.where(codes & self._top_code, bits, 0) | signs
        values: NDArray[np.float32] = bits.view(np.float32).reshape(-1)[:size]
        return values

    def _encode_slice(self, flat: NDArray[np.float32]) -> NDArray[np.uint8]:
        dropped = self._dropped_bits
        rows = np.pad(flat, (0, -len(flat) % BLOCK)).reshape(-1, BLOCK)
        rounded = np.abs(rows).view(np.uint32) + (1 << dropped - 1) >> dropped
        sizes = np.minimum(rounded.view(np.int32), self._magnitude_mask)
        sizes[np.isfinite(rows) & (sizes >= self.not_finite)] = self.not_finite - 1
        tops = sizes.max(axis=1, keepdims=True, initial=0)
        offsets = np.where(tops, np.maximum(tops - self._top_code, self.least_offset), 0).astype("<i4")
        codes = np.maximum(sizes - offsets, 0).astype(np.uint8) | (rows < 0).astype(np.uint8) << self.bits - 1
        return np.hstack((offsets.view(np.uint8), codes)).reshape(-1)[: self.packed_size(len(flat))]

    # The methods below emit LLVM IR. A value is stored in three steps: `dither`, `truncate`, and once the
    # block's greatest magnitude has given its offset, `code_of`.

    def header_at(self, b: Builder, address: Value, block: Value) -> Value:
        return pointer(b, b.add(address, b.mul(block, I64(self.block_bytes))), I32)

    def codes_at(self, b: Builder, address: Value, block: Value) -> Value:
        return pointer(
            b, b.add(address, b.add(b.mul(block, I64(self.block_bytes)), I64(HEADER))), self.storage
        )

    @property
    def storage(self) -> Any:
        return ir.IntType(self.bits)

    def value_of(self, b: Builder, code: Value, offset: Value) -> Value:
        shift = I32(self._dropped_bits)
        magnitude = self._top_code << self._dropped_bits
        base = b.shl(offset, shift)
        if not self.is_signed:
            return b.bitcast(b.add(b.shl(b.zext(code, I32), shift), base), F32)
        bits = b.and_(b.shl(b.sext(code, I32), shift), I32(1 << 31 | magnitude))
        is_zero = b.icmp_unsigned("==", b.and_(bits, I32(magnitude)), I32(0))
        return b.bitcast(b.select(is_zero, bits, b.add(bits, base)), F32)

    def dither(self, b: Builder, value: Value, noise: Value) -> Value:
        """Add noise to a float32, so that truncating it rounds without bias. `noise` is 32 random bits."""
        bits = b.add(b.bitcast(value, I32), b.lshr(noise, I32(32 - self._dropped_bits)))
        return b.bitcast(bits, F32)

    def truncate(self, b: Builder, value: Value) -> Value:
        """Return the sign, the exponent and the kept mantissa of a float32, in the low bits of an integer."""
        return b.lshr(b.bitcast(value, I32), I32(self._dropped_bits))

    def untruncate(self, b: Builder, truncated: Value) -> Value:
        return b.bitcast(b.shl(b.zext(truncated, I32), I32(self._dropped_bits)), F32)

    def magnitude(self, b: Builder, truncated: Value) -> Value:
        return b.and_(truncated, truncated.type(self._magnitude_mask))

    def offset_for(self, b: Builder, top: Value) -> Value:
        """Return the offset that gives the top code to `top`, the block's greatest magnitude."""
        offset = higher(b, b.sub(top, I32(self._top_code)), I32(self.least_offset))
        return b.select(b.icmp_unsigned("==", top, I32(0)), top, offset)

    def code_of(self, b: Builder, truncated: Value, offset: Value) -> Value:
        """Return the code of a truncated value in a block that has this offset.

        Below the block's range, a signed value becomes 0 and an unsigned one (a divisor) rounds up to the
        least in range. Both errors make the step smaller.
        """
        size = self.magnitude(b, truncated)
        word = truncated.type
        code = b.select(b.icmp_unsigned(">", size, offset), b.sub(size, offset), word(0))
        if self.is_signed:
            sign = b.and_(
                b.lshr(truncated, word(32 - self._dropped_bits - self.bits)), word(self._top_code + 1)
            )
            code = b.or_(code, sign)
        return b.trunc(code, self.storage)


_FORMATS = (
    BlockFormat("8bit", "8bit", is_signed=True, bits=8, mantissa_bits=3, least_offset=7),
    BlockFormat("unsigned 8bit", "8bit", is_signed=False, bits=8, mantissa_bits=3, least_offset=56),
)
BY_NAME = {codec.name: codec for codec in _FORMATS}
STATE_DTYPES = tuple(codec.name for codec in _FORMATS if codec.is_signed)


def format_of(dtype: str | None) -> BlockFormat | None:
    """Return the format of this name, or None for a dtype whose elements are stored one by one."""
    return BY_NAME.get(dtype or "")


def state_dtype_of(dtype: str) -> str:
    """Return the `state_dtype` that gives a slot this dtype."""
    return codec.state_dtype if (codec := format_of(dtype)) else dtype


def slot_dtype(state_dtype: str, is_signed: bool) -> str:
    """Return the dtype that a slot has under `state_dtype`."""
    matches = (
        codec.name for codec in _FORMATS if (codec.state_dtype, codec.is_signed) == (state_dtype, is_signed)
    )
    return next(matches, state_dtype)
