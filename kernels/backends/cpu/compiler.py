"""Compiles functions of scalars for this CPU, through the disk cache."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

from numba import njit, types
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

from ...compiler import cache
from ...compiler.compiling import NO_SUBJECT, Subject, compiling, kernel_name, logged
from ...compiler.intrinsics import Builder, Compiled, Context, Value, emits

_loaded: dict[str, "Native"] = {}


class Native:
    """A compiled function, whose `address` other compiled code can call."""

    def __init__(self, result: Any) -> None:
        self.library = result.library
        self.address: int = result.library.get_pointer_to_function(result.fndesc.mangled_name)
        self._result = result


def compile_native(
    build: Callable[[], Any], signature: Any, *identity: object, subject: Subject = NO_SUBJECT
) -> Native:
    """Compile the function that `build()` returns.

    `identity`, `subject` and fusestep's source must fully describe it. No fast-math flag is set, not even
    contraction: results are the same bits on every CPU and in every lane of a vector.
    """
    with compiling():
        context = cpu_target.target_context
        key = cache.key(identity, subject.identity, context.codegen().magic_tuple())
        if key in _loaded:
            return _loaded[key]
        result = None
        if subject.is_cacheable and (payload := cache.load(key)):
            with contextlib.suppress(Exception):  # Whatever is wrong with a cached file, compiling cures it.
                result = CompileResult._rebuild(context, *pickle.loads(payload))
        if result is None:
            with logged(kernel_name("CPU", identity, subject)):
                function = build()
                function.__qualname__ = f"{function.__name__}_{key}"  # The linker merges equal names.
                flags = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
                dispatcher = njit(error_model="numpy", **flags)(function)
                dispatcher.compile(signature)
            result = dispatcher.overloads[signature.args]
            if subject.is_cacheable and not result.library.has_dynamic_globals:
                with contextlib.suppress(Exception):
                    cache.save(key, serialize.dumps(result._reduce()))
        _loaded[key] = Native(result)
        return _loaded[key]


def caller(signature: Any) -> Compiled:
    """Return `call(address, *arguments)`, which calls any compiled void function with this signature."""

    @emits(types.void, types.int64, *signature.args)
    def call(context: Context, builder: Builder, address: Value, *arguments: Value) -> None:
        kind = context.call_conv.get_function_type(types.void, signature.args)
        callee = builder.inttoptr(address, kind.as_pointer())
        context.call_conv.call_function(builder, callee, types.void, signature.args, arguments)

    return call
