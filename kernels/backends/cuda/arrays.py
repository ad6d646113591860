"""fusestep's own arrays on a GPU: views of raw memory, and an optimizer's state."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from ...arrays.block_array import BlockArray
from ...arrays.buffers import describe, is_torch
from ...arrays.cuda import check, is_cupy, require_cuda
from ...arrays.located import CUPYS_STREAM, DESCRIBED_STREAM, HIDDEN_STREAM, OwnArray
from ...arrays.views import typed_view
from ...common.records import address_of
from ...formats.dtypes import ITEMSIZE, numpy_dtype
from ...formats.layout import DEFAULT_STREAM, Buffer, dense_strides, extent, make_layout, memory_order
from . import driver
from .blocks import Block, BlockMemory

_ALIGNMENT, _SMALLEST_SLAB, _LARGEST_SLAB = 256, 1 << 16, 1 << 26  # bytes


def download(buffer: Buffer) -> NDArray[Any]:
    low, high = extent(buffer.layout)
    memory = np.empty(high - low, np.uint8)
    driver.device(buffer.layout.device).download(memory, buffer.address + low)
    return typed_view(Buffer(address_of(memory) - low, buffer.layout._replace(writable=True), memory))


def download_together(buffers: Sequence[Buffer]) -> list[NDArray[Any]]:
    """Return a host copy of each of these buffers on one GPU, with no more waiting than one would take."""
    device = driver.device(buffers[0].layout.device)
    extents = [extent(buffer.layout) for buffer in buffers]
    starts = np.cumsum([0, *(high - low for low, high in extents)]).tolist()
    memory = np.empty(starts[-1], np.uint8)
    gathered = BlockMemory(device, block := Block())
    gathered.grow(memory.nbytes)
    device.synchronize()
    with device.current():
        for buffer, (low, high), start in zip(buffers, extents, starts, strict=False):
            if high > low:
                check(cu.cuMemcpyDtoDAsync(block.address + start, buffer.address + low, high - low, 0))
    device.download(memory, block.address)
    return [
        typed_view(Buffer(address_of(memory) + start - low, buffer.layout, memory))
        for buffer, (low, _), start in zip(buffers, extents, starts, strict=False)
    ]


def upload_for_a_step(ordinal: int, values: NDArray[Any]) -> Buffer:
    """Return a copy of a small host array on a GPU, without waiting.

    The memory is reused once the buffer is dropped. That is safe because all our work on a GPU is in order.
    """
    device = driver.device(ordinal)
    values = np.ascontiguousarray(values)
    memory = BlockMemory(device, block := Block())
    memory.grow(values.nbytes)
    device.send(block.address, values)
    return Buffer(
        block.address, make_layout(values.dtype.name, values.itemsize, values.shape, None, ordinal), memory
    )


class _Slab:
    """One zeroed allocation, which is freed when the last array in it is."""

    def __init__(self, device: driver.Device, size: int) -> None:
        self.address = device.allocate_zeros(size)
        self.size = size
        self.used = 0
        weakref.finalize(self, device.free, self.address).atexit = False


class Slabs:
    """Packs an optimizer's state into few allocations, since each is slow and each free waits for the GPU."""

    def __init__(self) -> None:
        self._open: Callable[[], _Slab | None] = lambda: None

    def take(self, device: driver.Device, size: int) -> tuple[_Slab, int]:
        size = -(-size // _ALIGNMENT) * _ALIGNMENT
        slab = self._open()
        if size > _LARGEST_SLAB // 4:
            slab = _Slab(device, size)
        elif slab is None or slab.used + size > slab.size:
            grown = min(2 * slab.size, _LARGEST_SLAB) if slab else _SMALLEST_SLAB
            self._open = weakref.ref(slab := _Slab(device, max(grown, size)))
        slab.used += size
        return slab, slab.address + slab.used - size


class _OnDevice(OwnArray):
    """Memory on a GPU. `cupy.asarray` and `torch.as_tensor` view it without a copy.

    They cannot view bfloat16, for which the CUDA array interface has no name. Every way of reading or
    changing the array first waits for the GPU.
    """

    def __init__(self, buffer: Buffer) -> None:
        super().__init__(buffer.address, buffer.layout, DEFAULT_STREAM)
        self._owner = buffer.owner
        self._device = driver.device(buffer.layout.device)
        self._strides = buffer.layout.strides

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.layout.dtype)

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._device.synchronize()  # The stream of the last step may be gone, so none can be named.
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address, not self.layout.writable),
            "strides": self._strides if self.size else None,
            "stream": None,
        }

    def copy_to_host(self) -> NDArray[Any]:
        return download(self.buffer())

    def read_bytes(self, start: int, stop: int) -> NDArray[np.uint8]:
        self._device.download(memory := np.empty(stop - start, np.uint8), self.buffer().address + start)
        return memory

    def write_bytes(self, start: int, content: NDArray[np.uint8]) -> None:
        if not self.layout.writable:
            raise ValueError("the array is read-only")
        self._device.upload(self.buffer().address + start, content)

    def __repr__(self) -> str:
        layout = self.layout
        return f"{type(self).__name__}(shape={layout.shape}, dtype={layout.dtype}, device={layout.device})"


