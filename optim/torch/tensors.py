"""State as torch tensors."""

from typing import Any

import numpy as np
import torch

from ...kernels.interface import (
    CPU,
    ITEMSIZE,
    Backend,
    Layout,
    allocate_like,
    as_packed,
    blockwise,
    dense_strides,
    memory_order,
)


def _over(array: np.ndarray[Any, Any]) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def allocate(backend: Backend, model: Layout, dtype: str, content: Any, number: int) -> Any:
    """On a GPU from torch's pool. On the CPU from ours, which keeps a tensor's slots out of each other's way
    in the cache."""
    if blockwise.format_of(dtype):  # Plain bytes, which all of torch's tools can save and move.
        model, dtype, content = as_packed(model, dtype, content)
    if model.device == CPU:
        return _over(allocate_like(backend, model, dtype, content, number))
    strides = [
        stride // ITEMSIZE[dtype]
        for stride in dense_strides(model.shape, ITEMSIZE[dtype], memory_order(model))
    ]
    tensor = torch.empty_strided(
        model.shape, strides, dtype=getattr(torch, dtype), device=f"cuda:{model.device}"
    )
    return (
        tensor.copy_(_over(np.array(content))) if isinstance(content, np.ndarray) else tensor.fill_(content)
    )
