"""The checks that a tensor's buffers must pass before a kernel may touch them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ..arrays.buffers import is_untyped
from ..arrays.views import raw_view
from ..definition import Algorithm
from ..formats.blockwise import slot_dtype, state_dtype_of
from ..formats.dtypes import COMPONENTS, FLOATS, RESIDUAL, state_type
from ..formats.layout import CPU, Buffer, Layout, device_name, extent, overlaps_itself
from ..sums import Transformed

_PAIRWISE_LIMIT = 16


def check_readable(buffer: Buffer, label: str) -> None:
    layout = buffer.layout.in_reals()
    if layout.device != CPU and (
        layout.swapped or math.gcd(buffer.address, *layout.strides) % layout.itemsize
    ):
        raise ValueError(f"{label} is byte-swapped or not aligned to its elements, which a GPU cannot read")


def check_float(layout: Layout, label: str) -> None:
    if layout.dtype not in FLOATS and not layout.is_complex:
        cure = (
            "; wrap untyped memory with kernels.view, or pass dtype= to a kernel function"
            if is_untyped(layout)
            else ""
        )
        raise TypeError(
            f"{label} has dtype {layout.dtype}, but must be one of {', '.join((*FLOATS, *COMPONENTS))}{cure}"
        )


def check_writable(layout: Layout, label: str) -> None:
    if not layout.writable:
        raise ValueError(
            f"{label} is read-only or exports only a copy, but this step writes to it; pass a writable array"
        )
    if overlaps_itself(layout):
        raise ValueError(f"{label} has elements that share memory, as in a broadcast view; pass a copy")


def check_param(layout: Layout, label: str) -> None:
    check_float(layout, label)
    check_writable(layout, label)


def check_alike(layout: Layout, label: str, param: Layout) -> None:
    """Raise unless the array and its parameter are both real or both complex."""
    if (layout.is_complex) != (param.is_complex):
        raise TypeError(
            f"{label} is {layout.dtype}, but its parameter is {param.dtype}; both or neither must be complex"
        )


def check_beside(layout: Layout, label: str, param: Layout) -> None:
    """Raise unless the array matches its parameter in shape, device and being real or complex."""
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
    """Check a tensor's state arrays, and return the layout and label of each one that is not wide."""
    narrow = [labelled for name, labelled in slots.items() if not algorithm.slots[name].wide]
    for name, (layout, label) in slots.items():
        if not layout.block_format:
            check_float(layout, label)
        elif layout.block_format.is_signed != algorithm.slots[name].is_signed:
            wanted = slot_dtype(layout.block_format.state_dtype, algorithm.slots[name].is_signed)
            raise TypeError(
                f'{label} is {layout.dtype}, so it was made for another slot; it must be "{wanted}"'
            )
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
            f"{label} has Rows or Masked for a gradient, but {name} takes sums over whole tensors; "
            "pass a dense one"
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
    if isinstance(algorithm.sums, Transformed) and len(param.shape) < 2:
        raise ValueError(
            f"{label} has shape {param.shape}, but {name} steps only matrices; give the others to AdamW, "
            "say, with optim.Partition or, for a torch class, fusestep.optim.torch.Partition"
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


# No written array may share a byte with another. The functions below are the exact test, for the cases that
# the quick test in native/overlap.py cannot settle.


def _suspects(buffers: Sequence[Buffer], written: Sequence[bool]) -> list[int]:
    """Return a list of the first buffer found to touch another's written bytes, or an empty list.

    Marking the written bytes in a map avoids trying every pair among many interleaved views.
    """
    sizes = [buffer.layout.itemsize for buffer in buffers]
    low = min(buffer.address + extent(buffer.layout)[0] for buffer in buffers)
    high = max(buffer.address + extent(buffer.layout)[1] for buffer in buffers)
    unit = math.gcd(
        *sizes, *(n for buffer in buffers for n in (buffer.address - low, *buffer.layout.strides))
    )
    taken = np.zeros((high - low) // unit, bool)
    for index in sorted(range(len(buffers)), key=lambda index: not written[index]):
        address = buffers[index].address
        layout = buffers[index].layout
        strides = (*(stride // unit for stride in layout.strides), 1)
        marks = np.ndarray(
            (*layout.shape, sizes[index] // unit), bool, taken, (address - low) // unit, strides
        )
        if marks.any():
            return [index]
        marks[...] = written[index]
    return []


def _clash(buffers: Sequence[Buffer], written: Sequence[bool]) -> tuple[int, int] | None:
    """Return the indices of two buffers that clash, or None, among buffers whose address ranges overlap."""
    if len(buffers) == 1 or not any(written):
        return None
    views = [raw_view(buffer) for buffer in buffers]  # They are never read, so GPU memory works too.
    everyone = range(len(buffers))
    for one in everyone if len(buffers) <= _PAIRWISE_LIMIT else _suspects(buffers, written):
        for other in everyone:
            matters = one != other and (written[one] or written[other])
            if matters and np.shares_memory(views[one], views[other]):
                return min(one, other), max(one, other)
    return None


def first_clash(buffers: Sequence[Buffer], written: Sequence[bool]) -> tuple[int, int] | None:
    """Return the indices of two buffers that share memory, at least one of them written, or None.

    No buffer may be empty.
    """
    spans = np.array(
        [[buffer.address + end for end in extent(buffer.layout)] for buffer in buffers], np.int64
    )
    order = np.argsort(spans[:, 0])
    apart = spans[order[1:], 0] >= np.maximum.accumulate(spans[order, 1])[:-1]
    clashes = []
    for cluster in np.split(order, np.flatnonzero(apart) + 1):
        members = sorted(cluster.tolist())
        if pair := _clash([buffers[member] for member in members], [written[member] for member in members]):
            clashes.append((members[pair[0]], members[pair[1]]))
    return min(clashes, default=None)
