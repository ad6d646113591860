"""State dicts: all that training has changed in an optimizer, as plain data on the host."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels.interface import (
    COMMON_SLOTS,
    EMA_SLOT,
    RESIDUAL_SLOT,
    SUM_SLOT,
    Algorithm,
    BlockArray,
    StateBuilder,
    checks,
    describe,
    dtypes,
    make_layout,
    on_host,
    signals_deferred,
    validate,
)
from ..accumulated import AccumulatedGradients, SavedGradients
from ..accumulation import Accumulator
from ..settings import Options, Settings
from ..state_checks import (
    check_average_fits,
    check_names,
    check_numbers,
    checked_dtypes,
    lasting_slots,
    parameter_shape,
    possible_parts,
)
from ..state_formats import converted
from ..unused_averages import is_unused
from .config import assigned_options, assignments
from .released import has_renamed, parts_with_three_axes, with_new_names

_COUNTERS = ("steps", "good_steps", "skips_in_a_row")
_KEYS = ("algorithm", *_COUNTERS, "loss_scale", "counts", "state")


class Saved(NamedTuple):
    """A state dict that has been checked."""

    entries: dict[str, dict[str, Any]]
    counts: dict[str, int]
    counters: dict[str, float]
    assigned: Mapping[str, Any] = {}  # the options that were set during the run, as a config has them
    gradients: SavedGradients = SavedGradients()  # without its arrays, which are among the entries
    carried: Mapping[str, Mapping[str, float]] = {}
    preset_counts: Mapping[str, int] = {}  # those that the user has set for paths with no state yet
    implies_stack_axes: bool = False  # whether three axes may have been stepped without that option


def _checked(array: Any, path: str, slot: str) -> Any:
    label = f"the state {slot!r} of {path!r}"
    if not isinstance(array, BlockArray):
        layout = describe(array, label).layout
        if slot != RESIDUAL_SLOT or layout.dtype != dtypes.RESIDUAL:
            validate.check_float(layout, label)
    return array


def host_array(array: Any, copy: bool) -> Any:
    """Return the array on the host, in C order and native byte order, as a safetensors file needs it."""
    buffer = describe(array, "")
    if isinstance(array, BlockArray):
        return array.copy() if copy or not buffer.layout.is_on_cpu else array
    must_copy = copy and buffer.layout.is_on_cpu
    return np.array(
        on_host(buffer), dtypes.numpy_dtype(buffer.layout.dtype), order="C", copy=must_copy or None
    )


def as_reals(array: NDArray[Any]) -> NDArray[Any]:
    """View a C-ordered complex array as reals, with a last axis of 2. Return a real array unchanged."""
    return array[..., None].view(array.real.dtype) if np.iscomplexobj(array) else array


def as_complex(reals: NDArray[Any]) -> NDArray[Any]:
    return reals.view(f"c{2 * reals.itemsize}").squeeze(-1)


def on_the_host(state_dict: dict[str, Any], copy: bool) -> dict[str, Any]:
    entries = state_dict["state"].items()
    return state_dict | {
        "state": {path: {slot: host_array(a, copy) for slot, a in slots.items()} for path, slots in entries}
    }


def take(accumulator: Accumulator) -> dict[str, Any]:
    """Return a state dict of the live arrays. The caller must hold the stepper's lock while it uses them."""
    settings = accumulator.stepper.settings
    state = accumulator.stepper.state
    gradients = accumulator.saved()
    state.counts.catch_up()
    entries = dict(state.entries)
    for path, slots in state.entries.items():
        for part in possible_parts(settings, path, slots):
            check_numbers(state, path, part)
        if is_unused(slots.get(EMA_SLOT)):  # The first step will copy it again from the weight.
            entries[path] = {name: array for name, array in slots.items() if name != EMA_SLOT}
        elif EMA_SLOT in slots and (others := slots.keys() - COMMON_SLOTS.keys()):
            shapes = {
                name: describe(slots[name], f"the state {name!r} of {path!r}").layout.shape for name in slots
            }
            check_average_fits(path, shapes[EMA_SLOT], parameter_shape([shapes[name] for name in others]))
    assigned = assigned_options(settings)
    for path in state.entries:
        if settings.has_part_for(path) and (part := settings.part_for(path)).membership.has_registered(path):
            _check_complete(path, entries[path], part, {*assigned, *part.assigned})
    for path, array in gradients.arrays.items():
        entries[path] = {**entries.get(path, {}), SUM_SLOT: array}
    carried = {path: state.counts.carried_by(path) for path in state.entries if state.counts.carried}
    preset = state.preset_counts()
    scaling = settings.values["loss_scale"]
    loss_scale = None if scaling is None else state.counts.read("loss_scale")
    is_scale_implied = gradients.loss_scale is None or (
        gradients.loss_scale == (loss_scale or 1) and not callable(scaling)
    )
    return {
        "algorithm": settings.name,
        **{name: int(state.counts.read(name)) for name in _COUNTERS},
        "loss_scale": loss_scale,
        **({"assigned": assigned} if assigned else {}),
        **({"accumulated": gradients.calls, "summed_rows": gradients.rows} if gradients.calls else {}),
        **({"summed_scale": gradients.loss_scale} if gradients.calls and not is_scale_implied else {}),
        **({"carried": carried} if any(carried.values()) else {}),
        **({"renamed": True} if has_renamed(settings) else {}),
        **({"needs_stack_axes": True} if parts_with_three_axes(entries, settings) else {}),
        **({"preset_counts": preset} if preset else {}),
        "counts": {path: state.counts.of(path) if path in state.entries else 0 for path in entries},
        "state": {
            path: {slot: _checked(array, path, slot) for slot, array in slots.items()}
            for path, slots in entries.items()
        },
    }


