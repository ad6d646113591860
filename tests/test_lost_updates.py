"""Memory that is a copy or is gone, and state that could not be loaded, are refused by their cause."""

import mmap
from collections import UserList
from collections.abc import Sequence

import numpy as np
import pytest

from fusestep import kernels, optim
from support import devices


class Made(Sequence):
    def __init__(self, array, make):
        self.array, self.make = array, make

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.make([self.array][index])


@pytest.mark.parametrize("nest", [lambda array: array, lambda array: {"w": [array]}])
def test_a_sequence_of_copies_is_refused(nest):
    param, grads = np.ones(3, "f4"), [nest(np.ones(3, "f4"))]
    with pytest.raises(TypeError, match="Made, which hands out copies"):
        optim.SGD(0.25).step(Made(param, lambda array: nest(array.copy())), grads)
    opt = optim.SGD(0.25, momentum=0.5)
    opt.step(Made(param, lambda array: nest(array[:])), grads)
    opt.step([nest(param)], UserList(grads))
    assert (param == 0.375).all()


@pytest.mark.parametrize("slots", [["exp_avg"], ["exp_avg_sq"], []])
def test_some_of_a_paths_slots_are_not_saved(tmp_path, slots):
    file, opt = tmp_path / "opt.safetensors", optim.Adam()
    opt.save(file)
    before = file.read_bytes()
    opt.state["w"] = {name: np.ones(3, "f4") for name in slots}
    opt.counts["w"] = 4
    for save in (lambda: opt.save(file), opt.state_dict):
        with pytest.raises(ValueError, match="has only the slots"):
            save()
    assert file.read_bytes() == before
    opt.state["w"] = {name: np.ones(3, "f4") for name in ("exp_avg", "exp_avg_sq")}
    opt.save(file)
    assert optim.load(file).counts["w"] == 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_view_pins_a_tensors_storage(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.ones(8, dtype=getattr(torch, dtype))
    view = kernels.view(tensor[2:], dtype)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(1 << 20)
    kernels.sgd(view, np.ones(6, "f4"), lr=0.5, step=1)
    assert tensor.tolist() == [1, 1, *[0.5] * 6]
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1 << 20)


@pytest.mark.parametrize("fields", [[("a", object)], [("a", "f8"), ("b", [("c", object, 2)])]])
def test_pointers_to_objects_cannot_be_viewed(fields):
    for source in (np.zeros(2, fields), memoryview(np.zeros(2, fields))):
        with pytest.raises(TypeError, match="not plain numbers"):
            kernels.view(source, "float64")
    assert kernels.view(np.ones(2, [("a", "f8")]), "float64").tolist() == [1, 1]


def test_memory_that_is_gone_is_named():
    released, closed = memoryview(bytearray(64)), mmap.mmap(-1, 64)
    released.release()
    closed.close()
    for source in (released, closed):
        with pytest.raises(ValueError, match="released or closed"):
            kernels.view(source, "float32", 16)


def test_a_kernel_function_refuses_a_sequence_of_copies():
    param, grad, momentum = np.ones((3, 3), "f4")
    with pytest.raises(TypeError, match="param has a Made, which hands out copies"):
        kernels.sgd(Made(param, np.copy), [grad], lr=0.25)
    with pytest.raises(TypeError, match="momentum_buffer has a Made"):
        kernels.sgd([param], [grad], Made(momentum, np.copy), momentum=0.5, step=2)
    kernels.sgd(Made(param, np.ravel), Made(grad, np.copy), lr=0.25)
    assert (param == 0.75).all()


def test_a_view_on_a_gpu_notices_that_its_storage_has_moved(driver, monkeypatch):
    gpu = devices.Gpu()
    convert = devices.torch_on_the_standin(monkeypatch)
    tensor, elsewhere = (convert(gpu.full(4, 1)) for _ in range(2))
    view = kernels.view(tensor, "float32")
    kernels.sgd(view, gpu.full(4, 1), lr=0.5)
    # The stand-in cannot resize, so the view's source is pointed at other memory, as a resize would do.
    monkeypatch.setattr(view, "_source", elsewhere)
    with pytest.raises(ValueError, match="has been resized"):
        kernels.sgd(view, gpu.full(4, 1), lr=0.5)
    assert (gpu.read(tensor.memory) == 0.5).all()
