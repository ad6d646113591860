"""State for a parameter whose rows have been pruned, cloned, reordered or added to."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.interface import (
    SUM_SLOT,
    BlockArray,
    Layout,
    StateBuilder,
    describe,
    on_host,
    signals_deferred,
    trees,
    validate,
)
from .accumulation import Accumulator
from .state_formats import converted
from .unused_averages import is_unused, mark_unused


def reindexed(
    accumulator: Accumulator, path: str, new_param: Any, index: Any, old_rows: int | None = None
) -> dict[str, Any]:
    """Return new slots for a path, whose row `i` is the old row `index[i]`, or fresh where that is -1.

    Any accumulated gradient is reindexed in place, but only once nothing else can fail.
    """
    stepper = accumulator.stepper
    stepper.check("reindex")
    param = describe(trees.array_of(new_param, path), "new_param")
    validate.check_param(param.layout, "new_param")
    index = _checked_index(index, param.layout, old_rows)
    stepper.settings.register(path, new_param)
    part = stepper.settings.part_for(path)
    accumulator.follow_moves()
    gradients = accumulator.gradients
    algorithm = part.algorithm
    shape = param.layout.shape
    builder = StateBuilder(algorithm, allocator=stepper.storage.allocate)
    option_value = partial(part.starting_value, part.for_path(path), stepper.state.counts)

    def moved(number: int, name: str, array: Any) -> Any:
        label = f"the state {name!r} of {path!r}"
        slot_shape = algorithm.shape_of(name, shape)
        values, dtype = _values_of(array, label)
        if slot_shape is None or values.shape[1:] != slot_shape[1:] or not values.ndim:
            raise ValueError(f"{label} has shape {values.shape}, so its rows do not fit new_param's {shape}")
        if not algorithm.is_shared_by_rows(name, len(shape)):
            _check_range(index, len(values))
            start = builder.starting_value(name, param, option_value)
            values = values[index] if len(values) else np.empty(slot_shape, values.dtype)
            values[index < 0] = start[index < 0] if isinstance(start, np.ndarray) else start
        return builder.like(param.layout._replace(shape=slot_shape), dtype, values, number)

    slots: Mapping[str, Any] = stepper.state.entries.get(path, {})
    new = {name: moved(number, name, array) for number, (name, array) in enumerate(slots.items())}
    new |= converted(new, param.layout, algorithm, builder, part.for_path(path).given["state_dtype"])
    if gradients and (total := gradients.array(path)) is not None:
        gradients.reindex(path, moved(0, SUM_SLOT, total), index)
    for name in new:
        if is_unused(slots[name]):
            mark_unused(new[name])
    return new


def reindex(accumulator: Accumulator, path: str, new_param: Any, index: Any) -> None:
    """Reindex a path's state. That of a tied weight moves once, whether one of its paths is given or each."""
    stepper = accumulator.stepper
    with stepper.lock, signals_deferred():
        owner = _owner_of(accumulator, path)
        index = _checked_index(index, describe(trees.array_of(new_param, path), "new_param").layout, None)
        requests = stepper.reindexings.setdefault((owner, hash(index.tobytes())), {})
        is_done = requests.get(path, 0) < max(requests.values(), default=0)
        if not is_done and (slots := reindexed(accumulator, owner, new_param, index)):
            stepper.state.entries[owner] = slots
        requests[path] = requests.get(path, 0) + 1


def _owner_of(accumulator: Accumulator, path: str) -> str:
    """Return the path that has the state of this one, which is another if the weight is tied."""
    steppers = [accumulator.stepper]
    if accumulator.gradients:
        steppers.insert(0, accumulator.gradients.adder)  # It has seen the latest call.
    if isinstance(path, str):
        known = [stepper.state.entries for stepper in steppers]
        owners = [owner for stepper in steppers if (owner := stepper.owner_of(path)) is not None]
        for owner in owners:
            if any(owner in entries for entries in known):
                return owner
        if owners or not any(known) or any(path in entries for entries in known):
            return path
    examples = [*{name: None for stepper in steppers for name in stepper.state.entries}][:3]
    raise ValueError(
        f"no state has the path {path!r}; a path is the string that names one array, such as "
        f"{examples or '0'}. A parameter that has never had a gradient needs no reindex"
    )


def _checked_index(index: Any, param: Layout, old_rows: int | None) -> NDArray[np.int64]:
    if not param.shape:
        raise ValueError("new_param has no axes, and so no rows")
    found = (
        np.asarray(index) if isinstance(index, list | tuple | range) else on_host(describe(index, "index"))
    )
    if (
        found.size
        and found.dtype.kind not in "iu"
        and not (found.dtype.kind == "f" and not np.any(found % 1))
    ):
        cure = "; for a mask, pass the numbers of its true rows" if found.dtype.kind == "b" else ""
        raise TypeError(f"index must be integers, not {found.dtype}{cure}")
    if found.shape != param.shape[:1]:
        raise ValueError(
            f"index has shape {found.shape}, but needs a number for each of the {param.shape[0]} new rows"
        )
    _check_range(found, 2**63 if old_rows is None else old_rows)
    return found.astype(np.int64)


def _check_range(index: NDArray[Any], rows: int) -> None:
    if index.size and (index.min() < -1 or int(index.max()) >= rows):
        wrong = index.min() if index.min() < -1 else index.max()
        of = f" for {rows} old rows" * (rows < 2**63)
        raise ValueError(f"the index {wrong} is out of range{of}; -1 gives a fresh row")


def _values_of(array: Any, label: str) -> tuple[NDArray[Any], str]:
    """Return a slot's values on the host, and the dtype or the format that it is kept in."""
    if isinstance(array, BlockArray):
        return array.copy_to_host(), array.kind
    buffer = describe(array, label)
    return on_host(buffer), buffer.layout.dtype
