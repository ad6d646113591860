"""What import-linter cannot see: private names, and the reach of the cache's key."""

import ast
import importlib.util
import shutil
import sys

import pytest

from fusestep import optim
from support.processes import ROOT

SOURCES = sorted(path for folder in ("kernels", "optim", "bench") for path in (ROOT / folder).rglob("*.py"))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(tree):
    """Those that it defines, and those that it takes from an import or from an object other than itself."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name)
                | ast.ClassDef(name)
                | ast.Name(name, ast.Store())
                | ast.keyword(str(name))
            ):
                defined.add(name)
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(_, name) | ast.alias(name):
                used.add(name)
    return set(filter(is_private, defined)), set(filter(is_private, used))


def trespasses(sources):
    names = {path: private_names(ast.parse(text)) for path, text in sources.items()}
    ours = set().union(*(defined for defined, _ in names.values()))
    return {path: found for path, (defined, used) in names.items() if (found := (used & ours) - defined)}


def test_no_module_uses_anothers_private_names():
    assert not trespasses({path: path.read_text() for path in SOURCES})
    planted = {"a": "class A:\n def f(self): self._x = 1\n_y = 2", "b": "from a import _y\nA()._x"}
    assert trespasses(planted) == {"b": {"_x", "_y"}}


FOLDERS = sorted({path.parent.relative_to(ROOT) for path in SOURCES if path.is_relative_to(ROOT / "kernels")})


@pytest.mark.parametrize("folder", FOLDERS, ids=str)
def test_an_edit_in_any_folder_changes_the_cache_key(tmp_path, folder):
    shutil.copytree(ROOT / "kernels", tmp_path / "kernels", ignore=shutil.ignore_patterns("__pycache__"))
    source = (tmp_path / "kernels/compiler/cache.py").read_text()

    def key():
        scope = {"__file__": str(tmp_path / "kernels/compiler/cache.py")}
        exec(source, scope)
        return scope["key"]("a kernel")

    before, edited = key(), max((tmp_path / folder).glob("*.py"))
    assert key() == before
    edited.write_text(edited.read_text() + "\n# An edit.\n")
    assert key() != before


ROUTINES = {"routine", "inlined"}
# These count the CPU's workers, look up the driver, and learn how to read a class, each for its own routines.
HELPERS_OF_ROUTINES = {
    "_callers_limit",
    "_compile",
    "_default_threads",
    "_forget_workers",
    "find_driver",
    "learn",
    "learn_type",
    "usable_cores",
}


def python_beside_routines(source):
    """Return the module's functions that the interpreter runs, or None if it has no routine."""
    decorators = {
        node.name: {ast.unparse(decorator).partition("(")[0] for decorator in node.decorator_list}
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef)
    }
    if not any(names & ROUTINES for names in decorators.values()):
        return None
    compiled = ROUTINES | {"primitive", "c_function"}
    return {function for function, names in decorators.items() if not names & compiled}


def test_routines_live_apart_from_ordinary_python():
    """They look alike but follow different rules, so a reader must know from the file which this is."""
    # The benchmark is left out, for its two stubs of the CUDA driver.
    for path in (path for path in SOURCES if not path.is_relative_to(ROOT / "bench")):
        if (ordinary := python_beside_routines(path.read_text())) is not None:
            assert path.relative_to(ROOT).parts[:2] in (("kernels", "native"), ("kernels", "backends")), path
            assert ordinary <= HELPERS_OF_ROUTINES, path
    assert python_beside_routines("@routine\ndef a(): ...\n@cache\ndef b(): ...") == {"b"}
    assert python_beside_routines((ROOT / "kernels/native/walk.py").read_text()) == set()


def test_optim_subclasses_nothing_of_kernels():
    if importlib.util.find_spec("torch"):
        importlib.import_module("fusestep.optim.torch")
    classes = [
        value
        for name, module in list(sys.modules.items())
        if name.startswith("fusestep.optim.")
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__.startswith("fusestep.optim")
        if value not in (optim.Rows, optim.Masked)  # These are of kernels, and only pickled under that name.
    ]
    bases = {base for cls in classes for base in cls.__mro__[1:]}
    assert optim.Optimizer in bases
    assert not [base for base in bases if base.__module__.startswith("fusestep.kernels")]


def test_the_stepper_knows_nothing_of_what_is_built_around_it():
    source = (ROOT / "optim" / "stepper.py").read_text().lower()
    assert not [word for word in ("accumul", "part", "averag", "mpi", "shard", "torch") if word in source]
