"""What a torch class cannot get right is refused, and the right program beside it runs."""

import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from torch.nn.utils import clip_grad_norm_, clip_grad_value_  # noqa: E402

from fusestep.optim.torch import SGD, Adam, Partition, ScheduleFreeAdamW  # noqa: E402


def weight(size=1):
    return torch.nn.Parameter(torch.ones(size))


@pytest.mark.parametrize(
    "scale",
    [
        lambda s, loss: s.scale(loss) / 2,
        lambda s, loss: s.scale([loss])[0],
        lambda s, loss: sum(s.scale({loss})),
    ],
)
def test_a_scaled_loss_is_refused_before_any_step_in_backward(scale):
    opt = SGD([param := weight()], 0.1)
    opt.step_in_backward()
    for steps in range(2):
        with pytest.raises(ValueError, match="cannot be used with a GradScaler"):
            scale(torch.amp.GradScaler("cpu"), param.sum()).backward()
        assert param.item() == pytest.approx(1 - 0.1 * steps)
        opt.zero_grad()
        param.sum().backward()
        opt.step()
    assert param.item() == pytest.approx(0.8)


@pytest.mark.integration
def test_a_loss_that_was_scaled_before_the_first_step_in_backward_is_refused():
    code = """
import pytest, torch
from fusestep.optim.torch import SGD
opt = SGD([param := torch.nn.Parameter(torch.ones(1))], 0.1)
scaler = torch.amp.GradScaler("cpu")
loss = scaler.scale(param.sum()) / 2
with opt.step_in_backward(), pytest.raises(ValueError, match="GradScaler"):
    loss.backward()
assert param.item() == 1
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_disabled_scaler_and_another_models_leave_a_step_in_backward_alone():
    params = [weight(), weight()]
    opts = [SGD([param], 0.1) for param in params]
    scalers = [torch.amp.GradScaler("cpu", enabled=is_on) for is_on in (False, True)]
    opts[0].step_in_backward()
    for _ in range(2):
        for param, scaler in zip(params[::-1], scalers[::-1], strict=True):
            scaler.scale(param.sum() * 0.5).backward()
        for opt, scaler in zip(opts, scalers, strict=True):
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
    assert [param.item() for param in params] == pytest.approx([0.9, 0.9])


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize(
    "clip",
    [
        lambda params, foreach: clip_grad_norm_(params, 1, foreach=foreach),
        lambda params, foreach: clip_grad_norm_(params[0], 1, "inf", foreach=foreach),
        lambda params, foreach: clip_grad_value_(params[0], 1, foreach=foreach),
        lambda params, foreach: params[0].grad.data.clamp_(-1, 1),
    ],
)
def test_clipping_after_a_step_in_backward_is_refused(clip, foreach):
    opt = SGD(params := [weight(4), weight()], 0.1)
    opt.step_in_backward()
    (50 * sum(param.sum() for param in params)).backward()
    with pytest.raises(ValueError, match=r"already applied.*clip_tensor_norm"):
        clip(params, foreach)


@pytest.mark.parametrize("foreach", [None, True])
def test_the_norm_can_be_logged_after_a_step_in_backward(foreach):
    opt = SGD([param := weight(4)], 0.1, clip_tensor_norm=1, foreach=foreach)
    opt.step_in_backward()
    for _ in range(3):
        (50 * param.sum()).backward()
        assert clip_grad_norm_(param, torch.inf, foreach=foreach) == param.grad.data.norm(2) == 100
        opt.zero_grad(set_to_none=False)
        opt.step()
        assert param.grad is None
    assert param.tolist() == pytest.approx([0.85] * 4)


def test_a_sparse_gradient_is_stepped_in_backward():
    table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    opt = SGD(table.parameters(), 0.1)
    with opt.step_in_backward():
        table(torch.tensor([1, 1])).sum().backward()
    assert table.weight.grad.norm() == 2
    opt.step()
    assert table.weight.flatten().tolist() == pytest.approx([1, 0.8, 1])


def test_an_option_may_not_change_between_a_step_in_backward_and_its_end():
    opt = SGD([param := weight()], 1)
    opt.step_in_backward()
    for rate in (0.01, 0.02, 0.03):
        opt.lr = rate
        param.sum().backward()
        opt.param_groups[0].update(lr=torch.tensor(rate, dtype=torch.float64), clip_value=None, note=rate)
        opt.step()
    assert param.item() == pytest.approx(0.94)
    param.sum().backward()
    opt.clip_value = 0.5
    with pytest.raises(ValueError, match=r"clip_value was changed.*before the backward pass"):
        opt.step()


class Mine(SGD):
    def __init__(self, params, lr, **options):
        super().__init__(params, lr, **options)
        self.epsilon = self.scale = 2


@pytest.mark.parametrize(
    "make",
    [
        lambda a, b: SGD([{"params": a}, {"params": b}], 0.1, accumulate=4),
        lambda a, b: Mine([a, b], 0.1, accumulate=4),
        lambda a, b: Partition([SGD([a], 0.1), Adam([b])], accumulate=4),
    ],
)
def test_an_option_is_an_attribute(make):
    opt = make(param := weight(), weight())
    assert (opt.accumulate, opt.clip_norm, opt.momentum) == (4, None, 0)
    opt.accumulate = 2
    opt.loss_scale = 2
    for _ in range(2):
        param.grad = torch.full((1,), 50 * opt.loss_scale)
        opt.step()
    assert param.item() == -4 and opt.accumulate == 2
    with pytest.raises(ValueError, match="lr"):
        opt.lr = -1
    opt.lr = 0.5
    opt.add_param_group({"params": weight(), "part": 0})
    assert {group["lr"] for group in opt.param_groups} == {opt.lr} == {0.5}
    opt.param_groups[0]["lr"] = 1
    with pytest.raises(AttributeError, match="groups differ in lr"):
        _ = opt.lr


@pytest.mark.parametrize("name", ["learning_rate", "beta1", "momentum", "max_grad_norm", "lr_scale"])
def test_another_librarys_name_for_an_option_is_refused(name):
    opt = Adam([weight()])
    with pytest.raises(AttributeError, match=f"setting {name} would have no effect"):
        setattr(opt, name, 0.5)
    opt.note = name
    assert opt.note == name


def test_schedule_free_steps_only_on_a_gradient_of_the_training_weights():
    def backward():
        opt.zero_grad()
        (param.square().sum() / 2).backward()

    found = []
    for way in ("train", "closure", "eval after backward", "resumed"):
        opt = ScheduleFreeAdamW([param := weight()], 0.1)
        for _ in range(3):
            backward()
            opt.step()
        if way == "eval after backward":
            backward()
        opt.eval()
        if way == "resumed":
            saved = opt.state_dict()
            opt = ScheduleFreeAdamW([param], 0.1)
            opt.load_state_dict(saved)
        if way in ("train", "resumed"):
            averaged = param.item()
            backward()
            with pytest.raises(ValueError, match=r"after eval\(\).*call train\(\)"):
                opt.step()
            assert param.item() == averaged
            with pytest.raises(ValueError, match=r"after eval\(\)"):
                opt.step(lambda: None)
            opt.train()
            backward()
        opt.step(backward if way == "closure" else None)
        found.append(param.item())
    assert found[:3] == [found[0]] * 3 and found[3] == pytest.approx(found[0])
