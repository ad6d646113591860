"""`with` blocks that end even if a signal's handler raises as they are entered or left.

Python may run a handler before the first line of `__exit__`, where no `try` can catch its exception. But the
`with` statement then drops its reference to that method, which a weak reference can observe.
"""

import functools
import weakref
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Self

from ..kernels.interface import eager


class _WatchedExit:
    """An `__exit__` that gives each `with` statement an object of its own, and notes it in the scope."""

    def __get__(self, scope: "Scope | None", owner: type) -> Callable[..., None]:
        if scope is None:  # `ExitStack` looks the method up on the class.
            return Scope._exit
        method = functools.partial(Scope._exit, scope)
        scope._method = weakref.ref(method)
        return method


class Scope:
    """The base of such a context manager. A subclass's own `__enter__` calls this one first."""

    _method: Callable[[], Any] | None = None
    _watcher: Any = None

    if TYPE_CHECKING:

        def __exit__(self, *error: object) -> None: ...

    else:
        __exit__ = _WatchedExit()

    def _leave(self, has_failed: bool) -> None:
        """End the block. This is called again if it was interrupted."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        if self._method and (method := self._method()):
            self._watcher = weakref.ref(method, lambda _: self._exit(KeyboardInterrupt))
        return self

    @eager.untraced
    def _exit(self, error_type: object = None, *details: object) -> None:
        self._leave(has_failed=error_type is not None)
        self._watcher = None


class GeneratorScope(Scope):
    """Runs a generator up to its one `yield` on entry, and to its end on any exit."""

    def __init__(self, steps: Generator[None, None, None]) -> None:
        self._steps = steps

    @eager.untraced
    def __enter__(self) -> None:  # type: ignore[override]
        super().__enter__()
        next(self._steps)

    def _leave(self, has_failed: bool) -> None:
        next(self._steps, None)
