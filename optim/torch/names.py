"""The names from `named_parameters()`, in errors and results that would otherwise have only paths."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...kernels.interface import StepResult
from .groups import Group


def names_by_path(groups: Sequence[Group]) -> dict[str, str]:
    return {
        f"{g}/{k}": name
        for g, group in enumerate(groups)
        if len(group.get("param_names", ())) == len(group["params"])
        for k, name in enumerate(group.get("param_names", ()))
    }


def explain(error: Exception, groups: Sequence[Group]) -> None:
    """Put the parameters' names in an error's message or, if they have none, say what its paths mean."""
    names = names_by_path(groups)
    if names and len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (re.sub(r"'(\d+/\d+)'", lambda path: repr(names.get(path[1], path[1])), error.args[0]),)
    else:
        error.add_note("The path 'g/k' means param_groups[g]['params'][k].")


class _Norms(dict[str, float]):
    """Norms by path, which can also be looked up by name."""

    def __init__(self, norms: Mapping[str, float], names: Mapping[str, str]) -> None:
        super().__init__(norms)
        self._by_name = {names[path]: norm for path, norm in norms.items() if path in names}

    def __missing__(self, name: str) -> float:
        return self._by_name[name]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._by_name

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (dict.get ignores __missing__)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class NamedResult(StepResult):
    """A step's result, whose `grad_norms` also takes names. It waits for a GPU only when it is read."""

    __slots__ = ("_names", "_result")

    def __init__(self, result: StepResult, names: Mapping[str, str]) -> None:
        self._result, self._names, self._grad_norms = result, names, None

    @property
    def applied(self) -> bool:
        return self._result.applied

    @property
    def grad_norm(self) -> float | None:
        return self._result.grad_norm

    @property
    def grad_norms(self) -> dict[str, float] | None:
        if self._grad_norms is None and (norms := self._result.grad_norms) is not None:
            self._grad_norms = _Norms(norms, self._names)
        return self._grad_norms
