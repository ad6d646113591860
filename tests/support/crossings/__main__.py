"""Soak the crossings: PYTHONPATH=tests python -m support.crossings MINUTES [FIRST_SEED]."""

import collections
import itertools
import sys
import time

import ml_dtypes  # noqa: F401 (lets NumPy find "bfloat16" by name)

from .. import devices
from .machine import run
from .subjects import Plain, Torch

minutes, first_seed = float(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 1000
devices.emulated_driver()
end, runs = time.monotonic() + 60 * minutes, collections.Counter()
for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first_seed)):
    runs["plain"] += run(seed, Plain, devices.Cpu(), 60)
    runs["torch"] += run(seed, Torch, devices.Cpu(), 60)
    if not seed % 10:  # The emulator compiles ten times as slowly.
        runs["emulated GPU"] += run(seed // 10, Plain, devices.Gpu(), 60)
print(f"All agree, up to seed {seed}: {dict(runs)}")
