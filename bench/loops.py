"""Realistic training loops, in which something changes at every step, timed against NumPy code or torch.

Each contender makes its next inputs outside the timed section, and all use the same random seed.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import kernels, optim
from . import shapes
from .peers import random_arrays, torch_tensor
from .shapes import Shapes
from .timing import race, summary

Array = NDArray[Any]
Row = dict[str, Any]
_LR = 1e-3
_BETAS = (0.9, 0.999)
_EPS = 1e-8
_CHECKED_STEPS = 6
_CALLS = 100  # calls in each step, for a function that is too quick to time alone
EXPERTS: Shapes = [(16, 32), (32,), (32, 16), (16,)] * 70


class Loop(NamedTuple):
    inputs: Callable[[], Sequence[Any]]
    step: Callable[..., Any]
    params: Sequence[Any]

    def __call__(self) -> None:
        self.step(*self.inputs())


Loops = dict[str, Loop]


def clock(loop: Any, repeats: int) -> float:
    seconds = 0.0
    for _ in range(repeats):
        inputs = loop.inputs()
        start = time.perf_counter()
        loop.step(*inputs)
        seconds += time.perf_counter() - start
    return seconds


def check(loops: Mapping[str, Loop]) -> None:
    """Run a few steps of each loop, and raise unless all of them move every parameter alike."""
    start = [np.array(param) for param in loops["fusestep"].params]
    for loop in loops.values():
        for _ in range(_CHECKED_STEPS):
            loop()
    for name, loop in loops.items():
        for before, ours, theirs in zip(start, loops["fusestep"].params, loop.params, strict=True):
            ours = np.asarray(ours)
            theirs = np.asarray(theirs)
            if np.linalg.norm(theirs - ours) > 1e-3 * np.linalg.norm(ours - before):
                raise ValueError(f"fusestep's result differs from that of {name}")


def measure(make: Callable[[], Loops], rounds: int, per_step: int = 1) -> Row:
    check(loops := make())
    times = race(loops, rounds, clock)
    return {"times": {name: own | {"seconds": own["seconds"] / per_step} for name, own in times.items()}}


def numpy_adam(p: Array, g: Array, m: Array, v: Array, step: int, lr: float = _LR) -> None:
    beta1, beta2 = _BETAS
    m *= beta1
    m += (1 - beta1) * g
    v *= beta2
    v += (1 - beta2) * g * g
    p -= lr / (1 - beta1**step) * m / (np.sqrt(v / (1 - beta2**step)) + _EPS)


class NumpyAdam:
    """Adam in NumPy, for flat dicts whose gradients may be None or Rows."""

    def __init__(self) -> None:
        self._state: dict[str, list[Any]] = {}

    def step(self, params: Mapping[str, Array], grads: Mapping[str, Any]) -> None:
        for name, grad in grads.items():
            if grad is None:
                continue
            param = params[name]
            if name not in self._state:
                self._state[name] = [np.zeros_like(param), np.zeros_like(param), 0]
            state = self._state[name]
            state[2] += 1
            if not isinstance(grad, optim.Rows):
                numpy_adam(param, grad, *state)
                continue
            rows, places = np.unique(grad.indices, return_inverse=True)
            summed = np.zeros((len(rows), param.shape[1]), param.dtype)
            flat_places = places[:, None] * param.shape[1] + np.arange(param.shape[1])
            np.add.at(
                summed.reshape(-1), flat_places.reshape(-1), grad.values.reshape(-1)
            )  # `np.add.at` is fast only on flat arrays.
            p = param[rows]
            m = state[0][rows]
            v = state[1][rows]
            numpy_adam(p, summed, m, v, state[2])
            param[rows] = p
            state[0][rows] = m
            state[1][rows] = v


def _named(own: Shapes, seed: int, prefix: str = "w") -> dict[str, Array]:
    return {f"{prefix}{k}": array for k, array in enumerate(random_arrays(own, np.float32, seed, 1.0))}


def _beside_numpy(
    own: Shapes, inputs: Callable[[dict[str, Array], dict[str, Array], Any], Sequence[Any]]
) -> Loops:
    """Return a fusestep loop and a NumPy loop. `inputs(params, grads, rng)` gives one step's trees."""
    loops = {}
    for name, opt in (("fusestep", optim.Adam(_LR)), ("numpy", NumpyAdam())):
        params = _named(own, 0)
        grads = _named([shape for shape in own if math.prod(shape) < 10**6], 1)
        loops[name] = Loop(
            partial(inputs, params, grads, np.random.default_rng(0)), opt.step, [*params.values()]
        )
    return loops


def _half(grads: dict[str, Array], rng: Any) -> dict[str, Any]:
    chosen = rng.permutation(len(grads)) < len(grads) // 2
    return {
        name: grad.copy() if used else None for (name, grad), used in zip(grads.items(), chosen, strict=True)
    }


def experts() -> Loops:
    return _beside_numpy(EXPERTS, lambda params, grads, rng: (params, _half(grads, rng)))


