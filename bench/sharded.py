"""Time `Sharded` on two ranks against an all-reduce and a whole step on each. The ranks run this module."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from .. import optim
from . import loops, shapes
from .peers import installed, random_arrays
from .timing import race


def launcher() -> str | None:
    folders = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    return shutil.which("mpiexec", path=folders) if installed("mpi4py") else None


def measure(rounds: int) -> dict[str, Any]:
    command = [str(launcher()), "-n", "2", sys.executable, "-m", "mpi4py", "-m", __name__, str(rounds)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(f"the MPI job failed: {done.stderr}")
    return {"times": json.loads(done.stdout.splitlines()[-1])}


def contenders(comm: Any) -> loops.Loops:
    grads = random_arrays(shapes.MANY_SMALL, np.float32, 1 + comm.Get_rank(), 1.0)
    ours, theirs = (random_arrays(shapes.MANY_SMALL, np.float32, 0, 1.0) for _ in range(2))
    sharded = optim.Sharded(optim.Adam(), comm)
    whole = optim.Adam()
    local, mean = np.empty((2, sum(grad.size for grad in grads)), np.float32)
    means = np.split(mean, len(grads))

    def all_reduce(fresh: list[Any]) -> None:
        comm.Allreduce(np.concatenate(fresh, out=local), mean)
        np.divide(mean, comm.Get_size(), out=mean)
        whole.step(theirs, means)

    def inputs() -> tuple[Any, ...]:
        fresh = [grad.copy() for grad in grads]
        comm.Barrier()
        return (fresh,)

    return {
        "fusestep": loops.Loop(inputs, lambda fresh: sharded.step(ours, fresh), ours),
        "all-reduce": loops.Loop(inputs, all_reduce, theirs),
    }


def main(rounds: int) -> None:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    loops.check(own := contenders(comm))
    # Use the slower rank's time, so that both choose the same number of repeats.
    times = race(own, rounds, lambda loop, repeats: comm.allreduce(loops.clock(loop, repeats), MPI.MAX))
    if comm.Get_rank() == 0:
        print(json.dumps(times))


if __name__ == "__main__":
    main(int(sys.argv[1]))
