"""Each parameter's `step` and carried numbers, as the tensors that torch keeps in `opt.state`.

Ours are views of the counts, so a step updates thousands of them at no cost. A tensor that someone else has
put there may be shared, as between Hogwild's workers. So it stays, and each step reads and writes it.
"""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...kernels.interface import PathCounts, checks, views as array_views


class Scalars:
    def __init__(self, counts: PathCounts, paths: Mapping[str, Mapping[str, int]]) -> None:
        """`paths` gives each one's scalars by name, as columns of its row of counts. Column 0 is "step"."""
        self._counts = counts
        self._columns = paths
        width = 1 + counts.carried
        self._places = {path: place for place, path in enumerate(paths)}
        for path in paths:
            counts.count_offset(path)
        self._words = counts.of_tensors[: len(paths) * width].reshape(len(paths), width)
        self._true_steps = self._words[:, 0]
        # torch's counts are float32, so they are views of a copy of ours.
        self._steps = np.zeros(len(paths), "f8" if torch.get_default_dtype() == torch.float64 else "f4")
        self._shown = self._steps.tobytes()
        self._views: dict[str, dict[int, Any]] = {}
        self._foreign: dict[str, dict[int, Any]] = {}  # by path, and then by column of `_words`
        self._steps_before = self._true_steps
        # `share_memory_` gives a tensor other memory. That frees the array behind it, which is noted here.
        self.lost_memory: list[Any] = []
        self._arrays: dict[tuple[str, int], weakref.ref[Any]] = {}

    def count_of(self, path: str) -> int:
        return int(self._true_steps[self._places[path]])

    def are_shown_for(self, path: str) -> bool:
        return bool(self._views.get(path)) or path in self._foreign

    def has_any_positive(self, name: str) -> bool:
        """Return whether any parameter that has been stepped carries a positive number of this name."""
        column = next(iter(self._columns.values()), {}).get(name)
        return bool(column and ((self._true_steps > 0) & (self._words[:, column] > 0)).any())

    def take_edits(self) -> None:
        """Apply in-place edits of our `step` tensors to the counts."""
        if self._steps.tobytes() != self._shown:
            self._counts.catch_up()
            for place in np.flatnonzero(self._steps != np.frombuffer(self._shown, self._steps.dtype)):
                self._true_steps[place] = _count(self._steps[place], [*self._places][place])
            self.show()

    def show(self) -> None:
        self._steps[:] = self._true_steps
        self._shown = self._steps.tobytes()

    def read_foreign(self) -> None:
        if self._foreign:
            self._counts.catch_up()
            for path, tensors in self._foreign.items():
                words = self._words[self._places[path]]
                for column, tensor in tensors.items():
                    if (value := tensor.item()) != words[column]:
                        words[column] = value if column else _count(value, path)
            self._steps_before = self._true_steps.copy()

    def show_step(self) -> None:
        """Show what a step has counted."""
        if self._foreign:
            self._counts.catch_up()
            for path, tensors in self._foreign.items():
                if self._true_steps[place := self._places[path]] != self._steps_before[place]:
                    for column, tensor in tensors.items():
                        # Adding keeps the steps that another worker has counted meanwhile.
                        tensor.fill_(self._words[place, column]) if column else tensor.add_(1)
            self._steps_before = self._true_steps.copy()
        self.show()

    def add_to(self, entry: dict[str, Any], path: str) -> None:
        """Give an entry the scalars that it lacks."""
        for name, column in self._columns[path].items():
            if entry.get(name) is None:
                if column and not self.count_of(path):
                    # Only torch reads carried numbers before the first step. For it a product is 1, a rate 0.
                    self._words[self._places[path], column] = name != "eta"
                entry[name] = self._view(path, column)

    def take(self, path: str, entry: dict[str, Any]) -> None:
        """Take over the scalars of an entry that has a `step`."""
        words = self._words[self._places[path]]
        views = self._views.get(path, {})
        foreign = {}
        for name, column in self._columns[path].items():
            value = entry.get(name)
            is_tensor = isinstance(entry.get(name), torch.Tensor)
            if is_tensor and column in views and self._is_view(value, path, column):
                views[column] = value
                continue
            self._let_go(path, column)
            if is_tensor:
                foreign[column] = value
            else:
                self._counts.catch_up()
                words[column] = (math.nan if value is None else value) if column else _count(value, path)
                entry[name] = self._view(path, column)
        self._foreign.pop(path, None)
        if foreign:
            self._foreign[path] = foreign

    def take_uncounted(self, path: str, least: int | None) -> None:
        """Follow an entry that has no `step`. Its count is kept but at `least`, or with None it is 0."""
        self._foreign.pop(path, None)
        for column in list(self._views.get(path, ())):
            self._let_go(path, column)
        if self.count_of(path) if least is None else self.count_of(path) < least:
            self._counts.catch_up()
            self._true_steps[self._places[path]] = least or 0

    def hand_over(self, state: Mapping[Any, Any]) -> None:
        """Replace our tensors in `state` by numbers, from which other counts can make their own."""
        # A `step` that nobody has edited gives way to the true count, which float32 rounds above 2**24.
        numbers = {
            id(view): self.count_of(path)
            for path, views in self._views.items()
            for column, view in views.items()
            if not column and view.item() == np.float32(self.count_of(path))
        }
        ours = {id(view) for views in self._views.values() for view in views.values()}
        for entry in state.values():
            if isinstance(entry, dict):
                for name, value in entry.items():
                    if id(value) in ours:
                        entry[name] = numbers.get(id(value), value.item())

    def _array(self, path: str, column: int) -> Any:
        place = self._places[path]
        return self._words[place, column, ...] if column else self._steps[place, ...]

    def _is_view(self, tensor: Any, path: str, column: int) -> bool:
        return bool(tensor.data_ptr() == array_views.address_of(self._array(path, column)))

    def _view(self, path: str, column: int) -> Any:
        self._let_go(path, column)
        array = self._array(path, column)
        self._arrays[path, column] = weakref.ref(array, self.lost_memory.append)
        with torch.inference_mode(False):
            self._views.setdefault(path, {})[column] = view = torch.from_numpy(array)
        return view

    def _let_go(self, path: str, column: int) -> None:
        """Give a view memory of its own, so that it keeps its value for whoever has taken it away."""
        if (view := self._views.get(path, {}).pop(column, None)) is not None:
            del self._arrays[path, column]
            if self._is_view(view, path, column):
                with torch.inference_mode(False):
                    view.data = view.clone()


def _count(step: Any, path: str) -> int:
    return checks.count(f"the step of {path!r}", step)
