"""The arrays that hold quantized state."""

import math
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from ..formats.blockwise import BLOCK, BY_NAME, BlockFormat
from ..formats.layout import Buffer, make_layout
from .buffers import describe
from .located import OwnArray


def as_quantized(packed: Buffer, shape: tuple[int, ...], own: BlockFormat, label: str) -> Buffer:
    """Return a buffer of bytes as quantized state of this shape."""
    layout, size = packed.layout, own.packed_size(math.prod(shape))
    if (layout.dtype, layout.shape) != ("uint8", (size,)) or not layout.is_c_contiguous:
        raise ValueError(
            f"{label} is {layout.dtype}{layout.shape}, but {own.bits}-bit state of shape {shape} "
            f"is {size} bytes"
        )
    return packed._replace(layout=make_layout(own.name, 1, shape, None, layout.device, layout.writable))


class BlockArray(OwnArray, NDArrayOperatorsMixin):
    """An array of block-quantized state.

    `np.asarray` gives its values as a read-only float32 copy. Assignment and `*=` encode new values.
    """

    __module__ = "fusestep.kernels.pickled_names"
    dtype = np.dtype(np.float32)

    def __init__(self, packed: Any, shape: tuple[int, ...], kind: str) -> None:
        """Wrap `packed`, a NumPy array or `DeviceArray` of bytes in the block format named `kind`."""
        self.format = BY_NAME[kind]
        buffer = as_quantized(describe(packed, "quantized state"), shape, self.format, "the array")
        super().__init__(buffer.address, buffer.layout, buffer.stream)
        self._bytes, self.shape, self.size, self.kind = packed, shape, buffer.layout.size, kind
        self.ndim, self.nbytes = len(shape), self.format.packed_size(self.size)

    def packed(self) -> NDArray[np.uint8]:
        """Return the encoded bytes, which are a copy if the array is on a GPU."""
        found: NDArray[np.uint8] = (
            self._bytes if isinstance(self._bytes, np.ndarray) else self._bytes.copy_to_host()
        )
        return found

    def tobytes(self) -> bytes:
        return self.packed().tobytes()

    def copy(self) -> "BlockArray":
        """Return a copy in host memory."""
        return BlockArray(np.array(self.packed()), self.shape, self.kind)

    def flat_copy(self, start: int, stop: int) -> "BlockArray":
        """Return a 1-D host copy of the elements from `start` to `stop`, which must cover whole blocks."""
        assert start == stop or not start % BLOCK
        return BlockArray(
            self.packed()[self.format.packed_size(start) : self.format.packed_size(stop)].copy(),
            (stop - start,),
            self.kind,
        )

    def copy_to_host(self) -> NDArray[np.float32]:
        return self.format.decode(self.packed(), self.size).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"{self.format.bits}-bit state can only be read as a copy")
        values = self.copy_to_host().astype(dtype or self.dtype, copy=False)
        values.flags.writeable = bool(copy)  # A caller who expects a view would silently lose any write.
        return values

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        def decoded(array: Any) -> Any:
            return array.copy_to_host() if isinstance(array, BlockArray) else array

        if method == "at":  # It would write to a copy.
            return NotImplemented
        if targets := options.get("out", ()):
            options["out"] = tuple(map(decoded, targets))
        result = getattr(ufunc, method)(*map(decoded, inputs), **options)
        for target, values in zip(targets, options.get("out", ()), strict=True):
            if isinstance(target, BlockArray):
                target[...] = values
        return targets[0] if len(targets) == 1 else result

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __setitem__(self, index: Any, values: Any) -> None:
        edited = self.copy_to_host()
        edited[index] = values
        self._bytes[...] = self.format.encode(edited)

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, BlockArray):
            return np.asarray(self) == other
        return (self.shape, self.kind, self.tobytes()) == (other.shape, other.kind, other.tobytes())

    def __ne__(self, other: object) -> Any:
        return np.logical_not(self == other)

    def __reduce__(self) -> tuple[Any, ...]:
        own = self._bytes.copy() if isinstance(self._bytes, np.ndarray) else self._bytes
        return BlockArray, (own, self.shape, self.kind)

    def __repr__(self) -> str:
        return f"BlockArray(shape={self.shape}, nbytes={self.nbytes})"
