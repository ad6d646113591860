"""The CPU, the emulated GPU and a real GPU behind one pair of methods, `put` and `get`."""

import ctypes
import functools
import shutil
import sys
import types
import weakref

import numpy as np
import pytest

from fusestep.kernels.arrays import dlpack
from fusestep.kernels.arrays.cuda import require_cuda


def with_memory(array):
    """A copy of the bytes that an array spans, with its alignment, and the first element's offset in them."""
    low, high = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    padding = low % 16 * bool(array.size)
    content = np.frombuffer(bytes(padding) + ctypes.string_at(low, high - low), np.uint8)
    return content, array.ctypes.data - low + padding


class GpuArray:
    """A foreign CUDA array, in an allocation that ends where it does."""

    def __init__(self, array, ordinal=0, stream=1, inside=None):
        from fusestep.kernels.backends.cuda import driver

        require_cuda("a test's array")
        self.shape, self.dtype, self.strides, self.stream = array.shape, array.dtype, array.strides, stream
        self.writable, self.device = array.flags.writeable, driver.device(ordinal)
        if inside:
            self.base, host = inside
            self.start, self.size = self.base.start, self.base.size
            self.offset = self.base.offset + array.ctypes.data - host.ctypes.data
            return
        content, self.offset = with_memory(array)
        self.start, self.size = self.device.allocate(content.size) if content.size else 0, content.size
        self.device.upload(self.start, content)
        if self.start:
            self.release = weakref.finalize(self, self.device.free, self.start)
            self.release.atexit = False

    @property
    def __cuda_array_interface__(self):
        data = (self.start + self.offset, not self.writable)
        layout = {"shape": self.shape, "strides": self.strides, "typestr": self.dtype.str}
        return {"version": 3, "data": data, "stream": self.stream, **layout}

    def copy_to_host(self):
        content = np.empty(self.size, np.uint8)
        self.device.download(content, self.start)
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        return np.ndarray(self.shape, self.dtype, content, self.offset, self.strides)

    def __setitem__(self, index, values):
        content = np.empty(self.size, np.uint8)
        self.device.download(content, self.start)
        np.ndarray(self.shape, self.dtype, content, self.offset, self.strides)[index] = values
        self.device.upload(self.start, content)


class Cpu:
    is_gpu = False

    def put(self, array):
        """A copy with the same strides and alignment."""
        content, offset = with_memory(array)
        copy = np.ndarray(
            array.shape, array.dtype, content.copy(), offset, array.strides if array.size else None
        )
        copy.flags.writeable = array.flags.writeable
        return copy

    def views(self, array, *selectors):
        """The array on this device, then each `selector(array)` as a view of it."""
        base = self.put(array)
        return base, *(selector(base) for selector in selectors)

    def full(self, shape, value, dtype="float32"):
        return self.put(np.full(shape, value, dtype))

    def array(self, values, dtype="float32"):
        return self.put(np.array(values, dtype))

    def get(self, array):
        return array.copy_to_host() if hasattr(array, "copy_to_host") else np.array(array)

    def read(self, array):
        return self.get(array).astype(np.float64)


class Gpu(Cpu):
    is_gpu = True

    def put(self, array):
        return GpuArray(array)

    def views(self, array, *selectors):
        base = self.put(array)
        return base, *(GpuArray(selector(array), inside=(base, array)) for selector in selectors)


def require_cuda_compiler():
    pytest.importorskip("numba_cuda", reason="needs the `cuda-tools` extra")
    from fusestep.kernels.backends.cuda.compiler import toolchain

    try:
        toolchain()
    except ValueError as error:
        pytest.skip(str(error))


@functools.cache
def emulated_driver():
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the emulated GPU needs Linux and a C compiler")
    if real_gpu.cache_info().currsize:
        pytest.skip("this process uses a real GPU; run `pytest -m gpu` on its own")
    pytest.importorskip("numba_cuda", reason="needs the `cuda-tools` extra")
    from .standin import Driver

    driver = Driver()
    require_cuda_compiler()
    return driver


@functools.cache
def real_gpu():
    if emulated_driver.cache_info().currsize:
        pytest.skip("this process uses the emulated GPU; run `pytest -m gpu` on its own")
    try:
        require_cuda("a test's array")
    except ValueError as error:
        pytest.skip(str(error))
    return Gpu()


def torch_on_the_standin(monkeypatch, stream=0):
    """`convert(gpu_array)`: a real CUDA tensor over it. torch's CPU build can only describe it."""
    torch = pytest.importorskip("torch")
    current = types.SimpleNamespace(cuda_stream=stream)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current)

    def convert(array):
        owner = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
        capsule = torch.utils.dlpack.to_dlpack(owner)
        exported = dlpack._Tensor.from_address(dlpack._capsule_pointer(capsule, b"dltensor"))
        exported.data, exported.device_type = array.__cuda_array_interface__["data"][0], 2
        tensor = torch.utils.dlpack.from_dlpack(capsule)
        tensor.memory = array
        return tensor

    return convert


def tensors(count, value=1, size=5):
    return [Gpu().full(size, value) for _ in range(count)]
