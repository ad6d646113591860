"""The `averaged` block, which temporarily replaces the parameters with their averages."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..kernels.interface import (
    Layout,
    StateBuilder,
    algorithms,
    describe,
    dtypes,
    on_host,
    signals_deferred,
    trees,
    validate,
)
from .settings import Settings
from .stepper import Stepper

Slots = Mapping[str, Any]


def needed_slots(settings: Settings) -> set[str]:
    """Return the names of the slots that `averaged` may read."""
    algorithms = [part.algorithm for part in settings.parts()]
    has_anchor = any(any(own.evaluation_slots.values()) for own in algorithms)
    return {name for own in algorithms for name in own.evaluation_slots} | (
        {"residual"} if has_anchor else set()
    )


def _is_due_to_average(part: Settings) -> bool:
    """Return whether these settings keep an average, even if no step has made one yet."""
    sources, options = part.algorithm.evaluation_slots, (part.values, *(own for _, own in part.groups))
    return any(name != "ema" or any(own.get("ema") is not None for own in options) for name in sources)


def _mean(
    stepper: Stepper, path: str, slots: Slots, weight: Any, param: Layout, builder: StateBuilder
) -> Any:
    """Return the averaged value of one weight, or None if the weight should stay as it is."""

    def beside_weight(name: str, dtype: str) -> Any:
        own = describe(slots[name], f"the state {name!r} of {path!r}")
        if path in stepper.state.loaded and own.layout.shape == param.shape:  # It may still be on the host.
            return builder.like(param, dtype, on_host(own))
        return slots[name]

    stepper.settings.register(path, weight)
    part, counts = stepper.settings.part_for(path) or stepper.settings, stepper.state.counts
    name = next((name for name in part.algorithm.evaluation_slots if name in slots), None)
    if name is None or (name in part.algorithm.slots and not counts.of(path)):
        return None
    mean, label = beside_weight(name, dtypes.state_type(param.dtype)), f"the state {name!r} of {path!r}"
    validate.check_average(describe(mean, label).layout, label, param)
    if not part.algorithm.evaluation_slots[name]:
        return mean
    if (pull := counts.carried_by(path).get(f"{part.prefix}pull")) is None:
        raise ValueError(
            f"the state of {path!r} lacks its carried numbers, which the average needs; step it first"
        )
    residual = (
        beside_weight("residual", dtypes.RESIDUAL)
        if "residual" in slots and param.dtype in dtypes.HALVES
        else None
    )
    beyond = builder.like(param, dtypes.state_type(param.dtype), 0.0)
    rounding = "nearest" if residual is None else "compensated"
    algorithms.bookkeeping.extrapolate(weight, mean, beyond, lr=-pull, rounding=rounding, residual=residual)
    return beyond


@contextlib.contextmanager
def averaged(stepper: Stepper, params: Any, entries: Mapping[str, Slots]) -> Iterator[None]:
    """Swap the averages into `params` for the block, and then restore the weights exactly.

    `entries` must have the `needed_slots` as whole arrays, not as one rank's shares.
    """
    names = needed_slots(stepper.settings) - {"residual"}
    kept = [path for path, slots in entries.items() if not names.isdisjoint(slots)]
    if not kept and not any(map(_is_due_to_average, stepper.settings.parts())):
        raise ValueError("this optimizer keeps no average; make it with ema=0.999, say")
    arrays = trees.arrays_by_path(trees.gathered(params))
    paths = [path for path in kept if arrays.get(path) is not None]
    if kept and not paths:
        raise ValueError(f"the averages are of {kept[:3]}, but params has the paths {[*arrays][:3]}")
    weights, means, formers, builder = [], [], [], StateBuilder(stepper.algorithm)
    for path in paths:
        param = describe(arrays[path], f"parameter {path!r}").layout
        validate.check_param(param, f"parameter {path!r}")
        if (mean := _mean(stepper, path, entries[path], arrays[path], param, builder)) is not None:
            weights.append(arrays[path])
            means.append(mean)
            formers.append(builder.like(param, param.dtype, 0.0))
    is_in_place = False
    try:
        with stepper.lock, signals_deferred():
            algorithms.bookkeeping.replace(weights, means, formers)
            is_in_place, stepper.averaging = True, stepper.averaging + 1
        means.clear()
        yield
    finally:
        if is_in_place:
            with stepper.lock, signals_deferred():
                stepper.averaging -= 1
                algorithms.bookkeeping.replace(weights, formers)
