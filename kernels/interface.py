"""Everything that `optim` uses from `kernels`. This is internal, and the only module here that it imports."""

from . import algorithms, definition, functions, hyperparams
from .api import declare, docstrings, threads
from .arrays import views
from .arrays.block_array import BlockArray, TorchBlocks
from .arrays.buffers import check_torch_device, describe
from .backends import on_host
from .backends.cpu.copies import Ranges
from .backends.cpu.pool import CALLERS_LIMIT
from .codegen import decision as norms
from .common import checks, eager, limits
from .common.counts import PathCounts
from .common.per_element import PerElement
from .common.result import NamedResult, StepResult
from .common.signals import signals_deferred
from .common.stdlib import warn_user
from .definition import Algorithm
from .dispatch import containers as trees, validate
from .dispatch.array_history import memory_of
from .dispatch.dispatcher import Dispatcher, TensorState
from .dispatch.inspection import Inspection
from .dispatch.option_values import copy_on_host
from .dispatch.pairing import Usage
from .dispatch.rows import Masked, Rows
from .dispatch.run import Ranks
from .dispatch.state_builder import Allocator, StateBuilder
from .dispatch.tables import carried_columns
from .formats import blockwise, dtypes
from .formats.layout import Buffer, Layout, extent, make_layout
from .native.keep_alive import KeepAlive
from .native.watch import Watch
from .slots import COMMON_SLOTS, EMA_SLOT, RESIDUAL_SLOT, SUM_SLOT
