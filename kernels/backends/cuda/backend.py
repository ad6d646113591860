"""The `Backend` for one GPU, which compiles kernels and chooses streams. `passes.py` queues the kernels."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...arrays.cuda import stream_handle
from ...codegen import coefficients
from ...codegen.decision import Squares
from ...codegen.variant import Variant
from ...common.counts import Counts, Readback
from ...common.records import WORD, address_of
from ...common.result import NORM
from ...common.signals import signals_deferred
from ...common.work import CLEAR, MEASURE, REDUCE, UPDATE, WHOLE_STEP, AxisMean, Geometry, Launch, Work
from ...compiler.routines import entry_point
from ...definition import Algorithm
from ...formats.layout import DEFAULT_STREAM, Buffer, Layout
from ...native.keep_alive import KeepAlive
from ..protocol import CompiledStep
from . import driver, loop, passes, quantized, reductions
from .arrays import DeviceArray, Slabs, download, download_together, upload_for_a_step
from .blocks import Block, BlockMemory
from .passes import AXIS_MEANS, ONLY_DECIDE, BackendContext
from .strided import geometry_words


class CudaBackend:
    compiled_step: CompiledStep | None = None

    def __init__(self, device: int, algorithm: Algorithm | None) -> None:
        self._ordinal = device
        self._device = driver.device(device)
        self._slabs = Slabs()
        self._host_memory = bytearray()
        self._context = context = BackendContext(device=device, memory=id(self._host_memory))
        self._address = int(address_of(context))
        self._run = entry_point(passes.run)
        self._submission = context.submission
        self._submission.queue = self._device.queue
        self._in_use: list[Any] = [  # The context and the launches hold these only by address.
            BlockMemory(self._device, context.tables, is_mirrored=True),
            BlockMemory(self._device, context.counts, is_mirrored=True),
            BlockMemory(self._device, context.scratch),
        ]
        self._kept: dict[tuple[int, ...], int] = {}
        self._chosen_for: Any = None
        # This is a weak reference, so that no export outlasts its step.
        self._keep_alive: Callable[[], KeepAlive | None] = lambda: None
        self._has_new_state = False
        self._waits = False  # whether the step writes an array whose owner's later work cannot follow ours

    @property
    def stream(self) -> int:
        return self._submission.stream

    def allocate(self, layout: Layout, content: float | NDArray[Any], number: int) -> DeviceArray:
        self._has_new_state = True
        return DeviceArray(layout.device, layout.dtype, layout.shape, layout.strides, self._slabs, content)

    @staticmethod
    def on_host(buffer: Buffer) -> NDArray[Any]:
        return download(buffer)

    @staticmethod
    def all_on_host(buffers: Sequence[Buffer]) -> list[NDArray[Any]]:
        return download_together(buffers)

    def from_host(self, values: NDArray[Any]) -> Buffer:
        return upload_for_a_step(self._ordinal, values)

    def compile_pass(self, kind: int, subject: Variant | str, geometry: Geometry | None) -> Launch:
        device = self._device
        context = self._context
        make: Any = {
            UPDATE: quantized.update_ptx if getattr(subject, "quantized_operands", ()) else loop.update_ptx,
            REDUCE: reductions.reduce_ptx,
            MEASURE: loop.norm_ptx,
            CLEAR: loop.clear_ptx,
        }[kind]
        if geometry is not None and geometry.mask_stride is not None:
            make = partial(make, masked=True)
        launch = Launch(kernel=device.function(make(subject, geometry is not None, device.capability)))
        if isinstance(subject, Variant):
            context.fill = device.function(loop.fill_ptx(subject.algorithm, device.capability))
            context.constant_bytes = coefficients.constant_words(subject.algorithm) * WORD
        if kind == MEASURE:
            context.decide = device.function(loop.decide_ptx(device.capability))
        elif kind == REDUCE:
            context.add_chunks = device.function(reductions.add_chunks_ptx(device.capability))
        if geometry is not None:
            launch.geometry = self._keep(geometry_words(geometry))
        return launch

    def compile_means(self, variant: Variant, axis_means: Sequence[AxisMean]) -> Launch:
        launches = (Launch * AXIS_MEANS)()
        for launch, axis_mean in zip(launches, axis_means, strict=True):
            ptx = reductions.means_ptx(variant, axis_mean.of_rows, self._device.capability)
            words, launch.width = reductions.axis_mean_words(axis_mean)
            launch.kernel = self._device.function(ptx)
            launch.geometry = self._keep(words)
        self._in_use.append(launches)
        return Launch(geometry=address_of(launches))

    def _keep(self, words: Sequence[int]) -> int:
        """Return the address of a lasting copy of `words` on the device, uploading it on first use."""
        if (key := tuple(words)) not in self._kept:
            content = np.array(words, np.int64)
            memory = BlockMemory(self._device, block := Block())
            memory.grow(content.nbytes)
            self._device.send(block.address, content)
            self._in_use.append(memory)
            self._kept[key] = block.address
        return self._kept[key]

    def choose_stream(self, keep_alive: KeepAlive, given: Any) -> None:
        """Use the given stream, or else the first array's. Events order it with the other arrays' streams."""
        handle = None if given is None else stream_handle(given)
        if (handle, keep_alive.streams) != self._chosen_for or self._has_new_state:
            named = [stream for device, stream in keep_alive.streams if device == self._ordinal]
            stream = handle or (named or [DEFAULT_STREAM])[0]
            submission = self._submission
            self._chosen_for = None
            others = set(named) - {stream}
            self._producers = (ctypes.c_int64 * len(others))(*others)
            submission.stream = stream
            submission.producers = address_of(self._producers)
            submission.producer_count = len(others)
            if self._has_new_state:  # Refuse a graph capture before the optimizer keeps the new state.
                self._device.refuse_capture((stream, *others))
            self._chosen_for = (handle, keep_alive.streams.copy())
            self._has_new_state = False
        self._keep_alive = weakref.ref(keep_alive)
        self._waits = given is None and self._ordinal in keep_alive.awaited_devices

    def step(self, work: Work, counts: Counts) -> Readback | None:
        self._queue(work, WHOLE_STEP, counts.words.nbytes, bool(counts.in_flight))
        if self._waits:
            self._device.finish()
        return self._readback(work, counts) if work.guarded else None

    def measure_later(self, work: Work, counts: Counts) -> Readback:
        """Queue the measure pass of a step that is never skipped, for the norms in its result."""
        self._queue(work, ONLY_DECIDE, counts.words.nbytes, False)
        return self._readback(work, counts)

    def _readback(self, work: Work, counts: Counts) -> Readback:
        return driver.Readback(
            self._device, self._submission.staging, counts.words.nbytes + work.task_count * NORM.size
        )

    def measure(self, work: Work) -> Squares:
        self._queue(work, MEASURE, 0, False)
        self._device.loans.release()
        total = self._context.total
        return total.plain, total.shrunk, total.magnified

    def run(self, kind: int, work: Work, counts: Counts) -> None:
        self._queue(work, kind, counts.words.nbytes, False)
        if self._waits and kind != REDUCE:
            self._device.finish()

    def _queue(self, work: Work, *details: int) -> None:
        keep_alive = self._keep_alive()
        loans = self._device.loans
        loans.release()
        if keep_alive is not None and (exports := vars(keep_alive).get("exports")):
            with signals_deferred():  # An interrupt here would drop the exports while the GPU uses them.
                status = self._run(self._address, ctypes.addressof(work), *details)
                if self._submission.has_begun:
                    loans.keep(exports, self._submission.stream)
        else:
            status = self._run(self._address, ctypes.addressof(work), *details)
        if status:
            driver.refuse(status)
