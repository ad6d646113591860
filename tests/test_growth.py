"""Work on one tensor or one part does not grow with the number of the others. Calls are counted, not time."""

import sys

import numpy as np
import pytest

from fusestep import optim
from fusestep.bench import growth
from fusestep.optim.optimizer import stepper_of

CASES = dict(growth._cases())


def calls_in(work):
    count = 0

    def note(*event):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("name", [name for name in CASES if "torch" not in name or "reindex" in name])
def test_five_times_the_size_makes_five_times_the_calls(name):
    CASES[name](10)()
    assert calls_in(CASES[name](50)) < 5.5 * calls_in(CASES[name](10))


def test_each_part_has_room_for_its_own_tasks_only():
    opt = optim.Partition({f"{part}/*": optim.SGD(part / 8) for part in range(8)}, clip_norm=1e9)
    for count in (1, 3, 9):
        params = {f"{part}/{k}": np.ones(2) for k in range(count) for part in range(8)}
        opt.step(params, {path: np.ones(2) for path in params})
        assert all(param[0] == 1 - int(path[0]) / 8 for path, param in params.items())
    assert all(len(part.tasks) < 18 for part in stepper_of(opt)._planner.dispatcher.tables.parts)


def test_a_part_has_room_for_paths_that_become_tied():
    opt = optim.Partition({"*": optim.SGD(1), "tied/*": optim.SGD(0.5)})
    weight = np.ones(2)
    opt.step({"tied": [weight]}, {"tied": [np.ones(2)]})
    grad = np.ones(2)
    opt.step({"tied": [weight] * 9}, {"tied": [grad[:] for _ in range(9)]})
    assert weight.tolist() == [0, 0]
    assert len(stepper_of(opt)._planner.dispatcher.tables.parts[1].tasks) >= 9
