"""Whatever changes from step to step, a plan that has lived through it acts as a new one."""

import collections
import copy
import fnmatch
import re
import sys

import numpy as np
import pytest
from hypothesis import settings, stateful, strategies as st

from fusestep import kernels, optim
from fusestep.bench import loops
from support import devices, resumable
from support.lessons import lessons

SHAPES = {"a/w": (3, 20), "a/b": (5,), "c/0": (3, 20), "c/1": (3, 20), "table": (9, 4)}
TIEABLE = ["a/w", "c/0", "c/1"]
paths = st.sampled_from(list(SHAPES))
LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, -1)[..., ::2],
}


def nested(flat, as_none):
    tree = collections.defaultdict(dict)
    for path, leaf in flat.items():
        branch, _, key = path.partition("/")
        tree[branch] = {**tree[branch], key: leaf} if key else leaf
    idle = [name for name, own in tree.items() if type(own) is dict and all(v is None for v in own.values())]
    return {**tree, **dict.fromkeys(idle if as_none else ())}


@pytest.mark.filterwarnings("ignore:the group", "ignore:no parameter claims")  # A step may have any subset.
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_live_optimizer_gives_the_bits_of_one_that_is_reloaded_before_every_step(device, dtype):
    class Pairs(stateful.RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.rng = np.random.default_rng(0)
            groups = {"*/b": {"weight_decay": 0}, "table": {"lr": optim.schedules.linear(0.1, 50)}}
            self.opts = [
                optim.AdamW(0.1, clip_norm=1, rounding="stochastic", groups=groups) for _ in range(2)
            ]
            start = {path: self.values(shape) for path, shape in SHAPES.items()}
            self.params = [{path: device.put(values) for path, values in start.items()} for _ in range(2)]

        def values(self, shape):
            return self.rng.normal(size=shape).astype(dtype)

        @stateful.rule(
            order=st.lists(paths, unique=True),
            absent=st.sets(paths),
            layouts=st.dictionaries(paths, st.sampled_from(list(LAYOUTS))),
            rows=st.none() | st.lists(st.integers(0, 8), max_size=6),
            nests=st.tuples(st.booleans(), st.booleans(), st.booleans()),
            zero_grads=st.booleans(),
            spoilt=st.sampled_from([None] * 8 + ["a/b"]),
        )
        def step(self, order, absent, layouts, rows, nests, zero_grads, spoilt):
            host = {path: LAYOUTS[layouts.get(path, "C")](self.values(SHAPES[path])) for path in order}
            if spoilt in host:
                host[spoilt][0] = np.inf
            row_values = self.values((len(rows or ()), 4))
            self.opts[1], results = copy.deepcopy(self.opts[1]), []
            for opt, own in zip(self.opts, self.params, strict=True):
                params, by_weight = {path: own[path] for path in order}, {}
                grads = {
                    path: None
                    if path in absent
                    else by_weight.setdefault(id(own[path]), device.put(host[path]))
                    for path in order[::-1]
                }
                if rows is not None and "table" in grads and not device.is_gpu:
                    grads["table"] = optim.Rows(rows, row_values.copy())
                params = nested(params, False) if nests[0] else params
                result = opt.step(params, nested(grads, nests[2]) if nests[1] else grads, zero_grads)
                results.append((result.applied, repr(result.grad_norm)))
            assert results[0] == results[1]

        @stateful.rule(path=paths, layout=st.sampled_from(list(LAYOUTS)))
        def rebind(self, path, layout):
            for params in self.params:
                params[path] = device.put(LAYOUTS[layout](device.get(params[path])))

        @stateful.rule(path=st.sampled_from(TIEABLE), other=st.sampled_from(TIEABLE))
        def tie(self, path, other):
            for params in self.params:
                params[path] = params[other]

        @stateful.rule(path=paths)
        def forget(self, path):
            for opt in self.opts:
                opt.state.pop(path, None)

        @stateful.invariant()
        def agree(self):
            live, reloaded = (
                resumable.fingerprint(device, *own) for own in zip(self.opts, self.params, strict=True)
            )
            assert live == reloaded

    examples = 12 if device.is_gpu else 40
    stateful.run_state_machine_as_test(
        Pairs, settings=settings(max_examples=examples, stateful_step_count=30)
    )


@pytest.mark.parametrize("name", [*loops.ROWS, "torch"])
def test_the_benchmarks_loops_plan_nothing_once_each_tensor_has_been_seen(name):
    if name == "torch":
        pytest.importorskip("torch")
    own = loops.torch_tensors() if name == "torch" else loops.ROWS[name][0]()
    loops.check(own)
    for _ in range(30):
        own["fusestep"]()
    with lessons() as learnt:
        for _ in range(20):
            own["fusestep"]()
    assert not learnt


def test_only_the_tensor_that_changes_is_examined(device):
    opt, params = optim.Adam(), {f"w{k}": device.full((2, 3), 1) for k in range(20)}
    grads = {path: device.full((2, 3), 1) for path in params}
    with lessons() as learnt:
        opt.step(params, grads)
    assert learnt == {"dispatchers": 1, "states": 20, "plans": 1}
    with lessons() as learnt:
        for _ in range(3):
            opt.step(params, grads)
            opt.step(params, grads | {"w3": device.put(np.ones((2, 3), "f4", order="F"))})
        del opt.state["w5"]
        opt.step(params, grads)
    assert learnt == {"states": 2, "plans": 1}


def test_idle_branches_rebinding_ties_and_interleaved_views_plan_nothing(device, rng):
    _, *columns = device.views(np.zeros((4, 12, 3), "f4"), *(lambda w, k=k: w[:, k] for k in range(12)))
    opt, grad = optim.Adam(clip_norm=1), device.full((4, 3), 1)

    def step(used):
        tied = device.full((4, 3), 0)
        params = {"experts": [{"w": column} for column in columns], "in": tied, "out": tied}
        experts = [{"w": grad} if is_used else None for is_used in used]
        opt.step(params, {"experts": experts, "in": grad if used[0] else None, "out": grad})

    step([False] * 12)
    step([True] * 12)
    with lessons() as learnt:
        for _ in range(10):
            step(rng.random(12) < 0.5)
    assert not learnt and opt.steps == 12


def test_lists_of_other_tensors_and_sizes_plan_nothing(device, rng):
    def call(count):
        sizes = rng.integers(1, 50, count)
        buffers = [[device.full(size, 1) for size in sizes] for _ in range(4)]
        kernels.adam(*buffers, step=rng.integers(1, 9, count).tolist(), lr=rng.random())
        assert kernels.grad_norm(buffers[1]) == pytest.approx(sizes.sum() ** 0.5)

    call(1)
    with lessons() as learnt:
        for count in (5, 2, 9, 1):
            call(count)
    assert not learnt


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1}])
def test_on_a_gpu_other_none_gradients_cost_one_upload_and_no_wait(driver, rng, options):
    gpu, opt = devices.Gpu(), optim.Adam(**options)
    params, grads = ([gpu.full(5, 1) for _ in range(12)] for _ in range(2))
    opt.step(params, grads)
    driver.calls.clear()
    masks = rng.random((6, 12)) < 0.5
    for mask in masks:
        opt.step(params, [grad if used else None for grad, used in zip(grads, mask, strict=True)])
    assert (driver.calls["cuMemcpyHtoDAsync"], driver.waits) == (6, 0)
    assert list(opt.state_dict()["counts"].values()) == (1 + masks.sum(axis=0)).tolist()


