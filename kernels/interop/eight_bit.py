"""The arrays that hold 8-bit state."""

import math
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from ..common.eight_bit import BLOCK, decode, encode, packed_size
from ..common.layout import Buffer, is_c_contiguous, make_layout
from .buffers import describe
from .located import OwnArray


def as_eight_bit(packed: Buffer, shape: tuple[int, ...], dtype: str, label: str) -> Buffer:
    layout, size = packed.layout, packed_size(math.prod(shape))
    if (layout.dtype, layout.shape) != ("uint8", (size,)) or not is_c_contiguous(layout):
        raise ValueError(
            f"{label} is {layout.dtype}{layout.shape}, but 8-bit state of shape {shape} is {size} bytes"
        )
    return packed._replace(layout=make_layout(dtype, 1, shape, None, layout.device, layout.writable))


class EightBitArray(OwnArray, NDArrayOperatorsMixin):
    """`np.asarray` gives its values as a read-only float32 copy. Assignment and `*=` encode new ones."""

    dtype = np.dtype(np.float32)

    def __init__(self, packed: Any, shape: tuple[int, ...], kind: str) -> None:
        """`packed` is a NumPy array of bytes, or one of ours on a GPU."""
        buffer = as_eight_bit(describe(packed, "8-bit state"), shape, kind, "the array")
        super().__init__(buffer.address, buffer.layout, buffer.stream)
        self._bytes, self.shape, self.size, self.kind = packed, shape, buffer.layout.size, kind
        self.ndim, self.nbytes = len(shape), packed_size(self.size)

    def packed(self) -> NDArray[np.uint8]:
        """Its bytes. They are a copy if it is on a GPU."""
        found: NDArray[np.uint8] = (
            self._bytes if isinstance(self._bytes, np.ndarray) else self._bytes.copy_to_host()
        )
        return found

    def tobytes(self) -> bytes:
        return self.packed().tobytes()

    def copy(self) -> "EightBitArray":
        """On the host."""
        return EightBitArray(np.array(self.packed()), self.shape, self.kind)

    def flat_copy(self, start: int, stop: int) -> "EightBitArray":
        """Of whole blocks."""
        assert start == stop or not start % BLOCK
        return EightBitArray(
            self.packed()[packed_size(start) : packed_size(stop)].copy(), (stop - start,), self.kind
        )

    def copy_to_host(self) -> NDArray[np.float32]:
        return decode(self.packed(), self.size, self.kind).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("8-bit state can only be read as a copy")
        values = self.copy_to_host().astype(dtype or self.dtype, copy=False)
        values.flags.writeable = bool(copy)  # Whoever writes to what may be a view would lose the change.
        return values

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        def decoded(array: Any) -> Any:
            return array.copy_to_host() if isinstance(array, EightBitArray) else array

        if method == "at":  # It would write to a copy.
            return NotImplemented
        if targets := options.get("out", ()):
            options["out"] = tuple(map(decoded, targets))
        result = getattr(ufunc, method)(*map(decoded, inputs), **options)
        for target, values in zip(targets, options.get("out", ()), strict=True):
            if isinstance(target, EightBitArray):
                target[...] = values
        return targets[0] if len(targets) == 1 else result

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __setitem__(self, index: Any, values: Any) -> None:
        edited = self.copy_to_host()
        edited[index] = values
        self._bytes[...] = encode(edited, self.kind)

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, EightBitArray):
            return np.asarray(self) == other
        return (self.shape, self.kind, self.tobytes()) == (other.shape, other.kind, other.tobytes())

    def __ne__(self, other: object) -> Any:
        return np.logical_not(self == other)

    def __reduce__(self) -> tuple[Any, ...]:
        own = self._bytes.copy() if isinstance(self._bytes, np.ndarray) else self._bytes
        return EightBitArray, (own, self.shape, self.kind)

    def __repr__(self) -> str:
        return f"EightBitArray(shape={self.shape}, nbytes={self.nbytes})"
