"""The base of every optimizer class."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from ..kernels.interface import (
    Algorithm,
    KeepAlive,
    StepResult,
    checks,
    declare,
    definition,
    trees,
    warn_user,
)
from . import averaging, reindexing
from .checkpoint import file as checkpoint
from .checkpoint.config import config_of, is_ours, register
from .checkpoint.state_dicts import Saved, on_the_host
from .counts import StepCounts
from .misnomers import meant_option
from .options import FEATURE_DEFAULTS, RESERVED, Rate, common_defaults
from .settings import Settings
from .stepper import Stepper


class Declaration(NamedTuple):
    """A class's algorithm, its default options, and the name that it is registered under."""

    algorithm: Algorithm
    defaults: dict[str, Any]
    name: str


class _OwnCopy(dict[str, Any]):
    """State that was copied for `copy` or `deepcopy`, which need not copy it again. It pickles as a dict."""

    def __deepcopy__(self, memo: Any) -> "_OwnCopy":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Optimizer:
    """The base of every optimizer class. It keeps the state and the step counts for a kernel function.

    Each option is also an attribute, which you can read or set between steps. `counts[path]` is a tensor's
    own step count, which you can set too.

    To make a class for a kernel function of your own, subclass this with `kernel=`. That also registers the
    class for `from_config` and `load`, under `name=` or else its own name.

    Example:
        >>> from fusestep import kernels, optim
        >>> class Mine(optim.Optimizer, kernel=kernels.lion): ...
        >>> Mine(0.1)
        Mine(lr=0.1)
    """

    # Each path's own step count, to read or set. `__getattr__` gives it, so a subclass may have its own.
    counts: StepCounts
    _declaration: ClassVar[Declaration | None] = None
    _clip_eps: ClassVar[float] = 0.0  # Some other systems add this to the norm in the clip factor.
    _misnomers: ClassVar = frozenset(("learning_rate", "lr_scale"))  # names that it is an error to assign
    _never_warns_of: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, kernel: Callable[..., None] | None = None, name: str | None = None) -> None:
        super().__init_subclass__()
        if kernel is not None:
            algorithm, declared = declare.algorithm_of(kernel), inspect.signature(kernel).parameters
            for option in RESERVED.intersection(algorithm.defaults):
                raise TypeError(f"{algorithm.name} has an option {option!r}, as every class does; rename it")
            decay = {
                option: declared[option].default for option in ("weight_decay", "decoupled_weight_decay")
            }
            cls._declaration = Declaration(
                algorithm, {**algorithm.defaults, **common_defaults(algorithm), **decay}, ""
            )
            _show_options(cls, cls._declaration.defaults)
        if cls._declaration:
            cls._declaration = cls._declaration._replace(name=name or cls.__name__)
            register(cls, cls._declaration.name)

    def __init__(self, lr: Rate = definition.REQUIRED, **options: Any) -> None:  # type: ignore[assignment]
        algorithm, defaults, _ = declaration_of(type(self))
        given = options if lr is definition.REQUIRED else {"lr": lr, **options}
        settings = Settings(type(self).__name__, algorithm, defaults, given)
        self._stepper = Stepper(settings, self._clip_eps, self._never_warns_of)

    def __getattr__(self, name: str) -> Any:
        """Return the value that an option will have in the next step."""
        if (stepper := vars(self).get("_stepper")) and name == "groups":
            return MappingProxyType({key: MappingProxyType(own) for key, own in stepper.settings.groups})
        if stepper and name in stepper.settings.values:
            return stepper.option(name)
        if stepper and name == "counts":
            self._refuse_if_owned("state_dict")
            return StepCounts(stepper)
        if isinstance(getattr(type(self), name, None), property):  # The property's own error says more.
            return object.__getattribute__(self, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        defaults = self._declaration.defaults if self._declaration else {}
        if name != "lr" and name in defaults and not self._is_a_subclasses_own(name):
            return self._stepper.assign(name, value)
        # Assigning another library's name for an option would silently have no effect.
        if name in self._misnomers and name not in defaults and is_ours(type(self)):
            meant = meant_option(name, defaults)
            hint = (
                f"this optimizer's option is called {meant}"
                if meant
                else f"its options are {', '.join(defaults)}"
            )
            raise AttributeError(f"setting {name} would have no effect; {hint}")
        is_new = is_ours(type(self)) and not hasattr(type(self), name) and name not in vars(self)
        if is_new and (meant := meant_option(name, defaults)):
            warn_user(f"setting {name} has no effect on the steps; this optimizer's option is called {meant}")
        if is_new and name == "counts":
            warn_user(
                "setting counts has no effect on the steps, and hides them; use opt.counts.update instead"
            )
        super().__setattr__(name, value)

    def step(
        self, params: Any, grads: Any = trees.OWN_GRADIENTS, zero_grads: bool = False, *, stream: Any = None
    ) -> StepResult:
        """Update `params` in place, and return a `StepResult`.

        Args:
            params: An array, or a nest of dicts, lists and dataclasses of arrays.
            grads: The gradients, nested in the same way. None skips a parameter. If this is left out, each
                parameter's own `.grad` is used, as in `step(model.parameters())`.
            zero_grads: Set the gradients to 0 in the same pass, even if the step is skipped.
            stream: The CUDA stream to queue the step on. The default is the arrays' current stream.
        """
        if self._stepper.is_owned:
            self._refuse_if_owned("step")
        return self._stepper.step(
            trees.gathered(params) if grads is trees.OWN_GRADIENTS else params, grads, zero_grads, stream
        )

    def bind(
        self, params: Any, grads: Any = trees.OWN_GRADIENTS, zero_grads: bool = False, *, stream: Any = None
    ) -> Callable[[], StepResult]:
        """Check the arguments of `step` now, and return a function that keeps them and steps them."""
        self._refuse_if_owned("step")
        params = trees.gathered(params) if (are_own := grads is trees.OWN_GRADIENTS) else params
        with self._stepper.lock:
            call = self._stepper.prepare(KeepAlive(), params, grads, zero_grads, stream)
            dispatcher = next(filter(None, (call.adding, call.update))).plan.dispatcher
            if not are_own and not dispatcher.task_paths():
                warn_user("bind got no gradient, so its steps will change nothing; bind once they exist")
            dispatcher.warnings.note_gradients()
            self._stepper.make_state(call)
        return partial(
            self.step,
            trees.in_new_containers(params, are_own),
            trees.in_new_containers(grads),
            zero_grads,
            stream=stream,
        )

    @contextlib.contextmanager
    def averaged(self, params: Any) -> Iterator[None]:
        """Make `params` hold their averages inside a `with` block, and restore their exact bits after it."""
        self._refuse_if_owned("averaged")
        with averaging.averaged(self._stepper, params, self._stepper.state.entries):
            yield

    @contextlib.contextmanager
    def in_parts(self) -> Iterator[None]:
        """Make the calls of `step` inside a `with` block one step, so each gradient can be freed at once.

        The parts share one count and one place in each schedule, and give the bits of a whole step.
        """
        self._refuse_if_owned("step")
        self._stepper.open_parts()
        try:
            yield
        finally:
            self._stepper.close_parts()

    def reindex(self, path: str, new_param: Any, index: Any) -> None:
        """Make the state follow a parameter whose rows have been pruned, cloned or added.

        Rows are the first axis. The state keeps its formats and its step count.

        Args:
            path: The parameter's path, such as `"encoder/w"`.
            new_param: The parameter, with its new rows.
            index: For each new row, the old row whose state it takes, or -1 for fresh state.
        """
        self._refuse_if_owned("reindex")
        reindexing.reindex(self._stepper, path, new_param, index)

    def reset(self) -> None:
        """Free the state, and start the counts, the schedule and the loss scale over."""
        self._refuse_if_part("reset")
        self._stepper.start_from(Saved({}, {}, {}))

    @property
    def lr(self) -> float:
        """Return the next step's learning rate. Setting it replaces a schedule, but not a group's `lr`."""
        rate: float = self._stepper.option("lr")
        return rate

    @lr.setter
    def lr(self, value: Rate) -> None:
        self._stepper.assign("lr", value)

    @property
    def steps(self) -> int:
        """Return the number of applied steps."""
        return int(self._stepper.read_counters("steps"))

    @steps.setter
    def steps(self, value: int) -> None:
        self._refuse_if_part("steps")
        with self._stepper.lock:
            self._stepper.state.counts.write(steps=checks.count("steps", value))

    @property
    def loss_scale(self) -> float:
        """Return the factor to multiply the next loss by, which is 1 without loss scaling."""
        return self._stepper.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: Any) -> None:
        self._stepper.assign("loss_scale", value)

    @property
    def state(self) -> dict[str, dict[str, Any]]:
        """Return the live arrays, as `state[path][slot]`. Edit, replace or delete them between steps."""
        self._refuse_if_part("state")
        return self._stepper.state.entries

    @state.setter
    def state(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        self._stepper.replace_state(entries)

    def get_config(self) -> dict[str, Any]:
        """Return the class's name and the options, ready for JSON and for `optim.from_config`."""
        return config_of(type(self), declaration_of(type(self)).name, self._stepper.settings)

    def state_dict(self) -> dict[str, Any]:
        """Return the counts and, under "state", host copies of the state. Options are in `get_config`."""
        self._refuse_if_owned("state_dict")
        self._stepper.warn_if_saved_while_averaged()
        with self._stepper.lock:
            return on_the_host(self._stepper.live_state_dict(), copy=True)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a copy of `state_dict`. On an error the optimizer stays as it was."""
        self._refuse_if_owned("load_state_dict")
        self._stepper.load_state_dict(state_dict, copy=True)

    def save(self, file: checkpoint.File) -> None:
        """Write the options, counts and state to one safetensors file, which `optim.load` reads."""
        self._refuse_if_owned("save")
        self._stepper.warn_if_saved_while_averaged()
        with self._stepper.lock:
            checkpoint.write(file, self.get_config(), self._stepper.live_state_dict())

    def __repr__(self) -> str:
        changed = {
            name: value
            for name, value in self._stepper.settings.as_given().items()
            if name == "lr" or value != declaration_of(type(self)).defaults[name]
        }
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in changed.items())})"

    def __getstate__(self) -> tuple[Any, ...]:
        with self._stepper.lock:
            added_by_user = {name: value for name, value in vars(self).items() if name != "_stepper"}
            saved = self.state_dict()
            saved["state"] = _OwnCopy(saved["state"])
            return self._stepper.settings.as_given(), saved, added_by_user

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        options, state_dict, added_by_user = saved
        Optimizer.__init__(self, **options)
        take_over(self, state_dict)
        vars(self).update(added_by_user)

    def _is_a_subclasses_own(self, name: str) -> bool:
        """Return whether `name` is a subclass's own attribute, and not our feature of the same name.

        A subclass may implement its own `ema`, say. It keeps the name as long as our feature is off.
        """
        if name not in FEATURE_DEFAULTS or name not in declaration_of(type(self)).algorithm.features:
            return False
        if "_stepper" not in vars(self) or name in vars(self):
            return True
        members = [item for cls in type(self).__mro__ if not is_ours(cls) for item in vars(cls).items()]
        is_used = any(
            key == name or name in getattr(getattr(own, "__code__", None), "co_names", ())
            for key, own in members
        )
        return is_used and self._stepper.settings.values[name] == FEATURE_DEFAULTS[name]

    def _refuse_if_part(self, action: str) -> None:
        if self._stepper.whole():
            raise TypeError(f"this optimizer is a part of a Partition, which has the state; use its {action}")

    def _refuse_if_owned(self, action: str) -> None:
        self._refuse_if_part(action)
        if self._stepper.shares is not None:
            raise TypeError(
                f"this optimizer holds one rank's share of the state; call {action} on its Sharded"
            )


def declaration_of(cls: type[Optimizer]) -> Declaration:
    if cls._declaration is None:
        raise TypeError("Optimizer needs an algorithm: class Mine(optim.Optimizer, kernel=my_kernel)")
    return cls._declaration


def stepper_of(optimizer: Optimizer) -> Stepper:
    return optimizer._stepper


def take_over(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> None:
    """Load the state of a pickle or a copy. Unpickled arrays may be read-only, or mapped to a file."""
    must_copy = not isinstance(state_dict["state"], _OwnCopy)
    stepper_of(optimizer).load_state_dict(state_dict, must_copy, has_the_options=True)


def refuse_assigning(cls: type[Optimizer], names: Iterable[str]) -> None:
    """Make it an error to assign any of `names` on an instance of `cls`, unless it is an option."""
    cls._misnomers = cls._misnomers.union(names)


def _show_options(cls: type[Optimizer], defaults: Mapping[str, Any]) -> None:
    """Give the class a signature that lists every option, for `help()`."""
    if "__init__" not in vars(cls):

        def __init__(self: Optimizer, lr: Rate = defaults["lr"], **options: Any) -> None:
            Optimizer.__init__(self, lr, **options)

        cls.__init__ = __init__  # type: ignore[method-assign]
    signature = inspect.signature(cls.__init__)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        shown = {
            name: signature.empty if value is definition.REQUIRED else value
            for name, value in defaults.items()
        }
        vars(cls.__init__)["__signature__"] = declare.unannotated(declare.spell_out(signature, shown))
