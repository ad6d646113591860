"""One GPU through the driver API: its context, kernels, memory and the order of our work on it.

Launching through numba-cuda's dispatcher would cost tens of microseconds, and synchronise with foreign
arrays. Nothing here makes the host wait unless its docstring says so.
"""

import collections
import contextlib
import ctypes
import re
import sys
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from ...common.layout import DEFAULT_STREAM
from ...common.records import CELL, address_of
from ...common.signals import signals_deferred
from ...interop.cuda import NO_GRAPHS, check, current_streams
from .compiler import BLOCK, toolchain

_SMALLEST_BLOCK = 256  # bytes
_MOST_ARGUMENTS = 64
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_SHORTEST_NAP, _LONGEST_NAP = 1e-4, 2e-3  # seconds


def _new_event() -> Any:
    return check(cu.cuEventCreate(int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)))


def _has_happened(event: Any) -> bool:
    status = cu.cuEventQuery(event)
    return status[0] != cu.CUresult.CUDA_ERROR_NOT_READY and check(status) is None


def _refuse_capture(streams: Iterable[int]) -> None:
    for stream in streams:
        if check(cu.cuStreamIsCapturing(stream)):
            raise ValueError(NO_GRAPHS)


def _empty_pools() -> None:
    """torch and CuPy keep freed memory for themselves, often all that the GPU has."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()


def size_class(size: int) -> int:
    return 1 << (max(size, _SMALLEST_BLOCK) - 1).bit_length()


class _Current:
    """A context, and a relaxed capture mode, in which allocating and polling ruin no one's capture."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        check(cu.cuCtxPushCurrent(self._context))
        self._mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]

    def __exit__(self, *error: object) -> None:
        if self._mode not in (None, _RELAXED):
            cu.cuThreadExchangeStreamCaptureMode(self._mode)
        check(cu.cuCtxPopCurrent())


class _Staging:
    """Pinned host memory, without which a copy may make the host wait."""

    def __init__(self, size: int) -> None:
        self.address = int(check(cu.cuMemHostAlloc(size, 0)))
        self.copied = _new_event()
        self.receipt: Receipt | None = None


class Receipt:
    """Bytes on their way to the host."""

    def __init__(self, device: "Device", staging: _Staging, size: int) -> None:
        self._device, self._staging, self._size = device, staging, size
        self._content: bytes | None = None
        self._lock = threading.RLock()  # A signal handler may read it too.

    def done(self) -> bool:
        with self._device.current():
            return self._content is not None or _has_happened(self._staging.copied)

    def read(self) -> bytes:
        """Waits if they have not arrived."""
        with self._lock:
            if self._content is None:
                with self._device.current():
                    if not _has_happened(self._staging.copied):
                        check(cu.cuEventSynchronize(self._staging.copied))
                self._device.loans.release()
                self._content = ctypes.string_at(self._staging.address, self._size)
            return self._content


class _Loans:
    """Keeps other libraries' exports until the work on them is done, and no longer: JAX cannot donate a
    buffer that is lent out. A thread looks while there are any, since no later call may come."""

    def __init__(self, device: "Device") -> None:
        self._device, self._lock, self._is_watched = device, threading.RLock(), False
        self._open: collections.deque[tuple[Any, Sequence[Any]]] = collections.deque()

    def keep(self, exports: Sequence[Any], stream: int) -> None:
        check(cu.cuEventRecord(event := _new_event(), stream))
        with self._lock:
            self._open.append((event, exports))
            if not self._is_watched:
                threading.Thread(target=self._watch, name="fusestep-exports", daemon=True).start()
                self._is_watched = True

    def release(self) -> None:
        """Those that are done."""
        if self._open:
            done = []  # Dropped outside the lock, since that runs their producers' code.
            with self._lock, self._device.current():
                while self._open and _has_happened(self._open[0][0]):
                    done.append(self._open.popleft())
                    check(cu.cuEventDestroy(done[-1][0]))

    def _watch(self) -> None:
        nap = _SHORTEST_NAP
        with contextlib.suppress(RuntimeError):  # The user's next call reports a dead context.
            while self._is_needed():
                time.sleep(nap)
                nap = min(2 * nap, _LONGEST_NAP)
                self.release()

    def _is_needed(self) -> bool:
        with self._lock:
            self._is_watched = bool(self._open) and threading.main_thread().is_alive()
            return self._is_watched


