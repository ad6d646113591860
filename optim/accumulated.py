"""The gradients that have been accumulated since the last update.

Adding a gradient is a step of its own, with an algorithm whose only slot is their total. That slot then
serves as the gradient of the optimizer's step, which clears it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels.interface import (
    SUM_SLOT,
    Buffer,
    KeepAlive,
    Masked,
    Rows,
    TensorState,
    algorithms,
    declare,
    describe,
    dtypes,
    on_host,
)
from .options import COMMON_DEFAULTS
from .planner import Planner, Storage
from .settings import Settings
from .stepper import Stepper

Indices = NDArray[np.int64]


class Stage(NamedTuple):
    """A planner that is ready to run, and the keep-alive list for its arrays."""

    planner: Planner
    keep_alive: KeepAlive


class SavedGradients(NamedTuple):
    calls: int = 0
    arrays: Mapping[Any, Any] = {}  # by path or, in a torch class's progress, by parameter
    rows: Mapping[Any, list[int]] = {}  # the row indices, for paths whose gradients have all been Rows
    loss_scale: float | None = None  # that the arrays have in them, or None for the optimizer's present one


class _AddingPlanner(Planner):
    def __init__(self, adder: "_Adder", optimizer: Stepper) -> None:
        super().__init__(adder.settings, adder.state, Storage(optimizer.storage.allocate), optimizer.usage)
        self._optimizer = optimizer
        self._mixed = adder.mixed
        self.dispatcher.row_tasks.lists_every_row = True

    def has_state(self, path: str) -> bool:
        return super().has_state(path) or path in self._optimizer.state.entries

    def check_tie(self, path: str, other: str, array: Any) -> None:
        super().check_tie(path, other, array)
        self._optimizer.settings.check_tie(path, other, array)

    def review(self, has_all_paths: bool = True) -> bool:
        for path in self.dispatcher.pairing.arrivals:
            if self.state.counts.of(path):
                self._mixed.add(path)
            elif path not in self._mixed and self._optimizer.state.entries.get(path) == {}:
                self._optimizer.usage.arrays.forget([path])  # The next array inherits nothing.
        return super().review(has_all_paths=False)

    def state_for(self, path: str, array: Any, param: Buffer) -> TensorState:
        if path in self.state.entries and not self.state.counts.of(path):
            # The total is empty, so it can be made again if its parameter's shape, dtype or layout changed.
            layout = describe(self.state.entries[path][SUM_SLOT], "").layout
            wanted = (param.layout.shape, dtypes.state_type(param.layout.dtype))
            if (layout.shape, layout.dtype) != wanted or not layout.is_laid_out_like(param.layout):
                del self.state.entries[path]
        # Under `Sharded` these arrays are only views of shares, and the whole weights are watched instead.
        is_whole = self._optimizer.storage.ranks_for is None
        return super().state_for(path, array, param)._replace(is_stateful=is_whole)


class _Adder(Stepper):
    """Its step count is the number of calls, and a path's is the number in which that had a gradient."""

    def __init__(self, optimizer: Stepper) -> None:
        algorithm = declare.algorithm_of(algorithms.bookkeeping.add_gradient)
        defaults = {**algorithm.defaults, **COMMON_DEFAULTS}
        super().__init__(Settings("", algorithm, defaults, {"rounding": "nearest"}))
        self._optimizer = optimizer
        self.mixed: set[str] = set()  # the paths that have changed arrays while they had a total

    def _new_planner(self) -> Planner:
        return _AddingPlanner(self, self._optimizer)


