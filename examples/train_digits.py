"""Trains a NumPy network on scikit-learn's digits, in float32 and with float16 weights."""

import time

import digits
import numpy as np
from tqdm import trange

from fusestep import optim

EPOCHS, LR, WEIGHT_DECAY = 30, 2e-3, 1e-2


class NumpyAdamW:
    """The same optimizer as one would write it by hand, with float32 master weights."""

    def __init__(self):
        self.state, self.steps = {}, 0

    def step(self, params, grads):
        self.steps += 1
        for index, (layer, layer_grads) in enumerate(zip(params, grads, strict=True)):
            for name, grad in layer_grads.items():
                if (index, name) not in self.state:
                    master = layer[name].astype(np.float32, copy=False)
                    self.state[index, name] = master, np.zeros_like(grad), np.zeros_like(grad)
                master, m, v = self.state[index, name]
                m += 0.1 * (grad - m)
                v += 0.001 * (grad * grad - v)
                master *= 1 - LR * WEIGHT_DECAY
                master -= LR / (1 - 0.9**self.steps) * m / (np.sqrt(v / (1 - 0.999**self.steps)) + 1e-8)
                if master is not layer[name]:
                    layer[name][...] = master


def train(name, opt, dtype):
    train_x, train_y, test_x, test_y = digits.load()
    params, seconds = digits.initial_params(dtype), []
    for epoch in trange(EPOCHS, desc=f"{dtype}, {name}", unit="epoch", leave=False):
        for images, labels in digits.batches(train_x, train_y, epoch):
            grads = digits.gradients(params, images, labels)
            start = time.perf_counter()
            opt.step(params, grads)
            seconds.append(time.perf_counter() - start)
    accuracy = digits.accuracy(params, test_x, test_y)
    # The median leaves out the first steps, which compile the kernel or load it from the cache.
    microseconds = np.median(seconds) * 1e6
    print(f"{dtype}  {name:8}  test accuracy {accuracy:.1%}  optimizer {microseconds:5.1f} us a step")


if __name__ == "__main__":
    for dtype in ("float32", "float16"):
        train("fusestep", optim.AdamW(LR, weight_decay=WEIGHT_DECAY), dtype)
        train("NumPy", NumpyAdamW(), dtype)
