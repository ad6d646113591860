"""Tells whether a step's arrays still have the layouts that a plan was made for, and where they are now.

Every step looks at every array, so one that was freed, resized, reshaped or retyped is never used
through a stale address. A watcher holds on to no array.
"""

import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..common.dtypes import RESIDUAL
from ..common.tables import Table
from ..interop.buffers import CPU, Buffer, describe, is_numpy, is_torch, storage_ends, torch_stream
from ..interop.reader import CHANGED, MOVED, SAME, Census, layouts_are_known
from .geometry import extent


class Section(NamedTuple):
    """A list of arrays that every step passes again, such as the gradients."""

    leaves: list[Any]
    buffers: list[Buffer | None]  # None for a leaf that the step does not use


class Watcher:
    """Describes each array afresh. This works for every kind of array; the subclasses are shortcuts."""

    def __init__(self, section: Section, addresses: Table, untyped: str | None) -> None:
        """`untyped` is the dtype that the caller gave for memory that has none."""
        self._layouts = [buffer and buffer.layout for buffer in section.buffers]
        self._absent = [index for index, leaf in enumerate(section.leaves) if leaf is None]
        self._addresses, self._untyped = addresses, untyped

    def look(self, leaves: list[Any], held: list[Buffer]) -> int:
        """Update the addresses. Buffers that pin memory or name a stream are added to `held`."""
        if not self._same_gaps(leaves):
            return CHANGED
        found = [0] * len(leaves)
        for index, (leaf, layout) in enumerate(zip(leaves, self._layouts, strict=True)):
            if layout is None:
                continue
            read_as = RESIDUAL if self._untyped and layout.dtype == RESIDUAL else self._untyped
            try:
                buffer = describe(leaf, "", read_as, layout.shape)
            except (TypeError, ValueError):
                return CHANGED  # Planning again raises it under the right name.
            if buffer.layout != layout:
                return CHANGED
            held.append(buffer)
            found[index] = buffer.address
        self._addresses[:] = found
        return MOVED

    def _same_gaps(self, leaves: list[Any]) -> bool:
        return len(leaves) == len(self._layouts) and all(leaves[index] is None for index in self._absent)


class _NumpyWatcher(Watcher):
    def __init__(self, section: Section, addresses: Table, untyped: str | None) -> None:
        super().__init__(section, addresses, untyped)
        self._compare = Census(section.leaves, [b is not None for b in section.buffers], addresses).compare

    def look(self, leaves: list[Any], held: list[Buffer]) -> int:
        verdict = self._compare(leaves)
        # The census is strict: an equal dtype that is another object, say, deserves a second look.
        return super().look(leaves, held) if verdict == CHANGED else verdict


class _TorchWatcher(Watcher):
    """Reads one attribute of all the tensors at a time, which keeps the loops inside the interpreter's C."""

    def __init__(self, section: Section, addresses: Table, untyped: str | None) -> None:
        super().__init__(section, addresses, untyped)
        tensor = sys.modules["torch"].Tensor
        self._data_ptr = tensor.data_ptr
        attributes = map(operator.attrgetter, ("dtype", "shape"))
        self._readers = (type, *attributes, tensor.stride, tensor.get_device, tensor.is_neg)
        self._used = [index for index, buffer in enumerate(section.buffers) if buffer]
        self._facts = [[read(section.leaves[index]) for index in self._used] for read in self._readers]
        self._last: list[int] | None = addresses[self._used].tolist()
        self._lengths = [extent(b.layout)[1] for b in section.buffers if b]
        on_gpus = {b.layout.device: b for b in section.buffers if b and b.layout.device != CPU}
        self._layout_by_gpu = {device: buffer.layout for device, buffer in on_gpus.items()}

    def look(self, leaves: list[Any], held: list[Buffer]) -> int:
        if (found := self._locate(leaves)) is None:
            self._last = None
            return super().look(leaves, held)
        for device, layout in self._layout_by_gpu.items():
            held.append(Buffer(0, layout, None, torch_stream(device)))
        if found == self._last:
            return SAME
        self._addresses[self._used] = self._last = found
        return MOVED

    def _locate(self, leaves: list[Any]) -> list[int] | None:
        if not self._same_gaps(leaves):
            return None
        tensors = leaves if len(leaves) == len(self._used) else [leaves[index] for index in self._used]
        try:
            for read, facts in zip(self._readers, self._facts, strict=True):
                if list(map(read, tensors)) != facts:
                    return None
            found = list(map(self._data_ptr, tensors))
            if any(map(operator.gt, map(operator.add, found, self._lengths), storage_ends(tensors))):
                return None
        except RuntimeError:  # A sparse tensor has neither strides nor an address.
            return None
        return found if found == self._last or all(found) else None


class _OwnArrayWatcher(Watcher):
    """For state on a GPU, whose arrays cannot change their memory."""

    def __init__(self, section: Section, addresses: Table, untyped: str | None) -> None:
        super().__init__(section, addresses, untyped)
        self._buffers = list(map(_own_buffer, section.leaves))

    def look(self, leaves: list[Any], held: list[Buffer]) -> int:
        try:
            return SAME if list(map(_own_buffer, leaves)) == self._buffers else CHANGED
        except AttributeError:
            return CHANGED


_own_buffer = operator.attrgetter("_fusestep_buffer")


def watcher_for(section: Section, addresses: Table, untyped: str | None) -> Watcher:
    used: Sequence[Any] = [leaf for leaf, buffer in zip(*section, strict=True) if buffer]
    kind = Watcher
    if all(map(is_numpy, used)):
        kind = _NumpyWatcher if layouts_are_known() else Watcher
    elif all(map(is_torch, used)):
        kind = _TorchWatcher
    elif all(hasattr(leaf, "_fusestep_buffer") for leaf in section.leaves):
        kind = _OwnArrayWatcher
    return kind(section, addresses, untyped)
