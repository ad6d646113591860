"""Trains bfloat16 weights at a small learning rate under each rounding. Give a file name for a plot."""

import sys

import digits
from matplotlib.figure import Figure
from ml_dtypes import bfloat16
from tqdm import trange

from fusestep import optim

EPOCHS, LR = 100, 3e-5
RUNS = {
    "float32": ("float32", {}),
    "bfloat16, compensated": (bfloat16, {}),
    "bfloat16, stochastic": (bfloat16, {"rounding": "stochastic"}),
    "bfloat16 state too, stochastic": (bfloat16, {"rounding": "stochastic", "state_dtype": "bfloat16"}),
    "bfloat16, stochastic, 8-bit state": (bfloat16, {"rounding": "stochastic", "state_dtype": "8bit"}),
    "bfloat16, nearest": (bfloat16, {"rounding": "nearest"}),
}


def losses(name, dtype, options):
    images, labels, _, _ = digits.load()
    params, opt = digits.initial_params(dtype), optim.Adam(LR, **options)
    for epoch in trange(EPOCHS, desc=name, unit="epoch", leave=False):
        for batch in digits.batches(images, labels, epoch):
            opt.step(params, digits.gradients(params, *batch))
        yield digits.loss(params, images, labels)


if __name__ == "__main__":
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, run), style in zip(RUNS.items(), ("k-", "--", "-.", ":", ":", "-"), strict=True):
        curve = list(losses(name, *run))
        print(f"{name:34} final loss {curve[-1]:.4f}")
        axes.semilogy(range(1, EPOCHS + 1), curve, style, label=name)
    axes.set(xlabel="epoch", ylabel="training loss", title=f"Digits, Adam at lr {LR:g}")
    axes.legend()
    if len(sys.argv) > 1:
        figure.savefig(sys.argv[1], dpi=100)
