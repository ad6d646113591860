"""Algorithms, formats and features in random combinations, with saving and loading in between."""

import pytest

from support import devices
from support.algorithms import cases
from support.crossings.machine import play, run
from support.crossings.rare import RARE_RUNS
from support.crossings.setups import Setup
from support.crossings.subjects import Plain, Torch

EACH_CASE = range(len(cases()))
integration = pytest.mark.integration


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[integration] * (seed % 6 > 0)) for seed in EACH_CASE]
)
def test_a_plain_class(seed):
    run(seed, Plain, devices.Cpu())


@integration
@pytest.mark.parametrize("seed", EACH_CASE)
def test_a_torch_class(seed):
    pytest.importorskip("torch")
    run(seed, Torch, devices.Cpu())


@integration
@pytest.mark.parametrize("seed", EACH_CASE[3::8])
def test_on_each_device(device, seed):
    run(seed, Plain, device)


@integration
@pytest.mark.parametrize("name", RARE_RUNS)
def test_a_run_that_once_found_a_fault(name):
    pytest.importorskip("torch")
    setup, seed, moves = RARE_RUNS[name]
    play(setup, moves, seed, Torch, devices.Cpu())


@pytest.mark.parametrize("route", ["", "reload state dict;"])
@pytest.mark.parametrize("ending", ["delete a", "rename a; delete a", "roll_back a"])
def test_an_accumulated_gradient_outlasts_a_moved_entry(ending, route):
    moves = f"step ab; step ab; remember a; rename a; step ab; rename a; {ending}; {route} step b; step ab"
    play(Setup("adam", "float64", {"accumulate": 2}), moves, 0, Plain, devices.Cpu())


@pytest.mark.parametrize("between", ["step ab; rename a", "rename a; step ab", "reload copy; rename a"])
def test_an_accumulated_gradient_follows_an_entry_that_was_rolled_back(between):
    moves = f"step ab; rename a; remember a; {between}; roll_back a; rename a; step b; step ab"
    play(Setup("adam", "float64", {"accumulate": 3}), "step ab; " * 3 + moves, 0, Plain, devices.Cpu())


@pytest.mark.parametrize("case", ["sgd", "asgd"])
def test_a_torch_class_turns_off_an_ema_that_has_changed_before(torch, case):
    moves = "step b; set ema 0.5; step b; set ema None; step ab; step ab; average 1"
    moves += "; set ema 0.9; step ab; average 1"
    play(Setup(case, "float64", {"ema": 0.9}), moves, 0, Torch, devices.Cpu())
