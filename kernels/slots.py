"""The kinds of state array that an algorithm can declare."""

from dataclasses import dataclass

from .formats.dtypes import RESIDUAL


@dataclass(frozen=True, kw_only=True)
class Slot:
    """What is special about one state array of your own algorithm. It is passed to `kernels.algorithm`.

    Args:
        when: The option that must be true or non-zero for the slot to exist. Without the slot, the rule
            reads 0 and what it returns for the slot is dropped, so no memory moves.
        initial: The name of the option that holds the starting value, which is otherwise 0; or `"param"`,
            for a copy of the parameter.
        squared: The slot holds squared gradients, so it is never negative and needs a wide range.
        wide: The slot stays in the type of the arithmetic, whatever `state_dtype` is.

    Example:
        >>> from fusestep import kernels
        >>> slots = {"exp_avg_sq": kernels.Slot(squared=True), "velocity": kernels.Slot(when="momentum")}
    """

    when: str | None = None
    initial: str | None = None
    squared: bool = False
    wide: bool = False

    @property
    def is_signed(self) -> bool:
        return not self.squared and not isinstance(self, Magnitude)


class Magnitude(Slot):
    """A slot that holds a non-negative divisor that is not a square, such as Adamax's `exp_inf`."""


class Subtracted(Slot):
    """A slot whose square is subtracted from another slot to give a divisor, as in centered RMSprop."""


class Sensitive(Slot):
    """A slot whose rounding errors can make steps much longer.

    Its algorithm keeps bfloat16 state in place of quantized state, and it is never raised to a floor.
    """


class Maximum(Slot):
    """An optional running maximum. If absent it reads NaN, so comparisons with it compile to nothing."""


class Average(Slot):
    """A slot that holds a running average of the weights, which is used for evaluation.

    The rule returns a gain for it instead of a value: the fraction by which it moves towards the new weight.
    """


class Anchor(Slot):
    """A slot that gives the evaluation weights, `param + pull * (slot - param)`, with a carried `pull`.

    Bounds apply to it too. The coefficient `reach` says how far the weight moves when they move it by 1.
    """


class Unfactored(Slot):
    """The unfactored second moment of a tensor that has fewer than two axes. If absent it reads NaN."""


@dataclass(frozen=True, kw_only=True)
class FactoredMoment(Slot):
    """A second moment that is averaged along `axis`, where its size is 1. Only the MEANS pass writes it."""

    axis: int


class Exact(Slot):
    """A slot that stores subnormal and infinite values unchanged."""


class Tally(Exact):
    """A slot that is the only result of its algorithm, which leaves the parameter unchanged."""


@dataclass(frozen=True, kw_only=True)
class CommonSlot(Slot):
    """A slot that a common option adds to any algorithm. `when` names that option."""

    dtype: str | None = None  # It has this dtype, whatever the parameter's.
    # If true, it starts again when it has ceased to fit its parameter. Otherwise the step is refused, unless
    # the slot has yet to be used.
    is_disposable: bool = False


EMA_SLOT = "ema"
RESIDUAL_SLOT = "residual"
SUM_SLOT = "grad_sum"
COMMON_SLOTS = {
    # It outlasts its option, in case that is turned on again.
    EMA_SLOT: CommonSlot(when="ema", initial="param", wide=True),
    # Only a 16-bit weight under `rounding="compensated"` has it.
    RESIDUAL_SLOT: CommonSlot(when="rounding", dtype=RESIDUAL, is_disposable=True),
    # It is kept beside the other slots, since deleting those must not drop gradients.
    SUM_SLOT: CommonSlot(when="accumulate", wide=True),
}
