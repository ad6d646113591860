"""Which elements of each tensor belong to this rank, and how whole state is split and gathered again."""

import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ...kernels.interface import SUM_SLOT, BlockArray, Layout, StateBuilder, blockwise, views
from ..accumulation import Accumulator
from ..checkpoint import state_dicts
from ..checkpoint.config import assignments
from ..planner import Share
from ..stepper import Holder
from .agreement import together
from .buckets import Array, Buckets, ReusedArrays, Wholes, flat_copy

Bounds = Sequence[int]  # Rank r owns the elements from bounds[r] up to bounds[r + 1], in C order.


class Shares:
    """An even split of tensors. Left-over elements go round the ranks, so totals differ by one at most."""

    def __init__(self, accumulator: Accumulator, comm: Any, hold: Holder) -> None:
        self._accumulator = accumulator
        self._stepper = accumulator.stepper
        self._comm = comm
        self._hold = hold
        self._rank = comm.Get_rank()
        self._shapes: dict[str, tuple[int, ...]] = {}  # the shapes of the whole tensors
        self._complex_paths: set[str] = set()  # Their shapes have an extra last axis, for real and imaginary.
        self.by_path: dict[str, Share] = {}
        self.start_over()

    def start_over(self) -> None:
        self._splits: dict[tuple[str, int], Bounds] = {}  # by path and size, in the order of their first use
        self._next_rank = 0  # the first to get a left-over element

    def bounds_for(self, path: str, param: Layout) -> Bounds:
        options = self._stepper.settings.for_path(path)
        is_complex = param.is_complex
        param = param.in_reals()
        self._check_shape(path, param.shape)
        if is_complex and options.given["state_dtype"] in ("float16", "bfloat16"):
            raise TypeError(f"parameter {path!r} is complex, so its state cannot be 16-bit; give it a group")
        (self._complex_paths.add if is_complex else self._complex_paths.discard)(path)
        has_residual = StateBuilder.needs_residual(options.given["rounding"], param)
        bounds = self._bounds(path, param.size, has_state=has_residual)
        share = Share(bounds[self._rank], 0 if is_complex else param.size)  # Complex state is never 8-bit.
        if self.by_path.get(path, share) != share:
            self._stepper.state.changed.add(path)  # Its rounding noise depends on the share's start.
        self._shapes[path] = param.shape
        self.by_path[path] = share
        return bounds

    def load(self, state_dict: Mapping[str, Any], has_the_options: bool) -> None:
        """Continue from this rank's share of a whole state dict. The caller holds the stepper's lock."""
        settings = self._stepper.settings
        with together(self._comm) as facts:
            saved = state_dicts.read(state_dict, settings, {}, False, has_the_options)
            if saved.gradients.rows:
                path = min(saved.gradients.rows)
                raise ValueError(f"the sum of {path!r} is of Rows, which Sharded does not take")
            entries = saved.entries
            complex_paths = {path for path in entries if any(map(np.iscomplexobj, entries[path].values()))}
            for path in complex_paths:
                entries[path] = {slot: state_dicts.as_reals(array) for slot, array in entries[path].items()}
            shapes = {path: array.shape for path, slots in entries.items() for array in slots.values()}
            assignments(settings, saved.assigned, has_the_options)  # All ranks refuse together.
            for path, shape in shapes.items():
                self._check_shape(path, shape)
            facts.append(f"{saved.counters}, {saved.gradients.calls} calls accumulated")
            facts += sorted(f"{path}: {shape}" for path, shape in shapes.items())
            facts += _inventory(entries, saved.counts)
        # Paths go in the order in which the saved run first saw them, so they are split the same way.
        self.start_over()
        for path in self._comm.bcast(list(shapes)):
            slots = entries[path]
            has_blocks = any(isinstance(array, BlockArray) for array in slots.values())
            bounds = self._bounds(path, math.prod(shapes[path]), [*slots] != [SUM_SLOT], has_blocks)
            start, stop = bounds[self._rank : self._rank + 2]
            entries[path] = {slot: flat_copy(array, start, stop) for slot, array in slots.items()}
        self._shapes = shapes
        self._complex_paths = complex_paths
        state_dicts.start_from(self._accumulator, saved, has_the_options)

    def gather(self, keep: bool, only: Collection[str] | None = None) -> dict[str, Any]:
        """Return the state dict with its slots, or `only` those, gathered whole on ranks that pass `keep`."""
        with together(self._comm) as facts:
            if only is None:
                self._stepper.check("state_dict", by=self._hold)
            taken = state_dicts.on_the_host(state_dicts.take(self._accumulator), copy=False)
            facts += _inventory(taken["state"], taken["counts"])
            shares = {}
            bounds = {}
            for path, slots in sorted(taken["state"].items()):
                for slot in sorted(slots if only is None else slots.keys() & only):
                    shares[path, slot], bounds[path, slot] = self._to_send(path, slot, slots[slot])
            wholes = {key: np.empty(bounds[key][-1], share.dtype) for key, share in shares.items() if keep}
        for dtype in sorted({share.dtype.name for share in shares.values()}):
            keys = [key for key, share in shares.items() if share.dtype.name == dtype]
            buckets = Buckets(self._comm, np.array([bounds[key] for key in keys]), dtype, ReusedArrays())
            targets = Wholes(np.array([views.address_of(wholes[key]) for key in keys]), {}) if keep else None
            buckets.gather(np.array([views.address_of(shares[key]) for key in keys]), targets)
        for (path, slot), flat in wholes.items():
            slots = taken["state"][path]
            shape = self._shapes[path]
            is_coded = isinstance(slots[slot], BlockArray)
            whole: Any = BlockArray(flat, shape, slots[slot].kind) if is_coded else flat.reshape(shape)
            slots[slot] = state_dicts.as_complex(whole) if path in self._complex_paths else whole
        for field in ("counts", "state"):  # A path that has only accumulated may come before one with state.
            found = taken[field]
            taken[field] = {path: found[path] for path, _ in self._splits if path in found} | found
        return taken

    def _to_send(self, path: str, slot: str, share: Any) -> tuple[Array, Bounds]:
        """Return a share of a slot as a plain array, and the bounds of all ranks' shares in its items."""
        if path not in self._shapes:
            raise ValueError(f"the state of {path!r} is a share of no parameter that has been stepped")
        bounds = self._bounds(path, math.prod(self._shapes[path]))
        if share.shape != (bounds[self._rank + 1] - bounds[self._rank],):
            raise ValueError(f"the state {slot!r} of {path!r} does not have the shape of this rank's share")
        if isinstance(share, BlockArray):
            return share.packed(), [*map(share.format.packed_size, bounds)]
        return share, bounds

    def _bounds(self, path: str, size: int, has_state: bool = True, has_blocks: bool = False) -> Bounds:
        """Return the bounds of every rank's share of a tensor. Its options may imply either flag.

        All ranks must ask for new tensors in the same order. A checkpoint keeps that order only for tensors
        with state, so for the others a hash of the path places the left-over elements. Quantized state is
        split between its blocks, so the blocks are the same on any number of ranks.
        """
        if (path, size) not in self._splits:
            options = self._stepper.settings.for_path(path)
            rotates = has_state or bool(options.slots) or options.flags.ema
            is_due = blockwise.format_of(options.given["state_dtype"]) and size >= blockwise.FEWEST_ELEMENTS
            unit = blockwise.BLOCK if has_blocks or is_due else 1
            ranks = self._comm.Get_size()
            each, left_over = divmod(-(-size // unit), ranks)
            first = self._next_rank if rotates else zlib.crc32(path.encode(errors="replace"))
            sizes = [each + ((rank - first) % ranks < left_over) for rank in range(ranks)]
            self._splits[path, size] = [0, *np.minimum(np.cumsum(sizes) * unit, size).tolist()]
            self._next_rank = (self._next_rank + left_over * rotates) % ranks
        return self._splits[path, size]

    def _check_shape(self, path: str, shape: tuple[int, ...]) -> None:
        if self._stepper.state.entries.get(path) and self._shapes.get(path, shape) != shape:
            raise ValueError(f"the state of {path!r} is for the shape {self._shapes[path]}, not {shape}")


def _inventory(entries: Mapping[str, Mapping[str, Array]], counts: Mapping[str, int]) -> list[str]:
    return sorted(
        f"{path}/{slot} after {counts[path]} steps: {array.dtype}"
        for path, slots in entries.items()
        for slot, array in slots.items()
    )
