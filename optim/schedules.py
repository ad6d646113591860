"""Learning rates, or any other numeric option, as functions of the number of applied steps, counted from 0.

They are plain data, so they are saved with the optimizer. With `warmup`, the rate first rises linearly
from 0 over that many steps; the decay starts after it, and the warm-up counts towards `steps`.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ..kernels.interface import checks as _options, limits as _limits

__all__ = [
    "constant",
    "cosine",
    "exponential",
    "inverse_sqrt",
    "join",
    "linear",
    "one_cycle",
    "staircase",
    "wsd",
]
# Joins that are nested more deeply are laid out flat, since copying takes 13 of Python's frames a level.
_DEEPEST_JOIN = 32


def _half_cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(fraction, 1.0))) / 2


def _one_cycle(n: int, lr: float, steps: int) -> float:
    peak = 0.3 * steps - 1
    first = lr / 25
    if n < peak:
        return _half_cosine(first, lr, n / peak)
    return _half_cosine(lr, first / 1e4, (n - peak) / (steps - 1 - peak))


def _wsd(n: int, lr: float, steps: int, decay: int, end: float) -> float:
    return end if n >= steps else lr if n <= steps - decay else end + (lr - end) * (steps - n) / decay


def _join(n: int, schedules: tuple[Any, ...], boundaries: tuple[int, ...]) -> Any:
    phase = bisect.bisect_right(boundaries, n)
    return schedules[phase](n - (0, *boundaries)[phase]) if callable(schedules[phase]) else schedules[phase]


# In each curve, `n` counts from the end of the warm-up, and `steps` excludes the warm-up.
_CURVES: dict[str, Callable[..., float]] = {
    "constant": lambda n, lr: lr,
    "linear": lambda n, lr, steps, end: lr + (end - lr) * n / steps if n < steps else end,
    "cosine": lambda n, lr, steps, end: _half_cosine(lr, end, n / steps) if n < steps else end,
    "exponential": lambda n, lr, rate, every: lr * rate ** (n / every),
    "staircase": lambda n, lr, rate, every: lr * rate ** (n // every),
    "one_cycle": _one_cycle,
    "wsd": _wsd,
    "inverse_sqrt": lambda n, lr, warmup: lr * math.sqrt(warmup / (warmup + n)),
    "join": _join,
}


@dataclass(frozen=True, repr=False)
class Schedule:
    curve: str
    arguments: tuple[tuple[str, Any], ...]

    @functools.cached_property
    def _prepared(self) -> tuple[int, tuple[Any, ...]]:
        """Return the length of the warm-up, and the curve's arguments."""
        arguments = dict(self.arguments)
        warmup = arguments["warmup"] if self.curve == "inverse_sqrt" else arguments.pop("warmup", 0)
        if "steps" in arguments:
            arguments["steps"] -= warmup
        return warmup, tuple(arguments.values())

    def __call__(self, step: int) -> float:
        warmup, arguments = self._prepared
        if step < warmup:
            return float(arguments[0] * step / warmup)
        try:
            return _CURVES[self.curve](step - warmup, *arguments)
        except OverflowError:
            raise ValueError(f"the lr of {self!r} overflows at step {step}") from None

    def __repr__(self) -> str:
        return f"{self.curve}({', '.join(f'{name}={value}' for name, value in self.arguments)})"


def _schedule(curve: str, **given: Any) -> Schedule:
    least = {"steps": 1, "every": 1, "warmup": int(curve == "inverse_sqrt"), "decay": 0}
    checked = {
        name: _options.count(name, value, least[name])
        if name in least
        else _options.non_negative(name, value)
        for name, value in given.items()
    }
    if checked.get("warmup", 0) > checked.get("steps", math.inf):
        raise ValueError(
            f"warmup ({given['warmup']}) counts within steps ({given['steps']}), so cannot exceed it"
        )
    if checked.get("warmup", 0) + checked.get("decay", 0) > checked.get("steps", math.inf):
        raise ValueError(
            f"warmup ({given['warmup']}) and decay ({given['decay']}) count within steps ({given['steps']}), "
            "so together cannot exceed it"
        )
    return Schedule(curve, tuple(checked.items()))


