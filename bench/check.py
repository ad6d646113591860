"""Run each algorithm, dtype, feature and array library on the GPU, and compare it with the CPU."""

import argparse
import contextlib
import importlib.metadata
import multiprocessing
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import kernels, optim
from . import comparison, gpu_arrays, peers, report
from .comparison import MUON_TOLERANCE, STEPS, Check, Results, random_tree
from .gpu_arrays import Library, read

_HOST = Library(partial(np.array, order="K"), contextlib.nullcontext)


class Case(NamedTuple):
    options: Mapping[str, Any] = {}
    algorithm: str = "adamw"
    dtype: str = "float32"
    grad_dtype: str | None = None
    # This returns replacements for some of one step's gradients, on the host.
    vary: Callable[[int, dict[str, Any]], Mapping[str, Any]] = lambda step, grads: {}
    zero_grads: bool = False
    resumes: bool = False
    is_masked: bool = False
    reindexes: bool = False
    in_parts: bool = False
    as_views: bool = False
    on_the_side: bool = False
    has_arrays: bool = False  # for the matrix's `lr_scale` and `bounds`


def _spike(step: int, grads: dict[str, Any]) -> Mapping[str, Any]:
    return {"bias": grads["bias"] * np.inf} if step == 2 else {}


def _partition(lr: float, **options: Any) -> optim.Optimizer:
    return optim.Partition({"*": optim.AdamW(lr), "matrix": optim.LAMB(lr)}, **options)


def _muon(lr: float, **options: Any) -> optim.Optimizer:
    return optim.Partition({"*": optim.AdamW(lr), "matrix": optim.Muon(lr)}, **options)


_MAKERS: dict[str, Any] = peers.CLASSES | {
    "partition": _partition,
    "muon": _muon,
    "prodigy": partial(optim.Prodigy, d0=0.1),
}
_FALLING = optim.schedules.linear(0.9, STEPS, end=0.5)
_FEATURES = {
    "AMSGrad": Case({"amsgrad": True}),
    "Nesterov": Case({"momentum": 0.9, "nesterov": True}, "sgd"),
    "centered, momentum": Case({"centered": True, "momentum": 0.5, "initial_square_avg": 1}, "rmsprop"),
    "coupled decay, maximize, clip_value": Case(
        {"weight_decay": 1, "maximize": True, "clip_value": 0.7}, "adam"
    ),
    "clip_norm": Case({"clip_norm": 1}),
    "loss scale, a skip, zero_grads": Case({"loss_scale": "dynamic"}, vary=_spike, zero_grads=True),
    "groups and a schedule": Case({"groups": {"bias": {"lr": optim.schedules.cosine(0.1, 5)}}}),
    "None gradients": Case(vary=lambda step, grads: dict.fromkeys([*grads][step % 3 :: 2])),
    "transposed gradients": Case(vary=lambda step, grads: {"matrix": np.asfortranarray(grads["matrix"])}),
    "float64 gradients": Case({"clip_norm": 1}, grad_dtype="float64"),
    "stochastic rounding": Case({"rounding": "stochastic", "state_dtype": "param"}, dtype="bfloat16"),
    "options on schedules": Case({"betas": (_FALLING, 0.9), "weight_decay": _FALLING}, "nadam"),
    "ema and bounds": Case({"ema": 0.5, "bounds": (-0.1, 0.2)}, dtype="bfloat16"),
    "arrays for lr_scale and bounds": Case({"weight_decay": 1}, has_arrays=True, resumes=True),
    "arrays, bfloat16 and Masked": Case(dtype="bfloat16", has_arrays=True, is_masked=True),
    "accumulation": Case({"accumulate": 3, "clip_norm": 1}, resumes=True),
    "complex": Case({"clip_norm": 1}, dtype="complex64"),
    "sums, with a skip": Case({"clip_norm": 1}, "adafactor", vary=_spike),
    "Partition": Case({"clip_norm": 1}, "partition", resumes=True),
    "cautious decay": Case({"cautious_decay": True, "weight_decay": 1}),
    "clip_tensor_norm": Case({"clip_tensor_norm": 2}, "sgd"),
    "a step in parts": Case({"clip_tensor_norm": 2}, in_parts=True),
    "Masked": Case({"clip_norm": 1}, is_masked=True, zero_grads=True),
    "Masked, with accumulation": Case({"accumulate": 2}, is_masked=True, resumes=True),
    "reindex": Case({"ema": 0.5}, dtype="bfloat16", reindexes=True),
    "save and load": Case({"clip_norm": 1}, resumes=True),
}


