"""Optimizers that keep the state for you, over trees of arrays.

Only the names in `__all__` are public.
"""

from ..kernels.interface import Rows
from . import compat, schedules
from .classes import SGD, AdaBound, Adadelta, Adagrad, Adam, Adamax, AdamW, Lion, NAdam, RAdam, RMSprop
from .distributed.sharded import Sharded
from .loading import from_config, load
from .optimizer import Optimizer
from .options import DynamicScale

__all__ = [
    "SGD",
    "AdaBound",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "DynamicScale",
    "Lion",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rows",
    "Sharded",
    "compat",
    "from_config",
    "load",
    "schedules",
]
