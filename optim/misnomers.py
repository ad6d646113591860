"""Other libraries' names for our options, which people assign to an optimizer and expect to take effect."""

import re
from collections.abc import Collection

_OURS = {
    "lr": "learningrate learningrateinit stepsize eta alpha",
    "betas": "beta beta1 beta2 b1 b2 momentum",
    "momentum": "mu beta beta1",
    "alpha": "rho decay beta2 smoothing",
    "rho": "decay alpha",
    "eps": "epsilon",
    "weight_decay": "wd decay l2 weightdecayrate",
    "clip_norm": "globalclipnorm maxnorm maxgradnorm gradclip clip gradientclipval",
    "clip_value": "clipgradient",
    "nesterov": "usenesterov nesterovsmomentum",
    "groups": "paramgroups lrscale",
    "loss_scale": "lossscalefactor gradscale scale",
    "initial_accumulator_value": "initialaccumulator",
}


def meant_option(name: str, options: Collection[str]) -> str | None:
    """Return the option most likely meant by someone who sets the attribute `name`, or None."""
    if name.startswith("_"):
        return None
    bare = re.sub(r"[^a-z0-9]", "", name.lower())
    spelt_alike = [option for option in options if option.replace("_", "") == bare]
    return next(
        iter(spelt_alike + [option for option in options if bare in _OURS.get(option, "").split()]), None
    )
