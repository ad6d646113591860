"""`eval` and `train`, by which trainers ask a schedule-free optimizer for the weights to evaluate with."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ...kernels.interface import signals_deferred, trees
from ..averaging import Source, Swap
from .dtensors import local
from .link import Link
from .optimizer import TorchOptimizer, link_of, unwrapped

_Gradients = dict[int, tuple[weakref.ref[Any], int]]  # each one and the count of its edits, by its id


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
            unwrapped(self).__dict__["_grads_before_eval"] = _gradients(link)

    def train(self) -> None:
        """Put the training weights back. They have their exact bits, unless state was loaded since `eval`."""
        link = link_of(self)
        if link.is_evaluating():
            _turn(link, self.state, is_evaluating=True, undo=link.evaluation)
            link.evaluation = None
            members = unwrapped(self).__dict__
            before = members.get("_grads_before_eval", {})
            members["_grads_of_eval"] = {
                key: seen for key, seen in _gradients(link).items() if not _is_among(seen[0](), before)
            }

    def __setstate__(self, given: dict[str, Any]) -> None:
        super().__setstate__(given)  # Loading may do what `eval` does.
        self.__dict__.setdefault("_grads_before_eval", _gradients(link_of(self)))

    def _step(self, closure: Callable[[], Any] | None = None, mask: Any = None) -> Any:
        link = link_of(self)
        members = unwrapped(self).__dict__
        grads = (param.grad for param in link.params.values() if param.grad is not None)
        if link.is_evaluating():
            in_eval = [grad for grad in grads if not _is_among(grad, members.get("_grads_before_eval", {}))]
        elif of_eval := members.get("_grads_of_eval"):  # Zeros are what `zero_grad` may have left.
            in_eval = [grad for grad in grads if _is_among(grad, of_eval) and local(grad).any()]
        else:
            return super()._step(closure, mask)
        loss = None
        if closure is not None:
            in_eval = [grad for grad in in_eval if local(grad).any()]
            ScheduleFree.train(self)  # A subclass may have given the name another meaning.
            with torch.enable_grad():
                loss = closure()
        if not _gradients(link).keys().isdisjoint(map(id, in_eval)):
            raise ValueError(
                "this schedule-free optimizer is stepped on a gradient that was taken after eval(), at the "
                "averaged weights; call train() on it before the forward pass"
            )
        ScheduleFree.train(self)
        members.pop("_grads_of_eval", None)
        super()._step(None, mask)
        return loss


def _gradients(link: Link) -> _Gradients:
    grads = [param.grad for param in link.params.values() if param.grad is not None]
    return {id(grad): (weakref.ref(grad), grad._version) for grad in grads}


def _is_among(grad: Any, gradients: _Gradients) -> bool:
    if id(grad) not in gradients:
        return False
    known, version = gradients[id(grad)]
    return version == grad._version and known() is grad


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
