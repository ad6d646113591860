"""Parsing of the `groups` option, and matching of paths to groups."""

import collections
import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..kernels.interface import checks, limits
from .options import GroupKey


def keyed_pairs(given: Any, kind: type) -> Sequence[tuple[GroupKey, Any]] | None:
    """Return a mapping or a sequence of pairs as `(key, value)` pairs, or None if it is malformed.

    Each key must be a pattern or a function, and each value an instance of `kind`.
    """
    pairs = list(given.items()) if isinstance(given, Mapping) else [] if given is None else given
    if checks.is_sequence(pairs):
        limits.check_length("the list of groups or parts", limits.length(pairs))
    are_right = checks.is_sequence(pairs) and all(
        checks.is_sequence(pair)
        and limits.length(pair) == 2
        and (isinstance(pair[0], str) or callable(pair[0]))
        and isinstance(pair[1], kind)
        for pair in pairs
    )
    return pairs if are_right else None


def group_pairs(groups: Any) -> Sequence[tuple[GroupKey, Mapping[str, Any]]]:
    if (pairs := keyed_pairs(groups, Mapping)) is None:
        raise TypeError(
            f'groups must map patterns to options, as in {{"*bias": {{"lr": 0}}}}, '
            f"not {limits.shown(groups)}; a function of (path, param) may stand for a pattern"
        )
    return pairs


def _fragments(pattern: str) -> set[str]:
    """Return the literal substrings that every match of `pattern` must contain."""
    return set(re.split(r"[*?]|\[.*\]", pattern, flags=re.S)) - {""} or {""}


def _fits(path: str, pattern: str) -> bool:
    """Return whether `path` matches, with brackets read as a set or else literally, as in "h[0].*"."""
    if fnmatch.fnmatchcase(path, pattern):
        return True
    return "[" in path and fnmatch.fnmatchcase(path, pattern.replace("[", "[[]"))


class Patterns:
    """An index of `fnmatch` patterns by their rarest literal fragment.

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


class Membership:
    """The matcher of paths to group keys, which are patterns or functions of `(path, param)`.

    A function is asked once for each path. Its answers are taken over from `earlier`, if that had it too.
    """

    def __init__(self, keys: Sequence[GroupKey], earlier: "Membership | None" = None) -> None:
        self.keys = keys
        self._has_matched = False
        self._texts = [(number, key) for number, key in enumerate(keys) if isinstance(key, str)]
        self._patterns = Patterns([text for _, text in self._texts])
        answered = {id(function): answers for _, function, answers in (earlier._functions if earlier else ())}
        self._functions: list[tuple[int, Any, dict[str, bool]]] = [
            (number, key, answered.get(id(key), {})) for number, key in enumerate(keys) if callable(key)
        ]

    def register(self, path: str, param: Any) -> None:
        """Call each key function that has not yet been asked about this path, and remember its answer."""
        for _, function, answers in self._functions:
            if path not in answers:
                answer = function(path, param)
                if getattr(answer, "ndim", 0):
                    raise TypeError(
                        f"a group's function must return True or False, but gave an array for {path!r}"
                    )
                answers[path] = bool(answer)

    def has_registered(self, path: str) -> bool:
        return all(path in answers for *_, answers in self._functions)

    def of(self, path: str) -> tuple[int, ...]:
        """Return the indices of the groups that match `path`, in ascending order."""
        found = [self._texts[place][0] for place in self._patterns.matches(path)] if self._texts else []
        return tuple(sorted(found + [number for number, _, answers in self._functions if answers.get(path)]))

    def unmatched_patterns(self, paths: Collection[str]) -> list[str]:
        """Return the patterns that match none of the paths of the first step, or after that nothing."""
        if self._has_matched:
            return []
        self._has_matched = True
        matched = {place for path in paths if self._texts for place in self._patterns.matches(path)}
        return [text for place, (_, text) in enumerate(self._texts) if place not in matched]
