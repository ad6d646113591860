"""Snapshots of an algorithm's functions, with a digest of all that they can reach.

Numba bakes globals into machine code, and its own cache notices neither a changed global nor an edited
helper. What is compiled here is the snapshot, so the digest describes it exactly.
"""

import dis
import hashlib
import inspect
import types
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from ..common.stdlib import lazy
from .intrinsics import Compiled, jitable

# Their versions are in every cache key, so a name is enough to describe what comes from them.
_LIBRARIES = {"builtins", "math", "cmath", "operator", "_operator", "numpy", "numba"}
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), type(...), np.generic, np.dtype)


def _from_library(value: Any) -> bool:
    module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return isinstance(value, np.ufunc) or str(module).partition(".")[0] in _LIBRARIES


def _names(code: types.CodeType, *operations: str) -> list[str]:
    direct = [step.argval for step in dis.get_instructions(code) if step.opname in operations]
    nested = [
        name for const in code.co_consts if inspect.iscode(const) for name in _names(const, *operations)
    ]
    return list(dict.fromkeys(direct + nested))


class Snapshot:
    """A copy of a plain function and its helpers, as they were when the snapshot was made."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.cacheable = True
        self._copies: dict[Any, types.FunctionType] = {}
        self._facts: list[Any] = []
        self._function = self._capture(function)
        self.digest = hashlib.sha256(repr(self._facts).encode()).hexdigest()[:32]

    @property
    def raises(self) -> bool:
        return any(_names(copy.__code__, "RAISE_VARARGS") for copy in self._copies.values())

    @lazy
    def compilable(self) -> Compiled:
        for copy in self._copies.values():
            # Machine code from different processes meets in one linker, where equal names are merged.
            copy.__qualname__ = f"{copy.__name__}_{self.digest}"
            jitable(copy)
        compilable: Compiled = self._function
        return compilable

    def _capture(self, value: Any) -> Any:
        """Add `value` to the digest's facts, and return what compiled code should see in its place."""
        value = getattr(value, "py_func", value)  # An @njit helper is compiled afresh, for either target.
        if inspect.isfunction(value) and not _from_library(value):
            return self._copy(value)
        if inspect.iscode(value):
            self._facts.append((value.co_code, value.co_names, value.co_varnames, value.co_argcount))
            self._capture(value.co_consts)
        elif isinstance(value, tuple):
            self._facts.append((getattr(value, "_fields", None), len(value)))
            for item in value:
                self._capture(item)
        elif isinstance(value, np.ndarray):
            value = value.copy()
            self._facts.append((value.dtype, value.shape, value.tobytes()))
        elif isinstance(value, _CONSTANTS):
            exact = value.tobytes() if isinstance(value, np.generic) else value
            self._facts.append((type(value).__name__, exact))
        elif isinstance(value, type) and hasattr(value, "_fields"):
            self._facts.append((value.__name__, value._fields))
            self._capture(tuple(getattr(value, "_field_defaults", {}).values()))
        elif hasattr(value, "__name__") and _from_library(value):
            self._facts.append((getattr(value, "__module__", None), value.__name__))
        else:  # Anything else, such as a user's object, could change without changing the digest.
            self.cacheable = False
            self._facts.append(uuid.uuid4())
        return value

    def _copy(self, function: types.FunctionType) -> types.FunctionType:
        if function in self._copies:
            self._facts.append(list(self._copies).index(function))
            return self._copies[function]
        code = function.__code__
        scope = {"__name__": __name__}
        cells = [types.CellType() for _ in code.co_freevars]
        copy = types.FunctionType(code, scope, function.__name__, function.__defaults__, tuple(cells))
        self._copies[function] = copy
        self._capture((code, function.__defaults__))
        attributes = _names(code, "LOAD_ATTR", "LOAD_METHOD")
        for name in _names(code, "LOAD_GLOBAL"):
            if name in function.__globals__:
                self._facts.append(name)
                scope[name] = self._reach(function.__globals__[name], attributes)
        for new, old in zip(cells, function.__closure__ or (), strict=True):
            new.cell_contents = self._reach(old.cell_contents, attributes)
        return copy

    def _reach(self, value: Any, attributes: list[str]) -> Any:
        """Capture a value as `_capture` does, but keep only the `attributes` of a user's module."""
        if not inspect.ismodule(value) or _from_library(value):
            return self._capture(value)
        stand_in = types.ModuleType(value.__name__)
        for name in attributes:
            if name in vars(value):
                self._facts.append((value.__name__, name))
                rest = [other for other in attributes if other != name]  # Modules may import each other.
                setattr(stand_in, name, self._reach(vars(value)[name], rest))
        return stand_in
