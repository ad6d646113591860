"""The mistakes in arrays for `lr_scale` and `bounds` that are refused, and right programs beside them."""

import numba
import numpy as np
import pytest

from fusestep import kernels, optim
from fusestep.kernels.dispatch import option_arrays
from support import devices
from support.algorithms import every_case
from support.option_arrays import on, stepped


@every_case(scales_elements=False)
def test_the_other_rules_refuse_an_array_of_scales(algorithm, options):
    opt = algorithm.cls(**options, lr_scale=np.ones(3))
    params = {"theta": np.ones((2, 3))}
    with pytest.raises(TypeError, match=f"lr_scale for parameter 'theta' .* {algorithm.name.lower()}"):
        opt.step(params, {"theta": np.ones((2, 3))})
    assert not opt.state and (params["theta"] == 1).all()


MISTAKES = [
    ({"lr_scale": np.ones(2)}, r"lr_scale for parameter 'theta' has shape \(2,\).* shape \(2, 1\)"),
    ({"lr_scale": np.ones((2, 2, 3))}, "lr_scale for parameter 'theta' .* does not broadcast"),
    ({"lr_scale": np.ones(0)}, "lr_scale for parameter 'theta' .* does not broadcast"),
    (
        {"bounds": (np.arange(3.0), np.arange(4.0))},
        r"bounds\[1\] for parameter 'theta' .* does not broadcast",
    ),
    ({"lr_scale": np.array([1, -1, 1])}, "lr_scale for parameter 'theta' must be finite and at least 0"),
    ({"lr_scale": np.array([1, np.nan, 1], "bfloat16")}, "lr_scale for parameter 'theta' .* holds nan"),
    ({"lr_scale": [1, np.inf, 1]}, "lr_scale for parameter 'theta' .* holds inf"),
    ({"lr_scale": np.ones(3, complex)}, "lr_scale for parameter 'theta' has dtype complex128"),
    ({"bounds": (np.array([0, np.nan, 0]), None)}, r"bounds\[0\] for parameter 'theta' .* holds nan"),
    ({"bounds": (None, np.full(3, -np.inf))}, r"bounds\[1\] for parameter 'theta' .* holds -inf"),
    ({"bounds": (np.arange(3.0), 1)}, r"bounds for parameter 'theta' .* has \(2.0, 1.0\)"),
    ({"bounds": (np.arange(3), np.array([0, 0.5, 9]))}, r"bounds for parameter 'theta' .* has \(1.0, 0.5\)"),
    ({"bounds": (np.arange(3), np.array([[9], [1]]))}, r"bounds for parameter 'theta' .* has \(2.0, 1.0\)"),
]


@pytest.mark.parametrize(("options", "message"), MISTAKES)
@pytest.mark.parametrize("most_copied", [0, 1000])
def test_a_mistake_is_named_and_nothing_is_written(device, options, message, most_copied, monkeypatch):
    monkeypatch.setattr(option_arrays, "_MOST_BYTES_COPIED", most_copied)
    opt = optim.SGD(1, momentum=0.5, groups={"theta": on(device, options)})
    params = {path: device.full((2, 3), 0, "float64") for path in ("first", "theta")}
    with pytest.raises((TypeError, ValueError), match=message):
        opt.step(params, {path: device.full((2, 3), 1, "float64") for path in params})
    assert not opt.state and not opt.steps and not any(device.get(param).any() for param in params.values())


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_host_array_is_checked_in_every_step(size):
    scale = np.ones(size)
    high = np.arange(size, dtype=float)
    opt = optim.SGD(1, lr_scale=scale, bounds=(high - 1, high))
    opt.step(param := np.zeros(size), grad := -np.ones(size))
    for spoilt, name in ((scale, "lr_scale"), (high, "bounds")):
        spoilt[2] -= 2
        with pytest.raises(ValueError, match=name):
            opt.step(param, grad)
        spoilt[2] += 2
    assert param[:3].tolist() == [0, 1, 1] and opt.steps == 1


@pytest.mark.parametrize("scale", [["1", "2"], [1, None], [[1, 2], [3]], [1j, 1], "12", {1, 2}, [abs, abs]])
def test_what_is_no_array_of_numbers(scale):
    with pytest.raises(TypeError, match="lr_scale must be a"):
        optim.SGD(lr_scale=scale)


@pytest.mark.parametrize("pairs", [((0, None), (0, None)), [(-5, 0.5), (-3, 3)], [(0, 1), (0, 2), (0, 3)]])
def test_a_range_for_each_parameter_is_not_mistaken_for_two_ends(pairs):
    with pytest.raises((TypeError, ValueError), match=r"bounds.*\(min, max\)"):
        optim.SGD(bounds=pairs)
    expected = [min(1, high or 1) for _, high in pairs]
    assert stepped(devices.Cpu(), len(pairs), bounds=np.transpose(pairs)).tolist() == expected


