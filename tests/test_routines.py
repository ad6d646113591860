"""Routines mean what they would in Python, and Python's exceptions pass through them."""

import ctypes
import signal
import sys
from typing import Annotated, cast

import pytest
from hypothesis import given, settings, strategies as st

from fusestep.kernels.common.records import Int32, Object, Pointer, Record, UInt8, record
from fusestep.kernels.compiler import routines
from fusestep.kernels.compiler.routines import entry_point, inlined, routine
from support.processes import python

LIMIT = 1000


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    """Its keys do not cover this file."""
    monkeypatch.setattr(routines.cache, "load", lambda key: None)
    monkeypatch.setattr(routines.cache, "save", lambda key, payload: None)


@inlined
def larger(a: int, b: int) -> int:
    return a if a > b else b


@routine
def medley(a: int, b: int, x: float) -> int:
    total = 0
    for k in range(a % 7, min(b, 40)):
        if k & 1 and not k % 3 == 0:  # noqa: SIM201
            continue
        if total > LIMIT or 30 < k <= a:
            break
        total, a = total + (k << 2 ^ a // 3), larger(total, a - 1)
    while b:
        b >>= 1
        total -= -1 if x * b - 0.5 >= float(b) + 1.5 else b
    return total + max(a, 3) + (x != x) + (medley(a - 50, 0, x) if 50 <= a < 200 else 0)


@given(st.integers(-500, 500), st.integers(0, 500), st.floats())
def test_control_flow_and_arithmetic(a, b, x):
    assert entry_point(medley)(a, b, x) == medley(a, b, x)


@routine
def operators(which: int, a: int, b: int) -> int:
    if which == 0:
        return (a // b) * 1000 + a % b if b else -7 // 2 * 10 + -7 % 2
    if which == 1:
        return (a or b) * 1000 + (a and b) + (a or b or 5)
    if which == 2:
        return -a * b
    if which == 3:
        return (a >> max(b, 0)) + (a << min(max(b, 0), 40)) + (a << 70 & 255)
    return 0 != b != a // b


@given(st.integers(0, 4), st.integers(-100, 100) | st.just(0), st.integers(-100, 100) | st.just(0))
@settings(max_examples=500)
def test_operators_on_numbers_of_either_sign(which, a, b):
    assert entry_point(operators)(which, a, b) == operators(which, a, b)


@routine
def quotient(a: int, b: int) -> int:
    return a // b


@pytest.mark.posix("SIGABRT")
def test_a_division_by_zero_is_never_silent():
    code = "from test_routines import *; routines.cache.load = routines.cache.save = lambda *_: None"
    message = python(f"{code}; entry_point(quotient)(1, 0)", status=-signal.SIGABRT)
    assert f"test_routines, line {quotient.__code__.co_firstlineno + 2}: division by zero" in message


@record
class Inner(Record):
    small: UInt8
    signed: Int32
    real: float


@record
class Outer(Record):
    flag: UInt8
    inner: Inner
    items: Annotated[Pointer[Inner], 3]
    elsewhere: Pointer[Int32]


@routine
def shuffle(outer: Outer) -> int:
    spare = Inner()
    spare.real = outer.inner.signed
    outer.items[2].real, outer.items[1].small = spare.real * 0.25, outer.inner.small + 100
    outer.elsewhere[1] = outer.inner.signed
    return cast(Pointer[Inner], outer.items)[0].signed + outer.inner.small


def test_records_have_the_layout_of_ctypes():
    words = (ctypes.c_int32 * 3)(1, 2, 3)
    outer = Outer(inner=Inner(200, -6), elsewhere=ctypes.addressof(words))
    outer.items[0].signed = -1
    assert entry_point(shuffle)(ctypes.addressof(outer)) == 199
    assert (outer.items[2].real, outer.items[1].small, list(words)) == (-1.5, 44, [1, -6, 3])


@routine
def ask(host: Object, depth: int) -> int:
    return ask(host, depth - 1) + 1 if depth else host.answer(host, 7, 0.5)


def test_python_is_called_and_may_raise():
    class Host:
        def answer(self, *arguments):
            assert arguments == (self, 7, 0.5)
            return self.replies.pop()

    host, reply = Host(), 10**15
    host.replies, references = [None, reply], sys.getrefcount(reply)
    assert (entry_point(ask)(host, 3), entry_point(ask)(host, 2)) == (reply + 3, 2)
    assert sys.getrefcount(reply) == references - 1  # That of the list has gone.
    with pytest.raises(IndexError):
        entry_point(ask)(host, 3)
    host.replies = [0.5]
    with pytest.raises(TypeError, match="float"):
        entry_point(ask)(host, 0)


@routine
def with_a_list(a: int) -> int:
    return [a][0]


@routine
def float_into_an_int(a: int) -> int:
    total = 0
    total += 0.5
    return total


@routine
def float_as_an_argument(a: int) -> int:
    return larger(a, 0.5)


@routine
def set_in_one_branch(a: int) -> int:
    if a:
        found = 1
    return found


@routine
def set_in_a_loop(a: int) -> int:
    for k in range(a):
        a += k
    return k


@routine
def without_a_result(a: int) -> int:
    if a:
        return 1


@routine
def equal_objects(a: Object, b: Object) -> int:
    return a == b


@routine
def float_or_int(a: int) -> int:
    return (a or 0.5) > 0


@routine
def with_a_power(a: int) -> int:
    return a**2


@routine
def with_a_fraction(a: int) -> int:
    return a / 2 > 1


@routine
def with_a_truncation(a: float) -> int:
    return int(a)


@routine
def with_a_negated_float(a: float) -> int:
    return -a > 1


@routine
def from_the_end(a: Pointer[int]) -> int:
    return a[-1]


@pytest.mark.parametrize(
    ("function", "lines_down", "cause"),
    [
        (with_a_list, 2, r"\[a\]"),
        (float_into_an_int, 3, "a float where an integer"),
        (float_as_an_argument, 2, "a float where an integer"),
        (set_in_one_branch, 4, "found, which may not have been set"),
        (set_in_a_loop, 4, "k, which may not have been set"),
        (without_a_result, 3, "without returning"),
        (equal_objects, 2, "objects take `is`"),
        (float_or_int, 2, "between a float and an integer"),
        (with_a_power, 2, "Pow"),
        (with_a_fraction, 2, "Div"),
        (with_a_truncation, 2, "this call of int"),
        (with_a_negated_float, 2, "a float where an integer"),
        (from_the_end, 2, "no end to count from"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_would_differ_from_python_is_refused_with_its_place(function, lines_down, cause):
    with pytest.raises(SyntaxError, match=cause) as error:
        entry_point(function)
    assert (error.value.filename, error.value.lineno) == (
        __file__,
        function.__code__.co_firstlineno + lines_down,
    )
