"""Compiles c_trainer.c in float32 and bfloat16, and hands it AdamW as a C function pointer in two ways."""

import ctypes
import functools
import math
import signal
import subprocess
import tempfile
import traceback
from pathlib import Path

from numba import carray, cfunc, types

from fusestep import kernels

FAILED, APPLIED, SKIPPED = range(3)  # as in c_trainer.c
BATCHES, CLIP_NORM, WEIGHT_DECAY = 2000, 1.0, 0.01


def python_step(dtype):
    """Return a callback to the kernel function, which has threads, clipping and every format."""

    @functools.cache  # The arena never moves, so its views are made once.
    def tensors(address, dtype, size, decayed):
        flat = kernels.view(address, dtype, size)
        return [flat[:decayed], flat[decayed:]]

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3, ctypes.c_double)
    def adamw(weights, grads, exp_avg, exp_avg_sq, size, decayed, step, lr):
        try:
            result = kernels.adamw(
                tensors(weights, dtype, size, decayed),
                tensors(grads, dtype, size, decayed),
                tensors(exp_avg, "float32", size, decayed),
                tensors(exp_avg_sq, "float32", size, decayed),
                step=step,
                lr=lr,
                weight_decay=[WEIGHT_DECAY, 0],
                clip_norm=CLIP_NORM,
            )
            return APPLIED if result.applied else SKIPPED
        except BaseException:  # If it escaped, ctypes would hand C an undefined status.
            traceback.print_exc()
            return FAILED

    return adamw


def compiled_step(dtype):
    """Return a step that runs no Python. If it raises, Numba prints the error and returns 0, or FAILED."""
    half = dtype if dtype == "bfloat16" else None
    reals = types.CPointer(types.uint16 if half else types.float32)
    floats = types.CPointer(types.float32)

    @cfunc(types.intc(reals, reals, floats, floats, types.int64, types.int64, types.int64, types.float64))
    def adamw(weights, grads, exp_avg, exp_avg_sq, size, decayed, step, lr):
        p, g = carray(weights, size), carray(grads, size)
        m, v = carray(exp_avg, size), carray(exp_avg_sq, size)
        norm = kernels.jit.grad_norm(g, dtype=half)
        if not math.isfinite(norm):
            return SKIPPED
        for k, decay in ((slice(0, decayed), WEIGHT_DECAY), (slice(decayed, size), 0.0)):
            kernels.jit.adamw(
                p[k],
                g[k],
                m[k],
                v[k],
                step=step,
                lr=lr,
                weight_decay=decay,
                grad_scale=CLIP_NORM / max(norm, CLIP_NORM),
                seed=k.start,  # Each tensor gets its own noise for rounding.
                dtype=half,
            )
        return APPLIED

    return adamw.ctypes


def train(step, dtype, lr=0.003):
    """Run the C trainer, and return the loss of each batch."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/trainer.so"
        flags = ["-O2", "-shared", "-fPIC", f"-D{dtype.upper()}"]
        subprocess.run(["cc", *flags, source, "-o", library, "-lm"], check=True)
        losses = (ctypes.c_float * BATCHES)()
        if ctypes.CDLL(library).train(step, ctypes.c_int64(BATCHES), ctypes.c_double(lr), losses):
            raise RuntimeError("a step failed, so the trainer has stopped")
    return losses[:]


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Otherwise Ctrl-C could be lost on the way into a callback.
    for make_step in (python_step, compiled_step):
        for dtype in ("float32", "bfloat16"):
            losses = train(make_step(dtype), dtype)
            print(f"{make_step.__name__}, {dtype}: loss from {losses[0]:.5f} to {losses[-1]:.5f}")
