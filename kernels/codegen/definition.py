"""What an algorithm is: options, state slots, coefficients and a rule."""

import collections
import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from ..common.lazy import lazy
from .snapshot import Snapshot

Options = Any  # a named tuple of one algorithm's options
State = tuple[float, ...]
REQUIRED = object()  # the default of an option that has none


class Progress(NamedTuple):
    """Where a tensor stands in training. Counts include the step being taken, so they start at 1."""

    step: float  # steps in which this tensor had a gradient
    optimizer_step: float
    in_float64: bool  # whether the rule will compute in float64
    # The coefficients that the algorithm `carries`, from the tensor's last step. NaN where nobody kept them.
    carried: tuple[float, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Slot:
    """What is special about one state array.

    when: the option that must be true or non-zero for the slot to exist. Without the slot, the rule
        reads 0 and what it returns for the slot is dropped, so no memory moves.
    initial: the name of a class option that holds the starting value, which is otherwise 0.
    squared: the slot holds squared gradients, whose range float16 lacks. It is never negative.
    """

    when: str | None = None
    initial: str | None = None
    squared: bool = False


class Maximum(Slot):
    """An optional running maximum. Absent, it reads NaN, so that comparing with it compiles to nothing."""


class Exact(Slot):
    """Keeps subnormal and infinite values as they come."""


class Tally(Exact):
    """A sum of gradients. An algorithm that has one leaves the parameter alone."""


# An algorithm that has an option or a slot under one of a feature's names keeps it, and lacks the feature.
_FEATURES = {"ema": ("ema", "ema_decay"), "bounds": ("bounds",), "accumulate": ("accumulate", "grad_sum")}


class Algorithm:
    """One algorithm, in the form that plans and optimizers use. `kernels.algorithm` makes these."""

    def __init__(
        self,
        name: str,
        defaults: Mapping[str, Any],
        slots: Mapping[str, Slot],
        coefficients: Callable[..., Any],
        rule: Callable[..., Any],
        check: Callable[[Options], None] | None,
        is_signed: bool = False,
        carries: tuple[str, ...] = (),
    ) -> None:
        """`is_signed`: its options may be negative, apart from `lr` and `betas`."""
        self.name, self.slots, self.check, self.is_signed = name, dict(slots), check, is_signed
        self.carries, self.first_progress = carries, Progress(1.0, 1.0, True, (math.nan,) * len(carries))
        self.defaults = {"lr": defaults["lr"], **defaults}  # Tables keep the learning rate first.
        for slot in slots.values():
            if slot.when:
                self.defaults.setdefault(slot.when, False)
            if slot.initial:
                self.defaults.setdefault(slot.initial, 0.0)
        taken = {*self.defaults, *slots}
        self.features = frozenset(name for name, words in _FEATURES.items() if taken.isdisjoint(words))
        self.options_type: Any = collections.namedtuple("Options", list(self.defaults))  # type: ignore[misc]
        self._coefficients, self._rule = coefficients, rule

    # Taken at first use, by when any helper further down the user's file exists.
    @lazy
    def coefficients(self) -> Snapshot:
        return self._snapshot(self._coefficients)

    @lazy
    def rule(self) -> Snapshot:
        return self._snapshot(self._rule)

    def _snapshot(self, function: Callable[..., Any]) -> Snapshot:
        if (snapshot := Snapshot(function)).raises:
            raise TypeError(
                f"{self.name} has a raise or assert in {function.__name__} or a helper, which a kernel "
                "cannot report; refuse options with `check=` instead"
            )
        return snapshot

    @lazy
    def sample_options(self) -> Options:
        """Options of the right kinds, in NumPy scalars so that arithmetic on them cannot raise."""

        def sample(default: Any) -> Any:
            if isinstance(default, tuple):
                return tuple(map(np.float64, default))
            if isinstance(default, bool):
                return default
            return np.float64(1 if default is REQUIRED else default)

        return self.options_type(*map(sample, self.defaults.values()))

    @lazy
    def sample_coefficients(self) -> tuple[float, ...]:
        """Tells how many coefficients there are, and their names, without compiling anything."""
        required = [name for name, default in self.defaults.items() if default is REQUIRED]
        for guess in (1, 0.5, 2):  # An option without a default may be a fraction, or a count.
            chosen = self.sample_options._replace(**dict.fromkeys(required, np.float64(guess)))
            try:
                with np.errstate(all="ignore"):
                    sample = self._coefficients(chosen, self.first_progress)
                break
            except Exception as error:
                failure = error
        else:
            raise TypeError(
                f"the coefficients of {self.name} fail at step 1 with {chosen}: {failure!r}"
            ) from failure
        if not isinstance(sample, tuple) or not sample or any(np.ndim(value) for value in sample):
            raise TypeError(f"the coefficients of {self.name} must be a tuple of numbers, not {sample!r}")
        for name in set(self.carries).difference(getattr(sample, "_fields", ())):
            raise TypeError(f"{self.name} carries {name!r}, so its coefficients need a field of that name")
        return sample

    def range_of(self, option: str) -> tuple[float, float]:
        """The least that a number may be, and what it must stay below."""
        if option == "betas" and isinstance(self.defaults[option], tuple):
            return 0.0, 1.0
        is_signed = self.is_signed and option != "lr" and option in self.defaults
        return -sys.float_info.max if is_signed else 0.0, math.inf

    def slots_for(self, chosen: Options) -> tuple[str, ...]:
        return tuple(name for name, slot in self.slots.items() if not slot.when or getattr(chosen, slot.when))

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn Numba's pages of traceback about a user's function into the few lines that matter."""
        try:
            yield
        except (NumbaError, UnsupportedBytecodeError) as error:
            noise = ("Failed in", "During:", "No implementation", "There are", "- Of which", "raised from")
            lines = dict.fromkeys(line.strip() for line in str(error).splitlines())
            cause = "\n  ".join([line for line in lines if line and not line.startswith(noise)][:10])
            raise TypeError(f"{self.name} cannot be compiled:\n  {cause}") from None
