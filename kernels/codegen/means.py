"""Means along one axis, for factored state: each element's term, and how the mean is stored."""

from typing import Any

from llvmlite import ir
from numba import types

from ..common.work import MEAN_OPERANDS
from ..compiler.intrinsics import (
    F64,
    I64,
    Builder,
    Compiled,
    Context,
    Value,
    emit_call,
    emits,
    on_gpu,
    pointer,
)
from ..formats.dtypes import ITEMSIZE, RESIDUAL, compute_type
from ..formats.floats import LARGEST, STORAGE, Formats
from .element import Update
from .variant import Variant

ADDRESSES = types.UniTuple(types.int64, MEAN_OPERANDS)
_PARAM, _SOURCE, _RESIDUAL, _TARGET = range(MEAN_OPERANDS)


class Means:
    """The intrinsics that a loop over one kind of mean calls.

    The mean of the gradient's squares is folded into a factored moment. With `of_rows`, the mean is of the
    row moment instead, and gives the derived value.
    """

    def __init__(self, variant: Variant, of_rows: bool, swapped: tuple[bool, ...]) -> None:
        self._variant = variant
        self._of_rows = of_rows
        self._swapped = swapped
        self._update = Update(variant)
        real = compute_type(variant.param)
        self._dtypes = (variant.param, real if of_rows else variant.grad, RESIDUAL, real)
        self.read_constants = self._update.constants_reader()
        self.constants_type = self._update.constants_type

    def _place(self, b: Builder, addresses: Value, operand: int, index: Value) -> tuple[Value, int]:
        dtype = self._dtypes[operand]
        base = pointer(b, b.extract_value(addresses, operand), STORAGE[dtype])
        return b.gep(base, [index], inbounds=True), ITEMSIZE[dtype] if on_gpu(b) else 1

    def _in_order(self, b: Builder, value: Value, operand: int) -> Value:
        """Swap the bytes of `value` if the operand is stored in the other byte order."""
        if not self._swapped[operand]:
            return value
        return b.bitcast(
            b.bswap(b.bitcast(value, ir.IntType(8 * ITEMSIZE[self._dtypes[operand]]))), value.type
        )

    def _load(self, b: Builder, addresses: Value, operand: int, index: Value) -> Value:
        place, alignment = self._place(b, addresses, operand, index)
        return self._in_order(b, b.load(place, align=alignment), operand)

    def term(self, context: Context, b: Builder, addresses: Value, index: Value, fixed: Value) -> Value:
        """Return, in float64, the term of the element that is `index` elements past `addresses`."""
        formats = Formats(context, b)
        variant = self._variant
        source = self._load(b, addresses, _SOURCE, index)
        if self._of_rows:
            return formats.convert(source, F64)
        param = STORAGE[self._dtypes[_TARGET]](0)  # Only L2 decay reads the weight.
        if variant.flags.l2:
            residual = self._load(b, addresses, _RESIDUAL, index) if variant.compensated else None
            param = self._update.weight(formats, self._load(b, addresses, _PARAM, index), residual)
        grad = formats.convert(self._update.gradient(context, b, source, param, fixed), F64)
        return b.fmul(grad, grad)

    def term_reader(self) -> Compiled:
        return emits(types.float64, ADDRESSES, types.int64, self._update.constants_type)(self.term)

    def storer(self) -> Compiled:
        """Return `store(addresses, mean, constants)`, which writes the result of `fold` or `derive`."""
        algorithm = self._variant.algorithm
        real = getattr(types, self._dtypes[_TARGET])

        @emits(types.void, ADDRESSES, types.float64, self._update.constants_type)
        def store(context: Context, b: Builder, addresses: Value, mean: Value, fixed: Value) -> None:
            formats = Formats(context, b)
            (coefficients_type, rule_coefficients) = self._update.own_coefficients(context, b, fixed)
            # Limit a finite mean, because a finite gradient must never make the state overflow.
            is_finite = b.fcmp_ordered("<", mean, F64(float("inf")))
            mean = b.select(is_finite, formats.limit(mean, F64(LARGEST[str(real)] / 2)), mean)
            given: list[Any] = [formats.convert(mean, context.get_value_type(real))]
            if not self._of_rows:
                given.insert(0, self._load(b, addresses, _TARGET, I64(0)))
            function = algorithm.function_of("derive" if self._of_rows else "fold").compilable
            _, value = emit_call(
                context, b, function, (*[real] * len(given), coefficients_type), (*given, rule_coefficients)
            )
            place, alignment = self._place(b, addresses, _TARGET, I64(0))
            b.store(self._in_order(b, value, _TARGET), place, align=alignment)

        return store


@emits(ADDRESSES, ADDRESSES, ADDRESSES, types.int64)
def advance(context: Context, b: Builder, addresses: Value, steps: Value, count: Value) -> Value:
    """Return the addresses, each advanced by `count` times its own step."""
    moved = [
        b.add(b.extract_value(addresses, k), b.mul(count, b.extract_value(steps, k)))
        for k in range(MEAN_OPERANDS)
    ]
    return context.make_tuple(b, ADDRESSES, moved)
