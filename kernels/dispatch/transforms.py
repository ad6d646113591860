"""The update of an algorithm that transforms whole matrices, such as Muon.

Tensors go a batch at a time through the same scratch memory. A reduction pass writes their matrices there, an
array library transforms them, and the update reads the result. Small matrices of one shape share a batch.
On a GPU all of this is queued on one stream, and the host reads nothing back.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from ..arrays.products import Products, ProductsOnTheHost, products_for
from ..arrays.views import flat_view
from ..backends.protocol import Backend
from ..codegen.coefficients import options_in
from ..common.counts import Counts
from ..common.records import WORD, Table, address_of
from ..common.stdlib import warn_user
from ..common.work import MAX_SUMS, PARAM, REDUCE, UPDATE, Task, Work
from ..definition import Algorithm, Options
from ..formats.layout import CPU, Layout, make_layout
from ..sums import Transformed

# A batch has at most this many elements, unless it is a single tensor. The CPU's should stay in its cache.
_BATCH_ON_CPU = 1 << 19
_BATCH_ON_GPU = 1 << 25
# This takes a task's number, this rank's part of its tensor, and a function to apply to the whole in place.
WithWhole = Callable[[int, Any, Callable[[Any], None]], None]


class Tensors(Protocol):
    def param(self, index: int) -> Any: ...
    def label(self, index: int, operand: int) -> str: ...


class _Batch(NamedTuple):
    products: Products
    backend: Backend
    options: Options
    layout: Layout  # that of each tensor's derived values
    numbers: list[int]  # its tasks


class Transforms:
    needs_host = True

    def __init__(self, algorithm: Algorithm, work: Work, tasks: Table[Task], counts: Counts) -> None:
        self._algorithm = algorithm
        self._work = work
        self._tasks = tasks
        self._counts = counts
        self._sums = cast(Transformed, algorithm.sums)
        self.derived: dict[int, tuple[int, Layout]] = {}  # the derived operand's index and layout, by plan
        self._batches = list[_Batch]()
        self._versions = itertools.count(-2, -1)

    def warn_of_slow_products(self, tensors: Tensors) -> None:
        for task, layout, _ in self._each_task():
            if products_for(tensors.param(task.tensor), layout.device) is ProductsOnTheHost:
                warn_user(
                    f"{self._algorithm.name} is copying its matrices to the CPU and back in every step, "
                    "since they are not torch tensors; install CuPy to have them multiplied on the GPU"
                )
                return

    def prepare(self, tensors: Tensors, backend_for: Callable[[int], Backend]) -> None:
        """Check the shapes and allocate scratch memory before any write, so that an error loses nothing."""
        opened = dict[Any, Products]()
        filling = dict[Any, _Batch]()
        self._batches = []
        for number, (task, layout, options) in enumerate(self._each_task()):
            try:
                count, rows, columns = self._sums.matrices_in(layout.shape, options)
            except ValueError as error:
                raise ValueError(f"{tensors.label(task.tensor, PARAM)} {error}") from None
            kind = products_for(tensors.param(task.tensor), layout.device)
            backend = backend_for(layout.device)
            if (products := opened.get((kind, layout.device))) is None:
                products = opened[kind, layout.device] = kind(layout.device, backend.stream)
                if isinstance(products, ProductsOnTheHost):
                    products.allocate = partial(_device_bytes, backend, layout.device)
            batch = filling.get(key := (kind, layout, task.group))
            most = _BATCH_ON_CPU if layout.device == CPU else _BATCH_ON_GPU
            if batch is None or (len(batch.numbers) + 1) * layout.size > most:
                self._batches.append(batch := _Batch(products, backend, options, layout, []))
                filling[key] = batch
            batch.numbers.append(number)
        for products, _, options, layout, numbers in self._batches:
            count, rows, columns = self._sums.matrices_in(layout.shape, options)
            spare = self._sums.spare_size(len(numbers) * count, rows, columns)
            products.reserve(max(len(numbers) * layout.size, 1) * layout.itemsize, spare * layout.itemsize)

    def update(self, norms: NDArray[Any] | None, with_whole: WithWhole | None) -> None:
        """Run a step that is known not to be skipped. `norms` has each task's, if the host has read them."""
        batches = self._batches
        self._batches = []
        if with_whole:  # Every rank must gather the tensors in one order, whatever the shapes of its parts.
            alone = [batch._replace(numbers=[number]) for batch in batches for number in batch.numbers]
            batches = sorted(alone, key=lambda batch: batch.numbers)
        for batch in batches:
            if batch.layout.size or with_whole:
                self._update(batch, norms, with_whole)

    def _update(self, batch: _Batch, norms: NDArray[Any] | None, with_whole: WithWhole | None) -> None:
        products, backend, _, layout, numbers = batch
        tasks = self._tasks.columns()[numbers]
        sums = np.zeros((len(numbers), MAX_SUMS + 1))
        work = Work.from_buffer_copy(self._work)
        address = products.address
        work.version = next(self._versions)
        work.tasks = address_of(tasks)
        work.task_count = len(tasks)
        reads_sums = layout.device == CPU
        if norms is not None:
            norms = norms[numbers if work.guarded else []]
        work.sums = cast(Any, address_of(sums) if reads_sums else 0)
        work.norms = cast(Any, 0 if norms is None else address_of(norms))
        for place, (plan, addresses) in enumerate(zip(tasks["plan"], tasks["addresses"], strict=True)):
            addresses[self.derived[plan][0]] = address + place * layout.size * layout.itemsize
        if layout.size:
            backend.run(REDUCE, work, self._counts)
        with products.opened((len(numbers), *layout.shape), layout.dtype) as values:
            if with_whole:
                with_whole(numbers[0], values[0], lambda whole: self._transform(batch, whole[None], None))
            else:
                self._transform(batch, values, np.sqrt(sums[:, 0]).tolist() if reads_sums else None)
        work.is_reduced = reads_sums
        if layout.size:
            backend.run(UPDATE, work, self._counts)

    def _transform(self, batch: _Batch, values: Any, norms: Sequence[float] | None) -> None:
        """Transform the tensors along the first axis of `values`, whose norms may be known already."""
        count, rows, columns = self._sums.matrices_in(tuple(values.shape[1:]), batch.options)
        if math.prod(shape := (len(values) * count, rows, columns)):
            batch.products.reserve(0, self._sums.spare_size(*shape) * batch.layout.itemsize)
            matrices = values.reshape(shape)
            self._sums.transform(batch.products, matrices, norms if count == 1 else None, batch.options)

    def _each_task(self) -> Iterator[tuple[Task, Layout, Options]]:
        work = self._work
        options = dict[int, Options]()
        for task in map(self._tasks.__getitem__, range(work.task_count)):
            if task.group not in options:
                row = flat_view(
                    work.options + task.group * work.option_bytes, work.option_bytes // WORD, "float64"
                )
                options[task.group] = options_in(self._algorithm, row.tolist())
            yield task, self.derived[task.plan][1], options[task.group]


def _device_bytes(backend: Backend, device: int, size: int) -> Any:
    return backend.allocate(make_layout("uint8", 1, (size,), None, device), 0.0, 0)
