"""Gradients that cover only some rows of a parameter such as an embedding table."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays.buffers import describe, is_buffer
from ..arrays.views import typed_view
from ..backends.cpu.row_loops import gatherer, mask_spreader, row_adder
from ..common import limits
from ..common.records import address_of
from ..compiler.routines import entry_point
from ..formats.dtypes import numpy_dtype
from ..formats.layout import CPU, Buffer, Layout, device_name
from ..native.keep_alive import KeepAlive
from ..native.row_sorting import ALREADY_SORTED, OUT_OF_RANGE, SCRATCH_PER_INDEX, move_rows, rank_rows
from . import validate


class SomeRows:
    """A gradient that leaves some rows out."""

    __slots__ = ()


class Masked(SomeRows):
    """A gradient of which only some rows count, such as those of the Gaussians that a camera saw.

    The other rows and their state stay as they are. Whatever their gradient holds, even NaN, is ignored.

    Args:
        grad: The gradient, in the parameter's full shape.
        mask: One boolean for each row.

    Example:
        >>> import numpy as np
        >>> from fusestep import optim
        >>> param = np.zeros(3)
        >>> _ = optim.SGD(1.0).step(param, optim.Masked(np.ones(3), np.array([True, False, True])))
        >>> param
        array([-1.,  0., -1.])
    """

    __module__ = "fusestep.optim"  # Pickles use the public name.
    __slots__ = ("grad", "mask")

    def __init__(self, grad: Any, mask: Any) -> None:
        self.grad = grad
        self.mask = mask

    def __repr__(self) -> str:
        return f"Masked(grad={self.grad!r}, mask={self.mask!r})"


class Rows(SomeRows):
    """A sparse gradient, for some rows of a table such as an embedding. It is for the CPU only.

    The other rows and their state stay as they are: they get no momentum and no weight decay.

    Args:
        indices: The rows' numbers. The gradients of a repeated index are summed.
        values: The gradients, where `values[i]` is that of row `indices[i]`.

    Example:
        >>> import numpy as np
        >>> from fusestep import optim
        >>> table = np.zeros((3, 2))
        >>> _ = optim.SGD(1.0).step(table, optim.Rows([2, 2], np.ones((2, 2))))
        >>> table[:, 0]
        array([ 0.,  0., -2.])
    """

    __module__ = "fusestep.optim"  # Pickles use the public name.
    __slots__ = ("indices", "values")

    def __init__(self, indices: Any, values: Any) -> None:
        self.indices = indices
        self.values = values

    def __repr__(self) -> str:
        return f"Rows(indices={self.indices!r}, values={self.values!r})"


def _refuse_masks(nest: Any, label: str) -> None:
    """Raise if `nest` holds a masked array at any depth, because NumPy would silently drop its mask."""
    level = [nest]
    for _ in range(limits.MOST_AXES + 1):
        kinds = set(map(type, level))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
            raise TypeError(f"{label} hold a masked array, whose mask would be ignored")
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            return
        lists = {id(item): item for item in level if isinstance(item, list | tuple)}
        level = list(itertools.chain.from_iterable(lists.values()))
    raise TypeError(f"{label} are nested too deeply for an array, or contain themselves")


def _is_unpacked(value: Any) -> bool:
    """Return whether NumPy would read `value` one item at a time."""
    return isinstance(value, Sequence) and not isinstance(value, str) and not is_buffer(value)


def _check_listed(nest: Any, label: str, most: int) -> None:
    """Raise unless NumPy can make an array of `nest` quickly, and without losing anything."""
    if type(nest) is not np.ndarray:
        _refuse_masks(nest, label)
        name = f"the list of {label.removeprefix('the ')}"
        limits.check_nest(name, nest, _is_unpacked, lambda branch: branch, limits.MOST_AXES, most)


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
        hasattr(item, "__cuda_array_interface__") for item in (rows.indices, rows.values)
    ):
        raise ValueError(
            f"{label} is Rows, which work on the CPU only; on CUDA pass a dense gradient, or Masked"
        )
    if not table.shape:
        raise ValueError(f"{label} is Rows, but its parameter has no axes")
    values = rows.values
    if isinstance(values, list | tuple):
        _check_listed(values, f"the values in {label}", limits.MOST_LISTED_NUMBERS)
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
    """Return the distinct row indices, in order, and each row's summed gradient."""
    # Each index has a row of values. The margin leaves a mere mismatch to the clearer error below.
    leading = values.layout.shape[: len(values.layout.shape) + 1 - len(table.shape)]
    _check_listed(indices, f"the indices in {label}", math.prod(leading) * len(leading) + limits.MOST_ITEMS)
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
    count = indices.size
    width = math.prod(row_shape)
    dtype = values.layout.dtype
    wide = "float64" if "float64" in (values.layout.dtype, table.dtype) else "float32"
    if values.layout.swapped or not values.layout.is_c_contiguous:
        values = describe(np.array(typed_view(values), numpy_dtype(dtype), order="C"), label)
    ranks = np.array(indices, np.int64, order="C").reshape(-1)
    (distinct, scratch) = (np.empty(count * size, np.int64) for size in (1, SCRATCH_PER_INDEX))
    found = entry_point(rank_rows)(
        address_of(ranks), count, height, address_of(distinct), address_of(scratch)
    )
    if found == OUT_OF_RANGE:
        index = indices.min() if indices.min() < 0 else indices.max()
        raise ValueError(f"the index {index} in {label} is out of range for a table of {height} rows")
    if found == ALREADY_SORTED:
        return ranks, typed_view(values).astype(wide).reshape(count, *row_shape)
    sums = np.full((found, *row_shape), -0.0, wide)  # Adding to it changes no value, not even a -0.
    table_of_sums = (address_of(sums), width * sums.itemsize)
    entry_point(move_rows)(
        row_adder(dtype, wide), *table_of_sums, address_of(ranks), count, values.address, width
    )
    return distinct[:found], sums


