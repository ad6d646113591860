"""Copies ranges of many flat tensors into and out of one contiguous buffer, in one compiled call."""

from functools import cache
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from ...common.records import address_of, numpy_record
from ...compiler.intrinsics import Builder, Context, Value, emits, pointer
from ...compiler.routines import entry_point
from ...formats.dtypes import FLOATS, ITEMSIZE
from ...formats.floats import STORAGE, Formats
from ...native import copies
from .compiler import compile_native


@cache
def converter(source: str, target: str) -> int:
    """Return the address of a loop `(origin, run, count, divisor)` that converts between two dtypes.

    It reads `source` values at `origin`, divides them and writes them as `target` values at `run`.
    """

    @emits(types.void, types.int64, types.int64, types.int64, types.float64)
    def emit(context: Context, b: Builder, origin: Value, run: Value, count: Value, divisor: Value) -> None:
        formats = Formats(context, b)
        real = STORAGE[target]
        with cgutils.for_range(b, count) as loop:
            stored = b.load(b.gep(pointer(b, origin, STORAGE[source]), [loop.index]), align=1)
            value = formats.convert(formats.widen(stored, source), real)
            place = b.gep(pointer(b, run, real), [loop.index])
            b.store(b.fdiv(value, formats.convert(divisor, real)), place)

    def convert(origin: int, run: int, count: int, divisor: float) -> None:
        emit(origin, run, count, divisor)

    signature = types.void(*[types.int64] * 3, types.float64)
    return compile_native(lambda: convert, signature, "convert", source, target).address


class Ranges:
    """The range of each tensor's elements that each rank owns. A rank's ranges, end to end, are its run."""

    # In place of a tensor's address, these leave its part of the run alone or fill it with 0.
    SKIP = copies.SKIP
    ZEROS = copies.ZEROS

    def __init__(self, bounds: NDArray[Any], dtype: str) -> None:
        """Give rank r each tensor's elements from `bounds[tensor, r]` up to `bounds[tensor, r + 1]`."""
        self._dtype = dtype
        self._table = np.zeros(bounds.T[1:].shape, numpy_record(copies.Range))
        self._table["start"] = bounds.T[:-1]
        self._table["stop"] = bounds.T[1:]
        self._table["itemsize"] = ITEMSIZE[dtype]

    def convert_from(self, sources: NDArray[Any]) -> None:
        """Make `copy` convert and divide. `sources` has each tensor's dtype as an index in FLOATS, or -1."""
        used = np.bincount(sources + 1, minlength=len(FLOATS) + 1)[1:]
        loops = [count and converter(source, self._dtype) for source, count in zip(FLOATS, used, strict=True)]
        self._table["divider"] = np.array(loops)[sources]
        self._table["itemsize"] = np.array([ITEMSIZE[dtype] for dtype in FLOATS])[sources]

    def copy(
        self,
        rank: int,
        addresses: NDArray[Any],
        skipped: int,
        run: NDArray[Any],
        inwards: bool,
        divisor: float = 1.0,
    ) -> None:
        """Copy a rank's elements, after the first `skipped`, into `run` if `inwards`, or else out of it."""
        ranges = self._table[rank]
        tensors = (address_of(addresses), address_of(ranges), len(ranges))
        entry_point(copies.copy_ranges)(
            *tensors, skipped, address_of(run), len(run), run.itemsize, divisor, inwards
        )
