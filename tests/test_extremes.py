"""Gradients and options at the ends of the floating-point range, and the quality of the rounding noise."""

import ml_dtypes
import numba
import numpy as np
import pytest

from fusestep import kernels, optim
from fusestep.optim import compat
from support.algorithms import ALGORITHMS, every_algorithm, every_case
from support.processes import python
from support.reference import DTYPES


def state_is_finite(device, opt):
    return all(np.isfinite(device.read(array)).all() for array in opt.state["0"].values())


def test_a_second_moment_lives_as_long_as_the_first(device):
    opt, param, expected, state = optim.Adam(eps=1e-30), device.full(40, 0), 0.0, {}
    for step, grad in enumerate([3e-18] + [0] * 9, 1):
        opt.step(param, device.full(40, grad))
        expected, state = ALGORITHMS["Adam"].reference_step(expected, grad, state, step, lr=1e-3, eps=1e-30)
    assert device.get(param) == pytest.approx(expected, rel=0.01) and expected == pytest.approx(
        -0.0042, abs=1e-4
    )


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("Adagrad", {}),
        ("RMSprop", {"alpha": 0.99}),
        ("NAdam", {"betas": (0.9, 0.999), "momentum_decay": 4e-3}),
        ("RAdam", {"betas": (0.9, 0.999)}),
    ],
)
def test_squares_below_the_normal_range_still_add_up(device, name, own):
    algorithm = ALGORITHMS[name]
    opt, param, expected, state = algorithm.cls(0.01, eps=1e-30, **own), device.full(3, 0), 0.0, {}
    for step in range(1, 11):
        opt.step(param, device.full(3, 1e-19))
        expected, state = algorithm.reference_step(expected, 1e-19, state, step, lr=0.01, eps=1e-30, **own)
    assert device.get(param) == pytest.approx(expected, rel=0.05)


@every_case(having="eps", plain=True)
@pytest.mark.parametrize(("dtype", "eps"), [("f4", 0), ("f4", 1e-44), ("f8", 0)])
def test_no_epsilon_is_too_small(device, algorithm, options, dtype, eps):
    options = {key: value for key, value in options.items() if key != "eps_root"}
    opt = algorithm.cls(**options | {"eps": eps, "lr": 1e-3, "weight_decay": 0})
    param = device.full(4, 1, dtype)
    for _ in range(8):
        opt.step(param, device.array([0, 1e-23, 1e-30, 1e-170], dtype))
    assert device.get(param)[0] == 1 and device.get(param) == pytest.approx(1, abs=0.1)


def test_no_epsilon_is_too_small_in_other_systems_formulas():
    for opt in (
        compat.like("sklearn", "AdamOptimizer", epsilon=0),
        compat.like("dfdx", "RMSprop", eps=0, alpha=0),
        compat.like("tfjs", "Adadelta", epsilon=0),
        *(compat.like("ruby-dnn", name, eps=0) for name in ("Adam", "AdaGrad", "AdaDelta")),
    ):
        opt.step(param := np.ones(2, "f4"), np.zeros(2, "f4"))
        assert (param == 1).all()


@every_case(plain=True)
@pytest.mark.parametrize(("dtype", "huge"), [("f4", 1e21), ("f4", 3e38), ("f8", 1e308)])
def test_a_huge_gradient_leaves_finite_state(device, algorithm, options, dtype, huge):
    opt, param = algorithm.cls(**options), device.full(40, 0, dtype)
    for grad in (huge, huge, -huge, 1):
        opt.step(param, device.array([1] * 37 + [grad, -grad, 1], dtype))
        assert not any(np.isinf(device.read(array)).any() for array in opt.state["0"].values())


@pytest.mark.parametrize("state_dtype", DTYPES)
@pytest.mark.parametrize("huge", [1e21, 1e36])
def test_adam_moves_on_after_a_huge_gradient_and_not_too_far(device, state_dtype, huge):
    opt, param = optim.Adam(state_dtype=state_dtype), device.full(3, 0)
    opt.step(param, device.full(3, huge))
    before = device.get(param)
    for _ in range(5):
        opt.step(param, device.full(3, 1))
    assert (
        state_is_finite(device, opt)
        and (device.get(param) < before).all()
        and (device.get(param) > -0.01).all()
    )


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize(("dtype", "grad"), [("float16", 40_000), ("bfloat16", 1.787e38)])
def test_16_bit_momentum_stops_at_its_largest(device, dtype, grad, rounding):
    opt, param = optim.SGD(1e-6, momentum=0.9, state_dtype=dtype, rounding=rounding), device.full(70, 0, "f8")
    for _ in range(3):
        opt.step(param, device.full(70, grad))
    assert (device.read(opt.state["0"]["momentum_buffer"]) == float(ml_dtypes.finfo(dtype).max)).all()
    assert np.isfinite(device.get(param)).all()


def test_an_infinite_gradient_is_not_hidden(device):
    opt, param = optim.Adam(), device.full(2, 0)
    opt.step(param, device.array([np.inf, 1e30]))
    assert np.isfinite(device.get(param)).tolist() == [False, True]
    assert np.isfinite(device.get(opt.state["0"]["exp_avg_sq"])).tolist() == [False, True]


