"""The arguments of a torch class: those of its `torch.optim` namesake, in that order, and then ours."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from ...kernels.interface import declare, docstrings
from .. import classes
from ..optimizer import Optimizer, declaration_of, stepper_of
from ..options import refuse_unknown, unwrapped
from . import bounds
from .param_groups import our_keys

Parameter = inspect.Parameter
# These choose among torch's implementations, so they have no effect here.
_WITHOUT_EFFECT = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
TORCH_ARGUMENTS = {
    "params": "The parameters, named parameters or param groups, as in torch.",
    "foreach": "It is accepted for torch's sake, and has no effect.",
    "capturable": "It is accepted for torch's sake, and has no effect.",
    "fused": "Every step is fused. As in torch, True makes a `GradScaler` leave unscaling to the step.",
    "differentiable": "It must be False.",
}


def torchs_class(original: type[Optimizer]) -> Any:
    """Return the `torch.optim` class with the name of one of our built-in classes, or None."""
    return getattr(torch.optim, original.__name__, None) if original.__module__ == classes.__name__ else None


def shown_in_groups(original: type[Optimizer]) -> list[str]:
    """Return the carried numbers that the class lets you read, such as Prodigy's `d`, which trainers log."""
    carries = declaration_of(original).algorithm.carries
    return [name for name in carries if isinstance(getattr(original, name, None), property)]


def _torchs_parameters(original: type[Optimizer]) -> dict[str, Parameter]:
    theirs = torchs_class(original)
    return dict(inspect.signature(theirs).parameters) if theirs else {}


def signature_for(original: type[Optimizer]) -> inspect.Signature:
    found = _torchs_parameters(original) or {"params": Parameter("params", Parameter.POSITIONAL_OR_KEYWORD)}
    is_torchs = len(found) > 1
    declared = inspect.signature(original).parameters
    for parameter in map(declared.__getitem__, our_keys(declared)):
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            found.setdefault(
                parameter.name, parameter.replace(kind=parameter.KEYWORD_ONLY) if is_torchs else parameter
            )
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
    others = (declaration_of(original).defaults if takes_any else {}) | _WITHOUT_EFFECT
    for name in our_keys(others):
        found.setdefault(name, Parameter(name, Parameter.KEYWORD_ONLY, default=others[name]))
    return declare.unannotated(inspect.Signature(list(found.values())))


def docstring_for(original: type[Optimizer], signature: inspect.Signature) -> str | None:
    """Return a plain class's docstring, with the arguments and the example of its torch class."""
    if original.__module__ != classes.__name__ or not original.__doc__:
        return original.__doc__
    name = original.__name__
    written = docstrings.parse(original.__doc__)
    example = (
        ">>> import torch\n"
        f">>> from fusestep.optim.torch import {name}\n"
        ">>> model = torch.nn.Linear(4, 8, bias=False)\n"
        f">>> opt = {name}(model.parameters(), lr={signature.parameters['lr'].default}, clip_norm=1.0)\n"
        ">>> model(torch.ones(4)).sum().backward()\n"
        ">>> opt.step()\n"
        ">>> opt.zero_grad()"
    )
    known = [name for name in signature.parameters if name in written.args or name in TORCH_ARGUMENTS]
    return str(written.listing(known, TORCH_ARGUMENTS)._replace(example=example))


def _is_count(default: Any, value: Any) -> bool:
    return type(default) is int and type(value) is float and value.is_integer()


def defaults_for(
    original: type[Optimizer],
    signature: inspect.Signature,
    args: tuple[Any, ...],
    keywords: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the default options of each param group.

    Options that torch lacks are left out while they are off, so that torch's checkpoints fit.
    """
    if "groups" in keywords:
        raise TypeError(
            'a torch optimizer takes no groups=; pass param groups, as [{"params": ..., "lr": 0.1}]'
        )
    refuse_unknown(keywords, signature.parameters, original.__name__)
    given = signature.bind(None, *args, **keywords).arguments
    theirs = _torchs_parameters(original)
    algorithm, declared, _ = declaration_of(original)
    ours = {name: value for name, value in given.items() if name != "params" and name not in _WITHOUT_EFFECT}
    values = stepper_of(original(**ours)).settings.values
    always = theirs.keys() or {*algorithm.defaults, "weight_decay", "maximize"}
    if original is classes.AdamW:  # torch's AdamW keeps this key in every group.
        always = {*always, "decoupled_weight_decay"}
    found = {
        name: int(value) if _is_count(declared[name], value) else bounds.as_given(unwrapped(value))
        for name, value in values.items()
        if name in always or name in given or value != declared[name] or (value is True and not theirs)
    }
    return found | {
        name: given.get(name, off) for name, off in _WITHOUT_EFFECT.items() if name in {*theirs, *given}
    }
