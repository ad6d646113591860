"""The peers: the same optimizers, each at its best, in NumPy, CuPy, torch and other libraries."""

import contextlib
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .. import optim
from .algorithms import KERNELS
from .timing import Step

Arrays = Sequence[NDArray[Any]]
# The options are spelt out, since the peers' defaults differ. optax refuses a smaller eps in float16.
OPTIONS: dict[str, dict[str, Any]] = {
    "AdamW": {"lr": 1e-2, "betas": (0.9, 0.999), "eps": 1e-4, "weight_decay": 0.1},
    "RMSprop": {"lr": 1e-2, "alpha": 0.99, "eps": 1e-8, "momentum": 0.9},
    "Adadelta": {"lr": 1.0, "rho": 0.9, "eps": 1e-6},
    "LARS": {"lr": 10.0},
    "Prodigy": {"d0": 1e-2},
}
BY_HAND = ("AdamW", "RMSprop", "Adadelta")
_IN_OPTAX = (*BY_HAND, "LAMB", "LARS", "AdEMAMix", "ScheduleFreeAdamW")
_IN_TIMM: dict[str, tuple[str, str, dict[str, bool]]] = {
    "ADOPT": ("adopt", "Adopt", {}),
    "Adan": ("adan", "Adan", {}),
    "AdaBelief": ("adabelief", "AdaBelief", {"rectify": False}),
    "CautiousAdamW": ("adamw", "AdamWLegacy", {"caution": True}),
}
# Each package calls its class `optim.AdamW8bit` or the like. torchao compiles a step for each shape.
_IN_8_BITS = {"bitsandbytes": ("Adam", "AdamW", "Lion", "AdEMAMix"), "torchao": ("Adam", "AdamW")}
CLASSES: dict[str, Any] = {name.lower(): cls for name, cls in vars(optim).items() if name.lower() in KERNELS}


def options_of(name: str) -> dict[str, Any]:
    return OPTIONS.get(name, {"lr": 1e-2})


class Contender(NamedTuple):
    name: str
    step: Step
    param: Callable[[int], NDArray[Any]]  # a function that reads one parameter back


def from_timm(module: str, name: str) -> Any:
    """Import one of timm's optimizers without timm's `__init__` files, which need torchvision."""
    for package in ("timm", "timm.optim"):
        if package not in sys.modules and (spec := importlib.util.find_spec(package)):
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return getattr(importlib.import_module(f"timm.optim.{module}"), name)


def from_its_package(name: str) -> tuple[str, Callable[..., Any]] | None:
    """Return the package that defines an algorithm that torch lacks, and its class, if that is installed."""
    if name in _IN_TIMM and installed("timm"):
        module, cls, options = _IN_TIMM[name]
        return "timm", partial(from_timm(module, cls), **options)
    if name == "StableAdamW" and installed("optimi"):
        return "optimi", importlib.import_module("optimi").StableAdamW
    return None


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _average(xp: Any, mean: Any, weight: float, value: Any, work: Any, squared: bool) -> None:
    xp.multiply(value, 1 - weight, out=work)
    if squared:
        work *= value
    mean *= weight
    mean += work


def _adamw(
    xp: Any, p: Any, g: Any, m: Any, v: Any, work: Any, spare: Any, n: int, o: Mapping[str, Any]
) -> None:
    beta1, beta2 = o["betas"]
    _average(xp, m, beta1, g, work, squared=False)
    _average(xp, v, beta2, g, work, squared=True)
    xp.sqrt(v, out=work)
    work += o["eps"] * math.sqrt(1 - beta2**n)
    xp.divide(m, work, out=work)
    work *= o["lr"] * math.sqrt(1 - beta2**n) / (1 - beta1**n)
    p *= 1 - o["lr"] * o["weight_decay"]
    p -= work


def _rmsprop(
    xp: Any, p: Any, g: Any, s: Any, b: Any, work: Any, spare: Any, n: int, o: Mapping[str, Any]
) -> None:
    _average(xp, s, o["alpha"], g, work, squared=True)
    xp.sqrt(s, out=work)
    work += o["eps"]
    b *= o["momentum"]
    b += xp.divide(g, work, out=work)
    p -= xp.multiply(b, o["lr"], out=work)


def _adadelta(
    xp: Any, p: Any, g: Any, s: Any, u: Any, work: Any, delta: Any, n: int, o: Mapping[str, Any]
) -> None:
    _average(xp, s, o["rho"], g, work, squared=True)
    xp.add(u, o["eps"], out=delta)
    delta /= xp.add(s, o["eps"], out=work)
    xp.sqrt(delta, out=delta)
    delta *= g
    _average(xp, u, o["rho"], delta, work, squared=True)
    p -= xp.multiply(delta, o["lr"], out=work)


