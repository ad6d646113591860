"""Matrix products by the library that owns the arrays, on their device and stream: NumPy, torch or CuPy."""

import contextlib
import functools
import importlib
import math
import os
import sys
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba.core.registry import cpu_target

from ..formats.dtypes import ITEMSIZE
from ..formats.layout import CPU, DEFAULT_STREAM
from .buffers import describe, is_torch
from .cuda import cupy_stream, torch_stream

Pair = tuple[Any, Any]
_CUPY_FULL_PRECISION = (1, 2, 4, 5)  # its compute types DEFAULT, PEDANTIC, FP32 and FP64
_CUBLAS_FULL_PRECISION = (0, 2)  # its math modes DEFAULT and PEDANTIC


class Products:
    """NumPy's. It holds the memory that the kernels write the matrices to, and scratch for the products."""

    library: Any = np

    def __init__(self, device: int, stream: int) -> None:
        self.device = device
        self._stream = stream
        self._matrices: Any = ()
        self._spare: Any = ()
        self._matrix_bytes = 0

    def reserve(self, matrix_bytes: int, spare_bytes: int) -> None:
        with self._on_stream():
            if matrix_bytes > self._matrix_bytes:
                self._matrices = self._new_matrices(matrix_bytes)
                self._matrix_bytes = matrix_bytes
            if spare_bytes > len(self._spare):
                self._spare = self._new_bytes(spare_bytes)

    @property
    def address(self) -> int:
        return describe(self._matrices, "").address

    @contextlib.contextmanager
    def opened(self, shape: tuple[int, ...], dtype: str) -> Iterator[Any]:
        """Yield what the kernels have written at `address`. They see what the block makes of it."""
        with self._on_stream(), np.errstate(all="ignore"):
            yield self._typed(self._matrices, 0, shape, dtype)

    def scratch(self, dtype: str, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
        arrays = []
        start = 0
        for shape in shapes:
            arrays.append(self._typed(self._spare, start, shape, dtype))
            start += arrays[-1].nbytes
        return arrays

    def is_faster_in_bfloat16(self) -> bool:
        return False

    def shortens_float32(self) -> bool:
        """Return whether a product may now round its float32 inputs to fewer bits, as TF32 does."""
        return False

    @property
    def is_on_host(self) -> bool:
        """Whether the host can read the matrices without waiting for a GPU."""
        return self.device == CPU

    def norms_of(self, matrices: Any) -> list[float]:
        """Return the norms of matrices that are on the host. Those of float64 ones may leave its range."""
        squares = np.einsum("kij,kij->k", matrices, matrices, dtype="float64")
        return [*map(math.sqrt, squares.tolist())]

    def divide(self, matrices: Any, divisors: Sequence[float]) -> None:
        """Divide matrices that are on the host. On a GPU, the upload of the divisors would wait."""
        values = np.asarray(matrices)
        values /= np.asarray(divisors, values.dtype)[:, None, None]

    def add_to_diagonals(self, squares: Any, number: float) -> None:
        squares.reshape(len(squares), -1)[:, :: squares.shape[1] + 1] += number

    def convert(self, source: Any, target: Any, dtype: str, spare: Any) -> None:
        """Copy `source` to `target`, in `dtype`. `spare` is like `target`, and may be overwritten."""
        target[...] = source
        if dtype == "bfloat16":
            self._round_to_bfloat16(target, spare)

    def add_product(self, out: Any, base: Any, beta: float, pair: Pair, alpha: float, spare: Any) -> None:
        """Set `out` to `beta * base + alpha * pair[0] @ pair[1]`, in bfloat16. `spare` may be `base`."""
        self.library.matmul(*pair, out=out)
        out *= alpha
        if beta:
            out += self.library.multiply(base, beta, out=spare)
        self._round_to_bfloat16(out, spare)

    def _round_to_bfloat16(self, values: Any, spare: Any) -> None:
        """BLAS has no bfloat16, so float32 arrays hold its values."""
        bits = values.view("uint32")
        rounded = self.library.right_shift(bits, 16, out=spare.view("uint32"))
        rounded &= 1
        rounded += 0x7FFF
        rounded += bits
        rounded &= 0xFFFF0000
        values *= 0  # This keeps a NaN, which the carry could have turned into 0.
        values += spare

    def _new_matrices(self, size: int) -> Any:
        return self._new_bytes(size)

    def _new_bytes(self, size: int) -> Any:
        return self.library.empty(size, "uint8")

    def _typed(self, memory: Any, start: int, shape: tuple[int, ...], dtype: str) -> Any:
        dtype = "float32" if dtype == "bfloat16" else dtype
        return memory[start : start + math.prod(shape) * ITEMSIZE[dtype]].view(dtype).reshape(shape)

    def _on_stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


class CupyProducts(Products):
    @property
    def library(self) -> Any:
        return sys.modules["cupy"]

    def shortens_float32(self) -> bool:
        cuda = self.library.cuda
        try:
            compute_type = self.library._core.get_compute_type("float32")  # It follows CUPY_TF32.
            math_mode = cuda.cublas.getMathMode(cuda.Device(self.device).cublas_handle)
        except AttributeError:  # CuPy does not promise to keep these.
            return True
        is_full = compute_type in _CUPY_FULL_PRECISION and math_mode in _CUBLAS_FULL_PRECISION
        return not is_full or _is_tf32_forced()

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        with self.library.cuda.Device(self.device), self._switch_stream():
            yield

    def _switch_stream(self) -> Any:
        cuda = self.library.cuda
        if self._stream == cupy_stream(self.device):
            return contextlib.nullcontext()
        if hasattr(cuda.Stream, "from_external"):  # CuPy 14 has this, and deprecates `ExternalStream`.
            return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, self._stream)))
        return cuda.ExternalStream(self._stream)


