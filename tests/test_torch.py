"""The torch classes, beside torch's own."""

import copy
import inspect
import io
import pickle
import weakref
from unittest import mock

import numpy as np
import pytest

from fusestep import optim
from support import adabelief, devices
from support.algorithms import ALGORITHMS, where
from support.lessons import lessons

torch = pytest.importorskip("torch")
from torch.optim import lr_scheduler  # noqa: E402
from torch.optim.optimizer import register_optimizer_step_pre_hook  # noqa: E402

from fusestep.optim import torch as twins  # noqa: E402

TORCHS = [row.name for row in where(in_torch=True)]


def test_the_table_names_every_twin_and_those_that_torch_has():
    assert ALGORITHMS.keys() == set(twins.__all__) - {"adapt"}
    assert [name for name in ALGORITHMS if hasattr(torch.optim, name)] == TORCHS


def tensors(seed, dtype=torch.float64, shapes=((3, 4), (5,), ())):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes]


def parameters(dtype=torch.float64, name=None):
    shapes = [((3, 4), (5, 2), (1, 3))] if name and ALGORITHMS[name].multiplies_matrices else []
    return [torch.nn.Parameter(tensor) for tensor in tensors(0, dtype, *shapes)]


@pytest.fixture(autouse=True)
def muon_at_full_precision(request, monkeypatch):
    """torch's iterates in bfloat16."""
    if "Muon" in request.node.name:
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


def params_of(opt):
    return [param for group in opt.param_groups for param in group["params"]]


def advance(opt, steps, scheduler=None):
    for step in steps:
        params = params_of(opt)
        grads = tensors(step + 1, params[0].dtype, [param.shape for param in params])
        for place, (param, grad) in enumerate(zip(params, grads, strict=True)):
            param.grad = None if (place, step % 3) == (1, 0) else grad
        opt.step()
        if scheduler:
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return opt


def assert_alike(ours, theirs, tolerance=1e-12):
    for own, other in zip(params_of(ours), params_of(theirs), strict=True):
        torch.testing.assert_close(own, other, rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(
            *(opt.state.get(p, {}) for opt, p in ((ours, own), (theirs, other))),
            rtol=tolerance,
            atol=tolerance,
            check_dtype={"mu_product", "eta"}.isdisjoint(ours.state.get(own, ())),
        )


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def tolerance_of(name, dtype=torch.float64):
    if dtype in (torch.float32, torch.complex64):
        return 1e-5
    return 1e-7 if ALGORITHMS[name].torch_rounds else 1e-12


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", TORCHS)
def test_every_configuration_in_torchs_own_table(name, dtype):
    pytest.importorskip("expecttest", reason="needs the `trainer` extra")
    from torch.testing._internal import common_optimizers as table

    (info,) = [info for info in table.optim_db if info.optim_cls.__name__ == name]
    if dtype.is_complex and not info.supports_complex:
        with pytest.raises(TypeError, match="works on real matrices"):
            advance(getattr(twins, name)(parameters(dtype, name)), [0])
        return
    configs = [own.kwargs for own in info.optim_inputs_func(device="cpu", dtype=dtype)]
    everyway = table._get_optim_inputs_including_global_cliquey_kwargs(
        "cpu", dtype, info, ("differentiable",)
    )
    assert len(configs) >= 4
    for options in configs + [own.kwargs for own in everyway]:
        ours = advance(getattr(twins, name)(parameters(dtype, name), **options), range(8))
        plain = {key: value for key, value in options.items() if key not in ("foreach", "fused")}
        theirs = advance(getattr(torch.optim, name)(parameters(dtype, name), **plain), range(8))
        has_tensors = any(map(torch.is_tensor, torch.utils._pytree.tree_leaves(options)))
        assert_alike(ours, theirs, max(tolerance_of(name, dtype), 1e-6 * has_tensors))


@pytest.mark.parametrize("name", TORCHS)
def test_the_arguments_and_groups_are_torchs(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (twins, torch.optim))
    assert [(p.name, p.kind, p.default) for p in ours.values()][: len(theirs)] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]
    assert "clip_norm" in ours
    groups = [
        getattr(module, name)(parameters(name=name)).state_dict()["param_groups"]
        for module in (twins, torch.optim)
    ]
    assert groups[0] == groups[1]


