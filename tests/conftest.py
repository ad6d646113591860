import gc
import os
import signal

import hypothesis
import ml_dtypes  # noqa: F401 (lets NumPy find "bfloat16" by name)
import numpy as np
import pytest

from fusestep import kernels
from support import devices

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    phases=[hypothesis.Phase.generate],
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts out ignoring Ctrl-C.


@pytest.fixture
def driver():
    """The stand-in driver, idle and with its counts at zero."""
    driver = devices.emulated_driver()
    driver.cuCtxSynchronize()
    driver.faults.clear()
    driver.ruined_by.clear()
    driver.calls.clear()
    driver.launch_streams.clear()
    driver.backwards = False
    yield driver
    driver.cuCtxSynchronize()
    assert not driver.faults and not driver.ruined_by


@pytest.fixture(params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "emulated":
        request.getfixturevalue("driver")
        return devices.Gpu()
    return devices.Cpu() if request.param == "cpu" else devices.real_gpu()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def drop_ins(torch):
    return pytest.importorskip("fusestep.optim.torch")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def set_threads():
    before = kernels.get_num_threads()
    yield kernels.set_num_threads
    kernels.set_num_threads(before)


def pytest_runtest_setup(item):
    if os.name != "posix" and (mark := item.get_closest_marker("posix")):
        pytest.skip(f"needs POSIX's {mark.args[0]}")


def pytest_runtest_logstart():
    """Numba and torch keep millions of objects, which each full collection would take seconds to visit."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs every optional tool, so there a skip means that something broke."""
    report = yield
    if report.skipped and os.environ.get("FUSESTEP_NO_SKIPS"):
        report.outcome, report.longrepr = (
            "failed",
            f"skipped, which FUSESTEP_NO_SKIPS forbids: {report.longrepr}",
        )
    return report
