"""The benchmark commands run and report. No timing is judged here."""

import json
import math
import sys

import numpy as np
import pytest

from fusestep.bench import peers, shapes
from fusestep.bench.roofline import roofline
from support.devices import require_cuda_compiler
from support.processes import run
from support.reference import DTYPES


def bench(*arguments, **options):
    return run(sys.executable, "-m", "fusestep.bench", *arguments, **options)


def test_the_quick_cpu_run(tmp_path):
    text = bench("cpu", "--quick", "--json", "out.json", "--plot", "out.png", cwd=tmp_path)
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert all(row["name"] in text for row in rows) and not any(row.get("left_out") for row in rows)
    assert {"fusestep", "roofline", "numpy"} <= rows[0]["times"].keys()
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_peer_with_other_results_is_left_out():
    start = [np.ones(4)]
    ours, right, wrong = (
        peers.in_place(np, "AdamW", start, [np.full(4, grad)], None) for grad in (1.0, 1.0, -1.0)
    )
    assert peers.agreeing(ours, [right, wrong._replace(name="wrong")], start) == ([right], ["wrong"])
    with pytest.raises(ValueError, match="differs"):
        peers.agreeing(ours, [wrong], start)


def test_the_roofline_changes_nothing(rng):
    arrays = [rng.normal(size=999).astype(dtype) for dtype in DTYPES]
    before = [array.copy() for array in arrays]
    roofline([arrays])()
    np.testing.assert_equal(arrays, before)


def test_the_models_have_their_published_sizes():
    assert [sum(map(math.prod, model())) for model in (shapes.gpt2, shapes.resnet50)] == [
        124_439_808,
        25_557_032,
    ]


def test_inspect():
    require_cuda_compiler()
    rows = json.loads(bench("inspect", "--algorithm", "AdamW", "--arch", "sm_75", "sm_90", "--json"))
    assert [(row["dtype"], row["arch"]) for row in rows] == [
        (dtype, arch) for dtype in DTYPES for arch in ("sm_75", "sm_90")
    ]
    for row in rows:
        assert (
            row["algorithm"] == "adamw"
            and row["registers"] > 0
            and row["wide_loads"] >= 5
            and row["spill_bytes"] == 0
        )
        assert (row["f64_ops"] > 0) == (row["dtype"] == "float64")


def test_cuda_without_a_gpu_says_so_in_a_line():
    (line,) = bench("cuda", status=1, CUDA_VISIBLE_DEVICES="").splitlines()
    assert line.startswith("no usable GPU")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_cuda_benchmark_on_the_emulator(driver, monkeypatch, dtype):
    from fusestep.bench import cuda
    from fusestep.kernels.backends.cuda import driver as host

    monkeypatch.setattr(peers, "installed", lambda module: False)
    copy, ours = cuda.measure(host, "small", shapes.TINY, dtype, rounds=2)
    assert (copy["contender"], ours["contender"]) == ("device copy", "fusestep")
    assert driver.calls["cuMemcpyDtoDAsync"] and {"microseconds", "gb_per_s", "share_of_copy"} <= ours.keys()
