"""The benchmark commands run and report. No timing is judged here."""

import json
import math
import re
import sys

import numpy as np
import pytest

from fusestep.bench import __main__ as command_line, cpu_report, cuda, formats, peers, shapes
from fusestep.bench.roofline import roofline
from fusestep.bench.timing import summary
from support.devices import require_cuda_compiler
from support.processes import python, run
from support.reference import DTYPES


def bench(*arguments, **options):
    return run(sys.executable, "-m", "fusestep.bench", *arguments, **options)


ONE_ROW_OF_EACH_TABLE = """
from fusestep.bench import __main__ as bench, cpu

firsts = {}
for row in cpu._rows(quick=True):
    firsts.setdefault(row[0], row)
cpu._rows = lambda quick: firsts.values()
bench.main()
"""


@pytest.mark.integration
def test_each_table_of_the_quick_cpu_run(tmp_path):
    files = ("--json", "out.json", "--plot", "out.png")
    text = python(ONE_ROW_OF_EACH_TABLE, "cpu", "--quick", *files, cwd=tmp_path, timeout=600)
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert text.count("###") == len(rows) >= 10
    assert all(row["name"] in text for row in rows) and not any(row.get("left_out") for row in rows)
    assert {"fusestep", "roofline", "numpy"} <= rows[0]["times"].keys()
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.integration
def test_the_cpu_benchmark_takes_a_users_own_shapes():
    chosen = ("--shapes", "70x64,2*5", "--algorithm", "Lion", "adamw", "--clip-norm", "1")
    rows = json.loads(bench("cpu", "--quick", *chosen, "--json"))["rows"]
    usual = ("float32", "bfloat16", "float32, 8bit state")
    names = [f"{name}, 70x64,2*5, {form}, clip_norm 1" for name in ("lion", "adamw") for form in usual]
    assert [row["name"] for row in rows] == names and "numpy" in rows[3]["times"]
    assert not any(row["left_out"] for row in rows)


def formats_for(flags, algorithm="adamw"):
    return formats.chosen(command_line._parser().parse_args(["cuda", *flags.split()]), algorithm)


