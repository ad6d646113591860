"""One step that is taken in several calls, each for some of the tensors."""

import weakref
from typing import Any

from ..kernels.interface import Dispatcher, PathCounts, memory_of
from .settings import Settings

_NEEDS_ALL = "needs all the gradients before it steps any, so in_parts and step_in_backward cannot use it"


def check_options(settings: Settings) -> None:
    """Refuse the options that a step in parts cannot get right."""
    if settings.values["clip_norm"]:
        raise ValueError(f"clip_norm {_NEEDS_ALL}; clip_tensor_norm clips each tensor by its own norm")
    for name in ("loss_scale", "skip_nonfinite"):
        if settings.values[name]:
            raise ValueError(f"{name} {_NEEDS_ALL}")
    if settings.accumulates:
        raise ValueError(
            "accumulate keeps a sum of every gradient, so in_parts and step_in_backward cannot use it"
        )
    for algorithm in (part.algorithm for part in settings.parts()):
        if algorithm.sums and algorithm.sums.over_all:
            raise ValueError(f"{algorithm.name.title()} {_NEEDS_ALL}")


class Parts:
    """What the calls so far have stepped. Each call counts itself as a step, which `rewind` undoes."""

    def __init__(self, counts: PathCounts) -> None:
        self._counts, self._before = counts, {name: counts.read(name) for name in ("steps", "good_steps")}
        self._after = self._before
        self.paths: set[str] = set()  # those that have been stepped
        self.listed: set[str] = set()  # those that have been passed, with or without a gradient
        self.fresh: list[str] = []  # those whose state is new
        self._weights: dict[tuple[int, int], tuple[str, weakref.ref[Any]]] = {}

    def check(self, dispatcher: Dispatcher) -> None:
        for path, array, address in dispatcher.stepped_weights():
            if path in self.paths:
                raise ValueError(f"{path!r} has been stepped already in this step; give each path only once")
            owner, place = memory_of(array, address)
            other, known = self._weights.get((id(owner), place), ("", lambda: None))
            if known() is owner:
                raise ValueError(
                    f"{other!r} and {path!r} are one tied weight, which has been stepped already in this "
                    "step; pass it once, with the sum of its gradients"
                )

    def note(self, dispatcher: Dispatcher) -> None:
        self.listed.update(dispatcher.leaf_paths())
        for path, array, address in dispatcher.stepped_weights():
            self.paths.add(path)
            owner, place = memory_of(array, address)
            if address and type(owner).__weakrefoffset__:
                self._weights[id(owner), place] = path, weakref.ref(owner)

    def rewind(self) -> None:
        if self._counts.read("steps") != self._before["steps"]:
            self._after = {name: self._counts.read(name) for name in self._before}
        self._counts.write(**self._before)

    def close(self) -> None:
        self._counts.write(**self._after)
