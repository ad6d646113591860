"""The torch classes take the arguments and the steps of torch's own."""

import inspect
import sys
from unittest import mock

import numpy as np
import pytest

from fusestep import optim
from fusestep.kernels.arrays import products
from support import devices
from support.algorithms import ALGORITHMS, where

torch = pytest.importorskip("torch")

from fusestep.optim import torch as drop_ins  # noqa: E402
from support.torch_runs import (  # noqa: E402
    advance,
    assert_alike,
    one,
    parameters,
    params_of,
    tensors,
    through_a_file,
    tolerance_of,
)

TORCHS = [row.name for row in where(in_torch=True) if row.name != "Muon" or torch.__version__ >= "2.9"]


class WithoutBfloat16:
    bfloat16 = None  # A tensor that is converted to this keeps its dtype.

    def __getattr__(self, name):
        return getattr(torch, name)


@pytest.fixture(autouse=True)
def muon_at_full_precision(request, monkeypatch):
    """torch's iterates in bfloat16, and so does ours on some CPUs."""
    if "Muon" in request.node.name:
        monkeypatch.setattr(products, "multiplies_bfloat16", lambda features: False)
        # The function reads `torch.bfloat16` in later releases, and calls the method in earlier ones.
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
        if module := sys.modules.get("torch.optim._muon"):  # torch has had Muon since 2.9.
            monkeypatch.setattr(module, "torch", WithoutBfloat16())


def test_the_table_names_every_torch_class_and_those_that_torch_has():
    assert ALGORITHMS.keys() == set(drop_ins.__all__) - {"adapt", "Partition"}
    assert [name for name in ALGORITHMS if hasattr(torch.optim, name)] == TORCHS


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", TORCHS)
def test_every_configuration_in_torchs_own_table(name, dtype):
    pytest.importorskip("expecttest", reason="needs the `trainer` extra")
    from torch.testing._internal import common_optimizers as table

    (info,) = [info for info in table.optim_db if info.optim_cls.__name__ == name]
    if dtype.is_complex and not info.supports_complex:
        with pytest.raises(TypeError, match="works on real matrices"):
            advance(getattr(drop_ins, name)(parameters(dtype, name)), [0])
        return
    configs = [own.kwargs for own in info.optim_inputs_func(device="cpu", dtype=dtype)]
    everyway = table._get_optim_inputs_including_global_cliquey_kwargs(
        "cpu", dtype, info, ("differentiable",)
    )
    assert len(configs) >= 4
    for options in configs + [own.kwargs for own in everyway]:
        ours = advance(getattr(drop_ins, name)(parameters(dtype, name), **options), range(8))
        plain = {key: value for key, value in options.items() if key not in ("foreach", "fused")}
        theirs = advance(getattr(torch.optim, name)(parameters(dtype, name), **plain), range(8))
        has_tensors = any(map(torch.is_tensor, torch.utils._pytree.tree_leaves(options)))
        assert_alike(ours, theirs, max(tolerance_of(name, dtype), 1e-6 * has_tensors))


@pytest.mark.parametrize("name", TORCHS)
def test_the_arguments_and_groups_are_torchs(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (drop_ins, torch.optim))
    assert [(p.name, p.kind, p.default) for p in ours.values()][: len(theirs)] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]
    assert "clip_norm" in ours
    groups = [
        getattr(module, name)(parameters(name=name)).state_dict()["param_groups"]
        for module in (drop_ins, torch.optim)
    ]
    if name == "AdamW" and torch.__version__ < "2.7":  # Ours has the key that later releases have.
        groups[1][0]["decoupled_weight_decay"] = True
    assert groups[0] == groups[1]


def test_a_tensor_with_a_gradient_is_stepped_even_if_frozen():
    params = [one().requires_grad_(False), torch.ones(1, dtype=torch.int8)]
    drop_ins.SGD(params, 0.25).step()
    assert params[0].item() == 0.75