def start_from(accumulator: Accumulator, saved: Saved, has_the_options: bool = False) -> None:
    """Continue from `saved`, and set the options that had been set in its run.

    `has_the_options` means that the settings were saved with this state, or are the user's replacements.
    """
    stepper = accumulator.stepper
    due = assignments(stepper.settings, saved.assigned, has_the_options)
    with stepper.lock, signals_deferred():
        for owner, options in due:
            owner.assign(options, has_state=False)
        if saved.implies_stack_axes:
            for part in parts_with_three_axes(saved.entries, stepper.settings):
                if part.values["stack_axes"] is None:
                    stepper.settings.by_prefix()[part.prefix].assign({"stack_axes": 0}, has_state=False)
        state = stepper.new_state(saved.counters)
        totals = {}
        for path, slots in saved.entries.items():
            if saved.gradients.calls and SUM_SLOT in slots:
                totals[path] = slots.pop(SUM_SLOT)
            if slots or saved.counts[path] or path not in totals:
                state.load(path, slots, saved.counts[path], saved.carried.get(path, {}))
        for path, count in saved.preset_counts.items():
            state.set_count(path, count)
        stepper.replace_state(state)
        gradients = saved.gradients._replace(arrays=totals)
        accumulator.gradients = AccumulatedGradients(stepper, gradients) if gradients.calls else None


def load(accumulator: Accumulator, given: Any, copy: bool, has_the_options: bool = False) -> None:
    """Validate a state dict and continue from it. On an error the optimizer stays as it was."""
    stepper = accumulator.stepper
    with stepper.lock:
        stepper.check("load_state_dict")
        saved = read(given, stepper.settings, stepper.state.entries, copy, has_the_options)
        start_from(accumulator, saved, has_the_options)


def read(
    given: Any,
    settings: Options,
    present: Mapping[str, Mapping[str, Any]],
    copy: bool,
    has_the_options: bool = False,
) -> Saved:
    """Validate a state dict and return its contents. Shapes must match any state that is `present`."""
    if not isinstance(given, Mapping) or not all(key in given for key in _KEYS):
        raise ValueError(
            f"a state dict has the keys {', '.join(_KEYS)}; for another system's, use compat.load_state"
        )
    if given["algorithm"] != settings.name:
        paths = f" (paths {list(given['state'])[:3]})" if given["state"] else ""
        raise ValueError(f"the state{paths} is for the algorithm {given['algorithm']}, not {settings.name}")
    try:
        given = with_new_names(given, settings)
        counters: dict[str, float] = {name: checks.count(name, given[name]) for name in _COUNTERS}
        if given["loss_scale"] is not None:
            counters["loss_scale"] = checks.positive("loss_scale", given["loss_scale"])
        if unpaired := given["counts"].keys() ^ given["state"].keys():
            raise ValueError(f"only one of counts and state has {sorted(unpaired)[:5]}")
        counts = _checked_counts(given["counts"])
        entries = {}
        assigned = dict(given.get("assigned", {}))
        accumulated = checks.count("accumulated", given.get("accumulated", 0))
        for path, slots in given["state"].items():
            entries[path] = {
                slot: host_array(_checked(array, path, slot), copy) for slot, array in slots.items()
            }
            if not settings.has_part_for(path):  # The path's first step will check its slots.
                continue
            part = settings.part_for(path)
            is_new = accumulated and [*slots] == [SUM_SLOT] and not counts[path]
            if part.membership.has_registered(path) and not is_new:
                spare = lasting_slots(part.algorithm) if has_the_options else set()
                spare |= {SUM_SLOT} if accumulated else set()
                _check_names(path, slots, part, {*assigned, *part.assigned}, spare)
            entries[path] = _checked_entry(path, entries[path], present.get(path, {}), part.algorithm)
            if part.membership.has_registered(path):
                entries[path] |= _in_state_dtype(
                    entries[path], part.algorithm, part.for_path(path).given["state_dtype"]
                )
        rows = {
            path: [checks.count(f"a summed row of {path!r}", row) for row in indices]
            for path, indices in given.get("summed_rows", {}).items()
        }
        for path, indices in rows.items():
            if SUM_SLOT not in entries.get(path, ()) or max(indices, default=-1) >= len(
                entries[path][SUM_SLOT]
            ):
                raise ValueError(f"the summed rows of {path!r} are not those of a sum")
        carried = {
            path: {name: checks.real(f"the {name} of {path!r}", value) for name, value in numbers.items()}
            for path, numbers in given.get("carried", {}).items()
        }
        # A schedule's saved scale is that of the last step, and not that of the accumulated gradients.
        implied = None if callable(settings.values["loss_scale"]) else counters.get("loss_scale", 1.0)
        scale = checks.positive("summed_scale", given["summed_scale"]) if "summed_scale" in given else implied
        preset = _checked_counts(given.get("preset_counts", {}))
        _check_carried(counts, carried, settings)
        gradients = SavedGradients(accumulated, rows=rows, loss_scale=scale)
        is_implied = not given.get("needs_stack_axes")
        return Saved(entries, counts, counters, assigned, gradients, carried, preset, is_implied)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"the state dict is malformed: {error}") from None


