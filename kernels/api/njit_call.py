"""The call of a step from a user's `@njit` function, and the way back of its errors."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.typing.templates import infer_global, make_intrinsic_template

from ..compiler.intrinsics import I32, I64, Builder, Context, Value
from .generated import define, variables_for


def constant_of(kind: Any) -> Any:
    """Return the value of an argument that is left out or is None. For any other, return its type.

    Numba passes one that is left out either as its default or as an `Omitted`.
    """
    if isinstance(kind, types.Omitted):
        return kind.value
    return None if kind == types.none else kind


def register_intrinsic(
    function: Callable[..., Any],
    title: str,
    parameters: Mapping[str, inspect.Parameter],
    build: Callable[[Mapping[str, Any]], Callable[..., Any]],
) -> None:
    """Let `@njit` code call `function`. `build` takes each argument's type, and returns what to compile."""
    buffers = [name for name, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]

    def implement(*given: Any) -> Any:
        kinds = dict(zip(parameters, given, strict=True))
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty and constant_of(kinds[name]) is None:
                raise TypingError(f"{title}() needs {name}")
        step = build(kinds)
        return _inlined_call(step, title, kinds, [*inspect.signature(step).parameters])

    # Numba reads a real signature, not `*args`. It passes its typing context first, for which "stream" is a
    # name that no algorithm can have taken.
    variables = variables_for(["stream", *parameters])
    body = f"return implement({', '.join(variables[name] for name in parameters)})"
    typer = define(title, variables, [body], implement=implement)
    typer.__defaults__ = tuple(None if p.default is p.empty else p.default for p in parameters.values())
    template = make_intrinsic_template(function, typer, typer.__name__)
    resolve = template.generic

    def resolve_with_keywords(self: Any, arguments: Any, keywords: Any) -> Any:
        if len(arguments) > len(buffers):
            allowed = f"{', '.join(buffers)} by position" if buffers else "keywords"
            raise TypingError(
                f"{title}() takes only {allowed}. Inside `try`, Numba can lose the names of keywords, so put "
                "the call in a function of its own, and try that"
            )
        return resolve(self, arguments, keywords)

    template.generic = resolve_with_keywords
    infer_global(function, types.Function(template))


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


def _inlined_call(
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
