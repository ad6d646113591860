"""The mirror that keeps `opt.state` and a stepper's state the same, whichever of the two changes.

Between steps only `opt.state` keeps the tensors alive, so that moving or deleting them frees their memory.
"""

import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from ...kernels.interface import EMA_SLOT, RESIDUAL_SLOT, SUM_SLOT, Algorithm, BlockArray, Watch
from ..accumulation import Accumulator
from ..state_checks import has_history
from .dtensors import is_spread, local, spread_like
from .scalars import Scalars
from .tensors import for_stepper, for_torch, restored

TorchState = dict[Any, dict[str, Any]]


def slot_names(algorithm: Algorithm) -> tuple[str, ...]:
    return (*algorithm.slots, EMA_SLOT, RESIDUAL_SLOT)


def _is_rounded(array: Any) -> bool:
    return isinstance(array, BlockArray) or array.element_size() <= 2


def _ids_of(slots: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """Identify each slot. The dtype is there because a new tensor may get the id of a freed one."""
    return {name: (id(array), id(getattr(array, "dtype", None))) for name, array in slots.items()}


class _Slots(Mapping[str, Any]):
    """One parameter's slots, as the stepper sees them. They are valid after `StateMirror.follow`."""

    def __init__(self, source: list[TorchState], param: Any, tensors: Mapping[str, Any]) -> None:
        self._source = source
        self._param = param
        self.tensor_ids = _ids_of(tensors)

    def __getitem__(self, name: str) -> Any:
        if name not in self.tensor_ids:
            raise KeyError(name)
        # `opt.state` is a defaultdict, so indexing it would bring back a parameter that has been removed.
        return for_stepper(self._source[0].get(self._param, {})[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensor_ids)

    def __len__(self) -> int:
        return len(self.tensor_ids)


class StateMirror:
    def __init__(
        self, accumulator: Accumulator, params: Mapping[str, Any], uncounted: Collection[str]
    ) -> None:
        """The `uncounted` paths have a `step` only if a result depends on it, as with torch's SGD."""
        stepper = accumulator.stepper
        counts = stepper.state.counts
        self._params = params
        self._uncounted = uncounted
        self._parts = {path: stepper.settings.part_for(path) for path in params}
        # An average may become slow enough to be rounded stochastically, which needs the count.
        self._averaging = {
            part for part in stepper.settings.parts() if any("ema" in options for _, options in part.groups)
        }
        self._names = {part: slot_names(part.algorithm) for part in set(self._parts.values())}
        # The stepper refers to this, and a cycle would keep the accumulated gradients alive.
        self._accumulator = weakref.proxy(accumulator)
        self._counts = counts
        self._changed = stepper.state.changed
        self._entries: dict[str, Any] = {}
        stepper.state.counted.update(params)  # `opt.state` tells the counts, so no step starts one over.
        counts.carries.update({path: part.carries for path, part in self._parts.items()})
        stepper.state.keep_in(self._entries)
        columns = {
            path: {"step": 0} | {name: counts.columns[part.prefix + name] for name in part.algorithm.carries}
            for path, part in self._parts.items()
        }
        self.scalars = Scalars(counts, columns)
        self.source: list[TorchState] = [{}]
        self.unstepped: set[str] = set()  # loaded paths that have state but no `step`, and a count of 0
        self._watch: Watch | None = None
        self._is_watchable = not any(map(is_spread, params.values()))  # A watch cannot see into a DTensor.
        self._shown_gradients: tuple[int, int] | None = (-1, -1)

    def follow(self, state: TorchState) -> list[Any]:
        """Take over whatever has been edited, replaced or deleted. The result keeps the tensors alive."""
        scalars = self.scalars
        alive = list[Any]()
        scalars.take_edits()
        if not self._watch or scalars.lost_memory or not self._watch.holds(state, alive):
            self.source[0] = state
            self._watch = None
            scalars.lost_memory.clear()
            for path, param in self._params.items():
                alive += self._take_entry(path, state.get(param) or {})
            scalars.show()
            if self._is_watchable:
                self._watch = Watch([state, *(entry for entry in state.values() if isinstance(entry, dict))])
        scalars.read_foreign()
        return alive

    def follow_one(self, state: TorchState, path: str) -> None:
        """Take over the edits of one entry. Those of the others wait for the next `follow`."""
        self.source[0] = state
        self._watch = None
        self.scalars.take_edits()
        self._take_entry(path, state.get(self._params[path]) or {})
        self.scalars.show()

    def take_replaced(self, path: str, slots: Mapping[str, Any]) -> None:
        """Give the stepper the slots of a path that has a new parameter, and keep its count."""
        if path in self._entries:
            self._entries[path] = _Slots(self.source, self._params[path], slots)
        self._changed.add(path)

    def publish(self, paths: Iterable[str]) -> None:
        """Move the state that the stepper has made into `opt.state`."""
        for path in paths:
            param = self._params[path]
            slots = self._entries[path]
            is_counted = (
                path not in self._uncounted
                or any(map(_is_rounded, (param, *slots.values())))
                or self._parts[path] in self._averaging
                or self._parts[path].for_path(path).flags.slow_ema
            )
            if is_counted or slots or param in self.source[0]:
                entry = self.source[0].setdefault(param, {})
                if is_counted:
                    self.scalars.add_to(entry, path)
                for name in [name for name in slots if for_stepper(entry.get(name)) is not slots[name]]:
                    entry[name] = for_torch(param, slots[name])
                for name in entry.keys() & {EMA_SLOT, RESIDUAL_SLOT} - slots.keys():
                    del entry[name]
            self._entries[path] = _Slots(self.source, param, slots)
        self._watch = None

    def show_accumulated(self) -> None:
        """Put the accumulated gradients in `opt.state`, where torch's tools find what to save and move."""
        gradients = self._accumulator.gradients
        version = gradients and (id(gradients), gradients.version)
        if version != self._shown_gradients:
            self._shown_gradients = version
            state = self.source[0]
            for path, param in self._params.items():
                total = gradients.array(path) if gradients and path not in gradients.released else None
                if total is not None:
                    entry = state.setdefault(param, {})
                    if local(entry.get(SUM_SLOT)) is not total:
                        entry[SUM_SLOT] = spread_like(param, total)
                elif SUM_SLOT in state.get(param, ()):
                    del state[param][SUM_SLOT]

    def catch_up(self) -> None:
        """Bring the counts up to date with a GPU, which may be ahead of them."""
        self._counts.catch_up()
        self.scalars.take_edits()
        self.scalars.show()

    def _take_entry(self, path: str, entry: dict[str, Any]) -> Iterable[Any]:
        """Give the stepper one parameter's entry of `opt.state`, and return its tensors."""
        part = self._parts[path]
        slots = {}
        for name in self._names[part]:
            if entry.get(name) is not None:
                entry[name] = restored(entry[name], self._params[path], part.algorithm, name)
                slots[name] = for_stepper(entry[name])
        present = self._entries.get(path)
        has_step = entry.get("step") is not None
        if (gradients := self._accumulator.gradients) and (total := gradients.array(path)) is not None:
            if entry.get(SUM_SLOT) is None:
                gradients.release([path])
            elif local(entry[SUM_SLOT]) is not total:
                if not gradients.state.counts.of(path):  # It comes from an accumulation that is over.
                    entry[SUM_SLOT] = torch.zeros_like(entry[SUM_SLOT])
                gradients.replace(path, local(entry[SUM_SLOT]))
        if not slots and not has_step:
            if present or (present is not None and self.scalars.are_shown_for(path)):
                del self._entries[path]
                self._changed.add(path)
            if path not in self._entries:
                self.scalars.take_uncounted(path, None)
            return ()
        is_new = present is None or present.tensor_ids != _ids_of(slots)
        if has_step:
            self.scalars.take(path, entry)
        else:
            is_stepped = is_new and path not in self.unstepped
            is_uncounted = is_stepped and not self.scalars.count_of(path) and path not in self._uncounted
            if is_uncounted and part.depends_on_count(path) and has_history(part.algorithm, slots):
                raise ValueError(
                    f'the state of {path!r} has no "step", so its bias correction would start over; set its '
                    '"step" to the number of steps that it has taken'
                )
            self.scalars.take_uncounted(path, int(is_stepped))
        self.unstepped.discard(path)
        if is_new:
            self._entries[path] = _Slots(self.source, self._params[path], slots)
            self._changed.add(path)
        return slots.values()
