"""A masked step writes only its own rows, and a tied weight takes only one mask."""

import mmap

import numpy as np
import pytest

from fusestep import optim

ROWS = 1 << 16


@pytest.mark.posix("private mappings")
@pytest.mark.parametrize(
    ("width", "order", "dtype"), [(3, "C", "f4"), (1, "C", "f8"), (3, "F", "f4"), (3, "C", ">f4")]
)
@pytest.mark.parametrize("watched", ["param", "momentum_buffer"])
def test_other_rows_are_not_written(tmp_path, watched, width, order, dtype):
    """Writing back an old value would undo another thread's step. It also parts a page from its file."""
    size = ROWS * width * np.dtype(dtype).itemsize
    arrays = {name: np.zeros((ROWS, width), dtype[-2:]) for name in ("param", "momentum_buffer")}
    mask = np.arange(ROWS) % 2 == 0
    mask[ROWS // 4 : -ROWS // 4] = False
    with open(tmp_path / "table", "w+b") as file:
        file.truncate(size)
        private = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
        table = arrays[watched] = np.ndarray((ROWS, width), dtype, private, order=order)
        shared = np.ndarray(table.shape, dtype, mmap.mmap(file.fileno(), size), order=order)
    opt = optim.SGD(1, momentum=0.5)
    opt.state["0"] = {"momentum_buffer": arrays["momentum_buffer"]}
    opt.counts["0"] = 1
    opt.step(arrays["param"], optim.Masked(np.ones_like(arrays["param"]), mask))
    shared[ROWS // 2] = 7
    assert (table[ROWS // 2] == 7).all()
    assert (np.abs(table[mask]) == 1).all()


@pytest.mark.parametrize("width", [3, 64])
def test_a_tied_weight_takes_one_mask(device, width):
    weight, grad = device.full((10, width), 1), device.full((10, width), 1)
    mask = np.arange(10) % 2 == 0

    def step(other):
        grads = {"a": optim.Masked(grad, device.put(mask)), "b": optim.Masked(grad, device.put(other))}
        optim.SGD(0.5).step({"a": weight, "b": weight}, grads)

    with pytest.raises(ValueError, match="different masks"):
        step(~mask)
    assert (device.read(weight) == 1).all()
    step(mask.copy())
    assert (device.read(weight) == np.where(mask, 0.5, 1)[:, None]).all()
