"""What stands behind an optimizer's methods: its options, its state, and the plan that steps them.

`Optimizer` and `Sharded` are both clients of this.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from ..kernels.interface import Algorithm, Backend, Held, StepResult, options, warn_user
from .checkpoint import state_dicts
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
        elif self.state.changes.paths:
            plan.note_changes()
        plan.fill(held, params, grads, zero_grads is not False and options.flag("zero_grads", zero_grads))
        if (lr := self.settings.values["lr"]) is not plan.written_lr:
            plan.set_rates(lr)
        backends = plan.engine.choose_streams(held, stream)
        if plan.adopted or not self._has_met_paths:
            self._warn_of_concerns(plan)
        return plan, backends

    def keep(self, plan: Planner) -> None:
        if self._plan is None and not plan.is_worn:
            self._plan = plan

    def read_ledger(self, field: str) -> float:
        with self.lock:
            self.state.counts.catch_up()
            value: float = getattr(self.state.counts.ledger, field)
            return value

    def replace_state(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        with self.lock:
            self.state, self._plan = State(entries, self.state.counts), None

    def state_dict(self, copy: bool) -> dict[str, Any]:
        with self.lock:
            if warning := self.state.missing_counts(self.state.entries):
                warn_user(warning)
            return state_dicts.take(self.algorithm, self.settings, self.state, copy)

    def load_state_dict(self, state_dict: Any, copy: bool) -> None:
        with self.lock:
            self.start_from(
                state_dicts.read(state_dict, self.algorithm, self.settings, self.state.entries, copy)
            )

    def start_from(self, saved: Saved) -> None:
        scale = self.settings.values["loss_scale"]
        ledger = {"clip_norm": self.settings.values["clip_norm"] or math.inf, "clip_eps": self._clip_eps}
        if isinstance(scale, DynamicScale):
            ledger |= {"growth": scale.growth, "backoff": scale.backoff, "interval": scale.interval}
            ledger |= {"loss_scale": scale.initial, **saved.ledger}
        else:  # A fixed scale is an option, which no loaded state overrides.
            ledger |= {**saved.ledger, "loss_scale": scale or 1.0}
        with self.lock:
            self.state, self._plan = State(saved.entries, PathCounts(saved.counts, **ledger)), None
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
