"""A dry run: it checks two trees as a step would and says where their arrays are, but updates nothing.

It lists the tensors by path, so that processes with the same paths agree on the order.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common.counts import Counts
from ..common.records import address_of
from ..common.work import GRAD, PARAM
from ..compiler.routines import entry_point
from ..formats.layout import Layout
from ..native import listing
from ..native.keep_alive import KeepAlive
from ..native.listing import Lists
from .dispatcher import Dispatcher, StateSource

Array = NDArray[Any]


class Inspection:
    """A dry run over dense CPU gradients. The arrays that it returns are valid until its next step."""

    def __init__(self, source: StateSource, user: str) -> None:
        """Set up a dry run. Errors about sparse or CUDA gradients name `user` as what refuses them."""
        self.dispatcher = dispatcher = Dispatcher([None], Counts(), source)
        self._tables = dispatcher.tables
        self._work = dispatcher.tables.parts[0].work
        self.paths = dispatcher.tables.paths
        dispatcher.only_dense_on_cpu_for = user
        self._work.per_shape = True
        self._lists = Lists()

    def list_leaves(
        self, keep_alive: KeepAlive, params: Any, grads: Any, zero_grads: bool
    ) -> tuple[Array, Array]:
        """Walk the trees, and return two arrays with a column for each leaf, sorted by path.

        The first has two rows: each leaf's tensor index, and its owner's. The second says whether each leaf
        owns a weight that has a gradient.
        """
        self.dispatcher.fill(keep_alive, params, grads, zero_grads, with_tasks=False)
        if self._lists.path_count != len(self.paths):
            self._words = np.zeros((len(Lists.__annotations__) - 1, len(self.paths)), np.int64)
            self._words[0] = np.argsort(np.array(self.paths, object))
            self._lists = Lists(len(self.paths), *map(address_of, self._words))
            self._lists_address = address_of(self._lists)
        entry_point(listing.list_leaves)(self.dispatcher.address, self._lists_address)
        count = self._tables.context.leaf_count
        return self._words[1:3, :count], self._words[3, :count]

    def list_tasks(self, keep_alive: KeepAlive, wanted: NDArray[np.int64]) -> tuple[Array, Array]:
        """Make the tasks, and return two arrays with two rows each and a column for each task.

        The first holds the owners and their launch plans, and the second the parameter and gradient
        addresses. A leaf that is `wanted` gets a task even if it has no gradient.
        """
        entry_point(listing.list_tasks)(
            self.dispatcher.address, self._lists_address, keep_alive, address_of(wanted)
        )
        return self._words[4:6, : self._work.task_count], self._words[6:, : self._work.task_count]

    @property
    def plan_count(self) -> int:
        return len(self.dispatcher.plans.layouts)

    def layouts(self, plan: int) -> tuple[Layout, Layout | None]:
        """Return the layouts of the parameter and of any gradient."""
        layouts = self.dispatcher.plans.layouts[plan]
        return layouts[PARAM], layouts[GRAD] if len(layouts) > GRAD else None

    def arrays(self, owner: int) -> tuple[Any, Any]:
        """Return the parameter and the gradient of an owner's task, which may be those of a tied leaf."""
        leaf = self._tables.parts[0].tasks[self._tables.tensors[owner].task].tensor
        return self._tables.param(leaf), self._tables.grad(leaf)

    def clear_gradients(self, keep_alive: KeepAlive) -> None:
        self.dispatcher.choose_streams(keep_alive, None)
        self.dispatcher.runner.clear()
