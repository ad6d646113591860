"""Chosen rows with 8-bit state. Each step is compared with a dense step from the same state."""

import copy

import numpy as np
import pytest

from fusestep import optim
from support import devices
from support.algorithms import every_algorithm

BLOCK, BLOCK_BYTES = 256, 260
SHAPE = (701, 6)  # The last block is short, and some rows lie in two blocks.


def normal(seed, shape=SHAPE, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def as_rows(device, grad, mask):
    rows = np.flatnonzero(mask)[::-1]
    return optim.Rows(rows, grad[rows])


def as_masked(device, grad, mask):
    return optim.Masked(device.put(grad), device.put(mask))


def is_coded(array):
    return array.nbytes < 1.02 * array.size


def some_mask(seed, rows, share):
    """Choose the last row, and none in the second quarter, so that some blocks have no chosen row."""
    mask = np.random.default_rng(seed).random(rows) < share
    mask[rows // 4 : rows // 2] = False
    mask[-1] = True
    return mask


def assert_in_range(found, expected):
    """They are equal, except where a value is 2^15 times below the greatest."""
    np.testing.assert_allclose(found, expected, rtol=0, atol=abs(expected).max(initial=0) * 2.0**-15)


def assert_steps_only_chosen_rows(device, opt, values, forms=(as_masked, as_rows), share=0.3):
    """Alternate with dense steps, each on an optimizer that has loaded the state."""
    param = device.put(values)
    opt.step(param, device.put(normal(0, values.shape, values.dtype)))
    for seed, form in enumerate(forms[:1] if device.is_gpu else forms, 1):
        grad = normal(seed, values.shape, values.dtype)
        mask = some_mask(seed, len(values), share)
        before = device.get(param)
        old = {name: np.array(device.get(array)) for name, array in opt.state["0"].items()}
        codes = {
            name: array.packed().copy() for name, array in opt.state["0"].items() if hasattr(array, "packed")
        }
        dense = optim.from_config(opt.get_config())
        dense.load_state_dict(copy.deepcopy(opt.state_dict()))
        expected = device.put(before)
        dense.step(expected, device.put(grad))
        opt.step(param, form(device, grad, mask))

        np.testing.assert_array_equal(device.get(param)[mask], device.get(expected)[mask])
        np.testing.assert_array_equal(device.get(param)[~mask], before[~mask])
        for name, array in opt.state["0"].items():
            assert_in_range(device.get(array)[mask], device.get(dense.state["0"][name])[mask])
            assert_in_range(device.get(array)[~mask], old[name][~mask])
        touched = np.flatnonzero(np.repeat(mask, values[0].size)) // BLOCK
        for name, packed in codes.items():
            is_idle = ~np.isin(np.arange(len(packed)) // BLOCK_BYTES, touched)
            np.testing.assert_array_equal(opt.state["0"][name].packed()[is_idle], packed[is_idle])
        opt = dense
    return codes


def test_chosen_rows_step_as_in_a_dense_step_and_the_others_keep_their_state(device):
    opt = optim.Adam(0.1, state_dtype="8bit")
    assert len(assert_steps_only_chosen_rows(device, opt, normal(9))) == 2


@pytest.mark.parametrize(
    "values",
    [
        normal(9, (20_001,)),
        normal(9, (9, 9001)),
        normal(9, (1, 5000)),
        normal(9, (300, 256)),
        normal(9, (90, 301)).T,
        normal(9, (400, 5, 14))[::-1, :, ::2],
        normal(9, (40, 35, 33)).transpose(0, 2, 1),
    ],
    ids=lambda values: str(values.shape),
)
def test_any_layout(device, values):
    assert_steps_only_chosen_rows(device, optim.Adam(0.1, state_dtype="8bit"), values, share=0.8)


@pytest.mark.integration
@every_algorithm(takes_sums=False, needs_fine_state=False)
def test_every_elementwise_algorithm(algorithm):
    options = {name: value for name, value in [*algorithm.cases.values()][-1].items() if name != "centered"}
    assert_steps_only_chosen_rows(devices.Cpu(), algorithm.cls(**options, state_dtype="8bit"), normal(9))


@pytest.mark.integration
@every_algorithm(takes_sums=False, needs_fine_state=True)
def test_an_algorithm_that_keeps_wider_state(algorithm):
    param = normal(9)
    dense = normal(9)
    mask = some_mask(0, len(param), 0.3)
    algorithm.cls(state_dtype="8bit").step(param, optim.Masked(normal(1), mask))
    algorithm.cls(state_dtype="8bit").step(dense, normal(1))
    np.testing.assert_array_equal(param, np.where(mask[:, None], dense, normal(9)))


@pytest.mark.integration
@pytest.mark.parametrize(("dtype", "rounding"), [("bfloat16", "stochastic"), ("float16", "compensated")])
def test_16_bit_weights_with_an_average(device, dtype, rounding):
    opt = optim.AdamW(0.1, state_dtype="8bit", rounding=rounding, ema=0.9, clip_value=1.0)
    assert_steps_only_chosen_rows(device, opt, normal(9, dtype=dtype))


def test_accumulating_and_clipping_cover_the_chosen_rows_and_all_gradients_are_zeroed(device):
    opt = optim.SGD(1.0, momentum=0.5, state_dtype="8bit", accumulate=2, clip_norm=1.0)
    param = device.full(SHAPE, 0)
    for row in (42, 700):
        opt.step(param, as_masked(device, np.full(SHAPE, 8, "f4"), np.arange(SHAPE[0]) == row))
    expected = np.zeros(SHAPE)
    expected[[42, 700]] = -(12**-0.5)
    np.testing.assert_allclose(device.get(param), expected, rtol=1e-5)
    assert is_coded(opt.state["0"]["momentum_buffer"])

    opt.accumulate = 1
    grad = as_masked(device, np.full(SHAPE, 8, "f4"), np.arange(SHAPE[0]) == 0)
    opt.step(param, grad, zero_grads=True)
    assert not device.get(grad.grad).any()
    np.testing.assert_array_equal(np.flatnonzero(device.get(param)[:, 0]), [0, 42, 700])


def test_an_overflow_saturates_and_an_empty_mask_writes_nothing(device):
    opt = optim.Adam(0.1, state_dtype="8bit")
    param = device.full(SHAPE, 1)
    opt.step(param, as_masked(device, np.full(SHAPE, 1e30, "f4"), np.arange(SHAPE[0]) == 42))
    before = device.get(param), *map(np.array, opt.state["0"].values())
    assert np.isfinite(before).all() and before[2][42].min() > 1e38
    opt.step(param, as_masked(device, normal(0), np.zeros(SHAPE[0], bool)))
    np.testing.assert_array_equal([device.get(param), *map(np.array, opt.state["0"].values())], before)


def test_the_bits_depend_on_neither_the_threads_nor_the_gradients_form(set_threads):
    def run(threads, form):
        set_threads(threads)
        opt = optim.Adam(0.1, state_dtype="8bit")
        param = normal(9, (100_003, 7))
        for seed in range(3):
            opt.step(param, form(devices.Cpu(), normal(seed, param.shape), some_mask(seed, len(param), 0.7)))
        return param.tobytes(), *(array.packed().tobytes() for array in opt.state["0"].values())

    assert run(1, as_rows) == run(4, as_rows) == run(3, as_masked)


@pytest.mark.parametrize("is_sparse", [True, False])
def test_a_torch_class_takes_a_sparse_embedding_or_a_mask(is_sparse):
    torch = pytest.importorskip("torch")
    from fusestep.optim.torch import Adam

    table = torch.nn.Embedding.from_pretrained(torch.ones(2048, 6), freeze=False, sparse=is_sparse)
    chosen = torch.arange(2048) % 3 == 0
    opt = Adam(table.parameters(), lr=0.1, state_dtype="8bit")
    for expected in (0.9, 0.8):
        table.zero_grad()
        table(chosen.nonzero() if is_sparse else torch.arange(2048)).sum().backward()
        opt.step(**{} if is_sparse else {"mask": chosen})
        np.testing.assert_allclose(
            table.weight.detach()[chosen], expected, atol=1e-6 if expected == 0.9 else 0.01
        )
        assert (table.weight[~chosen] == 1).all()
        saved = opt.state_dict()
        assert saved["state"][0]["exp_avg"].codes.untyped_storage().nbytes() < 1.1 * 2048 * 6
        opt = Adam(table.parameters(), lr=0.1, state_dtype="8bit")
        opt.load_state_dict(saved)


def test_tables_of_several_lengths_take_repeated_rows_or_none():
    opt = optim.Adam(0.1, state_dtype="8bit")
    tables = [np.ones((rows, 6), "f4") for rows in (700, 2048, 999)]
    opt.step(tables, [optim.Rows([len(table) - 1, 3, 3], np.ones((3, 6), "f4")) for table in tables])
    opt.step(tables, [optim.Rows(np.zeros(0, int), np.ones((0, 6), "f4")) for _ in tables])
    for table, entry in zip(tables, opt.state.values(), strict=True):
        np.testing.assert_allclose(table[[3, -1]], 0.9, rtol=1e-6)
        assert np.count_nonzero(table != 1) == np.count_nonzero(np.asarray(entry["exp_avg"])) == 12
