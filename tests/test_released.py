"""What earlier releases saved still opens, and continues as it did there."""

import pickle

import numpy as np
import optree
import pytest

from fusestep import kernels, optim
from support import released
from support.processes import TESTS

FOLDER = TESTS / "data" / "released-1"


def unpickled(name, key):
    return pickle.loads(pickle.loads((FOLDER / "pickles.pickle").read_bytes())[name][key])


def from_state_dict(name):
    opt = optim.from_config(unpickled(name, "config"))
    opt.load_state_dict(unpickled(name, "state_dict"))
    return opt


WAYS = {
    "checkpoint": lambda name: optim.load(FOLDER / f"{name}.safetensors"),
    "pickle": lambda name: unpickled(name, "optimizer"),
    "state_dict": from_state_dict,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", released.OPTIMIZERS)
def test_an_optimizer_opens_whole_and_continues(name, way):
    opt, saved = WAYS[way](name), unpickled(name, "state_dict")
    assert type(opt) is type(released.OPTIMIZERS[name]())
    assert opt.get_config()["options"].items() >= unpickled(name, "config")["options"].items()
    np.testing.assert_equal({key: opt.state_dict()[key] for key in saved}, saved)
    params = released.advance(opt, unpickled(name, "params"), range(3, 6))
    for found, expected in zip(*map(optree.tree_leaves, (params, unpickled(name, "later"))), strict=True):
        np.testing.assert_array_equal(found.astype("f8"), expected.astype("f8"))


def test_other_public_objects_unpickle():
    rows, result = unpickled("others", "rows"), unpickled("others", "result")
    assert type(rows) is optim.Rows and (rows.indices, rows.values) == ([1], [2.0])
    assert (result.applied, result.grad_norm) == (True, 3)
    assert unpickled("others", "slot") == kernels.Slot(when="momentum")
    assert unpickled("others", "function") is kernels.adam


def test_state_on_a_gpu_unpickles(driver):
    assert unpickled("others", "state on a GPU")["0"]["momentum_buffer"].copy_to_host().tolist() == [3, 3]
