"""Other code shares, moves and edits a torch class's state, and knows only what torch's would have there."""

import collections
import weakref

import pytest

from fusestep import optim

torch = pytest.importorskip("torch")

from fusestep.optim import torch as drop_ins  # noqa: E402
from support.torch_runs import advance, assert_alike, one, parameters, params_of, through_a_file, tolerance_of  # noqa: E402


@pytest.mark.parametrize("shares", ["the state", "the entry", "the tensors"])
@pytest.mark.parametrize("is_seeded", [False, True])
def test_workers_that_share_state_share_its_count(shares, is_seeded):
    param = one()
    first, *others = workers = [drop_ins.Adam([param], 0.1) for _ in range(3)]
    if is_seeded:
        first.state[param] = {"step": torch.zeros(1), "exp_avg": 0 * param.data, "exp_avg_sq": 0 * param.data}
    first.step()
    step = first.state[param]["step"]
    for opt in others:
        entry = first.state[param] if shares == "the entry" else dict(first.state[param])
        opt.state = first.state if shares == "the state" else {param: entry}
    for opt in (*others, *workers):
        opt.step()
    assert param.item() == pytest.approx(0.4) and step.item() == 6


def _step(opt):
    params_of(opt)[0].grad = torch.ones(1, dtype=torch.float64)
    opt.step()


@pytest.mark.parametrize("name", ["Adam", "NAdam"])
@pytest.mark.parametrize(
    "start",
    [
        pytest.param("fork", marks=pytest.mark.posix("fork")),
        pytest.param("spawn", marks=pytest.mark.integration),
    ],
)
def test_processes_share_state_that_is_in_shared_memory(name, start):
    opt, alone = (getattr(drop_ins, name)([one().share_memory_()], 0.1) for _ in range(2))
    opt.step()
    for tensor in opt.state[params_of(opt)[0]].values():
        tensor.share_memory_()
    (worker := torch.multiprocessing.get_context(start).Process(target=_step, args=(opt,))).start()
    worker.join()
    opt.step()
    for _ in range(3):
        alone.step()
    assert_alike(opt, alone, tolerance=0)


@pytest.mark.parametrize("name", ["Adam", "NAdam"])
def test_state_that_is_set_aside_or_swapped_keeps_its_count(name):
    def run(module):
        first, second = params = [one(), one(2)]
        opt = advance(getattr(module, name)(params, 0.1), range(5))
        aside, opt.state = opt.state, collections.defaultdict(dict)
        advance(opt, [5]).state = aside
        advance(opt, [7]).state[first], opt.state[second] = opt.state[second], opt.state[first]
        entry = advance(opt, [8]).state[first]
        entry.update({key: value.detach() for key, value in entry.items()})
        return advance(opt, [10, 11])

    assert_alike(run(drop_ins), run(torch.optim), tolerance_of(name))


def prune(opt, param, keep):
    """Do as Gaussian splatting does."""
    entry, pruned = opt.state.pop(param), torch.nn.Parameter(param.detach()[keep].clone())
    entry.update({name: entry[name][keep].clone() for name in ("exp_avg", "exp_avg_sq")})
    opt.param_groups[0]["params"][0], opt.state[pruned] = pruned, entry
    return pruned


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize("options", [{}, {"accumulate": 2}])
def test_a_pruned_weight_starts_its_residual_again(options, reloads):
    opt = advance(drop_ins.Adam(parameters(torch.bfloat16), 0.1, **options), [1, 2])
    pruned = prune(opt, params_of(opt)[0], [0, 2])
    if reloads:
        opt.load_state_dict(through_a_file(opt.state_dict()))
    entry = advance(opt, [4, 5]).state[pruned]
    assert entry["residual"].shape == (2, 4) and entry["step"] == 4 // options.get("accumulate", 1)


def test_an_average_that_was_not_pruned_with_its_weight_is_refused():
    opt = advance(drop_ins.Adam(parameters(), 0.1, ema=0.5), [1])
    before = (pruned := prune(opt, params_of(opt)[0], [0, 2])).clone()
    with pytest.raises(ValueError, match="'ema' of '0/0' has shape .* reindex"):
        advance(opt, [2])
    del opt.state[pruned]["ema"]
    advance(opt, [2])
    torch.testing.assert_close(opt.state[pruned]["ema"], (before + pruned) / 2)


def test_deleting_state_frees_its_sum_of_gradients():
    opt = advance(drop_ins.Adam(parameters(), accumulate=2), [1, 2])
    frozen = params_of(opt)[0]
    total = weakref.ref(opt.state.pop(frozen)["grad_sum"])
    frozen.grad = None
    opt.step()
    assert total() is None and frozen not in opt.state


def test_a_plain_class_leaves_its_tensors_free_to_be_swapped():
    param, opt = one(), optim.Adam(0.1)
    opt.step([param], [param.grad])
    grad, param.grad = param.grad, None
    torch.utils.swap_tensors(grad, torch.ones(1, dtype=torch.float64))
    torch.utils.swap_tensors(param, one(5))
    opt.step([param], [param.grad])
    assert param.item() == pytest.approx(4.9)


@pytest.mark.parametrize("through", ["lr", "a group's schedule", "a group's key"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_function_of_the_users_may_rebind_a_parameter(through, accumulate):
    param = torch.nn.Parameter(torch.ones(1 << 24))  # Memory of this size is unmapped when it is freed.
    param.grad = torch.ones_like(param)

    def rebind(*_):
        param.data = param.data.clone()
        return 0.25

    options = {
        "lr": {"lr": rebind},
        "a group's schedule": {"groups": {"*": {"lr": rebind}}},
        "a group's key": {"groups": {rebind: {"lr": 0.25}}},
    }
    opt = optim.SGD(**options[through], accumulate=accumulate)
    for _ in range(2):
        opt.step([param])
    assert (param == 1 - 0.5 / accumulate).all()
