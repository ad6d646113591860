"""Worker threads that help the caller through the chunks of a pass.

Numba's `prange` is no use here: its spinning threads fight those of BLAS between matrix products, and it
survives neither a fork nor two Python threads. These workers sleep between steps and never take the GIL.
The caller works too and waits only for work already begun, so a worker that wakes late costs nothing.
"""

import ctypes
import os
from contextvars import ContextVar
from typing import Annotated

from ...common.records import Pointer, Record, record
from ...compiler.routines import address_of_routine, call_address, lasting, routine
from ...native.capi import (
    PyMem_RawMalloc,
    PyThread_acquire_lock_timed,
    PyThread_allocate_lock,
    PyThread_release_lock,
    PyThread_start_new_thread,
)
from .primitives import DEFAULT_FLOAT_MODE, Atomic, atomic_load, exchange, fetch_add, swap_float_mode
from .tiles import SCRATCH_BYTES

MAX_THREADS = 1024
_SPINS_BEFORE_NAPPING = 100_000
_NAP_MICROSECONDS = 20
# This spins for about 10 us: enough to catch the next pass or call, and too short to get in the way of BLAS.
_TRIES_BEFORE_SLEEPING = 250


@record
class _Worker(Record):
    lock: int  # the lock that it sleeps on, which is released to wake it
    asleep: Atomic


@record
class _PoolState(Record):
    """The state that the pool's threads share."""

    taken: Atomic  # 1 while a caller is using the workers
    loop: Atomic  # the address of the parallel loop in progress, or 0
    drain: int  # the address of `drain(loop, scratch, thread)`, which takes portions until none is left
    inside: Atomic  # the number of workers that may be touching `loop`
    never_free: int  # a lock that is always held, so that a timed wait on it is a short sleep
    most_threads: int
    spawned: Atomic
    workers: Annotated[Pointer[_Worker], MAX_THREADS]


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _default_threads() -> int:
    """Follow OMP_NUM_THREADS, by which launchers such as torchrun share the cores among their ranks."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min((int(outermost) if outermost.isdecimal() else 0) or len(usable_cores()), MAX_THREADS)


POOL: _PoolState = lasting(_PoolState)
POOL.most_threads = _default_threads()
# A caller may lower the limit for its own steps, without a change to any other thread's.
CALLERS_LIMIT = ContextVar("CALLERS_LIMIT", default=MAX_THREADS)


def _callers_limit() -> int:
    return CALLERS_LIMIT.get()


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
    """Run a worker thread: help with the current parallel loop, sleep until woken, and repeat."""
    worker = POOL.workers[number]
    scratch = PyMem_RawMalloc(SCRATCH_BYTES)
    if not scratch:
        return  # This worker is never marked asleep, so it is never woken and the others do its part.
    worker.lock = _held_lock()
    swap_float_mode(DEFAULT_FLOAT_MODE)  # A new thread inherits the mode of the thread that started it.
    while True:
        fetch_add(POOL.inside, 1)  # Count in before reading `loop`, so that the caller waits for us.
        loop = atomic_load(POOL.loop)
        if loop:
            call_address(POOL.drain, loop, scratch, number + 1)
        exchange(worker.asleep, 1)
        fetch_add(POOL.inside, -1)
        _await_work(worker.lock)


@routine
def spawn_workers(useful_threads: int) -> int:
    """Start any missing workers and return how many should help the caller, which must hold the GIL.

    `useful_threads` is the number of threads that the work can keep busy, including the caller.
    """
    wanted = min(useful_threads, POOL.most_threads) - 1
    if wanted > 0:
        wanted = min(wanted, _callers_limit() - 1)
    while atomic_load(POOL.spawned) < wanted:
        if not POOL.never_free:
            POOL.never_free = _held_lock()
        # Without a GIL, two callers may get here at once. The counter gives each worker its own number.
        number = fetch_add(POOL.spawned, 1)
        if number < MAX_THREADS:
            # gevent would turn a `threading.Thread` into a greenlet, and a worker never yields.
            # If no thread can be started, the caller does its part.
            PyThread_start_new_thread(address_of_routine(_serve), number)
    return wanted


@routine
def share_out(drain: int, loop: int, scratch: int, helpers: int) -> None:
    """Run `drain` on this thread and up to `helpers` workers. Return once no worker can touch `loop`."""
    shared = helpers > 0 and exchange(POOL.taken, 1) == 0  # Work alone if another thread has the pool.
    if shared:
        POOL.drain = drain
        exchange(POOL.loop, loop)
        for number in range(helpers):
            if exchange(POOL.workers[number].asleep, 0):
                PyThread_release_lock(POOL.workers[number].lock)
    call_address(drain, loop, scratch, 0)
    if shared:
        exchange(POOL.loop, 0)
        spins = 0
        while atomic_load(POOL.inside):
            spins += 1
            if spins > _SPINS_BEFORE_NAPPING:  # The worker has lost its core, and may need this one.
                PyThread_acquire_lock_timed(POOL.never_free, _NAP_MICROSECONDS, 0)
        exchange(POOL.taken, 0)


def _forget_workers() -> None:
    """Reset the pool in a forked child, which inherits none of the threads."""
    most_threads = POOL.most_threads
    ctypes.memset(ctypes.addressof(POOL), 0, ctypes.sizeof(POOL))
    POOL.most_threads = most_threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
