"""Makes operands of the arrays that stand for `lr_scale` or an end of `bounds`.

The update only reads them, and they have a stride of 0 along the axes that they lack.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import hyperparams
from ..arrays.buffers import is_untyped
from ..arrays.located import DEVICE_SHIFT
from ..common.per_element import PerElement
from ..common.work import PARAM
from ..definition import Algorithm
from ..formats.dtypes import compute_type
from ..formats.layout import CPU, Buffer, Layout, device_name
from ..native.keep_alive import KeepAlive
from . import validate
from .option_values import ValueChecks
from .tables import Tables

_MOST_BYTES_COPIED = 1 << 18


class _Copies(NamedTuple):
    """An option's small NumPy arrays as they were last checked, in the dtype of the arithmetic.

    Steps read these instead. Comparing an array's bytes is far quicker than describing and checking it.
    """

    snapshots: list[Any]
    buffers: dict[str, Buffer]


class OptionArrays:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._value_checks = ValueChecks()
        self._keys: dict[tuple[Any, ...], int] = {(): 0}  # a number for each combination of layouts
        self._copies: dict[tuple[Any, ...], _Copies] = {}

    def place(self, keep_alive: KeepAlive, index: int) -> None:
        """Tell the routines the addresses of a tensor's arrays, and a key for their layouts."""
        buffers = self.buffers(keep_alive, index)
        layouts = tuple([(operand, buffer.layout) for operand, buffer in buffers.items()])
        placed: Any = self._tables.context.arrays
        placed.key = self._keys.setdefault(layouts, len(self._keys))
        placed.count = len(buffers)
        placed.addresses[: len(buffers)] = [buffer.address for buffer in buffers.values()]

    def buffers(self, keep_alive: KeepAlive, index: int) -> dict[str, Buffer]:
        """Return a tensor's checked arrays by operand. Tensors of one group and kind share that work."""
        tables = self._tables
        owner = tables.state_owner(index)
        part = tables.parts[owner.part]
        param = tables.tensors[index].reading
        if not part.work.has_arrays or not param.size:
            return {}
        group = owner.group if tables.context.shares_state else 0  # A kernel function's rows share them.
        key = (owner.spec, group, param.kind)
        if (found := keep_alive.option_arrays.get(key)) is None:
            found = keep_alive.option_arrays[key] = {}
            for option, value in part.options.with_arrays.get(group, {}).items():
                members = value if type(value) is tuple else (value,)
                if tables.context.listed:
                    self._refuse_ambiguous(index, option, members)
                if None in (snapshots := [*map(_snapshot, members)]):
                    self._check(keep_alive, index, option, members)
                    found |= self._beside_param(keep_alive, index, option, members)
                    continue
                if (copies := self._copies.get((key, option))) is None or copies.snapshots != snapshots:
                    copies = self._copies[key, option] = self._copied(keep_alive, index, option, snapshots)
                found |= copies.buffers
        return found

    def label(self, index: int, name: str) -> str:
        return f"{name} for {self._tables.label(index, PARAM)}"

    def fitted(
        self, keep_alive: KeepAlive, index: int, algorithm: Algorithm, param: Layout
    ) -> dict[str, Layout]:
        """Refuse arrays that this tensor cannot take, and return their layouts, broadcast to its shape."""
        tables = self._tables
        layouts = {}
        for operand, buffer in self.buffers(keep_alive, index).items():
            label = self.label(index, operand)
            if tables.specs[tables.state_owner(index).spec].is_piece:
                raise TypeError(
                    f"{label} is an array, which Sharded, FSDP and DeepSpeed cannot use, since they step "
                    "pieces of a tensor; give it a number"
                )
            if operand == hyperparams.LR_SCALE and not algorithm.rates:
                raise TypeError(
                    f"{label} is an array, but {algorithm.name} has no rate that each element can scale by "
                    "itself; give it a number, or put the elements in groups of their own"
                )
            layouts[operand] = _broadcast(buffer.layout, label, param)
        return layouts

    def _refuse_ambiguous(self, index: int, option: str, members: Sequence[Any]) -> None:
        """Refuse a list that is as long as a kernel function's lists of buffers, as one of `lr` would be."""
        length = (self._tables.context.leaf_count,)
        lists = [member.array for member in members if isinstance(member, PerElement) and member.is_portable]
        if any(values.shape[:1] == length for values in lists):
            raise TypeError(
                f"{self.label(index, option)} is a list with an item for each buffer, which could be meant "
                "in two ways; pass an array, which broadcasts to every parameter, or make one call for each"
            )

    def _check(self, keep_alive: KeepAlive, index: int, option: str, members: Sequence[Any]) -> str:
        """Check an option's values, and return the dtype of the tensor's arithmetic."""
        tables = self._tables
        param = keep_alive.describe(tables.param(index), tables.label(index, PARAM)).layout
        untyped = tables.specs[tables.state_owner(index).spec].untyped
        real = compute_type(untyped if untyped and is_untyped(param) else param.dtype)
        self._value_checks.check(option, members, real, partial(self.label, index))
        return real

    def _copied(self, keep_alive: KeepAlive, index: int, option: str, snapshots: list[Any]) -> _Copies:
        members = [*map(_from_snapshot, snapshots)]
        real = self._check(keep_alive, index, option, members)
        with np.errstate(over="ignore"):
            for member in members:
                if isinstance(member, PerElement):
                    member.array = member.array.astype(real)
        return _Copies(snapshots, self._beside_param(keep_alive, index, option, members))

    def _beside_param(
        self, keep_alive: KeepAlive, index: int, option: str, members: Sequence[Any]
    ) -> dict[str, Buffer]:
        """Return the arrays among an option's members, by operand, on the device of this tensor."""
        tables = self._tables
        device = (tables.tensors[index].reading.kind >> DEVICE_SHIFT) - 1
        found = {}
        for operand, member in zip(hyperparams.OPERANDS[option], members, strict=True):
            if not isinstance(member, PerElement):
                continue
            if member.is_portable and device != CPU:
                backend = tables.parts[tables.state_owner(index).part].backend_for(device)
                found[operand] = backend.from_host(member.array)
                continue
            buffer = found[operand] = keep_alive.describe(member.array, label := self.label(index, operand))
            if buffer.layout.device != device:
                raise ValueError(
                    f"{label} is on {device_name(buffer.layout.device)}, but the parameter is on "
                    f"{device_name(device)}; move them to one device"
                )
            if device != CPU:
                validate.check_readable(buffer, label)
                keep_alive.wait_for(buffer)
        return found


