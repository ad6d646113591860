"""The names from `named_parameters()`, in errors that would otherwise have only paths."""

import contextlib
import re
from collections.abc import Iterator, Sequence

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


@contextlib.contextmanager
def explained(groups: Sequence[Group]) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        explain(error, groups)
        raise
