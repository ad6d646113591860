"""Which of our plain classes steps each param group of a torch class."""

from typing import Any, NamedTuple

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
