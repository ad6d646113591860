"""One GPU as a back end: a step's tables mirrored there, and one launch for each kind of kernel."""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...codegen import coefficients
from ...codegen.definition import Algorithm
from ...codegen.routines import entry
from ...codegen.variant import Variant
from ...codegen.verdict import SUMS, Squares
from ...common.counts import Counts, Receipt
from ...common.layout import DEFAULT_STREAM, Buffer, Layout
from ...common.records import CELL, Table, address_of
from ...common.result import NORM
from ...common.signals import signals_deferred
from ...common.tables import (
    CLEAR,
    MARGINS,
    MEASURE,
    SURVEY,
    UPDATE,
    Form,
    Geometry,
    Job,
    Reduction,
    Route,
    TensorSums,
    Work,
)
from ...interop.cuda import stream_handle
from ...interop.held import Held
from ...interop.views import flat_view
from ..counting import count_step
from ..protocol import CompiledStep
from . import driver, eight_bit, loop, sums
from .arrays import DeviceArray, Slabs, download
from .batches import Batch, Stint, arrange, count_pieces
from .compiler import BLOCK
from .strided import geometry_cells

_ADDRESSES = Job.addresses.offset  # type: ignore[attr-defined]


class _Memory:
    """Device memory that lasts as long as this object. It loses its content when it grows."""

    def __init__(self, device: driver.Device) -> None:
        self._device, self._size, self.address = device, 0, 0
        self._give_back: Any = None
        self.content = b""  # what the device will have, once the queued work is done

    def reserve(self, size: int) -> int:
        if size > self._size:
            size = driver.size_class(size)
            outgrown, self.address, self._size = self._give_back, self._device.borrow(size), size
            self._give_back = weakref.finalize(self, self._device.give_back, self.address, size)
            self._give_back.atexit, self.content = False, b""
            if outgrown:
                outgrown()
        return self.address

    def send(self, content: bytes, stream: int) -> None:
        if content != self.content:
            self._device.send(self.reserve(len(content)), content, stream)
            self.content = content


class _Launch(NamedTuple):
    kernel: int
    blocks: int
    stints: int  # their offset in the step's table
    stint_count: int


class _Arrangement(NamedTuple):
    """What follows from the jobs' forms and sizes, wherever their arrays are."""

    version: int
    kinds: tuple[int, ...]
    stints: bytes  # They follow the jobs in the step's table. For sums, each job's first piece comes first.
    launches: dict[int, list[_Launch]]


