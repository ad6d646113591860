"""Updates and moments that are too small for their format are not lost."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numba import njit

from fusestep import kernels, optim
from fusestep.optim import compat

LEAST_FLOAT16 = 2.0**-24


def after_adam(device, dtype, state_dtype, steps, **options):
    param = device.full(1000, 1, dtype)
    grad = device.full(1000, 1, dtype)
    state = kernels.new_state(kernels.adam, param, state_dtype)
    for step in range(1, steps + 1):
        kernels.adam(param, grad, **state, step=step, **options)
    return np.array([device.read(array) for array in (param, *state.values())], "f8")


def test_a_kernel_function_moves_a_bfloat16_weight(device):
    assert after_adam(device, bfloat16, None, 100)[0].mean() == pytest.approx(0.9, abs=0.003)


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "rounding"),
    [(bfloat16, None, "stochastic"), ("f4", "bfloat16", "stochastic"), ("f2", "float16", "nearest")],
)
def test_the_default_rounding_follows_what_is_written(dtype, state_dtype, rounding):
    def run(**options):
        param = np.linspace(1, 2, 99).astype(dtype)
        state = kernels.new_state(kernels.adam, param, state_dtype)
        kernels.adam(param, param.copy(), **state, step=1, **options)
        return [array.tobytes() for array in (param, *state.values())]

    assert run() == run(rounding=rounding) != run(rounding={"nearest": "stochastic"}.get(rounding, "nearest"))


def test_only_a_kernel_function_takes_none_for_its_rounding():
    kernels.sgd(np.ones(2), np.ones(2), rounding=None)
    with pytest.raises(ValueError, match="rounding must"):
        optim.SGD(rounding=None)


def test_bfloat16_needs_a_step_only_if_it_is_written(device):
    param = device.full(4, 1, bfloat16)
    grad = device.full(4, 1, bfloat16)
    with pytest.raises(TypeError, match=r'param is bfloat16.*step=.*rounding="nearest"'):
        kernels.sgd(param, grad, lr=0.5)
    kernels.sgd(param, grad, lr=0.5, rounding="nearest")
    kernels.sgd(wide := device.full(4, 1), grad, lr=0.5)
    assert (device.read(param) == 0.5).all() and (device.read(wide) == 0.5).all()


@pytest.mark.parametrize("rounding", ["nearest", "compensated"])
def test_a_float16_second_moment_does_not_vanish(device, rounding):
    param = device.full(8, 1)
    opt = optim.Adam(0.001, state_dtype="float16", rounding=rounding)
    for step in range(60):
        before = device.read(param).copy()
        opt.step(param, device.array([1e-4 * (step < 50)] * 7 + [0], "f4"))
        assert np.abs(device.read(param) - before).max() <= 0.001
    assert device.read(opt.state["0"]["exp_avg_sq"]).tolist() == [LEAST_FLOAT16] * 7 + [0]


def test_only_a_divisor_has_the_floor():
    param = np.ones(3, "f4")
    state = kernels.new_state(kernels.adadelta, param, "float16")
    kernels.adadelta(param, np.full(3, 1e-5, "f4"), **state)
    assert (state["square_avg"] == LEAST_FLOAT16).all() and not state["acc_delta"].any()


def test_dfdx_keeps_its_underflow_after_loading(tmp_path):
    compat.like("dfdx", "Adam").save(tmp_path / "opt")
    opt = optim.load(tmp_path / "opt")
    opt.step(np.ones(3, "f2"), np.full(3, 1e-4, "f2"))
    assert opt.state["0"]["exp_avg"].all() and not opt.state["0"]["exp_avg_sq"].any()


def test_a_slow_average_follows_its_weight():
    start = np.array([1, -1, 3e-5, 1000], "f4")
    param = start.copy()
    opt = optim.SGD(0.0, ema=0.99999)
    opt.step(param, grad := np.zeros_like(param))
    param *= np.array([1.005, 0.995, 1.005, 0.995], "f4")
    for _ in range(20_000):
        opt.step(param, grad)
    np.testing.assert_allclose((opt.state["0"]["ema"] - start) / (param - start), 0.1813, atol=0.001)


def test_a_decay_that_becomes_slow_is_noticed(device):
    param, grad, ema = (device.full(5, value) for value in (1.005, 0, 1))
    kernels.sgd(param, grad, ema=device.full(5, 1), ema_decay=0.999)
    with pytest.raises(TypeError, match=r"ema_decay.*needs step="):
        kernels.sgd(param, grad, ema=ema, ema_decay=0.99999)
    for step in range(1, 51):
        kernels.sgd(param, grad, ema=ema, ema_decay=0.99999, step=step)
    np.testing.assert_allclose(device.read(ema) - 1, 50 * 0.005e-5, rtol=0.1)


def test_a_slow_average_in_compiled_code():
    @njit
    def run(param, grad, ema):
        for step in range(1, 20_001):
            kernels.jit.sgd(param, grad, ema=ema, ema_decay=0.99999, step=step)

    run(np.full(3, 1.005, "f4"), np.zeros(3, "f4"), ema := np.ones(3, "f4"))
    np.testing.assert_allclose((ema - 1) / 0.005, 0.1813, atol=0.001)


def test_asgds_average_moves_late_in_a_run(device):
    param, grad, mean = (device.full(5, value) for value in (1.005, 0, 1))
    for step in range(100_001, 100_051):
        kernels.asgd(param, grad, mean, step=step, lambd=0, t0=0)
    np.testing.assert_allclose(device.read(mean) - 1, 50 * 0.005e-5, rtol=0.1)


def test_torchs_sgd_resumes_a_slow_average_to_the_same_bits():
    torch = pytest.importorskip("torch")
    cls = pytest.importorskip("fusestep.optim.torch").SGD

    def average(resumes):
        param = torch.nn.Parameter(torch.linspace(1, 2, 99))
        param.grad = torch.ones(99)
        opt = cls([param], 0.001, ema=0.99999)
        for step in range(9):
            if resumes and step == 4:
                saved = opt.state_dict()
                (opt := cls([param], 0.001, ema=0.99999)).load_state_dict(saved)
            opt.step()
        return opt.state[param]["ema"]

    assert torch.equal(average(resumes=True), average(resumes=False))


def last_step(opt, grads):
    param = np.zeros((64, 64), "f4")
    for grad in grads:
        param[...] = 0
        opt.step(param, grad.astype("f4"))
    return np.abs(param)


def test_8bit_leaves_three_algorithms_their_step_lengths(rng):
    noise = 1 + 0.1 * rng.normal(size=(37, 64, 64)).astype("f4")
    steady = (noise[k] for k in rng.integers(37, size=10_000))
    assert last_step(optim.Adadelta(state_dtype="8bit"), steady).max() < 0.03
    is_outlier = np.arange(64 * 64).reshape(64, 64) % 256 == 0
    swinging = (np.where(is_outlier, 1e6, (-1) ** step) for step in range(41))
    assert last_step(optim.Rprop(state_dtype="8bit"), swinging)[~is_outlier].max() == pytest.approx(1e-6)
    low_rank = [rng.normal(size=(64, 4)) @ rng.normal(size=(4, 64))] * 50
    assert np.linalg.norm(last_step(optim.Muon(state_dtype="8bit"), low_rank)) < 0.005
