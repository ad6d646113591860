"""The state arrays by path, in dicts that notice when the user changes them, and each path's count."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..kernels.interface import Algorithm, Counts

Carried = Mapping[str, Mapping[str, float]]  # by path, then by name


class Changes:
    def __init__(self) -> None:
        self.paths: set[str] = set()  # whose state the plan has yet to look at again
        self.adopted: set[str] = set()  # paths whose state came from another optimizer


class _Watched(dict[str, Any]):
    """Looking at every entry in every step would take longer than updating a small tensor."""

    __slots__ = ("changes",)
    changes: Changes

    def note(self, key: str) -> None:
        raise NotImplementedError

    def __setitem__(self, key: str, value: Any) -> None:
        self.note(key)
        super().__setitem__(key, value)

    def __delitem__(self, key: str) -> None:
        self.note(key)
        super().__delitem__(key)

    def pop(self, key: str, *default: Any) -> Any:
        if key in self:
            self.note(key)
        return super().pop(key, *default)

    def popitem(self) -> tuple[str, Any]:
        if self:
            self.note(next(reversed(self)))
        return super().popitem()

    def clear(self) -> None:
        while self:
            self.popitem()

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Slots(_Watched):
    __slots__ = ("paths",)
    paths: set[str]  # all that it has stood under

    def note(self, key: str) -> None:
        self.changes.paths |= self.paths


class _Entries(_Watched):
    __slots__ = ()

    def note(self, key: str) -> None:
        self.changes.paths.add(key)

    def __setitem__(self, path: str, slots: Any) -> None:
        if not isinstance(path, str) or not isinstance(slots, Mapping):
            raise TypeError(f"state[{path!r}] must be a dict of arrays, under a path that is a string")
        if not isinstance(slots, _Slots) or slots.changes is not self.changes:
            if isinstance(slots, _Slots):
                self.changes.adopted.add(path)
            slots = _Slots(slots)
            slots.changes, slots.paths = self.changes, set()
        slots.paths.add(path)
        super().__setitem__(path, slots)


class PathCounts(Counts):
    def __init__(
        self,
        by_path: Mapping[str, int],
        carries: Sequence[str] = (),
        carried: Carried | None = None,
        **ledger: float,
    ) -> None:
        super().__init__(len(carries), **ledger)
        self.counters: dict[str, int] = {}
        self.known = set(by_path)  # the paths that have been stepped, or were loaded with a count
        self._carries = carries
        for path, count in by_path.items():
            counter, own = self.counter(path), (carried or {}).get(path, {})
            self.of_tensors[counter:][: 1 + self.carried] = [
                count,
                *(own.get(name, math.nan) for name in carries),
            ]

    def counter(self, path: str) -> int:
        if path not in self.counters:
            self.reserve((len(self.counters) + 1) * (1 + self.carried))
            self.counters[path] = counter = len(self.counters) * (1 + self.carried)
            if self.carried:  # In a Partition, it will never write those of the other parts.
                self.catch_up()
                self.of_tensors[counter + 1 :][: self.carried] = math.nan
        return self.counters[path]

    def carried_by(self, path: str) -> dict[str, float]:
        values = self.of_tensors[self.counters[path] + 1 :][: self.carried].tolist() if self.of(path) else []
        return {
            name: value for name, value in zip(self._carries, values, strict=False) if not math.isnan(value)
        }

    def greatest_carried(self, name: str) -> float:
        """NaN before the first step."""
        self.catch_up()
        rows = self.rows()
        return float(np.fmax.reduce(rows[rows[:, 0] > 0, 1 + self._carries.index(name)], initial=math.nan))

    def of(self, path: str) -> int:
        self.catch_up()
        return int(self.of_tensors[self.counters[path]]) if path in self.known else 0

    def start_over(self, path: str) -> None:
        if path in self.known:
            self.catch_up()
            self.of_tensors[self.counters[path]] = 0


class State:
    def __init__(self, entries: Mapping[str, Mapping[str, Any]], counts: PathCounts) -> None:
        """What is given counts as loaded: it may be moved to suit its parameter."""
        self.changes, watched, self.counts = Changes(), _Entries(), counts
        watched.changes = self.changes
        self.entries: dict[str, Any] = watched
        self.entries.update(entries)
        self.loaded = set(entries)

    def missing_counts(self, paths: Iterable[str]) -> str | None:
        """A warning, if any of `paths` has state from the middle of a run, but not its count."""
        uncounted = [path for path in paths if path not in self.counts.known and self.entries.get(path)]
        if uncounted:
            self.counts.catch_up()
            if not self.counts.ledger.steps:  # State seeded before any step rightly starts at 1.
                uncounted = [path for path in uncounted if path in self.changes.adopted]
        if not uncounted:
            return None
        return (
            f"the state of {uncounted[:5]} was assigned without a step count, so it starts again at step 1; "
            "load_state_dict carries the counts too"
        )


def lasting_slots(algorithm: Algorithm) -> set[str]:
    """Those that may outlast the number that called for them, as when momentum falls to 0."""
    optional = {name: slot.when for name, slot in algorithm.slots.items() if slot.when}
    numbers = {name for name, when in optional.items() if type(algorithm.defaults[when]) is not bool}
    return numbers | (algorithm.features & {"ema"})


def check_slot_names(
    path: str, found: Collection[str], expected: Sequence[str], in_flux: set[str], spare: Iterable[str]
) -> None:
    if not set(expected) - in_flux <= set(found) <= {*expected, *in_flux, *spare, "residual"}:
        raise ValueError(
            f"the state of {path!r} has the slots {list(found)}, but these options need {list(expected)}"
        )
