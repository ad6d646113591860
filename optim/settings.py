"""An optimizer's options, checked, and what its groups make of them for each path."""

import difflib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np

from ..kernels.interface import REQUIRED, Algorithm, Options, float_name
from ..kernels.interface import options as check
from .patterns import Patterns

Rate = float | Callable[[int], float]


@dataclass(frozen=True)
class DynamicScale:
    """A loss scale that starts at `initial`, is multiplied by `backoff` on a skipped step, and by `growth`
    after `interval` good ones in a row. It stops moving at 2**-24 and at 2**64."""

    initial: float = 2.0**16
    growth: float = 2.0
    backoff: float = 0.5
    interval: int = 2000

    def __post_init__(self) -> None:
        vars(self).update(
            {name: check.positive(name, getattr(self, name)) for name in ("initial", "growth", "backoff")}
        )
        vars(self).update(interval=check.count("interval", self.interval, 1))
        if self.growth < 1 or self.backoff > 1:
            raise ValueError(
                f"growth must be at least 1 and backoff at most 1, not {self.growth} and {self.backoff}"
            )


class Common(TypedDict, total=False):
    """The keywords of every class."""

    weight_decay: float
    decoupled_weight_decay: bool
    maximize: bool
    groups: Mapping[str, Mapping[str, Any]] | Sequence[tuple[str, Mapping[str, Any]]] | None
    clip_norm: float | None
    clip_value: float | None
    loss_scale: float | str | DynamicScale | None
    skip_nonfinite: bool
    state_dtype: Any
    rounding: str
    seed: int


COMMON_DEFAULTS: Common = {
    "weight_decay": 0.0,
    "decoupled_weight_decay": False,
    "maximize": False,
    "groups": None,
    "clip_norm": None,
    "clip_value": None,
    "loss_scale": None,
    "skip_nonfinite": False,
    "state_dtype": None,
    "rounding": "compensated",
    "seed": 0,
}
_ALSO_IN_GROUPS = (
    "weight_decay",
    "decoupled_weight_decay",
    "maximize",
    "lr_scale",
    "state_dtype",
    "rounding",
)


RESERVED = frozenset((*COMMON_DEFAULTS, *_ALSO_IN_GROUPS))


class Live:
    """An array of one number, which its owner may change between steps. It is saved as the number."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __call__(self, step: int) -> Any:
        return self.array.item()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Live) and other.array is self.array

    def __repr__(self) -> str:
        return repr(self.array)


def varies(value: Any) -> bool:
    return callable(value) or (type(value) is tuple and any(map(callable, value)))


def value_at(value: Any, steps: int) -> Any:
    """An option for the step after `steps` applied ones, unchecked."""
    if type(value) is tuple:
        return tuple([part(steps) if callable(part) else part for part in value])
    return value(steps) if callable(value) else value


class PathSettings(NamedTuple):
    given: dict[str, Any]  # All the options. Its lr is None unless a group has one.
    options: Options  # the algorithm's, as they stand, with a stand-in for lr
    slots: tuple[str, ...]
    varying: tuple[str, ...]  # the options other than lr that have to be read at each step


def rate_at(lr: Rate, steps: int) -> float:
    if not callable(lr):
        return lr
    return check.non_negative(
        "lr" if isinstance(lr, Live) else f"the lr that the schedule gave for step {steps}", lr(steps)
    )


def _rate(name: str, value: Any) -> Rate:
    if isinstance(value, list | dict | Iterator):
        raise TypeError(f"{name} must be a number or a schedule; parameters are passed to `step`, not here")
    return value if callable(value) else check.non_negative(name, value)


def _kept_live(given: Any, checked: Any) -> Any:
    """`checked`, but with any array that a number came from in that number's place."""
    if type(checked) is tuple:
        return tuple(
            [
                _kept_live(given[k : k + 1] if hasattr(given, "ndim") else given[k], part)
                for k, part in enumerate(checked)
            ]
        )
    is_mutable = type(checked) is float and check.is_array_of_one(given) and not isinstance(given, np.generic)
    return Live(given) if is_mutable else checked


def _unwrapped(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_unwrapped, value))
    return value.array if isinstance(value, Live) else value


def _loss_scale(name: str, value: Any) -> float | DynamicScale | None:
    if value is None or isinstance(value, DynamicScale):
        return value
    if not isinstance(value, str):
        return check.positive(name, value)
    if value.lower() != "dynamic":
        raise ValueError(f'loss_scale must be a number, "dynamic" or a DynamicScale, not {value!r}')
    return DynamicScale()


def _state_dtype(name: str, value: Any) -> str | None:
    if value is None:
        return None
    return "param" if isinstance(value, str) and value.lower() == "param" else float_name(name, value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "lr": _rate,
    "lr_scale": check.non_negative,
    "weight_decay": check.non_negative,
    "decoupled_weight_decay": check.flag,
    "maximize": check.flag,
    "clip_norm": check.bound,
    "clip_value": check.bound,
    "loss_scale": _loss_scale,
    "skip_nonfinite": check.flag,
    "state_dtype": _state_dtype,
    "rounding": lambda name, value: check.rounding(value),
    "seed": check.integer,
}


