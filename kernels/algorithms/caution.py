"""The mask of cautious decay, for the rules that scale their decay in a way of their own."""


def is_spared(param: float, update: float, caution: float) -> bool:
    """Return whether cautious decay is on, and subtracting `update` moves the weight away from 0."""
    return caution * param * update < 0
