"""Keeps Python's signal handlers out of work that takes several calls and must not be left half done."""

import _signal  # type: ignore[import-not-found]  # The public wrappers take a microsecond for each signal.
import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0
_are_deferred = False


def _set_handler(number: int, handler: Any) -> None:
    """Python's alone. What the system has stays, since a C library or `siginterrupt` may have changed it."""
    action = ctypes.create_string_buffer(256)
    _sigaction(number, None, action)
    _signal.signal(number, handler)
    _sigaction(number, action, None)


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Handlers run on the way out. Masking the signals would not do: any other thread may receive them."""
    global _are_deferred
    if _are_deferred or threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {
        n: own for n, own in zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True) if callable(own)
    }
    arrived: list[tuple[int, Any]] = []
    is_over = False

    def note(number: int, frame: Any) -> None:
        if is_over:  # A signal cut the restoring short.
            handlers[number](number, frame)
        else:
            arrived.append((number, frame))

    try:
        for number in handlers:
            _set_handler(number, note)
        _are_deferred = True
        yield
    finally:
        _are_deferred = False
        with contextlib.ExitStack() as replays:  # Each runs, even if an earlier one raises.
            try:
                for number, handler in handlers.items():
                    _set_handler(number, handler)
            finally:
                is_over = True
                for number, frame in reversed(arrived):
                    replays.callback(handlers[number], number, frame)
