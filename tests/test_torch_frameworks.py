"""The torch classes inside the real Lightning, Accelerate and Trainer, beside what they take the place of."""

import copy

import pytest

torch = pytest.importorskip("torch")

from fusestep.optim import torch as drop_ins  # noqa: E402
from support.torch_runs import one, through_a_file  # noqa: E402

pytestmark = pytest.mark.integration
NEEDS = "needs the `trainer` extra"


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def batches():
    inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, inputs[:, :1] * 3), 4)


def fit(make, folder, epochs=2, resume=None, on_batch=lambda module: None, scales=False, **options):
    lightning = pytest.importorskip("lightning", reason=NEEDS)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def on_train_batch_end(self, *_):
            on_batch(self)

        def configure_optimizers(self):
            opt = make(self.named_parameters())
            return [opt], [{"scheduler": torch.optim.lr_scheduler.StepLR(opt, 3, 0.5), "interval": "step"}]

    if scales:  # Lightning itself uses a scaler only on a GPU.
        options["plugins"] = lightning.pytorch.plugins.MixedPrecision(
            "16-mixed", "cpu", torch.amp.GradScaler("cpu", 64)
        )
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **quiet, **options)
    trainer.fit(module := Module(), batches(), ckpt_path=resume)
    trainer.save_checkpoint(folder / "last.ckpt")
    return module.state_dict()


in_lightning = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


@in_lightning
@pytest.mark.parametrize("options", [{}, {"precision": "bf16-mixed"}, {"scales": True}], ids=str)
def test_lightning_clips_as_with_torchs_class(tmp_path, options):
    ours, theirs = (
        fit(
            lambda params, m=m: m.AdamW(params, 0.01, eps=0.1),
            tmp_path,
            gradient_clip_val=0.5,
            accumulate_grad_batches=2,
            **options,
        )
        for m in (drop_ins, torch.optim)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6)


@in_lightning
@pytest.mark.parametrize("name", ["AdamW", "Prodigy", "ScheduleFreeAdamW"])
def test_lightning_resumes_within_an_accumulation(tmp_path, name):
    def make(params):
        return getattr(drop_ins, name)(params, 0.1, accumulate=3, ema=0.5)

    straight = fit(make, tmp_path, precision="bf16-mixed")
    fit(make, tmp_path, epochs=1, precision="bf16-mixed")
    resumed = fit(make, tmp_path, resume=tmp_path / "last.ckpt", precision="bf16-mixed")
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)


@in_lightning
@pytest.mark.parametrize("name", ["Prodigy", "ScheduleFreeAdamW"])
def test_every_member_works_through_lightnings_wrapper(tmp_path, name):
    def use(module):
        wrapper, weight = module.optimizers(), module.net[0].weight
        opt, before = wrapper.optimizer, weight.clone()
        assert wrapper.state is opt.state and wrapper.state[weight]["step"] == module.global_step
        assert wrapper.result is opt.result and wrapper.result.grad_norms["net.0.weight"] > 0
        assert wrapper.loss_scale == 1 and getattr(wrapper, "d", 0) == getattr(opt, "d", 0)
        with wrapper.averaged():
            assert not torch.equal(weight, before)
        wrapper.load_state_dict(through_a_file(wrapper.state_dict()))
        wrapper.state = wrapper.state
        if name == "ScheduleFreeAdamW":
            wrapper.eval()
            opt.train()
        wrapper.eps = opt.eps
        assert "eps" not in vars(wrapper) and wrapper.eps == opt.param_groups[0]["eps"]
        assert wrapper.param_groups is opt.param_groups and torch.equal(weight, before)
        assert vars(wrapper).keys().isdisjoint({"state", "param_groups", "_link"})

    def make(params):
        return getattr(drop_ins, name)(
            params, 0.1, ema=0.5, clip_norm=1, **{"d0": 0.1} if name == "Prodigy" else {}
        )

    torch.testing.assert_close(fit(make, tmp_path, on_batch=use), fit(make, tmp_path), rtol=0, atol=0)


@pytest.fixture
def new_accelerator():
    accelerate = pytest.importorskip("accelerate", reason=NEEDS)

    def make(**options):
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()
        return accelerate.Accelerator(cpu=True, **options)

    yield make
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate_clips_accumulates_and_resumes_as_with_torchs_class(new_accelerator, tmp_path, precision):
    def train(module):
        for epoch in range(2):
            accelerator, model = (
                new_accelerator(mixed_precision=precision, gradient_accumulation_steps=2),
                network(),
            )
            model, opt, data = accelerator.prepare(
                model, module.AdamW(model.parameters(), 0.01, eps=0.1), batches()
            )
            if epoch:
                accelerator.load_state(tmp_path)
            for inputs, targets in data:
                with accelerator.accumulate(model):
                    accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 0.5)
                    opt.step()
                    opt.zero_grad()
            accelerator.save_state(tmp_path)
        return model.state_dict()

    torch.testing.assert_close(train(drop_ins), train(torch.optim), rtol=0, atol=2e-6)


