"""C structs with named fields, which Python and compiled code both read.

A field's annotation gives its storage: `int` and `float` take 8 bytes, another record is laid out in place,
and `Annotated[Pointer[T], n]` is an array of `n` in place. Pointers and objects are plain addresses, which
keep nothing alive.
"""

import ctypes
import functools
import inspect
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
R = TypeVar("R", bound=ctypes.Structure)

Record = ctypes.Structure
Object = Any  # a PyObject*; Python stores it as `id(value)`
Int32 = Annotated[int, ctypes.c_int32]
UInt8 = Annotated[int, ctypes.c_uint8]
WORD = 8  # bytes in an int, a float or an address


class Pointer(int, Generic[T]):
    """The address of an array, which only compiled code can index."""

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...


Header = Annotated[Pointer[int], object.__basicsize__ // WORD]  # the header of any Python object


def is_record(annotation: Any) -> bool:
    return inspect.isclass(annotation) and issubclass(annotation, Record)


def storage(annotation: Any) -> Any:
    """Return the ctypes type that stores a field with this annotation."""
    if get_origin(annotation) is Annotated:
        kind, detail = get_args(annotation)
        return storage(get_args(kind)[0]) * detail if isinstance(detail, int) else detail
    if is_record(annotation):
        return annotation
    return ctypes.c_double if annotation is float else ctypes.c_int64


def record(cls: type[R]) -> type[R]:
    """Turn a class's annotations into its ctypes fields."""
    cls._fields_ = [(name, storage(kind)) for name, kind in inspect.get_annotations(cls).items()]
    return cls


def address_of(memory: Any) -> Pointer[Any]:
    """Return the address of a NumPy array's first element, a record or a ctypes array."""
    if isinstance(memory, np.ndarray):
        # NumPy's ABI puts it right after the object's header, and `memory.ctypes` takes five times as long.
        return Pointer(ctypes.c_size_t.from_address(id(memory) + object.__basicsize__).value)
    return Pointer(ctypes.addressof(memory))


def object_at(address: int) -> Any:
    """Return the object whose address an `Object` field holds. The object must still be alive."""
    return ctypes.py_object.from_buffer(ctypes.c_int64(address)).value


class Table(Generic[R]):
    """A growable array of records, which start as zeros. Growing changes their addresses."""

    def __init__(self, kind: type[R]) -> None:
        self._kind = kind
        self._rows = (kind * 0)()

    def __getitem__(self, index: int) -> R:
        row: R = self._rows[index]
        return row

    def __setitem__(self, index: int, row: R) -> None:
        self._rows[index] = row

    def __len__(self) -> int:
        return len(self._rows)

    def reserve(self, count: int) -> Pointer[R]:
        """Make room for at least `count` records, and return the table's current address."""
        if count > len(self._rows):
            rows = (self._kind * (1 << (count - 1).bit_length()))()
            ctypes.memmove(rows, self._rows, ctypes.sizeof(self._rows))
            self._rows = rows
        return address_of(self._rows)

    def columns(self) -> NDArray[Any]:
        """Return a NumPy structured view of the records, which is valid until the table grows."""
        return np.frombuffer(memoryview(self._rows), numpy_record(self._kind))


@functools.cache
def numpy_record(kind: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(kind)  # This takes tens of microseconds, hence the cache.
    return dtype
