"""`python -m fusestep.bench` over the stand-in driver. Its host times are real; its device times are not.
torch's own code, such as the peers and the checks of the torch classes, runs on the CPU.

PYTHONPATH=tests python -m support.on_standin cuda --only host
"""

import contextlib

import numpy as np
import pytest

from fusestep.bench import __main__ as bench, gpu_arrays, peers
from fusestep.kernels.arrays import products
from fusestep.kernels.formats.dtypes import FLOATS

from . import devices


def add_torch(monkeypatch):
    """Offer real CUDA tensors over the stand-in's memory. On a side stream, their values arrive late."""
    import torch

    convert = devices.torch_on_the_standin(monkeypatch)
    current = torch.cuda.current_stream(0)

    def put(array):
        source = gpu_arrays.InterfaceOnly(array)
        if not current.cuda_stream:
            return convert(source)
        late = convert(gpu_arrays.InterfaceOnly(np.full_like(array, np.nan)))
        late.source = source
        driver = gpu_arrays.open_gpu()
        with driver.device(0).current():
            addresses = (each.__cuda_array_interface__["data"][0] for each in (late.memory, source))
            driver.check(driver.cu.cuMemcpyDtoDAsync(*addresses, array.nbytes, current.cuda_stream))
        return late

    @contextlib.contextmanager
    def side_stream():
        with gpu_arrays.raw_stream() as stream, monkeypatch.context() as patch:
            patch.setattr(current, "cuda_stream", stream)
            yield

    libraries = gpu_arrays.libraries() | {"torch": gpu_arrays.Library(put, side_stream, FLOATS)}
    monkeypatch.setattr(gpu_arrays, "libraries", lambda: libraries)
    monkeypatch.setattr(gpu_arrays, "torch_device", lambda: "cpu")
    # torch's CPU build cannot multiply these tensors, so Muon takes them to the host.
    monkeypatch.setattr(products, "is_torch", lambda array: torch.is_tensor(array) and array.is_cpu)


def set_up():
    devices.emulated_driver()
    if peers.installed("torch"):
        add_torch(pytest.MonkeyPatch())


def main():
    set_up()
    bench.main()


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # This is a worker of `check --jobs`.
    set_up()
