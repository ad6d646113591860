"""A stand-in for CuPy whose arrays are in the emulated GPU's memory, and which counts its waits.

Each operation runs in the order of the stream that it is on. Each read by the host, and each upload from
pageable memory, is added to the stand-in driver's waits.
"""

import functools

import numpy as np

from fusestep.kernels.arrays.views import flat_view

from . import devices, libraries
from .ptx import DEVICE_OFFSET

_POOL_BYTES = 8 << 20
_READS = ("item", "tolist", "tobytes", "__array__", "__bool__", "__float__", "__int__", "__index__")


def cupy(monkeypatch, driver):
    """Install the stand-in, whose current stream is the default one."""
    module = libraries.cupy(monkeypatch)
    pool = devices.Gpu().full(_POOL_BYTES, 0, "u1")
    unused = flat_view(pool.start - DEVICE_OFFSET, _POOL_BYTES, "uint8")

    def unwrap(value):
        if isinstance(value, np.ndarray | list):
            driver.calls["CuPy's pageable cuMemcpyHtoD"] += 1
        if type(value) is tuple:
            return tuple(map(unwrap, value))
        return value.values if isinstance(value, Array) else value

    def run(function, *arguments, **keywords):
        with pool.device.current(), driver:
            driver.cuStreamSynchronize(
                1
            )  # A direct call, which is not counted, stands for the stream's order.
        result = function(*unwrap(arguments), **{name: unwrap(value) for name, value in keywords.items()})
        return Array(result) if isinstance(result, np.ndarray | np.generic) else result

    class Array(np.lib.mixins.NDArrayOperatorsMixin):
        def __init__(self, values):
            self.values = values

        @property
        def __cuda_array_interface__(self):
            address = self.values.ctypes.data + DEVICE_OFFSET
            return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": (address, False)}

        def __array_ufunc__(self, ufunc, method, *arguments, **keywords):
            return run(getattr(ufunc, method), *arguments, **keywords)

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            found = getattr(self.values, name)
            return functools.partial(run, found) if callable(found) else found

        def __getitem__(self, key):
            return run(self.values.__getitem__, key)

        def __setitem__(self, key, value):
            run(self.values.__setitem__, key, value)

        def __len__(self):
            return len(self.values)

    def read(array, name, *arguments, **keywords):
        driver.calls["CuPy's cuMemcpyDtoH"] += 1
        result = run(getattr(array.values, name), *arguments, **keywords)
        return result.values if isinstance(result, Array) else result

    def empty(size, dtype):
        nonlocal unused
        assert dtype == "uint8" and size <= len(unused)
        taken = unused[:size]
        unused = unused[-(-size // 256) * 256 :]
        return Array(taken)

    for name in _READS:
        setattr(Array, name, functools.partialmethod(read, name))
    for name, value in vars(np).items():
        if callable(value) and not isinstance(value, type) and not name.startswith("_"):
            setattr(module, name, functools.partial(run, value))
    module.empty = empty
    return module
