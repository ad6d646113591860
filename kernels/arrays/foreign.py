"""Finds out whether a torch tensor's memory may be written, which torch itself does not say."""

import ctypes
import os
import weakref
from functools import partial
from typing import Annotated, Any

from ..common.records import Pointer, Record, record
from ..formats.layout import Buffer, extent
from .views import flat_view

# The torch storages that are known to be writable, by the address of a tensor in them.
WRITABLE_IN_TORCH: dict[int, Any] = {}
RECENT_MASK = (1 << 14) - 1


@record
class Recent(Record):
    """A cache of those addresses, each at `address >> 6 & RECENT_MASK`, which routines fill and read."""

    addresses: Annotated[Pointer[int], RECENT_MASK + 1]


RECENTLY_WRITABLE = Recent()
_WRITABLE_PAGES = 0xCC  # PAGE_READWRITE and PAGE_WRITECOPY, each with or without EXECUTE


class _Region(ctypes.Structure):
    """Windows' MEMORY_BASIC_INFORMATION."""

    _fields_ = (
        ("base", ctypes.c_size_t),
        ("allocation", ctypes.c_size_t * 2),
        ("size", ctypes.c_size_t),
        ("state", ctypes.c_uint32),
        ("protection", ctypes.c_uint32),
        ("kind", ctypes.c_size_t),
    )


def _windows_allows_writing(address: int) -> bool:
    region = _Region()
    query = ctypes.CDLL("kernel32").VirtualQuery
    is_known = query(ctypes.c_void_p(address), ctypes.byref(region), ctypes.c_size_t(ctypes.sizeof(region)))
    return bool(is_known and region.protection & _WRITABLE_PAGES)


def system_allows_writing(buffer: Buffer) -> bool:
    """Return whether the buffer's first and last bytes are writable, without writing to them ourselves.

    A system call that writes to a protected page fails cleanly, whereas a kernel would crash the process.
    """
    if not buffer.layout.size:
        return True
    low, high = extent(buffer.layout)
    ends = (buffer.address + low, buffer.address + high - 1)
    if os.name == "nt":
        return all(map(_windows_allows_writing, ends))
    outlet, inlet = os.pipe()
    try:
        for address in ends:
            byte = flat_view(address, 1, "uint8").data
            os.write(inlet, byte)
            os.readv(outlet, [byte])  # This writes back the byte that was already there.
    except OSError:
        return False
    finally:
        os.close(outlet)
        os.close(inlet)
    return True


def torch_allows_writing(tensor: Any, buffer: Buffer) -> bool:
    """Return whether a tensor's memory is writable.

    torch has no read-only tensors, even over a read-only mapped file. Memory that torch allocated itself
    is resizable, and needs no test.
    """
    address = buffer.address
    storage = tensor.untyped_storage()
    if address not in WRITABLE_IN_TORCH:
        if not storage.resizable() and not system_allows_writing(buffer):
            return False
        WRITABLE_IN_TORCH[address] = weakref.ref(storage, partial(_forget, address))
    return True


def _forget(address: int, storage: Any) -> None:
    WRITABLE_IN_TORCH.pop(address, None)
    RECENTLY_WRITABLE.addresses[address >> 6 & RECENT_MASK] = 0
