"""Every algorithm, option and dtype against the float64 reference and against recorded trajectories."""

import inspect

import numpy as np
import pytest

from fusestep import kernels, optim
from support.algorithms import ALGORITHMS, SLOT_OPTIONS, cases, every_algorithm, every_case, where
from support.recorded import recorded, replay
from support.reference import DTYPES, assert_rounded_once
from support.runs import arrays

pytestmark = pytest.mark.filterwarnings("ignore:state in float16")


def test_the_table_names_exactly_the_public_classes_and_functions():
    classes = [own for name in optim.__all__ if isinstance(own := getattr(optim, name), type)]
    built_in = {cls for cls in classes if issubclass(cls, optim.Optimizer)} - {optim.Optimizer}
    functions = {own for name in kernels.__all__ if hasattr(own := getattr(kernels, name), "_algorithm")}
    assert {row.cls for row in where()} == built_in and {row.kernel for row in where()} == functions
    assert all(row.kernel.__name__ == row.name.lower() for row in where()) and len(where()) == len(built_in)
    assert {row.kernel.__name__ for row in where(takes_sums=False)} == set(kernels.jit.__all__)
    assert len(cases()) == sum(len(row.cases) for row in where())  # No case hides another of its name.


@pytest.mark.parametrize("device", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("algorithm", where(cpu_only=True), ids=lambda row: row.name)
@pytest.mark.parametrize("state_dtype", [None, "8bit"])
def test_a_gpu_refuses_what_runs_on_the_cpu_only(device, algorithm, state_dtype):
    message = f"'0' is on CUDA device 0, but {algorithm.kernel.__name__} runs on the CPU only"
    with pytest.raises(ValueError, match=message):
        algorithm.cls(state_dtype=state_dtype).step(device.full((64, 64), 1), device.full((64, 64), 1))


def follow_reference(device, rng, algorithm, options, dtype, steps):
    """Each step starts the reference from what is stored, so that the bound stays one rounding."""
    opt = algorithm.cls(**options, state_dtype="param", rounding="nearest")
    # Vectors and a tail, nothing at all, and a start that is off the vector alignment.
    hosts = [rng.normal(size=size).astype(dtype)[skip:] for size, skip in ((1061, 0), (0, 0), (38, 1))]
    params, states = [device.put(host) for host in hosts], [{} for _ in hosts]
    for n in range(1, steps + 1):
        grads = [rng.normal(size=host.shape).astype(dtype) for host in hosts]
        before = [device.read(param) for param in params]
        opt.step(params, [device.put(grad) for grad in grads])
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            expected, state = algorithm.reference_step(
                before[index], grad.astype("f8"), states[index], n, **options
            )
            compute = "float64" if dtype == "float64" else "float32"
            assert_rounded_once(device.get(param), expected, compute, f"step {n}")
            assert opt.state[str(index)].keys() == state.keys()
            for slot, array in opt.state[str(index)].items():
                assert array.dtype == dtype
                assert_rounded_once(device.get(array), state[slot], compute, slot)
                states[index][slot] = device.read(array)


@every_case(plain=True)
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_the_reference(device, rng, algorithm, options, dtype):
    follow_reference(device, rng, algorithm, options, dtype, steps=7)


@every_case(plain=True)
@pytest.mark.parametrize("decoupled", [False, True])
def test_decay_and_maximize(device, rng, algorithm, options, decoupled):
    common = {"weight_decay": 0.3, "decoupled_weight_decay": decoupled, "maximize": True}
    follow_reference(device, rng, algorithm, options | common, "float64", steps=3)


@every_case()
def test_each_option_changes_the_result(algorithm, options):
    def final(**options):
        opt, params = algorithm.cls(**options), [p / 2 for p in arrays([(9, 7)], 99, "f8")]
        for step in range(8):
            opt.step(params, arrays([(9, 7)], step, "f8", 0.5))
        return np.append(params[0], opt.state["0"].get("ax", ()))

    for dropped in options:
        if dropped == "momentum" and options.get("nesterov") and not algorithm.cls().momentum:
            continue  # Nesterov's step is refused without momentum.
        rest = {option: value for option, value in options.items() if option != dropped}
        assert np.abs(final(**options) - final(**rest)).max() > 1e-4, dropped


@every_case(plain=True)
def test_the_function_gives_the_bits_of_the_class(device, rng, algorithm, options):
    start, opt = rng.normal(size=70).astype("f4"), algorithm.cls(**options)
    ours, theirs = device.put(start), device.put(start)
    opt.bind(theirs, device.put(start))
    state = {slot: device.put(device.get(array)) for slot, array in opt.state["0"].items()}
    keywords = algorithm.keywords(options)
    for step in range(1, 8):
        grad = device.put(rng.normal(size=70).astype("f4"))
        opt.step(theirs, grad)
        assert algorithm.kernel(ours, grad, **state, step=step, **keywords) is None
    np.testing.assert_array_equal(device.get(ours), device.get(theirs))
    for slot, array in state.items():
        np.testing.assert_array_equal(device.get(array), device.get(opt.state["0"][slot]))


@every_algorithm()
def test_signatures_show_every_option_with_one_default(algorithm):
    of_class = inspect.signature(algorithm.cls).parameters
    of_function = inspect.signature(algorithm.kernel).parameters
    assert {"weight_decay", "clip_norm", "groups"} <= of_class.keys() and {
        "grad_scale",
        "stream",
    } <= of_function.keys()
    assert not any(p.kind is p.VAR_KEYWORD for p in (*of_class.values(), *of_function.values()))
    shared = of_class.keys() & of_function.keys()
    assert {"weight_decay", "decoupled_weight_decay"} <= shared
    assert all(options.keys() - SLOT_OPTIONS <= shared for options in algorithm.cases.values())
    for option in shared - {"rounding", "base_lr"}:
        assert of_class[option].default == of_function[option].default, option


@recorded("torch")
def test_recorded_from_torch(device, case):
    algorithm = ALGORITHMS[case["optimizer"]]
    opt = algorithm.cls(**case["config"])
    tolerance = 2e-6 if case["dtype"] == "float32" else 1e-9 if algorithm.torch_rounds else 1e-13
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
    expected, _ = ALGORITHMS["NAdam"].reference_step(
        1.0, 2.0, {"exp_avg": 3.0, "exp_avg_sq": 4.0}, step, **options
    )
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


@every_case(plain=True)
def test_a_nan_gradient_is_not_hidden(device, algorithm, options):
    param = device.full(9, 1)
    algorithm.cls(**options).step(param, device.full(9, np.nan))
    assert np.isnan(device.get(param)).all()


def test_lion_stands_still_without_a_gradient(device):
    param = device.full(9, 1)
    optim.Lion().step(param, device.full(9, 0))
    assert (device.get(param) == 1).all()
