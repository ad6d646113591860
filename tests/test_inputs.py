"""Options, trees and gradients as people give them have the result of the clean form."""

import collections
import copy
import types

import numpy as np
import pytest

from fusestep import kernels, optim
from support.processes import python


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["numpy", "torch"])
def number(request):
    """Makes a number that can be changed in place."""
    if request.param == "numpy":
        return lambda value: np.array(value, "f8")
    torch = request.getfixturevalue("torch")
    return lambda value: torch.tensor([value], dtype=torch.float64)


@pytest.mark.parametrize(
    "name",
    ["lr", "weight_decay", "momentum", "clip_norm", "clip_value", "loss_scale", "group lr", "lr_scale"],
)
def test_a_mutable_number_is_read_at_each_step(device, number, name):
    def make(value):
        groups = {"*": {name.removeprefix("group "): value}} if name in ("group lr", "lr_scale") else None
        return optim.SGD(**{"lr": 0.1, "momentum": 0.5, "groups": groups} | ({} if groups else {name: value}))

    live, params = number(0.1), [device.full(1, 1, "f8") for _ in range(2)]
    opt, saved = make(live), make(0.1).state_dict()
    for value in (0.1, 0.5, 0.3):
        live[...] = value
        (fixed := make(value)).load_state_dict(saved)
        for own, param in zip((opt, fixed), params, strict=True):
            own.step(param, device.full(1, 1, "f8"))
        saved = fixed.state_dict()
        assert device.get(params[0]) == device.get(params[1]) and opt.get_config() == fixed.get_config()
        assert (opt.lr, opt.loss_scale) == (fixed.lr, fixed.loss_scale)
    live[...] = -1
    with pytest.raises(ValueError, match=f"{name.removeprefix('group ')} must be"):
        opt.step(params[0], device.full(1, 1, "f8"))
    assert opt.steps == 3


def test_mutable_betas_are_read_too(number):
    for betas in (np.array([0.9, 0.5]), (number(0.9), 0.5)):
        opt = optim.Adam(betas=betas)
        (betas[0] if type(betas) is tuple else betas[:1])[...] = 0.25
        opt.step(np.ones(1), np.ones(1))
        assert opt.state["0"]["exp_avg"] == 0.75 and copy.deepcopy(opt).get_config()["options"]["betas"] == [
            0.25,
            0.5,
        ]


def test_whole_floats_other_sequences_and_capitals():
    assert optim.schedules.cosine(0.1, steps=1e4, warmup=np.float32(10)) == optim.schedules.cosine(
        0.1, 10_000, warmup=10
    )
    with pytest.raises(TypeError, match="steps must be an integer, not 10.5"):
        optim.schedules.cosine(0.1, steps=10.5)
    groups = [("*", {"lr": 1})]
    loose = {
        "betas": collections.UserList([0.5, 0.25]),
        "seed": 3.0,
        "loss_scale": "Dynamic",
        "rounding": "Nearest",
    }
    clean = {"betas": (0.5, 0.25), "seed": 3, "loss_scale": "dynamic", "rounding": "nearest"}
    assert (
        optim.Adam(**loose, state_dtype="BFloat16", groups=collections.deque(groups)).get_config()
        == optim.Adam(**clean, state_dtype="bfloat16", groups=groups).get_config()
    )
    ours, expected = np.ones((2, 4, 2, 3))
    kernels.adam(*map(collections.deque, ours), step=[2.0, 3], betas=loose["betas"], lr=np.array([0.5]))
    kernels.adam(*map(list, expected), step=[2, 3], betas=clean["betas"], lr=0.5)
    assert (ours == expected).all() and (ours[0] != 1).all()


