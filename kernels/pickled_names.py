"""The modules that released pickles name, for classes that live elsewhere."""

import importlib
import sys
import types
from typing import Any

_HOMES = {
    "cuda.arrays": "backends.cuda.arrays",
    "cuda": "backends.cuda",
    "definition": "codegen.definition",
    "gate": "common.result",
    "rows": "plan.rows",
}


class _Forwarding(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if not name[0].isupper():  # Tools that search every loaded module must not start an import of CUDA.
            raise AttributeError(name)
        home = _HOMES[self.__name__.removeprefix(f"{__package__}.")]
        return getattr(importlib.import_module(f".{home}", __package__), name)


def register() -> None:
    for name in _HOMES:
        sys.modules[f"{__package__}.{name}"] = _Forwarding(f"{__package__}.{name}")
