"""The base of every optimizer class."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial, wraps
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from ..kernels.interface import (
    Algorithm,
    KeepAlive,
    StepResult,
    checks,
    declare,
    definition,
    eager,
    trees,
)
from . import averaging, reindexing
from .accumulation import Accumulator
from .checkpoint import file as checkpoint, state_dicts
from .checkpoint.config import config_of, register
from .checkpoint.released import renamed_options
from .holds import whole_of
from .options import COMMON_DEFAULTS, Rate, meant_option, shown
from .settings import Settings
from .split_step import SplitStep
from .stepper import Stepper
from .subclasses import may_use_new_attribute

_OURS = ("_stepper", "_accumulator")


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


class StepCounts(Mapping[str, int]):
    """`opt.counts`: each tensor's step count, to read or set."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def __getitem__(self, path: str) -> int:
        with self._stepper.lock:
            state = self._stepper.state
            if path not in state.entries and path not in state.counted:
                raise KeyError(path)
            return state.counts.of(path)

    def __setitem__(self, path: str, count: Any) -> None:
        self.update({path: count})

    def update(self, counts: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        with self._stepper.lock:
            checked = [(path, *self._checked(path, count)) for path, count in dict(counts).items()]
            for path, count, keeps_carried in checked:
                self._stepper.state.set_count(path, count, keeps_carried)

    def _checked(self, path: str, given: Any) -> tuple[int, bool]:
        """Return a new count, and whether the path's carried numbers still hold with it."""
        if not isinstance(path, str):
            raise TypeError(f"a path is a string, such as '0' or 'encoder/w', not {path!r}")
        count = checks.count(f"the count of {path!r}", given)
        settings = self._stepper.settings
        before = self._stepper.state.counts.of(path)
        if count == before or not settings.has_part_for(path):
            return count, True
        algorithm = settings.part_for(path).algorithm
        if algorithm.needs_carried and 0 < count < before:
            raise ValueError(
                f"{algorithm.name} also keeps numbers between steps, which a lower count would not undo; "
                f"restore a copy.deepcopy of state[{path!r}], which has them all, or load a state dict"
            )
        return count, algorithm.needs_carried  # Any others are worked out again from the count.

    def __iter__(self) -> Iterator[str]:
        state = self._stepper.state
        return iter([*state.entries, *state.preset_counts()])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self))