class AccumulatedGradients:
    def __init__(self, optimizer: Stepper, saved: SavedGradients, empty: Mapping[str, Any] = {}) -> None:
        """Continue from `saved`. `empty` has arrays of zeros for paths that have had no gradient."""
        self.adder = _Adder(optimizer)
        self.state = self.adder.state
        self.state.counts.write(steps=saved.calls)
        for path, array in {**empty, **saved.arrays}.items():
            self.state.load(path, {SUM_SLOT: array}, int(path in saved.arrays))
        self.loss_scale = saved.loss_scale
        self.version = 0  # This goes up whenever an array is made or freed.
        self.released: set[str] = set()  # the paths whose totals are freed when the accumulation ends
        self.tried_with_rows: set[str] = set()  # the paths whose update is known to take Rows
        self._rows = {path: [np.array(rows, np.int64)] for path, rows in saved.rows.items()}
        self._last_due: bytes | None = None  # which paths `_last_arrays` is for
        self._last_arrays: dict[str, Any] = {}

    @property
    def calls(self) -> int:
        return self.state.counts.steps

    def array(self, path: str) -> Any:
        """Return a path's total, or None if it has none."""
        return self.state.entries[path][SUM_SLOT] if path in self.state.entries else None

    def paths(self) -> list[str]:
        """Return the paths that have had a gradient since the last update."""
        counts = self.state.counts.of_tensors.tolist()
        return [path for path, offset in self.state.counts.count_offsets.items() if counts[offset]]

    def saved(self) -> SavedGradients:
        """Return the gradients for a state dict. The arrays are the live ones, not copies."""
        rows = {
            path: indices.tolist() for path in self._rows if (indices := self._only_rows(path)) is not None
        }
        return SavedGradients(
            self.calls, {path: self.array(path) for path in self.paths()}, rows, self.loss_scale
        )

    def weight_for(self, loss_scale: float) -> float:
        """Return the factor that brings a gradient with this loss scale to that of the totals."""
        if not self.calls or self.loss_scale is None:
            self.loss_scale = loss_scale
        return self.loss_scale / loss_scale

    def commit(self, planner: Planner) -> None:
        if planner.uncommitted:
            self._note_other_arrays()
            planner.commit()

    def add(self, adding: Stage, weight: float) -> None:
        self.commit(adding.planner)
        self.adder.run(*adding, weight)
        for path, (indices, _) in adding.keep_alive.summed_rows.items():
            self._rows.setdefault(path, []).append(indices.copy())

    def replace(self, path: str, array: Any) -> None:
        self.state.entries[path] = {SUM_SLOT: array}
        self._note_other_arrays()

    def reindex(self, path: str, total: Any, index: Indices) -> None:
        """Take a total whose row `i` is the old row `index[i]`."""
        self.replace(path, total)
        if path in self._rows:
            self._rows[path] = [np.flatnonzero(np.isin(index, rows)) for rows in self._rows[path]]

    def move(self, origins: Mapping[str, str]) -> None:
        """Give each path in `origins` the sum of its former path, all at once so that two can swap."""
        moving = {
            new: (self.state.entries.pop(old), self._rows.pop(old, None))
            for new, old in origins.items()
            if old in self.state.entries
        }
        self.free([*origins.values(), *moving])
        for path, (entry, rows) in moving.items():
            self.state.entries[path] = entry
            if rows:
                self._rows[path] = rows

    def release(self, paths: Iterable[str]) -> None:
        """Free the totals of paths whose state was deleted. One that is not empty is applied first."""
        self.released.update(self.state.entries.keys() & paths)
        self.free([path for path in self.released if not self.state.counts.of(path)])

    def free(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.state.entries.pop(path, None)
            self.state.counts.start_over(path)
            self._rows.pop(path, None)
            self.released.discard(path)
            self._note_other_arrays()

    def by_path(self, adding: Stage) -> dict[str, Any]:
        """Return the gradients for the update. They hold the full totals once `adding` has run."""
        planner, keep_alive = adding
        if self.state.loaded:  # This moves loaded totals to their parameters' devices and layouts.
            planner.dispatcher.ask_for_state(keep_alive, self.state.loaded)
        is_due = self.state.counts.of_tensors > 0
        is_due[planner.dispatcher.count_offsets()] = True
        if (due := is_due.tobytes()) != self._last_due or planner.uncommitted:
            slots = {**self.state.entries, **planner.uncommitted}
            offsets = self.state.counts.count_offsets
            self._last_arrays = {
                path: slots[path][SUM_SLOT] for path, offset in offsets.items() if due[offset]
            }
            self._last_due = None if planner.uncommitted else due
        arrays = self._last_arrays
        if not self._rows and not keep_alive.summed_rows:
            return arrays
        dense = planner.dispatcher.stepped_paths() - keep_alive.summed_rows.keys()
        return arrays | {
            path: _joined(arrays[path], earlier, keep_alive.summed_rows.get(path))
            for path in {*self._rows, *keep_alive.summed_rows} - dense
            if (earlier := self._only_rows(path)) is not None
        }

    def read_rows_again(self, of_update: KeepAlive) -> None:
        """Replace the rows that `by_path` joined in advance, and so without the last call's scale."""
        for path, (indices, values) in of_update.summed_rows.items():
            if values is not None:
                rows = on_host(describe(self.array(path), ""))[indices]
                values[...] = np.ascontiguousarray(rows).view(rows.real.dtype).reshape(values.shape)

    def start_over(self) -> None:
        """Reset the counts and clear the totals of `Rows` on the CPU. The update has cleared the others."""
        for path in self._rows:
            total = self.array(path)
            if _is_on_cpu(total) and (indices := self._only_rows(path)) is not None:
                total[indices] = 0
        self._rows.clear()
        self.state.counts.of_tensors[:] = 0
        self.state.counts.write(steps=0)
        self.free(list(self.released))
        if self.state.changed:
            self.adder.keep(self.adder.take_planner())  # This lets go of the arrays that have been freed.

    def _note_other_arrays(self) -> None:
        self._last_due = None
        self._last_arrays = {}
        self.version += 1

    def _only_rows(self, path: str) -> Indices | None:
        """Return the rows of `path` that have had a gradient, or None if any of its gradients was dense."""
        batches = self._rows.get(path, [])
        if len(batches) < self.state.counts.of(path):
            return None
        return np.unique(np.concatenate([np.zeros(0, np.int64), *batches]))


def _is_on_cpu(total: Any) -> bool:
    return type(total) is np.ndarray or describe(total, "").layout.is_on_cpu


def _joined(total: NDArray[Any], earlier: Indices, new: tuple[Indices, NDArray[Any]] | None) -> Rows | Masked:
    if not _is_on_cpu(total):  # A GPU reads the total itself, once the adder has run.
        mask = np.zeros(total.shape[0], bool)
        mask[earlier] = mask[earlier if new is None else new[0]] = True
        return Masked(total, mask)
    if new is None:
        return Rows(earlier, total[earlier])
    indices, values = new
    values = values[..., 0] + 1j * values[..., 1] if np.iscomplexobj(total) else values
    return Rows(np.concatenate((earlier, indices)), np.concatenate((total[earlier], values)))
