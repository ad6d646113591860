"""More jobs for test_sharded.py: the features for frameworks, beside one optimizer."""

import itertools
import sys
import types
from functools import partial

import numpy as np
import pytest

from fusestep import optim

from .algorithms import ALGORITHMS, cases, where
from .mpi_jobs import assert_close, assert_same_everywhere, comm, grads_of, mean_grads, tree

GROUPS = {lambda path, param: param.ndim < 2: {"weight_decay": 0, "bounds": (0, None)}}


def everything_on():
    betas = (optim.schedules.linear(0.9, 9, end=0.5), 0.9)
    return optim.AdamW(0.1, betas=betas, accumulate=2, ema=0.5, bounds=(-1, 1), clip_norm=2, groups=GROUPS)


def with_complex(arrays):
    return arrays | {"cube": arrays["cube"] * (1 + 2j)}


def run(opt, step, stop=None):
    params, results = with_complex(tree(0)), []
    for call in range(9):
        if call == 5:
            opt.amsgrad, opt.weight_decay = True, 0.3
        if call == stop:
            opt.save("opt.safetensors")
            opt = optim.Sharded(optim.load("opt.safetensors", groups=GROUPS), comm)
        results.append(step(opt, params, call))
    return opt, params, results


def step_with_own_gradients(opt, params, call):
    grads = with_complex(grads_of(comm.rank, call))
    return opt.step((path, types.SimpleNamespace(data=params[path], grad=grads[path])) for path in params)


def every_feature_matches_one_optimizer():
    single, expected, wanted = run(
        everything_on(), lambda opt, params, call: opt.step(params, with_complex(mean_grads(call, comm.size)))
    )
    sharded, params, results = run(optim.Sharded(everything_on(), comm), step_with_own_gradients)
    assert_close(params, expected)
    for result, other in zip(results, wanted, strict=True):
        assert result.applied == other.applied
        assert result.grad_norms == pytest.approx(other.grad_norms, nan_ok=True)
    assert (sharded.betas, sharded.steps) == (single.betas, 3)
    for path, slots in sharded.state_dict()["state"].items():
        assert_close(slots, single.state_dict()["state"][path])
    with sharded.averaged(params), single.averaged(expected):
        assert_close(params, expected)
        assert_same_everywhere(params)
        with pytest.raises(ValueError, match="inside `averaged`"):
            step_with_own_gradients(sharded, params, 0)
    assert_close(params, expected)


def every_feature_resumes_from_any_call():
    def bits(stop):
        opt, params, _ = run(optim.Sharded(everything_on(), comm), step_with_own_gradients, stop)
        state = sorted(opt.state_dict()["state"].items())
        return [a.tobytes() for a in (*params.values(), *(own[k] for _, own in state for k in sorted(own)))]

    assert all(bits(stop) == bits(None) for stop in range(9))


def options_must_agree():
    odd, good = comm.rank == 1, (np.ones(5), np.ones(5))
    opt = optim.Sharded(optim.Adam(), comm)
    for _ in range(3):
        opt.step(*good)
    opt.eps = 1 + odd
    with pytest.raises(ValueError, match="eps="):
        opt.step(*good)
    for options in (
        {"eps": lambda n: 1 + odd},
        {"clip_norm": lambda n: 1 + odd},
        {"accumulate": lambda n: 1 + odd},
    ):
        with pytest.raises(ValueError, match="differ"):
            optim.Sharded(optim.Adam(**options), comm).step(*good)


def the_other_algorithms_match_one_optimizer():
    def partition(**options):
        parts = {
            "*": optim.LAMB(0.1),
            "cube": optim.Prodigy(d0=0.01),
            (lambda _, p: p.ndim == 1): optim.ASGD(t0=0),
        }
        return optim.Partition(parts, **options)

    makers = [partial(row.cls, **own) for row, own in cases(plain=False, needs_whole_matrices=False).values()]
    for make, options in itertools.product([*makers, partition], ({}, {"clip_norm": 2, "accumulate": 2})):
        single, sharded, expected, params = (
            make(**options),
            optim.Sharded(make(**options), comm),
            tree(0),
            tree(0),
        )
        for step in range(6):
            if step == 3:
                saved, sharded = sharded.state_dict(), optim.Sharded(make(**options), comm)
                sharded.load_state_dict(saved)
            single.step(expected, mean_grads(step, comm.size))
            sharded.step(params, grads_of(comm.rank, step))
        assert_close(params, expected)
        assert_same_everywhere(params)
        if isinstance(single, optim.Prodigy):
            assert sharded.d == pytest.approx(single.d)
        if make is partition or ALGORITHMS[type(single).__name__].averages:
            with sharded.averaged(params), single.averaged(expected):
                assert_close(params, expected)
    unsplittable = [row.cls() for row in where(needs_whole_matrices=True)]
    for opt in (*unsplittable, optim.Partition({"*": optim.Muon()})):
        with pytest.raises(TypeError, match="needs whole matrices, which Sharded splits"):
            optim.Sharded(opt, comm)


def eight_bit_state_has_the_bits_of_one_optimizer():
    def arrays(seed):
        """Whole numbers, so that the mean over the ranks is exact."""
        rng, shapes = np.random.default_rng(seed), {"w": (67, 131), "least": (4096,), "bias": (5,)}
        return {path: rng.integers(-99, 99, shape).astype("f4") for path, shape in shapes.items()}

    single, expected, params = optim.AdamW(0.1, state_dtype="8bit"), arrays(0), arrays(0)
    sharded = optim.Sharded(optim.AdamW(0.1, state_dtype="8bit"), comm)
    for step in range(1, 7):
        single.step(expected, arrays(step))
        sharded.step(params, arrays(step))
        if step == 2:
            sharded.save("opt.safetensors")
            sharded = optim.Sharded(optim.load("opt.safetensors"), comm)
        if step == 4:
            sharded.load_state_dict(single.state_dict())
    np.testing.assert_equal(params, expected)
    assert sharded.state_dict()["state"]["w"] == single.state_dict()["state"]["w"]
    assert comm.allreduce(sharded.state["w"]["exp_avg"].nbytes) == single.state["w"]["exp_avg"].nbytes


if __name__ == "__main__":
    for job in sys.argv[1:]:
        globals()[job]()
