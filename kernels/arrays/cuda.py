"""Helpers for reading CUDA arrays and streams: the driver, the GPU that an address is on, and handles."""

import ctypes
import functools
import sys
from typing import Any

from ..formats.layout import DEFAULT_STREAM

NO_GRAPHS = "an optimizer cannot be used while a CUDA graph is being captured: replays would not be counted"
_API_VERSION = 12000
DEVICE_ORDINAL = 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL


def error_for(status: Any) -> Exception:
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        return MemoryError("the GPU is out of memory")
    if "STREAM_CAPTURE" in status.name:
        return ValueError(NO_GRAPHS)
    hint = "; is the stream another GPU's, or destroyed?" if status.name.endswith("INVALID_HANDLE") else ""
    return RuntimeError(f"the CUDA driver reports {status.name}{hint}")


def check(result: tuple[Any, ...]) -> Any:
    """Return the value from a driver call's `(status, value)` result, or raise if the call failed."""
    if result[0]:
        raise error_for(result[0])
    return result[1] if len(result) > 1 else None


@functools.cache
def _started() -> Any:
    from cuda.bindings import driver

    try:
        status = driver.cuInit(0)
    except Exception as error:  # The bindings have several ways of saying that libcuda is missing.
        raise RuntimeError(str(error).splitlines()[0]) from None
    check(status)
    return driver


def require_cuda(label: str) -> None:
    try:
        _started()
    except ImportError as error:
        raise ValueError(f"{label} is a CUDA array, which needs fusestep's `cuda` extra ({error})") from None
    except RuntimeError as error:
        raise ValueError(
            f"{label} is a CUDA array, but no NVIDIA driver and GPU can be used: {error}"
        ) from None


def driver_function(name: str) -> int:
    """Return the address of a driver function, with the signature that it had in `_API_VERSION`."""
    if not (address := int(check(_started().cuGetProcAddress(name.encode(), _API_VERSION, 0)) or 0)):
        raise RuntimeError(f"the CUDA driver has no {name}")
    return address


@functools.cache
def _pointer_attribute() -> Any:
    """Return cuPointerGetAttribute through ctypes. Several cuda-bindings releases read every ordinal as 0."""
    kind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint64)
    return kind(driver_function("cuPointerGetAttribute"))


def device_of(address: int, label: str) -> int:
    ordinal = ctypes.c_int()
    if status := _pointer_attribute()(ctypes.byref(ordinal), DEVICE_ORDINAL, address):
        raise ValueError(
            f"{label} claims to be a CUDA array, but the driver does not know its address (error {status})"
        )
    return ordinal.value


def torch_stream(device: int) -> int:
    return int(sys.modules["torch"].cuda.current_stream(device).cuda_stream) or DEFAULT_STREAM


def is_cupy(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_numba(value: Any) -> bool:
    """Return whether this is one of Numba's arrays, whose interface has None for the default stream."""
    return bool(getattr(value, "__cuda_ndarray__", False))


def cupy_stream(device: int) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr) or DEFAULT_STREAM


def current_streams(device: int) -> list[int]:
    """Return the default stream, and the current streams of torch and CuPy if they are in use."""
    streams = [DEFAULT_STREAM]
    if getattr(getattr(sys.modules.get("torch"), "cuda", None), "is_initialized", bool)():
        streams.append(torch_stream(device))
    if hasattr(sys.modules.get("cupy"), "cuda"):
        streams.append(cupy_stream(device))
    return streams


def _as_torch_cuda_stream(stream: Any) -> Any:
    """Convert a device-generic `torch.Stream`, which has only torch's own id, to a `torch.cuda.Stream`."""
    if stream.device.type != "cuda":
        raise TypeError(f"stream must be a CUDA stream, not one of {stream.device}")
    identity = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    return sys.modules["torch"].cuda.Stream(**identity)


def stream_handle(stream: Any) -> int:
    """Return the driver's handle for an integer, or for a stream of torch, CuPy, Numba or cuda.core."""
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        handle = (protocol() if callable(protocol) else protocol)[1]
    else:
        if (
            type(stream).__name__ == "Stream"
            and hasattr(stream, "stream_id")
            and not hasattr(stream, "cuda_stream")
        ):
            stream = _as_torch_cuda_stream(stream)
        names = ("cuda_stream", "ptr", "handle")
        handle = next((getattr(stream, name) for name in names if hasattr(stream, name)), stream)
    if isinstance(handle, ctypes.c_void_p):
        handle = handle.value or 0
    if isinstance(handle, bool | float) or not hasattr(handle, "__int__") or int(handle) < 0:
        raise TypeError(f"stream must be a CUDA stream or its integer handle, not {stream!r}")
    return int(handle) or DEFAULT_STREAM
