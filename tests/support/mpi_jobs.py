"""What each rank runs for test_sharded.py: python -m mpi4py -m support.mpi_jobs JOB...."""

import contextlib
import os
import pickle
import sys
import types
from pathlib import Path

import ml_dtypes  # noqa: F401 (lets NumPy find "bfloat16" by name)
import numpy as np
import pytest
from mpi4py import MPI

from fusestep import kernels, optim
from fusestep.optim.distributed import buckets

from .algorithms import cases
from .lessons import lessons

comm = MPI.COMM_WORLD
SHAPES = {"w": (37, 11), "cube": (3, 5, 7), "bias": (5,), "scalar": (), "empty": (0, 2), "late": (10,)}


def tree(seed, dtype="f8", order="C"):
    rng = np.random.default_rng(seed)
    return {
        path: np.array(rng.normal(size=shape), order=order).astype(dtype) for path, shape in SHAPES.items()
    }


def grads_of(rank, step):
    grads = tree((rank, step), order="F" if rank else "C")
    if step < 2:
        grads["late"] = None
    if step == 1 and rank:
        grads["bias"] = None
    if step == 3 and rank == 1:
        grads["w"][-1, -1] = np.nan
    return grads


def mean_grads(step, ranks):
    everyones = [grads_of(rank, step) for rank in range(ranks)]
    present = {path: [own[path] for own in everyones if own[path] is not None] for path in SHAPES}
    return {path: np.asarray(sum(found) / ranks) if found else None for path, found in present.items()}


def featured(algorithm, options):
    features = {
        "clip_norm": 2,
        "loss_scale": optim.DynamicScale(4, interval=2),
        "groups": {"late": {"lr_scale": 3}},
    }
    return algorithm.cls(**options | {"lr": optim.schedules.cosine(0.1, 9)}, **features)


def assert_same_everywhere(params):
    assert len(set(comm.allgather(b"".join(param.tobytes() for param in params.values())))) == 1


def assert_close(params, expected):
    for path, param in params.items():
        np.testing.assert_allclose(param, expected[path], rtol=0, atol=1e-12)


def matches_one_optimizer():
    buckets.BUCKET_BYTES = 1000  # Several buckets, with tensors across their edges.
    for number, case in enumerate(cases(plain=True).values()):
        single, sharded = featured(*case), optim.Sharded(featured(*case), comm)
        expected, params = tree(0), tree(0, order="CF"[number % 2])
        for step in range(7):
            grads = grads_of(comm.rank, step)
            result, wanted = (
                sharded.step(params, grads, zero_grads=True),
                single.step(expected, mean_grads(step, comm.size)),
            )
            assert result.applied == wanted.applied == (step != 3) and not grads["w"].any()
            np.testing.assert_allclose(result.grad_norm, wanted.grad_norm, rtol=1e-14)
            assert (sharded.steps, sharded.lr, sharded.loss_scale) == (
                single.steps,
                single.lr,
                single.loss_scale,
            )
        assert_close(params, expected)
        assert_same_everywhere(params)
        for path, slots in sharded.state_dict()["state"].items():
            assert_close(slots, single.state[path])


def sixteen_bits():
    for dtype, rounding in (("bfloat16", "stochastic"), ("float16", "compensated")):
        params, expected = tree(0, dtype), tree(0, dtype)
        sharded, single = optim.Sharded(optim.Adam(rounding=rounding), comm), optim.Adam(rounding=rounding)
        for step in range(5):  # The mean is exact in float32, and the sum would overflow float16.
            sharded.step(params, {path: np.full(shape, 3 * 2**14, dtype) for path, shape in SHAPES.items()})
            single.step(expected, {path: np.full(shape, 3 * 2**14, "f4") for path, shape in SHAPES.items()})
            assert sharded.steps == step + 1
        assert_same_everywhere(params)
        np.testing.assert_equal(params, expected)
    param, grad = np.ones(7), np.ones(7)
    optim.Sharded(optim.SGD(0.25), comm).bind({"a": param, "b": param}, {"a": grad, "b": grad})()
    assert (param == 0.75).all()


