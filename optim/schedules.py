"""Learning rates as functions of the number of applied steps, counted from 0.

They are plain data, so they are saved with the optimizer. With `warmup`, the rate first rises in a line
from 0 over that many steps; the decay starts after it, and the warm-up counts towards `steps`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..kernels.interface import options as _options

__all__ = ["constant", "cosine", "exponential", "linear", "one_cycle", "staircase"]


def _half_cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(fraction, 1.0))) / 2


def _one_cycle(n: int, lr: float, steps: int) -> float:
    peak, first = 0.3 * steps - 1, lr / 25
    if n < peak:
        return _half_cosine(first, lr, n / peak)
    return _half_cosine(lr, first / 1e4, (n - peak) / (steps - 1 - peak))


# Each takes the steps since the warm-up, and `steps` less the warm-up.
_CURVES: dict[str, Callable[..., float]] = {
    "constant": lambda n, lr: lr,
    "linear": lambda n, lr, steps, end: lr + (end - lr) * n / steps if n < steps else end,
    "cosine": lambda n, lr, steps, end: _half_cosine(lr, end, n / steps) if n < steps else end,
    "exponential": lambda n, lr, rate, every: lr * rate ** (n / every),
    "staircase": lambda n, lr, rate, every: lr * rate ** (n // every),
    "one_cycle": _one_cycle,
}


@dataclass(frozen=True, repr=False)
class Schedule:
    curve: str
    arguments: tuple[tuple[str, Any], ...]

    def __call__(self, step: int) -> float:
        arguments = dict(self.arguments)
        warmup = arguments.pop("warmup", 0)
        if step < warmup:
            return float(arguments["lr"] * step / warmup)
        if "steps" in arguments:
            arguments["steps"] -= warmup
        try:
            return _CURVES[self.curve](step - warmup, **arguments)
        except OverflowError:
            raise ValueError(f"the lr of {self!r} overflows at step {step}") from None

    def __repr__(self) -> str:
        return f"{self.curve}({', '.join(f'{name}={value}' for name, value in self.arguments)})"


_Schedule = Schedule  # The name that pickles may have for it.


def _schedule(curve: str, **given: Any) -> Schedule:
    least = {"steps": 1, "every": 1, "warmup": 0}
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
    return Schedule(curve, tuple(checked.items()))


def constant(lr: float, warmup: int = 0) -> Callable[[int], float]:
    """Always `lr`."""
    return _schedule("constant", lr=lr, warmup=warmup)


def linear(lr: float, steps: int, end: float = 0.0, warmup: int = 0) -> Callable[[int], float]:
    """A line from `lr` to `end`, which it reaches at `steps` and then keeps."""
    return _schedule("linear", lr=lr, steps=steps, end=end, warmup=warmup)


def cosine(lr: float, steps: int, end: float = 0.0, warmup: int = 0) -> Callable[[int], float]:
    """Half a cosine from `lr` to `end`, which it reaches at `steps` and then keeps."""
    return _schedule("cosine", lr=lr, steps=steps, end=end, warmup=warmup)


def exponential(lr: float, rate: float, every: int, warmup: int = 0) -> Callable[[int], float]:
    """`lr * rate ** (n / every)`."""
    return _schedule("exponential", lr=lr, rate=rate, every=every, warmup=warmup)


def staircase(lr: float, rate: float, every: int, warmup: int = 0) -> Callable[[int], float]:
    """`lr * rate ** (n // every)`."""
    return _schedule("staircase", lr=lr, rate=rate, every=every, warmup=warmup)


def one_cycle(lr: float, steps: int) -> Callable[[int], float]:
    """Up from `lr / 25` over 30% of `steps`, then down to `lr / 250,000`: torch's OneCycleLR rates."""
    return _schedule("one_cycle", lr=lr, steps=steps)
