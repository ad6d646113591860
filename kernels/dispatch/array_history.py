"""Remembers which arrays each path has had, to tell when state is about to go to the wrong weight.

A path may change arrays for good reasons: its weight is made anew, or goes back to an earlier copy. So only
two patterns are refused: separate weights that take turns under one path, and a weight that changes paths
without its state. No array is kept alive.
"""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..arrays.buffers import describe, is_torch
from ..arrays.views import raw_view
from ..backends import on_host
from ..formats.layout import Buffer, Layout, extent

_SAMPLE_SIZE = 256
_MOST_ARRAYS = 1024  # that are remembered for one path
_PATIENCE = 8  # This many changes of array in a row show how a path is used.


def memory_of(array: Any, address: int) -> tuple[Any, int]:
    """Return the owner of an array's memory and a position in it, which outlast any temporary view."""
    if is_torch(array):
        return array.untyped_storage(), address - array.untyped_storage().data_ptr()
    while (base := getattr(array, "base", None)) is not None and type(base).__weakrefoffset__:
        array = base
    return array, address


def _sample(buffer: Buffer) -> bytes:
    """Return some of a buffer's elements, chosen by index so that a copy with other strides has the same."""
    layout = buffer.layout
    if layout.is_on_cpu:
        return raw_view(buffer).flat[:: layout.size // _SAMPLE_SIZE | 1].tobytes()
    shape = (*[1 for _ in layout.shape[1:]], *[min(size, _SAMPLE_SIZE) for size in layout.shape[-1:]])
    return on_host(buffer._replace(layout=layout._replace(shape=shape))).tobytes()


class Memory:
    """An array's memory, which this does not keep alive."""

    def __init__(self, owner: Any, place: int, layout: Layout, is_in_torch: bool) -> None:
        self.key = (id(owner), place)
        self._owner = weakref.ref(owner)
        self._layout = layout
        self._is_in_torch = is_in_torch
        self.path: str | None = None  # that it was last stepped under
        self.is_staging = False  # whether it serves several paths in turn
        self.tied_paths: frozenset[str] = frozenset()  # the other paths that it has had at the same time

    @property
    def is_alive(self) -> bool:
        return self._owner() is not None

    def sample(self) -> bytes | None:
        """Return some of its present values, or None if it has been freed or resized."""
        if (owner := self._owner()) is None:
            return None
        address = self.key[1]
        if self._is_in_torch:
            start = owner.data_ptr()
            stop = start + owner.nbytes()
            address += start
        else:
            try:
                whole = describe(owner, "")
            except (TypeError, ValueError):
                return None
            start, stop = (whole.address + end for end in extent(whole.layout))
            owner = whole.owner
        low, high = extent(self._layout)
        if not start <= address + low <= address + high <= stop:
            return None
        return _sample(Buffer(address, self._layout, owner))


def memory_for(array: Any, buffer: Buffer) -> Memory | None:
    """Return a record of an array's memory, or None if it could not be recognised again."""
    owner, place = memory_of(array, buffer.address)
    if not (buffer.layout.size and type(owner).__weakrefoffset__):
        return None
    return Memory(owner, place, buffer.layout, is_torch(array))


@dataclass
class _Stay:
    """A run of calls in which a path had one array."""

    memory: Memory
    start: int
    length: int = 0  # in calls, once it has ended
    last_values: bytes | None = None  # a sample, from when it ended
    is_copy: bool = False  # whether it began with the values of the array before it
    is_resumed: bool = False  # whether it began as an earlier stay of the same array had ended
    was_ever_copy: bool = False


@dataclass
class _Path:
    stays: list[_Stay] = field(default_factory=list)  # the last of each array, oldest first
    renewals: int = 0  # the changes in a row in which the weight was plainly carried on or replaced
    strangers: int = 0  # the arrays in a row that the path had never had


def _takes_turns(stays: list[_Stay], position: int) -> bool:
    """Return whether going back to an untouched earlier array shows separate weights under one path."""
    earlier = stays[position]
    last = stays[-1]
    between = stays[position + 1 :]
    if any(stay.is_copy or not stay.memory.is_alive for stay in between):
        return False
    are_equally_long = all(stay.length == earlier.length for stay in between)
    if last.is_resumed:  # Two weights have each been picked up where they were left.
        return are_equally_long or not (earlier.was_ever_copy or last.was_ever_copy)
    # Going back to the middle of a series of kept arrays is a return to the best weights.
    is_first = not position or not stays[position - 1].memory.is_alive
    return are_equally_long and is_first


class ArrayHistory:
    def __init__(self) -> None:
        self.calls = 0  # The optimizer counts each call that it runs, as the clock for the stays.
        self._paths: dict[str, _Path] = {}
        self._memories: dict[tuple[int, int], Memory] = {}

    def is_worth_following(self, path: str) -> bool:
        """Return False once it is clear that the path changes arrays all the time, and on purpose."""
        known = self._paths.get(path)
        return not known or (known.renewals < _PATIENCE and len(known.stays) < _MOST_ARRAYS)

    def forget(self, paths: Iterable[str] | None = None) -> None:
        """Forget these paths, or all, since their state may now be that of other arrays."""
        for path in list(self._paths) if paths is None else paths:
            for stay in self._paths.pop(path, _Path()).stays:
                self._let_go(path, stay.memory)

    def record(self, arrivals: Mapping[str, Memory], ties: Mapping[str, str]) -> None:
        """Note the arrays that a call has under these paths, or raise and note none of them.

        `ties` maps each path of the call to the path whose state it uses.
        """
        arrivals = {path: self._known(memory) for path, memory in arrivals.items()}
        changes = {path: memory for path, memory in arrivals.items() if memory is not self._current(path)}
        stays = {path: self._new_stay(path, memory) for path, memory in changes.items()}
        for path, memory in changes.items():
            if (
                memory.path not in (None, path)
                and ties.get(memory.path) != path
                and path not in memory.tied_paths
            ):
                self._check_move(path, memory, stays)
        for path, memory in arrivals.items():
            memory.is_staging |= memory.path not in (None, path)
            memory.path = path
            self._memories[memory.key] = memory
        for path, owner in ties.items():
            if path != owner and owner in arrivals:
                arrivals[owner].tied_paths |= {path}
        for path, stay in stays.items():
            self._begin(path, stay)

    def _known(self, memory: Memory) -> Memory:
        """Return the record that this memory has from earlier calls, if it has one."""
        known = self._memories.get(memory.key)
        return known if known and known.is_alive else memory

    def _current(self, path: str) -> Memory | None:
        return self._paths[path].stays[-1].memory if path in self._paths else None

    def _new_stay(self, path: str, memory: Memory) -> _Stay:
        """Return the stay that an array would begin, unless it takes turns with the path's last one."""
        new = _Stay(memory, self.calls)
        if not (known := self._paths.get(path)):
            return new
        last = known.stays[-1]
        last.length = self.calls - last.start
        last.last_values = None
        is_known = memory.path is not None
        earlier = [at for at, stay in enumerate(known.stays) if stay.memory is memory] if is_known else []
        # A sample from a GPU has to be waited for, so a long series of new arrays goes without.
        if not last.memory.is_alive or (known.strangers >= _PATIENCE and not earlier):
            return new
        values = memory.sample()
        last.last_values = last.memory.sample()
        new.is_copy = new.was_ever_copy = values is not None and values == last.last_values
        if earlier and not (new.is_copy or memory.is_staging or last.memory.is_staging):
            before = known.stays[earlier[0]]
            new.is_resumed = before.last_values in (None, values)
            new.was_ever_copy = before.was_ever_copy
            if new.is_resumed and last.length and _takes_turns(known.stays, earlier[0]):
                raise ValueError(
                    f"several arrays take turns under the path {path!r}, so they would share one state; give "
                    "each a name of its own in a dict, or an optimizer; if they are one weight, keep it in "
                    "one buffer"
                )
        return new

    def _check_move(self, path: str, memory: Memory, stays: Mapping[str, _Stay]) -> None:
        """Raise if an array has come from another path, and one of the two would have the wrong state."""
        former = memory.path
        assert former is not None
        displaced = self._current(path)
        if memory.is_staging or (displaced and displaced.is_staging) or not self.is_worth_following(former):
            return
        successor = stays.get(former) or self._paths[former].stays[-1]
        # With nothing displaced, the array is staged under a further path, or has left its weight in a copy.
        if displaced or not (successor.memory is memory or successor.is_copy):
            raise ValueError(
                f"the array at {path!r} was under the path {former!r} in an earlier step, and its state is "
                "still there; keep each array in its place, with None for a missing gradient, or use a dict, "
                "or move its entry in opt.state too"
            )

    def _begin(self, path: str, new: _Stay) -> None:
        known = self._paths.setdefault(path, _Path())
        others = [stay for stay in known.stays if stay.memory is not new.memory]
        is_stranger = len(others) == len(known.stays)
        if known.stays:
            last = known.stays[-1].memory
            is_renewal = new.is_copy or not last.is_alive or not (is_stranger or new.is_resumed)
            known.renewals = known.renewals + 1 if is_renewal else 0
            known.strangers = known.strangers + 1 if is_stranger else 0
        known.stays = [*others, new]
        # Of the freed arrays before the oldest living one, nothing need be known.
        while known.stays[0] is not new and not known.stays[0].memory.is_alive:
            self._let_go(path, known.stays.pop(0).memory)

    def _let_go(self, path: str, memory: Memory) -> None:
        if memory.path == path:
            memory.path = None
            if self._memories.get(memory.key) is memory:
                del self._memories[memory.key]