@pytest.mark.parametrize("order", ["C", "strided"])
def test_state_stays_finite_inside_njit(order):
    p, g, m, v = np.zeros((4, 6), "f4")[:, :: 1 if order == "C" else 2]
    g[1] = 1e30
    numba.njit(lambda p, g, m, v: kernels.jit.adam(p, g, m, v, step=1))(
        *(a if order != "C" else a.view() for a in (p, g, m, v))
    )
    assert v[1] == np.finfo("f4").max and m[1] == 2.0**64 and not v[0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("sign", [1, -1])
def test_chance_never_rounds_a_weight_to_infinity(device, dtype, sign):
    largest = sign * float(ml_dtypes.finfo(dtype).max)
    param = device.full(3000, largest, dtype)
    optim.SGD(1, rounding="stochastic").step(param, device.full(3000, -largest / 2**13))
    assert (device.read(param) == largest).all()


def coins(size, dtype, **options):
    """Whether each weight and each velocity, all half way between two values, was rounded up."""
    param, velocity = np.zeros((2, size), dtype)
    half_way = 1 + float(ml_dtypes.finfo(dtype).eps) / 2
    grad = np.full(size, half_way, "f4")
    kernels.sgd(param, grad, velocity, lr=1, momentum=0.5, rounding="stochastic", **{"step": 1} | options)
    return [np.where(np.abs(array.astype("f4")) > 1, 1.0, -1.0) for array in (param, velocity)]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.integration
def test_roundings_are_unrelated_at_every_distance(dtype):
    size = 2**22
    weights, velocities = coins(size, dtype)
    spectra = [np.fft.rfft(own, 2 * size) for own in (weights, velocities, coins(size, dtype, step=2)[0])]
    overlaps = np.arange(size, 10_000, -1)
    for number, other in enumerate(spectra):
        correlations = np.fft.irfft(spectra[0] * other.conj())[: len(overlaps)] / overlaps
        assert np.abs(correlations[0 if number else 1024 :]).max() < 0.1
    assert abs(weights.mean()) < 0.002


def test_an_elements_draws_are_independent_between_slots_and_steps():
    draws = np.array([coins(8, "bfloat16", step=step) for step in range(1, 4001)]).reshape(4000, -1)
    columns = np.hstack([draws[1:], draws[:-1]])
    assert np.abs(np.corrcoef(columns.T) - np.eye(32)).max() < 0.07 and np.abs(draws.mean(0)).max() < 0.07


@pytest.mark.parametrize("workers_start", ["before", "after"])
def test_flushing_subnormals_elsewhere_changes_no_bit(workers_start):
    pytest.importorskip("torch")
    code = f"""
        import torch
        grad = np.full(2**22, 1e-39, "f4")
        def steps(threads):
            kernels.set_num_threads(threads)
            optim.SGD(1).step(param := np.zeros(2**22, "f4"), grad)
            return np.unique(param.view("u4")).tolist()
        if {workers_start == "before"}:
            steps(3)
        assert torch.set_flush_denormal(True)
        print(steps(3) == steps(1) == [int(grad.view("u4")[0]) + 2**31], (grad[:1] * np.float32(2))[0] == 0)
    """
    assert python(code).split() == ["True", "True"]


def test_a_refusal_inside_prange_is_heard():
    code = """
        import numba, warnings
        @numba.njit(parallel=True)
        def step_rows(table, grad, rates):
            for row in numba.prange(len(table)):
                kernels.jit.sgd(table[row], grad, lr=rates[row])
        for bad in range(4):
            with warnings.catch_warnings(record=True, action="always") as caught:
                try:
                    step_rows(np.zeros((4, 3)), np.ones(3), np.where(np.arange(4) == bad, -1.0, 1.0))
                except (ValueError, SystemError) as error:
                    print("lr must be" in f"{error} {error.__cause__}")
                else:
                    print(any("prange" in str(w.message) and "lr must be" in str(w.message) for w in caught))
    """
    assert python(code, NUMBA_NUM_THREADS=2).split() == ["True"] * 4


@every_algorithm(plain=False)
def test_empty_tensors_zero_gradients_and_nan(device, algorithm):
    opt, shapes = algorithm.cls(), [(0, 3), (3, 0), (4, 2)]
    params = [device.full(shape, 0) for shape in shapes]
    for _ in range(2):
        opt.step(params, [device.full(shape, 0) for shape in shapes])
    assert not device.get(params[2]).any()
    opt.load_state_dict(opt.state_dict())
    opt.step(params, [device.full(shape, np.nan) for shape in shapes])
    assert np.isnan(device.get(params[2])).all()
    opt.load_state_dict(opt.state_dict())


@pytest.mark.parametrize("name", ["LAMB", "LARS"])
def test_a_ratio_to_a_vanishing_norm_stays_finite(device, name):
    ALGORITHMS[name].cls(1.0).step(param := device.full(4, 1e6), device.full(4, 1e-40))
    assert np.isfinite(device.get(param)).all()


def test_adafactor_with_squares_beyond_float32(device):
    opt, param = optim.Adafactor(), device.full((2, 3), 1)
    for grad in (1e30, 1):
        opt.step(param, device.full((2, 3), grad))
    assert all(np.isfinite(device.get(own)).all() for own in (param, *opt.state["0"].values()))
