"""One GPU's context, kernels and memory, through the driver API. `queues.py` orders our work on it.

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
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from cuda.bindings import driver as cu
from numpy.typing import NDArray

from ...arrays.cuda import NO_GRAPHS, check, current_streams, error_for
from ...common.records import address_of
from ...common.signals import signals_deferred
from ...compiler.routines import entry_point, lasting
from . import queues
from .compiler import toolchain
from .queues import NOT_READY, Queue, Staging

_SMALLEST_BLOCK = 256  # bytes
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_SHORTEST_NAP, _LONGEST_NAP = 1e-4, 2e-3  # seconds


def refuse(status: int) -> NoReturn:
    """Raise the exception for an error status that a routine got from the driver."""
    raise error_for(cu.CUresult(status))


def _refuse_capture(streams: Iterable[int]) -> None:
    for stream in streams:
        if check(cu.cuStreamIsCapturing(stream)):
            raise ValueError(NO_GRAPHS)


def _empty_pools() -> None:
    """Release the freed memory that torch and CuPy cache, which is often all that the GPU has."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()


def size_class(size: int) -> int:
    return 1 << (max(size, _SMALLEST_BLOCK) - 1).bit_length()


class _Current:
    """Makes a context current in relaxed capture mode, where allocating and polling ruin no graph capture."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        check(cu.cuCtxPushCurrent(self._context))
        self._mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]

    def __exit__(self, *error: object) -> None:
        if self._mode not in (None, _RELAXED):
            cu.cuThreadExchangeStreamCaptureMode(self._mode)
        check(cu.cuCtxPopCurrent())


class Readback:
    """Bytes on their way from the GPU to a staging buffer, which is lent until they are read or dropped."""

    def __init__(self, device: "Device", staging: int, size: int) -> None:
        self._device = device
        self._staging = Staging.from_address(staging)
        self._size = size
        self._content = b""
        self._has_arrived = False
        self._give_back = weakref.finalize(self, setattr, self._staging, "is_lent", False)
        self._give_back.atexit = False  # A later exit handler may still read it.

    def done(self) -> bool:
        self._has_arrived = self._has_arrived or self._device.has_happened(self._staging.event)
        return self._has_arrived

    def read(self) -> bytes:
        """Return the bytes, waiting for them if they have not arrived."""
        if not self._content:
            self._has_arrived = self.done() or self._device.has_happened(self._staging.event, waits=True)
            content = ctypes.string_at(self._staging.address, self._size)
            # If another thread or a signal handler has read it meanwhile, the buffer may be in use again.
            self._content = self._content or content
            self._give_back()
            self._device.loans.release()
        return self._content


class _Loans:
    """Keeps the arrays that other libraries export alive until the GPU's work on them is done.

    They must go promptly, since JAX cannot donate a buffer that is exported. A thread polls while there are
    any, because no later call may come to release them.
    """

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._lock = threading.RLock()
        self._is_watched = False
        self._open: collections.deque[tuple[Any, Sequence[Any]]] = collections.deque()

    def keep(self, exports: Sequence[Any], stream: int) -> None:
        with self._device.current():
            event = check(cu.cuEventCreate(int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
            check(cu.cuEventRecord(event, stream))
        with self._lock:
            self._open.append((event, exports))
            if not self._is_watched:
                threading.Thread(target=self._watch, name="fusestep-exports", daemon=True).start()
                self._is_watched = True

    def release(self) -> None:
        """Drop the exports whose work is done."""
        if self._open:
            done = []  # These are dropped outside the lock, since that runs their producers' code.
            with signals_deferred(), self._lock, self._device.current():
                while self._open and self._device.has_happened(int(self._open[0][0])):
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
        self.ordinal = ordinal
        self.loans = _Loans(self)
        handle = check(cu.cuDeviceGet(ordinal))
        self.name = check(cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode()
        self.capability: Any = tuple(
            check(
                cu.cuDeviceGetAttribute(
                    getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{level}"), handle
                )
            )
            for level in ("MAJOR", "MINOR")
        )
        self._context = check(cu.cuDevicePrimaryCtxRetain(handle))  # torch, CuPy and Numba use it too.
        self._functions: dict[str, Any] = {}
        self._spare_blocks: dict[int, list[int]] = collections.defaultdict(list)
        queues.find_driver()
        self._queue = lasting(Queue)
        self._queue.context = int(self._context)
        self.queue = address_of(self._queue)
        if status := entry_point(queues.open_queue)(self.queue):
            refuse(status)

    def current(self) -> _Current:
        return _Current(self._context)

    def refuse_capture(self, streams: Iterable[int]) -> None:
        with self.current():
            _refuse_capture(streams)

    def has_happened(self, event: int, waits: bool = False) -> bool:
        """Return whether an event has completed, after waiting for it if `waits` is true."""
        if (status := entry_point(queues.poll_event)(self.queue, event, waits)) not in (0, NOT_READY):
            refuse(status)
        return not status

    def finish(self) -> None:
        """Wait for our own work on the GPU."""
        self.has_happened(self._queue.finished, waits=True)
        self.loans.release()

    def function(self, ptx: str) -> int:
        """Return the handle of the one kernel in `ptx`, loading it on first use."""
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
        address = self.allocate(size)
        try:
            self._write(address, 0, size, waits=False)
        except BaseException:
            self.free(address)
            raise
        return address

    def fill(self, address: int, source: NDArray[Any]) -> None:
        """Copy `source` to memory that no other library has seen yet. This waits for our own work."""
        if source.nbytes:
            self._write(address, address_of(source), source.nbytes, waits=True)

    def send(self, address: int, source: NDArray[Any]) -> None:
        """Queue the upload of a small table, ahead of our later work."""
        self._write(address, address_of(source), source.nbytes, waits=False)

    def _write(self, address: int, source: int, size: int, waits: bool) -> None:
        if status := entry_point(queues.write)(self.queue, address, source, size, waits):
            refuse(status)

    def free(self, address: int) -> None:
        """Free memory once our work is done. A graph may be under capture, so wait on an event only."""
        with contextlib.suppress(RuntimeError), self.current():  # A dead context has freed it already.
            check(cu.cuEventSynchronize(self._queue.finished))
            check(cu.cuMemFree(address))

    def borrow(self, size: int) -> int:
        """Return memory for a table. It is reused and never freed, since freeing waits for the GPU."""
        with contextlib.suppress(IndexError):
            return self._spare_blocks[size_class(size)].pop()
        return self.allocate(size_class(size))

    def give_back(self, address: int, size: int) -> None:
        self._spare_blocks[size_class(size)].append(address)

    def synchronize(self) -> None:
        """Wait for all work on the GPU."""
        with self.current():
            _refuse_capture(current_streams(self.ordinal))
            check(cu.cuCtxSynchronize())
        self.loans.release()

    def download(self, target: NDArray[Any], address: int) -> None:
        """Wait for the GPU, and then copy from `address` into `target`."""
        if target.nbytes:
            self.synchronize()
            with self.current():
                check(cu.cuMemcpyDtoH(address_of(target), address, target.nbytes))

    def upload(self, address: int, source: NDArray[Any]) -> None:
        """Copy `source` to `address`, waiting for the GPU before and after."""
        if source.nbytes:
            self.synchronize()
            with self.current():
                check(cu.cuMemcpyHtoD(address, address_of(source), source.nbytes))
            self.synchronize()


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """Return `ptx` as machine code, for a driver that is older than the toolkit and cannot read its PTX."""
    from cuda.bindings import nvjitlink

    try:
        linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    except (
        nvjitlink.nvJitLinkError,
        RuntimeError,
    ) as error:  # The library is missing, or older than the GPU.
        raise _cannot_assemble(ptx, str(error).splitlines()[0]) from None
    try:
        source = ptx.encode() + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "fusestep")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        return bytes(cubin)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        details = " ".join(log.rstrip(b"\0").decode(errors="replace").split())
        raise _cannot_assemble(
            ptx, "version {}.{}: ".format(*nvjitlink.version()) + (details or str(error))
        ) from None
    finally:
        nvjitlink.destroy(linker)


def _cannot_assemble(ptx: str, details: str) -> RuntimeError:
    release = "".join(re.findall(r"release( \d+\.\d+)", ptx)[:1])
    return RuntimeError(
        f"the NVIDIA driver is too old for kernels from NVVM{release}, and nvJitLink cannot assemble them "
        "for it; update the driver, or install fusestep's `cu12` or `cu13` extra, whose NVVM is no newer "
        f"than its nvJitLink (nvJitLink reports {details})"
    )


_opened: dict[int, Device] = {}
_opening = threading.Lock()


def device(ordinal: int) -> Device:
    if ordinal not in _opened:
        with signals_deferred(), _opening:  # Two `Device`s for one GPU would not order their work.
            if ordinal not in _opened:
                _opened[ordinal] = Device(ordinal)
    return _opened[ordinal]
