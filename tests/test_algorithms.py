"""Every algorithm, option and dtype against the float64 reference and against recorded trajectories."""

import inspect

import numpy as np
import pytest

from fusestep import kernels, optim
from support import reference
from support.recorded import recorded, replay
from support.reference import CASES, DTYPES, assert_rounded_once

pytestmark = pytest.mark.filterwarnings("ignore:state in float16")
CLASS_ONLY = ("amsgrad", "centered", "initial_accumulator_value", "initial_square_avg")
every_case = pytest.mark.parametrize(("name", "options"), CASES.values(), ids=CASES)


def follow_reference(device, rng, name, options, dtype, steps):
    """Each step starts the reference from what is stored, so that the bound stays one rounding."""
    opt = getattr(optim, name)(**options, state_dtype="param", rounding="nearest")
    # Vectors and a tail, nothing at all, and a start that is off the vector alignment.
    hosts = [rng.normal(size=size).astype(dtype)[skip:] for size, skip in ((1061, 0), (0, 0), (38, 1))]
    params, states = [device.put(host) for host in hosts], [{} for _ in hosts]
    for n in range(1, steps + 1):
        grads = [rng.normal(size=host.shape).astype(dtype) for host in hosts]
        before = [device.read(param) for param in params]
        opt.step(params, [device.put(grad) for grad in grads])
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            expected, state = reference.step(
                name, before[index], grad.astype("f8"), states[index], n, **options
            )
            compute = "float64" if dtype == "float64" else "float32"
            assert_rounded_once(device.get(param), expected, compute, f"step {n}")
            assert opt.state[str(index)].keys() == state.keys()
            for slot, array in opt.state[str(index)].items():
                assert array.dtype == dtype
                assert_rounded_once(device.get(array), state[slot], compute, slot)
                states[index][slot] = device.read(array)


@every_case
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_the_reference(device, rng, name, options, dtype):
    follow_reference(device, rng, name, options, dtype, steps=7)


@every_case
@pytest.mark.parametrize("decoupled", [False, True])
def test_decay_and_maximize(device, rng, name, options, decoupled):
    common = {"weight_decay": 0.3, "decoupled_weight_decay": decoupled, "maximize": True}
    follow_reference(device, rng, name, options | common, "float64", steps=3)


@every_case
def test_each_option_changes_the_result(name, options):
    def final(**options):
        opt, rng, param = getattr(optim, name)(**options), np.random.default_rng(1), np.ones(50)
        for _ in range(8):
            opt.step(param, rng.normal(size=50))
        return param

    for dropped in options.keys() - ({"momentum"} if options.get("nesterov") else set()):
        rest = {option: value for option, value in options.items() if option != dropped}
        assert np.abs(final(**options) - final(**rest)).max() > 1e-4, dropped


@every_case
def test_the_function_gives_the_bits_of_the_class(device, rng, name, options):
    start, opt = rng.normal(size=70).astype("f4"), getattr(optim, name)(**options)
    ours, theirs = device.put(start), device.put(start)
    opt.bind(theirs, device.put(start))
    state = {slot: device.put(device.get(array)) for slot, array in opt.state["0"].items()}
    keywords = {option: value for option, value in options.items() if option not in CLASS_ONLY}
    for step in range(1, 8):
        grad = device.put(rng.normal(size=70).astype("f4"))
        opt.step(theirs, grad)
        assert getattr(kernels, name.lower())(ours, grad, **state, step=step, **keywords) is None
    np.testing.assert_array_equal(device.get(ours), device.get(theirs))
    for slot, array in state.items():
        np.testing.assert_array_equal(device.get(array), device.get(opt.state["0"][slot]))


