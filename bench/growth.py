"""How the cost of a feature grows with ten times the tensors, groups or parts. Ten is in proportion."""

import gc
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .. import optim
from . import peers

Work = Callable[[], object]
Setup = Callable[[int], Work]  # It takes the size, and returns the work to measure.


def _arrays(count: int) -> dict[str, Any]:
    return {f"w{number}": np.ones((4, 4), np.float32) for number in range(count)}


def _after_one_call(setup: Setup, count: int) -> Work:
    work = setup(count)
    work()
    return work


def _in_parts(opt: optim.Optimizer, params: dict[str, Any]) -> Work:
    grad = np.ones((4, 4), np.float32)

    def step() -> None:
        with opt.in_parts():
            for path, param in params.items():
                opt.step({path: param}, {path: grad})

    return step


def _scheduled_parts(count: int) -> Work:
    params = _arrays(count)
    groups = {path: {"lr_scale": 1 + number / count} for number, path in enumerate(params)}
    return _in_parts(optim.AdamW(optim.schedules.cosine(0.1, 100), groups=groups), params)


def _parts_after_bind(count: int) -> Work:
    params = _arrays(count)
    opt = optim.AdamW(ema=0.9)
    opt.bind(params, _arrays(count))
    return _in_parts(opt, params)


def _partition(count: int) -> optim.Partition:
    return optim.Partition({f"w{number}": optim.NAdam() for number in range(count)})


def _partition_step(count: int) -> Work:
    return partial(_partition(count).step, _arrays(count), _arrays(count))


def _partition_rates(count: int) -> Work:
    opt = _partition(count)
    step = partial(opt.step, _arrays(count), _arrays(count))
    step()

    def set_and_step() -> None:
        for key in opt.parts:
            opt.parts[key].lr *= 0.9
        step()

    return set_and_step


def _torch_params(count: int) -> list[Any]:
    import torch

    params = [torch.nn.Parameter(torch.ones(4, 4)) for _ in range(count)]
    for param in params:
        param.grad = torch.ones(4, 4)
    return params


def _torch_adam(params: list[Any]) -> Any:
    from ..optim.torch import Adam

    return Adam([{"params": [param]} for param in params])


def _torch_partition(params: list[Any]) -> Any:
    from ..optim.torch import NAdam, Partition

    return Partition([NAdam([param]) for param in params])


def _reindex(count: int, with_steps: bool = False) -> Work:
    from ..optim.torch import Adam

    params = _torch_params(count)
    opt = Adam(params)
    opt.step()
    replacements = _torch_params(count)

    def reindex_all() -> None:
        for number, (old, new) in enumerate(zip(params, replacements, strict=True)):
            opt.reindex(old, new, [3, 2, 1, -1])
            if with_steps and number % (count // 10) == 0:  # A step itself visits every parameter.
                opt.step()
        opt.step()

    return reindex_all


def _with_new_rates(make: Callable[[list[Any]], Any], count: int, in_backward: bool = False) -> Work:
    params = _torch_params(count)
    opt = make(params)
    if in_backward:
        opt.zero_grad()
        opt.step_in_backward()

    def step() -> None:
        for group in opt.param_groups:
            group["lr"] *= 0.9
        if in_backward:
            sum((param.sum() for param in params[1:]), params[0].sum()).backward()
        opt.step()

    return step


def _cases() -> Iterator[tuple[str, Setup]]:
    yield "in_parts, a schedule and a group for each tensor", partial(_after_one_call, _scheduled_parts)
    yield "in_parts, first step after bind, with ema", _parts_after_bind
    yield (
        "in_parts on a Partition",
        partial(_after_one_call, lambda count: _in_parts(_partition(count), _arrays(count))),
    )
    yield "Partition, construction", lambda count: partial(_partition, count)
    yield "Partition, first step", _partition_step
    yield "Partition, later step", partial(_after_one_call, _partition_step)
    yield "Partition, new rates and a step", _partition_rates
    if not peers.installed("torch"):
        return
    yield "torch reindex of each parameter", _reindex
    yield "torch reindex of each parameter, among ten steps", partial(_reindex, with_steps=True)
    for name, make in (("a group for each parameter", _torch_adam), ("Partition", _torch_partition)):
        in_backward = partial(_with_new_rates, make, in_backward=True)
        yield f"torch {name}, construction", lambda count, make=make: partial(make, _torch_params(count))  # type: ignore[misc]
        yield f"torch {name}, first step", partial(_with_new_rates, make)
        yield f"torch {name}, new rates and a step", partial(_after_one_call, partial(_with_new_rates, make))
        yield f"torch {name}, step_in_backward", partial(_after_one_call, in_backward)


def _cpu_seconds(work: Work) -> float:
    gc.collect()  # A collection of what came before would cost the same at either size.
    start = time.thread_time()
    work()
    return time.thread_time() - start


def _peak_bytes(work: Work) -> float:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _measure(setup: Setup, cost: Callable[[Work], float], size: int, rounds: int) -> dict[str, Any]:
    setup(size)()  # This compiles the kernels.
    costs = [(cost(setup(size)), cost(setup(10 * size))) for _ in range(rounds)]
    small, large = map(min, zip(*costs, strict=True))
    return {"size": size, "small": small, "large": large, "is_memory": cost is _peak_bytes}


def rows(quick: bool) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    size, rounds = (10, 1) if quick else (100, 3)
    for name, setup in _cases():
        yield name, partial(_measure, setup, _cpu_seconds, size, rounds)
    yield "Partition, first step's peak memory", partial(_measure, _partition_step, _peak_bytes, size, 1)
