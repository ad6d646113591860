"""Every algorithm, option and dtype against the float64 reference, and each class against its function."""

import inspect

import numpy as np
import pytest

from fusestep import kernels, optim
from support.algorithms import SLOT_OPTIONS, cases, every_algorithm, every_case, where
from support.reference import DTYPES, assert_rounded_once
from support.runs import MATRICES, arrays, shapes_for, take_steps


def test_the_table_names_exactly_the_public_classes_and_functions():
    classes = [own for name in optim.__all__ if isinstance(own := getattr(optim, name), type)]
    built_in = {cls for cls in classes if issubclass(cls, optim.Optimizer)} - {
        optim.Optimizer,
        optim.Partition,
    }
    functions = {own for name in kernels.__all__ if hasattr(own := getattr(kernels, name), "_algorithm")}
    assert {row.cls for row in where()} == built_in and {row.kernel for row in where()} == functions
    assert all(row.kernel.__name__ == row.name.lower() for row in where()) and len(where()) == len(built_in)
    assert {row.kernel.__name__ for row in where(takes_sums=False)} == set(kernels.jit.__all__) - {
        "grad_norm"
    }
    assert len(cases()) == sum(len(row.cases) for row in where())  # No case hides another of its name.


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

    for dropped in options.keys() - {"stack_axes"}:  # test_muon.py has tensors to which that matters.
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


@every_case(plain=False)
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_the_reference_on_tensors_of_many_pieces(device, algorithm, options, dtype):
    """Each step starts the reference from what is stored, so that the bound stays one rounding."""
    shapes, compute = shapes_for(algorithm, (131, 523)), "float64" if dtype == "float64" else "float32"
    opt, reference = (
        algorithm.cls(**options, rounding="nearest"),
        algorithm.reference_run(len(shapes), options),
    )
    params = [*map(device.put, arrays(shapes, 99, dtype))]
    for step in range(4):
        grads = arrays(shapes, step, dtype, 0.5)
        expected = reference.step([*map(device.read, params)], [grad.astype("f8") for grad in grads])
        opt.step(params, [*map(device.put, grads)])
        for index, (param, state) in enumerate(zip(params, reference.states, strict=True)):
            assert_rounded_once(device.get(param), expected[index], compute, f"step {step}, tensor {index}")
            assert opt.state[str(index)].keys() == state.keys()
            for slot, array in opt.state[str(index)].items():
                unit = reference.units.get(slot, 1)
                if slot == "ax" and dtype != compute:  # It takes in the weight as that was rounded.
                    state[slot] += (device.read(param) - expected[index]) / max(1, step - options["t0"])
                assert_rounded_once(device.get(array), state[slot] / unit, compute, slot)
                state[slot] = device.read(array) * unit
    if algorithm.cls is optim.Prodigy:
        assert opt.d == pytest.approx(reference.d, rel=1e-5) and opt.d > 1.5 * options["d0"]


@every_case(plain=False)
def test_the_function_gives_the_bits_of_the_class_on_lists_with_new_state(device, algorithm, options):
    kernel, (opt, expected) = algorithm.kernel, take_steps(device, algorithm.cls(**options), MATRICES)
    params = [*map(device.put, arrays(MATRICES, 99))]
    state = kernels.new_state(kernel, params, **options)
    for step in range(4):
        kernel(
            params,
            [*map(device.put, arrays(MATRICES, step, mean=0.5))],
            **state,
            step=step + 1,
            **algorithm.keywords(options),
        )
    np.testing.assert_equal([*map(device.get, params)], [*map(device.get, expected)])
    for slot, array in opt.state["1"].items():
        np.testing.assert_array_equal(device.get(state[slot][1]), device.get(array))
