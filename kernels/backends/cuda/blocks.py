"""Device memory for a step's tables. The host keeps a copy, so that only what has changed is sent."""

import weakref
from typing import Any, cast

import numpy as np

from ...common.records import WORD, Object, Pointer, Record, address_of, record
from ...common.signals import signals_deferred
from ...compiler.routines import inlined, routine
from . import driver
from .queues import Submission, copy, send


@record
class Block(Record):
    """A region of device memory. Its size and the last three fields count bytes from its start."""

    owner: Object  # its BlockMemory
    address: int
    size: int
    mirror: int  # the address of the host's copy
    known: int  # the end of the part in which the device will match the mirror once the changes are sent
    unsent_from: int
    unsent_to: int


class BlockMemory:
    """Owns a `Block`'s memory for as long as this object lasts. Growing discards the content."""

    def __init__(self, device: driver.Device, block: Block, is_mirrored: bool = False) -> None:
        self._device = device
        self._block = block
        self._is_mirrored = is_mirrored
        self._give_back: Any = None
        block.owner = id(self)

    def grow(self, size: int) -> None:
        block = self._block
        size = driver.size_class(size)
        with signals_deferred():
            mirror = np.empty(size * self._is_mirrored, np.uint8)
            outgrown = self._give_back
            block.address = self._device.borrow(size)
            block.size = size
            self._mirror = mirror
            block.mirror = address_of(mirror)
            block.known = block.unsent_from = block.unsent_to = 0
            self._give_back = weakref.finalize(self, self._device.give_back, block.address, size)
            self._give_back.atexit = False
            if outgrown:
                outgrown()


@inlined
def reserve(block: Block, size: int) -> None:
    if size > block.size:
        block.owner.grow(size)


@inlined
def forget(block: Block) -> None:
    """Mark the mirror as stale and drop its unsent changes, because a kernel changes the device's copy."""
    block.known = block.unsent_from = block.unsent_to = 0


@routine
def put(block: Block, offset: int, source: int, size: int) -> int:
    """Write `size` bytes to the mirror, mark those that changed as unsent, and return their device address.

    `offset` must not be past the end of what was put before.
    """
    new = cast(Pointer[int], source)
    old = cast(Pointer[int], block.mirror + offset)
    first = 0
    end = size // WORD
    known = (block.known - offset) // WORD
    while first < min(end, known) and new[first] == old[first]:
        first += 1
    while first < end <= known and new[end - 1] == old[end - 1]:
        end -= 1
    if first < end:
        low = offset + first * WORD
        high = offset + end * WORD
        copy(block.mirror + low, source + first * WORD, high - low)
        block.unsent_from = min(block.unsent_from, low) if block.unsent_to else low
        block.unsent_to = max(block.unsent_to, high)
        block.known = max(block.known, high)
    return block.address + offset


@inlined
def unsent_size(block: Block) -> int:
    return block.unsent_to - block.unsent_from


@routine
def send_changes(submission: Submission, block: Block) -> None:
    send(submission, block.address + block.unsent_from, block.mirror + block.unsent_from, unsent_size(block))
    if not submission.status:
        block.unsent_from = block.unsent_to = 0
