"""The object behind an optimizer's methods: its options, its state, and the planner that steps them.

`Optimizer`, `Sharded` and the torch classes are all clients of `Stepper`.
"""

import contextlib
import math
import weakref
from collections.abc import Collection, Mapping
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
from .parts import Parts, check_options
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
    trial: Planner | None = None  # a dry run of the update, in a call that only adds
    loss_scale: float = 1.0  # that the gradients have in them, if they are added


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
        self.parts: Parts | None = None  # This is set while a step is being taken in parts.
        self.averaging = 0  # how many `averaged` blocks are open
        self.extrapolated: set[tuple[str, int]] = set()  # their schedule-free weights, by path and address
        self.is_owned = False  # True once a Sharded or a Partition has taken it, even if that is gone
        # These are the steppers of the Partitions that have it as a part, and its prefix in each.
        self._wholes: weakref.WeakKeyDictionary[Stepper, str] | None = None
        self._clip_eps = clip_eps
        self._plan: Planner | None = None
        self.start_from(Saved({}, {}, {}))

    def step(self, params: Any, grads: Any, zero_grads: bool, stream: Any) -> StepResult:
        with self.lock:
            keep_alive = KeepAlive()
            if self.sums or self.settings.accumulates or self.averaging or self.parts:
                result = self.run(self.prepare(keep_alive, params, grads, zero_grads, stream))
            else:  # This inlines `prepare` and `run`, whose tuples would take a tenth of a small step's time.
                zero_grads = zero_grads is not False and checks.flag("zero_grads", zero_grads)
                plan = self._filled_plan(keep_alive, params, grads, zero_grads, stream)
                if plan.uncommitted:
                    plan.commit()
                result = plan.dispatcher.run(keep_alive)
                if self._plan is None and not plan.dispatcher.is_stale:
                    self._plan = plan
                if self.state.fresh_averages:
                    self.state.watch_fresh_averages()
            if self.state.counts.owes_warning:
                self.state.counts.warn_of_skips()
            return result

    def prepare(self, keep_alive: KeepAlive, params: Any, grads: Any, zero_grads: bool, stream: Any) -> Call:
        """Fill the planners with these arrays and this step's options, and raise if anything is invalid.

        The planners stay detached until `keep`, so one that an exception leaves half filled is never reused.
        """
        if self.averaging:
            raise ValueError("a step inside `averaged` would be lost when the block ends; take it outside")
        zero_grads = checks.flag("zero_grads", zero_grads)
        if self.parts:
            check_options(self.settings)
        if self.settings.accumulates or (self.sums and self.sums.calls):
            return self._prepare_sums(keep_alive, params, grads, zero_grads, stream)
        self.sums = None
        plan = self._filled_plan(keep_alive, params, grads, zero_grads, stream)
        if self.parts:
            self.parts.check(plan.dispatcher)
        return Call(None, Stage(plan, keep_alive))

    def open_parts(self) -> Parts:
        """Make the calls from here to `close_parts` the parts of one step."""
        with self.lock:
            self.refuse_in_parts("another cannot begin")
            check_options(self.settings)
            if self.sums and self.sums.calls:
                raise ValueError("accumulate has summed gradients that a step in parts would not apply")
            self.parts = Parts(self.state.counts)
            return self.parts

    def close_parts(self) -> None:
        with self.lock:
            parts, self.parts = self.parts, None
            if parts:
                parts.close()
                self._warn_of_strays(sorted(parts.listed), parts.fresh)

    def refuse_in_parts(self, consequence: str) -> None:
        if self.parts:
            raise ValueError(
                f"a step in parts is still open, so {consequence}; leave in_parts or call step() first"
            )

    def _filled_plan(
        self, keep_alive: KeepAlive, params: Any, grads: Any, zero_grads: bool, stream: Any
    ) -> Planner:
        plan = self._take_plan()
        plan.write_options()
        dispatcher = plan.dispatcher
        dispatcher.fill(keep_alive, params, grads, zero_grads)
        if plan.has_run_users_code or dispatcher.warnings.found or not self._has_known_paths:
            # A group's function or a warning's handler may have rebound an array, and freed its memory.
            self._give_warnings(plan)
            keep_alive.forget_descriptions()
            dispatcher.fill(keep_alive, params, grads, zero_grads)
        dispatcher.choose_streams(keep_alive, stream)
        return plan

    def _prepare_sums(
        self, keep_alive: KeepAlive, params: Any, grads: Any, zero_grads: bool, stream: Any
    ) -> Call:
        sums = self.sums = self.sums or GradientSums(SavedSums())
        if changed := self.state.changes.paths:
            sums.release(changed.difference(self.state.entries))
        loss_scale, applies, plan = self.loss_scale(), self.applies_next(), None
        if applies:
            (plan := self._take_plan()).write_options()
        adder = sums.take_adder(self.settings, self.state, self.keeper.allocate if self.keeper else None)
        self.watch(adder.dispatcher)
        own_keep_alive = KeepAlive()
        for _ in range(2):  # As in `_filled_plan`, the arrays are read again if a user's code has run.
            adder.dispatcher.fill(keep_alive, params, grads, zero_grads)
            if applies and sums.released:
                sums.free(sums.released.difference(adder.dispatcher.leaf_paths()))
            # Trying the update on new tensors refuses in their first call what it would in the last.
            if plan or adder.uncommitted or not sums.tried_with_rows.issuperset(keep_alive.summed_rows):
                plan, totals = plan or self._take_plan(), sums.gradients(adder, keep_alive)
                if not applies:
                    totals = {path: totals[path] for path in adder.dispatcher.stepped_paths()}
                plan.dispatcher.fill_with_sums(own_keep_alive, params, grads is trees.OWN_GRADIENTS, totals)
            is_settled = not any(
                own.has_run_users_code or own.dispatcher.warnings.found for own in (adder, plan) if own
            )
            adder.has_run_users_code = False
            self.give_usage_warnings(adder.dispatcher)
            if plan and not (is_settled and self._has_known_paths):
                self._give_warnings(plan)
            if is_settled:
                break
            keep_alive.forget_descriptions()
            own_keep_alive.forget_descriptions()
        sums.tried_with_rows.update(keep_alive.summed_rows)
        adder.dispatcher.choose_streams(keep_alive, stream)
        if not (plan and applies):
            return Call(Stage(adder, keep_alive), None, plan, loss_scale)
        plan.dispatcher.choose_streams(own_keep_alive, stream)
        return Call(Stage(adder, keep_alive), Stage(plan, own_keep_alive), None, loss_scale)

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
        if call.trial and self.keeper:  # torch's checkpoints learn the state's form from the first call.
            call.trial.commit()

    def make_state(self, call: Call) -> None:
        """Keep the state that a prepared call has made, and do not run it."""
        self.commit(call)
        self.state.watch_fresh_averages()
        self.keep(call)

    def run(self, call: Call, ranks: Ranks | None = None, weight: float = 1.0) -> StepResult:
        """Run a prepared call, with its gradients multiplied by `weight`."""
        self.commit(call)
        if self.parts and call.update:
            return self._run_part(call, call.update, self.parts, ranks)
        result, sums = _ONLY_ACCUMULATED, self.sums
        with signals_deferred() if call.adding else contextlib.nullcontext():
            if call.adding and sums:
                adder, keep_alive = call.adding
                rescale = sums.weight_for(call.loss_scale)
                adder.dispatcher.weigh_gradients(weight * rescale)
                adder.dispatcher.run(keep_alive)
                sums.note_rows(keep_alive)
                if call.update and weight * rescale != 1:
                    sums.read_rows_again(call.update.keep_alive)
                weight = 1 / (sums.calls * rescale)
            if call.update:
                dispatcher, keep_alive = call.update.plan.dispatcher, call.update.keep_alive
                if weight != 1:
                    dispatcher.weigh_gradients(weight)
                result = dispatcher.run(keep_alive, ranks)
                if weight != 1:
                    dispatcher.weigh_gradients(1.0)
                if sums:
                    sums.start_over()
        self.keep(call)
        self.state.watch_fresh_averages()
        return result

    def _run_part(self, call: Call, stage: Stage, parts: Parts, ranks: Ranks | None) -> StepResult:
        parts.note(stage.plan.dispatcher)
        try:
            result = stage.plan.dispatcher.run(stage.keep_alive, ranks)
        finally:
            parts.rewind()
        self.keep(call)
        return result

    def keep(self, call: Call) -> None:
        """Cache the call's planners for the next step, unless they are stale or have uncommitted state."""
        if call.adding and self.sums and not call.adding.plan.uncommitted:
            self.sums.keep(cast(Adder, call.adding.plan))
        plan = call.update.plan if call.update else call.trial
        if plan and self._plan is None and not (plan.dispatcher.is_stale or plan.uncommitted):
            self._plan = plan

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

    def join(self, whole: "Stepper", prefix: str) -> None:
        """Become a part of the Partition that has this stepper."""
        self._wholes, self.is_owned = self._wholes or weakref.WeakKeyDictionary(), True
        self._wholes[whole] = prefix

    def whole(self) -> "Stepper | None":
        """Return the stepper of the Partition that keeps this part's counts: the newest that has stepped."""
        if not self._wholes:
            return None
        return max(reversed([*self._wholes]), key=lambda own: own.state.counts.steps > 0, default=None)

    def greatest_carried(self, name: str) -> float:
        owner = self.whole() or self
        with owner.lock:
            return owner.state.counts.greatest_carried((self._wholes[owner] if self._wholes else "") + name)

    def assign(self, name: str, value: Any) -> None:
        owner = self.whole() or self
        if name in FIXED:
            raise AttributeError(
                f"{name} is fixed; make a new optimizer, and move the state with load_state_dict"
            )
        if owner is not self and name in OF_THE_WHOLE and name not in self.algorithm.defaults:
            raise AttributeError(f"{name} belongs to the whole; set it on the Partition")
        self.settings.assign(name, value, has_state=bool(owner.state.entries))
        if name == "groups":
            owner._has_known_paths = False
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
        owner = self.whole() or self
        if isinstance(owner.settings.values["loss_scale"], DynamicScale):
            return owner.read_counters("loss_scale")
        return float(owner.option("loss_scale") or 1)

    def has_seen(self, path: str) -> bool:
        """Return whether a recent step listed this path, even with no gradient."""
        return self._plan is not None and path in self._plan.dispatcher.tree.index_of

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
            counts.warn_of_skips()
        return counts.read(field)

    def give_usage_warnings(self, dispatcher: Dispatcher) -> None:
        for message in dispatcher.warnings.take(self._warned_of):
            warn_user(message)

    def replace_state(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        with self.lock:
            self.state, self._plan = State(entries, self.state.counts), None
            if self.sums:
                self.sums.release(self.sums.state.entries.keys() - entries.keys())

    def warn_once(self, key: str, message: str) -> None:
        if key not in self._warned_of and key not in self.silenced:
            self._warned_of.add(key)
            warn_user(message)

    def warn_if_saved_while_averaged(self) -> None:
        if self.extrapolated:
            self.warn_once(
                "saved while averaged",
                "a schedule-free optimizer is being saved inside `averaged`, where the model holds the "
                "weights to evaluate with; to resume from this state, save the model outside the block",
            )

    def live_state_dict(self) -> dict[str, Any]:
        """Return a state dict of the live arrays. The caller must hold the lock while it uses them."""
        with self.lock:
            self.refuse_in_parts("the state cannot be saved")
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
            state_dicts.warn_of_lost_scalars(saved, self.settings)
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
        self.refuse_in_parts("the state cannot be replaced")
        if isinstance(self.settings.values["loss_scale"], DynamicScale):
            counters = self._scaling() | saved.counters
        else:  # A fixed scale is an option, which no loaded state overrides.
            counters = saved.counters | self._scaling()
        entries, counts, sums = state_dicts.without_sums(saved)
        with self.lock, signals_deferred():
            by_path = {**counts, **saved.preset_counts}
            path_counts = PathCounts(
                by_path, self.algorithm.carries, saved.carried, clip_eps=self._clip_eps, **counters
            )
            self.state, self._plan = State(entries, path_counts), None
            self.state.preset_counts.update(saved.preset_counts)
            self.sums = GradientSums(sums) if sums.calls else None
            self.settings.note_assigned(saved.assigned)
            self._warned_of, self._has_known_paths = set[str](), False

    def _give_warnings(self, plan: Planner) -> None:
        messages, plan.has_run_users_code = plan.likely_mistakes(), False
        for key, message in messages.items():
            self.warn_once(key, message)
        fresh = [path for path in plan.uncommitted if path not in self.state.entries]
        if self.parts:  # Only all the parts together tell which paths there are.
            self.parts.fresh += fresh
        else:
            self._warn_of_strays(plan.dispatcher.leaf_paths(), fresh)
        self.give_usage_warnings(plan.dispatcher)

    def _warn_of_strays(self, paths: list[str], fresh: list[str]) -> None:
        """Warn of groups and loaded state that belong to none of the paths of a step."""
        messages = self.state.unclaimed(paths, fresh)
        if not self._has_known_paths and paths:
            for pattern in self.settings.unmatched_patterns(paths):
                messages[f"group {pattern}"] = f"the group {pattern!r} matches no path, such as {paths[:3]}"
            self._has_known_paths = True
        for key, message in messages.items():
            self.warn_once(key, message)