def test_the_flags_choose_the_optimizers_format():
    def slots(form):
        opt = form.optimizer("AdamW")
        result = opt.step(np.ones(4096, form.dtype), np.ones(4096, form.dtype))
        return {name: array.nbytes // 4096 for name, array in opt.state["0"].items()}, result.grad_norm

    wide, narrow = {"exp_avg": 4, "exp_avg_sq": 4}, {"exp_avg": 1, "exp_avg_sq": 1}
    assert [*map(slots, formats_for(""))] == [(wide, None), (wide | {"residual": 2}, None), (narrow, None)]
    (lean,) = formats_for("--dtype bfloat16 --state-dtype 8bit --rounding stochastic --clip-norm 2")
    assert slots(lean) == (narrow, 64)
    assert [*map(str, formats_for("", "muon"))] == ["float32", "bfloat16"]
    with pytest.raises(SystemExit):
        formats_for("--clip-norm 0")


@pytest.mark.parametrize(("host_seconds", "limit"), [(0.98, "host"), (0.3, "device")])
def test_a_row_says_whether_the_host_is_its_limit(monkeypatch, host_seconds, limit):
    monkeypatch.setattr(cuda.cuda_host, "clock_for", lambda device: lambda step, repeats: host_seconds)
    idle = peers.Contender("idle", tuple, None)
    assert cuda._host_cells(None, idle, {"seconds": 1.0}, rounds=1)["limit"] == limit


def test_each_peer_is_shown_under_its_own_package():
    seconds = {"fusestep": 1.0, "torchao": 2.0, "torch fused": 3.0, "DeepSpeed, with casts": 4.0}
    row = {"times": {name: summary([time]) for name, time in seconds.items()}, "left_out": []}
    shown = cpu_report._peers(row)
    assert [shown[name][0] for name in ("torchao", "torch", "DeepSpeed")] == ["2", "3", "4"]


def test_a_peer_with_other_results_is_left_out():
    start = [np.ones(4)]
    ours, right, wrong = (
        peers.in_place(np, "AdamW", start, [np.full(4, grad)], None) for grad in (1.0, 1.0, -1.0)
    )
    assert peers.agreeing(ours, [right, wrong._replace(name="wrong")], start) == ([right], ["wrong"])
    with pytest.raises(ValueError, match="differs"):
        peers.agreeing(ours, [wrong], start)


@pytest.mark.posix("copy-on-write mappings")
@pytest.mark.parametrize("writes", [True, False])
def test_the_roofline_writes_what_a_step_would_but_changes_nothing(tmp_path, rng, writes):
    """A private mapping follows its file until a page is written, which reveals a write of the same bytes."""
    before = [rng.uniform(1, 2, 99_999).astype(dtype) for dtype in DTYPES]
    files = [tmp_path / dtype for dtype in DTYPES]
    for values, file in zip(before, files, strict=True):
        file.write_bytes(values.tobytes())
    arrays = [np.memmap(file, dtype, "c") for file, dtype in zip(files, DTYPES, strict=True)]
    roofline([arrays], writes)()
    for operand, (array, values, file) in enumerate(zip(arrays, before, files, strict=True)):
        assert array.tobytes() == values.tobytes()
        with file.open("r+b") as opened:
            opened.write(bytes(array.nbytes))
        is_written = writes and operand != 1  # The second operand is the gradient.
        assert array.tobytes() == (values.tobytes() if is_written else bytes(array.nbytes))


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
    # cuda-bindings 13 cannot find this function in a driver that is older than CUDA 12.8.
    old_driver = "from cuda.bindings import driver; driver.cuEventElapsedTime = None"
    files = ("--json", "out.json", "--plot", "out.png")
    on_the_standin("cuda", "--quick", "--shapes", "70x64,2*5", *files, before=old_driver, cwd=tmp_path)
    results = json.loads((tmp_path / "out.json").read_text())
    ours = [row for row in results["rows"] if row["contender"] == "fusestep"]
    assert [row["format"] for row in ours] == ["float32", "bfloat16", "float32, 8bit state"]
    assert {"device_us", "host_us", "gb_per_s", "share_of_copy", "limit"} <= ours[0].keys()
    raced = {row["contender"] for row in results["rows"] if "our_speed_up" in row}
    assert raced >= ({"@cuda.jit", "torch fused"} if peers.installed("torch") else {"@cuda.jit"})
    assert not any("left out" in row for row in results["rows"])
    assert {"interface only", "numba"} <= {row["arrays"] for row in results["host"]}
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


WRONG_SQUARE_ROOTS = "devices.emulated_driver().tamper = lambda ptx: ptx.replace('sqrt.rn.f32', 'abs.f32')"


@pytest.mark.integration
def test_the_cuda_benchmark_times_no_wrong_kernel_and_goes_on(tmp_path):
    chosen = ("--only", "device", "--shapes", "70x64", "--algorithm", "adamw", "muon", "--dtype", "float32")
    on_the_standin(
        "cuda", "--quick", *chosen, "--json", "out.json", before=WRONG_SQUARE_ROOTS, cwd=tmp_path, status=1
    )
    wrong, *others = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert "differs from the CPU's" in wrong["FAILED"]
    assert others and all(row["algorithm"].startswith("muon") and "device_us" in row for row in others)


def test_check_passes_on_the_standin_and_catches_a_wrong_kernel():
    chosen = ("check", "--algorithm", "adamw", "sgd", "--dtype", "float32")
    assert re.search(
        r"emulated \(sm_90\).*numba-cuda 0.*\b(\d+) of \1 checks passed", on_the_standin(*chosen), re.S
    )
    text = on_the_standin(*chosen, "--only", ", float32", before=WRONG_SQUARE_ROOTS, status=1)
    assert re.search(r"adamw, float32 +\| FAILED", text) and re.search(r"sgd, float32 +\| ok", text)
