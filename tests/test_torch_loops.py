"""The torch classes in a training loop: schedulers, closures, hooks, GradScaler and torch.compile."""

from unittest import mock

import numpy as np
import pytest

from support.lessons import lessons

torch = pytest.importorskip("torch")
from torch.optim import lr_scheduler  # noqa: E402
from torch.optim.optimizer import register_optimizer_step_pre_hook  # noqa: E402

from fusestep.optim import torch as drop_ins  # noqa: E402
from support.torch_runs import (  # noqa: E402
    advance,
    assert_alike,
    one,
    parameters,
    params_of,
    tolerance_of,
)

SCHEDULERS = {
    "LambdaLR": {"lr_lambda": lambda n: 1 / (1 + n)},
    "MultiplicativeLR": {"lr_lambda": lambda n: 0.9},
    "StepLR": {"step_size": 2},
    "MultiStepLR": {"milestones": [2, 5]},
    "ConstantLR": {},
    "LinearLR": {},
    "ExponentialLR": {"gamma": 0.8},
    "PolynomialLR": {"power": 2},
    "CosineAnnealingLR": {"T_max": 4},
    "CosineAnnealingWarmRestarts": {"T_0": 3},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2},
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 10},
    "ReduceLROnPlateau": {"patience": 1},
    "SequentialLR": {"milestones": [3]},
    "ChainedScheduler": {},
    "SWALR": {"swa_lr": 0.01},
}


def scheduler_for(opt, kind):
    options = SCHEDULERS[kind]
    if kind in ("SequentialLR", "ChainedScheduler"):
        options = options | {
            "schedulers": [scheduler_for(opt, part) for part in ("LinearLR", "ExponentialLR")]
        }
    return getattr(torch.optim.swa_utils if kind == "SWALR" else lr_scheduler, kind)(optimizer=opt, **options)


@pytest.mark.parametrize(
    "rate", [float, lambda lr: torch.tensor(lr, dtype=torch.float64)], ids=["float", "tensor"]
)
@pytest.mark.parametrize("name", ["SGD", "AdamW", "NAdam", "RMSprop"])
@pytest.mark.parametrize("kind", SCHEDULERS)
@pytest.mark.filterwarnings("ignore:The epoch parameter")  # torch 2.6's SequentialLR warns of its own call.
def test_every_scheduler(kind, name, rate):
    assert SCHEDULERS.keys() >= set(lr_scheduler.__all__) - {"LRScheduler"}

    def run(module):
        first, *rest = parameters()
        opt = getattr(module, name)([{"params": first}, {"params": rest, "lr": rate(0.02)}], rate(0.05))
        return advance(opt, range(9), scheduler_for(opt, kind))

    assert_alike(run(drop_ins), run(torch.optim), tolerance_of(name))


def test_a_scheduler_costs_no_plan():
    opt = drop_ins.AdamW(parameters())
    scheduler = scheduler_for(opt, "OneCycleLR")
    advance(opt, range(3), scheduler)
    with lessons() as learnt, mock.patch("fusestep.optim.stepper.Stepper.assign") as assign:
        advance(opt, range(3, 9), scheduler)
    assert not learnt and not assign.called


def test_a_closure_runs_once_first_and_with_gradients():
    param = one()
    opt = drop_ins.SGD([param], 0.1)

    def closure():
        opt.zero_grad()
        (loss := param.square().sum()).backward()
        return loss

    with torch.no_grad():
        assert opt.step(spy := mock.Mock(side_effect=closure)) == 1
    assert param.item() == pytest.approx(0.8) and spy.call_count == 1


def test_hooks():
    opt, calls = drop_ins.Adam(parameters(torch.bfloat16)), []
    for kind in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            getattr(opt, f"register_{kind}_{when}_hook")(
                lambda *given, key=(kind, when): calls.append((key, given))
            )
    opt.load_state_dict(advance(opt, [1]).state_dict())
    assert [key for key, _ in calls] == [
        (k, w) for k in ("step", "state_dict", "load_state_dict") for w in ("pre", "post")
    ]
    assert calls[4][1][1]["state"][0]["exp_avg"].dtype == torch.float32


def test_a_subclass_runs_each_hook_once_and_the_profiler_sees_the_step():
    class Mine(drop_ins.SGD):
        def step(self, closure=None):
            return super().step(closure)

    for cls in (Mine, drop_ins.SGD):
        with register_optimizer_step_pre_hook(hook := mock.Mock(return_value=None)):
            cls([one()]).step()
        assert hook.call_count == 1
    with torch.profiler.profile(acc_events=True) as profile:
        drop_ins.SGD([one()]).step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1}, {"accumulate": 2}])
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("fused", [None, True])
def test_under_a_grad_scaler(fused, unscales, options):
    opt, plain = (
        drop_ins.Adam(parameters(torch.float32), 0.1, eps=1, fused=fused, **options) for _ in range(2)
    )
    assert opt._step_supports_amp_scaling == bool(fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=2)
    for step in range(7):
        for own in (opt, plain):
            own.zero_grad()
            loss = sum(param.square().sum() for param in params_of(own)) * (np.inf if step == 3 else 1)
            (scaler.scale(loss) if own is opt else loss).backward()
        if unscales:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
        if step == 3:
            assert not opt.result.applied
        else:
            plain.step()
            assert torch.equal(params_of(opt)[0].grad, params_of(plain)[0].grad)
            assert opt.result.grad_norm == plain.result.grad_norm
    assert_alike(opt, plain, tolerance=0)
    assert scaler.get_scale() == 16


def test_a_grad_scaler_works_on_float16_gradients_which_it_cannot_unscale_itself():
    opt, scaler = drop_ins.SGD([param := one(dtype=torch.float16)], 0.25), torch.amp.GradScaler("cpu", 8)
    opt.zero_grad()
    scaler.scale(2 * param.float().sum()).backward()
    scaler.step(opt)
    assert (param.item(), param.grad.item(), opt._step_supports_amp_scaling) == (0.5, 2, False)


def test_errors_and_norms_use_the_parameters_names():
    model = torch.nn.Linear(2, 1)
    opt = drop_ins.Adam(model.named_parameters(), clip_norm=1)
    model.bias.grad = torch.full((1,), 3.0)
    opt.step()
    norms = opt.result.grad_norms
    assert norms == {"0/1": 3} and norms["bias"] == norms.get("bias") == 3 and "weight" not in norms
    opt.state[model.bias]["exp_avg"] = torch.zeros(2)
    for action in (opt.step, lambda: opt.load_state_dict(opt.state_dict())):
        with pytest.raises(ValueError, match="'exp_avg' of 'bias'"):
            action()


def test_under_torch_compile_the_step_runs_eagerly():
    opt = drop_ins.SGD([param := one()], 0.25, momentum=0.5)
    torch.compile(opt.step, backend="eager")()
    torch.compile(lambda: (param.grad.mul_(2), opt.step()), backend="eager")()
    assert param.item() == 1 - 0.25 - 0.25 * 2.5
