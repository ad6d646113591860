"""The transfer of many tensors between the ranks through a few MPI buckets of bounded size."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels.interface import BlockArray, Ranges, dtypes

Array = NDArray[Any]
BUCKET_BYTES = 32 << 20


class Wholes(NamedTuple):
    """The locations of whole tensors. Compiled code copies those in C order, and NumPy the `irregular`."""

    addresses: Array  # SKIP for an irregular tensor, and ZEROS for a gradient that this rank lacks
    irregular: Mapping[int, Array]


class ReusedArrays:
    """Arrays that are kept from step to step, since fresh pages cost more than the copy into them."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[str, str], Array] = {}

    def take(self, purpose: str, dtype: str, size: int) -> Array:
        if len(self._arrays.get((purpose, dtype), ())) <= size:
            self._arrays[purpose, dtype] = np.empty(size + 1, dtypes.numpy_dtype(dtype))
        return self._arrays[purpose, dtype][:size]


class Buckets:
    """Tensors of one dtype, as a series of buckets that each hold a window of every rank's elements."""

    def __init__(self, comm: Any, bounds: Array, dtype: str, memory: ReusedArrays) -> None:
        """Lay out the buckets. Rank r owns elements `bounds[tensor, r]` up to `bounds[tensor, r + 1]`."""
        self._comm = comm
        self._rank = comm.Get_rank()
        self._ranks = comm.Get_size()
        itemsize = dtypes.numpy_dtype(dtype).itemsize
        self._window = max(BUCKET_BYTES // itemsize // self._ranks, 1)
        self._bounds = bounds
        self.ranges = Ranges(bounds, dtype)
        sizes = bounds.T[1:] - bounds.T[:-1]
        self._offsets = np.cumsum(sizes, axis=1) - sizes  # each tensor's start among a rank's elements
        self._totals: list[int] = sizes.sum(axis=1).tolist()
        self.share_offsets = self._offsets[self._rank]
        self.share_total = self._totals[self._rank]
        self._memory = memory.take("bucket", dtype, sum(min(total, self._window) for total in self._totals))
        self._buckets = list(self._cut())

    def average(self, wholes: Wholes, shares: Array) -> None:
        """Fill `shares` with this rank's share of the mean. Dividing before adding avoids overflow."""
        for skipped, counts, runs in self._buckets:
            for rank, run in enumerate(runs):
                self.ranges.copy(rank, wholes.addresses, skipped, run, True, self._ranks)
                for box, piece in self._boxes(wholes, rank, skipped, run):
                    with np.errstate(all="ignore"):  # The step itself deals with non-finite gradients.
                        np.divide(box, self._ranks, out=piece, dtype=piece.dtype)
            received = shares[skipped : skipped + counts[self._rank]]
            self._comm.Reduce_scatter(self._memory[: sum(counts)].data, received.data, counts)

    def gather(self, share_addresses: Array, wholes: Wholes | None, is_in_place: bool = False) -> None:
        """Write every rank's shares into `wholes`. A rank that passes None only sends.

        `is_in_place` means that this rank's shares are views of the wholes, except for irregular tensors.
        """
        from mpi4py import MPI

        itemsize = self._memory.itemsize
        origins = share_addresses - self._bounds[:, self._rank] * itemsize
        for skipped, counts, runs in self._buckets:
            self.ranges.copy(self._rank, origins, skipped, runs[self._rank], True)
            in_bytes = [count * itemsize for count in counts]  # MPI has no 16-bit floats.
            self._comm.Allgatherv(MPI.IN_PLACE, [self._memory.view(np.uint8).data, in_bytes, MPI.BYTE])
            if wholes is None:
                continue
            for rank, run in enumerate(runs):
                if rank != self._rank or not is_in_place:
                    self.ranges.copy(rank, wholes.addresses, skipped, run, False)
                for box, piece in self._boxes(wholes, rank, skipped, run):
                    box[...] = piece

    def _cut(self) -> Iterator[tuple[int, list[int], list[Array]]]:
        """Yield, for each bucket, its offset in every rank's elements, and each rank's count and memory."""
        for skipped in range(0, max(self._totals), self._window):
            counts = [min(max(total - skipped, 0), self._window) for total in self._totals]
            ends = list(itertools.accumulate(counts))
            runs = [self._memory[end - count : end] for count, end in zip(counts, ends, strict=True)]
            yield skipped, counts, runs

    def _boxes(self, wholes: Wholes, rank: int, skipped: int, run: Array) -> Iterator[tuple[Array, Array]]:
        for tensor, whole in wholes.irregular.items():
            start, stop = self._bounds[tensor, rank : rank + 2].tolist()
            place = int(self._offsets[rank, tensor]) - skipped
            low = max(place, 0)
            high = min(place + stop - start, len(run))
            if low < high:
                yield from _beside(whole, start + low - place, run[low:high])


def _boxes(array: Array, start: int, stop: int) -> Iterator[Array]:
    """Yield views that together cover elements `start` to `stop` in C order, whatever the array's layout."""
    if start >= stop:
        return
    if array.flags.c_contiguous or array.ndim == 1:
        yield array.reshape(-1)[start:stop]
        return
    row = math.prod(array.shape[1:])
    first = -(-start // row)
    last = stop // row
    if first > last:
        yield from _boxes(array[last], start - last * row, stop - last * row)
        return
    if start % row:
        yield from _boxes(array[first - 1], start % row, row)
    yield array[first:last]
    if stop % row:
        yield from _boxes(array[last], 0, stop % row)


def _beside(array: Array, start: int, run: Array) -> Iterator[tuple[Array, Array]]:
    """Yield pairs of equally shaped views: one of `array`'s elements from `start` on, one of flat `run`."""
    done = 0
    for box in _boxes(array, start, start + len(run)):
        yield box, run[done : done + box.size].reshape(box.shape)
        done += box.size


def flat_copy(array: Any, start: int, stop: int) -> Any:
    if isinstance(array, BlockArray):
        return array.flat_copy(start, stop)
    run = np.empty(stop - start, array.dtype)
    for box, piece in _beside(array, start, run):
        piece[...] = box
    return run
