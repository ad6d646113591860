"""All that `optim` uses of `kernels`. It is internal, and `optim` imports no other module of this package."""

from . import jit as functions
from .algorithms import adabound, adadelta, adam, rmsprop, sgd
from .algorithms.epsilon import beside_root
from .api import options
from .api.declare import algorithm, algorithm_of, spell_out
from .api.threads import get_num_threads, set_num_threads
from .backends.arrays import is_laid_out_like, on_host
from .backends.cpu.copies import RANGE, SKIP, ZEROS, converter, copy_ranges
from .backends.cpu.pool import usable_cores
from .backends.protocol import Backend
from .codegen.coefficients import LR, options_row
from .codegen.definition import REQUIRED, Algorithm, Options, Progress, State
from .codegen.noise import tensor_key
from .codegen.verdict import Squares, add_sums
from .common.counts import Counts, StepResult
from .common.dtypes import FLOATS, ITEMSIZE, RESIDUAL, compute_type, float_name, numpy_dtype
from .common.layout import CPU, Buffer, Layout, is_c_contiguous
from .common.records import address_of
from .common.signals import signals_deferred
from .common.tables import GRAD, PARAM
from .common.warning import warn_user
from .interop.buffers import describe
from .interop.reader import Held
from .interop.views import flat_view
from .plan.checks import check_float
from .plan.containers import in_new_containers
from .plan.forms import Template, is_compensated
from .plan.rows import Rows
from .plan.survey import Survey
from .plan.suspicions import MESSAGES as SUSPICIONS
from .plan.trees import TreePlan

__all__ = [
    "CPU",
    "FLOATS",
    "GRAD",
    "ITEMSIZE",
    "LR",
    "PARAM",
    "RANGE",
    "REQUIRED",
    "RESIDUAL",
    "SKIP",
    "SUSPICIONS",
    "ZEROS",
    "Algorithm",
    "Backend",
    "Buffer",
    "Counts",
    "Held",
    "Layout",
    "Options",
    "Progress",
    "Rows",
    "Squares",
    "State",
    "StepResult",
    "Survey",
    "Template",
    "TreePlan",
    "adabound",
    "adadelta",
    "adam",
    "add_sums",
    "address_of",
    "algorithm",
    "algorithm_of",
    "beside_root",
    "check_float",
    "compute_type",
    "converter",
    "copy_ranges",
    "describe",
    "flat_view",
    "float_name",
    "functions",
    "get_num_threads",
    "in_new_containers",
    "is_c_contiguous",
    "is_compensated",
    "is_laid_out_like",
    "numpy_dtype",
    "on_host",
    "options",
    "options_row",
    "rmsprop",
    "set_num_threads",
    "sgd",
    "signals_deferred",
    "spell_out",
    "tensor_key",
    "usable_cores",
    "warn_user",
]
