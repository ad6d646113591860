"""The data and the small network that the examples share. Nothing here knows about fusestep."""

from itertools import pairwise

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def load():
    """Training images and labels, then test images and labels."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    train_x, test_x, train_y, test_y = train_test_split(
        images, labels, test_size=0.2, random_state=0, stratify=labels
    )
    return train_x, train_y, test_x, test_y


def batches(images, labels, epoch, size=32):
    order = np.random.default_rng(epoch).permutation(len(images))
    for start in range(0, len(order) - size + 1, size):
        yield images[order[start : start + size]], labels[order[start : start + size]]


def initial_params(dtype=np.float32, widths=(64, 128, 64, 10)):
    rng = np.random.default_rng(0)
    return [
        {
            "w": rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs)).astype(dtype),
            "b": np.zeros(outputs, dtype),
        }
        for inputs, outputs in pairwise(widths)
    ]


def forward(params, images):
    """Each layer's input, and the log-probabilities. Arithmetic is float32, whatever the weights are."""
    inputs, values = [], images
    for layer in params:
        inputs.append(np.maximum(values, 0))
        values = inputs[-1] @ layer["w"].astype(np.float32) + layer["b"].astype(np.float32)
    values -= values.max(axis=1, keepdims=True)
    return inputs, values - np.log(np.exp(values).sum(axis=1, keepdims=True))


def gradients(params, images, labels):
    inputs, log_probabilities = forward(params, images)
    error = (np.exp(log_probabilities) - np.eye(10, dtype=np.float32)[labels]) / len(labels)
    grads = []
    for layer, values in zip(reversed(params), reversed(inputs), strict=True):
        grads.insert(0, {"w": values.T @ error, "b": error.sum(axis=0)})
        error = error @ layer["w"].astype(np.float32).T * (values > 0)
    return grads


def loss(params, images, labels):
    return float(-forward(params, images)[1][np.arange(len(labels)), labels].mean())


def accuracy(params, images, labels):
    return float((forward(params, images)[1].argmax(axis=1) == labels).mean())
