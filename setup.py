"""Maps the folders to the package `fusestep`. All else is in pyproject.toml.

No top-level `kernels` is installed: it would overwrite Hugging Face's package of that name.
"""

import contextlib
import shutil
import sys
from pathlib import Path

from setuptools import find_packages, setup

FOLDERS, TOP_LEVEL = ("kernels", "optim", "bench"), Path("optim/toplevel")


def link_tree(root: Path) -> dict[str, str]:
    """The installed layout, made of links. Type checkers cannot follow the hook that maps folders."""
    shutil.rmtree(root, ignore_errors=True)
    (package := root / "fusestep").mkdir(parents=True)
    for target in (*map(Path, FOLDERS), TOP_LEVEL / "__init__.py", TOP_LEVEL / "py.typed"):
        (package / target.name).symlink_to("../.." / target, target.is_dir())
    return {"": str(root)}


package_dir = {"fusestep": TOP_LEVEL.as_posix()} | {f"fusestep.{folder}": folder for folder in FOLDERS}
if "editable_wheel" in sys.argv:
    with contextlib.suppress(OSError):  # Windows may forbid links. The hook still runs the code.
        package_dir = link_tree(Path(".editable"))
found = find_packages(include=[f"{folder}*" for folder in FOLDERS], exclude=[".".join(TOP_LEVEL.parts)])
setup(package_dir=package_dir, packages=["fusestep", *(f"fusestep.{name}" for name in found)])
