"""Warnings about steps that are legal but probably a mistake. Routines spot the signs; this confirms them."""

import weakref
from typing import Any

from ..arrays.buffers import describe, is_sparse, is_torch
from ..common.records import object_at
from ..common.stdlib import warn_user
from ..native.context import WarningCalls
from .tables import Tables

_MESSAGES = {
    "shared": "the paths {} have gone back to arrays that they had before, so several arrays share one "
    "state; step them together in one list or dict, under names of their own, or with an optimizer each",
    "moved": "the arrays at {} were under other paths in an earlier step, but state follows the path, so "
    "they get another array's state or none; keep each in its place, with None for a missing gradient",
    "stale": "the gradients bound or passed for {} were those parameters' .grad, but are not any more, as "
    "after zero_grad(), so old values are applied; pass the current .grad at each step, or clear the "
    "gradients with zero_grads=True",
    "frozen": "the parameters {} have requires_grad=False, but go on moving, since they are stepped with "
    "their .grad; set it to None, or pass None for them",
}
_MOST_ARRAYS, _DEATHS = 1024, 8
_NO_ARRAY = (0, 0)


def memory_of(array: Any, address: int) -> tuple[Any, int]:
    """Return the owner of an array's memory and a position in it, which outlast any temporary view."""
    if is_torch(array):
        return array.untyped_storage(), address - array.untyped_storage().data_ptr()
    while (base := getattr(array, "base", None)) is not None and type(base).__weakrefoffset__:
        array = base
    return array, address


def _is_own_gradient(param: Any, grad: Any) -> bool:
    """Return whether `grad` is `param.grad`, or starts at the same address."""
    if not getattr(param, "is_leaf", True) or (attached := getattr(param, "grad", None)) is None:
        return False
    try:
        return attached is grad or describe(attached, "").address == describe(grad, "").address
    except (TypeError, ValueError):
        return False


def _is_parameter(tensor: Any) -> bool:
    return any(kind.__name__ == "Parameter" for kind in type(tensor).__mro__)


class _Identity:
    """Recognises an array without keeping it alive.

    A weak reference to a torch tensor would make `torch.utils.swap_tensors` refuse it, so this refers to the
    tensor's storage.
    """

    def __init__(self, array: Any) -> None:
        self._id, self._anchor = id(array), weakref.ref(self._anchor_of(array))

    def matches(self, array: Any) -> bool:
        return id(array) == self._id and self._anchor() is self._anchor_of(array)

    @staticmethod
    def _anchor_of(array: Any) -> Any:
        return array.untyped_storage() if is_torch(array) and not is_sparse(array) else array


class _History:
    """The arrays that have been passed under one path."""

    def __init__(self) -> None:
        self._owners: dict[tuple[int, int], weakref.ref[Any]] = {}
        self.last, self._deaths = _NO_ARRAY, 0

    def has_returned(self, owner: Any, place: int) -> bool:
        """Record this step's array, and return whether the path has come back to it from another one."""
        key, last = (id(owner), place), self._owners.get(self.last)
        self._deaths = self._deaths + 1 if last is not None and last() is None else 0
        returned = key != self.last and self.has_had(owner, place)
        self._owners[key], self.last = weakref.ref(owner), key
        return returned

    def has_had(self, owner: Any, place: int) -> bool:
        return (known := self._owners.get((id(owner), place))) is not None and known() is owner

    @property
    def is_worth_keeping(self) -> bool:
        """Return False once it is clear that every step brings a new array."""
        return self._deaths < _DEATHS and len(self._owners) < _MOST_ARRAYS


class Usage:
    """What an optimizer has noticed about how it is used. This outlasts its dispatchers."""

    def __init__(self) -> None:
        self.is_watched = True  # A framework that keeps the state has conventions of its own.
        self.gradients: dict[str, _Identity] = {}  # those that were their parameter's `.grad`
        self.warned_of: set[str] = set()

    def warn_once(self, key: str, message: str) -> None:
        if key not in self.warned_of:
            self.warned_of.add(key)
            warn_user(message)


