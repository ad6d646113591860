"""The options that every class has, and the validation of a single option, which may be a schedule."""

import difflib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

import numpy as np

from ..kernels.interface import Algorithm, PerElement, checks, hyperparams, limits

Rate = float | Callable[[int], float]  # a number or a schedule
GroupKey = str | Callable[[str, Any], Any]


@dataclass(frozen=True)
class DynamicScale:
    """A loss scale that shrinks when gradients overflow, and grows again. It stays from 2^-24 to 2^64.

    Args:
        initial: The first scale.
        growth: The factor by which it grows after `interval` good steps in a row.
        backoff: The factor by which it shrinks on each skipped step.
        interval: The number of good steps that make it grow.

    Example:
        >>> from fusestep import optim
        >>> optim.Adam(loss_scale=optim.DynamicScale(initial=1024)).loss_scale
        1024.0
    """

    initial: float = 2.0**16
    growth: float = 2.0
    backoff: float = 0.5
    interval: int = 2000

    def __post_init__(self) -> None:
        vars(self).update(
            {name: checks.positive(name, getattr(self, name)) for name in ("initial", "growth", "backoff")}
        )
        vars(self).update(interval=checks.count("interval", self.interval, 1))
        if self.growth < 1 or self.backoff > 1:
            raise ValueError(
                f"growth must be at least 1 and backoff at most 1, not {self.growth} and {self.backoff}"
            )


class OfAnyPartition(TypedDict, total=False):
    """The keyword arguments that every class has, even the torch classes' Partition."""

    maximize: bool
    clip_norm: Rate | None
    clip_value: Rate | None
    clip_tensor_norm: Rate | None
    loss_scale: Rate | str | DynamicScale | None
    skip_nonfinite: bool
    state_dtype: Any
    rounding: str
    seed: int
    ema: Rate | None
    accumulate: int | Callable[[int], int]
    bounds: Any  # None, or a pair of rates, arrays or None
    cautious_decay: bool


class OfPartition(OfAnyPartition, total=False):
    """The keyword arguments that a Partition has, as well as every other plain class."""

    lr_scale: Any  # a rate or an array


class Common(OfPartition, total=False):
    """The keyword arguments that every optimizer class accepts."""

    weight_decay: Rate
    decoupled_weight_decay: bool
    groups: Mapping[Any, Mapping[str, Any]] | Sequence[tuple[GroupKey, Mapping[str, Any]]] | None


def named(scope: hyperparams.Scope) -> dict[str, Any]:
    """Return the defaults of the common options that have `scope`, by their names in the classes."""
    options = [option.for_classes() for option in hyperparams.offered(scope)]
    return {option.name: option.default for option in options}


COMMON_DEFAULTS = named(hyperparams.CLASS) | {"groups": None}
FIXED = tuple(named(hyperparams.FIXED))
OF_THE_WHOLE = tuple(named(hyperparams.WHOLE))


def group_options(algorithm: Algorithm) -> list[str]:
    return [*algorithm.defaults, *named(hyperparams.GROUP)]


class Current:
    """An option that is read at each step, from wherever its owner keeps it."""

    def __call__(self, step: int) -> Any:
        raise NotImplementedError


class Live(Current):
    """An option given as a one-element array, which its owner may change. It is saved as the number."""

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
    """Return an option's value for the step that follows `steps` applied ones, without validating it."""
    if type(value) is tuple:
        return tuple([member(steps) if callable(member) else member for member in value])
    return value(steps) if callable(value) else value


def needs_steps(value: Any) -> bool:
    """Return whether an option is or contains a schedule, whose value depends on the step count."""
    return (
        any(map(needs_steps, value))
        if type(value) is tuple
        else callable(value) and not isinstance(value, Current)
    )


def _rate(name: str, value: Any) -> float:
    if isinstance(value, list | dict | Iterator):
        raise TypeError(f"{name} must be a number or a schedule; parameters are passed to `step`, not here")
    return float(checks.non_negative(name, value))


def _kept_live(given: Any, checked: Any) -> Any:
    """Return `checked`, with each number that came from a one-element array replaced by a `Live` of it."""
    if type(checked) is tuple and hasattr(given, "__getitem__"):
        return tuple(
            [
                member
                if type(member) is tuple
                else _kept_live(given[k : k + 1] if hasattr(given, "ndim") else given[k], member)
                for k, member in enumerate(checked)
            ]
        )
    is_mutable = (
        type(checked) is float and checks.is_array_of_one(given) and not isinstance(given, np.generic)
    )
    return Live(given) if is_mutable else checked


def unwrapped(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(unwrapped, value))
    return value.array if isinstance(value, Live) else value


def shown(value: Any) -> Any:
    """Return an option with the user's own arrays in place of their wrappers."""
    if type(value) is tuple:
        return tuple(map(shown, value))
    return value.for_user() if isinstance(value, PerElement) else value


