"""Translates routines to LLVM IR. `routines.py` says what a routine may contain."""

import ast
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from ..common.records import Object
from . import cache
from .expressions import FAILED, Expressions, kind_of, register_type, stored_type
from .intrinsics import I8, I64, Value
from .operators import Typed, Unsupported


@functools.cache
def _definitions(module: str) -> dict[str, ast.FunctionDef]:
    tree = ast.parse(cache.source_of(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


class _Loop(NamedTuple):
    head: Any  # the block that `continue` goes to
    after: Any  # the block that `break` goes to
    exits: list[set[str] | None]  # the locals that are set at each exit from the loop


def _on_every_path(paths: Sequence[set[str] | None]) -> set[str] | None:
    """Return the locals that are set on every reachable path, or None if no path is reachable."""
    live = [assigned for assigned in paths if assigned is not None]
    return set.intersection(*live) if live else None


class Module:
    """The LLVM module of some routines and all the routines that they reach.

    `symbols` names the module-level objects whose addresses the code needs, as "module:name".
    """

    def __init__(self, module: Any) -> None:
        self.ir = module
        self.symbols = set[str]()
        self.may_fail: dict[Callable[..., Any], bool] = {}
        self._functions: dict[Callable[..., Any], Any] = {}

    def add_entry_point(self, routine: Callable[..., Any], name: str) -> None:
        wrapper = ir.Function(self.ir, ir.FunctionType(I64, [I64] * 3), name)  # METH_FASTCALL
        _Function(self, wrapper, routine, I64(0)).wrap()

    def function(self, routine: Callable[..., Any]) -> Any:
        if routine not in self._functions:
            *parameters, result = inspect.get_annotations(routine).values()
            kind = ir.FunctionType(register_type(result), [register_type(kind) for kind in parameters])
            function = ir.Function(self.ir, kind, f"{routine.__module__}.{routine.__name__}")
            function.linkage = "internal"
            self._functions[routine] = function
            function.attributes.add("alwaysinline" if hasattr(routine, "inlined") else "noinline")
            self.may_fail[routine] = True  # A recursive call has to assume that it can fail.
            self.may_fail[routine] = _Function(self, function, routine, FAILED).define()
        return self._functions[routine]

    def symbol(self, name: str) -> Value:
        self.symbols.add(name)
        return (self.ir.globals.get(name) or ir.GlobalVariable(self.ir, I8, name)).ptrtoint(I64)

    def text(self, content: str) -> Value:
        if f"text {content}" not in self.ir.globals:
            data = bytearray(content.encode() + b"\0")
            constant = ir.GlobalVariable(self.ir, ir.ArrayType(I8, len(data)), f"text {content}")
            constant.initializer = constant.value_type(data)
            constant.linkage = "private"
        return self.ir.globals[f"text {content}"].ptrtoint(I64)


class _Function(Expressions):
    """Emits one routine's statements."""

    def __init__(self, module: Module, function: Any, routine: Callable[..., Any], failure: Value) -> None:
        super().__init__(module, function, routine, failure)
        self.loops: list[_Loop] = []

    def define(self) -> bool:
        """Emit the routine's body, and return whether it can raise."""
        *parameters, (_, result) = inspect.get_annotations(self.routine).items()
        try:
            for (name, kind), value in zip(parameters, self.function.args, strict=True):
                self.assign(ast.Name(name), Typed(value, kind_of(kind)))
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
        *kinds, _ = inspect.get_annotations(self.routine).values()
        arguments = []
        self.abort_if(
            self.b.icmp_signed("!=", self.function.args[2], I64(len(kinds))), "wrong argument count"
        )
        for index, kind in enumerate(map(kind_of, kinds)):
            given = self.load(Typed(self.b.add(self.function.args[1], I64(8 * index)), Object))
            if kind is float:
                given = self.python_api("PyFloat_AsDouble", float, given.value)
            elif kind is not Object:
                given = self.python_api("PyLong_AsLongLong", int, given.value)
            arguments.append(given)
        result = self.operators.convert(self.call(self.routine, arguments), I64)
        self.b.ret(self.python_api("PyLong_FromLongLong", Object, result).value)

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
                before = self.assigned
                ends = []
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
        self.b.store(self.operators.convert(typed, register_type(variable.kind)), variable.value)
        if self.assigned is not None:
            self.assigned = self.assigned | {target.id}

    def store(self, place: Typed, typed: Typed) -> None:
        stored = stored_type(place.kind)
        self.b.store(self.operators.convert(typed, stored), self.b.inttoptr(place.value, stored.as_pointer()))
