"""Fused optimizer updates on raw buffers, in place and with no hidden state.

Only the names in `__all__` are public.
"""

from typing import TYPE_CHECKING

from . import functions, jit as jit, pickled_names
from .api import docstrings as _docstrings
from .api.declare import algorithm as algorithm, kernels_in
from .api.new_state import new_state as new_state
from .api.norm import grad_norm as grad_norm
from .api.scalar import scalar as scalar
from .api.threads import get_num_threads as get_num_threads, set_num_threads as set_num_threads
from .api.view import view as view
from .functions import *  # noqa: F403
from .slots import Slot as Slot
from .sums import Sums as Sums

Slot.__module__ = Sums.__module__ = __name__  # This keeps internal module names out of pickles.
pickled_names.register()
_docstrings.complete(kernels_in(functions))

if not TYPE_CHECKING:  # A type checker cannot read a computed list, and follows the imports instead.
    __all__ = [
        "Slot",
        "Sums",
        "algorithm",
        "get_num_threads",
        "grad_norm",
        "jit",
        "new_state",
        "scalar",
        "set_num_threads",
        "view",
    ]
    __all__ += kernels_in(functions)
