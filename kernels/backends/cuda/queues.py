"""Routines that put work on a GPU's streams, in order.

All work is queued in a submission, from `begin` to `finish`. A submission runs no Python, so no signal
handler or finalizer can interrupt it. It releases the GIL, since a launch may wait for room in the stream.
"""

import ctypes
import functools
from ctypes import sizeof
from typing import Annotated, cast

from ...arrays.cuda import driver_function
from ...common.records import WORD, Pointer, Record, record
from ...compiler.routines import call_address, inlined, routine
from ...formats.layout import DEFAULT_STREAM
from ...native.capi import (
    Out,
    PyEval_RestoreThread,
    PyEval_SaveThread,
    PyMem_RawFree,
    PyMem_RawMalloc,
    PyThread_acquire_lock_timed,
    PyThread_allocate_lock,
    PyThread_release_lock,
)
from .compiler import BLOCK

# These values come from the CUDA driver API.
OUT_OF_MEMORY = 2
NOT_READY = 600
CAPTURE_UNSUPPORTED = 900
_RELAXED_CAPTURE = 2
_WITHOUT_TIMING = 2
_LOW_HALF = 0xFFFFFFFF  # The driver returns 32 bits, but `call_address` reads 64.

_SMALLEST_STAGING_BITS = 8
_MOST_ARGUMENTS = 16


@record
class Driver(Record):
    """The addresses of the CUDA driver's functions."""

    cuCtxPopCurrent: int
    cuCtxPushCurrent: int
    cuEventCreate: int
    cuEventQuery: int
    cuEventRecord: int
    cuEventSynchronize: int
    cuLaunchKernel: int
    cuMemHostAlloc: int
    cuMemcpyDtoHAsync: int
    cuMemcpyHtoDAsync: int
    cuMemsetD8Async: int
    cuStreamIsCapturing: int
    cuStreamSynchronize: int
    cuStreamWaitEvent: int
    cuThreadExchangeStreamCaptureMode: int
    memmove: int  # the C library's


@record
class Staging(Record):
    """A buffer of pinned host memory, without which a copy may block the host. It is reused, never freed."""

    address: int
    event: int  # the event at the end of the last submission that used it
    is_lent: int  # true while it holds an unread reply from the GPU
    next: int  # the next buffer in the ring of those of its size


@record
class Queue(Record):
    """The state that orders all our submissions on one GPU."""

    context: int
    lock: int
    last_stream: int
    finished: int  # the event at the end of the last submission
    own_event: int  # the event for a submission without a staging buffer
    handover: int  # the event that makes a submission wait for a producer's stream
    rings: Annotated[Pointer[int], 64]  # by log2 of the size: the staging buffer taken last, or 0


@record
class Submission(Record):
    """The state of the work that is queued on one stream between `begin` and `finish`."""

    queue: Pointer[Queue]
    stream: int
    producers: Pointer[int]  # other streams: it runs after their earlier work and before their later work
    producer_count: int

    status: int  # the driver's first error, after which no work is queued
    has_begun: int
    staging: Pointer[Staging]  # room for the GPU's reply, followed by the bytes to send
    staged: int  # the bytes of the staging buffer in use
    thread: int  # Python's thread state, while the GIL is released
    capture_mode: Out  # the thread's own mode, to restore


@record
class _ArgumentAddresses(Record):
    words: Annotated[Pointer[int], _MOST_ARGUMENTS]


DRIVER = Driver()


@functools.cache
def find_driver() -> None:
    for name in Driver.__annotations__:
        is_c = name == "memmove"
        setattr(
            DRIVER,
            name,
            ctypes.cast(ctypes.memmove, ctypes.c_void_p).value if is_c else driver_function(name),
        )


@inlined
def copy(target: int, source: int, size: int) -> None:
    """Copy `size` bytes of host memory."""
    call_address(DRIVER.memmove, target, source, size)


@inlined
def _keep_error(submission: Submission, result: int) -> None:
    """Record a driver call's result as the submission's status, unless an error is already recorded."""
    if not submission.status:
        submission.status = result & _LOW_HALF


@routine
def _enter(submission: Submission) -> bool:
    """Make the context current in relaxed capture mode, where allocating and polling ruin no capture."""
    _keep_error(submission, call_address(DRIVER.cuCtxPushCurrent, submission.queue[0].context))
    submission.capture_mode.int32[0] = _RELAXED_CAPTURE
    if not submission.status:
        call_address(DRIVER.cuThreadExchangeStreamCaptureMode, submission.capture_mode.int32)
    return not submission.status


