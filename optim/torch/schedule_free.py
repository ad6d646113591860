"""`eval` and `train`, by which trainers ask a schedule-free optimizer for the weights to evaluate with."""

from collections.abc import Callable
from typing import Any

from ...kernels.interface import signals_deferred, trees
from ..averaging import Source, Swap
from .link import Link
from .optimizer import TorchOptimizer, link_of


class ScheduleFree(TorchOptimizer):
    """The base of the torch classes that train on other weights than those to evaluate with.

    Each parameter's `pull` leads from the weights that it holds to the other ones. It is negative in training
    and positive after `eval`, so whatever saves the state also saves the mode.
    """

    def eval(self) -> None:
        """Put the averaged weights in the model, until `train`. A checkpoint from either mode resumes."""
        link = link_of(self)
        if swap := _turn(link, self.state, is_evaluating=False):
            link.evaluation = swap

    def train(self) -> None:
        """Put the training weights back. They have their exact bits, unless state was loaded since `eval`."""
        link = link_of(self)
        if link.evaluation or link.mirror.scalars.has_any_positive("pull"):
            _turn(link, self.state, is_evaluating=True, undo=link.evaluation)
            link.evaluation = None

    def _step(self, closure: Callable[[], Any] | None = None, mask: Any = None) -> Any:
        if (link := link_of(self, follows_state=False)).evaluation:
            link.stepper.usage.warn_once(
                "step in eval",
                "this schedule-free optimizer is stepped after eval(), so its gradient is that of the "
                "averaged weights; call train() on it before the forward pass",
            )
        ScheduleFree.train(self)  # A subclass may have given the name another meaning.
        return super()._step(closure, mask)


def _turn(link: Link, state: Any, is_evaluating: bool, undo: Swap | None = None) -> Swap | None:
    """Move the weights that are in this mode to the other, and return the swap that did it."""
    stepper = link.stepper
    slots = stepper.settings.parts()[0].algorithm.evaluation_slots
    (anchor,) = (name for name, is_anchor in slots.items() if is_anchor)
    pulls = {path: stepper.state.counts.carried_by(path).get("pull") for path in stepper.state.entries}
    sources = {
        path: Source(anchor, pull) for path, pull in pulls.items() if pull and (pull > 0) == is_evaluating
    }
    if not sources and not undo:
        return None
    stepper.check("eval")
    swap = undo or Swap(stepper, trees.leaves_by_path(link.local_params()), stepper.state.entries, sources)
    with stepper.lock, signals_deferred():
        swap.restore() if undo else swap.apply()
        for path in sources:
            pull = state[link.params[path]]["pull"]
            pull.fill_(1 - 1 / (1 - pull.item()))
    return swap
