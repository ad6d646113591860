"""An optimizer's validated options, and the options that each path gets once its groups are applied."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..kernels.interface import EMA_SLOT, Algorithm, PathCounts, checks, definition, hyperparams
from .groups import Membership, group_pairs
from .options import FIXED, Checks, GroupKey, group_options, needs_steps, refuse_unknown, varies

Groups = list[tuple[GroupKey, dict[str, Any]]]


class PathSettings(NamedTuple):
    """The options of the paths that match one combination of groups."""

    matches: tuple[int, ...]  # the indices of those groups
    given: dict[str, Any]  # every option; "lr" is None unless a group sets it
    slots: tuple[str, ...]  # the algorithm's slots that these options need
    varying: tuple[str, ...]  # the options other than lr that have to be read at each step
    flags: hyperparams.Flags


class Edits:
    """The number of assignments so far. A Partition shares it with its parts, so one test covers them all."""

    count = 0


class Options:
    """The options of a whole optimizer, which has either one algorithm or several parts."""

    name: str  # that of its algorithm, by which checkpoints tell algorithms apart
    checks: Checks
    values: dict[str, Any]
    accumulates: bool
    carried_columns: Mapping[str, int]  # each carried number's place in a tensor's row of counts

    def __init__(self) -> None:
        self.assigned: set[str] = set()  # the options assigned since the optimizer was made
        self.edits = Edits()
        self.version = 0  # This grows with each assignment of an option other than lr.

    @property
    def may_skip(self) -> bool:
        return bool(self.values["skip_nonfinite"] or self.values["clip_norm"] or self.values["loss_scale"])

    @property
    def clips_tensors(self) -> bool:
        return any(part.has_tensor_clipping for part in self.parts())

    @property
    def is_guarded(self) -> bool:
        """Return whether a step measures the gradients' norms first."""
        return self.may_skip or self.clips_tensors

    def next_value(self, name: str, steps: Callable[[], int]) -> Any:
        """Return an option's value in the next step. Only a schedule calls `steps`, which may wait."""
        value = self.values[name]
        return self.checks.at(name, value, steps() if needs_steps(value) else 0)

    def assign(self, options: Mapping[str, Any], has_state: bool) -> None:
        """Validate and set these options. On an error the settings stay as they were."""
        if fixed := options.keys() & FIXED:
            raise AttributeError(
                f"{min(fixed)} is fixed; make a new optimizer, and move the state with load_state_dict"
            )
        self._change(options, has_state)
        self.assigned.update(options)
        self.edits.count += 1

    def try_out(self, options: Mapping[str, Any]) -> None:
        """Raise if these values are invalid, and change nothing."""
        trial = copy.copy(self)
        trial.values = dict(self.values)
        trial._change(options, has_state=False)

    def check_tie(self, path: str, other: str, param: Any) -> None:
        """Refuse two paths to one weight, if they would step it in different ways."""
        self.register(path, param)
        self.register(other, param)
        part = self.part_for(path)
        if part is not self.part_for(other):
            raise ValueError(f"{path!r} and {other!r} are one tied weight, but are in different parts")
        if part.for_path(path).given != part.for_path(other).given:
            raise ValueError(f"{path!r} and {other!r} are one tied weight, but their groups disagree")

    def for_path(self, path: str) -> PathSettings:
        return self.part_for(path).for_path(path)

    def by_prefix(self) -> Mapping[str, "Options"]:
        """Return whatever has options to assign, by the prefix that their names have in a state dict."""
        return {"": self}

    def as_given(self) -> dict[str, Any]:
        """Return the keyword arguments that would recreate these settings."""
        return dict(self.values)

    def parts(self) -> Sequence["Settings"]:
        """Return the settings that have an algorithm to run: this object, or a Partition's parts."""
        raise NotImplementedError

    def register(self, path: str, param: Any) -> None:
        """Show a path's parameter to the functions that are keys of groups or parts."""
        raise NotImplementedError

    def has_part_for(self, path: str) -> bool:
        """Return False until a Partition's key functions have seen `path`."""
        return True

    def part_for(self, path: str) -> "Settings":
        raise NotImplementedError

    def unmatched_patterns(self, paths: Collection[str]) -> list[str]:
        raise NotImplementedError

    def _change(self, options: Mapping[str, Any], has_state: bool) -> None:
        raise NotImplementedError

    def checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.checks.given(name, value) for name, value in given.items()}


