"""Narrow state never makes a step much longer than float32 state would."""

import numpy as np
import pytest

from fusestep import kernels, optim
from support.algorithms import every_algorithm, every_case

SHAPE = (64, 64)
OUTLIERS = np.arange(64 * 64).reshape(SHAPE) % 256 == 0  # one in each block


def gradients(kind, rng, steps=400):
    left, right, noise = rng.normal(size=(64, 4)), rng.normal(size=(4, 64)), rng.normal(size=(37, *SHAPE))
    for step in range(steps):
        if kind == "steady":
            yield 1 + 0.1 * noise[rng.integers(37)]
        elif kind == "low rank":
            yield left * rng.normal(1, 0.1, 4) @ right
        else:
            yield np.where(OUTLIERS, 1e6, (-1) ** step)


@pytest.mark.integration
@every_case(needs_whole_matrices=False)
def test_no_step_is_much_longer(algorithm, options):
    # Only the options that choose slots are kept, since the others' test values hide rounding.
    options = {name: options[name] for name in options.keys() & {"momentum", "centered", "amsgrad"}}
    options |= {"d0": 1e-3, "growth_rate": 1.01} if algorithm.name == "Prodigy" else {}
    for kind in ("steady", "low rank", "outliers"):
        longest = {}
        for state_dtype in ("float32", "bfloat16", *([] if options.get("centered") else ["8bit"])):
            opt, param, lengths = algorithm.cls(**options, state_dtype=state_dtype), np.ones(SHAPE, "f4"), []
            for grad in gradients(kind, np.random.default_rng(0)):
                before = param.copy()
                opt.step(param, grad.astype("f4"))
                lengths.append(np.abs(param - before)[~OUTLIERS].max())
            longest[state_dtype] = max(lengths)
        assert max(longest.values()) <= 2 * longest["float32"], (kind, longest)


@every_algorithm(needs_fine_state=True)
def test_those_that_would_take_long_steps_keep_bfloat16(device, algorithm):
    param = device.full(SHAPE, 1)
    (opt := algorithm.cls(state_dtype="8bit")).step(param, device.full(SHAPE, 1))
    state = kernels.new_state(algorithm.kernel, param, dtype="8bit")
    narrow = state.keys() - algorithm.exact_slots
    for slots in (state, opt.state["0"]):
        assert {device.get(slots[name]).dtype.name for name in narrow} == {"bfloat16"}
    for name in narrow:
        is_square = algorithm.name == "Adadelta" or name == "exp_avg_sq"
        state[name] = kernels.new_state(
            kernels.adagrad if is_square else kernels.lion, param, "8bit"
        ).popitem()[1]
    with pytest.raises(TypeError, match="far too long"):
        algorithm.kernel(param, device.full(SHAPE, 1), **state, step=1)


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "8bit"])
@pytest.mark.parametrize("cls", [optim.Adam, optim.RMSprop])
def test_a_square_that_underflows_only_in_the_state(device, cls, state_dtype):
    param, opt = device.full(SHAPE, 1, "f8"), cls(0.01, eps=0, state_dtype=state_dtype)
    for grad in (1e-25, 1e-25, 1e-25, 0):
        opt.step(param, device.full(SHAPE, grad, "f8"))
    assert np.abs(device.read(param) - 1).max() < 0.04


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [("f8", None), ("f4", None), ("f4", "bfloat16"), ("f4", "8bit")]
)
def test_prodigys_step_size_rests_without_gradients(dtype, state_dtype):
    param, opt = np.ones(SHAPE, dtype), optim.Prodigy(betas=(0.9, 0.9), state_dtype=state_dtype)
    for _ in range(12):
        opt.step(param, np.ones_like(param))
    before = opt.d
    for _ in range(15_000 if dtype == "f8" else 4000):  # That takes the sums below the range of the dtype.
        opt.step(param, np.zeros_like(param))
    assert before <= opt.d < 1.1 * before


def test_a_block_keeps_its_greatest_value_where_decay_almost_cancels_the_gradient(device, rng):
    """A GPU computes the state twice, and the cancellation shows any difference between the two."""
    param = rng.standard_normal(256 * 400).astype("f4")
    grad = (-0.1 * param * (1 + 1e-5 * rng.standard_normal(param.size))).astype("f4")
    exact = (grad + np.float64(np.float32(0.1)) * param.astype("f8")).reshape(-1, 256)
    for given in (param, np.repeat(param, 2)[::2]):
        (opt := optim.Adam(weight_decay=0.1, state_dtype="8bit")).step(device.put(given), device.put(grad))
        tops = (np.arange(400), np.abs(exact).argmax(1))
        for slot, expected in (("exp_avg", 0.1 * exact), ("exp_avg_sq", 1e-3 * exact**2)):
            found = np.asarray(opt.state["0"][slot]).reshape(-1, 256)
            np.testing.assert_allclose(found[tops], expected[tops], rtol=0.5)
