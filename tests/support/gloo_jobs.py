"""What each of two processes runs for test_torch_tools.py: python -m support.gloo_jobs JOB."""

import copy
import functools
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

from fusestep import optim
from fusestep.optim import torch as drop_ins
from fusestep.optim.torch import AdamW, NAdam
from fusestep.optim.torch.spent import SpentGradient

from . import offload
from .algorithms import where
from .torch_runs import through_a_file

RANKS = 2
OF_THE_MODEL = {"clip_norm": 1, "loss_scale": "dynamic", "skip_nonfinite": True}


def network(dtype=torch.float64):
    """Its shards are uneven, and the last layer leaves one rank with nothing."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1)).to(dtype)


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model)


def fsdp(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))


def replicas(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (RANKS, 1), mesh_dim_names=("copies", "parts")))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def backward(model, opt, step, ranks, scale=lambda loss: loss):
    batches = [torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * step + rank)) for rank in ranks]
    opt.zero_grad()
    scale(model(torch.cat(batches).to(next(model.parameters()).dtype)).square().mean()).backward()


def matches_one_process(wrap, cls=AdamW):
    models = wrap(network()), network()
    opt, single = (cls(model.parameters(), 0.1, clip_norm=0.05) for model in models)
    for step in range(5):
        backward(models[0], opt, step, [dist.get_rank()])
        backward(models[1], single, step, range(RANKS))
        if step == 2:  # FSDP2 has it on one rank only.
            for model in models:
                grad = next(model.parameters()).grad
                if wrap is not fsdp or model is models[1] or dist.get_rank():
                    (grad.to_local() if isinstance(grad, DTensor) else grad)[-1, -1] = torch.inf
        opt.step()
        single.step()
        assert opt.result.applied == single.result.applied == (step != 2) and single.result.grad_norm > 0.05
        assert opt.result.grad_norms == pytest.approx(single.result.grad_norms, rel=1e-12)
    for ours, expected in zip(*(model.parameters() for model in models), strict=True):
        found = {name: whole(own) for name, own in (opt.state[ours] | {"param": ours}).items()}
        torch.testing.assert_close(found, single.state[expected] | {"param": expected}, rtol=0, atol=1e-12)


def sums_span_the_ranks(wrap):
    for row in where(takes_sums=True, needs_whole_matrices=False):
        matches_one_process(wrap, getattr(drop_ins, row.name))
    for row in where(needs_whole_matrices=True, multiplies_matrices=False):
        with pytest.raises(TypeError, match="needs whole matrices, which FSDP2 splits"):
            getattr(drop_ins, row.name)(wrap(network()).parameters())
    matrix = next((model := wrap(network())).parameters())
    opt = AdamW([matrix], bounds=(0, torch.ones(matrix.shape[1])))
    with pytest.raises(TypeError, match="is an array, which .* FSDP"):
        backward(model, opt, 0, [dist.get_rank()])
        opt.step()


def muon_and_lamb(params, lr, **options):
    params = list(params)
    matrices, others = ([param for param in params if param.ndim == rank] for rank in (2, 1))
    return drop_ins.Partition([drop_ins.Muon(matrices, lr), drop_ins.LAMB(others, lr)], **options)


def matrices_are_gathered(wrap):
    matches_one_process(wrap, muon_and_lamb)
    matches_one_process(wrap, functools.partial(muon_and_lamb, clip_tensor_norm=0.01))


def offloaded_shards_stay_on_the_cpu():
    """The same steps on a CPU mesh and on an accelerator's, whose gradients reach the hooks late."""

    def run(mesh, in_backward):
        params = [torch.nn.Parameter(offload.shard(param.detach(), mesh)) for param in network().parameters()]
        opt = muon_and_lamb(params, 0.1, ema=0.5)
        if in_backward:
            opt.step_in_backward()
        for _ in range(2):
            for param in params:
                grad = offload.shard(torch.randn(param.shape, dtype=param.dtype), mesh)
                if in_backward:
                    offload.deliver_late(param, grad)
                else:
                    param.grad = grad
            opt.step()
            opt.load_state_dict(opt.state_dict())
        slots = [slot for param in params for slot in opt.state[param].values() if isinstance(slot, DTensor)]
        assert len(slots) > len(params) and all(slot.is_cpu and slot.to_local().is_cpu for slot in slots)
        # This is how torch gathers a full state dict.
        return [tensor.detach().to(mesh.device_type).full_tensor().cpu() for tensor in (*params, *slots)]

    expected = run(init_device_mesh("cpu", (RANKS,)), False)
    with offload.accelerator(RANKS) as mesh:
        found = [run(mesh, in_backward) for in_backward in (False, True)]
    torch.testing.assert_close(found, [expected] * 2, rtol=0, atol=0)


