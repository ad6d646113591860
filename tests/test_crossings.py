"""Algorithms, formats and features in random combinations, with saving and loading in between."""

import pytest

from support import devices
from support.algorithms import cases
from support.crossings.machine import run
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
@pytest.mark.parametrize("seed", [1304, 1818, 2404, 2434])
def test_rare_crossings_in_longer_runs(seed):
    pytest.importorskip("torch")
    run(seed, Torch, devices.Cpu(), 60)
