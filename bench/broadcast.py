"""Adam with a scale for each row and bounds for each column, as in many small fits at once."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .. import optim
from .loops import Array, Loop, Row, check, clock
from .peers import random_arrays
from .timing import race

_LR = 1e-3
_BETAS = (0.9, 0.999)
_EPS = 1e-8


def _by_hand(scale: Array, low: Array, high: Array, shape: tuple[int, int]) -> Callable[[Array, Array], None]:
    """Return a step in NumPy, which works in place, keeps to float32, and scales each row's rate once."""
    m, v = np.zeros((2, *shape), np.float32)
    count = 0

    def step(param: Array, grad: Array) -> None:
        nonlocal count, m, v
        count += 1
        m *= _BETAS[0]
        m += (1 - _BETAS[0]) * grad
        v *= _BETAS[1]
        v += (1 - _BETAS[1]) * grad * grad
        rate = _LR / (1 - _BETAS[0] ** count) * scale
        param -= rate * m / (np.sqrt(v / (1 - _BETAS[1] ** count)) + _EPS)
        np.clip(param, low, high, out=param)

    return step


def _measure(rounds: int, shape: tuple[int, int], peer: str, dtype: Any = np.float32) -> Row:
    rng = np.random.default_rng(0)
    scale = rng.uniform(0.5, 2, (shape[0], 1)).astype(dtype)
    low = rng.uniform(-0.2, 0.1, shape[1]).astype(dtype)
    high = low + 0.1
    (grad,) = random_arrays([shape], np.float32, 1, 1.0)

    def loop(step: Callable[[Array, Array], Any]) -> Loop:
        (param,) = random_arrays([shape], np.float32, 0, 0.05)
        return Loop(lambda: (param, grad), step, [param])

    loops = {"fusestep": loop(optim.Adam(_LR, lr_scale=scale, bounds=(low, high)).step)}
    if peer == "numpy":
        loops[peer] = loop(_by_hand(scale.astype("f4"), low.astype("f4"), high.astype("f4"), shape))
        check(loops)
    else:
        loops[peer] = loop(optim.Adam(_LR, lr_scale=2.0, bounds=(-0.2, 0.2)).step)
    return {"times": race(loops, rounds, clock)}


def rows(rounds: int, quick: bool) -> Iterator[tuple[str, Callable[[], Row]]]:
    shapes = [((5000, 4), "numpy"), ((1_000_000, 4), "numpy"), ((2000, 2000), "plain numbers")]
    if not quick:
        shapes += [((100, 4), "numpy"), ((10_000_000, 4), "numpy"), ((1_000_000, 4), "plain numbers")]
    for shape, peer in shapes:
        name = f"{shape[0]:,} x {shape[1]:,}, beside {peer}"
        yield name, partial(_measure, rounds, shape, peer)
        if not quick:
            yield f"{name}, float64 scales and bounds", partial(_measure, rounds, shape, peer, np.float64)
