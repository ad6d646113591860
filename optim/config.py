"""An optimizer's class and options as JSON-ready data, and the registry that finds the class again."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from . import schedules
from .settings import DynamicScale, Settings

_classes: dict[str, Any] = {}


def register(cls: type, name: str) -> str:
    """Returns the name that the class goes by. A user's class never displaces one of the library's."""
    taken = _classes.get(name)
    if taken is not None and taken.__module__ != cls.__module__:
        name = f"{cls.__module__}.{name}"
    _classes[name] = cls
    return name


def _encode(value: Any) -> Any:
    if isinstance(value, schedules._Schedule):
        return {"schedule": value.curve, **dict(value.arguments)}
    if isinstance(value, DynamicScale):
        return dataclasses.asdict(value)
    if callable(value):
        return {"function": getattr(value, "__qualname__", type(value).__name__)}
    if isinstance(value, tuple):
        return list(value)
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


def config_of(name: str, settings: Settings) -> dict[str, Any]:
    options = {option: _encode(value) for option, value in settings.values.items()}
    options["groups"] = [
        [pattern, {k: _encode(v) for k, v in own.items()}] for pattern, own in settings.groups
    ]
    return {"class": name, "options": options}


def build(config: Any, lr: Any, groups: Any) -> Any:
    if not (
        isinstance(config, Mapping)
        and isinstance(config.get("class"), str)
        and isinstance(config.get("options"), Mapping)
    ):
        raise ValueError('a config is {"class": name, "options": {...}}, as get_config() returns it')
    if config["class"] not in _classes:
        raise ValueError(f"no optimizer class is named {config['class']!r}; define or import yours first")
    given = {name: value for name, value in (("lr", lr), ("groups", groups)) if value is not None}
    options = {
        name: _decode(name, value, "lr") for name, value in config["options"].items() if name not in given
    }
    if options.get("groups"):
        options["groups"] = [
            (pattern, {k: _decode(k, v, "groups") for k, v in own.items()})
            for pattern, own in options["groups"]
        ]
    return _classes[config["class"]](**options, **given)