def _loss_scale(name: str, value: Any) -> float | DynamicScale | None:
    if value is None or isinstance(value, DynamicScale):
        return value
    if not isinstance(value, str):
        return float(hyperparams.BY_NAME[name].check(name, value))
    if value.lower() != "dynamic":
        raise ValueError(f'loss_scale must be a number, "dynamic" or a DynamicScale, not {value!r}')
    return DynamicScale()


class Checks(dict[str, Callable[[Any], Any]]):
    """A mapping from each option's name to the function that validates a plain, unscheduled value."""

    def __init__(self, algorithm: Algorithm | None) -> None:
        """Collect the checks of the common options, and those of the algorithm if there is one."""
        of_algorithm = algorithm.checks if algorithm else {}
        common = [option.for_classes() for option in hyperparams.TABLE]
        by_name: dict[str, Any] = {option.name: option.check for option in common} | of_algorithm
        super().__init__({name: partial(check.__call__, name) for name, check in by_name.items()})
        self.update(lr=partial(_rate, "lr"), loss_scale=partial(_loss_scale, "loss_scale"))
        self.numbers = {*named(hyperparams.SCHEDULE)}  # the options that may be schedules
        self.numbers |= {
            name for name, check in of_algorithm.items() if check.ranges and check is not checks.flag
        }
        # These values replace the schedules in a tuple while its other members are validated.
        self._stand_ins: dict[str, Any] = {
            name: (None, None) for name, check in by_name.items() if check is checks.interval
        } | (algorithm.defaults if algorithm else {})

    def given(self, name: str, value: Any) -> Any:
        """Validate an option and return it as it is stored: plain numbers, schedules and `Live` arrays."""
        if type(value) is float:
            return self[name](value)
        if callable(value := unwrapped(value)) and name in self.numbers:
            return value
        stand_in = self._stand_ins.get(name)
        if not (
            type(stand_in) is tuple and checks.is_sequence(value) and limits.length(value) == len(stand_in)
        ):
            return _kept_live(value, self[name](value))
        members = self[name](
            [other if callable(member) else member for member, other in zip(value, stand_in, strict=True)]
        )
        return tuple(
            [
                member if callable(member) else plain
                for member, plain in zip(value, _kept_live(value, members), strict=True)
            ]
        )

    def at(self, name: str, value: Any, steps: int) -> Any:
        """Return an option's validated value for the step that follows `steps` applied ones."""
        if callable(value):
            current = value(steps)
        elif type(value) is tuple and varies(value):
            current = value_at(value, steps)
        else:
            return value
        try:
            return checks.positive(name, current) if name == "loss_scale" else self[name](current)
        except (TypeError, ValueError) as error:
            if not needs_steps(value):
                raise
            raise type(error)(
                f"the {name} that the schedule gave for step {steps}{str(error).removeprefix(name)}"
            ) from None


def refuse_unknown(given: Collection[str], known: Collection[str], owner: str) -> None:
    for name in given:
        if name not in known:
            if name == "lr_scale":
                raise TypeError(
                    f"{owner} has no option 'lr_scale'; under torch, timm's schedulers own that key"
                )
            # Keras's clipnorm acts on each tensor alone.
            close = difflib.get_close_matches(
                "clip_tensor_norm" if name == "clipnorm" else str(name), known, 1
            )
            hint = f"did you mean {close[0]!r}?" if close else f"its options are {', '.join(known)}"
            raise TypeError(f"{owner} has no option {name!r}; {hint}")


# Other libraries' names for our options, which people assign to an optimizer and expect to take effect.
_MISNOMERS = {
    "lr": "learningrate learningrateinit stepsize eta alpha",
    "betas": "beta beta1 beta2 b1 b2 momentum",
    "momentum": "mu beta beta1",
    "alpha": "rho decay beta2 smoothing",
    "rho": "decay alpha",
    "eps": "epsilon",
    "weight_decay": "wd decay l2 weightdecayrate",
    "clip_norm": "globalclipnorm maxnorm maxgradnorm gradclip clip gradientclipval",
    "clip_value": "clipgradient",
    "nesterov": "usenesterov nesterovsmomentum",
    "groups": "paramgroups lrscale",
    "loss_scale": "lossscalefactor gradscale scale",
    "initial_accumulator_value": "initialaccumulator",
}


def meant_option(name: str, options: Collection[str]) -> str | None:
    """Return the option most likely meant by someone who sets the attribute `name`, or None."""
    if name.startswith("_"):
        return None
    bare = re.sub(r"[^a-z0-9]", "", name.lower())
    spelt_alike = [option for option in options if option.replace("_", "") == bare]
    return next(
        iter(spelt_alike + [option for option in options if bare in _MISNOMERS.get(option, "").split()]), None
    )
