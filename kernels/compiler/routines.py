"""Routines: the bookkeeping of a step, in a strict subset of Python that compiles as C would.

Numba compiles all arithmetic on elements, but at 14 ms a line it would add about 13 s to a first step if it
compiled this code too. Routines need none of its inference, since they handle only 64-bit numbers and
addresses, so `lowering.py` hands them straight to LLVM. A routine may contain:

- annotated arguments, and locals that keep the type of their first value;
- `if`, `while`, `for` over `range`, `and`, `or`, `min`, `max`, `float`, `cast` and `sizeof`;
- the operators of integers but `/` and `**`, and the sum, difference and product of two floats;
- the fields of records and the elements of pointers. `SomeRecord()` allocates one on the stack;
- module-level numbers, records and objects;
- calls of routines, of CPython's C functions, and of Python functions and methods that return an int or
  None. An exception in any of them passes through to the entry point's caller.

All of that means what it does in Python, and anything else is a SyntaxError with the file and line. There are
three exceptions. Integers wrap at 64 bits. An object is false only if it is a null pointer. And arithmetic on
which Python would raise, such as a division by zero, ends the process with the module and line.
"""

import ctypes
import functools
import json
import sys
from collections.abc import Callable
from typing import Any, cast

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils

from ..common.records import Record
from . import cache
from .compiling import compiling, logged
from .intrinsics import I32, I64, Builder, Function, Value

_METH_FASTCALL = 0x80
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("PyMem_RawCalloc", ctypes.pythonapi)
)
_referenced: list[object] = []  # These are kept alive because machine code holds their addresses.


class _MethodDefinition(Record):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _with_role(role: str, **facts: Any) -> Callable[[Function], Function]:
    def mark(function: Function) -> Function:
        vars(function).update(role=role, **facts)
        return function

    return mark


def routine(function: Function) -> Function:
    """Mark a function as a routine, which is compiled from its source with the entry point that calls it."""
    return _with_role("routine")(function)


def inlined(function: Function) -> Function:
    """Mark a routine that is inlined into its callers. This is for the few that run for every array."""
    return _with_role("routine", inlined=True)(function)


def c_function(failure: int | None = None, name: str | None = None) -> Callable[[Function], Function]:
    """Declare the CPython C function that has the decorated function's name, or else `name`.

    `failure` is the value that it returns when it has raised an exception, which the routine then propagates.
    """
    return _with_role("c", failure=failure, c_name=name)


def primitive(emit: Callable[..., Value]) -> Callable[..., int]:
    """Make a function for routines from `emit(builder, *values)`, for what they cannot express."""

    def only_for_routines(*values: Any) -> int:
        raise TypeError(f"only a routine can call {emit.__name__}")

    return _with_role("primitive", emit=emit)(only_for_routines)


@_with_role("address")
def address_of_routine(function: Callable[..., Any]) -> int:
    raise TypeError("only a routine can ask for the address of another")


@primitive
def call_address(b: Builder, address: Value, *values: Value) -> Value:
    """Call the routine or C function at `address`.

    If it returns a type narrower than 64 bits, the upper bits of the result are undefined.
    """
    kind = ir.FunctionType(address.type, [value.type for value in values])
    return b.call(b.inttoptr(address, kind.as_pointer()), values)


@primitive
def call_numba(b: Builder, address: Value, *values: Value) -> Value:
    """Call the Numba-compiled function at `address`, which must neither return a value nor raise.

    Numba's calling convention starts with pointers for the result and the exception, so both get a dummy.
    """
    room = b.ptrtoint(cgutils.alloca_once(b, I64), I64)
    kind = ir.FunctionType(I32, [I64, I64, *(value.type for value in values)])
    return b.zext(b.call(b.inttoptr(address, kind.as_pointer()), [room, room, *values]), I64)


@_with_role("checked")
def checked(result: int) -> int:
    """Return the result of a routine that was called by address, or propagate its exception."""
    raise TypeError("only a routine can check another's result")


def lasting(kind: type[Record]) -> Any:
    """Allocate a record that is never freed, since a worker may read it while the interpreter shuts down."""
    return kind.from_address(_allocate(1, ctypes.sizeof(kind)))


def _address(symbol: str) -> int:
    module, _, name = symbol.partition(":")
    if module == "C":
        return cast(int, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    _referenced.append(value := getattr(sys.modules[module], name))
    return ctypes.addressof(value) if isinstance(value, Record) else id(value)


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=2, jit=True)


def _compile(function: Callable[..., Any], name: str) -> bytes:
    """Compile an entry point. Return a line of JSON that lists the symbols it needs, then its object code."""
    from .lowering import Module

    machine = _machine()
    lowered = Module(ir.Module())
    lowered.add_entry_point(function, name)
    lowered.ir.data_layout = str(machine.target_data)
    lowered.ir.triple = machine.triple
    module = llvm.parse_assembly(str(lowered.ir))
    module.verify()
    # LLVM's standard pipelines take six times as long as these passes, for no gain.
    passes = llvm.create_new_module_pass_manager()
    for step in (
        "sroa",
        "simplify_cfg",
        "always_inliner",
        "instruction_combine",
        "new_gvn",
        "jump_threading",
        "simplify_cfg",
    ):
        getattr(passes, f"add_{step}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return json.dumps(sorted(lowered.symbols)).encode() + b"\n" + bytes(machine.emit_object(module))


def embedded(module: Any, function: Callable[..., Any]) -> Any:
    """Define a routine in one of Numba's modules, and return it. It may use no object and call no Python."""
    from .lowering import Module

    defined = Module(module).function(function)
    for added in module.functions:
        if added.name.startswith(function.__module__):
            added.attributes.add("optnone")  # LLVM would otherwise optimise it again for every caller.
    return defined


@functools.cache
def entry_point(function: Callable[..., int | None]) -> Callable[..., int]:
    """Compile a routine, or load it from the cache, and return a function that Python can call.

    Arguments are positional, and records are passed as their addresses. The routine starts with the GIL held.
    """
    name = f"{function.__module__}.{function.__name__}.entry"
    with compiling():
        key = cache.key("routine", name, llvm.get_process_triple())
        if (payload := cache.load(key)) is None:
            with logged(f"the routine {function.__name__}"):
                cache.save(key, payload := _compile(function, name))
        symbols, _, code = payload.partition(b"\n")
        for symbol in json.loads(symbols):
            llvm.add_symbol(symbol, _address(symbol))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        definition = lasting(_MethodDefinition)
        definition.name = name.encode()
        definition.flags = _METH_FASTCALL
        definition.code = engine.get_function_address(name)
        engine.detach()  # The machine code is never freed either.
    _referenced.append(definition)
    return cast(Callable[..., int], _new_function(ctypes.addressof(definition), None, None))