def constant(lr: float, warmup: int = 0) -> Callable[[int], float]:
    """Return a schedule that stays at `lr`.

    Args:
        lr: The peak value.
        warmup: The number of steps over which the value first rises from 0.

    Example:
        >>> from fusestep.optim import schedules
        >>> list(map(schedules.constant(0.5, warmup=2), (0, 1, 9)))
        [0.0, 0.25, 0.5]
    """
    return _schedule("constant", lr=lr, warmup=warmup)


def linear(lr: float, steps: int, end: float = 0.0, warmup: int = 0) -> Callable[[int], float]:
    """Return a schedule that goes linearly from `lr` to `end`, which it reaches at `steps` and keeps.

    Args:
        lr: The peak value.
        steps: The length of the whole schedule, with its warm-up.
        end: The last value, which is kept after `steps`.
        warmup: The number of steps over which the value first rises from 0.

    Example:
        >>> from fusestep.optim import schedules
        >>> list(map(schedules.linear(1.0, steps=4), (0, 1, 9)))
        [1.0, 0.75, 0.0]
    """
    return _schedule("linear", lr=lr, steps=steps, end=end, warmup=warmup)


def cosine(lr: float, steps: int, end: float = 0.0, warmup: int = 0) -> Callable[[int], float]:
    """Return a half-cosine schedule from `lr` to `end`, which it reaches at `steps` and keeps.

    Args:
        lr: The peak value.
        steps: The length of the whole schedule, with its warm-up.
        end: The last value, which is kept after `steps`.
        warmup: The number of steps over which the value first rises from 0.

    Example:
        >>> from fusestep.optim import schedules
        >>> list(map(schedules.cosine(1.0, steps=4), (0, 2, 4)))
        [1.0, 0.5, 0.0]
    """
    return _schedule("cosine", lr=lr, steps=steps, end=end, warmup=warmup)


def exponential(lr: float, rate: float, every: int, warmup: int = 0) -> Callable[[int], float]:
    """Return the schedule `lr * rate ** (n / every)`, where `n` counts the steps after the warm-up.

    Args:
        lr: The peak value.
        rate: The factor by which the value falls in `every` steps.
        every: The number of steps in which it falls by `rate`.
        warmup: The number of steps over which the value first rises from 0.

    Example:
        >>> from fusestep.optim import schedules
        >>> list(map(schedules.exponential(1.0, rate=0.25, every=2), (0, 1, 2)))
        [1.0, 0.5, 0.25]
    """
    return _schedule("exponential", lr=lr, rate=rate, every=every, warmup=warmup)


def staircase(lr: float, rate: float, every: int, warmup: int = 0) -> Callable[[int], float]:
    """Return the schedule `lr * rate ** (n // every)`, where `n` counts the steps after the warm-up.

    Args:
        lr: The peak value.
        rate: The factor by which the value falls in `every` steps.
        every: The number of steps in which it falls by `rate`.
        warmup: The number of steps over which the value first rises from 0.

    Example:
        >>> from fusestep.optim import schedules
        >>> list(map(schedules.staircase(1.0, rate=0.25, every=2), (0, 1, 2)))
        [1.0, 1.0, 0.25]
    """
    return _schedule("staircase", lr=lr, rate=rate, every=every, warmup=warmup)


def one_cycle(lr: float, steps: int) -> Callable[[int], float]:
    """Return a schedule with the rates of torch's OneCycleLR.

    It rises from `lr / 25` to `lr` over 30% of `steps`, and then falls to `lr / 250,000`.

    Args:
        lr: The peak value.
        steps: The length of the whole schedule, with its warm-up.

    Example:
        >>> from fusestep.optim import schedules
        >>> list(map(schedules.one_cycle(1.0, steps=10), (2, 9)))
        [1.0, 4e-06]
    """
    return _schedule("one_cycle", lr=lr, steps=steps)


