"""The mirror that keeps `opt.state` and a stepper's state the same, whichever of the two changes.

Between steps only `opt.state` keeps the tensors alive, so that moving or deleting them frees their memory.
"""

import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ...kernels.interface import Algorithm, Watch
from ..accumulation import SUM
from ..stepper import Stepper
from .dtensors import is_spread, local, spread_like
from .scalars import Scalars

TorchState = dict[Any, dict[str, Any]]


def slot_names(algorithm: Algorithm) -> tuple[str, ...]:
    return (*algorithm.slots, *algorithm.features & {"ema"}, "residual")


class _Slots(Mapping[str, Any]):
    """One parameter's slots, as the stepper sees them. They are valid after `StateMirror.follow`."""

    def __init__(self, source: list[TorchState], param: Any, tensors: Mapping[str, Any]) -> None:
        self._source, self._param = source, param
        self.tensor_ids = {name: id(tensor) for name, tensor in tensors.items()}

    def __getitem__(self, name: str) -> Any:
        if name not in self.tensor_ids:
            raise KeyError(name)
        # `opt.state` is a defaultdict, so indexing it would bring back a parameter that has been removed.
        return local(self._source[0].get(self._param, {})[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensor_ids)

    def __len__(self) -> int:
        return len(self.tensor_ids)


class StateMirror:
    def __init__(self, stepper: Stepper, params: Mapping[str, Any], uncounted: Collection[str]) -> None:
        """The `uncounted` paths have a `step` only if a result depends on it, as with torch's SGD."""
        parts = {path: stepper.settings.part_for(path) or stepper.settings for path in params}
        counts, self._params, self._uncounted = stepper.state.counts, params, uncounted
        self._algorithms = {path: part.algorithm for path, part in parts.items()}
        self._names = {own: slot_names(own) for own in set(self._algorithms.values())}
        self._stepper = weakref.proxy(stepper)  # It refers to this, and a cycle would keep its sums alive.
        self._changed, self._entries = stepper.state.changes.paths, dict[str, Any]()
        stepper.state.keep_in(self._entries)
        columns = {
            path: {"step": 0}
            | {name: counts.column_of(part.prefix + name) for name in part.algorithm.carries}
            for path, part in parts.items()
        }
        self.scalars = Scalars(counts, columns)
        self.source: list[TorchState] = [{}]
        self.unstepped: set[str] = set()  # loaded paths that have state but no `step`, and a count of 0
        self._watch: Watch | None = None
        self._is_watchable = not any(map(is_spread, params.values()))  # A watch cannot see into a DTensor.
        self._has_sums, self._shown_sums = "accumulate" in stepper.algorithm.features, (-1, -1)

    def follow(self, state: TorchState) -> list[Any]:
        """Take over whatever has been edited, replaced or deleted. The result keeps the tensors alive."""
        scalars, alive = self.scalars, list[Any]()
        scalars.take_edits()
        if not self._watch or scalars.lost_memory or not self._watch.holds(state, alive):
            self.source[0], self._watch = state, None
            scalars.lost_memory.clear()
            for path, param in self._params.items():
                alive += self._take_entry(path, state.get(param) or {})
            scalars.show()
            if self._is_watchable:
                self._watch = Watch([state, *(own for own in state.values() if isinstance(own, dict))])
        scalars.read_foreign()
        return alive

    def publish(self, paths: Iterable[str]) -> None:
        """Move the state that the stepper has made into `opt.state`."""
        for path in paths:
            param, slots = self._params[path], self._entries[path]
            is_counted = path not in self._uncounted or any(
                own.element_size() <= 2 for own in (param, *slots.values())
            )
            if is_counted or slots or param in self.source[0]:
                entry = self.source[0].setdefault(param, {})
                if is_counted:
                    self.scalars.add_to(entry, path)
                for name in [name for name in slots if local(entry.get(name)) is not slots[name]]:
                    entry[name] = spread_like(param, slots[name])
                for name in (
                    entry.keys()
                    & {"ema", "residual"}.intersection(self._names[self._algorithms[path]]) - slots.keys()
                ):
                    del entry[name]
            self._entries[path] = _Slots(self.source, param, slots)
        self._watch = None

    def show_sums(self) -> None:
        """Put the sums of gradients in `opt.state`, where torch's tools look for what to save and to move."""
        sums = self._stepper.sums
        version = (id(sums), sums.version if sums else 0)
        if self._has_sums and version != self._shown_sums:
            self._shown_sums, state = version, self.source[0]
            for path, param in self._params.items():
                if sums and path in sums.state.entries and path not in sums.released:
                    total, entry = sums.state.entries[path][SUM], state.setdefault(param, {})
                    if local(entry.get(SUM)) is not total:
                        entry[SUM] = spread_like(param, total)
                elif SUM in state.get(param, ()):
                    del state[param][SUM]

    def catch_up(self) -> None:
        """Bring the counts up to date with a GPU, which may be ahead of them."""
        self._stepper.state.counts.catch_up()
        self.scalars.take_edits()
        self.scalars.show()

    def _take_entry(self, path: str, entry: dict[str, Any]) -> Iterable[Any]:
        """Give the stepper one parameter's entry of `opt.state`, and return its tensors."""
        algorithm = self._algorithms[path]
        slots = {name: local(entry[name]) for name in self._names[algorithm] if entry.get(name) is not None}
        present, has_step = self._entries.get(path), entry.get("step") is not None
        if (sums := self._stepper.sums) and path in sums.state.entries:
            if entry.get(SUM) is None:
                sums.release([path])
            elif local(entry[SUM]) is not sums.state.entries[path][SUM]:
                sums.replace(path, local(entry[SUM]))
        if not slots and not has_step:
            if present or (present is not None and self.scalars.are_shown_for(path)):
                del self._entries[path]
                self._changed.add(path)
            if path not in self._entries:
                self.scalars.take_uncounted(path, None)
            return ()
        is_new = present is None or present.tensor_ids != {name: id(own) for name, own in slots.items()}
        if has_step:
            self.scalars.take(path, entry)
        else:
            is_stepped = is_new and path not in self.unstepped
            if is_stepped and algorithm.needs_count and not self.scalars.count_of(path):
                self._stepper.warn_once(
                    "no step",
                    f'the state of {path!r} has no "step", so it counts as one step old and its bias '
                    'correction starts over; set its "step" to the number of steps that it has taken',
                )
            self.scalars.take_uncounted(path, int(is_stepped))
        self.unstepped.discard(path)
        if is_new:
            self._entries[path] = _Slots(self.source, self._params[path], slots)
            self._changed.add(path)
        return slots.values()
