"""The CPU benchmark. It times the public `opt.step(params, grads)`."""

import argparse
import importlib.metadata
import math
import os
import platform
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numba.core.registry import cpu_target

from .. import kernels, optim
from ..kernels.backends.cpu.pool import usable_cores
from ..kernels.formats.dtypes import numpy_dtype
from ..optim.optimizer import stepper_of
from . import (
    broadcast,
    compiled,
    cpu_report,
    features,
    footprint,
    formats,
    growth,
    loops,
    peers,
    raw,
    report,
    shapes,
    sharded,
    torch_rows,
)
from .formats import Format
from .peers import Contender, random_arrays
from .roofline import in_turn, roofline
from .shapes import Shapes
from .timing import Step, race

Row = dict[str, Any]
_FLOAT32 = Format()
# These are the slots that each algorithm's reduction pass reads.
_REDUCING = {
    "lamb": ("exp_avg", "exp_avg_sq"),
    "lars": (),
    "prodigy": ("s", "p0"),
    "cautiousadamw": ("exp_avg",),
    "stableadamw": ("exp_avg_sq",),
}
_IGNORE_WEIGHTS = ("cautiousadamw", "stableadamw")  # in that pass
_WITH_PEERS = (
    "ADOPT",
    "Adan",
    "AdaBelief",
    "CautiousAdamW",
    "StableAdamW",
    "LAMB",
    "LARS",
    "Prodigy",
    "Adafactor",
    "AdEMAMix",
    "ASGD",
    "Rprop",
    "ScheduleFreeAdamW",
)
_OTHERS: dict[str, Callable[[], optim.Optimizer]] = {
    "SGD": optim.SGD,
    "SGD, Nesterov": partial(optim.SGD, momentum=0.9, nesterov=True),
    "Adagrad": optim.Adagrad,
    "RMSprop": optim.RMSprop,
    "RMSprop, centered, momentum": partial(optim.RMSprop, centered=True, momentum=0.9),
    "Adadelta": optim.Adadelta,
    "Adam, AMSGrad": partial(optim.Adam, amsgrad=True),
    **{name: getattr(optim, name) for name in ("AdaBound", "Lion", "NAdam", "RAdam", "Adamax")},
}


def _data(own: Shapes, dtype: str = "float32", grad_dtype: str | None = None) -> tuple[list[Any], list[Any]]:
    return random_arrays(own, numpy_dtype(dtype), 0, 0.05), random_arrays(
        own, numpy_dtype(grad_dtype or dtype), 1, 1.0
    )


def _with_roofline(opt: optim.Optimizer, params: list[Any], grads: list[Any]) -> dict[str, Step]:
    opt.step(params, grads)
    tensors = [(p, g, *slots.values()) for p, g, slots in zip(params, grads, opt.state.values(), strict=True)]
    return {"fusestep": partial(opt.step, params, grads), "roofline": roofline(tensors)}


def _against_peers(
    rounds: int, tensors: Shapes, name: str = "AdamW", form: Format = _FLOAT32, may_compile: bool = True
) -> Row:
    """Time a step beside the peers. With 8-bit state they are those that have it too, if any is installed."""
    start, grads = _data(tensors, form.dtype)
    params = [array.copy() for array in start]
    opt = form.optimizer(name)
    ours = Contender("fusestep", partial(opt.step, params, grads), params.__getitem__)
    is_quantized = form.state_dtype == "8bit"
    job = (name, start, grads, form.clip_norm, may_compile)
    others = list(peers.in_eight_bits(*job) if is_quantized else ()) or list(peers.on_cpu(*job))
    is_coarse = form.has_narrow_state or name == "Muon"  # torch's Muon multiplies in bfloat16.
    right, wrong = peers.agreeing(ours, others, start, is_coarse)
    steps = {"fusestep": ours.step}
    if not stepper_of(opt).settings.parts()[0].algorithm.derives and not is_quantized:
        steps["roofline"] = _roofline_of_passes(opt, params, grads)
    if peers.installed("torch"):

        def step_on(weights: list[Any]) -> Step:
            return partial(form.optimizer(name).step, weights, [weight.grad for weight in weights])

        steps[cpu_report.ON_TORCH] = peers.on_tensors("", step_on, start, grads).step
    return {"times": race(steps | {peer.name: peer.step for peer in right}, rounds), "left_out": wrong}


def _against_float32(
    rounds: int,
    own: Shapes,
    dtype: str = "float32",
    grad_dtype: str | None = None,
    order: Any = "C",
    **options: Any,
) -> Row:
    """Time AdamW with these formats against float32 AdamW.

    It is also timed on tensors that stay in the cache, which shows what the instructions alone cost.
    """

    def step_of(tensors: Shapes) -> Step:
        params, grads = _data(tensors, dtype, grad_dtype)
        return partial(optim.AdamW(**options).step, params, [np.asarray(grad, order=order) for grad in grads])

    cached: Shapes = [(256, 768)] * kernels.get_num_threads()
    steps = {"fusestep": step_of(own), "float32": partial(optim.AdamW().step, *_data(own))}
    return {
        "times": race(steps | {"cached": step_of(cached)}, 2 * rounds),
        "cached_share": sum(map(math.prod, cached)) / sum(map(math.prod, own)),
    }


