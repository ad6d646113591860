"""What a step does to one element, for every algorithm and on both devices.

This is plain Python, which Numba compiles into every loop. The loops (`codegen/element.py`) load and widen
the values before it, and round and store them after it. `flags` is a constant in each loop, so a branch that
is off costs nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .compiler.intrinsics import jitable
from .definition import Algorithm, State
from .formats.floats import as_stored, dithered_sum, like
from .hyperparams import SLOW_GAIN, Flags
from .slots import Anchor, Average, Slot

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Constants(NamedTuple):
    """The numbers that the common options reduce to in one step. Each comment gives a typical value."""

    scale: Any  # the gradient's multiplier: 1.0, or -1.0 to maximize
    clip: Any  # clip_value: inf
    l2: Any  # weight decay that is added to the gradient: 0.0
    keep: Any  # what decoupled decay leaves of a weight: 1 - lr * weight_decay, 0.99999
    decay: Any  # what that takes, with the digits that `keep` has no room for: 1e-5
    ema_gain: Any  # 1 - ema_decay, 0.001
    low: Any  # the weights' lower bound: -inf
    high: Any  # the weights' upper bound: inf
    caution: Any  # what cautious decay takes from a weight, in place of `keep`: 0.0
    dither: Any  # where a slow average rounds up in this step, between 0 and 1: 0.618


def constants_for(
    o: Any, lr: float, factor: float, norm: float, step: float, rule_decays: bool, rule_masks: bool
) -> tuple[Constants, float]:
    """Return the constants, and the decoupled decay for a rule that applies it itself.

    This runs once a step. `o` holds the common options. `factor` unscales the gradients and clips their
    global norm, and `norm` is that of this tensor's gradient, if it has been measured.
    """
    scale = (o.clip_tensor_norm / norm if norm * factor > o.clip_tensor_norm else factor) * o.grad_scale
    scale = -scale if o.maximize else scale
    l2, decay = (0.0, o.weight_decay) if o.decoupled_weight_decay else (o.weight_decay, 0.0)
    caution, decay = (lr * decay, 0.0) if o.cautious_decay and not rule_masks else (0.0, decay)
    taken = 0.0 if rule_decays else lr * decay
    # These multiples cover the range more evenly than random numbers, and all the elements can share one.
    turns = step * _GOLDEN_RATIO
    dither = turns - np.int64(turns)  # Numba would compile `int` as a function of its own.
    low, high = o.bounds
    constants = Constants(
        scale, o.clip_value, l2, 1 - taken, taken, 1 - o.ema_decay, low, high, caution, dither
    )
    return constants, decay


@jitable
def scaled_decay(c: Constants, lr_scale: float) -> tuple[float, float]:
    """Return `keep` and `caution` for an element that has an `lr_scale` of its own."""
    return like(lr_scale, 1) - c.decay * lr_scale, c.caution * lr_scale


@jitable
def effective_gradient(grad: float, param: float, c: Constants, flags: Flags, scales: bool) -> float:
    """Return the gradient as the rule sees it."""
    # A float64 gradient is scaled before it is narrowed, so that a huge one can still be clipped.
    grad = like(param, grad * c.scale if scales else grad)
    if flags.clips:  # Comparisons, unlike min and max, let NaN through.
        grad = c.clip if grad > c.clip else grad
        grad = -c.clip if grad < -c.clip else grad
    if flags.l2 and c.l2:  # A zero l2 is skipped, because 0 times an infinite weight is NaN.
        grad += c.l2 * param
    return grad


@jitable
def moved_average(mean: float, weight: float, gain: float, dither: float, may_be_slow: bool) -> float:
    """Return a running average after it has moved towards `weight` by the fraction `gain`."""
    # The usual `d * mean + (1 - d) * weight` would drift: its rounded factors do not add up to 1.
    change = gain * (weight - mean)
    if may_be_slow and gain < like(gain, SLOW_GAIN):
        return dithered_sum(mean, change, dither)
    return mean + change


def _place_of(algorithm: Algorithm, kind: type[Slot]) -> tuple[bool, int, int]:
    """Return whether the algorithm has a slot of this kind, its place in the state, and the next place."""
    places = [place for place, slot in enumerate(algorithm.slots.values()) if isinstance(slot, kind)]
    return bool(places), sum(places), sum(places) + 1


@functools.cache
def element_update(
    algorithm: Algorithm, cautious: bool, has_ema: bool
) -> Callable[..., tuple[float, float, State, float]]:
    """Return the update of one element, with this algorithm's rule inside it.

    `cautious` and `has_ema` repeat flags as Python constants, so that Numba need not compile their branches.
    """
    rule = algorithm.rule.compilable
    scales = algorithm.scales_gradient
    decays = not algorithm.is_exact
    cautious = cautious and not algorithm.masks_decay
    # ASGD keeps its evaluation weights in a slot, for which its rule returns a gain and not a value.
    has_average, average, after_average = _place_of(algorithm, Average)
    has_anchor, anchor, after_anchor = _place_of(algorithm, Anchor)

    def update(
        param: float,
        grad: float,
        state: State,
        ema: float,
        c: Constants,
        coefficients: Any,
        flags: Flags,
        rounding: Any,
    ) -> tuple[float, float, State, float]:
        grad = effective_gradient(grad, param, c, flags, scales)
        if decays:
            param *= c.keep
        before = param
        param, new_state = rule(param, grad, state, coefficients)
        if cautious:  # A weight decays only if the rule has not moved it away from 0.
            zero = like(before, 0)
            sign = math.copysign(like(before, 1), before)
            decay = c.caution * before + zero  # Adding 0 turns -0 into 0, which changes no weight's bits.
            # A step too small to change the weight still has a direction, which it shows on a weight of 0.
            moved = before - param
            from_zero = rule(zero, grad, state, coefficients)[0]
            step = -from_zero if moved == zero else moved
            param -= decay if step * sign >= zero else zero
        if has_anchor:  # noqa: SIM102 (Numba drops a branch only if its whole test is a constant.)
            if flags.bounded:
                # The weight lies between the anchor and the average. If only the weight were bounded, the
                # anchor would run off one way and the average the other.
                free = new_state[anchor]
                bounded = c.high if free > c.high else c.low if free < c.low else free
                param = param if bounded == free else param + coefficients.reach * (bounded - free)
                new_state = new_state[:anchor] + (bounded,) + new_state[after_anchor:]  # noqa: RUF005
        if flags.bounded:
            param = c.high if param > c.high else param
            param = c.low if param < c.low else param

        weight = as_stored(param, rounding)  # Averages follow the weight that the model will have.
        if has_ema:
            ema = moved_average(ema, weight, c.ema_gain, c.dither, flags.slow_ema)
        if has_average:
            gain = new_state[average]
            mean = moved_average(state[average], weight, gain, c.dither, has_average)
            # Testing only the gain would make the slot write-only, which CPUs prefetch less well.
            mean = weight if (gain == like(gain, 1)) & (mean != weight) else mean
            new_state = new_state[:average] + (mean,) + new_state[after_average:]  # noqa: RUF005
        return param, grad, new_state, ema

    # The name must identify the code: cached code from other processes shares a linker that merges by name.
    facts = (scales, decays, has_average, average, has_anchor, cautious, has_ema)
    update.__qualname__ = "_".join(["update", algorithm.rule.digest, *map(str, facts)])
    return jitable(update)
