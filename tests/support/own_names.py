"""A user's algorithm that had an option `bounds` and a slot `ema`, after the changelog's upgrade step.

`python -m support.own_names FILE` wrote tests/data/own-names.pickle with adfe82b, under the old names.
"""

import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

from fusestep import kernels, optim


def coefficients(o, progress):
    return o.lr, 0.5, o.limits[0], o.limits[1]


def rule(param, grad, state, c):
    lr, half, low, high = c
    mean = half * (state[0] + grad)
    return param - lr * min(max(mean, low), high), (mean,)


@kernels.algorithm(coefficients, rule, renamed={"bounds": "limits", "ema": "mean"})
def clamped(param, grad, mean, *, step=None, lr=0.1, limits=(-1.0, 1.0)): ...


class Clamped(optim.Optimizer, kernel=clamped): ...


def advance(opt, params, steps):
    for step in steps:
        opt.step(params, {name: np.linspace(-3, 3, 5) + step for name in params})
    return params


def advance_torch(opt, steps):
    import torch

    (param,) = opt.param_groups[0]["params"]
    for step in steps:
        param.grad = torch.linspace(-3, 3, 5) + step
        opt.step()
    return param.detach().numpy().copy()


def main(file):
    import torch

    from fusestep.optim.torch import adapt

    opt = Clamped(groups={"b": {"limits": (-0.5, 0.25)}})
    opt.limits = (-2.0, 1.5)
    params = advance(opt, {"a": np.ones(5), "b": np.ones(5)}, range(2))
    of_torch = adapt(Clamped)([torch.nn.Parameter(torch.ones(5))], limits=(-2.0, 1.5))
    advance_torch(of_torch, range(2))
    saved = {
        "optimizer": opt,
        "config": opt.get_config(),
        "state_dict": opt.state_dict(),
        "params": params,
        "torch optimizer": of_torch,
        "torch state_dict": of_torch.state_dict(),
    }
    records = {key: pickle.dumps(value) for key, value in saved.items()}
    with tempfile.TemporaryDirectory() as folder:
        opt.save(path := Path(folder, "saved"))
        records["checkpoint"] = pickle.dumps(path.read_bytes())
    records["later"] = pickle.dumps(advance(opt, params, range(2, 4)))
    records["torch later"] = pickle.dumps(advance_torch(of_torch, range(2, 4)))
    file.write_bytes(pickle.dumps(records))


if __name__ == "__main__":
    from support import own_names  # Pickles must name this module, and not __main__.

    own_names.main(Path(sys.argv[1]))
