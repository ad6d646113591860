"""The skip and clip decision: whether a step is applied, and by what factor its gradients are scaled.

The same functions run in Python, compiled for the CPU, and on the GPU, where the host need not wait for them.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ..common.work import ALWAYS, IF_MAGNIFIED, NARROW_FACTOR, StepCounters
from ..compiler.intrinsics import jitable

# A sum of squares is kept three times: as it is, of the values times SHRINK, and of the values times
# MAGNIFY. One of the three is in range for any finite float64, so one pass over the values is enough.
SHRINK = 2.0**-600
MAGNIFY = 2.0**600
SUMS = 3
_LEAST_ACCURATE_SUM = 2.0**-900
_LOWEST_SCALE = 2.0**-24
_HIGHEST_SCALE = 2.0**64
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
# Smaller factors are subnormals so short that they may be off by 1e-5 in float32, and 1e-12 in float64.
_LEAST_FLOAT32_FACTOR = 2.0**-133
_LEAST_FLOAT64_FACTOR = 2.0**-1035
_FLOAT64_NORM = 2.0**170  # A greater norm comes from float64 gradients, beside which the others vanish.

Squares = tuple[float, float, float]


@jitable
def three_sums(squares: float) -> Squares:
    """Return the plain, shrunk and magnified versions of a sum of squares that is known to be in range."""
    return squares, squares * SHRINK * SHRINK, squares * MAGNIFY * MAGNIFY


@jitable
def root_and_unit(sums: Squares) -> tuple[float, float]:
    """Return two factors whose product is the norm. The first is finite exactly when all the values were."""
    plain, shrunk, magnified = sums
    if plain < _LEAST_ACCURATE_SUM:
        return math.sqrt(magnified), SHRINK
    if plain < math.inf:
        return math.sqrt(plain), 1.0
    return math.sqrt(shrunk), MAGNIFY


@jitable
def norm_of(sums: Squares) -> float:
    root, unit = root_and_unit(sums)
    return root * unit


@jitable
def _underflows(factor: float, raw_norm: float, overflows: int) -> bool:
    """Return whether a clip factor is too small for the precision in which the loops apply it."""
    in_float32 = (overflows & NARROW_FACTOR) != 0 and raw_norm < _FLOAT64_NORM
    return factor < (_LEAST_FLOAT32_FACTOR if in_float32 else _LEAST_FLOAT64_FACTOR)


@jitable
def decide(counters: StepCounters, sums: Squares, overflows: int, clip_norm: float, weight: float) -> None:
    """Record the skip and clip decision in `counters`, and update the loss scale.

    This does not count the step: the code that applies the step does.
    """
    root, unit = root_and_unit(sums)
    factor = counters.unscale = weight / counters.loss_scale
    norm = root * factor * unit
    if norm > clip_norm:
        factor = clip_norm / (root + counters.clip_eps / factor / unit) / unit
    counters.norm = norm
    counters.factor = factor
    if counters.never_skips:
        counters.applied = 1
        return
    may_magnify = counters.loss_scale < 1 or weight > 1 or counters.backoff < 1
    at_risk = (overflows & ALWAYS) != 0 or ((overflows & IF_MAGNIFIED) != 0 and may_magnify)
    is_good = root < math.inf and not (at_risk and root * factor * unit > _LARGEST_FLOAT32)
    if norm > clip_norm > 0 and _underflows(factor, root * unit, overflows):
        is_good = False
    if is_good:
        counters.applied = 1
        counters.skips_in_a_row = 0.0
        counters.good_steps += 1
        if counters.good_steps >= counters.interval:
            counters.good_steps = 0.0
            if counters.loss_scale < _HIGHEST_SCALE:
                counters.loss_scale *= counters.growth
    else:
        counters.applied = 0
        counters.good_steps = 0.0
        counters.skips_in_a_row += 1
        if counters.loss_scale > _LOWEST_SCALE:
            counters.loss_scale *= counters.backoff


def add_sums(terms: Iterable[Sequence[float]]) -> Squares:
    """Add the terms in the order given, so that every caller with the same terms gets the same bits."""
    plain = shrunk = magnified = 0.0
    for term in terms:
        plain = plain + term[0]
        shrunk = shrunk + term[1]
        magnified = magnified + term[2]
    return plain, shrunk, magnified
