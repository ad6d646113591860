"""Several torch classes as one optimizer."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")

from fusestep import optim  # noqa: E402
from fusestep.optim import torch as drop_ins  # noqa: E402
from fusestep.optim.torch import AdamW, Muon, Partition  # noqa: E402
from support.torch_runs import advance, params_of, tensors, through_a_file  # noqa: E402


class Transformer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.place = torch.nn.Embedding(11, 32), torch.nn.Parameter(torch.randn(8, 32))
        self.block = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
        self.head = torch.nn.Linear(32, 11)

    def loss(self, step):
        """It learns to reverse its input."""
        tokens = torch.randint(11, (16, 8), generator=torch.Generator().manual_seed(step))
        logits = self.head(self.block(self.embed(tokens) + self.place))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flip(1).flatten())

    def optimizers(self, library):
        matrices = {param for param in self.block.parameters() if param.ndim == 2}
        own, others = ([p for p in self.parameters() if (p in matrices) == side] for side in (True, False))
        return [library.Muon(own, lr=0.02), library.AdamW(others, lr=0.01)]


def train(model, opts, steps, clips=False):
    losses = []
    for step in steps:
        losses.append((loss := model.loss(step)).item())
        loss.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for opt in opts:
            opt.step()
        model.zero_grad()
    return losses


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_a_transformer_learns_as_with_torchs_two_optimizers():
    ours, theirs = Transformer(), Transformer()
    found = train(ours, [Partition(ours.optimizers(drop_ins), clip_norm=0.5)], range(60))
    expected = train(theirs, theirs.optimizers(torch.optim), range(60), clips=True)
    assert found == pytest.approx(expected, rel=0.03, abs=0.01) and found[-1] < found[0] / 10


def by_file(model, opt, make):
    (new := make(model)).load_state_dict(through_a_file(opt.state_dict()))
    return model, new


def by_flattened_checkpoint(model, opt, make):
    from torch.distributed.checkpoint import state_dict as distributed

    how = distributed.StateDictOptions(flatten_optimizer_state_dict=True)
    saved = through_a_file(distributed.get_optimizer_state_dict(model, opt, options=how))
    distributed.set_optimizer_state_dict(model, new := make(model), saved, options=how)
    return model, new


def by_pickle(model, opt, make):
    return pickle.loads(pickle.dumps((model, opt)))


def by_deepcopy(model, opt, make):
    return copy.deepcopy((model, opt))


@pytest.mark.parametrize("route", [by_file, by_flattened_checkpoint, by_pickle, by_deepcopy])
@pytest.mark.parametrize("options", [{}, {"clip_norm": 0.5, "accumulate": 2, "ema": 0.5}], ids=str)
def test_it_resumes_bit_for_bit(route, options):
    def make(model):
        return Partition(model.optimizers(drop_ins), **options)

    whole, model = Transformer(), Transformer()
    train(whole, [make(whole)], range(6))
    train(model, [opt := make(model)], range(3))
    model, opt = route(model, opt, make)
    train(model, [opt], range(3, 6))
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)


def parts(*names):
    shapes = [(3, 4), (5, 2)]
    return [
        getattr(drop_ins, name)([*map(torch.nn.Parameter, tensors(k, shapes=shapes))], lr=0.1)
        for k, name in enumerate(names)
    ]


def test_each_part_steps_and_keeps_its_state_as_it_would_alone():
    names = ("NAdam", "SGD", "Prodigy", "ASGD", "Muon")
    opt, alone = Partition(parts(*names)), parts(*names)
    for step in range(4):
        advance(opt, [step])
        for param, other in zip(params_of(opt), (p for own in alone for p in params_of(own)), strict=True):
            other.grad = param.grad
        for own in alone:
            own.step()
        saved, opt = through_a_file(opt.state_dict()), copy.deepcopy(opt)
        opt.load_state_dict(saved)
    found = [(param, opt.state.get(param, {})) for param in params_of(opt)]
    expected = [(param, own.state.get(param, {})) for own in alone for param in params_of(own)]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert opt.d == opt.param_groups[2]["d"] == alone[2].d and "d" not in opt.param_groups[0]


def test_its_groups_are_those_of_its_parts_and_the_skip_is_the_wholes():
    own = parts("Muon", "AdamW")
    opt = Partition(iter(own), loss_scale=optim.DynamicScale(4), bounds=(-9, 9))
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
    opt.load_state_dict(advance(opt, [0, 1], scheduler).state_dict())
    assert all(part.param_groups[0] is group for part, group in zip(own, opt.param_groups, strict=True))
    assert [(group["lr"], group["bounds"]) for group in opt.param_groups] == [(0.025, (-9, 9))] * 2
    before = copy.deepcopy(params_of(opt))
    params_of(opt)[-1].grad[0, 0] = torch.inf
    opt.step()
    assert not opt.result.applied and opt.loss_scale == 2
    torch.testing.assert_close(params_of(opt), before, rtol=0, atol=0)
    for group in opt.param_groups:
        group["clip_norm"], group["loss_scale"] = 1e-30, None
    opt.add_param_group({"params": [torch.nn.Parameter(torch.ones(2).double())], "part": 1, "lr": 0.5})
    assert advance(opt, [2]).result.grad_norms.keys() == {"0/0", "0/1", "1/0", "1/1", "2/0"}
    assert own[1].param_groups[1]["params"][0].tolist() == pytest.approx([0.995] * 2)


def test_refusals():
    (muon,), (stepped,), vector = parts("Muon"), parts("SGD"), torch.nn.Parameter(torch.ones(2))
    stepped.param_groups[0]["momentum"], vector.grad = 0.5, torch.ones(2)
    for action, cause in [
        (lambda: Partition([]), "a list of optimizers"),
        (lambda: Partition([muon, torch.optim.SGD([vector])]), "part 1, a SGD, must be one of"),
        (lambda: Partition([muon, advance(stepped, [0])]), "has state"),
        (lambda: Partition([muon, AdamW([vector], clip_norm=1)]), "clip_norm, which belongs to the whole"),
        (lambda: Partition([muon, AdamW(params_of(muon))]), "more than one parameter group"),
        (lambda: Partition([muon, *parts("ScheduleFreeAdamW")]), "needs eval"),
        (lambda: Partition([muon], clip_norm=-1), "clip_norm must be above 0"),
        (lambda: Partition([muon], lr=1), "no option 'lr'"),
        (lambda: Muon([vector]).step(), r"fusestep\.optim\.torch\.Partition"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            action()
    opt, swapped = Partition([muon, *parts("AdamW")]), advance(Partition(parts("AdamW", "Muon")), [1])
    for action, cause in [
        (muon.step, "a part of a Partition"),
        (lambda: opt.add_param_group({"params": [vector]}), 'needs "part"'),
        (lambda: opt.load_state_dict(swapped.state_dict()), "another optimizer's"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            action()


def test_a_group_may_opt_out_and_a_part_takes_no_more_groups():
    params = [torch.ones(2) for _ in range(3)]
    part = drop_ins.AdamW([{"params": params[0], "bounds": None}, {"params": params[1]}])
    opt = drop_ins.Partition([part], bounds=(0, 1))
    assert [group["bounds"] for group in opt.param_groups] == [None, (0, 1)]
    with pytest.raises(TypeError, match="part of a Partition"):
        part.add_param_group({"params": params[2]})
