"""All that `optim` uses of `kernels`. It is internal, and `optim` imports no other module of this package."""

from . import functions, hyperparams
from .algorithms import adabound, adadelta, adam, rmsprop, sgd
from .algorithms.bookkeeping import add_gradient, extrapolate, replace
from .algorithms.epsilon import beside_root
from .api.declare import algorithm, algorithm_of, spell_out
from .api.threads import get_num_threads, set_num_threads
from .backends import open_backend
from .backends.arrays import Allocator, allocate_like, as_packed, on_host
from .backends.cpu.copies import RANGE, SKIP, ZEROS, converter, copy_ranges
from .backends.cpu.pool import usable_cores
from .backends.protocol import Backend
from .codegen import coefficients as rows
from .codegen.definition import REQUIRED, Algorithm, Anchor, Average, Options, Progress, State
from .codegen.noise import tensor_key
from .codegen.verdict import MAGNIFY, SHRINK, Squares, add_sums, norm_of
from .common import checks as options
from .common.counts import Counts
from .common.dtypes import FLOATS, HALVES, ITEMSIZE, PARTS, RESIDUAL, float_name, numpy_dtype, state_type
from .common.layout import (
    CPU,
    Buffer,
    Layout,
    dense_strides,
    memory_order,
)
from .common.records import address_of
from .common.result import StepResult
from .common.signals import signals_deferred
from .common.tables import GRAD, PARAM
from .common.warning import warn_user
from .formats import blockwise
from .interop.block_array import BlockArray
from .interop.buffers import describe
from .interop.held import Held
from .interop.views import flat_view
from .interop.watch import Watch
from .plan.checks import check_average, check_float, check_param
from .plan.containers import arrays_by_path, gathered, in_new_containers
from .plan.engine import Ranks
from .plan.forms import Template, is_compensated
from .plan.rows import Rows
from .plan.survey import Survey
from .plan.suspicions import MESSAGES as SUSPICIONS
from .plan.trees import TreePlan
from .plan.walk import OWN_GRADIENTS

__all__ = [
    "CPU",
    "FLOATS",
    "GRAD",
    "HALVES",
    "ITEMSIZE",
    "MAGNIFY",
    "OWN_GRADIENTS",
    "PARAM",
    "PARTS",
    "RANGE",
    "REQUIRED",
    "RESIDUAL",
    "SHRINK",
    "SKIP",
    "SUSPICIONS",
    "ZEROS",
    "Algorithm",
    "Allocator",
    "Anchor",
    "Average",
    "Backend",
    "BlockArray",
    "Buffer",
    "Counts",
    "Held",
    "Layout",
    "Options",
    "Progress",
    "Ranks",
    "Rows",
    "Squares",
    "State",
    "StepResult",
    "Survey",
    "Template",
    "TreePlan",
    "Watch",
    "adabound",
    "adadelta",
    "adam",
    "add_gradient",
    "add_sums",
    "address_of",
    "algorithm",
    "algorithm_of",
    "allocate_like",
    "arrays_by_path",
    "as_packed",
    "beside_root",
    "blockwise",
    "check_average",
    "check_float",
    "check_param",
    "converter",
    "copy_ranges",
    "dense_strides",
    "describe",
    "extrapolate",
    "flat_view",
    "float_name",
    "functions",
    "gathered",
    "get_num_threads",
    "hyperparams",
    "in_new_containers",
    "is_compensated",
    "memory_order",
    "norm_of",
    "numpy_dtype",
    "on_host",
    "open_backend",
    "options",
    "replace",
    "rmsprop",
    "rows",
    "set_num_threads",
    "sgd",
    "signals_deferred",
    "spell_out",
    "state_type",
    "tensor_key",
    "usable_cores",
    "warn_user",
]
