"""Sums of gradients, between the steps that apply their mean.

Adding is a step of its own, of an algorithm whose one slot is the sum. That slot is then the gradient of the
optimizer's step, which clears it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels.interface import Held, Rows, add_gradient, algorithm_of, describe, state_type
from .options import common_defaults
from .planner import Planner, check_tie
from .settings import Settings
from .state import PathCounts, State

SUM = "grad_sum"
Indices = NDArray[np.int64]


class SavedSums(NamedTuple):
    calls: int = 0
    arrays: Mapping[str, Any] = {}
    rows: Mapping[str, list[int]] = {}  # of the paths whose gradients have all been Rows


class Adder(Planner):
    def __init__(self, sums: State, settings: Settings, state: State) -> None:
        """`settings` and `state` are the optimizer's."""
        algorithm = algorithm_of(add_gradient)
        defaults = {**algorithm.defaults, **common_defaults(algorithm)}
        super().__init__(Settings("", algorithm, defaults, {"rounding": "nearest"}), sums, {})
        self.frame.keeps_params, self.optimizer_settings, self.optimizer_state = True, settings, state
        self.row_gradients: dict[str, tuple[Indices, NDArray[Any]]] = {}  # this call's, summed

    def has_state(self, index: int) -> bool:
        return super().has_state(index) or self.paths[index] in self.optimizer_state.entries

    def check_tie(self, owner: int, index: int) -> None:
        check_tie(self.optimizer_settings, self, owner, index)

    def adopt(self, held: Held, index: int) -> None:
        path, param = self.paths[self.tensors[index].owner], self.param_of(held, index).layout
        if path in self.state.entries and not self.state.counts.of(
            path
        ):  # Empty, so it may follow any change.
            own = describe(self.state.entries[path][SUM], "").layout
            if (own.shape, own.dtype) != (param.shape, state_type(param.dtype)) or not own.is_laid_out_like(
                param
            ):
                del self.state.entries[path]
        super().adopt(held, index)

    def sum_rows(self, held: Held, index: int) -> None:
        super().sum_rows(held, index)
        indices, values = held[-2:]
        self.row_gradients[self.paths[self.tensors[index].owner]] = indices[: len(values)], values


class Sums:
    """Its counts say how many calls there have been, and how many of them each path had a gradient in."""

    def __init__(self, saved: SavedSums) -> None:
        counts = PathCounts(dict.fromkeys(saved.arrays, 1), steps=saved.calls)
        self.state = State({path: {SUM: array} for path, array in saved.arrays.items()}, counts)
        self._rows = {path: [np.array(rows, np.int64)] for path, rows in saved.rows.items()}
        self._adder: Adder | None = None
        self._gradients: tuple[bytes | None, dict[str, Any]] = (None, {})

    @property
    def calls(self) -> int:
        return int(self.state.counts.ledger.steps)

    def paths(self) -> list[str]:
        """Those that have had a gradient."""
        counts = self.state.counts.of_tensors.tolist()
        return [path for path, counter in self.state.counts.counters.items() if counts[counter]]

    def saved(self) -> SavedSums:
        """With the live arrays."""
        rows = {
            path: indices.tolist() for path in self._rows if (indices := self._only_rows(path)) is not None
        }
        return SavedSums(self.calls, {path: self.state.entries[path][SUM] for path in self.paths()}, rows)

    def take_adder(self, settings: Settings, state: State) -> Adder:
        """Out until `keep`, as a stepper's plan is."""
        adder, self._adder = self._adder, None
        if adder is None or adder.optimizer_state is not state:
            adder = Adder(self.state, settings, state)
        self.state.changes.paths.clear()
        adder.row_gradients.clear()
        return adder

    def keep(self, adder: Adder) -> None:
        self._adder = None if adder.is_worn else adder

    def commit(self, adder: Adder) -> None:
        if adder.adopted:
            self._gradients = (None, {})
            adder.commit()

    def gradients(self, adder: Adder, held: Held) -> dict[str, Any]:
        """By path: what will hold the sums, once the adder has run."""
        for index in adder.leaves().tolist() if self.state.loaded else ():
            if adder.paths[index] in self.state.loaded and adder.param_at(index) is not None:
                adder.adopt(held, index)  # Moves it to its parameter's device.
        is_due = self.state.counts.of_tensors > 0
        is_due[adder.jobs.columns()["counter"][: adder.work.job_count]] = True
        if (pattern := is_due.tobytes()) != self._gradients[0] or adder.adopted:
            slots, counters = {**self.state.entries, **adder.adopted}, self.state.counts.counters
            sums = {path: slots[path][SUM] for path, counter in counters.items() if pattern[counter]}
            self._gradients = (None if adder.adopted else pattern, sums)
        sums = self._gradients[1]
        if not self._rows and not adder.row_gradients:
            return sums
        dense = {adder.paths[adder.tensors[adder.index_of[path]].owner] for path in adder.job_paths()}
        dense -= adder.row_gradients.keys()
        return sums | {
            path: _joined(sums[path], earlier, adder.row_gradients.get(path))
            for path in {*self._rows, *adder.row_gradients} - dense
            if (earlier := self._only_rows(path)) is not None
        }

    def note_rows(self, adder: Adder) -> None:
        for path, (indices, _) in adder.row_gradients.items():
            self._rows.setdefault(path, []).append(indices.copy())

    def start_over(self) -> None:
        """After the step that has cleared the dense ones."""
        for path in self._rows:
            if (indices := self._only_rows(path)) is not None:
                self.state.entries[path][SUM][indices] = 0
        self._rows.clear()
        self.state.counts.of_tensors[:] = self.state.counts.ledger.steps = 0

    def _only_rows(self, path: str) -> Indices | None:
        """Those that have had a gradient, or None if one was dense."""
        parts = self._rows.get(path, [])
        if len(parts) < self.state.counts.of(path):
            return None
        return np.unique(np.concatenate([np.zeros(0, np.int64), *parts]))


def _joined(total: NDArray[Any], earlier: Indices, new: tuple[Indices, NDArray[Any]] | None) -> Rows:
    if new is None:
        return Rows(earlier, total[earlier])
    indices, values = new
    values = values[..., 0] + 1j * values[..., 1] if np.iscomplexobj(total) else values
    return Rows(np.concatenate((earlier, indices)), np.concatenate((total[earlier], values)))