class CudaBackend:
    compiled_step: CompiledStep | None = None

    def __init__(self, device: int, algorithm: Algorithm | None) -> None:
        self._ordinal, self._device = device, driver.device(device)
        self._stream, self._producers = DEFAULT_STREAM, set[int]()
        self._held: Callable[[], Held | None] = lambda: None  # weakly, so that no export outlasts its step
        self._has_new_state = False
        self._table, self._options, self._counts, self._constants, self._sums, self._totals = (
            _Memory(self._device) for _ in range(6)
        )
        self._kept: dict[tuple[int, ...], _Memory] = {}
        self._unsent: list[tuple[_Memory, bytes]] = []
        self._stints, self._batches = Table(Stint), Table(Batch)
        self._arranged = _Arrangement(-1, (), b"", {})
        self._tensor_sums, self._overall = _Memory(self._device), _Memory(self._device)
        self._means: list[list[tuple[int, int, int]]] = [[]]  # by route: kernel, blocks and cells
        self._fill = self._decide = self._add_pieces = self._constant_bytes = 0
        self._slabs = Slabs()

    def allocate(self, layout: Layout, content: float | NDArray[Any], number: int) -> DeviceArray:
        self._has_new_state = True
        return DeviceArray(layout.device, layout.dtype, layout.shape, layout.strides, self._slabs, content)

    @staticmethod
    def on_host(buffer: Buffer) -> NDArray[Any]:
        return download(buffer)

    def route(self, kind: int, subject: Variant | str, geometry: Geometry | None) -> Route:
        device = self._device
        make: Any = {
            UPDATE: eight_bit.update_ptx if getattr(subject, "eight_bit_operands", ()) else loop.update_ptx,
            SURVEY: sums.survey_ptx,
            MEASURE: loop.norm_ptx,
            CLEAR: loop.clear_ptx,
        }[kind]
        route = Route(kernel=device.function(make(subject, geometry is not None, device.capability)))
        if isinstance(subject, Variant):
            self._fill = device.function(loop.fill_ptx(subject.algorithm, device.capability))
            self._constant_bytes = coefficients.constant_cells(subject.algorithm) * CELL
        if kind == MEASURE:
            self._decide = device.function(loop.decide_ptx(device.capability))
        elif kind == SURVEY:
            self._add_pieces = device.function(sums.add_pieces_ptx(device.capability))
        if geometry is not None:
            route.geometry = self._keep(geometry_cells(geometry))
        return route

    def route_means(self, variant: Variant, reductions: Sequence[Reduction]) -> Route:
        launches, device = [], self._device
        for own in reductions:
            cells, blocks = sums.reduction_cells(own)
            launches.append(
                (
                    device.function(sums.means_ptx(variant, own.of_rows, device.capability)),
                    blocks,
                    self._keep(cells),
                )
            )
        self._means.append(launches)
        return Route(geometry=len(self._means) - 1)

    def _keep(self, cells: Sequence[int]) -> int:
        """Their address on the device, from the next step on."""
        if (key := tuple(cells)) not in self._kept:
            content, memory = np.array(cells, np.int64).tobytes(), _Memory(self._device)
            memory.reserve(len(content))
            self._kept[key] = memory
            self._unsent.append((memory, content))
        return self._kept[key].address

    def choose_stream(self, held: Held, given: Any) -> bool:
        """The stream that is given, or else the first array's. The others are joined to it by events."""
        named = [stream for device, stream in held.streams if device == self._ordinal]
        self._stream = (named or [DEFAULT_STREAM])[0] if given is None else stream_handle(given)
        self._producers, self._held = set(named) - {self._stream}, weakref.ref(held)
        if self._has_new_state:  # Before the optimizer takes it.
            self._device.refuse_capture((self._stream, *self._producers))
            self._has_new_state = False
        return True

    def step(self, work: Work, counts: Counts) -> Receipt | None:
        if work.guarded:
            return self._guarded_step(work, counts)
        with self._queue(work, UPDATE) as launches:
            self._counts.send(counts.cells.tobytes(), self._stream)
            self._update(work, launches, counts, decided=False, counting=True)
            entry(count_step)(ctypes.addressof(work))
            self._counts.content = counts.cells.tobytes()
        return None

    def measure(self, work: Work) -> Squares:
        norm_count = work.job_count if work.norms else 0
        with signals_deferred(), self._queue(work, MEASURE) as launches:
            totals = self._totals.reserve(size := SUMS * CELL + norm_count * NORM.size)
            self._measure(work, launches, totals, totals + SUMS * CELL if norm_count else 0, decides=False)
            receipt = self._device.fetch(totals, size, self._stream)
        cells = np.frombuffer(receipt.read())
        if norm_count:  # Those of other devices' jobs are 0 here.
            flat_view(work.norms, 2 * norm_count, "float64")[1::2] += cells[SUMS + 1 :: 2]
        plain, shrunk, magnified = cells[:SUMS].tolist()
        return plain, shrunk, magnified

    def run(self, kind: int, work: Work, counts: Counts) -> None:
        if kind == SURVEY:
            return self._fetch_sums(work, counts)
        with self._queue(work, kind) as launches:
            if kind == UPDATE:
                self._counts.send(counts.cells.tobytes(), self._stream)
                self._update(work, launches, counts, decided=False, counting=False)
            else:
                self._launch(launches[kind], 0, 0)

    def _fetch_sums(self, work: Work, counts: Counts) -> None:
        with self._queue(work, SURVEY) as launches:
            self._counts.send(counts.cells.tobytes(), self._stream)
            found = self._survey(work, launches, counts, decided=False)
            receipt = self._device.fetch(
                found, size := work.job_count * ctypes.sizeof(TensorSums), self._stream
            )
        ctypes.memmove(work.sums, receipt.read(), size)

    def _guarded_step(self, work: Work, counts: Counts) -> Receipt:
        """Measure, decide and update, all queued without the host learning the verdict."""
        device, stream, ledger = self._device, self._stream, self._counts
        with self._queue(work, MEASURE, UPDATE, *[CLEAR] * work.zero_grads) as launches:
            if not counts.in_flight:  # Otherwise the device's are ahead of the host's.
                # The norms follow the counts, and come back with them. No counter has two jobs.
                ledger.reserve(counts.cells.nbytes + len(counts.of_tensors) * NORM.size)
                ledger.send(counts.cells.tobytes(), stream)
            ledger.content = b""
            self._measure(work, launches, ledger.address, ledger.address + counts.cells.nbytes, decides=True)
            self._update(work, launches, counts, decided=True, counting=True)
            self._launch(launches.get(CLEAR, ()), 0, ledger.address)
            return device.fetch(ledger.address, counts.cells.nbytes + work.job_count * NORM.size, stream)

    @contextlib.contextmanager
    def _queue(self, work: Work, *kinds: int) -> Iterator[dict[int, list[_Launch]]]:
        """Yields each pass's launches, with their table on its way. The device keeps the exports alive."""
        jobs = ctypes.string_at(work.jobs, work.job_count * ctypes.sizeof(Job))
        kinds += (SURVEY,) * bool(work.sums and UPDATE in kinds)
        if (work.version, kinds) != self._arranged[:2]:
            self._arranged = _Arrangement(work.version, kinds, *self._arrange(work, kinds))
        held = self._held()
        with self._device.queue(self._stream, self._producers, held.exports if held else ()):
            while self._unsent:
                memory, cells = self._unsent[-1]
                memory.send(cells, self._stream)
                self._unsent.pop()
            self._table.send(jobs + self._arranged.stints, self._stream)
            yield self._arranged.launches

    def _arrange(self, work: Work, kinds: Sequence[int]) -> tuple[bytes, dict[int, list[_Launch]]]:
        table, launches, size, start = b"", {}, ctypes.sizeof(Stint), work.job_count * ctypes.sizeof(Job)
        if MEASURE in kinds or SURVEY in kinds:
            first_pieces = np.empty(work.job_count + 1, np.int64)
            entry(count_pieces)(ctypes.addressof(work), self._ordinal, address_of(first_pieces))
            table = first_pieces.tobytes()
        stints, batches = self._stints.reserve(work.job_count), self._batches.reserve(work.job_count)
        for kind in kinds:
            count = entry(arrange)(ctypes.addressof(work), kind, self._ordinal, stints, batches)
            launches[kind] = [
                _Launch(
                    batch.kernel,
                    batch.blocks,
                    start + len(table) + batch.first_stint * size,
                    batch.stint_count,
                )
                for batch in map(self._batches.__getitem__, range(count))
            ]
            table += ctypes.string_at(stints, size * sum(launch.stint_count for launch in launches[kind]))
        return table, launches

    def _launch(self, launches: Sequence[_Launch], rows: int, ledger: int) -> None:
        table = self._table.address
        for kernel, blocks, stints, count in launches:
            self._device.launch(kernel, blocks, self._stream, table + stints, count, table, rows, ledger)

    def _measure(
        self, work: Work, launches: dict[int, list[_Launch]], result: int, norms: int, decides: bool
    ) -> None:
        device, table = self._device, self._table.address
        pieces = self._sums.reserve(sum(launch.blocks for launch in launches[MEASURE]) * SUMS * CELL)
        self._launch(launches[MEASURE], pieces, 0)
        first_pieces = table + work.job_count * ctypes.sizeof(Job)
        tables = (pieces, first_pieces, table, work.job_count, norms, result)
        rules = (decides, work.overflows, work.clip_norm, work.weight)
        blocks = 1 + work.job_count if norms else 1
        device.launch(self._decide, blocks, self._stream, *tables, *rules)

    def _update(
        self, work: Work, launches: dict[int, list[_Launch]], counts: Counts, decided: bool, counting: bool
    ) -> None:
        """`decided`: the verdict is on the device."""
        found = 0
        if work.is_surveyed:
            self._tensor_sums.send(
                ctypes.string_at(work.sums, work.job_count * ctypes.sizeof(TensorSums)), self._stream
            )
            found = self._tensor_sums.address
        elif work.sums:
            found = self._survey(work, launches, counts, decided)
        rows = self._fill_constants(work, counts, decided, counting, found)
        self._launch(launches[UPDATE], rows, self._counts.address if decided else 0)

    def _fill_constants(self, work: Work, counts: Counts, decided: bool, counting: bool, found: int) -> int:
        stream, jobs = self._stream, work.job_count
        self._options.send(ctypes.string_at(work.options, work.group_count * work.option_bytes), stream)
        if work.overall:
            self._overall.send(ctypes.string_at(work.overall, 2 * work.carried * CELL), stream)
        rows = self._constants.reserve(jobs * self._constant_bytes)
        tables = (self._table.address, jobs, self._options.address, rows, self._counts.address)
        extras = (decided, counting, work.first_carried, found, self._overall.address)
        self._device.launch(
            self._fill,
            -(-jobs // BLOCK),
            stream,
            *tables,
            *extras,
            counts.ledger.steps + 1,
            counts.ledger.factor,
        )
        return rows

    def _survey(self, work: Work, launches: dict[int, list[_Launch]], counts: Counts, decided: bool) -> int:
        """Returns the address of the jobs' sums."""
        device, table, size = self._device, self._table.address, ctypes.sizeof(Job)
        rows = self._fill_constants(work, counts, decided, False, 0)
        for number in range(work.job_count if len(self._means) > 1 else 0):
            form = Form.from_address(
                work.forms + Job.from_address(work.jobs + number * size).form * ctypes.sizeof(Form)
            )
            job = (table + number * size + _ADDRESSES, rows + number * self._constant_bytes)
            for kernel, blocks, cells in self._means[
                form.routes[MARGINS].geometry * (form.device == self._ordinal)
            ]:
                device.launch(
                    kernel, blocks, self._stream, cells, *job, self._counts.address if decided else 0
                )
        pieces = self._sums.reserve(sum(launch.blocks for launch in launches[SURVEY]) * SUMS * CELL)
        self._launch(launches[SURVEY], rows, pieces)
        found = self._tensor_sums.reserve(work.job_count * ctypes.sizeof(TensorSums))
        self._tensor_sums.content = b""
        device.launch(
            self._add_pieces,
            work.job_count,
            self._stream,
            pieces,
            table + work.job_count * size,
            table,
            found,
        )
        return found