def _against_roofline(rounds: int, own: Shapes, make: Callable[[], optim.Optimizer] = optim.AdamW) -> Row:
    params, grads = _data(own)
    return {
        "times": race(_with_roofline(make(), params, grads), rounds),
        "elements": sum(p.size for p in params),
    }


def _beside_others(rounds: int, own: Shapes, name: str, may_compile: bool) -> Row:
    start, grads = _data(own)
    params = [array.copy() for array in start]
    opt = getattr(optim, name)(**peers.options_of(name))
    ours = Contender("fusestep", partial(opt.step, params, grads), params.__getitem__)
    right, wrong = peers.agreeing(ours, list(peers.on_cpu(name, start, grads, None, may_compile)), start)
    steps = {"fusestep": ours.step}
    algorithm = stepper_of(opt).settings.parts()[0].algorithm
    if not algorithm.derives:
        steps["roofline"] = _roofline_of_passes(opt, params, grads)
    steps["AdamW"] = partial(optim.AdamW().step, start, grads)
    return {"times": race(steps | {peer.name: peer.step for peer in right}, rounds), "left_out": wrong}


def _roofline_of_passes(opt: optim.Optimizer, params: list[Any], grads: list[Any]) -> Step:
    """Return a roofline step that covers the reduction pass, if there is one, as well as the update.

    A tensor's own sums are taken just before its update, which may then find it in the cache, so the roofline
    interleaves the two passes too.
    """
    algorithm = stepper_of(opt).settings.parts()[0].algorithm
    state = opt.state.values()
    tensors = [(p, g, *slots.values()) for p, g, slots in zip(params, grads, state, strict=True)]
    if not algorithm.sums:
        return roofline(tensors)
    reducing = [
        (*own[algorithm.name in _IGNORE_WEIGHTS : 2], *(slots[name] for name in _REDUCING[algorithm.name]))
        for own, slots in zip(tensors, state, strict=True)
    ]
    parts = [slice(None)] if algorithm.sums.over_all else [slice(k, k + 2) for k in range(0, len(tensors), 2)]
    return in_turn(
        [step for k in parts for step in (roofline(reducing[k], writes=False), roofline(tensors[k]))]
    )


def _between_matmuls(rounds: int, width: int) -> Row:
    """Time steps between matrix products, which would expose contention between our threads and BLAS's."""
    threads = kernels.get_num_threads()
    opt = optim.AdamW()
    (inputs, *weights), (errors, *grads) = _data([(64, width), *[(width, width)] * 4])

    def iteration(count: int) -> None:
        kernels.set_num_threads(count)
        for weight, grad in zip(weights, grads, strict=True):
            np.matmul((inputs @ weight).T, errors, out=grad)
        opt.step(weights, grads)
        kernels.set_num_threads(threads)

    return {
        "times": race(
            {"all threads": partial(iteration, threads), "one thread": partial(iteration, 1)}, 3 * rounds
        )
    }


