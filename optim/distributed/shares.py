"""Which elements each rank owns, and moving them through a few bounded MPI buckets."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.common.dtypes import numpy_dtype

BUCKET_BYTES = 32 << 20
Array = NDArray[Any]
Bounds = Sequence[int]  # Rank r owns the elements from bounds[r] up to bounds[r + 1], in C order.


class Partition:
    """Splits every tensor evenly. Left-over elements go round the ranks, so totals differ by one at most."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._next = ranks, 0
        self._bounds: dict[tuple[str, int], Bounds] = {}

    def bounds(self, path: str, size: int) -> Bounds:
        """All ranks must ask for new tensors in the same order."""
        if (path, size) not in self._bounds:
            each, left_over = divmod(size, self._ranks)
            sizes = [each + ((rank - self._next) % self._ranks < left_over) for rank in range(self._ranks)]
            self._bounds[path, size] = [0, *np.cumsum(sizes).tolist()]
            self._next = (self._next + left_over) % self._ranks
        return self._bounds[path, size]


def _boxes(array: Array, start: int, stop: int) -> Iterator[Array]:
    """Views that together hold a range of the elements in C order, whatever the array's own order."""
    if start >= stop:
        return
    if array.flags.c_contiguous or array.ndim == 1:
        yield array.reshape(-1)[start:stop]
        return
    row = math.prod(array.shape[1:])
    first, last = -(-start // row), stop // row
    if first > last:
        yield from _boxes(array[last], start - last * row, stop - last * row)
        return
    if start % row:
        yield from _boxes(array[first - 1], start % row, row)
    yield array[first:last]
    if stop % row:
        yield from _boxes(array[last], 0, stop % row)


def beside(array: Array, start: int, run: Array) -> Iterator[tuple[Array, Array]]:
    """Pairs of equally shaped views: of `array`'s elements from `start` on, and of the flat `run`."""
    done = 0
    for box in _boxes(array, start, start + len(run)):
        yield box, run[done : done + box.size].reshape(box.shape)
        done += box.size


def flat_copy(array: Array, start: int, stop: int) -> Array:
    run = np.empty(stop - start, array.dtype)
    for box, part in beside(array, start, run):
        part[...] = box
    return run


class Buckets:
    """Tensors of one dtype, as a series of buckets that each hold a window of every rank's elements."""

    def __init__(self, comm: Any, bounds: Sequence[Bounds], dtype: np.dtype[Any]) -> None:
        self._comm, self._dtype = comm, dtype
        ranks = comm.Get_size()
        window = max(BUCKET_BYTES // dtype.itemsize // ranks, 1)
        # A segment: its tensor, its first element there, and its length. They are listed by bucket and rank.
        self._segments: list[list[list[tuple[int, int, int]]]] = []
        for rank in range(ranks):
            filled = 0
            for tensor, own in enumerate(bounds):
                start, stop = own[rank], own[rank + 1]
                while start < stop:
                    bucket, offset = divmod(filled, window)
                    if bucket == len(self._segments):
                        self._segments.append([[] for _ in range(ranks)])
                    length = min(stop - start, window - offset)
                    self._segments[bucket][rank].append((tensor, start, length))
                    start, filled = start + length, filled + length
        self._counts = [[sum(length for *_, length in own) for own in bucket] for bucket in self._segments]
        self._memory = np.empty(max(map(sum, self._counts), default=0), dtype)
        self._starts = [own[comm.Get_rank()] for own in bounds]

    def _runs(self, bucket: int) -> Iterator[tuple[int, int, int, Array]]:
        """The rank, tensor and first element of each segment, and its place in the bucket's memory."""
        done = 0
        for rank, segments in enumerate(self._segments[bucket]):
            for tensor, start, length in segments:
                yield rank, tensor, start, self._memory[done : done + length]
                done += length

    def average(self, wholes: Sequence[Array | None], shares: Array) -> None:
        """Fill `shares` with this rank's elements of the mean over ranks, where None counts as zeros."""
        ranks, rank, done = self._comm.Get_size(), self._comm.Get_rank(), 0
        for bucket, counts in enumerate(self._counts):
            with np.errstate(all="ignore"):  # A gradient that is not finite is for the step to judge.
                for _, tensor, start, run in self._runs(bucket):
                    if (whole := wholes[tensor]) is None:
                        run[...] = 0
                        continue
                    for box, part in beside(whole, start, run):  # Divided first, so that no sum overflows.
                        np.divide(box, ranks, out=part, dtype=self._dtype)
            self._comm.Reduce_scatter(self._memory[: sum(counts)], shares[done : done + counts[rank]], counts)
            done += counts[rank]

    def gather(self, shares: Sequence[Array], wholes: Sequence[Array] | None) -> None:
        """Write every rank's shares into `wholes`. A rank that passes None only gives."""
        from mpi4py import MPI

        me = self._comm.Get_rank()
        for bucket, counts in enumerate(self._counts):
            for rank, tensor, start, run in self._runs(bucket):
                if rank == me:
                    run[...] = shares[tensor][start - self._starts[tensor] :][: len(run)]
            in_bytes = [count * self._dtype.itemsize for count in counts]  # MPI has no 16-bit floats.
            self._comm.Allgatherv(MPI.IN_PLACE, [self._memory.view(np.uint8), in_bytes, MPI.BYTE])
            if wholes is not None:
                for _, tensor, start, run in self._runs(bucket):
                    for box, part in beside(wholes[tensor], start, run):
                        box[...] = part


class Exchange:
    """The buckets and the gradient shares for one set of tensors."""

    def __init__(
        self, comm: Any, bounds: dict[str, Bounds], params: dict[str, str], grads: dict[str, str]
    ) -> None:
        """`params` and `grads` give each path's dtype."""
        rank = comm.Get_rank()
        self.spans = {path: (own[rank], own[rank + 1]) for path, own in bounds.items()}
        self.gathers = buckets_by_dtype(comm, bounds, params)
        self.averages: list[tuple[list[str], Buckets, Array]] = []
        self.grads: dict[str, Array] = {}
        for paths, buckets in buckets_by_dtype(comm, bounds, grads):
            sizes = [stop - start for start, stop in map(self.spans.__getitem__, paths)]
            memory = np.empty(sum(sizes), grads[paths[0]])
            self.grads.update(zip(paths, np.split(memory, np.cumsum(sizes)[:-1]), strict=True))
            self.averages.append((paths, buckets, memory))


def buckets_by_dtype(
    comm: Any, bounds: dict[Any, Bounds], dtypes: dict[Any, str]
) -> list[tuple[list[Any], Buckets]]:
    keys: dict[str, list[Any]] = {}
    for key, dtype in dtypes.items():
        keys.setdefault(dtype, []).append(key)
    return [
        (own, Buckets(comm, [bounds[key] for key in own], numpy_dtype(dtype))) for dtype, own in keys.items()
    ]
