"""A program that gives input past each limit, under a cap on its memory and on each call's CPU time."""

import copy
import functools
import itertools
import json
import pickle
import resource
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fusestep import kernels, optim
from fusestep.optim import schedules, torch as for_torch
from fusestep.optim.checkpoint.file import write


def nested(wrap, levels, inner):
    return functools.reduce(lambda nest, _: wrap(nest), range(levels), inner)


def doubled(inner):
    return nested(lambda nest: [nest, nest], 40, inner)


def deep(levels, inner):
    return nested(lambda nest: [nest], levels, inner)


def joined(levels):
    return nested(lambda inner: schedules.join([inner, 0.1], [5]), levels, schedules.constant(1.0))


def step(params, grads):
    return optim.SGD(1.0).step(params, grads)


def averaged(params):
    with optim.SGD(1.0, ema=0.5).averaged(params):
        pass


def load_with_lr(lr):
    opt = optim.SGD(1.0)
    config = opt.get_config()
    write(sys.argv[1], config | {"options": config["options"] | {"lr": lr}}, opt.state_dict())
    optim.load(sys.argv[1])


def within_the_limits():
    param, grad = np.zeros(2), np.ones(2)
    step({"a/" * 1000: param}, {"a/" * 1000: grad})
    optim.SGD(1.0).bind(deep(1000, param), deep(1000, grad))()
    step([None] * 40_000 + [param], [None] * 40_000 + [grad])
    step(param, optim.Rows(range(2), [1.0, 1.0]))
    step(param, optim.Masked(grad, [True, True]))
    kernels.sgd([param], [grad], lr=range(1, 2), step=range(1, 2))
    opt = copy.deepcopy(pickle.loads(pickle.dumps(optim.SGD(joined(2000)))))
    optim.from_config(json.loads(json.dumps(opt.get_config()))).step(param, grad)
    assert param.tolist() == [-7, -7]
    step([], [])
    averaged([param])


def past_the_limits():
    p, g = np.zeros(2), np.ones(2)
    cycle = []
    cycle += [cycle, cycle]
    tensor = torch.ones(2, requires_grad=True)
    yield "more than", lambda: optim.SGD(1.0).step(itertools.cycle([SimpleNamespace(data=p, grad=g)]))
    yield "more than", lambda: for_torch.SGD(itertools.cycle([tensor]))
    yield "more than", lambda: for_torch.SGD([{"params": itertools.cycle([tensor])}])
    yield "more than", lambda: step(doubled(p), doubled(g))
    yield "more than", lambda: step([p], doubled(None))
    yield "more than", lambda: step(doubled([]), None)
    yield "more than", lambda: step([None] * 2**21, None)
    yield "more than", lambda: averaged(doubled(p))
    yield "too deeply", lambda: step(deep(2000, p), None)
    yield "too deeply", lambda: step({"a/" * 2000: p}, None)
    yield "too deeply", lambda: step({"/" * 10**7: p}, None)
    yield "too deeply", lambda: step(p, optim.Masked(g, cycle))
    yield "more than", lambda: step(p, optim.Masked(g, doubled(True)))
    yield "more than", lambda: step(p, optim.Rows(doubled(0), g))
    yield "more than", lambda: step(p, optim.Rows([0], doubled(1.0)))
    yield "too deeply", lambda: load_with_lr(deep(600, 0.1))
    yield "more than", lambda: nested(lambda inner: schedules.join([inner, inner], [5]), 40, 0.1)
    yield "more than", lambda: schedules.join(itertools.repeat(0.1), [1])
    yield "more than", lambda: schedules.join([0.1], itertools.count())
    yield "more than", lambda: optim.from_config({"class": "SGD", "options": {"lr": doubled(0.1)}})
    yield "maximize must", lambda: optim.SGD(1.0, maximize=doubled(True))
    yield "groups must", lambda: optim.SGD(1.0, groups=doubled(0))
    yield "ns_steps", lambda: optim.Muon(ns_steps=100)
    yield "1024", lambda: kernels.set_num_threads(1025)
    yield "2..53", lambda: kernels.sgd(p, g, lr=1.0, step=2**53)
    for long in (range(1, 10**10), range(1, 10**30)):
        yield "step has", lambda long=long: kernels.sgd([p], [g], lr=1.0, step=long)
        yield "more than", lambda long=long: kernels.sgd([p], [g], lr=long)
        yield "more than", lambda long=long: kernels.view(p, "float64", long)
        yield "more than", lambda long=long: optim.Muon(ns_coefficients=long)
        yield "must be", lambda long=long: optim.Muon(ns_coefficients=[long])
        yield "must be", lambda long=long: optim.Adam(betas=long)
        yield "more than", lambda long=long: optim.SGD(1.0, groups=long)
        yield "more than", lambda long=long: step(p, optim.Rows(long, g))
        yield "more than", lambda long=long: step(p, optim.Rows([0], [long]))
        yield "more than", lambda long=long: step(p, optim.Masked(g, [long]))


if __name__ == "__main__":
    within_the_limits()  # This compiles what the rest need.
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, in_use + 2**29))
    for number, (cause, call) in enumerate(past_the_limits()):
        print(number, cause, flush=True)
        signal.setitimer(signal.ITIMER_VIRTUAL, 10)  # The signal ends the process, even in compiled code.
        with pytest.raises((TypeError, ValueError), match=cause):
            call()
    print("all refused")
