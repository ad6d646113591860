"""The stepper behind a torch class, for as long as it has the same parameters in the same places."""

import contextlib
import operator
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from ...kernels.interface import KeepAlive, Masked, NamedResult, Ranks, StepResult, Watch
from .. import averaging
from ..accumulation import SUM, GradientSums, SavedSums
from ..checkpoint.state_dicts import Saved
from ..planner import Keeper, Share
from ..stepper import Call
from . import dtensors, progress, tensors
from .arguments import shown_in_groups, torchs_class
from .groups import Group, Groups, by_path
from .names import names_by_path
from .originals import Originals
from .progress import PROGRESS, SavedProgress
from .state import StateMirror, TorchState

_GRAD = operator.attrgetter("grad")


class Link:
    def __init__(
        self, originals: Originals, groups: Sequence[Group], state: TorchState, saved: SavedProgress
    ) -> None:
        self._members = [(group, list(group["params"])) for group in groups]
        self._lists, self.params = [params for _, params in self._members], by_path(groups)
        self._groups, self._originals = Groups(originals, groups), originals
        self._parts = [*map(originals.part_of, groups)]
        self.optimizers = self._groups.optimizers
        self._shown = [
            (group, own, name)
            for group, own in zip(groups, self.optimizers, strict=True)
            for name in shown_in_groups(type(own))
        ]
        self.stepper = stepper = self._groups.stepper
        stepper.silenced.update(f"group {number}/*" for number in range(len(groups)))
        stepper.start_from(Saved({}, {}, saved.counters))
        if saved.accumulated or stepper.settings.accumulates:
            stepper.sums = self._sums_from(state, saved)
        is_uncounted = [
            getattr(torchs_class(type(own)), "__name__", "") in ("SGD", "Muon") for own in self.optimizers
        ]
        self.mirror = StateMirror(
            stepper, self.params, {path for path in self.params if is_uncounted[int(path.partition("/")[0])]}
        )
        unstepped = set(saved.unstepped)
        self.mirror.unstepped = {path for path, param in self.params.items() if param in unstepped}
        stepper.keeper = Keeper(tensors.allocate, self.mirror.publish)
        self.watch: Watch | None = None
        self.evaluation: averaging.Swap | None = None  # the training weights, after a schedule-free `eval`
        self._names: dict[str, str] = {}
        self._shown_progress: str | None = None  # None unless the options depend on progress
        self._spread = None
        if any(map(dtensors.is_spread, self.params.values())):
            self._spread = dtensors.Collectives(self.params)
            # The whole tensor's size chooses the state's format, so that all ranks choose alike.
            stepper.shares = {path: Share(0, param.numel()) for path, param in self.params.items()}

    def fits(self, groups: Sequence[Group]) -> bool:
        """Return whether these are still the same groups, with the same parameters."""
        if [*map(self._originals.part_of, groups)] != self._parts:
            return False
        for now, (group, params) in zip(groups, self._members, strict=True):
            listed = group["params"]
            if now is not group or len(listed) != len(params) or not all(map(operator.is_, listed, params)):
                return False
        return True

    def has_other_progress(self, groups: Sequence[Group]) -> bool:
        """Return whether a wrapper has loaded a checkpoint, by writing to the groups and the state itself."""
        shown = self._shown_progress
        return shown is not None and groups[0].get(PROGRESS, shown) != shown

    def follow(self, groups: list[Group]) -> None:
        self.watch = None
        self._groups.follow()
        self._names = names_by_path(groups)
        self._shown_progress = "" if progress.is_needed(groups, self.stepper) else None
        self.show_in_groups()
        self.watch = self._groups.watch(groups)

    def show_in_groups(self) -> None:
        if self._shown_progress is not None:
            self._members[0][0][PROGRESS] = self._shown_progress = progress.counters_of(self.stepper)
        for group, optimizer, name in self._shown:
            group[name] = getattr(optimizer, name)

    def step(self, state: TorchState, weight: float, mask: Any) -> StepResult:
        """Step on each parameter's `.grad`, multiplied by `weight`."""
        stepper = self.stepper
        with stepper.lock:
            alive = self.mirror.follow(state)
            try:
                if (
                    self._spread
                    or mask is not None
                    or weight != 1
                    or stepper.sums
                    or stepper.settings.accumulates
                ):
                    result = self._step_in_stages(weight, mask)
                else:
                    grads = [[*map(_GRAD, own)] for own in self._lists]
                    result = stepper.step(self._lists, grads, False, None)
            finally:  # A warning that is raised as an error may come after the step.
                self.mirror.scalars.show_step()
                if self._shown_progress or self._shown:
                    self.show_in_groups()
            del alive
        return NamedResult(result, self._names) if self._names and stepper.settings.is_guarded else result

    def make_state(self, state: TorchState) -> None:
        """Make the state that a step would, but take none."""
        with self.stepper.lock:
            alive = self.mirror.follow(state)
            self.stepper.make_state(self._prepare())
            self.mirror.show_sums()
            del alive

    def note_fresh_averages(self, params: Collection[Any] | None = None) -> None:
        """Have the averages of `params` follow their weights until a step updates them.

        The default suits a loaded state: it is the parameters that have taken no step.
        """
        state, settings = self.stepper.state, self.stepper.settings
        for path, slots in state.entries.items():
            is_fresh = not state.counts.of(path) if params is None else self.params[path] in params
            if is_fresh and "ema" in settings.algorithm_for(path).features & slots.keys():
                state.note_fresh_average(path)
        state.watch_fresh_averages()

    def _prepare(self, mask: Any = None) -> Call:
        params, grads = self._lists, [[*map(_GRAD, own)] for own in self._lists]
        if mask is not None:
            if self._spread:
                raise ValueError("mask= cannot be used under FSDP2, where each rank has other rows")
            grads = [[None if grad is None else Masked(grad, mask) for grad in own] for own in grads]
        if self._spread:
            grads = [
                [*map(dtensors.local, map(dtensors.placed_like, *pair))]
                for pair in zip(params, grads, strict=True)
            ]
            params = self.local_params()
        return self.stepper.prepare(KeepAlive(), params, grads, False, None)

    def _step_in_stages(self, weight: float, mask: Any) -> StepResult:
        result = self._run(self._prepare(mask), weight)
        self.mirror.show_sums()
        self.stepper.state.counts.warn_of_skips()
        return result

    def step_some(self, params: Mapping[str, Any]) -> None:
        """Step these parameters, by path, as a part of a step. The mirror must have followed the state."""
        grads = {path: param.grad for path, param in params.items()}
        try:
            if self._spread:
                grads = {
                    path: dtensors.local(dtensors.placed_like(params[path], own))
                    for path, own in grads.items()
                }
                parts = {path: dtensors.local(param) for path, param in params.items()}
                self._run(self.stepper.prepare(KeepAlive(), parts, grads, False, None), 1.0)
            else:
                self.stepper.step(params, grads, False, None)
        finally:
            self.mirror.scalars.show_step()

    def _run(self, call: Call, weight: float) -> StepResult:
        if not (self._spread and call.update):
            return self.stepper.run(call, None, weight)
        add_norms = partial(self._spread.add_norms, call.update.plan.dispatcher.task_paths())
        return self.stepper.run(call, Ranks(add_norms, self._spread.add, self._spread.with_whole), weight)

    def averaged(self, state: TorchState) -> contextlib.AbstractContextManager[None]:
        self.mirror.follow(state)
        return averaging.averaged(self.stepper, self.local_params(), self.stepper.state.entries)

    def progress(self, state: TorchState) -> SavedProgress:
        counters = {name: self.stepper.read_counters(name) for name in progress.COUNTERS}
        saved = self.stepper.sums.saved() if self.stepper.sums else SavedSums()
        params, own = self.params, self.stepper.state
        return SavedProgress(
            counters,
            saved.calls,
            saved.loss_scale,
            {params[path]: dtensors.spread_like(params[path], total) for path, total in saved.arrays.items()},
            {params[path]: rows for path, rows in saved.rows.items()},
            [
                params[path]
                for path, slots in own.entries.items()
                if slots
                and not self.mirror.scalars.count_of(path)
                and "step" not in state.get(params[path], ())
            ],
            [params[path] for path in [*own.fresh_averages] if own.has_fresh_average(path)],
        )

    def local_params(self) -> list[list[Any]]:
        return [[*map(dtensors.local, own)] for own in self._lists]

    def _sums_from(self, state: TorchState, saved: SavedProgress) -> GradientSums:
        """Return the sums that `saved` lists, and any others in `state` that are of use."""
        sums, empty = {}, {}
        for path, param in self.params.items():
            if param in saved.sums:
                sums[path] = dtensors.local(saved.sums[param])
            elif (total := state.get(param, {}).get(SUM)) is not None and total.shape == param.shape:
                if not dtensors.local(total).any():
                    empty[path] = dtensors.local(total)
                elif saved.accumulated:  # The progress in a live group does not list them.
                    sums[path] = dtensors.local(total)
        rows = {path: saved.rows[param] for path, param in self.params.items() if param in saved.rows}
        return GradientSums(SavedSums(saved.accumulated, sums, rows, saved.summed_scale), empty)
