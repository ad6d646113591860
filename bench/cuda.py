"""The CUDA benchmark: steps that are checked against the CPU, then timed on the device and on the host."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .. import optim
from ..kernels.formats.dtypes import numpy_dtype
from ..kernels.formats.layout import DEFAULT_STREAM
from ..optim.optimizer import stepper_of
from . import cuda_host, gpu_arrays, peers, report, shapes
from .algorithms import IN_SCALAR_PEER
from .peers import Arrays, Contender, random_arrays
from .shapes import Shapes
from .timing import Step, Timing, race, ratio

Row = dict[str, Any]
_COPY = "device copy"


def _optimizer(algorithm: str) -> optim.Optimizer:
    cls = peers.CLASSES[algorithm]
    opt: optim.Optimizer = cls(**peers.options_of(cls.__name__), state_dtype="param", rounding="nearest")
    stepper_of(opt).silenced.add("float16")  # The peers keep their state in it too.
    return opt


def _peers(
    device: Any, algorithm: str, slots: list[str], start: Arrays, grads: Arrays
) -> Iterator[Contender]:
    name = peers.CLASSES[algorithm].__name__
    if gpu_arrays.has_torch():
        yield from peers.torch_optimizers(name, start, grads, None, "cuda")
    if start[0].itemsize > 2:
        from . import cuda_scalar

        if peers.installed("cupy") and name in peers.BY_HAND:
            yield peers.in_place(__import__("cupy"), name, start, grads, None)
        if algorithm in IN_SCALAR_PEER:
            yield cuda_scalar.contender(device, algorithm, peers.options_of(name), slots, start, grads)


def _event_clock(driver: Any) -> Callable[[Step, int], float]:
    """Return a clock that uses CUDA events. They go on the default stream, where all the timed work runs."""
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


def measure(driver: Any, own: Shapes, dtype: str, rounds: int, algorithm: str) -> Iterator[Row]:
    start, host_grads = (
        random_arrays(own, numpy_dtype(dtype), seed, scale) for seed, scale in ((0, 0.05), (1, 1.0))
    )
    host_params, on_cpu, device = [array.copy() for array in start], _optimizer(algorithm), driver.device(0)
    for _ in range(2):
        on_cpu.step(host_params, host_grads)
    put = partial(peers.torch_tensor, device="cuda") if gpu_arrays.has_torch() else gpu_arrays.own_array
    params, slots = [*map(put, start)], [*on_cpu.state["0"]]
    step = partial(_optimizer(algorithm).step, params, [*map(put, host_grads)])
    ours = Contender("fusestep", step, lambda k: gpu_arrays.read(params[k]))
    for _ in range(2):
        ours.step()
    for index, expected in enumerate(host_params):
        # A fused multiply-add may flip each of two roundings.
        tolerance = np.abs(expected.astype("f4")).max() * (2**-6 if expected.itemsize == 2 else 1e-6)
        if not np.allclose(ours.param(index).astype("f4"), expected.astype("f4"), 0, tolerance):
            raise ValueError(f"{algorithm}, {dtype}: tensor {index} differs from the CPU's result")

    state_bytes = sum(array.nbytes for own in on_cpu.state.values() for array in own.values())
    moved = 3 * sum(array.nbytes for array in start) + 2 * state_bytes  # Only the gradient is not written.
    source, target = device.allocate(moved // 2), device.allocate(moved // 2)
    try:
        with device.current():
            copy = partial(driver.cu.cuMemcpyDtoDAsync, target, source, moved // 2, DEFAULT_STREAM)
            times = race(
                {_COPY: lambda: driver.check(copy()), ours.name: ours.step}, rounds, _event_clock(driver)
            )
            on_host = race({ours.name: ours.step}, rounds, cuda_host.clock_for(device))
    finally:
        device.free(source)
        device.free(target)
    yield from _rows(times, on_host, moved, times[_COPY]["seconds"])

    # One peer at a time is on the card, since all of them together would take 14 GB for GPT-2.
    on_the_cpu = Contender("fusestep", lambda: None, host_params.__getitem__)
    for peer in _peers(device, algorithm, slots, start, host_grads):
        if peers.agrees(on_the_cpu, peer, start, is_coarse=algorithm == "muon"):
            steps = {ours.name: ours.step, peer.name: peer.step}
            with device.current():
                beside = race(steps, rounds, _event_clock(driver))
                on_host = race({peer.name: peer.step}, rounds, cuda_host.clock_for(device))
            (row,) = _rows({peer.name: beside[peer.name]}, on_host, moved, times[_COPY]["seconds"])
            yield row | {"our_speed_up": round(ratio(beside[peer.name], beside[ours.name]), 2)}
            del steps
        else:
            report.show_row({"contender": peer.name, "left out": "its result differs from the CPU's"})
        del peer
        gpu_arrays.free_unused_memory()


def _rows(
    times: dict[str, Timing], on_host: dict[str, Timing], moved: int, copy_seconds: float
) -> Iterator[Row]:
    for name, timing in times.items():
        yield {
            "contender": name,
            "device_us": round(timing["seconds"] * 1e6, 1),
            "spread": round(timing["spread"], 3),
            "gb_per_s": round(moved / timing["seconds"] / 1e9, 1),
            "share_of_copy": round(copy_seconds / timing["seconds"], 3),
            **({"host_us": round(on_host[name]["seconds"] * 1e6, 1)} if name in on_host else {}),
        }


def _jobs(
    driver: Any, arguments: argparse.Namespace
) -> Iterator[tuple[str, Row, Callable[[], Iterator[Row]]]]:
    rounds = 5 if arguments.quick else 15
    for work in (arguments.shapes or shapes.MODELS) if arguments.only != "host" else ():
        for algorithm in arguments.algorithm:
            for dtype in arguments.dtype or ["float32", *["bfloat16"] * (not arguments.quick)]:
                run = partial(
                    measure, driver, shapes.for_algorithm(work, algorithm), dtype, rounds, algorithm
                )
                yield "rows", {"algorithm": algorithm, "work": work, "dtype": dtype}, run
    make, dtype = partial(_optimizer, arguments.algorithm[0]), (arguments.dtype or ["float32"])[0]
    for work in (arguments.shapes or ["resnet50", "gpt2"]) if arguments.only != "device" else ():
        own = shapes.for_algorithm(work, arguments.algorithm[0])
        for name, library in gpu_arrays.libraries().items():
            if dtype in library.dtypes and not library.put_param:
                run = partial(cuda_host.measure, driver, make, own, numpy_dtype(dtype), library, rounds)
                yield "host", {"work": work, "arrays": name}, run


def _plot(name: str, rows: list[Row], file: str) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["contender"] != _COPY]
    figure = Figure(figsize=(11, 1.5 + len(rows) / 4), layout="constrained")
    labels = ["{algorithm}, {work}, {dtype}: {contender}".format(**row) for row in rows]
    colours = ["tab:blue" if row["contender"] == "fusestep" else "tab:gray" for row in rows]
    titles = {"share_of_copy": "share of copy bandwidth", "host_us": "host time (µs)"}
    for axes, (column, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        axes.bar_label(axes.barh(labels, [row[column] for row in rows], color=colours), padding=3)
        axes.set(xlabel=title, ylim=(len(rows) - 0.5, -0.5), xmargin=0.15)
    figure.suptitle(name)
    figure.savefig(file, dpi=100)


def main(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        import matplotlib  # noqa: F401 (If it is missing, fail before measuring.)

        if arguments.only == "host":
            raise ValueError("--plot draws the device's rows, which --only host leaves out")
    driver = gpu_arrays.open_gpu()
    results: dict[str, Any] = {"gpu": driver.device(0).name, "rows": [], "host": []}
    jobs = [(", ".join(job[1].values()), job) for job in _jobs(driver, arguments)]
    for section, labels, run in report.with_progress(jobs):
        for row in run():  # Each is shown at once, in case a later one runs out of memory.
            results[section].append(labels | row)
            report.show_row(row)
        gpu_arrays.free_unused_memory()
    titles = {"rows": "Beside the peers", "host": "On the host, with launches stubbed out"}
    tables = [f"### {title}\n\n{report.table(results[key])}" for key, title in titles.items() if results[key]]
    report.emit(results, "\n\n".join([results["gpu"], *tables]), arguments.json)
    if arguments.plot:
        _plot(results["gpu"], results["rows"], arguments.plot)
