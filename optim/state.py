"""The state arrays by path, in dicts that notice when the user changes them, and each path's count."""

import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..kernels.interface import BlockArray, PathCounts, describe, on_host


class Changes:
    def __init__(self) -> None:
        self.paths: set[str] = set()  # paths whose state the planner must look at again
        self.imported: set[str] = set()  # paths whose state came from another optimizer


class _Watched(dict[str, Any]):
    """A dict that records its edits.

    Checking every entry in every step instead would take longer than updating a small tensor.
    """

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
    paths: set[str]  # every path that this dict has been stored under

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
                self.changes.imported.add(path)
            slots = _Slots(slots)
            slots.changes, slots.paths = self.changes, set()
        slots.paths.add(path)
        super().__setitem__(path, slots)


class FreshAverage(NamedTuple):
    """An `ema` that is a copy of its weight, and that no step has updated yet."""

    steps: int  # its tensor's count when it was made
    array_id: int
    checksum: int | None = None


def _checksum(array: Any) -> int:
    return zlib.crc32(np.ravel(on_host(describe(array, "")), "K").view(np.uint8).data)


class State:
    def __init__(self, entries: Mapping[str, Mapping[str, Any]], counts: PathCounts) -> None:
        """Treat `entries` as loaded state, which a step may move to its parameter's device and layout."""
        self.changes, watched, self.counts = Changes(), _Entries(), counts
        watched.changes = self.changes
        watched.update(entries)
        self.keep_in(watched)
        self.loaded = set(entries)
        self.preset_counts: set[str] = set()  # paths whose count the user has set, and no step has used yet
        # These paths have had quantized state, which a user who edits it may widen by mistake.
        self.quantized = {
            path for path, slots in entries.items() if any(type(own) is BlockArray for own in slots.values())
        }
        # State can be made ahead of its first step, by `bind` or by a step that is skipped, and other weights
        # may be loaded in between. So these averages follow their weights until that step.
        self.fresh_averages: dict[str, FreshAverage] = {}

    def keep_in(self, entries: dict[str, Any]) -> None:
        self.entries = self.counts.with_state = entries

    def note_fresh_average(self, path: str) -> None:
        self.fresh_averages[path] = FreshAverage(self.counts.of(path), id(self.entries[path]["ema"]))

    def watch_fresh_averages(self) -> None:
        """Take checksums, which will tell whether the user has filled the averages in place.

        An average that a step has updated is no longer fresh, so an applied step takes no checksum.
        """
        for path, fresh in list(self.fresh_averages.items()):
            if fresh.checksum is None and self.has_fresh_average(path):
                self.fresh_averages[path] = fresh._replace(checksum=_checksum(self.entries[path]["ema"]))

    def has_fresh_average(self, path: str) -> bool:
        if (fresh := self.fresh_averages.get(path)) is None:
            return False
        array = self.entries.get(path, {}).get("ema")
        is_same = (self.counts.of(path), id(array)) == (fresh.steps, fresh.array_id)
        if is_same and (fresh.checksum is None or fresh.checksum == _checksum(array)):
            return True
        del self.fresh_averages[path]
        return False

    def missing_counts(self, paths: Iterable[str]) -> str | None:
        """Return a warning if any of `paths` has state from the middle of a run, but no step count."""
        uncounted = [path for path in paths if path not in self.counts.known and self.entries.get(path)]
        if uncounted:
            self.counts.catch_up()
            if not self.counts.steps:  # State seeded before any step rightly starts at 1.
                uncounted = [path for path in uncounted if path in self.changes.imported]
        if not uncounted:
            return None
        return (
            f"the state of {uncounted[:5]} was assigned without a step count, so it starts again at step 1; "
            "load_state_dict carries the counts too"
        )

    def unclaimed(self, listed: Collection[str], fresh: Sequence[str]) -> dict[str, str]:
        """Return a warning, under its key, if loaded state waits while the `fresh` paths start from none."""
        waiting = sorted(self.loaded.intersection(self.entries).difference(listed))[:5] if fresh else []
        message = (
            f"no parameter claims the loaded state of {waiting}, while {fresh[:5]} start afresh; were the "
            "parameters renamed?"
        )
        return {f"unclaimed {waiting}": message} if waiting else {}
