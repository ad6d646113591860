"""The arrays that hold quantized state."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from ..formats.blockwise import BLOCK, BY_NAME, BlockFormat
from ..formats.layout import Buffer, dense_strides, make_layout
from .buffers import describe
from .located import OwnArray


def _as_quantized(packed: Buffer, shape: tuple[int, ...], codec: BlockFormat, label: str) -> Buffer:
    """Return a buffer of bytes as quantized state of this shape."""
    layout = packed.layout
    size = codec.packed_size(math.prod(shape))
    if (layout.dtype, layout.shape) != ("uint8", (size,)) or not layout.is_c_contiguous:
        raise ValueError(
            f"{label} is {layout.dtype}{layout.shape}, but {codec.bits}-bit state of shape {shape} "
            f"is {size} bytes"
        )
    return packed._replace(layout=make_layout(codec.name, 1, shape, None, layout.device, layout.writable))


class BlockArray(OwnArray, NDArrayOperatorsMixin):
    """An array of block-quantized state.

    `np.asarray` gives its values as a read-only float32 copy. Assignment and `*=` encode new values.
    """

    __module__ = "fusestep.kernels.pickled_names"
    dtype = np.dtype(np.float32)

    def __init__(self, packed: Any, shape: tuple[int, ...], kind: str) -> None:
        """Wrap `packed`, a NumPy array or `DeviceArray` of bytes in the block format named `kind`."""
        self.format = BY_NAME[kind]
        buffer = _as_quantized(describe(packed, "quantized state"), shape, self.format, "the array")
        super().__init__(buffer.address, buffer.layout, buffer.stream)
        self._bytes = packed
        self.shape = shape
        self.size = buffer.layout.size
        self.kind = kind
        self.ndim = len(shape)
        self.nbytes = self.format.packed_size(self.size)

    def packed(self) -> NDArray[np.uint8]:
        """Return the encoded bytes, which are a copy if the array is on a GPU."""
        return self._bytes_of(0, self.size)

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
        copies: dict[int, NDArray[np.float32]] = {}

        def decoded(array: Any) -> Any:
            if isinstance(array, BlockArray) and id(array) not in copies:
                copies[id(array)] = array.copy_to_host()
            return copies.get(id(array), array)

        if method == "at":  # It would write to a copy.
            return NotImplemented
        if targets := options.get("out", ()):
            options["out"] = tuple(map(decoded, targets))
        result = getattr(ufunc, method)(*map(decoded, inputs), **options)
        for target, values in zip(targets, options.get("out", ()), strict=True):
            if isinstance(target, BlockArray):
                target._write(0, values)
        return targets[0] if len(targets) == 1 else result

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        _, _, view, rest = self._read(index)
        view.flags.writeable = False
        return view[rest]

    def __setitem__(self, index: Any, values: Any) -> None:
        start, decoded, view, rest = self._read(index)
        view[rest] = values
        self._write(start, decoded)

    def _read(self, index: Any) -> tuple[int, NDArray[np.float32], NDArray[np.float32], Any]:
        """Decode the blocks that `index` may select.

        Return their first element, their values, a view of those, and the index that is left to apply to it.
        """
        by_axis = index if type(index) is tuple else (index,)
        is_basic = all(
            item is ... or type(item) in (int, slice) or isinstance(item, np.integer) for item in by_axis
        )
        if not is_basic or not self.size:
            return 0, (values := self.copy_to_host()), values, index
        # Indexing an array of one-byte elements shows which range is selected. Its memory is never touched.
        whole = np.lib.stride_tricks.as_strided(
            np.empty(1, np.uint8), self.shape, dense_strides(self.shape, 1)
        )
        has_ellipsis = any(item is ... for item in by_axis)
        chosen = whole[by_axis if has_ellipsis else (*by_axis, ...)]
        if not chosen.size:
            return 0, np.empty(0, np.float32), np.empty(chosen.shape, np.float32), ...
        low, high = (end - whole.ctypes.data for end in np.lib.array_utils.byte_bounds(chosen))
        start = low - low % BLOCK
        stop = min(high + -high % BLOCK, self.size)
        values = self.format.decode(self._bytes_of(start, stop), stop - start)
        offset = chosen.ctypes.data - whole.ctypes.data - start
        strides = np.multiply(chosen.strides, 4)
        view = np.ndarray(chosen.shape, np.float32, values, 4 * offset, tuple(strides.tolist()))
        return start, values, view, ... if has_ellipsis else ()

    def _bytes_of(self, start: int, stop: int) -> NDArray[np.uint8]:
        """Return the bytes of whole blocks, which are a copy if the array is on a GPU."""
        first = self.format.packed_size(start)
        last = self.format.packed_size(stop)
        packed: Any = self._bytes
        found: NDArray[np.uint8] = (
            packed[first:last] if isinstance(packed, np.ndarray) else packed.read_bytes(first, last)
        )
        return found

    def _write(self, start: int, values: NDArray[np.float32]) -> None:
        if isinstance(self._bytes, np.ndarray):
            self.format.encode(values, self._bytes_of(start, start + values.size))
        elif values.size:
            self._bytes.write_bytes(self.format.packed_size(start), self.format.encode(values))

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, BlockArray):
            return np.asarray(self) == other
        return (self.shape, self.kind, self.tobytes()) == (other.shape, other.kind, other.tobytes())

    def __ne__(self, other: object) -> Any:
        return np.logical_not(self == other)

    def __reduce__(self) -> tuple[Any, ...]:
        packed = self._bytes.copy() if isinstance(self._bytes, np.ndarray) else self._bytes
        return BlockArray, (packed, self.shape, self.kind)

    def __repr__(self) -> str:
        return f"BlockArray(shape={self.shape}, nbytes={self.nbytes})"


class TorchBlocks(BlockArray):
    """A `BlockArray` whose bytes are a torch tensor, which torch may move or use on any stream."""

    def __init__(self, codes: Any, shape: Sequence[int], kind: str) -> None:
        super().__init__(codes, tuple(shape), kind)
        self.codes = codes

    def point_at(self, codes: Any, shape: Sequence[int]) -> None:
        """Follow bytes that have moved. A step knows this object by identity, and reads it each time."""
        TorchBlocks.__init__(self, codes, shape, self.kind)

    def packed(self) -> NDArray[np.uint8]:
        found: NDArray[np.uint8] = self.codes.cpu().numpy()
        return found

    def buffer(self) -> Buffer:
        return super().buffer()._replace(stream=describe(self.codes, "8-bit state").stream)