def in_place(xp: Any, name: str, start: Arrays, given: Arrays, clip_norm: float | None) -> Contender:
    """Return a hand-written optimizer whose step allocates nothing. `xp` is NumPy or CuPy."""
    update: Callable[..., None] = {"AdamW": _adamw, "RMSprop": _rmsprop, "Adadelta": _adadelta}[name]
    params = [xp.array(array) for array in start]
    grads = [xp.asarray(array) for array in given]
    scratch = xp.empty((2, max(array.size for array in start)), start[0].dtype)
    rest = [
        (xp.zeros_like(p), xp.zeros_like(p), *(row[: p.size].reshape(p.shape) for row in scratch))
        for p in params
    ]
    count = 0

    def step() -> None:
        nonlocal count
        count += 1
        factor = min(1.0, clip_norm / math.sqrt(sum(xp.vdot(g, g) for g in grads))) if clip_norm else None
        for p, g, own in zip(params, grads, rest, strict=True):
            update(
                xp, p, g if factor is None else xp.multiply(g, factor, out=own[3]), *own, count, OPTIONS[name]
            )

    return Contender(xp.__name__, step, lambda k: params[k] if xp is np else params[k].get())


def torch_tensor(array: NDArray[Any], device: str) -> Any:
    import torch

    wide = np.float64 if array.itemsize == 8 else np.float32
    return torch.from_numpy(array.astype(wide)).to(device, getattr(torch, array.dtype.name))


def on_tensors(
    name: str,
    make_step: Callable[[list[Any]], Step],
    start: Arrays,
    given: Arrays,
    clip_norm: float | None = None,
    device: str = "cpu",
) -> Contender:
    import torch

    params = [torch_tensor(array, device) for array in start]
    for param, grad in zip(params, given, strict=True):
        param.grad = torch_tensor(grad, device)
    step = make_step(params)

    def clip_and_step() -> None:
        torch.nn.utils.clip_grad_norm_(params, clip_norm, foreach=True)
        step()

    return Contender(name, clip_and_step if clip_norm else step, lambda k: params[k].double().cpu().numpy())


def _torch_style(cls: Any, name: str, **switch: bool) -> Callable[[list[Any]], Step]:
    return lambda params: cls(params, **options_of(name), **switch).step


@cache
def deepspeeds_adam() -> Any:
    """Return DeepSpeed's CPU AdamW, or None if it is missing or its C++ cannot be built here."""
    if not installed("deepspeed"):
        return None
    with contextlib.redirect_stdout(sys.stderr):  # Its build log would corrupt our JSON on stdout.
        try:
            cls = importlib.import_module("deepspeed.ops.adam").DeepSpeedCPUAdam
            cls([torch_tensor(np.ones(1, np.float32), "cpu")])
        except (ImportError, RuntimeError) as error:
            print(f"DeepSpeed is left out: {error}")
            return None
    return cls


def in_eight_bits(
    name: str, start: Arrays, given: Arrays, clip_norm: float | None, may_compile: bool, device: str = "cpu"
) -> Iterator[Contender]:
    """Yield the installed optimizers that have 8-bit state, each in its own default format."""
    for package, names in _IN_8_BITS.items():
        if name in names and installed(package) and (may_compile or package != "torchao"):
            try:
                with contextlib.redirect_stdout(sys.stderr):  # A banner would corrupt our JSON on stdout.
                    cls = getattr(importlib.import_module(f"{package}.optim"), f"{name}8bit")
                    # Its library for this device, or its compiler, may be missing. Only a step shows that.
                    trial = [np.ones(4096, start[0].dtype)]
                    on_tensors(package, _torch_style(cls, name), trial, trial, device=device).step()
            except Exception as error:
                print(f"{package} is left out: {type(error).__name__}: {error}", file=sys.stderr)
            else:
                yield on_tensors(package, _torch_style(cls, name), start, given, clip_norm, device)


def torch_optimizers(
    name: str, start: Arrays, given: Arrays, clip_norm: float | None, device: str = "cpu"
) -> Iterator[Contender]:
    import torch

    def contender(kind: str, **switch: bool) -> Contender:
        make_step = _torch_style(getattr(torch.optim, name), name, **switch)
        return on_tensors(f"torch {kind}", make_step, start, given, clip_norm, device)

    if package := from_its_package(name):
        yield on_tensors(package[0], _torch_style(package[1], name), start, given, clip_norm, device)
    if not hasattr(torch.optim, name):
        return
    if name == "Muon":
        yield contender("default")
        return
    if name in ("Adam", "AdamW", "SGD"):
        yield contender("fused", fused=True)
    yield contender("foreach", foreach=True)
    if device == "cpu":
        yield contender("plain", foreach=False)


