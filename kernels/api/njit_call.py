"""The call of a step from a user's `@njit` function, and the way back of its errors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils

from ..compiler.intrinsics import I32, I64, Builder, Context, Value


def _warn_if_lost(context: Context, b: Builder, status: Any, message: str) -> None:
    """Emit code that reports the error in `status` as a warning, if the thread is not one of Python's.

    Numba drops an exception that is raised on one of `prange`'s threads.
    """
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
        failed = call("PyErr_WarnFormat", I32, category, I64(1), text, b.load(members[1]), fixed=3)
        # It fails if the user has turned warnings into errors, which would be lost here too.
        with b.if_then(cgutils.is_true(b, failed)):
            call("PyErr_WriteUnraisable", ir.VoidType(), python.pyobj(None))
        for member in members:
            python.decref(b.load(member))
        python.gil_release(gil)


def _warner(context: Context, module: Any, status: Any, name: str) -> Any:
    """Return a function of a status's fields that warns if the error is lost. A module needs only one."""
    name = name.encode("ascii", "backslashreplace").decode().replace("%", "%%")  # It goes in a C format.
    message = f"{name}() left its arrays as they were, inside prange, where Numba drops errors: %S"
    kind = ir.FunctionType(I32, [field.type for field in status])
    function = cgutils.get_or_insert_function(module, kind, f"fusestep.warn_if_lost.{name.encode().hex()}")
    if function.is_declaration:
        function.linkage = "internal"
        function.attributes.add("noinline")
        function.attributes.add("optnone")
        b = ir.IRBuilder(function.append_basic_block())
        _warn_if_lost(context, b, status._make(function.args), message)
        b.ret(I32(0))
    return function


def _propagate(context: Context, b: Builder, status: Any) -> None:
    """Emit what a `raise` of the error in `status` would do.

    Numba removes the atomic reference counting around a view such as `table[row]` only if every way out is
    marked as raising. It marks a `raise`, but not a call that fails. The counting outweighs a short row.
    """
    convention = context.call_conv
    with b.if_then(b.not_(convention.check_try_status(b).in_try)):
        store = b.store(status.excinfoptr, convention._get_excinfo_argument(b.function))
        store.set_metadata("numba_exception_output", b.module.add_metadata([cgutils.true_bit]))
        b.ret(status.code)
    convention.return_status_propagate(b, status)


def inlined_call(
    step: Callable[..., Any], name: str, kinds: Mapping[str, Any], passed: Sequence[str]
) -> tuple[Any, Callable[..., Value]]:
    """Return the signature and the lowering of an intrinsic that calls `step` with the arguments `passed`."""
    declared = {
        key: kind if isinstance(kind, types.Type) else types.Omitted(kind) for key, kind in kinds.items()
    }
    declared |= {key: types.unliteral(kinds[key]) for key in passed}
    dispatcher = njit(
        step,
        error_model="numpy",
        forceinline=True,
        _nrt=False,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
    )
    step_kinds = tuple(declared[key] for key in passed)
    dispatcher.compile(step_kinds)
    compiled = dispatcher.overloads[step_kinds]

    def lower(context: Context, b: Builder, signature: Any, arguments: Sequence[Value]) -> Value:
        values = dict(zip(kinds, arguments, strict=True))
        context.add_linking_libs([compiled.library])
        status, result = context.call_internal_no_propagate(
            b, compiled.fndesc, compiled.signature, [values[key] for key in passed]
        )
        with cgutils.if_unlikely(b, status.is_error):
            b.call(_warner(context, b.module, status, name), status)
            _propagate(context, b, status)
        return result

    return compiled.signature.return_type(*declared.values()), lower
