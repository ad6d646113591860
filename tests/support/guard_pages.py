"""Steps on buffers that touch unreadable pages. A stray access kills the process, so it gets its own."""

import ctypes
import itertools
import mmap

import ml_dtypes  # noqa: F401 (lets NumPy find "bfloat16" by name)
import numpy as np

from fusestep import optim

from .reference import DTYPES

LAYOUTS = {
    "C": lambda flat, shape: flat.reshape(shape),
    "F": lambda flat, shape: flat.reshape(shape, order="F"),
    "reversed": lambda flat, shape: flat[::-1].reshape(shape),
    "strided": lambda flat, shape: flat[::2].reshape(shape),
}
SHAPES = [(1, 1), (1, 7), (3, 11), (16, 16), (17, 33), (1, 65537), (67, 4113)]


def guarded(shape, dtype, layout, at_end):
    count = int(np.prod(shape))
    size = (2 * count - 1 if layout == "strided" else count) * np.dtype(dtype).itemsize
    usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, mmap.PAGESIZE + usable):
        assert not ctypes.CDLL(None).mprotect(
            ctypes.c_void_p(memory.ctypes.data + page), ctypes.c_size_t(mmap.PAGESIZE), 0
        )
    start = mmap.PAGESIZE + at_end * (usable - size)
    return LAYOUTS[layout](memory[start : start + size].view(dtype), shape)


def main():
    for dtype, shape, at_end, own, other in itertools.product(
        DTYPES, SHAPES, (False, True), LAYOUTS, LAYOUTS
    ):
        param, grad = guarded(shape, dtype, own, at_end), guarded(shape, dtype, other, at_end)
        opt = optim.SGD(1, momentum=0.5, skip_nonfinite=True)
        opt.state["0"] = {
            "momentum_buffer": guarded(shape, dtype, own, at_end),
            "residual": guarded(shape, "i2", own, at_end),
        }
        for value in (1, np.inf):
            grad[...] = value
            opt.step(param, grad, zero_grads=True)
        opt.step(param, optim.Rows([0, shape[0] - 1][: shape[0]], np.zeros((min(shape[0], 2), shape[1]))))
        assert (param[1:-1] == -1).all() and (param[-1] == -1.5).all() and not grad.any()


if __name__ == "__main__":
    main()
