"""Keeps `torch.compile` from tracing a step, which works on addresses and cannot be a part of a graph."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def is_traced() -> bool:
    """Return whether Dynamo is tracing this call, or would try to trace the calls that it makes."""
    if "torch._dynamo" not in sys.modules:
        return False
    torch = sys.modules["torch"]
    try:
        return bool(
            torch.compiler.is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback()
        )
    except AttributeError:  # An older torch lacks these.
        return False


def call_untraced(function: Callable[..., _Result], *args: Any, **keywords: Any) -> _Result:
    result: _Result = sys.modules["torch"].compiler.disable(function)(*args, **keywords)
    return result


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Do as `torch.compiler.disable` does, without importing torch."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        return call_untraced(function, *args, **keywords) if is_traced() else function(*args, **keywords)

    return call
