"""The definition of an algorithm: its options, coefficients and update rule."""

import collections
import contextlib
import dataclasses
import math
import re
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from . import hyperparams
from .common import checks
from .common.stdlib import lazy
from .compiler.snapshot import Snapshot
from .formats.blockwise import FEWEST_ELEMENTS, format_of, slot_dtype
from .formats.dtypes import COMPONENTS, state_type
from .slots import (
    COMMON_SLOTS,
    EMA_SLOT,
    Anchor,
    Average,
    CommonSlot,
    Exact,
    FactoredMoment,
    Sensitive,
    Slot,
    Subtracted,
    Tally,
    Unfactored,
)
from .sums import Factored, Sums, Transformed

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
    sums: tuple[float, ...] = ()
    size: float = 0.0  # of the whole tensor, once the sums are taken
    # With `over_all`, these reduce each carried number over all tensors, even those without a gradient.
    # `totals` is the sum, using this step's values. `peaks` is the maximum before this step, or NaN.
    totals: tuple[float, ...] = ()
    peaks: tuple[float, ...] = ()
    weight_decay: float = 0.0  # the decoupled decay, for a rule that applies it itself (`decays=True`)
    state_eps: float = 0.0  # the machine epsilon of the state, if that is narrower than the arithmetic
    has_decay: bool = False  # whether the tensor gets weight decay of any kind
    caution: float = 0.0  # 1 with `cautious_decay`, for a rule that masks its own decay (`decays="masked"`)


