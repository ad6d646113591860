"""Algorithms, formats and features in random combinations, with saving and loading in between."""

import pytest

from support import devices
from support.algorithms import cases
from support.crossings.machine import play, run
from support.crossings.rare import RARE_RUNS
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
