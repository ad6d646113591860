"""The holders of a stepper, each of which forbids others some of what an optimizer can do."""

import contextlib
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import ClassVar

from ..kernels.interface import signals_deferred
from .options import OF_THE_WHOLE
from .scopes import GeneratorScope
from .stepper import Holder, Stepper

STEPPING = ("step", "in_parts")
SAVING = ("state_dict", "save")
# A torch class gets a new stepper when its parameters change, or it loads state.
RELINKING = "relink"
RELOADING = "reload"
REPLACING = ("load_state_dict", "reset", "replace state")
_NEEDS_WHOLE_STATE = (*STEPPING, *SAVING, "load_state_dict", "counts", "averaged", "reindex")


class Block:
    """A holder that has the stepper from `open` until `close`. Neither can be left half done."""

    action: ClassVar[str]  # the public method that opens it
    refusals: Mapping[str, str]  # the message for each action that it forbids

    def __init__(self, stepper: Stepper, within: Holder | None = None) -> None:
        """`within` is the holder that opens it, if any."""
        self.stepper = stepper
        self._within = within

    def check(self, action: str) -> None:
        if action in self.refusals:
            raise ValueError(self.refusals[action])

    def open(self) -> None:
        with self.stepper.lock, signals_deferred():
            self.stepper.check(self.action, self._within)
            self._begin()
            self.stepper.holders.append(self)

    def close(self) -> None:
        holders = self.stepper.holders
        if self in holders:
            with self.stepper.lock, signals_deferred():
                place = holders.index(self)
                del holders[place]
                self._end(holders[place:])

    def opened(self) -> contextlib.AbstractContextManager[None]:
        return GeneratorScope(self._open_and_close())

    def _open_and_close(self) -> Generator[None, None, None]:
        try:
            try:
                self.open()
                yield
            finally:
                self.close()
        finally:  # A signal may have come before the first call had deferred it.
            self.close()

    def _begin(self) -> None:
        raise NotImplementedError

    def _end(self, later: Sequence[Holder]) -> None:
        """Finish the block. `later` has the holders that came after it, and are still there."""
        raise NotImplementedError


class ShardedHold:
    """The stepper of an optimizer inside a `Sharded` has one rank's share of the state, for good."""

    def check(self, action: str) -> None:
        if action in _NEEDS_WHOLE_STATE:
            method = "state_dict" if action == "counts" else action
            raise TypeError(
                f"this optimizer holds one rank's share of the state; call {method} on its Sharded"
            )


class PartitionHold:
    """A part of a `Partition` has only options. The whole has the state, for as long as it exists."""

    def __init__(self, whole: Stepper, prefix: str) -> None:
        self.whole = weakref.ref(whole)
        self.prefix = prefix

    def check(self, action: str) -> None:
        if self.whole() is None:
            return
        if action in OF_THE_WHOLE:
            raise AttributeError(f"{action} belongs to the whole; set it on the Partition")
        if action in (*_NEEDS_WHOLE_STATE, *REPLACING, "state", "steps"):
            member = action.removeprefix("replace ")
            raise TypeError(f"this optimizer is a part of a Partition, which has the state; use its {member}")


def whole_of(stepper: Stepper) -> tuple[Stepper, str]:
    """Return the stepper that counts this one's steps, and the prefix that its carried numbers have there."""
    for holder in stepper.holders:
        if isinstance(holder, PartitionHold) and (whole := holder.whole()):
            return whole, holder.prefix
    return stepper, ""


def is_owned(stepper: Stepper) -> bool:
    """Return whether a `Sharded` or a `Partition` has the stepper."""
    is_sharded = any(isinstance(holder, ShardedHold) for holder in stepper.holders)
    return is_sharded or whole_of(stepper)[0] is not stepper
