"""Numba drops an exception that is raised on one of `prange`'s threads. This turns it into a warning."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from ..compiler.intrinsics import I32, I64, Builder, Compiled, Context, Value


def _warn_if_lost(context: Context, b: Builder, status: Any, message: str) -> None:
    """Emit code that reports the error in `status` as a warning, if the thread is not one of Python's."""
    python = context.get_python_api(b)

    def call(name: str, result: Any, *arguments: Value, fixed: int | None = None) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments[:fixed]], fixed is not None)
        return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments)

    with b.if_then(cgutils.is_null(b, call("PyGILState_GetThisThreadState", python.pyobj))):
        gil = python.gil_ensure()
        context.call_conv.raise_error(b, python, status)
        members = [cgutils.alloca_once_value(b, python.pyobj(None)) for _ in range(3)]
        call("PyErr_Fetch", ir.VoidType(), *members)
        call("PyErr_NormalizeException", ir.VoidType(), *members)
        text = context.insert_const_string(b.module, message)
        category = python.get_c_object("PyExc_RuntimeWarning")
        failed = call(
            "PyErr_WarnFormat",
            I32,
            category,
            I64(1),
            text,
            b.load(members[1]),
            fixed=3,
        )
        with b.if_then(
            cgutils.is_true(b, failed)
        ):  # The user has turned warnings into errors, which would be lost here too.
            call("PyErr_WriteUnraisable", ir.VoidType(), python.pyobj(None))
        for member in members:
            python.decref(b.load(member))
        python.gil_release(gil)


def warning_on_errors(function: Callable[..., None], name: str) -> Compiled:
    """Wrap `function` for compiled code to call, so that an error on a `prange` thread gives a warning."""
    name = name.encode("ascii", "backslashreplace").decode().replace("%", "%%")  # It goes in a C format.
    message = f"{name}() left its arrays as they were, inside prange, where Numba drops errors: %S"
    dispatcher = njit(function, error_model="numpy", forceinline=True, _nrt=False, no_cpython_wrapper=True)

    def typer(typing_context: Any, *given: Any) -> Any:
        kinds = tuple(map(types.unliteral, given))
        dispatcher.compile(kinds)
        compiled = dispatcher.overloads[kinds]

        def lower(context: Context, b: Builder, call_signature: Any, packed: Sequence[Value]) -> Value:
            values = [b.extract_value(packed[0], index) for index in range(len(kinds))]
            context.add_linking_libs([compiled.library])
            status, _ = context.call_internal_no_propagate(b, compiled.fndesc, compiled.signature, values)
            with cgutils.if_unlikely(b, status.is_error):
                _warn_if_lost(context, b, status, message)
                context.call_conv.return_status_propagate(b, status)
            return context.get_dummy_value()

        return types.void(types.StarArgTuple.from_types(kinds)), lower

    made: Compiled = intrinsic(typer)
    return made
