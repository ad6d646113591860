"""Runs a step's passes: the measure, the verdict, and then the update or the clearing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backends import open_backend
from ..backends.arrays import on_host
from ..backends.protocol import Backend
from ..codegen.definition import Algorithm
from ..codegen.routines import call_address, routine
from ..codegen.verdict import Squares, add_sums, decide
from ..common.counts import Counts, Receipt
from ..common.layout import CPU
from ..common.records import Table, address_of, numpy_record
from ..common.result import Measured, StepResult
from ..common.signals import signals_deferred
from ..common.tables import CLEAR, ONLY_COUNT, UPDATE, Job, Norm
from ..interop.reader import Held
from .frame import Frame

NOT_RUN = 1
_UNMEASURED = StepResult()
# Adds the gradients that are held elsewhere: to the sums, and in place to each job's norm.
Combine = Callable[[Squares, NDArray[np.float64]], Squares]


@routine
def run_at_once(frame: Frame) -> int:
    """The whole step without a return to Python, if its back end can do that. Otherwise NOT_RUN."""
    if not frame.step_code or frame.work.devices != frame.step_devices:
        return NOT_RUN
    if frame.reader.torch_written or frame.reader.has_run_python:
        frame.reader.held.before_writing()
    return call_address(frame.step_code, frame.step_state, frame.work)


class Engine:
    def __init__(
        self,
        algorithm: Algorithm | None,
        frame: Frame,
        jobs: Table[Job],
        counts: Counts,
        paths: Sequence[str],
    ) -> None:
        self._algorithm, self._frame, self._work = algorithm, frame, frame.work
        self._jobs, self._counts, self._paths = jobs, counts, paths
        self._norms = np.zeros(0, numpy_record(Norm))
        self._backends: dict[int, Backend] = {}
        self._by_devices: dict[int, list[Backend]] = {}
        self._work.carried = counts.carried
        if counts.carried:  # The host works them out too, rather than wait for a GPU's.
            self.backend_for(CPU)

    def backend_for(self, device: int) -> Backend:
        if device not in self._backends:
            self._backends[device] = backend = open_backend(device, self._algorithm)
            self._by_devices.clear()
            if backend.compiled_step:
                self._frame.step_code, self._frame.step_state = backend.compiled_step
                self._frame.step_devices = 1 << device + 1
        return self._backends[device]

    def choose_streams(self, held: Held, stream: Any) -> list[Backend]:
        """The back ends that this step needs, ready to run it."""
        devices = self._work.devices
        if (backends := self._by_devices.get(devices)) is None:
            backends = [
                backend for device, backend in sorted(self._backends.items()) if devices >> device + 1 & 1
            ]
            self._by_devices[devices] = backends
        if stream is not None or devices != self._frame.step_devices:
            gpus = sum(backend.choose_stream(held, stream) for backend in backends)
            if stream is not None and backends and gpus != 1:
                raise ValueError(f"stream= needs arrays on exactly one GPU, but these are on {gpus}")
        return backends

    def measure(self, backends: list[Backend]) -> Squares:
        self._work.ledger = self._counts.address
        return add_sums([backend.measure(self._work) for backend in backends])

    def clear(self, backends: list[Backend]) -> None:
        self._work.ledger = self._counts.address
        for backend in backends:
            backend.run(CLEAR, self._work, self._counts)

    def step(self, backends: list[Backend], held: Held, combine: Combine | None = None) -> StepResult:
        work, counts = self._work, self._counts
        guarded, in_parts = work.guarded, len(backends) != 1 or bool(work.guarded and combine)
        in_parts = in_parts or bool(work.carried and not guarded and not backends[0].compiled_step)
        if guarded and len(self._norms) <= work.job_count:
            self._norms = np.zeros(len(self._jobs) + 1, self._norms.dtype)
            work.norms = address_of(self._norms)
        if (
            in_parts
            or counts.in_flight
            or not backends[0].compiled_step
            or (work.zero_grads and held.cleared)
        ):
            with signals_deferred():
                if receipt := self._step_in_several_calls(backends, held, combine, in_parts):
                    return Measured(receipt, work.job_count, self._paths)
        else:
            work.ledger = counts.address
            if vars(held):
                held.before_writing()
            backends[0].step(work, counts)
        if not guarded:
            return _UNMEASURED
        counts.warn_of_a_long_run()
        return Measured(
            bytes(counts.ledger) + self._norms[: work.job_count].tobytes(), work.job_count, self._paths
        )

    def _step_in_several_calls(
        self,
        backends: list[Backend],
        held: Held,
        combine: Combine | None,
        in_parts: bool,
    ) -> Receipt | None:
        self._counts.catch_up(wait=in_parts or self._counts.sender is not backends[0])
        self._work.ledger = self._counts.address
        held.before_writing()
        if in_parts:
            self._step_in_parts(backends, combine)
        elif receipt := backends[0].step(self._work, self._counts):
            self._counts.sender = backends[0]
            self._counts.in_flight.append(receipt)
            return receipt
        for values in held.cleared.values():
            on_host(values)[...] = 0
        return None

    def _step_in_parts(self, backends: list[Backend], combine: Combine | None) -> None:
        work, counts = self._work, self._counts
        if work.guarded:
            norms = self._norms[: work.job_count]
            norms["tensor"], norms["value"] = self._jobs.columns()["tensor"][: work.job_count], 0
            sums = self.measure(backends)
            sums = combine(sums, norms["value"]) if combine else sums
            decide(counts.ledger, sums, work.overflows, work.clip_norm, work.weight)
        if not work.guarded or counts.ledger.applied:
            for backend in backends:
                backend.run(UPDATE, work, counts)
            if work.carried:
                self._backends[CPU].run(ONLY_COUNT, work, counts)
            else:
                counts.advance(self._jobs.columns()["counter"][: work.job_count])
        elif work.zero_grads:
            self.clear(backends)
