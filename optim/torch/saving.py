"""The groups and the state in a torch class's state dict, which has torch's format."""

import dataclasses
from collections import UserString, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...kernels.interface import (
    COMMON_SLOTS,
    EMA_SLOT,
    RESIDUAL_SLOT,
    SUM_SLOT,
    Algorithm,
    StateBuilder,
    blockwise,
    describe,
)
from ..checkpoint.released import renamed_options, renamed_slots
from ..optimizer import Optimizer, declaration_of
from ..options import DynamicScale, needs_steps, value_at
from ..other_packages import translated
from ..state_checks import Shape, check_average_fits, check_names, check_same_order, checked_dtypes
from ..state_formats import converted
from ..stepper import Stepper
from ..unused_averages import is_unused
from . import bounds, dtensors, tensors
from .arguments import shown_in_groups
from .groups import Groups
from .param_groups import PART, Group, Originals, by_path
from .quantized import Pickled, QuantizedState
from .state import TorchState, slot_names


class Unchanged:
    """Carries a parameter's state through torch's loading, which would cast it to the parameter's dtype."""

    def __init__(self, entry: Any) -> None:
        self.entry = entry


class LiveState(dict[Any, Any]):
    """State whose tensors an optimizer still uses. Only `copy.copy` hands it on as it is."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def saved_entry(entry: Mapping[str, Any], param: Any, total: Any, count: int) -> dict[str, Any]:
    """Return a parameter's state as it is saved, with `total` if that is its accumulated gradient."""
    saved = dict(entry)
    for name in saved.keys() & COMMON_SLOTS.keys():
        if isinstance(saved[name], torch.Tensor) and saved[name].shape != param.shape:
            if name == EMA_SLOT and not is_unused(saved[name]):
                check_average_fits("a parameter", tuple(saved[name].shape), tuple(param.shape))
            del saved[name]  # The parameter was pruned, and the next step would make this again.
    if dtensors.is_spread(saved.get(RESIDUAL_SLOT)):  # Neither gloo nor NCCL can gather int16.
        saved[RESIDUAL_SLOT] = saved[RESIDUAL_SLOT].int()
    for name, value in saved.items():
        if isinstance(share := dtensors.local(value), QuantizedState):
            alias = share.to_be_pickled(Pickled.AS_BYTES)
            saved[name] = dtensors.spread_like(param, alias) if dtensors.is_spread(value) else alias
    if isinstance(step := saved.get("step"), torch.Tensor) and step.item() != count > 2**24:
        saved["step"] = torch.tensor(count, dtype=torch.float64, device="cpu")  # float32 has rounded it.
    return saved if total is None else saved | {SUM_SLOT: total}


def as_plain_data(original: type[Optimizer], group: Group, steps: int) -> Group:
    """Return a group that `torch.load` takes by default, and that torch's classes can use.

    A schedule becomes its next value.
    """
    plain = {name: value for name, value in group.items() if name not in shown_in_groups(original)}
    for name in group.keys() & declaration_of(original).defaults:
        if isinstance(group[name], DynamicScale):
            plain[name] = dataclasses.asdict(group[name])
        elif needs_steps(group[name]):
            plain[name] = value_at(group[name], steps)
    if "bounds" in plain:
        plain["bounds"] = bounds.as_tensors(plain["bounds"])
    return {name: _built_in(value) for name, value in plain.items()}


