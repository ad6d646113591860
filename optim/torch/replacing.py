"""Puts a parameter with other rows in the place of one that a torch class has."""

from collections.abc import Sequence
from typing import Any

import torch

from ...kernels.interface import SUM_SLOT
from ..reindexing import reindexed
from .dtensors import is_spread
from .link import Link
from .param_groups import Group
from .progress import SavedProgress
from .state import TorchState


def replace_param(
    link: Link, groups: Sequence[Group], state: TorchState, old: Any, new: Any, index: Any
) -> SavedProgress:
    """Move the reindexed state and the place in the groups over to `new`, and return the run's progress."""
    paths = {id(param): path for path, param in link.params.items()}
    if id(old) not in paths:
        raise ValueError("old_param is not one of this optimizer's parameters")
    if not isinstance(new, torch.Tensor) or not new.is_leaf:
        raise TypeError("new_param must be a leaf tensor, such as torch.nn.Parameter(rows)")
    if new is not old and id(new) in paths:
        raise ValueError("new_param is already one of this optimizer's parameters")
    if is_spread(old) or is_spread(new):
        raise TypeError("reindex cannot be used under FSDP2, where rows would move between ranks")
    if state.get(old) and old.shape[1:] != new.shape[1:]:  # 8-bit state does not know its shape.
        raise ValueError(
            f"old_param has shape {tuple(old.shape)}, so its rows do not fit new_param's {tuple(new.shape)}"
        )
    with link.stepper.lock:
        slots = reindexed(
            link.accumulator, paths[id(old)], new, index, len(old) if new is not old and old.ndim else None
        )
        saved = link.progress(state)
    if entry := state.pop(old, None):
        if entry.pop(SUM_SLOT, None) is not None and old in saved.gradients.arrays:
            entry[SUM_SLOT] = saved.gradients.arrays[old]
        state[new] = entry | slots
    for group in groups:
        group["params"][:] = [new if param is old else param for param in group["params"]]
    gradients = saved.gradients._replace(
        arrays={new if param is old else param: total for param, total in saved.gradients.arrays.items()},
        rows={new if param is old else param: rows for param, rows in saved.gradients.rows.items()},
    )
    unstepped = [new if param is old else param for param in saved.unstepped]
    return SavedProgress(saved.counters, gradients, unstepped)
