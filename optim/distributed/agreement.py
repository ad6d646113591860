"""Checks that make all ranks fail together. A rank that raised alone would leave the others waiting."""

import contextlib
import hashlib
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

_SHARED_KINDS = (ValueError, TypeError, OSError, MemoryError)
_REPORT = struct.Struct("<?q7s")  # whether a rank failed, and digests of its facts and its flags
_NO_FLAGS = np.zeros(0, np.uint8)


def digest(facts: Sequence[str]) -> int:
    return int.from_bytes(hashlib.blake2b("\n".join(facts).encode(errors="replace"), digest_size=7).digest())


def require_close(comm: Any, values: Sequence[float], label: str) -> None:
    """Raise unless `values` are nearly equal on all ranks. Two machines' cosines may differ slightly."""
    if not values:
        return
    comm.Allgather(np.array(values, np.float64), everyones := np.empty((comm.Get_size(), len(values))))
    rows = everyones.tolist()
    for rank, row in enumerate(rows):
        if row != rows[0] and not np.allclose(row, rows[0], rtol=1e-9, atol=1e-15 * max(rows[0])):
            raise ValueError(f"the ranks differ: {label} are {rows[0]} on rank 0, and {row} on rank {rank}")


class Facts(list[str]):
    """The statements that all ranks must agree on.

    A long list is compared by its digest, and is spelt out only for the error message.
    """

    def __init__(self) -> None:
        self._spellers: dict[str, Callable[[], Iterable[str]]] = {}
        self.shared_report: bytes | None = None  # `together` sets this if even the flags agreed.
        self.flags = _NO_FLAGS  # These may differ. `together` sets each to its maximum over the ranks.

    def summarise(self, number: int, spell_out: Callable[[], Iterable[str]]) -> None:
        self.append(str(number))
        self._spellers[self[-1]] = spell_out

    def in_full(self) -> list[str]:
        return [
            line for fact in self for line in (self._spellers[fact]() if fact in self._spellers else [fact])
        ]


def holds_everywhere(comm: Any, facts: Facts | None) -> bool:
    """Return whether every rank passed facts, and the same ones. A mismatch does not raise."""
    report = _REPORT.pack(facts is None, digest(facts or ()), b"")
    comm.Allgather(report, everyones := bytearray(_REPORT.size * comm.Get_size()))
    return facts is not None and everyones == report * comm.Get_size()


@contextlib.contextmanager
def together(comm: Any) -> Iterator[Facts]:
    """Raise on every rank if the block raised on any, or if the facts that it listed differ."""
    facts = Facts()
    failure = None
    try:
        yield facts
    except Exception as error:
        failure = error
    flags = hashlib.blake2b(facts.flags.astype(np.uint8).tobytes(), digest_size=7).digest()
    report = _REPORT.pack(failure is not None, digest(facts), flags)
    comm.Allgather(report, everyones := bytearray(_REPORT.size * comm.Get_size()))  # Raw bytes are fastest.
    if failure is None and everyones == report * comm.Get_size():
        facts.shared_report = report
        return
    reports = list(_REPORT.iter_unpack(everyones))
    if any(failed for failed, *_ in reports):
        kind = next((kind for kind in _SHARED_KINDS if isinstance(failure, kind)), RuntimeError)
        failures = comm.allgather(failure and (kind, str(failure)))
        if failure:
            raise failure
        rank, (kind, message) = next((rank, found) for rank, found in enumerate(failures) if found)
        raise kind(f"on rank {rank}: {message}")
    for rank, theirs in enumerate(reports):
        if theirs[1] != reports[0][1]:
            first = set(comm.bcast(facts.in_full(), 0))
            other = set(comm.bcast(facts.in_full(), rank))
            raise ValueError(
                f"the ranks differ: only rank 0 has {sorted(first - other)[:3]}, "
                f"and only rank {rank} has {sorted(other - first)[:3]}"
            )
    from mpi4py import MPI

    comm.Allreduce(facts.flags, highest := np.empty_like(facts.flags), MPI.MAX)
    facts.flags = highest
