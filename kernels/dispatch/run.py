"""Runs a step's passes in order: measure the norm, decide to skip or clip, and then update or clear."""

import ctypes
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from ..backends import on_host
from ..codegen.decision import Squares, add_sums, decide
from ..common.counts import Counts, Readback
from ..common.records import address_of
from ..common.result import Measured, StepResult
from ..common.signals import signals_deferred
from ..common.work import CLEAR, ONLY_COUNT, ONLY_CPU, UPDATE, Work
from ..compiler.routines import entry_point
from ..formats.layout import CPU
from ..native.keep_alive import KeepAlive
from ..native.tasks import count_step
from .reductions import Reductions
from .tables import Part, Tables
from .transforms import Transforms

_UNMEASURED = StepResult()


class Ranks(NamedTuple):
    """Functions that add in the contributions of the tensor shares that other processes hold."""

    # It returns the sums of squares over all ranks, and completes each task's norm in place.
    add_norms: Callable[[Squares, NDArray[np.float64]], Squares]
    # It adds a row of sums for each of these paths over the ranks, in place.
    add_sums: Callable[[list[str], NDArray[np.float64]], object]
    # Given the paths first, it is a `transforms.WithWhole`.
    with_whole: Callable[[list[str], int, Any, Callable[[Any], None]], None] | None = None


class _QueuedBackend(Protocol):
    """A back end whose work the host does not wait for, as on a GPU."""

    def measure_later(self, work: Work, counts: Counts) -> Readback: ...