@pytest.mark.parametrize("pattern", ["layers/{}/w", "layers/{}/*", "*/{}/w", "*s/{}/*", "l[a-z]yers/{}/?"])
@pytest.mark.integration
def test_a_first_step_is_linear_in_tensors_and_groups(pattern):
    def python_calls(count):
        params, grads = ({"layers": [{"w": np.full(1, value)} for _ in range(count)]} for value in (0.0, 1.0))
        calls = iter(range(10**9))
        fnmatch._compile_pattern.cache_clear()
        re.purge()
        sys.setprofile(lambda *event: next(calls))
        try:
            optim.SGD(groups={pattern.format(k): {"lr": k} for k in range(count)}).step(params, grads)
        finally:
            sys.setprofile(None)
        assert [-layer["w"][0] for layer in params["layers"]] == list(range(count))
        return next(calls)

    python_calls(1)  # Compiles.
    assert python_calls(1500) < 12 * python_calls(150)


def test_a_step_inside_a_step_leaves_both_whole():
    class Meddling:
        def __init__(self, array):
            self.array, self.__dlpack_device__ = array, array.__dlpack_device__

        def __dlpack__(self, **options):
            opt.step({f"inner{k}": inner[k] for k in range(40)}, {f"inner{k}": np.ones(2) for k in range(40)})
            exports.append(1)
            return self.array.__dlpack__(**options)

    exports = []
    opt, outer, inner = optim.SGD(1, momentum=1), np.zeros((2, 2)), np.zeros((40, 2))
    for _ in range(2):
        opt.step({"a": outer[0], "b": outer[1]}, {"a": np.ones(2), "b": Meddling(np.ones(2))})
    assert (outer == -3).all() and opt.steps == 2 + len(exports) >= 4
    assert (inner == -sum(range(len(exports) + 1))).all()


