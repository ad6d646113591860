"""Operations that the CPU's threads and loops need and Numba lacks: atomics, stack space and tuning."""

import contextlib
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...common.records import Pointer
from ...compiler.intrinsics import (
    F64,
    I32,
    I64,
    Builder,
    Compiled,
    Context,
    Value,
    emits,
    hinted_loop,
    pointer,
    word,
)
from ...compiler.routines import primitive
from ...formats.blockwise import BLOCK, BLOCK_BITS

_INT = types.int64
LANES = 32  # A sum has this many partial totals on every CPU, so the order of additions never varies.


Atomic = Annotated[Pointer[int], 1]


@primitive
def fetch_add(b: Builder, address: Value, operand: Value) -> Value:
    return b.atomic_rmw("add", pointer(b, address, I64), operand, "seq_cst")


@primitive
def exchange(b: Builder, address: Value, operand: Value) -> Value:
    return b.atomic_rmw("xchg", pointer(b, address, I64), operand, "seq_cst")


@primitive
def atomic_load(b: Builder, address: Value) -> Value:
    return b.load_atomic(pointer(b, address, I64), "seq_cst", 8)


def stack_words(count: int) -> Compiled:
    """Return `allocate()`, which gives the address of `count` words that last until its caller returns."""

    @emits(_INT)
    def allocate(context: Context, builder: Builder) -> Value:
        return builder.ptrtoint(cgutils.alloca_once(builder, ir.ArrayType(I64, count)), I64)

    return allocate


def tuple_reader(count: int) -> Compiled:
    """Return `read(address)`, which loads `count` words as a tuple that stays in registers."""
    kind = types.UniTuple(_INT, count)

    @emits(kind, _INT)
    def read(context: Context, builder: Builder, address: Value) -> Value:
        return context.make_tuple(
            builder, kind, [builder.load(word(builder, address, k, I64)) for k in range(count)]
        )

    return read


@emits(types.void)
def prefer_wide_vectors(context: Context, builder: Builder) -> None:
    """Ask for 512-bit vectors, since LLVM stops at 256 on Intel's AVX-512. Other targets ignore this."""
    # llvmlite's own `add` rejects attributes that have a value.
    set.add(builder.function.attributes, '"prefer-vector-width"="512"')


def vector_loop(b: Builder, count: Value, width: int | None) -> contextlib.AbstractContextManager[Value]:
    """Emit a loop that LLVM is asked to vectorise `width` iterations at a time, and yield its index.

    With a width of None, LLVM chooses.
    """
    widths = [["vectorize.width", I32(width)]] if width else []
    return hinted_loop(b, count, *widths, ["interleave.count", I32(1)])


@contextlib.contextmanager
def blocks(b: Builder, count: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Emit a loop over blocks of quantized state, and yield each one's number, first element and length."""
    with cgutils.for_range_slice(b, I64(0), count, I64(BLOCK)) as (first, _):
        left = b.sub(count, first)
        yield (
            b.lshr(first, I64(BLOCK_BITS)),
            first,
            b.select(b.icmp_signed("<", left, I64(BLOCK)), left, I64(BLOCK)),
        )


def add_lanes(b: Builder, vector: Value) -> Value:
    """Return the sum of a vector's lanes, added along a fixed tree so that the bits never vary."""
    while half := vector.type.count // 2:
        masks = (ir.VectorType(I32, half)([*range(start, start + half)]) for start in (0, half))
        vector = b.fadd(*(b.shuffle_vector(vector, vector, mask) for mask in masks))
    return b.extract_element(vector, I32(0))


def lane_sums(b: Builder, count: Value, sums: int, terms: Callable[[Value], Sequence[Value]]) -> list[Value]:
    """Return the float64 sum of each of the `sums` values of `terms(index)`, over `count` elements."""
    totals = [cgutils.alloca_once_value(b, ir.VectorType(F64, LANES)(0.0)) for _ in range(sums)]

    def add(first: Value, length: Value, width: int) -> None:
        with hinted_loop(
            b, length, ["vectorize.width", I32(width)], ["interleave.count", I32(1)], ["unroll.disable"]
        ) as lane:
            for total, term in zip(totals, terms(b.add(first, lane)), strict=True):
                place = b.gep(b.bitcast(total, F64.as_pointer()), [lane], inbounds=True)
                b.store(b.fadd(b.load(place), term), place)

    whole = b.and_(count, I64(-LANES))
    with cgutils.for_range_slice(b, I64(0), whole, I64(LANES)) as (first, _):
        add(first, I64(LANES), LANES)
    add(whole, b.sub(count, whole), 1)
    return [add_lanes(b, b.load(total)) for total in totals]


def prefetch(b: Builder, address: Value) -> None:
    """Start reading a cache line. Unlike a load, this may name memory that is not there."""
    kind = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I32, I32, I32])
    for_reading = I32(0)
    into_level_two = I32(2)
    as_data = I32(1)
    function = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
    b.call(function, [pointer(b, address, I64), for_reading, into_level_two, as_data])


@emits(types.void, _INT, _INT)
def prefetch_run(context: Context, b: Builder, address: Value, size: Value) -> None:
    """Start reading every cache line that these bytes touch."""
    with cgutils.for_range_slice(b, b.and_(address, I64(-64)), b.add(address, size), I64(64)) as (line, _):
        prefetch(b, line)


_ARCHITECTURE = platform.machine().lower()
DEFAULT_FLOAT_MODE = 0x1F80 if _ARCHITECTURE in ("x86_64", "amd64") else 0


@primitive
def swap_float_mode(b: Builder, mode: Value) -> Value:
    """Set this thread's mode for rounding and for flushing subnormals, and return the old mode."""

    def call(name: str, result: Any, *arguments: Value) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.{name}"), arguments)

    if DEFAULT_FLOAT_MODE:
        place = cgutils.alloca_once(b, I32)
        call("x86.sse.stmxcsr", ir.VoidType(), place)
        before = b.zext(b.load(place), I64)
        # The low six bits are exception flags, which are no reason to reload the register.
        with b.if_then(b.icmp_unsigned(">", b.xor(before, mode), I64(0x3F)), likely=False):
            b.store(b.trunc(mode, I32), place)
            call("x86.sse.ldmxcsr", ir.VoidType(), place)
        return before
    if _ARCHITECTURE in ("aarch64", "arm64"):
        before = call("aarch64.get.fpcr", I64)
        call("aarch64.set.fpcr", ir.VoidType(), mode)
        return before
    return mode
