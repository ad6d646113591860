"""8-bit state. Each step is compared with a float32 step from the same, decoded, state."""

import copy
import json
import struct

import numpy as np
import pytest
import safetensors

from fusestep import kernels, optim
from support import adabelief
from support.algorithms import every_algorithm
from support.copies import COPIES

SHAPE = (67, 131)  # The last block is short, and rows end within blocks.
# A plain algorithm runs with its defaults, apart from these, which turn on a slot.
WITH_SLOTS = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.9}, "Adam": {"amsgrad": True}}


def normal(seed, shape=SHAPE, dtype="float32"):
    """Over several orders of magnitude, as gradients are."""
    rng = np.random.default_rng(seed)
    return (rng.normal(size=shape) * 10 ** rng.uniform(-2, 0, shape)).astype(dtype)


def is_coded(array):
    return array.nbytes < 1.02 * array.size


def decoded_copy(opt):
    twin, saved = optim.from_config(opt.get_config(), state_dtype=None), opt.state_dict()
    state = {path: {k: np.array(v) for k, v in slots.items()} for path, slots in saved["state"].items()}
    twin.load_state_dict(saved | {"state": state})
    return twin


def assert_rounds(found, exact):
    """To a neighbour with three bits of mantissa, unless it is 2^15 times below its block's greatest."""
    found, exact = np.ravel(found), np.ravel(exact)
    greatest = np.repeat(np.maximum.reduceat(abs(exact), range(0, exact.size, 256)), 256)[: exact.size]
    assert np.all(abs(found - exact) <= np.maximum(abs(exact) * 0.1251, greatest * 2.0**-15))
    assert not np.any(found.view("u4") & 0xFFFFF)


def assert_steps_as_float32_does(device, opt, param, put_grad=None, steps=3):
    for step in range(steps):
        twin, expected, grad = decoded_copy(opt), device.get(param), normal(step + 1, param.shape)
        twin.step(expected, grad)
        opt.step(param, (put_grad or device.put)(grad))
        np.testing.assert_allclose(device.get(param), expected, rtol=2e-5, atol=2e-6)
        for name, array in opt.state["0"].items():
            if is_coded(array):
                assert_rounds(np.asarray(array), twin.state["0"][name])
            else:
                np.testing.assert_allclose(device.get(array), twin.state["0"][name], rtol=2e-5, atol=2e-6)


@every_algorithm(needs_fine_state=False)  # test_narrow_state.py has the others.
def test_every_algorithm(device, algorithm):
    options = WITH_SLOTS.get(algorithm.name, {}) if algorithm.plain else next(iter(algorithm.cases.values()))
    opt = algorithm.cls(**options, state_dtype="8bit")
    assert_steps_as_float32_does(device, opt, device.put(normal(0)))
    assert {slot for slot, own in opt.state["0"].items() if not is_coded(own)} == set(algorithm.exact_slots)


def test_with_the_other_features(device):
    features = {"ema": 0.5, "bounds": (-1, 1), "clip_norm": 1, "clip_value": 0.01, "weight_decay": 0.1}
    assert_steps_as_float32_does(
        device, optim.Adam(0.1, state_dtype="8bit", **features), device.put(normal(0))
    )


def with_gaps(array):
    spread = np.zeros((*array.shape[:-1], 2 * array.shape[-1]), array.dtype)[::-1, ..., ::2]
    spread[...] = array
    return spread


def misaligned(array):
    return np.insert(array, 0, 0)[1:].reshape(array.shape)


LAYOUTS = {"C": np.asarray, "F": np.asfortranarray, "gaps": with_gaps, "misaligned": misaligned}


