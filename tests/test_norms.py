"""Each path's norm."""

import pickle

import numpy as np
import pytest

from fusestep import optim
from support.reference import DTYPES


def test_they_are_unscaled_and_belong_to_their_step(device, rng):
    sizes = dict(zip(DTYPES, (3, 70_000, 0, 500), strict=True))
    params = {"layer": {dtype: device.full(size, 0, dtype) for dtype, size in sizes.items()}}
    opt, history = optim.SGD(clip_norm=1, loss_scale=optim.DynamicScale(4, interval=1)), []
    for step, absent in enumerate(("float64", "bfloat16", None)):
        grads = {
            dtype: rng.normal(size=size).astype(dtype) for dtype, size in sizes.items() if dtype != absent
        }
        given = dict.fromkeys(sizes) | {dtype: device.put(grad) for dtype, grad in grads.items()}
        norms = {f"layer/{key}": np.linalg.norm(g.astype("f8")) / (4 << step) for key, g in grads.items()}
        history.append((opt.step(params, {"layer": given}), norms))
    for result, norms in history:
        assert result.grad_norms == pytest.approx(norms, rel=1e-6)
        assert pickle.loads(pickle.dumps(result)).grad_norms == result.grad_norms


def test_after_a_skip_they_show_the_layer(device):
    grads = [device.array(own, "f8") for own in ([3e200, 4e200], [1, np.inf], [np.nan, 1], [3e-200, 4e-200])]
    result = optim.SGD(skip_nonfinite=True).step([device.full(2, 0, "f8") for _ in grads], grads)
    assert not result.applied
    np.testing.assert_allclose([*result.grad_norms.values()], [5e200, np.inf, np.nan, 5e-200])


def test_without_a_measure_there_are_none(device):
    assert optim.SGD().step(device.full(2, 0), device.full(2, 1)).grad_norms is None
