"""The checks of the torch classes. Each way to train on the GPU is compared with a plain loop on the CPU."""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import optim
from ..kernels.formats.dtypes import numpy_dtype
from ..optim import torch as classes
from . import comparison, peers
from .comparison import MUON_TOLERANCE, STEPS, Check, Results

_OVERFLOWING_STEP = 2


class Case(NamedTuple):
    options: Mapping[str, Any] = {}
    algorithm: str = "adamw"
    dtype: str = "float32"
    in_backward: bool = False
    has_scaler: bool = False
    on_the_side: bool = False
    resumes: bool = False


_FEATURES = {
    "bfloat16": Case(dtype="bfloat16", resumes=True),
    "clip_norm, on a side stream": Case({"clip_norm": 1}, on_the_side=True),
    "Partition of Muon and AdamW": Case({"clip_norm": 1}, "muon", resumes=True),
    "step_in_backward": Case(in_backward=True),
    "step_in_backward, clip_tensor_norm, on a side stream": Case(
        {"clip_tensor_norm": 2}, in_backward=True, on_the_side=True
    ),
    # Adam's weights would hide a wrong scale, but its moments do not.
    "GradScaler": Case(has_scaler=True),
    "GradScaler, fused=True": Case({"fused": True}, has_scaler=True),
}


def _optimizer(case: Case, params: Mapping[str, Any]) -> Any:
    if case.algorithm == "muon":
        others = [param for path, param in params.items() if path != "matrix"]
        parts = [classes.Muon([params["matrix"]], 0.05, ns_dtype="float32"), classes.AdamW(others, 0.05)]
        return classes.Partition(parts, **case.options)
    options = {"d0": 0.1, **case.options} if case.algorithm == "prodigy" else case.options
    cls = getattr(classes, peers.CLASSES[case.algorithm].__name__)
    return cls(params.values(), lr=1.0 if case.algorithm == "adadelta" else 0.05, **options)


def _resumed(case: Case, params: Mapping[str, Any], opt: Any) -> Any:
    file = io.BytesIO()
    torch.save(opt.state_dict(), file)
    file.seek(0)
    opt = _optimizer(case, params)
    opt.load_state_dict(torch.load(file, map_location="cpu"))
    return opt


def _read(tensor: Any) -> Any:
    dtype = numpy_dtype(str(tensor.dtype).removeprefix("torch."))
    return tensor.detach().double().cpu().numpy().astype(dtype)


def _results(params: Mapping[str, Any], opt: Any) -> Results:
    found = {path: _read(param) for path, param in params.items()}
    for path, param in params.items():
        for slot, value in opt.state[param].items():
            if not torch.is_tensor(value):
                continue
            if value.ndim and value.device != param.device:
                raise ValueError(f"{slot} of {path} is on {value.device}, and not {param.device}")
            if value.is_floating_point():  # Residuals and 8-bit codes jump when a rounding flips.
                found[f"{slot} of {path}"] = _read(value)
    return found


def _loss(params: Mapping[str, Any], grads: Results, device: str) -> Any:
    """Return a loss whose gradients are exactly `grads`, on any device."""
    factors = {path: peers.torch_tensor(grad, device) for path, grad in grads.items()}
    return sum((param * factors[path]).sum() for path, param in params.items())


def _parameters(dtype: str, device: str) -> dict[str, Any]:
    start = comparison.random_tree(dtype, 0, 0.1)
    return {path: torch.nn.Parameter(peers.torch_tensor(array, device)) for path, array in start.items()}


def _train_plainly(case: Case) -> Results:
    params = _parameters(case.dtype, "cpu")
    opt = _optimizer(case, params)
    for step in range(STEPS):
        if not (case.has_scaler and step == _OVERFLOWING_STEP):
            opt.zero_grad()
            _loss(params, comparison.gradients(case.dtype, step), "cpu").backward()
            opt.step()
    return _results(params, opt)


def _train(case: Case, device: str) -> Results:
    streams = torch.get_device_module(device)
    with streams.stream(streams.Stream()) if case.on_the_side else contextlib.nullcontext():
        params = _parameters(case.dtype, device)
        opt = _optimizer(case, params)
        scaler = torch.amp.GradScaler(device, enabled=case.has_scaler)
        for step in range(STEPS):
            grads = comparison.gradients(case.dtype, step)
            if case.has_scaler and step == _OVERFLOWING_STEP:
                grads["bias"][0] = torch.inf
            opt.zero_grad()
            with opt.step_in_backward() if case.in_backward else contextlib.nullcontext():
                scaler.scale(_loss(params, grads, device)).backward()
            if case.in_backward and any(type(param.grad) is torch.Tensor for param in params.values()):
                raise ValueError("the backward pass has left a gradient")
            scaler.step(opt)
            scaler.update()
            if case.resumes and step == 3:
                opt = _resumed(case, params, opt)
        return _results(params, opt)


def _muon_step(make_step: Callable[[Any], Callable[[], Any]], allows_tf32: bool, device: str) -> Results:
    grad = peers.torch_tensor(comparison.decaying_matrix(), device)
    weights = torch.zeros_like(grad)
    weights.grad = grad
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allows_tf32 else "highest")
    try:
        make_step(weights)()
    finally:
        torch.set_float32_matmul_precision(before)
    return {"the step": _read(weights)}


def _muon_checks(device: str) -> Iterator[Check]:
    makers: dict[str, Callable[[Any], Callable[[], Any]]] = {
        "optim.Muon": lambda weights: partial(optim.Muon(1.0).step, weights, weights.grad),
        "Muon in float32": lambda weights: classes.Muon([weights], 1.0, ns_dtype="float32").step,
        "Muon by default": lambda weights: classes.Muon([weights], 1.0).step,
    }
    for name, make_step in makers.items():
        for allows_tf32 in (False, True):
            precision = "bfloat16" if name == "Muon by default" else "TF32" if allows_tf32 else "float32"
            yield Check(
                f"{name}, a large matrix, TF32 {'on' if allows_tf32 else 'off'}",
                comparison.muon_in_float64,
                partial(_muon_step, make_step, allows_tf32, device),
                MUON_TOLERANCE[precision],
            )


def _checks(algorithms: Sequence[str], device: str) -> Iterator[Check]:
    cases = {peers.CLASSES[name].__name__: Case(algorithm=name, resumes=True) for name in algorithms}
    for name, case in (cases | _FEATURES).items():
        if case.algorithm in (*algorithms, "adamw"):
            yield Check(name, partial(_train_plainly, case), partial(_train, case, device))
    lean = Case(
        {"state_dtype": "8bit", "rounding": "stochastic"}, dtype="bfloat16", in_backward=True, resumes=True
    )
    yield Check(
        "step_in_backward, bfloat16, 8-bit state",
        partial(comparison.row_means, partial(_train_plainly, lean)),
        partial(comparison.row_means, partial(_train, lean, device)),
    )
    if "muon" in algorithms:
        yield from _muon_checks(device)


def checks(algorithms: Sequence[str], device: str) -> list[Check]:
    return [check._replace(name=f"torch on {device}: {check.name}") for check in _checks(algorithms, device)]
