"""How many threads a step on the CPU may use."""

from ..backends.cpu.pool import MAX_THREADS, POOL, usable_cores as usable_cores
from ..common import checks


def set_num_threads(n: int) -> None:
    """Limit the threads of a step on the CPU. Results are the same bits for any number.

    Args:
        n: The most threads to use, the caller's included.

    Example:
        >>> from fusestep import kernels
        >>> kernels.set_num_threads(1)
    """
    if not 1 <= (count := checks.integer("the number of threads", n)) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {n}")
    POOL.most_threads = count


def get_num_threads() -> int:
    """Return the most threads that a CPU step uses: by default `OMP_NUM_THREADS`, or else the usable cores.

    Example:
        >>> from fusestep import kernels
        >>> kernels.get_num_threads() >= 1
        True
    """
    return POOL.most_threads
