"""The rules that follow timm and torch-optimi, beside those packages."""

import pytest

from fusestep.bench import peers

DECAY = {"weight_decay": 0.3}


BESIDE_PACKAGES = [
    *(
        (name, own, own)
        for name in ("ADOPT", "Adan", "AdaBelief", "CautiousAdamW", "StableAdamW")
        for own in ({}, {"weight_decay": 0}, DECAY)
    ),
    ("ADOPT", DECAY | {"decoupled_weight_decay": True}, DECAY | {"decoupled": True}),
    ("ADOPT", {"clip_exp": None}, {"clip_exp": None}),
    ("Adan", DECAY | {"no_prox": True}, DECAY | {"no_prox": True}),
    ("AdaBelief", DECAY | {"decoupled_weight_decay": False}, DECAY | {"decoupled_decay": False}),
    *((name, {"amsgrad": True}, {"amsgrad": True}) for name in ("AdaBelief", "CautiousAdamW")),
    *(
        ("LAMB", own | {"adapt_without_decay": False}, own | {"max_grad_norm": None})
        for own in ({"weight_decay": 0}, DECAY)
    ),
]


@pytest.mark.parametrize(("name", "options", "theirs"), BESIDE_PACKAGES, ids=str)
def test_a_rule_matches_its_package(name, options, theirs):
    torch, package = pytest.importorskip("torch"), "optimi" if name == "StableAdamW" else "timm"
    if not peers.installed(package):
        pytest.skip(f"needs {package}")
    from fusestep.optim import torch as drop_ins
    from support.torch_runs import parameters, tensors

    cls = peers.from_timm("lamb", "Lamb") if name == "LAMB" else peers.from_its_package(name)[1]
    ours, others = parameters(), parameters()
    opts = getattr(drop_ins, name)(ours, lr=0.05, **options), cls(others, lr=0.05, **theirs)
    for step in range(12):
        for param, other, grad in zip(ours, others, tensors(step + 1), strict=True):
            param.grad, other.grad = grad * (1 + step % 4), grad * (1 + step % 4)
        for opt in opts:
            opt.step()
        torch.testing.assert_close(ours, others, rtol=1e-9, atol=1e-9)
