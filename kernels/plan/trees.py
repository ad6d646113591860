"""A plan for trees of arrays, which knows its tensors by path. `walk.py` calls most of these methods."""

from collections.abc import Iterator, Mapping, MappingView, Sequence
from typing import Any, NoReturn

import numpy as np
import optree

from ..codegen.definition import Algorithm
from ..codegen.routines import entry
from ..common.counts import Counts
from ..common.layout import Layout, extent
from ..common.records import CELL, address_of, object_at
from ..common.tables import FIRST_SLOT, GRAD
from ..interop.reader import Held
from . import checks, rows, walk
from .plan import Plan

_SIDES = {walk.PARAMS: "params", walk.GRADS: "grads"}


def _role(value: Any) -> int:
    """Mappings other than dicts are leaves, and so refused: some, such as an .npz file, hand out copies."""
    kind = type(value)
    if kind is dict:
        return walk.DICT
    if kind in (list, tuple) or optree.is_namedtuple(value):
        return walk.SEQUENCE
    if isinstance(value, dict | list | tuple) or not optree.tree_is_leaf(value, none_is_leaf=True):
        return walk.OTHER_BRANCH
    return walk.NO_ROOT if isinstance(value, Iterator | MappingView | Mapping) else walk.LEAF


def _children(branch: Any) -> dict[Any, Any]:
    """By key, in the user's order, so that a tied weight's first path is the one that was written first."""
    registration = optree.register_pytree_node.get(type(branch))
    if registration is not None and registration.kind == optree.PyTreeKind.CUSTOM:
        children, _, keys, *_ = optree.tree_flatten_one_level(branch, none_is_leaf=True)
        return dict(zip(keys, children, strict=True))
    return {key: branch[key] for key in branch} if isinstance(branch, dict) else dict(enumerate(branch))


def in_new_containers(tree: Any) -> Any:
    """The same leaves under the same paths. The tree must have been walked, which finds any cycle."""
    if (role := _role(tree)) in (walk.LEAF, walk.NO_ROOT):
        return tree
    children = {key: in_new_containers(child) for key, child in _children(tree).items()}
    return list(children.values()) if role == walk.SEQUENCE else children


