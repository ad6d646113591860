"""Fine-tunes distilgpt2 on a text file in 4 bytes a parameter, beside torch's AdamW in float32.

It needs torch and the `trainer` extra, and downloads the model (350 MB).
"""

import argparse
from pathlib import Path

import torch
import transformers
from finetune_gpt2 import HELD_OUT, MODEL, Float32Products, passages
from tqdm import trange

from fusestep.optim.torch import AdamW

LR = 1e-4


def fine_tune(rows, steps, is_lean, in_backward=False):
    """Return the held-out loss and the model."""
    dtype = torch.bfloat16 if is_lean else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).train()
    if is_lean:
        opt = AdamW(model.parameters(), lr=LR, state_dtype="8bit", rounding="stochastic")
    else:
        opt = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)
    if in_backward:
        opt.step_in_backward()
    scheduler = torch.optim.lr_scheduler.LinearLR(opt, 1, 0, steps)
    torch.manual_seed(0)  # Every run sees the same dropout.
    with Float32Products():
        for step in trange(steps, unit="step", leave=False):
            batch = rows[HELD_OUT + step % (len(rows) - HELD_OUT)][None]
            model(batch, labels=batch).loss.backward()
            opt.step()
            scheduler.step()
            opt.zero_grad()
        with torch.no_grad():
            return float(model.eval()(rows[:HELD_OUT], labels=rows[:HELD_OUT]).loss), model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    rows = torch.stack([passage["input_ids"] for passage in passages(arguments.text)])
    print(f"torch, float32: held-out loss {fine_tune(rows, arguments.steps, is_lean=False)[0]:.4f}")
    (_, plain), (loss, early) = (fine_tune(rows, arguments.steps, True, own) for own in (False, True))
    print(f"bfloat16, 8-bit state, step_in_backward: held-out loss {loss:.4f}")
    print("the bits of the plain loop:", all(map(torch.equal, plain.parameters(), early.parameters())))
