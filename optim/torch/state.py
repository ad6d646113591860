"""Keeps a stepper's state and `opt.state` the same tensors, whichever of the two changes."""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ...kernels.interface import options
from ..stepper import Stepper
from .dtensors import is_spread, local, spread_like

TorchState = dict[Any, dict[str, Any]]


def slot_names(stepper: Stepper) -> tuple[str, ...]:
    return (*stepper.algorithm.slots, *stepper.algorithm.features & {"ema"}, "residual")


def _everything_in(state: TorchState) -> list[Any]:
    return [*state, *itertools.chain.from_iterable(map(dict.values, state.values()))]


class StateMirror:
    def __init__(self, stepper: Stepper, params: Mapping[str, Any], always_counts: bool) -> None:
        """`always_counts`: whether `step` is in the state even where no result depends on it."""
        self._stepper, self._params, self._always_counts = stepper, params, always_counts
        self._names, self._seen = slot_names(stepper), list[Any]()
        self._places = {path: place for place, path in enumerate(params)}
        counts = stepper.state.counts
        for path in params:
            counts.counter(path)
        counts.known.update(params)
        self._cells = counts.of_tensors[: len(params) * (1 + counts.carried)].reshape(
            len(params), 1 + counts.carried
        )
        # torch's counts are float32, and so cannot be views of ours.
        self._steps = np.zeros(len(params), "f8" if torch.get_default_dtype() == torch.float64 else "f4")
        self._shown, self._scalars = self._steps.tobytes(), dict[str, dict[str, Any]]()

    def follow(self, state: TorchState) -> None:
        """Take over whatever has been edited, replaced or deleted."""
        self._take_steps()
        now = _everything_in(state)
        if len(now) != len(self._seen) or not all(map(operator.is_, now, self._seen)):
            self._stepper.state.counts.catch_up()
            for path, param in self._params.items():
                self._take_entry(path, state.get(param) or {})
            self._show_steps()
            self._seen = _everything_in(state)

    def publish(self, state: TorchState, paths: Iterable[str]) -> None:
        """Show the state that the stepper has made."""
        entries = self._stepper.state.entries
        for path in paths:
            param, slots = self._params[path], entries[path]
            is_rounded = any(own.element_size() == 2 for own in (param, *slots.values()))
            if (scalars := self._scalars_of(path) if self._always_counts or is_rounded else {}) or slots:
                entry = state.setdefault(param, {})
                entry.update(scalars)
                for name in [name for name in slots if local(entry.get(name)) is not slots[name]]:
                    entry[name] = spread_like(param, slots[name])
                    if is_spread(param):  # It has a view of its own.
                        slots[name] = local(entry[name])
        self._seen = _everything_in(state)

    def show_counts(self, wait: bool) -> None:
        self._take_steps()
        if wait:
            self._stepper.state.counts.catch_up()
        self._show_steps()

    def _show_steps(self) -> None:
        self._steps[:] = self._cells[:, 0]
        self._shown = self._steps.tobytes()

    def _take_steps(self) -> None:
        if self._steps.tobytes() != self._shown:
            self._stepper.state.counts.catch_up()
            for place in np.flatnonzero(self._steps != np.frombuffer(self._shown, self._steps.dtype)):
                self._cells[place, 0] = _count(self._steps[place], [*self._params][place])
            self._show_steps()

    def _scalars_of(self, path: str) -> dict[str, Any]:
        if path not in self._scalars:
            place, carries = self._places[path], self._stepper.algorithm.carries
            if not self._cells[place, 0]:
                self._cells[place, 1:] = 1  # Only torch reads it before the first step.
            views = [self._steps[place, ...], *(self._cells[place, 1 + k, ...] for k in range(len(carries)))]
            self._scalars[path] = dict(zip(("step", *carries), map(torch.from_numpy, views), strict=True))
        return self._scalars[path]

    def _take_entry(self, path: str, entry: dict[str, Any]) -> None:
        entries, cells = self._stepper.state.entries, self._cells[self._places[path]]
        slots = {name: local(entry[name]) for name in self._names if entry.get(name) is not None}
        present = entries.get(path, {})
        if not slots and "step" not in entry:
            if present or path in self._scalars:
                entries.pop(path, None)
                self._scalars.pop(path, None)
                cells[:] = 0
            return
        if slots.keys() != present.keys() or any(slots[name] is not present[name] for name in slots):
            entries[path] = slots
        entries.setdefault(path, {})
        if "step" not in entry:
            cells[0] = max(cells[0], 1)
            return
        own = self._scalars.get(path, {})
        if entry["step"] is not own.get("step"):
            cells[0] = _count(entry["step"], path)
        for k, name in enumerate(self._stepper.algorithm.carries, 1):
            cells[k] = float(entry.get(name, math.nan))
        entry.update(self._scalars_of(path))


def _count(step: Any, path: str) -> int:
    return options.count(f"the step of {path!r}", step)
