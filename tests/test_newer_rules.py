"""The rules that follow timm and torch-optimi, and the options that every rule has beside them."""

import numpy as np
import pytest

from fusestep import kernels, optim
from fusestep.bench import peers
from support import runs
from support.algorithms import every_algorithm, every_case
from support.processes import python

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


def test_lamb_counts_coupled_decay_as_decay():
    def step(**options):
        opt = optim.LAMB(0.1, weight_decay=0.1, decoupled_weight_decay=False, **options)
        opt.step(param := np.full(2, 5.0), np.ones(2))
        return param.tolist()

    assert step(adapt_without_decay=False) == step() == pytest.approx([4.5] * 2)


@every_case(refuses_caution=False)
def test_cautious_decay_follows_its_formula(device, algorithm, options):
    options = options | {"decoupled_weight_decay": True, "weight_decay": 0}
    plain, cautious = algorithm.cls(**options), algorithm.cls(**options | DECAY, cautious_decay=True)
    (start,) = runs.arrays([(7, 33)], 99, "f8")
    for step in range(4):
        without, param, grad = map(device.put, (start, start, *runs.arrays([(7, 33)], step, "f8")))
        plain.step(without, grad)
        cautious.step(param, grad)
        u = start - device.get(without)
        expected = start - u - options["lr"] * 0.3 * start * (u * start >= 0)
        np.testing.assert_allclose(start := device.get(param), expected, atol=1e-14)
    assert 0.2 < np.mean(u * start >= 0) < 0.8


@every_algorithm(refuses_caution=True)
def test_a_rule_with_its_own_decay_refuses_caution(algorithm):
    algorithm.cls(cautious_decay=False)
    state = kernels.new_state(algorithm.kernel, param := np.ones(2))
    for action in (
        lambda: algorithm.cls(cautious_decay=True),
        lambda: algorithm.kernel(param, np.ones(2), **state, step=1, cautious_decay=True),
    ):
        with pytest.raises(ValueError, match="own weight decay, and cannot take cautious_decay"):
            action()


def test_caution_in_one_group_and_turned_off_again(device):
    opt = optim.Lion(0.5, weight_decay=1, groups={"a": {"cautious_decay": True}})
    params, grads = ({path: device.array(values) for path in "ab"} for values in ([2, 2, np.inf], [1, -1, 0]))
    opt.step(params, grads)
    assert [device.read(own)[:2].tolist() for own in params.values()] == [[0.5, 2.5], [0.5, 1.5]]
    opt.groups, params["a"] = {"a": {"cautious_decay": False}}, device.array([2, 2, np.inf])
    opt.step(params, grads)
    assert device.read(params["a"]).tolist() == [0.5, 1.5, np.inf]


@every_algorithm()
def test_each_tensor_is_clipped_by_its_own_norm_after_the_global_one(device, algorithm):
    options, shapes = [*algorithm.cases.values()][-1], runs.MATRICES
    groups = {"1": {"clip_tensor_norm": None}, "2": {"clip_tensor_norm": lambda step: 1 + step}}
    opt = algorithm.cls(**options, clip_norm=10, clip_tensor_norm=4, groups=groups)
    _, params = runs.take_steps(device, opt, shapes, dtype="f8")
    by_hand, expected = algorithm.cls(**options), runs.arrays(shapes, 99, "f8")
    for step in range(4):
        grads = runs.arrays(shapes, step, "f8", 0.5)
        grads = [grad * 10 / kernels.grad_norm(grads) for grad in grads]
        limits = zip(grads, (4, np.inf, 1 + step, 4), strict=True)
        by_hand.step(expected, [grad / max(1, np.linalg.norm(grad) / limit) for grad, limit in limits])
    for param, own in zip(params, expected, strict=True):
        np.testing.assert_allclose(device.get(param), own, atol=1e-11)


def test_clipping_each_tensor_skips_nothing(device):
    opt, params = optim.SGD(1), [device.full(4, 0), device.full(1, 0), device.full(2, 0)]
    grads = [device.full(4, 3), device.full(1, np.nan), device.full(2, 0)]
    opt.step(params[:1], grads[:1])
    opt.clip_tensor_norm = 1
    result = opt.step(params, grads)
    assert result.applied and result.grad_norms["0"] == 6 and opt.steps == 2
    np.testing.assert_equal([*map(device.read, params)], [[-3.5] * 4, [np.nan], [0, 0]])
    opt.skip_nonfinite = True
    assert not opt.step(params, grads).applied


def test_one_part_of_a_partition_may_clip_its_tensors(device):
    opt = optim.Partition({"*": optim.SGD(1, clip_tensor_norm=1), "b": optim.SGD(1)})
    params = {path: device.full(4, 0) for path in "ab"}
    opt.step(params, {path: device.full(4, 3) for path in "ab"})
    assert [device.read(own)[0] for own in params.values()] == [-0.5, -3]


@pytest.mark.parametrize(("cls", "lr", "grad"), [(optim.SGD, 0.1, 1e-8), (optim.AdamW, 1e-8, 1)])
def test_cautious_decay_follows_a_step_too_small_to_move_the_weight(device, cls, lr, grad):
    param = device.array([1, 1, -1, -1], "f4")
    opt = cls(lr, weight_decay=0.25 / lr, decoupled_weight_decay=True, cautious_decay=True)
    opt.step(param, device.array([grad, -grad, grad, -grad], "f4"))
    assert device.read(param).tolist() == [0.75, 1, -1, -0.75]


@pytest.mark.parametrize(
    ("name", "theirs", "options", "ignored"),
    [
        ("ADOPT", "Adopt", {"decoupled": True}, "decoupled"),
        ("AdaBelief", "AdaBelief", {}, "rectify"),
        ("Adan", "Adan", {"caution": True}, "caution"),
        ("LAMB", "Lamb", {}, "always_adapt"),
    ],
)
@pytest.mark.integration
def test_a_checkpoint_of_timms_warns_of_options_that_are_not_read(name, theirs, options, ignored):
    torch = pytest.importorskip("torch")
    if not peers.installed("timm"):
        pytest.skip("needs timm")
    from fusestep.optim import torch as drop_ins

    params = [torch.ones(2, 2)]
    with pytest.warns(UserWarning, match=f"other values of \\['{ignored}'\\]"):
        getattr(drop_ins, name)(params).load_state_dict(
            peers.from_timm(theirs.lower(), theirs)(params, **options).state_dict()
        )


def test_a_programs_own_names_keep_their_meaning(tmp_path):
    own = """
        @kernels.algorithm(lambda o, progress: (o.cautious_decay,), lambda p, g, s, c: (p - c[0], s))
        def adabelief(param, grad, *, step, lr=1.0, cautious_decay=3.0): ...
        class AdaBelief(optim.Optimizer, kernel=adabelief): ...
    """
    optim.AdaBelief().save(tmp_path / "ours")
    python(own + '    AdaBelief(cautious_decay=5).save("theirs")', cwd=tmp_path)
    check = """    optim.load("theirs").step(param := np.zeros(1), np.ones(1))
        assert param == -5 and type(optim.load("ours")) is optim.AdaBelief
        assert type(optim.from_config({"class": "AdaBelief", "options": {}})) is AdaBelief
    """
    python(own + check, cwd=tmp_path)
    assert "define or import yours first" in python('optim.load("theirs")', cwd=tmp_path, status=1)
    assert type(optim.from_config({"class": "Adan", "options": {}})) is optim.Adan