class Device:
    def __init__(self, ordinal: int) -> None:
        toolchain()
        self.ordinal, self.loans = ordinal, _Loans(self)
        handle = check(cu.cuDeviceGet(ordinal))
        self.name = check(cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode()
        self.capability: Any = tuple(
            check(
                cu.cuDeviceGetAttribute(
                    getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}"), handle
                )
            )
            for part in ("MAJOR", "MINOR")
        )
        self._context = check(cu.cuDevicePrimaryCtxRetain(handle))  # The one that torch, CuPy and Numba use.
        self._lock = threading.RLock()
        self._last_stream = DEFAULT_STREAM
        self._functions: dict[str, Any] = {}
        self._spare_blocks: dict[int, list[int]] = collections.defaultdict(list)
        self._stagings: dict[int, collections.deque[_Staging]] = collections.defaultdict(collections.deque)
        # A launch's arguments, which the driver copies, and then a pointer to each.
        cells = np.zeros(2 * _MOST_ARGUMENTS, np.int64)
        cells[_MOST_ARGUMENTS:] = address_of(cells) + CELL * np.arange(_MOST_ARGUMENTS)
        self._integers: Any = cells[:_MOST_ARGUMENTS].data
        self._floats: Any = cells[:_MOST_ARGUMENTS].view(np.float64).data
        self._argument_pointers = int(address_of(cells[_MOST_ARGUMENTS:]))
        with self.current():
            self._finished, self._handover = _new_event(), _new_event()

    def current(self) -> _Current:
        return _Current(self._context)

    def refuse_capture(self, streams: Iterable[int]) -> None:
        with self.current():
            _refuse_capture(streams)

    @contextlib.contextmanager
    def queue(self, stream: int, producers: Collection[int] = (), keep: Sequence[Any] = ()) -> Iterator[None]:
        """Work put on `stream` in here follows the producers' work so far, and precedes their later work.

        It also follows all our earlier work on this GPU, whatever the stream. That is what makes it safe
        to overwrite a table, or to reuse its memory, without waiting.

        `keep` stays alive until the work is done. Callers defer signals: a handler that raised on the way
        out would leave the lock held, and every other thread waiting.
        """
        with self._lock, self.current():
            _refuse_capture((stream, *producers))
            self.loans.release()
            # Any other handle may have passed to a new stream, or mean one for each thread.
            if not stream == self._last_stream == DEFAULT_STREAM:
                check(cu.cuStreamWaitEvent(stream, self._finished, 0))
            self._last_stream = stream
            for producer in producers:
                check(cu.cuEventRecord(self._handover, producer))
                check(cu.cuStreamWaitEvent(stream, self._handover, 0))
            try:
                yield
            finally:
                check(cu.cuEventRecord(self._finished, stream))
                for producer in producers:
                    check(cu.cuStreamWaitEvent(producer, self._finished, 0))
                if keep:
                    self.loans.keep(keep, stream)

    def function(self, ptx: str) -> int:
        if ptx not in self._functions:  # Two threads may both load it, to no harm.
            with self.current():
                loaded = cu.cuModuleLoadData(ptx.encode() + b"\0")
                if loaded[0] == cu.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
                    loaded = cu.cuModuleLoadData(assemble(ptx, self.capability))
                (name,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
                self._functions.setdefault(ptx, check(cu.cuModuleGetFunction(check(loaded), name.encode())))
        return int(self._functions[ptx])

    def allocate(self, size: int) -> int:
        with self.current():
            try:
                return int(check(cu.cuMemAlloc(size)))
            except MemoryError:
                _empty_pools()
                return int(check(cu.cuMemAlloc(size)))

    def allocate_zeros(self, size: int) -> int:
        with signals_deferred(), self.queue(DEFAULT_STREAM):
            check(cu.cuMemsetD8Async(address := self.allocate(size), 0, size, DEFAULT_STREAM))
        return address

    def fill(self, address: int, source: NDArray[Any]) -> None:
        """Memory that no one else has seen yet. Waits for our own work."""
        if source.nbytes:
            with signals_deferred(), self.queue(DEFAULT_STREAM):
                check(cu.cuMemcpyHtoDAsync(address, address_of(source), source.nbytes, DEFAULT_STREAM))
                check(cu.cuStreamSynchronize(DEFAULT_STREAM))

    def free(self, address: int) -> None:
        """Waits for the GPU, but not by synchronising the context: this may run during a capture."""
        with contextlib.suppress(RuntimeError), self.current():  # A dead context has freed it already.
            check(cu.cuEventSynchronize(self._finished))
            check(cu.cuMemFree(address))

    def borrow(self, size: int) -> int:
        """Memory for a table. It is reused and never freed, since freeing waits for the GPU."""
        with contextlib.suppress(IndexError):
            return self._spare_blocks[size_class(size)].pop()
        return self.allocate(size_class(size))

    def give_back(self, address: int, size: int) -> None:
        self._spare_blocks[size_class(size)].append(address)

    def synchronize(self) -> None:
        """Waits for the GPU."""
        with self.current():
            _refuse_capture(current_streams(self.ordinal))
            check(cu.cuCtxSynchronize())
        self.loans.release()

    def download(self, target: NDArray[Any], address: int) -> None:
        """Waits for the GPU."""
        if target.nbytes:
            self.synchronize()
            with self.current():
                check(cu.cuMemcpyDtoH(address_of(target), address, target.nbytes))

    def upload(self, address: int, source: NDArray[Any]) -> None:
        """Waits for the GPU, before and after."""
        if source.nbytes:
            self.synchronize()
            with self.current():
                check(cu.cuMemcpyHtoD(address, address_of(source), source.nbytes))
            self.synchronize()

    # The rest is for use inside `queue`.

    def send(self, address: int, content: bytes, stream: int) -> None:
        staging = self._staging(len(content))
        ctypes.memmove(staging.address, content, len(content))
        check(cu.cuMemcpyHtoDAsync(address, staging.address, len(content), stream))
        check(cu.cuEventRecord(staging.copied, stream))

    def fetch(self, address: int, size: int, stream: int) -> Receipt:
        """Start copying `size` bytes to the host."""
        staging = self._staging(size)
        check(cu.cuMemcpyDtoHAsync(staging.address, address, size, stream))
        check(cu.cuEventRecord(staging.copied, stream))
        staging.receipt = Receipt(self, staging, size)
        return staging.receipt

    def launch(self, function: int, blocks: int, stream: int, *arguments: float) -> None:
        for place, argument in enumerate(arguments):
            (self._floats if type(argument) is float else self._integers)[place] = argument
        check(cu.cuLaunchKernel(function, blocks, 1, 1, BLOCK, 1, 1, 0, stream, self._argument_pointers, 0))

    def _staging(self, size: int) -> _Staging:
        """The oldest of this size if its copy is over, or else a new one."""
        ring = self._stagings[size_class(size)]
        if ring and _has_happened(ring[0].copied):
            if ring[0].receipt:
                ring[0].receipt.read()
                ring[0].receipt = None
            ring.rotate(-1)
        else:
            ring.append(_Staging(size_class(size)))
        return ring[-1]


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """Machine code, for a driver that is older than the toolkit and so cannot read its PTX."""
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        source = ptx.encode() + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "fusestep")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        return bytes(cubin)
    finally:
        nvjitlink.destroy(linker)


_opened: dict[int, Device] = {}
_opening = threading.Lock()


def device(ordinal: int) -> Device:
    if ordinal not in _opened:
        with signals_deferred(), _opening:  # Two of one GPU would not order their work.
            if ordinal not in _opened:
                _opened[ordinal] = Device(ordinal)
    return _opened[ordinal]
