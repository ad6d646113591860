"""The elementwise updates, for use inside your own `@njit` functions, on float32 and float64 arrays.

They take the kernel functions' arguments, except lists, `rounding`, `seed`, `residual`, `dtype` and `stream`.
Each call is inlined and runs on the calling thread. A kernel made by `kernels.algorithm` works there too.
"""

from typing import TYPE_CHECKING

from . import functions
from .api.declare import algorithm_of, kernels_in
from .functions import *  # noqa: F403

if not TYPE_CHECKING:  # A type checker cannot read a computed list, and follows the imports instead.
    __all__ = [name for name, kernel in kernels_in(functions).items() if not algorithm_of(kernel).sums]
