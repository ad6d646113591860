"""Allocation of state as torch tensors, and the passage of a slot between `opt.state` and the stepper."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...kernels.interface import Algorithm, Layout, TorchBlocks, blockwise
from . import dtensors
from .quantized import QuantizedState


def for_stepper(tensor: Any) -> Any:
    """Return the array that this rank steps, given a tensor of `opt.state`."""
    share = dtensors.local(tensor)
    return share.blocks if type(share) is QuantizedState else share


def for_torch(param: Any, array: Any) -> Any:
    """Return the tensor that stands in `opt.state` for one of the stepper's arrays."""
    return dtensors.spread_like(param, QuantizedState.over(array) if type(array) is TorchBlocks else array)


def restored(value: Any, param: Any, algorithm: Algorithm, name: str) -> Any:
    """Return a slot as it is, unless it is 8-bit state in a form that cannot be stepped.

    Those forms are a view of only some of the values, and the flat bytes that a saved state dict holds.
    """
    share = dtensors.local(value)
    if type(share) is QuantizedState and not share.is_whole:
        return value.clone()
    is_bytes = isinstance(share, torch.Tensor) and share.dtype == torch.uint8 and share.ndim == 1
    if not is_bytes or name not in algorithm.slots or name in algorithm.wide_slots:
        return value
    if dtensors.is_spread(value) and value.dtype == torch.uint8:  # torch has cut the bytes for the ranks.
        value = share = dtensors.gathered(value)
    codec = blockwise.BY_NAME[blockwise.slot_dtype("8bit", algorithm.slots[name].is_signed)]
    model = dtensors.local(param) if dtensors.is_spread(value) else param
    shape = torch.Size(getattr(share, "values_shape", model.shape))
    if len(share) != codec.packed_size(shape.numel()):
        raise ValueError(
            f"the state {name!r} is {len(share)} bytes, but 8-bit state of shape {tuple(shape)} is "
            f"{codec.packed_size(shape.numel())}"
        )
    # The copy is ours alone, so nobody can move or resize it under a step.
    tensor = QuantizedState(share.as_subclass(torch.Tensor).clone(), codec.name, shape)
    return dtensors.spread_like(param, tensor) if dtensors.is_spread(value) else tensor


class PackedState(torch.Tensor):  # type: ignore[misc]
    """The class by which earlier releases' pickles name the bytes of 8-bit state."""


def over(array: np.ndarray[Any, Any]) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def allocate(layout: Layout, content: Any, ours: Callable[[], Any]) -> Any:
    """Return a new state array. GPU memory comes from torch's pool.

    CPU memory comes from `ours`, which keeps a tensor's slots from colliding in the cache.
    """
    if layout.block_format:
        with torch.inference_mode(False):
            return TorchBlocks(allocate(layout.in_bytes(), content, ours), layout.shape, layout.dtype)
    if layout.is_on_cpu:
        return over(ours())
    strides = [stride // layout.itemsize or 1 for stride in layout.strides]
    tensor = torch.empty_strided(
        layout.shape, strides, dtype=getattr(torch, layout.dtype), device=f"cuda:{layout.device}"
    )
    return tensor.copy_(over(np.array(content))) if isinstance(content, np.ndarray) else tensor.fill_(content)
