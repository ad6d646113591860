"""Puts a parameter with other rows in the place of one that a torch class has.

Its path stays the same, so the link is edited in place, and no other parameter is visited.
"""

from typing import Any

import torch

from ...kernels.interface import SUM_SLOT, signals_deferred
from ..reindexing import reindexed
from .dtensors import is_spread
from .link import Link
from .state import TorchState
from .tensors import for_torch


def replace_param(link: Link, state: TorchState, old: Any, new: Any, index: Any) -> None:
    """Move the reindexed state and the place in the groups over to `new`: both, or neither."""
    if id(old) not in link.places:
        raise ValueError("old_param is not one of this optimizer's parameters")
    if not isinstance(new, torch.Tensor) or not new.is_leaf:
        raise TypeError("new_param must be a leaf tensor, such as torch.nn.Parameter(rows)")
    if new is not old and id(new) in link.places:
        raise ValueError("new_param is already one of this optimizer's parameters")
    if is_spread(old) or is_spread(new):
        raise TypeError("reindex cannot be used under FSDP2, where rows would move between ranks")
    path = "{}/{}".format(*link.places[id(old)][0])
    old_rows = len(old) if new is not old and old.ndim else None
    with link.stepper.lock, signals_deferred():
        link.mirror.follow_one(state, path)
        slots = reindexed(link.accumulator, path, new, index, old_rows)
        if entry := state.pop(old, None):
            state[new] = entry | {name: for_torch(new, array) for name, array in slots.items()}
            gradients = link.accumulator.gradients
            is_shown = state[new].pop(SUM_SLOT, None) is not None
            if is_shown and gradients and (total := gradients.array(path)) is not None:
                state[new][SUM_SLOT] = total
        link.replace(path, new)
        link.mirror.take_replaced(path, slots)
