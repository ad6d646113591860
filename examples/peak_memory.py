"""Measures the peak memory of training a transformer of 400M parameters on the CPU, with each optimizer.

It needs Linux, torch and 8 GB. bitsandbytes is included if it is installed.
"""

import argparse
import importlib.util
import multiprocessing
import os
import re
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

from fusestep.optim import torch as ours

TOKENS = 8
STOCHASTIC = {"rounding": "stochastic"}
SETUPS = {
    "torch, float32": ("torch", torch.float32, {"fused": True}),
    "bitsandbytes, float32, 8-bit state": ("bitsandbytes", torch.float32, {}),
    "bitsandbytes, bfloat16, 8-bit state": ("bitsandbytes", torch.bfloat16, {}),
    "fusestep, float32": ("fusestep", torch.float32, {}),
    "fusestep, float32, 8-bit state": ("fusestep", torch.float32, {"state_dtype": "8bit"}),
    "fusestep, bfloat16, the defaults": ("fusestep", torch.bfloat16, {}),
    "fusestep, all bfloat16": ("fusestep", torch.bfloat16, {"state_dtype": "param", **STOCHASTIC}),
    "fusestep, bfloat16, 8-bit state": ("fusestep", torch.bfloat16, {"state_dtype": "8bit", **STOCHASTIC}),
}


def train(setup, in_backward, width, depth, vocabulary):
    """Take two steps, so that the second has the state, and return the number of parameters."""
    library, dtype, options = SETUPS[setup]
    torch.set_default_dtype(dtype)
    blocks = [nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(depth)]
    model = nn.Sequential(nn.Embedding(vocabulary, width), *blocks, nn.Linear(width, vocabulary))
    if library == "bitsandbytes":
        from bitsandbytes.optim import AdamW8bit as AdamW
    else:
        AdamW = ours.AdamW if library == "fusestep" else torch.optim.AdamW
    opt = AdamW(model.parameters(), **options)
    if in_backward and library == "fusestep":
        opt.step_in_backward()
    elif in_backward:  # The others need an optimizer for each parameter.
        own = {param: AdamW([param], **options) for param in model.parameters()}
        for param in own:
            param.register_post_accumulate_grad_hook(lambda p: (own[p].step(), own[p].zero_grad())[1])
    for tokens in torch.randint(vocabulary, (2, TOKENS)):
        nn.functional.cross_entropy(model(tokens[None])[0], tokens).backward()
        opt.step()
        opt.zero_grad()
    return sum(param.numel() for param in model.parameters())


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes_a_parameter(setup, in_backward, width, depth, vocabulary):
    train(setup, in_backward, 32, 1, 32)  # A tiny model loads the libraries and the kernels.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = resident("VmRSS")
    size = train(setup, in_backward, width, depth, vocabulary)
    return (resident("VmHWM") - before) / size


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", nargs="?", help="a file for the plot")
    parser.add_argument("--only", default="", help="only the rows whose name contains this")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--depth", type=int, default=29)
    parser.add_argument("--vocabulary", type=int, default=16_384)
    arguments = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # Otherwise glibc keeps the freed gradients' memory.
    peaks = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for setup, (library, _, _) in SETUPS.items():
            if arguments.only in setup and importlib.util.find_spec(library):
                runs = [
                    (setup, early, arguments.width, arguments.depth, arguments.vocabulary)
                    for early in (False, True)
                ]
                peaks[setup] = [pool.apply(peak_bytes_a_parameter, run) for run in runs]
                print("{:36} {:5.2f} bytes a parameter, {:5.2f} in backward".format(setup, *peaks[setup]))
    if arguments.plot:
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        for k, label in enumerate(("a step after the backward pass", "steps in the backward pass")):
            places = [row + 0.4 * k for row in range(len(peaks))]
            bars = axes.barh(places, [own[k] for own in peaks.values()], 0.4, label=label)
            axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.set_yticks([row + 0.2 for row in range(len(peaks))], peaks)
        axes.set(xlabel="peak memory of training with AdamW, in bytes a parameter")
        axes.margins(x=0.08)
        axes.invert_yaxis()
        axes.legend()
        figure.savefig(arguments.plot, dpi=100)
