"""Options of a kernel function's call that have a value for each tensor, such as a list of rates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..codegen import coefficients
from ..common import limits
from ..common.checks import Check
from ..definition import Algorithm
from ..dispatch.option_table import OptionTable


class PerTensorOptions:
    """Row 0 of the table has the call's other options. Each distinct set of values gets a copy of it."""

    def __init__(self, algorithm: Algorithm, table: OptionTable) -> None:
        self._algorithm = algorithm
        self._table = table
        self._places = coefficients.places(algorithm)
        self._lists: dict[str, list[float]] = {}
        # Most callers pass the same lists in every step, so these are the last ones and their rows.
        self._grouped: dict[str, list[float]] = {}
        self._distinct: list[tuple[float, ...]] = []
        self._groups: NDArray[np.int32] = np.zeros(0, np.int32)

    def start_call(self) -> None:
        self._lists = {}

    def take(self, name: str, values: Any, check: Check) -> float:
        """Check an option's values, and return the greatest, which is 0 only if the option is off for all."""
        limits.check_length(name, limits.length(values))
        values = values.tolist() if hasattr(values, "tolist") else list(values)
        is_plain = {float, int}.issuperset(map(type, values))
        if not (is_plain and values == self._grouped.get(name)):
            values = [check(f"{name}[{index}]", value) for index, value in enumerate(values)]
        self._lists[name] = values
        return float(max(values, default=0))

    def write_rows(self, count: int) -> NDArray[np.int32]:
        """Write the rows for `count` tensors, and return the number of each one's."""
        for name, values in self._lists.items():
            if len(values) != count:
                raise ValueError(f"{name} has {len(values)} entries, but there are {count} parameters")
        if self._lists != self._grouped:
            rows: dict[tuple[float, ...], int] = {}
            groups = [
                rows.setdefault(combination, len(rows) + 1)
                for combination in zip(*self._lists.values(), strict=True)
            ]
            self._groups = np.array(groups, np.int32)
            self._grouped = self._lists
            self._distinct = list(rows)
        for group, combination in enumerate(self._distinct, 1):
            self._write_row(group, combination)
        return self._groups

    def _write_row(self, group: int, values: Sequence[float]) -> None:
        if group == len(self._table.rows):
            self._table.add_group()
        row = self._table.rows[group]
        row[:] = self._table.rows[0]
        for name, value in zip(self._grouped, values, strict=True):
            row[self._places[name].first] = float(value)
        if self._algorithm.check:
            self._algorithm.check(coefficients.options_in(self._algorithm, row.tolist()))
