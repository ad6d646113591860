"""The docs' recipe for state in files."""

import errno
import os
import re

import numpy as np
import pytest

from support.processes import ROOT


@pytest.fixture
def run_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/precision.md").read_text("utf-8"), re.S)
    (recipe,) = (sample for sample in samples if "np.memmap" in sample)

    def run():
        names = {}
        exec(f"import numpy as np\nfrom fusestep import optim\n{recipe}", names)
        return names["opt"], names["param"]

    return run


def test_a_second_run_goes_on_from_the_first(run_recipe):
    for steps, moment in ((1, 0.1), (2, 0.19)):
        opt, param = run_recipe()
        assert opt.steps == opt.counts["w"] == steps
        np.testing.assert_allclose(np.fromfile("w.exp_avg", "f4"), moment, rtol=1e-6)
        np.testing.assert_allclose(param, 0.999, rtol=1e-6)  # A wrong count would give another length.


def test_a_full_disk_is_an_error_before_any_step(run_recipe, monkeypatch):
    def reserve(file, offset, size):
        if size >= 1000 * 64 * 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", reserve, raising=False)
    with pytest.raises(OSError, match="No space"):
        run_recipe()
