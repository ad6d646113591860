"""The least that a divisor's epsilon may be, and the most that a rate may.

Below that epsilon, a gradient whose square underflows would be divided by next to nothing, and 0 by 0.
"""

from ..definition import Progress


def beside_root(eps: float, progress: Progress) -> float:
    least = 2.0**-535 if progress.in_float64 else 2.0**-72  # Just above the root of the least subnormal.
    return eps if eps > least else least


def under_root(eps: float, progress: Progress) -> float:
    least = 2.0**-1022 if progress.in_float64 else 2.0**-126
    return eps if eps > least else least


def within_range(rate: float, progress: Progress) -> float:
    """A ratio to the norm of a moment that is dying away would otherwise become infinite."""
    most = 2.0**1023 if progress.in_float64 else 2.0**127
    return most if rate > most else rate
