"""Puts the averages in the parameters' place for a while."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..kernels.interface import (
    allocate_like,
    arrays_by_path,
    check_average,
    check_param,
    describe,
    gathered,
    on_host,
    open_backend,
    replace,
    signals_deferred,
    state_type,
)
from .stepper import Stepper


def own_averages(stepper: Stepper) -> dict[str, Any]:
    settings, is_offered = stepper.settings, "ema" in stepper.algorithm.features
    found = {
        path: slots["ema"] for path, slots in stepper.state.entries.items() if is_offered and "ema" in slots
    }
    options = (settings.values, *(own for _, own in settings.groups))
    if not found and not (is_offered and any(own.get("ema") is not None for own in options)):
        raise ValueError("this optimizer keeps no average; make it with ema=0.999, say")
    return found


@contextlib.contextmanager
def averaged(stepper: Stepper, params: Any, averages: Mapping[str, Any]) -> Iterator[None]:
    arrays = arrays_by_path(gathered(params))
    paths = [path for path, array in arrays.items() if path in averages and array is not None]
    if averages and not paths:
        raise ValueError(f"the averages are of {[*averages][:3]}, but params has the paths {[*arrays][:3]}")
    weights, means, formers, backends = [arrays[path] for path in paths], [], [], dict[int, Any]()
    for path, weight in zip(paths, weights, strict=True):
        param, label = describe(weight, f"parameter {path!r}").layout, f"the state 'ema' of {path!r}"
        check_param(param, f"parameter {path!r}")
        if param.device not in backends:
            backends[param.device] = open_backend(param.device, None)
        mean, own = averages[path], describe(averages[path], label)
        if path in stepper.state.loaded and own.layout.shape == param.shape:  # No step has moved it yet.
            mean = allocate_like(backends[param.device], param, state_type(param.dtype), on_host(own), 0)
        check_average(describe(mean, label).layout, label, param)
        means.append(mean)
        formers.append(allocate_like(backends[param.device], param, param.dtype, 0.0, 0))
    is_in_place = False
    try:
        with stepper.lock, signals_deferred():
            replace(weights, means, formers)
            is_in_place, stepper.averaging = True, stepper.averaging + 1
        yield
    finally:
        if is_in_place:
            with stepper.lock, signals_deferred():
                stepper.averaging -= 1
                replace(weights, formers)
