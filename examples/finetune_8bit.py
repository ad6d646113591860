"""Fine-tunes distilgpt2 on a text file with 8-bit state and with float32 state, over three seeds.

It needs torch and the `trainer` extra, and downloads the model (350 MB).
"""

import argparse
from pathlib import Path

import torch
import transformers
from finetune_gpt2 import HELD_OUT, MODEL, passages
from matplotlib.figure import Figure
from tqdm import trange

from fusestep.optim.torch import AdamW

SEEDS, LR, EVERY = (0, 1, 2), 1e-4, 25
STYLES = {"float32": "-", "8bit": "--"}


def fine_tune(state_dtype, seed, rows, steps):
    """The held-out loss by step, and the state's bytes a parameter."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    opt = AdamW(model.parameters(), lr=LR, clip_norm=1.0, state_dtype=state_dtype, seed=seed)
    scheduler = torch.optim.lr_scheduler.LinearLR(opt, 1, 0, steps)
    torch.manual_seed(seed)  # Both kinds of state see the same batches and dropout.
    held_out, order, losses = rows[:HELD_OUT], HELD_OUT + torch.randperm(len(rows) - HELD_OUT), {}

    @torch.no_grad()
    def evaluate():
        return float(model.eval()(held_out, labels=held_out).loss)

    for step in trange(steps, desc=f"{state_dtype}, seed {seed}", unit="step", leave=False):
        if step % EVERY == 0:
            losses[step] = evaluate()
        batch = rows[order[step % len(order)]][None]
        model.train()(batch, labels=batch).loss.backward()
        opt.step()
        scheduler.step()
        opt.zero_grad()
    memory = sum(tensor.nbytes for entry in opt.state.values() for tensor in entry.values())
    return losses | {steps: evaluate()}, memory / model.num_parameters()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("plot", nargs="?", help="a file for the plot")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    rows = torch.stack([passage["input_ids"] for passage in passages(arguments.text)])
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for seed in SEEDS:
        for state_dtype, style in STYLES.items():
            losses, size = fine_tune(state_dtype, seed, rows, arguments.steps)
            label = f"{state_dtype}, seed {seed}"
            print(f"{label:16} held-out loss {losses[arguments.steps]:.4f}  {size:.2f} bytes a parameter")
            axes.plot([*losses], [*losses.values()], f"C{seed}{style}", label=label)
    axes.set(xlabel="step", ylabel="held-out loss", title=f"distilgpt2, AdamW from lr {LR:g}")
    axes.legend()
    if arguments.plot:
        figure.savefig(arguments.plot, dpi=100)
