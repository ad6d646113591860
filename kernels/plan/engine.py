"""Runs a step's passes: the measure, the verdict, and then the update or the clearing."""

from collections.abc import Callable
from typing import Any

from ..backends import open_backend
from ..backends.arrays import on_host
from ..backends.protocol import Backend
from ..codegen.definition import Algorithm
from ..codegen.routines import call_address, routine
from ..codegen.verdict import Squares, add_sums, decide
from ..common.counts import Counts, Receipt, StepResult
from ..common.records import Table
from ..common.signals import signals_deferred
from ..common.tables import CLEAR, UPDATE, Job
from ..interop.reader import Held
from .frame import Frame

NOT_RUN = 1
_UNMEASURED = StepResult()


@routine
def run_at_once(frame: Frame) -> int:
    """The whole step without a return to Python, if its back end can do that. Otherwise NOT_RUN."""
    if not frame.step_code or frame.work.devices != frame.step_devices:
        return NOT_RUN
    if frame.reader.torch_written or frame.reader.has_run_python:
        frame.reader.held.before_writing()
    return call_address(frame.step_code, frame.step_state, frame.work)


class Engine:
    def __init__(self, algorithm: Algorithm | None, frame: Frame, jobs: Table[Job], counts: Counts) -> None:
        self._algorithm, self._frame, self._work = algorithm, frame, frame.work
        self._jobs, self._counts = jobs, counts
        self._backends: dict[int, Backend] = {}
        self._by_devices: dict[int, list[Backend]] = {}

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

    def step(
        self, backends: list[Backend], held: Held, combine: Callable[[Squares], Squares] | None = None
    ) -> StepResult:
        """`combine` adds the sums of gradients that are held elsewhere."""
        work, counts = self._work, self._counts
        guarded, in_parts = work.guarded, len(backends) != 1 or bool(work.guarded and combine)
        if (
            in_parts
            or counts.in_flight
            or not backends[0].compiled_step
            or (work.zero_grads and held.cleared)
        ):
            with signals_deferred():
                if receipt := self._step_in_several_calls(backends, held, combine, in_parts):
                    return StepResult(receipt=receipt)
        else:
            work.ledger = counts.address
            if vars(held):
                held.before_writing()
            backends[0].step(work, counts)
        if not guarded:
            return _UNMEASURED
        counts.warn_of_a_long_run()
        return StepResult(bool(counts.ledger.applied), counts.ledger.norm)

    def _step_in_several_calls(
        self,
        backends: list[Backend],
        held: Held,
        combine: Callable[[Squares], Squares] | None,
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

    def _step_in_parts(self, backends: list[Backend], combine: Callable[[Squares], Squares] | None) -> None:
        work, counts = self._work, self._counts
        if work.guarded:
            sums = self.measure(backends)
            decide(counts.ledger, combine(sums) if combine else sums, work.overflows)
        if not work.guarded or counts.ledger.applied:
            for backend in backends:
                backend.run(UPDATE, work, counts)
            counts.advance(self._jobs.columns()["counter"][: work.job_count])
        elif work.zero_grads:
            self.clear(backends)
