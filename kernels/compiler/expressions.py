"""Translates a routine's expressions and calls to LLVM IR."""

import ast
import ctypes
import inspect
import sys
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Protocol, get_args, get_origin

from llvmlite import ir

from ..common.records import Object, Pointer, Record, is_record, storage
from .intrinsics import F64, I32, I64, Builder, Value
from .operators import Operators, Typed, Unsupported

_I1 = ir.IntType(1)
FAILED = I64(-(2**63))  # A routine returns this when a Python exception has been set.


def register_type(kind: Any) -> Any:
    return F64 if kind is float else I64


def stored_type(kind: Any) -> Any:
    return F64 if kind is float else ir.IntType(8 * ctypes.sizeof(storage(kind)))


def kind_of(kind: Any) -> Any:
    """Return the kind of value that an annotation stands for. A Protocol is a Python object."""
    kind = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    return Object if Protocol in getattr(kind, "__bases__", ()) else kind


class Expressions:
    """Emits the IR of one routine's expressions. `lowering._Function` adds its statements."""

    def __init__(self, module: Any, function: Any, routine: Callable[..., Any], failure: Value) -> None:
        """Start emitting `routine` into the LLVM `function`, which belongs to the `lowering.Module` `module`.

        The function returns `failure` when a Python exception has been set.
        """
        self.module = module
        self.function = function
        self.routine = routine
        self.failure = failure
        self.home = routine.__module__
        self.line = routine.__code__.co_firstlineno
        self.allocations = ir.IRBuilder(function.append_basic_block())
        self.b: Builder = ir.IRBuilder(function.append_basic_block())
        self.allocations.position_before(self.allocations.branch(self.b.block))
        self.operators = Operators(self.b, self.abort_if)
        self.variables: dict[str, Typed] = {}
        # This holds the locals that are set on every path to this point, or None in unreachable code.
        self.assigned: set[str] | None = set()
        self.may_fail = False

    def fail_if(self, condition: Value) -> None:
        """Emit an early return if `condition` holds, to propagate the exception that a call has set."""
        self.may_fail = True
        with self.b.if_then(condition, likely=False):
            self.b.ret(self.failure)

    def abort_if(self, condition: Value, message: str) -> None:
        """Emit a fatal error with the module and line. A routine may lack the GIL, so it cannot raise."""
        with self.b.if_then(condition, likely=False):
            self.python_api(
                "Py_FatalError", int, self.module.text(f"{self.home}, line {self.line}: {message}")
            )
            self.b.unreachable()

    def test(self, node: ast.expr) -> Value:
        """Return the truth of an expression, as one bit."""
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return self.b.not_(self.test(operand))
            case ast.BoolOp(operator, [first, *rest]):
                more = ast.BoolOp(operator, rest) if rest[1:] else rest[0]
                is_or = isinstance(operator, ast.Or)
                choices = (lambda: Typed(_I1(is_or))), (lambda: Typed(self.test(more)))
                return self.choose(self.test(first), *choices[:: 1 if is_or else -1]).value
            case ast.Compare(left, operators, comparators):
                return self.compare(self.value(left), operators, comparators)
        return self.operators.is_true(self.value(node))

    def compare(self, left: Typed, operators: list[ast.cmpop], comparators: list[ast.expr]) -> Value:
        """Emit a chain of comparisons such as `a < b <= c`, which stops at the first that fails."""
        holds = self.operators.compare(operators[0], left, right := self.value(comparators[0]))
        if len(operators) == 1:
            return holds
        return self.choose(
            holds, lambda: Typed(self.compare(right, operators[1:], comparators[1:])), lambda: Typed(_I1(0))
        ).value

    def choose(self, condition: Value, *choices: Callable[[], Typed]) -> Typed:
        """Emit a branch that evaluates the first choice if `condition` holds, and otherwise the second."""
        arrivals = []
        with self.b.if_else(condition) as branches:
            for branch, choice in zip(branches, choices, strict=True):
                with branch:
                    arrivals.append((choice(), self.b.block))
        if len({typed.kind is float for typed, _ in arrivals}) > 1:
            raise Unsupported("a choice between a float and an integer")
        chosen = self.b.phi(arrivals[0][0].value.type)
        for typed, block in arrivals:
            chosen.add_incoming(typed.value, block)
        return Typed(chosen, arrivals[0][0].kind)

    def integer(self, node: ast.expr) -> Value:
        return self.operators.convert(self.value(node), I64)

    def value(self, node: ast.expr) -> Typed:
        b = self.b
        match node:
            case ast.Name(name) if name in self.routine.__code__.co_varnames:
                if name not in (self.variables if self.assigned is None else self.assigned):
                    raise Unsupported(f"a read of {name}, which may not have been set")
                return Typed(b.load(self.variables[name].value), self.variables[name].kind)
            case ast.Name(name):
                home = self.home if name in vars(sys.modules[self.home]) else "builtins"
                return self.constant(self.resolve(node), f"{home}:{name}")
            case ast.Constant(int() | float() | None as literal):
                return self.constant(literal, f"builtins:{literal!r}")
            case ast.Attribute() | ast.Subscript():
                return self.load(self.place(node))
            case ast.BoolOp(operator, [head, *rest]):
                first = self.value(head)
                more = ast.BoolOp(operator, rest) if rest[1:] else rest[0]
                choices = (lambda: first), (lambda: self.value(more))
                order = 1 if isinstance(operator, ast.Or) else -1
                return self.choose(self.operators.is_true(first), *choices[::order])
            case ast.Compare() | ast.UnaryOp(ast.Not()):
                return Typed(b.zext(self.test(node), I64))
            case ast.UnaryOp(ast.USub(), operand):
                return Typed(b.neg(self.integer(operand)))
            case ast.BinOp(left, operator, right):
                return self.operators.binary(operator, self.value(left), self.value(right))
            case ast.IfExp(test, body, otherwise):
                return self.choose(self.test(test), lambda: self.value(body), lambda: self.value(otherwise))
            case ast.Call(ast.Attribute(owner, method), arguments, []):
                return self.call_python(self.value(owner), method, [*map(self.value, arguments)])
            case ast.Call(function, arguments, []):
                return self.call_named(function, arguments)
        raise Unsupported(ast.unparse(node))

    def resolve(self, node: ast.expr) -> Any:
        """Evaluate a module-level name or a type at compile time."""
        scope = vars(sys.modules[self.home])
        return (
            scope[node.id]
            if isinstance(node, ast.Name) and node.id in scope
            else eval(ast.unparse(node), scope)
        )

    def constant(self, value: Any, symbol: str) -> Typed:
        if isinstance(value, int):
            return Typed(I64((value + 2**63) % 2**64 - 2**63))
        if isinstance(value, float):
            return Typed(F64(value), float)
        return Typed(self.module.symbol(symbol), type(value) if isinstance(value, Record) else Object)

    def place(self, node: ast.expr) -> Typed:
        """Return the address of a field or an element, with its annotation."""
        if not isinstance(node, ast.Attribute | ast.Subscript):
            raise Unsupported(f"an assignment to {ast.unparse(node)}")
        address, owner = self.value(node.value)
        if isinstance(node, ast.Attribute) and is_record(owner) and hasattr(owner, node.attr):
            kind = inspect.get_annotations(owner)[node.attr]
            offset = I64(getattr(owner, node.attr).offset)
        elif isinstance(node, ast.Subscript) and get_origin(owner) is Pointer:
            if isinstance(node.slice, ast.UnaryOp):
                raise Unsupported(f"{ast.unparse(node)}: a pointer has no end to count from")
            (kind,) = get_args(owner)
            offset = self.b.mul(self.integer(node.slice), I64(ctypes.sizeof(storage(kind))))
        else:
            raise Unsupported(f"{ast.unparse(node)}, which is no field of a record or element of a pointer")
        return Typed(self.b.add(address, offset), kind)

    def load(self, place: Typed) -> Typed:
        address, kind = place
        if is_record(kind) or issubclass(storage(kind), ctypes.Array):
            return Typed(address, kind_of(kind))
        return self.widen(self.b.load(self.b.inttoptr(address, stored_type(kind).as_pointer())), kind)

    def widen(self, value: Value, kind: Any) -> Typed:
        if kind is not float:
            value = (self.b.sext if value.type == I32 else self.b.zext)(value, I64)
        return Typed(value, kind_of(kind))

    def call_named(self, name: ast.expr, nodes: list[ast.expr]) -> Typed:
        function = self.resolve(name)
        if function is typing.cast:
            return Typed(self.integer(nodes[1]), kind_of(self.resolve(nodes[0])))
        if function is ctypes.sizeof:
            return Typed(I64(ctypes.sizeof(self.resolve(nodes[0]))))
        if is_record(function):  # The record is allocated on the stack, and is not zeroed.
            memory = self.allocations.alloca(ir.ArrayType(I64, -(-ctypes.sizeof(function) // 8)))
            return Typed(self.b.ptrtoint(memory, I64), function)
        if getattr(function, "role", None) == "address":
            return Typed(self.module.function(self.resolve(nodes[0])).ptrtoint(I64))
        arguments = [*map(self.value, nodes)]
        if function is float and len(arguments) == 1:
            return Typed(self.operators.convert(arguments[0], F64), float)
        if function in (min, max) and len(arguments) == 2:
            first, second = arguments
            takes_second = self.operators.compare(ast.Lt() if function is min else ast.Gt(), second, first)
            return self.choose(takes_second, lambda: second, lambda: first)
        if function.__module__ == "builtins":
            raise Unsupported(f"this call of {function.__name__}")
        if hasattr(function, "role"):
            return self.call(function, arguments)
        return self.call_python(self.value(name), "__call__", arguments)

    def call(self, function: Any, arguments: Sequence[Typed]) -> Typed:
        if function.role == "primitive":
            return Typed(function.emit(self.b, *(argument.value for argument in arguments)))
        if function.role == "checked":
            self.fail_if(self.b.icmp_signed("==", arguments[0].value, FAILED))
            return arguments[0]
        *kinds, result = inspect.get_annotations(function).values()
        if len(arguments) != len(kinds):
            raise Unsupported(f"a call of {function.__name__} with other than its {len(kinds)} arguments")
        pairs = zip(arguments, kinds, strict=True)
        if function.role == "routine":
            values = [self.operators.convert(argument, register_type(kind)) for argument, kind in pairs]
            returned = Typed(self.b.call(self.module.function(function), values), kind_of(result or int))
            failure = FAILED if self.module.may_fail[function] else None
        else:
            values = [self.operators.convert(argument, stored_type(kind)) for argument, kind in pairs]
            returned = self.python_api(function.c_name or function.__name__, result or int, *values)
            failure = None if function.failure is None else I64(function.failure)
        if failure is not None:
            self.fail_if(self.b.icmp_signed("==", returned.value, failure))
        return returned

    def python_api(self, name: str, result: Any, *values: Value, fixed: int | None = None) -> Typed:
        """Emit a call of a CPython C function. Its arguments from index `fixed` on are variadic."""
        kind = ir.FunctionType(
            stored_type(result), [value.type for value in values[:fixed]], fixed is not None
        )
        callee = self.b.inttoptr(self.module.symbol(f"C:{name}"), kind.as_pointer())
        return self.widen(self.b.call(callee, values), result)

    def call_python(self, owner: Typed, method: str, arguments: Sequence[Typed]) -> Typed:
        """Emit a call of a Python method that returns an int, or None (read as 0).

        Records and pointers are passed to it as their addresses.
        """
        codes = "".join({Object: "O", float: "d"}.get(argument.kind, "L") for argument in arguments)
        names = self.module.text(method), self.module.text(f"({codes})")
        values = [argument.value for argument in arguments]
        result = self.python_api("PyObject_CallMethod", Object, owner.value, *names, *values, fixed=3).value
        self.fail_if(self.b.icmp_signed("==", result, I64(0)))
        is_none = self.b.icmp_signed("==", result, self.module.symbol("builtins:None"))
        number = self.choose(
            is_none, lambda: Typed(I64(0)), lambda: self.python_api("PyLong_AsLongLong", int, result)
        )
        self.python_api("Py_DecRef", int, result)
        with self.b.if_then(self.b.icmp_signed("==", number.value, I64(-1)), likely=False):
            # PyLong_AsLongLong also returns -1, with an exception set, if the result was not an int.
            self.fail_if(self.operators.is_true(self.python_api("PyErr_Occurred", Object)))
        return number
