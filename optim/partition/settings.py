"""The options of a Partition: its own, and each part's with the Partition's applied on top."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ...kernels.interface import Algorithm, hyperparams
from ..groups import Membership
from ..options import FEATURE_DEFAULTS, GroupKey, named
from ..settings import PathSettings, Settings

DEFAULTS = named(hyperparams.WHOLE) | named(hyperparams.INHERITED)


def shared_options(part: Settings) -> list[str]:
    """Return the names of the options that both a Partition and this part have."""
    return [name for name in DEFAULTS if name not in FEATURE_DEFAULTS or name in part.algorithm.features]


def _unused(*arguments: Any) -> None:
    """Stand in for the rule and the coefficients of a Partition, which has none of its own."""


class PartSettings(Settings):
    """A part's effective settings. They follow those of the part's optimizer, which the user may change."""

    def __init__(self, source: Settings, number: int) -> None:
        self.source, self.algorithm, self.checks = source, source.algorithm, source.checks
        self.prefix, self.version, self._followed = f"part {number}: ", 0, (0, 0)

    def follow(self, whole: Settings) -> None:
        source = self.source
        if self._followed != (source.version, whole.version):
            overlay = {n: whole.values[n] for n in shared_options(source) if source.values[n] == DEFAULTS[n]}
            self.take(source.values | overlay, source.groups, source.membership, [()])
            self._followed, self.assigned = (source.version, whole.version), source.assigned | whole.assigned
        self.values["lr"] = source.values["lr"]


class PartitionSettings(Settings):
    def __init__(self, pairs: Sequence[tuple[GroupKey, Settings]], given: Mapping[str, Any]) -> None:
        sources = list(dict.fromkeys(source for _, source in pairs))
        self._parts = [PartSettings(source, number) for number, source in enumerate(sources)]
        self._keys = Membership([key for key, _ in pairs])
        self._by_key = [self._parts[sources.index(source)] for _, source in pairs]
        name = "partition of " + ", ".join(source.algorithm.name for source in sources)
        carries = tuple(part.prefix + own for part in self._parts for own in part.algorithm.carries)
        whole = Algorithm(name, {"lr": 1.0}, {}, _unused, _unused, None, carries=carries)
        super().__init__("Partition", whole, DEFAULTS, given)

    def parts(self) -> Sequence[Settings]:
        for part in self._parts:
            part.follow(self)
        return self._parts

    def part_for(self, path: str) -> Settings | None:
        if not self._keys.has_registered(path):
            return None
        if not (matches := self._keys.of(path)):
            raise ValueError(
                f'no key of the Partition matches {path!r}; a first key of "*" takes all the rest'
            )
        (part := self._by_key[matches[-1]]).follow(self)
        return part

    def for_path(self, path: str) -> PathSettings:
        part = self.part_for(path)
        return part.for_path(path) if part else super().for_path(path)

    def register(self, path: str, param: Any) -> None:
        self._keys.register(path, param)
        if part := self.part_for(path):
            part.register(path, param)

    def unmatched_patterns(self, paths: Collection[str]) -> list[str]:
        of_parts = [pattern for part in self.parts() for pattern in part.unmatched_patterns(paths)]
        return self._keys.unmatched_patterns(paths) + of_parts

    def as_given(self) -> dict[str, Any]:
        return {name: self.values[name] for name in DEFAULTS}

    def assigned_names(self) -> list[str]:
        of_parts = [part.prefix + name for part in self._parts for name in part.source.assigned_names()]
        return super().assigned_names() + of_parts

    def value_of(self, name: str) -> Any:
        for part in self._parts:
            if name.startswith(part.prefix):
                return part.source.value_of(name.removeprefix(part.prefix))
        return super().value_of(name)

    def note_assigned(self, names: Iterable[str]) -> None:
        super().note_assigned(names := list(names))
        for part in self._parts:
            part.source.note_assigned(n.removeprefix(part.prefix) for n in names if n.startswith(part.prefix))
        self.version += 1
