"""A checkpoint of another package goes on as that package would, or is refused."""

import copy
import importlib
import inspect

import numpy as np
import pytest

from fusestep import optim
from fusestep.bench import peers
from fusestep.optim import compat

torch = pytest.importorskip("torch")
drop_ins = pytest.importorskip("fusestep.optim.torch")

# Each of their classes, ours of that name, and whether some of its checkpoints must load.
PAIRS = [
    ("timm.adabelief.AdaBelief", "AdaBelief", True),
    ("timm.adamw.AdamWLegacy", "AdamW", True),
    ("timm.adamw.AdamWLegacy", "CautiousAdamW", True),
    ("timm.adan.Adan", "Adan", True),
    ("timm.adopt.Adopt", "ADOPT", True),
    ("timm.lamb.Lamb", "LAMB", True),
    ("timm.lion.Lion", "Lion", True),
    ("timm.sgdw.SGDW", "SGD", True),
    ("timm.nadam.NAdamLegacy", "NAdam", False),
    ("timm.radam.RAdamLegacy", "RAdam", False),
    ("timm.adafactor.Adafactor", "Adafactor", False),
    ("timm.adamp.AdamP", "AdamW", False),
    ("timm.lars.Lars", "LARS", False),
    ("timm.muon.Muon", "Muon", False),
    ("timm.rmsprop_tf.RMSpropTF", "RMSprop", False),
    ("timm.sgdp.SGDP", "SGD", False),
    ("optimi.Lion", "Lion", True),
    ("optimi.StableAdamW", "StableAdamW", True),
    *((f"optimi.{name}", name, False) for name in ("Adam", "AdamW", "Adan", "RAdam", "SGD")),
    ("prodigyopt.Prodigy", "Prodigy", False),
    ("schedulefree.AdamWScheduleFree", "ScheduleFreeAdamW", False),
    ("transformers.optimization.Adafactor", "Adafactor", False),
]
# These choose among implementations, some of which need a GPU or several processes.
SWITCHES = {"foreach", "triton", "capturable", "differentiable", "gradient_release", "fsdp_in_use", "verbose"}


def class_named(name):
    package, *modules, cls = name.split(".")
    if not peers.installed(package):
        pytest.skip(f"needs {package}")
    if package == "timm":
        return peers.from_timm(*modules, cls)
    return getattr(importlib.import_module(".".join([package, *modules])), cls)


def variants(cls):
    """Yield the options that change each argument of the constructor in turn."""
    arguments = inspect.signature(cls).parameters
    usual = {"lr": 0.05, "weight_decay": 0.3, "momentum": 0.8, "rectify": False, "relative_step": False}
    usual = {name: value for name, value in usual.items() if name in arguments}
    yield usual
    yield {"lr": 0.05}
    for name, argument in arguments.items():
        value = usual.get(name, argument.default)
        if name in SWITCHES:
            continue
        if isinstance(value, bool):
            yield usual | {name: not value}
        elif isinstance(value, int | float):
            yield usual | {name: 0.7 * value or 0.1}
        elif isinstance(value, tuple):
            yield usual | {name: tuple(0.9 * member for member in value)}
        elif value is None:
            yield usual | {name: 0.01}


def take_steps(opt, param, steps):
    for step in steps:
        noise = torch.Generator().manual_seed(step)
        param.grad = torch.randn(4, 6, dtype=torch.float64, generator=noise)
        opt.step()
        opt.param_groups[0]["lr"] *= 0.9


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("theirs", "ours", "must_load"), PAIRS)
def test_each_option_of_another_package_is_followed_or_refused(theirs, ours, must_load):
    cls = class_named(theirs)
    outcomes = []
    for options in variants(cls):
        param = torch.nn.Parameter(torch.linspace(-1, 2, 24, dtype=torch.float64).reshape(4, 6))
        try:
            other = cls([{"params": [param], "name": "mine"}], **options)
            getattr(other, "train", int)()
            take_steps(other, param, range(7))
        except (ValueError, TypeError, RuntimeError, AssertionError):
            continue  # The package does not take this value.
        twin = torch.nn.Parameter(param.detach().clone())
        opt = getattr(drop_ins, ours)([twin])
        try:
            opt.load_state_dict(copy.deepcopy(other.state_dict()))
        except ValueError:
            outcomes.append("refused")
            continue
        take_steps(other, param, range(7, 11))
        take_steps(opt, twin, range(7, 11))
        assert torch.allclose(twin, param, rtol=1e-6, atol=1e-6), options
        assert opt.param_groups[0]["name"] == "mine"
        outcomes.append("loaded")
    assert "loaded" in outcomes if must_load else outcomes


def test_a_cautious_run_needs_the_cautious_class():
    param = torch.ones(1)
    param.grad = torch.ones(1)
    other = class_named("timm.adamw.AdamWLegacy")([param], lr=0.1, weight_decay=0, caution=True)
    for _ in range(20):
        other.step()
    saved = other.state_dict()
    with pytest.raises(ValueError, match=r"caution=True.*CautiousAdamW"):
        drop_ins.AdamW([param]).load_state_dict(saved)
    with pytest.raises(ValueError, match="caution=True"):
        compat.load_state(optim.AdamW(), "torch", saved)
    plain = optim.CautiousAdamW(0.1, weight_decay=0)
    compat.load_state(plain, "torch", saved)
    plain.step(weight := np.ones(1, "f4"), -np.ones(1, "f4"))
    assert weight == 1


def test_compat_compares_an_option_that_has_another_name():
    param = torch.ones(1)
    param.grad = torch.ones(1)
    other = class_named("optimi.Lion")([param], lr=0.1, betas=(0.5, 0.6))
    other.step()
    with pytest.raises(ValueError, match=r"betas=\(0.5, 0.6\)"):
        compat.load_state(optim.Lion(), "torch", other.state_dict())
    compat.load_state(opt := optim.Lion(betas=(0.5, 0.6)), "torch", other.state_dict())
    assert opt.state["0"]["exp_avg"] == pytest.approx(0.4)


def test_a_users_own_keys_load():
    keys = {"name": "head", "beta1": 0.5, "max_grad_norm": 1.0, "delta": 2, "decoupled": True, "k": 3}
    opt = drop_ins.Adam([torch.ones(1)])
    opt.load_state_dict(torch.optim.Adam([{"params": [torch.ones(1)], **keys}]).state_dict())
    group = opt.param_groups[0]
    assert keys.items() <= group.items()
    assert (group["betas"], group["decoupled_weight_decay"]) == ((0.9, 0.999), False)
