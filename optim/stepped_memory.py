"""The memory that a step in parts has updated so far, so that no element is stepped twice."""

import bisect
import operator
import weakref
from typing import Any, NamedTuple

from ..kernels.interface import Buffer, describe, extent, memory_of, validate


class Weight(NamedTuple):
    """A weight's memory, which this does not keep alive."""

    path: str
    buffer: Buffer
    owner: weakref.ref[Any] | None
    place: int  # in the owner's memory

    def is_still_there(self) -> bool:
        """Return false if the memory has been freed, after which another weight may get its address."""
        if self.owner is None or (owner := self.owner()) is None:
            return False
        is_storage = hasattr(owner, "resizable")  # torch's can move, or be emptied as FSDP does.
        return not is_storage or owner.data_ptr() + self.place == self.buffer.address

    def span(self) -> tuple[int, int]:
        first, last = extent(self.buffer.layout)
        return self.buffer.address + first, self.buffer.address + last


class _Cluster(NamedTuple):
    """Weights whose spans meet, as those of a matrix's columns do."""

    start: int
    stop: int
    weights: list[Weight]


def weight_of(path: str, array: Any) -> Weight:
    buffer = describe(array, path)
    owner, place = memory_of(array, buffer.address)
    reference = weakref.ref(owner) if type(owner).__weakrefoffset__ else None
    return Weight(path, Buffer(buffer.address, buffer.layout, None), reference, place)


class SteppedMemory:
    def __init__(self) -> None:
        self._clusters: list[_Cluster] = []  # apart from each other, and in the order of their addresses

    def check(self, weight: Weight) -> None:
        for cluster in self._clusters[self._meeting(*weight.span())]:
            for other in filter(Weight.is_still_there, cluster.weights):
                if other.buffer == weight.buffer:
                    raise ValueError(
                        f"{other.path!r} and {weight.path!r} are one tied weight, which has been stepped "
                        "already in this step; pass it once, with the sum of its gradients"
                    )
                if validate.first_clash([other.buffer, weight.buffer], [True, True]):
                    raise ValueError(
                        f"{other.path!r} and {weight.path!r} share memory, which has been stepped already in "
                        "this step; pass each element once, with the sum of its gradients"
                    )

    def add(self, weight: Weight) -> None:
        start, stop = weight.span()
        places = self._meeting(start, stop)
        weights = [weight]
        for cluster in self._clusters[places]:
            start = min(start, cluster.start)
            stop = max(stop, cluster.stop)
            weights += filter(Weight.is_still_there, cluster.weights)
        self._clusters[places] = [_Cluster(start, stop, weights)]

    def _meeting(self, start: int, stop: int) -> slice:
        return slice(
            bisect.bisect_right(self._clusters, start, key=operator.attrgetter("stop")),
            bisect.bisect_left(self._clusters, stop, key=operator.attrgetter("start")),
        )
