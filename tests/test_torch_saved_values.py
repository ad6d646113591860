"""Values that a torch class must convert, in order to step on them or to save them faithfully."""

import copy
from collections import UserDict, UserList

import pytest

torch = pytest.importorskip("torch")

from fusestep.optim.torch import Adam  # noqa: E402
from support.torch_runs import advance, params_of, through_a_file  # noqa: E402


def of_bfloat16(**options):
    return Adam([torch.nn.Parameter(torch.ones(1000, dtype=torch.bfloat16))], 0.01, **options)


@pytest.mark.parametrize("route", ["file", "deepcopy", "new group"])
def test_a_count_that_float32_cannot_hold_resumes_to_the_same_bits(route):
    def run(is_broken):
        opt = advance(of_bfloat16(rounding="stochastic"), [1])
        opt.state[params_of(opt)[0]]["step"] = 2**24
        advance(opt, [2])
        if is_broken and route == "file":
            saved = through_a_file(opt.state_dict())
            (opt := Adam(params_of(opt), rounding="stochastic")).load_state_dict(saved)
        elif is_broken and route == "deepcopy":
            opt = copy.deepcopy(opt)
        elif is_broken:
            opt.add_param_group({"params": []})
        return params_of(advance(opt, [3]))[0]

    assert torch.equal(run(True), run(False))


@pytest.mark.parametrize("library", ["collections", "omegaconf"])
def test_a_groups_containers_are_saved_as_pythons_own(library):
    values = {"betas": UserList([0.8, 0.9]), "notes": UserDict(tags=UserList(["ab"]))}
    if library == "omegaconf":
        values = pytest.importorskip("omegaconf").OmegaConf.create(
            {"betas": [0.8, 0.9], "notes": {"tags": ["ab"]}}
        )
    opt = advance(Adam([{"params": [torch.nn.Parameter(torch.ones(3))], **values}]), [1])
    (group,) = through_a_file(opt.state_dict())["param_groups"]
    assert (list(group["betas"]), group["notes"]) == ([0.8, 0.9], {"tags": ["ab"]})


def test_a_bfloat16_moment_beside_a_float32_one_is_widened():
    entries = []
    for dtype in (torch.bfloat16, torch.float32):
        opt = advance(of_bfloat16(), [1])
        entries.append(entry := opt.state[params_of(opt)[0]])
        entry["exp_avg"] = torch.full((1000,), 0.5, dtype=dtype)
        advance(opt, [2])
    torch.testing.assert_close(*entries, rtol=0, atol=0)
