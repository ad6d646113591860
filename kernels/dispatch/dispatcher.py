"""The dispatcher: it checks a step's arrays, makes a task for each tensor, and has the back ends run them.

It lasts from step to step, but holds none of the caller's arrays and never trusts an earlier step's address.
Routines read every array afresh in each step, and call back only for a tensor or a layout that is new.
"""

import collections
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from ..arrays.buffers import is_sparse
from ..common.counts import Counts
from ..common.records import address_of
from ..common.work import GRAD, PARAM
from ..compiler.routines import entry_point
from ..definition import Algorithm
from ..formats.layout import Buffer
from ..formats.noise import tensor_key
from ..hyperparams import Flags
from ..native import walk
from ..native.context import DispatcherCalls
from ..native.keep_alive import WRITE, KeepAlive
from ..native.tasks import AGAIN
from ..slots import EMA_SLOT, RESIDUAL_SLOT
from . import validate
from .option_arrays import OptionArrays
from .option_table import OptionTable
from .pairing import Pairing
from .plan_cache import PlanCache
from .row_tasks import RowTasks, list_masked_rows
from .rows import Masked, SomeRows
from .run import Runner
from .state_builder import Allocator, StateBuilder, needs_residual
from .tables import KernelSpec, Tables
from .transforms import Transforms
from .trees import PathIndex

_SPARE_PLANS = 4096
# This counts calls back into Python by reason. Tests use it to show that a steady-state step makes none.
SLOW_PATH_CALLS: collections.Counter[str] = collections.Counter()


class TensorState(NamedTuple):
    """One weight's state arrays and settings, as the optimizer gives them to the dispatcher."""

    slots: Mapping[str, Any] = {}
    part: int = 0  # which of the dispatcher's algorithms updates it
    group: int = 0  # its row in that part's table of options
    count_offset: int = 0  # from `PathCounts.count_offset`
    rounding: str = "nearest"
    flags: Flags = Flags()
    first_element: int = 0  # the offset in the whole tensor, if the weight is one rank's share of it
    is_stateful: bool = False  # whether another array under this path would inherit any state
    is_piece: bool = False  # whether it has been cut from a tensor, or joined from several


class StateSource(Protocol):
    """The object that keeps the state. It owns the dispatcher, which refers back to it only weakly."""

    def state_for(self, path: str, array: Any, param: Buffer) -> TensorState:
        """Return a weight's state, creating any that is missing. The result is kept until `forget_state`."""

    def has_state(self, path: str) -> bool: ...

    def check_tie(self, path: str, other: str, array: Any) -> None:
        """Raise if the two paths, which hold the same array, cannot be treated as one weight."""


