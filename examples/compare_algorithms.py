"""Trains one network on scikit-learn's digits with each algorithm, at the best of a few learning rates."""

import argparse
import contextlib
from functools import partial

import digits
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from fusestep import optim

EPOCHS = 15


def muon(lr):
    """Muon is for the hidden matrices. AdamW takes the biases and the last layer."""
    return optim.Partition({"*": optim.AdamW(3e-3), "[01]/w": optim.Muon(lr)})


# How to make each, and the middle of the rates to try.
ALGORITHMS = {
    "SGD": (partial(optim.SGD, momentum=0.9), 0.03),
    "ASGD": (partial(optim.ASGD, t0=400), 0.3),
    "LARS": (optim.LARS, 3),
    "Adagrad": (optim.Adagrad, 0.03),
    "RMSprop": (optim.RMSprop, 1e-3),
    "Adadelta": (optim.Adadelta, 1),
    "Adafactor": (optim.Adafactor, 0.03),
    "Adam": (optim.Adam, 3e-3),
    "AdamW": (optim.AdamW, 3e-3),
    "Adamax": (optim.Adamax, 0.01),
    "AdaBound": (optim.AdaBound, 3e-3),
    "NAdam": (optim.NAdam, 3e-3),
    "RAdam": (optim.RAdam, 0.01),
    "AdEMAMix": (optim.AdEMAMix, 3e-3),
    "AdaBelief": (optim.AdaBelief, 3e-3),
    "ADOPT": (optim.ADOPT, 3e-3),
    "Adan": (optim.Adan, 0.01),
    "CautiousAdamW": (optim.CautiousAdamW, 3e-3),
    "StableAdamW": (optim.StableAdamW, 3e-3),
    "LAMB": (optim.LAMB, 0.01),
    "Lion": (optim.Lion, 1e-3),
    "Muon": (muon, 0.01),
    "Prodigy": (optim.Prodigy, 1),
    "ScheduleFreeAdamW": (optim.ScheduleFreeAdamW, 0.01),
    "Rprop": (optim.Rprop, 0.01),
}


def train(opt, data):
    """The training loss after each epoch, and the final test accuracy."""
    images, labels, *test = data
    params, losses = digits.initial_params(), []
    size = len(images) if isinstance(opt, optim.Rprop) else 32  # Signs mean little in a small batch.
    is_averaged = isinstance(opt, optim.ASGD | optim.ScheduleFreeAdamW)
    for epoch in range(EPOCHS):
        for batch in digits.batches(images, labels, epoch, size):
            opt.step(params, digits.gradients(params, *batch))
        with opt.averaged(params) if is_averaged else contextlib.nullcontext():
            losses.append(digits.loss(params, images, labels))
            accuracy = digits.accuracy(params, *test)
    return losses, accuracy


def best_run(make, rates, data):
    with np.errstate(all="ignore"):  # The highest rate may diverge.
        runs = [(lr, *train(make(lr), data)) for lr in rates]
    return min(runs, key=lambda run: np.nan_to_num(run[1][-1], nan=np.inf))


def plot(runs, file):
    figure, epochs = Figure(figsize=(11, 8.5), layout="constrained"), range(1, EPOCHS + 1)
    grid = figure.subplots(5, 5, sharex=True, sharey=True)
    for axes, (name, (lr, losses, accuracy)) in zip(grid.flat, runs.items(), strict=True):
        axes.semilogy(epochs, runs["AdamW"][1], color="0.75")
        axes.semilogy(epochs, losses)
        axes.set_title(f"{name}\nlr {lr:.1g}, test {accuracy:.1%}", fontsize=10)
    figure.supxlabel("epoch")
    figure.supylabel("training loss on digits (AdamW in grey)")
    figure.savefig(file, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", nargs="?", help="a file for the plot")
    parser.add_argument("--quick", action="store_true", help="only the middle rate")
    arguments = parser.parse_args()
    factors, data = (1,) if arguments.quick else (0.1, 1 / 3, 1, 3, 10), digits.load()
    runs = {
        name: best_run(make, [middle * factor for factor in factors], data)
        for name, (make, middle) in tqdm(ALGORITHMS.items(), unit="algorithm", leave=False)
    }
    for name, (lr, losses, accuracy) in runs.items():
        print(f"{name:18} lr {lr:<7.1g} loss {losses[-1]:.5f}  test accuracy {accuracy:.1%}")
    if arguments.plot:
        plot(runs, arguments.plot)
