"""Memory that is known only by an address, a pointer or its bytes."""

import array
import ctypes
import gc
import mmap
import weakref

import numpy as np
import pytest

from fusestep import kernels
from support import devices


def address(values):
    return values.ctypes.data


def as_cffi(values):
    return pytest.importorskip("cffi").FFI().cast("void *", address(values))


SOURCES = {
    "int": address,
    "NumPy int": lambda values: np.uint64(address(values)),
    "void pointer": lambda values: ctypes.c_void_p(address(values)),
    "typed pointer": lambda values: ctypes.cast(address(values), ctypes.POINTER(ctypes.c_uint16)),
    "cffi": as_cffi,
    "ctypes array": lambda values: (ctypes.c_char * values.nbytes).from_address(address(values)),
    "memoryview": lambda values: memoryview(values.view(np.uint8)).cast("B"),
    "words": lambda values: values.view(np.int16),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_view_is_the_same_memory(source):
    values = np.ones((3, 4), "bfloat16")
    view = kernels.view(source(values), "BFloat16", [3, 4.0])
    kernels.sgd(view, np.ones((3, 4), "f4"), lr=0.5, step=1)
    assert (type(view), view.dtype, view.shape) == (np.ndarray, values.dtype, (3, 4))
    assert (values == 0.5).all()


def test_weights_and_moments_of_two_dtypes_in_one_arena(rng):
    arena, start = mmap.mmap(-1, 1200), rng.normal(size=100).astype("bfloat16")
    weights, grad = (
        kernels.view(arena, "bfloat16", 100),
        kernels.view(memoryview(arena)[200:], "bfloat16", 100),
    )
    moments = kernels.view(memoryview(arena)[400:], np.float32, (2, 100))
    weights[:], grad[:], expected = start, start[::-1], np.zeros((2, 100), "f4")
    kernels.adam(weights, grad, *moments, step=1, lr=0.1)
    kernels.adam(start, grad, *expected, step=1, lr=0.1)
    assert arena[:200] == start.tobytes() and arena[400:] == expected.tobytes() != bytes(800)


def test_a_buffer_tells_its_own_size_and_stays_alive():
    view = kernels.view(array.array("f", [1, 2, 3]), "float32")
    gc.collect()
    assert view.tolist() == [1, 2, 3]
    assert kernels.view(bytearray(12), "float16").shape == (6,)
    assert kernels.view(np.zeros((2, 6), "u2")[:, ::2], "float16").strides == (12, 4)
    assert kernels.view(pytest.importorskip("cffi").FFI().new("float[5]"), "float32").shape == (5,)


def test_a_view_of_bytes_is_read_only():
    with pytest.raises(ValueError, match="param is read-only"):
        kernels.sgd(kernels.view(bytes(8), "float32"), np.ones(2))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((0, "float32", 3), "null address"),
        ((None, "float32", 3), "null address"),
        ((ctypes.c_void_p(), "float32", 3), "null address"),
        ((ctypes.POINTER(ctypes.c_float)(), "float32", 3), "null address"),
        ((4096, "float32"), "needs a shape"),
        ((-8, "float32", 3), "address -8"),
        ((4096, "float32", (2, -1)), "size in shape must be at least 0"),
        ((4096, "float32", 1.5), "size in shape must be an integer"),
        ((4096, "float8", 3), "dtype must be one of"),
        ((bytearray(8), "float32", 3), "takes 12 bytes, but source has 8"),
        ((bytearray(7), "float32"), "no whole number"),
        ((np.zeros(8, "u1")[::2], "float32"), "has gaps"),
        ((np.array([None]), "float64"), "not plain numbers"),
        (("text", "float32", 1), "not an array"),
    ],
)
def test_bad_views(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        kernels.view(*arguments)


@pytest.mark.parametrize("source", [*SOURCES.values()][:-1], ids=[*SOURCES][:-1])
def test_a_kernel_that_gets_bare_memory_points_to_view(source):
    values = np.ones(4, "f4")
    with pytest.raises(TypeError, match=r"kernels\.view"):
        kernels.sgd(source(values), np.ones(4, "f4"))
    assert (values == 1).all()


def test_a_view_on_a_gpu(driver):
    arena = devices.Gpu().full(6, 1, "bfloat16")
    weights, grad = (kernels.view(arena.start + offset, "bfloat16", 3, device=0) for offset in (0, 6))
    kernels.sgd(weights, grad, lr=0.25, step=1)
    assert arena.copy_to_host().tolist() == [0.75] * 3 + [1] * 3
    assert kernels.view(arena, "uint16", (2, 3)).copy_to_host()[1].tolist() == [0x3F80] * 3
    with pytest.raises(ValueError, match="on CUDA device 0, but device is 1"):
        kernels.view(arena.start, "float32", 3, device=1)
    with pytest.raises(ValueError, match="does not know its address"):
        kernels.view(address(np.ones(3)), "float64", 3, device=0)


def test_a_view_of_a_tensor_outlives_its_data():
    torch = pytest.importorskip("torch")
    param = torch.nn.Parameter(torch.ones(1 << 20))
    view, storage = kernels.view(param, "float32"), weakref.ref(param.untyped_storage())
    param.data = torch.zeros(2)
    assert storage() is not None and view.sum() == 1 << 20


def test_a_view_by_reference_and_in_the_other_byte_order():
    memory = (ctypes.c_float * 4)(1, 2, 3, 4)
    assert kernels.view(ctypes.byref(memory, 4), "float32", 2).tolist() == [2, 3]
    for arguments in ((bytes(8), ">f4"), (np.ones(4, ">f4"), "f4", (2, 2))):
        with pytest.raises(ValueError, match="byte order"):
            kernels.view(*arguments)
