"""`new_state`: the buffers that a kernel function needs, at their starting values."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays.buffers import describe
from ..dispatch.containers import lists_buffers
from ..dispatch.state_builder import StateBuilder
from ..dispatch.validate import check_float
from ..hyperparams import BY_NAME
from ..slots import EMA_SLOT
from .declare import algorithm_of


def new_state(kernel: Callable[..., None], param: Any, dtype: Any = None, **options: Any) -> dict[str, Any]:
    """Return the state that a kernel function needs, at its starting values and on the parameter's device.

    Further keywords are the options that choose or fill the optional buffers, such as `amsgrad` or
    `momentum`. `ema_decay` adds `ema`, and `rounding="compensated"` adds `residual` for a 16-bit weight.

    Args:
        kernel: The kernel function.
        param: One buffer, or a list of them. With a list, each value of the state is a list too.
        dtype: The state's dtype, with the same choices as a class's `state_dtype`.

    Example:
        >>> import numpy as np
        >>> from fusestep import kernels
        >>> list(kernels.new_state(kernels.adam, np.ones(8), amsgrad=True))
        ['exp_avg', 'exp_avg_sq', 'max_exp_avg_sq']
    """
    algorithm = algorithm_of(kernel)
    dtype = BY_NAME["state_dtype"].check("dtype", dtype)
    declared = inspect.signature(kernel).parameters
    known = {name for name, parameter in declared.items() if parameter.kind is parameter.KEYWORD_ONLY}
    if unknown := sorted(options.keys() - known - algorithm.defaults.keys()):
        raise TypeError(f"{algorithm.name} has no option {unknown[0]!r}")
    given = algorithm.defaults | options
    named = {option for slot in algorithm.slots.values() for option in (slot.when, slot.initial)}
    used = [name for name in algorithm.defaults if name in named]
    values = {name: algorithm.checks[name](name, given[name]) for name in used}
    names = [name for name, slot in algorithm.slots.items() if not slot.when or values[slot.when]]
    algorithm.check_quantized(names, dtype)
    has_ema = options.get("ema_decay") is not None
    rounding = BY_NAME["rounding"].check("rounding", options.get("rounding", declared["rounding"].default))
    builder = StateBuilder(algorithm)

    def slots_of(array: Any, label: str) -> dict[str, Any]:
        buffer = describe(array, label)
        check_float(buffer.layout, label)
        wanted = builder.slots_for(buffer.layout, names, has_ema, rounding)
        return builder.missing(buffer, wanted, {}, dtype, values.__getitem__)

    if not (is_list := lists_buffers(param)):
        state = slots_of(param, "param")
    else:
        each = [slots_of(buffer, f"param[{index}]") for index, buffer in enumerate(param)]
        if len({algorithm.slots_by_rank.intersection(slots) for slots in each}) > 1:
            raise ValueError(
                f"{algorithm.name} has other slots below two axes, so give those tensors a call of their own"
            )
        # A tensor that needs no residual has None there. An empty list still has the algorithm's slots.
        present = (
            dict.fromkeys(name for slots in each for name in slots)
            if each
            else [*names, *([EMA_SLOT] if has_ema else [])]
        )
        state = {name: [slots.get(name) for slots in each] for name in present}
    if algorithm.carries:
        state["carried"] = np.zeros(
            (len(param), len(algorithm.carries)) if is_list else len(algorithm.carries)
        )
    return state
