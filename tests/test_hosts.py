"""In other people's processes: under gevent or joblib, and from a zip or without sources."""

import compileall
import shutil
import sys
import zipfile

import pytest

from support.processes import ROOT, python, run

STEP = """
import numpy as np
from fusestep import kernels, optim
kernels.set_num_threads(2)
param = np.ones(2**20, "f4")
optim.SGD(0.1).step(param, np.ones_like(param))
assert (param == np.float32(0.9)).all()
"""
LOG = """
import logging, sys
logging.basicConfig(stream=sys.stdout)
logging.getLogger("fusestep").setLevel(logging.INFO)
"""
PATCH = "import gevent.monkey\ngevent.monkey.patch_all()\n"


@pytest.mark.integration
@pytest.mark.parametrize("start", [PATCH, "import fusestep.optim\n" + PATCH], ids=["before", "after"])
def test_a_step_under_gevent(start):
    pytest.importorskip("gevent")
    code = (
        f"{start}{STEP}\nprint(gevent.spawn(optim.SGD(0.9).step, param, np.ones_like(param)).get().applied)"
    )
    assert run(sys.executable, "-c", code + "\nassert not param.any()", timeout=120).split() == ["True"]


@pytest.mark.integration
def test_only_settings_that_change_the_code_miss_the_cache():
    python(STEP)
    assert "compiled" not in python(LOG + STEP, NUMBA_NUM_THREADS=1, NUMBA_THREADING_LAYER="workqueue")


@pytest.mark.parametrize("setting", ["CPU_NAME", "CPU_FEATURES", "OPT", "SLP_VECTORIZE", "FORCE_CUDA_CC"])
def test_a_setting_that_changes_the_code_changes_the_key(monkeypatch, setting):
    from fusestep.kernels.compiler.cache import key

    before = key()
    monkeypatch.setenv("NUMBA_NUM_THREADS", "7")
    assert key() == before
    monkeypatch.setenv(f"NUMBA_{setting}", "another")
    assert key() != before


@pytest.fixture
def package(tmp_path):
    """A copy of the package as it is installed."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "optim/toplevel", tmp_path / "fusestep", ignore=ignore)
    for folder in ("kernels", "optim"):
        shutil.copytree(ROOT / folder, tmp_path / "fusestep" / folder, ignore=ignore)
    return tmp_path / "fusestep"


def importing_from(place):
    return f"""
import sys
sys.path.insert(0, {str(place)!r})
import fusestep
assert fusestep.__file__.startswith(sys.path[0])
"""


@pytest.mark.integration
def test_a_zip_shares_the_cache_of_the_same_sources(package):
    with zipfile.ZipFile(archive := package.with_suffix(".zip"), "w") as zipped:
        for file in package.rglob("*.py"):
            zipped.write(file, file.relative_to(package.parent))
    python(STEP)
    assert "compiled" not in run(sys.executable, "-c", importing_from(archive) + LOG + STEP)


@pytest.mark.integration
def test_an_install_without_sources_says_what_it_lacks(package):
    compileall.compile_dir(package, legacy=True, quiet=1)
    for file in list(package.rglob("*.py")):
        file.unlink()
    output = run(sys.executable, "-c", importing_from(package.parent) + STEP, status=1)
    assert "lacks the .py file" in output.splitlines()[-1]
