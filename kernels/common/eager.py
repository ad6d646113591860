"""Keeps `torch.compile` from tracing a step, which works on addresses and cannot be a part of a graph."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# These are looked up once, since the lookups would take a tenth of a small step's time.
_is_compiling: Callable[[], bool] | None = None
_frame_callback: Callable[[], Any] = bool


def is_traced() -> bool:
    """Return whether Dynamo is tracing this call, or would try to trace the calls that it makes."""
    global _is_compiling, _frame_callback
    if _is_compiling is None:
        if "torch._dynamo" not in sys.modules:
            return False
        torch = sys.modules["torch"]
        if torch.compiler.is_dynamo_compiling():
            return True
        # An older torch cannot tell of the calls that follow, and `bool()` is false.
        _frame_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", bool)
        _is_compiling = torch.compiler.is_dynamo_compiling
    return True if _is_compiling() or _frame_callback() else False  # noqa: SIM210 (`bool` is slower)


def call_untraced(function: Callable[..., _Result], *args: Any, **keywords: Any) -> _Result:
    result: _Result = sys.modules["torch"].compiler.disable(function)(*args, **keywords)
    return result


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Do as `torch.compiler.disable` does, without importing torch."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        return call_untraced(function, *args, **keywords) if is_traced() else function(*args, **keywords)

    return call