def chosen_experts() -> Loops:
    def inputs(params: dict[str, Array], grads: dict[str, Array], rng: Any) -> Sequence[Any]:
        names = rng.permutation(list(params))[: len(params) // 2].tolist()
        return {name: params[name] for name in names}, {name: grads[name].copy() for name in names}

    return _beside_numpy(EXPERTS, inputs)


def embedding() -> Loops:
    def inputs(params: dict[str, Array], grads: dict[str, Array], rng: Any) -> Sequence[Any]:
        indices = rng.integers(0, 100_000, rng.integers(200, 601))
        rows = optim.Rows(indices, rng.standard_normal((len(indices), 64), np.float32))
        return params, {**{name: grad.copy() for name, grad in grads.items()}, "w100": rows}

    return _beside_numpy([*EXPERTS[:100], (100_000, 64)], inputs)


def two_trees() -> Loops:
    turns: dict[int, int] = {}

    def inputs(params: dict[str, Array], grads: dict[str, Array], rng: Any) -> Sequence[Any]:
        turn = turns[id(params)] = 50 - turns.get(id(params), 0)
        names = list(params)[turn : turn + 50]
        return {name: params[name] for name in names}, {name: grads[name].copy() for name in names}

    return _beside_numpy(EXPERTS[:100], inputs)


def adam_calls() -> Loops:
    def loop(update: Callable[..., None]) -> Loop:
        own: Shapes = [(size,) for size in range(20, 820, 4)]
        params, grads = (random_arrays(own, np.float32, seed, 1.0) for seed in (0, 1))
        tensors = [(p, g, np.zeros_like(p), np.zeros_like(p)) for p, g in zip(params, grads, strict=True)]
        steps = iter(range(1, 2**53))

        def one_round(step: int) -> None:
            lr = _LR / math.sqrt(step)
            for p, g, m, v in tensors:
                update(p, g, m, v, step=step, lr=lr)

        return Loop(lambda: (next(steps),), one_round, params)

    return {"fusestep": loop(kernels.adam), "numpy": loop(numpy_adam)}


def sgd_calls() -> Loops:
    def numpy_sgd(p: Array, g: Array, b: Array, *, lr: float, momentum: float) -> None:
        b *= momentum
        b += g
        p -= lr * b

    def loop(update: Callable[..., None]) -> Loop:
        p, g, b = random_arrays([(64,)] * 3, np.float32, 0, 1.0)

        def calls() -> None:
            for _ in range(_CALLS):
                update(p, g, b, lr=_LR, momentum=0.9)

        return Loop(tuple, calls, [p])

    return {"fusestep": loop(kernels.sgd), "numpy": loop(numpy_sgd)}


def torch_tensors() -> Loops:
    import torch

    def tensors(seed: int) -> list[Any]:
        return [
            torch_tensor(array, "cpu") for array in random_arrays(shapes.MANY_SMALL, np.float32, seed, 1.0)
        ]

    def backward(params: list[Any]) -> Sequence[Any]:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.clone()
        return ()

    grads, ours, theirs = tensors(1), *([*map(torch.nn.Parameter, tensors(0))] for _ in range(2))
    opt = optim.AdamW(_LR)
    fused = torch.optim.AdamW(theirs, _LR, fused=True)
    steps = {
        "fusestep": (ours, lambda: opt.step(ours, [param.grad for param in ours])),
        "torch fused": (theirs, fused.step),
    }
    return {
        name: Loop(partial(backward, own), step, [param.detach().numpy() for param in own])
        for name, (own, step) in steps.items()
    }


def drop_in(own: Shapes, cycles: bool = False) -> Loops:
    """Return loops for our torch AdamW class and for torch's fused one.

    With `cycles`, a scheduler changes the learning rate and a beta, outside the timed section.
    """
    import torch

    from ..optim import torch as drop_ins

    def loop(cls: Any) -> Loop:
        params = [torch.nn.Parameter(torch_tensor(a, "cpu")) for a in random_arrays(own, np.float32, 0, 1.0)]
        opt = cls(params, _LR, fused=True)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10**7) if cycles else None

        def backward() -> Sequence[Any]:
            if scheduler and params[0].grad is not None:
                scheduler.step()
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.clone()
            return ()

        return Loop(backward, opt.step, [param.detach().numpy() for param in params])

    grads = [torch_tensor(array, "cpu") for array in random_arrays(own, np.float32, 1, 1.0)]
    return {"fusestep": loop(drop_ins.AdamW), "torch fused": loop(torch.optim.AdamW)}


def first_steps(rounds: int) -> Row:
    """Time a first step with one group for each tensor.

    The times are per tensor, so they are the same for both counts if the work is linear.
    """

    def seconds(count: int) -> float:
        params, grads = (_named([(8,)] * count, seed) for seed in (0, 1))
        opt = optim.Adam(groups={name: {"lr_scale": 1 + k / count} for k, name in enumerate(params)})
        start = time.perf_counter()
        opt.step(params, grads)
        return (time.perf_counter() - start) / count

    samples = [(seconds(200), seconds(2000)) for _ in range(rounds + 1)][1:]
    return {
        "times": {
            name: summary([*own])
            for name, own in zip(("200", "2,000"), zip(*samples, strict=True), strict=True)
        }
    }


ROWS: dict[str, tuple[Callable[[], Loops], int]] = {
    "280 tensors, a new half with None gradients": (experts, 1),
    "280 tensors, a new half passed in a new order": (chosen_experts, 1),
    "200 to 600 Rows of 100,000 x 64, and 100 tensors": (embedding, 1),
    "two trees of 50 tensors in turns": (two_trees, 1),
    "kernels.adam on each of 200 tensors": (adam_calls, 1),
    "kernels.sgd with momentum on 64 values": (sgd_calls, _CALLS),
}
