"""What people write out of habit from torch either works, or gets an error that names the cure."""

import signal

import numpy as np
import pytest

from fusestep import optim
from fusestep.optim import compat

torch = pytest.importorskip("torch")
T = pytest.importorskip("fusestep.optim.torch")


def ones(*shape):
    param = torch.nn.Parameter(torch.ones(shape))
    param.grad = torch.ones(shape)
    return param


@pytest.mark.parametrize("as_key", [int, str])
def test_a_state_that_is_keyed_by_id_loads_by_its_place_in_the_groups(as_key):
    first, idle, last = 140000000000000, 5, 139999999995904
    saved = {
        "state": {
            as_key(key): {"momentum_buffer": np.full(2, value)} for key, value in ((last, 2.0), (first, 1.0))
        },
        "param_groups": [{"params": [first, idle]}, {"params": [last]}],
    }
    for paths, names in (
        (["w", "idle", "b"], "wb"),
        (None, "02"),
        ({0: "w", 2: "b"}, "wb"),
        ({first: "w", last: "b"}, "wb"),
    ):
        compat.load_state(opt := optim.SGD(momentum=0.9), "torch", saved, paths=paths)
        assert [opt.state[name]["momentum_buffer"][0] for name in names] == [1, 2]


@pytest.mark.parametrize("options", [{}, {"momentum": 0.5}])
def test_a_gradient_that_is_sparse_in_its_elements(options):
    results = []
    for cls in (T.SGD, torch.optim.SGD):
        param = torch.nn.Parameter(torch.ones(2, 3))
        opt = cls([param], 0.125, **options)
        for index in ([[0, 0], [2, 1]], [[1], [1]]):
            opt.zero_grad()
            param.gather(1, torch.tensor(index), sparse_grad=True).sum().backward()
            opt.step()
        results.append(param.tolist())
    assert results[0] == results[1]


def test_adagrad_shares_its_sums_before_any_gradient():
    results = []
    for cls in (T.Adagrad, torch.optim.Adagrad):
        param = torch.nn.Parameter(torch.ones(3))
        opt = cls([param], 0.1, lr_decay=0.5, initial_accumulator_value=3.0)
        opt.share_memory()
        total = opt.state[param]["sum"]
        param.grad = torch.ones(3)
        opt.step()
        opt.step()
        assert total.is_shared() and total.tolist() == [5] * 3
        results.append(param.tolist())
    assert results[0] == pytest.approx(results[1])


def test_a_mask_in_the_place_of_the_closure():
    opt = T.SGD([param := ones(2)], 1)
    visible = torch.tensor([True, False])
    with pytest.raises(TypeError, match="mask="):
        opt.step(visible)
    opt.step(mask=visible)
    assert param.tolist() == [0, 1]


def test_two_parameters_over_one_memory():
    embed = ones(2)
    head = torch.nn.Parameter(embed.data)
    head.grad = torch.ones(2)
    with pytest.raises(ValueError, match="tie them as one Parameter again"):
        T.SGD([embed, head], 1).step()
    T.SGD([embed], 1).step()
    assert head.tolist() == [0, 0]


@pytest.mark.parametrize("cls", [optim.Adam, optim.SGD, optim.Muon])
def test_parameters_for_a_plain_class(cls):
    with pytest.raises(TypeError, match="parameters are passed to `step`"):
        cls(torch.nn.Linear(2, 2).parameters(), lr=1e-3)

    class WithParams(cls):
        def __init__(self, params, lr):
            super().__init__(lr)

    assert WithParams([], lr=0.5).lr == cls(0.5).lr == cls(lr=0.5).lr == 0.5


@pytest.mark.parametrize("moment", ["follow_one", "take_replaced"])
def test_ctrl_c_leaves_no_reindex_half_done(monkeypatch, moment):
    opt = T.Adam([old := ones(3)])
    opt.step()
    mirror = opt._link.mirror
    real = getattr(mirror, moment)
    monkeypatch.setattr(mirror, moment, lambda *args: (signal.raise_signal(signal.SIGINT), real(*args)))
    with pytest.raises(KeyboardInterrupt):
        opt.reindex(old, new := ones(2), [2, -1])
    assert opt.param_groups[0]["params"][0] is new and old not in opt.state
    opt.step()
    assert opt.state[new]["step"] == 2
    assert opt.state[new]["exp_avg"].tolist() == pytest.approx([0.19, 0.1])
