"""The lookup of another system's optimizer by the name that it has there."""

from collections.abc import Mapping
from typing import Any

from ...kernels.interface import functions
from .. import classes
from ..optimizer import Optimizer, declaration_of, refuse_assigning
from ..options import COMMON_DEFAULTS, refuse_unknown
from . import dfdx, javascript, ruby_dnn, sklearn
from .base import Foreign, Recipe


class LumaRMSProp(Foreign, kernel=functions.rmsprop, name="luma.RMSProp"): ...


# These choose among torch's implementations, and change no number.
_TORCH_SWITCHES = dict.fromkeys(("foreach", "fused", "capturable", "differentiable"))


def _torch_recipe(cls: type[Optimizer]) -> Recipe:
    defaults = declaration_of(cls).algorithm.defaults | _TORCH_SWITCHES
    return Recipe(cls, defaults, lambda **given: {k: v for k, v in given.items() if k not in _TORCH_SWITCHES})


_IN_TORCH = (
    "SGD",
    "Adagrad",
    "RMSprop",
    "Adadelta",
    "Adam",
    "AdamW",
    "NAdam",
    "RAdam",
    "Adamax",
    "ASGD",
    "Rprop",
    "Adafactor",
)
SYSTEMS: dict[str, Mapping[str, Recipe]] = {
    "dfdx": dfdx.RECIPES,
    "luma": {"RMSProp": Recipe(LumaRMSProp, {"lr": 0.01, "alpha": 0.99, "eps": 1e-8, "weight_decay": 0.0})},
    "ruby-dnn": ruby_dnn.RECIPES,
    "tfjs": javascript.TFJS,
    "tensor-js": javascript.TENSOR_JS,
    "torch": {name: _torch_recipe(getattr(classes, name)) for name in _IN_TORCH},
    "sklearn": sklearn.RECIPES,
}
for _recipes in SYSTEMS.values():
    for _recipe in _recipes.values():
        if issubclass(_recipe.cls, Foreign):  # In their systems, these options can be assigned.
            refuse_assigning(_recipe.cls, _recipe.defaults)


def like(system: str, name: str, **config: Any) -> Optimizer:
    """Return an optimizer that reproduces another system's, with its option names and defaults.

    The keywords of every fusestep class, such as `groups`, work too, unless the system uses the same word.

    Args:
        system: One of "dfdx", "luma", "ruby-dnn", "tfjs", "tensor-js", "torch" and "sklearn".
        name: The optimizer's name in that system.

    Example:
        >>> from fusestep.optim import compat
        >>> compat.like("ruby-dnn", "Adam", alpha=0.01).lr
        0.01
    """
    if system not in SYSTEMS:
        raise ValueError(f"unknown system {system!r}; the systems are {', '.join(SYSTEMS)}")
    if name not in SYSTEMS[system]:
        raise ValueError(f"{system} has no optimizer {name!r} here; it has {', '.join(SYSTEMS[system])}")
    recipe = SYSTEMS[system][name]
    if system == "ruby-dnn" and config.get("class") == f"DNN::Optimizers::{name}":  # As `to_hash` gives it.
        del config["class"]
    refuse_unknown(config, [*recipe.defaults, *COMMON_DEFAULTS], f"{system}'s {name}")
    theirs = {option: config.pop(option, default) for option, default in recipe.defaults.items()}
    return recipe.cls(**{**recipe.translate(**theirs), **config})
