"""The state arrays by path, in dicts that notice when the user changes them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any


class Changes:
    def __init__(self) -> None:
        self.seen = False
        self.adopted: set[str] = set()  # paths whose state came from another optimizer


class _Watched(dict[str, Any]):
    """Looking at every entry in every step would take longer than updating a small tensor."""

    __slots__ = ("_changes",)

    def __init__(self, changes: Changes, content: Mapping[str, Any]) -> None:
        self._changes = changes
        self.update(content)

    def __setitem__(self, key: str, value: Any) -> None:
        self._changes.seen = True
        super().__setitem__(key, value)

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


def _noting(remove: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: _Watched, *args: Any) -> Any:
        self._changes.seen = True
        return remove(self, *args)

    return method


for _name in ("__delitem__", "pop", "popitem", "clear"):
    setattr(_Watched, _name, _noting(getattr(dict, _name)))


class _Entries(_Watched):
    __slots__ = ()

    def __setitem__(self, path: str, slots: Any) -> None:
        if not isinstance(path, str) or not isinstance(slots, Mapping):
            raise TypeError(f"state[{path!r}] must be a dict of arrays, under a path that is a string")
        already_ours = isinstance(slots, _Watched) and slots._changes is self._changes
        if isinstance(slots, _Watched) and not already_ours:
            self._changes.adopted.add(path)
        super().__setitem__(path, slots if already_ours else _Watched(self._changes, slots))


class State:
    def __init__(self, entries: Mapping[str, Mapping[str, Any]], counts: Mapping[str, int]) -> None:
        """What is given counts as loaded: it may be moved to suit its parameter."""
        self.changes = Changes()
        self.entries = _Entries(self.changes, entries)
        self.counts = dict(counts)  # steps in which each path had a gradient
        self.loaded = set(entries)

    def missing_counts(self, paths: Iterable[str], steps: float) -> str | None:
        """A warning, if any of `paths` has state from the middle of a run, but not its count."""
        uncounted = [
            path
            for path in paths
            if path not in self.counts
            and self.entries.get(path)
            and (steps or path in self.changes.adopted)  # State seeded before any step rightly starts at 1.
        ]
        if not uncounted:
            return None
        return (
            f"the state of {uncounted[:5]} was assigned without a step count, so it starts again at step 1; "
            "load_state_dict carries the counts too"
        )
