"""The code that keeps a stepper's options equal to `param_groups`, which anyone may edit at any time."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from ...kernels.interface import Watch, definition
from ..classes import Muon
from ..holds import whole_of
from ..optimizer import Optimizer, accumulator_of, declaration_of, stepper_of
from ..options import OF_THE_WHOLE, Checks, Current, group_options, needs_steps
from ..partition.optimizer import Partition
from ..partition.settings import DEFAULTS
from ..stepper import Stepper
from .param_groups import PART, Group, Originals, our_keys


class _InGroup(Current):
    """An option that is read from its param group at each step."""

    def __init__(self, group: Group, name: str) -> None:
        self._group = group
        self._name = name

    def __call__(self, step: int) -> Any:
        return self._group[self._name]


class Groups:
    """A stepper whose groups mirror `param_groups`. The path of `param_groups[g]["params"][k]` is "g/k"."""

    def __init__(self, originals: Originals, groups: Sequence[Group]) -> None:
        self._groups = list(groups)
        numbers = [*map(originals.part_of, groups)]
        self._whole = OF_THE_WHOLE if originals.is_partition else ()
        parts = {
            part: _Part(
                originals.classes[part],
                {g: groups[g] for g, number in enumerate(numbers) if number == part},
                self._whole,
            )
            for part in sorted(set(numbers))
        }
        self._parts = list(parts.values())
        self._seen = self._options_of_the_whole()
        self.optimizers = [parts[part].optimizer for part in numbers]  # the plain one behind each group
        self._optimizer = self.optimizers[0]
        if originals.is_partition:
            self._optimizer = Partition(
                {f"{g}/*": plain for g, plain in enumerate(self.optimizers)}, **self._seen
            )
        self.stepper: Stepper = stepper_of(self._optimizer)
        self.accumulator = accumulator_of(self._optimizer)

    def check(self) -> None:
        """Refuse now the options that only a step would."""
        for part in self._parts:
            part.check()

    def follow(self) -> None:
        for part in self._parts:
            part.follow()
        _assign_changed(self.stepper, options := self._options_of_the_whole())
        self._seen = options

    def watch(self, groups: list[Group]) -> Watch:
        """Return a watch that holds until `follow` has a change to apply. `_seen` keeps its values alive."""
        always = {"params", PART, *self._whole}
        fixed = {
            id(group): always.union(names) for part in self._parts for group, names in part.fixed_names()
        }
        return Watch(
            [groups, *groups, *(group["params"] for group in groups)],
            lambda group, key: key in fixed[id(group)],
        )

    def _options_of_the_whole(self) -> dict[str, Any]:
        return _same_in_all(self._groups, {name: DEFAULTS[name] for name in self._whole})


def shared_names(originals: Originals) -> Sequence[str]:
    """Return the names of the options that apply to the whole optimizer, and not to one group."""
    if originals.is_partition:
        return OF_THE_WHOLE
    algorithm, declared, _ = declaration_of(originals.classes[0])
    return [name for name in declared if name not in (*group_options(algorithm), "groups")]


class _Part:
    """The plain optimizer behind the groups that have one algorithm, which it gets by their numbers."""

    def __init__(
        self, original: type[Optimizer], numbered: Mapping[int, Group], whole: Sequence[str]
    ) -> None:
        algorithm, declared, _ = declaration_of(original)
        # torch's Muon multiplies in bfloat16, so ours does wherever that is faster.
        self._if_none = {"ns_dtype": "fastest"} if algorithm is declaration_of(Muon).algorithm else {}
        self._per_group = our_keys(group_options(algorithm))
        self._shared = {
            name: declared[name] for name in shared_names(Originals((original,))) if name not in whole
        }
        self._numbers = list(numbered)
        self._groups = (groups := list(numbered.values()))
        # An option that has changed once is likely to again, so the stepper reads it at each step.
        # So it does one that is out of range, as a scheduler may leave it after the last step of a run.
        self._checks = Checks(algorithm)
        self._moving = [
            {
                name
                for name in self._checks.numbers.intersection(self._per_group, group)
                if self._is_out_of_range(group, name)
            }
            | (set() if needs_steps(group.get("lr")) else {"lr"})
            for group in groups
        ]
        optimizer = original.__new__(original)
        first = groups[0]
        required = {name: first[name] for name, default in declared.items() if default is definition.REQUIRED}
        # The groups override these, but a property such as Prodigy's `d` may read them.
        in_all = [name for name in algorithm.defaults if all(type(g.get(name)) is float for g in groups)]
        required |= {name: first[name] for name in in_all if name != "lr" and name not in self._moving[0]}
        Optimizer.__init__(
            optimizer, **required, **_same_in_all(groups, self._shared), groups=self._by_pattern()
        )
        self.optimizer = optimizer
        self._stepper = stepper_of(optimizer)
        self._note()

    def check(self) -> None:
        for group, moving in zip(self._groups, self._moving, strict=True):
            for name in moving & group.keys():
                self._checks.given(name, group[name])

    def _is_out_of_range(self, group: Group, name: str) -> bool:
        try:
            self._checks.given(name, group[name])
        except ValueError:
            return True
        return False

    def follow(self) -> None:
        for group, (names, values) in zip(self._groups, self._seen, strict=True):
            if not all(map(operator.is_, map(group.get, names), values)):
                return self._take_changes()

    def fixed_names(self) -> list[tuple[Group, list[str]]]:
        """Return each group with the names of its options that are not read at each step."""
        return [(group, names) for group, (names, _) in zip(self._groups, self._seen, strict=True)]

    def _take_changes(self) -> None:
        settings = self._stepper.settings
        for group, moving, (names, values) in zip(self._groups, self._moving, self._seen, strict=True):
            moving.update(
                name
                for name, value in zip(names, values, strict=True)
                if name in self._per_group
                and name in settings.checks.numbers
                and _has_moved(value, group.get(name))
            )
        shared = _same_in_all(self._groups, self._shared)
        self._stepper.assign("groups", self._by_pattern(), _has_state(self._stepper))
        _assign_changed(self._stepper, shared)
        self._note()

    def _note(self) -> None:
        self._seen = []
        for group, moving in zip(self._groups, self._moving, strict=True):
            names = [
                name for name in (*self._per_group, *self._shared, "differentiable") if name not in moving
            ]
            self._seen.append((names, [*map(group.get, names)]))

    def _by_pattern(self) -> list[tuple[str, Mapping[str, Any]]]:
        if any(group.get("differentiable") for group in self._groups):
            raise ValueError(
                "differentiable=True needs torch's own class: autograd cannot see into a fused step"
            )
        for group, moving in zip(self._groups, self._moving, strict=True):  # A list may be edited in place.
            moving.update(name for name in self._per_group if _has_list(group.get(name)))
        return [
            (
                f"{number}/*",
                {k: _InGroup(group, k) if k in moving else group[k] for k in self._per_group if k in group}
                | {k: default for k, default in self._if_none.items() if group.get(k) is None},
            )
            for number, group, moving in zip(self._numbers, self._groups, self._moving, strict=True)
        ]


def _has_list(value: Any) -> bool:
    """Return whether an option is a list or has one for a member, and has no schedule."""
    if type(value) not in (list, tuple) or needs_steps(tuple(value)):
        return False
    return list in map(type, (value, *value))


def _same_in_all(groups: Sequence[Group], defaults: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for name, default in defaults.items():
        found[name], *others = [group.get(name, default) for group in groups]
        if any(other is not found[name] and other != found[name] for other in others):
            raise ValueError(f"{name} applies to the whole optimizer, so every param group needs the same")
    return found


def _assign_changed(stepper: Stepper, options: Mapping[str, Any]) -> None:
    checked = {name: stepper.settings.checks.given(name, value) for name, value in options.items()}
    for name, value in checked.items():
        if value != stepper.settings.values[name]:
            stepper.assign(name, value, _has_state(stepper))


def _has_state(stepper: Stepper) -> bool:
    return bool(whole_of(stepper)[0].state.entries)


def _has_moved(before: Any, now: Any) -> bool:
    """Return whether an option has changed from one plain value to another.

    A value that stays 0 does not count, since an option that is read at each step turns its slot on.
    """
    kinds = (float, int, tuple)
    is_plain = isinstance(before, kinds) and isinstance(now, kinds) and not needs_steps(now)
    return is_plain and before is not now and bool(before or now)
