"""A whole autograd framework in the style of micrograd, and fusestep as its optimizer, with no glue."""

from dataclasses import dataclass
from itertools import pairwise

import digits
import numpy as np

from fusestep import optim

EPOCHS = 20


class Tensor:
    def __init__(self, data, inputs=()):
        """Each of `inputs` is a tensor, and a function from this one's gradient to its part of that one's."""
        self.data, self.grad, self.inputs = data, None, inputs

    def __matmul__(self, other):
        return Tensor(
            self.data @ other.data, [(self, lambda g: g @ other.data.T), (other, lambda g: self.data.T @ g)]
        )

    def __add__(self, bias):
        return Tensor(self.data + bias.data, [(self, lambda g: g), (bias, lambda g: g.sum(axis=0))])

    def relu(self):
        return Tensor(np.maximum(self.data, 0), [(self, lambda g: g * (self.data > 0))])

    def cross_entropy(self, labels):
        odds = np.exp(self.data - self.data.max(axis=1, keepdims=True))
        chances, wanted = odds / odds.sum(axis=1, keepdims=True), np.eye(10, dtype=np.float32)[labels]
        loss = -np.log((chances * wanted).sum(axis=1)).mean()
        return Tensor(loss, [(self, lambda g: g * (chances - wanted) / len(labels))])

    def backward(self):
        order = {}  # with each tensor after its inputs

        def visit(tensor):
            for source, _ in tensor.inputs:
                if source not in order:
                    visit(source)
            order[tensor] = tensor.grad = None

        visit(self)
        self.grad = np.float32(1)
        for tensor in reversed(order):
            for source, share in tensor.inputs:
                source.grad = share(tensor.grad) + (0 if source.grad is None else source.grad)


@dataclass
class Linear:
    weight: Tensor
    bias: Tensor


class Network:
    def __init__(self, *widths):
        rng = np.random.default_rng(0)
        self.layers = [
            Linear(Tensor(rng.normal(0, (2 / m) ** 0.5, (m, n)).astype("f4")), Tensor(np.zeros(n, "f4")))
            for m, n in pairwise(widths)
        ]

    def __call__(self, images):
        values = Tensor(images)
        for layer in self.layers:
            values = values.relu() @ layer.weight + layer.bias
        return values

    def parameters(self):
        for layer in self.layers:
            yield from (layer.weight, layer.bias)


def report(name, model, images, labels):
    scores = model(images)
    accuracy = (scores.data.argmax(axis=1) == labels).mean()
    print(f"{name:16} test accuracy {accuracy:.1%}  test loss {scores.cross_entropy(labels).data:.4f}")


if __name__ == "__main__":
    train_x, train_y, test_x, test_y = digits.load()
    model, steps = Network(64, 128, 64, 10), EPOCHS * (len(train_x) // 32)
    opt = optim.AdamW(
        optim.schedules.wsd(1e-2, steps, decay=steps // 5, warmup=steps // 20),
        weight_decay=0.1,
        groups={(lambda path, param: param.ndim < 2): {"weight_decay": 0}},
        ema=0.98,
    )
    for epoch in range(1, EPOCHS + 1):
        for images, labels in digits.batches(train_x, train_y, epoch):
            model(images).cross_entropy(labels).backward()
            opt.step(model.parameters())
        if epoch % (EPOCHS // 2) == 0:
            report(f"epoch {epoch}", model, test_x, test_y)
            with opt.averaged(model.parameters()):
                report("  averaged", model, test_x, test_y)