def optax_optimizer(name: str, start: Arrays, given: Arrays, clip_norm: float | None) -> Contender:
    import jax
    import optax

    jax.config.update("jax_platforms", "cpu")
    o = options_of(name)
    if name == "AdamW":
        rule = optax.adamw(o["lr"], *o["betas"], o["eps"], weight_decay=o["weight_decay"])
    elif name == "RMSprop":
        rule = optax.rmsprop(o["lr"], o["alpha"], o["eps"], eps_in_sqrt=False, momentum=o["momentum"])
    elif name == "Adadelta":
        rule = optax.adadelta(o["lr"], o["rho"], o["eps"])
    elif name == "ScheduleFreeAdamW":
        rule = optax.contrib.schedule_free_adamw(o["lr"])
    else:
        rule = getattr(optax.contrib if name == "AdEMAMix" else optax, name.lower())(o["lr"])
    if clip_norm:
        rule = optax.chain(optax.clip_by_global_norm(clip_norm), rule)

    def update(params: Any, state: Any, grads: Any) -> Any:
        updates, state = rule.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(update, donate_argnums=(0, 1))
    params = [jax.numpy.array(array) for array in start]
    grads = [jax.numpy.array(array) for array in given]
    # Copy the state, which may alias the weights: one buffer cannot be donated twice.
    state = jax.tree.map(jax.numpy.array, rule.init(params))

    def step() -> None:
        nonlocal params, state
        params, state = compiled(params, state, grads)
        params[-1].block_until_ready()  # One computation makes them all, so waiting for one is enough.

    return Contender("optax", step, lambda k: np.array(params[k]))


def on_cpu(
    name: str, start: Arrays, given: Arrays, clip_norm: float | None, may_compile: bool
) -> Iterator[Contender]:
    if name in BY_HAND and start[0].itemsize > 2:  # NumPy's 16-bit arithmetic is emulated, so it is too slow.
        yield in_place(np, name, start, given, clip_norm)
    if installed("torch"):
        yield from torch_optimizers(name, start, given, clip_norm)
    if may_compile and name in _IN_OPTAX and installed("optax"):
        yield optax_optimizer(name, start, given, clip_norm)
    if may_compile and name == "AdamW" and start[0].itemsize > 2 and (cls := deepspeeds_adam()):
        yield on_tensors("DeepSpeed", _torch_style(cls, name), start, given, clip_norm)


def agrees(ours: Contender, peer: Contender, start: Arrays, is_coarse: bool = False) -> bool:
    """Step a peer twice, and return whether its result matches that of our two steps."""
    for _ in range(2):
        peer.step()
    return are_close(ours, peer, start, is_coarse)


def are_close(ours: Contender, peer: Contender, start: Arrays, is_coarse: bool) -> bool:
    # Some peers round after every operation.
    tolerance = 0.1 if is_coarse or start[0].itemsize == 2 else 1e-3
    for index in {0, len(start) // 2, len(start) - 1}:
        before, mine, theirs = (
            np.asarray(a, np.float64) for a in (start[index], ours.param(index), peer.param(index))
        )
        # A clipped step may be so short that the weights' own rounding hides it.
        rounding = float(ml_dtypes.finfo(start[index].dtype).eps) * np.linalg.norm(before)
        if not np.linalg.norm(theirs - mine) < tolerance * np.linalg.norm(mine - before) + rounding:
            return False
    return True


def agreeing(
    ours: Contender, peers: Sequence[Contender], start: Arrays, is_coarse: bool = False
) -> tuple[list[Contender], list[str]]:
    """Step each contender twice. Return the peers whose results match ours, and the names of the others."""
    for _ in range(2):
        ours.step()
    right = [peer for peer in peers if agrees(ours, peer, start, is_coarse)]
    if peers and not right:
        raise ValueError("fusestep's result differs from that of every peer")
    return right, [peer.name for peer in peers if peer not in right]


def random_arrays(
    shapes: Sequence[tuple[int, ...]], dtype: Any, seed: int, scale: float
) -> list[NDArray[Any]]:
    """Return a random array for each shape.

    The values stay away from zero, so no square underflows in float16 and every peer's result is meaningful.
    """
    rng = np.random.default_rng(seed)
    centered = (rng.random(shape, np.float32) - np.float32(0.5) for shape in shapes)
    return [
        (scale * (values + np.copysign(np.float32(0.5), values))).astype(dtype, copy=False)
        for values in centered
    ]
