"""Options as attributes of a torch class. They stand for the same key of every param group."""

from collections.abc import Sequence
from typing import Any

from ..optimizer import declaration_of
from ..options import Checks, meant_option
from .param_groups import Group, Originals, our_keys

_SET_BY_TORCH = ("param_groups", "grad_scale")


def option_names(originals: Originals) -> tuple[str, ...]:
    names = our_keys(name for cls in originals.classes for name in declaration_of(cls).defaults)
    return tuple(dict.fromkeys(names))


def _groups_with(originals: Originals, groups: Sequence[Group], name: str) -> list[Group]:
    return [group for group in groups if name in declaration_of(originals.of(group)).defaults]


def read(originals: Originals, groups: Sequence[Group], name: str) -> Any:
    groups = _groups_with(originals, groups, name)
    first, *others = (group.get(name, declaration_of(originals.of(group)).defaults[name]) for group in groups)
    if any(comparable(other) != comparable(first) for other in others):
        raise AttributeError(f"the param groups differ in {name}; read it from one of param_groups")
    return first


def write(originals: Originals, groups: Sequence[Group], name: str, value: Any) -> None:
    """Set an option in each of these groups whose algorithm has it, or raise and set it in none."""
    groups = _groups_with(originals, groups, name)
    for original in {*map(originals.of, groups)}:
        Checks(declaration_of(original).algorithm).given(name, value)
    for group in groups:
        group[name] = value


def refuse_misnomer(originals: Originals, name: str) -> None:
    """Refuse another library's name for an option, since setting it would have no effect."""
    if name not in _SET_BY_TORCH and (meant := meant_option(name, (*option_names(originals), "groups"))):
        hint = "use param_groups" if meant == "groups" else f"this optimizer's option is called {meant}"
        raise AttributeError(f"setting {name} would have no effect; {hint}")


def comparable(value: Any) -> Any:
    """Return a copy of an option in plain Python, which an edit of a tensor or a list does not reach."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [*map(comparable, value)] if isinstance(value, list | tuple) else value
