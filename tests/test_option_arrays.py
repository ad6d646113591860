"""`lr_scale` and `bounds` as arrays: each element gets what it would in a group of its own."""

import array
import itertools
import tracemalloc
import weakref
from typing import NamedTuple

import numpy as np
import pytest

from fusestep import kernels, optim
from fusestep.kernels.dispatch import option_arrays
from fusestep.optim.compat.systems import SYSTEMS
from support import devices, reference
from support.algorithms import every_algorithm
from support.option_arrays import on, stepped

integration = pytest.mark.integration


def arrays_for(shape, rng, scale=(0,), low=(-1,), high=None):
    """Return options whose arrays keep these axes of the parameter, or all of them."""

    def drawn(axes):
        kept = range(len(shape)) if axes is None else [axis % len(shape) for axis in axes]
        sizes = [size if axis in kept else 1 for axis, size in enumerate(shape)]
        return rng.integers(0, 9, sizes[min(kept) :]) / 8

    return {"lr_scale": 2 * drawn(scale), "bounds": (-drawn(low) / 2, drawn(high) / 2)}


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