@pytest.mark.parametrize("shape", [SHAPE, (2100, 3), (5, 9, 100), (3, 9001)], ids=str)
@pytest.mark.parametrize(
    ("of_param", "of_grad"), [("C", "F"), ("F", "F"), ("gaps", "C"), ("C", "misaligned")]
)
def test_the_layout_changes_no_bit(device, shape, of_param, of_grad):
    def run(of_param, of_grad):
        opt, param = optim.AdamW(0.1, state_dtype="8bit"), device.put(of_param(normal(0, shape)))
        for step in range(3):
            opt.step(param, device.put(of_grad(normal(step + 1, shape))))
        return [device.get(param).tobytes(), *(own.tobytes() for own in opt.state["0"].values())]

    assert run(LAYOUTS[of_param], LAYOUTS[of_grad]) == run(np.asarray, np.asarray)


@pytest.mark.parametrize(
    ("dtype", "rounding"),
    [
        ("float64", "nearest"),
        ("float16", "compensated"),
        ("bfloat16", "compensated"),
        ("bfloat16", "stochastic"),
    ],
)
def test_weights_of_any_dtype_learn(device, dtype, rounding):
    param, opt = device.full(4096, 1, dtype), optim.Adam(1e-3, state_dtype="8bit", rounding=rounding)
    for _ in range(100):
        opt.step(param, device.full(4096, 0.3, dtype))
    assert device.read(param).mean() == pytest.approx(0.9, abs=0.005)


def train(device, grad, steps, **options):
    param, grad = device.full(grad.shape, 0), device.put(grad.astype("f4"))
    opt = optim.Adam(state_dtype="8bit", **options)
    for _ in range(steps):
        opt.step(param, grad)
    return device.get(param), opt


def test_a_weight_without_a_gradient_never_drifts(device):
    param, _ = train(device, np.arange(1, 4097) % 2, 500)
    assert not param[1::2].any() and param[::2].mean() == pytest.approx(-0.5, rel=0.05)


def test_the_neighbours_of_an_outlier_take_ordinary_steps(device):
    param, _ = train(device, np.where(np.arange(4096) % 64, 1e-3, 1), 100)
    assert np.all((param > -0.2) & (param < -0.05)) and param.mean() == pytest.approx(-0.1, rel=0.03)


def test_beyond_a_blocks_range_a_step_is_short_and_never_long(device):
    ratios = np.logspace(-12, 0, 256)
    param, _ = train(device, np.tile(ratios, 16), 50, eps=0)
    assert np.all((param > -0.1) & (param <= 0)) and np.all(param[np.tile(ratios > 1e-3, 16)] < -0.025)


def test_a_second_moment_decays_without_bias(device):
    _, opt = train(device, np.ones(16384), 1)
    opt.state["0"]["exp_avg_sq"][...] = 1
    param, zeros = device.full(16384, 0), device.full(16384, 0)
    for _ in range(300):
        opt.step(param, zeros)
    assert np.mean(opt.state["0"]["exp_avg_sq"]) == pytest.approx(0.999**300, rel=0.01)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_an_extreme_gradient_is_neither_hidden_nor_spread(device, value):
    grad = np.ones(4096)
    grad[300] = value
    param, opt = train(device, grad, 3)
    assert np.isfinite(param[300]) == np.isfinite(opt.state["0"]["exp_avg_sq"][300]) == np.isfinite(value)
    assert np.all(abs(np.delete(param, 300)) < 0.004) and np.all(np.delete(param, range(256, 512)) < -0.002)


def test_which_tensors_get_it(device):
    arrays = {"w": normal(0, 4096), "small": normal(0, 4095), "head": normal(0), "z": normal(0, 4096, "c8")}
    params, grads = ({path: device.put(own) for path, own in arrays.items()} for _ in range(2))
    opt = optim.Adam(state_dtype="8-Bit", groups={"head": {"state_dtype": "float32"}})
    opt.step(params, grads)
    assert {path: slots["exp_avg"].nbytes for path, slots in opt.state.items()} == {
        path: 4096 + 4 * 16 if path == "w" else own.nbytes for path, own in arrays.items()
    }


