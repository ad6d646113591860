"""A torch class's 8-bit state, as code that expects torch's own moments reads, edits and saves it."""

import copy
import io
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import pytest

from support.processes import run

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp  # noqa: E402

from fusestep.optim.torch import Adam  # noqa: E402
from support.torch_runs import advance, assert_alike, params_of, through_a_file  # noqa: E402

SHAPE = (2000, 3)
MASK = torch.arange(6000).reshape(SHAPE) % 5 > 0


def stepped(steps=(1,), state_dtype="8bit", shape=SHAPE):
    return advance(Adam([torch.nn.Parameter(torch.ones(shape))], 0.1, state_dtype=state_dtype), steps)


def entry_of(opt):
    return opt.state[params_of(opt)[0]]


def values_of(moment):
    return torch.tensor(moment.tolist())


def assert_one_byte_a_value(opt):
    for name in ("exp_avg", "exp_avg_sq"):
        moment = entry_of(opt)[name]
        assert moment.shape == params_of(opt)[0].shape
        assert moment.codes.untyped_storage().nbytes() == moment.nbytes < 1.02 * moment.numel()


def test_it_shows_its_values():
    assert_one_byte_a_value(opt := stepped())
    for name in ("exp_avg", "exp_avg_sq"):
        moment = entry_of(opt)[name]
        values = values_of(moment)
        torch.testing.assert_close(values, entry_of(stepped(state_dtype=None))[name], rtol=0.13, atol=2e-5)
        for read in (
            lambda m: m.float().mean(),
            lambda m: m[700:900:3, 1],
            lambda m: m[MASK],
            lambda m: m.t().reshape(-1),
            lambda m: m.double(),
            lambda m: m[:0],
            lambda m: torch.cat([m, m]),
            lambda m: torch.tensor(m.numpy()),
        ):
            assert torch.equal(read(moment), read(values))


