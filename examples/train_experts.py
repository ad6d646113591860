"""A mixture of experts learns to predict the next word of Python's language reference.

Each batch touches a few rows of the embedding table and a few of the experts, so no two steps are alike.
"""

import collections
import re
import time
from pydoc_data.topics import topics

import numpy as np

from fusestep import optim

CONTEXT, WIDTH, EXPERTS, PREDICTED = 3, 16, 48, 100
STEPS, BATCH, LR = 2000, 32, 3e-3


def load():
    """Contexts and next words for training, the same held out, and the number of distinct words."""
    lines = dict.fromkeys("\n".join(topics.values()).lower().splitlines())  # Topics repeat each other.
    words = re.findall(r"[a-z]+|[.,]", " ".join(lines))
    numbers = {word: number for number, (word, _) in enumerate(collections.Counter(words).most_common())}
    windows = np.lib.stride_tricks.sliding_window_view([numbers[word] for word in words], CONTEXT + 1)
    windows = np.random.default_rng(0).permutation(windows[windows[:, -1] < PREDICTED])
    return windows[2000:], windows[:2000], len(numbers)


def initial_params(vocabulary):
    rng = np.random.default_rng(0)

    def layer(inputs, outputs):
        return {
            "w": rng.normal(0, inputs**-0.5, (inputs, outputs)).astype("f4"),
            "b": np.zeros(outputs, "f4"),
        }

    return {
        "table": rng.normal(0, 0.3, (vocabulary, WIDTH)).astype("f4"),
        "experts": [layer(CONTEXT * WIDTH, WIDTH) for _ in range(EXPERTS)],
        "head": layer(WIDTH, PREDICTED),
    }


def loss_and_gradients(params, windows):
    context, target, count = windows[:, :-1], windows[:, -1], len(windows)
    inputs, hidden = params["table"][context].reshape(count, -1), np.empty((count, WIDTH), "f4")
    routes = context[:, -1] % EXPERTS  # The last word picks the expert.
    chosen = {number: routes == number for number in np.unique(routes)}
    for number, own in chosen.items():
        hidden[own] = np.tanh(inputs[own] @ params["experts"][number]["w"] + params["experts"][number]["b"])
    scores = hidden @ params["head"]["w"] + params["head"]["b"]
    error = np.exp(scores - scores.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    loss = -np.log(error[np.arange(count), target]).mean()

    error[np.arange(count), target] -= 1
    error /= count
    grads = {"head": {"w": hidden.T @ error, "b": error.sum(axis=0)}, "experts": [None] * EXPERTS}
    error, input_error = error @ params["head"]["w"].T * (1 - hidden**2), np.empty_like(inputs)
    for number, own in chosen.items():
        grads["experts"][number] = {"w": inputs[own].T @ error[own], "b": error[own].sum(axis=0)}
        input_error[own] = error[own] @ params["experts"][number]["w"].T
    grads["table"] = optim.Rows(context, input_error.reshape(count, CONTEXT, WIDTH))
    return float(loss), grads


class NumpyAdam:
    """The same optimizer as one would write it by hand for this model."""

    def __init__(self):
        self.state = {}

    def step(self, params, grads):
        layers = zip([params["head"], *params["experts"]], [grads["head"], *grads["experts"]], strict=True)
        for layer, own in layers:
            for name, grad in (own or {}).items():
                self.update(layer[name], grad, *self.next_state(layer[name]))
        rows, places = np.unique(grads["table"].indices, return_inverse=True)
        summed = np.zeros((len(rows), WIDTH), "f4")
        np.add.at(summed, places, grads["table"].values)
        m, v, step = self.next_state(params["table"])
        touched = params["table"][rows], m[rows], v[rows]
        self.update(touched[0], summed, *touched[1:], step)
        params["table"][rows], m[rows], v[rows] = touched

    def next_state(self, param):
        if id(param) not in self.state:
            self.state[id(param)] = [np.zeros_like(param), np.zeros_like(param), 0]
        self.state[id(param)][2] += 1
        return self.state[id(param)]

    def update(self, param, grad, m, v, step):
        m += 0.1 * (grad - m)
        v += 0.001 * (grad * grad - v)
        param -= LR / (1 - 0.9**step) * m / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)


if __name__ == "__main__":
    train, held_out, vocabulary = load()
    runs = {"fusestep": optim.Adam(LR), "NumPy": NumpyAdam()}
    params, seconds = {name: initial_params(vocabulary) for name in runs}, {name: [] for name in runs}
    print(f"untrained  held-out loss {loss_and_gradients(params['NumPy'], held_out)[0]:.3f}")
    for batch in np.random.default_rng(1).integers(len(train), size=(STEPS, BATCH)):
        for name, opt in runs.items():
            _, grads = loss_and_gradients(params[name], train[batch])
            start = time.perf_counter()
            opt.step(params[name], grads)
            seconds[name].append(time.perf_counter() - start)
    for name in runs:
        loss, microseconds = loss_and_gradients(params[name], held_out)[0], np.median(seconds[name]) * 1e6
        print(f"{name:9}  held-out loss {loss:.3f}  optimizer {microseconds:5.1f} us a step")
