"""The stand-in's memory. Unreadable pages surround each allocation, and a freed one is poisoned."""

import collections
import ctypes
import mmap

import numpy as np

from .ptx import DEVICE_OFFSET

POISON = 0xFF  # NaN, in any float
_ALIGNMENT, _PAGE, _QUARANTINE, _QUARANTINED_BYTES = 256, mmap.PAGESIZE, 1024, 1 << 20
_mprotect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)


class Allocation:
    def __init__(self, size, context):
        usable = -(-size // _PAGE) * _PAGE
        self.size, self.context = size, context
        self._pages = np.frombuffer(mmap.mmap(-1, usable + 2 * _PAGE, mmap.MAP_PRIVATE), np.uint8)
        self._inside, self._lead = self._pages[_PAGE:-_PAGE], (usable - size) // _ALIGNMENT * _ALIGNMENT
        self._inside[:] = POISON
        self._forbid(self._pages[:_PAGE])
        self._forbid(self._pages[-_PAGE:])
        self.address = self._inside.ctypes.data + self._lead + DEVICE_OFFSET

    def retire(self):
        margins = self._inside[: self._lead], self._inside[self._lead + self.size :]
        assert all((margin == POISON).all() for margin in margins), "written beside an allocation"
        self._inside[:] = POISON
        self._forbid(self._inside)

    @staticmethod
    def _forbid(pages):
        assert not _mprotect(pages.ctypes.data, pages.size, 0)


class DeviceMemory:
    def __init__(self):
        self._live, self._ranges = {}, {}
        self._freed = collections.deque(maxlen=_QUARANTINE)  # Their addresses are not handed out again yet.

    def allocate(self, size, context):
        allocation = Allocation(size, context)
        self._live[allocation.address] = allocation
        self._ranges.clear()
        return allocation.address

    def free(self, address):
        allocation = self._live.pop(address)
        self._ranges.clear()
        allocation.retire()
        if allocation.size <= _QUARANTINED_BYTES:
            self._freed.append(allocation)

    def ranges(self, context):
        """The start and end of each allocation, in order."""
        if context not in self._ranges:
            own = [(a.address, a.address + a.size) for a in self._live.values() if a.context == context]
            self._ranges[context] = np.array(sorted(own), np.uint64).reshape(-1, 2)
        return self._ranges[context]

    def on_host(self, address, size, context):
        own = self._live.get(address)
        if not own or own.size < size or own.context != context:
            starts, ends = self.ranges(context).T
            assert ((starts <= address) & (address + size <= ends)).any(), "a copy is out of bounds"
        return address - DEVICE_OFFSET

    def whereabouts(self, address):
        nearest = min(
            (*self._live.values(), *self._freed),
            key=lambda a: max(a.address - address, address - a.address - a.size + 1),
        )
        state = "live" if nearest.address in self._live else "freed"
        return f"byte {address - nearest.address} of a {state} allocation of {nearest.size}"

    def dump(self, addresses):
        """The cells at each of these that is in a live allocation."""
        for address in addresses:
            for own in self._live.values():
                if 0 <= (left := own.address + own.size - address) <= own.size:
                    cells = (ctypes.c_uint64 * min(left // 8, 96)).from_address(address - DEVICE_OFFSET)
                    yield f"{address:#x}: {' '.join(f'{cell:x}' for cell in cells)}"
