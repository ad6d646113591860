"""The devices that run a step. Nothing above this package asks which one it is on."""

from ..codegen.definition import Algorithm
from ..common.layout import CPU
from .cpu.backend import CpuBackend
from .protocol import Backend


def backend_type(device: int) -> type[Backend]:
    if device == CPU:
        return CpuBackend
    from .cuda.backend import CudaBackend  # Imports the driver's bindings.

    return CudaBackend


def open_backend(device: int, algorithm: Algorithm | None) -> Backend:
    return backend_type(device)(device, algorithm)