def test_two_ends_that_are_tuples():
    assert stepped(devices.Cpu(), 2, bounds=((0, 0), (0.5, 2))).tolist() == [0.5, 1]
    assert stepped(devices.Cpu(), 2, bounds=((0, 0.5), (0.5, 2))).tolist() == [0.5, 1]


@pytest.mark.parametrize("size", [2, 40_000])
def test_a_scale_must_fit_the_arithmetic(size):
    opt = optim.SGD(2.0**-130, lr_scale=np.full(size, 2.0**130))
    with pytest.raises(ValueError, match="lr_scale .* too large for float32"):
        opt.step(np.zeros(size, "f4"), np.ones(size, "f4"))
    opt.step(param := np.zeros(size), np.ones(size))
    assert (param == -1).all()


def test_a_huge_sequence_is_refused_at_once():
    with pytest.raises(ValueError, match="lr_scale has more than"):
        optim.SGD(lr_scale=range(10**15))


@pytest.mark.parametrize("size", [3, 100_000])
def test_an_array_that_the_step_writes_counts_as_it_was_or_is_refused(size):
    params = [np.ones(size), np.ones(size)]
    grads = [-np.ones(size), np.ones(size)]
    opt = optim.SGD(1, groups={"1": {"bounds": (params[0], None)}})
    if size > 3:
        with pytest.raises(ValueError, match=r"'0' and bounds\[0\] for parameter '1' share memory"):
            opt.step(params, grads)
        grads[0] = None
    opt.step(params, grads)
    assert (params[1] == 1).all()


def test_an_array_on_another_device(driver):
    gpu = devices.Gpu()
    with pytest.raises(ValueError, match="lr_scale for parameter 'theta' is on the CPU, but .* CUDA"):
        stepped(gpu, lr_scale=np.ones(3))
    with pytest.raises(ValueError, match=r"bounds\[1\] for parameter 'theta' is on CUDA device 0, but"):
        stepped(devices.Cpu(), bounds=(0, gpu.full(3, 1)))


def test_what_is_remembered_of_a_gpu_array_neither_hides_nor_invents_a_mistake(driver):
    gpu = devices.Gpu()
    high = gpu.array([1, 2, 3])
    opt = optim.SGD(1, bounds=([0, 0, 2], high))
    opt.step(param := gpu.full(3, 0), grad := gpu.full(3, -9))
    opt.bounds[0][0] = 1.5
    with pytest.raises(ValueError, match=r"has \(1.5, 1.0\)"):
        opt.step(param, grad)
    opt.bounds = (0, high)
    opt.step(param, grad)
    high[...] = 7
    opt.bounds = (5, high)
    opt.step(param, grad)
    assert gpu.get(param).tolist() == [7, 7, 7]


def test_a_gpu_array_is_read_back_only_when_it_is_new(driver):
    gpu = devices.Gpu()
    opt = optim.SGD(1, lr_scale=gpu.array([1, 2]), bounds=(gpu.array([0, 5]), gpu.array([1, 9])))
    param, grad = gpu.full(2, 0), gpu.full(2, -1)

    def waits():
        driver.calls.clear()
        opt.step(param, grad)
        return sum(count for name, count in driver.calls.items() if "DtoH" in name or "Synchronize" in name)

    assert waits() > 0 and waits() == 0
    opt.lr_scale = gpu.array([1, -2])
    with pytest.raises(ValueError, match="lr_scale"):
        waits()


def test_a_list_beside_a_list_of_buffers_is_ambiguous():
    params = [np.zeros(3), np.zeros(3)]
    with pytest.raises(TypeError, match="lr_scale .* two ways"):
        kernels.sgd(params, [-np.ones(3)] * 2, lr=1, lr_scale=[1, 2])
    kernels.sgd(params, [-np.ones(3)] * 2, lr=1, lr_scale=[1, 2, 3])
    assert params[1].tolist() == [1, 2, 3]


def test_compiled_callers_take_only_numbers():
    coefficients, update = kernels.scalar(kernels.sgd, "float64")

    @numba.njit
    def step(param, scale, high):
        kernels.jit.sgd(param, -np.ones(2), lr=1.0, lr_scale=scale, bounds=(0.0, high))
        param[0] = update(param[0], -1.0, (), coefficients(lr=1.0, lr_scale=scale))[0]

    step(param := np.zeros(2), 3.0, 9.0)
    assert param.tolist() == [6, 3]
    for name, arguments in (("lr_scale", (np.ones(2), 9.0)), ("bounds", (1.0, np.ones(2)))):
        with pytest.raises(numba.TypingError, match=f"{name} cannot be an array"):
            step(param, *arguments)
    for options in ({"lr_scale": np.ones(2)}, {"bounds": (0, [1, 2])}):
        with pytest.raises(TypeError, match=f"{next(iter(options))} cannot be an array"):
            coefficients(lr=1.0, **options)
