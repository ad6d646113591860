"""Trajectories recorded from torch, optax and the algorithms' own libraries."""

import numpy as np

from fusestep import optim
from support.algorithms import ALGORITHMS
from support.recorded import recorded, replay


@recorded("torch")
def test_recorded_from_torch(device, case):
    algorithm = ALGORITHMS[case["optimizer"]]
    opt = algorithm.cls(**case["config"])
    tolerance = 2e-6 if case["dtype"] == "float32" else 1e-9 if algorithm.torch_rounds else 1e-13
    replay(device, opt, case, tolerance)
    for slot in case["state"].keys() - {"step", "mu_product"}:
        for name, expected in case["state"][slot].items():
            np.testing.assert_allclose(
                device.get(opt.state[name][slot]), expected, rtol=10 * tolerance, atol=1e-12
            )


@recorded("optax")
def test_recorded_from_optax(device, case):
    config = case["config"]
    opt = optim.Lion(
        config["learning_rate"], betas=(config["b1"], config["b2"]), weight_decay=config["weight_decay"]
    )
    replay(device, opt, case, 2e-6 if case["dtype"] == "float32" else 1e-13)


@recorded("packages")
def test_recorded_from_each_algorithms_own_library(device, case):
    options, rates = dict(case["options"]), case.get("lr_by_step")
    if rates:
        options["lr"] = rates[0]
    opt = getattr(optim, case["class"])(**options)
    params = {name: device.array(values, "f8") for name, values in case["params"].items()}

    def compare(expected):
        for name, param in params.items():
            error = np.abs(device.get(param) - expected[name]) / np.maximum(np.abs(expected[name]), 1)
            assert (error <= case["tolerance"]).all(), (name, step)

    for step, grads in enumerate(case["grads"]):
        if rates:
            opt.lr = rates[min(step, len(rates) - 1)]
        opt.step(params, {name: None if g is None else device.array(g, "f8") for name, g in grads.items()})
        if "expected_averaged" in case:
            with opt.averaged(params):
                compare(case["expected_averaged"][step])
        compare(case["expected"][step])
