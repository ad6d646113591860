"""How many threads a step on the CPU may use."""

from ..backends.cpu.pool import MAX_THREADS, POOL, usable_cores as usable_cores
from ..common import checks


def set_num_threads(n: int) -> None:
    """Use at most `n` threads, the caller's included, for CPU steps. Results do not depend on `n`."""
    if not 1 <= (count := checks.integer("the number of threads", n)) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {n}")
    POOL.most_threads = count


def get_num_threads() -> int:
    """Return the most threads that a CPU step uses: by default OMP_NUM_THREADS, or else the usable cores."""
    return POOL.most_threads
