"""No stray access, no stale address, no leak, and no allocation that grows with the parameters."""

import copy
import cProfile
import gc
import sys
import tempfile
import threading
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings, stateful, strategies as st

from fusestep import kernels, optim
from support.algorithms import ALGORITHMS, every_algorithm
from support.processes import run
from support.runs import arrays


@pytest.mark.posix("mprotect")
def test_buffers_against_guard_pages():
    run(sys.executable, "-m", "support.guard_pages")


def warmed_up(param):
    opt = optim.SGD(1)
    for _ in range(2):
        opt.step(param, np.zeros(param.shape))
        kernels.sgd(param, np.zeros(param.shape))
    return opt


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # NumPy 2.5 discourages these, and people do them.
@pytest.mark.parametrize(
    "change",
    [
        lambda array: array.resize(1 << 20, refcheck=False),
        lambda array: array.resize(2, refcheck=False),
        lambda array: setattr(array, "shape", (3, 2)),
        lambda array: setattr(array, "dtype", np.float32),
        lambda array: array.__setstate__(np.zeros((2, 3), order="F").__reduce__()[2]),
    ],
    ids=["grown", "shrunk", "reshaped", "retyped", "refilled"],
)
def test_an_array_that_changes_in_place(change):
    param = np.zeros((2, 3))
    opt = warmed_up(param)
    bound = opt.bind(param, np.ones((2, 3)))
    change(param)
    grad = np.arange(param.size, dtype="f8").reshape(param.shape)
    opt.step(param, grad)
    kernels.sgd(param, grad, lr=1)
    assert (param == -2 * grad).all()
    if param.shape != (2, 3):
        with pytest.raises(ValueError, match="shape"):
            bound()


def test_an_array_that_becomes_read_only():
    param = np.zeros(3)
    opt = warmed_up(param)
    param.flags.writeable = False
    for step in (opt.step, kernels.sgd):
        with pytest.raises(ValueError, match="read-only"):
            step(param, np.ones(3))


def test_state_that_is_resized_in_place():
    opt, velocity = optim.SGD(momentum=0.5), np.zeros(1000)
    opt.state["0"] = {"momentum_buffer": velocity}
    opt.step(np.ones(1000), np.ones(1000))
    velocity.resize(1, refcheck=False)
    with pytest.raises(ValueError, match="shape"):
        opt.step(np.ones(1000), np.ones(1000))


def test_only_bind_keeps_the_callers_arrays(device):
    opt, params, grads = optim.Adam(clip_norm=1), [device.full(9, 1)], [device.full(9, 1)]
    alive = [weakref.ref(array) for array in params + grads]
    kernels.sgd(params, grads, lr=0)
    step = opt.bind(params, grads)
    params.clear()
    grads.clear()
    assert step().applied and device.get(alive[0]()) == pytest.approx(0.999)
    alive.append(weakref.ref(opt.state["0"]["exp_avg"]))
    gc.disable()  # They must go at once, and not with the next collection.
    try:
        del step
        assert [ref() is None for ref in alive] == [True, True, False]
        opt.reset()
        assert alive[2]() is None
    finally:
        gc.enable()


def traced(action):
    """The bytes that it leaves allocated, and its peak."""
    tracemalloc.start()
    try:
        action()
        gc.collect()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_allocates_nothing_that_grows(dtype):
    opt, params = optim.AdamW(clip_norm=1), [np.ones((2000, 1000), dtype) for _ in range(3)]
    grads = [np.ones((2000, 1000)), np.ones((1000, 2000), dtype).T, np.ones((2000, 2000), dtype)[:, ::2]]
    for _ in range(2):
        opt.step(params, grads, zero_grads=True)
    assert traced(lambda: opt.step(params, grads, zero_grads=True))[1] < 10_000


@every_algorithm(multiplies_matrices=False)
def test_no_step_makes_a_temporary(algorithm):
    step = algorithm.cls().bind(*arrays([(1000, 1000)] * 2, 0))
    step()
    assert traced(step)[1] < 100_000


@pytest.mark.integration
def test_100_000_steps_leak_nothing():
    opt, param = optim.AdamW(optim.schedules.constant(1e-3), clip_norm=1), {"a": np.ones(9), "b": np.ones(2)}

    def steps(count):
        for step in range(count):
            opt.step(param, {"a": np.ones(9), "b": np.ones(2) if step % 100 else None})

    steps(200)
    threads, references = threading.active_count(), sys.getrefcount(param["a"])
    assert traced(lambda: steps(100_000))[0] < 100_000
    assert (threading.active_count(), sys.getrefcount(param["a"])) == (threads, references)


