"""Steps each parameter during the backward pass, as soon as it has its gradient, and frees that gradient."""

import gc
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...kernels.interface import warn_user
from ..split_step import SplitStep, check_options
from .dtensors import wait_for_offload
from .link import Link
from .param_groups import Group
from .state import TorchState

# The links whose parameters have been through a backward pass, and are known not to be DDP's.
_CLEARED: weakref.WeakSet[Link] = weakref.WeakSet()
_HOOKED_BY = WeakIdKeyDictionary()  # each hooked parameter's handle, as a weak reference


class BackwardHandle:
    """The hooks of `step_in_backward`. They last until `remove`, or until the end of a `with` block."""

    def __init__(self, link: Link, step: Callable[[Any], None]) -> None:
        check_options(link.stepper.settings)
        _refuse_data_parallel(link)
        self._step = weakref.WeakMethod(step)  # A parameter must not keep its optimizer alive.
        self._hooks: dict[Any, Any] = {}
        self._is_removed = False
        self._hook_new(link)

    def remove(self) -> None:
        self._is_removed = True
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def after_step(self, link: Link) -> None:
        """Take on the parameters that have been added, replaced or unfrozen, and free their gradients."""
        if not self._is_removed:
            for param in self._hook_new(link):
                param.grad = None

    def _hook_new(self, link: Link) -> list[Any]:
        for param in self._hooks.keys() - set(link.params.values()):
            self._hooks.pop(param).remove()
        new = [param for param in link.params.values() if param.requires_grad and param not in self._hooks]
        for param in new:
            if (earlier := _HOOKED_BY.get(param, lambda: None)()) and param in earlier._hooks:
                earlier.remove()  # Its hook would run first, and free the gradient.
                if earlier._step() not in (None, self._step()):
                    warn_user("another optimizer was stepping these parameters in backward, and has stopped")
            self._hooks[param] = param.register_post_accumulate_grad_hook(partial(_call_if_alive, self._step))
            _HOOKED_BY[param] = weakref.ref(self)
        return new

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


class OpenStep:
    """A step that a backward pass has begun, and that the optimizer's `step` will close."""

    def __init__(self, link: Link, groups: Sequence[Group], state: TorchState) -> None:
        if link.evaluation or link.mirror.scalars.has_any_positive("pull"):
            raise ValueError(
                "step_in_backward cannot step after eval(); call train() before the forward pass"
            )
        _refuse_data_parallel(link)
        _CLEARED.add(link)
        self._link, self._alive = link, link.mirror.follow(state)
        self._paths = {id(param): path for path, param in link.params.items()}
        self._options = _options_in(groups, link)
        self._split_step = SplitStep(link.accumulator)
        self._split_step.open()

    def step(self, param: Any) -> None:
        if (path := self._paths.get(id(param))) is None or param.grad is None:
            return
        if path in self._split_step.paths:
            raise ValueError(
                f"parameter {path!r} has been stepped already, so step_in_backward cannot take a second "
                "backward pass before step(); to accumulate, use it only around the last one, and give "
                "checkpoint use_reentrant=False"
            )
        wait_for_offload(param.grad)
        self._link.step_some(self._split_step, {path: param})
        param.grad = None

    def close(self, groups: Sequence[Group], state: TorchState, is_plain: bool) -> None:
        """Step and free the gradients that are left. `is_plain` is false if `step` got a mask or a scale."""
        link = self._link
        try:
            if not is_plain:
                raise ValueError(
                    "step_in_backward cannot be used with a GradScaler or a mask, and has stepped already "
                    "without either; if the loss was scaled, the weights are damaged and must be reloaded"
                )
            self._alive = link.mirror.follow(state)
            left = {path: param for path, param in link.params.items() if param.grad is not None}
            if again := sorted(self._split_step.paths.intersection(left)):
                raise ValueError(
                    f"parameter {again[0]!r} has a gradient again after step_in_backward has stepped it, as "
                    "from a second backward pass or from DDP; that gradient has not been applied"
                )
            if left:
                link.step_some(self._split_step, left)
            for param in left.values():
                param.grad = None
        finally:
            self._split_step.close()
            link.show_in_groups()
        for (_, name), _ in _options_in(groups, link).items() - self._options.items():
            link.stepper.usage.warn_once(
                "late option",
                f"{name} was changed between the backward pass and step(), but step_in_backward had already "
                "used the old value; set it before the backward pass",
            )


def _call_if_alive(step: weakref.WeakMethod[Any], param: Any) -> None:
    if method := step():
        method(param)


def _options_in(groups: Sequence[Group], link: Link) -> dict[tuple[int, str], str]:
    """Return each group's options as text, which also shows a tensor that is changed in place."""
    names = {name for part in link.stepper.settings.parts() for name in part.values}
    return {
        (number, name): repr(value.tolist() if torch.is_tensor(value) else value)
        for number, group in enumerate(groups)
        for name, value in group.items()
        if name in names
    }


def _with_subclasses(cls: type[object]) -> Iterable[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


def _refuse_data_parallel(link: Link) -> None:
    """Refuse parameters whose hooks would see one rank's gradient. DDP leaves no mark on them."""
    if link in _CLEARED or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    ours, kind = set(link.params.values()), torch.nn.parallel.DistributedDataParallel
    wrappers = [found for found in gc.get_referrers(*_with_subclasses(kind)) if issubclass(type(found), kind)]
    if any(not ours.isdisjoint(wrapper.parameters()) for wrapper in wrappers) or any(
        getattr(param, "_fsdp_flattened", False) for param in ours
    ):
        raise ValueError(
            "step_in_backward would step gradients that DDP or FSDP1 has yet to average; use FSDP2, or a "
            "plain step"
        )
