"""Detects any edit to someone else's nested dicts and lists, at a cost of nanoseconds per item."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from ..common.records import Object, Pointer, address_of
from ..compiler.routines import entry_point, routine
from .capi import Out, PyDict_Next, PyList_Append, PyList_GetItem, PyObject_Size, PyType_IsSubtype, type_of

_ANY = 0


class Watch:
    """A snapshot of nested containers that compares their keys and values by address.

    It keeps no value alive, so a new value at an old value's address goes unnoticed.
    """

    def __init__(self, containers: Sequence[Any], matters: Callable[[Any, Any], bool] | None = None) -> None:
        """Take a snapshot of `containers`: first the root, then others that are values in earlier ones.

        `matters(dict, key)` says which of the dicts' values to compare: by default, all.
        """
        words = list[int]()
        self._keys = list[Any]()
        for container in containers:
            words += (
                (id(container), id(type(container)), len(container))
                if isinstance(container, dict | list)
                else (id(container), 0, 0)
            )
            if isinstance(container, dict):
                self._keys += container
                for key, value in dict.items(container):
                    words += (id(key), id(value) if not matters or matters(container, key) else _ANY)
            elif isinstance(container, list):
                words += map(id, container)
        self._words = np.array([*words, 0], np.int64)
        self._address = address_of(self._words)
        self._compare = entry_point(_compare)

    def holds(self, root: Any, values: list[Any] | None = None) -> bool:
        """Return whether nothing has changed, and append the dicts' values to `values` if it is given."""
        return bool(self._compare(self._address, root, values))

    def expect(self, new: Any, instead_of: Any) -> None:
        """Amend the snapshot, for an item of a list that has been replaced on purpose."""
        self._words[self._words == id(instead_of)] = id(new)


@routine
def _compare(words: Pointer[int], root: Object, values: Object) -> int:
    """Return 1 if the containers match the snapshot in `words`, and otherwise 0.

    Each container is found in its parent before its address is followed, which proves that it is alive.
    """
    if words[0] != cast(int, root):
        return 0
    out = Out()
    place = 0
    while words[place]:
        container = cast(Object, words[place])
        length = words[place + 2]
        if cast(int, type_of(container)) != words[place + 1] or PyObject_Size(container) != length:
            return 0
        is_dict = PyType_IsSubtype(type_of(container), dict)
        place = place + 3
        out.number[0] = 0
        for position in range(length):
            if not is_dict:
                if cast(int, PyList_GetItem(container, position)) != words[place]:
                    return 0
                place += 1
                continue
            if (
                not PyDict_Next(container, out.number, out.key, out.value)
                or cast(int, out.key[0]) != words[place]
            ):
                return 0
            if words[place + 1] != _ANY and cast(int, out.value[0]) != words[place + 1]:
                return 0
            if values is not None:
                PyList_Append(values, out.value[0])
            place += 2
    return 1
