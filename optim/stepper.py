"""The object behind an optimizer's methods: its options, its state, and the planner that steps them.

`Optimizer`, `Sharded` and the torch classes are all clients of `Stepper`.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, cast

from ..kernels.interface import (
    Dispatcher,
    KeepAlive,
    PathCounts,
    Ranks,
    StepResult,
    checks,
    signals_deferred,
    trees,
    warn_user,
)
from .accumulation import Adder, GradientSums, SavedSums
from .checkpoint import state_dicts
from .checkpoint.config import encoded_option
from .checkpoint.state_dicts import Saved
from .locks import step_lock
from .options import FIXED, OF_THE_WHOLE, DynamicScale, needs_steps
from .planner import Keeper, Planner, Share
from .settings import Settings
from .state import State

_ONLY_ACCUMULATED = StepResult(applied=False)


class Stage(NamedTuple):
    """A planner that is ready to run, and the keep-alive list for its arrays."""

    plan: Planner
    keep_alive: KeepAlive


class Call(NamedTuple):
    """The stages of one call of `step`: adding gradients to their sums, updating, or both."""

    adding: Stage | None
    update: Stage | None


class Stepper:
    state: State
    sums: GradientSums | None

    def __init__(
        self,
        settings: Settings,
        clip_eps: float,
        silenced: Collection[str],
    ) -> None:
        self.algorithm, self.settings, self.lock = settings.algorithm, settings, step_lock()
        self.silenced = set(silenced)  # the keys of warnings that are never given
        self.shares: dict[str, Share] | None = None  # This is set while a Sharded owns the stepper.
        self.own_gradients: dict[str, Any] = {}  # weak references to gradients that were a parameter's .grad
        self.keeper: Keeper | None = None
        self.averaging = 0  # how many `averaged` blocks are open
        self.is_owned = False  # True once a Sharded or a Partition has taken it, even if that is gone
        self.whole: Callable[[], Stepper | None] = lambda: (
            None
        )  # This returns the stepper of the owning Partition, which keeps the counts.
        self._clip_eps, self._prefix = clip_eps, ""
        self._plan: Planner | None = None
        self.start_from(Saved({}, {}, {}))

    def step(self, params: Any, grads: Any, zero_grads: bool, stream: Any) -> StepResult:
        with self.lock:
            keep_alive = KeepAlive()
            if self.sums or self.settings.accumulates or self.averaging:
                return self.run(self.prepare(keep_alive, params, grads, zero_grads, stream))
            # This inlines `prepare` and `run`, whose tuples would take a tenth of a small step's time.
            plan = self._take_plan()
            dispatcher = plan.dispatcher
            dispatcher.fill(
                keep_alive, params, grads, zero_grads is not False and checks.flag("zero_grads", zero_grads)
            )
            self._finish(plan, keep_alive, stream)
            if plan.uncommitted:
                plan.commit()
            result = dispatcher.run(keep_alive)
            if self._plan is None and not dispatcher.is_stale:
                self._plan = plan
            return result

    def prepare(self, keep_alive: KeepAlive, params: Any, grads: Any, zero_grads: bool, stream: Any) -> Call:
        """Fill the planners with these arrays and this step's options, and raise if anything is invalid.

        The planners stay detached until `keep`, so one that an exception leaves half filled is never reused.
        """
        if self.averaging:
            raise ValueError("a step inside `averaged` would be lost when the block ends; take it outside")
        zero_grads = checks.flag("zero_grads", zero_grads)
        if not self.settings.accumulates and not (self.sums and self.sums.calls):
            self.sums, plan = None, self._take_plan()
            plan.dispatcher.fill(keep_alive, params, grads, zero_grads)
            return Call(None, Stage(self._finish(plan, keep_alive, stream), keep_alive))
        sums = self.sums = self.sums or GradientSums(SavedSums())
        adder = sums.take_adder(self.settings, self.state, self.keeper.allocate if self.keeper else None)
        self.watch(adder.dispatcher)
        adder.dispatcher.fill(keep_alive, params, grads, zero_grads)
        adder.dispatcher.choose_streams(keep_alive, stream)
        adding = Stage(adder, keep_alive)
        self.give_usage_warnings(adder.dispatcher)
        if not self.applies_next():
            return Call(adding, None)
        plan, own_keep_alive = self._take_plan(), KeepAlive()
        plan.dispatcher.fill_with_sums(
            own_keep_alive, params, grads is trees.OWN_GRADIENTS, sums.gradients(adder, keep_alive)
        )
        return Call(adding, Stage(self._finish(plan, own_keep_alive, stream), own_keep_alive))

    def applies_next(self) -> bool:
        """Return whether the next call will update the parameters, and not only accumulate."""
        count = self.settings.feature("accumulate")
        if callable(count):
            count = self.settings.checks.at("accumulate", count, int(self.read_counters("steps")))
        return bool((self.sums.calls if self.sums else 0) + 1 >= count)

    def commit(self, call: Call) -> None:
        """Hand the state that `prepare` has made over to the optimizer."""
        if call.adding and self.sums:
            self.sums.commit(cast(Adder, call.adding.plan))
        if call.update:
            call.update.plan.commit()

    def make_state(self, params: Any) -> None:
        """Make the state of the paths that have gradient sums, ahead of the step that applies them."""
        if self.sums:
            plan = self._take_plan()
            plan.dispatcher.fill_with_sums(KeepAlive(), params, False, dict(self.sums.saved().arrays))
            self._warn_of_likely_mistakes(plan)
            plan.commit()
            self._plan = plan

    def run(self, call: Call, ranks: Ranks | None = None, weight: float = 1.0) -> StepResult:
        """Run a prepared call, with its gradients multiplied by `weight`."""
        self.commit(call)
        result, sums = _ONLY_ACCUMULATED, self.sums
        with signals_deferred() if call.adding else contextlib.nullcontext():
            if call.adding and sums:
                adder, keep_alive = call.adding
                adder.dispatcher.weigh_gradients(weight)
                adder.dispatcher.run(keep_alive)
                sums.note_rows(keep_alive)
            if call.update:
                dispatcher, keep_alive = call.update.plan.dispatcher, call.update.keep_alive
                if (weight := 1 / sums.calls if sums else weight) != 1:
                    dispatcher.weigh_gradients(weight)
                result = dispatcher.run(keep_alive, ranks)
                if weight != 1:
                    dispatcher.weigh_gradients(1.0)
                if sums:
                    sums.start_over()
        self.keep(call)
        return result

    def keep(self, call: Call) -> None:
        """Cache the call's planners for the next step, unless they are stale or have uncommitted state."""
        if call.adding and self.sums and not call.adding.plan.uncommitted:
            self.sums.keep(cast(Adder, call.adding.plan))
        if (
            call.update
            and self._plan is None
            and not (call.update.plan.dispatcher.is_stale or call.update.plan.uncommitted)
        ):
            self._plan = call.update.plan

    def _take_plan(self) -> Planner:
        """Detach and return the cached planner, or return a new one if it is missing or out of date."""
        plan, self._plan = self._plan, None
        if plan is None or plan.state is not self.state or not plan.refresh():
            self.state.changes.paths.clear()
            shares = {} if self.shares is None else self.shares
            plan = Planner(self.settings, self.state, shares, *self.keeper or ())
            self.watch(plan.dispatcher)
        return plan

    def watch(self, dispatcher: Dispatcher) -> None:
        """Set up a dispatcher's usage warnings.

        They are off under a framework that keeps the state, since that has its own conventions.
        """
        dispatcher.warnings.gradients, dispatcher.warnings.is_on = self.own_gradients, not self.keeper

    def _finish(self, plan: Planner, keep_alive: KeepAlive, stream: Any) -> Planner:
        plan.make_ready(keep_alive, stream)
        if plan.uncommitted or not self._has_known_paths:
            self._warn_of_likely_mistakes(plan)
        if plan.dispatcher.warnings.found:
            self.give_usage_warnings(plan.dispatcher)
        return plan

    def join(self, whole: Callable[[], "Stepper | None"], prefix: str) -> None:
        """Become a part of the Partition whose stepper `whole` returns."""
        self.whole, self._prefix, self.is_owned = whole, prefix, True

    def greatest_carried(self, name: str) -> float:
        keeper = self.whole() or self
        with keeper.lock:
            return keeper.state.counts.greatest_carried(name if keeper is self else self._prefix + name)

    def assign(self, name: str, value: Any) -> None:
        keeper = self.whole() or self
        if name in FIXED:
            raise AttributeError(
                f"{name} is fixed; make a new optimizer, and move the state with load_state_dict"
            )
        if keeper is not self and name in OF_THE_WHOLE and name not in self.algorithm.defaults:
            raise AttributeError(f"{name} belongs to the whole; set it on the Partition")
        self.settings.assign(name, value, has_state=bool(keeper.state.entries))
        if name == "groups":
            keeper._has_known_paths = False
        elif name == "loss_scale":
            with self.lock:
                self.state.counts.write(**self._scaling(), good_steps=0)

    def option(self, name: str) -> Any:
        """Return the value that an option will have in the next step."""
        value = self.settings.values[name]
        return self.settings.checks.at(
            name, value, int(self.read_counters("steps")) if needs_steps(value) else 0
        )

    def loss_scale(self) -> float:
        is_scheduled = callable(self.settings.values["loss_scale"])
        return float(self.option("loss_scale")) if is_scheduled else self.read_counters("loss_scale")

    def read_counters(self, field: str) -> float:
        """Return one field of the step counters.

        This never waits for another thread's step, whose schedule may be waiting for this thread's step.
        """
        if self.is_owned and (whole := self.whole()):
            return whole.read_counters(field)
        counts = self.state.counts
        if counts.in_flight and self.lock.acquire(blocking=False):
            try:
                counts.catch_up()
            finally:
                self.lock.release()
        return counts.read(field)

    def give_usage_warnings(self, dispatcher: Dispatcher) -> None:
        for message in dispatcher.warnings.take(self._warned_of):
            warn_user(message)

    def replace_state(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        with self.lock:
            self.state, self._plan = State(entries, self.state.counts), None

    def live_state_dict(self) -> dict[str, Any]:
        """Return a state dict of the live arrays. The caller must hold the lock while it uses them."""
        with self.lock:
            if warning := self.state.missing_counts(self.state.entries):
                warn_user(warning)
            return state_dicts.take(
                self.settings, self.state, self.sums.saved() if self.sums else SavedSums()
            )

    def load_state_dict(self, state_dict: Any, copy: bool, has_the_options: bool = False) -> None:
        """Validate a state dict and continue from it.

        `has_the_options` means that the settings were saved with this state, or are the user's replacements.
        """
        with self.lock:
            saved = state_dicts.read(state_dict, self.settings, self.state.entries, copy, has_the_options)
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

    def _scaling(self) -> dict[str, float]:
        """Return the initial values of the loss-scale fields in the step counters."""
        if isinstance(scale := self.settings.values["loss_scale"], DynamicScale):
            return {
                "loss_scale": scale.initial,
                "growth": scale.growth,
                "backoff": scale.backoff,
                "interval": scale.interval,
            }
        return {
            "loss_scale": scale if type(scale) is float else 1.0,
            "growth": 1,
            "backoff": 1,
            "interval": math.inf,
        }

    def start_from(self, saved: Saved) -> None:
        if isinstance(self.settings.values["loss_scale"], DynamicScale):
            counters = self._scaling() | saved.counters
        else:  # A fixed scale is an option, which no loaded state overrides.
            counters = saved.counters | self._scaling()
        entries, counts, sums = state_dicts.without_sums(saved)
        with self.lock, signals_deferred():
            self.state, self._plan = (
                State(
                    entries,
                    PathCounts(
                        counts, self.algorithm.carries, saved.carried, clip_eps=self._clip_eps, **counters
                    ),
                ),
                None,
            )
            self.sums = GradientSums(sums) if sums.calls else None
            self.settings.note_assigned(saved.assigned)
            self._warned_of, self._has_known_paths = set[str](), False

    def _warn_of_likely_mistakes(self, plan: Planner) -> None:
        messages = plan.likely_mistakes()
        if not self._has_known_paths and (paths := plan.dispatcher.leaf_paths()):
            for pattern in self.settings.unmatched_patterns(paths):
                messages[f"group {pattern}"] = f"the group {pattern!r} matches no path, such as {paths[:3]}"
            self._has_known_paths = True
        for key, message in messages.items():
            if key not in self._warned_of and key not in self.silenced:
                self._warned_of.add(key)
                warn_user(message)