def test_paths_and_layouts_without_end_do_not_pile_up():
    from fusestep.optim.optimizer import stepper_of

    opt = optim.SGD(momentum=0.5)
    for number in range(10_000):
        opt.step({number: np.ones(1)}, {number: np.ones(1)})
        opt.state.clear()
    assert len(stepper_of(opt)._planner.dispatcher.tables.paths) < 5000


def test_steps_are_counted_while_a_guard_is_turned_off_and_on(device):
    (param, grad), opt = (device.full(3, 1) for _ in range(2)), optim.Adam(0.1, clip_norm=10)
    for opt.clip_norm in (10, None, None, None, 10, 10, None, 10):
        opt.step(param, grad)
    assert opt.steps == 8 and opt.state_dict()["counts"] == {"0": 8}
    assert device.get(param) == pytest.approx(0.2, abs=1e-5)


def test_state_that_is_replaced_between_like_steps_is_the_state_that_is_used(device):
    (param, grad), opt = (device.full(4, value) for value in (0, 1)), optim.SGD(1, momentum=0.5)
    for _ in range(3):
        opt.step(param, grad)
    old, other = opt.state["0"]["momentum_buffer"], optim.SGD(momentum=0.5)
    other.step(device.full(4, 0), device.full(4, 8))
    for new in (other.state["0"]["momentum_buffer"], device.full(4, 8)):
        opt.state["0"]["momentum_buffer"] = new
        for _ in range(2):
            opt.step(param, grad)
        assert (device.get(new) == 3.5).all() and (device.get(old) == 1.75).all()


def test_after_like_steps_a_parameter_is_still_held_against_its_state(device):
    def step(shape, dtype="float32"):
        opt.step(param := device.full(shape, 0, dtype), device.full(shape, 1, dtype))
        return device.get(param)

    opt = optim.SGD(1, momentum=0.5)
    for number, other in enumerate([(3, 2), (2, 4)]):
        assert [step((2, 3))[1, 2] for _ in range(2)] == [0.5 ** (2 * number + k) - 2 for k in range(2)]
        with pytest.raises(ValueError, match="shape"):
            step(other)
    for number, dtype in enumerate(["float32", "float32", "float64", "float32"], 4):
        assert (step((2, 3), dtype) == 0.5**number - 2).all()
