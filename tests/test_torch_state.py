"""The torch classes' state and groups are edited, saved and loaded as torch's own are."""

import copy
import pickle
import weakref

import pytest

from fusestep import optim
from support import adabelief

torch = pytest.importorskip("torch")

from fusestep.optim import torch as drop_ins  # noqa: E402
from support.torch_runs import advance, assert_alike, one, parameters, params_of, through_a_file, tolerance_of  # noqa: E402


def test_groups_are_live_after_loading():
    param = one()
    first, second = (drop_ins.AdamW([param], lr, weight_decay=0) for lr in (0.1, 0.5))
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

    assert_alike(run(drop_ins), run(torch.optim))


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

    for ours, theirs in zip(run(drop_ins), run(torch.optim), strict=True):
        assert_alike(ours, theirs, tolerance_of(name))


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
    cls = drop_ins.adapt(getattr(optim, name, adabelief.AdaBelief))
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
    opt = drop_ins.Prodigy(parameters(), d0=0.01)
    assert opt.d == opt.param_groups[0]["d"] == 0.01 and not hasattr(drop_ins.Adam(parameters()), "d")
    assert advance(opt, [1] * 9).d == float(opt.state[params_of(opt)[0]]["d"]) > 0.01
    opt.add_param_group({"params": one()})
    opt.load_state_dict(opt.state_dict())
    assert [group["d"] for group in opt.param_groups] == [opt.d] * 2


def test_bfloat16_state_from_torchs_class_and_a_residual_that_it_spoiled():
    params = parameters(torch.bfloat16)
    ours, theirs = advance(drop_ins.Adam(params), range(2)), torch.optim.Adam(params)
    assert {own.dtype for own in ours.state[params[0]].values()} == {torch.float32, torch.int16}
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    ours.load_state_dict(through_a_file(advance(theirs, [2]).state_dict()))
    assert "residual" not in ours.state[params[0]]
    assert advance(ours, [3]).state[params[0]]["step"] == 4


def test_our_options_outlast_a_state_dict_of_torchs():
    opt = drop_ins.AdamW([param := one(grad=10)], 1, clip_norm=1)
    opt.load_state_dict(torch.optim.Adam([param], 0.1, weight_decay=0.5).state_dict())
    opt.step()
    assert opt.state[param]["exp_avg"].item() == pytest.approx(0.1) and param.item() == pytest.approx(0.85)


def test_a_refusal_changes_nothing():
    opt = advance(drop_ins.Adam(parameters()), range(2))
    other_shapes = advance(drop_ins.Adam(parameters()[::-1], 0.5), [1]).state_dict()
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
    opt, drop_in = (advance(drop_ins.Adam(parameters()), range(1, 3)) for _ in range(2))
    first, second, _ = params_of(opt)
    alive = [
        weakref.ref(own) for own in (opt.state[first]["exp_avg"], opt.state[second]["exp_avg"], first.grad)
    ]
    moved, opt.state[first]["exp_avg"] = opt.state[first]["exp_avg"].clone(), None
    del opt.state[second], drop_in.state[params_of(drop_in)[1]]
    opt.zero_grad()
    assert [ref() for ref in alive] == [None] * 3
    opt.state[first]["exp_avg"] = moved
    assert_alike(advance(opt, [4]), advance(drop_in, [4]), tolerance=0)


def test_a_parameter_can_still_be_swapped():
    opt = drop_ins.Adam([param := one()])
    opt.step()
    torch.utils.swap_tensors(param, one(5))  # As `model.to` may do. It refuses a tensor that has any.
    opt.step()
    assert param.item() == pytest.approx(4.999)