class Counting(MPI.Intracomm):
    def Reduce_scatter(self, send, receive, counts):
        self.calls.append((sum(counts) - counts[self.rank]) * send.itemsize)
        return super().Reduce_scatter(send, receive, counts)

    def Allgatherv(self, send, receive):
        self.calls.append(receive[1][self.rank] * (self.size - 1))
        return super().Allgatherv(send, receive)


def traffic_and_memory():
    """The formulas in docs/distributed.md."""
    counting, ranks = Counting(comm), comm.size
    sizes = [1_000_000] + [1] * 500 + [7] * 500
    for dtype, state_bytes, traffic in (("float32", 8, 4 + 4), ("bfloat16", 10, 4 + 2)):
        counting.calls, sharded = [], optim.Sharded(optim.AdamW(), counting)
        sharded.step(*([np.ones(size, dtype) for size in sizes] for _ in range(2)))
        held = sum(array.nbytes for slots in sharded.state.values() for array in slots.values())
        assert abs(held - state_bytes * sum(sizes) / ranks) < state_bytes
        assert len(counting.calls) == 2
        assert sum(counting.calls) == pytest.approx(traffic * sum(sizes) * (ranks - 1) / ranks, abs=20)
        if not comm.rank:
            print(f"{ranks} ranks, {dtype}: sent {sum(counting.calls)}, state {held}")
    assert kernels.get_num_threads() <= max(1, len(os.sched_getaffinity(0)) // ranks)


def one_ranks_mix_up_is_refused_by_all():
    for accumulate in (1, 2):
        sharded = optim.Sharded(optim.SGD(1, momentum=0.5, accumulate=accumulate), comm)
        params, grads = [np.zeros(6), np.full(6, 9.0)], [np.ones(6), np.ones(6)]
        for _ in range(accumulate):
            sharded.step(params, grads)
        for _ in range(2):
            with pytest.raises(ValueError, match="was under the path"):
                sharded.step(params[::-1] if comm.rank == 1 else params, grads)
        for _ in range(accumulate):
            sharded.step(params, grads)
        assert [*params[0], *params[1]] == [-2.5] * 6 + [6.5] * 6


def errors_reach_every_rank():
    odd, inner = comm.rank == 1, optim.Adam()
    sharded, params = optim.Sharded(inner, comm), {"w": np.ones(5)}
    sharded.step(params, {"w": np.ones(5)})
    before, good = params["w"].copy(), (params, {"w": np.ones(5)})
    for bad, message in (
        (({"v": np.ones(5)}, {"v": np.ones(5)}), "ranks differ"),
        (({"w": np.ones(6)}, {"w": np.ones(6)}), "ranks differ"),
        (({"w": np.ones(5, "f4")}, {"w": np.ones(5)}), "ranks differ"),
        ((params, {"w": np.ones(4)}), "shape"),
        ((params, {}), "no entry"),
        (({"w": np.broadcast_to(np.ones(5), 5)}, {"w": None}), "read-only"),
        ((params, params), "share memory"),
        ((params, {"w": optim.Rows([0], [1.0])}), "Rows"),
        ((params, {"w": types.SimpleNamespace(__cuda_array_interface__={})}), "CUDA"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            sharded.step(*(bad if odd else good))
    with pytest.raises(ValueError, match="shape"):
        sharded.step({"w": np.ones((5, 1))}, {"w": np.ones((5, 1))})
    with pytest.raises(OSError, match="no-such-folder"):
        sharded.save("no-such-folder/opt")
    with pytest.raises(ValueError, match="lr="):
        optim.Sharded(optim.Adam(1 + odd), comm)
    seeded = optim.Adagrad()
    seeded.state = {"w": {"sum": np.ones(5, int if odd else float)}}
    with pytest.raises(TypeError, match="int64"):
        optim.Sharded(seeded, comm)
    with pytest.raises(TypeError, match="Sharded"):
        inner.save("opt")
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(sharded)
    with pytest.raises(AttributeError):
        sharded.learning_rate = 0.1
    with pytest.raises(ValueError, match="read-only"):
        sharded.bind({"w": np.broadcast_to(np.ones(5), 5)} if odd else params, good[1])
    for schedule, message in ((lambda n: 1 + odd, "rates"), (lambda n: -odd, "schedule")):
        scheduled = optim.Sharded(optim.Adam(schedule), comm)
        with pytest.raises(ValueError, match=message):
            scheduled.step(*good)
        assert not scheduled.state
    for arrays in ({"lr_scale": np.ones(5)}, {"bounds": (0, [[2.0]])}):
        with pytest.raises((TypeError, ValueError), match="is an array, which Sharded"):
            optim.Sharded(optim.Adam(**arrays), comm).step(*good)
    swapped = {"a": {"lr": lambda n: 1 + odd}, "b": {"lr": lambda n: 2 - odd}}
    with pytest.raises(ValueError, match="rates"):
        optim.Sharded(optim.SGD(groups=swapped), comm).step(
            *({k: np.ones(3) for k in "ab"} for _ in range(2))
        )
    nearly = optim.Sharded(optim.SGD(lambda n: 0.1 * 0.5**9 * (1 + odd * 2e-16)), comm)
    assert nearly.step(np.ones(3), np.ones(3)).applied
    assert (params["w"] == before).all() and sharded.step(*good).applied and sharded.steps == 2


def changing_loops():
    """Other None gradients on each rank, new arrays and a new order: right, and with nothing to plan."""
    names, opt, single = [f"w{k}" for k in range(30)], optim.Sharded(optim.Adam(0.1), comm), optim.Adam(0.1)
    params, expected = ({name: np.ones(k + 1) for k, name in enumerate(names)} for _ in range(2))

    def step(number):
        rngs = [np.random.default_rng((number, rank)) for rank in range(comm.size)]
        chance = 0.3 if number else 1
        everyones = [
            {n: rng.normal(size=params[n].shape) for n in names if rng.random() < chance} for rng in rngs
        ]
        order = rngs[comm.rank].permutation(names).tolist()
        params.update({name: params.pop(name).copy() for name in order})
        opt.step(params, {name: everyones[comm.rank].get(name) for name in order})
        return {name: [own[name] for own in everyones if name in own] for name in names}

    history = [step(number) for number in range(40)]
    with lessons() as learnt:
        history += [step(number) for number in range(40, 50)]
    for grads in history:
        single.step(
            expected, {name: sum(found) / comm.size if found else None for name, found in grads.items()}
        )
    assert_close(params, expected)
    assert not learnt


def resumes_to_the_same_bits():
    def run(make, stop):
        opt, params = (
            optim.Sharded(make(clip_norm=1), comm),
            {f"w{k:02}": np.zeros(10_000) for k in range(20)},
        )
        for step in range(5):
            if step == stop:
                opt.save("opt.safetensors")
                opt = optim.Sharded(optim.load("opt.safetensors"), comm)
            rng = np.random.default_rng((step, comm.rank))
            opt.step(params, {p: rng.normal(size=10_000) if step or p != "w00" else None for p in params})
        return b"".join(param.tobytes() for param in params.values())

    for make in (optim.Adam, optim.SGD):
        assert run(make, None) == run(make, 2)


def a_rank_without_gradients_at_first():
    param, grad, opt = np.zeros(4), np.zeros(4), optim.Sharded(optim.SGD(comm.size), comm)
    opt.step([param], [None if comm.rank == 1 else grad], zero_grads=True)
    for _ in range(2):
        grad += 1
        opt.step([param], [grad], zero_grads=True)
    assert param == pytest.approx(-2 * comm.size) and not grad.any()
    for bad in ("x", np.ma.ones(4)):
        opt.step([param], [None if comm.rank == 1 else grad])
        with pytest.raises(TypeError, match="gradient '0'"):
            opt.step([param], [bad if comm.rank == 1 else grad])


def bound_gradients_must_be_current():
    import torch

    used, unused = params = [torch.nn.Parameter(torch.ones(4)) for _ in range(2)]
    used.grad = torch.ones(4)
    step = optim.Sharded(optim.SGD(1), comm).bind(params, [used.grad, None])
    step()
    used.requires_grad_(False)
    step()
    used.requires_grad_(True)
    for param, cause in ((used, "not any more"), (unused, "when it was bound")):
        if comm.rank == 1:
            param.grad = torch.ones(4)
        with pytest.raises(ValueError, match=cause):
            step()
    assert used.tolist() == [0] * 4 and unused.tolist() == [1] * 4


def autograd_hears_only_of_what_is_written():
    import torch

    params, opt = [torch.nn.Parameter(torch.ones(4)) for _ in range(2)], optim.Sharded(optim.SGD(), comm)
    stepped, idle = ((param * param).sum() for param in params)
    opt.step(params, [None if comm.rank else torch.ones(4), None])
    idle.backward()
    with pytest.raises(RuntimeError, match="inplace"):
        stepped.backward()


def a_steady_run_still_notices_one_ranks_change():
    params, opt = [np.zeros(4), np.zeros(4)], optim.Sharded(optim.SGD(comm.size), comm)
    ones, odd, expected = np.ones(4), comm.rank == 1, 0
    for second, message in (
        (None, ""),
        (np.ones(4, "f4"), ""),
        (np.ones(5), "shape"),
        (params[1], "share memory"),
    ):
        for _ in range(4):
            opt.step(params, [ones, ones])
        with pytest.raises(ValueError, match=message) if message else contextlib.nullcontext():
            opt.step(params, [ones, second if odd else ones])
        expected -= comm.size * (4 + (not message)) - (second is None)
        assert params[1] == pytest.approx(expected)
    for _ in range(4):
        opt.step(params, [ones, ones])
    opt.lr = 1 + odd
    with pytest.raises(ValueError, match="lr="):
        opt.step(params, [ones, ones])


def weights_must_start_equal():
    params, grads = (
        {"w": np.full(4, 0.0 if comm.rank else 7.0), "late": np.full(4, 1.0 * comm.rank)},
        {"w": np.zeros(4), "late": None},
    )
    sharded = optim.Sharded(optim.Adam(0.1), comm)
    step = sharded.bind(params, grads)
    with pytest.raises(ValueError, match=r"weights of 'w'.*broadcast"):
        step()
    assert (params["w"] == (0 if comm.rank else 7)).all()
    comm.Bcast(params["w"])
    for _ in range(4):
        step()
    assert (params["w"] == 7).all()
    with pytest.raises(ValueError, match="weights of 'late'"):
        sharded.step(params, grads | {"late": np.ones(4)})
    sharded.load_state_dict(sharded.state_dict())
    params["w"] += comm.rank
    with pytest.raises(ValueError, match="weights of 'w'"):
        step()


def loaded_state_is_converted_and_claimed():
    params = {"w": np.ones(9000, "f4")}
    (single := optim.Adam(0.1)).step(params, {"w": np.ones(9000, "f4")})
    sharded = optim.Sharded(optim.Adam(0.1, state_dtype="8bit"), comm)
    sharded.load_state_dict(single.state_dict())
    with pytest.raises(ValueError, match="claims"):
        sharded.step({"v": params["w"]}, {"v": np.ones(9000, "f4")})
    sharded.step(params | {"expert": np.ones(3)}, {"w": np.ones(9000, "f4"), "expert": np.ones(3)})
    assert sharded.state_dict()["state"]["w"]["exp_avg"].nbytes < 9200
    np.testing.assert_allclose(params["w"], 0.8, atol=0.01)
    (uncounted := optim.Adam()).state["w"] = dict(single.state["w"])
    with pytest.raises(ValueError, match="step count"):
        optim.Sharded(uncounted, comm)

    class Mine(optim.Sharded): ...

    with pytest.raises(AttributeError, match="called betas"):
        Mine(optim.Adam(), comm).beta1 = 0.5


def start_and_save():
    sharded, params = optim.Sharded(featured(*cases()["amsgrad"]), comm), tree(0)
    for step in range(5):
        sharded.step(params, grads_of(comm.rank, step))
    sharded.save("opt.safetensors")
    if not comm.rank:
        Path("params.pickle").write_bytes(pickle.dumps(params))


def resume():
    single, expected = featured(*cases()["amsgrad"]), tree(0)
    sharded, params = (
        optim.Sharded(optim.load("opt.safetensors"), comm),
        pickle.loads(Path("params.pickle").read_bytes()),
    )
    for step in range(8):
        single.step(expected, mean_grads(step, 3 if step < 5 else comm.size))
        if step >= 5:
            sharded.step(params, grads_of(comm.rank, step))
    assert_close(params, expected)
    assert sharded.state["w"]["exp_avg"].size <= 37 * 11 // comm.size + 1


if __name__ == "__main__":
    for job in sys.argv[1:]:
        globals()[job]()
