"""Steps on some rows of a table, as in Gaussian splatting, and whole steps through a kernel function."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .. import kernels, optim
from . import shapes
from .loops import Loop, Loops, Row, clock, measure, numpy_adam
from .peers import random_arrays
from .shapes import Shapes
from .timing import race

_HEIGHT = 200_000
_SHARE = 0.3


def _table(width: int) -> tuple[Any, Any, Callable[[], Any]]:
    """Return a table, its gradient, and a function that draws a new mask."""
    table, grad = random_arrays([(_HEIGHT, width)] * 2, np.float32, 0, 1.0)
    rng = np.random.default_rng(0)
    return table, grad, lambda: rng.random(_HEIGHT) < _SHARE


def _rows(width: int) -> Loops:
    def loop(make_step: Callable[[Any], Callable[[Any, Any], Any]]) -> Loop:
        table, grad, new_mask = _table(width)
        return Loop(lambda: (rows := np.flatnonzero(new_mask()), grad[rows]), make_step(table), [table])

    def ours(table: Any) -> Callable[[Any, Any], Any]:
        opt = optim.Adam()
        return lambda rows, values: opt.step(table, optim.Rows(rows, values))

    def by_hand(table: Any) -> Callable[[Any, Any], Any]:
        arrays = (table, np.zeros_like(table), np.zeros_like(table))
        steps = itertools.count(1)

        def step(rows: Any, values: Any) -> None:  # It knows, as we cannot, that no row is repeated.
            p, m, v = (array.take(rows, 0) for array in arrays)
            numpy_adam(p, values, m, v, next(steps))
            arrays[0][rows] = p
            arrays[1][rows] = m
            arrays[2][rows] = v

        return step

    return {"fusestep": loop(ours), "numpy": loop(by_hand)}


def _masked(rounds: int, width: int) -> Row:
    table, grad, new_mask = _table(width)
    other, same_grad, same_masks = _table(width)
    loops = {
        "fusestep": Loop(lambda: (table, optim.Masked(grad, new_mask())), optim.Adam().step, []),
        "our dense step": Loop(lambda: (other, same_grad, same_masks())[:2], optim.Adam().step, []),
    }
    return {"times": race(loops, rounds, clock)}


def _whole_step(own: Shapes) -> Loops:
    params, others, grads = (random_arrays(own, np.float32, seed, 1.0) for seed in (0, 0, 1))
    decays = [0.1 * (len(shape) > 1) for shape in own]
    schedule = optim.schedules.cosine(1e-3, 10**6)
    state = kernels.new_state(kernels.adamw, params)
    steps = itertools.count()
    groups = {(lambda path, param: param.ndim < 2): {"weight_decay": 0}}
    opt = optim.AdamW(schedule, weight_decay=0.1, clip_norm=1.0, groups=groups)

    def call(step: int) -> None:
        kernels.adamw(
            params, grads, **state, step=step + 1, lr=schedule(step), weight_decay=decays, clip_norm=1.0
        )

    return {
        "fusestep": Loop(lambda: (next(steps),), call, params),
        "our class": Loop(lambda: (others, grads), opt.step, others),
    }


def rows(rounds: int, quick: bool) -> Iterator[tuple[str, Callable[[], Row]]]:
    for width in (3, 1):
        yield f"Rows, width {width}", partial(measure, partial(_rows, width), rounds)
    for width in (3, 48):
        yield f"Masked, width {width}", partial(_masked, rounds, width)
    name = "kernels.adamw, clip_norm, 148 decays"
    narrow = shapes.narrowed(shapes.gpt2(), 16)
    yield f"{name}, 0.5M values", partial(measure, partial(_whole_step, narrow), rounds)
    if not quick:
        yield f"{name}, GPT-2", partial(measure, partial(_whole_step, shapes.gpt2()), rounds)
