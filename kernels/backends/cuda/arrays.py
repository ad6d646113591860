"""The arrays that hold an optimizer's state on a GPU."""

import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.dtypes import ITEMSIZE, numpy_dtype
from ...interop.buffers import DEFAULT_STREAM, Buffer, make_layout
from ..arrays import on_host
from . import driver


class DeviceArray:
    """Dense memory on a GPU, zero at first. `cupy.asarray` and `torch.as_tensor` view it without a copy.

    They cannot view bfloat16, for which the CUDA array interface has no name. Every way of looking at it
    or changing it first waits for the GPU.
    """

    def __init__(self, device: int, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        self._device, self._strides = driver.device(device), strides
        address = 0
        if size := math.prod(shape) * ITEMSIZE[dtype]:
            address = self._device.allocate_zeros(size)
            weakref.finalize(self, self._device.free, address).atexit = False
        layout = make_layout(dtype, ITEMSIZE[dtype], shape, strides, device)
        self._fusestep_buffer = Buffer(address, layout, None, DEFAULT_STREAM)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._fusestep_buffer.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self._fusestep_buffer.layout.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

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
            "data": (self._fusestep_buffer.address, False),
            "strides": self._strides if self.size else None,
            "stream": None,
        }

    def copy_to_host(self) -> NDArray[Any]:
        return on_host(self._fusestep_buffer)

    def copy_to_device(self, values: Any) -> None:
        """Overwrite with a host array, or anything else that broadcasts to this shape."""
        memory = np.empty(self.nbytes, np.uint8)
        np.ndarray(self.shape, self.dtype, memory, 0, self._strides if self.size else None)[...] = values
        self._device.upload(self._fusestep_buffer.address, memory)

    def __setitem__(self, index: Any, values: Any) -> None:
        edited = self.copy_to_host()
        edited[index] = values
        self.copy_to_device(edited)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets memory of its own."""
        layout = self._fusestep_buffer.layout
        return DeviceArray, (layout.device, layout.dtype, self.shape, self._strides), (self.copy_to_host(),)

    def __setstate__(self, saved: tuple[NDArray[Any]]) -> None:
        self.copy_to_device(saved[0])

    def __repr__(self) -> str:
        layout = self._fusestep_buffer.layout
        return f"DeviceArray(shape={layout.shape}, dtype={layout.dtype}, device={layout.device})"
