"""Readers for the optimizer state that other systems save."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...kernels.interface import checks
from ..optimizer import Optimizer, stepper_of
from ..other_packages import translated
from ..settings import Options
from ..state_checks import has_history, possible_parts
from .base import Foreign
from .ruby_dnn import DUMPED_SLOTS
from .systems import SYSTEMS


class _Saved(NamedTuple):
    entries: dict[Any, dict[str, Any]]  # by name, or by position if the keys are integers
    steps: int | None = None
    counts: Mapping[Any, int] = {}
    names: Mapping[Any, str] = {}  # the parameter name that was saved for each position
    carried: Mapping[Any, Mapping[str, float]] = {}
    positions: Mapping[str, int] = {}  # where they may differ from the keys, as an old torch's are ids


def _floats(values: Any, dtype: str) -> Any:
    if isinstance(values, list) and None in np.array(values, object):
        raise ValueError("it has a null among its numbers")
    return np.asarray(values, dtype)


def _luma(saved: Mapping[str, Any], opt: Optimizer) -> _Saved:
    entries: dict[Any, dict[str, Any]] = {}
    for key, values in saved.get("tensors", saved).items():
        position, _, slot = key.partition(".")
        entries.setdefault(int(position), {})[slot] = values
    return _Saved(entries)


def _ruby_dnn(saved: Mapping[str, Any], opt: Optimizer) -> _Saved:
    dumped = saved.get("hash", {}).get("class", "").rpartition("::")[2]
    if dumped and not isinstance(opt, SYSTEMS["ruby-dnn"][dumped].cls):
        raise ValueError(f"it is the state of {dumped}, not of {type(opt).__name__}")
    slots = next(names for cls, names in DUMPED_SLOTS.items() if isinstance(opt, cls))
    entries: dict[Any, dict[str, Any]] = {}
    status = saved.get("status", saved)
    for theirs, by_name in status.items():
        if theirs != "t":
            for name, values in (by_name or {}).items():
                entries.setdefault(name, {})[slots[theirs]] = _floats(values, "float32")
    return _Saved(entries, status.get("t") or None)  # Its dumps say 0 however long the run was.


def _tfjs(saved: Any, opt: Optimizer) -> _Saved:
    if not isinstance(saved, Mapping):
        saved = {
            w["name"]: w["tensor"] if "tensor" in w else np.reshape(w["values"], w.get("shape", -1))
            for w in saved
        }
    entries: dict[Any, dict[str, Any]] = {}
    for key, values in saved.items():
        if key != "iter":
            name, _, theirs = key.rpartition("/")
            slot = {"accum_grad": "square_avg", "accum_var": "acc_delta"}[theirs]
            entries.setdefault(name, {})[slot] = _floats(values, "float32")
    return _Saved(entries, int(np.asarray(saved["iter"]).item()) if "iter" in saved else None)


def _check_options(group: Mapping[str, Any], settings: Options) -> None:
    """Refuse another package's options that change the update, unless the optimizer has their equivalents."""
    refusals = []
    for part in settings.parts():
        option_sets = [part.values, *(part.values | options for _, options in part.groups)]
        try:
            for name, value in translated(group, part.algorithm.name, part.values).items():
                is_idle = name == "decoupled_weight_decay" and not group.get("weight_decay")
                if not is_idle and all(options[name] != value for options in option_sets):
                    raise ValueError(f"its options amount to {name}={value}; give the optimizer that too")
        except ValueError as refusal:
            refusals.append(refusal)
    if len(refusals) == len(settings.parts()):
        raise refusals[0]


def _needs_count(settings: Options, path: str, slots: Mapping[str, Any]) -> bool:
    """Return whether the next step depends on the count. SGD asks only whether it has state."""
    parts = [part for part in possible_parts(settings, path, slots) if part.algorithm.name != "sgd"]
    return any(part.depends_on_count(path) and has_history(part.algorithm, slots) for part in parts)


def _torch(saved: Mapping[str, Any], opt: Optimizer) -> _Saved:
    entries: dict[Any, dict[str, Any]] = {}
    counts = {}
    carried = {}
    settings = stepper_of(opt).settings
    groups = saved.get("param_groups", ())
    for group in groups:
        _check_options(group, settings)
    # Apex, optimi and some of timm's classes count in the group.
    of_groups = {str(key): group["step"] for group in groups if "step" in group for key in group["params"]}
    for key, slots in saved["state"].items():
        position = int(key) if str(key).isdigit() else key  # JSON turns the numbers into strings.
        numbers = ("step", "mu_product", *settings.carried_columns)
        arrays = {slot: value for slot, value in slots.items() if slot not in numbers and value is not None}
        if (count := slots.get("step", of_groups.get(str(key)))) is not None:
            counts[position] = int(count)
        carried[position] = {name: float(slots[name]) for name in numbers[1:] if name in slots}
        if ("mu_product" in slots) != (settings.name == "nadam") and arrays:
            raise ValueError(
                f"the state of {key!r} is not for {type(opt).__name__}: only NAdam has a mu_product"
            )
        if arrays:
            entries[position] = arrays
    names = {
        int(k): name
        for group in groups
        for k, name in zip(group["params"], group.get("param_names", ()), strict=False)
    }
    positions: dict[str, int] = {}
    for place, key in enumerate(key for group in groups for key in group.get("params", ())):
        positions.setdefault(str(key), place)
    return _Saved(entries, max(counts.values(), default=None), counts, names, carried, positions)


