"""An optimizer's step counters and each tensor's count, in one buffer that the compiled step writes."""

import collections
import ctypes
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from .records import WORD, address_of
from .signals import signals_deferred
from .warning import warn_user
from .work import StepCounters

_COUNTERS_WORDS = ctypes.sizeof(StepCounters) // WORD
Carried = Mapping[str, Mapping[str, float]]  # by path, then by name
_LONG_RUN = 25  # A dynamic scale may skip 16 steps on its way down from 2**16.


class Readback(Protocol):
    """An asynchronous copy from a device to the host of the counts, followed by the tasks' norms."""

    def done(self) -> bool: ...
    def read(self) -> bytes: ...


class Counts:
    """The host's copy of the `StepCounters`, followed by each tensor's count and carried values.

    While `in_flight` holds readbacks, the device of the back end `sender` has newer values than this copy.
    """

    def __init__(self, carried: int = 0, **counters: float) -> None:
        """Create the counters, with no tensors yet. `carried` coefficients will follow each count."""
        self.carried = carried
        self.in_flight: collections.deque[Readback] = collections.deque()
        self.sender: object = None
        self.owes_warning = False  # whether a long run of skipped steps has yet to be reported
        defaults = {
            "loss_scale": 1,
            "factor": 1,
            "growth": 1,
            "backoff": 1,
            "interval": math.inf,
        }
        self._move_to(np.frombuffer(bytearray(StepCounters(**defaults | counters))))

    @property
    def of_tensors(self) -> NDArray[np.float64]:
        """The words that count offsets index. A tensor's count is the number of steps that updated it."""
        return self.words[_COUNTERS_WORDS:]

    def rows(self) -> NDArray[np.float64]:
        """Return a view with a row per tensor: its count, followed by its carried values."""
        return self.of_tensors.reshape(-1, 1 + self.carried)

    def reserve(self, count_offsets: int) -> None:
        if count_offsets > len(self.words) - _COUNTERS_WORDS:
            self.catch_up()
            self._move_to(np.concatenate((self.words, np.zeros(count_offsets))))

    def catch_up(self, wait: bool = True) -> None:
        """Apply the pending readbacks to this copy. If `wait` is false, apply only those that are done."""
        if self.in_flight:
            with signals_deferred():  # Older values could overwrite those that a signal handler caught up to.
                while self.in_flight and (wait or self.in_flight[0].done()):
                    self.words[:] = np.frombuffer(self.in_flight[0].read(), count=len(self.words))
                    self.in_flight.popleft()
                    self.note_skips()

    @property
    def steps(self) -> int:
        """The number of applied steps, as far as the host knows."""
        return int(self.counters.steps)

    def read(self, field: str) -> float:
        """Return the newest value of one of the step counters. This changes nothing, so it needs no lock."""
        try:
            newest = (
                StepCounters.from_buffer_copy(self.in_flight[-1].read()) if self.in_flight else self.counters
            )
        except IndexError:  # Another thread has just caught up.
            newest = self.counters
        value: float = getattr(newest, field)
        return value

    def write(self, **fields: float) -> None:
        self.catch_up()
        for field, value in fields.items():
            setattr(self.counters, field, value)

    def note_skips(self) -> None:
        self.owes_warning |= self.counters.skips_in_a_row == _LONG_RUN

    def warn_of_skips(self) -> None:
        """Give any warning that is owed. It may be raised as an error, so call this only between steps."""
        if self.owes_warning:
            self.owes_warning = False
            warn_user(
                f"the last {_LONG_RUN} steps were all skipped because a gradient was NaN or infinite; "
                "the model is not learning",
                RuntimeWarning,
            )

    def live_rows(self) -> NDArray[np.float64]:
        """Return a copy of the rows of the tensors that take part in the run."""
        rows = self.rows()
        found: NDArray[np.float64] = rows[rows[:, 0] > 0]
        return found

    def _move_to(self, words: NDArray[np.float64]) -> None:
        self.words, self.counters, self.address = (
            words,
            StepCounters.from_buffer(words.data),
            address_of(words),
        )


class PathCounts(Counts):
    """The counts of an optimizer, which identifies its tensors by path."""

    def __init__(
        self,
        by_path: Mapping[str, int],
        carries: Sequence[str] = (),
        carried: Carried | None = None,
        **counters: float,
    ) -> None:
        super().__init__(len(carries), **counters)
        self.count_offsets: dict[str, int] = {}
        self.known = set(by_path)  # the paths that have been stepped, or were loaded with a count
        self.with_state: Collection[str] = self.known
        self._carries = carries
        for path, count in by_path.items():
            count_offset, own = self.count_offset(path), (carried or {}).get(path, {})
            self.of_tensors[count_offset:][: 1 + self.carried] = [
                count,
                *(own.get(name, math.nan) for name in carries),
            ]

    def count_offset(self, path: str) -> int:
        if path not in self.count_offsets:
            self.reserve((len(self.count_offsets) + 1) * (1 + self.carried))
            self.count_offsets[path] = count_offset = len(self.count_offsets) * (1 + self.carried)
            if self.carried:  # NaN marks a value as unset. In a Partition, the other parts' values stay so.
                self.catch_up()
                self.of_tensors[count_offset + 1 :][: self.carried] = math.nan
        return self.count_offsets[path]

    def carried_by(self, path: str) -> dict[str, float]:
        values = (
            self.of_tensors[self.count_offsets[path] + 1 :][: self.carried].tolist() if self.of(path) else []
        )
        return {
            name: value for name, value in zip(self._carries, values, strict=False) if not math.isnan(value)
        }

    def column_of(self, name: str) -> int:
        """Return a carried value's place in each tensor's row."""
        return 1 + self._carries.index(name)

    def greatest_carried(self, name: str) -> float:
        """Return the maximum of a carried value over all tensors, or NaN before the first step."""
        self.catch_up()
        return float(np.fmax.reduce(self.live_rows()[:, self.column_of(name)], initial=math.nan))

    def live_rows(self) -> NDArray[np.float64]:
        """Leave out paths whose state is gone. They keep their count, in case the state is put back."""
        rows = self.rows()
        is_live = rows[:, 0] > 0
        for path in self.known.difference(self.with_state):
            is_live[self.count_offsets[path] // (1 + self.carried)] = False
        found: NDArray[np.float64] = rows[is_live]
        return found

    def of(self, path: str) -> int:
        """Return the number of steps that a path has taken."""
        self.catch_up()
        return int(self.of_tensors[self.count_offsets[path]]) if path in self.known else 0

    def set_count(self, path: str, count: int) -> None:
        offset = self.count_offset(path)
        self.catch_up()
        self.of_tensors[offset] = count
        self.known.add(path)

    def start_over(self, path: str) -> None:
        if path in self.known:
            self.catch_up()
            self.of_tensors[self.count_offsets[path]] = 0
