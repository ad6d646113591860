"""Input past each limit of docs/limits.md is refused at once, and input at a limit works."""

import sys

import pytest

from support.processes import run


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on a process's memory")
def test_input_past_each_limit_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    pytest.importorskip("torch")
    assert run(sys.executable, "-m", "support.past_limits", tmp_path / "opt").endswith("all refused\n")
