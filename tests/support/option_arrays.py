"""Steps whose options are arrays, on any device."""

import numpy as np

from fusestep import optim


def on(device, options):
    def put(value):
        if isinstance(value, tuple):
            return tuple(map(put, value))
        return device.put(value) if isinstance(value, np.ndarray) else value

    return {name: put(value) for name, value in options.items()}


def stepped(device, shape=(2, 3), **options):
    param = device.full(shape, 0, "float64")
    optim.SGD(1, **options).step({"theta": param}, {"theta": device.full(shape, -1, "float64")})
    return device.get(param)
