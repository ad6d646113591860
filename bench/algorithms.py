"""The built-in algorithms, by the names of their kernel functions."""

from ..kernels import functions
from ..kernels.api.declare import algorithm_of, kernels_in

KERNELS = kernels_in(functions)
IN_SCALAR_PEER = [name for name, kernel in KERNELS.items() if not algorithm_of(kernel).sums]