def test_other_mappings_and_sequences_are_branches(torch):
    params = types.MappingProxyType(
        {
            "dict": torch.nn.ParameterDict({"w": torch.zeros(1)}),
            "list": torch.nn.ParameterList([torch.zeros(1)]),
            "user": collections.UserDict(w=collections.UserList([np.zeros(1)])),
        }
    )
    opt, one = optim.SGD(1, momentum=1), np.ones(1)
    opt.step(params, {"dict": {"w": one}, "list": [one], "user": {"w": [one]}})
    opt.bind(params, collections.ChainMap({"dict": {"w": one}}, {"list": None, "user": None}))()
    assert list(opt.state) == ["dict/w", "list/0", "user/w/0"] and params["dict"]["w"].item() == -3


@pytest.mark.parametrize("scalar", [np.float32(2), np.float16(2), np.array(2, "bfloat16")[()], 2.0], ids=repr)
def test_a_scalar_is_a_gradient_but_no_parameter(scalar):
    opt, param = optim.SGD(1, clip_norm=9), np.array(0.0)
    assert opt.step(param, scalar).grad_norm == kernels.grad_norm([scalar]) == 2
    kernels.sgd(param, scalar, lr=1)
    assert param == -4
    with pytest.raises(TypeError, match="parameter '0' is a scalar"):
        opt.step(scalar, scalar)
    with pytest.raises(TypeError, match="gradient '0' is a scalar"):
        opt.step(param, scalar, zero_grads=True)
    with pytest.raises(ValueError, match="shape"):
        opt.step(np.ones(2), scalar)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_sparse_torch_gradient_is_rows(torch):
    opt, param = optim.SGD(0.1), torch.zeros(3)
    opt.step(param, torch.sparse_coo_tensor([[1, 1]], [1.0, 1.0], (3,)))
    assert param.tolist() == pytest.approx([0, -0.2, 0])
    table, opt = torch.nn.Embedding(5, 2, sparse=True, _weight=torch.zeros(5, 2)), optim.SGD(1, clip_norm=99)
    for indices in ([4, 0, 4], [2], [0]):
        table(torch.tensor(indices)).sum().backward()
        opt.step(table.weight, table.weight.grad, zero_grads=True)
    assert table.weight[:, 0].tolist() == [-2, 0, -1, 0, -2]
    with pytest.raises(TypeError, match="sparse in 2 axes.*to_dense"):
        opt.step(table.weight, torch.ones(5, 2).to_sparse(), zero_grads=True)
    with pytest.raises(ValueError, match=r"shape \(4, 2\)"):
        opt.step(table.weight, torch.ones(4, 2).to_sparse(1))


@pytest.mark.parametrize(
    ("pattern", "frozen"),
    [
        ("h[0].bias", ["h[0].bias", "h0.bias"]),
        ("h[0].*", ["h[0].bias", "h[0].w", "h0.bias"]),
        ("h[01].bias", ["h0.bias"]),
    ],
)
def test_brackets_in_a_pattern_may_be_meant_as_they_stand(pattern, frozen):
    params = {path: np.zeros(1) for path in ("h[0].bias", "h[0].w", "h[1].bias", "h0.bias")}
    optim.SGD(groups={pattern: {"lr": 0}}).step(params, dict.fromkeys(params, np.ones(1)))
    assert [path for path, param in params.items() if not param] == frozen


def test_deep_and_cyclic_trees_on_a_small_stack():
    code = """
        import threading
        def run():
            try:
                opt.step(cycle, cycle)
            except ValueError as error:
                print(error)
            opt.step(deep, deep_grads)
        opt, cycle, deep, deep_grads = optim.SGD(1), [], (param := np.ones(1)), np.ones(1)
        opt.step([np.ones(1)], [np.ones(1)])
        cycle.append(cycle)
        for _ in range(990):
            deep, deep_grads = [deep], [deep_grads]
        threading.stack_size(128 * 1024)
        (thread := threading.Thread(target=run)).start()
        thread.join()
        print(param)
    """
    assert python(code).splitlines() == ["params contains itself (a cycle), or is nested too deeply", "[0.]"]
