"""The parts of CPython's C API that routines use."""

# mypy: disable-error-code="empty-body"

import sys
from typing import Annotated, cast

from ..common.records import WORD, Int32, Object, Pointer, Record, record
from ..compiler.routines import c_function, inlined, routine

_TYPE_WORD = object.__basicsize__ // WORD - 1  # The type is the last word of every object's header.
_REFUSALS = (AttributeError, TypeError, ValueError)
_TUPLE_ITEMS = type(()).__basicsize__


@record
class Out(Record):
    """Stack space for the results that a C function returns through pointers."""

    number: Annotated[Pointer[int], 1]
    int32: Annotated[Pointer[Int32], 1]
    key: Annotated[Pointer[Object], 1]
    value: Annotated[Pointer[Object], 1]


@inlined
def type_of(value: Object) -> Object:
    return cast(Pointer[Object], value)[_TYPE_WORD]


@inlined
def is_true(value: Object) -> bool:
    """Return whether the value is the object `True` itself."""
    return type_of(value) is bool and PyLong_AsLongLong(value) != 0


@routine
def boolean(value: bool) -> Object:
    """Return a borrowed reference to `True` or `False`."""
    found = PyBool_FromLong(value)
    Py_DecRef(found)
    return found


@routine
def attribute_is(value: Object, name: Object, expected: Object) -> bool:
    found = PyObject_GetAttr(value, name)
    Py_DecRef(found)
    return found is expected


@routine
def attribute_or_null(value: Object, name: Object) -> Object:
    """Return a new reference to an attribute, or null if getting it raises one of `_REFUSALS`."""
    found = _get_attribute(value, name)
    if not found:
        _pass_on_unless(_REFUSALS)
        PyErr_Clear()
    return found


@inlined
def optional_attribute(value: Object, name: Object) -> Object:
    """Return a new reference to an attribute, or null if it is missing, without the cost of an exception."""
    out = Out()
    _look_up_attribute(value, name, out.value)
    return out.value[0]


@routine
def room(memory: Object, size: int) -> int:
    """Grow a bytearray to at least `size` bytes, and return the address of its data."""
    if PyByteArray_Size(memory) < size:
        PyByteArray_Resize(memory, size + size // 2)
    return PyByteArray_AsString(memory)


@inlined
def items_of(values: Object) -> Pointer[Object]:
    """Return a pointer to a tuple's items."""
    return cast(Pointer[Object], cast(int, values) + _TUPLE_ITEMS)


@routine
def hold(keep_alive: Object, new: Object) -> Object:
    """Hand the new reference `new` over to the keep-alive list, and return it as a borrowed one."""
    PyList_Append(keep_alive, new)
    Py_DecRef(new)
    return new


@c_function()
def PyBool_FromLong(value: int) -> Object: ...
@c_function()
def Py_DecRef(value: Object) -> None: ...
@c_function()
def PyType_IsSubtype(kind: Object, base: Object) -> Int32: ...
@c_function(failure=0)
def PyErr_NoMemory() -> Object: ...
@c_function(failure=0)
def PyObject_Str(value: Object) -> Object: ...
@c_function(failure=-1)
def PyObject_Size(value: Object) -> int: ...
@c_function(failure=0)
def PyObject_GetAttr(value: Object, name: Object) -> Object: ...
@c_function(name="PyObject_GetAttr")
def _get_attribute(value: Object, name: Object) -> Object: ...
@c_function(-1, "PyObject_GetOptionalAttr" if sys.version_info >= (3, 13) else "_PyObject_LookupAttr")
def _look_up_attribute(value: Object, name: Object, result: int) -> Int32: ...
@c_function(failure=-1)
def PyObject_IsTrue(value: Object) -> Int32: ...
@c_function(failure=0, name="PyErr_ExceptionMatches")
def _pass_on_unless(kinds: Object) -> Int32: ...
@c_function()
def PyErr_Clear() -> None: ...
@c_function()
def PyObject_HasAttr(value: Object, name: Object) -> Int32: ...
@c_function(failure=0)
def PyObject_CallOneArg(function: Object, argument: Object) -> Object: ...
@c_function(failure=0)
def PyLong_FromLongLong(number: int) -> Object: ...
@c_function()
def PyLong_AsLongLong(value: Object) -> int: ...
@c_function()
def PyLong_AsSsize_t(value: Object) -> int: ...  # This is faster for an address, but needs a real int.
@c_function()
def PyLong_AsLongLongAndOverflow(value: Object, overflow: int) -> int: ...
@c_function()
def PyFloat_AsDouble(value: Object) -> float: ...
@c_function(failure=-1)
def PyList_Append(items: Object, value: Object) -> Int32: ...
@c_function(failure=0)
def PyList_GetItem(items: Object, position: int) -> Object: ...
@c_function(failure=0)
def PySequence_Tuple(items: Object) -> Object: ...
@c_function(failure=0)
def PyDict_Copy(mapping: Object) -> Object: ...
@c_function()
def PyDict_GetItem(mapping: Object, key: Object) -> Object: ...
@c_function()
def PyDict_Next(mapping: Object, position: int, key: int, value: int) -> Int32: ...
@c_function()
def PyByteArray_Size(memory: Object) -> int: ...
@c_function()
def PyByteArray_AsString(memory: Object) -> int: ...
@c_function(failure=-1)
def PyByteArray_Resize(memory: Object, size: int) -> Int32: ...
@c_function()
def PyMem_RawMalloc(size: int) -> int: ...
@c_function()
def PyMem_RawFree(address: int) -> None: ...
@c_function()
def PyEval_SaveThread() -> int: ...
@c_function()
def PyEval_RestoreThread(state: int) -> None: ...


# CPython's own locks need no GIL and exist on every platform. A negative timeout waits forever.
@c_function()
def PyThread_allocate_lock() -> int: ...
@c_function()
def PyThread_start_new_thread(function: int, argument: int) -> int: ...
@c_function()
def PyThread_acquire_lock_timed(lock: int, microseconds: int, interruptible: Int32) -> Int32: ...
@c_function()
def PyThread_release_lock(lock: int) -> None: ...
