"""Allocation of state as torch tensors."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...kernels.interface import Layout, blockwise, warn_user

# These are the stems of the methods that would take packed bytes for numbers, as `mul_` and `__imul__` do.
_ARITHMETIC = re.compile(
    r"_*(foreach_)?[ir]?(add|addcmul|sub|mul|div|truediv|pow|neg|abs|sqrt|clamp|lerp|where|mean|norm|"
    r"(masked_|index_)?fill|setitem)_*"
)


class PackedState(torch.Tensor):  # type: ignore[misc]
    """The bytes of 8-bit state. It warns if it is computed with, as by code that expects torch's moments."""

    _is_plain_tensor = True  # Routines may read its C++ object, since it overrides nothing about its memory.

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_cleared = args and type(args[-1]) in (int, float) and args[-1] == 0  # Zero bytes are zeros.
        if _ARITHMETIC.fullmatch(name) and not is_cleared:
            warn_user(
                "this tensor is the packed bytes of 8-bit state, and arithmetic on it garbles the values; "
                "clear it with zero_(), or give the parameters whose state you edit another state_dtype"
            )
        result = super().__torch_function__(func, types, args, kwargs)
        is_other = isinstance(result, PackedState) and name != "__get__" and result.dtype != torch.uint8
        return result.as_subclass(torch.Tensor) if is_other else result


def marked(tensor: Any) -> Any:
    """Return a slot as a `PackedState` if it is quantized, and otherwise as it is."""
    return tensor.as_subclass(PackedState) if tensor.dtype == torch.uint8 else tensor


def unpacked(packed: Any, shape: Sequence[int], is_signed: bool) -> Any:
    """Return quantized state as bfloat16, which holds each of its values exactly."""
    codec = blockwise.format_by_size(math.prod(shape), len(packed), is_signed)
    assert codec
    values = codec.decode(packed.as_subclass(torch.Tensor).cpu().numpy(), math.prod(shape))
    return torch.from_numpy(values).reshape(shape).to(packed.device, torch.bfloat16)


def _over(array: np.ndarray[Any, Any]) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def allocate(layout: Layout, content: Any, ours: Callable[[], Any]) -> Any:
    """Return a new state tensor. GPU memory comes from torch's pool.

    CPU memory comes from `ours`, which keeps a tensor's slots from colliding in the cache.
    """
    if layout.is_on_cpu:
        return marked(_over(ours()))
    strides = [stride // layout.itemsize or 1 for stride in layout.strides]
    tensor = torch.empty_strided(
        layout.shape, strides, dtype=getattr(torch, layout.dtype), device=f"cuda:{layout.device}"
    )
    tensor = (
        tensor.copy_(_over(np.array(content))) if isinstance(content, np.ndarray) else tensor.fill_(content)
    )
    return marked(tensor)
