"""The base of every optimizer class."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

from ..kernels.api import options as check
from ..kernels.api.declare import spell_out
from ..kernels.codegen import verdict as ledger
from ..kernels.codegen.definition import REQUIRED, Algorithm
from ..kernels.codegen.verdict import STEPS, Gate, StepResult, Sums
from . import tree
from .checkpoint import file as checkpoint
from .checkpoint import state_dicts as snapshot
from .checkpoint.config import config_of, is_ours, register
from .locks import step_lock
from .planner import Prepared, rate_at
from .settings import COMMON_DEFAULTS, RESERVED, DynamicScale, Rate, Settings, rate
from .state import State


class Optimizer:
    """Keeps the state for a kernel function. To make a class for one of your own:

        class AdaBelief(optim.Optimizer, kernel=adabelief): ...

    That also registers it for `from_config` and `load`, under `name=` or else the class's name.
    """

    _algorithm: ClassVar[Algorithm]
    _defaults: ClassVar[dict[str, Any]] = {}
    _name: ClassVar[str]
    _clip_eps: ClassVar[float] = 0.0  # Added to the norm in the clip factor, as some other systems do.
    _misnomers: ClassVar = frozenset(("learning_rate", "lr_scale"))  # What people may take for an attribute.
    _never_warns_of: ClassVar[tuple[str, ...]] = ()
    _prepared: Prepared | None
    _state: State
    _gate: Gate

    def __init_subclass__(cls, kernel: Callable[..., None] | None = None, name: str | None = None) -> None:
        super().__init_subclass__()
        if kernel is not None:
            algorithm = getattr(kernel, "_algorithm", None)
            if not isinstance(algorithm, Algorithm):
                raise TypeError(f"kernel must be a function made by kernels.algorithm, not {kernel!r}")
            for option in RESERVED.intersection(algorithm.defaults):
                raise TypeError(f"{algorithm.name} has an option {option!r}, as every class does; rename it")
            cls._algorithm, declared = algorithm, inspect.signature(kernel).parameters
            decay = {
                option: declared[option].default for option in ("weight_decay", "decoupled_weight_decay")
            }
            cls._defaults = {**cls._algorithm.defaults, **COMMON_DEFAULTS, **decay}
            _show_options(cls)
        if cls._defaults:
            cls._name = name or cls.__name__
            register(cls, cls._name)

    def __init__(self, lr: Rate = REQUIRED, **options: Any) -> None:  # type: ignore[assignment]
        if not self._defaults:
            raise TypeError("Optimizer needs an algorithm: class Mine(optim.Optimizer, kernel=my_kernel)")
        given = options if lr is REQUIRED else {"lr": lr, **options}
        self._settings = Settings(type(self).__name__, self._algorithm, self._defaults, given)
        values = self._settings.values
        self._guarded = (
            values["skip_nonfinite"] or values["clip_norm"] is not None or values["loss_scale"] is not None
        )
        self._lock = step_lock()
        self._first_elements: dict[str, int] | None = None  # Set while Sharded owns this optimizer.
        self._start_from(State({}, {}), {})

    def __setattr__(self, name: str, value: Any) -> None:
        # These would have no effect, silently.
        if name in self._misnomers and name not in self._defaults and is_ours(type(self)):
            raise AttributeError(f"setting {name} would have no effect; of the options, only lr can be set")
        if name != "lr" and name in self._defaults:
            raise AttributeError(
                f"{name} is fixed; make a new optimizer, and move the state with load_state_dict"
            )
        super().__setattr__(name, value)

    def step(self, params: Any, grads: Any, zero_grads: bool = False, *, stream: Any = None) -> StepResult:
        """Update `params` in place: one array, or any nest of dicts, lists and tuples, which `grads` mirrors.

        A None gradient skips its parameter. `zero_grads` clears the gradients in the same pass. On a GPU the
        step is queued on `stream`, or else on the arrays' own current one.
        """
        if self._first_elements is not None:
            self._refuse_if_sharded("step")
        with self._lock:
            held: list[Any] = []  # Keeps every array alive while the kernel runs without the GIL.
            return self._apply(self._prepare(params, grads, zero_grads, held, stream), held, stream)

    def bind(
        self, params: Any, grads: Any, zero_grads: bool = False, *, stream: Any = None
    ) -> Callable[[], StepResult]:
        """Check these buffers now, and return a function that steps them. It keeps them alive."""
        self._refuse_if_sharded("step")
        params, grads = tree.flatten(params, "params").rebuilt(), tree.flatten(grads, "grads").rebuilt()
        with self._lock:
            prepared = self._prepare(params, grads, zero_grads, [], stream)
            prepared.plan.choose_streams([], stream)
        if not prepared.step_offsets:
            warnings.warn(
                "bind got no gradient, so its steps will change nothing; bind once they exist", stacklevel=2
            )
        return partial(self.step, params, grads, zero_grads, stream=stream)

    def reset(self) -> None:
        """Free the state, and start the counts, the schedule and the loss scale over."""
        with self._lock:
            self._start_from(State({}, {}), {})

    @property
    def lr(self) -> float:
        """The next step's rate. Setting it replaces a schedule, but not a group's own `lr`."""
        lr = self._settings.values["lr"]
        return rate_at(lr, self.steps if callable(lr) else 0)

    @lr.setter
    def lr(self, value: Rate) -> None:
        with self._lock:
            self._settings.values["lr"] = rate("lr", value)

    @property
    def steps(self) -> int:
        """The number of applied steps."""
        return int(self._ledger_cell(STEPS))

    @property
    def loss_scale(self) -> float:
        """What to multiply the next loss by: 1 without loss scaling."""
        return self._ledger_cell(ledger.LOSS_SCALE)

    @property
    def state(self) -> dict[str, dict[str, Any]]:
        """The live arrays, as `state[path][slot]`. They may be edited, replaced or deleted between steps."""
        return self._state.entries

    @state.setter
    def state(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        with self._lock:
            self._settle()
            self._prepared, self._state = None, State(entries, self._state.counts)

    def get_config(self) -> dict[str, Any]:
        """The class's name and the options, ready for JSON and for `optim.from_config`."""
        return config_of(type(self), self._name, self._settings)

    def state_dict(self) -> dict[str, Any]:
        """Copies on the host of the state, under "state", and the counts. Options are in `get_config`."""
        self._refuse_if_sharded("state_dict")
        return self._snapshot(copy=True)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a copy of `state_dict`. On an error the optimizer stays as it was."""
        self._refuse_if_sharded("load_state_dict")
        self._restore(state_dict, copy=True)

    def save(self, file: checkpoint.File) -> None:
        """Write the options, counts and state to one safetensors file, which `optim.load` reads."""
        self._refuse_if_sharded("save")
        with self._lock:
            checkpoint.write(file, self.get_config(), self._snapshot(copy=False))

    def __repr__(self) -> str:
        changed = {
            name: value
            for name, value in self._options().items()
            if name == "lr" or value != self._defaults[name]
        }
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in changed.items())})"

    def __getstate__(self) -> tuple[Any, ...]:
        with self._lock:
            added_by_user = {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}
            return self._options(), self.state_dict(), added_by_user

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        options, state_dict, added_by_user = saved
        Optimizer.__init__(self, **options)
        self._restore(state_dict, copy=True)  # Unpickled arrays may be read-only, or mapped to a file.
        vars(self).update(added_by_user)

    def _options(self) -> dict[str, Any]:
        return {**self._settings.values, "groups": self._settings.groups or None}

    def _prepare(self, params: Any, grads: Any, zero_grads: bool, held: list[Any], stream: Any) -> Prepared:
        """A plan that points at these arrays, with this step's rates. Everything that can be refused is."""
        prepared = self._prepared
        if (
            prepared is not None
            and prepared.reusable
            and prepared.zero_grads is zero_grads
            and not self._state.changes.seen
        ):
            try:
                lists = (prepared.params_like(params), prepared.grads_like(grads), prepared.state_leaves)
            except (ValueError, RecursionError):
                prepared = None
            else:
                held.append(lists)
                if not prepared.plan.refresh(lists, held):
                    prepared = None
        else:
            prepared = None
        if prepared is None:
            return self._prepare_afresh(params, grads, check.flag("zero_grads", zero_grads), held, stream)
        if (lr := self._settings.values["lr"]) is not prepared.written_lr:
            prepared.set_rates(lr, self.steps if callable(lr) or prepared.has_group_schedule else 0)
        return prepared

    def _prepare_afresh(
        self, params: Any, grads: Any, zero_grads: bool, held: list[Any], stream: Any
    ) -> Prepared:
        self._settle()
        self._prepared = None
        parts = (self._algorithm, self._settings, self._state, self._gate)
        prepared = Prepared(*parts, params, grads, zero_grads, self._first_elements or {})
        prepared.set_rates(self._settings.values["lr"], self.steps)
        prepared.plan.choose_streams([], stream)  # A bad stream is refused before any state is stored.
        for key, message in prepared.concerns().items():
            if key not in self._warned_of:
                self._warned_of.add(key)
                warnings.warn(message, stacklevel=4)
        prepared.commit(held)
        self._prepared = prepared
        return prepared

    def _apply(
        self, prepared: Prepared, held: list[Any], stream: Any, combine: Callable[[Sums], Sums] | None = None
    ) -> StepResult:
        if self._guarded:
            result = prepared.plan.guarded_update(held, stream, combine)
        else:
            result = prepared.plan.update(self._gate.ledger[STEPS] + 1, 1.0, held, stream)
        if not prepared.reusable:
            prepared.clear_row_values()
        return result

    def _settle(self) -> None:
        """Bring each path's count up to date. While one plan is in use, only the optimizer's count moves."""
        steps = self.steps
        if self._prepared is not None:
            self._state.counts.update(
                {path: steps + offset for path, offset in self._prepared.step_offsets.items()}
            )

    def _ledger_cell(self, index: int) -> float:
        with self._lock:
            self._gate.catch_up()
            return self._gate.ledger[index]

    def _snapshot(self, copy: bool) -> dict[str, Any]:
        with self._lock:
            self._settle()
            if warning := self._state.missing_counts(self._state.entries, self.steps):
                warnings.warn(warning, stacklevel=3)
            return snapshot.take(self._algorithm, self._settings, self._state, self._gate, copy)

    def _restore(self, state_dict: Any, copy: bool) -> None:
        with self._lock:
            self._start_from(*snapshot.read(state_dict, self._algorithm, self._settings, self._state, copy))

    def _start_from(self, state: State, progress: Mapping[int, float]) -> None:
        gate, scale = Gate(), self._settings.values["loss_scale"]
        cells = {
            ledger.CLIP_NORM: self._settings.values["clip_norm"] or math.inf,
            ledger.CLIP_EPS: self._clip_eps,
        }
        if isinstance(scale, DynamicScale):
            cells |= {
                ledger.GROWTH: scale.growth,
                ledger.BACKOFF: scale.backoff,
                ledger.INTERVAL: scale.interval,
            }
            cells |= {ledger.LOSS_SCALE: scale.initial, **progress}
        else:  # A fixed scale is an option, which no loaded state overrides.
            cells |= {**progress, ledger.LOSS_SCALE: scale or 1.0}
        for index, value in cells.items():
            gate.ledger[index] = value
        self._prepared = None
        self._state, self._gate, self._warned_of = state, gate, set(self._never_warns_of)

    def _refuse_if_sharded(self, action: str) -> None:
        if self._first_elements is not None:
            raise TypeError(
                f"this optimizer holds one rank's share of the state; call {action} on its Sharded"
            )


_OWN_ATTRIBUTES = (
    "_settings",
    "_guarded",
    "_lock",
    "_first_elements",
    "_prepared",
    "_state",
    "_gate",
    "_warned_of",
)


def _show_options(cls: type[Optimizer]) -> None:
    """Give the class a signature that lists every option, for `help()`."""
    if "__init__" not in vars(cls):

        def __init__(self: Optimizer, lr: Rate = cls._defaults["lr"], **options: Any) -> None:
            Optimizer.__init__(self, lr, **options)

        cls.__init__ = __init__  # type: ignore[method-assign]
    signature = inspect.signature(cls.__init__)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        defaults = {
            name: signature.empty if value is REQUIRED else value for name, value in cls._defaults.items()
        }
        vars(cls.__init__)["__signature__"] = spell_out(signature, defaults)
