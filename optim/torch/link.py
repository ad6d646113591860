"""The link from a torch class to its stepper. It lasts while the same parameters keep their places."""

import contextlib
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ...kernels.interface import KeepAlive, Ranks, StepResult, Watch
from .. import averaging
from ..accumulation import SUM, GradientSums, SavedSums
from ..checkpoint.state_dicts import Saved
from ..optimizer import Optimizer
from ..planner import Keeper
from . import dtensors, tensors
from .arguments import torchs_class
from .groups import Group, Groups
from .state import StateMirror, TorchState

_GRAD = operator.attrgetter("grad")
_COUNTERS = ("steps", "good_steps", "skips_in_a_row", "loss_scale")


class SavedProgress(NamedTuple):
    """The step counters and gradient sums of a run, which its groups and its state do not hold."""

    counters: dict[str, float]
    accumulated: int
    sums: dict[Any, Any]  # by parameter
    summed: dict[
        Any, list[int] | None
    ]  # for each parameter that has had a gradient: its rows if all were Rows, or else None


def by_path(groups: Sequence[Group]) -> dict[str, Any]:
    return {f"{g}/{k}": param for g, group in enumerate(groups) for k, param in enumerate(group["params"])}


class Link:
    def __init__(self, original: type[Optimizer], groups: Sequence[Group], progress: SavedProgress) -> None:
        self._members = [(group, list(group["params"])) for group in groups]
        self._lists, self._params = [params for _, params in self._members], by_path(groups)
        self._groups = Groups(original, groups)
        self.optimizer = self._groups.optimizer
        self.stepper = stepper = self._groups.stepper
        stepper.silenced.update(f"group {number}/*" for number in range(len(groups)))
        stepper.start_from(Saved({}, {}, progress.counters))
        if progress.accumulated:
            summed = {path: param for path, param in self._params.items() if param in progress.summed}
            arrays = {path: dtensors.local(progress.sums[param]) for path, param in summed.items()}
            rows = {path: own for path, p in summed.items() if (own := progress.summed[p]) is not None}
            stepper.sums = GradientSums(SavedSums(progress.accumulated, arrays, rows))
        is_uncounted = getattr(torchs_class(original), "__name__", "") in ("SGD", "Muon")
        self.mirror = StateMirror(stepper, self._params, always_counts=not is_uncounted)
        stepper.keeper = Keeper(tensors.allocate, self.mirror.publish)
        self.watch: Watch | None = None
        is_spread = any(map(dtensors.is_spread, self._params.values()))
        self._spread = dtensors.RankSums(self._params) if is_spread else None

    def fits(self, groups: Sequence[Group]) -> bool:
        """Return whether `groups` are still the same dicts, with the same parameters in the same order."""
        if len(groups) != len(self._members):
            return False
        for now, (group, params) in zip(groups, self._members, strict=True):
            listed = group["params"]
            if now is not group or len(listed) != len(params) or not all(map(operator.is_, listed, params)):
                return False
        return True

    def follow(self, groups: list[Group]) -> None:
        self.watch = None
        self._groups.follow()
        self.watch = self._groups.watch(groups)

    def step(self, state: TorchState, weight: float) -> StepResult:
        stepper = self.stepper
        with stepper.lock:
            alive = self.mirror.follow(state)
            if self._spread or weight != 1 or stepper.settings.accumulates:
                result = self._step_in_stages(weight)
            else:
                result = stepper.step(self._lists, [[*map(_GRAD, own)] for own in self._lists], False, None)
            self.mirror.show_steps()
            del alive
        return result

    def _step_in_stages(self, weight: float) -> StepResult:
        stepper, params, grads = self.stepper, self._lists, [[*map(_GRAD, own)] for own in self._lists]
        if self._spread:
            grads = [
                [*map(dtensors.local, map(dtensors.placed_like, *pair))]
                for pair in zip(params, grads, strict=True)
            ]
            params = self._local_params()
        call = stepper.prepare(KeepAlive(), params, grads, False, None)
        ranks = None
        if self._spread and call.update:
            paths = call.update.plan.dispatcher.task_paths()
            ranks = Ranks(partial(self._spread.add_norms, paths), partial(self._spread.add, paths))
        has_new_sums = bool(call.adding and call.adding.plan.uncommitted and not call.update)
        result = stepper.run(call, ranks, weight)
        if has_new_sums:  # torch.distributed.checkpoint learns the state's structure from one call.
            stepper.make_state(params)
        return result

    def averaged(self, state: TorchState) -> contextlib.AbstractContextManager[None]:
        self.mirror.follow(state)
        return averaging.averaged(self.stepper, self._local_params(), self.stepper.state.entries)

    def progress(self) -> SavedProgress:
        counters, sums = {name: self.stepper.read_counters(name) for name in _COUNTERS}, self.stepper.sums
        saved, arrays = (sums.saved(), sums.state.entries) if sums else (SavedSums(), {})
        params = self._params
        return SavedProgress(
            counters,
            saved.calls,
            {params[path]: dtensors.spread_like(params[path], own[SUM]) for path, own in arrays.items()},
            {params[path]: saved.rows.get(path) for path in saved.arrays},
        )

    def _local_params(self) -> list[list[Any]]:
        return [[*map(dtensors.local, own)] for own in self._lists]