def _built_in(value: Any) -> Any:
    """Return a value in Python's own types, where it has those of NumPy or of a configuration library."""
    if isinstance(value, UserString):
        return str(value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | torch.Size):
        return (tuple if isinstance(value, tuple) else list)(map(_built_in, value))
    if isinstance(value, Mapping):
        return {key: _built_in(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.item() if value.size == 1 else value.tolist()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    return value


def loaded_groups(originals: Originals, given: Mapping[str, Any], present: Sequence[Group]) -> list[Group]:
    """Return the `given` groups, which torch pairs with the `present` ones by position."""
    check_same_order(_names_in(given["param_groups"]), _names_in(present))
    pairs = zip(given["param_groups"], present, strict=True)
    return [_loaded_group(originals.of(ours), theirs, ours, given["state"]) for theirs, ours in pairs]


def _names_in(groups: Sequence[Group]) -> list[str]:
    return [str(name) for group in groups for name in group.get("param_names", ())]


def _loaded_group(original: type[Optimizer], saved: Group, present: Group, state: TorchState) -> Group:
    """Return the `saved` group, but keep each `present` option that is a schedule or was not saved."""
    if saved.get(PART, present.get(PART)) != present.get(PART, saved.get(PART)):
        raise ValueError(f"a loaded group is of part {saved[PART]}, but this one is of part {present[PART]}")
    algorithm, declared, _ = declaration_of(original)
    saved = renamed_options(saved, algorithm.renamed_options)
    saved = translated(saved, algorithm.name, declared) | saved
    present = renamed_options(present, algorithm.renamed_options)
    # torch's AdamW stays decoupled, even with the groups of an Adam.
    lasting = ["decoupled_weight_decay"] if algorithm.name == "adamw" else []
    if present.get("state_dtype") is not None:  # One that was passed converts the loaded state.
        lasting.append("state_dtype")
    options = {name: value for name, value in present.items() if name in declared or name == PART}
    group = (
        options
        | saved
        | {name: value for name, value in options.items() if needs_steps(value) or name in lasting}
    )
    if isinstance(group.get("loss_scale"), Mapping):
        group["loss_scale"] = DynamicScale(**group["loss_scale"])
    if "bounds" in group:
        group["bounds"] = bounds.loaded(group, present)
    is_open = "stack_axes" in declared and group.get("stack_axes") is None
    if is_open and any(param.ndim == 3 and param in state for param in group["params"]):
        group["stack_axes"] = 0  # An earlier release stepped three axes without the option.
    return group


def loaded_state(
    originals: Originals, groups: Sequence[Group], saved: TorchState, usable: TorchState
) -> TorchState:
    """Check the `saved` state, and return a copy. Only the tensors that are also in `usable` are shared."""
    stepper = Groups(originals, groups).stepper
    paths = {param: path for path, param in by_path(groups).items()}
    state: TorchState = defaultdict(dict)
    for key, entry in saved.items():
        entry = entry.entry if isinstance(entry, Unchanged) else entry
        if path := paths.get(key):
            group = groups[int(path.partition("/")[0])]
            entry = _loaded_entry(entry, key, path, group, stepper, usable.get(key, {}))
        state[key] = entry
    return state


def _loaded_entry(
    saved: Any, param: Any, path: str, group: Group, stepper: Stepper, usable: Mapping[str, Any]
) -> dict[str, Any]:
    """Check a parameter's loaded state, and return it on the parameter's device, in the state's own dtype."""
    algorithm = stepper.settings.part_for(path).algorithm
    shape = tuple(param.shape)
    saved = renamed_slots(saved, algorithm.renamed_slots)
    # A flattened checkpoint gives an empty dict for a key that it lacks.
    entry = {name: value for name, value in dict(saved).items() if type(value) is not dict or value}
    residual = entry.get(RESIDUAL_SLOT)
    if isinstance(residual, torch.Tensor) and (residual.is_floating_point() or residual.shape != shape):
        del entry[RESIDUAL_SLOT]  # torch's class has cast it, or the other slots were pruned without it.
    slots = {name: entry[name] for name in (*slot_names(algorithm), SUM_SLOT) if entry.get(name) is not None}
    slots = {name: tensors.restored(value, param, algorithm, name) for name, value in slots.items()}
    given = {name: _outline(value, name, path) for name, value in slots.items()}
    wanted = checked_dtypes(path, given, algorithm, shape)
    if entry.keys() - {SUM_SLOT}:
        _check_keys(entry, slots, path, shape, stepper)
        if "step" not in entry and "step" in group:  # Apex counts in the group.
            entry["step"] = group["step"]
    for name in ("step", *algorithm.carries):
        # Numbers become views of our counts. Only a count that processes share must stay the tensor it is.
        value: Any = entry.get(name)
        is_live = value is usable.get(name)
        if isinstance(value, torch.Tensor) and not (is_live and value.is_cpu and value.is_shared()):
            entry[name] = value.item()
    for name, value in slots.items():
        if blockwise.format_of(wanted[name]):
            entry[name] = _loaded_quantized(value, param, usable.get(name))
            continue
        is_wide = name in algorithm.wide_slots
        dtype = torch.promote_types(param.dtype, torch.float32) if is_wide else getattr(torch, wanted[name])
        if value.dtype != dtype or value is not usable.get(name) or blockwise.format_of(given[name][0]):
            source = dtensors.placed_like(param, value.to_dense() if value.is_sparse else value.detach())
            model = param if source.shape == param.shape else source
            device = source.device if param.is_meta else param.device
            value = torch.empty_like(model, dtype=dtype, device=device, requires_grad=False).copy_(source)
        entry[name] = value
    return entry | _in_state_dtype(
        entry, param, algorithm, stepper.settings.for_path(path).given["state_dtype"]
    )


def _loaded_quantized(value: Any, param: Any, usable: Any) -> Any:
    """Return this rank's share of 8-bit state, which is a copy unless it has the memory of `usable`."""
    share = dtensors.local(value)
    if share.codes is getattr(dtensors.local(usable), "codes", None):
        return usable
    device = share.device if param.is_meta else dtensors.local(param).device
    values = dtensors.local(dtensors.placed_like(param, value))
    return dtensors.spread_like(param, QuantizedState.holding(values, share.codec, device))


def _in_state_dtype(
    entry: Mapping[str, Any], param: Any, algorithm: Algorithm, state_dtype: str | None
) -> dict[str, Any]:
    """Return the slots that `state_dtype` converts."""
    if state_dtype is None or param.is_meta:
        return {}
    slots = {
        name: tensors.for_stepper(entry[name]) for name in algorithm.slots if entry.get(name) is not None
    }
    layout = describe(dtensors.local(param).detach(), "a parameter").layout
    builder = StateBuilder(algorithm, allocator=tensors.allocate)
    new = converted(slots, layout, algorithm, builder, state_dtype, param.numel())
    return {name: tensors.for_torch(param, array) for name, array in new.items()}


def _check_keys(
    entry: Mapping[str, Any], slots: Mapping[str, Any], path: str, shape: Shape, stepper: Stepper
) -> None:
    algorithm = stepper.settings.part_for(path).algorithm
    found = [name for name, value in entry.items() if value is not None]
    needed = [
        name for name in stepper.settings.for_path(path).slots if algorithm.shape_of(name, shape) is not None
    ]
    # torch makes an optional slot only when it is first used. But a key that we do not know is suspect.
    optional = [name for name in needed if algorithm.slots[name].when and {*found} <= {*slots, "step"}]
    check_names(path, found, needed, optional, spare=found)
    if algorithm.needs_carried and (missing := [name for name in algorithm.carries if name not in found]):
        raise ValueError(
            f"the loaded state of {path!r} lacks {missing}, without which {algorithm.name} cannot go on; "
            "is it from another package's optimizer? Load only the model, and start this one afresh"
        )


def _outline(value: Any, name: str, path: str) -> tuple[str, Shape]:
    """Return a loaded slot's dtype and shape."""
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"the loaded state {name!r} of {path!r} is a {type(value).__name__}, not a tensor")
    if isinstance(share := dtensors.local(value), QuantizedState):
        return share.codec.name, tuple(value.shape)
    return str(value.dtype).removeprefix("torch."), tuple(value.shape)