def wide_network():
    """Only the whole of its first matrix is large enough for 8-bit state, and its shards are uneven."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 1101), torch.nn.Tanh(), torch.nn.Linear(1101, 1))


def steps_in_the_backward_pass(wrap):
    def run(make, in_backward):
        opt = make((model := wrap(wide_network())).parameters(), 0.01)
        if in_backward:
            opt.step_in_backward()
        norms = []
        for step in range(3):
            backward(model, opt, step, [dist.get_rank()])
            assert all(isinstance(param.grad, SpentGradient) == in_backward for param in model.parameters())
            norms.append(whole(torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf)))
            opt.step()
        return [*map(whole, model.parameters()), *norms]

    if wrap is ddp:
        with pytest.raises(ValueError, match="gradients that DDP"):
            run(AdamW, True)
        return
    for make in (functools.partial(AdamW, state_dtype="8bit", clip_tensor_norm=0.1), muon_and_lamb):
        torch.testing.assert_close(run(make, True), run(make, False), rtol=0, atol=0)


def eight_bits_resume(wrap):
    def run(wraps, state_dtype="8bit"):
        for number, own in enumerate(wraps):
            opt = AdamW((model := own(wide_network())).parameters(), 0.001, state_dtype=state_dtype)
            if number:
                saved = dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True))
                dcp.load(saved, checkpoint_id="eight bits")
                set_state_dict(model, opt, model_state_dict=saved["model"], optim_state_dict=saved["opt"])
            for step in range(6 // len(wraps) * number, 6 // len(wraps) * (number + 1)):
                backward(model, opt, step, [dist.get_rank()])
                opt.step()
            moment = opt.state[model[0].weight]["exp_avg"]
            assert moment.shape == model[0].weight.shape
            share = moment.to_local() if isinstance(moment, DTensor) else moment
            assert (share.nbytes < 1.02 * share.numel()) == (state_dtype == "8bit")
            dcp.save(
                dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True)),
                checkpoint_id="eight bits",
            )
        return whole(model[0].weight) - wide_network()[0].weight

    expected = run([wrap])
    assert torch.equal(run([wrap, wrap]), expected)
    # `replicas` has one shard of each tensor.
    for found in (run([wrap, replicas, wrap]), run([wrap], None)):
        assert 0 < (found - expected).norm() < 0.08 * expected.norm()


def eight_bits_move_between_forms(wrap):
    def started(wrap, state_dtype="8bit", steps=1):
        opt = AdamW((model := wrap(wide_network())).parameters(), 0.001, state_dtype=state_dtype)
        for step in range(steps):
            backward(model, opt, step, [0])
            opt.step()
        opt.zero_grad()
        return model, opt

    def moment_of(model, opt):
        return whole(opt.state[model[0].weight]["exp_avg"]).double()

    def unsharded(model):
        return model

    for first, second in ((wrap, unsharded), (unsharded, wrap)):
        for state_dtype in ("8bit", "float32"):
            source = started(first, state_dtype, 3)
            target = started(second)
            dcp.save(get_optimizer_state_dict(*source)["state"], checkpoint_id="moved")
            dcp.load((saved := get_optimizer_state_dict(*target))["state"], checkpoint_id="moved")
            set_optimizer_state_dict(*target, saved)
            rtol = 0 if state_dtype == "8bit" else 0.07
            expected = moment_of(*source)
            torch.testing.assert_close(
                moment_of(*target), expected, rtol=rtol, atol=expected.abs().max() / 2**14
            )

    form = StateDictOptions(full_state_dict=True)
    broadcast = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for first in (unsharded, wrap):
        source = started(first, steps=3)
        expected = moment_of(*source)
        for route, how in ((copy.deepcopy, form), (through_a_file, form), (copy.deepcopy, broadcast)):
            model, opt = started(wrap)
            set_optimizer_state_dict(
                model, opt, route(get_optimizer_state_dict(*source, options=form)), options=how
            )
            torch.testing.assert_close(
                moment_of(model, opt), expected, rtol=0, atol=expected.abs().max() / 2**14
            )
    saved = through_a_file(get_optimizer_state_dict(*started(unsharded), options=form))
    with pytest.raises(ValueError, match="8-bit state .* without broadcast_from_rank0"):
        set_optimizer_state_dict(*started(wrap), saved, options=broadcast)

    before = moment_of(model, opt)
    saved = through_a_file(opt.state_dict())  # Each rank saves its own share.
    opt.state[model[0].weight]["exp_avg"].mul_(2)
    assert torch.equal(moment_of(model, opt), 2 * before)
    opt.load_state_dict(saved)
    assert torch.equal(moment_of(model, opt), before)

    model, opt = started(unsharded)
    before = moment_of(model, opt)
    dist.all_reduce(opt.state[model[0].weight]["exp_avg"])
    assert torch.equal(moment_of(model, opt), RANKS * before)


def a_grad_scaler_skips_on_both(wrap):
    model, scaler = wrap(network(torch.float32)), torch.amp.GradScaler("cpu")
    opt = AdamW(model.parameters(), clip_norm=1)
    for step in range(3):
        backward(model, opt, step, [dist.get_rank()], scaler.scale)
        if step == 1 and dist.get_rank():
            next(model.parameters()).grad.to_local()[0, 0] = torch.nan
        scaler.step(opt)
        scaler.update()
        assert opt.result.applied == (step != 1)


def resumes_to_the_same_bits(wrap):
    features = {
        "clip_norm": 0.05,
        "ema": 0.5,
        "accumulate": 2,
        "loss_scale": optim.DynamicScale(4, interval=1),
    }

    def run(dtype, options, stop, form):
        model = wrap(network(dtype))
        opt = NAdam(model.parameters(), 0.1, **options)
        for step in range(6):
            if step == stop:
                saved = dict(zip(("model", "opt"), get_state_dict(model, opt, options=form), strict=True))
                if not form.full_state_dict:
                    dcp.save(saved, checkpoint_id="checkpoint")
                model = wrap(network(dtype))
                opt = NAdam(model.parameters(), 0.5, **options)
                if not form.full_state_dict:
                    saved = dict(zip(("model", "opt"), get_state_dict(model, opt, options=form), strict=True))
                    dcp.load(saved, checkpoint_id="checkpoint")
                saved = copy.deepcopy(saved)
                set_state_dict(
                    model, opt, model_state_dict=saved["model"], optim_state_dict=saved["opt"], options=form
                )
            backward(model, opt, step, [dist.get_rank()], lambda loss, opt=opt: loss * opt.loss_scale)
            opt.step()
        return get_state_dict(model, opt, options=StateDictOptions(full_state_dict=True))[0], [
            {name: whole(own) for name, own in entry.items()} for entry in opt.state_dict()["state"].values()
        ]

    for dtype, options, form in (
        (torch.bfloat16, {"clip_norm": 0.05}, StateDictOptions()),
        (torch.float32, {}, StateDictOptions(flatten_optimizer_state_dict=True)),
        (torch.bfloat16, {}, StateDictOptions(full_state_dict=True)),
        (torch.float32, features, StateDictOptions()),
    ):
        torch.testing.assert_close(
            run(dtype, options, 3, form), run(dtype, options, None, form), rtol=0, atol=0
        )


def under_zero(wrap):
    def run(cls, stop=None, **options):
        model = wrap(network())
        opt = ZeroRedundancyOptimizer(model.parameters(), cls, **options)
        for step in range(7):
            if step == stop:
                opt.consolidate_state_dict(0)
                dist.broadcast_object_list(saved := [opt.state_dict() if dist.get_rank() == 0 else None])
                opt = ZeroRedundancyOptimizer(model.parameters(), cls, **options)
                opt.load_state_dict(saved[0])
            opt.zero_grad()
            model(torch.full((3, 4), step - dist.get_rank(), dtype=torch.float64)).square().sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            opt.step()
        return model.state_dict()

    torch.testing.assert_close(run(AdamW, 3, lr=0.1), run(torch.optim.AdamW, lr=0.1), rtol=0, atol=1e-12)
    features = {"lr": optim.schedules.linear(0.1, 5), "accumulate": 2, "ema": 0.5}
    for stop in (3, 4):
        torch.testing.assert_close(run(NAdam, stop, **features), run(NAdam, **features), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"step size of Prodigy needs the whole model.*DDP alone"):
        run(drop_ins.Prodigy, lr=1)
    for name, value in OF_THE_MODEL.items():
        with pytest.raises(ValueError, match=f"{name} needs the whole model, but ZeroRed"):
            run(AdamW, **{name: value})
        opt = ZeroRedundancyOptimizer(network().parameters(), AdamW)
        opt.step()
        opt.param_groups[0][name] = value
        for _ in range(2):
            with pytest.raises(ValueError, match=f"{name} needs the whole model"):
                opt.step()


def under_fsdp1():
    def ready(use_orig_params, strategy=ShardingStrategy.FULL_SHARD):
        model = torch.nn.Linear(4, 1, bias=False)
        torch.nn.init.ones_(model.weight)
        model = FullyShardedDataParallel(
            model, sharding_strategy=strategy, device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        model(torch.tensor([1.0, 1, 7, 7])).sum().backward()
        return model, next(model.parameters())

    for use_orig_params in (False, True):
        model, param = ready(use_orig_params)
        for name, value in (OF_THE_MODEL | {"clip_tensor_norm": 1}).items():
            late = drop_ins.SGD([param], 0)
            late.step()
            setattr(late, name, value)
            for step in (
                drop_ins.SGD([param], 1, **{name: value}).step,
                drop_ins.Partition([drop_ins.SGD([param], 1)], **{name: value}).step,
                late.step,
                late.step,
                functools.partial(optim.SGD(1, **{name: value}).step, [param]),
            ):
                with pytest.raises(ValueError, match=f"{name} needs .* but FSDP1"):
                    step()
        for row in where(takes_sums=True):
            with pytest.raises(ValueError, match="but FSDP1"):
                getattr(drop_ins, row.name)([param], 1).step()
        with pytest.raises(TypeError, match=r"bounds\[1\] .* is an array, which .* FSDP"):
            drop_ins.SGD([param], 1, bounds=(0, torch.ones(2))).step()
        assert param.tolist() == [1, 1]
        model.clip_grad_norm_(1)
        drop_ins.SGD([param], 1).step()
        assert param.tolist() == pytest.approx([(0.9, 0.3)[dist.get_rank()]] * 2)
        model, param = ready(use_orig_params, ShardingStrategy.NO_SHARD)
        drop_ins.SGD([param], 1, clip_norm=1).step()
        assert param.flatten().tolist() == pytest.approx([0.9, 0.9, 0.3, 0.3])
        if use_orig_params:
            drop_ins.SGD([param], 0, bounds=(0, torch.tensor([0, 1, 0, 1]))).step()
            assert param.flatten().tolist() == pytest.approx([0, 0.9, 0, 0.3])


def _main(rank, jobs):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", Path("meeting").absolute().as_uri(), world_size=RANKS, rank=rank)
    for job in jobs:
        name, *wraps = job.split(":")
        globals()[name](*(globals()[wrap] for wrap in wraps))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(_main, (sys.argv[1:],), RANKS)
