"""Worker threads that help the caller through a job's tasks.

Numba's `prange` is no use here: its spinning threads fight those of BLAS between matrix products, and it
survives neither a fork nor two Python threads. These workers sleep between jobs and never take the GIL.
The caller works too and waits only for tasks already begun, so a worker that wakes late costs nothing.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from numba import types

from ...api import options
from ...codegen.intrinsics import CELL, int64s, jitable
from .native import caller, compile_native
from .primitives import acquire, atomic_load, exchange, fetch_add, release
from .tiles import SCRATCH_BYTES

_MAX_THREADS = 1024
# The board that a pool's threads share. Each worker has two cells from _WORKERS on.
_TAKEN, _JOB, _DRAIN, _INSIDE, _NEVER_FREE, _WORKERS = range(6)
_LOCK, _ASLEEP = range(2)
_SPINS_BEFORE_NAPPING = 100_000
_NAP_MICROSECONDS = 20

DRAIN = types.void(types.int64, types.int64)  # (job, scratch): does tasks until none is left
_call_drain = caller(DRAIN)


def _c_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


# Never freed: a worker may still be running while the interpreter shuts down.
_allocate = _c_api("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
_new_lock = _c_api("PyThread_allocate_lock", ctypes.c_void_p)
_take_lock = _c_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)


def _held_lock() -> int:
    lock: int = _new_lock()
    _take_lock(lock, 0)
    return lock


def _serve(board: int, own: int, scratch: int) -> None:
    while True:
        fetch_add(board + _INSIDE * CELL, 1)  # Before looking, so that the caller cannot leave unnoticed.
        job = atomic_load(board + _JOB * CELL)
        if job:
            _call_drain(int64s(board)[_DRAIN], job, scratch)
        exchange(own + _ASLEEP * CELL, 1)
        fetch_add(board + _INSIDE * CELL, -1)
        acquire(int64s(own)[_LOCK], -1)


@jitable
def share_out(drain: int, job: int, scratch: int, board: int, helpers: int) -> None:
    """Returns when the job is done and no worker can touch it any more."""
    shared = helpers > 0 and exchange(board + _TAKEN * CELL, 1) == 0  # Else another thread has the workers.
    if shared:
        int64s(board)[_DRAIN] = drain
        exchange(board + _JOB * CELL, job)
        for worker in range(helpers):
            own = board + (_WORKERS + 2 * worker) * CELL
            if exchange(own + _ASLEEP * CELL, 0):
                release(int64s(own)[_LOCK])
    _call_drain(drain, job, scratch)
    if shared:
        exchange(board + _JOB * CELL, 0)
        spins = 0
        while atomic_load(board + _INSIDE * CELL):
            spins += 1
            if spins > _SPINS_BEFORE_NAPPING:  # The worker has lost its core, and may need this one.
                acquire(int64s(board)[_NEVER_FREE], _NAP_MICROSECONDS)
        exchange(board + _TAKEN * CELL, 0)


@cache
def _server() -> Callable[..., Any]:
    return compile_native(lambda: _serve, types.void(*[types.int64] * 3), "serve", entry="nogil").call


class _Pool:
    def __init__(self) -> None:
        size = _WORKERS + 2 * _MAX_THREADS
        self.board: int = _allocate(size, CELL)
        self._cells = (ctypes.c_int64 * size).from_address(self.board)
        self._cells[_NEVER_FREE] = _held_lock()
        self._workers = 0
        self._hiring = threading.Lock()

    def hire(self, wanted: int) -> int:
        """Start workers until there are `wanted`; returns how many can be used."""
        if self._workers < wanted:
            serve = _server()
            with self._hiring:
                while self._workers < wanted:
                    first = _WORKERS + 2 * self._workers
                    self._cells[first + _LOCK] = _held_lock()
                    arguments = (self.board, self.board + first * CELL, _allocate(SCRATCH_BYTES, 1))
                    self._workers += 1  # First, so that an interrupt cannot give two workers one place.
                    try:
                        threading.Thread(target=serve, args=arguments, name="fusestep", daemon=True).start()
                    except RuntimeError:  # The system allows no more threads; the caller does their part.
                        break
        return min(wanted, self._workers)


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


_pool = _Pool()
_threads = min(len(usable_cores()), _MAX_THREADS)


def _forget_workers() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


def helpers(useful_threads: int) -> tuple[int, int]:
    """The board, and how many workers should join a job that can keep `useful_threads` busy."""
    pool = _pool
    return pool.board, pool.hire(min(useful_threads, _threads) - 1)


def set_num_threads(n: int) -> None:
    """Use at most `n` threads, the caller's included, for CPU steps. Results do not depend on `n`."""
    global _threads
    if not 1 <= options.integer("the number of threads", n) <= _MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {_MAX_THREADS}, not {n}")
    _threads = int(n)


def get_num_threads() -> int:
    """The most threads that a CPU step uses: at first, the number of cores this process may run on."""
    return _threads
