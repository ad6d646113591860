"""Compiles c_trainer.c and hands it AdamW as a C function pointer. No Python runs while it trains."""

import ctypes
import math
import subprocess
import tempfile
from pathlib import Path

from numba import carray, cfunc, types

from fusestep import kernels

BITS, FLOATS = types.CPointer(types.uint16), types.CPointer(types.float32)
STEPS, CLIP_NORM = 1000, 1.0


@cfunc(types.float64(BITS, BITS, FLOATS, FLOATS, types.int64, types.int64, types.int64, types.float64))
def adamw(weights, grads, exp_avg, exp_avg_sq, size, decayed, step, lr):
    p, g, m, v = carray(weights, size), carray(grads, size), carray(exp_avg, size), carray(exp_avg_sq, size)
    norm = kernels.jit.grad_norm(g, dtype="bfloat16")
    if math.isfinite(norm):  # Otherwise the step is skipped.
        scale = CLIP_NORM / max(norm, CLIP_NORM)
        for k, decay in ((slice(0, decayed), 0.01), (slice(decayed, size), 0.0)):
            kernels.jit.adamw(
                p[k],
                g[k],
                m[k],
                v[k],
                step=step,
                lr=lr,
                weight_decay=decay,
                grad_scale=scale,
                dtype="bfloat16",
            )
    return norm


with tempfile.TemporaryDirectory() as folder:
    source, library = Path(__file__).with_suffix(".c"), f"{folder}/trainer.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
    losses = (ctypes.c_float * STEPS)()
    ctypes.CDLL(library).train(adamw.ctypes, ctypes.c_int64(STEPS), losses)
print(f"loss from {losses[0]:.4f} to {losses[-1]:.4f}")
