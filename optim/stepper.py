"""What stands behind an optimizer's methods: its options, its state, and the plan that steps them.

`Optimizer` and `Sharded` are both clients of this.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from ..kernels.interface import SUSPICIONS, Algorithm, Backend, Held, StepResult, TreePlan, options, warn_user
from .checkpoint import state_dicts
from .checkpoint.config import encoded_option
from .checkpoint.state_dicts import Saved
from .locks import step_lock
from .planner import Planner
from .settings import DynamicScale, Settings
from .state import PathCounts, State


class Stepper:
    state: State

    def __init__(
        self, algorithm: Algorithm, settings: Settings, clip_eps: float, silenced: Collection[str]
    ) -> None:
        self.algorithm, self.settings, self.lock = algorithm, settings, step_lock()
        self.silenced = set(silenced)  # the concerns that it never warns of
        self.first_elements: dict[str, int] | None = None  # Set while Sharded owns it.
        self.own_gradients: dict[str, Any] = {}  # that were their parameters' .grad, as weak references
        self._clip_eps = clip_eps
        self._plan: Planner | None = None
        self.start_from(Saved({}, {}, {}))

    def step(self, params: Any, grads: Any, zero_grads: bool, stream: Any) -> StepResult:
        with self.lock:
            held = Held()
            plan, backends = self.prepare(held, params, grads, zero_grads, stream)
            if plan.adopted:
                plan.commit()
            result = plan.engine.step(backends, held)
            self.keep(plan)
            return result

    def prepare(
        self, held: Held, params: Any, grads: Any, zero_grads: bool, stream: Any
    ) -> tuple[Planner, list[Backend]]:
        """A plan whose frame has these arrays and this step's rates. Everything that can be refused is.

        The plan is taken out until `keep`, so one that an exception leaves half filled is never used again.
        """
        plan, self._plan = self._plan, None
        if plan is None or plan.state is not self.state:
            self.state.changes.paths.clear()
            plan = Planner(
                self.algorithm,
                self.settings,
                self.state,
                {} if self.first_elements is None else self.first_elements,
            )
            plan.suspicions.gradients = self.own_gradients
        elif self.state.changes.paths:
            plan.note_changes()
        plan.fill(held, params, grads, zero_grads is not False and options.flag("zero_grads", zero_grads))
        if (lr := self.settings.values["lr"]) is not plan.written_lr:
            plan.write_options(lr)
        backends = plan.engine.choose_streams(held, stream)
        if plan.adopted or not self._has_met_paths:
            self._warn_of_concerns(plan)
        if plan.suspicions.found:
            self.warn_of_suspicions(plan)
        return plan, backends

    def keep(self, plan: Planner) -> None:
        if self._plan is None and not plan.is_worn:
            self._plan = plan

    def read_ledger(self, field: str) -> float:
        """Never waits for another thread's step, whose schedule may be waiting for this thread's."""
        counts = self.state.counts
        if counts.in_flight and self.lock.acquire(blocking=False):
            try:
                counts.catch_up()
            finally:
                self.lock.release()
        value: float = getattr(counts.newest_ledger(), field)
        return value

    def warn_of_suspicions(self, plan: TreePlan) -> None:
        while plan.suspicions.found:
            kind, paths = plan.suspicions.found.popitem()
            if new := [path for path in paths if f"{kind} {path}" not in self._warned_of]:
                self._warned_of.update(f"{kind} {path}" for path in new)
                warn_user(SUSPICIONS[kind].format(new[:5]))

    def replace_state(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        with self.lock:
            self.state, self._plan = State(entries, self.state.counts), None

    def live_state_dict(self) -> dict[str, Any]:
        """With the state's own arrays, so the caller holds the lock while it uses them."""
        with self.lock:
            if warning := self.state.missing_counts(self.state.entries):
                warn_user(warning)
            return state_dicts.take(self.algorithm, self.settings, self.state)

    def load_state_dict(self, state_dict: Any, copy: bool, has_the_options: bool = False) -> None:
        """`has_the_options`: those that were saved with the state, or the user's in their place."""
        with self.lock:
            saved = state_dicts.read(
                state_dict, self.algorithm, self.settings, self.state.entries, copy, has_the_options
            )
            if not has_the_options:
                self.warn_of_lost_options(saved)
            self.start_from(saved)

    def warn_of_lost_options(self, saved: Saved) -> None:
        for name, theirs in saved.assigned.items():
            if theirs != (ours := encoded_option(self.settings, name)):
                warn_user(
                    f"{name} had been set to {theirs} in the run that is being loaded, but is {ours} "
                    f"here, and a state dict carries no options; set opt.{name} again, or use save and load"
                )

    def start_from(self, saved: Saved) -> None:
        scale = self.settings.now("loss_scale", self.settings.values["loss_scale"], 0)
        ledger = {
            "clip_norm": self.settings.now("clip_norm", self.settings.values["clip_norm"], 0) or math.inf,
            "clip_eps": self._clip_eps,
        }
        if isinstance(scale, DynamicScale):
            ledger |= {"growth": scale.growth, "backoff": scale.backoff, "interval": scale.interval}
            ledger |= {"loss_scale": scale.initial, **saved.ledger}
        else:  # A fixed scale is an option, which no loaded state overrides.
            ledger |= {**saved.ledger, "loss_scale": scale or 1.0}
        with self.lock:
            self.state, self._plan = State(saved.entries, PathCounts(saved.counts, **ledger)), None
            self.settings.assigned.update(saved.assigned.keys() & self.settings.values.keys())
            self._warned_of, self._has_met_paths = set[str](), False

    def _warn_of_concerns(self, plan: Planner) -> None:
        concerns = plan.concerns()
        if not self._has_met_paths and (paths := plan.leaf_paths()):
            for pattern in self.settings.unmatched_patterns(paths):
                concerns[f"group {pattern}"] = f"the group {pattern!r} matches no path, such as {paths[:3]}"
            self._has_met_paths = True
        for key, message in concerns.items():
            if key not in self._warned_of and key not in self.silenced:
                self._warned_of.add(key)
                warn_user(message)
