"""The object that takes an optimizer's steps: it prepares one, commits its new state, and runs it."""

import math
import os
import threading
import weakref
from typing import Any, Protocol

from ..kernels.interface import KeepAlive, PathCounts, StepResult, Usage, checks
from .options import DynamicScale
from .planner import Planner, Storage
from .settings import Options
from .state import State

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_registry = threading.RLock()
_held_for_fork: list[Any] = []


class Holder(Protocol):
    """Whoever has a stepper for the time being. `holds.py` has them."""

    def check(self, action: str) -> None:
        """Raise, with the reason, if nobody else may do this now. An action is a public member's name."""


class Stepper:
    """Callers hold `lock` from `prepare` until they have called `run` or `make_state`."""

    def __init__(self, settings: Options, clip_eps: float = 0.0) -> None:
        self.settings = settings
        self.storage = Storage()
        self.usage = Usage()
        self.holders: list[Holder] = []  # the outermost first
        # For each owner and hash of an index, how often each tied path has asked for it since the last step.
        self.reindexings: dict[tuple[str, int], dict[str, int]] = {}
        self.lock = threading.RLock()
        with _registry:
            _locks.add(self.lock)
        self._clip_eps = clip_eps
        self._planner: Planner | None = None
        self.state = self.new_state({})

    def check(self, action: str, by: Holder | None = None) -> None:
        """Raise if a holder other than `by` forbids this action."""
        for holder in self.holders:
            if holder is not by:
                holder.check(action)

    def prepare(
        self, keep_alive: KeepAlive, params: Any, grads: Any, zero_grads: bool, stream: Any
    ) -> Planner:
        """Return a planner that is filled with these arrays and this step's options. Nothing is written."""
        zero_grads = zero_grads is not False and checks.flag("zero_grads", zero_grads)
        planner = self.take_planner()
        planner.write_options()
        planner.fill(keep_alive, params, grads, zero_grads, stream)
        return planner

    def run(self, planner: Planner, keep_alive: KeepAlive, weight: float = 1.0) -> StepResult:
        """Commit and run a prepared step, with its gradients multiplied by `weight`."""
        if planner.uncommitted:
            planner.commit()
        self.usage.arrays.calls += 1
        if self.reindexings:
            self.reindexings.clear()
        dispatcher = planner.dispatcher
        ranks_for = self.storage.ranks_for
        if weight != 1:
            dispatcher.weigh_gradients(weight)
        result = dispatcher.run(keep_alive, ranks_for and ranks_for(dispatcher))
        if weight != 1:
            dispatcher.weigh_gradients(1.0)
        if planner.awaits_result:
            planner.settle(is_applied=not self.settings.may_skip or result.applied)
        if self._planner is None and not dispatcher.is_stale:
            self._planner = planner
        return result

    def make_state(self, planner: Planner) -> None:
        """Commit a prepared step's new state, and do not run it."""
        planner.commit()
        planner.settle(is_applied=False)
        self.keep(planner)

    def take_planner(self) -> Planner:
        """Return the cached planner, or a new one if that is missing or out of date.

        It is cached again only on success, so one that an exception leaves half filled is never reused.
        """
        planner = self._planner
        self._planner = None
        if self.state.changed:
            self.usage.arrays.forget(self.state.changed)
        if planner is None or planner.state is not self.state or not planner.refresh():
            self.state.changed.clear()
            planner = self._new_planner()
        return planner

    def keep(self, planner: Planner) -> None:
        """Cache a planner that has not run, unless it is stale or has uncommitted state."""
        if self._planner is None and not (planner.dispatcher.is_stale or planner.uncommitted):
            self._planner = planner

    def owner_of(self, path: str) -> str | None:
        """Return the path whose state this leaf of a recent step uses, or None if there was no such leaf."""
        if self._planner is None or (index := self._planner.dispatcher.tree.index_of.get(path)) is None:
            return None
        tables = self._planner.dispatcher.tables
        return tables.owner_path(index) if tables.tensors[index].owner else None  # A branch has no owner.

    def new_state(self, counters: dict[str, float]) -> State:
        """Return a state with no entries, which goes on from these step counters."""
        if isinstance(self.settings.values["loss_scale"], DynamicScale):
            counters = self._scaling() | counters
        else:  # A fixed scale is an option, which no loaded state overrides.
            counters = counters | self._scaling()
        return State(PathCounts(self.settings.carried_columns, clip_eps=self._clip_eps, **counters))

    def replace_state(self, state: State) -> None:
        self.state = state
        self.reindexings.clear()
        self._planner = None
        self.usage.arrays.forget()

    def assign(self, name: str, value: Any, has_state: bool) -> None:
        self.settings.assign({name: value}, has_state)
        if name == "loss_scale":
            with self.lock:
                self.state.counts.write(**self._scaling(), good_steps=0)

    def loss_scale(self) -> float:
        if isinstance(self.settings.values["loss_scale"], DynamicScale):
            return self.read_counter("loss_scale")
        return float(self.settings.next_value("loss_scale", self.steps) or 1)

    def steps(self) -> int:
        return int(self.read_counter("steps"))

    def read_counter(self, field: str) -> float:
        """Return one field of the step counters.

        This never waits for another thread's step, whose schedule may be waiting for this thread's step.
        """
        counts = self.state.counts
        if counts.in_flight and self.lock.acquire(blocking=False):
            try:
                counts.catch_up()
            finally:
                self.lock.release()
            counts.warn_of_skips()
        return counts.read(field)

    def _new_planner(self) -> Planner:
        return Planner(self.settings, self.state, self.storage, self.usage)

    def _scaling(self) -> dict[str, float]:
        """Return the initial values of the loss-scale fields in the step counters."""
        if isinstance(scale := self.settings.values["loss_scale"], DynamicScale):
            return {
                "loss_scale": scale.initial,
                "growth": scale.growth,
                "backoff": scale.backoff,
                "interval": scale.interval,
            }
        fixed = scale if type(scale) is float else 1.0
        return {"loss_scale": fixed, "growth": 1, "backoff": 1, "interval": math.inf}


def _before_fork() -> None:
    """Wait for steps under way. Otherwise the child would get half a step, and a lock that nobody frees."""
    _registry.acquire()
    for lock in list(_locks):
        lock.acquire()
        _held_for_fork.append(lock)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()
    _registry.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
