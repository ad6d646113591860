"""Checked tensors, arranged so that each device does a whole step in one launch."""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..backends.cpu.launch import CpuLaunch
from ..codegen import verdict as gates
from ..codegen.coefficients import option_cells
from ..codegen.definition import Algorithm
from ..codegen.element import GRAD, Variant
from ..codegen.verdict import Gate, StepResult, Sums
from ..common.dtypes import ITEMSIZE
from ..common.tables import Share, Table, Work, address_of
from ..interop.buffers import CPU, Buffer, Layout
from ..interop.reader import CHANGED, MOVED
from .geometry import line_up, size_of
from .overlap import Separation
from .watch import Section, watcher_for


class Tensor(NamedTuple):
    """One parameter's part in a step. With no variant, it is a lone gradient whose norm is wanted."""

    leaves: tuple[int, ...]  # each stream's position among the leaves of all sections
    variant: Variant | None = None
    group: int = 0  # its row of options
    step_offset: int = 0  # its step count minus the optimizer's
    noise_key: int = 0
    rows: Table | None = None  # the rows that the gradient is for, if not all


class Launch(Protocol):
    def measure(self) -> Sums:
        """The gradients' sums of squares. Waits for the device."""

    def update(self, step: float, factor: float) -> None:
        """Take the optimizer's step number `step` on gradients times `factor`, and note it in the ledger."""

    def clear(self) -> None:
        """Zero the gradients."""


_UNMEASURED = StepResult()
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Plan:
    def __init__(
        self,
        algorithm: Algorithm | None,
        sections: Sequence[Section],
        tensors: Sequence[Tensor],
        label: Callable[[int], str],
        groups: int = 1,
        gate: Gate | None = None,
        untyped: str | None = None,
        also_written: Sequence[int] = (),
        tied: Sequence[tuple[int, int]] = (),
    ) -> None:
        """Refuses overlapping buffers and compiles the kernels. Writes to no buffer and keeps none alive.

        The plan lasts only while each pair of `tied` leaves stays one buffer.
        """
        buffers = [buffer for section in sections for buffer in section.buffers]
        addresses = np.array([buffer.address if buffer else 0 for buffer in buffers], np.int64)
        layouts: list[Any] = [buffer and buffer.layout for buffer in buffers]
        self.gate = gate or Gate()
        scaled = self.gate.may_magnify
        at_risk = any(tensor.variant and tensor.variant.can_overflow(scaled) for tensor in tensors)
        self._largest_norm = _LARGEST_FLOAT32 if at_risk else math.inf
        tensors, twins = _distinct(tensors, addresses.tolist(), layouts)
        self._zero_grads = any(tensor.variant and tensor.variant.zero_grads for tensor in tensors)
        written = {leaf: flag for t in tensors for leaf, flag in zip(t.leaves, _written(t), strict=True)}
        self._separation = Separation(
            buffers, addresses, written | dict.fromkeys(also_written, True), [*twins, *tied], label
        )
        self._spent = False
        self._watchers, start = [], 0
        for section in sections:
            self._watchers.append(
                watcher_for(section, addresses[start : start + len(section.leaves)], untyped)
            )
            start += len(section.leaves)

        self.options = np.zeros((groups, option_cells(algorithm) if algorithm else 0))
        self._tensors = tensors  # Tables point into their row indices.
        by_device: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            by_device.setdefault(layouts[tensor.leaves[0]].device, []).append(tensor)
        self._launches: list[Launch] = []
        self._gpus: list[Any] = []
        with algorithm.explaining_errors() if algorithm else contextlib.nullcontext():
            for device, own in sorted(by_device.items()):
                share = _share(algorithm, own, layouts, addresses, self.options, self.gate)
                if device == CPU:
                    self._launches.append(CpuLaunch(share))
                else:
                    from ..backends.cuda.launch import CudaLaunch

                    self._gpus.append(CudaLaunch(share, device))
                    self._launches.append(self._gpus[-1])

    def refresh(self, lists: Sequence[list[Any]], held: list[Buffer]) -> bool:
        """Point the plan at this step's arrays. After one False, or an interruption, it is of no more use."""
        if self._spent:
            return False
        self._spent, moved = True, False
        for watcher, leaves in zip(self._watchers, lists):  # noqa: B905 (strict costs 0.2 us a step)
            verdict = watcher.look(leaves, held)
            if verdict == CHANGED:
                return False
            moved |= verdict == MOVED
        self._spent = moved and not self._separation.holds()
        return not self._spent

    def update(self, step: float, factor: float, held: list[Buffer], stream: Any) -> StepResult:
        """An unconditional step."""
        if self._gpus or stream is not None:
            self.choose_streams(held, stream)
        for launch in self._launches:
            launch.update(step, factor)
        self.gate.ledger[gates.STEPS] = step
        return _UNMEASURED

    def measure(self, held: list[Buffer], stream: Any) -> Sums:
        self.choose_streams(held, stream)
        return gates.add_sums([launch.measure() for launch in self._launches])

    def guarded_update(
        self, held: list[Buffer], stream: Any, combine: Callable[[Sums], Sums] | None = None
    ) -> StepResult:
        """Measure, decide, then step or skip. `combine` adds the sums of gradients held elsewhere."""
        gate, ledger = self.gate, self.gate.ledger
        ledger[gates.LARGEST_NORM] = self._largest_norm
        if self._decides_on_device:
            self.choose_streams(held, stream)
            gate.catch_up(wait=False)
            gate.in_flight.append(self._gpus[0].guarded_update(self._zero_grads))
            return StepResult(receipt=gate.in_flight[-1])
        sums = self.measure(held, stream)
        gates.decide(ledger, combine(sums) if combine else sums)
        if ledger[gates.APPLIED]:
            self.update(ledger[gates.STEPS] + 1, ledger[gates.FACTOR], held, stream)
        else:
            if self._zero_grads:
                self.choose_streams(held, stream)
                for launch in self._launches:
                    launch.clear()
            gate.warn_of_a_long_run()
        return StepResult(bool(ledger[gates.APPLIED]), ledger[gates.NORM])

    @cached_property
    def _decides_on_device(self) -> bool:
        return len(self._gpus) == len(self._launches) == 1

    def choose_streams(self, held: list[Buffer], stream: Any) -> None:
        if stream is not None and self._launches and len(self._gpus) != 1:
            raise ValueError(f"stream= needs arrays on exactly one GPU, but these are on {len(self._gpus)}")
        for launch in self._gpus:
            launch.choose_streams(held, stream)


