"""Which groups a path is in."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..kernels.interface import checks
from .options import GroupKey
from .patterns import Patterns


def keyed_pairs(given: Any, kind: type) -> Sequence[tuple[GroupKey, Any]] | None:
    """A mapping's items, or a sequence of such, if each is a key and a `kind`."""
    pairs = list(given.items()) if isinstance(given, Mapping) else [] if given is None else given
    are_right = checks.is_sequence(pairs) and all(
        checks.is_sequence(pair)
        and len(pair) == 2
        and (isinstance(pair[0], str) or callable(pair[0]))
        and isinstance(pair[1], kind)
        for pair in pairs
    )
    return pairs if are_right else None


def group_pairs(groups: Any) -> Sequence[tuple[GroupKey, Mapping[str, Any]]]:
    if (pairs := keyed_pairs(groups, Mapping)) is None:
        raise TypeError(
            f'groups must map patterns to options, as in {{"*bias": {{"lr": 0}}}}, not {groups!r}; '
            "a function of (path, param) may stand for a pattern"
        )
    return pairs


class Membership:
    def __init__(self, keys: Sequence[GroupKey], earlier: "Membership | None" = None) -> None:
        self.keys = keys
        self._texts = [(number, key) for number, key in enumerate(keys) if isinstance(key, str)]
        self._patterns = Patterns([text for _, text in self._texts])
        answered = {id(function): own for _, function, own in (earlier._functions if earlier else ())}
        self._functions: list[tuple[int, Any, dict[str, bool]]] = [
            (number, key, answered.get(id(key), {})) for number, key in enumerate(keys) if callable(key)
        ]

    def register(self, path: str, param: Any) -> None:
        """Ask each function, unless it has answered for this path."""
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
        """The groups' numbers, in order."""
        found = [self._texts[place][0] for place in self._patterns.matches(path)] if self._texts else []
        return tuple(sorted(found + [number for number, _, answers in self._functions if answers.get(path)]))

    def unmatched_patterns(self, paths: Collection[str]) -> list[str]:
        matched = {place for path in paths if self._texts for place in self._patterns.matches(path)}
        return [text for place, (_, text) in enumerate(self._texts) if place not in matched]
