"""The peer that a user would write with `kernels.scalar`: a plain kernel, launched for each tensor."""

import inspect
import itertools
from typing import Any

import numba
import numpy as np
from cuda.bindings import driver as cu
from numba import cuda

from .. import kernels
from ..kernels.api.declare import algorithm_of
from ..kernels.arrays.cuda import check
from ..kernels.backends.cuda.compiler import BLOCK, compile_ptx
from ..kernels.common.records import WORD, address_of
from ..kernels.formats.layout import DEFAULT_STREAM
from .gpu_arrays import own_array, read
from .peers import Arrays, Contender


def _kernel(update: Any, slots: int) -> Any:
    load = (
        lambda state, i: (),
        lambda state, i: (state[0, i],),
        lambda state, i: (state[0, i], state[1, i]),
        lambda state, i: (state[0, i], state[1, i], state[2, i]),
    )[slots]
    load = cuda.jit(device=True)(load)

    @cuda.jit
    def step(param: Any, grad: Any, state: Any, c: Any) -> None:
        i = cuda.blockIdx.x * np.int64(BLOCK) + cuda.threadIdx.x
        if i < param.size:
            param[i], new = update(param[i], grad[i], load(state, i), c, i)
            if slots > 0:
                state[0, i] = new[0]
            if slots > 1:
                state[1, i] = new[1]
            if slots > 2:
                state[2, i] = new[2]

    return step


def as_numba_passes(array: Any) -> list[int]:
    layout = array.layout
    return [0, 0, layout.size, layout.itemsize, array.address, *layout.shape, *layout.strides]


class Launcher:
    """Launches kernels of any signature on the default stream of the current context."""

    def __init__(self, most_arguments: int = 64) -> None:
        self._words = np.zeros(most_arguments, np.int64)
        self._pointers = address_of(self._words) + WORD * np.arange(most_arguments)
        self._address = int(address_of(self._pointers))

    def __call__(self, kernel: int, blocks: int, arguments: list[int]) -> None:
        self._words[: len(arguments)] = arguments
        check(cu.cuLaunchKernel(kernel, blocks, 1, 1, BLOCK, 1, 1, 0, DEFAULT_STREAM, self._address, 0))


def compiled(device: Any, update: Any, param: Any, slots: int, c: tuple[Any, ...]) -> int:
    """Return the kernel for flat weights and gradients like `param`, and a state of `slots` rows."""
    flat = np.empty(1, param.dtype)
    kinds = tuple(map(numba.typeof, (flat, flat, np.empty((1, 1), c[0].dtype), c)))
    ptx = compile_ptx(lambda: _kernel(update, slots), kinds, device.capability, cacheable=False)
    kernel: int = device.function(ptx)
    return kernel


def as_words(c: tuple[Any, ...]) -> list[int]:
    words: list[int] = np.array(c).view(f"i{c[0].itemsize}").tolist()
    return words


def contender(
    device: Any, name: str, options: dict[str, Any], slots: list[str], start: Arrays, given: Arrays
) -> Contender:
    """Return the `@cuda.jit` peer. It calls the driver directly, so its time excludes Numba's dispatcher."""
    dtype = start[0].dtype
    function = getattr(kernels, name)
    coefficients, update = kernels.scalar(function, dtype, slots=slots)
    if "base_lr" in inspect.signature(function).parameters:
        options = options | {"base_lr": options["lr"]}
    if algorithm_of(function).carries:
        options = options | {"carried": np.zeros(len(algorithm_of(function).carries))}
    kernel = compiled(device, update, start[0], len(slots), coefficients(step=1, **options))
    steps = itertools.count(1)
    launch = Launcher()
    tensors = [
        [*map(own_array, (p.ravel(), g.ravel(), np.zeros((len(slots), p.size), dtype)))]
        for p, g in zip(start, given, strict=True)
    ]
    launches = [
        (-(-own[0].size // BLOCK), [word for array in own for word in as_numba_passes(array)])
        for own in tensors
    ]

    def step() -> None:
        bits = as_words(coefficients(step=next(steps), **options))
        with device.current():
            for blocks, arguments in launches:
                launch(kernel, blocks, arguments + bits)

    return Contender("@cuda.jit", step, lambda k: read(tensors[k][0]).reshape(start[k].shape))
