"""State dicts: all that training has changed in an optimizer, as plain data on the host."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.api import options
from ...kernels.backends.arrays import on_host
from ...kernels.codegen.definition import Algorithm
from ...kernels.codegen.verdict import GOOD_STEPS, LOSS_SCALE, SKIPS_IN_A_ROW, STEPS, Gate
from ...kernels.common.dtypes import RESIDUAL, numpy_dtype
from ...kernels.interop.buffers import CPU, describe
from ...kernels.plan import checks
from ..planner import check_slot_names
from ..settings import Settings
from ..state import State

_COUNTERS = {"steps": STEPS, "good_steps": GOOD_STEPS, "skips_in_a_row": SKIPS_IN_A_ROW}
_KEYS = ("algorithm", *_COUNTERS, "loss_scale", "counts", "state")


def _host_array(array: Any, path: str, slot: str, copy: bool) -> NDArray[Any]:
    """In C order and this machine's byte order, which is all that a safetensors file can hold."""
    label = f"the state {slot!r} of {path!r}"
    buffer = describe(array, label)
    if (slot, buffer.layout.dtype) != ("residual", RESIDUAL):
        checks.check_float(buffer.layout, label)
    must_copy = copy and buffer.layout.device == CPU
    return np.array(on_host(buffer), numpy_dtype(buffer.layout.dtype), order="C", copy=must_copy or None)


def take(algorithm: Algorithm, settings: Settings, state: State, gate: Gate, copy: bool) -> dict[str, Any]:
    return {
        "algorithm": algorithm.name,
        **{name: int(gate.ledger[index]) for name, index in _COUNTERS.items()},
        "loss_scale": None if settings.values["loss_scale"] is None else gate.ledger[LOSS_SCALE],
        "counts": {path: state.counts.get(path, 0) for path in state.entries},
        "state": {
            path: {slot: _host_array(array, path, slot, copy) for slot, array in slots.items()}
            for path, slots in state.entries.items()
        },
    }


def read(
    snapshot: Any, algorithm: Algorithm, settings: Settings, present: State, copy: bool
) -> tuple[State, dict[int, float]]:
    """Checked state, and the ledger's cells. Shapes must be those of any state that is `present`."""
    if not isinstance(snapshot, Mapping) or not all(key in snapshot for key in _KEYS):
        raise ValueError(
            f"a state dict has the keys {', '.join(_KEYS)}; for another system's, use compat.load_state"
        )
    if snapshot["algorithm"] != algorithm.name:
        paths = f" (paths {list(snapshot['state'])[:3]})" if snapshot["state"] else ""
        raise ValueError(
            f"the state{paths} is for the algorithm {snapshot['algorithm']}, not {algorithm.name}"
        )
    try:
        cells: dict[int, float] = {
            index: options.count(name, snapshot[name]) for name, index in _COUNTERS.items()
        }
        if snapshot["loss_scale"] is not None:
            cells[LOSS_SCALE] = options.positive("loss_scale", snapshot["loss_scale"])
        if unpaired := snapshot["counts"].keys() ^ snapshot["state"].keys():
            raise ValueError(f"only one of counts and state has {sorted(unpaired)[:5]}")
        counts = {
            path: options.count(f"the count of {path!r}", count) for path, count in snapshot["counts"].items()
        }
        entries = {}
        for path, slots in snapshot["state"].items():
            check_slot_names(path, slots, algorithm.slots_for(settings.for_path(path).options))
            entries[path] = {slot: _host_array(array, path, slot, copy) for slot, array in slots.items()}
            _check_entry(path, entries[path], present.entries.get(path, {}))
        return State(entries, counts), cells
    except (TypeError, AttributeError) as error:
        raise ValueError(f"the state dict is malformed: {error}") from None


def _check_entry(path: str, slots: Mapping[str, NDArray[Any]], present: Mapping[str, Any]) -> None:
    shapes = {tuple(np.shape(array)) for array in (*slots.values(), *present.values())}
    if len(shapes) > 1:
        raise ValueError(f"the state of {path!r}, loaded and present, has different shapes: {sorted(shapes)}")
    dtypes = {array.dtype.name for slot, array in slots.items() if slot != "residual"}
    if len(dtypes) > 1 or ("residual" in slots and slots["residual"].dtype != RESIDUAL):
        raise ValueError(f"the state of {path!r} must share one dtype, apart from a residual in {RESIDUAL}")
