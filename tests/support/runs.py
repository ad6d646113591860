"""Short seeded runs over tensors of several shapes, for the algorithms to which a shape matters."""

import numpy as np

MATRICES = [(7, 33), (40, 3), (2, 5, 3), (1, 4)]


def shapes_for(algorithm, *others):
    return [*others, *MATRICES, *([] if algorithm.multiplies_matrices else [(37,), ()])]


def arrays(shapes, seed, dtype="f4", mean=0.0):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.normal(mean, size=shape)).astype(dtype) for shape in shapes]


def take_steps(device, opt, shapes, steps=range(4), params=None, dtype="f4"):
    """Return the optimizer and the parameters. A step's number seeds its gradients, so a run can resume."""
    params = params or [*map(device.put, arrays(shapes, 99, dtype))]
    for step in steps:
        opt.step(params, [*map(device.put, arrays(shapes, step, dtype, 0.5))])
    return opt, params


def bits(device, opt, params):
    saved = opt.state_dict()
    state = {path: {k: a.tobytes() for k, a in own.items()} for path, own in saved["state"].items()}
    return [device.get(p).tobytes() for p in params], state, saved["counts"], saved.get("carried")


def ones(device, *names, dtype="float32"):
    return {name: device.full(2, 1, dtype) for name in names}


def stepped(opt, params, steps, device):
    for _ in range(steps):
        opt.step(params, ones(device, *params))
    return opt