def test_accelerate_switches_schedule_free_between_its_weights(new_accelerator):
    opt = new_accelerator().prepare(drop_ins.ScheduleFreeAdamW([param := one()], 0.1))
    for _ in range(3):
        opt.step()
    trained = param.item()
    for _ in range(2):
        opt.eval()
        assert param.item() == pytest.approx(0.8)
    opt.train()
    assert param.item() == trained == pytest.approx(0.79)


def train(cls, folder, dtype=torch.float32, resume=None, evaluates=False, **settings):
    transformers = pytest.importorskip("transformers", reason=NEEDS)
    torch.manual_seed(0)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropouts)).to(dtype)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        per_device_train_batch_size=2,
        **{"gradient_accumulation_steps": 2} | settings,
        weight_decay=0.1,
        use_cpu=True,
        disable_tqdm=True,
        **{"eval_strategy": "steps", "eval_steps": 3} if evaluates else {},
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (24, 8))]
    # A large eps, since attention's key bias has a gradient of pure rounding noise.
    optimizer = (cls, {"lr": 0.01, "eps": 1e-4})
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data[:4], optimizer_cls_and_kwargs=optimizer
    )
    trainer.train(resume)
    assert type(trainer.optimizer.optimizer) is cls
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    return copy.deepcopy(model.state_dict()) | {"logged norms": torch.tensor(norms)}


def test_trainer_matches_torch(tmp_path):
    ours, theirs = (train(cls, tmp_path) for cls in (drop_ins.AdamW, torch.optim.AdamW))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_trainer_resumes_to_the_same_bits(tmp_path, dtype):
    straight = train(drop_ins.AdamW, tmp_path, dtype)
    resumed = train(drop_ins.AdamW, tmp_path / "again", dtype, str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)


def test_trainer_evaluates_and_resumes_schedule_free_as_with_the_authors_package(tmp_path):
    schedulefree = pytest.importorskip("schedulefree", reason=NEEDS)
    theirs = train(schedulefree.AdamWScheduleFree, tmp_path / "theirs", evaluates=True)
    ours = train(drop_ins.ScheduleFreeAdamW, tmp_path, evaluates=True)
    resumed = train(
        drop_ins.ScheduleFreeAdamW, tmp_path / "again", resume=str(tmp_path / "checkpoint-3"), evaluates=True
    )
    torch.testing.assert_close([ours, resumed], [theirs] * 2, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "package", "theirs"),
    [("ScheduleFreeAdamW", "schedulefree", "AdamWScheduleFree"), ("Prodigy", "prodigyopt", "Prodigy")],
)
def test_the_state_of_the_authors_package_is_refused(name, package, theirs):
    opt = getattr(pytest.importorskip(package, reason=NEEDS), theirs)([param := one()])
    getattr(opt, "train", lambda: None)()
    opt.step()
    with pytest.raises(ValueError, match="another package's optimizer"):
        getattr(drop_ins, name)([param]).load_state_dict(opt.state_dict())


class InBackward(drop_ins.AdamW):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.step_in_backward()


@in_lightning
def test_lightning_steps_in_backward_unless_it_clips_or_scales(tmp_path):
    ours, plain = (fit(cls, tmp_path) for cls in (InBackward, drop_ins.AdamW))
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
    for algorithm in ("norm", "value"):
        with pytest.raises(ValueError, match="gradient_clip_val=None"):
            fit(InBackward, tmp_path, gradient_clip_val=0.5, gradient_clip_algorithm=algorithm)
    with pytest.raises(ValueError, match="cannot be used with a GradScaler"):
        fit(InBackward, tmp_path, scales=True)


def test_accelerate_steps_in_backward_unless_it_clips(new_accelerator):
    def run(cls, clips=False):
        accelerator = new_accelerator()
        model = network()
        model, opt, data = accelerator.prepare(model, cls(model.parameters()), batches())
        for inputs, targets in data:
            accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
            if clips:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            opt.step()
            opt.zero_grad()
        return model.state_dict()

    torch.testing.assert_close(run(InBackward), run(drop_ins.AdamW), rtol=0, atol=0)
    with pytest.raises(ValueError, match="already applied the gradients, unclipped"):
        run(InBackward, clips=True)


def test_trainer_steps_in_backward_and_logs_the_norm_once_its_clipping_is_off(tmp_path):
    with pytest.raises(ValueError, match="max_grad_norm=0"):
        train(InBackward, tmp_path, gradient_accumulation_steps=1)
    ours, plain = (
        train(cls, tmp_path, gradient_accumulation_steps=1, max_grad_norm=0, logging_steps=1)
        for cls in (InBackward, drop_ins.AdamW)
    )
    assert len(ours["logged norms"]) == 6
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
