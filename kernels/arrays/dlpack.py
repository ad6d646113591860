"""Reads a DLPack capsule. NumPy's own reader takes neither bfloat16 nor device memory."""

import ctypes
from typing import Any, NamedTuple

from ..formats.layout import DEFAULT_STREAM

HOST_DEVICES = (1, 3)  # CPU, and pinned host memory
CUDA_DEVICES = (2, 13)  # CUDA, and managed memory
ROCM_DEVICE = 10
_READ_ONLY, _COPIED = 1, 2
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


class Export(NamedTuple):
    address: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None for C order
    writable: bool | None  # None if the capsule is too old to say
    capsule: Any  # Left unconsumed, it keeps the memory alive and releases it when it is collected.


def export(producer: Any, on_gpu: bool) -> Export:
    """Read the producer's capsule. On a GPU, the producer makes the default stream wait for its work."""
    stream = {"stream": DEFAULT_STREAM} if on_gpu else {}
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:  # The producer predates DLPack 1.0.
        capsule = producer.__dlpack__(**stream)
    name = _capsule_name(capsule)
    start = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        tensor, flags = _Tensor.from_address(start), 0
    elif name == b"dltensor_versioned" and (header := _Versioned.from_address(start)).major == 1:
        tensor, flags = header.tensor, header.flags
    else:
        raise BufferError("its DLPack capsule is used up or of an unknown version")
    itemsize = tensor.bits // 8
    dtype = f"{_KINDS.get(tensor.code, 'opaque')}{tensor.bits}" + (f"x{tensor.lanes}" * (tensor.lanes != 1))
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = (
        tuple(tensor.strides[axis] * itemsize for axis in range(tensor.ndim)) if tensor.strides else None
    )
    # Writing to a copy would update nothing.
    writable = None if name == b"dltensor" else not flags & (_READ_ONLY | _COPIED)
    return Export((tensor.data or 0) + tensor.byte_offset, dtype, itemsize, shape, strides, writable, capsule)
