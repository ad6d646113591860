"""The arrays in `bounds`, on their way into a param group, and to and from a state dict."""

import math
from typing import Any

import numpy as np
import torch

from ...kernels.interface import PerElement, checks, copy_on_host
from . import tensors
from .param_groups import Group


def as_given(checked: Any) -> Any:
    """Return a checked option with the user's arrays in it, and lists where they gave any other sequence."""
    if type(checked) is tuple:
        return tuple(map(as_given, checked))
    if isinstance(checked, PerElement):
        return checked.array.tolist() if checked.is_portable else checked.array
    return checked


def as_tensors(bounds: Any) -> Any:
    """Return the bounds with a tensor for each array, since `torch.load` takes no other kind by default."""
    if not (ends := _ends_if_any_array(bounds)):
        return checks.interval.as_pair(bounds)
    return tuple(
        end if values is None or isinstance(end, torch.Tensor) else tensors.over(values)
        for end, values in zip(ends, _on_host(ends), strict=True)
    )


def loaded(group: Group, present: Group) -> Any:
    """Return a loaded group's bounds, with each tensor on the device of the parameters.

    A `present` array that has the same values stays, so that its owner's later edits still take effect.
    """
    bounds = group["bounds"]
    if bounds is present.get("bounds") or not (ends := _ends_if_any_array(bounds)):
        return bounds
    devices = {param.device for param in group["params"] if not param.is_meta}
    earlier = _ends_if_any_array(present.get("bounds")) or (None, None)
    found = []
    for end, values, present_end, present_values in zip(
        ends, _on_host(ends), earlier, _on_host(earlier), strict=True
    ):
        if values is not None and np.array_equal(values, present_values):
            found.append(present_end)
        else:
            found.append(end.to(*devices) if isinstance(end, torch.Tensor) and len(devices) == 1 else end)
    return tuple(found)


def _is_array(end: Any) -> bool:
    return math.prod(getattr(end, "shape", ())) != 1


def _ends_if_any_array(bounds: Any) -> tuple[Any, ...]:
    ends = checks.interval.as_pair(bounds)
    return tuple(ends) if isinstance(ends, list | tuple) and any(map(_is_array, ends)) else ()


def _on_host(ends: tuple[Any, ...]) -> list[Any]:
    """Return a copy of each end that is an array, and None for any other."""
    return [
        copy_on_host(check("bounds", end)) if _is_array(end) else None
        for check, end in zip(checks.interval.members, ends, strict=True)
    ]
