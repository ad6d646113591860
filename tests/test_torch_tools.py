"""The torch classes under DDP, FSDP2 and Hugging Face's Trainer."""

import sys

import pytest

from support.processes import run

torch = pytest.importorskip("torch")
from fusestep.optim.torch import AdamW  # noqa: E402


@pytest.mark.parametrize(
    "jobs",
    [
        "matches_one_process:ddp resumes_to_the_same_bits:ddp",
        "matches_one_process:fsdp matches_one_process:replicas a_grad_scaler_skips_on_both:fsdp",
        "resumes_to_the_same_bits:fsdp sums_span_the_ranks:fsdp",
    ],
)
def test_two_processes(tmp_path, jobs):
    run(sys.executable, "-m", "support.gloo_jobs", *jobs.split(), cwd=tmp_path)


def train(cls, folder, dtype=torch.float32, resume=None):
    transformers = pytest.importorskip("transformers", reason="needs the `trainer` extra")
    torch.manual_seed(0)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropouts)).to(dtype)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        weight_decay=0.1,
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (24, 8))]
    # A large eps, since attention's key bias has a gradient of pure rounding noise.
    optimizer = (cls, {"lr": 0.01, "eps": 1e-4})
    trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizer_cls_and_kwargs=optimizer)
    trainer.train(resume)
    assert type(trainer.optimizer.optimizer) is cls
    return model.state_dict()


def test_trainer_matches_torch(tmp_path):
    ours, theirs = (train(cls, tmp_path) for cls in (AdamW, torch.optim.AdamW))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_trainer_resumes_to_the_same_bits(tmp_path, dtype):
    straight = train(AdamW, tmp_path, dtype)
    resumed = train(AdamW, tmp_path / "again", dtype, str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
