"""Descriptions of how an array's elements are laid out in memory."""

import functools
import math
from typing import Any, NamedTuple

from .blockwise import BlockFormat, format_of
from .dtypes import COMPONENTS

CPU = -1  # Any other device is a CUDA ordinal.
DEFAULT_STREAM = 1  # CUDA's legacy stream


class Layout(NamedTuple):
    """A full description of an array's memory, apart from its address."""

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, and 0 along any axis that has no second element
    device: int
    writable: bool
    swapped: bool  # stored in the other byte order

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_on_cpu(self) -> bool:
        return self.device == CPU

    @property
    def is_complex(self) -> bool:
        return self.dtype in COMPONENTS

    @property
    def is_c_contiguous(self) -> bool:
        return self.strides == make_layout("", self.itemsize, self.shape).strides

    @property
    def block_format(self) -> BlockFormat | None:
        return format_of(self.dtype)

    def is_laid_out_like(self, model: "Layout") -> bool:
        """Return whether both are on one device, with their axes in the same order in memory."""
        return self.device == model.device and memory_order(self) == memory_order(model)

    def in_reals(self) -> "Layout":
        """Return a complex array's layout with a last axis for its two components, and any other as it is."""
        if not self.is_complex:
            return self
        half = self.itemsize // 2
        return make_layout(COMPONENTS[self.dtype], half, (*self.shape, 2), (*self.strides, half), *self[4:])

    def in_bytes(self) -> "Layout":
        """Return the run of bytes that quantized state takes, and any other layout as it is."""
        if not (codec := self.block_format):
            return self
        return make_layout("uint8", 1, (codec.packed_size(self.size),), None, self.device, self.writable)


class Buffer(NamedTuple):
    address: int
    layout: Layout
    owner: Any  # the object that keeps the memory alive and in place
    stream: int | None = None  # the CUDA stream that the producer works on
    unordered: bool = False  # DLPack hides the producer's stream, so its later work may not wait for ours.
    hides_stream: bool = False  # If so, `stream` is a guess, and the host waits for a step that writes here.


def device_name(device: int) -> str:
    return "the CPU" if device == CPU else f"CUDA device {device}"


def dense_strides(
    shape: tuple[int, ...], itemsize: int, order: tuple[int, ...] | None = None
) -> tuple[int, ...]:
    """Return strides without gaps. `order` lists the axes from outermost to innermost (default: C order)."""
    strides = [0] * len(shape)
    step = itemsize
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


@functools.lru_cache(maxsize=4096)
def make_layout(
    dtype: str,
    itemsize: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
    device: int = CPU,
    writable: bool = True,
    swapped: bool = False,
) -> Layout:
    strides = dense_strides(shape, itemsize) if strides is None else strides
    meaningful = (
        stride if size > 1 and 0 not in shape else 0 for size, stride in zip(shape, strides, strict=True)
    )
    return Layout(dtype, itemsize, shape, tuple(meaningful), device, writable, swapped)


@functools.lru_cache(maxsize=4096)
def memory_order(layout: Layout) -> tuple[int, ...]:
    """Return the axes from outermost to innermost."""
    return tuple(sorted(range(len(layout.shape)), key=lambda axis: -abs(layout.strides[axis])))


@functools.lru_cache(maxsize=4096)
def extent(layout: Layout) -> tuple[int, int]:
    """Return the offsets, from the buffer's address, of its first byte and of the byte after its last."""
    if 0 in layout.shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + layout.itemsize


@functools.lru_cache(maxsize=4096)
def overlaps_itself(layout: Layout) -> bool:
    if 0 in layout.shape:
        return False
    covered = layout.itemsize
    for axis in reversed(memory_order(layout)):
        size = layout.shape[axis]
        stride = abs(layout.strides[axis])
        if size > 1 and stride < covered:
            return True
        covered += (size - 1) * stride
    return False
