"""Measurements that need a new process: the time to a first step, and peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from typing import Any

from .peers import installed
from .timing import summary

_FIRST_STEP = """
import numpy as np
from fusestep import optim
optim.AdamW().step(np.ones(1000, "f4"), np.ones(1000, "f4"))
"""
_TORCH_FIRST_STEP = """
import torch
param = torch.ones(1000)
param.grad = torch.ones(1000)
torch.optim.AdamW([param], fused=True).step()
"""
_PEAK_MEMORY = """
import re, sys
from functools import partial
import numpy as np
from fusestep import optim
from fusestep.bench import shapes

def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def steps(own):
    params, grads = ([np.ones(shape, "f4") for shape in own] for _ in range(2))
    step = partial(optim.AdamW(clip_norm=1.0).step, params, grads)
    if sys.argv[2] == "True":
        import torch
        from fusestep.optim.torch import AdamW

        tensors = [*map(torch.from_numpy, params)]
        for tensor, grad in zip(tensors, grads):
            tensor.grad = torch.from_numpy(grad)
        step = AdamW(tensors, clip_norm=1.0).step
    for _ in range(3):
        step()
    return 4 * sum(param.nbytes for param in params)

steps([(1 << 19,)])  # Loads the kernels and starts the threads.
open("/proc/self/clear_refs", "w").write("5")
before = resident("VmRSS")
buffers = steps(shapes.gpt2_blocks(int(sys.argv[1])))
print(buffers, resident("VmHWM") - before - buffers)
"""


def _run(code: str, *arguments: str, **environment: str) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode:
        raise OSError(f"a measuring process failed: {done.stderr.strip()}")
    return time.perf_counter() - start, done.stdout


def start_up(rounds: int) -> dict[str, Any]:
    samples: dict[str, list[float]] = {}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for name in ("cold cache", "warm cache"):
                samples.setdefault(name, []).append(_run(_FIRST_STEP, FUSESTEP_CACHE_DIR=cache)[0])
        if installed("torch"):
            samples.setdefault("torch", []).append(_run(_TORCH_FIRST_STEP)[0])
    return {"times": {name: summary(own) for name, own in samples.items()}}


def peak_memory(blocks: int, as_torch: bool = False) -> dict[str, Any]:
    """Return the bytes in a step's buffers, and the peak memory above that. This works only on Linux."""
    buffers, extra = map(int, _run(_PEAK_MEMORY, str(blocks), str(as_torch))[1].split())
    return {"buffer_bytes": buffers, "extra_bytes": extra}
