"""The exact half of the check that no operand that is written shares a byte with another."""

import math
from collections.abc import Sequence

import numpy as np

from ..common.layout import Buffer, extent
from ..interop.views import raw_view

_PAIRWISE_LIMIT = 16


def _suspects(buffers: Sequence[Buffer], written: Sequence[bool]) -> list[int]:
    """Among many interleaved views, those that touch written bytes: a map avoids trying every pair."""
    sizes = [buffer.layout.itemsize for buffer in buffers]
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


def first_clash(buffers: Sequence[Buffer], written: Sequence[bool]) -> tuple[int, int] | None:
    """Among buffers that are not empty."""
    spans = np.array(
        [[buffer.address + end for end in extent(buffer.layout)] for buffer in buffers], np.int64
    )
    order = np.argsort(spans[:, 0])
    apart = spans[order[1:], 0] >= np.maximum.accumulate(spans[order, 1])[:-1]
    clashes = []
    for cluster in np.split(order, np.flatnonzero(apart) + 1):
        members = sorted(cluster.tolist())
        if pair := _clash([buffers[member] for member in members], [written[member] for member in members]):
            clashes.append((members[pair[0]], members[pair[1]]))
    return min(clashes, default=None)
