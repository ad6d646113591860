"""An optimizer's class and options as JSON-ready data, and the registry that finds the class again."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from .. import schedules
from ..groups import group_pairs
from ..options import FEATURE_DEFAULTS, DynamicScale, Live
from ..settings import Settings

_classes: dict[str, dict[str, Any]] = {}  # by name, then by module
# Programs may have had classes of their own under these names before we did, and theirs keep the names.
_YIELDING = ("ADOPT", "Adan", "AdaBelief", "CautiousAdamW", "StableAdamW")
_yielding_classes: dict[str, Any] = {}


def is_ours(value: Any) -> bool:
    return bool(value.__module__.startswith("fusestep."))


def register(cls: type, name: str) -> None:
    if name in _YIELDING and is_ours(cls):
        _yielding_classes[name] = cls
    else:
        _classes.setdefault(name, {})[cls.__module__] = cls


def _find(name: str) -> Any:
    """Return the class registered as `name`, which may be qualified by its module.

    The answer does not depend on the order of imports, and no user's class displaces one of ours.
    """
    found = list(_classes.get(name, {}).values()) or [
        cls
        for own, classes in _classes.items()
        for module, cls in classes.items()
        if f"{module}.{own}" == name
    ]
    if not found:
        raise ValueError(f"no optimizer class is named {name!r}; define or import yours first")
    found = list(filter(is_ours, found)) or found
    if len(found) > 1:
        modules = " and ".join(cls.__module__ for cls in found)
        raise ValueError(f"{modules} each have a class named {name!r}; give all but one another `name=`")
    return found[0]


def encoded(value: Any) -> Any:
    """Return an option as JSON-ready data. Only the name of a user's function is kept."""
    if isinstance(value, schedules.Schedule):
        return {"schedule": value.curve, **{name: encoded(own) for name, own in value.arguments}}
    if isinstance(value, Live):
        return encoded(value(0))
    if isinstance(value, DynamicScale):
        return dataclasses.asdict(value)
    if callable(value):
        return {"function": getattr(value, "__qualname__", type(value).__name__)}
    if isinstance(value, tuple | list):
        return [*map(encoded, value)]
    if isinstance(value, dict):
        return {name: encoded(own) for name, own in value.items()}
    return str(value) if value in (math.inf, -math.inf) else value


def _decode(name: str, value: Any, keyword: str) -> Any:
    if isinstance(value, list | tuple):
        return [_decode(name, part, keyword) for part in value]
    if not isinstance(value, Mapping):
        return float(value) if isinstance(value, str) and value in ("inf", "-inf") else value
    if "function" in value:
        raise ValueError(
            f"its {name} was the function {value['function']}, which is not saved; pass {keyword}= again"
        )
    if name == "loss_scale" and "schedule" not in value:
        return DynamicScale(**value)
    arguments = {key: _decode(name, own, keyword) for key, own in value.items()}
    if (curve := arguments.pop("schedule", None)) not in schedules.__all__:
        raise ValueError(f"{name} is {value!r}, which is no schedule that this version knows")
    return getattr(schedules, curve)(**arguments)


def _decode_groups(groups: Any) -> list[tuple[Any, dict[str, Any]]]:
    if isinstance(groups, list | tuple):
        for pair in groups:
            if isinstance(pair, list | tuple) and pair and isinstance(pair[0], Mapping):
                _decode("group's key", pair[0], "groups")  # This raises if the key was a function.
    return [(key, {k: _decode(k, v, "groups") for k, v in own.items()}) for key, own in group_pairs(groups)]


def _decode_parts(parts: Any, make: Callable[[Any], Any]) -> list[tuple[Any, Any]]:
    pairs: list[tuple[Any, Any]] = []
    for key, own in parts:
        key = _decode("part's key", key, "parts")
        try:
            pairs.append((key, pairs[own][1] if own in range(len(pairs)) else make(own)))
        except ValueError as error:
            raise ValueError(f"in the part {key!r}: {error}. Pass it with the others, as parts=") from None
    return pairs


def assigned_options(settings: Settings) -> dict[str, Any]:
    return {name: encoded_option(settings, name) for name in settings.assigned_names()}


def encoded_option(settings: Settings, name: str) -> Any:
    return encoded(settings.value_of(name))


def config_of(cls: type, name: str, settings: Settings) -> dict[str, Any]:
    if not is_ours(cls) and len(_classes[name]) > 1:
        name = f"{cls.__module__}.{name}"
    # A feature that is off is left out, since a subclass's __init__ may not take it.
    unused = {name for name in settings.algorithm.features if settings.values[name] == FEATURE_DEFAULTS[name]}
    options = {own: encoded_option(settings, own) for own in settings.as_given() if own not in unused}
    return {"class": name, "options": options} | (
        {"built_in": True} if cls in _yielding_classes.values() else {}
    )


def parse(
    config: Any, replacements: Mapping[str, Any], make: Callable[[Any], Any], is_saved: bool
) -> tuple[Any, dict[str, Any]]:
    """Return the class and the options of a config. `make` builds a Partition's part from its config.

    A config that `is_saved` says whether its class is built in, which one that a person wrote may not.
    """
    if not (
        isinstance(config, Mapping)
        and isinstance(config.get("class"), str)
        and isinstance(config.get("options"), Mapping)
    ):
        raise ValueError('a config is {"class": name, "options": {...}}, as get_config() returns it')
    may_be_built_in = config.get("built_in") or not (is_saved or config["class"] in _classes)
    cls = (may_be_built_in and _yielding_classes.get(config["class"])) or _find(config["class"])
    given = {
        name: value
        for name, value in replacements.items()
        if value is not None or name not in ("lr", "groups")
    }
    if "parts" in config["options"] and "parts" not in given and cls is _find("Partition"):
        given["parts"] = _decode_parts(config["options"]["parts"], make)
    options = {
        name: (_decode_groups(value) if value else value) if name == "groups" else _decode(name, value, name)
        for name, value in config["options"].items()
        if name not in given
    }
    return cls, options | given