@pytest.mark.parametrize("name", sorted({name for name, _ in CASES.values()}))
def test_signatures_show_every_option_with_one_default(name):
    of_class = inspect.signature(getattr(optim, name)).parameters
    of_function = inspect.signature(getattr(kernels, name.lower())).parameters
    assert {"weight_decay", "clip_norm", "groups"} <= of_class.keys() and {
        "grad_scale",
        "stream",
    } <= of_function.keys()
    assert not any(p.kind is p.VAR_KEYWORD for p in (*of_class.values(), *of_function.values()))
    for option in of_class.keys() & of_function.keys() - {"rounding", "base_lr"}:
        assert of_class[option].default == of_function[option].default, option


@recorded("torch")
def test_recorded_from_torch(device, case):
    opt = getattr(optim, case["optimizer"])(**case["config"])
    # torch keeps NAdam's running product in float32, even for float64 parameters.
    tolerance = 2e-6 if case["dtype"] == "float32" else 1e-9 if case["optimizer"] == "NAdam" else 1e-13
    replay(device, opt, case, tolerance)
    for slot in case["state"].keys() - {"step", "mu_product"}:
        for name, expected in case["state"][slot].items():
            np.testing.assert_allclose(
                device.get(opt.state[name][slot]), expected, rtol=10 * tolerance, atol=1e-12
            )


@recorded("optax")
def test_recorded_from_optax(device, case):
    config = case["config"]
    opt = optim.Lion(
        config["learning_rate"], betas=(config["b1"], config["b2"]), weight_decay=config["weight_decay"]
    )
    replay(device, opt, case, 2e-6 if case["dtype"] == "float32" else 1e-13)


@pytest.mark.parametrize("step", [40, 70, 5000])
@pytest.mark.parametrize("momentum_decay", [0.004, 30.0])
def test_nadam_late_in_a_run(device, step, momentum_decay):
    options = {"lr": 0.1, "betas": (0.99, 0.999), "eps": 1e-8, "momentum_decay": momentum_decay}
    buffers = [device.full(1, value, "f8") for value in (1, 2, 3, 4)]
    kernels.nadam(*buffers, step=step, **options)
    expected, _ = reference.step("NAdam", 1.0, 2.0, {"exp_avg": 3.0, "exp_avg_sq": 4.0}, step, **options)
    np.testing.assert_allclose(device.get(buffers[0]), expected, rtol=1e-12)


@pytest.mark.parametrize(("eps", "eps_root", "expected"), [(1, 0, -0.759747), (0, 1, -0.953463)])
def test_rmsprop_eps_placement(device, eps, eps_root, expected):
    param = device.full(1, 0)
    optim.RMSprop(1, alpha=0.9, eps=eps, eps_root=eps_root).step(param, device.full(1, 1))
    assert device.get(param)[0] == pytest.approx(expected, abs=1e-6)


def test_adabound_bounds_follow_the_rate(device):
    param = device.full(1, 0)
    optim.AdaBound(1e-4, base_lr=1e-3).step(param, device.full(1, 1000))
    assert device.get(param)[0] == pytest.approx(-9.99e-4, rel=1e-4)


def test_centered_variance_is_clamped(device):
    param = device.full(64, 0)
    step = optim.RMSprop(alpha=0.9, centered=True).bind(param, device.array(np.linspace(0.1, 10, 64)))
    for _ in range(3000):
        step()
    assert np.isfinite(device.get(param)).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_decaying_state_reaches_zero(device, dtype):
    opt, param = optim.Adam(betas=(0.6, 0.6)), device.full(20, 1, dtype)
    opt.step(param, device.full(20, 1, dtype))
    step = opt.bind(param, device.full(20, 0, dtype))
    for _ in range(2000):
        step()
    assert not any(device.get(array).any() for array in opt.state["0"].values())
    assert np.float32(2e-38) / np.float32(4) > 0  # The caller's own subnormals still work.


@every_case
def test_a_nan_gradient_is_not_hidden(device, name, options):
    param = device.full(9, 1)
    getattr(optim, name)(**options).step(param, device.full(9, np.nan))
    assert np.isnan(device.get(param)).all()


def test_lion_stands_still_without_a_gradient(device):
    param = device.full(9, 1)
    optim.Lion().step(param, device.full(9, 0))
    assert (device.get(param) == 1).all()
