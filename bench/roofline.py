"""The roofline: a loop that only reads and writes the bytes that a step does, on the same threads.

It shares none of the kernels' element code, so it shows what that code costs.
"""

from collections.abc import Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numpy.typing import NDArray

from ..kernels.backends.cpu.backend import CpuBackend
from ..kernels.backends.cpu.compiler import Native
from ..kernels.backends.cpu.loop import LOOP
from ..kernels.backends.cpu.primitives import prefer_wide_vectors, tuple_reader
from ..kernels.codegen.operands import Operands
from ..kernels.common.counts import Counts
from ..kernels.common.records import Table, address_of
from ..kernels.common.work import CLEAR, GRAD, Launch, LaunchPlan, Operand, Task, Work
from ..kernels.compiler.intrinsics import I32, Builder, Context, Value, emits, int64s
from ..kernels.formats.blockwise import BLOCK
from ..kernels.formats.dtypes import ITEMSIZE
from ..kernels.formats.layout import CPU
from .timing import Step


@cache
def _touching_loop(dtypes: tuple[str, ...], writes: bool) -> Native:
    read_addresses = tuple_reader(len(dtypes))

    @emits(types.uint32, types.UniTuple(types.int64, len(dtypes)), types.int64, types.int64)
    def touch(context: Context, b: Builder, addresses: Value, index: Value, mask: Value) -> Value:
        """Read one element of each operand and, if `writes`, write all but the gradient back unchanged.

        `mask` is 0, but the compiler cannot know that, so it keeps every access.
        """
        operands = Operands(b, dtypes, addresses, index, 1)
        values = [operands.load(operand)[0] for operand in range(len(dtypes))]
        words = [
            b.bitcast(v, ir.IntType(8 * ITEMSIZE[dtype])) for v, dtype in zip(values, dtypes, strict=True)
        ]

        def resized(word: Value, kind: Any) -> Value:
            return b.zext(word, kind) if kind.width > word.type.width else b.trunc(word, kind)

        if not writes:
            return reduce(b.xor, [resized(word, I32) for word in words])
        for operand, word in enumerate(words):
            if operand != GRAD:
                nothing = b.and_(resized(words[GRAD], word.type), resized(mask, word.type))
                operands.store(operand, [b.bitcast(b.xor(word, nothing), values[operand].type)])
        return I32(0)

    def touch_run(operands: int, count: int, argument: int, key: int) -> None:
        prefer_wide_vectors()
        addresses = read_addresses(operands)
        seen = np.uint32(0)
        for index in range(count):
            seen = np.uint32(seen ^ touch(addresses, index, argument))
        if argument:
            int64s(argument)[0] = seen

    return Native(njit(LOOP)(touch_run).overloads[LOOP.args])


def roofline(tensors: Sequence[Sequence[NDArray[Any]]], writes: bool = True) -> Step:
    """Return a step that only touches the bytes of `tensors`.

    Each item holds one tensor's parameter, gradient and state, all dense. The caller must keep them alive.
    """
    tasks = Table(Task)
    plans = Table(LaunchPlan)
    counts = Counts()
    work = Work(
        tasks.reserve(len(tensors)), len(tensors), plans.reserve(len(tensors)), counters=counts.address
    )
    numbers: dict[tuple[str, ...], int] = {}
    for index, arrays in enumerate(tensors):
        dtypes = tuple(array.dtype.name for array in arrays)
        task = tasks[index]
        task.plan = numbers.setdefault(dtypes, len(numbers))
        task.size = arrays[0].size
        plan = plans[task.plan]
        plan.device = CPU
        # Run as CLEAR, the pass that has no constants, so that the loop's argument is 0.
        plan.launches[CLEAR] = Launch(_touching_loop(dtypes, writes).address, 0, len(arrays))
        for place, array in enumerate(arrays):
            plan.operands[place] = Operand(array.itemsize, block_bytes=BLOCK * array.itemsize)
            task.addresses[place] = address_of(array)
    step = partial(CpuBackend(CPU, None).run, CLEAR, work, counts)
    vars(step).update(tables=(tasks, plans))
    return step


def in_turn(steps: Sequence[Step]) -> Step:
    def run() -> None:
        for step in steps:
            step()

    return run
