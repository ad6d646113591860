"""A loop that only touches the bytes that a step does, on the same threads.

It shares none of the kernels' element code, so it shows what that code costs.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numpy.typing import NDArray

from ..kernels.backends.cpu.launch import Job
from ..kernels.backends.cpu.loop import LOOP
from ..kernels.backends.cpu.native import Native
from ..kernels.backends.cpu.primitives import prefer_wide_vectors, tuple_reader
from ..kernels.codegen.element import GRAD, Streams
from ..kernels.codegen.intrinsics import Builder, Context, Value, emits
from ..kernels.common.dtypes import ITEMSIZE
from ..kernels.common.tables import Work, address_of
from .timing import Step


@cache
def _touching_loop(dtypes: tuple[str, ...]) -> Native:
    read_addresses = tuple_reader(len(dtypes))

    @emits(types.void, types.UniTuple(types.int64, len(dtypes)), types.int64, types.int64)
    def touch(context: Context, b: Builder, addresses: Value, index: Value, mask: Value) -> None:
        """The mask is 0, which the compiler cannot know: every value is read and written back unchanged."""
        streams = Streams(b, dtypes, addresses, index, 1)
        values = [streams.load(stream)[0] for stream in range(len(dtypes))]
        words = [
            b.bitcast(value, ir.IntType(8 * ITEMSIZE[dtype]))
            for value, dtype in zip(values, dtypes, strict=True)
        ]
        for stream, word in enumerate(words):
            if stream != GRAD:
                grad = (
                    b.zext(words[GRAD], word.type)
                    if word.type.width > words[GRAD].type.width
                    else b.trunc(words[GRAD], word.type)
                )
                streams.store(
                    stream,
                    [b.bitcast(b.xor(word, b.and_(grad, b.trunc(mask, word.type))), values[stream].type)],
                )

    def touch_run(streams: int, count: int, argument: int, key: int) -> None:
        prefer_wide_vectors()
        addresses = read_addresses(streams)
        for index in range(count):
            touch(addresses, index, argument)

    return Native(njit(LOOP)(touch_run).overloads[LOOP.args])


def roofline(tensors: Sequence[Sequence[NDArray[Any]]]) -> Step:
    """Each tensor is its parameter, gradient and state, all dense. The caller keeps them alive."""
    works = []
    addresses: list[int] = []
    for arrays in tensors:
        streams = tuple(
            n for leaf, array in enumerate(arrays, len(addresses)) for n in (leaf, array.itemsize)
        )
        works.append(Work(tuple(array.dtype.name for array in arrays), arrays[0].size, streams, None))
        addresses += map(address_of, arrays)
    return Job(works, _touching_loop, np.array(addresses, np.int64)).run
