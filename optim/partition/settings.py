"""The options of a Partition: its own, and each part's with the Partition's applied on top."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...kernels.interface import carried_columns, hyperparams
from ..groups import Membership
from ..options import Checks, GroupKey, named, refuse_unknown
from ..settings import Options, Settings

DEFAULTS = named(hyperparams.WHOLE) | named(hyperparams.INHERITED)


class PartSettings(Settings):
    """A part's effective settings. They follow those of the part's optimizer, which the user may change."""

    def __init__(self, source: Options, number: int) -> None:
        assert isinstance(source, Settings)
        Options.__init__(self)
        self.source = source
        self.algorithm = source.algorithm
        self.checks = source.checks
        self.prefix = f"part {number}: "
        self.carries = tuple(self.prefix + name for name in source.carries)
        self._followed: tuple[int, int] | None = None

    def follow(self, whole: Options) -> None:
        source = self.source
        if self._followed != (source.version, whole.version):
            overlay = {name: whole.values[name] for name in DEFAULTS if source.values[name] == DEFAULTS[name]}
            self.take(source.values | overlay, source.groups, source.membership, [()])
            self._followed = (source.version, whole.version)
            self.assigned = source.assigned | whole.assigned
        self.values["lr"] = source.values["lr"]


class PartitionSettings(Options):
    def __init__(self, pairs: Sequence[tuple[GroupKey, Options]], given: Mapping[str, Any]) -> None:
        super().__init__()
        sources = dict.fromkeys(source for _, source in pairs)
        by_source = {source: PartSettings(source, number) for number, source in enumerate(sources)}
        self._parts = list(by_source.values())
        self._keys = Membership([key for key, _ in pairs])
        self._by_key = [by_source[source] for _, source in pairs]
        algorithms = [part.algorithm for part in self._parts]
        self.name = "partition of " + ", ".join(algorithm.name for algorithm in algorithms)
        self.carried_columns = {
            name: column
            for part, first in zip(self._parts, carried_columns(algorithms), strict=True)
            for column, name in enumerate(part.carries, first)
        }
        self.checks = Checks(None)
        refuse_unknown(given, DEFAULTS, "Partition")
        self.values = {}
        self._change(DEFAULTS | dict(given), has_state=False)
        for source in sources:
            source.edits = self.edits

    def parts(self) -> Sequence[Settings]:
        for part in self._parts:
            part.follow(self)
        return self._parts

    def has_part_for(self, path: str) -> bool:
        return self._keys.has_registered(path)

    def part_for(self, path: str) -> Settings:
        if not (matches := self._keys.of(path)):
            raise ValueError(
                f'no key of the Partition matches {path!r}; a first key of "*" takes all the rest'
            )
        (part := self._by_key[matches[-1]]).follow(self)
        return part

    def register(self, path: str, param: Any) -> None:
        self._keys.register(path, param)
        self.part_for(path).register(path, param)

    def unmatched_patterns(self, paths: Collection[str]) -> list[str]:
        of_parts = [pattern for part in self.parts() for pattern in part.unmatched_patterns(paths)]
        return self._keys.unmatched_patterns(paths) + of_parts

    def by_prefix(self) -> Mapping[str, Options]:
        return {"": self} | {part.prefix: part.source for part in self._parts}

    def _change(self, options: Mapping[str, Any], has_state: bool) -> None:
        self.values = self.values | self.checked(options)
        self.accumulates = self.values["accumulate"] != 1
        self.version += 1
