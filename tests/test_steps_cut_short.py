"""Errors and real signals inside `in_parts`, `averaged` and `step_in_backward`."""

import contextlib
import random
import signal

import numpy as np
import pytest

from fusestep import kernels, optim


def interrupt(body, check, times, longest):
    """Call `body` until a timer's signal stops it, and `check` while that exception is being handled."""
    body()
    delays = random.Random(0)
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    timer = signal.getitimer(signal.ITIMER_REAL)
    try:
        for _ in range(times):
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, longest))
                while signal.getitimer(signal.ITIMER_REAL)[0]:  # Python drops an exception in a finalizer.
                    body()
                for _ in range(1000):
                    pass
            except KeyboardInterrupt:
                check()
    finally:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *timer)


signalled = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@signalled
def test_signals_leave_no_step_in_parts_open():
    opt, param, grad = optim.SGD(1), np.zeros(2), np.ones(2)

    def body():
        with opt.in_parts():
            opt.step({"w": param}, {"w": grad})

    def check():
        assert opt.state_dict()["steps"] == opt.counts["w"] == -param[0]

    interrupt(body, check, 3000, 5e-4)


@signalled
def test_signals_leave_no_average_in_place():
    opt, param = optim.SGD(1, ema=0.5), np.zeros(2)
    for _ in range(3):
        opt.step(param, np.ones(2))

    def body():
        with opt.averaged(param):
            assert param[0] > -3

    def check():
        assert param[0] == -3 and opt.state_dict()["steps"] == 3

    interrupt(body, check, 3000, 1e-3)


@signalled
@pytest.mark.integration
def test_signals_leave_no_step_in_backward_open(torch, drop_ins):
    param = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    opt = drop_ins.Adam([param], 1, betas=(0, 0), eps=0)

    def body():
        with opt.step_in_backward():
            param.sum().backward()
            opt.step()

    def check():
        assert opt.state_dict()["state"][0]["step"] == -param[0] == opt._link.stepper.steps()
        opt.zero_grad()

    interrupt(body, check, 3000, 2e-3)


def test_parts_that_share_memory_are_refused(device):
    opt = optim.SGD(1)
    whole, tail = device.views(np.zeros(4, "f4"), lambda array: array[1:])
    with opt.in_parts():
        opt.step({"a": whole}, {"a": device.full(4, 1)})
        with pytest.raises(ValueError, match="'a' and 'b' share memory"):
            opt.step({"b": tail}, {"b": device.full(3, 1)})
    assert device.read(whole).tolist() == [-1] * 4


def test_two_views_of_one_address_are_refused_but_columns_are_not():
    opt, whole = optim.SGD(1), np.zeros((3, 2))
    first, second = (kernels.view(whole.ctypes.data, "float64", 6) for _ in range(2))
    with opt.in_parts():
        opt.step({"a": first}, {"a": np.ones(6)})
        with pytest.raises(ValueError, match="one tied weight"):
            opt.step({"b": second}, {"b": np.ones(6)})
    with opt.in_parts():
        for key, column in zip("cd", whole.T, strict=True):
            opt.step({key: column}, {key: np.ones(3)})
        for number in range(20):  # Freed memory comes back as another weight.
            opt.step({str(number): np.zeros(3)}, {str(number): np.ones(3)})
    assert (whole == -2).all()


@pytest.mark.parametrize("clear", ["optimizer", "zeros", "model"])
def test_training_goes_on_after_a_backward_pass_runs_out_of_memory(torch, drop_ins, clear):
    def fail(grad):
        raise torch.OutOfMemoryError

    model = torch.nn.ParameterList([torch.zeros(1), torch.zeros(1)])
    opt = drop_ins.SGD(model.parameters(), 1)
    opt.step_in_backward()
    for _ in range(2):
        hidden = model[0].clone()
        hidden.register_hook(fail)
        with pytest.raises(torch.OutOfMemoryError):
            (hidden + model[1]).backward()
        model.zero_grad() if clear == "model" else opt.zero_grad(set_to_none=clear != "zeros")
        sum(model).backward()
        opt.step()
    assert [param.item() for param in model] == [-2, -4]
    opt.state_dict()