def test_a_skipped_step_leaves_it_alone(device):
    _, opt = train(device, normal(1), 2, skip_nonfinite=True)
    before = opt.state_dict()["state"]
    assert not opt.step(device.full(SHAPE, 0), device.full(SHAPE, np.nan)).applied
    assert opt.state_dict()["state"] == before


def test_it_is_read_as_a_copy_and_written_by_assignment(device):
    _, opt = train(device, normal(1), 1)
    first, second = opt.state["0"].values()
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(first)[0] = 1
    first[...] = (values := normal(2))
    assert_rounds(np.asarray(first), values)
    halved = first / 2
    opt.state["0"]["exp_avg"] *= 0.5
    assert opt.state["0"]["exp_avg"] is first and np.all(first == halved) and len(first) == len(values)
    with pytest.raises(ValueError, match="cannot be negative"):
        second[0] = -1
    assert_steps_as_float32_does(device, opt, device.put(normal(0)), steps=1)


@pytest.mark.parametrize("way", COPIES)
def test_a_run_resumes_to_the_same_bits_on_any_threads(device, way, tmp_path, set_threads):
    shape = SHAPE if device.is_gpu else (700, 601)

    def run(is_broken):
        opt, param = optim.AdamW(0.1, state_dtype="8bit", accumulate=2), device.put(normal(0, shape))
        for call in range(6):
            set_threads(1 + call % 5 * is_broken)
            opt = COPIES[way](opt, tmp_path) if is_broken else opt
            opt.step(param, device.put(normal(call + 1, shape)))
        assert is_coded(opt.state["0"]["exp_avg"])
        return [device.get(param).tobytes(), opt.state_dict()["state"]]

    assert run(True) == run(False)


def test_the_file_is_as_the_docs_say(tmp_path):
    opt = optim.Adam(state_dtype="8bit")
    opt.step(normal(0), normal(1) * (np.arange(67) > 5)[:, None].astype("f4"))
    opt.save(tmp_path / "opt.safetensors")
    with safetensors.safe_open(tmp_path / "opt.safetensors", "np") as file:
        assert json.loads(file.metadata()["requires"]) == ["8bit"]
        for name, (kind, shape) in json.loads(file.metadata()["8bit"]).items():
            packed, values = file.get_tensor(name).tobytes(), []
            for start in range(0, len(packed), 260):
                (offset,) = struct.unpack_from("<i", packed, start)
                for code in packed[start + 4 : start + 260]:
                    sign, size = divmod(code, 128) if kind == "8bit" else (0, code)
                    value = struct.unpack("<f", struct.pack("<I", size + offset << 20))[0]
                    values.append(0 if kind == "8bit" and not size else (-1) ** sign * value)
            np.testing.assert_array_equal(np.reshape(values, shape), opt.state["0"][name.split("/")[-1]])


def test_a_kernel_function_with_new_state(device):
    expected, opt = train(device, normal(1), 3)
    param = device.full(SHAPE, 0)
    state = kernels.new_state(kernels.adam, param, dtype="8bit")
    for step in (1, 2, 3):
        kernels.adam(param, device.put(normal(1)), **state, step=step)
    np.testing.assert_array_equal(device.get(param), expected)
    assert state == dict(opt.state["0"])
    with pytest.raises(TypeError, match="made for another slot"):
        kernels.adam(param, device.put(normal(1)), state["exp_avg_sq"], state["exp_avg"], step=4)


