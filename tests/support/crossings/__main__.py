"""Soak the crossings: PYTHONPATH=tests python -m support.crossings MINUTES [FIRST_SEED]."""

import collections
import itertools
import sys
import time
import traceback

import ml_dtypes  # noqa: F401 (lets NumPy find "bfloat16" by name)

from .. import devices
from .machine import run
from .subjects import Plain, Torch

minutes, first_seed = float(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 1000
devices.emulated_driver()
end, runs = time.monotonic() + 60 * minutes, collections.Counter()
for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first_seed)):
    kinds = {"plain": (seed, Plain, devices.Cpu()), "torch": (seed, Torch, devices.Cpu())}
    if not seed % 10:  # The emulator compiles ten times as slowly.
        kinds["emulated GPU"] = (seed // 10, Plain, devices.Gpu())
    for name, arguments in kinds.items():
        try:
            runs[name] += run(*arguments, 60)
        except Exception:
            traceback.print_exc()
            runs["FAILED"] += 1
print(f"Up to seed {seed}: {dict(runs)}")
sys.exit(runs["FAILED"] > 0)
