"""Many tensors as one table, cut into pieces. Both devices read these.

A table holds no address of a buffer, only its position in the plan's list of addresses. So new buffers
in the old layouts, such as fresh gradients, change that one list and nothing else.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..codegen.definition import Algorithm
from ..codegen.verdict import Gate
from ..plan.geometry import Geometry

# A tensor's row ends with a leaf number and an item size for each of its streams.
KERNEL, NOISE_KEY, RECORD, STREAM_COUNT, FIRST_STREAM = range(5)
FLAT = -1  # in RECORD
# A piece is ROWS runs of COUNT elements. CONSTANTS is a cohort's number.
TENSOR, START, COUNT, ROWS, CONSTANTS, PIECE_CELLS = range(6)

Table = NDArray[np.int64]


class Work(NamedTuple):
    """One pass over one tensor."""

    kernel: Hashable
    size: int
    streams: tuple[int, ...]  # a leaf number and an item size for each
    geometry: Geometry | None
    cohort: int = 0
    noise_key: int = 0
    row_index: int = 0  # the address of the rows to update, when they are not all


class Share(NamedTuple):
    """What one device has to do. Gradients are listed only when asked for: most steps need no norm."""

    algorithm: Algorithm | None
    updates: list[Work]
    gradients: Callable[[bool], list[Work]]  # given whether they will be written
    addresses: Table
    options: NDArray[np.float64]
    cohorts: Table
    gate: Gate


class Tables(NamedTuple):
    tensors: Table
    pieces: Table  # in the order of their tensors
    records: Table


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def tabulate(
    works: Sequence[Work], kernel_cell: Callable[[Work], int], tiling: Callable[[Work], tuple[int, int, int]]
) -> Tables:
    """`tiling` gives the width of a tensor's rows, and the most rows and columns that a piece may have."""
    width = max(len(work.streams) for work in works)
    rows: list[int] = []
    records: list[int] = []
    shapes = []
    for work in works:
        record = FLAT if work.geometry is None else len(records)
        if work.geometry is not None:
            records += work.geometry.record(work.row_index)
        rows += (kernel_cell(work), work.noise_key, record, len(work.streams) // 2, *work.streams)
        rows += (0,) * (width - len(work.streams))
        shapes.append((work.size, work.cohort, *tiling(work)))
    tensors = np.array(rows, np.int64).reshape(len(works), -1)
    return Tables(tensors, _cut(np.array(shapes, np.int64)), np.array(records or [0], np.int64))


def _cut(shapes: Table) -> Table:
    """Pieces depend on sizes alone, never on the number of threads, so neither do the results."""
    size, _, width, tile_rows, tile_columns = shapes.T
    across = -(-width // tile_columns)
    counts = across * -(-(size // width) // tile_rows)
    tensor = np.repeat(np.arange(len(shapes)), counts)
    down, along = np.divmod(np.arange(len(tensor)) - (np.cumsum(counts) - counts)[tensor], across[tensor])
    size, cohort, width, tile_rows, tile_columns = shapes[tensor].T
    row, column = down * tile_rows, along * tile_columns
    pieces = np.empty((len(tensor), PIECE_CELLS), np.int64)
    pieces[:, TENSOR], pieces[:, CONSTANTS] = tensor, cohort
    pieces[:, START] = row * width + column
    pieces[:, COUNT] = np.minimum(tile_columns, width - column)
    pieces[:, ROWS] = np.minimum(tile_rows, size // width - row)
    return pieces
