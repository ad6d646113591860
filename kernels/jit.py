"""The updates for use inside your own `@njit` functions, on float32 and float64 arrays and their rows.

Arguments are those of the kernel functions, less lists, `rounding`, `seed`, `residual`, `dtype` and `stream`.
Each call is inlined and runs on the calling thread. A kernel made by `kernels.algorithm` works there too.
"""

from .algorithms.adabound import adabound
from .algorithms.adadelta import adadelta
from .algorithms.adagrad import adagrad
from .algorithms.adam import adam, adamw
from .algorithms.adamax import adamax
from .algorithms.lion import lion
from .algorithms.nadam import nadam
from .algorithms.radam import radam
from .algorithms.rmsprop import rmsprop
from .algorithms.sgd import sgd

__all__ = [
    "adabound",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "lion",
    "nadam",
    "radam",
    "rmsprop",
    "sgd",
]
