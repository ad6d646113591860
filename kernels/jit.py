"""The elementwise updates and `grad_norm`, for use inside your own `@njit` functions.

They take float32 and float64 arrays, and with `dtype="float16"` or `"bfloat16"` also 16-bit integers that
hold the bits. `dtype` and `rounding` are constant strings. They take no lists, 8-bit state, `clip_norm`,
`skip_nonfinite` or `stream`. Each call is inlined, runs on the calling thread, and gives the kernel
function's bits. A kernel made by `kernels.algorithm` works there too.
"""

from typing import TYPE_CHECKING

from . import functions
from .api.declare import algorithm_of, kernels_in
from .api.norm import grad_norm as grad_norm
from .functions import *  # noqa: F403

if not TYPE_CHECKING:  # A type checker cannot read a computed list, and follows the imports instead.
    __all__ = [name for name, kernel in kernels_in(functions).items() if not algorithm_of(kernel).sums]
    __all__ += ["grad_norm"]
