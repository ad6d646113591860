"""What loading a state dict does to the options that were set during its run."""

import numpy as np
import pytest

from fusestep import optim


def test_loading_keeps_a_one_element_array_among_betas():
    beta = np.array([0.9])
    opt = optim.Adam()
    opt.betas = (beta, 0.99)
    saved = opt.state_dict()
    opt.betas = (beta, 0.5)
    opt.load_state_dict(saved)
    beta[0] = 0.25
    assert opt.betas == (0.25, 0.99)


def test_loading_keeps_a_one_element_array_in_a_group():
    rate = np.array([0.1])
    opt = optim.SGD()
    opt.groups = {"w": {"lr": rate}}
    saved = opt.state_dict()
    rate[0] = 0.5
    opt.load_state_dict(saved)
    rate[0] = 0.25
    params = {"w": np.ones(2)}
    opt.step(params, {"w": np.ones(2)})
    assert params["w"].tolist() == [0.75, 0.75]


def test_a_load_that_one_part_refuses_changes_no_other():
    opt = optim.Partition({"a": optim.Adam(), "b": optim.Adam()})
    opt.parts["a"].lr = opt.parts["b"].lr = 0.5
    saved = opt.state_dict()
    opt.parts["a"].lr = 0.75
    with pytest.raises(ValueError, match="lr"):
        opt.load_state_dict(saved | {"assigned": saved["assigned"] | {"part 1: lr": -1.0}})
    assert opt.parts["a"].lr == 0.75
    opt.load_state_dict(saved)
    assert opt.parts["a"].lr == 0.5
