"""Steps each parameter during the backward pass, as soon as it has its gradient, and frees that gradient."""

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ...kernels.interface import signals_deferred
from ..foreign_shards import instances_of
from ..optimizer import declaration_of
from ..scopes import Scope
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
# Each hooked parameter's handle, by its id, since `swap_tensors` refuses a tensor that has a weak reference.
_HOOKED_BY: "weakref.WeakValueDictionary[int, BackwardHandle]" = weakref.WeakValueDictionary()


class BackwardHandle(Scope):
    """The hooks of `step_in_backward`. They last until `remove`, or until the end of a `with` block."""

    def __init__(self, link: Link, step: Callable[[Any], None]) -> None:
        check_options(link.stepper.settings)
        _refuse_data_parallel(link)
        self._step = weakref.WeakMethod(step)  # A parameter must not keep its optimizer alive.
        self._hooks: dict[Any, Any] = {}
        self._is_removed = False
        self._awaits_step = True  # `step` may come after the block.
        self.is_abandoned = False  # by an exception that left the `with` block
        self._successor: Callable[[], BackwardHandle | None] = lambda: None
        scaled_losses.watch()
        self._hook_new(link)

    def remove(self) -> None:
        with signals_deferred():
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
        """Free every gradient, and take on the parameters that have been added, replaced or unfrozen."""
        if self._awaits_step or not self._is_removed:
            for param in link.params.values():
                param.grad = None
        self._awaits_step = False
        if not self._is_removed:
            with signals_deferred():
                self._hook_new(link)

    def _hook_new(self, link: Link) -> None:
        for param in self._hooks.keys() - set(link.params.values()):
            self._hooks.pop(param).remove()
        new = [param for param in link.params.values() if param.requires_grad and param not in self._hooks]
        for param in new:
            if not param.is_leaf:  # It can take no hook, so `step` applies its gradient.
                continue
            if (earlier := _HOOKED_BY.get(id(param))) and param in earlier._hooks:
                earlier._unhook()  # Its hook would run first, and free the gradient.
                earlier._successor = weakref.ref(self)
            self._hooks[param] = param.register_post_accumulate_grad_hook(partial(_call_if_alive, self._step))
            _HOOKED_BY[id(param)] = self

    def _leave(self, has_failed: bool) -> None:
        self.is_abandoned |= has_failed
        self.remove()


class _BackwardPass:
    """The running backward pass. Autograd calls its callbacks if it finishes, and frees them if it fails."""

    def __init__(self) -> None:
        self._is_finished = torch._C._current_graph_task_id() == -1  # FSDP2 may call a hook by itself.
        finish = self._finish
        self._callback = weakref.ref(finish)
        if not self._is_finished:
            torch.autograd.Variable._execution_engine.queue_callback(finish)

    def has_failed(self) -> bool:
        return self._callback() is None and not self._is_finished

    def _finish(self) -> None:
        self._is_finished = True


class OpenStep:
    """A step that a backward pass has begun, and that the optimizer's `step` will close."""

    def __init__(
        self, link: Link, groups: Sequence[Group], state: TorchState, handle: BackwardHandle | None
    ) -> None:
        if link.is_evaluating():
            raise ValueError(
                "step_in_backward cannot step after eval(); call train() before the forward pass"
            )
        _refuse_data_parallel(link)
        _CLEARED.add(link)
        self._link = link
        self._handle = handle
        self._alive = link.mirror.follow(state)
        self._paths = {id(param): path for path, param in link.params.items()}
        self._names = names_by_path(groups)
        self._options = _options_in(groups, link)
        self._first_pass = _BackwardPass()
        self._split_step = SplitStep(link.accumulator)
        self._split_step.open()

    def has_failed(self) -> bool:
        """Return whether an exception has cut this step short, so that no `step` need be coming.

        A later pass does not count, since the second pass of a GAN's loop fails by our own refusal.
        """
        return bool(self._handle and self._handle.is_abandoned) or self._first_pass.has_failed()

    def has_stand_ins(self) -> bool:
        return any(type(param.grad) is SpentGradient for param in self._link.params.values())

    def close_as_it_is(self) -> None:
        """Count the step if it has moved any weight, and leave the gradients that it has not used."""
        for path in self._split_step.paths:
            if type((param := self._link.params[path]).grad) is SpentGradient:
                param.grad = None
        self._split_step.close()
        self._link.mirror.scalars.show_step()
        self._link.show_in_groups()

    def step(self, param: Any) -> None:
        if (path := self._paths.get(id(param))) is None or param.grad is None:
            return
        if path in self._split_step.paths:
            raise second_pass_error(path)
        wait_for_offload(param.grad)
        spent = stand_in_for(param, self._names.get(path, path))
        try:
            self._link.step_some(self._split_step, {path: param})
            param.grad = spent
        except BaseException:
            if path in self._split_step.paths:  # Ctrl-C must not leave a gradient to be applied twice.
                param.grad = spent
            raise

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


@torch.compiler.disable  # type: ignore[untyped-decorator]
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
