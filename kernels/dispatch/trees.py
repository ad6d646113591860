"""The index of a tree's paths. The compiled tree walk calls it for a new path or type, and for errors."""

from typing import Any, NoReturn

import numpy as np

from ..common.limits import shown
from ..common.records import object_at
from ..native import walk
from ..native.context import TreeCalls
from ..native.keep_alive import KeepAlive
from .containers import LARGE_TREE, check_holder, check_size, children_of, role_of
from .tables import Tables

_SIDES = {walk.PARAMS: "params", walk.GRADS: "grads"}


class PathIndex(TreeCalls):
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._context = tables.context
        self._tensors = tables.tensors
        self._paths = tables.paths
        self.index_of: dict[str, int] = {}
        self._tries: list[dict[str, int]] = []
        self._containers: tuple[dict[type, int], ...] = ({}, {})  # without and with own gradients
        self.expect(has_own_gradients=False, is_accumulated=False)

    def expect(self, has_own_gradients: bool, is_accumulated: bool) -> None:
        """Say where the next walk will find the gradients: in a tree, in the leaves, or in a dict of sums."""
        self.has_own_gradients = self._context.has_own_gradients = has_own_gradients
        self._context.containers = id(self._containers[has_own_gradients])
        self.is_accumulated = self._context.is_accumulated = is_accumulated

    def classify(self, value: Any) -> int:
        has_own_gradients = self.has_own_gradients
        return self._containers[has_own_gradients].setdefault(type(value), role_of(value, has_own_gradients))

    def as_dict(self, keep_alive: KeepAlive, branch: Any, side: int) -> int:
        """Return the address of a new dict of the branch's children, which `keep_alive` holds."""
        keep_alive.append(children_of(branch, side == walk.PARAMS, self.has_own_gradients))
        return id(keep_alive[-1])

    def child(self, parent: int, key: str) -> int:
        """Register the child of `parent` under a dict key, and return its tensor index."""
        index = self._index(str.__str__(key) if parent == walk.ROOT else f"{self._paths[parent]}/{key}")
        tensor = self._tensors[parent]
        if not tensor.children:
            self._tries.append({})
            tensor.children = id(self._tries[-1])
        object_at(tensor.children)[key] = index
        if not self._tensors[index].key and self._tensors[index].parent == parent:
            self._tensors[index].key = id(key)  # The dict above keeps it alive.
        return index

    def item(self, parent: int, position: int) -> int:
        """Register the child of `parent` at a position in a sequence, and return its tensor index."""
        index = self._index(str(position) if parent == walk.ROOT else f"{self._paths[parent]}/{position}")
        self._tensors[index].position = position + 1
        return index

    def _index(self, path: str) -> int:
        if path not in self.index_of:
            if path.count("/") > walk.DEEPEST:
                raise ValueError(
                    f"the path {shown(path)} is nested too deeply: the limit is {walk.DEEPEST:,} slashes"
                )
            missing = [path]  # A key may itself have slashes, so the branches above it may be new too.
            while "/" in missing[-1] and (above := missing[-1].rpartition("/")[0]) not in self.index_of:
                missing.append(above)
            for new in reversed(missing):
                self._add(new)
        return self.index_of[path]

    def _add(self, path: str) -> None:
        index = len(self._paths)
        if index >= LARGE_TREE and index.bit_count() == 1:  # The whole is measured as the table doubles.
            self.check_size()
        above, slash, _ = path.rpartition("/")
        self.index_of[path] = index
        self._paths.append(path)
        self._tables.reserve(index + 1)
        self._tensors[index].parent = self.index_of[above] if slash else walk.ROOT

    def check_size(self) -> None:
        side = self._context.walked_side
        check_size(_SIDES[side], object_at(self._context.walked), self.has_own_gradients)

    def check_holder(self, index: int, leaf: Any) -> None:
        check_holder(leaf, self._paths[index])
        self._tensors[index].holder_type = id(type(leaf))

    def refuse_root(self, side: int, tree: Any) -> NoReturn:
        raise TypeError(f"{_SIDES[side]} is a {type(tree).__name__}; make it a list or a dict first")

    def refuse_leaf(self, index: int, leaf: Any) -> NoReturn:
        raise TypeError(
            f"parameter {self._paths[index]!r} is a {type(leaf).__name__}, which has no .grad; pass the "
            "gradients too, as in step(params, grads), or leaves with their own, as in model.parameters()"
        )

    def refuse_cycle(self, side: int) -> NoReturn:
        raise ValueError(f"{_SIDES[side]} contains itself (a cycle), or is nested too deeply")

    def refuse_repeated_path(self, side: int, index: int) -> NoReturn:
        raise ValueError(
            f"two leaves of {_SIDES[side]} have the same path {self._paths[index]!r}; rename one"
        )

    def refuse_lone_array(self, side: int) -> NoReturn:
        raise ValueError(
            f"{_SIDES[side]} is a single array (path '0'), but {_SIDES[1 - side]} is a nest; "
            "they must mirror each other"
        )

    def refuse_missing_gradient(self, index: int) -> NoReturn:
        raise ValueError(f"grads has no entry for parameter {self._paths[index]!r}; pass None to skip it")

    def refuse_stray_gradient(self) -> NoReturn:
        tensors = self._tensors.columns()
        serial = self._context.serial
        stray = (
            (tensors["grad_serial"] == serial)
            & (tensors["param_serial"] != serial)
            & (tensors["grad"] != id(None))
        )
        path = self._paths[np.argmax(stray)]
        if self.is_accumulated:
            raise ValueError(
                f"earlier calls have summed gradients for {path!r}, but the call that applies them lacks "
                "that parameter; pass it, with None for its gradient"
            )
        raise ValueError(f"grads has an entry {path!r}, but params has none")
