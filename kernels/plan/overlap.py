"""No buffer that a step writes may share a byte with any other buffer of that step."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import types

from ..backends.arrays import raw_view
from ..backends.cpu.native import compile_native
from ..codegen.intrinsics import CELL, int64s
from ..common.dtypes import ITEMSIZE
from ..common.tables import Table, address_of
from ..interop.buffers import Buffer
from .geometry import extent

_PAIRWISE_LIMIT = 16
# A span: one buffer's leaf number, its extent, and the address at which it was last found to be apart.
_LEAF, _LOW, _HIGH, _CHECKED, _SPAN_CELLS = range(5)


def _suspects(buffers: Sequence[Buffer], written: Sequence[bool]) -> list[int]:
    """Among many interleaved views, those that touch written bytes: a map avoids trying every pair."""
    sizes = [ITEMSIZE[buffer.layout.dtype] for buffer in buffers]
    low = min(buffer.address + extent(buffer.layout)[0] for buffer in buffers)
    high = max(buffer.address + extent(buffer.layout)[1] for buffer in buffers)
    unit = math.gcd(
        *sizes, *(n for buffer in buffers for n in (buffer.address - low, *buffer.layout.strides))
    )
    taken = np.zeros((high - low) // unit, bool)
    for index in sorted(range(len(buffers)), key=lambda index: not written[index]):
        address, layout = buffers[index].address, buffers[index].layout
        strides = (*(stride // unit for stride in layout.strides), 1)
        marks = np.ndarray(
            (*layout.shape, sizes[index] // unit), bool, taken, (address - low) // unit, strides
        )
        if marks.any():
            return [index]
        marks[...] = written[index]
    return []


def _clash(buffers: Sequence[Buffer], written: Sequence[bool]) -> tuple[int, int] | None:
    """Two buffers that truly share memory, among some whose extents meet."""
    if len(buffers) == 1 or not any(written):
        return None
    views = [raw_view(buffer) for buffer in buffers]  # Never read, so they serve for GPU memory too.
    everyone = range(len(buffers))
    for one in everyone if len(buffers) <= _PAIRWISE_LIMIT else _suspects(buffers, written):
        for other in everyone:
            matters = one != other and (written[one] or written[other])
            if matters and np.shares_memory(views[one], views[other]):
                return min(one, other), max(one, other)
    return None


class Separation:
    """Checks exactly when it is made, and quickly when buffers move."""

    def __init__(
        self,
        buffers: Sequence[Buffer | None],
        addresses: Table,
        written: Mapping[int, bool],
        twins: Sequence[tuple[int, int]],
        label: Callable[[int], str],
    ) -> None:
        """`written` has every leaf in use. `twins` are pairs of leaves that must stay one buffer."""
        used = {leaf: buffer for leaf in written if (buffer := buffers[leaf]) is not None}
        rows = [(leaf, *extent(buffer.layout), buffer.address) for leaf, buffer in used.items()]
        spans = np.array(rows, np.int64).reshape(-1, _SPAN_CELLS)
        spans = spans[np.argsort(spans[:, _CHECKED] + spans[:, _LOW])]
        starts = spans[:, _CHECKED] + spans[:, _LOW]
        reach = np.maximum.accumulate(spans[:, _CHECKED] + spans[:, _HIGH])
        if (meets := starts[1:] < reach[:-1]).any():
            clashes = []
            for cluster in np.split(spans[:, _LEAF], np.flatnonzero(~meets) + 1):
                leaves = sorted(cluster.tolist())
                if pair := _clash([used[leaf] for leaf in leaves], [written[leaf] for leaf in leaves]):
                    clashes.append((leaves[pair[0]], leaves[pair[1]]))
            if clashes:
                one, other = map(label, min(clashes))  # Parameters come first, and explain the rest.
                raise ValueError(
                    f"{one} and {other} share memory, and the step writes to it. Give each its own; a tied "
                    "weight must be the same view each time, with the same gradient array"
                )
        is_written = np.array([written[leaf] for leaf in spans[:, _LEAF].tolist()], bool)
        writes, reads = spans[is_written], spans[~is_written]
        reach = np.maximum.accumulate(writes[:, _CHECKED] + writes[:, _HIGH])
        self._tables = (addresses, writes, reads, np.array(twins, np.int64), reach)
        sizes = (len(writes), len(reads), len(twins))
        self._arguments = (*map(address_of, self._tables), *sizes)

    def holds(self) -> bool:
        """Whether the current addresses are surely fine. After a no, this object is spent."""
        return bool(_compiled()(*self._arguments))


def _still_apart(
    address_list: int,
    writes: int,
    reads: int,
    twins: int,
    reaches: int,
    n_writes: int,
    n_reads: int,
    n_twins: int,
) -> bool:
    addresses, pairs, reach = int64s(address_list), int64s(twins), int64s(reaches)
    written, read = int64s(writes), int64s(reads)
    for pair in range(n_twins):
        if addresses[pairs[2 * pair]] != addresses[pairs[2 * pair + 1]]:
            return False
    moved = False
    for index in range(n_writes):
        span = int64s(writes + index * _SPAN_CELLS * CELL)
        moved |= span[_CHECKED] != addresses[span[_LEAF]]
        span[_CHECKED] = addresses[span[_LEAF]]
    if moved:
        gap = n_writes
        while gap > 1:  # Shell sort: Numba's own sort takes seconds to compile.
            gap = max(gap * 5 // 11, 1)
            for index in range(gap, n_writes):
                high, low = index * _SPAN_CELLS, (index - gap) * _SPAN_CELLS
                while low >= 0 and (
                    written[low + _CHECKED] + written[low + _LOW]
                    > written[high + _CHECKED] + written[high + _LOW]
                ):
                    for k in range(_SPAN_CELLS):
                        written[low + k], written[high + k] = written[high + k], written[low + k]
                    high, low = low, low - gap * _SPAN_CELLS
        for index in range(n_writes):
            at = index * _SPAN_CELLS
            reach[index] = written[at + _CHECKED] + written[at + _HIGH]
            if index and written[at + _CHECKED] + written[at + _LOW] < reach[index - 1]:
                return False
    for index in range(n_reads):
        at = index * _SPAN_CELLS
        address = addresses[read[at + _LEAF]]
        if moved or address != read[at + _CHECKED]:
            read[at + _CHECKED] = address
            first, last = 0, n_writes  # Find the first written span that ends after this one starts.
            while first < last:
                middle = (first + last) >> 1
                if reach[middle] > address + read[at + _LOW]:
                    last = middle
                else:
                    first = middle + 1
            near = first * _SPAN_CELLS
            if (
                first < n_writes
                and written[near + _CHECKED] + written[near + _LOW] < address + read[at + _HIGH]
            ):
                return False
    return True


@cache
def _compiled() -> Callable[..., Any]:
    return compile_native(lambda: _still_apart, types.boolean(*[types.int64] * 8), "apart", entry="gil").call
