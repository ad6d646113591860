"""One GPU as a back end: it compiles a plan's kernels and chooses its streams. `passes.py` queues them."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...arrays.cuda import stream_handle
from ...codegen import coefficients
from ...codegen.decision import Squares
from ...codegen.variant import Variant
from ...common.counts import Counts, Receipt
from ...common.records import CELL, address_of
from ...common.result import NORM
from ...common.signals import signals_deferred
from ...common.work import CLEAR, MEASURE, SURVEY, UPDATE, WHOLE_STEP, Geometry, Reduction, Route, Work
from ...compiler.routines import entry
from ...definition import Algorithm
from ...formats.layout import DEFAULT_STREAM, Buffer, Layout
from ...native.keep_alive import Held
from ..protocol import CompiledStep
from . import driver, loop, passes, quantized, reductions
from .arrays import DeviceArray, Slabs, download
from .blocks import Block, Memory
from .passes import Machinery, Means
from .strided import geometry_cells


class CudaBackend:
    compiled_step: CompiledStep | None = None

    def __init__(self, device: int, algorithm: Algorithm | None) -> None:
        self._ordinal, self._device, self._slabs = device, driver.device(device), Slabs()
        self._host_memory = bytearray()
        self._machinery = machinery = Machinery(device=device, memory=id(self._host_memory))
        self._address, self._run, self._turn = int(address_of(machinery)), entry(passes.run), machinery.turn
        self._turn.queue = self._device.queue
        self._in_use: list[Any] = [  # The machinery and the routes have their addresses.
            Memory(self._device, machinery.tables, is_mirrored=True),
            Memory(self._device, machinery.counts, is_mirrored=True),
            Memory(self._device, machinery.scratch),
        ]
        self._kept: dict[tuple[int, ...], int] = {}
        self._chosen_for: Any = None
        self._held: Callable[[], Held | None] = lambda: None  # weakly, so that no export outlasts its step
        self._has_new_state = False

    def allocate(self, layout: Layout, content: float | NDArray[Any], number: int) -> DeviceArray:
        self._has_new_state = True
        return DeviceArray(layout.device, layout.dtype, layout.shape, layout.strides, self._slabs, content)

    @staticmethod
    def on_host(buffer: Buffer) -> NDArray[Any]:
        return download(buffer)

    def route(self, kind: int, subject: Variant | str, geometry: Geometry | None) -> Route:
        device, machinery = self._device, self._machinery
        make: Any = {
            UPDATE: quantized.update_ptx if getattr(subject, "quantized_operands", ()) else loop.update_ptx,
            SURVEY: reductions.survey_ptx,
            MEASURE: loop.norm_ptx,
            CLEAR: loop.clear_ptx,
        }[kind]
        route = Route(kernel=device.function(make(subject, geometry is not None, device.capability)))
        if isinstance(subject, Variant):
            machinery.fill = device.function(loop.fill_ptx(subject.algorithm, device.capability))
            machinery.constant_bytes = coefficients.constant_cells(subject.algorithm) * CELL
        if kind == MEASURE:
            machinery.decide = device.function(loop.decide_ptx(device.capability))
        elif kind == SURVEY:
            machinery.add_pieces = device.function(reductions.add_pieces_ptx(device.capability))
        if geometry is not None:
            route.geometry = self._keep(geometry_cells(geometry))
        return route

    def route_means(self, variant: Variant, axis_means: Sequence[Reduction]) -> Route:
        launches, device = (Means * (len(axis_means) + 1))(), self._device
        for number, own in enumerate(axis_means):
            cells, blocks = reductions.reduction_cells(own)
            kernel = device.function(reductions.means_ptx(variant, own.of_rows, device.capability))
            launches[number] = Means(kernel, blocks, self._keep(cells))
        self._in_use.append(launches)
        return Route(geometry=address_of(launches))

    def _keep(self, cells: Sequence[int]) -> int:
        """Their address on the device."""
        if (key := tuple(cells)) not in self._kept:
            content, memory = np.array(cells, np.int64), Memory(self._device, block := Block())
            memory.grow(content.nbytes)
            self._device.send(block.address, content)
            self._in_use.append(memory)
            self._kept[key] = block.address
        return self._kept[key]

    def choose_stream(self, held: Held, given: Any) -> None:
        """The stream that is given, or else the first array's. The others are joined to it by events."""
        handle = None if given is None else stream_handle(given)
        if (handle, held.streams) != self._chosen_for or self._has_new_state:
            named = [stream for device, stream in held.streams if device == self._ordinal]
            stream, turn, self._chosen_for = handle or (named or [DEFAULT_STREAM])[0], self._turn, None
            others = set(named) - {stream}
            self._producers = (ctypes.c_int64 * len(others))(*others)
            turn.stream, turn.producers, turn.producer_count = (
                stream,
                address_of(self._producers),
                len(others),
            )
            if self._has_new_state:  # Before the optimizer takes it.
                self._device.refuse_capture((stream, *others))
            self._chosen_for, self._has_new_state = (handle, held.streams.copy()), False
        self._held = weakref.ref(held)

    def step(self, work: Work, counts: Counts) -> Receipt | None:
        self._queue(work, WHOLE_STEP, counts.cells.nbytes, bool(counts.in_flight))
        if not work.guarded:
            return None
        return driver.Receipt(
            self._device, self._turn.staging, counts.cells.nbytes + work.job_count * NORM.size
        )

    def measure(self, work: Work) -> Squares:
        self._queue(work, MEASURE, 0, False)
        self._device.loans.release()
        total = self._machinery.total
        return total.plain, total.shrunk, total.magnified

    def run(self, kind: int, work: Work, counts: Counts) -> None:
        self._queue(work, kind, counts.cells.nbytes, False)

    def _queue(self, work: Work, *details: int) -> None:
        held, loans = self._held(), self._device.loans
        loans.release()
        if held is not None and (exports := vars(held).get("exports")):
            with signals_deferred():  # They would be dropped while the work is under way.
                status = self._run(self._address, ctypes.addressof(work), *details)
                if self._turn.has_begun:
                    loans.keep(exports, self._turn.stream)
        else:
            status = self._run(self._address, ctypes.addressof(work), *details)
        if status:
            driver.refuse(status)
