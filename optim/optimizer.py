"""The base of every optimizer class."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple

from ..kernels.interface import (
    REQUIRED,
    Algorithm,
    Held,
    StepResult,
    algorithm_of,
    in_new_containers,
    spell_out,
    warn_user,
)
from .checkpoint import file as checkpoint
from .checkpoint.config import config_of, is_ours, register
from .checkpoint.state_dicts import Saved, on_the_host
from .misnomers import meant_option
from .settings import COMMON_DEFAULTS, RESERVED, Live, Rate, Settings, rate_at
from .stepper import Stepper


class Declaration(NamedTuple):
    """What a class is, before it has options."""

    algorithm: Algorithm
    defaults: dict[str, Any]
    name: str


class Optimizer:
    """Keeps the state for a kernel function. To make a class for one of your own:

        class AdaBelief(optim.Optimizer, kernel=adabelief): ...

    That also registers it for `from_config` and `load`, under `name=` or else the class's name.
    """

    _declaration: ClassVar[Declaration | None] = None
    _clip_eps: ClassVar[float] = 0.0  # Added to the norm in the clip factor, as some other systems do.
    _misnomers: ClassVar = frozenset(("learning_rate", "lr_scale"))  # What people may take for an attribute.
    _never_warns_of: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, kernel: Callable[..., None] | None = None, name: str | None = None) -> None:
        super().__init_subclass__()
        if kernel is not None:
            algorithm, declared = algorithm_of(kernel), inspect.signature(kernel).parameters
            for option in RESERVED.intersection(algorithm.defaults):
                raise TypeError(f"{algorithm.name} has an option {option!r}, as every class does; rename it")
            decay = {
                option: declared[option].default for option in ("weight_decay", "decoupled_weight_decay")
            }
            cls._declaration = Declaration(algorithm, {**algorithm.defaults, **COMMON_DEFAULTS, **decay}, "")
            _show_options(cls, cls._declaration.defaults)
        if cls._declaration:
            cls._declaration = cls._declaration._replace(name=name or cls.__name__)
            register(cls, cls._declaration.name)

    def __init__(self, lr: Rate = REQUIRED, **options: Any) -> None:  # type: ignore[assignment]
        algorithm, defaults, _ = declaration_of(type(self))
        given = options if lr is REQUIRED else {"lr": lr, **options}
        settings = Settings(type(self).__name__, algorithm, defaults, given)
        self._stepper = Stepper(algorithm, settings, self._clip_eps, self._never_warns_of)

    def __setattr__(self, name: str, value: Any) -> None:
        # These would have no effect, silently.
        defaults = self._declaration.defaults if self._declaration else {}
        if name in self._misnomers and name not in defaults and is_ours(type(self)):
            meant = meant_option(name, defaults)
            hint = (
                f"this optimizer's option is called {meant}"
                if meant
                else "of the options, only lr can be set"
            )
            raise AttributeError(f"setting {name} would have no effect; {hint}")
        if name != "lr" and name in defaults:
            raise AttributeError(
                f"{name} is fixed; make a new optimizer, and move the state with load_state_dict"
            )
        is_new = is_ours(type(self)) and not hasattr(type(self), name) and name not in vars(self)
        if is_new and (meant := meant_option(name, defaults)):
            warn_user(f"setting {name} has no effect on the steps; this optimizer's option is called {meant}")
        super().__setattr__(name, value)

    def step(self, params: Any, grads: Any, zero_grads: bool = False, *, stream: Any = None) -> StepResult:
        """Update `params` in place: one array, or any nest of dicts, lists and tuples, which `grads` mirrors.

        A None gradient skips its parameter. `zero_grads` clears the gradients in the same pass. On a GPU the
        step is queued on `stream`, or else on the arrays' own current one.
        """
        if self._stepper.first_elements is not None:
            self._refuse_if_sharded("step")
        return self._stepper.step(params, grads, zero_grads, stream)

    def bind(
        self, params: Any, grads: Any, zero_grads: bool = False, *, stream: Any = None
    ) -> Callable[[], StepResult]:
        """Check these buffers now, and return a function that steps them. It keeps them alive."""
        self._refuse_if_sharded("step")
        with self._stepper.lock:
            plan, _ = self._stepper.prepare(Held(), params, grads, zero_grads, stream)
            if not plan.work.job_count:
                warn_user("bind got no gradient, so its steps will change nothing; bind once they exist")
            plan.commit()
            plan.note_gradients()
            self._stepper.keep(plan)
        return partial(
            self.step, in_new_containers(params), in_new_containers(grads), zero_grads, stream=stream
        )

    def reset(self) -> None:
        """Free the state, and start the counts, the schedule and the loss scale over."""
        self._stepper.start_from(Saved({}, {}, {}))

    @property
    def lr(self) -> float:
        """The next step's rate. Setting it replaces a schedule, but not a group's own `lr`."""
        lr = self._stepper.settings.values["lr"]
        return rate_at(lr, self.steps if callable(lr) else 0)

    @lr.setter
    def lr(self, value: Rate) -> None:
        self._stepper.settings.assign("lr", value)

    @property
    def steps(self) -> int:
        """The number of applied steps."""
        return int(self._stepper.read_ledger("steps"))

    @property
    def loss_scale(self) -> float:
        """What to multiply the next loss by: 1 without loss scaling."""
        scale = self._stepper.settings.values["loss_scale"]
        return float(scale(0)) if isinstance(scale, Live) else self._stepper.read_ledger("loss_scale")

    @property
    def state(self) -> dict[str, dict[str, Any]]:
        """The live arrays, as `state[path][slot]`. They may be edited, replaced or deleted between steps."""
        return self._stepper.state.entries

    @state.setter
    def state(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        self._stepper.replace_state(entries)

    def get_config(self) -> dict[str, Any]:
        """The class's name and the options, ready for JSON and for `optim.from_config`."""
        return config_of(type(self), declaration_of(type(self)).name, self._stepper.settings)

    def state_dict(self) -> dict[str, Any]:
        """Copies on the host of the state, under "state", and the counts. Options are in `get_config`."""
        self._refuse_if_sharded("state_dict")
        with self._stepper.lock:
            return on_the_host(self._stepper.live_state_dict(), copy=True)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a copy of `state_dict`. On an error the optimizer stays as it was."""
        self._refuse_if_sharded("load_state_dict")
        self._stepper.load_state_dict(state_dict, copy=True)

    def save(self, file: checkpoint.File) -> None:
        """Write the options, counts and state to one safetensors file, which `optim.load` reads."""
        self._refuse_if_sharded("save")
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
            return self._stepper.settings.as_given(), self.state_dict(), added_by_user

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        options, state_dict, added_by_user = saved
        Optimizer.__init__(self, **options)
        # Unpickled arrays may be read-only, or mapped to a file.
        self._stepper.load_state_dict(state_dict, copy=True, has_the_options=True)
        vars(self).update(added_by_user)

    def _refuse_if_sharded(self, action: str) -> None:
        if self._stepper.first_elements is not None:
            raise TypeError(
                f"this optimizer holds one rank's share of the state; call {action} on its Sharded"
            )


def declaration_of(cls: type[Optimizer]) -> Declaration:
    if cls._declaration is None:
        raise TypeError("Optimizer needs an algorithm: class Mine(optim.Optimizer, kernel=my_kernel)")
    return cls._declaration


def stepper_of(optimizer: Optimizer) -> Stepper:
    return optimizer._stepper


def refuse_assigning(cls: type[Optimizer], names: Iterable[str]) -> None:
    cls._misnomers = cls._misnomers.union(names)


def _show_options(cls: type[Optimizer], defaults: Mapping[str, Any]) -> None:
    """Give the class a signature that lists every option, for `help()`."""
    if "__init__" not in vars(cls):

        def __init__(self: Optimizer, lr: Rate = defaults["lr"], **options: Any) -> None:
            Optimizer.__init__(self, lr, **options)

        cls.__init__ = __init__  # type: ignore[method-assign]
    signature = inspect.signature(cls.__init__)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        shown = {name: signature.empty if value is REQUIRED else value for name, value in defaults.items()}
        vars(cls.__init__)["__signature__"] = spell_out(signature, shown)
