"""Measure what each feature costs, compared with the same step without it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .. import kernels, optim
from . import shapes
from .loops import EXPERTS, Loop, Loops, Row, clock
from .peers import random_arrays
from .roofline import roofline
from .shapes import Shapes
from .timing import race

_LONG_RUN = 10**9  # steps, so that every schedule is still moving


class _Tensor:
    def __init__(self, data: Any) -> None:
        self.data = data
        self.grad = None


def _data(own: Shapes) -> tuple[list[Any], list[Any]]:
    return random_arrays(own, np.float32, 0, 0.05), random_arrays(own, np.float32, 1, 1.0)


def _own_gradients() -> Loops:
    params, grads = _data(shapes.MANY_SMALL)
    others = _data(shapes.MANY_SMALL)[0]
    tensors = [*map(_Tensor, params)]

    def backward() -> tuple[Any, ...]:
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = grad.copy()
        return (tensors,)

    return {
        "fusestep": Loop(backward, optim.AdamW().step, params),
        "two ready lists": Loop(
            lambda: (others, [grad.copy() for grad in grads]), optim.AdamW().step, others
        ),
    }


def _schedules() -> Loops:
    def loop(opt: optim.Optimizer) -> Loop:
        params, grads = _data(EXPERTS[:200])
        return Loop(lambda: (params, [grad.copy() for grad in grads]), opt.step, params)

    scheduled = optim.AdamW(
        optim.schedules.cosine(1e-3, _LONG_RUN),
        betas=(optim.schedules.linear(0.9, _LONG_RUN, end=0.8), 0.999),
        weight_decay=optim.schedules.cosine(0.01, _LONG_RUN, end=0.1),
    )
    return {"fusestep": loop(scheduled), "fixed options": loop(optim.AdamW())}


def _option(rounds: int, own: Shapes, **options: Any) -> Row:
    steps = {"fusestep": optim.AdamW(**options).step, "without": optim.AdamW().step}
    data = _data(own)
    return {"times": race({name: partial(step, *data) for name, step in steps.items()}, rounds)}


def _accumulation(rounds: int, own: Shapes) -> Row:
    params, grads = _data(own)
    opt = optim.AdamW(accumulate=_LONG_RUN)
    sums = [grad.copy() for grad in grads]
    contenders = {
        "fusestep": partial(opt.step, params, grads),
        "roofline": roofline([*zip(sums, grads, strict=True)]),
    }
    return {"times": race(contenders, rounds)}


def _norms(rounds: int, own: Shapes) -> Row:
    """Time the per-tensor gradient norms.

    Every guarded step computes them, so the baseline is a call of `grad_norm` followed by an unguarded step.
    """
    data = _data(own)
    guarded = optim.AdamW(skip_nonfinite=True)
    plain = optim.AdamW()

    def without() -> None:
        kernels.grad_norm(data[1])
        plain.step(*data)

    return {
        "times": race({"fusestep": partial(guarded.step, *data), "grad_norm, then a step": without}, rounds)
    }


def _in_parts(rounds: int, own: Shapes) -> Row:
    params, grads = _data(own)
    opt = optim.AdamW()

    def step() -> None:
        with opt.in_parts():
            for path in reversed(range(len(params))):
                opt.step({path: params[path]}, {path: grads[path]})

    return {
        "times": race({"fusestep": step, "a whole step": partial(optim.AdamW().step, params, grads)}, rounds)
    }


def rows(rounds: int, large: Shapes, quick: bool) -> Iterator[tuple[str, Callable[[], Row]]]:
    for name, make in (
        ("1,000 objects with .data and .grad", _own_gradients),
        ("three options on schedules, 200 tensors", _schedules),
    ):
        yield name, partial(lambda make: {"times": race(make(), rounds, clock)}, make)
    yield "ema, large", partial(_option, rounds, large, ema=0.999)
    yield "bounds, large", partial(_option, rounds, large, bounds=(-1, 1))
    yield "cautious_decay, large", partial(_option, rounds, large, cautious_decay=True)
    yield "clip_tensor_norm, large", partial(_option, rounds, large, clip_tensor_norm=1.0)
    gpt2 = shapes.narrowed(shapes.gpt2(), 8 if quick else 1)
    yield "GPT-2's 148 tensors in 148 parts", partial(_in_parts, rounds, gpt2)
    yield "unread grad_norms, large", partial(_norms, rounds, large)
    yield "unread grad_norms, 1,000 tensors", partial(_norms, rounds, shapes.MANY_SMALL)
    yield "a call that only accumulates, large", partial(_accumulation, rounds, large)
