"""The limits on input, which docs/limits.md lists. A length is always checked before any value is read."""

import itertools
import reprlib
import sys
from collections.abc import Callable, Collection, Iterable, Sized
from typing import Any

MOST_ITEMS = 2**20  # in a tree, a config or a list
MOST_LISTED_NUMBERS = 2**26  # in Python's sequences, where an array is expected
MOST_AXES = 64  # NumPy's limit
MOST_POLYNOMIALS = 10_000
DEEPEST_CONFIG = 500

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel = 3
_BRIEF.maxlist = _BRIEF.maxtuple = _BRIEF.maxdict = 8
_BRIEF.maxstring = _BRIEF.maxother = 200
shown = _BRIEF.repr  # This is `repr` for an error message, which must be quick for a value of any size.


def length(value: Sized) -> int:
    try:
        return len(value)
    except OverflowError:  # A range may be longer than `len` can say.
        return sys.maxsize


def check_length(name: str, count: int, most: int = MOST_ITEMS) -> None:
    if count > most:
        raise ValueError(f"{name} has more than {most:,} items, which is the limit")


def listed(name: str, values: Iterable[Any], most: int = MOST_ITEMS) -> list[Any]:
    """Return `list(values)`, unless they are too many or endless."""
    if isinstance(values, Sized):
        check_length(name, length(values), most)
    items = list(itertools.islice(values, most + 1))
    check_length(name, len(items), most)
    return items


def check_nest(
    name: str,
    nest: Any,
    is_branch: Callable[[Any], bool],
    children_of: Callable[[Any], Collection[Any]],
    deepest: int,
    most: int = MOST_ITEMS,
) -> None:
    """Refuse a nest that is too deep or too large. `is_branch` must depend on a value's type alone.

    A branch counts once for each way to reach it, but is read only once on a level, so that 40 levels of
    `[x, x]` take no time.
    """
    total = 0
    level = {id(nest): (nest, 1)} if is_branch(nest) else {}
    for _ in range(deepest):
        below: dict[int, tuple[Any, int]] = {}
        for branch, copies in level.values():
            children = children_of(branch)
            total += copies * length(children)
            check_length(name, total, most)
            samples = dict(zip(map(type, children), children, strict=True))
            kinds = {kind for kind, sample in samples.items() if is_branch(sample)}
            for child in children if kinds else ():
                if type(child) in kinds:
                    below[id(child)] = child, below.get(id(child), (child, 0))[1] + copies
        if not (level := below):
            return
    raise ValueError(f"{name} is nested too deeply, past the limit of {deepest:,} levels, or contains itself")
