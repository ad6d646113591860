"""`lr_scale` and `bounds` as arrays: each element gets what it would in a group of its own."""

import array
import itertools
import tracemalloc
import weakref
from typing import NamedTuple

import numba
import numpy as np
import pytest

from fusestep import kernels, optim
from fusestep.kernels.dispatch import option_arrays
from fusestep.optim.compat.systems import SYSTEMS
from support import devices, reference
from support.algorithms import every_algorithm, every_case

integration = pytest.mark.integration


def arrays_for(shape, rng, scale=(0,), low=(-1,), high=None):
    """Return options whose arrays keep these axes of the parameter, or all of them."""

    def drawn(axes):
        kept = range(len(shape)) if axes is None else [axis % len(shape) for axis in axes]
        sizes = [size if axis in kept else 1 for axis, size in enumerate(shape)]
        return rng.integers(0, 9, sizes[min(kept) :]) / 8

    return {"lr_scale": 2 * drawn(scale), "bounds": (-drawn(low) / 2, drawn(high) / 2)}


def on(device, options):
    def put(value):
        if isinstance(value, tuple):
            return tuple(map(put, value))
        return device.put(value) if isinstance(value, np.ndarray) else value

    return {name: put(value) for name, value in options.items()}


def trained(opt, device, start, grads):
    param = device.put(start)
    for grad in grads:
        opt.step(param, device.put(grad))
    return device.get(param)


def one_by_one(cls, options, arrays, start, grads):
    """Train each element as a tensor of its own, in a group that has plain numbers."""
    columns = np.broadcast_arrays(arrays.get("lr_scale", 1.0), *arrays["bounds"], start)[:3]
    groups = {
        str(k): {"lr_scale": float(scale), "bounds": (float(low), float(high))}
        for k, (scale, low, high) in enumerate(zip(*(column.flat for column in columns), strict=True))
    }
    opt = cls(**options, groups=groups)
    params = start.reshape(-1, 1).copy()
    for grad in grads:
        opt.step(list(params), list(grad.reshape(-1, 1)))
    return params.reshape(start.shape)


def adam_by_hand(start, grads, lr_scale=1.0, bounds=(None, None)):
    param = start.astype("f8")
    state = {}
    for count, grad in enumerate(grads, 1):
        free = reference.adam(
            param, grad.astype("f8"), state, count, lr=0.1 * lr_scale, betas=(0.9, 0.999), eps=1e-8
        )
        param = np.clip(free, *bounds)
    return param


@pytest.fixture
def data(rng):
    def draw(shape, dtype="float64", steps=3):
        return rng.normal(0, 0.3, shape).astype(dtype), rng.normal(size=(steps, *shape)).astype(dtype)

    return draw


def with_slow_emulation(test):
    """Compiling for the emulator takes seconds a kernel, so these run on it only as integration tests."""
    marks = {"cpu": (), "emulated": integration, "gpu": pytest.mark.gpu}
    params = [pytest.param(name, marks=mark) for name, mark in marks.items()]
    return pytest.mark.parametrize("device", params, indirect=True)(test)


@with_slow_emulation
@every_algorithm(takes_sums=False)
def test_each_element_matches_a_group_of_its_own(device, algorithm, data, rng):
    options = [*algorithm.cases.values()][-1]
    start, grads = data((5, 4), steps=7)
    arrays = arrays_for(start.shape, rng)
    if not algorithm.scales_elements:
        del arrays["lr_scale"]
    found = trained(algorithm.cls(**options, **on(device, arrays)), device, start, grads)
    np.testing.assert_allclose(found, one_by_one(algorithm.cls, options, arrays, start, grads), 1e-12, 1e-14)
    assert not np.allclose(
        found, one_by_one(algorithm.cls, options, arrays | {"bounds": (-9, 9)}, start, grads)
    )


