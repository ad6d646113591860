"""A Partition's plan. It checks the whole trees, and each part's planner takes its own paths."""

from collections.abc import Mapping
from typing import Any

from ...kernels.interface import Backend, Counts, Held, Ranks, StepResult, Template
from ..planner import OptimizerPlan, Planner, Share, check_tie
from ..settings import Settings
from ..state import State


class _Part(Planner):
    def __init__(self, whole: Settings, own: Settings, state: State, shares: Mapping[str, Share]) -> None:
        super().__init__(own, state, shares)
        self._whole, self._own, self.frame.is_part, self.suspicions.is_on = whole, own, True, False
        if carries := own.algorithm.carries:
            self.work.first_carried += whole.algorithm.carries.index(own.prefix + carries[0])

    def claims(self, index: int) -> bool:
        return self._whole.part_for(self.paths[self.tensors[index].owner]) is self._own

    def check_tie(self, owner: int, index: int) -> None:
        """The whole has."""


class PartitionPlan(OptimizerPlan):
    def __init__(self, settings: Settings, state: State, shares: Mapping[str, Share]) -> None:
        super().__init__(None, Counts(), guarded=False)
        self.state, self._settings, self._is_of_shares = state, settings, bool(shares)
        self._parts = [_Part(settings, own, state, shares) for own in settings.parts()]
        self._backends: list[list[Backend]] = []
        self.adopted = {}
        self.template_number(Template())

    def fill(self, held: Held, params: Any, grads: Any, zero_grads: bool, with_jobs: bool = True) -> None:
        super().fill(checked := Held(), params, grads, zero_grads)
        held.append(checked)
        for part in self._parts:
            part.fill(held, params, grads, zero_grads)
        self._note_parts()

    def fill_with_sums(self, held: Held, params: Any, has_own_gradients: bool, sums: dict[str, Any]) -> None:
        super().fill_with_sums(checked := Held(), params, has_own_gradients, sums)
        held.append(checked)
        for part in self._parts:
            part.fill_with_sums(held, params, has_own_gradients, sums)
        self._note_parts()

    def _note_parts(self) -> None:
        for part in self._parts:
            self.adopted |= part.adopted
            self.is_worn |= part.is_worn

    def adopt(self, held: Held, index: int) -> None:
        owner = self.tensors[index].owner
        self._settings.meet(self.paths[owner], self.param_at(index))
        has_state = bool(self._settings.for_path(self.paths[owner]).slots) and not self._is_of_shares
        self.meet(index, has_state and owner == index)
        self.tensors[owner].ready = True

    def has_state(self, index: int) -> bool:
        return self.paths[index] in self.state.entries

    def check_tie(self, owner: int, index: int) -> None:
        check_tie(self._settings, self, owner, index)

    def refresh(self) -> bool:
        self._settings.parts()
        changed = self.state.changes.paths
        paths = changed.copy()
        for part in self._parts:
            changed |= paths
            if not part.refresh():
                return False
        return True

    def make_ready(self, held: Held, stream: Any, is_alone: bool = True) -> list[Backend]:
        is_alone = not any(part.work.devices >> 1 for part in self._parts)  # Else some are on a GPU.
        self._backends = [part.make_ready(held, stream, is_alone) for part in self._parts]
        return []

    def concerns(self) -> dict[str, str]:
        return {key: text for part in self._parts for key, text in part.concerns().items()}

    def varying_cells(self) -> list[float]:
        return [cell for part in self._parts for cell in part.varying_cells()]

    def commit(self) -> None:
        for part in self._parts:
            part.commit()
        self.adopted.clear()

    def weigh_gradients(self, weight: float) -> None:
        for part in self._parts:
            part.weigh_gradients(weight)

    def run(self, backends: list[Backend], held: Held, ranks: Ranks | None = None) -> StepResult:
        engines = [part.engine for part in self._parts]
        return engines[0].step_in_parts([*zip(engines, self._backends, strict=True)], held, ranks)
