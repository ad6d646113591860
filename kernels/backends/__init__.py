"""The devices that run a step. Nothing above this package asks which one it is on."""

from typing import Any

from numpy.typing import NDArray

from ..definition import Algorithm
from ..formats.layout import CPU, Buffer
from .cpu.backend import CpuBackend
from .protocol import Backend


def backend_type(device: int) -> type[Backend]:
    if device == CPU:
        return CpuBackend
    from .cuda.backend import CudaBackend  # This import is late because it loads the CUDA bindings.

    return CudaBackend


def open_backend(device: int, algorithm: Algorithm | None) -> Backend:
    return backend_type(device)(device, algorithm)


def on_host(buffer: Buffer) -> NDArray[Any]:
    """Return a view of a buffer on the CPU, or a copy of one on a GPU once that has finished its work."""
    return backend_type(buffer.layout.device).on_host(buffer)
