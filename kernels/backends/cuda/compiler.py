"""Python to PTX with numba-cuda, through the disk cache. It needs no GPU and no driver."""

import contextlib
import importlib.metadata
import os
from collections.abc import Callable, Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...compiler import cache as disk
from ...compiler.lock import compiling

BLOCK = 256  # threads
Capability = tuple[int, int]


@cache
def toolchain() -> tuple[Any, ...]:
    """The compilers' versions. Raises ImportError or ValueError if they cannot be used."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0":
        raise ValueError("Numba's CUDA simulator cannot run these kernels; unset NUMBA_ENABLE_CUDASIM")
    version = importlib.metadata.version("numba-cuda")  # Without it, `numba.cuda` is a deprecated target.
    vars(np).setdefault("row_stack", np.vstack)  # Gone from NumPy 2.5, and needed by numba-cuda 0.30.
    from numba.cuda.cudadrv import nvrtc, nvvm

    try:
        return version, nvvm.NVVM().get_version(), nvrtc.get_supported_ccs()
    except Exception as error:
        raise ValueError(
            "CUDA kernels need NVVM and NVRTC: install the CUDA toolkit, or numba-cuda[cu12] or "
            f"numba-cuda[cu13] to match your driver ({error})"
        ) from None


@contextlib.contextmanager
def _aimed_at(capability: Capability) -> Iterator[None]:
    """numba-cuda compiles nested functions for the current GPU, which may be another one, or none."""
    from numba.cuda import dispatcher

    original = dispatcher.get_current_device
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    try:
        yield
    finally:
        dispatcher.get_current_device = original


def compile_ptx(
    build: Callable[[], Any],
    arguments: tuple[Any, ...],
    capability: Capability,
    *identity: object,
    cacheable: bool = True,
    blocks: int = 4,
) -> str:
    """The `@cuda.jit` kernel `build()`, which `identity` and the library's own source must fully describe.

    `blocks` should fit on a multiprocessor together. Without that bound, ptxas spills to fit in one more.
    """
    key = disk.key("ptx", identity, capability, toolchain())
    if cacheable and (saved := disk.load(key)):
        return saved.decode()
    if capability < min(toolchain()[-1]):
        raise ValueError(
            "the installed CUDA compilers do not support a GPU of compute capability {}.{}; "
            "those of numba-cuda[cu12] go back to 5.0".format(*capability)
        )
    from numba import cuda

    with compiling(), _aimed_at(capability):
        ptx: str = cuda.compile_ptx(build().py_func, arguments, cc=capability, launch_bounds=(BLOCK, blocks))[
            0
        ]
    if cacheable:
        disk.save(key, ptx.encode())
    return ptx