@dataclasses.dataclass(eq=False, repr=False)
class Algorithm:
    """One algorithm, as dispatchers and optimizers use it. `kernels.algorithm` describes most fields."""

    name: str
    defaults: dict[str, Any]
    slots: dict[str, Slot]
    _coefficients: Callable[..., Any]
    _rule: Callable[..., Any]
    check: Callable[[Options], None] | None
    _is_signed: bool  # whether its options may be negative, apart from `lr` and `betas`
    carries: tuple[str, ...]
    sums: Sums | None
    _decay_mode: bool | str
    _own_checks: Mapping[str, checks.Check]  # for the options whose defaults do not tell what they may be
    _required: Collection[str]  # the keywords that its kernel function cannot do without
    needs_step: Callable[[Options], bool] | None
    _renamed: Mapping[str, str] | None
    rates: tuple[str, ...]

    def __post_init__(self) -> None:
        slots = self.slots
        self.decays = bool(self._decay_mode)
        self.masks_decay = self._decay_mode == "masked"
        self.clashes: dict[tuple[str, ...], str] = dict(hyperparams.CLASHES)
        if self.decays and not self.masks_decay:
            error = f"{self.name} applies its own weight decay, and cannot take cautious_decay"
            self.clashes["cautious_decay",] = error
        self.needs_carried = "carried" in self._required
        # These give the new name of each slot and option that has been renamed, by its old name.
        self.renamed_slots = {old: new for old, new in (self._renamed or {}).items() if new in slots}
        self.renamed_options = {old: new for old, new in (self._renamed or {}).items() if new not in slots}
        self.all_slots: dict[str, Slot] = {**COMMON_SLOTS, **slots}
        self.is_sensitive = any(isinstance(slot, Sensitive) for slot in slots.values())
        # A step divides by these, so float16 must not round them down to 0.
        self.floored_slots = frozenset(
            name for name, slot in slots.items() if not slot.is_signed and not isinstance(slot, Sensitive)
        )
        self.derives = isinstance(self.sums, Factored | Transformed)
        one = np.float64(1)
        unknown = (np.float64(math.nan),) * len(self.carries)
        sums = (one,) * (self.sums.count if self.sums else 0)
        overall = unknown if self.sums and self.sums.over_all else ()
        self.first_progress = Progress(1.0, 1.0, True, unknown, sums, one, overall, overall)
        self._functions: dict[str, Snapshot] = {}
        self.defaults = {"lr": self.defaults["lr"], **self.defaults}  # Option rows expect `lr` first.
        for slot in slots.values():
            if slot.when:
                self.defaults.setdefault(slot.when, False)
            if slot.initial and slot.initial != "param":
                self.defaults.setdefault(slot.initial, 0.0)
        self.checks = {name: self._check_for(name, default) for name, default in self.defaults.items()}
        # These two kinds of slot mark the rules in algorithms/bookkeeping.py, which are not optimizers.
        self.is_exact = any(isinstance(slot, Exact) for slot in slots.values())
        self.keeps_param = any(isinstance(slot, Tally) for slot in slots.values())
        # Even multiplying by 1 can change some bits.
        self.scales_gradient = self.keeps_param or not self.is_exact
        self.options_type: Any = collections.namedtuple("Options", list(self.defaults))  # type: ignore[misc]

    # Snapshots are taken at first use, so that helpers defined further down the user's file exist by then.
    @lazy
    def coefficients(self) -> Snapshot:
        return self._snapshot(self._coefficients)

    @lazy
    def rule(self) -> Snapshot:
        return self._snapshot(self._rule)

    def function_of(self, name: str) -> Snapshot:
        """Return a snapshot of the function `name` of the algorithm's `Sums`, such as "terms"."""
        if name not in self._functions:
            self._functions[name] = self._snapshot(getattr(self.sums, name))
        return self._functions[name]

    @lazy
    def elementwise(self) -> list[Snapshot]:
        """Return every function that is compiled into a loop over elements."""
        return [
            self.rule,
            *(self.function_of(n) for n in ("terms", "fold", "derive") if hasattr(self.sums, n)),
        ]

    def _snapshot(self, function: Callable[..., Any]) -> Snapshot:
        if (snapshot := Snapshot(function)).raises:
            raise TypeError(
                f"{self.name} has a raise or assert in {function.__name__} or a helper, which a kernel "
                "cannot report; refuse options with `check=` instead"
            )
        return snapshot

    @lazy
    def sample_options(self) -> Options:
        """Return options of the right types, as NumPy scalars so that arithmetic on them cannot raise."""

        def sample(default: Any) -> Any:
            if isinstance(default, tuple):
                return tuple(map(np.float64, default))
            if isinstance(default, bool):
                return default
            return np.float64(1 if default is REQUIRED else default)

        numbers = [self.checks[name].as_numbers(default) for name, default in self.defaults.items()]
        return self.options_type._make(map(sample, numbers))

    def options_from(self, values: Mapping[str, Any]) -> Options:
        """Return the algorithm's own options from checked `values`, as `coefficients` receives them."""
        return self.options_type._make(
            [check.as_numbers(values[name]) for name, check in self.checks.items()]
        )

    @lazy
    def sample_coefficients(self) -> tuple[float, ...]:
        """Return coefficients for step 1, which reveal their number and names without compiling anything."""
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
        if strays := set(self.rates).difference(getattr(sample, "_fields", ())):
            raise TypeError(
                f"{self.name} has the rate {min(strays)!r}, which is no field of its coefficients"
            )
        return sample

    def _check_for(self, option: str, default: Any) -> checks.Check:
        """Infer an option's check from its default. None or infinity is allowed only where the default is."""
        if type(default) is bool:
            return checks.flag
        if option in self._own_checks:
            return self._own_checks[option]
        values = default if isinstance(default, tuple) else (default,)
        has_negative = any(isinstance(value, int | float) and value < 0 for value in values)
        if option == "betas" and isinstance(default, tuple):
            usual = checks.fractions
        elif has_negative or (self._is_signed and option != "lr"):
            usual = checks.finite
        else:
            usual = checks.non_negative
        members = tuple(
            dataclasses.replace(
                usual,
                greatest=math.inf if member == math.inf else usual.greatest,
                if_none=math.nan if member is None else None,
            )
            for member in values
        )
        if isinstance(default, tuple):
            return checks.Numbers(members, f"{len(default)} numbers, such as {default}")
        return members[0]

    def clashes_in(self, values: Mapping[str, Any]) -> dict[tuple[str, ...], str]:
        """Return the error for each set of common options that these values turn on, and that clash."""
        return {
            names: error
            for names, error in self.clashes.items()
            if all(hyperparams.BY_NAME[name].is_on(values) for name in names)
            and not (names == ("cautious_decay",) and self._hands_decay_over)
        }

    @lazy
    def _hands_decay_over(self) -> bool:
        """Return whether cautious decay may replace the rule's, which must then take the same of a weight."""
        if self._decay_mode != "unless cautious":
            return False
        options = self.sample_options._replace(lr=np.float64(0.25))
        sums = tuple(np.float64(7 + 4 * k) for k in range(len(self.first_progress.sums)))
        progress = self.first_progress._replace(step=3.0, optimizer_step=3.0, sums=sums)
        state = (np.float64(0.5),) * (len(self.slots) + self.derives)
        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # Some rules run only compiled.
            rows = [self._coefficients(options, progress._replace(weight_decay=decay)) for decay in (0, 0.5)]
            kept, decayed = (self._rule(np.float64(8), np.float64(1), state, c)[0] for c in rows)
            return math.isclose(kept - decayed, 0.25 * 0.5 * 8)
        return False

    def flags_for(self, values: Mapping[str, Any]) -> hyperparams.Flags:
        """Return the flags that these common options need, or raise if they cannot go together."""
        if clashes := self.clashes_in(values):
            raise ValueError(next(iter(clashes.values())))
        return hyperparams.flags_for(values)

    def checked_carried(self, value: Any, shape: tuple[int, ...], is_needed: bool) -> Any:
        """Check and return a kernel function's `carried=` array, which holds per-tensor scalar state."""
        if value is None and not is_needed:
            return None
        is_array = isinstance(value, np.ndarray) and value.flags.writeable
        if not is_array or (value.dtype, value.shape) != (np.float64, shape):
            raise TypeError(
                f"{self.name} keeps {', '.join(self.carries)} from step to step, so carried= must be a "
                f"float64 array of shape {shape}, from np.zeros, not {reprlib.repr(value)}"
            )
        return value

    def depends_on_count(self, chosen: Options) -> bool:
        """Return whether a tensor's step count changes its update, with these options."""
        return "step" in self._required or bool(self.needs_step and self.needs_step(chosen))

    def slots_for(self, chosen: Options) -> tuple[str, ...]:
        return tuple(name for name, slot in self.slots.items() if not slot.when or getattr(chosen, slot.when))

    def shape_of(self, slot: str, param: tuple[int, ...]) -> tuple[int, ...] | None:
        """Return the slot's shape for a parameter shape, or None if a tensor of that rank lacks the slot."""
        declared = self.slots.get(slot)
        if len(param) < 2:
            return None if isinstance(declared, FactoredMoment) else param
        if isinstance(declared, FactoredMoment):
            return tuple(1 if axis == len(param) + declared.axis else size for axis, size in enumerate(param))
        return None if isinstance(declared, Unfactored) else param

    def is_shared_by_rows(self, slot: str, rank: int) -> bool:
        """Return whether the slot is a mean over the first axis, as Adafactor's columns of a matrix are."""
        return isinstance(declared := self.slots.get(slot), FactoredMoment) and rank + declared.axis == 0

    def dtype_of(self, slot: str, param: str, size: int, wanted: str | None) -> str:
        """Return a new slot's dtype, given the parameter's dtype and size and the `wanted` state dtype."""
        if isinstance(declared := self.all_slots[slot], CommonSlot) and declared.dtype:
            return declared.dtype
        if slot in self.wide_slots or (format_of(wanted) and (size < FEWEST_ELEMENTS or param in COMPONENTS)):
            return state_type(param)
        if format_of(wanted) and self.is_sensitive:
            return "bfloat16"
        return slot_dtype(state_type(param, wanted), self.slots[slot].is_signed)

    def check_quantized(self, slots: Collection[str], state_dtype: str | None) -> None:
        """Raise if `state_dtype` is a quantized format in which one of `slots` would break training."""
        if not (codec := format_of(state_dtype)):
            return
        for name in slots:
            if isinstance(slot := self.slots[name], Subtracted):
                raise ValueError(
                    f"{self.name} cannot learn with {codec.bits}-bit state and {slot.when}: it would divide "
                    "by a difference that is smaller than the rounding"
                )
            if slot.is_signed and not slot.wide and self._ignores_sign(name):
                raise ValueError(
                    f"{self.name} seems to keep squares in {name}, which {codec.bits}-bit state could round "
                    f"down to 0; declare it with slots={{{name!r}: kernels.Slot(squared=True)}}"
                )

    def _ignores_sign(self, slot: str) -> bool:
        """Return whether gradients of 1 and -1 leave the same positive value in the slot."""
        zeros = (np.float64(0),) * (len(self.slots) + self.derives)
        place = [*self.slots].index(slot)
        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # Some rules run only compiled.
            one, other = (
                self._rule(np.float64(0), np.float64(grad), zeros, self.sample_coefficients)[1][place]
                for grad in (1, -1)
            )
            return bool(one == other > 0)
        return False

    @lazy
    def wide_slots(self) -> frozenset[str]:
        """Return the names of the slots that are kept in the compute dtype, common ones included."""
        return frozenset(name for name, slot in self.all_slots.items() if slot.wide)

    @lazy
    def evaluation_slots(self) -> dict[str, bool]:
        """Map each slot that can give evaluation weights, best first, to whether it is an Anchor."""
        of_algorithm = {
            name: isinstance(slot, Anchor)
            for name, slot in self.slots.items()
            if isinstance(slot, Average | Anchor)
        }
        return {EMA_SLOT: False} | of_algorithm

    @lazy
    def slots_by_rank(self) -> frozenset[str]:
        """Return the names of the slots whose presence depends on the tensor's number of axes."""
        return frozenset(
            name for name, slot in self.slots.items() if isinstance(slot, FactoredMoment | Unfactored)
        )

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn Numba's pages of traceback about a user's function into the few lines that matter."""
        try:
            yield
        except (NumbaError, UnsupportedBytecodeError) as error:
            noise = ("Failed in", "TypingError: Failed in", "During:", "There are", "- Of which")
            message = re.sub(r"\x1b\[[0-9;]*m", "", str(error))  # Numba colours it if colorama is installed.
            # Each caller of the function wraps its error once more.
            innermost = message.rpartition("raised a specific error:")[2].partition("raised from")[0]
            lines = dict.fromkeys(line.strip() for line in innermost.splitlines())
            cause = "\n  ".join([line for line in lines if line and not line.startswith(noise)][:10])
            cause = cause.removeprefix("TypingError: ")
            raise TypeError(f"{self.name} cannot be compiled:\n  {cause}") from None