@routine
def _leave(submission: Submission) -> None:
    if submission.capture_mode.int32[0] != _RELAXED_CAPTURE:
        call_address(DRIVER.cuThreadExchangeStreamCaptureMode, submission.capture_mode.int32)
    _keep_error(submission, call_address(DRIVER.cuCtxPopCurrent, Out().number))


@routine
def _new_event(submission: Submission) -> int:
    out = Out()
    _keep_error(submission, call_address(DRIVER.cuEventCreate, out.number, _WITHOUT_TIMING))
    return out.number[0]


@routine
def _refuse_capture(submission: Submission, stream: int) -> None:
    out = Out()
    _keep_error(submission, call_address(DRIVER.cuStreamIsCapturing, stream, out.int32))
    _keep_error(submission, CAPTURE_UNSUPPORTED if out.int32[0] else 0)


@routine
def _add_staging(submission: Submission, bits: int) -> int:
    """Add a staging buffer of `2**bits` bytes to its ring as the newest, and return its address or 0."""
    staging = cast(Staging, PyMem_RawMalloc(sizeof(Staging)))
    out = Out()
    if not staging:
        _keep_error(submission, OUT_OF_MEMORY)
        return 0
    _keep_error(submission, call_address(DRIVER.cuMemHostAlloc, out.number, 1 << bits, 0))
    staging.address = out.number[0]
    staging.event = 0 if submission.status else _new_event(submission)
    staging.is_lent = 0
    if submission.status:
        PyMem_RawFree(cast(int, staging))
        return 0
    staging.next = cast(int, staging)
    newest = cast(Staging, submission.queue[0].rings[bits])
    if newest:
        staging.next = newest.next
        newest.next = cast(int, staging)
    return cast(int, staging)


@routine
def _take_staging(submission: Submission, size: int) -> None:
    """Give the submission the oldest staging buffer of this size if its work is over, or else a new one."""
    bits = _SMALLEST_STAGING_BITS
    rings = submission.queue[0].rings
    found = 0
    while 1 << bits < size:
        bits += 1
    if rings[bits]:
        oldest = cast(Staging, cast(Staging, rings[bits]).next)
        while oldest.is_lent and cast(int, oldest) != rings[bits]:
            oldest = cast(Staging, oldest.next)
        answer = NOT_READY if oldest.is_lent else call_address(DRIVER.cuEventQuery, oldest.event) & _LOW_HALF
        _keep_error(submission, 0 if answer == NOT_READY else answer)
        found = 0 if answer else cast(int, oldest)
    if not found and not submission.status:
        found = _add_staging(submission, bits)
    if found:
        submission.staging = cast(Pointer[Staging], found)
        rings[bits] = found


@routine
def begin(submission: Submission, reply_size: int, size_to_send: int) -> None:
    """Start a submission, which runs after all our earlier work on this GPU, whatever the stream.

    That order makes it safe to overwrite a table, or to reuse its memory, without waiting.
    """
    queue = submission.queue[0]
    stream = submission.stream
    submission.thread = PyEval_SaveThread()
    submission.staged = reply_size
    submission.staging = cast(Pointer[Staging], 0)
    submission.status = submission.has_begun = 0
    PyThread_acquire_lock_timed(queue.lock, -1, 0)
    if not _enter(submission):
        return
    _refuse_capture(submission, stream)
    for number in range(submission.producer_count):
        _refuse_capture(submission, submission.producers[number])
    if reply_size + size_to_send and not submission.status:
        _take_staging(submission, reply_size + size_to_send)
    if submission.status:
        _leave(submission)
        return
    # Only the default stream can skip the wait: any other handle may be reused, or differ by thread.
    if not stream == queue.last_stream == DEFAULT_STREAM:
        _keep_error(submission, call_address(DRIVER.cuStreamWaitEvent, stream, queue.finished, 0))
    for number in range(submission.producer_count):
        _keep_error(
            submission, call_address(DRIVER.cuEventRecord, queue.handover, submission.producers[number])
        )
        _keep_error(submission, call_address(DRIVER.cuStreamWaitEvent, stream, queue.handover, 0))
    submission.has_begun = True


