"""Fused, in-place optimizer steps for arrays that you own.

`fusestep.optim` keeps the state for you, and `fusestep.kernels` updates buffers that you keep. Each is
imported at first use.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["__version__", "kernels", "optim"]

if TYPE_CHECKING:
    from . import kernels, optim

    __version__: str
else:  # A type checker that saw this `__getattr__` would accept any name.

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name in __all__:
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
