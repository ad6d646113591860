"""A plan's work on one GPU: its tables mirrored there, and one launch for each kind of kernel."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...codegen import coefficients
from ...codegen.intrinsics import CELL
from ...codegen.verdict import LEDGER_CELLS, STEPS, SUMS, Receipt, Sums, add_sums
from ...common import tables
from ...common.tables import Share, Work
from ...interop.buffers import DEFAULT_STREAM, Buffer
from . import driver, loop
from .compiler import Capability

CHUNK = 8192  # elements for a block: few enough that the last blocks leave little of the GPU idle


class _Table:
    """Device memory that lasts as long as this object."""

    def __init__(self, device: driver.Device, size: int) -> None:
        self._device, self.address = device, device.borrow(size)
        weakref.finalize(self, device.give_back, self.address, size).atexit = False


class _Mirror(_Table):
    """The device's copy of a host array."""

    def __init__(self, device: driver.Device, host: NDArray[Any]) -> None:
        super().__init__(device, host.nbytes)
        self._host, self._sent = host, b""

    def send(self, stream: int, even_if_unchanged: bool = False) -> None:
        if (content := self._host.tobytes()) != self._sent or even_if_unchanged:
            self._device.send(self.address, content, stream)
            self._sent = content


class _Sweep:
    """One kind of pass over many tensors."""

    def __init__(
        self,
        device: driver.Device,
        works: Sequence[Work],
        ptx_for: Callable[[Any, bool, Capability], str],
        number_pieces: bool = False,
    ) -> None:
        by_function: dict[str, list[Work]] = {}
        for work in works:
            by_function.setdefault(
                ptx_for(work.kernel, work.geometry is not None, device.capability), []
            ).append(work)
        ordered = list(itertools.chain(*by_function.values()))
        tensors, pieces, records = tables.tabulate(
            ordered, lambda work: 0, lambda work: (work.size, 1, CHUNK)
        )
        if number_pieces:
            pieces[:, tables.CONSTANTS] = np.arange(len(pieces))
        self.piece_count, self._device = len(pieces), device
        self._unsent: bytes = pieces.tobytes() + tensors.tobytes() + records.tobytes()
        self._memory = _Table(device, len(self._unsent))
        tensors_at = self._memory.address + pieces.nbytes
        self._tables = (tensors_at, tensors.strides[0], tensors_at + tensors.nbytes)
        ends = np.searchsorted(
            pieces[:, tables.TENSOR], np.cumsum([len(own) for own in by_function.values()])
        ).tolist()
        self._launches = [
            (device.function(ptx), end - first, self._memory.address + first * pieces.strides[0])
            for ptx, first, end in zip(by_function, [0, *ends], ends, strict=False)
        ]

    def run(self, stream: int, addresses: int, rows: int, ledger: int) -> None:
        if self._unsent:
            self._device.send(self._memory.address, self._unsent, stream)
            self._unsent = b""
        for function, blocks, pieces in self._launches:
            self._device.launch(function, blocks, stream, pieces, *self._tables, addresses, rows, ledger)


class CudaLaunch:
    def __init__(self, share: Share, ordinal: int) -> None:
        self._ordinal, self._device = ordinal, driver.device(ordinal)
        self._gate, self._gradients = share.gate, share.gradients
        self._stream, self._producers = DEFAULT_STREAM, set[int]()
        self._unordered: list[Any] = []
        device = self._device
        self._addresses = _Mirror(device, share.addresses)
        if share.algorithm:
            self._updates = _Sweep(device, share.updates, loop.update_ptx)
            self._fill = device.function(loop.fill_ptx(share.algorithm, device.capability))
            self._options, self._cohorts = _Mirror(device, share.options), _Mirror(device, share.cohorts)
            self._cohort_count = len(share.cohorts)
            self._constants = _Table(
                device, len(share.cohorts) * coefficients.constant_cells(share.algorithm) * CELL
            )

    def choose_streams(self, held: list[Any], given: Any) -> None:
        """The stream that is given, or else the first array's. The others are joined to it by events."""
        own = [b for b in held if type(b) is Buffer and b.layout.device == self._ordinal]
        named = [buffer.stream for buffer in own if buffer.stream]
        self._stream = (named or [DEFAULT_STREAM])[0] if given is None else driver.stream_handle(given)
        self._producers = set(named) - {self._stream}
        self._unordered = [buffer.owner for buffer in own if buffer.unordered]

    def update(self, step: float, factor: float) -> None:
        with self._queue():
            self._addresses.send(self._stream)
            self._update(0, step, factor)
            self._gate.ledger[STEPS] = step

    def guarded_update(self, zero_grads: bool) -> Receipt:
        """Measure, decide and update, all queued without the host learning the verdict."""
        device, stream, ledger = self._device, self._stream, self._ledger
        (norm, partial_sums), decide = self._norm, device.function(loop.decide_ptx(device.capability))
        clearing = self._clearing if zero_grads else None
        with self._queue():
            self._addresses.send(stream)
            if not self._gate.in_flight:  # Otherwise the device's ledger is ahead of the host's.
                ledger.send(stream, even_if_unchanged=True)
            norm.run(stream, self._addresses.address, partial_sums.address, 0)
            device.launch(decide, 1, stream, partial_sums.address, norm.piece_count, ledger.address)
            self._update(ledger.address, 0.0, 0.0)
            if clearing:
                clearing.run(stream, self._addresses.address, 0, ledger.address)
            return device.fetch(ledger.address, LEDGER_CELLS, stream)

    def measure(self) -> Sums:
        norm, partial_sums = self._norm
        with self._queue():
            self._addresses.send(self._stream)
            norm.run(self._stream, self._addresses.address, partial_sums.address, 0)
            receipt = self._device.fetch(partial_sums.address, norm.piece_count * SUMS, self._stream)
        return add_sums(np.reshape(receipt.read(), (-1, SUMS)).tolist())

    def clear(self) -> None:
        clearing = self._clearing
        with self._queue():
            clearing.run(self._stream, self._addresses.address, 0, 0)

    def _queue(self) -> AbstractContextManager[None]:
        """Hands the arrays over to the device, since a plan keeps none alive."""
        unordered, self._unordered = self._unordered, []
        return self._device.queue(self._stream, self._producers, unordered)

    def _update(self, ledger: int, step: float, factor: float) -> None:
        stream = self._stream
        self._options.send(stream)
        self._cohorts.send(stream)
        rows = (self._options.address, self._cohorts.address, self._constants.address)
        self._device.launch(
            self._fill, 1, stream, *rows, self._cohort_count, ledger, float(step), float(factor)
        )
        self._updates.run(stream, self._addresses.address, self._constants.address, ledger)

    @cached_property
    def _ledger(self) -> _Mirror:
        return _Mirror(self._device, np.asarray(self._gate.ledger))

    @cached_property
    def _norm(self) -> tuple[_Sweep, _Table]:
        sweep = _Sweep(self._device, self._gradients(False), loop.norm_ptx, number_pieces=True)
        return sweep, _Table(self._device, sweep.piece_count * SUMS * CELL)

    @cached_property
    def _clearing(self) -> _Sweep:
        return _Sweep(self._device, self._gradients(True), loop.clear_ptx)