@with_slow_emulation
@every_algorithm(takes_sums=True)
def test_a_rule_with_sums_clamps_each_element(device, algorithm, data, rng):
    options = [*algorithm.cases.values()][-1]
    start, grads = data((6, 4))
    bounds = arrays_for(start.shape, rng)["bounds"]
    found = trained(algorithm.cls(**options, **on(device, {"bounds": bounds})), device, start, grads)
    free = algorithm.cls(**options)
    for grad in grads:
        free.step(start, grad)
        start.clip(*bounds, out=start)
    np.testing.assert_allclose(found, start, 1e-11, 1e-13)


@every_case(scales_elements=False)
def test_the_other_rules_refuse_an_array_of_scales(algorithm, options):
    opt = algorithm.cls(**options, lr_scale=np.ones(3))
    params = {"theta": np.ones((2, 3))}
    with pytest.raises(TypeError, match=f"lr_scale for parameter 'theta' .* {algorithm.name.lower()}"):
        opt.step(params, {"theta": np.ones((2, 3))})
    assert not opt.state and (params["theta"] == 1).all()


@every_algorithm()
def test_a_number_scales_the_rate_of_any_rule(algorithm, data):
    options = [*algorithm.cases.values()][-1]
    start, grads = data((3, 4))
    scaled = algorithm.cls(**options, lr_scale=0.5)
    halved = algorithm.cls(**options | {"lr": options["lr"] / 2})
    cpu = devices.Cpu()
    np.testing.assert_equal(trained(scaled, cpu, start, grads), trained(halved, cpu, start, grads))


@pytest.mark.parametrize("cls", [optim.AdamW, optim.ADOPT])
@pytest.mark.parametrize(
    "options",
    [
        {"cautious_decay": True, "ema": 0.5},
        {"decoupled_weight_decay": False, "clip_value": 0.5, "maximize": True, "accumulate": 2},
    ],
)
def test_beside_other_options(cls, options, data, rng):
    options = {"lr": 0.1, "weight_decay": 0.5, "decoupled_weight_decay": True} | options
    start, grads = data((5, 4), steps=6)
    arrays = arrays_for(start.shape, rng)
    found = trained(cls(**options, **arrays), devices.Cpu(), start, grads)
    np.testing.assert_allclose(found, one_by_one(cls, options, arrays, start, grads), 1e-12, 1e-14)


def test_the_step_is_scaled_before_it_meets_the_weight(device):
    param = device.array([1e5, 1e5, 1])
    scale = device.array([1e4, 0, 1], "float64")
    optim.Adam(1e-3, lr_scale=scale).step(param, device.full(3, 1))
    np.testing.assert_allclose(device.get(param), [99_990, 1e5, 0.999], rtol=1e-7)


def test_a_small_decay_keeps_its_digits_when_it_is_scaled_up():
    param = np.ones(2, "f4")
    optim.AdamW(1e-6, weight_decay=0.01, lr_scale=np.array([1e6, 0])).step(param, np.zeros(2, "f4"))
    np.testing.assert_equal(param, np.array([0.99, 1], "f4"))


SHAPES = [(7,), (3000, 3), (2100, 4), (70, 127), (9, 1000), (2, 70_001), (40, 6, 5), (1, 9), (9, 1)]


