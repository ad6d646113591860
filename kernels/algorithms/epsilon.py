"""Lower limits for a divisor's epsilon, and an upper limit for a rate.

With a smaller epsilon, a gradient whose square underflows would be divided by almost nothing, and 0 by 0.
"""

import math

from ..definition import Progress


def beside_magnitude(eps: float, progress: Progress) -> float:
    """Return `eps`, raised if need be to the least that is safe beside a divisor that is not a root."""
    has_wide_range = progress.in_float64 and progress.state_eps == 0
    least = 2.0**-535 if has_wide_range else 2.0**-72  # just above the root of the least subnormal
    return eps if eps > least else least


def beside_root(eps: float, progress: Progress) -> float:
    """Return `eps`, raised if need be to the least that is safe in `sqrt(v) + eps`."""
    # The least subnormal of bfloat16 or 8-bit state is far greater, and a square below it may round to 0.
    least = math.sqrt(2.0**-123 * progress.state_eps) if progress.state_eps > 2.0**-9 else 0.0
    return beside_magnitude(eps if eps > least else least, progress)


def under_root(eps: float, progress: Progress) -> float:
    """Return `eps`, raised if need be to the least that is safe in `sqrt(v + eps)`."""
    has_wide_range = progress.in_float64 and progress.state_eps == 0
    least = 2.0**-1022 if has_wide_range else 2.0**-126
    return eps if eps > least else least


def within_range(rate: float, progress: Progress) -> float:
    """Cap `rate` at a finite value. Dividing by the norm of a vanishing moment can make it overflow."""
    most = 2.0**1023 if progress.in_float64 else 2.0**127
    return most if rate > most else rate
