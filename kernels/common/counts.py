"""An optimizer's ledger and each tensor's count, as one block of memory that the step itself writes."""

import collections
import ctypes
import math
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from .records import CELL, address_of
from .signals import signals_deferred
from .tables import Ledger
from .warning import warn_user

_LEDGER_CELLS = ctypes.sizeof(Ledger) // CELL
_LONG_RUN = 25  # A dynamic scale may skip 16 steps on its way down from 2**16.


class Receipt(Protocol):
    """A copy of the counts, and then of the jobs' norms, that is on its way back from a device."""

    def done(self) -> bool: ...
    def read(self) -> bytes: ...


class Counts:
    """While `in_flight` has receipts, `sender`'s device is ahead of this copy."""

    def __init__(self, carried: int = 0, **ledger: float) -> None:
        """`carried`: how many coefficients follow each count."""
        self.carried = carried
        self.in_flight: collections.deque[Receipt] = collections.deque()
        self.sender: object = None
        defaults = {
            "loss_scale": 1,
            "factor": 1,
            "growth": 1,
            "backoff": 1,
            "interval": math.inf,
        }
        self._move_to(np.frombuffer(bytearray(Ledger(**defaults | ledger))))

    @property
    def of_tensors(self) -> NDArray[np.float64]:
        """By counter: the steps in which each tensor has had a gradient."""
        return self.cells[_LEDGER_CELLS:]

    def rows(self) -> NDArray[np.float64]:
        """For each tensor: its count, and what it carries."""
        return self.of_tensors.reshape(-1, 1 + self.carried)

    def reserve(self, counters: int) -> None:
        if counters > len(self.cells) - _LEDGER_CELLS:
            self.catch_up()
            self._move_to(np.concatenate((self.cells, np.zeros(counters))))

    def catch_up(self, wait: bool = True) -> None:
        if self.in_flight:
            with signals_deferred():  # A handler that caught up in between would be set back.
                while self.in_flight and (wait or self.in_flight[0].done()):
                    self.cells[:] = np.frombuffer(self.in_flight[0].read(), count=len(self.cells))
                    self.in_flight.popleft()
                    self.warn_of_a_long_run()

    def newest_ledger(self) -> Ledger:
        """Changes nothing, so it needs no lock."""
        try:
            return Ledger.from_buffer_copy(self.in_flight[-1].read()) if self.in_flight else self.ledger
        except IndexError:  # Another thread has just caught up.
            return self.ledger

    def warn_of_a_long_run(self) -> None:
        if self.ledger.skips_in_a_row == _LONG_RUN:
            warn_user(
                f"the last {_LONG_RUN} steps were all skipped because a gradient was NaN or infinite; "
                "the model is not learning",
                RuntimeWarning,
            )

    def _move_to(self, cells: NDArray[np.float64]) -> None:
        self.cells, self.ledger, self.address = cells, Ledger.from_buffer(cells.data), address_of(cells)
