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
from ..state import State, check_slot_names

_COUNTERS = ("steps", "good_steps", "skips_in_a_row")
_KEYS = ("algorithm", *_COUNTERS, "loss_scale", "counts", "state")


class Saved(NamedTuple):
    """A state dict that has been checked."""

    entries: dict[str, dict[str, Any]]
    counts: dict[str, int]
    ledger: dict[str, float]


def _host_array(array: Any, path: str, slot: str, copy: bool) -> NDArray[Any]:
    """In C order and this machine's byte order, which is all that a safetensors file can hold."""
    label = f"the state {slot!r} of {path!r}"
    buffer = describe(array, label)
    if (slot, buffer.layout.dtype) != ("residual", RESIDUAL):
        check_float(buffer.layout, label)
    must_copy = copy and buffer.layout.device == CPU
    return np.array(on_host(buffer), numpy_dtype(buffer.layout.dtype), order="C", copy=must_copy or None)


def take(algorithm: Algorithm, settings: Settings, state: State, copy: bool) -> dict[str, Any]:
    state.counts.catch_up()
    ledger = state.counts.ledger
    return {
        "algorithm": algorithm.name,
        **{name: int(getattr(ledger, name)) for name in _COUNTERS},
        "loss_scale": None if settings.values["loss_scale"] is None else ledger.loss_scale,
        "counts": {path: state.counts.of(path) for path in state.entries},
        "state": {
            path: {slot: _host_array(array, path, slot, copy) for slot, array in slots.items()}
            for path, slots in state.entries.items()
        },
    }


def read(
    given: Any, algorithm: Algorithm, settings: Settings, present: Mapping[str, Mapping[str, Any]], copy: bool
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
        entries = {}
        for path, slots in given["state"].items():
            check_slot_names(path, slots, algorithm.slots_for(settings.for_path(path).options))
            entries[path] = {slot: _host_array(array, path, slot, copy) for slot, array in slots.items()}
            _check_entry(path, entries[path], present.get(path, {}))
        return Saved(entries, counts, ledger)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"the state dict is malformed: {error}") from None


def _check_entry(path: str, slots: Mapping[str, NDArray[Any]], present: Mapping[str, Any]) -> None:
    shapes = {tuple(np.shape(array)) for array in (*slots.values(), *present.values())}
    if len(shapes) > 1:
        raise ValueError(f"the state of {path!r}, loaded and present, has different shapes: {sorted(shapes)}")
    dtypes = {array.dtype.name for slot, array in slots.items() if slot != "residual"}
    if len(dtypes) > 1 or ("residual" in slots and slots["residual"].dtype != RESIDUAL):
        raise ValueError(f"the state of {path!r} must share one dtype, apart from a residual in {RESIDUAL}")
