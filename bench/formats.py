"""The formats in which a benchmark times a step: the weights' dtype, and our options for the rest."""

import argparse
import itertools
from typing import Any, NamedTuple

from .. import optim
from . import peers

# These keep bfloat16 in place of 8-bit state, so they are timed with it only on request.
_UNSUITED_TO_8_BITS = ("adadelta", "lamb", "rprop", "muon")


class Format(NamedTuple):
    """An option that is None keeps the class's default."""

    dtype: str = "float32"
    state_dtype: str | None = None
    rounding: str | None = None
    clip_norm: float | None = None

    def __str__(self) -> str:
        words = {"state_dtype": "{} state", "rounding": "{}", "clip_norm": "clip_norm {:g}"}
        return ", ".join([self.dtype, *(words[name].format(value) for name, value in self.options.items())])

    @property
    def options(self) -> dict[str, Any]:
        return {
            name: value for name, value in self._asdict().items() if name != "dtype" and value is not None
        }

    @property
    def has_narrow_state(self) -> bool:
        state_dtype = self.dtype if self.state_dtype == "param" else self.state_dtype
        return state_dtype in ("float16", "bfloat16", "8bit")

    def optimizer(self, name: str, **options: Any) -> optim.Optimizer:
        opt: optim.Optimizer = getattr(optim, name)(**peers.options_of(name), **self.options, **options)
        return opt


def chosen(arguments: argparse.Namespace, algorithm: str) -> list[Format]:
    """Return each combination of the formats on the command line, or the usual ones if it names none."""
    if arguments.dtype or arguments.state_dtype:
        pairs = list(itertools.product(arguments.dtype or ["float32"], arguments.state_dtype or [None]))
    else:
        pairs = [("float32", None), ("bfloat16", None)]
        if algorithm not in _UNSUITED_TO_8_BITS:
            pairs.append(("float32", "8bit"))
    return [
        Format(dtype, state_dtype, rounding, arguments.clip_norm)
        for dtype, state_dtype in pairs
        for rounding in arguments.rounding or [None]
    ]