def _reloaded(opt: optim.Optimizer) -> optim.Optimizer:
    with tempfile.TemporaryDirectory() as folder:
        opt.save(file := Path(folder, "opt.safetensors"))
        return optim.load(file)


def _views(tree: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    return {path: kernels.view(array, dtype) for path, array in tree.items()}


def _arrays_for(matrix: Any, library: Library) -> dict[str, Any]:
    """Return a scale for each row, a low bound for each column, and a high bound for each element."""
    rows, columns = matrix.shape
    scale = (np.arange(rows) % 4).astype("f4")[:, None]
    high = np.abs(matrix).astype("f4")
    return {
        "lr_scale": library.put(scale),
        "bounds": (library.put(np.linspace(-0.2, 0, columns)), library.put(high)),
    }


def _train(case: Case, library: Library) -> Results:
    opt = _MAKERS[case.algorithm](1.0 if case.algorithm == "adadelta" else 0.05, **case.options)
    results = []
    with library.side_stream() if case.on_the_side else contextlib.nullcontext() as stream:
        put_param = library.put_param or library.put
        params = {path: put_param(array) for path, array in random_tree(case.dtype, 0, 0.1).items()}
        if case.has_arrays:
            opt.groups = {"matrix": _arrays_for(random_tree(case.dtype, 2, 0.2)["matrix"], library)}
        for step in range(STEPS):
            given = comparison.gradients(case.grad_dtype or case.dtype, step)
            given.update(case.vary(step, given))
            grads = {
                path: None if grad is None else library.put(np.asarray(grad)) for path, grad in given.items()
            }
            mask = library.put(np.arange(len(given["matrix"])) % 3 != step % 3) if case.is_masked else None
            masked = {"matrix": optim.Masked(grads["matrix"], mask)} if case.is_masked else {}
            with opt.in_parts() if case.in_parts else contextlib.nullcontext():
                for paths in [[path] for path in params] if case.in_parts else [params]:
                    trees = [{path: tree[path] for path in paths} for tree in (params, grads | masked)]
                    if case.as_views:
                        trees = [_views(tree, case.dtype) for tree in trees]
                    results.append(opt.step(*trees, case.zero_grads, stream=stream))
            if case.reindexes and step == 3:
                opt.reindex("matrix", params["matrix"], np.arange(len(given["matrix"])) // 2 - 1)
            opt = _reloaded(opt) if case.resumes and step == 3 else opt
        arrays = params | {f"gradient {path}": grad for path, grad in grads.items() if grad is not None}
        for path, slots in opt.state.items():  # A residual jumps whenever its weight rounds the other way.
            arrays |= {f"{slot} of {path}": array for slot, array in slots.items() if slot != "residual"}
        found = {name: read(array) for name, array in arrays.items()}
        if case.options.get("ema"):
            with opt.averaged(params):
                found |= {f"averaged {path}": read(param) for path, param in params.items()}
    found["verdicts"] = np.array([*(result.applied for result in results), opt.steps, opt.loss_scale], "f8")
    norms = [
        (result.grad_norm or 0, *(result.grad_norms or {}).values()) for result in results if result.applied
    ]
    found["norms"] = np.concatenate(norms, dtype="f4")
    return found


def _train_in_eight_bits(library: Library) -> Results:
    case = Case({"state_dtype": "8bit", "clip_norm": 1}, resumes=True)
    return comparison.row_means(partial(_train, case, library))


def _step_a_large_matrix(library: Library) -> Results:
    grad = comparison.decaying_matrix()
    weights = (library.put_param or library.put)(np.zeros_like(grad))
    optim.Muon(1.0).step(weights, library.put(grad))
    return {"the step": read(weights)}


def _call_kernel(library: Library) -> Results:
    buffers = [[*map(library.put, random_tree("float32", seed, 1).values())] for seed in range(3)]
    kernels.sgd(*buffers, lr=0.1, momentum=0.5, grad_scale=2)
    words = [library.put(array.view("u2")) for array in random_tree("bfloat16", 0, 1).values()]
    weights = [kernels.view(own, "bfloat16") for own in words]
    rates = [0.1, 0.2, 0.3, 0.1]
    result = kernels.sgd(weights, buffers[1], lr=rates, weight_decay=rates[::-1], clip_norm=50, step=1)
    found = {f"buffer {k}": read(array) for k, array in enumerate(buffers[0] + buffers[2] + weights)}
    return found | {"grad_norm": np.array([kernels.grad_norm(buffers[1]), result.grad_norm], "f4")}


def _against_the_cpu(name: str, run: Callable[[Library], Results], library: Library) -> Check:
    return Check(name, partial(run, _HOST), partial(run, library))


def _library_checks(arguments: argparse.Namespace, name: str, library: Library) -> Iterator[Check]:
    for dtype in (dtype for dtype in arguments.dtype if dtype in library.dtypes):
        clipped = Case({"clip_norm": 1}, dtype=dtype)
        cases = {
            "": clipped,
            ", on a side stream": clipped._replace(on_the_side=True),
            ", views on a side stream": clipped._replace(on_the_side=True, as_views=True),
            ", option arrays on a side stream": clipped._replace(on_the_side=True, has_arrays=True),
        }
        if "muon" in arguments.algorithm:  # Each library multiplies its own matrices.
            cases[", Muon on a side stream"] = Case({}, "muon", dtype, on_the_side=True)
        for suffix, case in cases.items():
            yield _against_the_cpu(f"{name} arrays, {dtype}{suffix}", partial(_train, case), library)
    if "muon" in arguments.algorithm:
        found = partial(_step_a_large_matrix, library)
        tolerance = MUON_TOLERANCE["TF32"]  # CUPY_TF32 may be set.
        yield Check(f"{name} arrays, Muon on a large matrix", comparison.muon_in_float64, found, tolerance)


def _all_checks(arguments: argparse.Namespace) -> Iterator[Check]:
    from . import scalar_check  # This import is late because it loads the CUDA bindings.

    libraries = gpu_arrays.libraries()
    plain = libraries["interface only"]
    for name in arguments.algorithm:
        for dtype in arguments.dtype:
            yield _against_the_cpu(f"{name}, {dtype}", partial(_train, Case({}, name, dtype)), plain)
    for name, case in _FEATURES.items():
        yield _against_the_cpu(name, partial(_train, case), plain)
    yield _against_the_cpu("8-bit state", _train_in_eight_bits, plain)
    yield _against_the_cpu("kernel functions, view and grad_norm", _call_kernel, plain)
    yield from scalar_check.checks()
    for name, library in libraries.items():
        yield from _library_checks(arguments, name, library)
    if device := gpu_arrays.torch_device():
        from . import torch_check

        yield from torch_check.checks(arguments.algorithm, device)


def _verdict_of(arguments: argparse.Namespace, name: str) -> str:
    """Run one check. A worker process finds it by name, since checks cannot be pickled."""
    gpu_arrays.open_gpu()
    return next(check for check in _all_checks(arguments) if check.name == name).verdict()


def _verdicts(arguments: argparse.Namespace, checks: list[Check]) -> Iterator[str]:
    if arguments.jobs == 1:
        yield from (check.verdict() for check in checks)
        return
    # A forked process cannot use CUDA.
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(_verdict_of, arguments, check.name) for check in checks]:
            try:
                yield future.result()
            except BrokenExecutor:
                yield "FAILED: a process has crashed; `--jobs 1` shows in which check"


def _versions(driver: Any) -> dict[str, str]:
    number = driver.check(driver.cu.cuDriverGetVersion())
    found = {"python": platform.python_version(), "CUDA driver": f"{number // 1000}.{number % 1000 // 10}"}
    wanted = {
        "fusestep",
        "numpy",
        "numba",
        "numba-cuda",
        "cuda-bindings",
        "cuda-core",
        "torch",
        "cupy",
        "jax",
    }
    for package in importlib.metadata.distributions():
        if package.name.lower() in wanted or package.name.startswith("cupy-"):
            found[package.name] = package.version
    return found


def main(arguments: argparse.Namespace) -> None:
    driver = gpu_arrays.open_gpu()
    device = driver.device(0)
    card = "{} (sm_{}{})".format(device.name, *device.capability)
    checks = [check for check in _all_checks(arguments) if arguments.only in check.name]
    if not checks:
        raise ValueError(f"no check's name contains {arguments.only!r}")
    versions = _versions(driver)
    rows: list[dict[str, str]] = []
    results = {"gpu": card, "versions": versions, "rows": rows}
    announced = report.with_progress([(check.name, check) for check in checks])
    for check, verdict in zip(announced, _verdicts(arguments, checks), strict=True):
        rows.append({"check": check.name, "verdict": verdict})
        if verdict != "ok":  # It is shown and saved at once, in case a later check hangs.
            report.show_row(rows[-1])
        report.save(results, arguments.json)
    misses = sum(row["verdict"] != "ok" for row in rows)
    parts = [card, ", ".join(f"{name} {version}" for name, version in versions.items()), report.table(rows)]
    if not gpu_arrays.torch_device():
        parts.append("The torch classes were not checked, since no torch that can use the GPU is installed.")
    parts.append(f"{len(rows) - misses} of {len(rows)} checks passed")
    report.emit(results, "\n\n".join(parts), arguments.json)
    if misses:
        sys.exit(1)
