"""One rank's view of the whole parameter and gradient trees, and the shares that its optimizer steps.

Python handles a tensor individually only if it is new or not in C order. Everything else is vectorised over
the tensors.
"""

from collections.abc import Callable, Container, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...kernels.interface import (
    Buffer,
    Inspection,
    KeepAlive,
    Layout,
    Ranges,
    TensorState,
    dtypes,
    on_host,
    views,
)
from ..accumulation import Accumulator
from .agreement import Facts, digest
from .buckets import Array, Buckets, ReusedArrays, Wholes, flat_copy
from .shares import Bounds

PARAM, GRAD = range(2)
_REDUCED = ("float32", "float64")  # the dtypes in which gradients travel between ranks
_ITEMSIZES = np.array([dtypes.ITEMSIZE[dtype] for dtype in dtypes.FLOATS])
_LAYOUT_FACTS = np.dtype(
    [
        ("digest", np.uint64),  # a hash of the parameter's dtype and shape
        ("dtype", np.int64),
        ("is_wide", np.int8),
        ("grad_dtype", np.int64),  # -1 without a gradient
        ("is_regular", bool, 2),
    ]
)


class _Active(NamedTuple):
    """The weights that any rank has a gradient for, sorted by path."""

    content: bytes | None  # the task list as bytes, which determines all the other fields
    owners: Array = np.zeros(0, np.int64)
    layout_numbers: Array = owners
    facts: Array = np.zeros(0, _LAYOUT_FACTS)
    digest: int = 0
    is_wide: Array = owners
    without_gradient: Array = owners
    irregular: Sequence[list[int]] = ()  # the tasks not in C order: a list for PARAM, and one for GRAD


class _Class(NamedTuple):
    """The active tensors of one dtype."""

    dtype: str
    tasks: Array
    buckets: Buckets


