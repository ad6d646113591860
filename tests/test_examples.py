"""The examples and the docs' code samples run, and show what they claim."""

import re
import runpy
import sys

import pytest

from support.algorithms import ALGORITHMS
from support.processes import ROOT, mpiexec, run

pytestmark = pytest.mark.integration
EXAMPLES = ROOT / "examples"


def accuracies(output):
    return [float(percent) for percent in re.findall(r"test accuracy ([\d.]+)%", output)]


def test_digits():
    found = accuracies(run(sys.executable, EXAMPLES / "train_digits.py"))
    assert len(found) == 4 and min(found) >= 95


@pytest.mark.parametrize("framework", ["autograd", "sklearn", "torch"])
def test_frameworks(framework):
    pytest.importorskip(framework)
    output = run(sys.executable, EXAMPLES / f"with_{framework}.py")
    assert accuracies(output)[0] >= 95 and "after 0 steps" not in output


def test_a_framework_of_ones_own():
    output = run(sys.executable, EXAMPLES / "own_framework.py")
    assert min(accuracies(output)[1:]) >= 95 and len(set(re.findall(r"loss ([\d.]+)", output))) == 4


def test_embeddings():
    first, last = map(float, re.findall(r"\d\.\d+", run(sys.executable, EXAMPLES / "embeddings_njit.py")))
    assert last < first / 10


@pytest.mark.posix("cc")
def test_the_c_trainer_learns_as_well_in_bfloat16():
    output = run(sys.executable, EXAMPLES / "c_trainer.py")
    losses = {
        dtype: [float(last) for last in re.findall(rf" {dtype}: .* to ([\d.]+)", output)]
        for dtype in ("float32", "bfloat16")
    }
    assert len(losses["float32"]) == 2 and max(losses["float32"]) < 0.005
    assert losses["bfloat16"] == pytest.approx(losses["float32"], rel=0.25)


@pytest.mark.posix("cc")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Numba prints the error so.
@pytest.mark.parametrize("route", ["python_step", "compiled_step"])
def test_the_c_trainer_stops_at_a_refused_step(route):
    example = runpy.run_path(EXAMPLES / "c_trainer.py")
    with pytest.raises(RuntimeError, match="a step failed"):
        example["train"](example[route]("bfloat16"), "bfloat16", lr=-1.0)


def test_a_step_inside_jax():
    pytest.importorskip("jax")
    first, last = map(float, re.findall(r"\d+\.\d+", run(sys.executable, EXAMPLES / "with_jax.py")))
    assert last < first / 100


def test_gaussians(tmp_path):
    output = run(sys.executable, EXAMPLES / "gaussians.py", tmp_path / "fit.png")
    count, pruned, cloned, psnr = map(float, re.findall(r"[\d.]+", output))
    assert count == 80 - pruned + cloned and min(pruned, cloned) > 0 and psnr > 28
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_curve_fits(tmp_path):
    output = run(sys.executable, EXAMPLES / "curve_fits.py", tmp_path / "fits.png")
    errors = dict(re.findall(r"^(.*?) +[\d.]+ s .* ([\d.]+)%$", output, re.M))
    one_rate, scaled, scipys = map(float, errors.values())
    assert scaled < 1.1 * scipys < 2 and one_rate > 5 * scaled
    assert (tmp_path / "fits.png").read_bytes().startswith(b"\x89PNG")


def test_experts():
    output = run(sys.executable, EXAMPLES / "train_experts.py")
    untrained, ours, by_hand = map(float, re.findall(r"loss ([\d.]+)", output))
    assert (
        ours == pytest.approx(by_hand, abs=0.01) and ours < 0.7 * untrained and output.count("us a step") == 2
    )


def test_mpi():
    assert accuracies(mpiexec(2, EXAMPLES / "train_digits_mpi.py"))[0] >= 95


def test_bfloat16_weights_learn_unless_rounded_to_nearest():
    exact, *learning, nearest = map(
        float, re.findall(r"loss ([\d.]+)", run(sys.executable, EXAMPLES / "precision.py"))
    )
    assert learning == pytest.approx([exact] * 4, rel=0.05) and nearest > 3 * exact


def test_every_algorithm_learns(tmp_path):
    output = run(sys.executable, EXAMPLES / "compare_algorithms.py", tmp_path / "plot.png", "--quick")
    assert {line.split()[0] for line in output.splitlines()} == ALGORITHMS.keys()
    assert min(accuracies(output)) >= 80 and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.posix("/proc")
def test_stepping_in_the_backward_pass_saves_most_of_the_gradients_memory():
    pytest.importorskip("torch")
    small = ("--only", "fusestep, bfloat16, 8-bit", "--width", "256", "--depth", "64", "--vocabulary", "256")
    output = run(sys.executable, EXAMPLES / "peak_memory.py", *small)
    plain, in_backward = map(float, re.findall(r"\d+\.\d+", output))
    assert 4 < in_backward < 4.8 and plain > 6


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_samples_of_a_page(tmp_path, page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
    if "import torch" in code:
        pytest.importorskip("torch")
    if "import lightning" in code:
        pytest.importorskip("lightning")
    if "mpi4py" in code:
        (tmp_path / "sample.py").write_text(code)
        mpiexec(2, "sample.py", cwd=tmp_path)
        return
    if "to_gpu" in code:  # The page's one line that needs a GPU, replaced by the emulator.
        from support.devices import emulated_driver

        emulated_driver()
        emulated = "from support import devices\ndevices.emulated_driver()\nto_gpu = devices.GpuArray"
        code = re.sub(r"from cupy import .*", emulated, code)
    (tmp_path / "sample.py").write_text(code)
    run(sys.executable, "-W", "error::UserWarning", "sample.py", cwd=tmp_path)
