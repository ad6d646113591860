"""`algorithm`: the decorator that turns two small functions and a signature into a fused kernel."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Literal, ParamSpec, TypedDict, cast, get_args

from numpy.typing import NDArray

from .. import hyperparams
from ..common.checks import Check, Choice
from ..common.work import MAX_SLOTS
from ..definition import REQUIRED, Algorithm, Options
from ..slots import Slot
from ..sums import Sums
from . import njit
from .function import GUARDS, Caller
from .generated import define, variables_for

Buffers = Any  # one buffer, or a list of them
Step = int | Sequence[int]  # counted from 1: one number for all tensors, or one for each
Each = float | Sequence[float] | NDArray[Any]  # likewise
Broadcast = Any  # a number, or an array that broadcasts to each parameter
Arguments = ParamSpec("Arguments")


class Common(TypedDict, total=False):
    """The keywords of every kernel function."""

    weight_decay: Each
    decoupled_weight_decay: bool
    maximize: bool
    grad_scale: float
    clip_value: float | None
    clip_norm: float | None
    skip_nonfinite: bool
    lr_scale: Broadcast
    bounds: Any  # None, or a pair of the same
    cautious_decay: bool
    ema: Buffers
    ema_decay: float | None
    zero_grads: bool
    rounding: str | None
    seed: int
    residual: Buffers
    dtype: Any
    stream: Any


_KEYWORDS = hyperparams.keywords(hyperparams.KERNEL) | GUARDS | {"stream": None}
_MAY_BE_REPEATED = frozenset(
    (
        "weight_decay",
        "decoupled_weight_decay",
        "maximize",
        "grad_scale",
        "clip_value",
        "zero_grads",
        "rounding",
        "seed",
        "residual",
        "dtype",
        "stream",
    )
)


def spell_out(signature: inspect.Signature, defaults: Mapping[str, Any]) -> inspect.Signature:
    """Replace `**common` by its keywords, so that `help()` shows them."""
    declared = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    extra = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in defaults.items()
        if name not in signature.parameters
    ]
    return signature.replace(parameters=declared + extra)


def unannotated(signature: inspect.Signature) -> inspect.Signature:
    """Return the signature without its types, which `help()` would spell out at great length."""
    return inspect.Signature(
        [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    )


def _forwarder(name: str, signature: inspect.Signature, caller: Caller) -> Callable[..., None]:
    """Return a function with exactly this signature, so that the interpreter itself binds the arguments."""
    parameters = signature.parameters.values()
    variables = variables_for(signature.parameters)
    first_keyword = next(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
    # The guards are tested here, since a call without them takes only a microsecond.
    is_guarded = " or ".join(f"{variables[guard]} is not {off!r}" for guard, off in GUARDS.items())
    given = f"({', '.join(variables[argument] for argument in caller.order)})"
    guards = ", ".join(variables[guard] for guard in GUARDS)
    body = f"return guarded({given}, {guards}) if {is_guarded} else call({given})"
    function = define(name, variables, [body], first_keyword, call=caller.call, guarded=caller.call_guarded)
    optional = [p for p in parameters if p.default is not p.empty]
    function.__defaults__ = tuple(p.default for p in optional if p.kind is not p.KEYWORD_ONLY)
    function.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is p.KEYWORD_ONLY}
    return function


def _words_in(annotation: Any) -> list[str]:
    """Return the strings that a `Literal` annotation allows, including one nested in a union."""
    return [
        word
        for member in get_args(annotation)
        for word in ([member] if type(member) is str else _words_in(member))
    ]


def _check_in(parameter: inspect.Parameter) -> Check | None:
    """Return the check that an option's annotation gives, as `Annotated[..., check]` or a `Literal`."""
    for detail in getattr(parameter.annotation, "__metadata__", ()):
        if isinstance(detail, Check):
            return detail
    words = tuple(_words_in(parameter.annotation))
    return Choice(words, may_be_none=parameter.default is None) if words else None


def algorithm_of(kernel: Any) -> Algorithm:
    if not isinstance(found := getattr(kernel, "_algorithm", None), Algorithm):
        raise TypeError(f"kernel must be a function made by kernels.algorithm, not {kernel!r}")
    return found


def kernels_in(module: ModuleType) -> dict[str, Callable[..., None]]:
    return {name: value for name, value in vars(module).items() if hasattr(value, "_algorithm")}


def _refuse_reserved_names(
    name: str, declared: inspect.Signature, slots: Mapping[str, Slot], is_ours: bool
) -> None:
    taken = {
        *declared.parameters,
        *(option for slot in slots.values() for option in (slot.when, slot.initial)),
    }
    # A signature may repeat these, to give them other defaults.
    repeated = {p.name for p in declared.parameters.values() if p.kind is p.KEYWORD_ONLY} & _MAY_BE_REPEATED
    if not is_ours and (clashes := sorted(hyperparams.RESERVED & taken - repeated)):
        raise TypeError(
            f"{name} has an option or slot {clashes[0]!r}, as every kernel function or class does; "
            f"rename it, and pass renamed={{{clashes[0]!r}: new_name}} so that its checkpoints still load"
        )


