"""What `param_groups` tell: the plain class that steps each group, and each parameter's path and name."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...kernels.interface import limits
from ..optimizer import Optimizer

Group = dict[str, Any]
PART = "part"  # In a Partition, this key of a group has the number of its part.


class Originals(NamedTuple):
    classes: tuple[type[Optimizer], ...]
    is_partition: bool = False

    def part_of(self, group: Group) -> int:
        if not self.is_partition:
            return 0
        if type(part := group.get(PART)) is not int or not 0 <= part < len(self.classes):
            raise ValueError(
                f'each param group of this Partition needs "{PART}", the number of its optimizer, from 0 to '
                f"{len(self.classes) - 1}, but one has {part!r}"
            )
        return part

    def of(self, group: Group) -> type[Optimizer]:
        return self.classes[self.part_of(group)]


def our_keys(options: Iterable[str]) -> list[str]:
    """Return those of a plain class's options that a torch class has. timm's schedulers apply `lr_scale`."""
    return [name for name in options if name not in ("groups", "lr_scale")]


def by_path(groups: Sequence[Group]) -> dict[str, Any]:
    """Return the parameters by path. One that is listed twice is stepped once, under its first."""
    found: dict[int, tuple[str, Any]] = {}
    for g, group in enumerate(groups):
        for k, param in enumerate(group["params"]):
            found.setdefault(id(param), (f"{g}/{k}", param))
    return dict(found.values())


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


def bounded(params: Any) -> Any:
    """Return an iterator's parameters as a list. torch would read an endless one until memory runs out."""
    return limits.listed("params", params) if isinstance(params, Iterator | range) else params
