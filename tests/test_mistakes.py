"""Whose state and whose memory: slips that would otherwise go unnoticed, or crash."""

import ctypes

import numpy as np
import pytest

from fusestep import kernels, optim
from fusestep.kernels.arrays import dlpack
from support.processes import python


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_new_arrays_and_shared_paths_without_state_are_silent(device, torch):
    opt, plain, pair, kept = optim.Adam(), optim.SGD(), [device.full(2, 0), device.full(2, 0)], []
    param, for_torch = torch.nn.Parameter(torch.zeros(2)), optim.Adam()
    for step in range(30):
        kept.append(device.full(2, 0))
        opt.step([device.full(2, 0), kept[-1]], [device.full(2, 1)] * 2)
        plain.step(pair[step % 2], device.full(2, 1))
        param.data = param.data.clone()
        for_torch.step(param, torch.ones(2))
    assert opt.steps == plain.steps == for_torch.steps == 30


def test_plain_tensors_and_gradients_of_ones_own_are_silent(torch):
    plain, frozen, opt = torch.ones(2), torch.nn.Parameter(torch.ones(2), requires_grad=False), optim.SGD(1)
    for _ in range(3):
        plain.grad = torch.ones(2)
        opt.step([plain, frozen], [plain.grad, torch.ones(2)])
    assert plain.tolist() == frozen.tolist() == [-2, -2]


@pytest.mark.parametrize("way", ["class", "function", "subclass", "cleared gradient"])
def test_autograd_hears_of_every_write(torch, way):
    class Mine(torch.Tensor): ...

    opt, param, other = optim.SGD(0.1), torch.nn.Parameter(torch.ones(2)), torch.ones(2)
    steps = {
        "class": lambda: opt.step(param, np.ones(2)),
        "function": lambda: kernels.sgd(param, np.ones(2)),
        "subclass": lambda: opt.step(other.as_subclass(Mine), np.ones(2)),
        "cleared gradient": lambda: opt.step(np.ones(2), other, zero_grads=True),
    }
    for _ in range(2):
        loss = (param * param * other).sum()
        steps[way]()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("with_subclass", [False, True])
def test_a_step_moves_each_version_by_one_as_torch_would(torch, with_subclass):
    class Mine(torch.Tensor): ...

    with torch.inference_mode():
        unversioned = torch.ones(2)
    base, plain, idle, grad = torch.ones(4), torch.ones(2), torch.ones(2), torch.ones(2)
    params = [base[:2], torch.nn.Parameter(plain), unversioned, idle]
    params += [torch.ones(2).as_subclass(Mine)] * with_subclass
    opt = optim.SGD(1)
    for step in range(1, 4):
        opt.step(params, [None if param is idle else grad for param in params])
        assert [base._version, params[1]._version, idle._version, grad._version] == [step, step, 0, 0]
        assert all(own._version == step for own in params[4:]) and unversioned[0] == 1 - step


def test_autograd_is_not_troubled_by_what_is_only_read(torch):
    param, other = torch.nn.Parameter(torch.ones(2)), torch.ones(2)
    loss = (param * param * other).sum()
    optim.SGD().step([param, np.ones(2)], [None, other])
    optim.SGD().bind(param, other)
    loss.backward()
    assert param.grad.tolist() == [2, 2]


class Immutable:
    """As JAX's bfloat16 arrays are: with no buffer, and a capsule too old to say that it is read-only."""

    def __init__(self):
        self.values = np.ones(4, "bfloat16")

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, stream=None):
        capsule = self.values.view("u2").__dlpack__()
        ctypes.c_uint8.from_address(dlpack._capsule_pointer(capsule, b"dltensor") + 20).value = 4  # bfloat
        return capsule

    def __array__(self, dtype=None, copy=None):
        return np.broadcast_to(self.values, 4)


