"""Run each algorithm, dtype, feature and array library on the GPU, and compare it with the CPU."""

import argparse
import contextlib
import importlib.metadata
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import kernels, optim
from ..kernels.formats.dtypes import PARTS, numpy_dtype
from . import gpu_arrays, peers, report
from .gpu_arrays import Library, read

Results = dict[str, NDArray[Any]]
# These shapes cover leftover elements after the last full vector, several blocks, and a tensor with no axes.
_SHAPES = {"matrix": (67, 131), "vector": (259,), "bias": (3,), "scalar": ()}
_STEPS = 7  # RAdam changes its rule at step 6.
# Tolerances are relative to an array's greatest magnitude. A GPU's fused multiply-add may flip any rounding.
_TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2**-9, "bfloat16": 2**-6}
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
_FALLING = optim.schedules.linear(0.9, _STEPS, end=0.5)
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


def _arrays(dtype: str, seed: int, scale: float) -> dict[str, NDArray[Any]]:
    arrays = peers.random_arrays([*_SHAPES.values()], numpy_dtype(PARTS.get(dtype, dtype)), seed, scale)
    arrays = [array * (1 - 2j) for array in arrays] if dtype in PARTS else arrays
    return dict(zip(_SHAPES, map(np.asarray, arrays), strict=True))


def _reloaded(opt: optim.Optimizer) -> optim.Optimizer:
    with tempfile.TemporaryDirectory() as folder:
        opt.save(file := Path(folder, "opt.safetensors"))
        return optim.load(file)


def _train(case: Case, library: Library, on_the_side: bool = False) -> Results:
    opt = _MAKERS[case.algorithm](1.0 if case.algorithm == "adadelta" else 0.05, **case.options)
    results = []
    with library.side_stream() if on_the_side else contextlib.nullcontext() as stream:
        put_param = library.put_param or library.put
        params = {path: put_param(array) for path, array in _arrays(case.dtype, 0, 0.1).items()}
        for step in range(_STEPS):
            # Each gradient keeps its sign across steps, so no sum nears 0, where a rule may be discontinuous.
            given = _arrays(case.grad_dtype or case.dtype, 1, 1 + step % 3 / 4)
            given.update(case.vary(step, given))
            grads = {
                path: None if grad is None else library.put(np.asarray(grad)) for path, grad in given.items()
            }
            mask = library.put(np.arange(len(given["matrix"])) % 3 != step % 3) if case.is_masked else None
            masked = {"matrix": optim.Masked(grads["matrix"], mask)} if case.is_masked else {}
            with opt.in_parts() if case.in_parts else contextlib.nullcontext():
                for paths in [[path] for path in params] if case.in_parts else [params]:
                    own = ({path: tree[path] for path in paths} for tree in (params, grads | masked))
                    results.append(opt.step(*own, case.zero_grads, stream=stream))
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
    """Train with 8-bit state, and return each matrix as the mean magnitudes of its rows.

    One flipped rounding moves a value by an eighth, so only means are compared, at bfloat16's tolerance.
    """
    found = _train(Case({"state_dtype": "8bit", "clip_norm": 1}, resumes=True), library)
    return {
        name: np.abs(own).mean(axis=1).astype(numpy_dtype("bfloat16")) if own.ndim == 2 else own
        for name, own in found.items()
    }


def _call_kernel(library: Library) -> Results:
    buffers = [[*map(library.put, _arrays("float32", seed, 1).values())] for seed in range(3)]
    kernels.sgd(*buffers, lr=0.1, momentum=0.5, grad_scale=2)
    words = [library.put(array.view("u2")) for array in _arrays("bfloat16", 0, 1).values()]
    weights, rates = [kernels.view(own, "bfloat16") for own in words], [0.1, 0.2, 0.3, 0.1]
    result = kernels.sgd(weights, buffers[1], lr=rates, weight_decay=rates[::-1], clip_norm=50)
    found = {f"buffer {k}": read(array) for k, array in enumerate(buffers[0] + buffers[2] + weights)}
    return found | {"grad_norm": np.array([kernels.grad_norm(buffers[1]), result.grad_norm], "f4")}


def _verdict(run: Callable[[Library], Results], library: Library) -> str:
    try:
        expected, found = run(_HOST), run(library)
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {error}"
    for name, right in expected.items():
        tolerance, right = _TOLERANCE[right.real.dtype.name], right.astype(np.complex128)
        is_close = np.abs(found[name].astype(np.complex128) - right) <= tolerance * np.abs(right).max()
        if not is_close.all():
            return f"FAILED: {np.size(is_close) - np.sum(is_close)} of {right.size} values differ in {name}"
    return "ok"


def _checks(arguments: argparse.Namespace) -> Iterator[tuple[str, Callable[[Library], Results], Library]]:
    libraries = gpu_arrays.libraries()
    plain = libraries["interface only"]
    for name in arguments.algorithm:
        for dtype in arguments.dtype:
            yield f"{name}, {dtype}", partial(_train, Case({}, name, dtype)), plain
    for name, case in _FEATURES.items():
        yield name, partial(_train, case), plain
    yield "8-bit state", _train_in_eight_bits, plain
    yield "kernel functions, view and grad_norm", _call_kernel, plain
    for name, library in libraries.items():
        for dtype in (dtype for dtype in arguments.dtype if dtype in library.dtypes):
            case = Case({"clip_norm": 1}, dtype=dtype)
            yield f"{name} arrays, {dtype}", partial(_train, case), library
            if "muon" in arguments.algorithm:  # Each library multiplies its own matrices.
                muon = partial(_train, Case({}, "muon", dtype), on_the_side=True)
                yield f"{name} arrays, {dtype}, Muon on a side stream", muon, library
            yield (
                f"{name} arrays, {dtype}, on a side stream",
                partial(_train, case, on_the_side=True),
                library,
            )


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
    device, versions = driver.device(0), _versions(driver)
    rows = [
        {"check": name, "verdict": _verdict(run, library)}
        for name, run, library in report.with_progress([(own[0], own) for own in _checks(arguments)])
    ]
    misses, card = (
        sum(row["verdict"] != "ok" for row in rows),
        "{} (sm_{}{})".format(device.name, *device.capability),
    )
    parts = [card, ", ".join(f"{name} {version}" for name, version in versions.items()), report.table(rows)]
    parts.append(f"{len(rows) - misses} of {len(rows)} checks passed")
    report.emit({"gpu": card, "versions": versions, "rows": rows}, "\n\n".join(parts), arguments.json)
    if misses:
        sys.exit(1)
