"""What one tensor's buffers must have in common before a kernel may touch them."""

import math
from collections.abc import Mapping, Sequence

from ..codegen.definition import Algorithm
from ..codegen.sums import Transformed
from ..common.dtypes import FLOATS, PARTS, RESIDUAL, state_type
from ..common.layout import CPU, Buffer, Layout, device_name, overlaps_itself
from ..formats.blockwise import (
    state_dtype_of,
)
from ..interop.buffers import is_untyped


def check_readable(buffer: Buffer, label: str) -> None:
    layout = buffer.layout.in_reals()
    if layout.device != CPU and (
        layout.swapped or math.gcd(buffer.address, *layout.strides) % layout.itemsize
    ):
        raise ValueError(f"{label} is byte-swapped or not aligned to its elements, which a GPU cannot read")


def check_float(layout: Layout, label: str) -> None:
    if layout.dtype not in FLOATS and not layout.is_complex:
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
    if (layout.is_complex) != (param.is_complex):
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


def check_slots(
    algorithm: Algorithm, slots: Mapping[str, tuple[Layout, str]], param: Layout
) -> list[tuple[Layout, str]]:
    """Returns those that are not wide."""
    narrow = [own for name, own in slots.items() if not algorithm.slots[name].wide]
    for name, (layout, label) in slots.items():
        if not layout.block_format:
            check_float(layout, label)
        elif layout.block_format.is_signed != algorithm.slots[name].is_signed:
            raise TypeError(f"{label} is {layout.dtype}, so it was made for another slot")
        if (shape := algorithm.shape_of(name, param.shape)) not in (param.shape, layout.shape):
            raise ValueError(
                f"{label} has shape {layout.shape}, but must have {shape} for a parameter of {param.shape}"
            )
        check_beside(layout, label, param._replace(shape=shape or ()))
        check_writable(layout, label)
        if algorithm.slots[name].wide:
            if layout.dtype != (dtype := state_type(param.dtype)):
                raise TypeError(f"{label} has dtype {layout.dtype}, but beside {param.dtype} must be {dtype}")
        elif state_dtype_of(layout.dtype) != state_dtype_of(narrow[0][0].dtype):
            raise TypeError(
                f"{label} is {layout.dtype} and {narrow[0][1]} is {narrow[0][0].dtype}; "
                "one tensor's state must share a dtype"
            )
    return narrow


def check_for_sums(
    algorithm: Algorithm, slots: Sequence[str], param: Layout, label: str, some_rows: bool
) -> None:
    name = algorithm.name
    if some_rows:
        raise TypeError(
            f"{label} has Rows for a gradient, but {name} takes sums over whole tensors; pass a dense one"
        )
    if algorithm.derives and param.is_complex:
        raise TypeError(f"{label} is complex, but {name} works on real matrices")
    wanted = [
        slot
        for slot in algorithm.slots
        if slot in algorithm.slots_by_rank and algorithm.shape_of(slot, param.shape) is not None
    ]
    if wanted != (found := [slot for slot in slots if slot in algorithm.slots_by_rank]):
        raise ValueError(f"{label} has {len(param.shape)} axes, so its state must be {wanted}, not {found}")
    if isinstance(algorithm.sums, Transformed):
        if len(param.shape) < 2:
            raise ValueError(
                f"{label} has shape {param.shape}, but {name} steps only matrices; give the others to AdamW, "
                "say, with optim.Partition"
            )
        if param.device != CPU:
            raise ValueError(f"{label} is on {device_name(param.device)}, but {name} runs on the CPU only")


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
