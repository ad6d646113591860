"""The stepper behind a torch class, until someone else changes the parameters in its groups."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from ...kernels.interface import (
    CALLERS_LIMIT,
    EMA_SLOT,
    SUM_SLOT,
    KeepAlive,
    Masked,
    NamedResult,
    StepResult,
    Watch,
    signals_deferred,
)
from .. import averaging
from ..accumulated import AccumulatedGradients, SavedGradients
from ..planner import Share, Storage
from ..reindexing import reindexed
from ..split_step import SplitStep
from ..unused_averages import mark_unused
from . import dtensors, progress, tensors
from .arguments import shown_in_groups, torchs_class
from .groups import Groups
from .param_groups import Group, Originals, by_path, names_by_path
from .progress import PROGRESS, SavedProgress
from .state import StateMirror, TorchState

_GRAD = operator.attrgetter("grad")


class Link:
    def __init__(
        self, originals: Originals, groups: Sequence[Group], state: TorchState, saved: SavedProgress
    ) -> None:
        self._members = [(group, list(group["params"])) for group in groups]
        self._lists = [params for _, params in self._members]
        self.params = by_path(groups)
        self._groups = Groups(originals, groups)
        self._originals = originals
        self._parts = [*map(originals.part_of, groups)]
        self.optimizers = self._groups.optimizers
        self._shown = [
            (group, plain, name)
            for group, plain in zip(groups, self.optimizers, strict=True)
            for name in shown_in_groups(type(plain))
        ]
        self.stepper = stepper = self._groups.stepper
        self.accumulator = self._groups.accumulator
        stepper.usage.is_watched = False
        stepper.replace_state(stepper.new_state(saved.counters))
        is_uncounted = [
            getattr(torchs_class(type(plain)), "__name__", "") in ("SGD", "Muon") for plain in self.optimizers
        ]
        self.mirror = StateMirror(
            self.accumulator,
            self.params,
            {path for path in self.params if is_uncounted[int(path.partition("/")[0])]},
        )
        unstepped = set(saved.unstepped)
        self.mirror.unstepped = {path for path, param in self.params.items() if param in unstepped}
        stepper.storage = Storage(tensors.allocate, self.mirror.publish)
        self.watch: Watch | None = None
        self.evaluation: averaging.Swap | None = None  # the training weights, after a schedule-free `eval`
        self._names: dict[str, str] = {}
        self._shown_progress: str | None = None  # None unless the options depend on progress
        self._is_spread = any(map(dtensors.is_spread, self.params.values()))
        if self._is_spread:
            # The whole tensor's size chooses the state's format, so that all ranks choose alike.
            self._shares = {path: Share(0, param.numel()) for path, param in self.params.items()}
            ranks_for = dtensors.Collectives(self.params).ranks_for
            stepper.storage = stepper.storage._replace(shares=self._shares, ranks_for=ranks_for)
        if saved.gradients.calls or stepper.settings.accumulates:
            self.accumulator.gradients = self._accumulated_in(state, saved.gradients)

    def fits(self, groups: Sequence[Group]) -> bool:
        """Return whether these are still the same groups, with the same parameters."""
        if [*map(self._originals.part_of, groups)] != self._parts:
            return False
        for now, (group, params) in zip(groups, self._members, strict=True):
            listed = group["params"]
            if now is not group or len(listed) != len(params) or not all(map(operator.is_, listed, params)):
                return False
        return True

    @cached_property
    def _places(self) -> dict[int, list[tuple[int, int]]]:
        """Return where each parameter is listed, by its id: the number of the group, and its place there."""
        places: dict[int, list[tuple[int, int]]] = {}
        for number, params in enumerate(self._lists):
            for place, param in enumerate(params):
                places.setdefault(id(param), []).append((number, place))
        return places

    def reindex(self, state: TorchState, old: Any, new: Any, index: Any) -> None:
        """Move the reindexed state and the place in the groups over to `new`: both, or neither.

        The path stays the same, so no other parameter is visited.
        """
        if id(old) not in self._places:
            raise ValueError("old_param is not one of this optimizer's parameters")
        if not isinstance(new, torch.Tensor) or not new.is_leaf:
            raise TypeError("new_param must be a leaf tensor, such as torch.nn.Parameter(rows)")
        if new is not old and id(new) in self._places:
            raise ValueError("new_param is already one of this optimizer's parameters")
        if dtensors.is_spread(old) or dtensors.is_spread(new):
            raise TypeError("reindex cannot be used under FSDP2, where rows would move between ranks")
        path = "{}/{}".format(*self._places[id(old)][0])
        old_rows = len(old) if new is not old and old.ndim else None
        with self.stepper.lock, signals_deferred():
            self.mirror.follow_one(state, path)
            slots = reindexed(self.accumulator, path, new, index, old_rows)
            if entry := state.pop(old, None):
                state[new] = entry | {name: tensors.for_torch(new, array) for name, array in slots.items()}
                gradients = self.accumulator.gradients
                is_shown = state[new].pop(SUM_SLOT, None) is not None
                if is_shown and gradients and (total := gradients.array(path)) is not None:
                    state[new][SUM_SLOT] = total
            self._put_in_groups(path, old, new)
            self.mirror.take_replaced(path, slots)

    def _put_in_groups(self, path: str, old: Any, new: Any) -> None:
        self._places[id(new)] = self._places.pop(id(old))
        for number, place in self._places[id(new)]:
            group, params = self._members[number]
            group["params"][place] = new
            params[place] = new
        self.params[path] = new
        if self._is_spread:
            self._shares[path] = Share(0, new.numel())
        if self.watch:
            self.watch.expect(new, instead_of=old)

    def is_evaluating(self) -> bool:
        """Return whether a schedule-free class holds its averaged weights, after `eval` or after loading."""
        return bool(self.evaluation) or self.mirror.scalars.has_any_positive("pull")

    def has_other_progress(self, groups: Sequence[Group]) -> bool:
        """Return whether a wrapper has loaded a checkpoint, by writing to the groups and the state itself."""
        shown = self._shown_progress
        return shown is not None and groups[0].get(PROGRESS, shown) != shown

    def follow(self, groups: list[Group]) -> None:
        self.watch = None
        self._groups.follow()
        self._names = names_by_path(groups)
        self._shown_progress = "" if progress.is_needed(groups, self.accumulator) else None
        self.show_in_groups()
        self.watch = self._groups.watch(groups)

    def show_in_groups(self) -> None:
        if self._shown_progress is not None:
            self._members[0][0][PROGRESS] = self._shown_progress = progress.counters_of(self.accumulator)
        for group, optimizer, name in self._shown:
            group[name] = getattr(optimizer, name)

    def step(self, state: TorchState, weight: float, mask: Any) -> StepResult:
        """Step on each parameter's `.grad`, multiplied by `weight`."""
        stepper = self.stepper
        with stepper.lock:
            if stepper.holders:
                stepper.check("step")
            alive = self.mirror.follow(state)
            earlier_limit = CALLERS_LIMIT.set(torch.get_num_threads())
            try:
                params, grads = self._trees(mask)
                result = self.accumulator.step(params, grads, False, None, weight)
            finally:  # A warning that is raised as an error may come after the step.
                CALLERS_LIMIT.reset(earlier_limit)
                self.mirror.show_accumulated()
                self.mirror.scalars.show_step()
                if self._shown_progress or self._shown:
                    self.show_in_groups()
            del alive
        return NamedResult(result, self._names) if self._names and stepper.settings.is_guarded else result

    def make_state(self, state: TorchState, for_all: bool = False) -> None:
        """Make the state that a step would, but take none. `for_all` includes parameters with no gradient."""
        with self.stepper.lock:
            alive = self.mirror.follow(state)
            params, grads = self._trees(None)
            if for_all:
                grads = [[*map(torch.empty_like, listed)] for listed in params]
            self.accumulator.make_state(self.accumulator.prepare(KeepAlive(), params, grads, False, None))
            self.mirror.show_accumulated()
            del alive

    def mark_unused_averages(self) -> None:
        """Have the loaded average of a parameter that has taken no step follow its weight until it does."""
        state = self.stepper.state
        for path, slots in state.entries.items():
            if EMA_SLOT in slots and not state.counts.of(path):
                mark_unused(slots[EMA_SLOT])

    def _trees(self, mask: Any) -> tuple[Any, Any]:
        """Return the parameters and the gradients that this rank steps."""
        grads = [[*map(_GRAD, params)] for params in self._lists]
        if mask is not None:
            if self._is_spread:
                raise ValueError("mask= cannot be used under FSDP2, where each rank has other rows")
            grads = [[None if grad is None else Masked(grad, mask) for grad in listed] for listed in grads]
        if not self._is_spread:
            return self._lists, grads
        pairs = zip(self._lists, grads, strict=True)
        return self.local_params(), [
            [*map(dtensors.local, map(dtensors.placed_like, *pair))] for pair in pairs
        ]

    def step_some(self, split_step: SplitStep, params: Mapping[str, Any]) -> None:
        """Step these parameters within a step in parts. The mirror must have followed the state."""
        self.stepper.check("step", by=split_step)
        grads = {
            path: dtensors.local(dtensors.placed_like(param, param.grad)) for path, param in params.items()
        }
        earlier_limit = CALLERS_LIMIT.set(torch.get_num_threads())
        try:
            local_params = {path: dtensors.local(param) for path, param in params.items()}
            split_step.step(local_params, grads, False, None)
        finally:
            CALLERS_LIMIT.reset(earlier_limit)
            self.mirror.scalars.show_step()

    def averaged(self, state: TorchState) -> contextlib.AbstractContextManager[None]:
        self.mirror.follow(state)
        return averaging.Averaged(self.stepper, self.local_params()).opened()

    def progress(self, state: TorchState) -> SavedProgress:
        counters = {name: self.stepper.read_counter(name) for name in progress.COUNTERS}
        saved = self.accumulator.saved()
        params = self.params
        arrays = {params[path]: dtensors.spread_like(params[path], a) for path, a in saved.arrays.items()}
        rows = {params[path]: rows for path, rows in saved.rows.items()}
        unstepped = [
            params[path]
            for path, slots in self.stepper.state.entries.items()
            if slots and not self.mirror.scalars.count_of(path) and "step" not in state.get(params[path], ())
        ]
        return SavedProgress(counters, saved._replace(arrays=arrays, rows=rows), unstepped)

    def local_params(self) -> list[list[Any]]:
        return [[*map(dtensors.local, params)] for params in self._lists]

    def _accumulated_in(self, state: TorchState, saved: SavedGradients) -> AccumulatedGradients:
        """Return the gradients that `saved` lists, and any others in `state` that are of use."""
        arrays = {}
        empty = {}
        rows = {}
        # An entry that was moved to another parameter has taken its gradient along.
        owners = {id(dtensors.local(total)): param for param, total in saved.arrays.items()}
        for path, param in self.params.items():
            total = state.get(param, {}).get(SUM_SLOT)
            owner = owners.get(id(dtensors.local(total)), param)
            if owner in saved.rows:
                rows[path] = saved.rows[owner]
            if owner in saved.arrays:
                arrays[path] = dtensors.local(saved.arrays[owner])
            elif total is not None and total.shape == param.shape:
                if not dtensors.local(total).any():
                    empty[path] = dtensors.local(total)
                elif saved.calls:  # The progress in a live group does not list them.
                    arrays[path] = dtensors.local(total)
        return AccumulatedGradients(self.stepper, saved._replace(arrays=arrays, rows=rows), empty)
