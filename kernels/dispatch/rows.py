"""Sparse gradients, which cover only some rows of a parameter such as an embedding table."""

import itertools
import math
from ctypes import sizeof
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays.buffers import describe
from ..arrays.views import typed_view
from ..backends.cpu.copies import converter
from ..common.records import WORD, address_of
from ..compiler.routines import entry_point
from ..formats.dtypes import numpy_dtype
from ..formats.layout import CPU, Buffer, Layout
from ..native.copies import sum_rows
from ..native.overlap import Span
from . import validate

_MOST_AXES = 64  # NumPy's limit
_SPAN_WORDS = sizeof(Span) // WORD


class Rows:
    """A sparse gradient: `values[i]` is the gradient of row `indices[i]`. Repeated indices are summed.

    Other rows and their state stay as they are: they get no momentum and no weight decay. CPU only.
    """

    __module__ = "fusestep.optim"  # Pickles use the public name.
    __slots__ = ("indices", "values")

    def __init__(self, indices: Any, values: Any) -> None:
        self.indices, self.values = indices, values

    def __repr__(self) -> str:
        return f"Rows(indices={self.indices!r}, values={self.values!r})"


def _refuse_masks(nest: Any, label: str) -> None:
    """Raise if `nest` holds a masked array at any depth, because NumPy would silently drop its mask."""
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


def from_sparse(grad: Any, label: str, table: Layout) -> Rows:
    """Convert a torch COO gradient, as an embedding with `sparse=True` produces, to `Rows`."""
    if tuple(grad.shape) != table.shape:
        raise ValueError(f"{label} has shape {tuple(grad.shape)}, but its parameter has shape {table.shape}")
    if grad.sparse_dim() != 1:
        raise TypeError(
            f"{label} is sparse in {grad.sparse_dim()} axes, not in its rows alone; pass .to_dense()"
        )
    return Rows(grad._indices()[0], grad._values())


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
            values = np.array(values).astype("c16" if table.is_complex else "f8", casting="same_kind")
        except (TypeError, ValueError) as error:
            raise TypeError(f"the values in {label} are not an array of numbers: {error}") from None
    buffer = describe(values, f"the array of values in {label}")
    validate.check_float(buffer.layout, f"the array of values in {label}")
    if buffer.layout.device != CPU:
        raise ValueError(f"{label} is Rows, which work on the CPU only, but its values are on CUDA")
    validate.check_alike(buffer.layout, label, table)
    return buffer._replace(layout=buffer.layout.in_reals())


def coalesce(
    indices: Any, values: Buffer, label: str, table: Layout
) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """Return an array that starts with the distinct row indices, in order, and each row's summed gradient."""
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
    count, width = indices.size, math.prod(row_shape)
    dtype, wide = (
        values.layout.dtype,
        "float64" if "float64" in (values.layout.dtype, table.dtype) else "float32",
    )
    if values.layout.swapped or not values.layout.is_c_contiguous:
        values = describe(np.array(typed_view(values), numpy_dtype(dtype), order="C"), label)
    words, sums = np.empty(count * (1 + 2 * _SPAN_WORDS), np.int64), np.empty((count, *row_shape), wide)
    words[:count] = indices.reshape(-1)
    source = (
        values.address,
        width * values.layout.itemsize,
        converter(dtype, wide),
        converter(dtype, wide, adds=True),
    )
    distinct = entry_point(sum_rows)(
        address_of(words), count, height, width, *source, address_of(sums), width * sums.itemsize
    )
    if distinct < 0:
        index = indices.min() if indices.min() < 0 else indices.max()
        raise ValueError(f"the index {index} in {label} is out of range for a table of {height} rows")
    return words, sums[:distinct]
