"""What the systems' modules share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..optimizer import Optimizer


class Foreign(Optimizer):
    """Whoever asks for another system's numbers has asked for its float16 state too."""

    _never_warns_of = ("float16",)


class Recipe(NamedTuple):
    """How one class of another system maps to ours."""

    cls: type[Optimizer]
    defaults: Mapping[str, Any]  # in that system's own words
    translate: Callable[..., Mapping[str, Any]] = dict  # from those, as keywords, to our options


def adam_options(lr: Any, beta1: float, beta2: float, **rest: Any) -> dict[str, Any]:
    return {"lr": lr, "betas": (beta1, beta2), **rest}
