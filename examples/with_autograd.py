"""HIPS autograd: nested float32 parameters, whose gradients come back in float64 and in Fortran order."""

import autograd.numpy as np
import digits
from autograd import grad

from fusestep import optim


def scores(params, images):
    hidden = np.tanh(np.dot(images, params["hidden"]["w"]) + params["hidden"]["b"])
    return np.dot(hidden, params["output"][0].T)


def loss(params, images, labels):
    return np.mean((scores(params, images.astype(float)) - np.eye(10)[labels]) ** 2)


train_x, train_y, test_x, test_y = digits.load()
params = {"hidden": digits.initial_params()[0], "output": [np.zeros((10, 128), np.float32)]}

opt = optim.Adam(3e-3)
for epoch in range(20):
    for batch in digits.batches(train_x, train_y, epoch):
        opt.step(params, grad(loss)(params, *batch))

print(f"test accuracy {np.mean(scores(params, test_x).argmax(axis=1) == test_y):.1%}")
