"""Optimizers that keep the state for you, over trees of arrays.

Only the names in `__all__` are public.
"""

from typing import TYPE_CHECKING

from ..kernels.interface import Masked as Masked, Rows as Rows
from . import classes, compat as compat, schedules as schedules
from .checkpoint.released import alias as _alias
from .classes import *  # noqa: F403
from .distributed.sharded import Sharded as Sharded
from .loading import from_config as from_config, load as load
from .optimizer import Optimizer as Optimizer
from .options import DynamicScale as DynamicScale
from .partition.optimizer import Partition as Partition

DynamicScale.__module__ = Partition.__module__ = __name__  # Pickles then name no internal module.
_alias(f"{__name__}.settings", DynamicScale=DynamicScale)
_alias(schedules.__name__, _Schedule=schedules.Schedule)

if not TYPE_CHECKING:  # A type checker cannot read such a list, and follows the imports instead.
    __all__ = [
        "DynamicScale",
        "Masked",
        "Optimizer",
        "Partition",
        "Rows",
        "Sharded",
        "compat",
        "from_config",
        "load",
        "schedules",
    ]
    __all__ += classes.__all__
