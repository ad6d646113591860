"""A run with every feature on, which can be stopped after any step and taken up again."""

import numpy as np

from fusestep import optim

from . import adabelief
from .algorithms import cases
from .reference import DTYPES

RUNS = {
    **{key: (row.cls, options) for key, (row, options) in cases(plain=True).items()},
    "own": (adabelief.AdaBelief, {}),
}
ROUNDINGS = ("nearest", "stochastic", "compensated")


def new_optimizer(key):
    cls, options = RUNS[key]
    groups = {f"*/{rounding}": {"rounding": rounding} for rounding in ROUNDINGS}
    groups["bfloat16/*"] = {"state_dtype": "param", "lr": optim.schedules.linear(0.05, 20)}
    features = {"loss_scale": optim.DynamicScale(4, interval=3), "clip_norm": 10, "seed": 7, "groups": groups}
    return cls(**options | {"lr": optim.schedules.cosine(0.1, 12, warmup=2)}, **features)


def tree(seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return {
        f"{dtype}/{rounding}": np.asfortranarray(scale * rng.normal(size=(3, 11))).astype(dtype)
        for dtype in DTYPES
        for rounding in ROUNDINGS[: 3 if "16" in dtype else 1]
    }


def advance(device, opt, params, steps):
    for step in steps:
        grads = {path: device.put(grad) for path, grad in tree(step + 1, opt.loss_scale).items()}
        if step in (1, 7):
            grads["float32/nearest"] = None
        if step in (2, 8):
            grads["float64/nearest"][0, 0] = np.inf
        opt.step(params, grads)


def fingerprint(device, opt, params):
    saved = opt.state_dict()
    state = {
        (path, slot): array for path, slots in saved.pop("state").items() for slot, array in slots.items()
    }
    arrays = [*map(device.get, params.values()), *(state[key] for key in sorted(state))]
    return saved, [(array.dtype.name, array.tobytes()) for array in arrays]
