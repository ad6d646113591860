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
from .stdlib import warn_user
from .work import StepCounters

_COUNTERS_WORDS = ctypes.sizeof(StepCounters) // WORD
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
        self.words = words
        self.counters = StepCounters.from_buffer(words.data)
        self.address = address_of(words)


class PathCounts(Counts):
    """The counts of an optimizer, which has a row for each path that it has met."""

    def __init__(self, columns: Mapping[str, int], **counters: float) -> None:
        """`columns` gives each carried number's place in a row. Column 0 is the count."""
        super().__init__(max(columns.values(), default=0), **counters)
        self.columns = columns
        self.count_offsets: dict[str, int] = {}
        self.carries: dict[str, Sequence[str]] = {}  # by path, since a Partition's parts share columns
        self.with_state: Collection[str] = ()

    def copy(self) -> "PathCounts":
        self.catch_up()
        copy = PathCounts(self.columns)
        copy._move_to(self.words.copy())
        copy.count_offsets.update(self.count_offsets)
        copy.carries.update(self.carries)
        return copy

    def count_offset(self, path: str) -> int:
        if path not in self.count_offsets:
            offset = len(self.count_offsets) * (1 + self.carried)
            self.reserve(offset + 1 + self.carried)
            self.count_offsets[path] = offset
            if self.carried:
                self.put(path, 0)
        return self.count_offsets[path]

    def of(self, path: str) -> int:
        """Return the number of steps that a path has taken."""
        self.catch_up()
        return int(self.of_tensors[self.count_offsets[path]]) if path in self.count_offsets else 0

    def carried_by(self, path: str) -> dict[str, float]:
        if not self.of(path):
            return {}
        row = self.of_tensors[self.count_offsets[path] :]
        values = {name: float(row[self.columns[name]]) for name in self.carries.get(path, ())}
        return {name: value for name, value in values.items() if not math.isnan(value)}

    def put(self, path: str, count: int, carried: Mapping[str, float] = {}) -> None:
        """Set a path's count and carried numbers. Those that are left out become NaN, which means unset."""
        offset = self.count_offset(path)
        self.catch_up()
        row = self.of_tensors[offset : offset + 1 + self.carried]
        row[0] = count
        row[1:] = math.nan
        if names := [name for name in carried if name in self.columns]:
            self.carries[path] = names
            row[[self.columns[name] for name in names]] = [carried[name] for name in names]

    def start_over(self, path: str) -> None:
        if self.of(path):
            self.put(path, 0)

    def greatest_carried(self, name: str) -> float:
        """Return the maximum of a carried value over all tensors, or NaN before the first step."""
        self.catch_up()
        return float(np.fmax.reduce(self.live_rows()[:, self.columns[name]], initial=math.nan))

    def live_rows(self) -> NDArray[np.float64]:
        """Leave out paths whose state is gone. They keep their count, in case their arrays are put back."""
        rows = self.rows()
        is_live = rows[:, 0] > 0
        for path in self.count_offsets.keys() - self.with_state:
            is_live[self.count_offsets[path] // (1 + self.carried)] = False
        found: NDArray[np.float64] = rows[is_live]
        return found
