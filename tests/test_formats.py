"""The 16-bit conversions and the three roundings, seen through SGD."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

from fusestep import kernels, optim
from support.algorithms import every_case
from support.processes import python
from support.runs import arrays, shapes_for

halves = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def around_every_tie(dtype, wide="float32"):
    with np.errstate(all="ignore"):
        values = every_value(dtype)[: 2**15].astype("f8")
        values = values[np.isfinite(values)]
        ties = ((values + np.append(values[1:], 2 * values[-1] - values[-2])) / 2).astype(wide)
    near = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), values.astype(wide)])
    return np.concatenate([near, -near, np.array([np.inf, -np.inf, np.nan, 3e38, 1e-45], wide)])


def stored(device, values, dtype, **options):
    """`values` as a kernel rounds them."""
    param = device.full(values.shape, 0, dtype)
    kernels.sgd(param, device.put(values), lr=1, maximize=True, **{"rounding": "nearest"} | options)
    return device.get(param)


def assert_same_values(actual, expected):
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(actual.astype("f8"), expected.astype("f8"))


def check_conversions(device, dtype):
    with np.errstate(all="ignore"):
        assert_same_values(stored(device, every_value(dtype), "float32"), every_value(dtype))
        values = around_every_tie(dtype)
        assert_same_values(stored(device, values, dtype), values.astype(dtype))


@halves
def test_conversions_match_numpy(device, dtype):
    check_conversions(device, dtype)


@pytest.mark.integration
def test_a_cpu_without_float16_instructions_gives_the_same_bits():
    code = """
        import ml_dtypes, test_formats, support.devices
        test_formats.check_conversions(support.devices.Cpu(), "float16")
        rng = np.random.default_rng(0)
        for rounding in ("nearest", "stochastic", "compensated"):
            param, opt = rng.normal(size=99).astype("f2"), optim.AdamW(0.01, rounding=rounding, clip_norm=1)
            for _ in range(5):
                result = opt.step(param, rng.normal(size=99).astype("f2"))
            print(param.tobytes().hex(), opt.state["0"]["exp_avg_sq"].tobytes().hex(), result.grad_norm)
    """
    assert python(code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == python(code)


@halves
@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "compensated"])
def test_a_zero_update_changes_no_value(device, dtype, rounding):
    param = device.put(every_value(dtype))
    optim.SGD(1, rounding=rounding).step(param, device.full(2**16, 0, dtype))
    assert_same_values(device.get(param), every_value(dtype))


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_bfloat16_special_bits(device, rounding):
    values = np.array([0x7FFFFFFF, 0x7F800001, 0xFFFFFFFF, 0x7F800000, 0x3F808000, 0x3F818000], "u4").view(
        "f4"
    )
    result = stored(device, values, "bfloat16", rounding=rounding, step=1)
    assert_same_values(result[:4], np.array([np.nan, np.nan, np.nan, np.inf]))
    if rounding == "nearest":
        assert result[4:].view("u2").tolist() == [0x3F80, 0x3F82]


def test_float64_is_rounded_once_into_16_bit_state(device):
    values = around_every_tie("float16", "float64")
    state = device.full(values.shape, 0, "float16")
    kernels.sgd(device.full(values.shape, 0, "f8"), device.put(values), state, momentum=0.5)
    with np.errstate(all="ignore"):
        in_range = np.where(np.isfinite(values), values.clip(-65504, 65504), values)
        assert_same_values(device.get(state), in_range.astype("float16"))


@halves
@pytest.mark.parametrize("value", [1.0003, -0.99993, 3.1e-5, -7e-8, 1234.56])
def test_stochastic_rounding_picks_a_neighbour_without_bias(device, dtype, value):
    result = stored(device, np.full(40_000, value, "f4"), dtype, rounding="stochastic", step=1).astype("f8")
    low, high = np.unique(result)
    assert np.nextafter(np.array(low, dtype), np.array(np.inf, dtype)) == high
    assert abs(result.mean() - np.float32(value)) < 0.01 * (high - low)  # Four standard errors.


def test_noise_differs_by_seed_step_tensor_and_slot(device):
    def coins(seed, step):
        buffers = [[device.full(9000, 0, "bfloat16") for _ in range(2)] for _ in range(2)]
        grads = [device.full(9000, 1 + 2**-8)] * 2  # Half way between two values.
        kernels.sgd(
            buffers[0], grads, buffers[1], lr=1, momentum=0.5, rounding="stochastic", seed=seed, step=step
        )
        return [np.abs(device.read(array)) for pair in buffers for array in pair]

    np.testing.assert_array_equal(coins(0, 1), coins(0, 1))
    sequences = coins(0, 1) + coins(1, 1) + coins(0, 2)
    sequences.append(np.roll(sequences[0], 1))
    assert np.abs(np.corrcoef(sequences) - np.eye(len(sequences))).max() < 0.05


@halves
def test_small_updates_add_up(device, dtype):
    def mean_after_100_steps(**options):
        param = device.full(2000, 1, dtype)
        step = optim.SGD(1e-4 if dtype == "float16" else 1e-3, **options).bind(
            param, device.full(2000, 1, dtype)
        )
        for _ in range(100):
            step()
        return device.read(param).mean()

    target, unit = 0.99 if dtype == "float16" else 0.9, float(ml_dtypes.finfo(dtype).eps) / 2
    assert mean_after_100_steps(rounding="nearest") == 1
    assert mean_after_100_steps(rounding="stochastic") == pytest.approx(target, abs=unit / 2)
    assert mean_after_100_steps() == np.array(target, dtype)


@halves
def test_tiny_updates_survive_and_a_users_write_is_respected(device, dtype):
    param, grad, opt = device.full(3, 1, dtype), device.array([3e-6, 3.1e-6, 2.9e-6]), optim.SGD(1)
    for _ in range(10_000):
        opt.step(param, grad)
    assert device.read(param) == pytest.approx([0.97, 0.969, 0.971], abs=0.002)
    for value in (0, 1, -0.5, np.inf):
        opt.state["0"]["residual"][...] = np.array([32767, -32767, 5], "i2")
        param[...] = value
        opt.step(param, device.full(3, 0))
        assert (device.read(param) == value).all()


def test_compensated_bfloat16_loses_nothing(device, rng):
    start = rng.normal(size=500).astype("bfloat16")
    narrow, wide, residual = device.put(start), device.put(start.astype("f4")), device.full(500, 0, "i2")
    for _ in range(20):
        grad = device.put(rng.normal(size=500).astype("f4"))
        kernels.sgd(narrow, grad, lr=2**-10, rounding="compensated", residual=residual)
        kernels.sgd(wide, grad, lr=2**-10)
    joined = (device.get(narrow).view("i2").astype("i4") << 16) + device.get(residual)
    np.testing.assert_array_equal(joined.view("f4"), device.get(wide))


def test_float16_adam_with_the_defaults(device):
    param = device.full(5, 1, "f2")
    optim.Adam().step(param, device.full(5, 0, "f2"))
    assert (device.get(param) == 1).all()
    opt = optim.Adam()
    for _ in range(100):
        opt.step(param, device.full(5, 1e-3, "f2"))
    assert device.read(param) == pytest.approx(0.9, abs=1e-3)
    assert {slot: str(array.dtype) for slot, array in opt.state["0"].items()} == {
        "exp_avg": "float32",
        "exp_avg_sq": "float32",
        "residual": "int16",
    }


def test_bfloat16_state_decays(device):
    opt, param = optim.Adam(state_dtype="bfloat16"), device.full(512, 1)
    opt.step(param, device.full(512, 1))
    first = device.read(opt.state["0"]["exp_avg_sq"]).mean()
    step = opt.bind(param, device.full(512, 0))
    for _ in range(1000):
        step()
    assert device.read(opt.state["0"]["exp_avg_sq"]).mean() / first == pytest.approx(0.368, abs=0.01)


@every_case(plain=False)
def test_a_16_bit_weight_is_seen_with_its_residual(device, algorithm, options):
    shapes, found = shapes_for(algorithm), []
    for dtype in ("bfloat16", "float32"):
        opt = algorithm.cls(**options)
        params = [device.put(p.astype(dtype)) for p in arrays(shapes, 99, "bfloat16")]
        for step in range(4):
            opt.step(params, [*map(device.put, arrays(shapes, step, "bfloat16", 0.5))])
        found.append({slot: device.get(own) for slot, own in opt.state["0"].items() if slot != "residual"})
        with opt.averaged(params) if algorithm.averages else contextlib.nullcontext():
            found[-1]["weight"] = device.get(params[0]).astype("bfloat16").astype("f4")
    for slot, array in found[0].items():
        np.testing.assert_allclose(array, found[1][slot], rtol=1e-5, atol=1e-6, err_msg=slot)
