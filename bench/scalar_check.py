"""Checks of `kernels.scalar` inside a `@cuda.jit` kernel, against the kernel function on the CPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from .. import kernels
from ..kernels.backends.cuda.compiler import BLOCK
from ..kernels.formats.dtypes import HALVES
from . import comparison, cuda_scalar, gpu_arrays
from .comparison import STEPS, Check, Results

_OPTIONS: dict[str, Any] = {"lr": 0.05, "clip_value": 0.7, "seed": 3}


def _start(dtype: str) -> tuple[Any, Any, Any]:
    """Return a flat weight, its gradient, and AdamW's two moments as the rows of one array."""
    param = comparison.random_tree(dtype, 0, 0.1)["matrix"].ravel()
    grad = comparison.gradients(dtype, 0)["matrix"].ravel()
    return param, grad, np.zeros((2, param.size), np.float32)


def _on_the_cpu(dtype: str) -> Results:
    param, grad, state = _start(dtype)
    for step in range(1, STEPS + 1):
        kernels.adamw(param, grad, state[0], state[1], step=step, **_OPTIONS)
    return {"the weights": param, "exp_avg": state[0], "exp_avg_sq": state[1]}


def _on_the_gpu(dtype: str) -> Results:
    param, grad, state = _start(dtype)
    stored = np.uint16 if dtype in HALVES else param.dtype
    arrays = [*map(gpu_arrays.own_array, (param.view(stored), grad.view(stored), state))]
    arguments = [word for array in arrays for word in cuda_scalar.as_numba_passes(array)]
    device = gpu_arrays.open_gpu().device(0)
    coefficients, update = kernels.scalar(kernels.adamw, dtype)
    each_step = [coefficients(step=step, **_OPTIONS) for step in range(1, STEPS + 1)]
    kernel = cuda_scalar.compiled(device, update, arrays[0], len(state), each_step[0])
    launch = cuda_scalar.Launcher()
    with device.current():
        for c in each_step:
            launch(kernel, -(-param.size // BLOCK), arguments + cuda_scalar.as_words(c))
    state = gpu_arrays.read(arrays[2])
    weights = gpu_arrays.read(arrays[0]).view(param.dtype)
    return {"the weights": weights, "exp_avg": state[0], "exp_avg_sq": state[1]}


def checks() -> Iterator[Check]:
    for name, dtype in (("kernels.scalar", "float32"), ("kernels.scalar, stochastic rounding", "bfloat16")):
        yield Check(name, partial(_on_the_cpu, dtype), partial(_on_the_gpu, dtype))
