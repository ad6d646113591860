"""The names under which pickles find our classes, wherever those are defined.

A public class is pickled under its public name. Any other class sets its `__module__` to this module, so
moving it takes only an edit of `_HOMES`.
"""

import importlib
import sys
import types
from typing import Any

_HOMES = {
    "BlockArray": "arrays.block_array",
    "DeviceArray": "backends.cuda.arrays",
    "PerElement": "common.per_element",
    "Rows": "dispatch.rows",
    "Slot": "slots",
    "StepResult": "common.result",
    "Sums": "sums",
}
# Pickles written by released versions refer to these module and class names instead.
_RELEASED_MODULES = (
    "codegen.definition",
    "codegen.sums",
    "cuda",
    "cuda.arrays",
    "gate",
    "interop",
    "interop.eight_bit",
    "plan",
    "plan.rows",
    "rows",
)
_RELEASED_NAMES = {"EightBitArray": "BlockArray"}


def __getattr__(name: str) -> Any:
    name = _RELEASED_NAMES.get(name, name)
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f".{_HOMES[name]}", __package__), name)


def register() -> None:
    """Register a stand-in for each of `_RELEASED_MODULES`, so that pickles that name them still load."""
    for name in _RELEASED_MODULES:
        stand_in = types.ModuleType(f"{__package__}.{name}")
        vars(stand_in).update(__getattr__=__getattr__)
        sys.modules.setdefault(stand_in.__name__, stand_in)
