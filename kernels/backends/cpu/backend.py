"""The CPU's implementation of `Backend`."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...arrays.buffers import describe
from ...arrays.views import typed_view
from ...codegen import coefficients
from ...codegen.decision import Squares
from ...codegen.variant import Variant
from ...common.counts import Counts
from ...common.records import WORD, address_of
from ...common.work import MEASURE, REDUCE, WHOLE_STEP, AxisMean, Geometry, Launch, Work
from ...compiler.routines import entry_point
from ...definition import Algorithm
from ...formats.dtypes import numpy_dtype
from ...formats.layout import Buffer, Layout
from ...native.keep_alive import KeepAlive
from ..protocol import CompiledStep
from . import loop, means, reductions, tiles
from .passes import BackendContext, run_or_locate

_LINE = 64
_PAGE = 4096
_STAGGERED_FROM = 1 << 18  # bytes


class CpuBackend:
    stream = 0

    def __init__(self, device: int, algorithm: Algorithm | None) -> None:
        self._memory = bytearray()
        self._geometries = list[NDArray[np.int64]]()
        self._context = BackendContext(memory=id(self._memory))
        self._address = address_of(self._context)
        self._run = entry_point(run_or_locate)
        self.compiled_step: CompiledStep | None = CompiledStep(self._run(0, 0, 0), self._address)
        # ONLY_COUNT advances the carried coefficients here, even for tensors that another device updates.
        if algorithm and algorithm.carries:
            with algorithm.explaining_errors():
                self._load_filler(algorithm)

    def allocate(self, layout: Layout, content: float | NDArray[Any], number: int) -> NDArray[Any]:
        size = layout.size * layout.itemsize
        # Large allocations all start at one offset in a page, so their elements would compete for cache sets.
        # Each of a tensor's state arrays therefore starts at a different cache line.
        period = _PAGE if size >= _STAGGERED_FROM else _LINE
        memory = np.zeros(size + period, np.uint8)
        start = ((number + 1) * 13 * _LINE - address_of(memory)) % period
        array: NDArray[Any] = np.ndarray(
            layout.shape, numpy_dtype(layout.dtype), memory, start, layout.strides if size else None
        )
        if isinstance(content, np.ndarray) or content != 0:
            array[...] = content
        return array

    @staticmethod
    def on_host(buffer: Buffer) -> NDArray[Any]:
        return typed_view(buffer)

    @staticmethod
    def all_on_host(buffers: Sequence[Buffer]) -> list[NDArray[Any]]:
        return [*map(typed_view, buffers)]

    def from_host(self, values: NDArray[Any]) -> Buffer:
        return describe(values, "")

    def compile_pass(self, kind: int, subject: Variant | str, geometry: Geometry | None) -> Launch:
        if isinstance(subject, Variant):
            if kind == REDUCE:
                launch = Launch(kernel=loop.reduce_loop(subject).address)
                self._context.run_reductions = entry_point(reductions.locate)()
            elif geometry and geometry.by_ranges and geometry.is_indexed:
                launch = Launch(kernel=loop.quantized_rows_loop(subject).address)
            else:
                launch = Launch(kernel=loop.update_loop(subject).address)
            self._load_filler(subject.algorithm)
        else:
            launch = Launch(kernel=(loop.norm_loop if kind == MEASURE else loop.clear_loop)(subject).address)
        if geometry is not None:
            self._context.run_tile = tiles.tile_runner().address
            self._geometries.append(np.array(geometry.words(), np.int64))
            launch.geometry = address_of(self._geometries[-1])
            has_arrays = isinstance(subject, Variant) and bool(subject.arrays)
            launch.width, launch.tile_rows, launch.tile_columns = tiles.tiling(geometry, has_arrays)
        return launch

    def compile_means(self, variant: Variant, axis_means: Sequence[AxisMean]) -> Launch:
        words = [word for axis_mean in axis_means for word in means.axis_mean_words(variant, axis_mean)]
        self._geometries.append(np.array([*words, 0], np.int64))
        return Launch(geometry=address_of(self._geometries[-1]))

    def choose_stream(self, keep_alive: KeepAlive, given: Any) -> None:
        """Do nothing, since the CPU has no streams."""

    def step(self, work: Work, counts: Counts) -> None:
        if work.norms and not self._context.decide:
            self._load_decision()
        self._run(self._address, ctypes.addressof(work), WHOLE_STEP)

    def measure(self, work: Work) -> Squares:
        if work.norms and not self._context.decide:
            self._load_decision()
        self._run(self._address, ctypes.addressof(work), MEASURE)
        total = self._context.total
        return total.plain, total.shrunk, total.magnified

    def run(self, kind: int, work: Work, counts: Counts) -> None:
        self._run(self._address, ctypes.addressof(work), kind)

    def _load_filler(self, algorithm: Algorithm) -> None:
        self._context.fill = loop.filler(algorithm).address
        self._context.constant_bytes = coefficients.constant_words(algorithm) * WORD

    def _load_decision(self) -> None:
        self._context.take_norm, self._context.decide = loop.norm_taker().address, loop.decider().address
