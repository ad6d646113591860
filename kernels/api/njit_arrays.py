"""The arrays of a step inside `@njit`: their checks, and the walk over their elements.

This is IR, and not Python for Numba, because that compiles sooner and lets LLVM simplify it in the caller.
"""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..backends.cpu.loop import run_emitter
from ..codegen.element import Update
from ..codegen.variant import Variant
from ..common.records import WORD
from ..common.work import GRAD, PARAM
from ..compiler.intrinsics import I64, Builder, Compiled, Context, Value, emits, scalar_loop
from ..compiler.routines import embedded
from ..native.strided_overlap import FINE, SHAPES_DIFFER, SHARED, Term, problem_among


class _Axis(NamedTuple):
    size: Value
    strides: list[Value]  # in bytes, for each array


def _on_stack(b: Builder, words: Sequence[Value]) -> Value:
    return b.ptrtoint(cgutils.alloca_once_value(b, cgutils.pack_array(b, words)), I64)


class _Arrays:
    """A tuple of arrays that have the same number of dimensions, with the parameter first."""

    def __init__(self, context: Context, b: Builder, kinds: Sequence[Any], arrays: Value) -> None:
        self._b = b
        self._kinds = kinds
        values = cgutils.unpack_tuple(b, arrays)
        views = [context.make_array(kind)(context, b, one) for kind, one in zip(kinds, values, strict=True)]
        self._starts = [b.ptrtoint(view.data, I64) for view in views]
        self._itemsizes = [I64(kind.dtype.bitwidth // 8) for kind in kinds]
        self._shapes = [cgutils.unpack_tuple(b, view.shape) for view in views]
        self._strides = [cgutils.unpack_tuple(b, view.strides) for view in views]
        self._size = functools.reduce(b.mul, self._shapes[PARAM], I64(1))

    def _differ(self, ones: Sequence[Value], others: Sequence[Value]) -> Value:
        tests = (self._b.icmp_signed("!=", *pair) for pair in zip(ones, others, strict=True))
        return functools.reduce(self._b.or_, tests, cgutils.false_bit)

    def _axes_in_memory_order(self) -> list[_Axis]:
        """Return the parameter's axes from the outermost in, the order in which noise numbers elements."""
        b = self._b
        axes = [*zip(self._shapes[PARAM], *self._strides, strict=True)]
        for end in range(len(axes), 1, -1):
            for place in range(end - 1):
                outer, inner = axes[place : place + 2]
                lengths = (
                    b.select(cgutils.is_neg_int(b, stride), b.neg(stride), stride)
                    for stride in (outer[1 + PARAM], inner[1 + PARAM])
                )
                select = functools.partial(b.select, b.icmp_signed("<", *lengths))
                axes[place] = tuple(map(select, inner, outer))
                axes[place + 1] = tuple(map(select, outer, inner))
        return [_Axis(size, strides) for size, *strides in axes]

    def _merged(self) -> tuple[list[_Axis], Value]:
        """Return the axes to loop over, and the length of the run that is contiguous in every array."""
        b = self._b
        if {kind.layout for kind in self._kinds} in ({"C"}, {"F"}):
            return [], self._size
        axes: list[_Axis] = []
        length = I64(1)
        has_gap = cgutils.false_bit
        for size, strides in reversed(self._axes_in_memory_order()):
            is_apart = self._differ(strides, [b.mul(length, itemsize) for itemsize in self._itemsizes])
            has_gap = b.or_(has_gap, b.and_(is_apart, b.icmp_signed("!=", size, I64(1))))
            length = b.select(has_gap, length, b.mul(length, size))
            axes.insert(0, _Axis(b.select(has_gap, size, I64(1)), strides))
        return axes, length

    @contextlib.contextmanager
    def runs(self) -> Iterator[tuple[list[Value], Value, Value]]:
        """Emit a loop over the contiguous runs. Yield each one's addresses, first position and length."""
        b = self._b
        axes, length = self._merged()
        addresses = self._starts
        number = I64(0)
        with contextlib.ExitStack() as loops:
            for size, strides in axes:
                index = loops.enter_context(scalar_loop(b, size))
                addresses = [b.add(at, b.mul(index, by)) for at, by in zip(addresses, strides, strict=True)]
                number = b.add(b.mul(number, size), index)
            yield addresses, b.mul(number, length), length

    def _problem_if_contiguous(self) -> Value:
        b = self._b
        spans = [
            (start, b.add(start, b.mul(self._size, itemsize)))
            for start, itemsize in zip(self._starts, self._itemsizes, strict=True)
        ]
        overlaps = [
            b.and_(b.icmp_signed("<", start, other_end), b.icmp_signed("<", other_start, end))
            for (start, end), (other_start, other_end) in itertools.combinations(spans, 2)
        ]
        return b.select(functools.reduce(b.or_, overlaps), I64(SHARED), I64(FINE))

    def _problem_if_strided(self, zeroes: bool) -> Value:
        b = self._b
        shape = self._shapes[PARAM]
        outlines = []
        for number, strides in enumerate(self._strides):
            is_written = I64(int(number != GRAD or zeroes))
            outlines += [self._starts[number], self._itemsizes[number], is_written, *strides]
        terms = cgutils.alloca_once(b, ir.ArrayType(I64, (2 * len(shape) + 1) * ctypes.sizeof(Term) // WORD))
        arguments = (_on_stack(b, outlines), I64(len(self._kinds)), _on_stack(b, shape), I64(len(shape)))
        return b.call(embedded(b.module, problem_among), (*arguments, b.ptrtoint(terms, I64)))

    def problem(self, zeroes: bool) -> Value:
        """Return the code of what is wrong with the arrays, or `FINE`."""
        b = self._b
        shape = self._shapes[PARAM]
        shapes_differ = functools.reduce(b.or_, [self._differ(shape, other) for other in self._shapes[1:]])
        problem = cgutils.alloca_once_value(b, self._problem_if_contiguous())
        if shape and any(kind.layout == "A" for kind in self._kinds):
            has_gaps = b.icmp_signed("<", self._merged()[1], self._size)
            with b.if_then(b.and_(has_gaps, b.not_(shapes_differ))):
                b.store(self._problem_if_strided(zeroes), problem)
        return b.select(shapes_differ, I64(SHAPES_DIFFER), b.load(problem))


def inspector(kinds: Sequence[Any], zeroes: bool) -> Compiled:
    """Return a compiled `inspect(arrays)`, which gives the code of what is wrong with them, or `FINE`."""

    @emits(types.int64, types.Tuple(kinds))
    def inspect(context: Context, b: Builder, arrays: Value) -> Value:
        return _Arrays(context, b, kinds, arrays).problem(zeroes)

    return inspect


def updater(variant: Variant, kinds: Sequence[Any], zeroes: bool) -> Compiled:
    """Return a compiled `update(arrays, constants, zero_grads)`, for arrays that have passed inspection."""
    constants_type = Update(variant).constants_type

    @emits(types.void, types.Tuple(kinds), constants_type, types.boolean)
    def update(context: Context, b: Builder, arrays: Value, constants: Value, zero_grads: Value) -> None:
        def walk(variant: Variant) -> None:
            run = run_emitter(variant, is_inlined=True)
            with _Arrays(context, b, kinds, arrays).runs() as (addresses, position, length):
                key = b.add(b.extract_value(constants, 1), position)
                run(context, b, cgutils.pack_array(b, addresses), length, b.insert_value(constants, key, 1))

        if not zeroes:
            walk(variant)
            return
        with b.if_else(zero_grads) as (clearing, keeping):
            with clearing:
                walk(variant._replace(zero_grads=True))
            with keeping:
                walk(variant)

    return update


def locator(kind: Any) -> Compiled:
    """Return a compiled `locate(array, index)`, which gives that element's address."""

    @emits(types.int64, kind, types.UniTuple(types.int64, kind.ndim))
    def locate(context: Context, b: Builder, array: Value, index: Value) -> Value:
        view = context.make_array(kind)(context, b, array)
        return b.ptrtoint(
            cgutils.get_item_pointer(context, b, kind, view, cgutils.unpack_tuple(b, index)), I64
        )

    return locate
