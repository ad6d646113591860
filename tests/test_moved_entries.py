"""An accumulated gradient belongs to its weight, however the weight's entry is moved, copied or replaced."""

import copy

import numpy as np
import pytest

from fusestep import optim


def moved(opt):
    opt.state["c"] = opt.state.pop("a")


def listed_twice_and_then_once(opt):
    opt.state["c"] = opt.state["a"]
    del opt.state["a"]


def moved_as_a_copy(opt):
    opt.state["c"] = copy.deepcopy(opt.state.pop("a"))


def moved_and_backed_up(opt):
    moved(opt)
    opt.state["spare"] = copy.deepcopy(opt.state["c"])


def moved_and_replaced(opt):
    moved(opt)
    opt.state["c"] = dict(opt.state["c"])
    opt.state = {path: dict(slots) for path, slots in opt.state.items()}


def renamed_in_a_new_dict(opt):
    opt.state = {"c": opt.state["a"], "b": opt.state["b"]}


def swapped(opt):
    opt.state["a"], opt.state["b"] = opt.state["b"], opt.state["a"]


def copied_over_the_other(opt):
    opt.state["b"] = copy.deepcopy(opt.state["a"])


def backed_up_and_deleted(opt):
    opt.state["spare"] = opt.state["a"]
    del opt.state["spare"], opt.state["a"]


EDITS = {
    moved: "cb",
    listed_twice_and_then_once: "cb",
    moved_as_a_copy: "cb",
    moved_and_backed_up: "cb",
    moved_and_replaced: "cb",
    renamed_in_a_new_dict: "cb",
    swapped: "ba",
    copied_over_the_other: "ab",
    backed_up_and_deleted: "ab",
}


@pytest.mark.parametrize("edit", EDITS)
def test_each_weight_gets_the_mean_of_its_own_gradients(edit):
    opt = optim.SGD(1.0, momentum=0.5, accumulate=2)
    weights = [np.zeros(3), np.zeros(3)]

    def step(paths, *gradients):
        grads = [np.full(3, gradient) for gradient in gradients]
        opt.step(dict(zip(paths, weights, strict=True)), dict(zip(paths, grads, strict=True)))

    step("ab", 0.0, 0.0)
    step("ab", 0.0, 0.0)
    step("ab", 2.0, 20.0)
    edit(opt)
    step(EDITS[edit], 4.0, 40.0)
    np.testing.assert_equal(weights, [[-3] * 3, [-30] * 3])
