"""Rows that only torch can run: Muon beside torch's, and the CPU's step when a GPU offloads its optimizer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..kernels.formats.dtypes import numpy_dtype
from . import peers, shapes
from .loops import Row
from .peers import random_arrays
from .shapes import Shapes
from .timing import Step, race, wall_clock

_SMALL_MATRICES: Shapes = shapes.parse("48*128x128,24*512x128")
_SLOW_SECONDS = 2.0


def _muon(rounds: int, own: Shapes) -> Row:
    """Time both classes with their defaults. Without bfloat16 instructions, torch's takes many seconds."""
    import torch

    from ..optim.torch import Muon

    start = random_arrays(own, np.float32, 0, 0.05)
    grads = random_arrays(own, np.float32, 1, 1.0)
    ours = peers.on_tensors("fusestep", lambda params: Muon(params).step, start, grads)
    theirs = peers.on_tensors("torch", lambda params: torch.optim.Muon(params).step, start, grads)
    ours.step()
    seconds = wall_clock(theirs.step, 1)
    if not peers.are_close(ours, theirs, start, is_coarse=True):
        raise ValueError("fusestep's result differs from that of torch")
    is_slow = seconds > _SLOW_SECONDS
    return {
        "times": race(
            {"fusestep": ours.step, "torch": theirs.step}, 2 if is_slow else rounds, warms=not is_slow
        )
    }


def _with_casts(make: Callable[[list[Any]], Any], params: list[Any]) -> Step:
    """Return a step on float32 master weights, which casts the gradients in and the weights out."""
    masters = [param.float() for param in params]
    for master in masters:
        master.grad = master.clone()
    opt = make(masters)

    def step() -> None:
        for param, master in zip(params, masters, strict=True):
            master.grad.copy_(param.grad)
        opt.step()
        for param, master in zip(params, masters, strict=True):
            param.copy_(master)

    return step


def _offload(rounds: int, own: Shapes, may_compile: bool) -> Row:
    import torch

    from ..optim.torch import AdamW

    options = peers.OPTIONS["AdamW"]
    half = numpy_dtype("bfloat16")
    start = random_arrays(own, half, 0, 0.05)
    grads = random_arrays(own, half, 1, 1.0)
    classes = {"torch fused, with casts": partial(torch.optim.AdamW, fused=True)}
    if may_compile and (cls := peers.deepspeeds_adam()):
        classes["DeepSpeed, with casts"] = cls
    ours = peers.on_tensors("fusestep", lambda params: AdamW(params, **options).step, start, grads)
    others = [
        peers.on_tensors(name, partial(_with_casts, partial(cls, **options)), start, grads)
        for name, cls in classes.items()
    ]
    right, wrong = peers.agreeing(ours, others, start)
    return {"times": race({peer.name: peer.step for peer in (ours, *right)}, rounds), "left_out": wrong}


def rows(rounds: int, large: Shapes, quick: bool) -> Iterator[tuple[str, str, Callable[[], Row]]]:
    import torch

    yield (
        "peers",
        "large, bfloat16 in and out, as under CPU offload",
        partial(_offload, rounds, large, not quick),
    )
    if hasattr(torch.optim, "Muon"):
        block: Shapes = [shape for shape in shapes.gpt2_blocks(1) if len(shape) == 2]
        for name, own in (("a GPT-2 block", block), ("48 of 128 x 128, 24 of 512 x 128", _SMALL_MATRICES)):
            yield (
                "drop-in",
                f"Muon, {name}",
                partial(_muon, min(rounds, 7), shapes.narrowed(own, 8 if quick else 1)),
            )
