"""Measure the time that the host spends on queueing a step, with the launches stubbed out."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import kernels, optim
from ..kernels.compiler.routines import address_of_routine, entry_point, routine
from .gpu_arrays import Library
from .loops import Loop
from .shapes import Shapes
from .timing import race


def clock_for(device: Any) -> Callable[[Any, int], float]:
    """Return a clock for host time. Each call starts on an idle GPU, so none waits for room in a queue."""

    def clock(step: Any, repeats: int) -> float:
        seconds = 0.0
        loop = step if isinstance(step, Loop) else Loop(tuple, step, ())
        for _ in range(repeats):
            inputs = loop.inputs()
            device.synchronize()
            start = time.perf_counter()
            loop.step(*inputs)
            seconds += time.perf_counter() - start
        return seconds

    return clock


@routine
def _succeed() -> int:
    return 0


@routine
def _locate_stub() -> int:
    return address_of_routine(_succeed)


@contextlib.contextmanager
def launches_stubbed(driver: Any) -> Iterator[None]:
    functions = driver.queues.DRIVER
    launch_kernel = functions.cuLaunchKernel
    functions.cuLaunchKernel = entry_point(_locate_stub)()
    try:
        yield
    finally:
        functions.cuLaunchKernel = launch_kernel


def _read_interfaces(*lists: list[Any]) -> None:
    for array in itertools.chain(*lists):
        array.__cuda_array_interface__  # noqa: B018


def _loops(make: Callable[[], optim.Optimizer], params: list[Any], sets: list[list[Any]]) -> dict[str, Loop]:
    turns = itertools.cycle(sets)
    rng = np.random.default_rng(0)
    scheduled = make()
    scheduled.lr = optim.schedules.cosine(1e-3, 10**9)

    def new() -> tuple[Any, ...]:
        return params, next(turns)

    def half() -> tuple[Any, ...]:
        return params, [grad if rng.random() < 0.5 else None for grad in next(turns)]

    (skipping := make()).step(*new())
    (clipping := make()).clip_norm = 1.0
    loops = {
        "step, new gradients": Loop(new, make().step, ()),
        "step, new gradients and rate": Loop(new, scheduled.step, ()),
        "step, a new half None": Loop(half, skipping.step, ()),
        "step, new gradients, clip_norm": Loop(new, clipping.step, ()),
        "grad_norm, new gradients": Loop(lambda: (next(turns),), kernels.grad_norm, ()),
    }
    if not type(params[0]).__module__.startswith("torch"):
        loops["reading the interfaces alone"] = Loop(new, _read_interfaces, ())
    return loops


def measure(
    driver: Any, make: Callable[[], optim.Optimizer], own: Shapes, dtype: Any, library: Library, rounds: int
) -> Iterator[dict[str, Any]]:
    params, *sets = ([library.put(np.zeros(shape, dtype)) for shape in own] for _ in range(3))
    with launches_stubbed(driver):
        times = race(_loops(make, params, sets), rounds, clock_for(driver.device(0)))
    for name, timing in times.items():
        yield {
            "call": name,
            "host_us": round(timing["seconds"] * 1e6, 1),
            "spread": round(timing["spread"], 3),
        }
