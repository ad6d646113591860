"""Other libraries' arrays, streams and exports, mocked over the stand-in driver."""

import ctypes
import sys
import threading
import types
import weakref

import numpy as np
import pytest

from fusestep import kernels, optim
from fusestep.kernels.arrays import dlpack
from fusestep.kernels.native.keep_alive import KeepAlive
from support.devices import Gpu, GpuArray, tensors, torch_on_the_standin
from support.reference import DTYPES

gpu = Gpu()


def test_numbas_kinds_of_array(driver):
    class Managed(np.ndarray): ...

    on_gpu, managed = gpu.full(4, 0), np.zeros(4, "f4").view(Managed)
    managed.__cuda_array_interface__ = on_gpu.__cuda_array_interface__
    one = gpu.full(1, 1)
    interface = one.__cuda_array_interface__ | {"shape": (4,), "strides": None}
    kernels.sgd(managed, types.SimpleNamespace(__cuda_array_interface__=interface, strides=(0,)), lr=1)
    assert (gpu.get(on_gpu) == -1).all()


def test_cupys_stream_is_that_of_the_arrays_own_device(driver, monkeypatch):
    cuda = types.SimpleNamespace(get_current_stream=lambda device: types.SimpleNamespace(ptr=0x80 + device))
    ndarray = type("ndarray", (GpuArray,), {})
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(ndarray=ndarray, cuda=cuda))
    kernels.sgd(*(ndarray(np.ones(2, "f4"), ordinal=1, stream=0x80) for _ in range(2)))
    assert set(driver.launch_streams) == {0x81}


def test_torchs_generic_stream(driver, monkeypatch):
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="not one of cpu"):
        kernels.sgd(*tensors(2), stream=torch.Stream(device="cpu"))
    generic = torch.Stream(stream_id=3, device_index=0, device_type=1)
    # The CPU build cannot look the number up.
    monkeypatch.setattr(
        torch.cuda, "Stream", lambda **own: types.SimpleNamespace(cuda_stream=0x90 + own["stream_id"])
    )
    kernels.sgd(*tensors(2), stream=generic)
    assert set(driver.launch_streams) == {0x93}


class CudaDlpack:
    """NumPy's capsule, pointed at GPU memory."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, max_version):
        self.streams.append(stream)
        backing = np.empty(self.array.shape, self.array.dtype)
        self.exported = weakref.ref(backing)
        capsule = backing.__dlpack__(max_version=max_version)
        ctypes.c_uint64.from_address(
            dlpack._capsule_pointer(capsule, b"dltensor_versioned") + 32
        ).value = self.array.start
        return capsule


def test_dlpack_producers(driver):
    param, grad = map(CudaDlpack, tensors(2))
    kernels.sgd(param, grad, lr=0.5)
    assert (gpu.get(param.array) == 0.5).all() and param.streams == driver.launch_streams[:1] == [1]


def test_a_dlpack_export_outlives_its_queued_step(driver):
    param, grad = gpu.full(5, 1), CudaDlpack(gpu.full(5, 1))
    kernels.sgd(param, grad)
    kernels.sgd(param, grad.array)
    assert grad.exported() is not None
    driver.cuCtxSynchronize()
    kernels.sgd(param, grad.array)
    assert grad.exported() is None


def test_an_export_is_released_with_no_further_call(driver):
    param, grad, opt = gpu.full(5, 1), CudaDlpack(gpu.full(5, 1)), optim.SGD(clip_norm=1)
    opt.bind(param, grad)
    assert grad.exported() is None
    assert opt.step(param, grad).applied and param.copy_to_host().all() and grad.exported() is None
    opt.step(param, grad)
    released = threading.Event()
    weakref.finalize(grad.exported(), released.set)
    assert not released.wait(0.05)
    driver.cuCtxSynchronize()
    assert released.wait(30)


def test_an_export_outlives_the_update_of_a_step_on_several_devices(driver):
    params, grads = [gpu.full(5, 1), np.ones(5)], [CudaDlpack(gpu.full(5, 1)), np.ones(5)]
    optim.SGD(clip_norm=1).step(params, grads)
    assert grads[0].exported() is not None


def test_known_producers_are_read_with_no_python_of_ours(driver, monkeypatch):
    as_torch = torch_on_the_standin(monkeypatch, stream=0x60)
    for make in (lambda array: array, as_torch):
        params, opt = [make(gpu.full((2, 3), 0, dtype)) for dtype in DTYPES], optim.SGD(1, momentum=0.5)
        sets = [[make(gpu.full((2, 3), value, dtype)) for dtype in DTYPES] for value in (2, 3)]
        opt.step(params, sets[0])
        with monkeypatch.context() as patch:
            patch.setattr(KeepAlive, "describe", None)
            opt.step(params, sets[1])
        assert all((gpu.read(getattr(param, "memory", param)) == -6).all() for param in params)
    assert driver.launch_streams[-1] == 0x60


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mask": True}, "masked"),
        ({"shape": (4,)}, r"shape \(4,\)"),
        ({"typestr": "<i4"}, "int32"),
        ({"typestr": ">f4"}, "byte-swapped"),
        ({"data": (4096, False)}, "does not know its address"),
        ({"data": (0, False)}, "no memory"),
        ({"strides": (0,)}, "share memory"),
    ],
)
def test_a_known_producers_interface_is_checked_in_every_step(driver, change, cause):
    (memory, param), opt = tensors(2), optim.SGD()
    grad = types.SimpleNamespace(__cuda_array_interface__=memory.__cuda_array_interface__)
    for _ in range(2):
        opt.step(param, grad, zero_grads=True)
    grad.__cuda_array_interface__ |= change
    with pytest.raises((TypeError, ValueError), match=cause):
        opt.step(param, grad, zero_grads=True)


def test_an_interrupt_in_a_producers_property_is_not_swallowed(driver):
    class Interrupted(GpuArray):
        @property
        def __cuda_array_interface__(self):
            if self.stream:
                self.stream = None
                raise KeyboardInterrupt
            return super().__cuda_array_interface__

    param, grad = Interrupted(np.ones(2, "f4"), stream=None), gpu.full(2, 1)
    kernels.sgd(param, grad)
    param.stream = 1
    with pytest.raises(KeyboardInterrupt):
        kernels.sgd(param, grad)


def test_dlpack_is_preferred_to_an_interface_that_names_no_stream(driver):
    param, grad = gpu.full(5, 1), CudaDlpack(gpu.full(5, 1))
    grad.__cuda_array_interface__ = grad.array.__cuda_array_interface__ | {"version": 2}
    grad.__cuda_array_interface__["data"] = (grad.array.start, True)
    kernels.sgd(param, grad, lr=0.5)
    assert set(grad.streams) == {1} and (gpu.get(param) == 0.5).all()
    with pytest.raises(ValueError, match="read-only"):
        kernels.sgd(grad, param)


def test_torch_cuda_tensors_use_their_current_stream(driver, monkeypatch):
    convert = torch_on_the_standin(monkeypatch)
    current = sys.modules["torch"].cuda.current_stream(0)
    param, *grads = (convert(gpu.full(4, value, "bfloat16")) for value in (0, 2, 3, 6))
    opt = optim.SGD(1, momentum=0.5)
    for current.cuda_stream, grad in zip((0x60, 0, 0x70), grads, strict=True):
        opt.step(param, grad)
    assert driver.launch_streams[::2] == [0x60, 1, 0x70] and (gpu.get(param.memory) == -14).all()
