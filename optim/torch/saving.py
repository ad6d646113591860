"""The state dict of a torch class. It has torch's format, so extras go where torch's tools keep them.

Sums of gradients are the state `grad_sum`. The rest is JSON under the key `progress` of the first group.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...kernels.interface import Algorithm, blockwise
from ..accumulation import SUM
from ..optimizer import Optimizer, declaration_of
from ..options import DynamicScale, needs_steps, value_at
from ..slots import Shape, check_names, checked_dtypes
from ..stepper import Stepper
from . import dtensors
from .groups import Group
from .link import SavedProgress, by_path
from .state import TorchState, slot_names

PROGRESS = "progress"


class Unchanged:
    """A wrapper that hides state from torch's loading, which would cast it to the parameter's dtype."""

    def __init__(self, entry: Any) -> None:
        self.entry = entry


def _greatest_count(state: TorchState) -> float:
    return max(
        (float(entry.get("step", 0)) for entry in state.values() if isinstance(entry, dict)), default=0
    )


def note_progress(
    groups: Sequence[Group], state: TorchState, progress: SavedProgress, stepper: Stepper
) -> None:
    """Write `progress` into the first group.

    This is skipped if the state alone implies it, since torch's own checkpoints lack the key.
    """
    values = [value for group in groups for name, value in group.items() if name in stepper.settings.values]
    is_needed = any(needs_steps(value) or isinstance(value, DynamicScale) for value in values)
    is_needed |= bool(stepper.sums) or stepper.settings.accumulates
    is_counted = any("step" in entry for entry in state.values() if isinstance(entry, dict))
    if (
        is_needed
        or PROGRESS in groups[0]
        or (is_counted and progress.counters["steps"] != _greatest_count(state))
    ):
        summed = {path: progress.summed[p] for path, p in by_path(groups).items() if p in progress.summed}
        groups[0][PROGRESS] = json.dumps(
            {**progress.counters, "accumulated": progress.accumulated, "summed": summed}
        )


def saved_entry(entry: dict[str, Any], total: Any) -> dict[str, Any]:
    """Return a parameter's state as it is saved, including its gradient sum `total` if it has one."""
    if dtensors.is_spread(entry.get("residual")):  # Neither gloo nor NCCL can gather int16.
        entry = entry | {"residual": entry["residual"].int()}
    return entry if total is None else entry | {SUM: total}


def as_plain_data(group: Group, options: Mapping[str, Any], steps: int) -> Group:
    """Return a group that `torch.load` accepts by default, and that torch's classes can use.

    A schedule is replaced by its next value.
    """
    plain = dict(group)
    for name in group.keys() & options:
        if isinstance(group[name], DynamicScale):
            plain[name] = dataclasses.asdict(group[name])
        elif needs_steps(group[name]):
            plain[name] = value_at(group[name], steps)
    return plain


def loaded_group(original: type[Optimizer], saved: Group, present: Group) -> Group:
    """Return the `saved` group, but keep each `present` option that is a schedule or was not saved."""
    declared = declaration_of(original).defaults
    # torch's AdamW stays decoupled, even with the groups of an Adam.
    lasting = ["decoupled_weight_decay"] if declared["decoupled_weight_decay"] else []
    own = {name: value for name, value in present.items() if name in declared}
    group = (
        own | saved | {name: value for name, value in own.items() if needs_steps(value) or name in lasting}
    )
    if isinstance(group.get("loss_scale"), Mapping):
        group["loss_scale"] = DynamicScale(**group["loss_scale"])
    return group


def loaded_entry(
    saved: Any, param: Any, path: str, present: Mapping[str, Any], stepper: Stepper
) -> dict[str, Any]:
    """Validate a parameter's saved state, and return it with its slots copied to the parameter's device.

    The slots keep their own dtype, and are not cast to the parameter's.
    """
    entry, algorithm, shape = dict(saved), stepper.algorithm, tuple(param.shape)
    if "residual" in entry and torch.is_floating_point(entry["residual"]):  # torch's class has cast it.
        del entry["residual"]
    slots = {name: entry[name] for name in (*slot_names(stepper), SUM) if entry.get(name) is not None}
    given = {name: _outline(value, name, path, algorithm, shape) for name, value in slots.items()}
    wanted = checked_dtypes(path, given, algorithm, shape)
    if entry:
        found = [name for name, own in entry.items() if own is not None]
        needed = [
            own for own in stepper.settings.for_path(path).slots if algorithm.shape_of(own, shape) is not None
        ]
        # torch makes an optional slot only when it is first used. But a key that we do not know is suspect.
        optional = [name for name in needed if algorithm.slots[name].when and {*found} <= {*slots, "step"}]
        check_names(path, found, needed, optional, spare=found)
    for name, value in slots.items():
        if name in algorithm.wide_slots:
            dtype = torch.promote_types(param.dtype, torch.float32)
        elif not blockwise.format_of(given[name][0]):
            dtype = getattr(torch, wanted[name])
        elif wanted[name] == given[name][0]:
            dtype = torch.uint8
        else:
            raise ValueError(f"the loaded state of {path!r} is quantized only in part")
        if value.dtype != dtype or value is not present.get(name):
            source = dtensors.placed_like(param, value.to_dense() if value.is_sparse else value.detach())
            model = param if source.shape == param.shape else source
            device = source.device if param.is_meta else param.device
            entry[name] = torch.empty_like(model, dtype=dtype, device=device, requires_grad=False).copy_(
                source
            )
    return entry


def _outline(value: Any, name: str, path: str, algorithm: Algorithm, param_shape: Shape) -> tuple[str, Shape]:
    """Return a loaded slot's dtype and shape. torch has quantized state as a flat tensor of bytes."""
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"the loaded state {name!r} of {path!r} is a {type(value).__name__}, not a tensor")
    is_narrow = name in algorithm.slots and name not in algorithm.wide_slots
    if is_narrow and value.dtype == torch.uint8 and value.ndim == 1:
        codec = blockwise.format_by_size(math.prod(param_shape), len(value), algorithm.slots[name].is_signed)
        if codec:
            return codec.name, param_shape
    return str(value.dtype).removeprefix("torch."), tuple(value.shape)


def take_progress(groups: Sequence[Group], state: TorchState) -> SavedProgress:
    """Return the progress that the groups and the state record, and remove the sums from `state`."""
    counters, params = json.loads(groups[0].get(PROGRESS, "{}")), by_path(groups)
    accumulated, summed = counters.pop("accumulated", 0), counters.pop("summed", {})
    sums = {
        p: state[p].pop(SUM) for p in params.values() if PROGRESS in groups[0] and SUM in state.get(p, ())
    }
    counters["steps"] = max(counters.get("steps", 0), _greatest_count(state))
    if lost := [path for path in summed if params.get(path) not in sums]:
        raise ValueError(f"the state dict is from within an accumulation, but has no {SUM} for {lost[:5]}")
    return SavedProgress(counters, accumulated, sums, {params[path]: rows for path, rows in summed.items()})
