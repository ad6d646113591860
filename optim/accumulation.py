"""Gradient accumulation, around a stepper that knows nothing of it."""

from typing import Any, NamedTuple

from ..kernels.interface import KeepAlive, StepResult, checks, signals_deferred, trees
from .accumulated import AccumulatedGradients, SavedGradients, Stage
from .planner import Planner
from .stepper import Stepper

_ONLY_ACCUMULATED = StepResult(applied=False)


class Call(NamedTuple):
    """The stages of one call of `step`: adding the gradients to those before, updating, or both."""

    adding: Stage | None
    update: Stage | None
    trial: Planner | None = None  # a dry run of the update, in a call that only adds
    loss_scale: float = 1.0  # that the gradients have in them, if they are added


class Accumulator:
    """Takes a stepper's steps, each on the mean gradient of as many calls as `accumulate` says."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self.gradients: AccumulatedGradients | None = None

    @property
    def calls(self) -> int:
        """Return the number of calls since the last update."""
        return self.gradients.calls if self.gradients else 0

    def follow_moves(self) -> None:
        """Give each entry that the user has put under another path the gradient that it had accumulated."""
        state = self.stepper.state
        if (origins := state.lineages.settle(state.entries)) and self.gradients:
            self.gradients.move(origins)

    def saved(self) -> SavedGradients:
        self.follow_moves()
        return self.gradients.saved() if self.gradients else SavedGradients()

    def applies_next(self) -> bool:
        """Return whether the next call will update the parameters, and not only accumulate."""
        return bool(self.calls + 1 >= self.stepper.settings.next_value("accumulate", self.stepper.steps))

    def step(self, params: Any, grads: Any, zero_grads: bool, stream: Any, weight: float = 1.0) -> StepResult:
        """Prepare and run a call. The caller holds the stepper's lock."""
        stepper = self.stepper
        keep_alive = KeepAlive()
        if self.gradients or stepper.settings.accumulates:
            result = self.run(self.prepare(keep_alive, params, grads, zero_grads, stream), weight)
        else:  # The tuples of a `Call` would take a tenth of a small step's time.
            result = stepper.run(
                stepper.prepare(keep_alive, params, grads, zero_grads, stream), keep_alive, weight
            )
        if stepper.state.counts.owes_warning:
            stepper.state.counts.warn_of_skips()
        return result

    def prepare(self, keep_alive: KeepAlive, params: Any, grads: Any, zero_grads: bool, stream: Any) -> Call:
        """Raise if anything about this call is invalid, and otherwise return it, ready to run."""
        stepper = self.stepper
        if not (stepper.settings.accumulates or self.calls):
            self.gradients = None
            return Call(
                None, Stage(stepper.prepare(keep_alive, params, grads, zero_grads, stream), keep_alive)
            )
        zero_grads = checks.flag("zero_grads", zero_grads)
        self.follow_moves()
        self.gradients = self.gradients or AccumulatedGradients(stepper, SavedGradients())
        if changed := stepper.state.changed:
            stepper.usage.arrays.forget(changed)
            self.gradients.release(changed.difference(stepper.state.entries))
        loss_scale = stepper.loss_scale()
        update = Stage(stepper.take_planner(), KeepAlive()) if (applies := self.applies_next()) else None
        if update:
            update.planner.write_options()
        adding = Stage(self.gradients.adder.take_planner(), keep_alive)
        for _ in range(2):
            adding.planner.dispatcher.fill(keep_alive, params, grads, zero_grads)
            update = self._filled_update(self.gradients, adding, update, applies, params, grads)
            stages = [adding, update] if update else [adding]
            if not [stage for stage in stages if stage.planner.review()]:
                break
            for stage in stages:
                stage.keep_alive.forget_descriptions()
        self.gradients.tried_with_rows.update(keep_alive.summed_rows)
        for stage in stages if applies else [adding]:
            stage.planner.dispatcher.choose_streams(stage.keep_alive, stream)
        if applies or not update:
            return Call(adding, update, None, loss_scale)
        return Call(adding, None, update.planner, loss_scale)

    def run(self, call: Call, weight: float = 1.0) -> StepResult:
        """Run a prepared call, with its gradients multiplied by `weight`."""
        gradients = self.gradients
        if not (call.adding and gradients):
            assert call.update
            return self.stepper.run(*call.update, weight)
        self._finish_trial(call)
        with signals_deferred():
            rescale = gradients.weight_for(call.loss_scale)
            gradients.add(call.adding, weight * rescale)
            if not call.update:
                self.stepper.usage.arrays.calls += 1
                return _ONLY_ACCUMULATED
            if weight * rescale != 1:
                gradients.read_rows_again(call.update.keep_alive)
            result = self.stepper.run(*call.update, 1 / (gradients.calls * rescale))
            gradients.start_over()
            return result

    def make_state(self, call: Call) -> None:
        """Keep the state that a prepared call has made, and do not run it."""
        if call.adding and self.gradients:
            self.gradients.commit(call.adding.planner)
            self.gradients.adder.keep(call.adding.planner)
        if call.update:
            self.stepper.make_state(call.update.planner)
        self._finish_trial(call)

    def withdraw(self, call: Call) -> None:
        """Keep the planners of a call that will not be run."""
        if call.adding and self.gradients:
            self.gradients.adder.keep(call.adding.planner)
        if planner := call.update.planner if call.update else call.trial:
            self.stepper.keep(planner)

    def _filled_update(
        self,
        gradients: AccumulatedGradients,
        adding: Stage,
        update: Stage | None,
        applies: bool,
        params: Any,
        grads: Any,
    ) -> Stage | None:
        """Fill the update. For new tensors it is tried at once, to refuse now what the last call would."""
        adder = adding.planner
        if applies and gradients.released:
            gradients.free(gradients.released.difference(adder.dispatcher.leaf_paths()))
        is_known = not adder.uncommitted and gradients.tried_with_rows.issuperset(
            adding.keep_alive.summed_rows
        )
        if not update and is_known:
            return None
        if not update:
            update = Stage(self.stepper.take_planner(), KeepAlive())
            update.planner.skip_options()
        totals = gradients.by_path(adding)
        if not applies:
            totals = {path: totals[path] for path in adder.dispatcher.stepped_paths()}
        has_own_gradients = grads is trees.OWN_GRADIENTS
        update.planner.dispatcher.fill_by_path(update.keep_alive, params, has_own_gradients, totals)
        return update

    def _finish_trial(self, call: Call) -> None:
        if call.trial and self.stepper.storage.on_commit:
            self.stepper.make_state(call.trial)  # A framework's checkpoints learn the state's form from it.
        elif call.trial:
            self.stepper.keep(call.trial)
