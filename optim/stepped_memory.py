"""The memory that a step in parts has updated so far, so that no element is stepped twice."""

import bisect
import weakref
from typing import Any, NamedTuple

from ..kernels.interface import Buffer, describe, extent, memory_of, validate


class Weight(NamedTuple):
    """A weight's memory, which this does not keep alive."""

    path: str
    buffer: Buffer
    owner: weakref.ref[Any] | None
    place: int  # in the owner's memory
    start: int  # the address of its first byte
    stop: int  # and that of the byte after its last

    def is_still_there(self) -> bool:
        """Return false if the memory has been freed, after which another weight may get its address."""
        if self.owner is None or (owner := self.owner()) is None:
            return False
        is_storage = hasattr(owner, "resizable")  # torch's can move, or be emptied as FSDP does.
        return not is_storage or owner.data_ptr() + self.place == self.buffer.address


def weight_of(path: str, array: Any) -> Weight:
    address, layout, *_ = describe(array, path)
    owner, place = memory_of(array, address)
    reference = weakref.ref(owner) if type(owner).__weakrefoffset__ else None
    first, last = extent(layout)
    return Weight(path, Buffer(address, layout, None), reference, place, address + first, address + last)


class SteppedMemory:
    def __init__(self) -> None:
        # A cluster holds weights whose spans meet, as those of a matrix's columns do. The clusters lie apart
        # from each other, in the order of their addresses.
        self._clusters: list[list[Weight]] = []
        self._starts: list[int] = []
        self._stops: list[int] = []

    def check(self, weight: Weight) -> None:
        for cluster in self._clusters[self._meeting(weight)]:
            for other in filter(Weight.is_still_there, cluster):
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
        places = self._meeting(weight)
        merged = [weight]
        start = weight.start
        stop = weight.stop
        for place in range(places.start, places.stop):
            start = min(start, self._starts[place])
            stop = max(stop, self._stops[place])
            merged += filter(Weight.is_still_there, self._clusters[place])
        self._clusters[places] = [merged]
        self._starts[places] = [start]
        self._stops[places] = [stop]

    def _meeting(self, weight: Weight) -> slice:
        first = bisect.bisect_right(self._stops, weight.start)
        return slice(first, bisect.bisect_left(self._starts, weight.stop))