class UsageWarnings(WarningCalls):
    def __init__(self, tables: Tables) -> None:
        self._paths, self._tensors, self._tables = tables.paths, tables.tensors, tables
        self.usage = Usage()
        self.found: dict[str, list[str]] = {}  # paths, by the key of their message
        self._histories: dict[str, _History] = {}
        self._homes: dict[tuple[int, int], str] = {}  # the path that each array was last under
        self._trained: dict[str, _Identity] = {}  # the torch parameters that required a gradient

    def give(self) -> None:
        """Warn of each new finding."""
        while self.found:
            kind, paths = self.found.popitem()
            # One filtered list moves other arrays in every step, so that is said only once.
            keys = {path: kind if kind == "moved" else f"{kind} {path}" for path in paths}
            if new := [path for path, key in keys.items() if key not in self.usage.warned_of]:
                self.usage.warned_of.update(keys.values())
                warn_user(_MESSAGES[kind].format(new[:5]))

    def note_gradients(self) -> None:
        """Start watching this step's gradients, which will be passed again."""
        for index in self._tables.leaves():
            self._note_gradient(index)

    def register(self, index: int, has_state: bool, brings_gradient: bool) -> None:
        """Start looking out for mistakes with a tensor that has just been given its state."""
        if not self.usage.is_watched:
            return
        path, tensor = self._paths[index], self._tensors[index]
        param = object_at(tensor.param)
        if has_state and path not in self._histories:
            self._histories[path] = _History()
            self.param_moved(index)
        if brings_gradient:  # A gradient read from the leaf is never stale, nor that of a frozen layer.
            return
        if is_torch(param) and (getattr(param, "requires_grad", False) or _is_parameter(param)):
            self._trained[path], tensor.may_freeze = _Identity(param), True
        self._note_gradient(index)

    def _note_gradient(self, index: int) -> None:
        path, tensor = self._paths[index], self._tensors[index]
        param, grad = object_at(tensor.param), object_at(tensor.grad)
        if tensor.param_type != id(type(param)):
            tensor.param_type, tensor.may_freeze = id(type(param)), tensor.may_freeze and is_torch(param)
        was_own = path in self.usage.gradients and self.usage.gradients[path].matches(grad)
        if is_torch(param) and type(grad).__weakrefoffset__ and (was_own or _is_own_gradient(param, grad)):
            self.usage.gradients[path], tensor.own_gradient = _Identity(grad), id(grad)

    def param_moved(self, index: int) -> None:
        """Record a warning if the path has gone back to an earlier array, or has another path's."""
        path, tensor = self._paths[index], self._tensors[index]
        history, tensor.is_followed = self._histories[path], False
        if tensor.reading.size:
            owner, place = memory_of(object_at(tensor.param), tensor.reading.address)
            if type(owner).__weakrefoffset__:
                if self._displaces(path, owner, place):
                    self.found.setdefault("moved", []).append(path)
                self._homes[id(owner), place] = path
                if history.has_returned(owner, place):
                    self.found.setdefault("shared", []).append(path)
                    return
        tensor.is_followed = history.is_worth_keeping

    def forget(self, path: str) -> None:
        """Note that the user has edited a path's state, and may have moved it along with the array."""
        if path in self._histories:
            self._homes.pop(self._histories[path].last, None)

    def _displaces(self, path: str, owner: Any, place: int) -> bool:
        """Return whether an array has left another path, and either path has changed arrays.

        One buffer that is staged under many paths in turn is no mistake.
        """
        key = (id(owner), place)
        former = self._histories[self._homes.get(key, path)]
        if former is self._histories[path] or not former.has_had(owner, place):
            return False
        return former.last != key or self._histories[path].last not in (key, _NO_ARRAY)

    def gradient_differs(self, index: int) -> None:
        """Record a warning if the gradient passed was once the parameter's `.grad` but is not any more."""
        path, tensor = self._paths[index], self._tensors[index]
        grad = object_at(tensor.grad)
        if not self.usage.gradients[path].matches(grad):  # A different object has reused the address.
            tensor.own_gradient = 0
        elif not _is_own_gradient(object_at(tensor.param), grad):
            tensor.own_gradient = 0
            self.found.setdefault("stale", []).append(path)

    def param_is_frozen(self, index: int) -> None:
        """Record a warning if a parameter with `requires_grad=False` is still stepped with its `.grad`."""
        path, tensor = self._paths[index], self._tensors[index]
        param = object_at(tensor.param)
        if not self._trained[path].matches(param) and not _is_parameter(param):
            tensor.may_freeze = False
        elif _is_own_gradient(param, object_at(tensor.grad)):
            tensor.may_freeze = False
            self.found.setdefault("frozen", []).append(path)
