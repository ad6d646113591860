"""The choices that a loop is compiled for."""

from typing import NamedTuple

from ..common.work import ALWAYS, FIRST_SLOT, IF_MAGNIFIED, NARROW_FACTOR, NEVER, REDUCE, UPDATE
from ..compiler.compiling import Subject
from ..definition import Algorithm
from ..formats.blockwise import format_of, slot_dtype
from ..formats.dtypes import HALVES, MANTISSA_BITS, RESIDUAL, compute_type
from ..hyperparams import Flags
from ..slots import FactoredMoment
from ..sums import Transformed


class Variant(NamedTuple):
    """Everything that an update kernel is specialised on."""

    algorithm: Algorithm
    param: str
    grad: str
    state: str
    slots: tuple[str, ...]
    rounding: str = "nearest"
    flags: Flags = Flags()
    zero_grads: bool = False
    blends: bool = False  # whether a byte for each element, after the operands, says if it may change
    arrays: tuple[tuple[str, str], ...] = ()  # the name and the dtype of each operand that is an option

    @property
    def compensated(self) -> bool:
        return self.rounding == "compensated" and self.param in HALVES

    @property
    def first_array(self) -> int:
        """Return the place of the first option's array among the operands. Any residual is just before it."""
        return FIRST_SLOT + len(self.slots) + self.flags.ema + self.compensated

    @property
    def draws_noise(self) -> bool:
        in_state = self.rounding != "nearest" and bool(self.narrow_slots) and self.state in HALVES
        return in_state or (self.rounding == "stochastic" and self.param in HALVES)

    @property
    def narrow_slots(self) -> tuple[str, ...]:
        """Return the slots that are not `wide`. They are stored in the `state` dtype, even a 64-bit one."""
        return tuple(name for name in self.slots if not self.algorithm.slots[name].wide)

    @property
    def has_derived(self) -> bool:
        has_factored_moments = any(
            isinstance(self.algorithm.slots[name], FactoredMoment) for name in self.slots
        )
        return has_factored_moments or isinstance(self.algorithm.sums, Transformed)

    def dtype_of(self, slot: str) -> str:
        declared = self.algorithm.slots[slot]
        return compute_type(self.param) if declared.wide else slot_dtype(self.state, declared.is_signed)

    @property
    def quantized_operands(self) -> list[int]:
        return [operand for operand, dtype in enumerate(self.dtypes) if format_of(dtype)]

    def written(self, kind: int) -> tuple[bool, ...]:
        """Return, for each operand, whether the pass `kind` (UPDATE or REDUCE) writes it."""
        slots = [not isinstance(self.algorithm.slots[name], FactoredMoment) for name in self.slots]
        by_update = [not self.algorithm.keeps_param, self.zero_grads, *slots]
        if self.flags.ema:
            by_update.append(True)
        if self.compensated:
            by_update.append(not self.algorithm.keeps_param)
        written = [is_written and kind == UPDATE for is_written in by_update] + [False] * len(self.arrays)
        if self.has_derived:
            written.append(kind == REDUCE and isinstance(self.algorithm.sums, Transformed))
        return tuple(written)

    @property
    def squared(self) -> tuple[str, ...]:
        """Return the narrow slots that hold squares of the gradient."""
        return tuple(name for name in self.narrow_slots if self.algorithm.slots[name].squared)

    @property
    def floored(self) -> tuple[str, ...]:
        """Return the slots that are stored as the least number above 0 if they underflow."""
        narrow = self.narrow_slots if self.state == "float16" else ()
        return tuple(name for name in narrow if name in self.algorithm.floored_slots)

    @property
    def state_bits(self) -> int:
        """Return the state's bits of mantissa if it is narrower than the arithmetic, or else 0."""
        if self.state in ("float64", compute_type(self.param)):
            return 0
        codec = format_of(self.state)
        return codec.mantissa_bits if codec else MANTISSA_BITS[self.state]

    @property
    def overflows(self) -> int:
        """Return the bits that say when a finite gradient, or its factor, can leave the compute type."""
        if self.param == "float64":
            return NEVER
        if self.grad == "float64":
            return NEVER if self.flags.clips else ALWAYS
        return NARROW_FACTOR if self.flags.clips else NARROW_FACTOR | IF_MAGNIFIED

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Return the dtype of each operand."""
        real = compute_type(self.param)
        arrays = [(dtype, True) for _, dtype in self.arrays]
        optional = [(real, self.flags.ema), (RESIDUAL, self.compensated), *arrays, (real, self.has_derived)]
        others = [dtype for dtype, is_present in optional if is_present]
        return (self.param, self.grad, *map(self.dtype_of, self.slots), *others)

    @property
    def subject(self) -> Subject:
        dtypes = f"{self.param} weights, {self.grad} gradients and {self.state} state"
        is_cacheable = all(function.cacheable for function in self.algorithm.elementwise)
        return Subject(f"{self.algorithm.name} with {dtypes}", self.identity, is_cacheable)

    @property
    def identity(self) -> tuple[object, ...]:
        """Return a key that is equal for variants that compile to the same code, in any process."""
        algorithm = self.algorithm
        sample = self.algorithm.sample_coefficients
        present = tuple(
            (name in self.slots, slot.squared, slot.wide, bool(slot.when), type(slot).__name__)
            for name, slot in algorithm.slots.items()
        )
        rounding = self.rounding if any(dtype in HALVES for dtype in (self.param, self.state)) else "nearest"
        names = getattr(sample, "_fields", len(sample))
        sums = algorithm.sums and (
            type(algorithm.sums).__name__,
            algorithm.sums.count,
            algorithm.sums.squared,
        )
        return (
            [function.digest for function in algorithm.elementwise],
            sums,
            names,
            self.dtypes,
            present,
            [name in self.floored for name in self.slots],
            algorithm.masks_decay,
            rounding,
            self.flags,
            self.zero_grads,
            self.blends,
            self.arrays,
            algorithm.rates,
        )
