"""What stands behind an optimizer's methods: its options, its state, and the plan that steps them.

`Optimizer`, `Sharded` and the torch classes are all clients of this.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, cast

from ..kernels.interface import (
    Dispatcher,
    Held,
    PathCounts,
    Ranks,
    StepResult,
    checks,
    signals_deferred,
    trees,
    warn_user,
)
from .accumulation import Adder, SavedSums, Sums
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
    """A plan that is ready to run."""

    plan: Planner
    held: Held


class Call(NamedTuple):
    """What one call of `step` consists of: either stage, or both."""

    adding: Stage | None
    update: Stage | None


class Stepper:
    state: State
    sums: Sums | None

    def __init__(
        self,
        settings: Settings,
        clip_eps: float,
        silenced: Collection[str],
    ) -> None:
        self.algorithm, self.settings, self.lock = settings.algorithm, settings, step_lock()
        self.silenced = set(silenced)  # the messages that it never warns of
        self.shares: dict[str, Share] | None = None  # Set while Sharded owns it.
        self.own_gradients: dict[str, Any] = {}  # that were their parameters' .grad, as weak references
        self.keeper: Keeper | None = None
        self.averaging = 0  # how many `averaged` blocks are open
        self.is_owned = False  # by a Sharded, or perhaps by a Partition
        self.whole: Callable[[], Stepper | None] = lambda: (
            None
        )  # that of the Partition, which keeps the counts
        self._clip_eps, self._prefix = clip_eps, ""
        self._plan: Planner | None = None
        self.start_from(Saved({}, {}, {}))

    def step(self, params: Any, grads: Any, zero_grads: bool, stream: Any) -> StepResult:
        with self.lock:
            held = Held()
            if self.sums or self.settings.accumulates or self.averaging:
                return self.run(self.prepare(held, params, grads, zero_grads, stream))
            # The same, without the tuples that would take a tenth of a small step's time.
            plan = self._take_plan()
            dispatcher = plan.dispatcher
            dispatcher.fill(
                held, params, grads, zero_grads is not False and checks.flag("zero_grads", zero_grads)
            )
            self._finish(plan, held, stream)
            if plan.adopted:
                plan.commit()
            result = dispatcher.run(held)
            if self._plan is None and not dispatcher.is_worn:
                self._plan = plan
            return result

    def prepare(self, held: Held, params: Any, grads: Any, zero_grads: bool, stream: Any) -> Call:
        """Plans whose frames have these arrays and this step's options. Everything that can be refused is.

        They are taken out until `keep`, so one that an exception leaves half filled is never used again.
        """
        if self.averaging:
            raise ValueError("a step inside `averaged` would be lost when the block ends; take it outside")
        zero_grads = checks.flag("zero_grads", zero_grads)
        if not self.settings.accumulates and not (self.sums and self.sums.calls):
            self.sums, plan = None, self._take_plan()
            plan.dispatcher.fill(held, params, grads, zero_grads)
            return Call(None, Stage(self._finish(plan, held, stream), held))
        sums = self.sums = self.sums or Sums(SavedSums())
        adder = sums.take_adder(self.settings, self.state, self.keeper.allocate if self.keeper else None)
        self.watch(adder.dispatcher)
        adder.dispatcher.fill(held, params, grads, zero_grads)
        adder.dispatcher.choose_streams(held, stream)
        adding = Stage(adder, held)
        self.give_usage_warnings(adder.dispatcher)
        if not self.applies_next():
            return Call(adding, None)
        plan, own_held = self._take_plan(), Held()
        plan.dispatcher.fill_with_sums(
            own_held, params, grads is trees.OWN_GRADIENTS, sums.gradients(adder, held)
        )
        return Call(adding, Stage(self._finish(plan, own_held, stream), own_held))

    def applies_next(self) -> bool:
        """Whether the next call is more than an accumulation."""
        count = self.settings.feature("accumulate")
        if callable(count):
            count = self.settings.checks.at("accumulate", count, int(self.read_ledger("steps")))
        return bool((self.sums.calls if self.sums else 0) + 1 >= count)

    def commit(self, call: Call) -> None:
        """Hand over the state that preparing has made."""
        if call.adding and self.sums:
            self.sums.commit(cast(Adder, call.adding.plan))
        if call.update:
            call.update.plan.commit()

    def make_state(self, params: Any) -> None:
        """For the paths that have sums, ahead of the step that applies them."""
        if self.sums:
            plan = self._take_plan()
            plan.dispatcher.fill_with_sums(Held(), params, False, dict(self.sums.saved().arrays))
            self._warn_of_likely_mistakes(plan)
            plan.commit()
            self._plan = plan

    def run(self, call: Call, ranks: Ranks | None = None, weight: float = 1.0) -> StepResult:
        """`weight` multiplies this call's gradients."""
        self.commit(call)
        result, sums = _ONLY_ACCUMULATED, self.sums
        with signals_deferred() if call.adding else contextlib.nullcontext():
            if call.adding and sums:
                adder, held = call.adding
                adder.dispatcher.weigh_gradients(weight)
                adder.dispatcher.run(held)
                sums.note_rows(held)
            if call.update:
                dispatcher, held = call.update.plan.dispatcher, call.update.held
                if (weight := 1 / sums.calls if sums else weight) != 1:
                    dispatcher.weigh_gradients(weight)
                result = dispatcher.run(held, ranks)
                if weight != 1:
                    dispatcher.weigh_gradients(1.0)
                if sums:
                    sums.start_over()
        self.keep(call)
        return result

    def keep(self, call: Call) -> None:
        """Those of its plans that have nothing left to commit."""
        if call.adding and self.sums and not call.adding.plan.adopted:
            self.sums.keep(cast(Adder, call.adding.plan))
        if (
            call.update
            and self._plan is None
            and not (call.update.plan.dispatcher.is_worn or call.update.plan.adopted)
        ):
            self._plan = call.update.plan

    def _take_plan(self) -> Planner:
        plan, self._plan = self._plan, None
        if plan is None or plan.state is not self.state or not plan.refresh():
            self.state.changes.paths.clear()
            shares = {} if self.shares is None else self.shares
            plan = Planner(self.settings, self.state, shares, *self.keeper or ())
            self.watch(plan.dispatcher)
        return plan

    def watch(self, dispatcher: Dispatcher) -> None:
        """Set up a dispatcher's usage warnings. A framework that keeps the state has its own conventions."""
        dispatcher.warnings.gradients, dispatcher.warnings.is_on = self.own_gradients, not self.keeper

    def _finish(self, plan: Planner, held: Held, stream: Any) -> Planner:
        plan.make_ready(held, stream)
        if plan.adopted or not self._has_met_paths:
            self._warn_of_likely_mistakes(plan)
        if plan.dispatcher.warnings.found:
            self.give_usage_warnings(plan.dispatcher)
        return plan

    def join(self, whole: Callable[[], "Stepper | None"], prefix: str) -> None:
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
            keeper._has_met_paths = False
        elif name == "loss_scale":
            with self.lock:
                self.state.counts.write(**self._scaling(), good_steps=0)

    def option(self, name: str) -> Any:
        """Its value in the next step."""
        value = self.settings.values[name]
        return self.settings.checks.at(
            name, value, int(self.read_ledger("steps")) if needs_steps(value) else 0
        )

    def loss_scale(self) -> float:
        is_scheduled = callable(self.settings.values["loss_scale"])
        return float(self.option("loss_scale")) if is_scheduled else self.read_ledger("loss_scale")

    def read_ledger(self, field: str) -> float:
        """Never waits for another thread's step, whose schedule may be waiting for this thread's."""
        if self.is_owned and (whole := self.whole()):
            return whole.read_ledger(field)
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
        """With the state's own arrays, so the caller holds the lock while it uses them."""
        with self.lock:
            if warning := self.state.missing_counts(self.state.entries):
                warn_user(warning)
            return state_dicts.take(
                self.settings, self.state, self.sums.saved() if self.sums else SavedSums()
            )

    def load_state_dict(self, state_dict: Any, copy: bool, has_the_options: bool = False) -> None:
        """`has_the_options`: those that were saved with the state, or the user's in their place."""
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
        """The ledger's fields at the start."""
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
            ledger = self._scaling() | saved.ledger
        else:  # A fixed scale is an option, which no loaded state overrides.
            ledger = saved.ledger | self._scaling()
        entries, counts, sums = state_dicts.without_sums(saved)
        with self.lock, signals_deferred():
            self.state, self._plan = (
                State(
                    entries,
                    PathCounts(
                        counts, self.algorithm.carries, saved.carried, clip_eps=self._clip_eps, **ledger
                    ),
                ),
                None,
            )
            self.sums = Sums(sums) if sums.calls else None
            self.settings.note_assigned(saved.assigned)
            self._warned_of, self._has_met_paths = set[str](), False

    def _warn_of_likely_mistakes(self, plan: Planner) -> None:
        messages = plan.likely_mistakes()
        if not self._has_met_paths and (paths := plan.dispatcher.leaf_paths()):
            for pattern in self.settings.unmatched_patterns(paths):
                messages[f"group {pattern}"] = f"the group {pattern!r} matches no path, such as {paths[:3]}"
            self._has_met_paths = True
        for key, message in messages.items():
            if key not in self._warned_of and key not in self.silenced:
                self._warned_of.add(key)
                warn_user(message)
