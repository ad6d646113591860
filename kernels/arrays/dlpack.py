"""Reads a DLPack capsule. NumPy's own reader takes neither bfloat16 nor device memory."""

import contextlib
import ctypes
from typing import Any

import numpy as np

from ..formats.layout import CPU, DEFAULT_STREAM, Buffer, make_layout
from .cuda import require_cuda

NO_ROCM = "but ROCm is not supported; only the CPU and NVIDIA's CUDA are"
_HOST_DEVICES = (1, 3)  # CPU, and pinned host memory
_CUDA_DEVICES = (2, 13)  # CUDA, and managed memory
_ROCM_DEVICE = 10
_READ_ONLY = 1
_COPIED = 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def from_dlpack(value: Any, label: str) -> Buffer:
    kind, ordinal = value.__dlpack_device__()
    if kind == _ROCM_DEVICE:
        raise TypeError(f"{label} is on an AMD GPU, {NO_ROCM}")
    if kind not in _HOST_DEVICES + _CUDA_DEVICES:
        raise TypeError(f"{label} is on DLPack device type {int(kind)}; only the CPU and CUDA are supported")
    if on_gpu := kind in _CUDA_DEVICES:
        require_cuda(label)
    device = int(ordinal) if on_gpu else CPU
    try:
        buffer = _export(value, device)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{label} cannot be shared through DLPack: {error}") from None
    if _capsule_name(buffer.owner) == b"dltensor" and _is_read_only(value, buffer):
        return buffer._replace(layout=buffer.layout._replace(writable=False))
    return buffer


def _is_read_only(value: Any, buffer: Buffer) -> bool:
    """Return whether an array is read-only or exports a copy, when its capsule is too old to say so."""
    if type(value).__module__.partition(".")[0] in ("jax", "jaxlib", "tensorflow"):
        return True
    if buffer.layout.is_on_cpu and hasattr(value, "__array__"):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            view = np.asarray(value)
            if view.ctypes.data == buffer.address and not view.flags.writeable:
                return True
    # Two live copies have different addresses.
    return buffer.layout.size > 0 and _export(value, buffer.layout.device).address != buffer.address


def _export(producer: Any, device: int) -> Buffer:
    """Read the producer's capsule. On a GPU, the producer makes the default stream wait for its work."""
    on_gpu = device != CPU
    stream = {"stream": DEFAULT_STREAM} if on_gpu else {}
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:  # The producer predates DLPack 1.0.
        capsule = producer.__dlpack__(**stream)
    name = _capsule_name(capsule)
    start = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        tensor = _Tensor.from_address(start)
        flags = 0
    elif name == b"dltensor_versioned" and (header := _Versioned.from_address(start)).major == 1:
        tensor = header.tensor
        flags = header.flags
    else:
        raise BufferError("its DLPack capsule is used up or of an unknown version")
    itemsize = tensor.bits // 8
    dtype = f"{_KINDS.get(tensor.code, 'opaque')}{tensor.bits}" + (f"x{tensor.lanes}" * (tensor.lanes != 1))
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = (
        tuple(tensor.strides[axis] * itemsize for axis in range(tensor.ndim)) if tensor.strides else None
    )
    writable = not flags & (_READ_ONLY | _COPIED)  # Writing to a copy would update nothing.
    layout = make_layout(dtype, itemsize, shape, strides, device, writable)
    address = (tensor.data or 0) + tensor.byte_offset
    # Left unconsumed, the capsule keeps the memory alive and releases it when it is collected.
    return Buffer(address, layout, capsule, stream.get("stream"), unordered=on_gpu, hides_stream=on_gpu)
