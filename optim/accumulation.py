"""Gradient accumulation: the sums of gradients that are kept until a step applies their mean.

Adding a gradient is a step of its own, with an algorithm whose only slot is the sum. That slot then serves as
the gradient of the optimizer's step, which clears it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels.interface import (
    Allocator,
    Buffer,
    KeepAlive,
    Masked,
    PathCounts,
    Rows,
    TensorState,
    algorithms,
    declare,
    describe,
    dtypes,
    on_host,
)
from .options import common_defaults
from .planner import Planner
from .settings import Settings
from .state import State

SUM = "grad_sum"
Indices = NDArray[np.int64]


class SavedSums(NamedTuple):
    calls: int = 0
    arrays: Mapping[str, Any] = {}
    rows: Mapping[str, list[int]] = {}  # the row indices, for paths whose gradients have all been Rows
    loss_scale: float | None = None  # that the sums have in them, or None for the optimizer's present one


class Adder(Planner):
    """The planner of the step that adds gradients to their sums."""

    def __init__(self, sums: State, settings: Settings, state: State, allocator: Allocator | None) -> None:
        """Keep the sums in `sums`. `settings` and `state` belong to the optimizer that accumulates."""
        algorithm = declare.algorithm_of(algorithms.bookkeeping.add_gradient)
        defaults = {**algorithm.defaults, **common_defaults(algorithm)}
        super().__init__(Settings("", algorithm, defaults, {"rounding": "nearest"}), sums, {}, allocator)
        self.optimizer_settings, self.optimizer_state = settings, state
        self.dispatcher.row_tasks.lists_every_row = True

    def has_state(self, path: str) -> bool:
        return super().has_state(path) or path in self.optimizer_state.entries

    def check_tie(self, path: str, other: str, array: Any) -> None:
        self.has_run_users_code = True
        self.optimizer_settings.check_tie(path, other, array)

    def state_for(self, path: str, array: Any, param: Buffer) -> TensorState:
        if path in self.state.entries and not self.state.counts.of(path):
            # The sum is empty, so it can be made again if its parameter's shape, dtype or layout changed.
            own, model = describe(self.state.entries[path][SUM], "").layout, param.layout
            if (own.shape, own.dtype) != (
                model.shape,
                dtypes.state_type(model.dtype),
            ) or not own.is_laid_out_like(model):
                del self.state.entries[path]
        return super().state_for(path, array, param)


class GradientSums:
    """The gradients accumulated since the last update.

    `state.counts` holds the number of calls, and for each path the number in which it had a gradient.
    """

    def __init__(self, saved: SavedSums, empty: Mapping[str, Any] = {}) -> None:
        """Continue from `saved`. `empty` has arrays of zeros for paths that have had no gradient."""
        counts = PathCounts(dict.fromkeys(empty, 0) | dict.fromkeys(saved.arrays, 1), steps=saved.calls)
        self.state = State({path: {SUM: own} for path, own in {**empty, **saved.arrays}.items()}, counts)
        self.loss_scale = saved.loss_scale
        self.version = 0  # goes up whenever an array is made or freed
        self.released: set[str] = set()  # the paths whose sums are freed when the accumulation ends
        self.tried_with_rows: set[str] = set()  # the paths whose update is known to take Rows
        self._rows = {path: [np.array(rows, np.int64)] for path, rows in saved.rows.items()}
        self._adder: Adder | None = None
        self._gradients: tuple[bytes | None, dict[str, Any]] = (None, {})

    @property
    def calls(self) -> int:
        return self.state.counts.steps

    def paths(self) -> list[str]:
        """Return the paths that have had a gradient since the last update."""
        counts = self.state.counts.of_tensors.tolist()
        return [
            path for path, count_offset in self.state.counts.count_offsets.items() if counts[count_offset]
        ]

    def saved(self) -> SavedSums:
        """Return the sums for a state dict. The arrays are the live ones, not copies."""
        rows = {
            path: indices.tolist() for path in self._rows if (indices := self._only_rows(path)) is not None
        }
        arrays = {path: self.state.entries[path][SUM] for path in self.paths()}
        return SavedSums(self.calls, arrays, rows, self.loss_scale)

    def weight_for(self, loss_scale: float) -> float:
        """Return the factor that brings a gradient with this loss scale to that of the sums."""
        if not self.calls or self.loss_scale is None:
            self.loss_scale = loss_scale
        return self.loss_scale / loss_scale

    def replace(self, path: str, array: Any) -> None:
        self.state.entries[path], self._gradients = {SUM: array}, (None, {})

    def reindex(self, path: str, total: Any, index: Indices) -> None:
        """Take a sum whose row `i` is the old row `index[i]`."""
        self.replace(path, total)
        if path in self._rows:
            self._rows[path] = [np.flatnonzero(np.isin(index, rows)) for rows in self._rows[path]]

    def release(self, paths: Iterable[str]) -> None:
        """Free the sums of paths whose state was deleted. One that holds gradients is applied first."""
        self.released.update(self.state.entries.keys() & paths)
        self.free([path for path in self.released if not self.state.counts.of(path)])

    def free(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.state.entries.pop(path, None)
            self.state.counts.start_over(path)
            self.state.loaded.discard(path)
            self._rows.pop(path, None)
            self.released.discard(path)
            self._gradients, self.version = (None, {}), self.version + 1

    def take_adder(self, settings: Settings, state: State, allocator: Allocator | None) -> Adder:
        """Detach the cached adder. `keep` puts it back on success, so an exception discards it."""
        adder, self._adder = self._adder, None
        if adder is None or adder.optimizer_state is not state:
            adder = Adder(self.state, settings, state, allocator)
        adder.refresh()
        return adder

    def keep(self, adder: Adder) -> None:
        adder.refresh()  # This lets go of the sums that have been freed.
        self._adder = None if adder.dispatcher.is_stale else adder

    def commit(self, adder: Adder) -> None:
        if adder.uncommitted:
            self._gradients, self.version = (None, {}), self.version + 1
            adder.commit()

    def gradients(self, adder: Adder, keep_alive: KeepAlive) -> dict[str, Any]:
        """Return, by path, the gradients for the update. They hold the full sums once the adder has run."""
        if self.state.loaded:  # This moves loaded sums to their parameters' devices and layouts.
            adder.dispatcher.ask_for_state(keep_alive, self.state.loaded)
        is_due = self.state.counts.of_tensors > 0
        is_due[adder.dispatcher.count_offsets()] = True
        if (pattern := is_due.tobytes()) != self._gradients[0] or adder.uncommitted:
            slots, count_offsets = (
                {**self.state.entries, **adder.uncommitted},
                self.state.counts.count_offsets,
            )
            sums = {
                path: slots[path][SUM]
                for path, count_offset in count_offsets.items()
                if pattern[count_offset]
            }
            self._gradients = (None if adder.uncommitted else pattern, sums)
        sums = self._gradients[1]
        if not self._rows and not keep_alive.summed_rows:
            return sums
        dense = adder.dispatcher.stepped_paths() - keep_alive.summed_rows.keys()
        return sums | {
            path: _joined(sums[path], earlier, keep_alive.summed_rows.get(path))
            for path in {*self._rows, *keep_alive.summed_rows} - dense
            if (earlier := self._only_rows(path)) is not None
        }

    def read_rows_again(self, of_update: KeepAlive) -> None:
        """Replace the rows that `gradients` joined in advance, and so without the last call's scale."""
        for path, (indices, values) in of_update.summed_rows.items():
            if values is not None:
                rows = on_host(describe(self.state.entries[path][SUM], ""))[indices]
                values[...] = np.ascontiguousarray(rows).view(rows.real.dtype).reshape(values.shape)

    def note_rows(self, keep_alive: KeepAlive) -> None:
        for path, (indices, _) in keep_alive.summed_rows.items():
            self._rows.setdefault(path, []).append(indices.copy())

    def start_over(self) -> None:
        """Reset the counts and clear the sums of `Rows` on the CPU. The update has cleared the others."""
        for path in self._rows:
            total = self.state.entries[path][SUM]
            if _is_on_cpu(total) and (indices := self._only_rows(path)) is not None:
                total[indices] = 0
        self._rows.clear()
        self.state.counts.of_tensors[:] = 0
        self.state.counts.write(steps=0)
        self.free(list(self.released))

    def _only_rows(self, path: str) -> Indices | None:
        """Return the rows of `path` that have had a gradient, or None if any of its gradients was dense."""
        parts = self._rows.get(path, [])
        if len(parts) < self.state.counts.of(path):
            return None
        return np.unique(np.concatenate([np.zeros(0, np.int64), *parts]))


def _is_on_cpu(total: Any) -> bool:
    return type(total) is np.ndarray or describe(total, "").layout.is_on_cpu


def _joined(total: NDArray[Any], earlier: Indices, new: tuple[Indices, NDArray[Any]] | None) -> Rows | Masked:
    if not _is_on_cpu(total):  # A GPU reads the sum itself, once the adder has run.
        mask = np.zeros(total.shape[0], bool)
        mask[earlier] = mask[earlier if new is None else new[0]] = True
        return Masked(total, mask)
    if new is None:
        return Rows(earlier, total[earlier])
    indices, values = new
    values = values[..., 0] + 1j * values[..., 1] if np.iscomplexobj(total) else values
    return Rows(np.concatenate((earlier, indices)), np.concatenate((total[earlier], values)))