class TorchProducts(Products):
    def __init__(self, device: int, stream: int) -> None:
        super().__init__(device, stream)
        self.library = sys.modules["torch"]
        self._place = "cpu" if device == CPU else f"cuda:{device}"

    def is_faster_in_bfloat16(self) -> bool:
        if self.device != CPU:
            return bool(self.library.cuda.get_device_capability(self.device) >= (8, 0))
        features = cpu_target.target_context.codegen().magic_tuple()[2]
        return multiplies_bfloat16(features) and self.library.backends.mkldnn.is_available()

    @contextlib.contextmanager
    def opened(self, shape: tuple[int, ...], dtype: str) -> Iterator[Any]:
        with (
            self.library.autocast(self._place.partition(":")[0], enabled=False),
            super().opened(shape, dtype) as matrices,
        ):
            yield matrices

    def shortens_float32(self) -> bool:
        torch = self.library
        if _is_onednn_relaxed() if self.device == CPU else _is_tf32_forced():
            return True
        backend = torch.backends.mkldnn if self.device == CPU else torch.backends.cuda
        try:
            return backend.matmul.fp32_precision not in ("none", "ieee")
        except AttributeError:  # Before torch 2.9 there is one setting. Later, asking for it can raise.
            return bool(torch.get_float32_matmul_precision() != "highest")

    def norms_of(self, matrices: Any) -> list[float]:
        if matrices.dtype != self.library.float64:  # torch would first make a float64 copy.
            return super().norms_of(matrices.numpy())
        found: list[float] = self.library.linalg.vector_norm(matrices, dim=(1, 2)).tolist()
        return found

    def convert(self, source: Any, target: Any, dtype: str, spare: Any) -> None:
        target.copy_(source)

    def add_product(self, out: Any, base: Any, beta: float, pair: Pair, alpha: float, spare: Any) -> None:
        left, right = pair
        if len(out) == 1:  # A lone matrix takes the calls that torch's Muon makes, which are tuned for it.
            self.library.addmm(base[0], left[0], right[0], beta=beta, alpha=alpha, out=out[0])
        else:
            self.library.baddbmm(base, left, right, beta=beta, alpha=alpha, out=out)

    def _new_bytes(self, size: int) -> Any:
        return self.library.empty(size, dtype=self.library.uint8, device=self._place)

    def _typed(self, memory: Any, start: int, shape: tuple[int, ...], dtype: str) -> Any:
        used = memory[start : start + math.prod(shape) * ITEMSIZE[dtype]]
        return used.view(getattr(self.library, dtype)).reshape(shape)

    def _on_stream(self) -> contextlib.AbstractContextManager[Any]:
        if self.device == CPU or self._stream == torch_stream(self.device):
            return contextlib.nullcontext()
        cuda = self.library.cuda
        if self._stream == DEFAULT_STREAM:  # torch takes its handle, which is odd, for one of its own ids.
            stream = cuda.default_stream(self._place)
        else:
            stream = cuda.ExternalStream(self._stream, self._place)
        switch: contextlib.AbstractContextManager[Any] = cuda.stream(stream)
        return switch


class ProductsOnTheHost(Products):
    """Multiplies a GPU's matrices on the host, when no installed library can multiply them on the GPU.

    `allocate(size)` returns the `DeviceArray` that holds them between products.
    """

    allocate: Any
    is_on_host = True

    def _new_matrices(self, size: int) -> Any:
        return self.allocate(size)

    @contextlib.contextmanager
    def opened(self, shape: tuple[int, ...], dtype: str) -> Iterator[Any]:
        copy = self._matrices.read_bytes(0, math.prod(shape) * ITEMSIZE[dtype])
        with np.errstate(all="ignore"):
            yield self._typed(copy, 0, shape, dtype)
        self._matrices.write_bytes(0, copy)


def _is_tf32_forced() -> bool:
    """Return whether the environment turns TF32 on in cuBLAS, whatever its caller asks for."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE", "0") != "0"


def _is_onednn_relaxed() -> bool:
    """Return whether the environment lets oneDNN, which torch uses on the CPU, shorten float32."""
    modes = [os.environ.get(f"{prefix}_DEFAULT_FPMATH_MODE", "") for prefix in ("ONEDNN", "DNNL")]
    return any(mode.upper() not in ("", "STRICT") for mode in modes)


def multiplies_bfloat16(features: str) -> bool:
    """Return whether a CPU with these LLVM features multiplies bfloat16 matrices faster than float32 ones."""
    return not {"+amx-bf16", "+avx512bf16"}.isdisjoint(features.split(","))


@functools.cache
def _import_cupy() -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("cupy")


def products_for(param: Any, device: int) -> type[Products]:
    if is_torch(param):
        return TorchProducts
    if device == CPU:
        return Products
    _import_cupy()
    return CupyProducts if sys.modules.get("cupy") else ProductsOnTheHost
