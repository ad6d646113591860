"""Puts the averages in the parameters' place for a while."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..kernels.interface import (
    HALVES,
    RESIDUAL,
    Algorithm,
    Anchor,
    Average,
    Backend,
    Layout,
    allocate_like,
    arrays_by_path,
    check_average,
    check_param,
    describe,
    extrapolate,
    gathered,
    on_host,
    open_backend,
    replace,
    signals_deferred,
    state_type,
)
from .settings import Settings
from .stepper import Stepper

Slots = Mapping[str, Any]


def _sources(algorithm: Algorithm) -> list[str]:
    """The slots that can give the weights to evaluate with. The first that a path has does."""
    own = [name for name, slot in algorithm.slots.items() if isinstance(slot, Average | Anchor)]
    return [*algorithm.features & {"ema"}, *own]


def needed_slots(settings: Settings) -> set[str]:
    algorithms = [part.algorithm for part in settings.parts()]
    has_anchor = any(isinstance(slot, Anchor) for own in algorithms for slot in own.slots.values())
    return {name for own in algorithms for name in _sources(own)} | ({"residual"} if has_anchor else set())


def _is_due_to_average(part: Settings) -> bool:
    sources, options = _sources(part.algorithm), (part.values, *(own for _, own in part.groups))
    return any(name != "ema" or any(own.get("ema") is not None for own in options) for name in sources)


def _mean(stepper: Stepper, path: str, slots: Slots, weight: Any, param: Layout, backend: Backend) -> Any:
    """None if the weight stands for itself."""

    def beside_weight(name: str, dtype: str) -> Any:
        own = describe(slots[name], f"the state {name!r} of {path!r}")
        if path in stepper.state.loaded and own.layout.shape == param.shape:  # No step has moved it yet.
            return allocate_like(backend, param, dtype, on_host(own), 0)
        return slots[name]

    stepper.settings.meet(path, weight)
    part, counts = stepper.settings.part_for(path) or stepper.settings, stepper.state.counts
    name = next((name for name in _sources(part.algorithm) if name in slots), None)
    if name is None or (name in part.algorithm.slots and not counts.of(path)):
        return None
    mean, label = beside_weight(name, state_type(param.dtype)), f"the state {name!r} of {path!r}"
    check_average(describe(mean, label).layout, label, param)
    if not isinstance(part.algorithm.slots.get(name), Anchor):
        return mean
    if (pull := counts.carried_by(path).get(f"{part.prefix}pull")) is None:
        raise ValueError(
            f"the state of {path!r} lacks its carried numbers, which the average needs; step it first"
        )
    residual = beside_weight("residual", RESIDUAL) if "residual" in slots and param.dtype in HALVES else None
    beyond = allocate_like(backend, param, state_type(param.dtype), 0.0, 0)
    rounding = "nearest" if residual is None else "compensated"
    extrapolate(weight, mean, beyond, lr=-pull, rounding=rounding, residual=residual)
    return beyond


@contextlib.contextmanager
def averaged(stepper: Stepper, params: Any, entries: Mapping[str, Slots]) -> Iterator[None]:
    """`entries` has the whole arrays of the state's `needed_slots`."""
    names = needed_slots(stepper.settings) - {"residual"}
    kept = [path for path, slots in entries.items() if not names.isdisjoint(slots)]
    if not kept and not any(map(_is_due_to_average, stepper.settings.parts())):
        raise ValueError("this optimizer keeps no average; make it with ema=0.999, say")
    arrays = arrays_by_path(gathered(params))
    paths = [path for path in kept if arrays.get(path) is not None]
    if kept and not paths:
        raise ValueError(f"the averages are of {kept[:3]}, but params has the paths {[*arrays][:3]}")
    weights, means, formers, backends = [], [], [], dict[int, Backend]()
    for path in paths:
        param = describe(arrays[path], f"parameter {path!r}").layout
        check_param(param, f"parameter {path!r}")
        if param.device not in backends:
            backends[param.device] = open_backend(param.device, None)
        if (
            mean := _mean(stepper, path, entries[path], arrays[path], param, backends[param.device])
        ) is not None:
            weights.append(arrays[path])
            means.append(mean)
            formers.append(allocate_like(backends[param.device], param, param.dtype, 0.0, 0))
    is_in_place = False
    try:
        with stepper.lock, signals_deferred():
            replace(weights, means, formers)
            is_in_place, stepper.averaging = True, stepper.averaging + 1
        means.clear()
        yield
    finally:
        if is_in_place:
            with stepper.lock, signals_deferred():
                stepper.averaging -= 1
                replace(weights, formers)
