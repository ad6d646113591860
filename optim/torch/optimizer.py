"""The base of the torch classes."""

import collections
import contextlib
import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ...kernels.interface import StepResult, blockwise, hyperparams
from ..optimizer import Optimizer, declaration_of
from . import saving
from .arguments import defaults_for, signature_for
from .dtensors import is_spread
from .groups import Group, Groups
from .link import Link, SavedProgress, by_path
from .state import TorchState

_SKIPPED = StepResult(applied=False)
_PATHS = "The path 'g/k' means param_groups[g]['params'][k]."
_GLOBAL_HOOKS = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
_is_profiled = torch.autograd._profiler_enabled
_ADAPTED: dict[type[Optimizer], type["TorchOptimizer"]] = {}


class TorchOptimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """One of our classes as a `torch.optim.Optimizer`."""

    result: StepResult | None = None  # the last step's `applied`, `grad_norm` and `grad_norms`
    _original: ClassVar[type[Optimizer]]
    _signature: ClassVar[inspect.Signature]
    _link: Link | None = None
    _step_supports_amp_scaling = True  # GradScaler then hands over `grad_scale` and `found_inf`.

    def __init_subclass__(cls, of: type[Optimizer] | None = None, **others: Any) -> None:
        super().__init_subclass__(**others)
        if of is not None:

            def __init__(self: TorchOptimizer, params: Iterable[Any], *args: Any, **options: Any) -> None:
                TorchOptimizer.__init__(self, params, *args, **options)

            cls._original, cls._signature, cls.__doc__ = of, signature_for(of), of.__doc__
            _ADAPTED.setdefault(of, cls)
            first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
            vars(__init__)["__signature__"] = inspect.Signature([first, *cls._signature.parameters.values()])
            cls.__init__ = __init__  # type: ignore[method-assign]

    def __init__(self, params: Iterable[Any], *args: Any, **options: Any) -> None:
        super().__init__(params, defaults_for(self._original, self._signature, args, options))

    def add_param_group(self, param_group: Group) -> None:
        # Options of the whole optimizer come from the first group, where they may have been changed.
        for name in (
            Groups.shared_names(self._original) if self.param_groups and isinstance(param_group, dict) else ()
        ):
            if name in self.param_groups[0]:
                param_group.setdefault(name, self.param_groups[0][name])
        super().add_param_group(param_group)
        try:
            state_dtype = hyperparams.BY_NAME["state_dtype"].check(
                "state_dtype", param_group.get("state_dtype")
            )
            for param in param_group["params"]:
                if param.device.type not in ("cpu", "cuda", "meta"):
                    raise ValueError(f"a parameter is on {param.device}; only the CPU and CUDA are supported")
                if is_spread(param) and declaration_of(self._original).algorithm.derives:
                    raise TypeError(
                        f"{self._original.__name__} needs whole matrices, which FSDP2 splits among the ranks"
                    )
                if is_spread(param) and (codec := blockwise.format_of(state_dtype)):
                    raise ValueError(
                        f"{codec.bits}-bit state cannot be spread by FSDP2, whose checkpoints would cut "
                        "its blocks"
                    )
            Groups(self._original, [*self.param_groups[:-1][:1], param_group])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a `.grad`. Run `closure` first, and return its result."""
        # torch's wrappers take longer than a small model's step, so they are used only when needed.
        if torch.compiler.is_compiling():
            return _eager_step(self, closure)
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or any(_GLOBAL_HOOKS)
            or _is_profiled()
        ):
            return self._hooked_step(closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]

    def _hooked_step(self, closure: Callable[[], Any] | None) -> Any:
        if type(self).step is not TorchOptimizer.step:  # torch has already wrapped the subclass's step.
            return self._step(closure)
        arguments = () if closure is None else (closure,)
        return self.profile_hook_step(TorchOptimizer._step)(self, *arguments)

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss, own = None, vars(self)
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if own.get("found_inf"):
            self.result = _SKIPPED
            return loss
        scale = own.get("grad_scale")
        try:
            self.result = self._current_link().step(own["state"], 1.0 if scale is None else 1 / float(scale))
        except (TypeError, ValueError) as error:
            error.add_note(_PATHS)
            raise
        return loss

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Make the parameters hold their averages inside a `with` block, and restore their bits after it."""
        return self._current_link().averaged(self.state)

    @property
    def loss_scale(self) -> float:
        """Return the factor to multiply the next loss by, when `loss_scale` replaces a GradScaler."""
        return self._current_link().stepper.loss_scale()

    def __getattr__(self, name: str) -> Any:
        """Return a property that the original class adds, such as Prodigy's `d`."""
        member = getattr(self._original, name, None)
        if not isinstance(member, property) or hasattr(Optimizer, name):
            return object.__getattribute__(self, name)
        link = self._current_link()
        link.mirror.follow(self.state)
        return getattr(link.optimizer, name)

    @property
    def state(self) -> TorchState:
        if self._link:
            with self._link.stepper.lock:
                self._link.mirror.catch_up()
        state: TorchState = vars(self)["state"]
        return state

    @state.setter
    def state(self, state: TorchState) -> None:
        self.__dict__["state"] = state
        if self._link:
            self._link.mirror.source[0] = state

    def state_dict(self) -> dict[str, Any]:
        def complete(_: TorchOptimizer, packed: dict[str, Any]) -> None:
            progress, options = self._noted_progress(), declaration_of(self._original).defaults
            steps = int(progress.counters["steps"])
            for group, saved in zip(self.param_groups, packed["param_groups"], strict=True):
                saved.update(saving.as_plain_data(group, options, steps), params=saved["params"])
                for param, key in zip(group["params"], saved["params"], strict=True):
                    if entry := saving.saved_entry(packed["state"].get(key, {}), progress.sums.get(param)):
                        packed["state"][key] = entry

        with self.register_state_dict_post_hook(complete, prepend=True):
            found: dict[str, Any] = super().state_dict()
        return found

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load as torch does, but copy the state and keep its dtype. On an error nothing changes."""

        def protect(_: TorchOptimizer, packed: dict[str, Any]) -> dict[str, Any]:
            return packed | {"state": {key: saving.Unchanged(own) for key, own in packed["state"].items()}}

        if self._link and self._link.stepper.averaging:
            raise ValueError("a state dict cannot be loaded inside `averaged`")
        with self.register_load_state_dict_pre_hook(protect):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        sums, state = self._noted_progress().sums, self.state
        entries = {key: saving.saved_entry(state.get(key, {}), total) for key, total in sums.items()}
        return {**super().__getstate__(), "state": {**state, **entries}}

    def __setstate__(self, given: dict[str, Any]) -> None:
        """Restore the groups and the state. torch's `load_state_dict` calls this too."""
        saved, present = given["param_groups"], vars(self).get("state", {})
        groups = [
            saving.loaded_group(self._original, *pair)
            for pair in zip(saved, vars(self).get("param_groups", saved), strict=True)
        ]
        stepper, paths = (
            Groups(self._original, groups).stepper,
            {p: path for path, p in by_path(groups).items()},
        )
        state: TorchState = collections.defaultdict(dict)
        for key, entry in given["state"].items():
            entry = entry.entry if isinstance(entry, saving.Unchanged) else entry
            if key in paths:
                entry = saving.loaded_entry(entry, key, paths[key], present.get(key, {}), stepper)
            state[key] = entry
        link = Link(self._original, groups, saving.take_progress(groups, state))
        link.mirror.follow(state)
        super().__setstate__(given | {"state": state, "param_groups": groups, "_link": link})

    def _current_link(self) -> Link:
        link, groups = self._link, self.param_groups
        if link and link.watch and link.watch.holds(groups):
            return link
        if link is None or not link.fits(groups):
            if link and link.stepper.averaging:
                raise ValueError("the parameters cannot change inside `averaged`")
            progress = link.progress() if link else saving.take_progress(groups, self.state)
            if link:
                link.mirror.catch_up()
            link = self._link = Link(self._original, groups, progress)
        link.follow(groups)
        return link

    def _noted_progress(self) -> SavedProgress:
        link = self._current_link()
        link.mirror.follow(self.state)
        saving.note_progress(self.param_groups, self.state, progress := link.progress(), link.stepper)
        return progress


_eager_step = torch.compiler.disable(TorchOptimizer._hooked_step)


def adapt(cls: type[Optimizer]) -> type[TorchOptimizer]:
    """Return the `torch.optim.Optimizer` for a class of your own: `adapt(AdaBelief)(model.parameters())`."""
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise TypeError(f"adapt takes a subclass of fusestep.optim.Optimizer, not {cls!r}")
    if cls.step is not Optimizer.step:
        raise TypeError(f"{cls.__name__} has a step of its own, which a torch class would not call")
    if cls in _ADAPTED:
        return _ADAPTED[cls]

    def __reduce_ex__(self: TorchOptimizer, protocol: Any) -> Any:
        """Pickle through the original class, since no module has the adapted class under its name."""
        is_adapted = type(self) is adapt(cls)
        return (
            (unpickle_adapted, (cls,), self.__getstate__())
            if is_adapted
            else object.__reduce_ex__(self, protocol)
        )

    members = {"__module__": cls.__module__, "__reduce_ex__": __reduce_ex__}
    return types.new_class(cls.__name__, (TorchOptimizer,), {"of": cls}, lambda body: body.update(members))


def unpickle_adapted(cls: type[Optimizer]) -> TorchOptimizer:
    return object.__new__(adapt(cls))
