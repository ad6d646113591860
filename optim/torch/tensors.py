"""Allocation of state as torch tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...kernels.interface import Layout


def _over(array: np.ndarray[Any, Any]) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def allocate(layout: Layout, content: Any, ours: Callable[[], Any]) -> Any:
    """Return a new state tensor. GPU memory comes from torch's pool.

    CPU memory comes from `ours`, which keeps a tensor's slots from colliding in the cache.
    """
    if layout.is_on_cpu:
        return _over(ours())
    strides = [stride // layout.itemsize or 1 for stride in layout.strides]
    tensor = torch.empty_strided(
        layout.shape, strides, dtype=getattr(torch, layout.dtype), device=f"cuda:{layout.device}"
    )
    return (
        tensor.copy_(_over(np.array(content))) if isinstance(content, np.ndarray) else tensor.fill_(content)
    )
