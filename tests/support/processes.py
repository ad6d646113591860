"""Running code in a new interpreter."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
PRELUDE = "import numpy as np\nfrom fusestep import kernels, optim\n"


def run(*command, cwd=None, status=0, timeout=240, **environment):
    """Returns what it printed."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, (str(TESTS), os.environ.get("PYTHONPATH")))),
        # Idle threads would spin, on the cores that other tests are using.
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_WAIT_POLICY": "passive",
        **{name: str(value) for name, value in environment.items()},
    }
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + (done.stderr if status else "")


def python(code, *arguments, **options):
    return run(sys.executable, "-c", PRELUDE + textwrap.dedent(code), *arguments, **options)


def mpiexec(ranks, *arguments, **options):
    """`-m mpi4py` aborts all ranks when one raises."""
    pytest.importorskip("mpi4py", reason="needs the `mpi` extra")
    if not (
        launcher := shutil.which(
            "mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        )
    ):
        pytest.skip("needs mpiexec, as from the `mpich` wheel")
    return run(launcher, "-n", str(ranks), sys.executable, "-m", "mpi4py", *arguments, **options)
