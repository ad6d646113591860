"""The trajectories in tests/data, each recorded by running the system that it is named after."""

import json

import numpy as np
import pytest

from .processes import TESTS


def recording(system):
    return json.loads((TESTS / "data" / f"{system}.json").read_text())


def recorded(system):
    cases = [pytest.param(case, id=case["name"]) for case in recording(system)["cases"]]
    return pytest.mark.parametrize("case", cases)


def replay(device, opt, case, tolerance):
    """float16 is held to one unit in the last place, whatever the tolerance."""
    params = {name: device.array(values, case["dtype"]) for name, values in case["params"].items()}
    for grads, expected in zip(case["grads"], case["expected"][: case.get("compare_steps")], strict=False):
        opt.step(params, {name: g and device.array(g, case["dtype"]) for name, g in grads.items()})
        for name, param in params.items():
            if case["dtype"] == "float16":
                np.testing.assert_array_max_ulp(device.get(param), np.array(expected[name], "f2"), 1)
            else:
                np.testing.assert_allclose(device.get(param), expected[name], rtol=0, atol=tolerance)
