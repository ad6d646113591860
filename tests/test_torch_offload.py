"""The torch classes under FSDP2's CPU offload, with a stand-in for the GPU."""

import sys

import pytest

from support.processes import run

pytest.importorskip("torch")


def test_offloaded_shards_stay_on_the_cpu(tmp_path):
    run(sys.executable, "-m", "support.gloo_jobs", "offloaded_shards_stay_on_the_cpu", cwd=tmp_path)
