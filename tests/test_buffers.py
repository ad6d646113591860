"""Every kind of host buffer is updated in the caller's own memory."""

import array
import ctypes
import mmap

import numpy as np
import pytest

from fusestep import kernels, optim
from support.processes import python


class OnlyDlpack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OldDlpack(OnlyDlpack):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack__ = lambda stream=None: inner.__dlpack__()


class Subclass(np.ndarray):
    pass


WRAPPERS = {
    "memoryview": memoryview,
    "ctypes": lambda values: (ctypes.c_float * 4).from_buffer(values),
    "dlpack": OnlyDlpack,
    "old-dlpack": OldDlpack,
    "subclass": lambda values: values.view(Subclass),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrapped_memory(wrap):
    param, opt = np.zeros(4, "f4"), optim.SGD(1)
    for _ in range(2):
        kernels.sgd(wrap(param), wrap(np.arange(4, dtype="f4")), lr=1)
        opt.step(wrap(param), wrap(np.arange(4, dtype="f4")))
    assert param.tolist() == [0, -4, -8, -12]


def test_an_array_module_array_can_grow_between_steps():
    param = array.array("d", [1])
    kernels.sgd(param, array.array("f", [1]), lr=1)
    param.extend([5] * 1000)  # Raises if an export is still held.
    kernels.sgd(param, np.ones(1001), lr=1)
    assert param[:2].tolist() == [-1, 4]


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_untyped_bytes(dtype):
    size = 6 * np.dtype(dtype).itemsize
    with mmap.mmap(-1, size) as param:
        velocity, grad = bytearray(size), np.ones((2, 3), dtype)
        kernels.sgd(param, grad, velocity, lr=1, momentum=0.5, dtype=dtype, step=1)
        kernels.sgd(param, grad.tobytes(), velocity, lr=1, momentum=0.5, dtype=dtype, step=1)
        assert (np.frombuffer(param[:], dtype) == -2.5).all()
        with pytest.raises(TypeError, match="dtype="):
            kernels.sgd(param, grad)
    with pytest.raises(ValueError, match="whole number"):
        kernels.sgd(bytearray(7), bytearray(7), dtype=dtype)


def test_bfloat16_as_integers():
    param = np.full(3, 0x3F80, "u2")
    kernels.sgd(param, np.ones(3, "f4"), lr=0.5, dtype="bfloat16", step=1)
    assert (param == 0x3F00).all()


def test_a_read_only_dlpack_producer_is_refused():
    with pytest.raises(ValueError, match="read-only"):
        kernels.sgd(OnlyDlpack(np.broadcast_to(np.ones(3), 3)), np.ones(3))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_torch_parameters(dtype):
    torch = pytest.importorskip("torch")
    dtype = getattr(torch, dtype)
    param, opt = torch.nn.Parameter(torch.zeros(2, 3, dtype=dtype)), optim.SGD(1)
    for grad in (torch.arange(6.0).reshape(2, 3), torch.arange(6.0).reshape(3, 2).T) * 2:
        before = param.detach().clone()
        for _ in range(2):
            opt.step({"w": param}, {"w": grad.to(dtype).clone()})
        assert torch.equal(param, before - 2 * grad.to(dtype))
    param.data = torch.ones(2, 3, dtype=dtype)  # The same object, in new memory.
    opt.step({"w": param}, {"w": grad.to(dtype).clone()})
    kernels.sgd(OnlyDlpack(param.detach()), torch.ones(2, 3), lr=1, step=1)
    assert torch.equal(param, -grad.to(dtype))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_torch_tensors_without_plain_memory_are_refused():
    torch = pytest.importorskip("torch")
    opt, param = optim.SGD(), torch.ones(3)
    for grad in (torch.ones(3, 1).to_sparse_csr(), torch.ones(3, device="meta"), torch.ones(3)._neg_view()):
        opt.step({"w": param}, {"w": torch.ones(3)})
        with pytest.raises(TypeError, match="gradient 'w'"):
            opt.step({"w": param}, {"w": grad})


def test_python_describes_the_arrays_where_structs_are_unknown():
    from fusestep.kernels.native import structs

    assert structs.numpy_is_as_expected()
    code = """
        from fusestep.kernels.native import structs
        structs.numpy_is_as_expected = lambda: False
        opt, param = optim.SGD(1), np.zeros(3)
        for grad in [np.full(3, value) for value in (1.0, 2.0, 4.0)]:
            opt.step(param, grad)
        print(*param, structs.NUMPY.is_known)
    """
    assert python(code).split() == ["-7.0"] * 3 + ["0"]


def test_untyped_memory_is_not_read_as_an_earlier_calls_dtype():
    param, ones = np.zeros(3, "bfloat16"), np.ones(3, "bfloat16")
    kernels.sgd(param.view("u2"), np.ones(3, "f2"), lr=1, dtype="bfloat16", step=1)
    kernels.sgd(param.view("u2"), ones.view("u2"), lr=1, dtype="bfloat16", step=1)
    assert (param == -2).all()


@pytest.mark.parametrize("size", [0, 64])
def test_a_torch_view_of_shrunk_storage_is_refused(size):
    torch = pytest.importorskip("torch")
    opt, view = optim.SGD(), torch.ones(100_000)[8:]
    opt.step(view, torch.ones(len(view)))
    view.untyped_storage().resize_(size)
    try:
        opt.step(view, torch.ones(len(view)))
    except ValueError as error:  # Not pytest.raises, whose report of a failure would read the view.
        refusal = str(error)
    assert "storage" in refusal


@pytest.mark.parametrize("shrunk", ["param", "grad"])
def test_storage_that_shrinks_without_moving_is_refused(shrunk):
    torch = pytest.importorskip("torch")
    memory = np.ones(16, "f4")
    opt, tensors = (
        optim.SGD(),
        {"param": torch.ones(16), "grad": torch.ones(16), shrunk: torch.from_numpy(memory)},
    )
    opt.step(*tensors.values())
    before = tensors["param"].tolist()
    # An allocator often gives a freed storage its old address back; this does so every time.
    for smaller in (torch.empty(0), torch.from_numpy(memory[:8])):
        tensors[shrunk].untyped_storage()._swap_data_ptr_(smaller.untyped_storage())
    with pytest.raises(ValueError, match="storage"):
        opt.step(*tensors.values())
    assert (memory if shrunk == "param" else tensors["param"]).tolist() == before


def test_a_view_past_its_storage_is_refused_after_a_sound_one_like_it():
    torch = pytest.importorskip("torch")
    view = torch.ones(16)[8:]
    view.untyped_storage().resize_(32)
    kernels.grad_norm(torch.ones(8))
    with pytest.raises(ValueError, match="storage"):
        kernels.grad_norm(view)