class TreePlan(Plan):
    def __init__(self, algorithm: Algorithm | None, counts: Counts, guarded: bool) -> None:
        super().__init__(algorithm, counts, guarded)
        self.paths, self.index_of = [""], dict[str, int]()
        self._state_arrays: dict[int, Sequence[Any]] = {}
        self._tables: dict[int, tuple[bytes, Layout]] = {}  # that Rows have come for
        self._tries: list[dict[str, int]] = []
        self._containers: dict[type, int] = {}
        self.frame.containers, self.frame.shares_state, self.frame.skips_none = (
            id(self._containers),
            True,
            True,
        )
        self.reserve(2)
        self._fill = entry(walk.fill)

    def fill(self, held: Held, params: Any, grads: Any, zero_grads: bool, with_jobs: bool = True) -> None:
        """Make this step's frame. After any exception, the plan is of no more use."""
        self._fill(self.address, self, held, params, grads, zero_grads, with_jobs)

    def leaf_paths(self) -> list[str]:
        return [self.paths[index] for index in self.leaves().tolist()]

    def set_state(
        self, index: int, template: int, group: int, counter: int, noise_key: int, arrays: Sequence[Any]
    ) -> None:
        """The arrays are in the order of the template's slots, and then any residual."""
        tensor: Any = self.tensors[index]
        tensor.template, tensor.group, tensor.counter, tensor.noise_key = template, group, counter, noise_key
        self._state_arrays[index] = arrays
        tensor.state[: len(arrays)] = [*map(id, arrays)]
        tensor.state_count, tensor.ready = len(arrays), True

    def forget_state(self, path: str) -> None:
        """The tensor will be adopted again."""
        if (index := self.index_of.get(path)) is not None:
            self.tensors[index].ready = False
            self._state_arrays.pop(index, None)

    def has_state(self, index: int) -> bool:
        raise NotImplementedError

    def check_tie(self, owner: int, index: int) -> None:
        """Refuse to treat the two as one weight, if there is a reason."""
        raise NotImplementedError

    def label(self, index: int, operand: int) -> str:
        if operand < FIRST_SLOT:
            return f"{'gradient' if operand == GRAD else 'parameter'} {self.paths[index]!r}"
        owner = self.tensors[index].owner
        names = (*self.templates[self.tensors[owner].template].slots, "residual")
        return f"the state {names[operand - FIRST_SLOT]!r} of {self.paths[owner]!r}"

    def sum_rows(self, held: Held, index: int) -> None:
        tensor, label = self.tensors[index], self.label(index, GRAD)
        if self._tables.get(index, (b"",))[0] != (
            outline := bytes(tensor.reading)[CELL:]
        ):  # All but the address.
            self._tables[index] = outline, self.param_of(held, index).layout
        given, table = object_at(tensor.grad), self._tables[index][1]
        values = rows.describe_values(given, label, table)
        tensor.cleared_high = 0
        if self.work.zero_grads:
            checks.check_writable(values.layout, f"with zero_grads, {label}")
            held.cleared[index] = values
            if values.layout.size:
                tensor.cleared_low, tensor.cleared_high = (
                    values.address + end for end in extent(values.layout)
                )
        indices, sums = rows.coalesce(given.indices, values, label, table)
        held += (indices, sums)
        tensor.row_indices, tensor.row_sums = address_of(indices), id(sums)

    def classify(self, value: Any) -> int:
        return self._containers.setdefault(type(value), _role(value))

    def as_dict(self, held: Held, branch: Any) -> int:
        held.append(_children(branch))
        return id(held[-1])

    def child(self, parent: int, key: str) -> int:
        index = self._index(str.__str__(key) if parent == walk.ROOT else f"{self.paths[parent]}/{key}")
        tensor = self.tensors[parent]
        if not tensor.children:
            self._tries.append({})
            tensor.children = id(self._tries[-1])
        object_at(tensor.children)[key] = index
        if not self.tensors[index].key and self.tensors[index].parent == parent:
            self.tensors[index].key = id(key)  # The dict above keeps it alive.
        return index

    def item(self, parent: int, position: int) -> int:
        index = self._index(str(position) if parent == walk.ROOT else f"{self.paths[parent]}/{position}")
        self.tensors[index].position = position + 1
        return index

    def _index(self, path: str) -> int:
        if path not in self.index_of:
            above, slash, _ = path.rpartition("/")
            parent = self._index(above) if slash else walk.ROOT  # A key may itself have slashes.
            self.index_of[path] = len(self.paths)
            self.paths.append(path)
            self.reserve(len(self.paths))
            self.tensors[len(self.paths) - 1].parent = parent
        return self.index_of[path]

    def refuse_root(self, side: int, tree: Any) -> NoReturn:
        raise TypeError(f"{_SIDES[side]} is a {type(tree).__name__}; make it a list or a dict first")

    def refuse_cycle(self, side: int) -> NoReturn:
        raise ValueError(f"{_SIDES[side]} contains itself (a cycle), or is nested too deeply")

    def refuse_repeated_path(self, side: int, index: int) -> NoReturn:
        raise ValueError(f"two leaves of {_SIDES[side]} have the same path {self.paths[index]!r}; rename one")

    def refuse_lone_array(self, side: int) -> NoReturn:
        raise ValueError(
            f"{_SIDES[side]} is a single array (path '0'), but {_SIDES[1 - side]} is a nest; "
            "they must mirror each other"
        )

    def refuse_missing_gradient(self, index: int) -> NoReturn:
        raise ValueError(f"grads has no entry for parameter {self.paths[index]!r}; pass None to skip it")

    def refuse_stray_gradient(self) -> NoReturn:
        tensors, serial = self.tensors.columns(), self.frame.serial
        stray = (
            (tensors["grad_serial"] == serial)
            & (tensors["param_serial"] != serial)
            & (tensors["grad"] != id(None))
        )
        raise ValueError(f"grads has an entry {self.paths[np.argmax(stray)]!r}, but params has none")
