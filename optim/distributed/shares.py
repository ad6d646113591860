"""The split of each tensor's elements among the ranks, and access to a share in an array of any layout."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.interface import BlockArray, Layout, StateBuilder, blockwise
from ..planner import Share
from ..stepper import Stepper

Array = NDArray[Any]
Bounds = Sequence[int]  # Rank r owns the elements from bounds[r] up to bounds[r + 1], in C order.


class EvenSplit:
    """An even split of tensors. Left-over elements go round the ranks, so totals differ by one at most."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._next = ranks, 0
        self._bounds: dict[tuple[str, int], Bounds] = {}

    def paths(self) -> list[str]:
        """Return the paths in the order in which they were first split."""
        return [path for path, _ in self._bounds]

    def bounds(self, path: str, size: int, rotates: bool = True, unit: int = 1) -> Bounds:
        """Return the bounds of every rank's share of a tensor. Shares start at multiples of `unit`.

        All ranks must ask for new tensors in the same order. A checkpoint keeps that order only for tensors
        with state, so the others pass `rotates=False`, and a hash of the path places their left-over
        elements.
        """
        if (path, size) not in self._bounds:
            each, left_over = divmod(-(-size // unit), self._ranks)
            first = self._next if rotates else zlib.crc32(path.encode(errors="replace"))
            sizes = [each + ((rank - first) % self._ranks < left_over) for rank in range(self._ranks)]
            self._bounds[path, size] = [0, *np.minimum(np.cumsum(sizes) * unit, size).tolist()]
            self._next = (self._next + left_over * rotates) % self._ranks
        return self._bounds[path, size]


def _boxes(array: Array, start: int, stop: int) -> Iterator[Array]:
    """Yield views that together cover elements `start` to `stop` in C order, whatever the array's layout."""
    if start >= stop:
        return
    if array.flags.c_contiguous or array.ndim == 1:
        yield array.reshape(-1)[start:stop]
        return
    row = math.prod(array.shape[1:])
    first, last = -(-start // row), stop // row
    if first > last:
        yield from _boxes(array[last], start - last * row, stop - last * row)
        return
    if start % row:
        yield from _boxes(array[first - 1], start % row, row)
    yield array[first:last]
    if stop % row:
        yield from _boxes(array[last], 0, stop % row)


def beside(array: Array, start: int, run: Array) -> Iterator[tuple[Array, Array]]:
    """Yield pairs of equally shaped views: one of `array`'s elements from `start` on, one of flat `run`."""
    done = 0
    for box in _boxes(array, start, start + len(run)):
        yield box, run[done : done + box.size].reshape(box.shape)
        done += box.size


def flat_copy(array: Any, start: int, stop: int) -> Any:
    if isinstance(array, BlockArray):
        return array.flat_copy(start, stop)
    run = np.empty(stop - start, array.dtype)
    for box, piece in beside(array, start, run):
        piece[...] = box
    return run


class Shares:
    """The record of which elements of each path belong to this rank."""

    def __init__(self, stepper: Stepper, comm: Any) -> None:
        self._stepper, self._rank = stepper, comm.Get_rank()
        self._ranks = comm.Get_size()
        self.split = EvenSplit(self._ranks)
        self.shapes: dict[str, tuple[int, ...]] = {}  # the shapes of the whole tensors
        self.complex_paths: set[str] = set()  # Their shapes have an extra last axis, for real and imaginary.
        self.by_path: dict[str, Share] = {}

    def start_over(self) -> None:
        self.split = EvenSplit(self._ranks)

    def check_shape(self, path: str, shape: tuple[int, ...]) -> None:
        if self._stepper.state.entries.get(path) and self.shapes.get(path, shape) != shape:
            raise ValueError(f"the state of {path!r} is for the shape {self.shapes[path]}, not {shape}")

    def needs_state(self, path: str) -> bool:
        options = self._stepper.settings.for_path(path)
        return bool(options.slots) or options.flags.ema

    def unit_of(self, path: str, size: int, slots: Mapping[str, Any]) -> int:
        """Return the number of elements that a share must start at a multiple of.

        Quantized state is split between its blocks, so the blocks are the same on any number of ranks.
        """
        is_due = (
            blockwise.format_of(self._stepper.settings.for_path(path).given["state_dtype"])
            and size >= blockwise.FEWEST_ELEMENTS
        )
        return (
            blockwise.BLOCK if is_due or any(isinstance(array, BlockArray) for array in slots.values()) else 1
        )

    def bounds_for(self, path: str, param: Layout) -> Bounds:
        options = self._stepper.settings.for_path(path)
        is_complex = param.is_complex
        param = param.in_reals()
        self.check_shape(path, param.shape)
        if is_complex and options.given["state_dtype"] in ("float16", "bfloat16"):
            raise TypeError(f"parameter {path!r} is complex, so its state cannot be 16-bit; give it a group")
        (self.complex_paths.add if is_complex else self.complex_paths.discard)(path)
        has_residual = StateBuilder.needs_residual(options.given["rounding"], param)
        bounds = self.split.bounds(
            path, param.size, self.needs_state(path) or has_residual, self.unit_of(path, param.size, {})
        )
        share = Share(bounds[self._rank], 0 if is_complex else param.size)  # Complex state is never 8-bit.
        if self.by_path.get(path, share) != share:
            self._stepper.state.changed.add(path)  # Its rounding noise depends on the share's start.
        self.shapes[path], self.by_path[path] = param.shape, share
        return bounds
