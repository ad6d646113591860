"""An optimizer's validated options, and the options that each path gets once its groups are applied."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..kernels.interface import Algorithm, PathCounts, definition, hyperparams
from .groups import Membership, group_pairs
from .options import (
    FEATURE_DEFAULTS,
    FIXED,
    Checks,
    DynamicScale,
    GroupKey,
    group_options,
    refuse_unknown,
    varies,
)

__all__ = ["DynamicScale", "PathSettings", "Settings"]  # Pickles may look for DynamicScale here.

Groups = list[tuple[GroupKey, dict[str, Any]]]


class PathSettings(NamedTuple):
    """The options of the paths that match one combination of groups."""

    matches: tuple[int, ...]  # the indices of those groups
    given: dict[str, Any]  # every option; "lr" is None unless a group sets it
    slots: tuple[str, ...]  # the algorithm's slots that these options need
    varying: tuple[str, ...]  # the options other than lr that have to be read at each step
    flags: hyperparams.Flags


class Settings:
    prefix = ""  # what a Partition puts before this part's option and carried names, such as "part 0: "

    def __init__(
        self, owner: str, algorithm: Algorithm, defaults: Mapping[str, Any], given: Mapping[str, Any]
    ):
        self.algorithm, self.checks = algorithm, Checks(algorithm)
        refuse_unknown(given, defaults, owner)
        merged = {**defaults, **given}
        for name, value in merged.items():
            if value is definition.REQUIRED:
                raise TypeError(f"{owner} needs the option {name}")
        groups = merged.pop("groups", None)
        self.assigned: set[str] = set()  # the options assigned since the optimizer was made
        self.version = 0  # This grows with each assignment of an option other than lr.
        values, groups = self._checked(merged), self._checked_groups(groups)
        self.take(values, groups, Membership([key for key, _ in groups]), [()])

    @property
    def may_skip(self) -> bool:
        return bool(self.values["skip_nonfinite"] or self.values["clip_norm"] or self.values["loss_scale"])

    @property
    def clips_tensors(self) -> bool:
        return any(part._clips_tensors for part in self.parts())

    @property
    def is_guarded(self) -> bool:
        """Return whether a step measures the gradients' norms first."""
        return self.may_skip or self.clips_tensors

    def as_given(self) -> dict[str, Any]:
        """Return the keyword arguments that would recreate these settings."""
        return {**self.values, "groups": self.groups or None}

    def feature(self, name: str, given: Mapping[str, Any] | None = None) -> Any:
        """Return the value of a feature such as `ema`, or its off value if the algorithm lacks it."""
        return (given or self.values)[name] if name in self.algorithm.features else FEATURE_DEFAULTS[name]

    def parts(self) -> Sequence["Settings"]:
        """Return the settings that have an algorithm to run: this object, or a Partition's parts."""
        return [self]

    def part_for(self, path: str) -> "Settings | None":
        """Return the part that steps `path`, or None until a Partition's key functions have seen it."""
        return self

    def algorithm_for(self, path: str) -> Algorithm:
        return (self.part_for(path) or self).algorithm

    def register(self, path: str, param: Any) -> None:
        self.membership.register(path, param)

    def check_tie(self, path: str, other: str, param: Any) -> None:
        """Refuse two paths to one weight, if they would step it in different ways."""
        self.register(path, param)
        self.register(other, param)
        if self.part_for(path) is not self.part_for(other):
            raise ValueError(f"{path!r} and {other!r} are one tied weight, but are in different parts")
        if self.for_path(path).given != self.for_path(other).given:
            raise ValueError(f"{path!r} and {other!r} are one tied weight, but their groups disagree")

    def unmatched_patterns(self, paths: Collection[str]) -> list[str]:
        return self.membership.unmatched_patterns(paths)

    def assigned_names(self) -> list[str]:
        return sorted(self.assigned)

    def value_of(self, name: str) -> Any:
        return self.groups if name == "groups" else self.values.get(name)

    def note_assigned(self, names: Iterable[str]) -> None:
        """Record the options that had been assigned in the run that is being loaded."""
        self.assigned.update(self.as_given().keys() & names)

    def for_path(self, path: str) -> PathSettings:
        """Return the options of `path`. Paths that match the same groups share one object."""
        matches = self.membership.of(path) if self.groups else ()
        try:
            return self.for_groups(matches)
        except ValueError as error:
            raise ValueError(f"in the groups that match {path!r}: {error}") from None

    def for_groups(self, matches: tuple[int, ...]) -> PathSettings:
        if matches not in self._by_matches:
            self._by_matches[matches] = self._merge(self.values, self.groups, matches)
        return self._by_matches[matches]

    def starting_value(self, own: PathSettings, counts: PathCounts, name: str) -> float:
        """Return this step's value of an option that gives a slot its initial value."""
        at, given, steps = self.checks.at, own.given, int(counts.read("steps"))
        if name != "lr":
            return float(at(name, given[name], steps))
        rate = self.values["lr"] if given["lr"] is None else given["lr"]
        return float(at("lr", rate, steps) * at("lr_scale", given["lr_scale"], steps))

    def assign(self, name: str, value: Any, has_state: bool) -> None:
        """Validate and set one option. On an error the settings stay as they were."""
        if name == "lr":
            self.values[name] = self.checks.given(name, value)
        elif name != "groups":
            values = self.values | {name: self.checks.given(name, value)}
            self.take(values, self.groups, self.membership, [*self._by_matches])
        else:
            groups = self._checked_groups(value)
            if has_state and _fixed_options(groups) != _fixed_options(self.groups):
                raise ValueError(
                    "the groups' state_dtype and rounding are fixed once there is state; keep them"
                )
            if (keys := [key for key, _ in groups]) == self.membership.keys:
                self.take(self.values, groups, self.membership, [*self._by_matches])
            else:
                self.take(self.values, groups, Membership(keys, self.membership), [()])
        self.assigned.add(name)

    def slots_in_flux(self, assigned: Collection[str]) -> set[str]:
        """Return the slots that state may have or lack, because the options behind them were assigned."""
        assigned = {name.removeprefix(self.prefix) for name in assigned}
        causes = {name: slot.when for name, slot in self.algorithm.slots.items() if slot.when}
        causes |= dict.fromkeys(self.algorithm.features & {"ema"}, "ema")
        return {name for name, option in causes.items() if option in assigned or "groups" in assigned}

    def take(
        self, values: dict[str, Any], groups: Groups, membership: Membership, in_use: list[tuple[int, ...]]
    ) -> None:
        """Validate the options, merged for each combination of groups `in_use`, and then store them."""
        by_matches = {matches: self._merge(values, groups, matches) for matches in in_use}
        for number, (key, _) in enumerate(groups if self.algorithm.check else ()):
            try:
                self._merge(values, groups, (number,))
            except ValueError as alone:  # A group may be valid only together with the other groups.
                try:
                    self._merge(values, groups, (*range(len(groups)), number))
                except ValueError:
                    raise ValueError(f"in group {key!r}: {alone}") from None
        self.values, self.groups, self.membership, self._by_matches = values, groups, membership, by_matches
        self.accumulates = self.feature("accumulate") != 1
        self._clips_tensors = "clip_tensor_norm" in self.algorithm.features and any(
            own.get("clip_tensor_norm") for own in (values, *(own for _, own in groups))
        )
        self.version += 1

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.checks.given(name, value) for name, value in given.items()}

    def _checked_groups(self, groups: Any) -> Groups:
        checked, known = [], group_options(self.algorithm)
        for key, given in group_pairs(groups):
            refuse_unknown(given, known, f"group {key!r}")
            try:
                checked.append((key, self._checked(given)))
            except (TypeError, ValueError) as error:
                raise type(error)(f"in group {key!r}: {error}") from None
        return checked

    def _merge(self, values: Mapping[str, Any], groups: Groups, matches: tuple[int, ...]) -> PathSettings:
        algorithm, given = self.algorithm, {**values, "lr": 1.0, "lr_scale": 1.0}
        own_lr = None
        for number in matches:
            given.update(groups[number][1])
            own_lr = groups[number][1].get("lr", own_lr)
        given["lr"] = 1.0
        varying = tuple([name for name, value in given.items() if type(value) is not float and varies(value)])
        stand_ins = {
            name: getattr(algorithm.sample_options, name) for name in varying if name in algorithm.defaults
        }
        options = algorithm.options_from(given | stand_ins)
        if algorithm.check and not stand_ins:  # Otherwise each step checks them.
            algorithm.check(options)
        slots = [n for n, slot in algorithm.slots.items() if not slot.when or given[slot.when]]
        algorithm.check_quantized(slots, given.get("state_dtype"))
        given["lr"] = own_lr
        common = hyperparams.offered(hyperparams.CLASS, algorithm.features)
        flags = algorithm.flags_for(
            {own.name: given.get(own.for_classes().name, own.default) for own in common}
        )
        return PathSettings(matches, given, tuple(slots), varying, flags)


def _fixed_options(groups: Groups) -> list[tuple[GroupKey, str, Any]]:
    return [(key, name, own[name]) for key, own in groups for name in FIXED if name in own]