def test_new_state_in_other_dtypes_and_with_optional_slots(device):
    params = [device.full(3, 2, "bfloat16"), device.full((2, 2), 3, "bfloat16")]
    options = {"ema_decay": 0.5, "rounding": "compensated"}
    state = kernels.new_state(kernels.adam, params, dtype="param", amsgrad=True, **options)
    assert {name: device.get(own[1]).dtype.name for name, own in state.items()} == {
        **dict.fromkeys(("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), "bfloat16"),
        "ema": "float32",
        "residual": "int16",
    }
    kernels.adam(params, [device.full(p.shape, 1) for p in params], **state, **options, step=1, lr=1)
    np.testing.assert_allclose(device.read(state["ema"][0]), [1.5] * 3, rtol=1e-6)
    with pytest.raises(TypeError, match="no option 'amsgard'"):
        kernels.new_state(kernels.adam, params, amsgard=True)


def test_what_cannot_learn_with_it_is_refused_with_nothing_written():
    param = np.ones(SHAPE, "f4")
    for make, grad, cause in (
        (lambda **own: optim.RMSprop(centered=True, **own), normal(1), "cannot learn with 8-bit state"),
        (adabelief.AdaBelief, normal(1), r"Slot\(squared=True\)"),
    ):
        with pytest.raises((TypeError, ValueError), match=cause):
            make(state_dtype="8bit").step(param, grad)
    with pytest.raises((TypeError, ValueError), match="step"):
        kernels.lion(param, normal(1), **kernels.new_state(kernels.lion, param, "8bit"))
    assert np.all(param == 1)


def test_a_torch_optimizer_has_the_same_bits_and_resumes(tmp_path):
    torch = pytest.importorskip("torch")
    from fusestep.optim.torch import AdamW

    def run(is_broken):
        param = torch.nn.Parameter(torch.from_numpy(normal(0)).bfloat16())
        opt = AdamW([param], state_dtype="8bit")
        for step in range(4):
            param.grad = torch.from_numpy(normal(step + 1)).bfloat16()
            opt.step()
            if is_broken:
                torch.save(opt.state_dict(), tmp_path / "opt.pt")
                (opt := AdamW([param], state_dtype="8bit")).load_state_dict(torch.load(tmp_path / "opt.pt"))
        return param, opt.state[param]

    param, state = run(False)
    torch.testing.assert_close(run(True), (param, state), rtol=0, atol=0)
    expected, opt = {"0/0": normal(0, dtype="bfloat16")}, optim.AdamW(state_dtype="8bit")
    for step in range(4):
        opt.step(expected, {"0/0": normal(step + 1, dtype="bfloat16")})
    assert state["exp_avg_sq"].codes.numpy().tobytes() == opt.state["0/0"]["exp_avg_sq"].tobytes()
    np.testing.assert_array_equal(param.detach().float(), expected["0/0"].astype("f4"))


def test_8_bit_state_that_an_edit_has_widened_is_quantized_again(device):
    (opt := optim.Adam(state_dtype="8bit")).step(device.full(8000, 1), device.full(8000, 1))
    values = {name: np.asarray(array)[:5000].copy() for name, array in opt.state["0"].items()}
    other = copy.deepcopy(opt)
    opt.state["0"] = {name: device.put(array) for name, array in values.items()}
    other.state["0"] = kernels.new_state(kernels.adam, device.full(5000, 1), dtype="8bit")
    for name, array in values.items():
        other.state["0"][name][...] = array
    for each in (opt, other):
        each.step(device.full(5000, 1), device.full(5000, 1))
    for name in values:
        assert opt.state["0"][name].tobytes() == other.state["0"][name].tobytes()


INDICES = [
    3,
    -1,
    (2, 299),
    (np.int64(1), slice(None, None, -7)),
    slice(2, 5),
    (..., 0),
    slice(3, 3),
    [4, 0],
    ...,
]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_part_of_8_bit_state_is_read_and_written_as_in_an_array(device, rng, index):
    moment = kernels.new_state(kernels.adam, device.full((15, 300), 1), dtype="8bit")["exp_avg"]
    moment[...] = expected = rng.integers(1, 16, (15, 300)).astype("f4")
    np.testing.assert_array_equal(moment[index], expected[index], strict=True)
    moment[index] = expected[index] = -2
    np.testing.assert_array_equal(moment, expected)