class Dispatcher(DispatcherCalls):
    """Runs a step as `fill`, `choose_streams` and then `run`. It must be discarded after an exception."""

    def __init__(
        self,
        algorithms: Sequence[Algorithm | None],
        counts: Counts,
        source: StateSource | None = None,
        can_guard: bool = False,
        borrows_state: bool = False,
    ) -> None:
        """Create a dispatcher with one part for each algorithm.

        source: supplies the state. If None, the caller passes each tensor's state, as a kernel function does.
        can_guard: steps may measure the gradient norm first, and be skipped or clipped as a result.
        borrows_state: someone else keeps the state alive, as a torch class does.
        """
        SLOW_PATH_CALLS["dispatchers"] += 1
        self.tables = tables = Tables(algorithms, counts)
        self.can_guard = can_guard
        self._option_arrays = OptionArrays(tables)
        self.plans = PlanCache(tables, can_guard, self._option_arrays)
        self.tree = PathIndex(tables)
        self.pairing = Pairing(tables)
        self.runner = Runner(tables, counts)
        self.choose_streams = self.runner.choose_streams
        self.run = self.runner.step
        self.is_stale = False  # whether it caches so many unused plans that it should be rebuilt
        self.only_dense_on_cpu_for: str | None = None  # the name of a caller with that limit, for errors
        self._counts = counts
        self._state_arrays = dict[int, Sequence[Any]]()
        self._tied_to: dict[int, set[int]] = {}  # by owner
        self.row_tasks = RowTasks(tables)
        context = self._context = tables.context
        context.dispatcher, context.tree, context.pairing = map(id, (self, self.tree, self.pairing))  # type: ignore[assignment]
        context.borrows_state = borrows_state
        context.keeps_params = all(algorithm and algorithm.keeps_param for algorithm in algorithms)
        self.address = int(address_of(context))
        self._set_guards(can_guard, False)
        if source is not None:
            self._source: StateSource = weakref.proxy(source)  # A cycle would keep freed state alive.
            context.shares_state = True
            context.skips_none = True
            context.rows_type = id(SomeRows)
            tables.reserve(2)
            self._fill = entry_point(walk.fill)

    # The optimizer calls the methods below.

    def fill(
        self, keep_alive: KeepAlive, params: Any, grads: Any, zero_grads: bool, with_tasks: bool = True
    ) -> None:
        """Walk the two trees, check everything, and make this step's tasks. Nothing is written."""
        if (grads is walk.OWN_GRADIENTS) is not self.tree.has_own_gradients or self.tree.is_accumulated:
            self.tree.expect(grads is walk.OWN_GRADIENTS, is_accumulated=False)
        self._fill(self.address, keep_alive, params, grads, zero_grads, with_tasks)
        if self.row_tasks.lists_every_row:
            list_masked_rows(keep_alive)

    def fill_by_path(
        self, keep_alive: KeepAlive, params: Any, has_own_gradients: bool, grads: dict[str, Any]
    ) -> None:
        """Do as `fill` does, with accumulated gradients by path, which the step clears.

        A path that is missing from `grads` is left out of the step.
        """
        self.tree.expect(has_own_gradients, is_accumulated=True)
        self._fill(self.address, keep_alive, params, grads, True, True)

    def options(self, part: int) -> OptionTable:
        return self.tables.parts[part].options

    def state_builder(self, part: int, allocator: Allocator | None) -> StateBuilder:
        chosen = self.tables.parts[part]
        assert chosen.algorithm
        return StateBuilder(chosen.algorithm, chosen.backend_for, allocator)

    def guard(self, may_skip: bool, clips_tensors: bool) -> None:
        """Choose whether steps may be skipped or clip each tensor. With either, they measure the norms."""
        self._set_guards(may_skip or clips_tensors, clips_tensors)
        if self._counts.counters.never_skips != (never_skips := clips_tensors and not may_skip):
            self._counts.write(never_skips=never_skips)

    def weigh_gradients(self, weight: float) -> None:
        """Set the factor that multiplies the gradients, which is below 1 if they are accumulated."""
        for part in self.tables.parts:
            part.work.weight = weight
        if not self.tables.parts[0].work.guarded:  # Otherwise the skip and clip decision sets the factor.
            self._counts.write(factor=weight)

    def forget_state(self, path: str) -> None:
        """Drop the path's cached state, so that the source is asked again when it next has a gradient."""
        if (index := self.tree.index_of.get(path)) is not None:
            self.tables.tensors[index].ready = False
            self._state_arrays.pop(index, None)

    def ask_for_state(self, keep_alive: KeepAlive, paths: Collection[str]) -> None:
        """Fetch the state of each of `paths` that is in this step, whether or not it has a gradient."""
        for index in self.tables.leaves():
            if self.tables.paths[index] in paths and self.tables.param(index) is not None:
                self.init_state(keep_alive, index)

    def leaf_paths(self) -> list[str]:
        return [self.tables.paths[index] for index in self.tables.leaves()]

    def task_paths(self) -> list[str]:
        """Return the path of each task, in the order in which the step reports their norms."""
        return [self.tables.paths[index] for index in self._task_column("tensor").tolist()]

    def stepped_paths(self) -> set[str]:
        """Return the paths whose state this step uses."""
        return set(map(self.tables.owner_path, self._task_column("tensor").tolist()))

    def stepped_weights(self) -> list[tuple[str, Any, int]]:
        """Return the path of each weight in this step, its array, and its address, or 0 if it is empty."""
        tables = self.tables
        tasks = [part.tasks[number] for part in tables.busy_parts() for number in range(part.work.task_count)]
        return [
            (tables.owner_path(task.tensor), tables.param(task.tensor), task.size and task.addresses[PARAM])
            for task in tasks
        ]

    def count_offsets(self) -> NDArray[np.int64]:
        """Return the offset of each task's step count among the per-tensor counts."""
        return self._task_column("count_offset")

    def warn_of_slow_products(self) -> None:
        for part in self.tables.busy_parts():
            if isinstance(part.reductions, Transforms):
                part.reductions.warn_of_slow_products(self.tables)

    def _set_guards(self, is_on: bool, clips_tensors: bool) -> None:
        for part in self.tables.parts:
            part.work.guarded = is_on
            part.work.clips_tensors = clips_tensors

    def _task_column(self, field: str) -> NDArray[np.int64]:
        columns = [part.task_column(field) for part in self.tables.busy_parts()]
        return columns[0] if len(columns) == 1 else np.concatenate(columns)

    # The compiled routines call the methods below.

    def init_state(self, keep_alive: KeepAlive, index: int) -> None:
        """Fetch a tensor's state, options and count offset. A tied tensor's are stored with its owner."""
        SLOW_PATH_CALLS["states"] += 1
        tables = self.tables
        owner = self.tables.tensors[index].owner
        if self.only_dense_on_cpu_for:
            self._refuse_cuda(index, (tables.param(index), tables.grad(index)))
        path = tables.paths[owner]
        param = self._param(keep_alive, index)
        state = self._source.state_for(path, tables.param(index), param)
        algorithm = tables.parts[state.part].algorithm
        # A slot whose option has been turned off stays in the kernel, and is paused.
        slots = tuple([name for name in algorithm.slots if name in state.slots]) if algorithm else ()
        has_ema = EMA_SLOT in state.slots
        flags = state.flags._replace(ema=has_ema)
        spec = KernelSpec(slots, state.rounding, flags, part=state.part, is_piece=state.is_piece)
        arrays = [state.slots[name] for name in spec.state]
        if needs_residual(state.rounding, param.layout):
            arrays.append(state.slots[RESIDUAL_SLOT])
        if state.is_stateful:
            self.pairing.follow(keep_alive, owner)
        self._state_arrays[owner] = () if self._context.borrows_state else arrays
        tables.parts[state.part].admit(owner, *self._tied_to.get(owner, ()))
        tensor: Any = tables.tensors[owner]
        tensor.spec = tables.spec_number(spec)
        tensor.part = state.part
        tensor.group = state.group
        tensor.noise_key = tensor_key(path, state.first_element)
        tensor.count_offset = state.count_offset
        tensor.state[: len(arrays)] = [*map(id, arrays)]
        tensor.state_count = len(arrays)
        tensor.ready = True
        tensor.has_plan = False
        tensor.init_serial = self._context.serial

    def has_state(self, index: int) -> bool:
        return self._source.has_state(self.tables.paths[index])

    def check_tie(self, owner: int, index: int) -> None:
        self._tied_to.setdefault(owner, set()).add(index)
        self.tables.parts[self.tables.tensors[owner].part].admit(index)
        self._source.check_tie(self.tables.paths[owner], self.tables.paths[index], self.tables.param(index))

    def plan_for(self, keep_alive: KeepAlive, index: int, key: int, any_size: int) -> int:
        """Return the launch plan for a tensor's layouts, or AGAIN if its operands have just changed."""
        tables = self.tables
        context = self._context
        if context.rows_type and not tables.tensors[index].row_indices and is_sparse(tables.grad(index)):
            grad = tables.grad(index)
            # One that is sparse in its elements has no rows to choose. Clearing a copy would be no use.
            if grad.sparse_dim() != 1 and not (context.zero_grads or self.only_dense_on_cpu_for):
                keep_alive.append(grad.detach().to_dense())
                tables.tensors[index].grad = id(keep_alive[-1])
            else:
                self.sum_rows(keep_alive, index)
            return AGAIN
        if key in self.plans.by_key:
            return self.plans.by_key[key]
        if context.shares_state and tables.state_owner(index).init_serial != context.serial:
            self.init_state(keep_alive, index)  # A parameter that has become 16-bit needs a residual.
            return AGAIN
        SLOW_PATH_CALLS["plans"] += 1
        number = self.plans.add(keep_alive, index, key, bool(any_size))
        self.is_stale |= number > _SPARE_PLANS + 4 * len(tables.tensors)
        if self.only_dense_on_cpu_for and not self.plans.layouts[number][PARAM].is_on_cpu:
            raise TypeError(self._not_on_cpu(index, PARAM))
        return number

    def sum_rows(self, keep_alive: KeepAlive, index: int) -> None:
        """Prepare a gradient that covers only some rows."""
        if name := self.only_dense_on_cpu_for:
            label = self.tables.label(index, GRAD)
            kind = "Masked" if type(self.tables.grad(index)) is Masked else "Rows"
            raise TypeError(f"{label} is {kind}, which {name} does not take; pass a dense gradient")
        self.row_tasks.prepare(keep_alive, index, partial(self._param, keep_alive, index))

    def place_arrays(self, keep_alive: KeepAlive, index: int) -> None:
        self._option_arrays.place(keep_alive, index)

    def refuse_address(self, keep_alive: KeepAlive, index: int, operand: int) -> NoReturn:
        self.plans.operands(keep_alive, index)  # This raises a specific error for the usual causes.
        raise ValueError(f"{self.tables.label(index, operand)} changed while the step was reading it")

    def check_overlap(self, keep_alive: KeepAlive) -> None:
        SLOW_PATH_CALLS["exact overlap checks"] += 1
        self.plans.check_overlap(keep_alive)

    def _param(self, keep_alive: KeepAlive, index: int) -> Buffer:
        label = self.tables.label(index, PARAM)
        param = keep_alive.describe(self.tables.param(index), label, WRITE)
        validate.check_param(param.layout, label)
        return param

    def _refuse_cuda(self, index: int, arrays: Iterable[Any]) -> None:
        for operand, array in enumerate(arrays):
            if hasattr(array, "__cuda_array_interface__"):
                raise TypeError(self._not_on_cpu(index, operand))

    def _not_on_cpu(self, index: int, operand: int) -> str:
        label = self.tables.label(index, operand)
        return f"{label} is a CUDA array, and {self.only_dense_on_cpu_for} works on the CPU only"
