"""What earlier releases saved still opens, and continues as it did there."""

import pickle

import numpy as np
import pytest

from fusestep import kernels, optim
from support import own_names, released
from support.processes import TESTS


@pytest.fixture(params=sorted(TESTS.glob("data/released-*")), ids=lambda folder: folder.name)
def folder(request):
    return request.param


def unpickled(folder, name, key, file="pickles.pickle"):
    return pickle.loads(pickle.loads((folder / file).read_bytes())[name][key])


def from_state_dict(folder, name):
    opt = optim.from_config(unpickled(folder, name, "config"))
    opt.load_state_dict(unpickled(folder, name, "state_dict"))
    return opt


def assert_includes(found, saved):
    """A later release may add options, to a Partition's parts too."""
    if isinstance(saved, dict | list):
        assert isinstance(saved, dict) or len(found) == len(saved)
        for key in saved if isinstance(saved, dict) else range(len(saved)):
            assert_includes(found[key], saved[key])
    else:
        assert found == saved


def in_float64(tree):
    return (
        {key: in_float64(child) for key, child in tree.items()} if type(tree) is dict else tree.astype("f8")
    )


WAYS = {
    "checkpoint": lambda folder, name: optim.load(folder / f"{name}.safetensors"),
    "pickle": lambda folder, name: unpickled(folder, name, "optimizer"),
    "state_dict": from_state_dict,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "file",
    sorted(TESTS.glob("data/released-*/*.safetensors")),
    ids=lambda file: f"{file.parent.name}-{file.stem}",
)
def test_an_optimizer_opens_whole_and_continues(file, way):
    folder, name = file.parent, file.stem
    opt, saved = WAYS[way](folder, name), unpickled(folder, name, "state_dict")
    assert type(opt) is type(released.ALL[name]())
    assert_includes(opt.get_config(), unpickled(folder, name, "config"))
    np.testing.assert_equal({key: opt.state_dict()[key] for key in saved}, saved)
    params = released.advance(opt, unpickled(folder, name, "params"), range(3, 6))
    np.testing.assert_equal(in_float64(params), in_float64(unpickled(folder, name, "later")))


@pytest.mark.parametrize(
    "way", ["checkpoint", "optimizer", "state_dict", "torch optimizer", "torch state_dict"]
)
def test_an_algorithm_that_had_reserved_names_loads_under_its_new_ones(tmp_path, way):
    records = pickle.loads((TESTS / "data/own-names.pickle").read_bytes())

    def saved(key):
        return pickle.loads(records[key])

    if way.startswith("torch"):
        pytest.importorskip("torch")
        opt = saved("torch optimizer")
        if way == "torch state_dict":
            opt = type(opt)(opt.param_groups[0]["params"])
            opt.load_state_dict(saved(way))
        opt.load_state_dict(opt.state_dict())
        np.testing.assert_array_equal(own_names.advance_torch(opt, range(2, 4)), saved("torch later"))
        return
    (tmp_path / "opt").write_bytes(saved("checkpoint"))
    opt = optim.load(tmp_path / "opt") if way == "checkpoint" else saved("optimizer")
    if way == "state_dict":
        opt = own_names.Clamped(groups=optim.from_config(saved("config")).groups)
        opt.load_state_dict(saved(way))
    np.testing.assert_equal(own_names.advance(opt, saved("params"), range(2, 4)), saved("later"))
    opt.bounds, opt.ema = (0, 1), 0.5  # The old names now mean the common options, in later saves too.
    own_names.advance(opt, saved("params"), [4])
    opt.save(tmp_path / "opt")
    opt = optim.load(tmp_path / "opt")
    assert (opt.bounds, opt.limits, sorted(opt.state["a"])) == ((0, 1), (-2, 1.5), ["ema", "mean"])


def test_other_public_objects_unpickle(folder):
    rows, result = unpickled(folder, "others", "rows"), unpickled(folder, "others", "result")
    assert type(rows) is optim.Rows and (rows.indices, rows.values) == ([1], [2.0])
    assert (result.applied, result.grad_norm) == (True, 3)
    assert unpickled(folder, "others", "slot") == kernels.Slot(when="momentum")
    assert unpickled(folder, "others", "function") is kernels.adam


def test_state_on_a_gpu_unpickles(folder, driver):
    state = unpickled(folder, "others", "state on a GPU")
    assert state["0"]["momentum_buffer"].copy_to_host().tolist() == [3, 3]


def test_sums_unpickle():
    assert unpickled(TESTS / "data/released-3", "others", "sums") == kernels.Sums(max, 2, squared=True)


@pytest.mark.parametrize("way", ["pickle", "state_dict"])
@pytest.mark.parametrize("name", released.TORCH_CLASSES)
@pytest.mark.parametrize(
    "file", sorted(TESTS.glob("data/released-*/torch.pickle")), ids=lambda file: file.parent.name
)
def test_a_torch_class_opens_whole_and_continues(file, name, way):
    pytest.importorskip("torch")
    opt = unpickled(file.parent, name, "optimizer", file.name)
    if way == "state_dict":
        (saved_param,), opt = opt.param_groups[0]["params"], released.torch_optimizer(name)
        opt.param_groups[0]["params"][0].data.copy_(saved_param.data)
        opt.load_state_dict(unpickled(file.parent, name, "state_dict", file.name))
    assert type(opt) is type(released.torch_optimizer(name))
    later = unpickled(file.parent, name, "later", file.name)
    np.testing.assert_array_equal(released.advance_torch(opt, range(3, 6)), later)
