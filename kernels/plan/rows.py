"""A gradient for some rows of a table."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common.layout import CPU, Buffer, Layout
from ..interop.buffers import describe
from ..interop.views import typed_view
from . import checks

_MOST_AXES = 64  # NumPy's limit.


class Rows:
    """`values[i]` is the gradient of row `indices[i]`. Repeated indices are summed.

    Other rows and their state stay as they are: they get no momentum and no weight decay. CPU only.
    """

    __slots__ = ("indices", "values")

    def __init__(self, indices: Any, values: Any) -> None:
        self.indices, self.values = indices, values

    def __repr__(self) -> str:
        return f"Rows(indices={self.indices!r}, values={self.values!r})"


def _refuse_masks(nest: Any, label: str) -> None:
    """NumPy drops the masks of whatever it makes an array from, at any depth."""
    level = [] if type(nest) is np.ndarray else [nest]
    for _ in range(_MOST_AXES + 1):
        kinds = set(map(type, level))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
            raise TypeError(f"{label} hold a masked array, whose mask would be ignored")
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            return
        lists = {id(part): part for part in level if isinstance(part, list | tuple)}
        level = list(itertools.chain.from_iterable(lists.values()))
    raise TypeError(f"{label} are nested too deeply for an array, or contain themselves")


def describe_values(rows: Rows, label: str, table: Layout) -> Buffer:
    if table.device != CPU or any(
        hasattr(part, "__cuda_array_interface__") for part in (rows.indices, rows.values)
    ):
        raise ValueError(f"{label} is Rows, which work on the CPU only; on CUDA pass a dense gradient")
    if not table.shape:
        raise ValueError(f"{label} is Rows, but its parameter has no axes")
    values = rows.values
    if isinstance(values, list | tuple):
        _refuse_masks(values, f"the values in {label}")
        try:
            values = np.array(values).astype(np.float64, casting="same_kind")
        except (TypeError, ValueError) as error:
            raise TypeError(f"the values in {label} are not an array of numbers: {error}") from None
    buffer = describe(values, f"the array of values in {label}")
    checks.check_float(buffer.layout, f"the array of values in {label}")
    if buffer.layout.device != CPU:
        raise ValueError(f"{label} is Rows, which work on the CPU only, but its values are on CUDA")
    return buffer


def coalesce(
    indices: Any, values: Buffer, label: str, table: Layout
) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """The distinct rows in order, and the summed gradient of each."""
    _refuse_masks(indices, f"the indices in {label}")
    try:
        indices = np.asarray(indices)
    except ValueError as error:
        raise TypeError(f"the indices in {label} are not an array of integers: {error}") from None
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"the indices in {label} must be integers, not {indices.dtype}")
    height, *row_shape = table.shape
    if values.layout.shape != (*indices.shape, *row_shape) and (
        indices.size or math.prod(values.layout.shape)
    ):
        raise ValueError(
            f"the values in {label} have shape {values.layout.shape}, but indices of shape {indices.shape} "
            f"into a table of shape {table.shape} need {(*indices.shape, *row_shape)}"
        )
    wide = np.float64 if "float64" in (values.layout.dtype, table.dtype) else np.float32
    if not (count := indices.size):
        return np.empty(0, np.int64), np.empty((0, *row_shape), wide)
    for index in (indices.min(), indices.max()):
        if not 0 <= index < height:
            raise ValueError(f"the index {index} in {label} is out of range for a table of {height} rows")
    indices = indices.reshape(-1).astype(np.int64, copy=False)
    # Made distinct by their positions, they sort several times faster than a stable sort would take.
    order = np.argsort(
        indices * count + np.arange(count) if height * count < 2**63 else indices,
        stable=height * count >= 2**63,
    )
    ordered = indices.take(order)
    repeats = np.flatnonzero(ordered[1:] == ordered[:-1]) + 1
    flat = (values.owner if type(values.owner) is np.ndarray else typed_view(values)).reshape(
        count, math.prod(row_shape)
    )
    if not len(repeats):
        return ordered, flat.take(order, 0).astype(wide, "C", copy=False)
    is_first = np.ones(count, bool)
    is_first[repeats] = False
    summed = flat.take(order[is_first], 0).astype(wide, "C", copy=False)
    # add.at is fast only on flat arrays, and reduceat is slow on many short runs.
    places = (repeats - np.arange(1, len(repeats) + 1))[:, None] * flat.shape[1] + np.arange(flat.shape[1])
    with np.errstate(all="ignore"):
        np.add.at(
            summed.reshape(-1), places.reshape(-1), flat.take(order[repeats], 0).astype(wide).reshape(-1)
        )
    return ordered[is_first], summed
