"""The CUDA benchmark: steps that are checked against the CPU, then timed on the device and on the host."""

import argparse
import ctypes
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..kernels.arrays.cuda import driver_function
from ..kernels.formats.dtypes import numpy_dtype
from ..kernels.formats.layout import DEFAULT_STREAM
from . import cuda_host, formats, gpu_arrays, peers, report, shapes
from .algorithms import IN_SCALAR_PEER
from .formats import Format
from .peers import Arrays, Contender, random_arrays
from .shapes import Shapes
from .timing import Step, Timing, race, ratio

Row = dict[str, Any]
_COPY = "device copy"
_HOST_BOUND_SHARE = 0.9
_NOTES = (
    f"`limit` is `host` where the host spends at least {_HOST_BOUND_SHARE:.0%} of `device_us` in the step, "
    "queueing or waiting. The kernels alone may be much faster than such a row. Each peer keeps its state in "
    "its own default format, so bandwidth is given only for ours."
)


def _peers(
    device: Any, name: str, form: Format, slots: list[str], start: Arrays, grads: Arrays, may_compile: bool
) -> Iterator[Contender]:
    if torch_device := gpu_arrays.torch_device():
        yield from peers.torch_optimizers(name, start, grads, form.clip_norm, torch_device)
        if form.state_dtype == "8bit":
            yield from peers.in_eight_bits(name, start, grads, form.clip_norm, may_compile, torch_device)
    if start[0].itemsize > 2 and not form.has_narrow_state:
        from . import cuda_scalar

        if peers.installed("cupy") and name in peers.BY_HAND:
            yield peers.in_place(__import__("cupy"), name, start, grads, form.clip_norm)
        if name.lower() in IN_SCALAR_PEER and not form.clip_norm:
            yield cuda_scalar.contender(device, name.lower(), peers.options_of(name), slots, start, grads)


def _event_clock(driver: Any) -> Callable[[Step, int], float]:
    """Return a clock that uses CUDA events. They go on the default stream, where all the timed work runs."""
    cu = driver.cu
    check = driver.check
    start = check(cu.cuEventCreate(0))
    end = check(cu.cuEventCreate(0))
    # cuda-bindings 13 asks for a version of this function that drivers before CUDA 12.8 lack.
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    elapsed_time = signature(driver_function("cuEventElapsedTime"))

    def clock(step: Step, repeats: int) -> float:
        check(cu.cuEventRecord(start, DEFAULT_STREAM))
        for _ in range(repeats):
            step()
        check(cu.cuEventRecord(end, DEFAULT_STREAM))
        check(cu.cuEventSynchronize(end))
        milliseconds = ctypes.c_float()
        check((cu.CUresult(elapsed_time(ctypes.byref(milliseconds), int(start), int(end))),))
        return milliseconds.value / 1e3

    return clock


def _options_to_match_torch(name: str) -> dict[str, str]:
    """torch's Muon always multiplies in bfloat16, as our torch class does on a GPU, so ours must here."""
    return {"ns_dtype": "bfloat16"} if name == "Muon" and gpu_arrays.torch_device() else {}


def _require_alike(ours: Contender, expected: Arrays, start: Arrays, is_coarse: bool) -> None:
    for index, (right, before) in enumerate(zip(expected, start, strict=True)):
        values = right.astype("f4")
        # A fused multiply-add may flip each of a weight's two roundings.
        tolerance = np.abs(values).max() * (2**-6 if right.itemsize == 2 else 1e-6)
        if is_coarse:  # It may also flip that of an 8-bit moment, which changes a step by up to an eighth.
            tolerance += np.abs(values - before.astype("f4")).max() / 8
        if not np.abs(ours.param(index).astype("f4") - values).max() <= tolerance:
            raise ValueError(f"tensor {index} differs from the CPU's result")


