"""A fast way to find which of many `fnmatch` patterns match a path, without trying each."""

import collections
import fnmatch
import re
from collections.abc import Sequence


def _fragments(pattern: str) -> set[str]:
    """Return the literal substrings that every match of `pattern` must contain."""
    return set(re.split(r"[*?]|\[.*\]", pattern, flags=re.S)) - {""} or {""}


def _fits(path: str, pattern: str) -> bool:
    """Return whether `path` matches, with brackets read as a set or else literally, as in "h[0].*"."""
    if fnmatch.fnmatchcase(path, pattern):
        return True
    return "[" in path and fnmatch.fnmatchcase(path, pattern.replace("[", "[[]"))


class Patterns:
    """An index of patterns by their rarest literal fragment.

    A path is tested only against the patterns whose fragment it contains.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._literal: dict[str, list[int]] = collections.defaultdict(list)
        self._by_fragment: dict[str, list[int]] = collections.defaultdict(list)
        uses = collections.Counter(fragment for pattern in patterns for fragment in _fragments(pattern))
        for number, pattern in enumerate(patterns):
            self._literal[pattern].append(number)
            if re.search(r"[*?[]", pattern):
                self._by_fragment[min(_fragments(pattern), key=lambda f: (uses[f], -len(f), f))].append(
                    number
                )
        self._lengths = set(map(len, self._by_fragment))

    def matches(self, path: str) -> tuple[int, ...]:
        """Return the indices of the patterns that match `path`, in ascending order."""
        substrings = {
            path[start : start + length]
            for length in self._lengths
            for start in range(len(path) - length + 1)
        }
        candidates = [number for substring in substrings for number in self._by_fragment.get(substring, ())]
        found = [number for number in candidates if _fits(path, self._patterns[number])]
        return tuple(sorted({*found, *self._literal.get(path, ())}))