SCHEDULERS = {
    "LambdaLR": {"lr_lambda": lambda n: 1 / (1 + n)},
    "MultiplicativeLR": {"lr_lambda": lambda n: 0.9},
    "StepLR": {"step_size": 2},
    "MultiStepLR": {"milestones": [2, 5]},
    "ConstantLR": {},
    "LinearLR": {},
    "ExponentialLR": {"gamma": 0.8},
    "PolynomialLR": {"power": 2},
    "CosineAnnealingLR": {"T_max": 4},
    "CosineAnnealingWarmRestarts": {"T_0": 3},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2},
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 10},
    "ReduceLROnPlateau": {"patience": 1},
    "SequentialLR": {"milestones": [3]},
    "ChainedScheduler": {},
    "SWALR": {"swa_lr": 0.01},
}


def scheduler_for(opt, kind):
    options = SCHEDULERS[kind]
    if kind in ("SequentialLR", "ChainedScheduler"):
        options = options | {
            "schedulers": [scheduler_for(opt, part) for part in ("LinearLR", "ExponentialLR")]
        }
    return getattr(torch.optim.swa_utils if kind == "SWALR" else lr_scheduler, kind)(optimizer=opt, **options)


@pytest.mark.parametrize(
    "rate", [float, lambda lr: torch.tensor(lr, dtype=torch.float64)], ids=["float", "tensor"]
)
@pytest.mark.parametrize("name", ["SGD", "AdamW", "NAdam", "RMSprop"])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_every_scheduler(kind, name, rate):
    assert SCHEDULERS.keys() >= set(lr_scheduler.__all__) - {"LRScheduler"}

    def run(module):
        first, *rest = parameters()
        opt = getattr(module, name)([{"params": first}, {"params": rest, "lr": rate(0.02)}], rate(0.05))
        return advance(opt, range(9), scheduler_for(opt, kind))

    assert_alike(run(twins), run(torch.optim), tolerance_of(name))


def test_a_scheduler_costs_no_plan():
    opt = twins.AdamW(parameters())
    scheduler = scheduler_for(opt, "OneCycleLR")
    advance(opt, range(3), scheduler)
    with lessons() as learnt, mock.patch("fusestep.optim.stepper.Stepper.assign") as assign:
        advance(opt, range(3, 9), scheduler)
    assert not learnt and not assign.called


def one(value=1.0, grad=1.0, dtype=torch.float64):
    param = torch.nn.Parameter(torch.tensor([value], dtype=dtype))
    param.grad = torch.tensor([grad], dtype=dtype)
    return param


def test_groups_are_live_after_loading():
    param = one()
    first, second = (twins.AdamW([param], lr, weight_decay=0) for lr in (0.1, 0.5))
    first.step()
    second.load_state_dict(first.state_dict())
    assert second.param_groups[0]["lr"] == 0.1
    second.param_groups[0]["lr"] = 0.01
    second.step()
    assert param.item() == pytest.approx(0.89) and first.state[param]["step"] == 1


def test_any_option_in_a_group_may_be_edited():
    def run(module):
        opt = module.Adam(parameters(), 0.1)
        group = opt.param_groups[0]
        for step, (key, value) in enumerate(
            [
                ("weight_decay", 0.1),
                ("maximize", True),
                ("weight_decay", 0),
                ("betas", [0.5, 0.6]),
                ("lr_scale", 9),
            ]
        ):
            advance(opt, [step])
            group[key] = value
        group["betas"][0] = 0.2
        advance(opt, [5])
        opt.param_groups = [group | {"eps": 0.5}]
        return advance(opt, [6])

    assert_alike(run(twins), run(torch.optim))


