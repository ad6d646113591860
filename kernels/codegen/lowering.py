"""Translates routines to LLVM IR. `routines.py` says what a routine may contain."""

import ast
import ctypes
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, Protocol, get_args, get_origin

from llvmlite import ir

from ..common.records import Object, Pointer, Record, is_record, storage
from . import cache
from .intrinsics import F64, I32, I64, Builder, Value
from .operators import Operators, Typed, Unsupported

_I1, _I8 = ir.IntType(1), ir.IntType(8)
_FAILED = I64(-(2**63))  # What a routine returns while a Python exception is on its way out.


def _register(kind: Any) -> Any:
    return F64 if kind is float else I64


def _stored(kind: Any) -> Any:
    return F64 if kind is float else ir.IntType(8 * ctypes.sizeof(storage(kind)))


def _bare(kind: Any) -> Any:
    """Return the kind of value that an annotation stands for. A Protocol is a Python object."""
    kind = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    return Object if Protocol in getattr(kind, "__bases__", ()) else kind


@functools.cache
def _definitions(module: str) -> dict[str, ast.FunctionDef]:
    tree = ast.parse(cache.source_of(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


class _Loop(NamedTuple):
    head: Any  # the block that `continue` goes to
    after: Any  # the block that `break` goes to
    exits: list[set[str] | None]  # the locals that are set, on each way out


def _on_every_path(paths: Sequence[set[str] | None]) -> set[str] | None:
    live = [assigned for assigned in paths if assigned is not None]
    return set.intersection(*live) if live else None


class Module:
    """A Python entry point and all the routines that it reaches.

    `symbols` name the module-level objects whose addresses the code needs, as "module:name".
    """

    def __init__(self, entry: Callable[..., Any], name: str) -> None:
        self.ir, self.symbols = ir.Module(), set[str]()
        self.may_fail: dict[Callable[..., Any], bool] = {}
        self._functions: dict[Callable[..., Any], Any] = {}
        wrapper = ir.Function(self.ir, ir.FunctionType(I64, [I64] * 3), name)  # METH_FASTCALL
        _Function(self, wrapper, entry, I64(0)).wrap()

    def function(self, routine: Callable[..., Any]) -> Any:
        if routine not in self._functions:
            *parameters, result = inspect.get_annotations(routine).values()
            kind = ir.FunctionType(_register(result), [_register(kind) for kind in parameters])
            function = ir.Function(self.ir, kind, f"{routine.__module__}.{routine.__name__}")
            function.linkage, self._functions[routine] = "internal", function
            function.attributes.add("alwaysinline" if hasattr(routine, "inlined") else "noinline")
            self.may_fail[routine] = True  # For any call of itself.
            self.may_fail[routine] = _Function(self, function, routine, _FAILED).define()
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
    def __init__(self, module: Module, function: Any, routine: Callable[..., Any], failure: Value) -> None:
        self.module, self.function, self.routine, self.failure = module, function, routine, failure
        self.home, self.line = routine.__module__, routine.__code__.co_firstlineno
        self.allocations = ir.IRBuilder(function.append_basic_block())
        self.b: Builder = ir.IRBuilder(function.append_basic_block())
        self.allocations.position_before(self.allocations.branch(self.b.block))
        self.operators = Operators(self.b, self.abort_if)
        self.variables: dict[str, Typed] = {}
        # The locals that every path to here has set, or None if no path leads here.
        self.assigned: set[str] | None = set()
        self.loops: list[_Loop] = []
        self.may_fail = False

    def define(self) -> bool:
        """Emit the routine's body, and return whether it can raise."""
        *parameters, (_, result) = inspect.get_annotations(self.routine).items()
        try:
            for (name, kind), value in zip(parameters, self.function.args, strict=True):
                self.assign(ast.Name(name), Typed(value, _bare(kind)))
            self.run(_definitions(self.home)[self.routine.__name__].body)
            if self.assigned is not None and result is not None:
                raise Unsupported("a path that ends without returning a value")
            if self.may_fail and result is float:
                raise Unsupported("a call that can raise, if it returns a float")
        except Unsupported as error:
            where = (self.routine.__code__.co_filename, self.line, None, None)
            raise SyntaxError(f"the routine {self.routine.__name__} cannot contain {error}", where) from None
        self.b.ret(self.function.ftype.return_type(0))
        return self.may_fail

    def wrap(self) -> None:
        """Emit the function that Python calls, which unboxes the arguments and boxes the result."""
        (*kinds, _), arguments = inspect.get_annotations(self.routine).values(), []
        self.abort_if(
            self.b.icmp_signed("!=", self.function.args[2], I64(len(kinds))), "wrong argument count"
        )
        for index, kind in enumerate(map(_bare, kinds)):
            given = self.load(Typed(self.b.add(self.function.args[1], I64(8 * index)), Object))
            if kind is float:
                given = self.python_api("PyFloat_AsDouble", float, given.value)
            elif kind is not Object:
                given = self.python_api("PyLong_AsLongLong", int, given.value)
            arguments.append(given)
        result = self.operators.convert(self.call(self.routine, arguments), I64)
        self.b.ret(self.python_api("PyLong_FromLongLong", Object, result).value)

    # Statements

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.line = statement.lineno
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        b = self.b
        match node:
            case ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                for target, typed in zip(targets, [self.value(value) for value in values], strict=True):
                    self.assign(target, typed)
            case ast.Assign(targets, value):
                typed = self.value(value)
                for target in targets:
                    self.assign(target, typed)
            case ast.AugAssign(ast.Name() as target, operator, value):
                self.assign(target, self.value(ast.BinOp(target, operator, value)))
            case ast.AugAssign(target, operator, value):
                place = self.place(target)
                self.store(place, self.operators.binary(operator, self.load(place), self.value(value)))
            case ast.If(test, body, otherwise):
                before, ends = self.assigned, []
                with b.if_else(self.test(test)) as branches:
                    for branch, statements in zip(branches, (body, otherwise), strict=True):
                        with branch:
                            self.assigned = before
                            self.run(statements)
                            ends.append(self.assigned)
                self.assigned = _on_every_path(ends)
            case ast.While(test, body, []):
                is_endless = isinstance(test, ast.Constant) and test.value is True
                with self.loop(lambda: self.test(test), is_endless):
                    self.run(body)
            case ast.For(target, ast.Call(ast.Name("range"), [*starts, end]), body, []) if len(starts) < 2:
                counter = self.allocations.alloca(I64)
                b.store(self.integer(starts[0]) if starts else I64(0), counter)
                stop = self.integer(end)
                with self.loop(lambda: b.icmp_signed("<", b.load(counter), stop), is_endless=False):
                    self.assign(target, Typed(b.load(counter)))
                    b.store(b.add(b.load(counter), I64(1)), counter)
                    self.run(body)
            case ast.Continue():
                b.branch(self.loops[-1].head)
                self.start_dead_code()
            case ast.Break():
                self.loops[-1].exits.append(self.assigned)
                b.branch(self.loops[-1].after)
                self.start_dead_code()
            case ast.Return(value):
                result = self.value(value) if value else Typed(I64(0))
                b.ret(self.operators.convert(result, self.function.ftype.return_type))
                self.start_dead_code()
            case _:
                raise Unsupported(ast.unparse(node).partition("\n")[0])

    def start_dead_code(self) -> None:
        self.b.position_at_end(self.b.append_basic_block())
        self.assigned = None

    @contextmanager
    def loop(self, test: Callable[[], Value], is_endless: bool) -> Iterator[None]:
        b = self.b
        head, body, after = (b.append_basic_block() for _ in range(3))
        b.branch(head)
        b.position_at_end(head)
        b.cbranch(test(), body, after)
        b.position_at_end(body)
        self.loops.append(_Loop(head, after, [] if is_endless else [self.assigned]))
        yield
        b.branch(head)
        b.position_at_end(after)
        self.assigned = _on_every_path(self.loops.pop().exits)

    def assign(self, target: ast.expr, typed: Typed) -> None:
        if not isinstance(target, ast.Name):
            return self.store(self.place(target), typed)
        if target.id not in self.variables:
            self.variables[target.id] = Typed(self.allocations.alloca(typed.value.type), typed.kind)
        variable = self.variables[target.id]
        self.b.store(self.operators.convert(typed, _register(variable.kind)), variable.value)
        if self.assigned is not None:
            self.assigned = self.assigned | {target.id}

    def store(self, place: Typed, typed: Typed) -> None:
        stored = _stored(place.kind)
        self.b.store(self.operators.convert(typed, stored), self.b.inttoptr(place.value, stored.as_pointer()))

    def fail_if(self, condition: Value) -> None:
        """Pass on the exception that a call has set."""
        self.may_fail = True
        with self.b.if_then(condition, likely=False):
            self.b.ret(self.failure)

    def abort_if(self, condition: Value, message: str) -> None:
        """End the process, with the file and line. A routine may lack the GIL, so it cannot raise."""
        with self.b.if_then(condition, likely=False):
            self.python_api(
                "Py_FatalError", int, self.module.text(f"{self.home}, line {self.line}: {message}")
            )
            self.b.unreachable()

    # Expressions

    def test(self, node: ast.expr) -> Value:
        """Return the truth of an expression, as one bit."""
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return self.b.not_(self.test(operand))
            case ast.BoolOp(operator, [first, *rest]):
                more, is_or = (
                    ast.BoolOp(operator, rest) if rest[1:] else rest[0],
                    isinstance(operator, ast.Or),
                )
                choices = (lambda: Typed(_I1(is_or))), (lambda: Typed(self.test(more)))
                return self.choose(self.test(first), *choices[:: 1 if is_or else -1]).value
            case ast.Compare(left, operators, comparators):
                return self.compare(self.value(left), operators, comparators)
        return self.operators.is_true(self.value(node))

    def compare(self, left: Typed, operators: list[ast.cmpop], comparators: list[ast.expr]) -> Value:
        """A chain of comparisons stops at the first that fails."""
        holds = self.operators.compare(operators[0], left, right := self.value(comparators[0]))
        if len(operators) == 1:
            return holds
        return self.choose(
            holds, lambda: Typed(self.compare(right, operators[1:], comparators[1:])), lambda: Typed(_I1(0))
        ).value

    def choose(self, condition: Value, *choices: Callable[[], Typed]) -> Typed:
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
                first, more = self.value(head), ast.BoolOp(operator, rest) if rest[1:] else rest[0]
                choices = (lambda: first), (lambda: self.value(more))
                order = 1 if isinstance(operator, ast.Or) else -1
                return self.choose(self.operators.is_true(first), *choices[::order])
            case ast.Compare() | ast.UnaryOp(ast.Not()):
                return Typed(b.zext(self.test(node), I64))
            case ast.UnaryOp(ast.USub(), operand):
                return self.operators.negate(self.value(operand))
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
        """Return the address of a field or an element, with its annotation."""
        if not isinstance(node, ast.Attribute | ast.Subscript):
            raise Unsupported(f"an assignment to {ast.unparse(node)}")
        address, owner = self.value(node.value)
        if isinstance(node, ast.Attribute) and is_record(owner) and hasattr(owner, node.attr):
            kind, offset = inspect.get_annotations(owner)[node.attr], I64(getattr(owner, node.attr).offset)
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
            return Typed(address, _bare(kind))
        return self.widen(self.b.load(self.b.inttoptr(address, _stored(kind).as_pointer())), kind)

    def widen(self, value: Value, kind: Any) -> Typed:
        if kind is not float:
            value = (self.b.sext if value.type == I32 else self.b.zext)(value, I64)
        return Typed(value, _bare(kind))

    # Calls

    def call_named(self, name: ast.expr, nodes: list[ast.expr]) -> Typed:
        function = self.resolve(name)
        if function is typing.cast:
            return Typed(self.integer(nodes[1]), _bare(self.resolve(nodes[0])))
        if function is ctypes.sizeof:
            return Typed(I64(ctypes.sizeof(self.resolve(nodes[0]))))
        if is_record(function):  # On the stack, and not cleared.
            memory = self.allocations.alloca(ir.ArrayType(I64, -(-ctypes.sizeof(function) // 8)))
            return Typed(self.b.ptrtoint(memory, I64), function)
        if getattr(function, "role", None) == "address":
            return Typed(self.module.function(self.resolve(nodes[0])).ptrtoint(I64))
        arguments = [*map(self.value, nodes)]
        if function is int and len(arguments) == 1:
            return self.operators.to_int(*arguments)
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
            self.fail_if(self.b.icmp_signed("==", arguments[0].value, _FAILED))
            return arguments[0]
        *kinds, result = inspect.get_annotations(function).values()
        if len(arguments) != len(kinds):
            raise Unsupported(f"a call of {function.__name__} with other than its {len(kinds)} arguments")
        pairs = zip(arguments, kinds, strict=True)
        if function.role == "routine":
            values = [self.operators.convert(argument, _register(kind)) for argument, kind in pairs]
            returned = Typed(self.b.call(self.module.function(function), values), _bare(result or int))
            failure = _FAILED if self.module.may_fail[function] else None
        else:
            values = [self.operators.convert(argument, _stored(kind)) for argument, kind in pairs]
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
        with self.b.if_then(self.b.icmp_signed("==", number.value, I64(-1)), likely=False):
            self.fail_if(self.operators.is_true(self.python_api("PyErr_Occurred", Object)))  # It was no int.
        return number