def _snapshot(member: Any) -> Any:
    """Return a number as it is, all that there is to know of a small NumPy array, or None for any other."""
    if not isinstance(member, PerElement):
        return member
    values = member.array
    if type(values) is not np.ndarray or not 0 < values.nbytes <= _MOST_BYTES_COPIED:
        return None
    return values.shape, values.dtype, values.tobytes(), member.is_portable


def _from_snapshot(snapshot: Any) -> Any:
    if type(snapshot) is not tuple:
        return snapshot
    shape, dtype, data, is_portable = snapshot
    return PerElement(np.ndarray(shape, dtype, data), is_portable)


def _broadcast(layout: Layout, label: str, param: Layout) -> Layout:
    """Return the layout with the shape of the parameter's real numbers. Axes of size 1 have stride 0."""
    lacking = len(param.shape) - len(layout.shape)
    sizes = zip(layout.shape, param.shape[lacking:], strict=False)
    if lacking < 0 or any(size not in (1, wanted) for size, wanted in sizes):
        is_by_row = lacking > 0 and layout.shape == param.shape[: len(layout.shape)]
        cure = f"; for a value in each row, give it shape {layout.shape + (1,) * lacking}" * is_by_row
        raise ValueError(f"{label} has shape {layout.shape}, which does not broadcast to {param.shape}{cure}")
    strides = (0,) * lacking + layout.strides + (0,) * param.is_complex
    return layout._replace(shape=param.in_reals().shape, strides=strides)
