"""The benchmark commands run and report. No timing is judged here."""

import json
import math
import re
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


@pytest.mark.integration
def test_the_quick_cpu_run(tmp_path):
    # The timeout only catches a hang. On a slow, busy machine with a cold cache, the rows take four minutes.
    text = bench("cpu", "--quick", "--json", "out.json", "--plot", "out.png", cwd=tmp_path, timeout=900)
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert all(row["name"] in text for row in rows) and not any(row.get("left_out") for row in rows)
    assert {"fusestep", "roofline", "numpy"} <= rows[0]["times"].keys()
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.integration
def test_the_cpu_benchmark_takes_a_users_own_shapes():
    chosen = ("--shapes", "9x33,2*5", "--algorithm", "Lion", "adamw", "--dtype", "float32", "bfloat16")
    rows = json.loads(bench("cpu", "--quick", *chosen, "--json"))["rows"]
    names = [f"{name}, 9x33,2*5, {dtype}" for name in ("lion", "adamw") for dtype in ("float32", "bfloat16")]
    assert [row["name"] for row in rows] == names and "numpy" in rows[2]["times"]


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


def test_inspect(tmp_path):
    require_cuda_compiler()
    chosen = ("--algorithm", "AdamW", "--arch", "sm_75", "sm_90")
    rows = json.loads(bench("inspect", *chosen, "--json", "--ptx", tmp_path / "ptx"))
    assert ".target sm_75" in (tmp_path / "ptx" / "adamw-float16-sm_75.ptx").read_text()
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


@pytest.mark.parametrize("command", ["cuda", "check"])
def test_without_a_gpu_it_says_so_in_a_line(command):
    (line,) = bench(command, status=1, CUDA_VISIBLE_DEVICES="").splitlines()
    assert line.startswith("no usable GPU")


def test_shapes_are_a_model_or_a_list():
    assert shapes.parse("ResNet-50") == shapes.resnet50()
    assert shapes.parse("3X4, 2*5;") == [(3, 4), (5,), (5,)]
    assert "neither a model" in bench("cuda", "--shapes", "3x0", status=2)


def on_the_standin(*arguments, before="", **options):
    require_cuda_compiler()
    code = f"from support import devices, on_standin; {before or 'pass'}; on_standin.main()"
    return run(sys.executable, "-c", code, *arguments, **options)


def test_the_cuda_benchmark_on_the_standin(tmp_path):
    chosen = (
        "--quick",
        "--algorithm",
        "AdamW",
        "sgd",
        "--dtype",
        "float32",
        "bfloat16",
        "--shapes",
        "9x33,2*5",
    )
    on_the_standin("cuda", *chosen, "--json", "out.json", "--plot", "out.png", cwd=tmp_path)
    results = json.loads((tmp_path / "out.json").read_text())
    contenders = ["device copy", "fusestep", "@cuda.jit", "device copy", "fusestep"]
    assert [row["contender"] for row in results["rows"]] == contenders * 2
    assert {"device_us", "host_us", "gb_per_s", "share_of_copy"} <= results["rows"][1].keys()
    assert {"interface only", "numba"} <= {row["arrays"] for row in results["host"]}
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_check_passes_on_the_standin_and_catches_a_wrong_kernel():
    chosen = ("check", "--algorithm", "adamw", "sgd", "--dtype", "float32")
    assert re.search(
        r"emulated \(sm_90\).*numba-cuda 0.*\b(\d+) of \1 checks passed", on_the_standin(*chosen), re.S
    )
    plant = "devices.emulated_driver().tamper = lambda ptx: ptx.replace('sqrt.rn.f32', 'abs.f32')"
    text = on_the_standin(*chosen, before=plant, status=1)
    assert re.search(r"adamw, float32 +\| FAILED", text) and re.search(r"sgd, float32 +\| ok", text)
