"""`opt.counts`: each tensor's step count, to read or set."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..kernels.interface import checks
from .stepper import Stepper


class StepCounts(Mapping[str, int]):
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def __getitem__(self, path: str) -> int:
        with self._stepper.lock:
            state = self._stepper.state
            if path not in state.entries and path not in state.preset_counts:
                raise KeyError(path)
            return state.counts.of(path)

    def __setitem__(self, path: str, count: Any) -> None:
        if not isinstance(path, str):
            raise TypeError(f"a path is a string, such as '0' or 'encoder/w', not {path!r}")
        count = checks.count(f"the count of {path!r}", count)
        with self._stepper.lock:
            state = self._stepper.state
            state.counts.set_count(path, count)
            if path not in state.entries:
                state.preset_counts.add(path)

    def update(self, counts: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        checked = {path: checks.count(f"the count of {path!r}", own) for path, own in dict(counts).items()}
        for path, count in checked.items():
            self[path] = count

    def __iter__(self) -> Iterator[str]:
        state = self._stepper.state
        return iter({**state.entries, **dict.fromkeys(sorted(state.preset_counts))})

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self))
