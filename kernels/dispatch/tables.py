"""The memory a dispatcher shares with its routines: the tensors it has seen, and each part's tasks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backends import open_backend
from ..backends.protocol import Backend
from ..common.counts import Counts
from ..common.records import Table, address_of, numpy_record, object_at
from ..common.stdlib import lazy
from ..common.work import FIRST_SLOT, GRAD, Norm, Task, Work
from ..definition import Algorithm
from ..formats.layout import CPU
from ..hyperparams import Flags
from ..native.context import StepContext, Tensor
from ..slots import EMA_SLOT, RESIDUAL_SLOT
from ..sums import Transformed
from .option_table import OptionTable
from .reductions import Reductions
from .transforms import Transforms

_FEW_PARTS = 8  # Below this, a loop in Python is quicker than a call of NumPy.


class KernelSpec(NamedTuple):
    """The properties of a tensor's kernel that its options decide, before its arrays are known."""

    slots: tuple[str, ...] = ()
    rounding: str | None = "nearest"  # None leaves it to the dtypes of the arrays
    flags: Flags = Flags()
    untyped: str | None = None  # the dtype to read memory as, if it has none
    has_step: bool = True
    part: int = 0
    is_piece: bool = False  # as in `TensorState`

    @property
    def state(self) -> tuple[str, ...]:
        """Return the names of the operands between the gradient and any residual."""
        return (*self.slots, EMA_SLOT) if self.flags.ema else self.slots


class Part:
    """One algorithm's share of a step. With no algorithm, it only measures or clears gradients."""

    def __init__(self, algorithm: Algorithm | None, work: Work, counts: Counts, first_carried: int) -> None:
        self.algorithm = algorithm
        self.work = work
        self.tasks = Table(Task)
        work.tasks = self.tasks.reserve(1)
        self._tensors: set[int] = set()
        self.reductions: Reductions | Transforms | None = None
        if algorithm and algorithm.sums:
            kind = Transforms if isinstance(algorithm.sums, Transformed) else Reductions
            self.reductions = kind(algorithm, work, self.tasks, counts)
        self.norms = np.zeros(0, numpy_record(Norm))
        self.backends: list[Backend] = []  # the back ends that have work in this step
        self.backend_devices = 0  # the `work.devices` that `backends` was chosen for
        self._opened: dict[int, Backend] = {}
        work.carried = len(algorithm.carries) if algorithm else 0
        work.first_carried = first_carried
        work.per_shape = bool(algorithm and algorithm.derives)
        work.clip_norm = math.inf
        work.weight = 1.0
        if work.carried:  # The host computes the carried numbers too, rather than wait for a GPU's.
            self.backend_for(CPU)

    @lazy
    def options(self) -> OptionTable:
        assert self.algorithm
        return OptionTable(self.algorithm, self.work)

    def backend_for(self, device: int) -> Backend:
        if device not in self._opened:
            self._opened[device] = backend = open_backend(device, self.algorithm)
            self.backend_devices = -1  # A dry run may have had tasks on this device before any pass.
            if backend.compiled_step and not self.reductions and not self.work.carried:
                self.work.step_code, self.work.step_state = backend.compiled_step
        return self._opened[device]

    def admit(self, *tensors: int) -> None:
        """Make room for these tensors' tasks. Routines do not check, and a tied path may have one too."""
        self._tensors.update(tensors)
        self.work.tasks = self.tasks.reserve(len(self._tensors))

    def choose_backends(self) -> None:
        self.backend_devices = devices = self.work.devices
        self.backends = [
            backend for device, backend in sorted(self._opened.items()) if devices >> device + 1 & 1
        ]

    def task_column(self, field: str) -> NDArray[np.int64]:
        column: NDArray[np.int64] = self.tasks.columns()[field][: self.work.task_count]
        return column