class Optimizer:
    """The base of every optimizer class. It keeps the state and the step counts for a kernel function.

    Each option is also an attribute, which you can read or set between steps.

    To make a class for a kernel function of your own, subclass this with `kernel=`. That also registers the
    class for `from_config` and `load`, under `name=` or else its own name.

    Example:
        >>> from fusestep import kernels, optim
        >>> class Mine(optim.Optimizer, kernel=kernels.lion): ...
        >>> Mine(0.1)
        Mine(lr=0.1)
    """

    _stepper: Stepper
    _accumulator: Accumulator
    _declaration: ClassVar[Declaration | None] = None
    _clip_eps: ClassVar[float] = 0.0  # Some other systems add this to the norm in the clip factor.
    _foreign_names: ClassVar = frozenset[str]()  # the options' names in the system that it reproduces

    def __init_subclass__(cls, kernel: Callable[..., None] | None = None, name: str | None = None) -> None:
        super().__init_subclass__()
        if kernel is not None:
            algorithm = declare.algorithm_of(kernel)
            declared = inspect.signature(kernel).parameters
            decay = {
                option: declared[option].default for option in ("weight_decay", "decoupled_weight_decay")
            }
            cls._declaration = Declaration(algorithm, {**algorithm.defaults, **COMMON_DEFAULTS, **decay}, "")
            _show_options(cls, cls._declaration.defaults)
        if cls._declaration:
            cls._declaration = cls._declaration._replace(name=name or cls.__name__)
            register(cls, cls._declaration.name, cls._declaration.algorithm.renamed_options)

    def __init__(self, lr: Rate = definition.REQUIRED, **options: Any) -> None:  # type: ignore[assignment]
        algorithm, defaults, _ = declaration_of(type(self))
        given = options if lr is definition.REQUIRED else {"lr": lr, **options}
        settings = Settings(type(self).__name__, algorithm, defaults, given)
        start_with(self, Stepper(settings, self._clip_eps))

    def __getattr__(self, name: str) -> Any:
        """Return the value that an option will have in the next step."""
        if (stepper := vars(self).get("_stepper")) and name == "groups" and self._declaration:
            return MappingProxyType({key: _read_only(options) for key, options in stepper.settings.groups})
        if stepper and name in stepper.settings.values:
            return self._option(name)
        if isinstance(getattr(type(self), name, None), property):  # The property's own error says more.
            return object.__getattribute__(self, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        defaults = self._declaration.defaults if self._declaration else {}
        if name != "lr" and name in defaults:
            return assign(self, name, value)
        if not (name.startswith("_") or hasattr(type(self), name) or name in vars(self)):
            refuse_misnomer(self, name, type(self))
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
        if eager.is_traced():
            return eager.call_untraced(Optimizer.step, self, params, grads, zero_grads, stream=stream)
        if grads is trees.OWN_GRADIENTS:
            params = trees.gathered(params)
        accumulator = self._accumulator
        stepper = accumulator.stepper
        with stepper.lock:
            if stepper.holders:
                stepper.check("step")
                if isinstance(split_step := stepper.holders[-1], SplitStep):
                    return split_step.step(params, grads, zero_grads, stream)
            return accumulator.step(params, grads, zero_grads, stream, 1.0)

    @eager.untraced
    def bind(
        self, params: Any, grads: Any = trees.OWN_GRADIENTS, zero_grads: bool = False, *, stream: Any = None
    ) -> Callable[[], StepResult]:
        """Check the arguments of `step` now, and return a function that keeps them and steps them."""
        params = trees.gathered(params) if (are_own := grads is trees.OWN_GRADIENTS) else params
        with self._stepper.lock:
            self._stepper.check("step")
            call = self._accumulator.prepare(KeepAlive(), params, grads, zero_grads, stream)
            dispatcher = next(filter(None, (call.adding, call.update))).planner.dispatcher
            if not are_own and dispatcher.leaf_paths() and not dispatcher.task_paths():
                raise ValueError(
                    "bind got no gradient, so its steps would change nothing; bind once they exist, or use "
                    "bind(params), which reads each .grad afresh"
                )
            missed_gradient = dispatcher.pairing.note_bound_gradients()
            self._accumulator.make_state(call)
        bound = partial(
            self.step,
            trees.in_new_containers(params, are_own),
            trees.in_new_containers(grads),
            zero_grads,
            stream=stream,
        )
        if missed_gradient is None:
            return bound

        @eager.untraced
        def checked_step() -> StepResult:
            if error := missed_gradient():
                raise error
            return bound()

        return checked_step

    @eager.untraced
    def averaged(self, params: Any) -> AbstractContextManager[None]:
        """Make `params` hold their averages inside a `with` block, and restore their exact bits after it."""
        return averaging.Averaged(self._stepper, params).opened()

    @eager.untraced
    def in_parts(self) -> AbstractContextManager[None]:
        """Make the calls of `step` inside a `with` block one step, so each gradient can be freed at once.

        The parts share one count and one place in each schedule, and give the bits of a whole step.
        """
        return SplitStep(self._accumulator).opened()

    def reindex(self, path: str, new_param: Any, index: Any) -> None:
        """Make the state follow a parameter whose rows have been pruned, cloned or added.

        Rows are the first axis. The state keeps its step count.

        Args:
            path: The parameter's path, such as `"encoder/w"`.
            new_param: The parameter, with its new rows.
            index: For each new row, the old row whose state it takes, or -1 for fresh state.
        """
        self._stepper.check("reindex")
        reindexing.reindex(self._accumulator, path, new_param, index)

    def reset(self) -> None:
        """Free the state, and start the counts, the schedule and the loss scale over."""
        with self._stepper.lock:
            self._stepper.check("reset")
            state_dicts.start_from(self._accumulator, state_dicts.Saved({}, {}, {}))

    @property
    def lr(self) -> float:
        """Return the next step's learning rate. Setting it replaces a schedule, but not a group's `lr`."""
        rate: float = self._option("lr")
        return rate

    @lr.setter
    def lr(self, value: Rate) -> None:
        self._stepper.settings.parts()[0].set_rate(value)

    @property
    def steps(self) -> int:
        """Return the number of applied steps."""
        return whole_of(self._stepper)[0].steps()

    @steps.setter
    def steps(self, value: int) -> None:
        with self._stepper.lock:
            self._stepper.check("steps")
            self._stepper.state.counts.write(steps=checks.count("steps", value))

    @property
    def loss_scale(self) -> float:
        """Return the factor to multiply the next loss by, which is 1 without loss scaling."""
        return whole_of(self._stepper)[0].loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: Any) -> None:
        assign(self, "loss_scale", value)

    @property
    def state(self) -> dict[str, dict[str, Any]]:
        """Return the live arrays, as `state[path][slot]`. Edit, replace or delete them between steps."""
        self._stepper.check("state")
        return self._stepper.state.entries

    @state.setter
    def state(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        with self._stepper.lock:
            self._stepper.check("replace state")
            self._stepper.replace_state(self._stepper.state.with_entries(entries))

    @property
    def counts(self) -> StepCounts:
        """Return each tensor's own step count, as `counts[path]`, which you can set too."""
        self._stepper.check("counts")
        return StepCounts(self._stepper)

    @counts.setter
    def counts(self, counts: Mapping[str, int]) -> None:
        self.counts.update(counts)

    def get_config(self) -> dict[str, Any]:
        """Return the class's name and the options, ready for JSON and for `optim.from_config`."""
        return config_of(type(self), declaration_of(type(self)).name, self._stepper.settings)

    def state_dict(self) -> dict[str, Any]:
        """Return the counts and, under "state", host copies of the state. Options are in `get_config`."""
        with self._stepper.lock:
            self._stepper.check("state_dict")
            return state_dicts.on_the_host(state_dicts.take(self._accumulator), copy=True)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a copy of `state_dict`. On an error the optimizer stays as it was."""
        state_dicts.load(self._accumulator, state_dict, copy=True)

    def save(self, file: checkpoint.File) -> None:
        """Write the options, counts and state to one safetensors file, which `optim.load` reads."""
        with self._stepper.lock:
            self._stepper.check("save")
            checkpoint.write(file, self.get_config(), state_dicts.take(self._accumulator))

    def __repr__(self) -> str:
        changed = {
            name: value
            for name, value in self._stepper.settings.as_given().items()
            if name == "lr" or value not in (declaration_of(type(self)).defaults[name], [])
        }
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in changed.items())})"

    def __getstate__(self) -> tuple[Any, ...]:
        with self._stepper.lock:
            added_by_user = {name: value for name, value in vars(self).items() if name not in _OURS}
            saved = self.state_dict()
            saved["state"] = _OwnCopy(saved["state"])
            return self._stepper.settings.as_given(), saved, added_by_user

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        options, state_dict, added_by_user = saved
        self._restore_options(options)
        # Unpickled arrays may be read-only, or mapped to a file.
        must_copy = not isinstance(state_dict["state"], _OwnCopy)
        state_dicts.load(self._accumulator, state_dict, must_copy, has_the_options=True)
        vars(self).update(added_by_user)

    def _restore_options(self, options: Mapping[str, Any]) -> None:
        renamed = declaration_of(type(self)).algorithm.renamed_options
        Optimizer.__init__(self, **renamed_options(options, renamed))

    def _option(self, name: str) -> Any:
        return shown(self._stepper.settings.next_value(name, lambda: self.steps))


def _read_only(options: Mapping[str, Any]) -> Mapping[str, Any]:
    return MappingProxyType({name: shown(value) for name, value in options.items()})


def declaration_of(cls: type[Optimizer]) -> Declaration:
    if cls._declaration is None:
        raise TypeError("Optimizer needs an algorithm: class Mine(optim.Optimizer, kernel=my_kernel)")
    return cls._declaration


def stepper_of(optimizer: Optimizer) -> Stepper:
    return optimizer._stepper


def accumulator_of(optimizer: Optimizer) -> Accumulator:
    return optimizer._accumulator


def start_with(optimizer: Optimizer, stepper: Stepper) -> None:
    optimizer._stepper = stepper
    optimizer._accumulator = Accumulator(stepper)


def assign(optimizer: Optimizer, name: str, value: Any) -> None:
    if (stepper := vars(optimizer).get("_stepper")) is None:
        raise AttributeError(f"{name} is an option, so it cannot be set before `Optimizer.__init__` has run")
    whole = stepper
    if stepper.holders:
        stepper.check(name)
        whole, _ = whole_of(stepper)
    stepper.assign(name, value, has_state=bool(whole.state.entries))


def refuse_misnomer(optimizer: Optimizer, name: str, owner: type) -> None:
    """Refuse a new attribute of `owner` that has another library's name for an option."""
    if (stepper := vars(optimizer).get("_stepper")) is None:
        return
    options = dict.fromkeys(option for part in stepper.settings.parts() for option in part.as_given())
    meant = meant_option(name, options)
    if (meant or name in optimizer._foreign_names) and not may_use_new_attribute(owner):
        hint = f"the option is called {meant}" if meant else f"the options are {', '.join(options)}"
        raise AttributeError(f"setting {name} would have no effect; {hint}")


def refuse_assigning(cls: type[Optimizer], names: Iterable[str]) -> None:
    """Make it an error to assign any of `names` on an instance of `cls`, unless it is an option."""
    cls._foreign_names = cls._foreign_names.union(names)


def _explaining_two_rates(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a constructor, so that torch's form `Adam(params, lr=1e-3)` gets a better error than Python's."""

    @wraps(init)
    def checked(self: Optimizer, *args: Any, **options: Any) -> None:
        if args and "lr" in options:
            raise TypeError(
                "lr was given twice, since it is the first argument; parameters are passed to `step`, not "
                "here. The classes of fusestep.optim.torch take them as torch's do"
            )
        init(self, *args, **options)

    return checked


def _show_options(cls: type[Optimizer], defaults: Mapping[str, Any]) -> None:
    """Give the class a signature that lists every option, for `help()`."""
    if "__init__" not in vars(cls):

        def __init__(self: Optimizer, lr: Rate = defaults["lr"], **options: Any) -> None:
            Optimizer.__init__(self, lr, **options)

        cls.__init__ = __init__  # type: ignore[method-assign]
    signature = inspect.signature(cls.__init__)
    if [*signature.parameters][1:2] == ["lr"]:
        cls.__init__ = _explaining_two_rates(cls.__init__)  # type: ignore[method-assign]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        listed = {
            name: signature.empty if value is definition.REQUIRED else value
            for name, value in defaults.items()
        }
        vars(cls.__init__)["__signature__"] = declare.unannotated(declare.spell_out(signature, listed))
