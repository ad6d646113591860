"""An optimizer's class and options as JSON-ready data, and the registry that finds the class again."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from itertools import repeat
from typing import Any

from ...kernels.interface import PerElement, limits
from .. import schedules
from ..groups import group_pairs
from ..options import DynamicScale, Live
from ..settings import Options
from .option_arrays import decoded_array, encoded_array, is_encoded_array
from .released import is_built_in, renamed_options

_classes: dict[str, dict[str, Any]] = {}  # by name, then by module
_renamed: dict[type, Mapping[str, str]] = {}  # the new names of each class's options, by their old ones


def is_ours(value: Any) -> bool:
    return bool(value.__module__.startswith("fusestep."))


def register(cls: type, name: str, renamed: Mapping[str, str] = {}) -> None:
    _renamed[cls] = renamed
    _classes.setdefault(name, {})[cls.__module__] = cls


def _find(name: str, built_in: bool | None) -> Any:
    """Return the class registered as `name`, which may be qualified by its module.

    `built_in` says whether it is ours. If that is None, no user's class displaces one of ours.
    """
    found = list(_classes.get(name, {}).values()) or [
        cls
        for registered, classes in _classes.items()
        for module, cls in classes.items()
        if f"{module}.{registered}" == name
    ]
    found = [cls for cls in found if built_in in (None, is_ours(cls))]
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
        return {"schedule": value.curve, **{name: encoded(member) for name, member in value.arguments}}
    if isinstance(value, Live):
        return encoded(value(0))
    if isinstance(value, PerElement):
        return encoded_array(value)
    if isinstance(value, DynamicScale):
        return dataclasses.asdict(value)
    if callable(value):
        return {"function": getattr(value, "__qualname__", type(value).__name__)}
    if isinstance(value, tuple | list):
        return [*map(encoded, value)]
    if isinstance(value, dict):
        return {name: encoded(member) for name, member in value.items()}
    return str(value) if value in (math.inf, -math.inf) else value


def _check_size(saved: Any) -> None:
    limits.check_nest(
        "the config",
        saved,
        lambda value: isinstance(value, list | tuple | Mapping),
        lambda branch: branch.values() if isinstance(branch, Mapping) else branch,
        limits.DEEPEST_CONFIG,
    )


def _decode(name: str, value: Any, cure: str) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_decode, repeat(name), value, repeat(cure))]  # A comprehension takes a further frame.
    if not isinstance(value, Mapping):
        return float(value) if isinstance(value, str) and value in ("inf", "-inf") else value
    if is_encoded_array(value):
        return decoded_array(name, value)
    if "function" in value:
        raise ValueError(f"its {name} was the function {value['function']}, which is not saved; {cure}")
    if name == "loss_scale" and "schedule" not in value:
        return DynamicScale(**value)
    arguments = {key: _decode(name, member, cure) for key, member in value.items()}
    if (curve := arguments.pop("schedule", None)) not in schedules.__all__:
        raise ValueError(f"{name} is {value!r}, which is no schedule that this version knows")
    return getattr(schedules, curve)(**arguments)


def _decode_groups(groups: Any, cure: str) -> list[tuple[Any, dict[str, Any]]]:
    if isinstance(groups, list | tuple):
        for pair in groups:
            if isinstance(pair, list | tuple) and pair and isinstance(pair[0], Mapping):
                _decode("group's key", pair[0], cure)  # This raises if the key was a function.
    return [
        (key, {k: _decode(k, v, cure) for k, v in options.items()}) for key, options in group_pairs(groups)
    ]


def _decode_parts(parts: Any, make: Callable[[Any], Any]) -> list[tuple[Any, Any]]:
    pairs: list[tuple[Any, Any]] = []
    for key, config in parts:
        key = key if isinstance(key, str) else _decode("part's key", key, "pass parts= again")
        try:
            pairs.append((key, pairs[config][1] if config in range(len(pairs)) else make(config)))
        except ValueError as error:
            raise ValueError(f"in the part {key!r}: {error}. Pass it with the others, as parts=") from None
    return pairs


def assigned_options(settings: Options) -> dict[str, Any]:
    """Return the options that have been set during the run, as a config has them."""
    return {
        prefix + name: encoded(owner.as_given()[name])
        for prefix, owner in settings.by_prefix().items()
        for name in sorted(owner.assigned)
    }


def assignments(
    settings: Options, saved: Mapping[str, Any], has_the_options: bool
) -> list[tuple[Options, dict[str, Any]]]:
    """Return the options to set on each part or the whole, so that they are as in a `saved` run."""
    _check_size(saved)
    due = []
    for prefix, owner in settings.by_prefix().items() if saved else ():
        options = {name: value for name, value in owner.as_given().items() if prefix + name in saved}
        for name, present in options.items():
            theirs = saved[prefix + name]
            is_restored = isinstance(present, Live) and not (
                type(theirs) is dict and is_encoded_array(theirs)
            )
            if not has_the_options and not is_restored and encoded(present) != theirs:
                loaded = _decoded_option(name, theirs, f"set opt.{name} to it before loading")
                options[name] = _keeping_arrays(present, loaded)
        owner.try_out(options)
        due.append((owner, options))
    return due


def _keeping_arrays(present: Any, loaded: Any) -> Any:
    """Return a loaded option with the user's arrays still in it, so that later edits of them take effect.

    The owner of a one-element array restores its value. A larger one stays only if it has the loaded values.
    """
    if isinstance(present, PerElement) and encoded(present) == encoded(loaded):
        return present
    if isinstance(present, dict) and isinstance(loaded, dict):
        return {name: _keeping_arrays(present.get(name), value) for name, value in loaded.items()}
    if isinstance(present, list | tuple) and isinstance(loaded, list | tuple) and len(present) == len(loaded):
        return [*map(_keeping_arrays, present, loaded)]
    return present if isinstance(present, Live) and not isinstance(loaded, PerElement) else loaded


def _decoded_option(name: str, value: Any, cure: str) -> Any:
    if name == "groups":
        return _decode_groups(value, cure) if value else []
    return _decode(name, value, cure)


def config_of(cls: type, name: str, settings: Options) -> dict[str, Any]:
    if not is_ours(cls) and sum(not is_ours(other) for other in _classes[name].values()) > 1:
        name = f"{cls.__module__}.{name}"
    options = {option: encoded(value) for option, value in settings.as_given().items()}
    return {"class": name, "options": options, "built_in": is_ours(cls)}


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
    _check_size(config)
    name = config["class"]
    has_users_class = not all(map(is_ours, _classes.get(name, {}).values()))
    cls = _find(name, is_built_in(config, is_saved, has_users_class))
    given = {
        name: value
        for name, value in replacements.items()
        if value is not None or name not in ("lr", "groups")
    }
    if "parts" in config["options"] and "parts" not in given and cls is _find("Partition", True):
        given["parts"] = _decode_parts(config["options"]["parts"], make)
    saved = renamed_options(config["options"], _renamed.get(cls, {}))
    options = {
        option: _decoded_option(option, value, f"pass {option}= again")
        for option, value in saved.items()
        if option not in given
    }
    return cls, options | given
