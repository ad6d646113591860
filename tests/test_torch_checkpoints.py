"""Whatever a torch class saves loads, as if there had been no pause. Nothing else loads in silence."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch.distributed.checkpoint import state_dict as distributed  # noqa: E402
from torch.optim import lr_scheduler  # noqa: E402

from fusestep.optim import torch as drop_ins  # noqa: E402
from support.algorithms import every_algorithm  # noqa: E402
from support.torch_runs import advance, assert_alike, one, parameters, params_of, through_a_file  # noqa: E402


def resumed(opt, **options):
    other = type(opt)(params_of(opt), **options)
    other.load_state_dict(through_a_file(opt.state_dict()))
    return other


@every_algorithm()
@pytest.mark.parametrize("accumulate", [1, 2])
def test_looking_at_the_state_changes_nothing(algorithm, accumulate):
    options = [*algorithm.cases.values()][-1] | {"accumulate": accumulate}
    opt, unseen = (
        getattr(drop_ins, algorithm.name)(parameters(name=algorithm.name), **options) for _ in range(2)
    )
    distributed.get_optimizer_state_dict(torch.nn.ParameterList(params_of(opt)), opt)
    assert_alike(advance(opt, range(1, 5)), advance(unseen, range(1, 5)), tolerance=0)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Prodigy"])
def test_a_flattened_checkpoint_from_within_an_accumulation(name):
    cls, how = getattr(drop_ins, name), distributed.StateDictOptions(flatten_optimizer_state_dict=True)
    opt, straight = (advance(cls(parameters(), accumulate=2), range(1, 4)) for _ in range(2))
    (model := torch.nn.ParameterList(params_of(opt))).zero_grad()
    saved, opt = distributed.get_optimizer_state_dict(model, opt, options=how), cls(model, accumulate=2)
    distributed.set_optimizer_state_dict(model, opt, saved, options=how)
    assert_alike(advance(opt, range(4, 7)), advance(straight, range(4, 7)), tolerance=0)


@pytest.mark.parametrize("calls", [2, 3])
def test_state_deleted_under_accumulation(calls):
    opt, straight = (
        advance(drop_ins.Adam(parameters(), accumulate=2), range(1, 1 + calls)) for _ in range(2)
    )
    for own in (opt, straight):
        del own.state[params_of(own)[0]]
    assert_alike(advance(resumed(opt), range(4, 8)), advance(straight, range(4, 8)), tolerance=0)


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"skip_nonfinite": True}])
def test_state_made_ahead_of_the_first_step_does_not_count_as_one(options):
    param = one(grad=np.inf if "skip_nonfinite" in options else 1)
    (opt := drop_ins.SGD([param], 1, momentum=0.5, dampening=0.5, **options)).step()
    param.grad.fill_(1)
    resumed(opt).step()
    opt.step()
    assert param.item() == -1


def test_options_that_a_scheduler_has_left_out_of_range_load_and_only_a_step_refuses_them():
    opt = drop_ins.Adam([one()])
    scheduler = lr_scheduler.OneCycleLR(
        opt, 0.1, total_steps=20, anneal_strategy="linear", max_momentum=0.999
    )
    group = advance(opt, range(20), scheduler).param_groups[0]
    assert group["lr"] < 0 and group["betas"][0] > 1
    with pytest.raises(ValueError, match="lr must be"):
        (opt := resumed(opt)).step()
    opt.param_groups[0].update(lr=0.1, betas=(0.9, 0.99))
    assert advance(opt, [1]).state[params_of(opt)[0]]["step"] == 21


def test_numpys_numbers_are_saved_as_pythons():
    opt = drop_ins.Adam([one()], state_dtype=np.float32)
    advance(opt, range(2), lr_scheduler.LambdaLR(opt, lambda step: np.cos(step)))
    opt.param_groups[0].update(betas=(np.float32(0.5), 0.9), epoch=np.int64(3))
    assert resumed(opt).param_groups[0] == opt.param_groups[0]


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_given_twice():
    param = one()
    opt = drop_ins.Adam([param, param], 0.1)
    for step in range(6):
        (opt := resumed(opt) if step == 3 else opt).step()
    assert param.item() == pytest.approx(0.4)


@pytest.mark.parametrize("calls", [2, 3])
def test_a_dynamic_scale_starts_afresh_on_an_unscaled_run(calls):
    opt = drop_ins.SGD([param := one()], 0.25, accumulate=2)
    for _ in range(calls):
        opt.step()
    opt = resumed(opt, loss_scale="dynamic")
    param.grad *= opt.loss_scale
    for _ in range(4 - calls):
        opt.step()
    assert (opt.loss_scale, param.item()) == (65536, 0.5)


@pytest.mark.parametrize("calls_train", [False, True])
def test_schedule_free_resumes_from_eval_mode(calls_train):
    opt = drop_ins.ScheduleFreeAdamW([param := one()], 0.1)
    for _ in range(3):
        opt.step()
    with opt.averaged(), pytest.raises(ValueError, match="saved inside `averaged`"):
        opt.state_dict()
    opt.eval()
    with (opt := resumed(opt)).averaged():
        assert param.item() == pytest.approx(0.8)
    if calls_train:
        opt.train()
    opt.step()
    assert param.item() == pytest.approx(0.735)


def test_a_step_after_eval_is_refused_and_loses_nothing():
    opt, straight = (
        advance(drop_ins.ScheduleFreeAdamW(parameters(torch.bfloat16), 0.1), range(3)) for _ in range(2)
    )
    opt.eval()
    with pytest.raises(ValueError, match=r"call train\(\)"):
        advance(opt, [4])
    opt.train()
    assert_alike(advance(opt, [4]), advance(straight, [4]), tolerance=0)


def test_a_count_in_the_group_is_used_and_a_missing_one_is_named():
    saved = torch.optim.Adam([param := one()], 0.1).state_dict()
    # These are the moments after a thousand gradients of 1.
    saved["state"][0] = {
        "exp_avg": torch.ones_like(param),
        "exp_avg_sq": torch.full_like(param, 1 - 0.999**1000),
    }
    with pytest.raises(ValueError, match='no "step"'):
        drop_ins.Adam([param]).load_state_dict(saved)
    saved["param_groups"][0]["step"] = 1000  # Apex keeps it here.
    (opt := drop_ins.Adam([param])).load_state_dict(saved)
    opt.step()
    assert param.item() == pytest.approx(0.9)


def test_8_bit_state_of_another_shape_is_refused():
    wide, tall = (
        drop_ins.Adam([torch.nn.Parameter(torch.ones(shape))], state_dtype="8bit")
        for shape in ((64, 128), (128, 64))
    )
    with pytest.raises(ValueError, match=r"has shape \(64, 128\)"):
        tall.load_state_dict(through_a_file(advance(wide, [1]).state_dict()))


@pytest.mark.parametrize("reloads", [False, True])
def test_an_average_starts_from_the_weights_of_its_first_step(reloads):
    model = torch.nn.ParameterList([param := torch.nn.Parameter(torch.zeros(1))])
    opt = drop_ins.Adam(model, 0, ema=0.999)
    distributed.get_optimizer_state_dict(model, opt)
    opt = resumed(opt) if reloads else opt
    param.data.fill_(5)
    assert advance(opt, [1]).state[param]["ema"] == 5
