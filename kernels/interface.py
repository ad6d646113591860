"""All that `optim` uses of `kernels`. It is internal, and `optim` imports no other module of this package."""

from . import algorithms, functions, hyperparams
from .api import declare, threads
from .backends import on_host
from .backends.cpu.copies import Ranges
from .codegen import definition, verdict as norms
from .codegen.definition import Algorithm
from .common import checks, dtypes
from .common.counts import PathCounts
from .common.layout import Buffer, Layout
from .common.result import StepResult
from .common.signals import signals_deferred
from .common.warning import warn_user
from .formats import blockwise
from .interop import views
from .interop.block_array import BlockArray
from .interop.buffers import describe
from .interop.held import Held
from .interop.watch import Watch
from .plan import checks as validate, containers as trees
from .plan.dispatcher import Dispatcher, TensorState
from .plan.engine import Ranks
from .plan.rows import Rows
from .plan.state import Allocator, StateBuilder
from .plan.survey import Inspection

__all__ = [
    "Algorithm",
    "Allocator",
    "BlockArray",
    "Buffer",
    "Dispatcher",
    "Held",
    "Inspection",
    "Layout",
    "PathCounts",
    "Ranges",
    "Ranks",
    "Rows",
    "StateBuilder",
    "StepResult",
    "TensorState",
    "Watch",
    "algorithms",
    "blockwise",
    "checks",
    "declare",
    "definition",
    "describe",
    "dtypes",
    "functions",
    "hyperparams",
    "norms",
    "on_host",
    "signals_deferred",
    "threads",
    "trees",
    "validate",
    "views",
    "warn_user",
]
