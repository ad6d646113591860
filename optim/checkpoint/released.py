"""What `optim` needs only in order to read what was saved by an earlier release, or under earlier names.

`kernels/pickled_names.py` does the same for the classes of that layer, and `file.py` knows format 1.
"""

import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..settings import Options, Settings

# Before configs said which class they meant, a user's class had the first claim to these names.
_ONCE_THE_USERS = ("ADOPT", "Adan", "AdaBelief", "CautiousAdamW", "StableAdamW")


def is_built_in(config: Mapping[str, Any], is_saved: bool, has_users_class: bool) -> bool | None:
    """Return whether a config means our class of its name, or None if it does not tell."""
    if "built_in" in config:
        return bool(config["built_in"])
    return False if config["class"] in _ONCE_THE_USERS and (is_saved or has_users_class) else None


def alias(module: str, **members: Any) -> None:
    """Let pickles find these members under a module's name that they have left."""
    vars(sys.modules.setdefault(module, types.ModuleType(module))).update(members)


def renamed_options(options: Mapping[str, Any], renamed: Mapping[str, str]) -> dict[str, Any]:
    """Return saved options, with an algorithm's new names in place of the old ones, in the groups too.

    An old name may have become a common option's. It means that one wherever the new name is there as well.
    """
    due = {old: new for old, new in renamed.items() if old in options and new not in options}
    found = _with_keys(options, due)
    if due and (groups := found.get("groups")):
        found["groups"] = _renamed_groups(groups, due)
    return found


def has_renamed(settings: Options) -> bool:
    return any(part.algorithm.renamed_options or part.algorithm.renamed_slots for part in settings.parts())


def with_new_names(state_dict: Mapping[str, Any], settings: Options) -> Mapping[str, Any]:
    """Return a state dict whose slots and assigned options have the names that its algorithms use now."""
    parts = settings.parts()
    if state_dict.get("renamed") or not has_renamed(settings):
        return state_dict
    assigned = dict(state_dict.get("assigned", {}))
    for part in parts:
        renamed = part.algorithm.renamed_options
        assigned = _with_keys(
            assigned, {part.prefix + old: part.prefix + new for old, new in renamed.items()}
        )
        if groups := assigned.get(f"{part.prefix}groups"):
            assigned[f"{part.prefix}groups"] = _renamed_groups(groups, renamed)
    state = {}
    for path, slots in state_dict["state"].items():
        candidates = [settings.part_for(path)] if settings.has_part_for(path) else parts
        state[path] = slots
        for algorithm in (part.algorithm for part in candidates):
            if (new := renamed_slots(slots, algorithm.renamed_slots)).keys() <= {*algorithm.all_slots}:
                state[path] = new
    return {**state_dict, "assigned": assigned, "state": state}


def parts_with_three_axes(entries: Mapping[str, Mapping[str, Any]], settings: Options) -> list[Settings]:
    """Return the Muon parts that may own state of three axes, for which `stack_axes` once defaulted to 0."""
    return [
        part
        for part in settings.parts()
        if part.algorithm.name == "muon" and "stack_axes" in part.values
        if any(
            len(np.shape(slots.get("momentum_buffer", ()))) == 3
            for path, slots in entries.items()
            if not settings.has_part_for(path) or settings.part_for(path) is part
        )
    ]


def renamed_slots(entry: Mapping[str, Any], renamed: Mapping[str, str]) -> dict[str, Any]:
    return _with_keys(entry, {old: new for old, new in renamed.items() if new not in entry})


def _renamed_groups(groups: Any, renamed: Mapping[str, str]) -> list[Any]:
    pairs = groups.items() if isinstance(groups, Mapping) else groups
    return [[key, _with_keys(options, renamed)] for key, options in pairs]


def _with_keys(given: Mapping[str, Any], renamed: Mapping[str, str]) -> dict[str, Any]:
    return {renamed.get(name, name): value for name, value in given.items()}
