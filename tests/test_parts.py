"""One step that is taken in parts: by hand, or from the hooks of torch's backward pass."""

import concurrent.futures
import copy
import pickle
import weakref

import numpy as np
import pytest

from fusestep import optim
from support import runs
from support.algorithms import where

FORMATS = [
    ("f4", {}),
    ("bfloat16", {"clip_tensor_norm": 3, "ema": 0.5}),
    ("bfloat16", {"state_dtype": "8bit", "rounding": "stochastic"}),
]
SHAPES = [(70, 64), *runs.MATRICES]


@pytest.mark.parametrize(
    ("algorithm", "dtype", "formats"),
    [
        pytest.param(
            row, dtype, formats, id=f"{row.name}-{k}", marks=[pytest.mark.integration] * (row.name != "AdamW")
        )
        for number, row in enumerate(where())
        for k, (dtype, formats) in enumerate(FORMATS)
        if row.name == "AdamW" or (k == number % len(FORMATS) and row.name != "Prodigy")
    ],
)
def test_the_parts_give_the_bits_of_a_whole_step(device, algorithm, dtype, formats):
    options = next(iter(algorithm.cases.values())) | formats | {"lr": optim.schedules.linear(0.1, 5)}
    options["groups"] = {"1": {"lr_scale": 2}}  # It matches no path of the first part.
    whole, expected = runs.take_steps(device, algorithm.cls(**options), SHAPES, dtype=dtype)
    opt, params = algorithm.cls(**options), [*map(device.put, runs.arrays(SHAPES, 99, dtype))]
    for step in range(4):
        grads = runs.arrays(SHAPES, step, dtype, 0.5)
        with opt.in_parts():
            for part in ([4], [3, 0], [], [1, 2]):
                assert opt.steps == step
                opt.step({k: params[k] for k in part}, {k: device.put(grads[k]) for k in part})
        opt = pickle.loads(pickle.dumps(opt)) if step == 1 else opt
    assert runs.bits(device, opt, params) == runs.bits(device, whole, expected)
    assert all(opt.state_dict()[key] == whole.state_dict()[key] for key in ("steps", "good_steps"))


@pytest.mark.parametrize(
    ("opt", "cause"),
    [
        (optim.Adam(clip_norm=1), "clip_norm needs all.*clip_tensor_norm"),
        (optim.Adam(loss_scale="dynamic"), "loss_scale needs all"),
        (optim.Adam(skip_nonfinite=True), "skip_nonfinite needs all"),
        (optim.Adam(accumulate=2), "accumulate keeps"),
        (optim.Partition({"*": optim.SGD(), "w": optim.Prodigy()}), "Prodigy needs all"),
    ],
)
def test_what_needs_all_the_gradients_is_refused(opt, cause):
    with pytest.raises(ValueError, match=cause), opt.in_parts():
        pytest.fail("the block was entered")


def test_refusals_inside_the_block_lose_nothing(device):
    opt, param, grad = optim.SGD(1), device.full(2, 0), device.full(2, 1)
    with opt.in_parts():
        opt.step({"a": param}, {"a": grad})
        for action, cause in [
            (
                lambda: opt.step({"b": grad, "a": param}, {"b": device.full(2, 1), "a": device.full(2, 1)}),
                "'a' has been stepped",
            ),
            (lambda: opt.step({"b": param}, {"b": grad}), "'a' and 'b' are one tied weight"),
            (opt.in_parts().__enter__, "still open"),
            (opt.state_dict, "cannot be saved"),
            (opt.reset, "cannot be replaced"),
        ]:
            with pytest.raises(ValueError, match=cause):
                action()
        opt.clip_norm = 1
        with pytest.raises(ValueError, match="clip_norm needs all"):
            opt.step({"b": grad}, {"b": param})
    assert (opt.steps, dict(opt.counts), *device.read(param), *device.read(grad)) == (
        1,
        {"a": 1},
        -1,
        -1,
        1,
        1,
    )


def test_a_block_counts_once_if_it_has_stepped_even_after_an_error():
    opt = optim.SGD(groups={"typo": {"lr": 0}})
    with opt.in_parts():
        pass
    with pytest.raises(KeyError), pytest.warns(UserWarning, match="'typo' matches no path"), opt.in_parts():
        opt.step(np.ones(1), np.ones(1))
        raise KeyError
    assert opt.steps == 1


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def network(torch, dtype="float32"):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64), torch.nn.Linear(64, 3)]
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).to(getattr(torch, dtype))


def loss_of(torch, model, seed):
    inputs = torch.randn(5, 64, generator=torch.Generator().manual_seed(seed))
    return model(inputs.to(model[0].weight.dtype)).square().mean()


def is_freed(param):
    return type(param.grad).__name__ == "SpentGradient"


def adamw(model, **options):
    from fusestep.optim.torch import AdamW

    return AdamW(model.named_parameters(), lr=0.01, **options)


def muon_and_nadam(model, **options):
    from fusestep.optim.torch import Muon, NAdam, Partition

    matrices, others = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
    return Partition([Muon(matrices, state_dtype="float32"), NAdam(others)], **options)


