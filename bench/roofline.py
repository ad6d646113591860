"""A loop that only touches the bytes that a step does, on the same threads.

It shares none of the kernels' element code, so it shows what that code costs.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from llvmlite import ir
from numba import njit, types
from numpy.typing import NDArray

from ..kernels.backends.cpu.backend import CpuBackend
from ..kernels.backends.cpu.loop import LOOP
from ..kernels.backends.cpu.native import Native
from ..kernels.backends.cpu.primitives import prefer_wide_vectors, tuple_reader
from ..kernels.codegen.element import Operands
from ..kernels.codegen.intrinsics import Builder, Context, Value, emits
from ..kernels.common.counts import Counts
from ..kernels.common.dtypes import ITEMSIZE
from ..kernels.common.layout import CPU
from ..kernels.common.records import Table, address_of
from ..kernels.common.tables import CLEAR, GRAD, Form, Job, Operand, Route, Work
from .timing import Step


@cache
def _touching_loop(dtypes: tuple[str, ...]) -> Native:
    read_addresses = tuple_reader(len(dtypes))

    @emits(types.void, types.UniTuple(types.int64, len(dtypes)), types.int64, types.int64)
    def touch(context: Context, b: Builder, addresses: Value, index: Value, mask: Value) -> None:
        """The mask is 0, which the compiler cannot know: every value is read and written back unchanged."""
        operands = Operands(b, dtypes, addresses, index, 1)
        values = [operands.load(operand)[0] for operand in range(len(dtypes))]
        words = [
            b.bitcast(value, ir.IntType(8 * ITEMSIZE[dtype]))
            for value, dtype in zip(values, dtypes, strict=True)
        ]
        for operand, word in enumerate(words):
            if operand != GRAD:
                grad = (
                    b.zext(words[GRAD], word.type)
                    if word.type.width > words[GRAD].type.width
                    else b.trunc(words[GRAD], word.type)
                )
                operands.store(
                    operand,
                    [b.bitcast(b.xor(word, b.and_(grad, b.trunc(mask, word.type))), values[operand].type)],
                )

    def touch_run(operands: int, count: int, argument: int, key: int) -> None:
        prefer_wide_vectors()
        addresses = read_addresses(operands)
        for index in range(count):
            touch(addresses, index, argument)

    return Native(njit(LOOP)(touch_run).overloads[LOOP.args])


def roofline(tensors: Sequence[Sequence[NDArray[Any]]]) -> Step:
    """Each tensor is its parameter, gradient and state, all dense. The caller keeps them alive."""
    jobs, forms, counts = Table(Job), Table(Form), Counts()
    work = Work(jobs.reserve(len(tensors)), len(tensors), forms.reserve(len(tensors)), ledger=counts.address)
    numbers: dict[tuple[str, ...], int] = {}
    for index, arrays in enumerate(tensors):
        dtypes = tuple(array.dtype.name for array in arrays)
        job = jobs[index]
        job.form, job.size = numbers.setdefault(dtypes, len(numbers)), arrays[0].size
        form = forms[job.form]
        # Run as the pass that has no constants, so that the loop's argument is 0.
        form.device, form.routes[CLEAR] = CPU, Route(_touching_loop(dtypes).address, 0, len(arrays))
        for place, array in enumerate(arrays):
            job.addresses[place], form.operands[place] = address_of(array), Operand(array.itemsize)
    step = partial(CpuBackend(CPU, None).run, CLEAR, work, counts)
    vars(step).update(tables=(jobs, forms))
    return step
