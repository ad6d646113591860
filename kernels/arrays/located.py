"""Records that give routines an array's address and layout, and the base class of fusestep's own arrays."""

import ctypes
import functools
import zlib
from typing import Annotated

from ..common.records import Header, Object, Pointer, Record, address_of, record
from ..formats.layout import Buffer, Layout

# An element's kind is its dtype's code, these flags, and the device's ordinal plus 1 from DEVICE_SHIFT up.
WRITABLE = 1 << 32
SWAPPED = 1 << 33
DEVICE_SHIFT = 34
# These stand for a stream that is looked up in each step: a library's current one, or what `buffer` gives.
TORCHS_STREAM = -1
CUPYS_STREAM = -2
DESCRIBED_STREAM = -3
HIDDEN_STREAM = -4  # This stands for the stream of an array that names none.


@record
class PackedLayout(Record):
    kind: int
    itemsize: int
    ndim: int
    axes: Annotated[Pointer[int], 0]  # the shape, then the strides


@record
class Located(Record):
    address: int
    layout: Pointer[PackedLayout]


@record
class Reading(Record):
    """A fixed-size summary of an array. `shape` and `strides` are 64-bit digests, used to compare layouts."""

    address: int
    kind: int  # 0 if the object is not a usable array
    size: int
    shape: int
    strides: int  # 0 for typed elements in C order, without gaps and in this machine's byte order


@record
class OwnPlace(Record):
    located: Located
    reading: Reading  # the summary of `located`, cached by the first step that reads it
    stream: int  # for a view of someone else's memory on a GPU, the stream that they work on


def dtype_code(name: str) -> int:
    return zlib.crc32(name.encode())


@functools.lru_cache(maxsize=4096)
def packed(layout: Layout) -> ctypes.Array[ctypes.c_int64]:
    """Return the layout as the 8-byte words of a `PackedLayout`."""
    flags = WRITABLE * layout.writable | SWAPPED * layout.swapped | layout.device + 1 << DEVICE_SHIFT
    head = PackedLayout(
        kind=dtype_code(layout.dtype) | flags, itemsize=layout.itemsize, ndim=len(layout.shape)
    )
    words = (*memoryview(bytes(head)).cast("q"), *layout.shape, *layout.strides)
    return (ctypes.c_int64 * len(words))(*words)


class OwnArray:
    """An array of fusestep's, whose address and layout never change."""

    __slots__ = ("__dict__", "located")

    def __init__(self, address: int, layout: Layout, stream: int | None) -> None:
        self.address = address
        self.layout = layout
        self._stream = stream
        self._packed = packed(layout)
        self._place = OwnPlace(Located(address, address_of(self._packed)))
        self.located = int(address_of(self._place))

    def follow_stream(self, stream: int) -> None:
        self._place.stream = stream

    @property
    def has_foreign_stream(self) -> bool:
        return bool(self._place.stream)

    def buffer(self) -> Buffer:
        return Buffer(self.address, self.layout, self, self._stream)


@record
class OwnObject(Record):
    """The C layout of an `OwnArray` object, through which routines read it."""

    header: Header
    located: Object  # its one slot: an OwnPlace's address, as an int
