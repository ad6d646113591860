"""Several torch classes as one `torch.optim.Optimizer`."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import torch

from .. import docstrings
from ..optimizer import declaration_of
from ..options import OF_THE_WHOLE, OfAnyPartition, refuse_unknown
from ..partition.settings import DEFAULTS
from .optimizer import TorchOptimizer, hand_over
from .param_groups import PART, Group, Originals, bounded, our_keys
from .schedule_free import ScheduleFree

_OPTIONS = {name: DEFAULTS[name] for name in our_keys(DEFAULTS)}


class Partition(TorchOptimizer):
    """One optimizer that is made of several, such as Muon for the matrices and AdamW for the rest.

    Its `param_groups` are those of its parts, in order. It owns the step count, the state, and the options
    `clip_norm`, `clip_value`, `loss_scale`, `skip_nonfinite` and `accumulate`. Its other options apply to
    each part that has left them at the default.

    Args:
        parts: Optimizers of `fusestep.optim.torch` that have taken no step.

    Example:
        >>> import torch
        >>> from fusestep.optim.torch import AdamW, Muon, Partition
        >>> layer = torch.nn.Linear(4, 8)
        >>> opt = Partition([Muon([layer.weight], lr=0.02), AdamW([layer.bias])], clip_norm=1.0)
        >>> [group["lr"] for group in opt.param_groups]
        [0.02, 0.001]
    """

    def __init__(self, parts: Iterable[TorchOptimizer], **options: Unpack[OfAnyPartition]) -> None:
        refuse_unknown(options, _OPTIONS, "Partition")
        if isinstance(parts, Mapping | torch.optim.Optimizer) or not (parts := list(bounded(parts))):
            raise TypeError("parts must be a list of optimizers, such as [Muon(matrices), AdamW(others)]")
        for number, part in enumerate(parts):
            _check_part(number, part)
        self._originals = Originals(tuple(part._originals.classes[0] for part in parts), is_partition=True)
        self._part_defaults = [_with(part.defaults, options, part.defaults) for part in parts]
        first, *others = self._part_defaults
        defaults = {name: value for name, value in first.items() if all(name in other for other in others)}
        copies = [
            _with(group, options, part.defaults) | {PART: k}
            for k, part in enumerate(parts)
            for group in part.param_groups
        ]
        torch.optim.Optimizer.__init__(self, copies, defaults)
        # The copies have passed every check, so the parts' own groups can take their place.
        groups = [group for part in parts for group in part.param_groups]
        for group, copy in zip(groups, self.param_groups, strict=True):
            group.update(copy)
        self.param_groups[:] = groups
        self._parts = parts
        for part in parts:
            hand_over(part)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group to the optimizer whose number is its key "part"."""
        if isinstance(param_group, dict):
            for name, value in self._part_defaults[self._originals.part_of(param_group)].items():
                if name not in OF_THE_WHOLE:
                    param_group.setdefault(name, value)
        super().add_param_group(param_group)
        self._show_groups_in_parts()

    def _set_default(self, name: str, value: Any) -> None:
        for original, defaults in zip(self._originals.classes, self._part_defaults, strict=True):
            if name in declaration_of(original).defaults:
                defaults[name] = value
        if all(name in defaults for defaults in self._part_defaults):
            self.defaults[name] = value

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"parts": (self._originals.classes, self._part_defaults)}

    def __setstate__(self, given: dict[str, Any]) -> None:
        if "parts" in given:
            classes, self._part_defaults = given["parts"]
            self._originals = Originals(classes, is_partition=True)
        super().__setstate__({name: value for name, value in given.items() if name != "parts"})
        self._show_groups_in_parts()

    def _show_groups_in_parts(self) -> None:
        """Keep a scheduler that was given one of the parts working on the groups that are stepped."""
        for number, part in enumerate(vars(self).get("_parts", ())):
            part.param_groups = [group for group in self.param_groups if group[PART] == number]


docstrings.add_options(Partition, _OPTIONS)


def _with(group: Group, options: Mapping[str, Any], defaults: Group) -> Group:
    """Return a copy of a group, with the Partition's options where it and its part have left the default."""
    is_left = {name: _is_default(group, name) and _is_default(defaults, name) for name in options}
    # A group has a key that its part lacks only if the user wrote it there.
    return group | {
        name: options[name] for name in options if is_left[name] and (name in defaults or name not in group)
    }


def _is_default(group: Group, name: str) -> bool:
    value = group.get(name, DEFAULTS[name])
    return value is DEFAULTS[name] or (isinstance(value, int | float | str) and value == DEFAULTS[name])


def _check_part(number: int, part: Any) -> None:
    label = f"part {number}, a {type(part).__name__},"
    if not isinstance(part, TorchOptimizer) or isinstance(part, Partition):
        raise TypeError(f"{label} must be one of the other classes of fusestep.optim.torch")
    if type(part).step is not TorchOptimizer.step:
        raise TypeError(f"{label} has a step of its own, which a Partition would not call")
    if part._optimizer_step_pre_hooks or part._optimizer_step_post_hooks:
        raise TypeError(f"{label} has a step hook, which would not be called; register it on the Partition")
    if isinstance(part, ScheduleFree):
        raise TypeError(f"{label} needs eval() and train(), which a Partition does not have")
    if part.state or any(PART in group for group in part.param_groups):
        raise ValueError(f"{label} has state or is a part already, but a Partition starts afresh")
    for name in OF_THE_WHOLE:
        if not _is_default(part.param_groups[0], name):
            raise ValueError(f"{label} has {name}, which belongs to the whole; pass it to the Partition")