def wsd(lr: float, steps: int, decay: int, warmup: int = 0, end: float = 0.0) -> Callable[[int], float]:
    """Return a warm-up, stable, decay schedule.

    It holds `lr` after the warm-up, goes linearly to `end` over the last `decay` of `steps`, and stays there.

    Args:
        lr: The peak value.
        steps: The length of the whole schedule, with its warm-up.
        decay: The number of steps, at the end, over which it falls.
        warmup: The number of steps over which the value first rises from 0.
        end: The last value, which is kept after `steps`.

    Example:
        >>> from fusestep.optim import schedules
        >>> list(map(schedules.wsd(1.0, steps=10, decay=2, warmup=2), (1, 5, 9)))
        [0.5, 1.0, 0.5]
    """
    return _schedule("wsd", lr=lr, steps=steps, decay=decay, end=end, warmup=warmup)


def inverse_sqrt(lr: float, warmup: int) -> Callable[[int], float]:
    """Return a schedule that is `lr * sqrt(warmup / step)` after the warm-up.

    Args:
        lr: The peak value.
        warmup: The number of steps over which the value first rises from 0.

    Example:
        >>> from fusestep.optim import schedules
        >>> list(map(schedules.inverse_sqrt(1.0, warmup=4), (2, 4, 16)))
        [0.5, 1.0, 0.5]
    """
    return _schedule("inverse_sqrt", lr=lr, warmup=warmup)


def join(
    schedules: Iterable[float | Callable[[int], float]], boundaries: Iterable[int]
) -> Callable[[int], float]:
    """Return a schedule that runs several schedules or constants in sequence.

    Args:
        schedules: The schedules or constants.
        boundaries: The step at which each after the first starts. It counts from 0 there.

    Example:
        >>> from fusestep.optim import schedules
        >>> list(map(schedules.join([1.0, 0.1], boundaries=[5]), (4, 5)))
        [1.0, 0.1]
    """
    for name, given in (("schedules", schedules), ("boundaries", boundaries)):
        if not isinstance(given, Iterable):
            raise TypeError(f"{name} must be a list, not {given!r}")
    phases = tuple(
        phase if callable(phase) else _options.finite("each of schedules", phase)
        for phase in _limits.listed("schedules", schedules)
    )
    boundaries = _limits.listed("boundaries", boundaries)
    starts = tuple(_options.count("each of boundaries", boundary) for boundary in boundaries)
    if len(phases) != len(starts) + 1:
        raise ValueError(f"{len(phases)} schedules need one fewer boundaries, not {len(starts)}")
    if any(later < earlier for earlier, later in itertools.pairwise(starts)):
        raise ValueError(f"boundaries must be in rising order, not {list(starts)}")
    joined = Schedule("join", (("schedules", phases), ("boundaries", starts)))
    _limits.check_nest("the join of schedules", joined, _is_schedule, _phases_of, _DEEPEST_JOIN + 2)
    if _depth_of(joined) <= _DEEPEST_JOIN:
        return joined
    flat_phases, flat_starts = zip(*_laid_out(joined, 0, math.inf), strict=True)
    return Schedule("join", (("schedules", flat_phases), ("boundaries", flat_starts[1:])))


def _depth_of(phase: Any) -> int:
    return 1 + max(map(_depth_of, _phases_of(phase)), default=-1) if _is_schedule(phase) else 0


def _laid_out(phase: Any, start: int, end: float) -> list[tuple[Any, int]]:
    """Return the phases inside nested joins that run between these steps, each with its first step."""
    if not (_is_schedule(phase) and _phases_of(phase)):
        return [(phase, start)]
    starts = [start + boundary for boundary in (0, *dict(phase.arguments)["boundaries"])]
    spans = zip(_phases_of(phase), starts, [*starts[1:], end], strict=True)
    return [
        found
        for inner, first, last in spans
        if first < end
        for found in _laid_out(inner, first, min(last, end))
    ]


def _is_schedule(phase: Any) -> bool:
    return isinstance(phase, Schedule)


def _phases_of(schedule: Schedule) -> tuple[Any, ...]:
    phases: tuple[Any, ...] = dict(schedule.arguments).get("schedules", ())
    return phases
