"""Steps that outliers, vanishing gradients or a first step could make too long."""

import numpy as np
import pytest

from fusestep import optim


def longest_step(device, opt, grads):
    param, lengths = device.full(4096, 1), []
    for grad in grads:
        before = device.read(param).copy()
        opt.step(param, device.put(np.array(np.broadcast_to(grad, 4096), "f4")))
        lengths.append(np.abs(device.read(param) - before).max())
    return max(lengths)


def test_outliers_do_not_lengthen_lambs_steps(device, rng):
    grads = rng.normal(size=(8, 4096))
    grads[3, ::256] = 1e6
    wide, narrow = (longest_step(device, optim.LAMB(0.01, state_dtype=d), grads) for d in (None, "8bit"))
    assert narrow < 1.02 * wide


@pytest.mark.parametrize("state_dtype", ["bfloat16", "8bit"])
@pytest.mark.parametrize("size", [1e-19, 1e-18])
def test_vanishing_gradients_do_not_lengthen_adams_steps(device, state_dtype, size):
    grads = [size] * 3 + [0] * 3
    wide, narrow = (
        longest_step(device, optim.Adam(1, eps=0, state_dtype=d), grads) for d in (None, state_dtype)
    )
    assert 0 < narrow <= wide


@pytest.mark.parametrize("cautious", [False, True])
def test_adopts_first_step_does_not_decay(device, cautious):
    param, opt = (
        device.full(4, 1),
        optim.ADOPT(0.1, weight_decay=0.5, decoupled_weight_decay=True, cautious_decay=cautious),
    )
    opt.step(param, device.full(4, 1))
    assert (device.read(param) == 1).all()
    opt.step(param, device.full(4, 1))
    np.testing.assert_allclose(device.read(param), 0.94, rtol=1e-6)
