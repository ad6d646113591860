"""The options of one algorithm in the form that compiled code reads: a row of float64 for each group."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import hyperparams
from ..codegen import coefficients
from ..common.per_element import has_arrays
from ..common.records import WORD, address_of
from ..common.work import Work
from ..definition import Algorithm


class OptionTable:
    """One row of options per group. It takes checked values, under their names in the optimizer classes."""

    def __init__(self, algorithm: Algorithm, work: Work) -> None:
        self._algorithm = algorithm
        self._work = work
        places = coefficients.places(algorithm)
        common = hyperparams.offered(hyperparams.CLASS | hyperparams.ROW)
        self._places = {option.for_classes().name: places[option.name] for option in common}
        self._places |= {name: places[name] for name in algorithm.defaults if name != "lr"}
        self._pausable = [
            (1 << k, places[slot.when].first) for k, slot in enumerate(algorithm.slots.values()) if slot.when
        ]
        self._default = coefficients.default_row(algorithm)
        self._table = np.zeros((0, len(self._default)))
        self.rows: list[Any] = []  # memoryviews, which are quicker than NumPy for single numbers
        self._written: dict[tuple[int, str], Any] = {}
        self.with_arrays: dict[int, dict[str, Any]] = {}  # by group, the options that are or hold arrays
        work.option_bytes = len(self._default) * WORD

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def add_group(self) -> int:
        group = len(self.rows)
        if group == len(self._table):
            self._table = np.resize(self._table, (2 * group + 1, len(self._default)))
            self._work.options = address_of(self._table)
            self.rows = [row.data for row in self._table[:group]]
        self._table[group] = self._default
        self._work.group_count = group + 1
        self.rows.append(self._table[group].data)
        return group

    def write(self, group: int, values: Mapping[str, Any]) -> None:
        """Write each of `values` that has a place in a row, other than `lr`."""
        row = self.rows[group]
        for name, value in values.items():
            if place := self._places.get(name):
                self._written[group, name] = place.write(row, value)
                if name in hyperparams.OPERANDS:
                    self.note_arrays(group, name, value)
        if self._pausable:
            row[coefficients.PAUSED] = float(sum([bit for bit, word in self._pausable if not row[word]]))

    def note_arrays(self, group: int, name: str, value: Any) -> None:
        """Keep an option's new value if it has an array in it, for which the row has no room."""
        options = self.with_arrays.pop(group, {})
        options.pop(name, None)
        if has_arrays(value):
            options[name] = value
        if options:
            self.with_arrays[group] = dict(sorted(options.items()))  # Each order would need its own kernel.
        self._work.has_arrays = bool(self.with_arrays)

    def write_lr(self, group: int, rate: float) -> None:
        self.rows[group][coefficients.LR] = rate

    def lr(self, group: int) -> float:
        return float(self.rows[group][coefficients.LR])

    def check(self, group: int) -> None:
        """Run the algorithm's own check on a row, with a rate of 1."""
        if self._algorithm.check:
            self._algorithm.check(
                coefficients.options_in(self._algorithm, self.rows[group].tolist())._replace(lr=1.0)
            )

    @property
    def clip_norm(self) -> float:
        return self._work.clip_norm

    @clip_norm.setter
    def clip_norm(self, value: float | None) -> None:
        self._work.clip_norm = value or math.inf