@with_slow_emulation
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_way_to_broadcast(device, shape, order, data, rng):
    start, grads = data(shape, steps=2)
    forms = [(0,), (-1,), None, (len(shape) // 2,), (0, -1)]
    for turn in range(1 if device.is_gpu else len(forms)):
        arrays = arrays_for(shape, rng, *(forms * 2)[turn : turn + 3])
        found = trained(optim.Adam(0.1, **on(device, arrays)), device, np.array(start, order=order), grads)
        np.testing.assert_allclose(found, adam_by_hand(start, grads, **arrays), 1e-12, 1e-14)


@with_slow_emulation
@pytest.mark.parametrize("dtypes", ["? i1 u1", "u2 i2 i4", "i8 float16 bfloat16", ">f4 >i8 >f8", "u4 f4 u8"])
def test_arrays_of_any_real_dtype(device, dtypes, data, rng, monkeypatch):
    monkeypatch.setattr(option_arrays, "_MOST_BYTES_COPIED", 0)  # The loop reads each in its own dtype.
    dtypes = dtypes.replace(">", "" if device.is_gpu else ">").split()
    start, grads = data((300, 35))
    for shapes in itertools.permutations([(300, 1), (35,), (300, 35)]):
        scale, low, high = (rng.integers(0, 2, shape) for shape in shapes)
        given = [values.astype(dtype) for values, dtype in zip((scale, -low, high), dtypes, strict=True)]
        arrays = {"lr_scale": given[0], "bounds": (given[1], np.asfortranarray(given[2]))}
        found = trained(optim.Adam(0.1, **on(device, arrays)), device, start, grads)
        np.testing.assert_allclose(found, adam_by_hand(start, grads, scale, (-low, high)), 1e-12, 1e-14)


FORMATS = [
    ("float32", {}),
    ("float32", {"state_dtype": "8bit"}),
    ("float16", {}),
    ("bfloat16", {}),
    ("bfloat16", {"state_dtype": "bfloat16", "rounding": "stochastic"}),
]


@with_slow_emulation
@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
def test_each_format_has_the_bits_of_plain_numbers(device, dtype, options, data, rng):
    """Adam's state does not depend on the weights, and a power of two scales its rate exactly."""
    for shape in ((2100, 4), (30, 300)):
        start, grads = data(shape, dtype)
        scale = rng.choice([0, 0.5, 2], (shape[0], 1))
        high = rng.choice([0.1, 0.3], shape[1])
        arrays = on(device, {"lr_scale": scale, "bounds": (-0.2, high)})
        found = trained(optim.Adam(0.1, **options, **arrays), device, start, grads)
        for factor, end in itertools.product(np.unique(scale), np.unique(high)):
            plain = optim.Adam(0.1, **options, lr_scale=factor, bounds=(-0.2, end))
            chosen = (scale == factor) & (high == end)
            errors = np.abs(found.astype("f8") - trained(plain, device, start, grads).astype("f8"))[chosen]
            # Each GPU kernel fuses other multiplications and additions, which can flip a rounding.
            assert np.quantile(errors, 0.99) < 1e-7 if device.is_gpu else not errors.any()


def test_both_components_of_a_complex_weight(data, rng):
    start, grads = data((5, 4, 2))
    arrays = arrays_for((5, 4), rng)
    found = trained(
        optim.Adam(0.1, **arrays), devices.Cpu(), start.view("c16")[..., 0], grads.view("c16")[..., 0]
    )
    bounds = [end[..., None] for end in arrays["bounds"]]
    expected = adam_by_hand(start, grads, arrays["lr_scale"][..., None], bounds)
    np.testing.assert_allclose(found, expected.view("c16")[..., 0], 1e-12)


@with_slow_emulation
@pytest.mark.parametrize("shape", [(3000,), (3000, 1), (3000, 4), (100, 40), (50, 3, 2)], ids=str)
@pytest.mark.parametrize("share", [0.02, 0.9])
def test_only_some_rows(device, shape, share, data, rng, monkeypatch):
    monkeypatch.setattr(option_arrays, "_MOST_BYTES_COPIED", 0)
    start, grads = data(shape, steps=1)
    mask = np.append(True, rng.random(shape[0] - 1) < share)
    arrays = arrays_for(shape, rng)
    arrays["lr_scale"] = arrays["lr_scale"] > 1
    expected = start.copy()
    expected[mask] = adam_by_hand(start, grads, **arrays)[mask]
    given = [optim.Masked(device.put(grads[0]), device.put(mask))]
    if not device.is_gpu:
        given.append(optim.Rows(np.flatnonzero(mask), grads[0][mask]))
    for grad in given:
        optim.Adam(0.1, **on(device, arrays)).step(param := device.put(start), grad)
        np.testing.assert_allclose(device.get(param), expected, 1e-12, 1e-14)


def stepped(device, shape=(2, 3), **options):
    param = device.full(shape, 0, "float64")
    optim.SGD(1, **options).step({"theta": param}, {"theta": device.full(shape, -1, "float64")})
    return device.get(param)


@pytest.mark.parametrize(
    "scale", [[1, 2, 3], (1.0, 2, np.int8(3)), range(1, 4), [[1, 2, 3]], [np.arange(1, 4)]]
)
def test_any_sequence_serves_on_either_device(device, scale):
    np.testing.assert_equal(stepped(device, lr_scale=scale), [[1, 2, 3]] * 2)


def test_other_forms_of_array_and_of_bounds():
    cpu = devices.Cpu()
    bounds = pytest.importorskip("scipy.optimize").Bounds
    low, high = [2, -np.inf, 0], [3, 0.5, np.inf]
    for given in (
        (low, high),
        [low, high],
        np.array([low, high]),
        ([2, None, 0], np.array([3, 0.5, None])),
        (array.array("d", low), memoryview(array.array("f", high))),
        (np.broadcast_to(low, (2, 3)), np.array(high[::-1])[::-1]),
        bounds(low, high),
    ):
        np.testing.assert_equal(stepped(cpu, bounds=given), [[2, 0.5, 1]] * 2)
    np.testing.assert_equal(stepped(cpu, bounds=bounds(-1, 0.5)), np.full((2, 3), 0.5))
    assert stepped(cpu, (0, 3), lr_scale=np.ones((0, 1)), bounds=(low, high)).shape == (0, 3)


def test_each_step_reads_the_arrays_afresh(device):
    scale = device.array([1, 2], "float64")
    high = device.array([9, 9], "float64")
    opt = optim.SGD(1, lr_scale=scale, bounds=(None, high))
    param = device.full(2, 0, "float64")
    grad = device.full(2, -1, "float64")

    def step():
        opt.step(param, grad)
        return device.get(param).tolist()

    assert opt.lr_scale is scale and opt.bounds[1] is high and step() == [1, 2]
    scale[...] = [0, 3]
    high[...] = [9, 4]
    assert step() == [1, 4]
    opt.lr_scale = 2
    assert step() == [3, 4]
    opt.bounds = None
    assert step() == [5, 6]
    opt.lr_scale = lambda steps: [steps, 0] if steps % 2 else 1
    assert [step(), step(), step()] == [[6, 7], [11, 7], [12, 8]]


def test_a_call_that_only_accumulates_does_not_use_the_last_steps_array():
    scales = [np.array([1, 2]), np.array([1, 2, 3])]
    opt = optim.SGD(1, accumulate=2, lr_scale=scales.__getitem__)
    for size in (2, 3):
        param = np.zeros(size)
        for _ in range(2):
            opt.step({str(size): param}, {str(size): -np.ones(size)})
        np.testing.assert_equal(param, scales[size - 2])


def test_groups_parts_and_ties_have_their_own_arrays():
    params = {path: np.zeros(2) for path in ("a", "b", "c", "d")}
    params["d_tied"] = params["d"]
    grads = dict.fromkeys(params, -np.ones(2))
    first = optim.SGD(1, groups={"b": {"lr_scale": 5}, "c": {"lr_scale": np.array([3, 4])}})
    second = optim.SGD(10, groups={"d": {"bounds": (0, [5, 99])}, "d_tied": {"bounds": (0, [5, 99])}})
    optim.Partition({"*": first, "d*": second}, lr_scale=np.array([1, 2])).step(params, grads)
    assert [params[path].tolist() for path in "abcd"] == [[1, 2], [5, 5], [3, 4], [5, 20]]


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


def test_raw_bytes_get_arrays_in_their_own_precision():
    for dtype in ("float32", "float64"):
        param, grad = np.zeros(3, dtype), -np.ones(3, dtype)
        kernels.sgd(param.view("u1"), grad.view("u1"), lr=1, dtype=dtype, bounds=(None, np.full(3, 0.1)))
        np.testing.assert_equal(param, np.full(3, 0.1, dtype))


def test_a_tied_weight_may_have_views_of_one_array():
    ends = np.array([[0, 0], [0.5, 2]])
    param, grad = np.zeros(2), -np.ones(2)
    opt = optim.SGD(1, groups={"a": {"bounds": ends}, "b": {"bounds": ends}})
    opt.step(dict.fromkeys("ab", param), dict.fromkeys("ab", grad))
    assert param.tolist() == [0.5, 1]


OF_OTHER_SYSTEMS = [(system, name) for system in SYSTEMS.keys() - {"torch"} for name in SYSTEMS[system]]


@integration
@pytest.mark.parametrize(("system", "name"), sorted(OF_OTHER_SYSTEMS))
def test_the_rules_of_other_systems(system, name, data, rng):
    def make(**options):
        opt = optim.compat.like(system, name)
        for option, value in options.items():
            setattr(opt, option, value)
        return opt

    start, grads = data((5, 4))
    arrays = arrays_for(start.shape, rng)
    found = trained(make(**arrays), devices.Cpu(), start, grads)
    np.testing.assert_allclose(found, one_by_one(make, {}, arrays, start, grads), 1e-12, 1e-14)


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


@pytest.mark.parametrize(
    "shapes", [((2000, 1), (500,), (500,)), ((2000, 500),) * 3], ids=["broadcast", "whole"]
)
def test_a_step_takes_no_memory_in_proportion_to_the_parameter(shapes):
    scale, low, high = (np.arange(np.prod(shape), dtype="i4").reshape(shape) for shape in shapes)
    opt = optim.SGD(1, lr_scale=scale, bounds=(low, high))
    opt.step(param := np.ones((2000, 500), "f4"), grad := param.copy())
    tracemalloc.start()
    try:
        opt.step(param, grad)
        assert tracemalloc.get_traced_memory()[1] < param.size / 4
    finally:
        tracemalloc.stop()


def test_a_kernel_function(device, data, rng):
    start, grads = data((50, 4))
    arrays = arrays_for(start.shape, rng)
    params = [device.put(start), device.put(start)]
    moments = [[device.put(np.zeros_like(start)) for _ in params] for _ in range(2)]
    for step, grad in enumerate(grads, 1):
        given = [device.put(grad)] * 2
        kernels.adam(params, given, *moments, step=step, lr=[0.1, 0.05], **on(device, arrays))
    for param, factor in zip(params, (1, 0.5), strict=True):
        expected = adam_by_hand(start, grads, factor * arrays["lr_scale"], arrays["bounds"])
        np.testing.assert_allclose(device.get(param), expected, 1e-12, 1e-14)


def test_a_kernel_function_keeps_nothing_from_its_last_call():
    param, grad = np.zeros(2), -np.ones(2)
    scale = np.array([1.0, 2])
    kernels.sgd(param, grad, lr=1, lr_scale=scale, bounds=(None, [9, 1.5]))
    alive = weakref.ref(scale)
    del scale
    assert alive() is None and param.tolist() == [1, 1.5]
    kernels.sgd(param, grad, lr=1, lr_scale=3, bounds=(0, 9))
    kernels.sgd(param, grad, lr=1)
    assert param.tolist() == [5, 5.5]


def test_a_residual_that_a_wide_weight_does_not_need():
    params = [np.zeros(2, "f4"), np.zeros(2, "bfloat16")]
    residuals = [np.zeros(2, "i2"), np.zeros(2, "i2")]
    options = {"rounding": "compensated", "residual": residuals, "lr_scale": np.array([1, 2])}
    for _ in range(2):
        kernels.sgd(params, [-np.ones_like(param) for param in params], lr=1, **options)
    assert [param.tolist() for param in params] == [[2, 4], [2, 4]]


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


def test_a_users_rule_names_its_rates():
    class Coefficients(NamedTuple):
        length: float

    def declared(**keywords):
        @kernels.algorithm(
            lambda o, progress: Coefficients(2 * o.lr),
            lambda p, g, state, c: (p - c.length * g, state),
            **keywords,
        )
        def descend(param, grad, *, step=None, lr=1.0): ...

        return descend

    declared(rates="length")(param := np.zeros(2), -np.ones(2), lr_scale=[1, 3])
    assert param.tolist() == [2, 6]
    with pytest.raises(TypeError, match="lr_scale .* descend"):
        declared()(param, np.ones(2), lr_scale=[1, 3])
    with pytest.raises(TypeError, match="descend .* 'rate'"):
        declared(rates=["rate"])(param, np.ones(2))
