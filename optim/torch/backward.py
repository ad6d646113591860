"""Steps each parameter during the backward pass, as soon as it has its gradient, and frees that gradient."""

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..foreign_shards import instances_of
from ..optimizer import declaration_of
from ..split_step import SplitStep, check_options
from . import scaled_losses
from .attributes import comparable
from .dtensors import wait_for_offload
from .link import Link
from .param_groups import Group, names_by_path
from .spent import SpentGradient, second_pass_error, stand_in_for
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
        self._successor: Callable[[], BackwardHandle | None] = lambda: None
        scaled_losses.watch()
        self._hook_new(link)

    def remove(self) -> None:
        self._is_removed = True
        self._unhook()

    def before_step(self) -> None:
        """Refuse to step while the gradients go to another optimizer."""
        if (
            not self._is_removed
            and (successor := self._successor())
            and successor._hooks
            and successor._step()
        ):
            raise ValueError(
                "another optimizer has taken over some of these parameters with step_in_backward, and uses "
                "up their gradients; remove() its handle, or give each parameter to only one optimizer"
            )

    def _unhook(self) -> None:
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
                earlier._unhook()  # Its hook would run first, and free the gradient.
                earlier._successor = weakref.ref(self)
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
        self._names = names_by_path(groups)
        self._options = _options_in(groups, link)
        self._split_step = SplitStep(link.accumulator)
        self._split_step.open()

    def step(self, param: Any) -> None:
        if (path := self._paths.get(id(param))) is None or param.grad is None:
            return
        if path in self._split_step.paths:
            raise second_pass_error(path)
        wait_for_offload(param.grad)
        spent = stand_in_for(param, self._names.get(path, path))
        self._link.step_some(self._split_step, {path: param})
        param.grad = spent

    def close(self, groups: Sequence[Group], state: TorchState, is_plain: bool) -> None:
        """Step and free the gradients that are left. `is_plain` is false if `step` got a mask or a scale."""
        link = self._link
        try:
            for param in link.params.values():
                if type(param.grad) is SpentGradient:
                    param.grad = None
            if not is_plain:
                raise ValueError(
                    "step_in_backward has stepped already, so a mask or a GradScaler comes too late; use a "
                    "plain step"
                )
            self._refuse_late_options(groups)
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

    def _refuse_late_options(self, groups: Sequence[Group]) -> None:
        for before, now in zip(self._options, _options_in(groups, self._link), strict=False):
            if late := [name for name in before if before[name] != now[name]]:
                raise ValueError(
                    f"{late[0]} was changed between the backward pass and step(), but step_in_backward had "
                    "already used the old value; set it before the backward pass"
                )


def refuse_scaled_loss() -> None:
    if scaled_losses.is_running():
        raise ValueError(
            "step_in_backward cannot be used with a GradScaler, which unscales and checks the gradients only "
            "after the backward pass; train in bfloat16 with no scaler, or use a plain step"
        )


def _call_if_alive(step: weakref.WeakMethod[Any], param: Any) -> None:
    if method := step():
        method(param)


def _options_in(groups: Sequence[Group], link: Link) -> list[dict[str, Any]]:
    return [
        {name: comparable(group.get(name, off)) for name, off in declaration_of(type(plain)).defaults.items()}
        for group, plain in zip(groups, link.optimizers, strict=False)
    ]


def _refuse_data_parallel(link: Link) -> None:
    """Refuse parameters whose hooks would see one rank's gradient. DDP leaves no mark on them."""
    if link in _CLEARED or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    ours = set(link.params.values())
    wrappers = instances_of(torch.nn.parallel.DistributedDataParallel)
    if "deepspeed" in sys.modules:
        wrappers += instances_of(sys.modules["deepspeed"].DeepSpeedEngine)
    if any(not ours.isdisjoint(wrapper.parameters()) for wrapper in wrappers) or any(
        getattr(param, "_fsdp_flattened", False) for param in ours
    ):
        raise ValueError(
            "step_in_backward would step gradients that DDP, FSDP1 or DeepSpeed has yet to average; use "
            "FSDP2, or a plain step"
        )