@pytest.mark.parametrize("name", TORCHS)
def test_a_run_moves_to_torchs_class_and_back(name):
    options = {"lr": 0.1} | ({"momentum": 0.5, "dampening": 0.5} if name == "SGD" else {})
    params = parameters(name=name)
    opt = advance(getattr(torch.optim, name)(params, **options), range(1))
    for turn, module in enumerate((drop_ins, torch.optim, drop_ins)):
        saved, opt = through_a_file(opt.state_dict()), getattr(module, name)(params)
        opt.load_state_dict(saved)
        advance(opt, range(1 + 2 * turn, 3 + 2 * turn))
    assert_alike(
        opt,
        advance(getattr(torch.optim, name)(parameters(name=name), **options), range(7)),
        tolerance_of(name),
    )


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_torch_class_has_the_bits_of_its_plain_class(name):
    options = {"lr": 0.1, "clip_norm": 1, "ema": 0.5, "accumulate": 2, "bounds": (-1, 1), "weight_decay": 0.1}
    drop_in, core, params = (
        getattr(drop_ins, name)(parameters(name=name), **options),
        getattr(optim, name)(**options),
        parameters(name=name),
    )
    for step in range(6):
        result = core.step([params], [[p.grad for p in params_of(advance(drop_in, [step]))]])
        assert (drop_in.result.applied, drop_in.result.grad_norms) == (result.applied, result.grad_norms)
    with drop_in.averaged(), core.averaged([params]):
        torch.testing.assert_close(params_of(drop_in), params, rtol=0, atol=0)
    torch.testing.assert_close(params_of(drop_in), params, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients(name):
    def run(module):
        table = torch.nn.Embedding.from_pretrained(tensors(0, shapes=[(9, 2)])[0], freeze=False, sparse=True)
        opt = getattr(module, name)(table.parameters(), 0.1)
        for rows in ([1, 1, 4], [0, 4]):
            opt.zero_grad()
            table(torch.tensor(rows)).square().sum().backward()
            opt.step()
        return opt

    assert_alike(run(drop_ins), run(torch.optim))


def test_what_cannot_be_done_is_refused_when_it_is_made():
    first, second, _ = parameters()
    for make, message in (
        (lambda: drop_ins.Adam([first], differentiable=True), "differentiable=True needs torch's own class"),
        (lambda: drop_ins.Adam([first], groups={}), "pass param groups"),
        (lambda: drop_ins.Adam([first], weight_decya=1), "did you mean 'weight_decay'"),
        (lambda: drop_ins.Adam([{"params": first, "eps": -1}]), "eps must be"),
        (lambda: drop_ins.SGD([{"params": first, "nesterov": True}]), "nesterov"),
        (
            lambda: drop_ins.Adam([{"params": first}, {"params": second, "clip_norm": 1}]),
            "clip_norm applies to the whole",
        ),
        (lambda: drop_ins.adapt(torch.optim.Adam), "subclass of fusestep.optim.Optimizer"),
        (lambda: drop_ins.adapt(type("Mine", (optim.Adam,), {"step": None})), "step of its own"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            make()


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1}])
def test_on_the_emulated_gpu(driver, monkeypatch, options):
    """torch's CPU build can describe a CUDA tensor, but not make or fill one."""
    gpu, as_torch = devices.Gpu(), devices.torch_on_the_standin(monkeypatch)

    def empty_strided(shape, strides, dtype, device):
        assert (device, strides) == ("cuda:0", [3, 1])
        return mock.Mock(
            fill_=lambda value: as_torch(gpu.full(shape, value, str(dtype).removeprefix("torch.")))
        )

    monkeypatch.setattr(torch, "empty_strided", empty_strided)
    param, expected = as_torch(gpu.full((2, 3), 1)), np.ones((2, 3), "f4")
    opt, core = drop_ins.NAdam([param], 0.1, **options), optim.NAdam(0.1, **options)
    for step in range(3):
        param.grad = grad = as_torch(gpu.full((2, 3), step + 1))
        driver.calls.clear()
        opt.step()
        assert not (step and driver.waits)
        core.step(expected, gpu.get(grad.memory))
    np.testing.assert_allclose(gpu.get(param.memory), expected, rtol=1e-6)
    assert opt.state[param]["step"] == 3 and opt.state[param]["exp_avg"].is_cuda
