"""8-bit state in the caller's own memory."""

import copy

import numpy as np
import pytest

from fusestep import kernels
from support import devices

SHAPE = (70, 61)
SIZE = 70 * 61 + 4 * 17  # a byte for each element, and 4 for each block of up to 256
ROOM = -(-SIZE // 4) * 4


def moments_in(arena, device):
    first, second = arena
    if device.is_gpu:  # One is known by its address alone.
        second = kernels.view(second.start + second.offset, "unsigned 8bit", SHAPE, device=0)
    else:
        second = kernels.view(second.ctypes.data, "unsigned 8bit", SHAPE)
    return kernels.view(first, "8bit", SHAPE), second


def test_zero_bytes_take_the_steps_of_new_state(device, rng):
    start, grad = rng.normal(size=(2, *SHAPE)).astype("f4")
    whole, *arena = device.views(np.zeros((2, ROOM + 4), "u1"), lambda a: a[0], lambda a: a[1])
    views = moments_in(arena, device)
    assert not np.any(views)
    ours, theirs = device.put(start), device.put(start)
    state = kernels.new_state(kernels.adamw, theirs, "8bit")
    for step in (1, 2, 3):
        kernels.adamw(ours, device.put(grad), *views, step=step)
        kernels.adamw(theirs, device.put(grad), **state, step=step)
    assert device.get(ours).tobytes() == device.get(theirs).tobytes() != start.tobytes()
    for memory, expected in zip(device.get(whole), state.values(), strict=True):
        assert memory.tobytes() == expected.tobytes() + bytes(ROOM + 4 - SIZE)

    kept = copy.deepcopy(views[0])
    views[0][5] = 2
    assert (views[0][5] == 2).all() and kept == state["exp_avg"]
    assert (moments_in(arena, device)[0][5] == 2).all()


def test_a_step_follows_the_stream_of_the_bytes(driver):
    gpu = devices.Gpu()

    def calls_on(stream):
        arena = [devices.GpuArray(np.zeros(SIZE, "u1"), stream=stream) for _ in range(2)]
        views = kernels.view(arena[0], "8bit", SHAPE), kernels.view(arena[1], "unsigned 8bit", SHAPE)
        arrays = gpu.full(SHAPE, 1), gpu.full(SHAPE, 1), *views
        kernels.adamw(*arrays, step=1)
        driver.calls.clear()
        kernels.adamw(*arrays, step=2)
        return driver.calls["cuStreamWaitEvent"]

    assert calls_on(2) > calls_on(1)


@pytest.mark.parametrize(
    ("source", "shape", "cause"),
    [
        (np.zeros(SIZE, "u1"), None, "view needs one"),
        (np.zeros(SIZE - 1, "u1"), SHAPE, f"is {SIZE} bytes.*source has {SIZE - 1}"),
        (np.zeros(SIZE + 1, "u1")[1:], SHAPE, "multiple of 4"),
        (np.zeros(2 * SIZE, "u1")[::2], SHAPE, "gaps"),
    ],
)
def test_memory_that_cannot_hold_the_state_is_refused(device, source, shape, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        kernels.view(device.put(source), "8bit", shape)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (lambda first: kernels.view(bytes(SIZE), "unsigned 8bit", SHAPE), "read-only"),
        (lambda first: kernels.view(bytearray(SIZE), "8bit", SHAPE), "unsigned 8bit"),
        (lambda first: kernels.view(first[ROOM - 8 :], "unsigned 8bit", SHAPE), "share memory|overlap"),
    ],
)
def test_a_step_refuses_a_wrong_view_and_writes_nothing(second, cause):
    param, memory = np.ones(SHAPE, "f4"), np.zeros(2 * ROOM, "u1")
    with pytest.raises((TypeError, ValueError), match=cause):
        kernels.adamw(param, param.copy(), kernels.view(memory, "8bit", SHAPE), second(memory), step=1)
    assert (param == 1).all() and not memory.any()