def algorithm(
    coefficients: Callable[..., Any],
    rule: Callable[..., Any],
    *,
    slots: Mapping[str, Slot] | None = None,
    check: Callable[[Options], None] | None = None,
    needs_step: Callable[[Options], bool] | None = None,
    defaults: Common | None = None,
    carries: Sequence[str] = (),
    sums: Sums | None = None,
    decays: bool | Literal["masked", "unless cautious"] = False,
    rates: Sequence[str] = (),
    renamed: Mapping[str, str] | None = None,
) -> Callable[[Callable[Arguments, None]], Callable[Arguments, Any]]:
    """Make a kernel function, for every dtype and both devices, out of the signature that it decorates.

    The signature is `(param, grad, *state, *, step, lr, **options)`, and the body is never run. Each option
    is a flag, a finite number, or a tuple of them. `lr` is at least 0, and `betas` are from 0 to below 1.

    Args:
        coefficients: Maps `(options, progress)` to a tuple of numbers. It runs once a step, in float64.
        rule: Maps one element's `(param, grad, state, coefficients)` to its new `(param, state)`.
        slots: A `Slot` for each state argument that needs special treatment, by name.
        check: Takes the options, and raises ValueError if they make no sense.
        needs_step: If the signature has `step=None`, returns whether the given options need a step anyway.
        defaults: Other defaults for the keywords that every kernel function has.
        carries: The fields of the coefficients that are kept for each tensor, and come back as the next
            `progress.carried`. The kernel function keeps them in its keyword `carried`, which is optional
            if the signature has `carried=None`.
        sums: A `Sums`, which says what to add up over each tensor before the update.
        decays: True if the rule applies decoupled weight decay itself, from `progress.weight_decay`. The
            algorithm then refuses `cautious_decay`. With `"masked"` the rule applies that option too, when
            `progress.caution` is 1. With `"unless cautious"` the rule sees a decay of 0 while it is on, and
            the option is refused unless the rule's decay is `lr * weight_decay * param`.
        rates: The fields of the coefficients that are in proportion to `lr`, if no other depends on it. With
            these, `lr_scale` may be an array, and the rule gets them multiplied by its element's value.
        renamed: The new name of each option or slot that you have renamed, by its old name. Whatever was
            saved under the old names then still loads.

    Example:
        >>> import numpy as np
        >>> from fusestep import kernels
        >>> @kernels.algorithm(lambda o, progress: (o.lr,), lambda p, g, state, c: (p - c[0] * g, state))
        ... def descend(param, grad, *, step=None, lr=0.25): ...
        >>> descend(param := np.ones(2), np.ones(2))
        >>> param
        array([0.75, 0.75])
    """

    def decorate(declaration: Callable[Arguments, None]) -> Callable[Arguments, Any]:
        name = declaration.__name__
        is_ours = str(declaration.__module__).startswith("fusestep.")
        carried = (carries,) if isinstance(carries, str) else tuple(carries)
        if sums is not None and not isinstance(sums, Sums):
            raise TypeError(f"sums must be a kernels.Sums, not {sums!r}")
        if sums and sums.over_all and not carried:
            raise TypeError(f"{name} has sums over all tensors, which are of what it `carries`; name those")
        if rates and sums:
            raise TypeError(
                f"{name} has sums, which join its elements, so they cannot have `rates` of their own"
            )
        extra = {"carried": inspect.Parameter.empty} if carried else {}
        declared = inspect.signature(declaration)
        _refuse_reserved_names(name, declared, slots or {}, is_ours)
        signature = spell_out(declared, extra | _KEYWORDS | dict(defaults or {}))
        parameters = signature.parameters.values()
        buffers = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        keywords = {
            p.name: REQUIRED if p.default is p.empty else p.default
            for p in parameters
            if p.kind is p.KEYWORD_ONLY
        }
        if buffers[:2] != ["param", "grad"] or not {"step", "lr"} <= keywords.keys():
            raise TypeError(
                f"{name} must be declared as (param, grad, state..., *, step, lr=..., options...)"
            )
        all_slots = {slot: (slots or {}).get(slot, Slot()) for slot in buffers[2:]}
        if len(all_slots) > MAX_SLOTS or not (slots or {}).keys() <= all_slots.keys():
            raise TypeError(
                f"{name} may have up to {MAX_SLOTS} state arguments, and `slots` may name only those"
            )
        options = {key: value for key, value in keywords.items() if key not in ("step", *extra, *_KEYWORDS)}
        own_checks = {p.name: found for p in parameters if p.name in options and (found := _check_in(p))}
        required = [key for key, default in keywords.items() if default is REQUIRED]
        definition = Algorithm(
            name,
            options,
            all_slots,
            coefficients,
            rule,
            check,
            not is_ours,
            carried,
            sums,
            decays,
            own_checks,
            required,
            needs_step,
            renamed,
            (rates,) if isinstance(rates, str) else tuple(rates),
        )
        if strays := set(definition.renamed_options.values()).difference(definition.defaults):
            raise TypeError(f"renamed maps old names to new ones, but {name} has no {sorted(strays)}")
        kernel = functools.wraps(declaration)(_forwarder(name, signature, Caller(definition, signature)))
        vars(kernel).update(__signature__=unannotated(signature), _algorithm=definition)
        njit.register(kernel, definition, signature)
        return cast(Callable[Arguments, Any], kernel)

    return decorate