class Exchange:
    """The mover of gradients and parameters between the ranks. It is its inspection's `StateSource`."""

    def __init__(
        self, comm: Any, accumulator: Accumulator, bounds_for: Callable[[str, Layout], Bounds]
    ) -> None:
        self.inspection = Inspection(self, "Sharded")
        self.dispatcher = self.inspection.dispatcher
        self.paths = self.inspection.paths
        self._comm = comm
        self._accumulator = accumulator
        self._stepper = accumulator.stepper
        self._bounds_for = bounds_for
        self._memory = ReusedArrays()
        self.dispatcher.pairing.usage = self._stepper.usage
        self._layout_facts = np.zeros(0, _LAYOUT_FACTS)
        self._path_digests = np.zeros(0, np.uint64)
        self._names = np.zeros(0, object)
        # Each tensor has the digest of the dtype and shape that it was split with, the bounds of every
        # rank's share, and a view of this rank's share.
        self._registered_as: Array = np.zeros(0, np.uint64)
        self._bounds: Array = np.zeros((0, comm.Get_size() + 1), np.int64)
        self._views: Array = np.zeros(0, object)
        self._viewed_at: Array = np.zeros(0, np.int64)
        self._active = _Active(None)
        self._arranged_for = tuple[bytes | None, ...]()

    def has_state(self, path: str) -> bool:
        return path in self._stepper.state.entries

    def check_tie(self, path: str, other: str, array: Any) -> None:
        self._stepper.settings.check_tie(path, other, array)

    def state_for(self, path: str, array: Any, param: Buffer) -> TensorState:
        self._stepper.settings.register(path, array)
        return TensorState(is_stateful=bool(self._stepper.settings.for_path(path).slots))

    def read_trees(
        self, keep_alive: KeepAlive, params: Any, grads: Any, zero_grads: bool, facts: Facts
    ) -> None:
        """Walk the trees, and add their paths and ties to `facts`.

        `facts.flags` is set to whether each leaf owns a weight that has a gradient.
        """
        (leaves, owners), facts.flags = self.inspection.list_leaves(keep_alive, params, grads, zero_grads)
        if len(self._names) != len(self.paths):
            self._register_paths()
        self._sorted_leaves = leaves
        names = self._names
        earlier = self._accumulator.gradients
        if earlier and earlier.calls and self._accumulator.applies_next():  # Their weights are stepped too.
            summed = set(earlier.paths())
            facts.flags = facts.flags | [name in summed for name in names[leaves].tolist()]
        facts.summarise(
            int(self._path_digests[leaves] @ self._path_digests[owners]),
            lambda: (
                a if a == b else f"{a} tied to {b}" for a, b in zip(names[leaves], names[owners], strict=True)
            ),
        )

    def read_tensors(self, keep_alive: KeepAlive, anywhere: Array, facts: Facts) -> None:
        """Validate the tensors that any rank has a gradient for, and add their dtypes and shapes to `facts`.

        `facts.flags` is set to whether each tensor's gradient must travel in float64.
        """
        tasks, self._addresses = self.inspection.list_tasks(keep_alive, anywhere)
        self._stepper.usage.arrays.forget(self._stepper.state.changed)
        self.dispatcher.pairing.check()
        if (content := tasks.tobytes()) != self._active.content:
            self._active = self._describe(tasks[0].copy(), tasks[1].copy(), content)
        owners = self._active.owners
        numbers = self._active.layout_numbers
        facts.summarise(
            self._active.digest,
            lambda: (
                f"{self.paths[a]}: {_outline(self.inspection.layouts(b)[0])}"
                for a, b in zip(owners, numbers, strict=True)
            ),
        )
        facts.flags = self._active.is_wide

    def shares(self, keep_alive: KeepAlive, is_wide: Array) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return this rank's share of each parameter, and buffers for its share of each mean gradient."""
        arrangement = self._arrangement(is_wide)
        if is_new := arrangement != self._arranged_for:
            self._arrange(is_wide)
            self._arranged_for = arrangement
        owners = self._active.owners
        self._share_addresses = addresses = self._addresses[PARAM] + self._start_bytes
        for task, whole in self._irregular(keep_alive, PARAM).items():
            keep_alive.append(flat_copy(whole, self._starts[task], self._starts[task] + self._sizes[task]))
            addresses[task] = views.address_of(keep_alive[-1])
        # A view keeps nothing alive, so it is reused only if its parameter is still at the same address.
        moved = (self._viewed_at[owners] != addresses).nonzero()[0]
        if is_new or len(moved):
            columns = (owners, addresses, self._sizes, self._active.facts["dtype"])
            for owner, address, size, dtype in zip(
                *(column[moved].tolist() for column in columns), strict=True
            ):
                self._views[owner] = views.flat_view(address, size, dtypes.FLOATS[dtype])
                self._viewed_at[owner] = address
            # Paths without a gradient are listed too, for the warnings about groups and loaded state.
            self._params = dict.fromkeys(self._grads)
            self._params.update(zip(self._names[owners].tolist(), self._views[owners].tolist(), strict=True))
        return self._params, self._grads

    def weights_except(self, paths: Container[str]) -> dict[str, Any]:
        """Return the whole weights that this step will write, but for those at `paths`."""
        owners = self._active.owners
        pairs = zip(self._names[owners].tolist(), owners.tolist(), strict=True)
        return {path: self.inspection.arrays(owner)[PARAM] for path, owner in pairs if path not in paths}

    def is_arranged_for(self, is_wide: Array) -> bool:
        return self._arrangement(is_wide) == self._arranged_for

    def _arrangement(self, is_wide: Array) -> tuple[bytes | None, ...]:
        return self._active.content, self._sorted_leaves.tobytes(), is_wide.tobytes()

    def average_gradients(self, keep_alive: KeepAlive) -> None:
        self._addresses[GRAD, self._active.without_gradient] = Ranges.ZEROS
        for (_, tasks, buckets), shares in zip(self._averages, self._grad_shares, strict=True):
            buckets.average(self._wholes(keep_alive, GRAD, tasks), shares)

    def gather_params(self, keep_alive: KeepAlive) -> None:
        for _, tasks, buckets in self._gathers:
            buckets.gather(
                self._share_addresses[tasks], self._wholes(keep_alive, PARAM, tasks), is_in_place=True
            )

    def _wholes(self, keep_alive: KeepAlive, operand: int, tasks: Array) -> Wholes:
        addresses = self._addresses[operand][tasks]
        arrays = {}
        for task, array in self._irregular(keep_alive, operand).items():
            if (place := int(tasks.searchsorted(task))) < len(tasks) and tasks[place] == task:
                addresses[place] = Ranges.SKIP
                arrays[place] = array
        return Wholes(addresses, arrays)

    def _irregular(self, keep_alive: KeepAlive, operand: int) -> dict[int, Array]:
        buffers = {
            task: keep_alive.describe(self.inspection.arrays(self._active.owners[task])[operand], "")
            for task in self._active.irregular[operand]
        }
        return {
            task: on_host(buffer._replace(layout=buffer.layout.in_reals()))
            for task, buffer in buffers.items()
        }

    def _describe(self, owners: Array, numbers: Array, content: bytes) -> _Active:
        for number in range(len(self._layout_facts), self.inspection.plan_count):
            self._register_layouts(number)
        facts = self._layout_facts.take(numbers)
        return _Active(
            content,
            owners,
            numbers,
            facts,
            digest=int(self._path_digests[owners] @ facts["digest"]),
            is_wide=facts["is_wide"].copy(),
            without_gradient=np.flatnonzero(facts["grad_dtype"] < 0),
            irregular=[np.flatnonzero(~column).tolist() for column in facts["is_regular"].T],
        )

    def _arrange(self, is_wide: Array) -> None:
        _, owners, numbers, facts, *_ = self._active
        for task in np.flatnonzero(self._registered_as[owners] != facts["digest"]).tolist():
            owner = owners[task]
            param = self.inspection.layouts(numbers[task])[0]
            self._bounds[owner] = self._bounds_for(self.paths[owner], param)
            self._viewed_at[owner] = -1
        self._registered_as[owners] = facts["digest"]
        self._starts, stops = (self._bounds[owners, self._comm.Get_rank() + k] for k in (0, 1))
        self._sizes = stops - self._starts
        self._grads = dict.fromkeys(self._names[self._sorted_leaves].tolist())
        self._start_bytes = self._starts * _ITEMSIZES[facts["dtype"]]
        self._gathers = self._classes(facts["dtype"], dtypes.FLOATS)
        self._averages = self._classes(is_wide, _REDUCED)
        self._grad_shares = [
            self._memory.take("shares", dtype, buckets.share_total) for dtype, _, buckets in self._averages
        ]
        for (_, tasks, buckets), shares in zip(self._averages, self._grad_shares, strict=True):
            edges = pairwise([*buckets.share_offsets.tolist(), len(shares)])
            self._grads.update(
                zip(self._names[owners[tasks]].tolist(), [shares[a:b] for a, b in edges], strict=True)
            )
            buckets.ranges.convert_from(facts["grad_dtype"][tasks])

    def _classes(self, numbers: Array, dtypes: tuple[str, ...]) -> list[_Class]:
        classes = []
        for number in np.flatnonzero(np.bincount(numbers)):
            tasks = np.flatnonzero(numbers == number)
            bounds = self._bounds[self._active.owners[tasks]]
            buckets = Buckets(self._comm, bounds, dtypes[number], self._memory)
            classes.append(_Class(dtypes[number], tasks, buckets))
        return classes

    def _register_paths(self) -> None:
        new = [digest([path]) * 2 + 1 for path in self.paths[len(self._names) :]]
        self._path_digests = np.append(self._path_digests, np.array(new, np.uint64))
        self._names = np.array(self.paths, object)
        self._registered_as = _extended(self._registered_as, len(new))
        self._viewed_at = _extended(self._viewed_at, len(new))
        self._views = _extended(self._views, len(new))
        self._bounds = _extended(self._bounds, len(new))

    def _register_layouts(self, number: int) -> None:
        given, grad = self.inspection.layouts(number)
        param = given.in_reals()
        grad = grad and grad.in_reals()
        is_wide = "float64" in (param.dtype, grad and grad.dtype)
        regular = [
            layout is None or (layout.is_c_contiguous and not layout.swapped) for layout in (param, grad)
        ]
        grad_dtype = dtypes.FLOATS.index(grad.dtype) if grad else -1
        dtype = dtypes.FLOATS.index(param.dtype)
        facts = (digest([_outline(given)]) * 2 + 1, dtype, is_wide, grad_dtype, regular)
        self._layout_facts = np.append(self._layout_facts, np.array(facts, _LAYOUT_FACTS))


def _extended(column: Array, rows: int) -> Array:
    return np.concatenate((column, np.zeros((rows, *column.shape[1:]), column.dtype)))


def _outline(layout: Layout) -> str:
    return f"{layout.dtype}{layout.shape}"