def test_a_closure_runs_once_first_and_with_gradients():
    param = one()
    opt = twins.SGD([param], 0.1)

    def closure():
        opt.zero_grad()
        (loss := param.square().sum()).backward()
        return loss

    with torch.no_grad():
        assert opt.step(spy := mock.Mock(side_effect=closure)) == 1
    assert param.item() == pytest.approx(0.8) and spy.call_count == 1


def test_hooks():
    opt, calls = twins.Adam(parameters(torch.bfloat16)), []
    for kind in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            getattr(opt, f"register_{kind}_{when}_hook")(
                lambda *given, key=(kind, when): calls.append((key, given))
            )
    opt.load_state_dict(advance(opt, [1]).state_dict())
    assert [key for key, _ in calls] == [
        (k, w) for k in ("step", "state_dict", "load_state_dict") for w in ("pre", "post")
    ]
    assert calls[4][1][1]["state"][0]["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize("name", ["Adam", "NAdam", "SGD"])
def test_the_state_and_the_parameters_may_be_edited(name):
    slot = "momentum_buffer" if name == "SGD" else "exp_avg"

    def run(module):
        first, second, third = parameters()
        opt = getattr(module, name)(
            [first, second], 0.1, **{"momentum": 0.5, "dampening": 0.5} if name == "SGD" else {}
        )
        advance(opt, range(2)).add_param_group({"params": third, "lr": 0.3})
        advance(opt, [2]).state[first][slot].mul_(2)
        opt.state[second][slot] = torch.ones_like(second)
        opt.state[third][slot].data = torch.tensor(5.0, dtype=torch.float64)
        if name != "SGD":
            opt.state[first]["step"] += 7
            opt.state[second]["step"] = torch.tensor(4.0)
        del advance(opt, [4]).state[second]
        # As Gaussian splatting grows a tensor.
        entry, grown = advance(opt, [5]).state.pop(first), torch.nn.Parameter(first.detach().repeat(2, 1))
        entry.update({key: value.repeat(2, 1) for key, value in entry.items() if value.ndim})
        opt.param_groups[0]["params"][0], opt.state[grown] = grown, entry
        advance(opt, [7])
        snapshot = copy.deepcopy(opt)
        opt.state.clear()
        return snapshot, advance(opt, [8])

    for ours, theirs in zip(run(twins), run(torch.optim), strict=True):
        assert_alike(ours, theirs, tolerance_of(name))


def test_a_tensor_with_a_gradient_is_stepped_even_if_frozen():
    params = [one().requires_grad_(False), torch.ones(1, dtype=torch.int8)]
    twins.SGD(params, 0.25).step()
    assert params[0].item() == 0.75


@pytest.mark.parametrize("name", TORCHS)
def test_a_run_moves_to_torchs_class_and_back(name):
    options = {"lr": 0.1} | ({"momentum": 0.5, "dampening": 0.5} if name == "SGD" else {})
    params = parameters(name=name)
    opt = advance(getattr(torch.optim, name)(params, **options), range(1))
    for turn, module in enumerate((twins, torch.optim, twins)):
        saved, opt = through_a_file(opt.state_dict()), getattr(module, name)(params)
        opt.load_state_dict(saved)
        advance(opt, range(1 + 2 * turn, 3 + 2 * turn))
    assert_alike(
        opt,
        advance(getattr(torch.optim, name)(parameters(name=name), **options), range(7)),
        tolerance_of(name),
    )


FEATURES = {
    "defaults": {},
    "stochastic": {"rounding": "stochastic", "state_dtype": torch.bfloat16, "seed": 3},
    "everything": {
        "lr": optim.schedules.cosine(0.1, 9),
        "accumulate": 2,
        "ema": 0.5,
        "bounds": (-1, None),
        "clip_norm": 1,
        "loss_scale": optim.DynamicScale(4, interval=2),
    },
}
WAYS = {"pickle": lambda opt: pickle.loads(pickle.dumps(opt)), "deepcopy": copy.deepcopy}


@pytest.mark.parametrize("way", ["file", *WAYS])
@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("name", ["AdamW", "NAdam", "SGD", "AdaBelief", "Adafactor", "Prodigy"])
def test_a_bfloat16_run_resumes_to_the_same_bits(name, features, way):
    cls = twins.adapt(getattr(optim, name, adabelief.AdaBelief))
    straight = advance(cls(parameters(torch.bfloat16), **FEATURES[features]), range(9))
    opt = cls(parameters(torch.bfloat16), **FEATURES[features])
    for step in range(9):
        if way == "file":
            saved, opt = through_a_file(opt.state_dict()), cls(params_of(opt), **FEATURES[features])
            opt.load_state_dict(saved)
        opt = advance(WAYS[way](opt) if way in WAYS else opt, [step])
    assert_alike(opt, straight, tolerance=0)
    assert opt.loss_scale == straight.loss_scale and type(opt) is cls


def test_prodigys_step_size_can_be_read():
    opt = twins.Prodigy(parameters(), d0=0.01)
    assert opt.d == 0.01 and not hasattr(twins.Adam(parameters()), "d")
    assert advance(opt, [1] * 9).d == float(opt.state[params_of(opt)[0]]["d"]) > 0.01


def test_bfloat16_state_from_torchs_class_and_a_residual_that_it_spoiled():
    params = parameters(torch.bfloat16)
    ours, theirs = advance(twins.Adam(params), range(2)), torch.optim.Adam(params)
    assert {own.dtype for own in ours.state[params[0]].values()} == {torch.float32, torch.int16}
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    ours.load_state_dict(through_a_file(advance(theirs, [2]).state_dict()))
    assert "residual" not in ours.state[params[0]]
    assert advance(ours, [3]).state[params[0]]["step"] == 4


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_twin_has_the_bits_of_its_class(name):
    options = {"lr": 0.1, "clip_norm": 1, "ema": 0.5, "accumulate": 2, "bounds": (-1, 1), "weight_decay": 0.1}
    twin, core, params = (
        getattr(twins, name)(parameters(name=name), **options),
        getattr(optim, name)(**options),
        parameters(name=name),
    )
    for step in range(6):
        result = core.step([params], [[p.grad for p in params_of(advance(twin, [step]))]])
        assert (twin.result.applied, twin.result.grad_norms) == (result.applied, result.grad_norms)
    with twin.averaged(), core.averaged([params]):
        torch.testing.assert_close(params_of(twin), params, rtol=0, atol=0)
    torch.testing.assert_close(params_of(twin), params, rtol=0, atol=0)


def test_our_options_outlast_a_state_dict_of_torchs():
    opt = twins.AdamW([param := one(grad=10)], 1, clip_norm=1)
    opt.load_state_dict(torch.optim.Adam([param], 0.1, weight_decay=0.5).state_dict())
    opt.step()
    assert opt.state[param]["exp_avg"].item() == pytest.approx(0.1) and param.item() == pytest.approx(0.85)


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1}, {"accumulate": 2}])
@pytest.mark.parametrize("unscales", [False, True])
def test_a_grad_scaler_hands_over_its_scale(unscales, options):
    opt, plain = (twins.Adam(parameters(torch.float32), 0.1, eps=1, **options) for _ in range(2))
    scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=2)
    for step in range(7):
        for own in (opt, plain):
            own.zero_grad()
            loss = sum(param.square().sum() for param in params_of(own)) * (np.inf if step == 3 else 1)
            (scaler.scale(loss) if own is opt else loss).backward()
        if unscales:
            scaler.unscale_(opt)
        given = params_of(opt)[0].grad.clone()
        scaler.step(opt)
        scaler.update()
        torch.testing.assert_close(params_of(opt)[0].grad, given, equal_nan=True, rtol=0, atol=0)
        if step == 3:
            assert not opt.result.applied
        else:
            plain.step()
            assert opt.result.grad_norm == plain.result.grad_norm
    assert_alike(opt, plain, tolerance=0)
    assert scaler.get_scale() == 16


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

    assert_alike(run(twins), run(torch.optim))


