"""Logistic regression on digits, with the backward pass and AdamW in one `@cuda.jit` kernel. It needs a GPU.

Each thread works out one weight's gradient and applies it at once, so no gradient is ever stored.
The last argument of `update` is the weight's position, from which bfloat16 would draw its random rounding.
"""

import digits
import numpy as np
from numba import cuda

from fusestep import kernels

coefficients, update = kernels.scalar(kernels.adamw, dtype="float32")


@cuda.jit
def backward_and_step(w, m, v, images, errors, c):
    i = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    if i < w.size:
        pixel, digit = i // errors.shape[1], i % errors.shape[1]
        grad = np.float32(0)
        for sample in range(len(images)):
            grad += images[sample, pixel] * errors[sample, digit]
        w[i], (m[i], v[i]) = update(w[i], grad, (m[i], v[i]), c, i)


def errors_of(weights, images, labels):
    scores = np.exp(images @ weights.reshape(-1, 10))
    return (scores / scores.sum(axis=1, keepdims=True) - np.eye(10, dtype="f4")[labels]) / len(labels)


if __name__ == "__main__":
    train_x, train_y, test_x, test_y = digits.load()
    w, m, v = (cuda.to_device(np.zeros(640, "f4")) for _ in range(3))
    images = cuda.to_device(train_x)
    for step in range(1, 301):
        errors = cuda.to_device(errors_of(w.copy_to_host(), train_x, train_y))
        backward_and_step[3, 256](w, m, v, images, errors, coefficients(step=step, lr=0.03))
    print(
        f"test accuracy {((test_x @ w.copy_to_host().reshape(-1, 10)).argmax(axis=1) == test_y).mean():.1%}"
    )
