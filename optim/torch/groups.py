"""The code that keeps a stepper's options equal to `param_groups`, which anyone may edit at any time."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from ...kernels.interface import Watch, definition
from ..optimizer import Optimizer, declaration_of, stepper_of
from ..options import Checks, Current, group_options, needs_steps
from ..stepper import Stepper

Group = dict[str, Any]


def by_path(groups: Sequence[Group]) -> dict[str, Any]:
    """Return the parameters by path. One that is listed twice is stepped once, under its first."""
    found: dict[int, tuple[str, Any]] = {}
    for g, group in enumerate(groups):
        for k, param in enumerate(group["params"]):
            found.setdefault(id(param), (f"{g}/{k}", param))
    return dict(found.values())


class _InGroup(Current):
    """An option that is read from its param group at each step."""

    def __init__(self, group: Group, name: str) -> None:
        self._group, self._name = group, name

    def __call__(self, step: int) -> Any:
        return self._group[self._name]


class Groups:
    """A stepper whose groups mirror `param_groups`. The path of `param_groups[g]["params"][k]` is "g/k"."""

    def __init__(self, original: type[Optimizer], groups: Sequence[Group]) -> None:
        algorithm, declared, _ = declaration_of(original)
        # timm's schedulers apply an `lr_scale` themselves.
        self._own = [name for name in group_options(algorithm) if name != "lr_scale"]
        self._shared = self.shared_names(original)
        self._declared, self._groups = declared, list(groups)
        # An option that has changed once is likely to again, so the stepper reads it at each step.
        # So it does one that is out of range, as a scheduler may leave it after the last step of a run.
        self._checks = Checks(algorithm)
        self._moving = [
            {
                name
                for name in self._checks.numbers.intersection(self._own, group)
                if self._is_out_of_range(group, name)
            }
            | (set() if needs_steps(group.get("lr")) else {"lr"})
            for group in groups
        ]
        optimizer, first = original.__new__(original), groups[0] if groups else {}
        required = {name: first[name] for name, default in declared.items() if default is definition.REQUIRED}
        # The groups override these, but a property such as Prodigy's `d` may read them.
        in_all = [
            name for name in algorithm.defaults if groups and all(type(g.get(name)) is float for g in groups)
        ]
        required |= {name: first[name] for name in in_all if name != "lr" and name not in self._moving[0]}
        Optimizer.__init__(optimizer, **required, **self._shared_options(), groups=self._by_pattern())
        self.optimizer = optimizer
        self.stepper: Stepper = stepper_of(optimizer)
        self._note()

    def check(self) -> None:
        """Refuse now the options that only a step would."""
        for group, moving in zip(self._groups, self._moving, strict=True):
            for name in moving & group.keys():
                self._checks.given(name, group[name])

    def _is_out_of_range(self, group: Group, name: str) -> bool:
        try:
            self._checks.given(name, group[name])
        except ValueError:
            return True
        return False

    @staticmethod
    def shared_names(original: type[Optimizer]) -> list[str]:
        """Return the names of the options that apply to the whole optimizer, and not to one group."""
        algorithm, declared, _ = declaration_of(original)
        return [name for name in declared if name not in (*group_options(algorithm), "groups")]

    def follow(self) -> None:
        for group, (names, values) in zip(self._groups, self._seen, strict=True):
            if not all(map(operator.is_, map(group.get, names), values)):
                return self._take_changes()

    def watch(self, groups: list[Group]) -> Watch:
        """Return a watch that holds until `follow` has a change to apply. `_seen` keeps its values alive."""
        fixed = {id(group): {"params", *names} for group, (names, _) in zip(groups, self._seen, strict=True)}
        return Watch(
            [groups, *groups, *(group["params"] for group in groups)], lambda own, key: key in fixed[id(own)]
        )

    def _take_changes(self) -> None:
        settings = self.stepper.settings
        for group, moving, (names, values) in zip(self._groups, self._moving, self._seen, strict=True):
            moving.update(
                name
                for name, value in zip(names, values, strict=True)
                if name in self._own
                and name in settings.checks.numbers
                and _has_moved(value, group.get(name))
            )
        shared = {name: settings.checks.given(name, own) for name, own in self._shared_options().items()}
        self.stepper.assign("groups", self._by_pattern())
        for name, value in shared.items():
            if value != settings.values[name]:
                self.stepper.assign(name, value)
        self._note()

    def _note(self) -> None:
        self._seen = []
        for group, moving in zip(self._groups, self._moving, strict=True):
            names = [name for name in (*self._own, *self._shared, "differentiable") if name not in moving]
            self._seen.append((names, [*map(group.get, names)]))

    def _shared_options(self) -> dict[str, Any]:
        found = {}
        for name in self._shared:
            found[name], *others = [group.get(name, self._declared[name]) for group in self._groups or [{}]]
            if any(other is not found[name] and other != found[name] for other in others):
                raise ValueError(
                    f"{name} applies to the whole optimizer, so every param group needs the same"
                )
        return found

    def _by_pattern(self) -> list[tuple[str, Mapping[str, Any]]]:
        if any(group.get("differentiable") for group in self._groups):
            raise ValueError(
                "differentiable=True needs torch's own class: autograd cannot see into a fused step"
            )
        for group, moving in zip(self._groups, self._moving, strict=True):  # A list may be edited in place.
            moving.update(
                name
                for name in self._own
                if type(group.get(name)) is list and not needs_steps((*group[name],))
            )
        return [
            (
                f"{number}/*",
                {k: _InGroup(group, k) if k in moving else group[k] for k in self._own if k in group},
            )
            for number, (group, moving) in enumerate(zip(self._groups, self._moving, strict=True))
        ]


def _has_moved(before: Any, now: Any) -> bool:
    """Return whether an option has changed from one plain value to another.

    A value that stays 0 does not count, since an option that is read at each step turns its slot on.
    """
    kinds = (float, int, tuple)
    is_plain = isinstance(before, kinds) and isinstance(now, kinds) and not needs_steps(now)
    return is_plain and before is not now and bool(before or now)