def _checked_counts(counts: Mapping[str, Any]) -> dict[str, int]:
    return {path: checks.count(f"the count of {path!r}", count) for path, count in counts.items()}


def _check_carried(counts: Mapping[str, int], carried: Mapping[str, Any], settings: Options) -> None:
    """Refuse a path that has been stepped, if its carried numbers are missing or under another path."""
    has_strays = not carried.keys() <= counts.keys()
    for path, count in counts.items():
        if count and not carried.get(path) and settings.has_part_for(path):
            algorithm = settings.part_for(path).algorithm
            if algorithm.needs_carried or (has_strays and algorithm.carries):
                raise ValueError(
                    f'the state dict has no "carried" numbers for {path!r}, without which {algorithm.name} '
                    'cannot go on; if the paths were renamed, rename them in "carried" too'
                )


def _check_names(
    path: str, slots: Collection[str], part: Settings, assigned: set[str], spare: set[str]
) -> None:
    options = part.for_path(path)
    by_rank = part.algorithm.slots_by_rank
    needed = [
        name for name in options.slots if name not in by_rank or name in slots or by_rank.isdisjoint(slots)
    ]
    spare |= {EMA_SLOT} if options.flags.ema else set()
    check_names(path, slots, needed, part.slots_in_flux(assigned), spare)


def _check_complete(path: str, slots: Collection[str], part: Settings, assigned: set[str]) -> None:
    """Refuse to save an entry that lacks slots, which a step would add but loading would refuse."""
    try:
        _check_names(path, slots, part, assigned, set(slots))
    except ValueError:
        raise ValueError(
            f"the state of {path!r} has only the slots {list(slots)}, so it could not be loaded; set the "
            f"rest of {list(part.for_path(path).slots)}, take a step first, or delete the entry"
        ) from None


def _shape_of(slots: Mapping[str, Any]) -> tuple[int, ...]:
    names = slots.keys() - {RESIDUAL_SLOT, EMA_SLOT} or slots.keys() - {RESIDUAL_SLOT} or slots
    return parameter_shape([tuple(np.shape(slots[name])) for name in names])


def _in_state_dtype(
    slots: Mapping[str, Any], algorithm: Algorithm, state_dtype: str | None
) -> dict[str, Any]:
    """Return the slots to convert now. The first step, which sees the parameter, converts any others."""
    moments = [slots[name] for name in slots if name in algorithm.slots]
    if not moments or state_dtype in (None, "param"):
        return {}
    like_param = describe(np.empty((), moments[0].dtype), "").layout
    like_param = make_layout(like_param.dtype, like_param.itemsize, _shape_of(slots))
    return converted(slots, like_param, algorithm, StateBuilder(algorithm), state_dtype)


def _checked_entry(
    path: str, slots: dict[str, Any], present: Mapping[str, Any], algorithm: Algorithm
) -> dict[str, Any]:
    """Validate one path's slots, and return them converted to the dtypes that a step needs.

    No parameter is at hand, so its shape is inferred from the `present` state, or else from the loaded slots.
    """
    if RESIDUAL_SLOT in slots and len(slots) > 1 and slots[RESIDUAL_SLOT].shape != _shape_of(slots):
        # The other slots were pruned, and the next step would have dropped it.
        slots = {name: array for name, array in slots.items() if name != RESIDUAL_SLOT}
    layouts = {name: describe(array, "").layout for name, array in slots.items()}
    shape = _shape_of(present or slots)
    wanted = checked_dtypes(
        path, {name: (layout.dtype, layout.shape) for name, layout in layouts.items()}, algorithm, shape
    )
    return {
        name: array
        if wanted[name] == layouts[name].dtype
        else np.array(array, dtypes.numpy_dtype(wanted[name]))
        for name, array in slots.items()
    }
