"""State dicts: all that training has changed in an optimizer, as plain data on the host."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels.interface import (
    CPU,
    RESIDUAL,
    Algorithm,
    check_float,
    describe,
    numpy_dtype,
    on_host,
    options,
)
from ..settings import Settings
from ..state import State, check_slot_names, lasting_slots
from .config import assigned_options

_COUNTERS = ("steps", "good_steps", "skips_in_a_row")
_KEYS = ("algorithm", *_COUNTERS, "loss_scale", "counts", "state")


class Saved(NamedTuple):
    """A state dict that has been checked."""

    entries: dict[str, dict[str, Any]]
    counts: dict[str, int]
    ledger: dict[str, float]
    assigned: Mapping[str, Any] = {}  # the options that were set during the run, as a config has them


def _checked(array: Any, path: str, slot: str) -> Any:
    label = f"the state {slot!r} of {path!r}"
    if (slot, (layout := describe(array, label).layout).dtype) != ("residual", RESIDUAL):
        check_float(layout, label)
    return array


def host_array(array: Any, copy: bool) -> NDArray[Any]:
    """In C order and this machine's byte order, which is all that a safetensors file can hold."""
    buffer = describe(array, "")
    must_copy = copy and buffer.layout.device == CPU
    return np.array(on_host(buffer), numpy_dtype(buffer.layout.dtype), order="C", copy=must_copy or None)


def on_the_host(state_dict: dict[str, Any], copy: bool) -> dict[str, Any]:
    entries = state_dict["state"].items()
    return state_dict | {
        "state": {path: {slot: host_array(a, copy) for slot, a in slots.items()} for path, slots in entries}
    }


def take(algorithm: Algorithm, settings: Settings, state: State) -> dict[str, Any]:
    """With the live arrays."""
    state.counts.catch_up()
    ledger = state.counts.ledger
    return {
        "algorithm": algorithm.name,
        **{name: int(getattr(ledger, name)) for name in _COUNTERS},
        "loss_scale": None if settings.values["loss_scale"] is None else ledger.loss_scale,
        **({"assigned": assigned} if (assigned := assigned_options(settings)) else {}),
        "counts": {path: state.counts.of(path) for path in state.entries},
        "state": {
            path: {slot: _checked(array, path, slot) for slot, array in slots.items()}
            for path, slots in state.entries.items()
        },
    }


def read(
    given: Any,
    algorithm: Algorithm,
    settings: Settings,
    present: Mapping[str, Mapping[str, Any]],
    copy: bool,
    has_the_options: bool = False,
) -> Saved:
    """Shapes must be those of any state that is `present`."""
    if not isinstance(given, Mapping) or not all(key in given for key in _KEYS):
        raise ValueError(
            f"a state dict has the keys {', '.join(_KEYS)}; for another system's, use compat.load_state"
        )
    if given["algorithm"] != algorithm.name:
        paths = f" (paths {list(given['state'])[:3]})" if given["state"] else ""
        raise ValueError(f"the state{paths} is for the algorithm {given['algorithm']}, not {algorithm.name}")
    try:
        ledger: dict[str, float] = {name: options.count(name, given[name]) for name in _COUNTERS}
        if given["loss_scale"] is not None:
            ledger["loss_scale"] = options.positive("loss_scale", given["loss_scale"])
        if unpaired := given["counts"].keys() ^ given["state"].keys():
            raise ValueError(f"only one of counts and state has {sorted(unpaired)[:5]}")
        counts = {
            path: options.count(f"the count of {path!r}", count) for path, count in given["counts"].items()
        }
        entries, assigned = {}, dict(given.get("assigned", {}))
        lasting = [
            name for name, when in lasting_slots(algorithm).items() if has_the_options or when in assigned
        ]
        for path, slots in given["state"].items():
            check_slot_names(path, slots, settings.for_path(path).slots, lasting)
            entries[path] = {
                slot: host_array(_checked(array, path, slot), copy) for slot, array in slots.items()
            }
            _check_entry(path, entries[path], present.get(path, {}))
            entries[path] = _in_one_dtype(entries[path])
        return Saved(entries, counts, ledger, assigned)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"the state dict is malformed: {error}") from None


def _check_entry(path: str, slots: Mapping[str, NDArray[Any]], present: Mapping[str, Any]) -> None:
    shapes = {tuple(np.shape(array)) for array in (*slots.values(), *present.values())}
    if len(shapes) > 1:
        raise ValueError(f"the state of {path!r}, loaded and present, has different shapes: {sorted(shapes)}")
    if "residual" in slots and slots["residual"].dtype != RESIDUAL:
        raise ValueError(f"the residual of {path!r} must be {RESIDUAL}")


def _in_one_dtype(slots: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The narrowest that holds them all."""
    dtypes = {array.dtype.name for slot, array in slots.items() if slot != "residual"}
    if len(dtypes) < 2:
        return slots
    wide = "float64" if "float64" in dtypes else "float32"
    return {
        slot: array if slot == "residual" else array.astype(wide, copy=False) for slot, array in slots.items()
    }