@pytest.mark.parametrize("module", ["jaxlib._jax", __name__])
def test_an_immutable_array_is_only_a_gradient(module):
    array = type("Array", (Immutable,), {"__module__": module})()
    for step in (optim.SGD(0.5).step, kernels.sgd):
        with pytest.raises(ValueError, match="param.* is read-only"):
            step(array, np.ones(4))
    optim.SGD(0.5).step(param := np.ones(4), array)
    assert (param == 0.5).all() and (array.values == 1).all()


def test_torch_over_a_read_only_file_is_refused_and_does_not_crash(torch, tmp_path):
    code = """
        import pytest, torch, warnings
        warnings.simplefilter("ignore")
        np.save("w.npy", np.ones(5000, "f4"))
        opt = optim.SGD(1, momentum=1)
        mapped = lambda mode: torch.from_numpy(np.load("w.npy", mmap_mode=mode))
        for _ in range(3):
            opt.step(mapped("r+"), mapped("r") * 0)
            opt.step(torch.ones(5000), mapped("r"))
            for step in (opt.step, kernels.sgd):
                with pytest.raises(ValueError, match="param.* is read-only"):
                    step(mapped("r"), torch.ones(5000))
                with pytest.raises(ValueError, match="grad.* is read-only"):
                    step(torch.ones(5000), mapped("r"), zero_grads=True)
        with pytest.raises(ValueError, match="momentum_buffer is read-only"):
            kernels.sgd(torch.ones(5000), torch.ones(5000), mapped("r"), momentum=0.5)
        print(opt.steps)
    """
    assert python(code, cwd=tmp_path).strip() == "6"


def test_rows_for_an_empty_view_write_nothing():
    table, rows = np.zeros((5, 3)), optim.Rows([3], np.ones((1, 3)))
    with pytest.raises(ValueError, match="index 3 in gradient '1' is out of range"):
        optim.SGD(1).step([table, table[:0]], [rows, rows])
    assert not table.any()


def test_a_tie_has_one_owner_whatever_came_before(device):
    def run(reload):
        opt, x, y = optim.SGD(1, momentum=0.5), device.full(1, 0), device.full(1, 0)
        for params, first in (
            ({"a": x, "b": y}, device.full(1, -1)),
            ({"a": x, "b": y}, None),
            ({"a": y, "b": y}, None),
        ):
            if reload:
                opt.load_state_dict(opt.state_dict())
            opt.step(params, {"a": first, "b": device.full(1, 1)})
        return device.get(y)

    assert run(reload=False) == run(reload=True) == -3


@pytest.mark.parametrize(
    ("opt", "name", "ours"),
    [
        (optim.Adam(), "beta1", "betas"),
        (optim.Adam(), "beta_2", "betas"),
        (optim.Adam(), "epsilon", "eps"),
        (optim.AdamW(), "weightDecay", "weight_decay"),
        (optim.SGD(), "learningRate", "lr"),
        (optim.SGD(), "clipnorm", "clip_norm"),
        (optim.RMSprop(), "rho", "alpha"),
        (optim.Lion(), "param_groups", "groups"),
    ],
)
def test_another_librarys_name_for_an_option_is_refused(opt, name, ours):
    with pytest.raises(AttributeError, match=f"{name} would have no effect.*called {ours}"):
        setattr(opt, name, 0.5)
    opt.epoch = 3  # A note of the user's own.


def test_numba_without_its_compiler_is_named():
    code = "optim.SGD().step(np.ones(1), np.ones(1))"
    assert "RuntimeError: fusestep's" in (output := python(code, status=1, NUMBA_DISABLE_JIT=1))
    assert "NUMBA_DISABLE_JIT" in output.splitlines()[-1]


def test_a_staging_buffer_and_state_that_moves_with_its_array_are_no_mistakes():
    (first, second), opt = np.ones((2, 3)), optim.Adam()
    for layer in "abab":
        opt.step({layer: first}, {layer: np.ones(3)})
    (opt := optim.Adam()).step([first, second], [np.ones(3)] * 2)
    opt.state["0"], opt.state["1"] = opt.state["1"], opt.state["0"]
    opt.step([second, first], [np.ones(3)] * 2)
