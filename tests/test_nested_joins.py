"""Joins may be nested to any depth, as a loop that adds a restart at a time does."""

import copy

import pytest

from fusestep import optim
from fusestep.optim import schedules

RESTARTS = 240


@pytest.mark.parametrize("is_appended", [False, True])
def test_a_deep_nest_has_the_values_of_its_phases_and_loads(is_appended):
    schedule, config = 0.5, 0.5
    for number in range(1, RESTARTS):
        phase = schedules.linear(number, 4)
        order = 1 if is_appended else -1
        boundaries = [3 * number if is_appended else 3]
        schedule = schedules.join([schedule, phase][::order], boundaries)
        phases = [config, optim.SGD(phase).get_config()["options"]["lr"]][::order]
        config = {"schedule": "join", "schedules": phases, "boundaries": boundaries}
    peaks = range(1, RESTARTS)[::order]
    restarts = [peak * (1 - step / 4) for peak in peaks for step in range(3)]
    expected = [0.5] * 3 + restarts if is_appended else restarts + [0.5] * 3
    assert [schedule(step) for step in range(len(expected))] == expected
    loaded = copy.deepcopy(optim.from_config({"class": "SGD", "options": {"lr": config}}))
    assert loaded.get_config() == optim.SGD(schedule).get_config()
