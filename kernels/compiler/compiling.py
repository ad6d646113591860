"""What surrounds each compilation: a lock, and a line in the log, since a first step can take seconds."""

import contextlib
import gc
import logging
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from numba.core import config
from numba.core.compiler_lock import global_compiler_lock

from ..common.signals import signals_deferred

_LOGGER = logging.getLogger("fusestep")


class Subject(NamedTuple):
    """The algorithm or variant that a kernel is compiled for."""

    label: str = ""  # for the log
    identity: object = ()  # It is equal for subjects that compile to the same code, in any process.
    is_cacheable: bool = True


NO_SUBJECT = Subject()


@contextlib.contextmanager
def logged(what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    _LOGGER.info("compiled %s in %.2f s", what, time.perf_counter() - start)


def kernel_name(device: str, identity: tuple[object, ...], subject: Subject) -> str:
    """Name a kernel by the words in its identity, such as its pass and dtype, and by what it is for."""
    words = ", ".join(word for word in identity if isinstance(word, str))
    return f"the {device} kernel ({words})" + (subject.label and f" for {subject.label}")


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Hold Numba's compiler lock, and defer signal handlers.

    LLVM calls back into Python, where an exception from a signal handler would be lost and would crash LLVM.
    """
    if config.DISABLE_JIT:
        raise RuntimeError(
            "fusestep's kernels exist only compiled, so it cannot run with NUMBA_DISABLE_JIT set"
        )
    with global_compiler_lock, signals_deferred():
        was_collecting = gc.isenabled()
        gc.disable()  # Collections would take a tenth of a compilation's time.
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()


if hasattr(os, "register_at_fork"):  # A fork waits for any other thread's compilation to end.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
