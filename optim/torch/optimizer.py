"""The base of the torch classes."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ...kernels.interface import StepResult, check_torch_device, eager, signals_deferred
from ..checkpoint.config import is_ours
from ..checkpoint.released import renamed_options
from ..foreign_shards import needs_whole_model, partial_model_error
from ..holds import RELINKING, RELOADING
from ..optimizer import Optimizer, declaration_of
from ..settings import Options
from . import attributes, callers, progress, saving, scaled_losses
from .arguments import defaults_for, docstring_for, shown_in_groups, signature_for
from .backward import BackwardHandle, OpenStep
from .dtensors import is_spread, local
from .groups import Groups, shared_names
from .link import Link
from .param_groups import Group, Originals, bounded, by_path, explain, explained
from .state import TorchState

_SKIPPED = StepResult(applied=False)
_GLOBAL_HOOKS = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
_is_profiled = torch.autograd._profiler_enabled
TORCH_CLASSES: dict[type[Optimizer], type["TorchOptimizer"]] = {}


class TorchOptimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """The base of the torch classes, which adds these members to those of `torch.optim.Optimizer`.

    `result` is the last step's `StepResult`. Each option is also an attribute, which stands for that key of
    every param group.
    """

    _original: ClassVar[type[Optimizer]]
    _signature: ClassVar[inspect.Signature]
    _originals: Originals
    # Lightning's wrapper is a subclass that forwards the attributes it lacks. So `__getattr__` gives these
    # their defaults, which the wrapper would find first if the class had them.
    result: StepResult | None  # the last step's `applied`, `grad_norm` and `grad_norms`
    _unwrapped: "TorchOptimizer"
    _link: Link | None
    _open_step: OpenStep | None  # from the first hook of `step_in_backward` until `step`
    _backward: BackwardHandle | None  # the last result of `step_in_backward`
    _is_a_part: bool | None  # of a Partition, which has taken its groups
    _has_share_of_a_model: bool | None  # as under ZeRO

    def __init_subclass__(cls, of: type[Optimizer] | None = None, **others: Any) -> None:
        super().__init_subclass__(**others)
        if of is not None:

            def __init__(self: TorchOptimizer, params: Iterable[Any], *args: Any, **options: Any) -> None:
                TorchOptimizer.__init__(self, params, *args, **options)

            cls._original = of
            cls._originals = Originals((of,))
            cls._signature = signature_for(of)
            cls.__doc__ = docstring_for(of, cls._signature)
            TORCH_CLASSES.setdefault(of, cls)
            first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
            vars(__init__)["__signature__"] = inspect.Signature([first, *cls._signature.parameters.values()])
            cls.__init__ = __init__  # type: ignore[method-assign]

    def __init__(self, params: Iterable[Any], *args: Any, **options: Any) -> None:
        params = bounded(params)
        super().__init__(params, defaults_for(self._original, self._signature, args, options))

    def add_param_group(self, param_group: Group) -> None:
        self._refuse_if_part()
        if callers.is_zero_on_several_ranks():
            self._has_share_of_a_model = True
        if isinstance(param_group, dict):
            # Options of the whole optimizer come from the first group, where they may have been changed.
            for name in shared_names(self._originals) if self.param_groups else ():
                if name in self.param_groups[0]:
                    param_group.setdefault(name, self.param_groups[0][name])
            if "params" in param_group:
                param_group["params"] = bounded(param_group["params"])
        super().add_param_group(param_group)
        try:
            _check_params(param_group["params"], original := self._originals.of(param_group))
            (groups := Groups(self._originals, [*self.param_groups[:-1][:1], param_group])).check()
            self._refuse_partial_sums(groups.stepper.settings)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        for name in shown_in_groups(original):
            param_group[name] = self.param_groups[0].get(name, getattr(groups.optimizers[-1], name))
        if progress.is_needed([param_group], groups.accumulator):
            # A flattened checkpoint needs the same keys in the optimizer that saves and the one that loads.
            self.param_groups[0].setdefault(progress.PROGRESS, "{}")

    def step(self, closure: Callable[[], Any] | None = None, *, mask: Any = None) -> Any:
        """Update each parameter that has a `.grad`.

        Args:
            closure: A function that computes the loss and its gradients. The step returns its result.
            mask: One boolean for each row of those parameters. Only the true rows and their state change.
        """
        # torch's wrappers take longer than a small model's step, so they are used only when needed.
        if eager.is_traced():
            return _eager_step(self, closure, mask)
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or any(_GLOBAL_HOOKS)
            or _is_profiled()
        ):
            return self._hooked_step(closure, mask)
        return self._step(closure, mask)

    step.hooked = True  # type: ignore[attr-defined]

    def _hooked_step(self, closure: Callable[[], Any] | None, mask: Any) -> Any:
        if type(self).step is not TorchOptimizer.step:  # torch has already wrapped the subclass's step.
            return self._step(closure, mask)
        arguments = () if closure is None else (closure,)
        return self.profile_hook_step(type(self)._step)(
            self, *arguments, **{} if mask is None else {"mask": mask}
        )

    def _step(self, closure: Callable[[], Any] | None = None, mask: Any = None) -> Any:
        loss = None
        members = self.__dict__
        if "state" not in members:
            return self._unwrapped._step(closure, mask)
        if closure is not None:
            if not callable(closure):
                raise TypeError(
                    f"step's first argument is a closure, not a {type(closure).__name__}; "
                    "to choose rows, use step(mask=visible)"
                )
            with torch.enable_grad():
                loss = closure()
        if (
            (open_step := members.get("_open_step"))
            and open_step.has_failed()
            and not open_step.has_stand_ins()
        ):
            self._end_failed_step()  # The gradients have been cleared since, so these are another batch's.
        if members.get("_open_step"):
            self._close_step(mask is None and members.get("grad_scale") is None)
            return loss
        if handle := members.get("_backward"):
            handle.before_step()
        if members.get("found_inf"):
            self.result = _SKIPPED
            return loss
        state = members["state"]
        scale = members.get("grad_scale")
        unscale = 1.0 if scale is None else 1 / float(scale)  # On a GPU, reading the scale waits.
        try:
            if not state and self.param_groups[0].get("lr") == 0 and callers.is_checkpoint_probe():
                self._make_state_for_checkpoint()
            else:
                members["result"] = self._current_link().step(state, unscale, mask)
        except (TypeError, ValueError) as error:
            explain(error, self.param_groups)
            raise
        if scale is not None:  # torch's fused classes leave the gradients unscaled too.
            params = by_path(self.param_groups).values()
            if grads := [param.grad.detach() for param in params if param.grad is not None]:
                torch._foreach_mul_([*map(local, grads)], unscale)
        if handle:
            handle.after_step(self._current_link())
        return loss

    def _make_state_for_checkpoint(self) -> None:
        """Make the state with the real rates in the groups, since Rprop's step sizes start at them."""
        for group, rate in zip(self.param_groups, callers.rates_before_probe(), strict=False):
            group["lr"] = rate
        if self._link:
            self._relink(self._link.progress(self.state))
        self._current_link().make_state(self.state)
        self._leave_only_options_in_groups()

    @eager.untraced
    def zero_grad(self, set_to_none: bool = True) -> None:
        self._end_failed_step()
        super().zero_grad(set_to_none)

    @eager.untraced
    def step_in_backward(self) -> BackwardHandle:
        """Have each backward pass step a parameter as soon as it has its gradient, and free that gradient.

        Call `step` after each backward pass as usual: it steps any gradient that is left, and counts.
        The handle's `remove` ends this, and so does the end of `with opt.step_in_backward():`.
        """
        unwrapped = self._unwrapped
        unwrapped._refuse_late_edits()
        link = self._current_link()
        with signals_deferred():  # Hooks that no handle knows of could never be removed.
            handle = BackwardHandle(link, unwrapped._step_in_hook)
            if unwrapped._backward:
                unwrapped._backward.remove()
            unwrapped._backward = handle
        return handle

    def _step_in_hook(self, param: Any) -> None:
        scaled_losses.refuse_running()
        lock = (self._link or self._current_link()).stepper.lock  # Each GPU's hooks run on their own thread.
        with lock, explained(self.param_groups):
            if (open_step := self._open_step) is None or open_step.has_failed():
                self._refuse_late_edits()
                link = self._current_link()
                with signals_deferred():
                    open_step = OpenStep(link, self.param_groups, self.state, self._backward)
                    self._open_step = open_step
            open_step.step(param)

    def _refuse_late_edits(self) -> None:
        has_own_step = type(self).step is not TorchOptimizer.step
        if has_own_step or self._optimizer_step_pre_hooks:
            raise TypeError(
                f"this optimizer has a step {'of its own' if has_own_step else 'pre-hook'}, which would run "
                "after step_in_backward has applied the gradients; edit those in each parameter's "
                "register_hook, and do other work in a step post-hook"
            )

    def _end_failed_step(self) -> None:
        """Close a step whose backward pass has raised. The parameters that it reached keep their update."""
        if (open_step := self._open_step) and open_step.has_failed():
            with signals_deferred():
                self._unwrapped._open_step = None
                open_step.close_as_it_is()

    def _close_step(self, is_plain: bool) -> None:
        unwrapped = self._unwrapped
        with signals_deferred():
            open_step = unwrapped._open_step
            unwrapped._open_step = None
            unwrapped.result = StepResult()
            if open_step:
                with explained(self.param_groups):
                    open_step.close(self.param_groups, self.state, is_plain)
            if unwrapped._backward:
                unwrapped._backward.after_step(self._current_link())

    @eager.untraced
    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Make the parameters hold their averages inside a `with` block, and restore their bits after it."""
        return self._current_link().averaged(self.state)

    def reindex(self, old_param: Any, new_param: Any, index: Any) -> None:
        """Replace a parameter whose rows have been pruned, cloned or added, and make its state follow.

        Args:
            old_param: The parameter that the optimizer has.
            new_param: The parameter that takes its place in its group.
            index: For each new row, the old row whose state it takes, or -1 for fresh state.
        """
        if self._link and self._link.evaluation:
            raise ValueError("the parameters cannot change after eval(); call train() first")
        link = self._current_link()
        link.stepper.check(RELINKING)
        with explained(self.param_groups):
            link.reindex(self.state, old_param, new_param, index)

    @property
    def loss_scale(self) -> float:
        """Return the factor to multiply the next loss by, when `loss_scale` replaces a GradScaler."""
        return self._current_link().stepper.loss_scale()

    def __getattr__(self, name: str) -> Any:
        """Return an attribute's default, an option, or a plain class's property, such as Prodigy's `d`."""
        if name in ("result", "_link", "_open_step", "_backward", "_is_a_part", "_has_share_of_a_model"):
            return None
        if name == "_unwrapped":
            return self
        if name == "_step_supports_amp_scaling":
            return self._unscales_for_itself()
        if not name.startswith("_") and name in attributes.option_names(self._originals):
            return attributes.read(self._originals, self.param_groups, name)
        if name != "_originals" and not hasattr(Optimizer, name):
            for original in self._originals.classes:
                if isinstance(getattr(original, name, None), property):
                    plain = next(plain for plain in link_of(self).optimizers if type(plain) is original)
                    return getattr(plain, name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Write an option to every group, and to the defaults of the groups that are added later."""
        if name.startswith("_") or "param_groups" not in vars(unwrapped := self._unwrapped):
            super().__setattr__(name, value)
            return
        cls = type(unwrapped)
        is_taken = hasattr(cls, name) and name != "loss_scale"
        if name in attributes.option_names(self._originals) and not (
            is_taken and hasattr(getattr(cls, name), "__set__")
        ):
            attributes.write(self._originals, self.param_groups, name, value)
            unwrapped._set_default(name, value)
            if not is_taken and name not in vars(unwrapped):
                return
        elif not is_taken and (is_ours(cls) or cls in TORCH_CLASSES.values()):
            attributes.refuse_misnomer(self._originals, name)
        super().__setattr__(name, value)

    def _set_default(self, name: str, value: Any) -> None:
        self.defaults[name] = value

    def _unscales_for_itself(self) -> bool:
        """Return whether a GradScaler should hand over its scale, and whether it has found an infinity.

        As in torch, only `fused=True` asks for that, since Lightning then refuses to clip. But the scaler
        cannot unscale float16 gradients itself.
        """
        is_fused = any(group.get("fused") for group in self.param_groups)
        if not callers.is_grad_scaler():
            return is_fused
        if self._open_step:
            self._close_step(is_plain=False)
        self.result = _SKIPPED  # The scaler skips a step by not calling it.
        return is_fused or any(
            p.dtype == torch.float16 for group in self.param_groups for p in group["params"]
        )

    @property
    def state(self) -> TorchState:
        unwrapped = self if "state" in vars(self) else self._unwrapped
        if link := unwrapped._link:
            with link.stepper.lock:
                link.mirror.catch_up()
        if any(map(shown_in_groups, set(self._originals.classes))) and callers.is_checkpoint_probe():
            self._leave_only_options_in_groups()
        state: TorchState = vars(unwrapped)["state"]
        return state

    @state.setter
    def state(self, state: TorchState) -> None:
        self._unwrapped.__dict__["state"] = state
        if self._link:
            self._link.mirror.source[0] = state

    def _leave_only_options_in_groups(self) -> None:
        """Take out what we only show there, since a flattened checkpoint must have each key of each group."""
        for group in self.param_groups:
            for name in shown_in_groups(self._originals.of(group)):
                group.pop(name, None)

    def state_dict(self) -> dict[str, Any]:
        def complete(_: TorchOptimizer, packed: dict[str, Any]) -> None:
            entries, first_group, steps = self._to_save()
            for number, group in enumerate(self.param_groups):
                saved = packed["param_groups"][number]
                plain = saving.as_plain_data(
                    self._originals.of(group), saved | (first_group if not number else {}), steps
                )
                packed["param_groups"][number] = plain
                for param, key in zip(group["params"], saved["params"], strict=True):
                    if param in entries:
                        packed["state"][key] = entries[param]

        with self.register_state_dict_post_hook(complete, prepend=True):
            found: dict[str, Any] = super(TorchOptimizer, self._unwrapped).state_dict()
        return found

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load as torch does, but copy the state and cast only to `state_dtype`. Errors change nothing."""

        def protect(_: TorchOptimizer, packed: dict[str, Any]) -> dict[str, Any]:
            return packed | {
                "state": {key: saving.Unchanged(entry) for key, entry in packed["state"].items()}
            }

        self._end_failed_step()
        if self._link:
            self._link.stepper.check(RELOADING)
        with self.register_load_state_dict_pre_hook(protect), explained(self.param_groups):
            super(TorchOptimizer, self._unwrapped).load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        entries, first_group, _ = self._to_save()
        first, *others = self.param_groups
        state = saving.LiveState({**self.state, **entries})
        return {**super().__getstate__(), "state": state, "param_groups": [first | first_group, *others]}

    def __setstate__(self, given: dict[str, Any]) -> None:
        """Restore a pickle or a copy. torch's `load_state_dict` ends here too."""
        members = vars(self)
        present = members.get("param_groups", given["param_groups"])
        groups = saving.loaded_groups(self._originals, given, present)
        is_new = "state" not in members and not isinstance(given["state"], saving.LiveState)
        usable = given["state"] if is_new else members.get("state", {})
        state = saving.loaded_state(self._originals, groups, given["state"], usable)
        was_scaled = given["param_groups"][0].get("loss_scale") is not None
        link = Link(self._originals, groups, state, progress.read(groups, state, was_scaled))
        link.mirror.follow(state)
        link.mirror.show_accumulated()
        link.mark_unused_averages()
        link.follow(groups)
        if "defaults" in given:
            renamed = declaration_of(self._originals.classes[0]).algorithm.renamed_options
            given = given | {"defaults": renamed_options(given["defaults"], renamed)}
        super().__setstate__(
            given | {"state": state, "param_groups": groups, "_link": link, "_open_step": None}
        )

    def _current_link(self) -> Link:
        """Return the link, brought up to date with `param_groups`, or a new one if the parameters changed."""
        if self._open_step:
            self._end_failed_step()
        link = self._link
        groups = self.param_groups
        is_reloaded = link is not None and link.has_other_progress(groups)
        if link and link.watch and not is_reloaded and link.watch.holds(groups):
            return link
        if link is None or is_reloaded or not link.fits(groups):
            self._refuse_if_part()
            if link:
                link.stepper.check(RELINKING)
            state = self.state
            link = self._relink(
                link.progress(state) if link and not is_reloaded else progress.read(groups, state)
            )
        link.follow(groups)
        try:
            self._refuse_partial_sums(link.stepper.settings)
        except ValueError:
            link.watch = None  # The next step must be refused too.
            raise
        return link

    def register_step_pre_hook(self, hook: Callable[..., Any]) -> Any:
        self._refuse_if_part()
        return super().register_step_pre_hook(hook)

    def register_step_post_hook(self, hook: Callable[..., Any]) -> Any:
        self._refuse_if_part()
        return super().register_step_post_hook(hook)

    def _refuse_if_part(self) -> None:
        if self._is_a_part:
            raise TypeError("this optimizer is a part of a Partition, which has the state; use that")

    def _relink(self, saved: progress.SavedProgress) -> Link:
        state = self.state
        former = self._link
        if former:
            former.mirror.scalars.hand_over(state)
        self._unwrapped._open_step = self._open_step  # Each step reads it, and `__getattr__` is slow.
        link = self._unwrapped._link = Link(self._originals, self.param_groups, state, saved)
        link.evaluation = former.evaluation if former else None
        link.mirror.follow(state)
        link.mirror.show_accumulated()
        return link

    def _to_save(self) -> tuple[dict[Any, Any], Group, int]:
        """Return each parameter's state as it is saved, the first group's progress, and the step count."""
        link = link_of(self)
        state = self.state
        link.stepper.check("state_dict")
        saved = link.progress(state)
        totals = saved.gradients.arrays
        count_of = link.mirror.scalars.count_of
        entries = {
            param: saving.saved_entry(state.get(param, {}), param, totals.get(param), count_of(path))
            for path, param in link.params.items()
            if param in state or param in totals
        }
        first_group = progress.for_first_group(self.param_groups, state, saved, link.accumulator)
        return entries, first_group, int(saved.counters["steps"])

    def _refuse_partial_sums(self, settings: Options) -> None:
        for part in settings.parts() if self._has_share_of_a_model else ():
            if cause := needs_whole_model(part.algorithm, settings.values):
                raise partial_model_error(cause, "ZeroRedundancyOptimizer", "torch.nn.utils.clip_grad_norm_")


def _check_params(params: Iterable[Any], original: type[Optimizer]) -> None:
    for param in params:
        if param.device.type not in ("cpu", "cuda", "meta"):
            raise ValueError(f"a parameter is on {param.device}; only the CPU and CUDA are supported")
        if param.is_cuda:
            check_torch_device(param, "a parameter")
        if is_spread(param) and declaration_of(original).algorithm.slots_by_rank:
            raise TypeError(f"{original.__name__} needs whole matrices, which FSDP2 splits among the ranks")


def hand_over(optimizer: TorchOptimizer) -> None:
    """Make an optimizer a part of a Partition, after which it takes no steps of its own."""
    optimizer._link = None
    optimizer._is_a_part = True


def unwrapped(optimizer: TorchOptimizer) -> TorchOptimizer:
    """Return the optimizer itself, or the one inside Lightning's wrapper."""
    return optimizer._unwrapped


def link_of(optimizer: TorchOptimizer) -> Link:
    """Return the link, brought up to date with the groups and the state."""
    link = optimizer._current_link()
    link.mirror.follow(optimizer.state)
    return link


_eager_step = torch.compiler.disable(TorchOptimizer._hooked_step)
