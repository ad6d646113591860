"""The values of routines, and Python's operators on them, as LLVM IR."""

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from ..common.records import Object, is_record
from .intrinsics import F64, I64, Builder, Value

_ON_INTS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor",
}
_ON_FLOATS = {ast.Add: "fadd", ast.Sub: "fsub", ast.Mult: "fmul"}
_BY_VALUE = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_BY_IDENTITY = {ast.Is: "==", ast.IsNot: "!="}


class Unsupported(Exception):
    """Raised for code that a routine cannot run as Python would. The compiler adds the file and the line."""


class Typed(NamedTuple):
    """An LLVM value and its Python type, `kind`.

    The value is a double if `kind` is float. Otherwise it is a 64-bit integer, which holds a number or the
    address of a `kind`.
    """

    value: Value
    kind: Any = int


class Operators:
    def __init__(self, builder: Builder, abort_if: Callable[[Value, str], None]) -> None:
        """`abort_if(condition, message)` emits the check for an operand on which Python would raise."""
        self._b = builder
        self._abort_if = abort_if

    def convert(self, typed: Typed, target: Any) -> Value:
        """Return the value as the LLVM type `target`. As in ctypes, a narrower integer wraps."""
        if typed.kind is float and target != F64:
            raise Unsupported("a float where an integer is expected; a local keeps its first value's type")
        if typed.kind is float:
            return typed.value
        return self._b.sitofp(typed.value, F64) if target == F64 else self._b.trunc(typed.value, target)

    def is_true(self, typed: Typed) -> Value:
        if typed.kind is float:
            return self._b.fcmp_unordered("!=", typed.value, F64(0))
        return self._b.icmp_signed("!=", typed.value, I64(0))

    def compare(self, operator: ast.cmpop, one: Typed, other: Typed) -> Value:
        kinds = (one.kind, other.kind)
        have_identity = Object in kinds or all(map(is_record, kinds))
        if type(operator) in _BY_IDENTITY and have_identity and float not in kinds:
            return self._b.icmp_signed(_BY_IDENTITY[type(operator)], one.value, other.value)
        if type(operator) not in _BY_VALUE or Object in kinds:
            raise Unsupported("this comparison; objects take `is`, and numbers `==` or `<`")
        symbol = _BY_VALUE[type(operator)]
        if float not in kinds:
            return self._b.icmp_signed(symbol, one.value, other.value)
        compare = self._b.fcmp_unordered if symbol == "!=" else self._b.fcmp_ordered
        return compare(symbol, self.convert(one, F64), self.convert(other, F64))

    def binary(self, operator: ast.operator, one: Typed, other: Typed) -> Typed:
        b = self._b
        kind = type(operator)
        kinds = (one.kind, other.kind)
        if Object in kinds:
            raise Unsupported("arithmetic on an object")
        if float in kinds:
            if kind in _ON_FLOATS:
                emit = getattr(b, _ON_FLOATS[kind])
                return Typed(emit(self.convert(one, F64), self.convert(other, F64)), float)
        elif kind in _ON_INTS:
            return Typed(getattr(b, _ON_INTS[kind])(one.value, other.value))
        elif kind in (ast.FloorDiv, ast.Mod):
            if not _is_positive_constant(other):
                self._abort_if(b.not_(self.is_true(other)), "division by zero")
            return Typed(self._divmod(one.value, other.value)[kind is ast.Mod])
        elif kind in (ast.LShift, ast.RShift):
            return Typed(self._shift(kind is ast.LShift, one.value, other))
        raise Unsupported(f"the operator {kind.__name__} on {'floats' if float in kinds else 'integers'}")

    def _divmod(self, dividend: Value, divisor: Value) -> tuple[Value, Value]:
        """Emit Python's `divmod`, which rounds the quotient down, whereas LLVM rounds it towards zero."""
        b = self._b
        quotient = b.sdiv(dividend, divisor)
        remainder = b.srem(dividend, divisor)
        was_rounded_up = b.and_(
            b.icmp_signed("!=", remainder, I64(0)), b.icmp_signed("<", b.xor(remainder, divisor), I64(0))
        )
        return (
            b.sub(quotient, b.zext(was_rounded_up, I64)),
            b.select(was_rounded_up, b.add(remainder, divisor), remainder),
        )

    def _shift(self, is_left: bool, value: Value, count: Typed) -> Value:
        """Emit a shift that is defined for counts of 64 or more, which LLVM leaves undefined."""
        b = self._b
        if not _is_positive_constant(count):
            self._abort_if(b.icmp_signed("<", count.value, I64(0)), "negative shift count")
        fits = b.icmp_signed("<", count.value, I64(64))
        if is_left:
            return b.select(fits, b.shl(value, count.value), I64(0))
        return b.ashr(value, b.select(fits, count.value, I64(63)))


def _is_positive_constant(typed: Typed) -> bool:
    return isinstance(typed.value, ir.Constant) and typed.value.constant > 0
