"""A stand-in for libcuda with two GPUs, so that the real host code and the real bindings run without one.

It is as lazy as a GPU may be: queued work runs only when the host waits for it, or when a queue is full,
and no stream waits for another unless told to. So a missing dependency gives a wrong result.
"""

import collections
import ctypes
import functools
import gc
import inspect
import threading
import traceback

import numpy as np

from .ptx import DEVICE_OFFSET, Kernel, build_library

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, NOT_READY = 1, 2, 201, 600
ILLEGAL_ADDRESS, NOT_SUPPORTED, UNKNOWN = 700, 801, 999
QUEUE_DEPTH = 512
NEEDS_NO_CONTEXT = ("cuInit", "cuDevice", "cuCtxPush", "cuPointer", "cuDriver", "cuGetProc")
SHIM = """
void *(*resolve)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
    *function = resolve(name);
    if (status) *status = 0;
    return 0;
}
"""


def put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def low_half(value):
    """An int argument: the rest of its register is undefined."""
    return value & 0xFFFFFFFF


class Marker:
    """A point in a stream."""

    def __init__(self, stream):
        self.stream, self.passed = stream, False


class Driver:
    def __init__(self):
        self.calls = collections.Counter()
        self.launch_streams, self.faults, self.capturing = [], [], set()
        self.backwards = self.full = False
        self.tamper = lambda ptx: ptx
        self._allocations, self._ranges, self._pinned = {}, {}, []
        self._queues = collections.defaultdict(collections.deque)
        self._events, self._kernels = [None], [None]
        self._thread, self._lock, self._callbacks = threading.local(), threading.RLock(), {}
        self._unsupported = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: NOT_SUPPORTED)
        self._resolver = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(self._resolve)
        shim = build_library(SHIM, "-Wl,-soname,libcuda.so.1")  # A later dlopen of that name finds this.
        ctypes.c_void_p.in_dll(shim, "resolve").value = ctypes.cast(self._resolver, ctypes.c_void_p).value

    @property
    def waits(self):
        """How often the host has waited for a GPU."""
        waiting = ("Synchronize", "cuMemcpyDtoH", "cuMemcpyHtoD", "cuMemFree")
        return sum(count for name, count in self.calls.items() if name.endswith(waiting))

    def _resolve(self, name):
        name = name.decode()
        if hasattr(self, name) and name not in self._callbacks:
            count = len(inspect.signature(getattr(self, name)).parameters)
            self._callbacks[name] = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * count)(
                functools.partial(self._enter, name)
            )
        return ctypes.cast(self._callbacks.get(name, self._unsupported), ctypes.c_void_p).value

    def _enter(self, name, *arguments):
        with self._lock:
            collecting = gc.isenabled()
            gc.disable()  # A finalizer would call the driver from inside the driver.
            try:
                self.calls[name] += 1
                if not self._contexts and not name.startswith(NEEDS_NO_CONTEXT):
                    return INVALID_CONTEXT
                return getattr(self, name)(*arguments) or 0
            except Exception:
                traceback.print_exc()
                return UNKNOWN
            finally:
                if collecting:
                    gc.enable()

    @property
    def _contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def _enqueue(self, stream, work):
        stream = (self._contexts[-1], stream or 1)
        self._queues[stream].append(work(stream) if work is Marker else work)
        queued = self._queues[stream][-1]
        if len(self._queues[stream]) > QUEUE_DEPTH:
            self._drain(stream)
        return queued

    def _drain(self, stream, until=None):
        queue = self._queues[stream]
        while queue and not (until and until.passed):
            work = queue.popleft()
            if isinstance(work, Marker):
                work.passed = True
            else:
                work()
        return ILLEGAL_ADDRESS if self.faults else 0

    def _host(self, address, size):
        ranges = self._ranges_of(self._contexts[-1])
        assert ((ranges[:, 0] <= address) & (address + size <= ranges[:, 1])).any(), "a copy is out of bounds"
        return address - DEVICE_OFFSET

    def _ranges_of(self, context):
        if context not in self._ranges:
            own = [
                (start, start + size)
                for start, (size, owner, _) in self._allocations.items()
                if owner == context
            ]
            self._ranges[context] = np.array(sorted(own), np.uint64).reshape(-1, 2)
        return self._ranges[context]

    def cuInit(self, flags):
        pass

    def cuGetProcAddress(self, name, out, version, flags, status):
        put(out, self._resolve(ctypes.string_at(name)))
        put(status, 0, ctypes.c_int)

    def cuDriverGetVersion(self, out):
        put(out, 13000, ctypes.c_int)

    def cuDeviceGet(self, out, ordinal):
        put(out, low_half(ordinal), ctypes.c_int)

    def cuDeviceGetName(self, out, size, device):
        ctypes.memmove(out, b"emulated\0", 9)

    def cuDeviceGetAttribute(self, out, attribute, device):
        put(out, {75: 9, 76: 0}[low_half(attribute)], ctypes.c_int)  # The compute capability.

    def cuDevicePrimaryCtxRetain(self, out, device):
        put(out, low_half(device) + 1)

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)

    def cuCtxPopCurrent(self, out):
        put(out, self._contexts.pop())

    def cuCtxSynchronize(self):
        for stream in sorted(self._queues, reverse=self.backwards):
            self._drain(stream)
        return ILLEGAL_ADDRESS if self.faults else 0

    def cuPointerGetAttribute(self, out, attribute, address):
        for context in (1, 2):
            ranges = self._ranges_of(context)
            if ((ranges[:, 0] <= address) & (address < ranges[:, 1])).any():
                return put(out, context - 1, ctypes.c_int)
        return INVALID_VALUE

    def cuMemAlloc(self, out, size):
        if self.full or not size:
            return OUT_OF_MEMORY if size else INVALID_VALUE
        memory = np.full(size + 512, 0xFF, np.uint8)  # NaN, in any float that is read before it is written.
        address = -(-memory.ctypes.data // 256) * 256 + DEVICE_OFFSET
        self._allocations[address] = (size, self._contexts[-1], memory)
        self._ranges.clear()
        put(out, address)

    def cuMemFree(self, address):
        del self._allocations[address]
        self._ranges.clear()

    def cuMemHostAlloc(self, out, size, flags):
        self._pinned.append(np.full(size, 0xFF, np.uint8))
        put(out, self._pinned[-1].ctypes.data)

    def cuMemcpyHtoD(self, target, source, size):
        ctypes.memmove(self._host(target, size), source, size)

    def cuMemcpyDtoH(self, target, source, size):
        ctypes.memmove(target, self._host(source, size), size)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self._enqueue(stream, functools.partial(ctypes.memmove, self._host(target, size), source, size))

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self._enqueue(stream, functools.partial(ctypes.memmove, target, self._host(source, size), size))

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self._enqueue(
            stream,
            functools.partial(ctypes.memmove, self._host(target, size), self._host(source, size), size),
        )

    def cuMemsetD8Async(self, target, byte, size, stream):
        self._enqueue(stream, functools.partial(ctypes.memset, self._host(target, size), byte & 255, size))

    def cuStreamCreate(self, out, flags):
        put(out, 0x1000 + self.calls["cuStreamCreate"])

    def cuStreamSynchronize(self, stream):
        return self._drain((self._contexts[-1], stream or 1))

    def cuStreamIsCapturing(self, stream, out):
        put(out, stream in self.capturing, ctypes.c_int)

    def cuStreamWaitEvent(self, stream, event, flags):
        if marker := self._events[event]:
            self._enqueue(stream, lambda: self._drain(marker.stream, marker))

    def cuEventCreate(self, out, flags):
        self._events.append(None)
        put(out, len(self._events) - 1)

    def cuEventDestroy(self, event):
        self._events[event] = None

    def cuEventRecord(self, event, stream):
        self._events[event] = self._enqueue(stream, Marker)

    def cuEventQuery(self, event):
        return NOT_READY if self._events[event] and not self._events[event].passed else 0

    def cuEventSynchronize(self, event):
        return self._drain(self._events[event].stream, self._events[event])

    def cuEventElapsedTime(self, out, start, end):
        """Always a millisecond: this lets the benchmark's code run, and measures nothing."""
        put(out, 1.0, ctypes.c_float)
        return self.cuEventQuery(end)

    def cuModuleLoadData(self, out, image):
        self._kernels.append(_built(self.tamper(ctypes.string_at(image).decode())))
        put(out, len(self._kernels) - 1)

    def cuModuleGetFunction(self, out, module, name):
        put(out, module)

    def cuLaunchKernel(
        self, function, blocks, grid_y, grid_z, threads, block_y, block_z, shared, stream, pointers, extra
    ):
        kernel, context = self._kernels[function], self._contexts[-1]
        if not low_half(blocks) or any(low_half(size) != 1 for size in (grid_y, grid_z, block_y, block_z)):
            return INVALID_VALUE
        row = ctypes.c_uint64 * kernel.argument_count
        arguments = row(
            *(ctypes.c_uint64.from_address(pointer).value for pointer in row.from_address(pointers))
        )

        def run():
            if fault := kernel.run(
                arguments, low_half(blocks), low_half(threads), self._ranges_of(context), self.backwards
            ):
                self.faults.append(fault)

        self.launch_streams.append(stream)
        self._enqueue(stream, run)


_built = functools.cache(Kernel)
