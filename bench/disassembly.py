"""Count the instructions on the fast path of a kernel's main loop, in the listing that nvdisasm prints.

The fast path is the shortest way round the loop that stores vectors. So it leaves out the kernel's prologue,
the saturation of state that has overflowed, and the calls that divide or take the root of extreme values.
"""

import re
from collections import deque
from typing import NamedTuple

VECTOR_BYTES = 8  # The main loop is the only one whose stores can be this wide or wider.
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(@\S+\s+)?([\w.]+)\s*(.*?)\s*;")


class Instruction(NamedTuple):
    opcode: str  # such as "STG.E.128"
    operands: str
    is_predicated: bool

    @property
    def vector_bytes_stored(self) -> int:
        match = re.match(r"STG\..*\b(64|128)\b", self.opcode)
        return int(match[1]) // 8 if match else 0


class Listing:
    """A kernel's instructions, and the branches between them."""

    def __init__(self, text: str) -> None:
        self.instructions: list[Instruction] = []
        self._labels: dict[str, int] = {}
        for line in text.splitlines():
            if match := _INSTRUCTION.match(line):
                self.instructions.append(Instruction(match[2], match[3], bool(match[1])))
            elif line.endswith(":"):
                self._labels[line[:-1]] = len(self.instructions)

    def main_loop(self) -> list[Instruction]:
        """Return the fast path of the loop that stores the most bytes in vectors."""
        stores = [index for index, found in enumerate(self.instructions) if found.vector_bytes_stored]
        loops = [loop for loop in map(self.shortest_loop, stores) if loop]
        if not loops:
            raise ValueError("the disassembly has no loop that stores vectors")
        return max(loops, key=vector_bytes_stored)

    def shortest_loop(self, start: int) -> list[Instruction]:
        """Return the shortest path from an instruction back to itself, or nothing if it is in no loop."""
        came_from: dict[int, int] = {}
        frontier = deque([start])
        while frontier and start not in came_from:
            index = frontier.popleft()
            for following in self._successors(index):
                if following not in came_from:
                    came_from[following] = index
                    frontier.append(following)
        if start not in came_from:
            return []
        path = [came_from[start]]
        while path[-1] != start:
            path.append(came_from[path[-1]])
        return [self.instructions[index] for index in reversed(path)]

    def _successors(self, index: int) -> list[int]:
        opcode, operands, is_predicated = self.instructions[index]
        name = opcode.partition(".")[0]
        label = re.search(r"`\((\.L\w+)\)", operands)
        if name in ("BRA", "CALL") and label:  # ptxas writes some long jumps as calls of a local label.
            may_fall_through = is_predicated or "," in operands
            return [self._labels[label[1]], index + 1] if may_fall_through else [self._labels[label[1]]]
        if name in ("CALL", "EXIT", "RET") and not is_predicated:
            return []
        return [index + 1]


def vector_bytes_stored(path: list[Instruction]) -> int:
    return sum(instruction.vector_bytes_stored for instruction in path)
