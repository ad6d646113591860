"""The host's part in the update of an algorithm that takes sums.

A back end that runs a whole step alone computes the sums as it updates. The host steps in between the
reduction pass and the update to add sums over ranks or tensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays.buffers import describe
from ..backends.protocol import Backend
from ..common.counts import Counts
from ..common.records import WORD, Table, address_of
from ..common.work import MAX_SUMS, ONLY_COUNT, REDUCE, UPDATE, Task, Work
from ..definition import Algorithm
from ..formats.layout import CPU, Layout, make_layout

AddSums = Callable[[NDArray[np.float64]], object]  # It adds each task's row over the ranks, in place.


class Reductions:
    def __init__(self, algorithm: Algorithm, work: Work, tasks: Table[Task], counts: Counts) -> None:
        self._algorithm = algorithm
        self._work = work
        self._tasks = tasks
        self._counts = counts
        self._is_over_all = bool(algorithm.sums and algorithm.sums.over_all)
        self.needs_host = self._is_over_all
        self.derived: dict[int, tuple[int, Layout]] = {}  # the derived operand's index and layout, by plan
        self._sums = np.zeros((0, MAX_SUMS + 1))
        self._overall = np.zeros((2, len(algorithm.carries)))
        self._scratch: dict[int, Any] = {}
        self._placed_for = -1
        work.overall = address_of(self._overall) if self._is_over_all else 0

    def prepare(self, backend_for: Callable[[int], Backend]) -> None:
        """Allocate the sums and scratch memory before any write, so a MemoryError loses nothing."""
        work = self._work
        if len(self._sums) <= work.task_count:
            self._sums = np.zeros((len(self._tasks) + 1, MAX_SUMS + 1))
            work.sums = address_of(self._sums)
        work.is_reduced = False
        if self.derived and self._placed_for != work.version:
            self._place_derived(backend_for)

    def update(self, backends: Sequence[Backend], cpu: Callable[[int], Backend], add: AddSums | None) -> None:
        """Run the reduction and update passes of a step that is known not to be skipped."""
        work = self._work
        counts = self._counts
        if not (self._is_over_all or add or work.carried):
            for backend in backends:
                backend.run(UPDATE, work, counts)
            return
        if self._is_over_all:
            self._overall[0], self._overall[1] = 0, np.fmax.reduce(self._all_carried(), initial=math.nan)
        sums = self._sums[: work.task_count]
        total = np.zeros((work.task_count, MAX_SUMS + 1))
        for backend in backends:
            backend.run(REDUCE, work, counts)
            total += sums
        total[:, MAX_SUMS] = self._tasks.columns()["size"][: work.task_count]
        if add:
            add(total)
        sums[:] = total
        work.is_reduced = True
        if self._is_over_all:  # Advance the counts and undo it, to learn what each tensor will carry.
            before = counts.words.copy()
            cpu(CPU).run(ONLY_COUNT, work, counts)
            self._overall[0] = np.nansum(self._all_carried(), 0)
            counts.words[:] = before
        for backend in backends:
            backend.run(UPDATE, work, counts)

    def _all_carried(self) -> NDArray[np.float64]:
        """Return a row of carried numbers for each tensor ever stepped, even if it has no gradient now."""
        return self._counts.live_rows()[:, self._work.first_carried :][:, : self._work.carried]

    def _derived_of_tasks(self) -> dict[int, tuple[int, Layout]]:
        plans = self._tasks.columns()["plan"][: self._work.task_count].tolist()
        found = {number: self.derived.get(plan) for number, plan in enumerate(plans)}
        return {number: derived for number, derived in found.items() if derived and self._tasks[number].size}

    def _place_derived(self, backend_for: Callable[[int], Backend]) -> None:
        """Point each task's derived operand at its own part of the scratch memory on its device."""
        ends = dict[int, int]()
        offsets = {}
        derived = self._derived_of_tasks()
        for number, (_, layout) in derived.items():
            offsets[number] = ends.get(layout.device, 0)
            ends[layout.device] = offsets[number] + layout.size * WORD
        for device, end in ends.items():
            if device not in self._scratch or self._scratch[device].nbytes < end:
                room = make_layout("float64", WORD, (2 * end // WORD,), None, device)
                self._scratch[device] = backend_for(device).allocate(room, 0.0, 0)
        starts = {device: describe(self._scratch[device], "").address for device in ends}
        for number, (place, layout) in derived.items():
            self._tasks[number].addresses[place] = starts[layout.device] + offsets[number]
        self._placed_for = self._work.version