EDITS = {
    "rows": lambda m: m.__setitem__(torch.arange(0, 2000, 7), 0),
    "slice": lambda m: m.__setitem__(slice(80, 1999, 7), 0),
    "double": lambda m: m.mul_(2),
    "prune": lambda m: m.mul_(MASK),
    "data": lambda m: m.data.mul_(MASK),
    "new data": lambda m: setattr(m, "data", m.data * MASK),
    "moved data": lambda m: setattr(m, "data", m.data.clone().neg_()),
    "view": lambda m: m.view(-1)[300:5000].view(-1, 2).t()[1].zero_(),
    "foreach": lambda m: torch._foreach_mul_([m[0], m[1], *m[2:].chunk(2)], 0.5),
    "out": lambda m: torch.neg(m, out=m),
    "copy": lambda m: m[:1000].copy_(m[1000:]),
    "shared": lambda m: m.data.share_memory_().neg_(),
    "sent": lambda m: (ForkingPickler.dumps(m), m.neg_()),
    "inference": torch.inference_mode()(lambda m: m.to("cpu").reshape(-1)[5:].mul_(2)),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_changes_the_values_that_the_next_step_uses(name):
    opt = stepped([1, 2])
    twin = copy.deepcopy(opt)
    moment = entry_of(opt)["exp_avg"]
    expected = values_of(moment)
    EDITS[name](moment)
    EDITS[name](expected)
    # A value below 2**-15 of its block's greatest becomes 0.
    torch.testing.assert_close(values_of(moment), expected, rtol=0, atol=4e-5)
    entry_of(twin)["exp_avg"] = values_of(moment)
    assert_alike(advance(opt, [3]), advance(twin, [3]), tolerance=0)
    assert entry_of(opt)["exp_avg"] is moment
    assert_one_byte_a_value(twin)


@pytest.mark.parametrize(
    "copied",
    [torch.clone, copy.deepcopy, through_a_file, lambda m: pickle.loads(pickle.dumps(m))],
    ids=["clone", "deepcopy", "file", "pickle"],
)
def test_a_copy_is_independent_and_can_take_its_place(copied):
    opt = stepped()
    moment = entry_of(opt)["exp_avg"]
    entry_of(opt)["exp_avg"] = copied(moment).to("cpu", copy=True)
    assert_one_byte_a_value(opt)
    copied(moment).zero_()
    assert torch.equal(moment, entry_of(opt)["exp_avg"])
    moment.zero_()
    assert_alike(advance(opt, [2]), stepped([1, 2]), tolerance=0)


def test_a_view_of_some_rows_can_take_its_place():
    opt = stepped()
    (param,) = params_of(opt)
    expected = values_of(entry_of(opt)["exp_avg"])[100:]
    param.grad = None
    param.data = param.data[100:]
    entry_of(opt).update({name: entry_of(opt)[name][100:] for name in ("exp_avg", "exp_avg_sq")})
    param.grad = torch.zeros_like(param)
    opt.step()
    assert_one_byte_a_value(opt)
    torch.testing.assert_close(values_of(entry_of(opt)["exp_avg"]), 0.9 * expected, rtol=0.13, atol=4e-5)


def test_an_edit_that_it_cannot_hold_changes_nothing():
    moment = entry_of(stepped())["exp_avg_sq"]
    before = values_of(moment)
    with pytest.raises(ValueError, match="cannot be negative"):
        moment.neg_()
    with pytest.raises(TypeError, match="8-bit state does not support"):
        moment.t_()
    assert torch.equal(moment, before)


def test_reindex_refuses_a_parameter_whose_columns_were_cut():
    opt = stepped(shape=(128, 64))
    (param,) = params_of(opt)
    opt.reindex(param, param, torch.arange(128))
    param.data = param.data[:, :32].clone()
    with pytest.raises(ValueError, match="rows do not fit"):
        opt.reindex(param, param, torch.arange(128))


def test_a_state_dict_is_saved_without_a_copy_and_read_without_fusestep(tmp_path):
    opt = stepped(shape=(512, 512))
    saved = opt.state_dict()
    assert saved["state"][0]["exp_avg"].codes is entry_of(opt)["exp_avg"].codes
    torch.save(saved, file := tmp_path / "opt.pt")
    assert file.stat().st_size < 2.1 * 512 * 512
    run(sys.executable, "-c", f"import torch; torch.load({str(file)!r})")


def test_a_state_dict_loads_into_torchs_class():
    opt = stepped()
    theirs = torch.optim.Adam([torch.nn.Parameter(params_of(opt)[0].detach().clone())])
    theirs.load_state_dict(copy.deepcopy(opt.state_dict()))
    assert type(entry_of(theirs)["exp_avg_sq"]) is torch.Tensor
    torch.testing.assert_close(
        params_of(advance(theirs, [2])), params_of(advance(opt, [2])), rtol=0, atol=0.03
    )


def test_saved_bytes_may_be_put_straight_into_the_state():
    opt = stepped()
    torch.save(opt.state_dict(), file := io.BytesIO())
    entry_of(opt).update(torch.load(io.BytesIO(file.getvalue()))["state"][0])
    assert_alike(advance(opt, [2]), stepped([1, 2]), tolerance=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("first", "second"), [("8bit", "8bit"), ("8bit", "float32"), ("float32", "8bit")])
def test_a_distributed_checkpoint_moves_between_formats(tmp_path, first, second, is_async):
    source = stepped([1, 2], first)
    target = stepped([3], second)
    if is_async:
        dcp.async_save(source.state_dict()["state"], checkpoint_id=tmp_path).result()
    else:
        dcp.save(source.state_dict()["state"], checkpoint_id=tmp_path)
    dcp.load((saved := target.state_dict())["state"], checkpoint_id=tmp_path)
    target.load_state_dict(saved)
    rtol, atol = (0, 0) if first == "8bit" else (0.07, 4e-5)
    torch.testing.assert_close(entry_of(target), entry_of(source), rtol=rtol, atol=atol)
    assert (entry_of(target)["exp_avg"].nbytes < 7000) == (second == "8bit")
