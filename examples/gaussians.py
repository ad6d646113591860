"""Fits 2-D Gaussians to a generated image, as Gaussian splatting fits 3-D ones to photographs.

Each step looks at one window, and updates only the Gaussians in it. From time to time the faint ones are
pruned, and those that are pulled hardest are cloned.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

from fusestep import optim

SIDE, WINDOW, STEPS, RESHAPE_EVERY = 64, 16, 3000, 250
PIXELS = np.stack(np.mgrid[:SIDE, :SIDE], -1).astype("f4")


def target():
    y, x = np.moveaxis(PIXELS / SIDE - 0.5, -1, 0)
    radius, angle = np.hypot(x, y), np.arctan2(y, x)
    petals = 1 / (1 + np.exp(80 * (radius - 0.3 - 0.12 * np.cos(5 * angle))))
    return petals[..., None] * np.stack([1 - radius, 0.5 + 0.4 * np.cos(25 * radius), 2 * radius], -1)


def render(params, pixels):
    """Return the pixels' colours, and what the backward pass needs."""
    offsets = (pixels.reshape(-1, 1, 2) - params["centre"]) / np.exp(params["log_size"])[:, None]
    squares = np.square(offsets).sum(-1)
    weights = np.exp(-np.minimum(squares / 2, 30))
    return weights @ params["colour"], offsets, squares, weights


def gradients(params, pixels, wanted):
    """Return the gradients of the squared error, and which Gaussians reach these pixels."""
    colours, offsets, squares, weights = render(params, pixels)
    errors = colours - wanted.reshape(-1, 3)
    pulls = errors @ params["colour"].T * weights
    grads = {
        "centre": np.einsum("pg,pgk->gk", pulls, offsets) / np.exp(params["log_size"])[:, None],
        "log_size": (pulls * squares).sum(0),
        "colour": weights.T @ errors,
    }
    return grads, weights.max(0) > 0.01


def prune_and_clone(opt, params, rng):
    kept = np.flatnonzero(np.abs(params["colour"]).max(1) > 0.03)
    pull = opt.state["centre"]["exp_avg_sq"].sum(1)
    cloned = kept[np.argsort(-pull[kept])[: len(kept) // 4]]
    pruned = len(pull) - len(kept)
    for path, old in params.items():
        params[path] = old[np.concatenate((kept, cloned))]
        opt.reindex(path, params[path], [*kept, *[-1] * len(cloned)])  # A clone's moments start at 0.
    params["centre"][len(kept) :] += rng.normal(0, 1, (len(cloned), 2))
    params["colour"][len(kept) :] = 0
    params["log_size"][len(kept) :] -= 0.4
    return pruned, len(cloned)


def fit(image):
    rng, counts = np.random.default_rng(0), np.zeros(2, int)
    params = {
        "centre": rng.uniform(0, SIDE, (80, 2)).astype("f4"),
        "log_size": np.full(80, 1.2, "f4"),
        "colour": np.full((80, 3), 0.1, "f4"),
    }
    opt = optim.Adam(optim.schedules.cosine(0.02, STEPS), groups={"centre": {"lr_scale": 5}})
    for step in range(1, STEPS + 1):
        corner = rng.integers(-WINDOW // 2, SIDE - WINDOW // 2, 2)
        window = tuple(slice(max(start, 0), start + WINDOW) for start in corner)
        grads, seen = gradients(params, PIXELS[window], image[window])
        opt.step(params, {path: optim.Masked(grad, seen) for path, grad in grads.items()})
        if step % RESHAPE_EVERY == 0 and step < 0.8 * STEPS:
            counts += prune_and_clone(opt, params, rng)
    return params, *counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", help="a file for the picture")
    picture, image = parser.parse_args().picture, target()
    params, pruned, cloned = fit(image)
    fitted = render(params, PIXELS)[0].reshape(image.shape)
    psnr = -10 * np.log10(np.mean((fitted - image) ** 2))
    print(f"{len(params['colour'])} Gaussians, {pruned} pruned, {cloned} cloned, PSNR {psnr:.1f} dB")
    if picture:
        panels = (figure := Figure(figsize=(7.5, 2.8), layout="constrained")).subplots(1, 3)
        titles = ("target", f"fit, {psnr:.1f} dB", f"{len(params['colour'])} centres")
        for axes, shown, title in zip(panels, (image, fitted, fitted / 3), titles, strict=True):
            axes.imshow(shown.clip(0, 1))
            axes.set(title=title, xticks=[], yticks=[], xlim=(0, SIDE - 1), ylim=(SIDE - 1, 0))
        panels[2].scatter(*params["centre"].T[::-1], 3, "white")
        figure.savefig(picture, dpi=100)