@pytest.mark.parametrize("make", [adamw, muon_and_nadam])
@pytest.mark.parametrize(("dtype", "options"), [("float32", {}), *FORMATS[1:]])
def test_stepping_in_the_backward_pass_gives_the_bits_of_the_plain_loop(torch, make, dtype, options):
    def run(in_backward):
        opt = make(model := network(torch, dtype), **options)
        scheduler = torch.optim.lr_scheduler.LinearLR(opt, 1, 0.1, 4)
        handle = in_backward and opt.step_in_backward()
        for step in range(5):
            loss_of(torch, model, step).backward()
            assert all(is_freed(param) == bool(in_backward and step < 4) for param in model.parameters())
            opt.step()
            scheduler.step()
            opt.zero_grad()
            if step == 1:
                opt.load_state_dict(opt.state_dict())
            if step == 3 and handle:
                handle.remove()
        return model.state_dict(), opt.state_dict()["state"]

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_only_the_last_of_several_backward_passes_steps(torch):
    def run(in_backward):
        opt = adamw(model := network(torch))
        for step in range(3):
            loss_of(torch, model, -step).backward()
            with opt.step_in_backward() if in_backward else torch.enable_grad():
                model[0](torch.ones(64)).sum().backward()  # The other layers' gradients are left for `step`.
            opt.step()
            opt.zero_grad()
        return model.state_dict(), opt.state_dict()["state"]

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


@pytest.mark.parametrize("is_alone", [True, False])
@pytest.mark.parametrize("change", ["reindex", "by hand", "add_param_group", "unfreeze"])
def test_a_parameter_that_comes_later_is_stepped_and_freed_too(torch, change, is_alone):
    def run(in_backward):
        params = torch.nn.ParameterList([torch.ones(5, 3), torch.ones(2)])
        params[0].requires_grad_(change != "unfreeze")
        opt = adamw(params)
        if in_backward:
            opt.step_in_backward()
        for step in range(5):
            if step == 1 and change == "unfreeze":
                params[0].requires_grad_()
            elif step == 1:
                old, params[0] = params[0], params[0].detach()[:2].clone()
                if change == "reindex":
                    opt.reindex(old, params[0], [0, 1])
                elif change == "by hand":
                    opt.param_groups[0]["params"][0] = params[0]
                else:
                    opt.add_param_group({"params": [("new", params[0])]})
            sum(param.square().sum() for param in params[: 1 if is_alone and step else 2]).backward()
            assert is_freed(params[0]) or step < 2 or not in_backward
            opt.step()
            if not in_backward:
                opt.zero_grad()
        return [*params]

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_a_later_optimizer_takes_over_the_backward_pass(torch):
    model = network(torch)
    first, second = adamw(model), adamw(model)
    first.step_in_backward()
    with second.step_in_backward():
        loss_of(torch, model, 0).backward()
        with pytest.raises(ValueError, match="another optimizer has taken over"):
            first.step()
        second.step()
    assert second.state and not first.state
    loss_of(torch, model, 0).backward()
    first.step()
    assert first.state and model[0].weight.grad is None


def test_mistakes_in_the_backward_pass(torch):
    with pytest.raises(ValueError, match="clip_norm needs all"):
        adamw(network(torch), clip_norm=1).step_in_backward()
    opt = adamw(model := network(torch))
    opt.step_in_backward()
    loss_of(torch, model, 0).backward()
    before = copy.deepcopy(model.state_dict())
    for action, cause in [
        (loss_of(torch, model, 1).backward, r"'3\.\w+' has been stepped already.*second backward pass"),
        (opt.state_dict, "still open"),
    ]:
        with pytest.raises(ValueError, match=cause):
            action()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    with pytest.raises(ValueError, match="has a gradient again"):
        opt.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    opt.zero_grad()
    loss_of(torch, model, 0).backward()
    opt.param_groups[0]["lr"] = 0.5
    with pytest.raises(ValueError, match="set it before the backward pass"):
        opt.step()


def test_the_hooks_do_not_keep_an_optimizer_alive(torch):
    opt = adamw(model := network(torch))
    opt.step_in_backward()
    opt = weakref.ref(opt)
    loss_of(torch, model, 0).backward()
    assert opt() is None and model[0].weight.grad is not None


def test_a_step_in_parts_reads_each_schedule_once_but_heeds_an_assignment(device):
    calls, params = [], {str(number): device.full(1, 0) for number in range(9)}
    groups = {path: {"lr_scale": lambda step: calls.append(step) or 2} for path in params}
    opt = optim.SGD(1, groups=groups)
    for rate_of_the_last in (None, None, 5):
        calls.clear()
        with opt.in_parts():
            for path, param in params.items():
                if path == "8" and rate_of_the_last:
                    opt.lr = rate_of_the_last
                opt.step({path: param}, {path: device.full(1, 1)})
        assert len(calls) == len(params) * (2 if rate_of_the_last else 1)
    assert [device.get(params[path])[0] for path in "78"] == [-6, -14]


def test_nobody_else_counts_or_steps_while_a_step_in_parts_is_open(device):
    opt, param, grad = optim.SGD(1), device.full(1, 0), device.full(1, 1)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with opt.in_parts():
            opt.step({"a": param}, {"a": grad})
            with pytest.raises(ValueError, match="the count cannot be set"):
                opt.steps = 100
            with pytest.raises(ValueError, match="another thread has a step in parts open"):
                pool.submit(opt.step, {"b": device.full(1, 0)}, {"b": grad}).result()
        pool.submit(opt.step, {"a": param}, {"a": grad}).result()
    assert (opt.steps, dict(opt.counts)) == (2, {"a": 2})
