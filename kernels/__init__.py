"""Fused optimizer updates on raw buffers, in place and with no hidden state.

Only the names in `__all__` are public.
"""

from . import jit, pickled_names
from .api.calls import grad_norm
from .api.declare import algorithm
from .api.scalar import scalar
from .api.threads import get_num_threads, set_num_threads
from .codegen.definition import Slot
from .jit import adabound, adadelta, adagrad, adam, adamax, adamw, lion, nadam, radam, rmsprop, sgd

pickled_names.register()

__all__ = [
    "Slot",
    "adabound",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "algorithm",
    "get_num_threads",
    "grad_norm",
    "jit",
    "lion",
    "nadam",
    "radam",
    "rmsprop",
    "scalar",
    "set_num_threads",
    "sgd",
]
