"""Keeps Python's signal handlers out of work that takes several calls and must not be left half done."""

import _signal  # type: ignore[import-not-found]  # The public wrappers take a microsecond for each signal.
import contextlib
import ctypes
import itertools
import os
import threading
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0
_Action = ctypes.c_char * 256  # room for any system's struct sigaction
_are_deferred = False


class signals_deferred:
    """A context manager that postpones Python's signal handlers until it exits.

    Masking the signals would not work, because any other thread may receive them.
    """

    def __enter__(self) -> None:
        global _are_deferred
        self._handlers: dict[int, Any] = {}
        self._arrived: list[tuple[int, Any]] = []
        self._is_over = _are_deferred or threading.current_thread() is not threading.main_thread()
        if self._is_over:
            return
        handlers = list(map(_signal.getsignal, _SIGNALS))
        try:
            for number, handler in itertools.compress(
                zip(_SIGNALS, handlers, strict=True), map(callable, handlers)
            ):
                _sigaction(number, None, action := _Action())
                self._handlers[number] = handler, action
                _set_handler(number, self._note, action)
        except BaseException:
            self.__exit__()
            raise
        _are_deferred = True

    def __exit__(self, *error: object) -> None:
        global _are_deferred
        if self._is_over:
            return
        _are_deferred = False
        try:
            for number, (handler, action) in self._handlers.items():
                _set_handler(number, handler, action)
        finally:
            self._is_over = True
            if self._arrived:
                with contextlib.ExitStack() as replays:  # Each runs, even if an earlier one raises.
                    for number, frame in reversed(self._arrived):
                        replays.callback(self._handlers[number][0], number, frame)

    def _note(self, number: int, frame: Any) -> None:
        if self._is_over:  # A signal interrupted `__exit__` before it had restored this handler.
            self._handlers[number][0](number, frame)
        else:
            self._arrived.append((number, frame))


def _set_handler(number: int, handler: Any, action: Any) -> None:
    """Replace only the Python-level handler of a signal.

    The operating system's `action` is put back, since a C library or `siginterrupt` may have changed it.
    """
    _signal.signal(number, handler)
    _sigaction(number, action, None)