def test_under_torch_compile_the_step_runs_eagerly():
    opt = twins.SGD([param := one()], 0.25, momentum=0.5)
    torch.compile(opt.step, backend="eager")()
    torch.compile(lambda: (param.grad.mul_(2), opt.step()), backend="eager")()
    assert param.item() == 1 - 0.25 - 0.25 * 2.5


def test_what_cannot_be_done_is_refused_when_it_is_made():
    first, second, _ = parameters()
    for make, message in (
        (lambda: twins.Adam([first], differentiable=True), "differentiable=True needs torch's own class"),
        (lambda: twins.Adam([first], groups={}), "pass param groups"),
        (lambda: twins.Adam([first], weight_decya=1), "did you mean 'weight_decay'"),
        (lambda: twins.Adam([{"params": first, "eps": -1}]), "eps must be"),
        (lambda: twins.SGD([{"params": first, "nesterov": True}]), "nesterov"),
        (
            lambda: twins.Adam([{"params": first}, {"params": second, "clip_norm": 1}]),
            "clip_norm applies to the whole",
        ),
        (lambda: twins.adapt(torch.optim.Adam), "subclass of fusestep.optim.Optimizer"),
        (lambda: twins.adapt(type("Mine", (optim.Adam,), {"step": None})), "step of its own"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            make()


def test_a_refusal_changes_nothing():
    opt = advance(twins.Adam(parameters()), range(2))
    other_shapes = advance(twins.Adam(parameters()[::-1], 0.5), [1]).state_dict()
    other_kind = advance(torch.optim.Adamax(parameters(), 0.5), [1]).state_dict()
    before = copy.deepcopy(opt)
    for saved, message in ((other_shapes, "has shape"), (other_kind, "another optimizer's")):
        with pytest.raises(ValueError, match=message):
            opt.load_state_dict(saved)
    with pytest.raises(ValueError, match="lr must be"):
        opt.add_param_group({"params": one(), "lr": -1})
    opt.param_groups[0]["lr"] = float("nan")
    with pytest.raises(ValueError, match="lr must be finite"):
        opt.step()
    opt.param_groups[0]["lr"] = 1e-3
    assert_alike(advance(opt, [2]), advance(before, [2]), tolerance=0)


def test_state_that_is_moved_or_dropped_is_freed_at_once():
    opt, twin = (advance(twins.Adam(parameters()), range(1, 3)) for _ in range(2))
    first, second, _ = params_of(opt)
    alive = [
        weakref.ref(own) for own in (opt.state[first]["exp_avg"], opt.state[second]["exp_avg"], first.grad)
    ]
    moved, opt.state[first]["exp_avg"] = opt.state[first]["exp_avg"].clone(), None
    del opt.state[second], twin.state[params_of(twin)[1]]
    opt.zero_grad()
    assert [ref() for ref in alive] == [None] * 3
    opt.state[first]["exp_avg"] = moved
    assert_alike(advance(opt, [4]), advance(twin, [4]), tolerance=0)


def test_a_subclass_runs_each_hook_once_and_the_profiler_sees_the_step():
    class Mine(twins.SGD):
        def step(self, closure=None):
            return super().step(closure)

    for cls in (Mine, twins.SGD):
        with register_optimizer_step_pre_hook(hook := mock.Mock(return_value=None)):
            cls([one()]).step()
        assert hook.call_count == 1
    with torch.profiler.profile(acc_events=True) as profile:
        twins.SGD([one()]).step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]


def test_a_parameter_can_still_be_swapped():
    opt = twins.Adam([param := one()])
    opt.step()
    torch.utils.swap_tensors(param, one(5))  # As `model.to` may do. It refuses a tensor that has any.
    opt.step()
    assert param.item() == pytest.approx(4.999)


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
    opt, core = twins.NAdam([param], 0.1, **options), optim.NAdam(0.1, **options)
    for step in range(3):
        param.grad = grad = as_torch(gpu.full((2, 3), step + 1))
        driver.calls.clear()
        opt.step()
        assert not (step and driver.waits)
        core.step(expected, gpu.get(grad.memory))
    np.testing.assert_allclose(gpu.get(param.memory), expected, rtol=1e-6)
    assert opt.state[param]["step"] == 3 and opt.state[param]["exp_avg"].is_cuda
