"""Compiles Python to PTX with numba-cuda, through the disk cache. This needs no GPU and no driver."""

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
from ...compiler.log import kernel_name, logged

BLOCK = 256  # threads in a block
Capability = tuple[int, int]


@cache
def toolchain() -> tuple[Any, ...]:
    """Return the compilers' versions and targets. Raise ImportError or ValueError if they cannot be used."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0":
        raise ValueError("Numba's CUDA simulator cannot run these kernels; unset NUMBA_ENABLE_CUDASIM")
    version = importlib.metadata.version("numba-cuda")  # Without it, `numba.cuda` is a deprecated target.
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs this, and NumPy 2.5 lacks it.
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
    """Make nested functions compile for `capability`. numba-cuda would use the current GPU's, if any."""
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
    subject: str = "",
) -> str:
    """Return the PTX of the `@cuda.jit` kernel that `build()` returns.

    `identity` and fusestep's source must fully describe the kernel. `blocks` is the number of blocks that
    should fit on a multiprocessor together. Without that bound, ptxas spills registers to fit in one more.
    `subject` says in the log what the kernel is for.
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

    with compiling(), _aimed_at(capability), logged(kernel_name("CUDA", identity, subject)):
        ptx: str
        ptx, _ = cuda.compile_ptx(build().py_func, arguments, cc=capability, launch_bounds=(BLOCK, blocks))
    if cacheable:
        disk.save(key, ptx.encode())
    return ptx