def refuse_unknown(given: Collection[str], known: Collection[str], owner: str) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"its options are {', '.join(known)}"
            raise TypeError(f"{owner} has no option {name!r}; {hint}")


def group_pairs(groups: Any) -> Sequence[tuple[str, Mapping[str, Any]]]:
    pairs = list(groups.items()) if isinstance(groups, Mapping) else [] if groups is None else groups
    if not check.is_sequence(pairs) or not all(
        check.is_sequence(pair)
        and len(pair) == 2
        and isinstance(pair[0], str)
        and isinstance(pair[1], Mapping)
        for pair in pairs
    ):
        raise TypeError(
            f'groups must map patterns to options, as in {{"*bias": {{"lr": 0}}}}, not {groups!r}'
        )
    return pairs


class Settings:
    def __init__(
        self, owner: str, algorithm: Algorithm, defaults: Mapping[str, Any], given: Mapping[str, Any]
    ):
        self._algorithm = algorithm
        refuse_unknown(given, defaults, owner)
        merged = {**defaults, **given}
        for name, value in merged.items():
            if value is REQUIRED:
                raise TypeError(f"{owner} needs the option {name}")
        groups = merged.pop("groups")
        self.values = self._checked(merged)
        self.groups = self._checked_groups(groups)
        self.assigned: set[str] = set()  # since the optimizer was made
        self._patterns = Patterns([pattern for pattern, _ in self.groups])
        self._by_matches: dict[tuple[int, ...], PathSettings] = {(): self._merge()}
        all_groups = {name: value for _, own in self.groups for name, value in own.items()}
        for pattern, own in self.groups:
            try:
                self._merge(own)
            except ValueError as alone:  # Unless it is other groups that complete this one.
                try:
                    self._merge(all_groups, own)
                except ValueError:
                    raise ValueError(f"in group {pattern!r}: {alone}") from None

    @property
    def is_guarded(self) -> bool:
        """Whether a step measures the norm first, and may be skipped."""
        return bool(self.values["skip_nonfinite"] or self.values["clip_norm"] or self.values["loss_scale"])

    def as_given(self) -> dict[str, Any]:
        """Keywords that make these settings again."""
        return {**self.values, "groups": self.groups or None}

    def for_path(self, path: str) -> PathSettings:
        """Paths that the same groups match get one object."""
        matches = self._patterns.matches(path) if self.groups else ()
        if matches not in self._by_matches:
            try:
                self._by_matches[matches] = self._merge(*(self.groups[number][1] for number in matches))
            except ValueError as error:
                raise ValueError(f"in the groups that match {path!r}: {error}") from None
        return self._by_matches[matches]

    def unmatched_patterns(self, paths: Collection[str]) -> list[str]:
        matched = {number for path in paths if self.groups for number in self._patterns.matches(path)}
        return [pattern for number, (pattern, _) in enumerate(self.groups) if number not in matched]

    def assign(self, name: str, value: Any) -> None:
        self.values[name] = self.checked(name, value)
        self.assigned.add(name)

    def checked(self, name: str, value: Any) -> Any:
        value, defaults = _unwrapped(value), self._algorithm.defaults
        plain = (
            _CHECKS[name](name, value) if name in _CHECKS else check.like_default(name, value, defaults[name])
        )
        return _kept_live(value, plain)

    def now(self, name: str, value: Any, steps: int) -> Any:
        """Checked."""
        return self.checked(name, value_at(value, steps)) if varies(value) else value

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.checked(name, value) for name, value in given.items()}

    def _checked_groups(self, groups: Any) -> list[tuple[str, dict[str, Any]]]:
        checked = []
        for pattern, given in group_pairs(groups):
            refuse_unknown(given, [*self._algorithm.defaults, *_ALSO_IN_GROUPS], f"group {pattern!r}")
            try:
                checked.append((pattern, self._checked(given)))
            except (TypeError, ValueError) as error:
                raise type(error)(f"in group {pattern!r}: {error}") from None
        return checked

    def _merge(self, *groups: Mapping[str, Any]) -> PathSettings:
        merged: dict[str, Any] = {**self.values, "lr": None, "lr_scale": 1.0}
        for own in groups:
            merged.update(own)
        algorithm, varying = (
            self._algorithm,
            tuple(n for n, value in merged.items() if n != "lr" and varies(value)),
        )
        current = {name: value_at(merged[name], 0) for name in varying}
        options = check.checked_options(algorithm, {**merged, **current, "lr": 1.0})
        slots = [
            name
            for name, slot in algorithm.slots.items()
            if slot.when in varying or name in algorithm.slots_for(options)
        ]
        return PathSettings(merged, options, tuple(slots), varying)
