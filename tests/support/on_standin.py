"""`python -m fusestep.bench` over the stand-in driver. Its host times are real; its device times are not.

PYTHONPATH=tests python -m support.on_standin cuda --only host
"""

import contextlib

import pytest

from fusestep.bench import __main__ as bench, gpu_arrays, peers
from fusestep.kernels.formats.dtypes import FLOATS

from . import devices


def add_torch(monkeypatch):
    if peers.installed("torch"):
        convert, others = devices.torch_on_the_standin(monkeypatch), gpu_arrays.libraries()
        torch = gpu_arrays.Library(
            lambda array: convert(gpu_arrays.InterfaceOnly(array)), contextlib.nullcontext, FLOATS
        )
        monkeypatch.setattr(gpu_arrays, "libraries", lambda: others | {"torch": torch})


def main():
    devices.emulated_driver()
    add_torch(pytest.MonkeyPatch())
    bench.main()


if __name__ == "__main__":
    main()
