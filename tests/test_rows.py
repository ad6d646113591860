"""Gradients for some rows of a table."""

import tracemalloc

import numpy as np
import pytest

from fusestep import optim
from support import devices
from support.algorithms import every_case
from support.reference import assert_rounded_once


def test_repeated_indices_are_summed_before_the_rule():
    opt, param = optim.Adagrad(0.1), np.zeros(3, "f4")
    opt.step(param, optim.Rows([1, 1], [1, 2]))
    assert opt.state["0"]["sum"].tolist() == [0, 9, 0] and param == pytest.approx([0, -0.1, 0])


@every_case(plain=True)
@pytest.mark.parametrize(("shape", "order"), [((9, 5), "C"), ((900, 200), "F"), ((40, 3, 4), "F")])
def test_touched_rows_follow_the_reference(rng, algorithm, options, shape, order):
    opt, table = algorithm.cls(**options), np.array(rng.normal(size=shape), order=order)
    state = {}
    for n in (1, 2):
        indices = rng.integers(1, len(table), (2, len(table) // 2))
        values, dense = rng.normal(size=(*indices.shape, *shape[1:])), np.zeros(shape)
        np.add.at(dense, indices, values)
        expected, new_state = algorithm.reference_step(table.copy(), dense, state, n, **options)
        untouched = np.setdiff1d(np.arange(len(table)), indices)
        expected[untouched] = table[untouched]
        opt.step(table, optim.Rows(indices, values))
        assert_rounded_once(table, expected, "f8")
        for slot, array in opt.state["0"].items():
            assert_rounded_once(array[indices], new_state[slot][indices], "f8")
            assert n == 1 or (array[untouched] == state[slot][untouched]).all()
        state = opt.state_dict()["state"]["0"]


def test_rows_beside_dense_gradients_with_clipping_and_clearing():
    params = {"table": np.zeros((4, 1), "bfloat16"), "w": np.zeros(1)}
    grads = {
        "table": optim.Rows(np.array([2, 2], "u1"), np.array([[1], [2]], "bfloat16")),
        "w": np.array([4.0]),
    }
    opt = optim.SGD(1, clip_norm=2.5)
    assert opt.step(params, grads, zero_grads=True).grad_norm == 5
    assert params["table"].ravel().tolist() == [0, 0, -1.5, 0] and params["w"] == -2
    assert not grads["table"].values.any() and not grads["w"].any()
    assert not opt.step(params, {"table": optim.Rows([0], [[np.nan]]), "w": None}).applied
    assert opt.step(params, {"table": optim.Rows([], []), "w": None}).applied


def test_bound_rows_are_read_afresh():
    table, rows = np.zeros(3), optim.Rows(np.array([0]), np.ones(1))
    step = optim.SGD(1).bind(table, rows)
    step()
    rows.indices[0] = 2
    step()
    assert table.tolist() == [-1, 0, -1]


@pytest.mark.parametrize(
    ("indices", "values", "cause"),
    [
        ([0, 3], [1, 1], "out of range"),
        ([-1], [1], "out of range"),
        ([0.0], [1], "integers"),
        ([0], [[1, 2]], "shape"),
    ],
)
def test_bad_rows(indices, values, cause):
    table = np.zeros(3)
    with pytest.raises((TypeError, ValueError), match=f"'t'.*{cause}"):
        optim.SGD().step({"t": table}, {"t": optim.Rows(indices, values)})
    assert not table.any()


def test_memory_follows_the_rows_touched():
    opt, table, rows = (
        optim.Adam(),
        np.zeros((4_000_000, 8), "f4"),
        optim.Rows([5, 3_999_999], np.ones((2, 8))),
    )
    opt.step(table, rows)
    tracemalloc.start()
    opt.step(table, rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 and table[-1, 0] == pytest.approx(-2e-3)


def test_rows_on_cuda_are_refused(driver):
    with pytest.raises(ValueError, match="CPU only"):
        optim.SGD().step(devices.Gpu().full(3, 0), optim.Rows([0], [1]))


@every_case(takes_sums=True)
def test_rows_are_refused_where_sums_are_taken(algorithm, options):
    opt, message = (
        algorithm.cls(**options),
        f"has Rows or Masked for a gradient, but {algorithm.kernel.__name__} takes sums",
    )
    with pytest.raises(TypeError, match=message):
        opt.step(np.ones((5, 3)), optim.Rows([1], np.ones((1, 3))))
    assert not opt.state


@every_case(takes_sums=False)
def test_a_touched_row_moves_as_a_tensor_of_its_own(algorithm, options):
    algorithm.cls(**options).step(table := np.ones((5, 3)), optim.Rows([1], np.ones((1, 3))))
    algorithm.cls(**options).step(row := np.ones(3), np.ones(3))
    np.testing.assert_array_equal(table, [[1] * 3, row, *[[1] * 3] * 3])
