"""What a release saved in a form that is no longer made still loads, and goes on."""

import functools
import io
import lzma
import pickle
from pathlib import Path

import numpy as np
import pytest

from fusestep import optim
from support.processes import python

EIGHT_BIT = ["Adadelta", "Rprop", "Muon"]


@functools.cache
def saved():
    """Return what the last release saved after one step of `w`, from ones, on `gradient`."""
    return pickle.loads(
        lzma.decompress((Path(__file__).parent / "data/retired-formats.pickle.xz").read_bytes())
    )


def gradient(shape):
    return np.random.default_rng(0).normal(size=shape).astype("f4")


def restored(case, way, fresh, folder):
    if way == "file":
        (folder / "opt").write_bytes(saved()[case][way])
        return optim.load(folder / "opt")
    found = pickle.loads(saved()[case][way])
    if way != "state_dict":
        return found
    fresh.load_state_dict(found)
    return fresh


def restored_in_torch(case, way, name, shape, **options):
    torch = pytest.importorskip("torch")
    if way == "torch pickle":
        opt = pickle.loads(saved()[case][way])
    else:
        cls = getattr(pytest.importorskip("fusestep.optim.torch"), name)
        opt = cls([torch.nn.Parameter(torch.ones(shape))], **options)
        opt.load_state_dict(torch.load(io.BytesIO(saved()[case][way])))
    (param,) = opt.param_groups[0]["params"]
    param.grad = torch.from_numpy(gradient(shape))
    return opt, param


@pytest.mark.parametrize("way", ["file", "pickle", "state_dict"])
@pytest.mark.parametrize("name", EIGHT_BIT)
def test_8_bit_state_is_widened(name, way, tmp_path):
    opt = restored(name, way, getattr(optim, name)(state_dtype="8bit"), tmp_path)
    for slot, old in pickle.loads(saved()[name]["state_dict"])["state"]["w"].items():
        assert opt.state["w"][slot].dtype.name == ("float32" if slot == "step_size" else "bfloat16")
        assert (opt.state["w"][slot] == np.asarray(old)).all()
    opt.step({"w": (param := np.ones((64, 64), "f4"))}, {"w": gradient((64, 64))})
    assert 0 < np.abs(param - 1).max() < 0.02


@pytest.mark.parametrize("way", ["torch pickle", "torch state_dict"])
@pytest.mark.parametrize("name", EIGHT_BIT)
def test_a_torch_class_widens_it_too(name, way):
    opt, param = restored_in_torch(name, way, name, (64, 64), state_dtype="8bit")
    for slot, old in pickle.loads(saved()[name]["state_dict"])["state"]["w"].items():
        assert opt.state[param][slot].element_size() == (4 if slot == "step_size" else 2)
        np.testing.assert_allclose(opt.state[param][slot].float(), np.asarray(old), rtol=0.13, atol=1e-4)
    param.data.fill_(1)
    opt.step()
    assert 0 < (param - 1).abs().max() < 0.02


@pytest.mark.integration
def test_sharded_widens_it_too():
    """It has a process of its own, since MPI cannot start in one that later forks."""
    code = """
        import pickle
        from mpi4py import MPI
        from test_retired_formats import gradient, saved
        sharded = optim.Sharded(optim.Adadelta(state_dtype="8bit"), MPI.COMM_SELF)
        params = np.ones((2, 64, 64), "f4")
        for opt, param in zip((sharded, optim.Adadelta(state_dtype="8bit")), params):
            opt.load_state_dict(pickle.loads(saved()["Adadelta"]["state_dict"]))
            opt.step({"w": param}, {"w": gradient((64, 64))})
        print((params[0] == params[1]).all(), (params != 1).any())
    """
    assert python(code).split() == ["True", "True"]


def second_step_as_one_matrix():
    opt = optim.Muon(stack_axes=0)
    for _ in range(2):
        opt.step({"w": (param := np.ones((2, 5, 3), "f4"))}, {"w": gradient((2, 5, 3))})
    return param


@pytest.mark.parametrize("way", ["file", "pickle", "state_dict", "partition"])
def test_three_axes_go_on_as_one_matrix(way, tmp_path):
    opt = restored("three axes", way, optim.Muon(), tmp_path)
    opt = pickle.loads(pickle.dumps(opt))
    opt.step({"w": (param := np.ones((2, 5, 3), "f4"))}, {"w": gradient((2, 5, 3))})
    np.testing.assert_allclose(param, second_step_as_one_matrix(), atol=2e-7, rtol=0)


@pytest.mark.parametrize("way", ["torch pickle", "torch state_dict"])
def test_three_axes_go_on_in_a_torch_class(way):
    opt, param = restored_in_torch("three axes", way, "Muon", (2, 5, 3))
    param.data.fill_(1)
    opt.param_groups[0]["ns_dtype"] = "float32"
    opt.step()
    np.testing.assert_allclose(param.detach(), second_step_as_one_matrix(), atol=2e-7, rtol=0)


def test_the_state_of_a_stack_is_not_taken_for_an_old_one():
    params = {"w": np.ones((2, 5, 3), "f4")}
    (stacked := optim.Muon(stack_axes=1)).step(params, {"w": gradient((2, 5, 3))})
    (opt := optim.Muon()).load_state_dict(stacked.state_dict())
    with pytest.raises(ValueError, match="pass stack_axes=1"):
        opt.step(params, {"w": gradient((2, 5, 3))})
