"""An optimizer's state: an entry for each path, which holds its slots, its count and its carried numbers.

The dicts notice when the user changes them. Checking every entry in every step instead would take longer than
updating a small tensor.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..kernels.interface import PathCounts
from .lineages import Lineage, Lineages


class Numbers(NamedTuple):
    """All that an entry has besides its arrays."""

    count: int  # type: ignore[assignment]
    carried: Mapping[str, float]
    is_loaded: bool
    is_counted: bool
    lineage: Lineage = None


class _Ledger:
    """The numbers of an optimizer's entries. A compiled step writes them, so they are in one table."""

    def __init__(self, counts: PathCounts, lineages: Lineages) -> None:
        self.counts = counts
        self.lineages = lineages
        self.paths: set[str] = set()
        self.changed: set[str] = set()  # the paths whose state the planner must look at again
        self.loaded: set[str] = set()  # those whose first step may move it to another device or layout
        self.counted: set[str] = set()  # those whose count was loaded or set, even if only to 0
        counts.with_state = self.paths

    def read(self, path: str) -> Numbers:
        return Numbers(
            self.counts.of(path),
            self.counts.carried_by(path),
            path in self.loaded,
            path in self.counted,
            self.lineages.by_path[path],
        )

    def write(self, path: str, numbers: Numbers) -> None:
        self.counts.put(path, numbers.count, numbers.carried)
        (self.loaded.add if numbers.is_loaded else self.loaded.discard)(path)
        (self.counted.add if numbers.is_counted else self.counted.discard)(path)


class _Watched(dict[str, Any]):
    """A dict whose every edit goes through `__setitem__` or `__delitem__`. It pickles as a plain dict."""

    __slots__ = ()

    def pop(self, key: str, *default: Any) -> Any:
        if key not in self:
            return super().pop(key, *default)
        value = self[key]
        del self[key]
        return value

    def popitem(self) -> tuple[str, Any]:
        if not self:
            return super().popitem()
        key = next(reversed(self))
        return key, self.pop(key)

    def clear(self) -> None:
        for key in list(self):
            del self[key]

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


class Entry(_Watched):
    """One tensor's slots by name. Its count and carried numbers go wherever it is put."""

    __slots__ = ("_ledger", "_numbers", "_path")

    def __init__(self, slots: Any = (), numbers: Numbers | None = None) -> None:
        """An entry without `numbers` takes those of the path that it is put under."""
        super().__init__(slots)
        self._numbers = numbers
        self._ledger: _Ledger | None = None
        self._path = ""

    def numbers(self) -> Numbers | None:
        return self._ledger.read(self._path) if self._ledger else self._numbers

    def __setitem__(self, name: str, array: Any) -> None:
        if self._ledger:
            self._ledger.changed.add(self._path)
        super().__setitem__(name, array)

    def __delitem__(self, name: str) -> None:
        if self._ledger:
            self._ledger.changed.add(self._path)
        super().__delitem__(name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Entry":
        return Entry(copy.deepcopy(dict(self), memo), self.numbers())


class _Entries(_Watched):
    __slots__ = ("_ledger",)

    def __init__(self, ledger: _Ledger) -> None:
        self._ledger = ledger

    def __setitem__(self, path: str, slots: Any) -> None:
        if not isinstance(path, str) or not isinstance(slots, Mapping):
            raise TypeError(f"state[{path!r}] must be a dict of arrays, under a path that is a string")
        self._ledger.changed.add(path)
        if slots is self.get(path):
            return
        numbers = slots.numbers() if isinstance(slots, Entry) else None
        entry = slots if isinstance(slots, Entry) and not slots._ledger else Entry(slots)
        if path in self:
            _take_out(self[path])
        if numbers:
            self._ledger.write(path, numbers)
        self._ledger.lineages.put(path, numbers and numbers.lineage)
        entry._ledger = self._ledger
        entry._path = path
        self._ledger.paths.add(path)
        super().__setitem__(path, entry)

    def __delitem__(self, path: str) -> None:
        self._ledger.changed.add(path)
        _take_out(self[path])
        super().__delitem__(path)
        for paths in (self._ledger.paths, self._ledger.loaded, self._ledger.counted):
            paths.discard(path)
        self._ledger.lineages.visit(path)


def _take_out(entry: Entry) -> None:
    entry._numbers = entry.numbers()
    entry._ledger = None


class State:
    def __init__(self, counts: PathCounts, lineages: Lineages | None = None) -> None:
        self.lineages = lineages or Lineages()
        ledger = _Ledger(counts, self.lineages)
        self.counts = counts
        self.entries: dict[str, Any] = _Entries(ledger)
        self.changed = ledger.changed
        self.loaded = ledger.loaded
        self.counted = ledger.counted

    def load(
        self, path: str, slots: Mapping[str, Any], count: int, carried: Mapping[str, float] = {}
    ) -> None:
        self.entries[path] = Entry(slots, Numbers(count, carried, is_loaded=True, is_counted=True))

    def set_count(self, path: str, count: int, keeps_carried: bool = False) -> None:
        """Set a path's count. If it has no state yet, its first will start from there."""
        self.counts.put(path, count, self.counts.carried_by(path) if keeps_carried else {})
        self.counted.add(path)
        self.changed.add(path)

    def preset_counts(self) -> dict[str, int]:
        """Return the counts that have been set for paths with no state yet."""
        return {path: self.counts.of(path) for path in sorted(self.counted.difference(self.entries))}

    def with_entries(self, entries: Mapping[str, Mapping[str, Any]]) -> "State":
        """Return a state that has these entries in place of ours, and the same counters."""
        state = State(self.counts.copy(), self.lineages.copy())
        for path in self.entries.keys() - entries.keys():
            state.lineages.visit(path)
        state.entries.update(entries)
        state.loaded.update(path for path in entries if entries[path] is not self.entries.get(path))
        state.counted.update(path for path in self.counted if path in entries or path not in self.entries)
        state.changed.update(self.entries)
        return state

    def keep_in(self, entries: dict[str, Any]) -> None:
        """Use a framework's dict of slots in place of our entries. Its owner must report each change."""
        self.entries = entries
        self.counts.with_state = entries
