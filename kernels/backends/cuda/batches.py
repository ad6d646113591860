"""Sorts a pass's jobs into launches: one for each kernel, with a block for each piece of each job."""

from ...common.records import Pointer, Record, record
from ...common.work import Work
from ...compiler.routines import routine

CHUNK = 8192  # elements for a block: few enough that the last blocks leave little of the GPU idle


@record
class Stint(Record):
    """A job's place in a launch. A block finds its own by bisection, so the table has no row for each."""

    first_block: int
    job: int
    geometry: int
    first_piece: int  # among all of the pass's, in the order of the jobs


@record
class Batch(Record):
    kernel: int
    first_stint: int
    stint_count: int
    blocks: int


@routine
def count_pieces(work: Work, device: int, first_pieces: Pointer[int]) -> None:
    """Fills in each job's first piece, and then the total."""
    first_pieces[0] = 0
    for number in range(work.job_count):
        job = work.jobs[number]
        count = (job.size + CHUNK - 1) // CHUNK if work.forms[job.form].device == device else 0
        first_pieces[number + 1] = first_pieces[number] + count


@routine
def arrange(work: Work, kind: int, device: int, stints: Pointer[Stint], batches: Pointer[Batch]) -> int:
    """Returns the number of batches. Each turn takes one kernel, and finds the next higher."""
    kernel = batch_count = stint_count = 0
    while True:
        following = pieces = blocks = 0
        first_stint = stint_count
        for number in range(work.job_count):
            job = work.jobs[number]
            if work.forms[job.form].device != device or not job.size:
                continue
            route, count = work.forms[job.form].routes[kind], (job.size + CHUNK - 1) // CHUNK
            if route.kernel == kernel:
                stint = stints[stint_count]
                stint.first_block, stint.job, stint.geometry, stint.first_piece = (
                    blocks,
                    number,
                    route.geometry,
                    pieces,
                )
                stint_count, blocks = stint_count + 1, blocks + count
            elif route.kernel > kernel and (not following or route.kernel < following):
                following = route.kernel
            pieces += count
        if blocks:
            batch = batches[batch_count]
            batch.kernel, batch.first_stint, batch.blocks = kernel, first_stint, blocks
            batch.stint_count, batch_count = stint_count - first_stint, batch_count + 1
        if not following:
            return batch_count
        kernel = following
