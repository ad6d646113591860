"""Fine-tunes distilgpt2 on a text file with Hugging Face's Trainer, beside torch's own AdamW.

It needs torch and the `trainer` extra, and downloads the model (350 MB).
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from fusestep.optim.torch import AdamW

MODEL, LENGTH, HELD_OUT = "distilbert/distilgpt2", 128, 16
OPTIMIZERS = {"torch": (torch.optim.AdamW, {"fused": True}), "fusestep": (AdamW, {})}


class Float32Products(TorchDispatchMode):
    """On a CPU without bfloat16 instructions, torch takes minutes over one batch. This rounds as they do."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_product = function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        if is_product and args[0].is_cpu and args[0].dtype == torch.bfloat16:
            return function(*(arg.float() for arg in args), **kwargs or {}).bfloat16()
        return function(*args, **kwargs or {})


class Trainer(transformers.Trainer):
    def training_step(self, *args, **kwargs):
        with Float32Products():
            return super().training_step(*args, **kwargs)


class StepClock(transformers.TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_pre_optimizer_step(self, *args, **kwargs):
        self.start = time.perf_counter()

    def on_optimizer_step(self, *args, **kwargs):
        self.seconds.append(time.perf_counter() - self.start)


def passages(file):
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(
        file.read_text("utf-8"), verbose=False
    ).input_ids
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).reshape(-1, LENGTH)
    if len(rows) < 2 * HELD_OUT:
        raise SystemExit(f"{file} has {len(tokens)} tokens; at least {2 * HELD_OUT * LENGTH} are needed")
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows[order]]


def fine_tune(name, dtype, data, steps):
    cls, options = OPTIMIZERS[name]
    model, clock = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype), StepClock()
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            model,
            transformers.TrainingArguments(
                folder,
                max_steps=steps,
                per_device_train_batch_size=2,
                save_strategy="no",
                dataloader_pin_memory=False,
            ),
            train_dataset=data[HELD_OUT:],
            optimizer_cls_and_kwargs=(cls, {"lr": 5e-5, **options}),  # The only line that differs.
            callbacks=[clock],
        )
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
        with Float32Products():
            loss = trainer.evaluate(data[:HELD_OUT])["eval_loss"]
    memory = sum(tensor.nbytes for entry in trainer.optimizer.state.values() for tensor in entry.values())
    step = statistics.median(clock.seconds)
    print(
        f"{dtype:8}  {name:8}  held-out loss {loss:.3f}",
        f"step {step * 1e3:5.1f} ms  state {memory / 1e6:.0f} MB",
        sep="  ",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument(
        "--dtype", nargs="+", choices=("float32", "bfloat16"), default=("float32", "bfloat16")
    )
    arguments = parser.parse_args()
    data = passages(arguments.text)
    for dtype in arguments.dtype:
        for name in OPTIMIZERS:
            fine_tune(name, dtype, data, arguments.steps)