def _written(tensor: Tensor) -> tuple[bool, ...]:
    if tensor.variant is None:
        return (False,)
    return (True, tensor.variant.zero_grads, *(True,) * (len(tensor.leaves) - 2))


def _distinct(
    tensors: Sequence[Tensor], addresses: list[int], layouts: list[Layout]
) -> tuple[list[Tensor], list[tuple[int, int]]]:
    """Drop empty tensors and exact repeats. Also returns the pairs of leaves that made them repeats."""

    def essence(tensor: Tensor) -> tuple[Any, ...]:
        places = [(addresses[leaf], layouts[leaf]) for leaf in tensor.leaves]
        return places, tensor.variant, tensor.group, tensor.step_offset

    kept: list[Tensor] = []
    twins: list[tuple[int, int]] = []
    first_at: dict[int, Tensor] = {}
    for tensor in tensors:
        if 0 in layouts[tensor.leaves[GRAD if tensor.variant else 0]].shape:
            continue
        first = first_at.setdefault(addresses[tensor.leaves[0]], tensor)
        if first is not tensor and tensor.variant and essence(first) == essence(tensor):
            twins += zip(first.leaves, tensor.leaves, strict=True)
        else:
            kept.append(tensor)
    return kept, twins


def _share(
    algorithm: Algorithm | None,
    tensors: list[Tensor],
    layouts: list[Layout],
    addresses: Table,
    options: NDArray[np.float64],
    gate: Gate,
) -> Share:
    cohorts: dict[tuple[int, int, bool], int] = {}
    updates = []
    for tensor in tensors:
        if tensor.variant is None:
            continue
        own = tuple([layouts[leaf] for leaf in tensor.leaves])
        streams = tuple([n for leaf in tensor.leaves for n in (leaf, ITEMSIZE[layouts[leaf].dtype])])
        geometry = line_up(own, _written(tensor), None if tensor.rows is None else GRAD)
        cohort = cohorts.setdefault(
            (tensor.group, tensor.step_offset, own[0].dtype == "float64"), len(cohorts)
        )
        row_index = 0 if tensor.rows is None else address_of(tensor.rows)
        size = size_of(own[GRAD])
        updates.append(Work(tensor.variant, size, streams, geometry, cohort, tensor.noise_key, row_index))

    def gradients(written: bool) -> list[Work]:
        """Each in its own memory order, so that a transposed one is flat too."""
        works = []
        for tensor in tensors:
            leaf = tensor.leaves[GRAD if tensor.variant else 0]
            layout = layouts[leaf]
            geometry = line_up((layout,), (written,), None)
            works.append(Work(layout.dtype, size_of(layout), (leaf, ITEMSIZE[layout.dtype]), geometry))
        return works

    return Share(algorithm, updates, gradients, addresses, options, np.array(list(cohorts), np.int64), gate)
