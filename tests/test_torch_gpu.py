"""The torch classes on a real GPU. Each test also runs on the CPU, which keeps the test itself in order."""

import functools

import pytest

from support.algorithms import where
from support.devices import real_gpu

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard  # noqa: E402

from fusestep.bench import torch_check  # noqa: E402
from fusestep.optim import torch as drop_ins  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "default::UserWarning:torch"
)  # They vary with its release and the GPU.


@pytest.fixture(
    scope="module",
    params=[pytest.param("cpu", marks=pytest.mark.integration), pytest.param("gpu", marks=pytest.mark.gpu)],
)
def place(request):
    if request.param == "cpu":
        return "cpu"
    real_gpu()
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    return "cuda"


@pytest.fixture(scope="module")
def mesh(place):
    """One rank. On a GPU its group has only NCCL, which refuses to gather CPU tensors."""
    if place == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(
        "nccl" if place == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    yield init_device_mesh(place, (1,))
    dist.destroy_process_group()


def network(place):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3)
    return torch.nn.Sequential(*layers).to(place, torch.float64)


def train(model, opt, place):
    for step in range(4):
        batch = torch.randn(5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
        opt.zero_grad()
        model(batch.to(place)).square().mean().backward()
        opt.step()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7, check_device=False, check_dtype=False)


@pytest.mark.parametrize("name", [row.name for row in where(in_torch=True, multiplies_matrices=False)])
def test_a_class_matches_torchs_own(place, name):
    if not hasattr(torch.optim, name):
        pytest.skip(f"this torch has no {name}")
    models = network(place), network(place)
    for model, library in zip(models, (drop_ins, torch.optim), strict=True):
        train(model, getattr(library, name)(model.parameters(), lr=0.01), place)
    assert_close(*(model.state_dict() for model in models))


CHECKS = [check.name.partition(": ")[2] for check in torch_check.checks(["adamw", "muon"], "cpu")]


@pytest.mark.parametrize("number", range(len(CHECKS)), ids=CHECKS)
def test_training_matches_a_plain_loop_on_the_cpu(place, number):
    assert torch_check.checks(["adamw", "muon"], place)[number].verdict() == "ok"


def muon_and_adamw(params):
    params = list(params)
    matrices, others = ([param for param in params if param.ndim == axes] for axes in (2, 1))
    return drop_ins.Partition([drop_ins.Muon(matrices, 0.01), drop_ins.AdamW(others, 0.01)], clip_norm=0.05)


OPTIMIZERS = {
    "clip_norm": functools.partial(drop_ins.AdamW, lr=0.01, clip_norm=0.05),
    "step_in_backward": functools.partial(drop_ins.AdamW, lr=0.01),
    "Muon": muon_and_adamw,
}


@pytest.mark.parametrize("offloads", [False, True], ids=["resident", "offloaded"])
@pytest.mark.parametrize("way", OPTIMIZERS)
def test_fsdp2_on_one_rank_matches_a_plain_model(place, mesh, way, offloads):
    plain = network("cpu")
    reference = OPTIMIZERS[way](plain.parameters())
    train(plain, reference, "cpu")

    policy = {"offload_policy": CPUOffloadPolicy(pin_memory=place == "cuda")} if offloads else {}
    model = fully_shard(network("cpu"), mesh=mesh, **policy)
    opt = OPTIMIZERS[way](model.parameters())
    if way == "step_in_backward":
        opt.step_in_backward()
    train(model, opt, place)

    saved = get_optimizer_state_dict(model, opt, options=StateDictOptions(full_state_dict=True))["state"]
    for (name, param), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert param.device.type == ("cpu" if offloads else place)
        assert_close(param.to_local(), expected)
        assert_close(saved[name], reference.state[expected])
