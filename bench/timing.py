"""Time contenders in alternation, so that a noisy moment hits them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

Step = Callable[[], Any]
Timing = dict[str, Any]
_SAMPLE_SECONDS = 0.02
_SETTLE_SECONDS = 0.02  # This pause lets the last contender's threads stop spinning.


def wall_clock(step: Step, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    return time.perf_counter() - start


def summary(samples: list[float]) -> Timing:
    """Return the samples with their median, and their interquartile range as a share of the median."""
    median = statistics.median(samples)
    low, _, high = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else [median] * 3
    return {"seconds": median, "spread": (high - low) / median, "samples": samples}


def ratio(one: Timing, other: Timing) -> float:
    """Return the median of the per-round ratios, as a machine drifts more between rounds than within one."""
    return float(statistics.median(a / b for a, b in zip(one["samples"], other["samples"], strict=True)))


def race(
    contenders: Mapping[str, Any],
    rounds: int,
    clock: Callable[[Any, int], float] = wall_clock,
    warms: bool = True,
) -> dict[str, Timing]:
    """Time every contender once in each round, and return a `summary` of each one's seconds per call.

    Steps that take many seconds need no calls that only warm them up, which `warms=False` leaves out.
    """
    repeats = dict.fromkeys(contenders, 1)
    for name, step in contenders.items() if warms else ():
        clock(step, 2)
        repeats[name] = max(1, round(_SAMPLE_SECONDS / clock(step, 1)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(rounds):
        for name in order:
            time.sleep(_SETTLE_SECONDS)
            if warms:
                contenders[name]()  # This brings its data into the cache and wakes its threads.
            samples[name].append(clock(contenders[name], repeats[name]) / repeats[name])
        order.reverse()
    return {name: summary(own) for name, own in samples.items()}