def measure(driver: Any, tensors: Shapes, name: str, form: Format, quick: bool) -> Iterator[Row]:
    rounds = _rounds(quick)
    device = driver.device(0)
    make = partial(form.optimizer, name, **_options_to_match_torch(name))
    start = random_arrays(tensors, numpy_dtype(form.dtype), 0, 0.05)
    host_grads = random_arrays(tensors, numpy_dtype(form.dtype), 1, 1.0)
    host_params = [array.copy() for array in start]
    on_cpu = make()
    torch = gpu_arrays.libraries().get("torch")
    put = torch.put if torch else gpu_arrays.own_array
    params = [*map(put, start)]
    step = partial(make().step, params, [*map(put, host_grads)])
    ours = Contender("fusestep", step, lambda k: gpu_arrays.read(params[k]))
    for _ in range(2):
        on_cpu.step(host_params, host_grads)
        ours.step()
    is_coarse = form.has_narrow_state or name == "Muon"
    _require_alike(ours, host_params, start, is_coarse)

    # A step reads and writes the weights and the state. It reads the gradients, and twice if it clips.
    state_bytes = sum(array.nbytes for slots in on_cpu.state.values() for array in slots.values())
    moved = (4 if form.clip_norm else 3) * sum(array.nbytes for array in start) + 2 * state_bytes
    source = device.allocate(moved // 2)
    target = device.allocate(moved // 2)
    try:
        with device.current():
            clock = _event_clock(driver)
            copy = partial(driver.cu.cuMemcpyDtoDAsync, target, source, moved // 2, DEFAULT_STREAM)
            times = race({_COPY: lambda: driver.check(copy()), ours.name: ours.step}, rounds, clock)
    finally:
        device.free(source)
        device.free(target)
    for contender, timing in times.items():
        yield _row(contender, timing) | {
            "gb_per_s": round(moved / timing["seconds"] / 1e9, 1),
            "share_of_copy": round(ratio(times[_COPY], timing), 3),
            **(_host_cells(device, ours, timing, rounds) if contender == ours.name else {}),
        }

    # One peer at a time is on the card, since all of them together would take 14 GB for GPT-2.
    on_the_cpu = Contender("fusestep", lambda: None, host_params.__getitem__)
    for peer in _peers(device, name, form, [*on_cpu.state["0"]], start, host_grads, may_compile=not quick):
        if peers.agrees(on_the_cpu, peer, start, is_coarse):
            with device.current():
                beside = race({ours.name: ours.step, peer.name: peer.step}, rounds, clock)
            yield {
                **_row(peer.name, beside[peer.name]),
                **_host_cells(device, peer, beside[peer.name], rounds),
                "our_speed_up": round(ratio(beside[peer.name], beside[ours.name]), 2),
            }
        else:
            yield {"contender": peer.name, "left out": "its result differs from the CPU's"}
        del peer
        gpu_arrays.free_unused_memory()


def _rounds(quick: bool) -> int:
    return 5 if quick else 15


def _row(contender: str, timing: Timing) -> Row:
    return {
        "contender": contender,
        "device_us": round(timing["seconds"] * 1e6, 1),
        "spread": round(timing["spread"], 3),
    }


def _host_cells(device: Any, contender: Contender, on_device: Timing, rounds: int) -> Row:
    """Time the host's part. Events also count the time in which the GPU idles, waiting for a launch."""
    (on_host,) = race({contender.name: contender.step}, rounds, cuda_host.clock_for(device)).values()
    is_host_bound = on_host["seconds"] >= _HOST_BOUND_SHARE * on_device["seconds"]
    return {"host_us": round(on_host["seconds"] * 1e6, 1), "limit": "host" if is_host_bound else "device"}


def _jobs(
    driver: Any, arguments: argparse.Namespace
) -> Iterator[tuple[str, Row, Callable[[], Iterator[Row]]]]:
    for algorithm in arguments.algorithm if arguments.only != "host" else ():
        name = peers.CLASSES[algorithm].__name__
        label = f"{algorithm} (bfloat16 products)" if _options_to_match_torch(name) else algorithm
        for work in arguments.shapes or shapes.models_for(algorithm):
            tensors = shapes.for_algorithm(work, algorithm)
            for form in formats.chosen(arguments, algorithm):
                run = partial(measure, driver, tensors, name, form, arguments.quick)
                yield "rows", {"algorithm": label, "work": work, "format": str(form)}, run
    algorithm = arguments.algorithm[0]
    form = formats.chosen(arguments, algorithm)[0]
    make = partial(form.optimizer, peers.CLASSES[algorithm].__name__)
    for work in (arguments.shapes or ["resnet50", "gpt2"]) if arguments.only != "device" else ():
        job = (driver, make, shapes.for_algorithm(work, algorithm), numpy_dtype(form.dtype))
        for name, library in gpu_arrays.libraries().items():
            if form.dtype in library.dtypes and not library.put_param:
                run = partial(cuda_host.measure, *job, library, _rounds(arguments.quick))
                yield "host", {"work": work, "arrays": name}, run


def _rows_until_failure(run: Callable[[], Iterator[Row]]) -> Iterator[Row]:
    """Turn an error, such as a wrong result or a full GPU, into a row, so that the other jobs still run."""
    try:
        yield from run()
    except Exception as error:
        yield {"FAILED": f"{type(error).__name__}: {error}"}


def _plot(name: str, rows: list[Row], file: str) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if "host_us" in row]
    figure = Figure(figsize=(14, 1.5 + len(rows) / 4), layout="constrained")
    titles = {
        "share_of_copy": "share of copy bandwidth",
        "our_speed_up": "peer's time / ours",
        "host_us": "host time (µs)",
    }
    for axes, (column, title) in zip(figure.subplots(1, 3, sharey=True), titles.items(), strict=True):
        for place, row in enumerate(rows):
            if column in row:
                colour = "tab:blue" if row["contender"] == "fusestep" else "tab:gray"
                hatch = "//" if row["limit"] == "host" else None
                axes.bar_label(axes.barh(place, row[column], color=colour, hatch=hatch), padding=3)
        axes.set(xlabel=title, ylim=(max(len(rows), 1) - 0.5, -0.5), xmargin=0.25)
    labels = ["{algorithm}, {work}, {format}: {contender}".format(**row) for row in rows]
    figure.axes[0].set_yticks(range(len(rows)), labels)
    figure.suptitle(f"{name}. The host is the limit where a bar is hatched.")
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
        for row in _rows_until_failure(run):  # Each is shown at once, in case the run is cut short.
            results[section].append(labels | row)
            report.show_row(row)
        report.save(results, arguments.json)
        gpu_arrays.free_unused_memory()
    titles = {"rows": "Beside the peers", "host": "On the host, with launches stubbed out"}
    tables = [f"### {title}\n\n{report.table(results[key])}" for key, title in titles.items() if results[key]]
    notes = [_NOTES] if results["rows"] else []
    report.emit(results, "\n\n".join([results["gpu"], *tables, *notes]), arguments.json)
    if arguments.plot:
        _plot(results["gpu"], results["rows"], arguments.plot)
    if any("FAILED" in row for key in titles for row in results[key]):
        sys.exit(1)
