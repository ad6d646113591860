"""An optimizer's class and options as JSON-ready data, and the registry that finds the class again."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from .. import schedules
from ..settings import DynamicScale, Live, Settings, group_pairs

_classes: dict[str, dict[str, Any]] = {}  # by name, then by module


def is_ours(value: Any) -> bool:
    return bool(value.__module__.startswith("fusestep."))


def register(cls: type, name: str) -> None:
    _classes.setdefault(name, {})[cls.__module__] = cls


def _find(name: str) -> Any:
    """The answer does not depend on the order of imports, and no user's class displaces one of ours."""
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


def _encode(value: Any) -> Any:
    if isinstance(value, schedules.Schedule):
        return {"schedule": value.curve, **dict(value.arguments)}
    if isinstance(value, Live):
        return _encode(value(0))
    if isinstance(value, DynamicScale):
        return dataclasses.asdict(value)
    if callable(value):
        return {"function": getattr(value, "__qualname__", type(value).__name__)}
    if isinstance(value, tuple):
        return [*map(_encode, value)]
    return "inf" if value == math.inf else value


def _decode(name: str, value: Any, keyword: str) -> Any:
    if not isinstance(value, Mapping):
        return math.inf if value == "inf" else value
    if name == "loss_scale":
        return DynamicScale(**value)
    if "function" in value:
        raise ValueError(
            f"its lr was the function {value['function']}, which is not saved; pass {keyword}= again"
        )
    arguments = dict(value)
    if (curve := arguments.pop("schedule", None)) not in schedules.__all__:
        raise ValueError(f"{name} is {value!r}, which is no schedule that this version knows")
    return getattr(schedules, curve)(**arguments)


def assigned_options(settings: Settings) -> dict[str, Any]:
    return {name: _encode(settings.values[name]) for name in sorted(settings.assigned)}


def encoded_option(settings: Settings, name: str) -> Any:
    return _encode(settings.values.get(name))


def config_of(cls: type, name: str, settings: Settings) -> dict[str, Any]:
    if len(_classes[name]) > 1 and not is_ours(cls):
        name = f"{cls.__module__}.{name}"
    options = {option: _encode(value) for option, value in settings.values.items()}
    options["groups"] = [
        [pattern, {k: _encode(v) for k, v in own.items()}] for pattern, own in settings.groups
    ]
    return {"class": name, "options": options}


def parse(config: Any, lr: Any, groups: Any) -> tuple[Any, dict[str, Any]]:
    """The class and its options."""
    if not (
        isinstance(config, Mapping)
        and isinstance(config.get("class"), str)
        and isinstance(config.get("options"), Mapping)
    ):
        raise ValueError('a config is {"class": name, "options": {...}}, as get_config() returns it')
    cls = _find(config["class"])
    given = {name: value for name, value in (("lr", lr), ("groups", groups)) if value is not None}
    options = {
        name: value if name == "groups" else _decode(name, value, "lr")
        for name, value in config["options"].items()
        if name not in given
    }
    if options.get("groups"):
        options["groups"] = [
            (pattern, {k: _decode(k, v, "groups") for k, v in own.items()})
            for pattern, own in group_pairs(options["groups"])
        ]
    return cls, options | given