class DeviceView(_OnDevice):
    """Someone else's memory on a GPU. A step is ordered with their work, just as it would be for `source`."""

    def __init__(self, buffer: Buffer, source: Any) -> None:
        """`source` is the array that has the memory, or None for an address, which names no stream."""
        super().__init__(buffer)
        self._source = source
        if source is None:
            self.followed = HIDDEN_STREAM
        elif is_cupy(source):
            self.followed = CUPYS_STREAM
        else:
            self.followed = DESCRIBED_STREAM
        self.follow_stream(self.followed)

    def buffer(self) -> Buffer:
        if self._source is None:
            return super().buffer()._replace(hides_stream=True)
        # An interface may name another stream by now, and only a new DLPack export waits for the latest work.
        now = describe(self._source, "the source of a view")
        if is_torch(self._source) and now.address != self.address:  # torch cannot pin a storage on a GPU.
            raise ValueError("the source of a view has been resized, which freed its memory; make a new view")
        return Buffer(
            self.address, self.layout, (self, now.owner), now.stream, now.unordered, now.hides_stream
        )


class BlockView(BlockArray):
    """Quantized state in someone else's memory on a GPU. A step is ordered as for the view of its bytes."""

    def __init__(self, packed: DeviceView, shape: tuple[int, ...], kind: str) -> None:
        super().__init__(packed, shape, kind)
        self._view = packed
        self.follow_stream(packed.followed)

    def buffer(self) -> Buffer:
        return self._view.buffer()._replace(layout=self.layout)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle or copy the state by value, so that the copy gets memory of its own."""
        packed = DeviceArray(self.layout.device, "uint8", (self.nbytes,), (1,), content=self.packed())
        return BlockArray, (packed, self.shape, self.kind)


class DeviceArray(_OnDevice):
    """Dense memory on a GPU that fusestep has allocated."""

    __module__ = "fusestep.kernels.pickled_names"

    def __init__(
        self,
        device: int,
        dtype: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        slabs: Slabs | None = None,
        content: float | NDArray[Any] = 0.0,
    ) -> None:
        require_cuda("the state")
        layout = make_layout(dtype, ITEMSIZE[dtype], shape, strides, device)
        slab = None
        address = 0
        if layout.size:
            slab, address = (slabs or Slabs()).take(driver.device(device), layout.size * layout.itemsize)
        super().__init__(Buffer(address, layout, slab))
        self._strides = dense_strides(shape, layout.itemsize, memory_order(layout))
        if isinstance(content, np.ndarray) or content != 0:
            self._device.fill(address, self._as_bytes(content))

    def copy_to_device(self, values: Any) -> None:
        """Overwrite with a host array, or anything else that broadcasts to this shape."""
        self._device.upload(self.address, self._as_bytes(values))

    def _as_bytes(self, values: Any) -> NDArray[np.uint8]:
        memory = np.empty(self.nbytes, np.uint8)
        np.ndarray(self.shape, self.dtype, memory, 0, self._strides if self.size else None)[...] = values
        return memory

    def __setitem__(self, index: Any, values: Any) -> None:
        if index is ...:
            return self.copy_to_device(values)
        edited = self.copy_to_host()
        edited[index] = values
        self.copy_to_device(edited)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle or copy the array by value, so that the copy gets memory of its own."""
        layout = self.layout
        return DeviceArray, (layout.device, layout.dtype, self.shape, self._strides), (self.copy_to_host(),)

    def __setstate__(self, saved: tuple[NDArray[Any]]) -> None:
        self.copy_to_device(saved[0])