def _rows(quick: bool) -> Iterator[tuple[str, str, Callable[[], Row]]]:
    rounds, blocks = (3, 1) if quick else (15, 6)
    large = shapes.gpt2_blocks(blocks)
    versus = partial(_against_peers, rounds, may_compile=not quick)  # The peers' compilers take minutes.
    yield "peers", "4 tiny tensors, 178 values", partial(versus, shapes.TINY)
    yield "peers", "MLP 784-128-64-10", partial(versus, shapes.MLP)
    yield "peers", "1,000 tensors of 256", partial(versus, shapes.MANY_SMALL)
    yield "peers", "large", partial(versus, large)
    for name, form in {
        "clip_norm": Format(clip_norm=1.0),
        "bfloat16, defaults": Format("bfloat16"),
        "all bfloat16": Format("bfloat16", "param", "nearest"),
        "all float16": Format("float16", "param", "nearest"),
        "8-bit state": Format(state_dtype="8bit"),
    }.items():
        yield "peers", f"large, {name}", partial(versus, large, form=form)
    yield "peers", "large, RMSprop with momentum", partial(versus, large, "RMSprop")
    yield "peers", "large, Adadelta", partial(versus, large, "Adadelta")
    for name, (make_loops, per_step) in loops.ROWS.items():
        yield "loops", name, partial(loops.measure, make_loops, rounds, per_step)
    if peers.installed("torch"):
        yield (
            "loops",
            "AdamW, 1,000 torch tensors, new gradients",
            partial(loops.measure, loops.torch_tensors, rounds),
        )
        for name, own in (("1,000 tensors of 256", shapes.MANY_SMALL), ("MLP", shapes.MLP), ("large", large)):
            yield "drop-in", name, partial(loops.measure, partial(loops.drop_in, own), rounds)
        yield (
            "drop-in",
            "MLP, OneCycleLR",
            partial(loops.measure, partial(loops.drop_in, shapes.MLP, True), rounds),
        )
        yield from torch_rows.rows(rounds, large, quick)
    if sharded.launcher():
        yield "loops", "Sharded on 2 ranks, 1,000 tensors", partial(sharded.measure, rounds)
    for name, measure in raw.rows(rounds, quick):
        yield "raw", name, measure
    for name, measure in compiled.rows(rounds):
        yield "compiled", name, measure
    for name, measure in broadcast.rows(rounds, quick):
        yield "broadcast", name, measure
    yield "first step", "a group for each tensor", partial(loops.first_steps, min(rounds, 5))
    for name, measure in features.rows(rounds, large, quick):
        yield "features", name, measure
    for name, measure in growth.rows(quick):
        yield "growth", name, measure
    variant = partial(_against_float32, rounds, large)
    yield "formats", "8-bit state", partial(variant, state_dtype="8bit")
    yield (
        "formats",
        "bfloat16 params, stochastic, 8-bit state",
        partial(variant, "bfloat16", state_dtype="8bit", rounding="stochastic"),
    )
    yield (
        "formats",
        "all bfloat16, stochastic",
        partial(variant, "bfloat16", state_dtype="param", rounding="stochastic"),
    )
    yield "formats", "bfloat16 state, float32 params", partial(variant, state_dtype="bfloat16")
    yield "formats", "bfloat16 params, defaults", partial(variant, "bfloat16")
    yield "formats", "float16 params, defaults", partial(variant, "float16")
    yield "formats", "float64 gradients", partial(variant, grad_dtype="float64")
    yield "formats", "Fortran-order gradients", partial(variant, order="F")
    for name, make in list(_OTHERS.items())[:2] if quick else _OTHERS.items():
        yield "algorithms", name, partial(_against_roofline, rounds, large, make)
    for name in _WITH_PEERS[:1] if quick else _WITH_PEERS:
        yield "algorithms", name, partial(_beside_others, min(rounds, 9), large, name, not quick)
    for millions in (1, 4) if quick else (1, 4, 16, 40, 100, 400):
        yield (
            "scaling",
            f"{millions}M",
            partial(_against_roofline, rounds, [(1000, 1000 * min(millions, 4))] * max(millions // 4, 1)),
        )
    for width in (256, 1024):
        yield "blas", f"width {width}", partial(_between_matmuls, rounds, width)
    yield "start-up", "import and first step", partial(footprint.start_up, 1 if quick else 5)
    if sys.platform == "linux":
        yield "memory", "large, clip_norm", partial(footprint.peak_memory, blocks)
        if peers.installed("torch"):
            yield "memory", "large, clip_norm, drop-in", partial(footprint.peak_memory, blocks, as_torch=True)


def _chosen_rows(arguments: argparse.Namespace) -> Iterator[tuple[str, str, Callable[[], Row]]]:
    """Yield a row for each model, algorithm and format that the user has asked for."""
    versus = partial(_against_peers, 3 if arguments.quick else 15, may_compile=not arguments.quick)
    for algorithm in arguments.algorithm or ["adamw"]:
        name = peers.CLASSES[algorithm].__name__
        for work in arguments.shapes or shapes.models_for(algorithm):
            tensors = shapes.for_algorithm(work, algorithm)
            for form in formats.chosen(arguments, algorithm):
                yield "chosen", f"{algorithm}, {work}, {form}", partial(versus, tensors, name, form)


def _use_threads(count: int) -> None:
    kernels.set_num_threads(count)
    if hasattr(os, "sched_setaffinity"):  # Affinity is the only limit that XLA's threads obey.
        os.sched_setaffinity(0, sorted(usable_cores())[:count])
    if peers.installed("threadpoolctl"):
        import threadpoolctl

        threadpoolctl.threadpool_limits(count)
    if peers.installed("torch"):
        import torch

        torch.set_num_threads(count)


def _machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    packages = filter(
        peers.installed, ("numba", "numpy", "torch", "jax", "optax", "deepspeed", "bitsandbytes", "torchao")
    )
    return {
        "cpu": model[1] if model else platform.processor() or platform.machine(),
        "compiled for": cpu_target.target_context.codegen().magic_tuple()[1],
        "threads": kernels.get_num_threads(),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in packages},
    }


def main(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        import matplotlib  # noqa: F401 (If it is missing, fail before measuring.)
    is_own = any(getattr(arguments, flag) for flag in ("shapes", "algorithm", *Format._fields))
    chosen = [
        (f"{row[0]}: {row[1]}", row)
        for row in (_chosen_rows(arguments) if is_own else _rows(arguments.quick))
    ]
    if not (chosen := [item for item in chosen if arguments.only in item[0]]):
        raise ValueError(f"no row's section or name contains {arguments.only!r}")
    _use_threads(arguments.threads)
    rows = [
        {"section": section, "name": name, **measure()}
        for section, name, measure in report.with_progress(chosen)
    ]
    results = {"machine": _machine(), "quick": arguments.quick, "rows": rows}
    report.emit(results, cpu_report.text(results), arguments.json)
    if arguments.plot:
        cpu_report.plot(results, arguments.plot)
