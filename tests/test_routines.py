"""Routines mean what they would in Python, and Python's exceptions pass through them."""

import ctypes
import sys
from typing import Annotated, cast

import pytest
from hypothesis import given, strategies as st

from fusestep.kernels.codegen import routines
from fusestep.kernels.codegen.routines import entry, inlined, routine
from fusestep.kernels.common.records import Int32, Object, Pointer, Record, UInt8, record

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
        total -= -1 if x * b / 2 >= 1.5 else int(float(b) + 0.5)
    return total + max(a, 3) + (x != x) + (medley(a - 50, 0, x) if 50 <= a < 200 else 0)


@given(st.integers(50, 500), st.integers(0, 500), st.floats())
def test_control_flow_and_arithmetic(a, b, x):
    assert entry(medley)(a, b, x) == medley(a, b, x)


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
    outer.items[2].real, outer.items[1].small = spare.real / 4, outer.inner.small + 100
    outer.elsewhere[1] = outer.inner.signed
    return cast(Pointer[Inner], outer.items)[0].signed + outer.inner.small


def test_records_have_the_layout_of_ctypes():
    cells = (ctypes.c_int32 * 3)(1, 2, 3)
    outer = Outer(inner=Inner(200, -6), elsewhere=ctypes.addressof(cells))
    outer.items[0].signed = -1
    assert entry(shuffle)(ctypes.addressof(outer)) == 199
    assert (outer.items[2].real, outer.items[1].small, list(cells)) == (-1.5, 44, [1, -6, 3])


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
    assert (entry(ask)(host, 3), entry(ask)(host, 2)) == (reply + 3, 2)
    assert sys.getrefcount(reply) == references - 1  # That of the list has gone.
    with pytest.raises(IndexError):
        entry(ask)(host, 3)


@routine
def with_a_list(a: int) -> int:
    return [a][0]


def test_what_a_routine_cannot_contain_is_named():
    with pytest.raises(SyntaxError, match=r"\[a\]"):
        entry(with_a_list)
