"""Translates routines to LLVM IR. `routines.py` says what a routine may contain."""

import ast
import ctypes
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from llvmlite import ir

from ..common.records import Object, Record, is_record, storage
from . import cache
from .intrinsics import F64, I32, I64, Builder, Value

_I1, _I8 = ir.IntType(1), ir.IntType(8)
_FAILED = I64(-(2**63))  # What a routine returns while a Python exception is on its way out.
_ON_INTS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "sdiv",
    ast.Mod: "srem",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor",
    ast.LShift: "shl",
    ast.RShift: "ashr",
}
_ON_FLOATS = {ast.Add: "fadd", ast.Sub: "fsub", ast.Mult: "fmul", ast.Div: "fdiv"}
_COMPARISONS = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Is: "==",
    ast.IsNot: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}


class Typed(NamedTuple):
    """A double if `kind` is float, and else a 64-bit integer: a number, or the address of a `kind`."""

    value: Value
    kind: Any = int


def _register(kind: Any) -> Any:
    return F64 if kind is float else I64


def _stored(kind: Any) -> Any:
    return F64 if kind is float else ir.IntType(8 * ctypes.sizeof(storage(kind)))


def _bare(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


@functools.cache
def _definitions(module: str) -> dict[str, ast.FunctionDef]:
    tree = ast.parse(cache.source_of(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


class Module:
    """A Python entry point and all the routines that it reaches.

    `symbols` name the module-level objects whose addresses the code needs, as "module:name".
    """

    def __init__(self, entry: Callable[..., Any], name: str) -> None:
        self.ir, self.symbols = ir.Module(), set[str]()
        self.may_fail: dict[Callable[..., Any], bool] = {}
        self._functions: dict[Callable[..., Any], Any] = {}
        wrapper = ir.Function(self.ir, ir.FunctionType(I64, [I64] * 3), name)  # METH_FASTCALL
        _Function(self, wrapper, entry.__module__, I64(0)).wrap(entry)

    def function(self, routine: Callable[..., Any]) -> Any:
        if routine not in self._functions:
            *parameters, result = inspect.get_annotations(routine).values()
            kind = ir.FunctionType(_register(result), [_register(kind) for kind in parameters])
            function = ir.Function(self.ir, kind, f"{routine.__module__}.{routine.__name__}")
            function.linkage, self._functions[routine] = "internal", function
            function.attributes.add("alwaysinline" if hasattr(routine, "inlined") else "noinline")
            self.may_fail[routine] = True  # For any call of itself.
            self.may_fail[routine] = _Function(self, function, routine.__module__, _FAILED).define(routine)
        return self._functions[routine]

    def symbol(self, name: str) -> Value:
        self.symbols.add(name)
        return (self.ir.globals.get(name) or ir.GlobalVariable(self.ir, _I8, name)).ptrtoint(I64)

    def text(self, content: str) -> Value:
        if f"text {content}" not in self.ir.globals:
            data = bytearray(content.encode() + b"\0")
            constant = ir.GlobalVariable(self.ir, ir.ArrayType(_I8, len(data)), f"text {content}")
            constant.linkage, constant.initializer = "private", constant.value_type(data)
        return self.ir.globals[f"text {content}"].ptrtoint(I64)


class _Function:
    def __init__(self, module: Module, function: Any, home: str, failure: Value) -> None:
        self.module, self.function, self.home, self.failure = module, function, home, failure
        self.allocations = ir.IRBuilder(function.append_basic_block())
        self.b: Builder = ir.IRBuilder(function.append_basic_block())
        self.allocations.position_before(self.allocations.branch(self.b.block))
        self.variables: dict[str, Typed] = {}
        self.loops: list[tuple[Any, Any]] = []  # where `continue` and `break` go
        self.may_fail = False

    def define(self, routine: Callable[..., Any]) -> bool:
        for (name, kind), value in zip(inspect.get_annotations(routine).items(), self.function.args):  # noqa: B905
            self.assign(ast.Name(name), Typed(value, kind))
        self.run(_definitions(routine.__module__)[routine.__name__].body)
        self.b.ret(self.function.ftype.return_type(0))
        return self.may_fail

    def wrap(self, routine: Callable[..., Any]) -> None:
        *kinds, _ = inspect.get_annotations(routine).values()
        arguments = []
        for index, kind in enumerate(kinds):
            given = self.load(Typed(self.b.add(self.function.args[1], I64(8 * index)), Object))
            unbox = "PyFloat_AsDouble" if kind is float else "PyLong_AsLongLong"
            arguments.append(
                given
                if kind is Object
                else self.python_api(unbox, float if kind is float else int, given.value)
            )
        self.b.ret(self.python_api("PyLong_FromLongLong", Object, self.call(routine, arguments).value).value)

    # Statements

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        b = self.b
        match node:
            case ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, typed in zip(targets, [self.value(value) for value in values], strict=True):
                    self.assign(target, typed)
            case ast.Assign(targets, value):
                typed = self.value(value)
                for target in targets:
                    self.assign(target, typed)
            case ast.AugAssign(target, operator, value):
                self.assign(target, self.value(ast.BinOp(target, operator, value)))
            case ast.If(test, body, otherwise):
                with b.if_else(self.test(test)) as branches:
                    for branch, statements in zip(branches, (body, otherwise), strict=True):
                        with branch:
                            self.run(statements)
            case ast.While(test, body, []):
                with self.loop(lambda: self.test(test)):
                    self.run(body)
            case ast.For(target, ast.Call(ast.Name("range"), [*starts, end]), body, []) if len(starts) < 2:
                counter, stop = self.allocations.alloca(I64), self.value(end).value
                b.store(self.value(starts[0]).value if starts else I64(0), counter)
                with self.loop(lambda: b.icmp_signed("<", b.load(counter), stop)):
                    self.assign(target, Typed(b.load(counter)))
                    b.store(b.add(b.load(counter), I64(1)), counter)
                    self.run(body)
            case ast.Continue() | ast.Break():
                b.branch(self.loops[-1][isinstance(node, ast.Break)])
                b.position_at_end(b.append_basic_block())
            case ast.Return(value):
                b.ret(self.value(value).value if value else I64(0))
                b.position_at_end(b.append_basic_block())
            case _:
                raise SyntaxError(f"a routine cannot contain {ast.unparse(node)}")

    @contextmanager
    def loop(self, test: Callable[[], Value]) -> Iterator[None]:
        b = self.b
        head, body, after = (b.append_basic_block() for _ in range(3))
        b.branch(head)
        b.position_at_end(head)
        b.cbranch(test(), body, after)
        b.position_at_end(body)
        self.loops.append((head, after))
        yield
        b.branch(self.loops.pop()[0])
        b.position_at_end(after)

    def assign(self, target: ast.expr, typed: Typed) -> None:
        if isinstance(target, ast.Name):
            if target.id not in self.variables:
                self.variables[target.id] = Typed(self.allocations.alloca(typed.value.type), typed.kind)
            variable = self.variables[target.id]
            self.b.store(self.convert(typed, _register(variable.kind)), variable.value)
        else:
            address, kind = self.place(target)
            self.b.store(
                self.convert(typed, _stored(kind)), self.b.inttoptr(address, _stored(kind).as_pointer())
            )

    def fail_if(self, condition: Value) -> None:
        self.may_fail = True
        with self.b.if_then(condition, likely=False):
            self.b.ret(self.failure)

    # Expressions

    def test(self, node: ast.expr) -> Value:
        b = self.b
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return b.not_(self.test(operand))
            case ast.BoolOp(operator, [first, *rest]):
                more, settled = (
                    ast.BoolOp(operator, rest) if rest[1:] else rest[0],
                    isinstance(operator, ast.Or),
                )
                choices = (lambda: Typed(_I1(settled))), (lambda: Typed(self.test(more)))
                return self.choose(self.test(first), *choices[:: 1 if settled else -1]).value
            case ast.Compare(left, operators, comparators):
                values, verdict = [self.value(operand) for operand in (left, *comparators)], _I1(1)
                for comparison, one, other in zip(operators, values, values[1:], strict=False):
                    verdict = b.and_(verdict, self.compare(_COMPARISONS[type(comparison)], one, other))
                return verdict
        return self.compare("!=", self.value(node), Typed(I64(0)))

    def compare(self, symbol: str, one: Typed, other: Typed) -> Value:
        if float not in (one.kind, other.kind):
            return self.b.icmp_signed(symbol, one.value, other.value)
        compare = self.b.fcmp_unordered if symbol == "!=" else self.b.fcmp_ordered
        return compare(symbol, self.convert(one, F64), self.convert(other, F64))

    def choose(self, condition: Value, *choices: Callable[[], Typed]) -> Typed:
        arrivals = []
        with self.b.if_else(condition) as branches:
            for branch, choice in zip(branches, choices, strict=True):
                with branch:
                    arrivals.append((choice(), self.b.block))
        chosen = self.b.phi(arrivals[0][0].value.type)
        for typed, block in arrivals:
            chosen.add_incoming(typed.value, block)
        return Typed(chosen, arrivals[0][0].kind)

    def value(self, node: ast.expr) -> Typed:
        b = self.b
        match node:
            case ast.Name(name) if name in self.variables:
                return Typed(b.load(self.variables[name].value), self.variables[name].kind)
            case ast.Name(name):
                home = self.home if name in vars(sys.modules[self.home]) else "builtins"
                return self.constant(self.resolve(node), f"{home}:{name}")
            case ast.Constant(str(content)):
                return Typed(self.module.text(content))
            case ast.Constant(literal):
                return self.constant(literal, f"builtins:{literal!r}")
            case ast.Attribute() | ast.Subscript():
                return self.load(self.place(node))
            case ast.BoolOp() | ast.Compare() | ast.UnaryOp(ast.Not()):
                return Typed(b.zext(self.test(node), I64))
            case ast.UnaryOp(ast.USub(), operand):
                return self.value(ast.BinOp(ast.Constant(0), ast.Sub(), operand))
            case ast.BinOp(left, operator, right):
                one, other = self.value(left), self.value(right)
                if float not in (one.kind, other.kind):
                    return Typed(getattr(b, _ON_INTS[type(operator)])(one.value, other.value))
                operands = self.convert(one, F64), self.convert(other, F64)
                return Typed(getattr(b, _ON_FLOATS[type(operator)])(*operands), float)
            case ast.IfExp(test, body, otherwise):
                return self.choose(self.test(test), lambda: self.value(body), lambda: self.value(otherwise))
            case ast.Call(ast.Attribute(owner, method), arguments, []):
                return self.call_python(self.value(owner), method, [*map(self.value, arguments)])
            case ast.Call(function, arguments, []):
                return self.call_named(function, arguments)
        raise SyntaxError(f"a routine cannot contain {ast.unparse(node)}")

    def resolve(self, node: ast.expr) -> Any:
        """A module-level name, or a type."""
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
        """The address of a field or an element, and its annotation."""
        if isinstance(node, ast.Attribute):
            address, owner = self.value(node.value)
            kind, offset = inspect.get_annotations(owner)[node.attr], I64(getattr(owner, node.attr).offset)
        else:
            assert isinstance(node, ast.Subscript)
            address, pointer = self.value(node.value)
            (kind,) = get_args(pointer)
            offset = self.b.mul(self.value(node.slice).value, I64(ctypes.sizeof(storage(kind))))
        return Typed(self.b.add(address, offset), kind)

    def load(self, place: Typed) -> Typed:
        address, kind = place
        if is_record(kind) or issubclass(storage(kind), ctypes.Array):
            return Typed(address, _bare(kind))
        return self.widen(self.b.load(self.b.inttoptr(address, _stored(kind).as_pointer())), kind)

    def widen(self, value: Value, kind: Any) -> Typed:
        if kind is not float:
            value = (self.b.sext if value.type == I32 else self.b.zext)(value, I64)
        return Typed(value, _bare(kind))

    def convert(self, typed: Typed, target: Any) -> Value:
        if (typed.kind is float) == (target == F64):
            return typed.value if target == F64 else self.b.trunc(typed.value, target)
        return self.b.sitofp(typed.value, F64) if target == F64 else self.b.fptosi(typed.value, target)

    # Calls

    def call_named(self, name: ast.expr, nodes: list[ast.expr]) -> Typed:
        function = self.resolve(name)
        if function is typing.cast:
            return Typed(self.value(nodes[1]).value, self.resolve(nodes[0]))
        if function is ctypes.sizeof:
            return Typed(I64(ctypes.sizeof(self.resolve(nodes[0]))))
        if is_record(function):  # On the stack, and not cleared.
            memory = self.allocations.alloca(ir.ArrayType(I64, -(-ctypes.sizeof(function) // 8)))
            return Typed(self.b.ptrtoint(memory, I64), function)
        if getattr(function, "role", None) == "address":
            return Typed(self.module.function(self.resolve(nodes[0])).ptrtoint(I64))
        arguments = [*map(self.value, nodes)]
        if function in (int, float):
            return Typed(self.convert(arguments[0], _register(function)), function)
        if function in (min, max):
            keeps_first = self.compare("<" if function is min else ">", *arguments)
            return Typed(
                self.b.select(keeps_first, arguments[0].value, arguments[1].value), arguments[0].kind
            )
        if hasattr(function, "role"):
            return self.call(function, arguments)
        return self.call_python(self.value(name), "__call__", arguments)

    def call(self, function: Any, arguments: Sequence[Typed]) -> Typed:
        if function.role == "primitive":
            return Typed(function.emit(self.b, *(argument.value for argument in arguments)))
        if function.role == "checked":
            self.fail_if(self.b.icmp_signed("==", arguments[0].value, _FAILED))
            return arguments[0]
        *kinds, result = inspect.get_annotations(function).values()
        pairs = zip(arguments, kinds, strict=True)
        if function.role == "routine":
            values = [self.convert(argument, _register(kind)) for argument, kind in pairs]
            returned = Typed(self.b.call(self.module.function(function), values), result or int)
            failure = _FAILED if self.module.may_fail[function] else None
        else:
            values = [self.convert(argument, _stored(kind)) for argument, kind in pairs]
            returned = self.python_api(function.c_name or function.__name__, result or int, *values)
            failure = None if function.failure is None else I64(function.failure)
        if failure is not None:
            self.fail_if(self.b.icmp_signed("==", returned.value, failure))
        return returned

    def python_api(self, name: str, result: Any, *values: Value, fixed: int | None = None) -> Typed:
        """A function of CPython's, whose arguments from number `fixed` on are variadic."""
        kind = ir.FunctionType(_stored(result), [value.type for value in values[:fixed]], fixed is not None)
        callee = self.b.inttoptr(self.module.symbol(f"C:{name}"), kind.as_pointer())
        return self.widen(self.b.call(callee, values), result)

    def call_python(self, owner: Typed, method: str, arguments: Sequence[Typed]) -> Typed:
        """It returns an int or None. Records and pointers go to it as their addresses."""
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
        return number