_READERS: dict[str, Callable[[Any, Optimizer], _Saved]] = {
    "luma": _luma,
    "ruby-dnn": _ruby_dnn,
    "tfjs": _tfjs,
    "torch": _torch,
}


def _path_of(key: Any, position: int, paths: Sequence[str] | Mapping[Any, str] | None) -> str:
    name = position if isinstance(key, int) else key
    if paths is None:
        return str(name)
    if isinstance(paths, Mapping):
        return next((paths[known] for known in (key, str(key), name, str(name)) if known in paths), str(name))
    if position >= len(paths):
        raise ValueError(f"it has an entry at position {position}, but paths names only {len(paths)}")
    return paths[position]


def _paths_by_name(
    names: Mapping[Any, str], positions: Mapping[str, int], paths: Sequence[str] | Mapping[Any, str] | None
) -> dict[Any, str]:
    """Return the path for each saved position, going by the saved parameter names.

    `paths` may rename a parameter, but may not give its state to another saved parameter.
    """
    if isinstance(paths, Mapping):
        chosen = {
            key: paths.get(name, paths.get(key, paths.get(str(key), name))) for key, name in names.items()
        }
    else:
        chosen = {
            key: name if paths is None else _path_of(key, positions[str(key)], paths)
            for key, name in names.items()
        }
    owners = {name.replace(".", "/"): name for name in names.values()}
    for key, path in chosen.items():
        if (owner := owners.get(path.replace(".", "/"), names[key])) != names[key]:
            raise ValueError(
                f"paths gives the state of {names[key]!r} to {owner!r}, against the saved param_names"
            )
    return chosen


def load_state(
    opt: Optimizer,
    system: str,
    saved: Any,
    paths: Sequence[str] | Mapping[Any, str] | None = None,
    steps: int | None = None,
) -> None:
    """Continue a run that another system began, from a copy of its state.

    The optimizer keeps its own options. Those of other packages, such as timm's `caution`, must match them.

    Args:
        opt: The optimizer that takes the state.
        system: One of "torch", "luma", "ruby-dnn" and "tfjs".
        saved: luma's or torch's state dict, ruby-dnn's dump, or tfjs's named weights.
        paths: Our path for each entry, by position or as a mapping. By default names stay as they are, and
            bare positions become "0", "1" and so on.
        steps: The number of steps taken, which luma, ruby-dnn and torch's SGD do not save.

    Example:
        >>> from fusestep.optim import compat
        >>> opt = compat.like("luma", "RMSProp")
        >>> compat.load_state(opt, "luma", {"tensors": {"0.square_avg": [0.1, 0.2]}}, paths=["w"])
        >>> list(opt.state)
        ['w']
    """
    if system not in _READERS:
        raise ValueError(f"no state can be loaded from {system!r}; only from {', '.join(_READERS)}")
    if not isinstance(opt, Optimizer):
        raise TypeError(f"opt must be an optimizer, not a {type(opt).__name__}; load first, then shard")
    # luma and torch store what our own classes store. The others' slots mean something else.
    is_theirs = isinstance(opt, tuple(recipe.cls for recipe in SYSTEMS[system].values()))
    if not is_theirs and (system in ("ruby-dnn", "tfjs") or isinstance(opt, Foreign)):
        raise ValueError(
            f"the state of {system} needs an optimizer from like({system!r}, ...), not {type(opt).__name__}"
        )
    if isinstance(paths, str):
        raise TypeError("paths must be a list of paths, not one string")
    steps = None if steps is None else checks.count("steps", steps)
    settings = stepper_of(opt).settings
    try:
        found = _READERS[system](saved, opt)
        total = (found.steps or 0) if steps is None else steps
        state = {}
        counts = {}
        carried = {}
        if found.names:
            paths = _paths_by_name(found.names, found.positions, paths)
        for place, (key, slots) in enumerate(found.entries.items()):
            position = found.positions.get(str(key), key if isinstance(key, int) else place)
            if (path := _path_of(key, position, paths)) in state:
                raise ValueError(f"paths names {path!r} twice")
            state[path] = {
                slot: _floats(v, "float64") if isinstance(v, list | float) else v for slot, v in slots.items()
            }
            is_counted = key in found.counts or steps is not None or (found.steps and not found.counts)
            # ruby-dnn itself goes on from a count of 0, which is the run to reproduce.
            if not is_counted and system != "ruby-dnn" and _needs_count(settings, path, state[path]):
                raise ValueError(
                    f"it has no step count for {path!r}, so its bias correction would start over; "
                    "pass the number of steps taken as steps="
                )
            counts[path] = found.counts.get(key, max(total, 1))  # State exists, so the first step is past.
            carried[path] = found.carried.get(key, {})
        fresh = {
            "algorithm": settings.name,
            "good_steps": 0,
            "skips_in_a_row": 0,
            "loss_scale": opt.loss_scale,
        }
        opt.load_state_dict({**fresh, "steps": total, "counts": counts, "carried": carried, "state": state})
    except ValueError as error:
        raise ValueError(f"cannot load the state of {system}: {error}") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"this is not the state that {system} saves for {type(opt).__name__} ({error!r})"
        ) from None