@routine
def finish(submission: Submission) -> None:
    """End a submission: record its event, make the producers wait for it, and take back the GIL."""
    queue = submission.queue[0]
    if submission.has_begun:
        event = submission.staging[0].event if submission.staging else queue.own_event
        result = call_address(DRIVER.cuEventRecord, event, submission.stream) & _LOW_HALF
        _keep_error(submission, result)
        # Recording fails on another GPU's stream, which still accepts copies. No later submission could wait
        # for those, so wait for them here.
        if result:
            call_address(DRIVER.cuStreamSynchronize, submission.stream)
        else:
            queue.finished = event
            queue.last_stream = submission.stream
        for number in range(submission.producer_count):
            _keep_error(
                submission, call_address(DRIVER.cuStreamWaitEvent, submission.producers[number], event, 0)
            )
        _leave(submission)
    if submission.status and submission.staging:
        submission.staging[0].is_lent = False
    PyThread_release_lock(queue.lock)
    PyEval_RestoreThread(submission.thread)


@routine
def send(submission: Submission, target: int, source: int, size: int) -> None:
    """Queue an upload through the staging buffer, so that `source` may change as soon as this returns."""
    if size and not submission.status:
        pinned = submission.staging[0].address + submission.staged
        submission.staged += size
        copy(pinned, source, size)
        _keep_error(
            submission, call_address(DRIVER.cuMemcpyHtoDAsync, target, pinned, size, submission.stream)
        )


@routine
def fetch_reply(submission: Submission, source: int, size: int) -> None:
    """Queue a download to the start of the staging buffer, which stays lent until the caller has read it."""
    if size and not submission.status:
        staging = submission.staging[0]
        staging.is_lent = True
        _keep_error(
            submission,
            call_address(DRIVER.cuMemcpyDtoHAsync, staging.address, source, size, submission.stream),
        )


@routine
def launch_kernel(submission: Submission, kernel: int, blocks: int, arguments: Record, size: int) -> None:
    """Queue a kernel whose arguments are the words of the record `arguments`, which has `size` bytes."""
    addresses = _ArgumentAddresses().words
    for number in range(size // WORD):
        addresses[number] = cast(int, arguments) + number * WORD
    if blocks and not submission.status:
        result = call_address(
            DRIVER.cuLaunchKernel, kernel, blocks, 1, 1, BLOCK, 1, 1, 0, submission.stream, addresses, 0
        )
        _keep_error(submission, result)


# The entry points below are complete operations, and return the driver's status.


@inlined
def _on_default_stream(submission: Submission, queue: Pointer[Queue]) -> None:
    submission.queue = queue
    submission.stream = DEFAULT_STREAM
    submission.producer_count = 0
    submission.status = 0


@routine
def open_queue(queue: Pointer[Queue]) -> int:
    submission = Submission()
    opened = queue[0]
    _on_default_stream(submission, queue)
    opened.lock = PyThread_allocate_lock()
    opened.last_stream = DEFAULT_STREAM
    if _enter(submission):
        opened.finished = opened.own_event = _new_event(submission)
        opened.handover = _new_event(submission)
        _leave(submission)
    return submission.status if opened.lock else OUT_OF_MEMORY


@routine
def poll_event(queue: Pointer[Queue], event: int, waits: int) -> int:
    """Poll an event, or wait for it if `waits` is set. Return NOT_READY if it has yet to happen."""
    submission = Submission()
    thread = PyEval_SaveThread()
    _on_default_stream(submission, queue)
    if _enter(submission):
        _keep_error(
            submission, call_address(DRIVER.cuEventSynchronize if waits else DRIVER.cuEventQuery, event)
        )
        _leave(submission)
    PyEval_RestoreThread(thread)
    return submission.status


@routine
def write(queue: Pointer[Queue], target: int, source: int, size: int, waits: int) -> int:
    """Upload `size` bytes, or zeros if `source` is 0. If it `waits`, it is not staged and may be any size."""
    submission = Submission()
    _on_default_stream(submission, queue)
    begin(submission, 0, size if source and not waits else 0)
    if submission.staging:
        send(submission, target, source, size)
    elif not submission.status:
        writer = DRIVER.cuMemcpyHtoDAsync if source else DRIVER.cuMemsetD8Async
        _keep_error(submission, call_address(writer, target, source, size, DEFAULT_STREAM))
    finish(submission)
    return (
        poll_event(queue, queue[0].finished, True) if waits and not submission.status else submission.status
    )
