"""Worker threads that help the caller through a pass's tasks.

Numba's `prange` is no use here: its spinning threads fight those of BLAS between matrix products, and it
survives neither a fork nor two Python threads. These workers sleep between steps and never take the GIL.
The caller works too and waits only for tasks already begun, so a worker that wakes late costs nothing.
"""

import contextlib
import ctypes
import os
import threading
from typing import Annotated

from ...common.records import Pointer, Record, record
from ...compiler.routines import call_address, entry, lasting, routine
from ...native.capi import (
    PyEval_SaveThread,
    PyMem_RawMalloc,
    PyThread_acquire_lock_timed,
    PyThread_allocate_lock,
    PyThread_release_lock,
)
from .primitives import DEFAULT_FLOAT_MODE, Atomic, atomic_load, exchange, fetch_add, swap_float_mode
from .tiles import SCRATCH_BYTES

MAX_THREADS = 1024
_SPINS_BEFORE_NAPPING = 100_000
_NAP_MICROSECONDS = 20
# About 10 us: enough to catch the next pass or call, and too short to be in the way of BLAS.
_TRIES_BEFORE_SLEEPING = 250


@record
class _Worker(Record):
    lock: int
    asleep: Atomic


@record
class _Board(Record):
    """What the pool's threads share."""

    taken: Atomic
    sweep: Atomic
    drain: int  # `drain(sweep, scratch, thread)` does tasks until none is left
    inside: Atomic
    never_free: int  # a lock to nap on
    most_threads: int
    hired: int
    workers: Annotated[Pointer[_Worker], MAX_THREADS]


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


BOARD: _Board = lasting(_Board)
BOARD.most_threads = min(len(usable_cores()), MAX_THREADS)


@routine
def _held_lock() -> int:
    lock = PyThread_allocate_lock()
    PyThread_acquire_lock_timed(lock, 0, 0)
    return lock


@routine
def _await_work(lock: int) -> None:
    for _ in range(_TRIES_BEFORE_SLEEPING):
        if PyThread_acquire_lock_timed(lock, 0, 0):
            return
    PyThread_acquire_lock_timed(lock, -1, 0)


@routine
def _serve(number: int) -> None:
    own, scratch = BOARD.workers[number], PyMem_RawMalloc(SCRATCH_BYTES)
    if not scratch:
        return  # Never asleep, and so never woken: the others do its part.
    own.lock = _held_lock()
    swap_float_mode(DEFAULT_FLOAT_MODE)  # Not that of whichever thread started this one.
    PyEval_SaveThread()
    while True:
        fetch_add(BOARD.inside, 1)  # Before looking, so that the caller cannot leave unnoticed.
        sweep = atomic_load(BOARD.sweep)
        if sweep:
            call_address(BOARD.drain, sweep, scratch, number + 1)
        exchange(own.asleep, 1)
        fetch_add(BOARD.inside, -1)
        _await_work(own.lock)


def _start_worker(number: int) -> None:
    with contextlib.suppress(RuntimeError):  # The system allows no more threads; the caller does their part.
        threading.Thread(target=entry(_serve), args=(number,), name="fusestep", daemon=True).start()


@routine
def hire(useful_threads: int) -> int:
    """How many workers should help with work that can keep `useful_threads` busy. Needs the GIL."""
    wanted = min(useful_threads, BOARD.most_threads) - 1
    while BOARD.hired < wanted:
        if not BOARD.never_free:
            BOARD.never_free = _held_lock()
        BOARD.hired += 1  # First, so that no two workers get one place.
        _start_worker(BOARD.hired - 1)
    return wanted


@routine
def share_out(drain: int, sweep: int, scratch: int, helpers: int) -> None:
    """Returns when the sweep is done and no worker can touch it any more."""
    shared = helpers > 0 and exchange(BOARD.taken, 1) == 0  # Else another thread has the workers.
    if shared:
        BOARD.drain = drain
        exchange(BOARD.sweep, sweep)
        for number in range(helpers):
            if exchange(BOARD.workers[number].asleep, 0):
                PyThread_release_lock(BOARD.workers[number].lock)
    call_address(drain, sweep, scratch, 0)
    if shared:
        exchange(BOARD.sweep, 0)
        spins = 0
        while atomic_load(BOARD.inside):
            spins += 1
            if spins > _SPINS_BEFORE_NAPPING:  # The worker has lost its core, and may need this one.
                PyThread_acquire_lock_timed(BOARD.never_free, _NAP_MICROSECONDS, 0)
        exchange(BOARD.taken, 0)


def _forget_workers() -> None:
    most_threads = BOARD.most_threads
    ctypes.memset(ctypes.addressof(BOARD), 0, ctypes.sizeof(BOARD))
    BOARD.most_threads = most_threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
