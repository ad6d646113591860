"""The options in a param group that another package saved: timm, optimi, Apex or prodigyopt.

Each is translated if one of ours does the same, and refused if it changes the update in a way that ours
cannot. Any other key is the user's own. A common word counts only beside a key that marks its package.
"""

from collections.abc import Collection, Mapping
from typing import Any, NoReturn

# Our rules agree with theirs while each of these is on or off as given here.
_HARMLESS = {
    "rectify": False,
    "trust_clip": False,
    "clipping_threshold": False,
    "bias_correction": True,
    "correct_bias": True,
    "grad_averaging": True,
}
_CHANGING_THE_DECAY = ("corrected_weight_decay", "fixed_decay", "decouple_lr")
# These pairs of keys mark a class whose rule differs from ours under any options.
_OTHER_RULES = {
    ("trust_coeff", "always_adapt"): "timm's Lars",
    ("lr_in_momentum", "centered"): "timm's RMSpropTF",
    ("wd_ratio", "delta"): "timm's AdamP or SGDP",
    ("safety_factor", "ns_steps"): "timm's Muon",
    ("mars_type", "betas"): "timm's Mars",
    ("scale_parameter", "relative_step"): "the Adafactor of timm or transformers",
}
_DECOUPLED = "decoupled_weight_decay"


def translated(group: Mapping[str, Any], algorithm: str, options: Collection[str]) -> dict[str, Any]:
    """Return those of our `options` that the group gives under other names, or refuse the group."""
    theirs = {name: value for name, value in group.items() if name not in options}
    for keys, owner in _OTHER_RULES.items():
        if keys[0] in theirs and keys[1] in group:
            _refuse_class(owner, algorithm)
    harmless = _HARMLESS | {"caution": algorithm == "cautiousadamw"}
    if group.get("weight_decay"):
        harmless |= dict.fromkeys(_CHANGING_THE_DECAY, False)
        if algorithm == "lamb":  # timm's flag takes the decay out of the trust ratio.
            harmless["decoupled_decay"] = False
    changed = [
        f"{name}={value}"
        for name, value in theirs.items()
        if name in harmless and bool(value) != harmless[name]
    ]
    if changed:
        other = ", use CautiousAdamW" if theirs.get("caution") and algorithm == "adamw" else ""
        raise ValueError(
            f"the loaded run had {', '.join(changed)}, and {algorithm} here would step differently; "
            f"go on with its own class{other}, or delete the key from its param groups to accept the change"
        )
    ours = _of_optimi(group, algorithm) | _of_timm(group, algorithm)
    if algorithm == "prodigy" and "decouple" in theirs:
        ours[_DECOUPLED] = theirs["decouple"]
    return {name: value for name, value in ours.items() if name in options and name not in group}


def _refuse_class(owner: str, algorithm: str) -> NoReturn:
    raise ValueError(
        f"the loaded run is of {owner}, from whose state {algorithm} here would step differently; "
        "go on with that class, or load only the model and start this optimizer afresh"
    )


def _of_optimi(group: Mapping[str, Any], algorithm: str) -> dict[str, Any]:
    if "kahan_sum" not in group or "decouple_lr" not in group or "betas" in group:
        return {}
    # Its other classes keep their moments in another form, such as with the bias correction in them.
    is_shared = "beta1" in group and group.keys().isdisjoint(("decouple_wd", "beta3"))
    if not is_shared or algorithm != ("stableadamw" if "eps" in group else "lion"):
        _refuse_class("one of optimi's classes", algorithm)
    return {"betas": (group["beta1"], group["beta2"]), _DECOUPLED: True}


def _of_timm(group: Mapping[str, Any], algorithm: str) -> dict[str, Any]:
    if algorithm == "lamb" and "grad_averaging" in group:  # Apex's has this and max_grad_norm too.
        names = {"max_grad_norm": "clip_norm", "always_adapt": "adapt_without_decay"}
        return {ours: group[name] for name, ours in names.items() if name in group}
    if algorithm == "nadam" and "schedule_decay" in group:
        return {"momentum_decay": group["schedule_decay"]}
    if algorithm == "adopt" and "decoupled" in group:
        return {_DECOUPLED: group["decoupled"]}
    if "decoupled_decay" in group and not group.keys().isdisjoint(("rectify", "caution")):
        return {_DECOUPLED: group["decoupled_decay"]}
    if "corrected_weight_decay" in group and "decoupled" not in group:
        return {_DECOUPLED: True}
    is_bare_radam = algorithm == "radam" and group.keys().isdisjoint(("foreach", "maximize", _DECOUPLED))
    if is_bare_radam and group.get("weight_decay"):
        raise ValueError(
            "the loaded groups do not say whether RAdam's weight decay is decoupled, as timm's is; "
            f'set "{_DECOUPLED}" in each of them'
        )
    return {}
