"""The GPU, and each library that can put arrays on it."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels.arrays.block_array import BlockArray
from ..kernels.arrays.buffers import describe
from ..kernels.arrays.cuda import require_cuda
from ..kernels.backends import on_host
from ..kernels.formats.dtypes import FLOATS
from . import peers

_DELAY_CYCLES = 10_000_000  # about 5 ms


class Library(NamedTuple):
    put: Callable[[NDArray[Any]], Any]
    # This makes a new stream current, if the library has such a notion, and yields any `stream=` to pass.
    side_stream: Callable[[], contextlib.AbstractContextManager[Any]]
    dtypes: tuple[str, ...] = FLOATS[:3]
    put_param: Callable[[NDArray[Any]], Any] | None = None  # `put` for parameters, if arrays are immutable


def open_gpu() -> Any:
    """Open device 0, and return the module that wraps the CUDA driver."""
    try:
        require_cuda("the data")
        from ..kernels.backends.cuda import driver

        driver.device(0)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"no usable GPU: {error}") from None
    return driver


def torch_device() -> str | None:
    """Return the device on which to run torch's own code, or None if torch cannot use the GPU."""
    return "cuda" if peers.installed("torch") and __import__("torch").cuda.is_available() else None


def read(array: Any) -> NDArray[Any]:
    return np.array(array if isinstance(array, BlockArray) else on_host(describe(array, "an array")))


def own_array(array: NDArray[Any]) -> Any:
    """Copy `array` to a dense `DeviceArray` with the same memory order."""
    from ..kernels.backends.cuda.arrays import DeviceArray

    array = array.copy("K")
    return DeviceArray(0, array.dtype.name, array.shape, array.strides, content=array)


class InterfaceOnly:
    """A minimal GPU array. Like CuPy's and Numba's, it builds `__cuda_array_interface__` on each access."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._memory = own_array(array)
        self.shape = array.shape
        self._typestr = array.dtype.str
        self.dtype = array.dtype
        self.strides = self._memory.layout.strides
        self._address = self._memory.address

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self._typestr,
            "data": (self._address, False),
            "stream": 1,
        }


@contextlib.contextmanager
def raw_stream() -> Iterator[int]:
    driver = open_gpu()
    cu = driver.cu
    device = driver.device(0)
    with device.current():
        stream = driver.check(cu.cuStreamCreate(int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
    yield int(stream)
    with device.current():
        driver.check(cu.cuStreamDestroy(stream))


def _numba() -> Library:
    from numba import cuda

    streams = [0]

    @contextlib.contextmanager
    def side_stream() -> Iterator[None]:
        streams.append(cuda.stream())
        try:
            yield
        finally:
            streams.pop()

    return Library(lambda array: cuda.to_device(array, streams[-1]), side_stream)


def _torch() -> Library:
    import torch

    def put(array: NDArray[Any]) -> Any:
        tensor = peers.torch_tensor(array, "cuda")
        if torch.cuda.current_stream() == torch.cuda.default_stream():
            return tensor
        # The values arrive late, so a step that does not wait for this stream reads NaN.
        late = torch.full_like(tensor, torch.nan)
        torch.cuda._sleep(_DELAY_CYCLES)
        return late.copy_(tensor)

    return Library(put, lambda: torch.cuda.stream(torch.cuda.Stream()), FLOATS)


def _cupy() -> Library:
    import cupy

    @contextlib.contextmanager
    def side_stream() -> Iterator[None]:
        with cupy.cuda.Stream(non_blocking=True):
            yield

    return Library(lambda array: cupy.asarray(array).copy(), side_stream)


def _jax_has_a_gpu() -> bool:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # It would take most of the GPU's memory.
    return peers.installed("jax") and __import__("jax").default_backend() == "gpu"


def _jax() -> Library:
    import jax

    return Library(lambda array: jax.numpy.asarray(array) * 1, raw_stream, FLOATS[1:], own_array)


def libraries() -> dict[str, Library]:
    """Return the array libraries that are installed and built for CUDA."""
    found = {"interface only": Library(InterfaceOnly, raw_stream, FLOATS), "numba": _numba()}
    for name, is_present, make in (
        ("torch", torch_device() == "cuda", _torch),
        ("cupy", peers.installed("cupy"), _cupy),
        ("jax", _jax_has_a_gpu(), _jax),
    ):
        if is_present:
            found[name] = make()
    return found


def free_unused_memory() -> None:
    """Give back to the driver what torch's and CuPy's pools hold but do not use."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
