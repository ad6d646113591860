"""Helpers for building LLVM IR and using raw addresses in compiled code, on both the CPU and CUDA.

Kernels take addresses and scalars only. An array argument would compile another version for each layout and
write flag, and on CUDA would cost more to pass than a small step takes to run.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import from_dtype, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from ..common.records import WORD, Record, numpy_record

Builder = Any  # llvmlite.ir.IRBuilder
Context = Any  # Numba's target context, for the CPU or for CUDA
Value = Any  # an LLVM value, or a value inside compiled code
Compiled = Callable[..., Any]  # callable only from compiled code
Function = TypeVar("Function", bound=Callable[..., Any])

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
F64 = ir.DoubleType()
_GLOBAL_MEMORY = 1  # NVVM's address space


def jitable(function: Function) -> Function:
    """Let compiled code on either target call `function`, inlined. It stays a plain function too."""
    return cast(
        Function, register_jitable(error_model="numpy", forceinline=True, no_cfunc_wrapper=True)(function)
    )


def expanded(function: Function) -> Function:
    """Return a copy of `function` that Numba pastes into its caller, which saves a compilation of its own."""
    return cast(Function, njit(inline="always")(function))


def emits(result: Any, *arguments: Any) -> Callable[[Callable[..., Value]], Compiled]:
    """Make an intrinsic of one signature from `emit(context, builder, *values)`."""

    def declare(emit: Callable[..., Value]) -> Compiled:
        def lower(context: Context, builder: Builder, signature: Any, packed: Sequence[Value]) -> Value:
            values = [builder.extract_value(packed[0], index) for index in range(len(arguments))]
            value = emit(context, builder, *values)
            return context.get_dummy_value() if value is None else value

        def typer(typing_context: Any, *given: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), lower

        return cast(Compiled, intrinsic(typer))

    return declare


def resolve_call(context: Context, function: Compiled, kinds: Sequence[Any]) -> tuple[Any, Any]:
    """Compile a jitable function for these argument types, and return its Numba type and its signature."""
    context.typing_context.refresh()  # The function may have been registered during this compilation.
    callee = context.typing_context.resolve_value_type(function)
    return callee, callee.get_call_type(context.typing_context, tuple(kinds), {})


def emit_call(
    context: Context, builder: Builder, function: Compiled, kinds: Sequence[Any], values: Sequence[Value]
) -> tuple[Any, Value]:
    """Call a jitable function from an intrinsic, and return the result's Numba type and its value."""
    callee, signature = resolve_call(context, function, kinds)
    return signature.return_type, context.get_function(callee, signature)(builder, values)


def on_gpu(builder: Builder) -> bool:
    return bool(builder.module.triple.startswith("nvptx"))


def pointer(builder: Builder, address: Value, element: Any) -> Value:
    """Return `address` as a typed pointer.

    On CUDA it points to global memory, because loads through a generic pointer are not widened.
    """
    return builder.inttoptr(address, element.as_pointer(_GLOBAL_MEMORY if on_gpu(builder) else 0))


def word(builder: Builder, address: Value, index: int, element: Any) -> Value:
    """Return a typed pointer to the 8-byte word number `index` after `address`."""
    if on_gpu(builder):
        return pointer(builder, builder.add(address, I64(index * WORD)), element)
    # LLVM sees through an offset to a pointer, so words on the stack can stay in registers.
    return builder.bitcast(builder.gep(pointer(builder, address, I64), [I64(index)]), element.as_pointer())


def _view_as(element: Any) -> Compiled:
    @emits(types.CPointer(element), types.int64)
    def view(context: Context, builder: Builder, address: Value) -> Value:
        # This pointer is generic even on CUDA: tables need no wide loads, and a cast from global memory
        # can hang NVVM 13.0.
        return builder.inttoptr(address, context.get_data_type(element).as_pointer())

    return view


int64s = _view_as(types.int64)
float64s = _view_as(types.float64)


def record_view(kind: type[Record]) -> Compiled:
    """Return an intrinsic `view(address, index)` that gives one record of a table.

    Compiled code can use the record's scalar fields by name, but not its arrays or nested records.
    """
    fields: Any = numpy_record(kind).fields
    simple = {name: field for name, field in fields.items() if not field[0].shape and not field[0].names}
    layout = {
        "names": [*simple],
        "formats": [f[0] for f in simple.values()],
        "offsets": [f[1] for f in simple.values()],
    }
    result = from_dtype(np.dtype({**layout, "itemsize": ctypes.sizeof(kind)}, align=True))  # type: ignore[call-overload]

    @emits(result, types.int64, types.int64)
    def view(context: Context, builder: Builder, address: Value, index: Value) -> Value:
        place = builder.add(address, builder.mul(index, I64(ctypes.sizeof(kind))))
        return builder.inttoptr(place, context.get_value_type(result))

    return view


@emits(types.int64, types.int64, types.int64)
def quotient(context: Context, builder: Builder, dividend: Value, divisor: Value) -> Value:
    """Return `dividend // divisor` for non-negative numbers, without the branches for signs and zero."""
    return builder.udiv(dividend, divisor)


def higher(b: Builder, one: Value, other: Value) -> Value:
    return b.select(b.icmp_signed(">", one, other), one, other)


def keep_maximum(b: Builder, variable: Value, value: Value) -> None:
    """Emit `variable = max(variable, value)` for signed integers."""
    b.store(higher(b, b.load(variable), value), variable)


@contextlib.contextmanager
def hinted_loop(b: Builder, count: Value, *hints: Sequence[Any]) -> Iterator[Value]:
    """Emit a loop that has LLVM's `llvm.loop.*` hints, and yield its index."""
    with cgutils.for_range(b, count) as loop:
        yield loop.index
        last_block = b.block
    nodes = [b.module.add_metadata([f"llvm.loop.{name}", *values]) for name, *values in hints]
    identity = ir.MDValue(b.module, nodes, name=str(len(b.module.metadata)))
    identity.operands = (identity, *nodes)  # A loop's metadata has to refer to itself.
    last_block.terminator.set_metadata("llvm.loop", identity)


def scalar_loop(b: Builder, count: Value) -> contextlib.AbstractContextManager[Value]:
    """Emit a loop that is neither unrolled nor vectorized, so that code that seldom runs compiles quickly."""
    return hinted_loop(
        b,
        count,
        ["unroll.disable"],
        *([] if on_gpu(b) else [["vectorize.width", I32(1)], ["interleave.count", I32(1)]]),
    )
