"""Adam inside a user's `@njit` loop over the rows of a small table, beside the same loop written by hand."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numba import njit

from .. import kernels
from .loops import Loop, Loops, Row, measure
from .peers import random_arrays

_HEIGHT = 256
_VISITS = 2000  # rows in each step
_LR = 1e-3
_coefficients, _update = kernels.scalar(kernels.adam)


def _by_hand(p: Any, g: Any, m: Any, v: Any, rows: Any, step: int) -> None:
    root = math.sqrt(1 - 0.999**step)
    rate = np.float32(_LR * root / (1 - 0.9**step))
    eps = np.float32(1e-8 * root)
    for row in rows:
        for i in range(p.shape[1]):
            grad = g[row, i]
            mean = np.float32(0.9) * m[row, i] + np.float32(0.1) * grad
            square = np.float32(0.999) * v[row, i] + np.float32(0.001) * grad * grad
            p[row, i] -= rate * mean / (np.sqrt(square) + eps)
            m[row, i] = mean
            v[row, i] = square


def _by_scalar(p: Any, g: Any, m: Any, v: Any, rows: Any, step: int) -> None:
    c = _coefficients(step=step, lr=_LR)
    for row in rows:
        for i in range(p.shape[1]):
            p[row, i], (m[row, i], v[row, i]) = _update(p[row, i], g[row, i], (m[row, i], v[row, i]), c)


def _by_jit(p: Any, g: Any, m: Any, v: Any, rows: Any, step: int) -> None:
    for row in rows:
        kernels.jit.adam(p[row], g[row], m[row], v[row], step=step, lr=_LR)


def _whole_table(p: Any, g: Any, m: Any, v: Any, rows: Any, step: int) -> None:
    kernels.jit.adam(p, g, m, v, step=step, lr=_LR)


@functools.cache
def _compiled(function: Callable[..., None], table: str = "f4[:, ::1]") -> Any:
    return njit(f"void({table}, {table}, {table}, {table}, i8[::1], i8)", error_model="numpy")(function)


def _loop(step: Callable[..., None], width: int) -> Loop:
    table, grad = random_arrays([(_HEIGHT, width)] * 2, np.float32, 0, 1.0)
    arrays = (table, grad, np.zeros_like(table), np.zeros_like(table))
    visited = np.random.default_rng(0).integers(_HEIGHT, size=_VISITS)
    steps = itertools.count(1)
    return Loop(lambda: (*arrays, visited, next(steps)), step, [table])


def _beside_hand(ours: Callable[..., None], width: int) -> Loops:
    return {"fusestep": _loop(_compiled(ours), width), "by hand": _loop(_compiled(_by_hand), width)}


def _any_layout() -> Loops:
    return {
        "fusestep": _loop(_compiled(_whole_table, "f4[:, :]"), 128),
        "f4[:, ::1]": _loop(_compiled(_whole_table), 128),
    }


def rows(rounds: int) -> Iterator[tuple[str, Callable[[], Row]]]:
    for name, ours in (("kernels.scalar, rows", _by_scalar), ("kernels.jit, a call for each row", _by_jit)):
        for width in (8, 128):
            yield f"{name} of {width}", partial(measure, partial(_beside_hand, ours, width), rounds, _VISITS)
    yield "kernels.jit, contiguous arrays as f4[:, :]", partial(measure, _any_layout, rounds, _HEIGHT)
