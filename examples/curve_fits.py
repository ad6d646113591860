"""Fit 5,000 noisy peaks at once, one in each row of an array, with a rate and bounds for each column."""

import argparse
import time

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import curve_fit

from fusestep import optim

FITS, STEPS = 5000, 150
X = np.linspace(-5, 5, 48, dtype="f4")
LOW = np.array([1e3, -3, 0.3, 0])
HIGH = np.array([3e4, 3, 2.5, 2e3])
START = np.array([1e4, 0, 1.5, 500])


def peak(x, height, centre, width, background):
    return height * np.exp(-0.5 * ((x - centre) / width) ** 2) + background


def derivatives(x, height, centre, width, background):
    """Return the derivatives of `peak` by each of its four parameters."""
    distance = (x - centre) / width
    shape = np.exp(-0.5 * distance**2)
    slope = height / width * shape * distance
    return shape, slope, slope * distance, np.ones_like(shape)


def generate(rng):
    truth = rng.uniform([5e3, -1.5, 0.6, 200], [2e4, 1.5, 1.8, 1e3], (FITS, 4))
    return truth, (peak(X, *truth.T[..., None]) + rng.normal(0, 30, (FITS, len(X)))).astype("f4")


def fit_together(measured, lr_scale):
    theta = np.tile(START.astype("f4"), (len(measured), 1))
    rate = optim.schedules.cosine(0.05, STEPS)
    opt = optim.Adam(rate, betas=(0.8, 0.9), lr_scale=lr_scale, bounds=(LOW, HIGH))
    for _ in range(STEPS):
        height, _, _, background = columns = theta.T[..., None]
        slopes = derivatives(X, *columns)
        errors = height * slopes[0] + background - measured
        opt.step(theta, np.stack([np.vecdot(slope, errors) for slope in slopes], 1))
    return theta


def fit_one_by_one(measured):
    def jacobian(x, *theta):
        return np.stack(derivatives(x, *theta), 1)

    return np.array([curve_fit(peak, X, y, START, bounds=(LOW, HIGH), jac=jacobian)[0] for y in measured])


def draw(file, truth, measured, fits):
    curves, spread = (figure := Figure(figsize=(9, 3.2), layout="constrained")).subplots(1, 2)
    fine = np.linspace(X[0], X[-1], 200)
    for y, theta in zip(measured[:5], fits["a rate for each column"], strict=False):
        (line,) = curves.plot(fine, peak(fine, *theta))
        curves.plot(X, y, ".", color=line.get_color())
    curves.set(title=f"5 of {FITS:,} fits", xlabel="x")
    for (name, theta), style in zip(fits.items(), ("-", "-", "k:"), strict=True):
        spread.semilogx(np.sort(errors_of(theta, truth)), np.linspace(0, 1, FITS), style, label=name)
    spread.set(xlabel="error, %", ylabel="share of the fits with less")
    spread.legend(loc="upper left")
    figure.savefig(file, dpi=100)


def errors_of(theta, truth):
    """Return each fit's worst error, as a percentage of the range of that parameter's bounds."""
    return 100 * (np.abs(theta - truth) / (HIGH - LOW)).max(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", help="a file for the picture")
    picture = parser.parse_args().picture
    truth, measured = generate(np.random.default_rng(0))
    ways = {
        "one rate": lambda data: fit_together(data, 1.0),
        "a rate for each column": lambda data: fit_together(data, HIGH - LOW),
        "a loop over curve_fit": fit_one_by_one,
    }
    fits = {}
    for name, fit in ways.items():
        fit(measured[:2])  # The first run on a machine compiles the kernel, which takes a few seconds.
        start = time.perf_counter()
        fits[name] = fit(measured)
        seconds = time.perf_counter() - start
        worst, median = np.quantile(errors_of(fits[name], truth), [1, 0.5])
        print(f"{name:23} {seconds:5.2f} s   worst error {worst:6.2f}%   median {median:5.2f}%")
    if picture:
        draw(picture, truth, measured, fits)