def test_10_000_tensors_take_linear_work():
    def python_calls(count):
        params, grads = list(np.zeros((count, 2))), list(np.ones((count, 2)))
        opt = optim.SGD(1, momentum=1, groups={"*0": {"lr_scale": 1}})
        with cProfile.Profile() as profile:
            opt.step(params, grads)
            with pytest.raises(ValueError, match="was under the path"):
                opt.step(params[::-1], grads[::-1])
            opt.step(params, grads)
        assert (np.array(params) == -3).all()
        return sum(entry.callcount for entry in profile.getstats())

    python_calls(10)  # Compiles.
    assert python_calls(10_000) < 11 * python_calls(1000)


OPTIONS = {"lr": 0.1, "betas": (0.8, 0.7), "eps": 0.01, "weight_decay": 0.1}
SHAPES = {"a": (3, 20), "b": (5,), "c": (17, 17)}
paths = st.sampled_from(list(SHAPES))


@pytest.mark.filterwarnings("ignore:the last 25 steps")
def test_any_sequence_of_use_follows_the_reference(device):
    class Training(stateful.RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.rng, self.opt = np.random.default_rng(0), optim.AdamW(**OPTIONS, skip_nonfinite=True)
            self.expected = {path: (self.rng.normal(size=shape), {}, 0) for path, shape in SHAPES.items()}
            self.params = {path: device.put(values) for path, (values, _, _) in self.expected.items()}

        @stateful.rule(
            absent=st.sets(paths, max_size=2),
            order=st.sampled_from("CCF"),
            bound=st.booleans(),
            repeats=st.integers(1, 3),
        )
        def step(self, absent, order, bound, repeats):
            for _ in range(repeats):
                grads = {
                    path: np.array(self.rng.normal(size=SHAPES[path]), order=order)
                    for path in SHAPES
                    if path not in absent
                }
                placed = {path: device.put(grads[path]) if path in grads else None for path in SHAPES}
                assert (
                    self.opt.bind(self.params, placed)() if bound else self.opt.step(self.params, placed)
                ).applied
                for path, grad in grads.items():
                    param, state, count = self.expected[path]
                    self.expected[path] = (
                        *ALGORITHMS["AdamW"].reference_step(param, grad, state, count + 1, **OPTIONS),
                        count + 1,
                    )

        @stateful.rule()
        def skipped_step(self):
            self.opt.step(
                self.params, {path: device.full(shape, np.nan, "f8") for path, shape in SHAPES.items()}
            )

        @stateful.rule(path=paths, order=st.sampled_from("CF"))
        def rebind(self, path, order):
            self.params[path] = device.put(np.array(device.get(self.params.pop(path)), order=order))

        @stateful.rule(path=paths)
        def replace_state(self, path):
            if self.expected[path][1]:
                values = self.expected[path][1]["exp_avg"] = self.rng.normal(size=SHAPES[path])
                self.opt.state[path]["exp_avg"] = device.put(values)

        @stateful.rule(path=paths)
        def forget_state(self, path):
            self.opt.state.pop(path, None)
            self.expected[path] = (self.expected[path][0], {}, 0)

        @stateful.rule()
        def save_and_load(self):
            with tempfile.TemporaryDirectory() as folder:
                self.opt.save(Path(folder, "opt"))
                self.opt = optim.load(Path(folder, "opt"))

        @stateful.invariant()
        def agrees(self):
            for path, (values, state, _) in self.expected.items():
                np.testing.assert_allclose(device.get(self.params[path]), values, rtol=0, atol=1e-12)
                for slot, expected in state.items():
                    np.testing.assert_allclose(
                        device.get(self.opt.state[path][slot]), expected, rtol=0, atol=1e-12
                    )

    stateful.run_state_machine_as_test(Training, settings=settings(max_examples=25, stateful_step_count=25))


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_8_bit_state_is_read_and_edited_with_little_memory():
    size = 1 << 22
    moment = kernels.new_state(kernels.adam, np.ones((size // 512, 512), "f4"), dtype="8bit")["exp_avg"]
    assert max(peak_of(lambda: moment[7, 3]), peak_of(lambda: moment.__setitem__((7, 3), 1))) < 20_000
    for edit in (
        lambda: moment.__imul__(0.5),
        lambda: moment.__setitem__([1, 5], 0),
        lambda: np.asarray(moment),
    ):
        assert peak_of(edit) < 4.2 * size


@pytest.mark.parametrize("state_dtype", ["float32", "8bit"])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_takes_one_states_worth_of_memory(duplicate, state_dtype):
    (opt := optim.Adam(state_dtype=state_dtype)).step(*np.ones((2, 1 << 20), "f4"))
    assert peak_of(lambda: duplicate(opt)) < 1.1 * sum(own.nbytes for own in opt.state["0"].values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("reloads", [False, True])
def test_averaged_holds_one_copy_of_the_weights(dtype, reloads):
    def enter():
        with opt.averaged(param):
            pass

    (opt := optim.ScheduleFreeAdamW()).step(param := np.ones(1 << 20, dtype), np.ones(1 << 20, dtype))
    enter()
    opt = copy.deepcopy(opt) if reloads else opt
    assert peak_of(enter) < 1.1 * param.nbytes
