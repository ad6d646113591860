"""A plan for trees of arrays, which knows its tensors by path. `walk.py` calls most of these methods."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ..codegen.definition import Algorithm
from ..codegen.routines import entry
from ..common.counts import Counts
from ..common.layout import Layout, extent
from ..common.records import CELL, address_of, object_at
from ..common.tables import FIRST_SLOT, GRAD
from ..interop.buffers import is_sparse
from ..interop.held import Held
from . import checks, rows, walk
from .admission import AGAIN
from .containers import children_of, role_of
from .plan import Plan
from .suspicions import Suspicions

_SIDES = {walk.PARAMS: "params", walk.GRADS: "grads"}


class TreePlan(Plan):
    def __init__(self, algorithm: Algorithm | None, counts: Counts, guarded: bool) -> None:
        super().__init__(algorithm, counts, guarded)
        self.index_of: dict[str, int] = {}
        self._state_arrays: dict[int, Sequence[Any]] = {}
        self._tables: dict[int, tuple[bytes, Layout]] = {}  # that Rows have come for
        self.suspicions = Suspicions()
        self._tries: list[dict[str, int]] = []
        self._containers: tuple[dict[type, int], ...] = ({}, {})  # without and with own gradients
        self._has_own_gradients = False
        self.frame.containers = id(self._containers[False])
        self.frame.shares_state = self.frame.skips_none = True
        self.reserve(2)
        self._fill = entry(walk.fill)

    def fill(self, held: Held, params: Any, grads: Any, zero_grads: bool, with_jobs: bool = True) -> None:
        """Make this step's frame. After any exception, the plan is of no more use."""
        if (grads is walk.OWN_GRADIENTS) is not self._has_own_gradients or self.frame.has_sums:
            self._expect(grads is walk.OWN_GRADIENTS, has_sums=False)
        self._fill(self.address, self, held, params, grads, zero_grads, with_jobs)

    def fill_with_sums(self, held: Held, params: Any, has_own_gradients: bool, sums: dict[str, Any]) -> None:
        """For a step on `sums`, which it clears. A path that has none is left out."""
        self._expect(has_own_gradients, has_sums=True)
        self._fill(self.address, self, held, params, sums, True, True)

    def _expect(self, has_own_gradients: bool, has_sums: bool) -> None:
        self._has_own_gradients = self.frame.has_own_gradients = has_own_gradients
        self.frame.containers, self.frame.has_sums = id(self._containers[has_own_gradients]), has_sums

    def param_at(self, index: int) -> Any:
        return object_at(self.tensors[index].param)

    def leaf_paths(self) -> list[str]:
        return [self.paths[index] for index in self.leaves().tolist()]

    def set_state(
        self, index: int, template: int, group: int, counter: int, noise_key: int, arrays: Sequence[Any]
    ) -> None:
        """The arrays are in the order of the template's state, and then any residual."""
        tensor: Any = self.tensors[index]
        tensor.template, tensor.group, tensor.counter, tensor.noise_key = template, group, counter, noise_key
        self._state_arrays[index] = () if self.frame.borrows_state else arrays
        tensor.state[: len(arrays)] = [*map(id, arrays)]
        tensor.state_count, tensor.ready, tensor.form = len(arrays), True, 0

    def forget_state(self, path: str) -> None:
        """The tensor will be adopted again."""
        if (index := self.index_of.get(path)) is not None:
            self.tensors[index].ready = False
            self._state_arrays.pop(index, None)

    def claims(self, index: int) -> bool:
        """Whether this plan, of the parts of one step, is the one for that path."""
        raise NotImplementedError

    def has_state(self, index: int) -> bool:
        raise NotImplementedError

    def check_tie(self, owner: int, index: int) -> None:
        """Refuse to treat the two as one weight, if there is a reason."""
        raise NotImplementedError

    def label(self, index: int, operand: int) -> str:
        if operand < FIRST_SLOT:
            return f"{'gradient' if operand == GRAD else 'parameter'} {self.paths[index]!r}"
        owner = self.tensors[index].owner
        names = (*self.templates[self.tensors[owner].template].state, "residual")
        return f"the state {names[operand - FIRST_SLOT]!r} of {self.paths[owner]!r}"

    def sum_rows(self, held: Held, index: int) -> None:
        tensor, label = self.tensors[index], self.label(index, GRAD)
        if self._tables.get(index, (b"",))[0] != (
            outline := bytes(tensor.reading)[CELL:]
        ):  # All but the address.
            self._tables[index] = outline, self.param_of(held, index).layout
        given, table = object_at(tensor.grad), self._tables[index][1]
        given = given if isinstance(given, rows.Rows) else rows.from_sparse(given, label, table)
        values = rows.describe_values(given, label, table)
        table, tensor.cleared_high = table.in_reals(), 0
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

    def meet(self, index: int, has_state: bool) -> None:
        """Start looking out for mistakes with a tensor that is being adopted."""
        if self.suspicions.is_on:
            self.suspicions.meet(self.paths[index], self.tensors[index], has_state, self._has_own_gradients)

    def note_gradients(self) -> None:
        """This step's gradients will be passed again."""
        for index in self.leaves().tolist():
            self.suspicions.note_gradient(self.paths[index], self.tensors[index])

    def param_moved(self, index: int) -> None:
        self.suspicions.param_moved(self.paths[index], self.tensors[index])

    def gradient_differs(self, index: int) -> None:
        self.suspicions.gradient_differs(self.paths[index], self.tensors[index])

    def is_frozen(self, index: int) -> None:
        self.suspicions.is_frozen(self.paths[index], self.tensors[index])

    def form_for(self, held: Held, index: int, key: int, any_size: int) -> int:
        if not self.tensors[index].row_indices and is_sparse(object_at(self.tensors[index].grad)):
            self.sum_rows(held, index)
            return AGAIN
        return super().form_for(held, index, key, any_size)

    def classify(self, value: Any) -> int:
        own = self._has_own_gradients
        return self._containers[own].setdefault(type(value), role_of(value, own))

    def as_dict(self, held: Held, branch: Any, side: int) -> int:
        held.append(children_of(branch, side == walk.PARAMS, self._has_own_gradients))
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

    def refuse_leaf(self, index: int, leaf: Any) -> NoReturn:
        raise TypeError(
            f"parameter {self.paths[index]!r} is a {type(leaf).__name__}, which has no .grad; pass the "
            "gradients too, as in step(params, grads), or leaves with their own, as in model.parameters()"
        )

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
        path = self.paths[np.argmax(stray)]
        if self.frame.has_sums:
            raise ValueError(
                f"earlier calls have summed gradients for {path!r}, but the call that applies them lacks "
                "that parameter; pass it, with None for its gradient"
            )
        raise ValueError(f"grads has an entry {path!r}, but params has none")