def test_a_gans_second_pass_through_the_critic_is_refused_each_time(torch, drop_ins):
    opt = drop_ins.SGD([critic := torch.zeros(1, requires_grad=True)], 1)
    opt.step_in_backward()
    critic.sum().backward()
    for _ in range(2):
        opt.zero_grad()
        with pytest.raises(ValueError, match="second backward pass"):
            critic.sum().backward()
    assert critic.item() == -1


def test_a_refused_backward_pass_leaves_the_optimizer_as_it_was(torch, drop_ins):
    opt = drop_ins.SGD([param := torch.zeros(1, requires_grad=True)], 1, ema=0.5)
    opt.step_in_backward()
    param.sum().backward()
    opt.step()
    before = opt.state_dict()
    with opt.averaged(), pytest.raises(ValueError, match="inside `averaged`"):
        param.sum().backward()
    torch.testing.assert_close(opt.state_dict()["state"], before["state"])
    assert param.item() == -1


@pytest.mark.parametrize("is_inside", [True, False])
def test_gradients_are_freed_though_the_last_pass_reaches_no_parameter(torch, drop_ins, is_inside):
    opt = drop_ins.SGD([param := torch.zeros(1, requires_grad=True)], 1)
    for _ in range(3):
        param.sum().backward()
        with opt.step_in_backward():
            torch.ones(1, requires_grad=True).sum().backward()
            if is_inside:
                opt.step()
        if not is_inside:
            opt.step()
    assert param.item() == -3
    param.sum().backward()
    opt.step()
    assert param.grad == 1


def test_a_parameter_can_be_swapped_after_the_block(torch, drop_ins):
    opt = drop_ins.SGD([param := torch.nn.Parameter(torch.zeros(1))], 1)
    with opt.step_in_backward():
        param.sum().backward()
        opt.step()
    torch.utils.swap_tensors(param, torch.nn.Parameter(torch.ones(1)))
    assert param.item() == 1


def test_code_that_would_edit_a_gradient_too_late_is_refused(torch, drop_ins):
    class Editing(drop_ins.SGD):
        def step(self):
            super().step()

    param = torch.zeros(1, requires_grad=True)
    with pytest.raises(TypeError, match="a step of its own"):
        Editing([param], 1).step_in_backward()
    opt, calls = drop_ins.SGD([param], 1), []
    opt.register_step_post_hook(lambda *_: calls.append(param.item()))
    opt.step_in_backward()
    with opt.register_step_pre_hook(print), pytest.raises(TypeError, match="pre-hook"):
        param.sum().backward()
    opt.zero_grad()
    param.sum().backward()
    opt.step()
    assert calls == [-1]


@pytest.mark.parametrize("register", ["register_step_pre_hook", "register_step_post_hook"])
def test_a_step_hook_belongs_on_the_partition(torch, drop_ins, register):
    part, calls = drop_ins.SGD([torch.zeros(1, requires_grad=True)], 1), []
    with getattr(part, register)(print), pytest.raises(TypeError, match="register it on the Partition"):
        drop_ins.Partition([part])
    opt = drop_ins.Partition([part])
    with pytest.raises(TypeError, match="a part of a Partition"):
        getattr(part, register)(print)
    getattr(opt, register)(lambda *_: calls.append(1))
    opt.step()
    assert calls == [1]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_train_does_not_hide_a_gradient_that_was_taken_after_eval(torch, drop_ins, set_to_none):
    opt = drop_ins.ScheduleFreeAdamW([param := torch.ones(1, requires_grad=True)], 0.1)
    for is_cleared in (None, None, True, False):
        if is_cleared is not None:
            opt.eval()
            param.sum().backward()
            opt.train()
        if is_cleared is not False:
            opt.zero_grad(set_to_none)
            param.sum().backward()
        before = param.item()
        with (
            pytest.raises(ValueError, match="after eval") if is_cleared is False else contextlib.nullcontext()
        ):
            opt.step()
        assert (param.item() == before) == (is_cleared is False)


def test_a_parameter_that_can_take_no_hook_waits_for_step(torch, drop_ins):
    leaf = torch.zeros(1, requires_grad=True)
    derived = torch.zeros(1, requires_grad=True).clone()
    derived.retain_grad()
    opt = drop_ins.SGD([leaf, derived], 1)
    with opt.step_in_backward():
        (leaf + derived).backward()
        assert (leaf.item(), derived.item()) == (-1, 0)
        opt.step()
    leaf.backward()
    assert (leaf.item(), derived.item()) == (-1, -1)