class Runner:
    def __init__(self, tables: Tables, counts: Counts) -> None:
        self._tables = tables
        self._parts = tables.parts
        self._counts = counts
        self._paths = tables.paths
        self._busy = self._parts  # A step in parts must not take time for each idle part of a Partition.

    def choose_streams(self, keep_alive: KeepAlive, stream: Any) -> None:
        """Prepare this step's back ends, scratch memory and streams. This is the last stage that can fail."""
        parts = self._parts
        if len(parts) > 1:
            earlier = self._busy
            parts = self._busy = self._tables.busy_parts()
            if parts != earlier:  # A part that has become idle must let go of its back ends.
                parts = list(dict.fromkeys((*parts, *earlier)))
        for part in parts:
            reductions = part.reductions
            if reductions and isinstance(reductions, Reductions):
                reductions.prepare(part.backend_for)
            if (devices := part.work.devices) != part.backend_devices:
                part.choose_backends()
            if devices > ONLY_CPU:
                for backend in part.backends:
                    backend.choose_stream(keep_alive, stream)
            if reductions and isinstance(reductions, Transforms):
                reductions.prepare(self._tables, part.backend_for)
        if stream is not None and any(part.backends for part in parts):
            gpus = max((part.work.devices >> 1).bit_count() for part in parts)
            if gpus != 1:
                raise ValueError(f"stream= needs arrays on exactly one GPU, but these are on {gpus}")

    def step(self, keep_alive: KeepAlive, ranks: Ranks | None = None) -> StepResult:
        """Run the step, in a single call if it has just one back end that needs no help from the host."""
        part = self._busy[0]
        counts = self._counts
        work = part.work
        backends = part.backends
        reductions = part.reductions
        guarded = work.guarded
        if (
            len(backends) != 1
            or len(self._busy) != 1
            or (ranks and (guarded or reductions or len(self._parts) != 1))
            or (reductions and reductions.needs_host)
            or (work.carried and not backends[0].compiled_step and not guarded)
        ):
            return self._step_from_the_host(keep_alive, ranks)
        if guarded and len(part.norms) <= work.task_count:
            _make_room_for_norms(part)
        has_readback = guarded and not backends[0].compiled_step
        if has_readback or counts.in_flight or (work.zero_grads and keep_alive.cleared):
            with signals_deferred():
                # The host can count a step that is never skipped, unless it carries numbers made from sums.
                is_foreseen = counts.counters.never_skips and not (work.carried and reductions)
                counts.catch_up(wait=is_foreseen or not has_readback or counts.sender is not backends[0])
                work.counters = counts.address
                keep_alive.before_writing()
                if readback := backends[0].step(work, counts):
                    if is_foreseen:
                        self._count_on_the_host(part)
                    else:
                        counts.sender = backends[0]
                        counts.in_flight.append(readback)
                    return Measured(readback, work.task_count, self._paths)
                _clear_rows(keep_alive)
        else:
            work.counters = counts.address
            if keep_alive.__dict__:
                keep_alive.before_writing()
            backends[0].step(work, counts)
        return self._result(part.norms[: work.task_count]) if guarded else _UNMEASURED

    def measure(self) -> Squares:
        """Return the sums of the gradients' squares."""
        return add_sums(map(self._measure, self._busy))

    def clear(self) -> None:
        for part in self._busy:
            part.work.counters = self._counts.address
            for backend in part.backends:
                backend.run(CLEAR, part.work, self._counts)

    def _step_from_the_host(self, keep_alive: KeepAlive, ranks: Ranks | None) -> StepResult:
        """Run the passes one by one on several devices, ranks or algorithms. The host decides and counts."""
        parts = self._parts if ranks else self._busy  # Another rank may have tasks where this one has none.
        work = self._parts[0].work
        counts = self._counts
        if work.guarded and not ranks and self._can_leave_norms_on_the_gpu():
            return self._transform_without_waiting(keep_alive)
        with signals_deferred():
            counts.catch_up()
            keep_alive.before_writing()
            if work.guarded:
                each = [*map(_empty_norms, parts)]
                sums = self.measure()
                norms = np.concatenate(each)
                if ranks:
                    sums = ranks.add_norms(sums, norms["value"])
                    for part_norms, whole in zip(
                        each, np.split(norms, np.cumsum([*map(len, each)])), strict=False
                    ):
                        part_norms[:] = whole
                overflows = reduce(operator.or_, (part.work.overflows for part in parts))
                decide(counts.counters, sums, overflows, work.clip_norm, work.weight)
            if not work.guarded or counts.counters.applied:
                steps = counts.counters.steps
                for part in parts:
                    counts.counters.steps = steps  # Each part adds 1, but the step must count only once.
                    self._update(part, ranks)
            elif work.zero_grads:
                self.clear()
            _clear_rows(keep_alive)
        return self._result(norms) if work.guarded else _UNMEASURED

    def _can_leave_norms_on_the_gpu(self) -> bool:
        """Return whether the step transforms matrices on one GPU, and its norms only clip each tensor."""
        part = self._busy[0]
        is_alone = len(self._busy) == len(part.backends) == 1
        return (
            is_alone
            and bool(part.work.guarded and self._counts.counters.never_skips)
            and isinstance(part.reductions, Transforms)
            and not part.backends[0].compiled_step
        )

    def _transform_without_waiting(self, keep_alive: KeepAlive) -> StepResult:
        """Queue such a step. Each batch measures its own norms again, since only the result gets these."""
        part = self._busy[0]
        work = part.work
        counts = self._counts
        with signals_deferred():
            counts.catch_up()
            work.counters = counts.address
            keep_alive.before_writing()
            # In a step that is never skipped, the factor of the gradients does not depend on their norm.
            decide(counts.counters, (0.0, 0.0, 0.0), work.overflows, work.clip_norm, work.weight)
            readback = cast(_QueuedBackend, part.backends[0]).measure_later(work, counts)
            cast(Transforms, part.reductions).update(None, None)
            self._count_on_the_host(part)
        return Measured(readback, work.task_count, self._paths)

    def _measure(self, part: Part) -> Squares:
        part.work.counters = self._counts.address
        return add_sums([backend.measure(part.work) for backend in part.backends])

    def _update(self, part: Part, ranks: Ranks | None) -> None:
        work = part.work
        counts = self._counts
        work.counters = counts.address
        if reductions := part.reductions:
            paths = [self._paths[index] for index in part.task_column("tensor").tolist()] if ranks else []
            if isinstance(reductions, Transforms):
                reductions.update(
                    part.norms, partial(ranks.with_whole, paths) if ranks and ranks.with_whole else None
                )
            else:
                reductions.update(part.backends, part.backend_for, ranks and partial(ranks.add_sums, paths))
        else:
            for backend in part.backends:
                backend.run(UPDATE, work, counts)
        self._count_on_the_host(part)

    def _count_on_the_host(self, part: Part) -> None:
        if part.work.carried:
            part.backend_for(CPU).run(ONLY_COUNT, part.work, self._counts)
        else:
            entry_point(count_step)(ctypes.addressof(part.work))

    def _result(self, norms: NDArray[Any]) -> StepResult:
        self._counts.note_skips()
        return Measured(bytes(self._counts.counters) + norms.tobytes(), len(norms), self._paths)


def _make_room_for_norms(part: Part) -> None:
    part.norms = np.zeros(len(part.tasks) + 1, part.norms.dtype)
    part.work.norms = address_of(part.norms)


def _empty_norms(part: Part) -> NDArray[Any]:
    """Return a zero for each task's norm, which the back ends add to."""
    if len(part.norms) <= part.work.task_count:
        _make_room_for_norms(part)
    norms = part.norms[: part.work.task_count]
    norms["tensor"] = part.task_column("tensor")
    norms["value"] = 0
    return norms


def _clear_rows(keep_alive: KeepAlive) -> None:
    for values in keep_alive.cleared.values():
        on_host(values)[...] = 0