class Settings(Options):
    """The options of one algorithm, and its groups."""

    prefix = ""  # what a Partition puts before this part's option and carried names, such as "part 0: "

    def __init__(
        self, owner: str, algorithm: Algorithm, defaults: Mapping[str, Any], given: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.algorithm = algorithm
        self.name = algorithm.name
        self.checks = Checks(algorithm)
        self.carries = algorithm.carries
        self.carried_columns = {name: column for column, name in enumerate(self.carries, 1)}
        refuse_unknown(given, defaults, owner)
        merged = {**defaults, **given}
        for name, value in merged.items():
            if value is definition.REQUIRED:
                raise TypeError(f"{owner} needs the option {name}")
        given_groups = merged.pop("groups", None)
        values = self.checked(merged)
        groups = self._checked_groups(given_groups)
        self.take(values, groups, Membership([key for key, _ in groups]), [()])

    def as_given(self) -> dict[str, Any]:
        return {**self.values, "groups": self.groups}

    def parts(self) -> Sequence["Settings"]:
        return [self]

    def part_for(self, path: str) -> "Settings":
        return self

    def register(self, path: str, param: Any) -> None:
        self.membership.register(path, param)

    def unmatched_patterns(self, paths: Collection[str]) -> list[str]:
        return self.membership.unmatched_patterns(paths)

    def depends_on_count(self, path: str) -> bool:
        """Return whether a path's step count changes its update, as through a bias correction."""
        options = self.for_path(path)
        return self.algorithm.depends_on_count(self._algorithms_options(options.given, options.varying))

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

    def starting_value(self, options: PathSettings, counts: PathCounts, name: str) -> float:
        """Return this step's value of an option that gives a slot its initial value."""
        at = self.checks.at
        given = options.given
        steps = int(counts.read("steps"))
        if name != "lr":
            return float(at(name, given[name], steps))
        rate = self.values["lr"] if given["lr"] is None else given["lr"]
        return float(
            at("lr", rate, steps) * checks.scale.as_numbers(at("lr_scale", given["lr_scale"], steps))
        )

    def set_rate(self, lr: Any) -> None:
        """Assign `lr`, as many loops do before each step. Nothing else depends on it, so this is quick."""
        self.values["lr"] = self.checks.given("lr", lr)
        self.assigned.add("lr")
        self.edits.count += 1

    def _change(self, options: Mapping[str, Any], has_state: bool) -> None:
        values = self.values | self.checked({name: options[name] for name in options if name != "groups"})
        groups = self._checked_groups(options["groups"]) if "groups" in options else self.groups
        if has_state and _fixed_options(groups) != _fixed_options(self.groups):
            raise ValueError("the groups' state_dtype and rounding are fixed once there is state; keep them")
        if (keys := [key for key, _ in groups]) == self.membership.keys:
            self.take(values, groups, self.membership, [*self._by_matches])
        else:
            self.take(values, groups, Membership(keys, self.membership), [()])

    def slots_in_flux(self, assigned: Collection[str]) -> set[str]:
        """Return the slots that state may have or lack, because the options behind them were assigned."""
        assigned = {name.removeprefix(self.prefix) for name in assigned}
        slots = {**self.algorithm.slots, EMA_SLOT: self.algorithm.all_slots[EMA_SLOT]}
        causes = {name: slot.when for name, slot in slots.items() if slot.when}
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
        self.values = values
        self.groups: Groups = groups
        self.membership: Membership = membership
        self._by_matches: dict[tuple[int, ...], PathSettings] = by_matches
        self.accumulates = values["accumulate"] != 1
        self.has_tensor_clipping = any(
            options.get("clip_tensor_norm") for options in (values, *(options for _, options in groups))
        )
        self.version += 1

    def _algorithms_options(self, given: Mapping[str, Any], varying: Iterable[str]) -> Any:
        """Return the algorithm's own options, with a sample in place of the rate and of each schedule."""
        algorithm = self.algorithm
        samples = {
            name: getattr(algorithm.sample_options, name) for name in varying if name in algorithm.defaults
        }
        return algorithm.options_from({**given, **samples, "lr": 1.0})

    def _checked_groups(self, groups: Any) -> Groups:
        checked = []
        known = group_options(self.algorithm)
        for key, given in group_pairs(groups):
            refuse_unknown(given, known, f"group {key!r}")
            try:
                checked.append((key, self.checked(given)))
            except (TypeError, ValueError) as error:
                raise type(error)(f"in group {key!r}: {error}") from None
        return checked

    def _merge(self, values: Mapping[str, Any], groups: Groups, matches: tuple[int, ...]) -> PathSettings:
        algorithm = self.algorithm
        given = {**values, "lr": 1.0}
        group_lr = None
        for number in matches:
            given.update(groups[number][1])
            group_lr = groups[number][1].get("lr", group_lr)
        given["lr"] = 1.0
        varying = tuple([name for name, value in given.items() if type(value) is not float and varies(value)])
        if algorithm.check and algorithm.defaults.keys().isdisjoint(varying):  # Otherwise each step checks.
            algorithm.check(self._algorithms_options(given, ()))
        slots = [n for n, slot in algorithm.slots.items() if not slot.when or given[slot.when]]
        algorithm.check_quantized(slots, given.get("state_dtype"))
        given["lr"] = group_lr
        common = hyperparams.offered(hyperparams.CLASS)
        flags = algorithm.flags_for(
            {option.name: given.get(option.for_classes().name, option.default) for option in common}
        )
        return PathSettings(matches, given, tuple(slots), varying, flags)


def _fixed_options(groups: Groups) -> list[tuple[GroupKey, str, Any]]:
    return [(key, name, options[name]) for key, options in groups for name in FIXED if name in options]