def carried_columns(algorithms: Sequence[Algorithm | None]) -> list[int]:
    """Return, for each algorithm, the column of a tensor's row of counts at which its carried numbers start.

    Algorithms share columns, since a tensor has only one of them. But one that adds its numbers up over all
    tensors must find no others' there.
    """
    adds_up = [bool(algorithm and algorithm.sums and algorithm.sums.over_all) for algorithm in algorithms]
    widths = [len(algorithm.carries) if algorithm else 0 for algorithm in algorithms]
    free = 1 + max(
        (width for width, is_apart in zip(widths, adds_up, strict=True) if not is_apart), default=0
    )
    columns = []
    for width, is_apart in zip(widths, adds_up, strict=True):
        columns.append(free if is_apart else 1)
        free += width * is_apart
    return columns


class Tables:
    """A dispatcher's tensors and parts. A tensor has the same index in `tensors` and, in a tree, `paths`."""

    def __init__(self, algorithms: Sequence[Algorithm | None], counts: Counts) -> None:
        self.tensors = Table(Tensor)
        self.paths = [""]
        self.specs = list[KernelSpec]()
        self.argument_names: tuple[str, str] | None = None  # a kernel function's labels, in place of paths
        self._spec_numbers: dict[KernelSpec, int] = {}
        self._leaves = np.zeros(0, np.int64)
        self._scratch = (bytearray(), bytearray(), bytearray())
        self._works = (Work * len(algorithms))()
        self.context = StepContext(
            parts=address_of(self._works),
            part_count=len(algorithms),
            tie_memory=id(self._scratch[0]),
            span_memory=id(self._scratch[1]),
            walk_memory=id(self._scratch[2]),
        )
        columns = carried_columns(algorithms)
        self.parts = [
            Part(algorithm, work, counts, column)
            for algorithm, work, column in zip(algorithms, self._works, columns, strict=True)
        ]
        self._task_counts = np.frombuffer(memoryview(self._works), numpy_record(Work))["task_count"]

    def busy_parts(self) -> list[Part]:
        """Return the parts that have tasks in this step, or the first if none has."""
        if len(self.parts) < _FEW_PARTS:
            return [part for part in self.parts if part.work.task_count] or self.parts[:1]
        return [self.parts[number] for number in self._task_counts.nonzero()[0].tolist() or [0]]

    def reserve(self, tensors: int) -> None:
        if tensors > len(self.tensors):
            self.context.tensors = self.tensors.reserve(tensors)
            if len(self.parts) == 1:  # Each of several has only some tensors, and grows in `admit`.
                self.parts[0].work.tasks = self.parts[0].tasks.reserve(tensors)
            self._leaves = np.resize(self._leaves, len(self.tensors))
            self.context.leaves = address_of(self._leaves)

    def leaves(self) -> list[int]:
        """Return this step's tensors in order, with or without a gradient."""
        found: list[int] = self._leaves[: self.context.leaf_count].tolist()
        return found

    def state_owner(self, index: int) -> Tensor:
        """Return the tensor whose state this one is stepped with: itself, unless it is tied to another."""
        return self.tensors[self.tensors[index].owner if self.context.shares_state else index]

    def owner_path(self, index: int) -> str:
        return self.paths[self.tensors[index].owner]

    def param(self, index: int) -> Any:
        return object_at(self.tensors[index].param)

    def grad(self, index: int) -> Any:
        return object_at(self.tensors[index].grad)

    def spec_number(self, spec: KernelSpec) -> int:
        if spec not in self._spec_numbers:
            self._spec_numbers[spec] = len(self.specs)
            self.specs.append(spec)
        return self._spec_numbers[spec]

    def label(self, index: int, operand: int) -> str:
        """Return what an error message calls one of a tensor's arrays."""
        slot = (
            ""
            if operand < FIRST_SLOT
            else (*self.specs[self.state_owner(index).spec].state, RESIDUAL_SLOT)[operand - FIRST_SLOT]
        )
        if self.argument_names:
            name = slot or self.argument_names[operand]
            return f"{name}[{index}]" if self.context.listed else name
        if slot:
            return f"the state {slot!r} of {self.owner_path(index)!r}"
        return f"{'gradient' if operand == GRAD else 'parameter'} {self.paths[index]!r}"
