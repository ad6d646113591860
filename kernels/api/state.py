"""`new_state`: the buffers that a kernel function needs, at their starting values."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends import open_backend
from ..backends.arrays import allocate_like, on_host
from ..backends.protocol import Backend
from ..common.dtypes import HALVES, RESIDUAL
from ..hyperparams import BY_NAME
from ..interop.buffers import describe
from ..plan.checks import check_float
from ..plan.containers import lists_buffers
from .declare import algorithm_of


def new_state(kernel: Callable[..., None], param: Any, dtype: Any = None, **options: Any) -> dict[str, Any]:
    """The state for `param`, on its device, to pass as `kernel(param, grad, **state, step=...)`.

    For a list of parameters, each slot is a list.

    dtype: as a class's `state_dtype`.
    options: the kernel function's, and the class's that choose or fill slots, such as `amsgrad`. With
        `ema_decay` the state has `ema`, and with `rounding="compensated"` a 16-bit weight's has `residual`.
    """
    algorithm, dtype = algorithm_of(kernel), BY_NAME["state_dtype"].check("dtype", dtype)
    declared = inspect.signature(kernel).parameters
    known = {name for name, own in declared.items() if own.kind is own.KEYWORD_ONLY}
    for name in options.keys() - known - algorithm.defaults.keys():
        raise TypeError(f"{algorithm.name} has no option {name!r}")
    given = algorithm.defaults | options
    named = {own for slot in algorithm.slots.values() for own in (slot.when, slot.initial)}
    used = [name for name in algorithm.defaults if name in named]
    values = {name: algorithm.checks[name](name, given[name]) for name in used}
    names = [name for name, slot in algorithm.slots.items() if not slot.when or values[slot.when]]
    algorithm.check_quantized(names, dtype)
    names += ["ema"] * ("ema" in algorithm.features and options.get("ema_decay") is not None)
    is_compensated = (
        BY_NAME["rounding"].check("rounding", options.get("rounding", declared["rounding"].default))
        == "compensated"
    )
    backends: dict[int, Backend] = {}

    def slots_of(array: Any, label: str) -> dict[str, Any]:
        buffer = describe(array, label)
        check_float(layout := buffer.layout, label)
        if layout.device not in backends:
            backends[layout.device] = open_backend(layout.device, None)
        found = {}
        for number, name in enumerate(names):
            if (shape := algorithm.shape_of(name, layout.shape)) is not None:
                initial = algorithm.slots[name].initial if name in algorithm.slots else "param"
                content = on_host(buffer) if initial == "param" else values[initial] if initial else 0.0
                if initial in values and layout.is_complex:
                    content = content * (1 + 1j)
                own = algorithm.dtype_of(name, layout.dtype, layout.size, dtype)
                found[name] = allocate_like(
                    backends[layout.device], layout._replace(shape=shape), own, content, number
                )
        if is_compensated and layout.dtype in HALVES:
            found["residual"] = allocate_like(backends[layout.device], layout, RESIDUAL, 0.0, len(names))
        return found

    if not (is_list := lists_buffers(param)):
        state = slots_of(param, "param")
    else:
        each = [slots_of(own, f"param[{index}]") for index, own in enumerate(param)]
        if len({algorithm.slots_by_rank.intersection(own) for own in each}) > 1:
            raise ValueError(
                f"{algorithm.name} has other slots below two axes, so give those tensors a call of their own"
            )
        present = [name for name in (*names, "residual") if not each or any(name in own for own in each)]
        state = {name: [own.get(name) for own in each] for name in present if each or name != "residual"}
    if algorithm.carries:
        state["carried"] = np.zeros(
            (len(param), len(algorithm.carries)) if is_list else len(algorithm.carries)
        )
    return state
