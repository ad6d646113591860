"""What one tensor's buffers must have in common before a kernel may touch them."""

import math
from collections.abc import Sequence

from ..common.dtypes import FLOATS, PARTS, RESIDUAL, state_type
from ..common.layout import CPU, Buffer, Layout, device_name, in_reals, overlaps_itself
from ..interop.buffers import is_untyped


def check_readable(buffer: Buffer, label: str) -> None:
    layout = in_reals(buffer.layout)
    if layout.device != CPU and (
        layout.swapped or math.gcd(buffer.address, *layout.strides) % layout.itemsize
    ):
        raise ValueError(f"{label} is byte-swapped or not aligned to its elements, which a GPU cannot read")


def check_float(layout: Layout, label: str) -> None:
    if layout.dtype not in FLOATS and layout.dtype not in PARTS:
        cure = "; for untyped memory, pass dtype= to a kernel function" if is_untyped(layout) else ""
        raise TypeError(
            f"{label} has dtype {layout.dtype}, but must be one of {', '.join((*FLOATS, *PARTS))}{cure}"
        )


def check_writable(layout: Layout, label: str) -> None:
    if not layout.writable:
        raise ValueError(f"{label} is read-only, but this step writes to it; pass a writable array")
    if overlaps_itself(layout):
        raise ValueError(f"{label} has elements that share memory, as in a broadcast view; pass a copy")


def check_param(layout: Layout, label: str) -> None:
    check_float(layout, label)
    check_writable(layout, label)


def check_alike(layout: Layout, label: str, param: Layout) -> None:
    if (layout.dtype in PARTS) != (param.dtype in PARTS):
        raise TypeError(
            f"{label} is {layout.dtype}, but its parameter is {param.dtype}; both or neither must be complex"
        )


def check_beside(layout: Layout, label: str, param: Layout) -> None:
    check_alike(layout, label, param)
    if layout.shape != param.shape:
        raise ValueError(f"{label} has shape {layout.shape}, but its parameter has shape {param.shape}")
    # An empty CUDA array has no address that would tell which GPU it is on.
    both_empty_on_gpus = 0 in param.shape and CPU not in (layout.device, param.device)
    if layout.device != param.device and not both_empty_on_gpus:
        raise ValueError(
            f"{label} is on {device_name(layout.device)}, but its parameter is on "
            f"{device_name(param.device)}; move them to one device"
        )


def check_gradient(layout: Layout, label: str, param: Layout, zero_grads: bool) -> None:
    check_float(layout, label)
    check_beside(layout, label, param)
    if zero_grads:
        check_writable(layout, f"with zero_grads, {label}")


def check_slots(slots: Sequence[tuple[Layout, str]], param: Layout) -> None:
    for layout, label in slots:
        check_float(layout, label)
        check_beside(layout, label, param)
        check_writable(layout, label)
        first, first_label = slots[0]
        if layout.dtype != first.dtype:
            raise TypeError(
                f"{label} is {layout.dtype} and {first_label} is {first.dtype}; "
                "one tensor's state must share a dtype"
            )


def check_average(layout: Layout, label: str, param: Layout) -> None:
    if layout.dtype != (dtype := state_type(param.dtype)):
        raise TypeError(f"{label} has dtype {layout.dtype}, but an average of {param.dtype} must be {dtype}")
    check_beside(layout, label, param)
    check_writable(layout, label)


def check_residual(layout: Layout, label: str, param: Layout) -> None:
    if layout.dtype != RESIDUAL:
        raise TypeError(f"{label} has dtype {layout.dtype}, but must be {RESIDUAL}")
    check_beside(layout, label, param)
    check_writable(layout, label)