def describe_masked(given: Masked, label: str, table: Layout, keep_alive: KeepAlive) -> tuple[Buffer, Buffer]:
    """Check a masked gradient against its parameter, and return the gradient's buffer and the mask's."""
    if not table.shape:
        raise ValueError(f"{label} is Masked, but its parameter has no axes")
    grad = keep_alive.describe(given.grad, label)
    mask = given.mask
    mask_label = f"the mask of {label}"
    validate.check_gradient(grad.layout, label, table, zero_grads=False)
    if isinstance(mask, list | tuple):
        _check_listed(mask, f"the booleans in {mask_label}", table.shape[0] + limits.MOST_ITEMS)
        keep_alive.append(mask := np.array(mask) if mask else np.zeros(0, bool))
    layout = (buffer := keep_alive.describe(mask, mask_label)).layout
    if layout.dtype != "bool":
        raise TypeError(f"{mask_label} must be booleans, not {layout.dtype}; for row numbers, use Rows")
    if layout.shape != table.shape[:1]:
        raise ValueError(
            f"{mask_label} has shape {layout.shape}, but needs one entry for each of {table.shape[0]} rows"
        )
    if layout.size and layout.device not in (CPU, table.device):
        raise ValueError(
            f"{mask_label} is on {device_name(layout.device)}, but its parameter is on "
            f"{device_name(table.device)}"
        )
    return grad, buffer


def gather(grad: Buffer, indices: NDArray[np.int64]) -> NDArray[Any]:
    """Return a copy of these rows of a gradient on the CPU."""
    layout = grad.layout
    row = layout._replace(shape=layout.shape[1:], strides=layout.strides[1:])
    if layout.swapped or not row.is_c_contiguous or not layout.size:
        return np.array(typed_view(grad)[indices], numpy_dtype(layout.dtype), order="C")
    rows = np.empty((len(indices), *row.shape), numpy_dtype(layout.dtype))
    chosen = (grad.address, layout.strides[0], address_of(indices), len(indices))
    entry_point(move_rows)(gatherer(), *chosen, address_of(rows), row.size * row.itemsize)
    return rows


def for_each_element(mask: NDArray[np.bool_], width: int) -> NDArray[np.int8]:
    """Return -1 for each element of a true row, and else 0. `np.repeat` takes longer than the whole step."""
    mask = np.ascontiguousarray(mask)
    spread = np.empty(mask.size * width, np.int8)
    entry_point(move_rows)(mask_spreader(width), address_of(mask), 0, 0, mask.size, address_of(spread), 0)
    return spread
