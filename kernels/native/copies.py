"""Routines that move memory on the CPU. They call Numba's conversion loops by address."""

from numba.core import cgutils

from ..common.records import Pointer, Record, record
from ..compiler.intrinsics import I8, I64, Builder, Value, pointer
from ..compiler.routines import call_numba, primitive, routine

SKIP, ZEROS = 0, 1  # in place of a tensor's address: leave its range alone, or fill it with zeros


@record
class Range(Record):
    """The elements of one flat tensor that `copy_ranges` copies."""

    itemsize: int
    divider: int  # the address of the loop that converts and divides them, or 0 for a plain copy
    start: int
    stop: int


@primitive
def _move_bytes(b: Builder, target: Value, source: Value, count: Value) -> Value:
    cgutils.raw_memmove(b, pointer(b, target, I8), pointer(b, source, I8), count, 1)
    return I64(0)


@primitive
def _zero_bytes(b: Builder, target: Value, count: Value) -> Value:
    cgutils.memset(b, pointer(b, target, I8), count, 0)
    return I64(0)


@routine
def copy_ranges(
    addresses: Pointer[int],
    ranges: Pointer[Range],
    count: int,
    skipped: int,
    run: int,
    length: int,
    itemsize: int,
    divisor: float,
    inwards: int,
) -> None:
    """Copy ranges of `count` tensors into the contiguous buffer at `run` if `inwards`, or else out of it.

    The ranges are laid end to end. The first `skipped` elements are left out, and the next `length` copied.
    """
    for number in range(count):
        tensor_range = ranges[number]
        address = addresses[number]
        start = min(tensor_range.start + skipped, tensor_range.stop)
        size = min(tensor_range.stop - start, length)
        skipped = skipped - (start - tensor_range.start)
        place = address + start * tensor_range.itemsize
        if address == ZEROS:
            _zero_bytes(run, size * itemsize)
        elif address != SKIP and tensor_range.divider:
            call_numba(tensor_range.divider, place, run, size, divisor)
        elif address != SKIP:
            _move_bytes(run if inwards else place, place if inwards else run, size * itemsize)
        run = run + size * itemsize
        length = length - size


@routine
def fill_row(fill: int, options: int, constants: int, inputs: int) -> None:
    """Compute one row of constants from a row of options, by calling the compiled function at `fill`."""
    call_numba(fill, options, constants, inputs)
