"""Functions that are made from source text, because their arguments are those of a user's algorithm.

No name of the user's is ever in that text. The arguments are numbered there, and get their names once the
function is compiled, when they can no longer hide a global, a builtin or a keyword.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any


def variables_for(names: Iterable[str]) -> dict[str, str]:
    """Return the variable that stands for each argument in source text."""
    return {name: f"argument_{number}" for number, name in enumerate(names)}


def define(
    name: str, variables: Mapping[str, str], body: Sequence[str], keywords_from: str = "", /, **scope: Any
) -> FunctionType:
    """Return a function with these arguments and globals. From `keywords_from` on, they are keyword-only."""
    header = [f"*, {variable}" if key == keywords_from else variable for key, variable in variables.items()]
    made: dict[str, FunctionType] = {}
    source = "\n    ".join([f"def function({', '.join(header)}):", *body])
    exec(source, scope | {"__name__": __name__}, made)
    function = made["function"]
    function.__name__ = function.__qualname__ = re.sub(r"\W", "_", name, flags=re.ASCII) or "kernel"
    function.__code__ = function.__code__.replace(co_name=function.__name__, co_varnames=tuple(variables))
    return function
