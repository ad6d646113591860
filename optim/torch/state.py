"""The mirror that keeps `opt.state` and a stepper's state the same, whichever of the two changes.

Between steps only `opt.state` keeps the tensors alive, so that moving or deleting them frees their memory.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...kernels.interface import Watch, checks
from ..stepper import Stepper
from .dtensors import is_spread, local, spread_like

TorchState = dict[Any, dict[str, Any]]


def slot_names(stepper: Stepper) -> tuple[str, ...]:
    return (*stepper.algorithm.slots, *stepper.algorithm.features & {"ema"}, "residual")


class _Slots(Mapping[str, Any]):
    """One parameter's slots, as the stepper sees them. They are valid after `StateMirror.follow`."""

    def __init__(self, source: list[TorchState], param: Any, tensors: Mapping[str, Any]) -> None:
        self._source, self._param = source, param
        self.addresses = {name: id(tensor) for name, tensor in tensors.items()}

    def __getitem__(self, name: str) -> Any:
        if name not in self.addresses:
            raise KeyError(name)
        return local(self._source[0][self._param][name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.addresses)

    def __len__(self) -> int:
        return len(self.addresses)


class StateMirror:
    def __init__(self, stepper: Stepper, params: Mapping[str, Any], always_counts: bool) -> None:
        """Attach to `stepper`. `always_counts` keeps `step` in the state even if no result depends on it."""
        self._params, self._always_counts, self._names = params, always_counts, slot_names(stepper)
        self._carries, self._counts, self._changed = (
            stepper.algorithm.carries,
            stepper.state.counts,
            stepper.state.changes.paths,
        )
        self._entries: dict[str, Any] = {}
        stepper.state.entries = self._entries
        self.source: list[TorchState] = [{}]
        self._watch: Watch | None = None
        self._is_watchable = not any(map(is_spread, params.values()))  # A watch cannot see into a DTensor.
        self._places, width = {path: place for place, path in enumerate(params)}, 1 + len(self._carries)
        for path in params:
            self._counts.count_offset(path)
        self._counts.known.update(params)
        self._words = self._counts.of_tensors[: len(params) * width].reshape(len(params), width)
        self._true_steps = self._words[:, 0]
        # torch's counts are float32, and so cannot be views of ours.
        self._steps = np.zeros(len(params), "f8" if torch.get_default_dtype() == torch.float64 else "f4")
        self._shown, self._scalars = self._steps.tobytes(), dict[str, dict[str, Any]]()

    def follow(self, state: TorchState) -> list[Any]:
        """Apply any edits, replacements and deletions. Return a list that keeps the tensors alive."""
        if self._steps.tobytes() != self._shown:
            self._take_steps()
        alive: list[Any] = []
        if not self._watch or not self._watch.holds(state, alive):
            self.source[0], self._watch = state, None
            for path, param in self._params.items():
                alive += self._take_entry(path, state.get(param) or {})
            self.show_steps()
            self._start_watching()
        return alive

    def publish(self, paths: Iterable[str]) -> None:
        """Move the state that the stepper has made into `opt.state`."""
        for path in paths:
            param, slots = self._params[path], self._entries[path]
            is_rounded = any(own.element_size() <= 2 for own in (param, *slots.values()))
            if (scalars := self._scalars_of(path) if self._always_counts or is_rounded else {}) or slots:
                entry = self.source[0].setdefault(param, {})
                entry.update(scalars)
                for name in [name for name in slots if local(entry.get(name)) is not slots[name]]:
                    entry[name] = spread_like(param, slots[name])
            self._entries[path] = _Slots(self.source, param, slots)
        self._watch = None

    def catch_up(self) -> None:
        """Bring the `step` tensors up to date, waiting for a GPU that is ahead of the host's counts."""
        self._take_steps()
        self.show_steps()

    def show_steps(self) -> None:
        """Copy the stepper's counts into the `step` tensors of `opt.state`."""
        self._steps[:] = self._true_steps
        self._shown = self._steps.tobytes()

    def _start_watching(self) -> None:
        state = self.source[0]
        self._watch = (
            Watch([state, *(own for own in state.values() if isinstance(own, dict))])
            if self._is_watchable
            else None
        )

    def _take_steps(self) -> None:
        """Copy any `step` that the user has edited in place into the stepper's counts."""
        self._counts.catch_up()
        if self._steps.tobytes() != self._shown:
            for place in np.flatnonzero(self._steps != np.frombuffer(self._shown, self._steps.dtype)):
                self._true_steps[place] = _count(self._steps[place], [*self._params][place])
            self.show_steps()

    def _scalars_of(self, path: str) -> dict[str, Any]:
        if path not in self._scalars:
            place = self._places[path]
            if not self._true_steps[place]:
                # Only torch reads carried values before the first step: a product is 1, and a rate 0.
                self._words[place, 1:] = [name != "eta" for name in self._carries]
            views = [
                self._steps[place, ...],
                *(self._words[place, k, ...] for k in range(1, 1 + len(self._carries))),
            ]
            self._scalars[path] = dict(
                zip(("step", *self._carries), map(torch.from_numpy, views), strict=True)
            )
        return self._scalars[path]

    def _take_entry(self, path: str, entry: dict[str, Any]) -> Iterable[Any]:
        slots = {name: local(entry[name]) for name in self._names if entry.get(name) is not None}
        present, own = self._entries.get(path), self._scalars.get(path, {})
        is_counted = "step" in entry and all(
            entry.get(name) is own.get(name, ()) for name in ("step", *self._carries)
        )
        if not slots and "step" not in entry:
            if present or own:
                self._counts.catch_up()
                self._entries.pop(path, None)
                self._scalars.pop(path, None)
                self._changed.add(path)
                self._words[self._places[path]] = 0
            return ()
        if present is None or present.addresses != {name: id(tensor) for name, tensor in slots.items()}:
            self._entries[path] = _Slots(self.source, self._params[path], slots)
            self._changed.add(path)
        if not is_counted:
            self._counts.catch_up()
            words = self._words[self._places[path]]
            if "step" not in entry:
                words[0] = max(words[0], 1)
                return slots.values()
            words[0] = words[0] if entry["step"] is own.get("step") else _count(entry["step"], path)
            words[1:] = [float(entry.get(name, math.nan)) for name in self._carries]
            entry.update(self._scalars_of(path))
        return slots.values()


def _count(step: Any, path: str) -> int:
    return checks.count(f"the step of {path!r}", step)
