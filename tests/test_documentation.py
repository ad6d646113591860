"""The docstrings, the pages and the log of compilations."""

import doctest
import inspect
import re
import shutil
import sys

import pytest

from fusestep import kernels, optim
from fusestep.kernels.api import docstrings
from support.processes import ROOT, python, run


def public(*modules):
    found = [(module, name, getattr(module, name)) for module in modules for name in module.__all__]
    return {f"{module.__name__}.{name}": value for module, name, value in found if callable(value)}


def check_docstring(name, value):
    own, parameters = docstrings.parse(value.__doc__), inspect.signature(value).parameters.values()
    if value is not optim.Optimizer:
        assert list(own.args) == [p.name for p in parameters if p.kind is not p.VAR_KEYWORD], name
    example = doctest.DocTestParser().get_doctest(own.example, {"__name__": "sample"}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed, name


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads = kernels.get_num_threads()
    yield
    kernels.set_num_threads(threads)


@pytest.mark.integration
@pytest.mark.parametrize("name", PUBLIC := public(kernels, optim, optim.schedules, optim.compat))
def test_a_docstring_explains_each_argument_and_its_example_runs(scratch, name):
    if name.endswith("Sharded"):  # MPI cannot start in a process that later forks.
        pytest.importorskip("mpi4py")
        python(f"import test_documentation as t; t.check_docstring({name!r}, t.PUBLIC[{name!r}])")
    else:
        check_docstring(name, PUBLIC[name])


@pytest.mark.integration
def test_the_docstrings_of_the_torch_classes(scratch):
    for name, value in public(pytest.importorskip("fusestep.optim.torch")).items():
        check_docstring(name, value)


@pytest.mark.integration
def test_the_generated_files_are_up_to_date(tmp_path):
    pytest.importorskip("torch")
    for folder in ("docs", "optim"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    run(sys.executable, tmp_path / "docs/generate.py", "--check")
    (tmp_path / "docs/reference.md").write_text("An older page.")
    assert "reference.md is out of date" in run(
        sys.executable, tmp_path / "docs/generate.py", "--check", status=1
    )


def test_links_between_pages_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}

    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, file, anchor)


def test_it_runs_with_docstrings_stripped():
    code = "import numpy, fusestep; print(fusestep.optim.SGD().step(numpy.ones(2), numpy.ones(2)).applied)"
    assert run(sys.executable, "-OO", "-c", code).strip() == "True"


@pytest.mark.integration
def test_each_compilation_is_logged_and_one_step_warms_the_cache(tmp_path):
    code = (
        "import logging, sys, numpy as np; from fusestep import optim\n"
        "logging.basicConfig(stream=sys.stdout); logging.getLogger('fusestep').setLevel('INFO')\n"
        "optim.AdamW(clip_norm=1, state_dtype='8bit').step(*np.ones((2, int(sys.argv[1])), 'f4'))"
    )
    cold, *warm = (
        run(sys.executable, "-c", code, size, FUSESTEP_CACHE_DIR=tmp_path)
        for size in ("1000000", "4096", "30000000")
    )
    assert re.search(
        r"fusestep:compiled .*update.* adamw with float32 weights.* 8bit state in [\d.]+ s", cold
    )
    assert len(cold.splitlines()) == len(list(tmp_path.iterdir())) and not any(warm)
