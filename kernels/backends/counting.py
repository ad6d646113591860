"""Counts a step that was applied, in the host's ledger."""

from ctypes import sizeof
from typing import cast

from ..codegen.routines import routine
from ..common.records import Pointer
from ..common.tables import Ledger, Work


@routine
def count_step(work: Work) -> None:
    counts = cast(Pointer[float], work.ledger + sizeof(Ledger))
    work.ledger[0].steps += 1
    for number in range(work.job_count):
        counts[work.jobs[number].counter] += 1
