"""The CUDA benchmark: AdamW, checked against the CPU, then timed with device events."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .. import optim
from ..kernels.backends import open_backend
from ..kernels.backends.arrays import allocate_like, on_host
from ..kernels.common.dtypes import numpy_dtype
from ..kernels.common.layout import DEFAULT_STREAM
from ..kernels.interop.buffers import describe
from ..kernels.interop.cuda import require_cuda
from . import peers, report, shapes
from .peers import Arrays, Contender, random_arrays
from .shapes import Shapes
from .timing import Step, race

_STREAMS_MOVED = 7  # Four buffers are read, and three of them written.


def _has_torch() -> bool:
    return peers.installed("torch") and bool(__import__("torch").cuda.is_available())


def _on_gpu(arrays: Arrays) -> list[Any]:
    """As torch tensors if possible, since those are what most users will pass."""
    if _has_torch():
        return [peers.torch_tensor(array, "cuda") for array in arrays]
    backend = open_backend(0, None)
    layouts = [describe(array, "an array").layout._replace(device=0) for array in arrays]
    return [
        allocate_like(backend, layout, layout.dtype, array, 0)
        for layout, array in zip(layouts, arrays, strict=True)
    ]


def _peers(start: Arrays, grads: Arrays) -> Iterator[Contender]:
    if _has_torch():
        yield from peers.torch_optimizers("AdamW", start, grads, None, "cuda")
    if peers.installed("cupy") and start[0].itemsize > 2:
        import cupy

        yield peers.in_place(cupy, "AdamW", start, grads, None)


def _event_clock(driver: Any) -> Callable[[Step, int], float]:
    """Everything timed here runs on the default stream."""
    cu, check = driver.cu, driver.check
    start, end = check(cu.cuEventCreate(0)), check(cu.cuEventCreate(0))

    def clock(step: Step, repeats: int) -> float:
        check(cu.cuEventRecord(start, DEFAULT_STREAM))
        for _ in range(repeats):
            step()
        check(cu.cuEventRecord(end, DEFAULT_STREAM))
        check(cu.cuEventSynchronize(end))
        return float(check(cu.cuEventElapsedTime(start, end)) / 1e3)

    return clock


def measure(driver: Any, work: str, own: Shapes, dtype: str, rounds: int) -> list[dict[str, Any]]:
    start, host_grads = (
        random_arrays(own, numpy_dtype(dtype), seed, scale) for seed, scale in ((0, 0.05), (1, 1.0))
    )
    make = partial(optim.AdamW, **peers.OPTIONS["AdamW"], state_dtype="param", rounding="nearest")
    params, host_params = _on_gpu(start), [array.copy() for array in start]
    ours = Contender(
        "fusestep",
        partial(make().step, params, _on_gpu(host_grads)),
        lambda k: on_host(describe(params[k], "")),
    )
    right, _ = peers.agreeing(ours, list(_peers(start, host_grads)), start)
    cpu_step = make().bind(host_params, host_grads)
    for _ in range(2):
        cpu_step()
    for index, expected in enumerate(host_params):
        # Parameters are below 0.125. A fused multiply-add may tip each of two roundings.
        if not np.allclose(
            ours.param(index).astype("f4"), expected.astype("f4"), 0, 1e-3 if expected.itemsize == 2 else 1e-7
        ):
            raise ValueError(f"{work}, {dtype}: tensor {index} differs from the CPU's result")

    moved = _STREAMS_MOVED * sum(array.nbytes for array in start)
    device = driver.device(0)
    source, target = device.allocate(moved // 2), device.allocate(moved // 2)
    with device.current():
        copy = lambda: driver.check(driver.cu.cuMemcpyDtoDAsync(target, source, moved // 2, DEFAULT_STREAM))  # noqa: E731
        times = race(
            {"device copy": copy, **{c.name: c.step for c in (ours, *right)}}, rounds, _event_clock(driver)
        )
    device.free(source)
    device.free(target)
    return [
        {
            "work": work,
            "dtype": dtype,
            "contender": name,
            "microseconds": round(timing["seconds"] * 1e6, 1),
            "spread": round(timing["spread"], 3),
            "gb_per_s": round(moved / timing["seconds"] / 1e9, 1),
            "share_of_copy": round(times["device copy"]["seconds"] / timing["seconds"], 3),
        }
        for name, timing in times.items()
    ]


def main(arguments: argparse.Namespace) -> None:
    try:
        require_cuda("the benchmark's data")
        from ..kernels.backends.cuda import driver
    except ValueError as error:
        raise ValueError(f"no usable GPU: {error}") from None
    works: dict[str, Shapes] = {"one large tensor": [(1 << (25 if arguments.quick else 26),)]}
    works |= {
        "GPT-2": shapes.gpt2(),
        "ResNet-50": shapes.resnet50(),
        "1,000 tensors of 256": shapes.MANY_SMALL,
    }
    dtypes, rounds = (["float32"], 5) if arguments.quick else (["float32", "bfloat16"], 15)
    jobs = [(f"{work}, {dtype}", (work, own, dtype)) for work, own in works.items() for dtype in dtypes]
    rows = [row for job in report.with_progress(jobs) for row in measure(driver, *job, rounds)]
    name = driver.device(0).name
    report.emit({"gpu": name, "rows": rows}, f"AdamW on {name}\n\n{report.table(rows)}", arguments.json)
