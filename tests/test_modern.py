"""LAMB, LARS, Adafactor, Muon, Prodigy, schedule-free AdamW, AdEMAMix, ASGD and Rprop."""

import collections
import contextlib
import math
import pickle
import tracemalloc

import numpy as np
import pytest

from fusestep import kernels, optim
from support.algorithms import ALGORITHMS, every_algorithm, every_case, marks_of
from support.devices import Cpu
from support.recorded import recorded
from support.reference import DTYPES, assert_rounded_once
from support.runs import MATRICES, arrays, bits, shapes_for, take_steps


@recorded("modern", marks=lambda case: marks_of(ALGORITHMS[case["class"]]))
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


@every_case(plain=False)
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_the_reference_on_tensors_of_many_pieces(device, algorithm, options, dtype):
    """Each step starts the reference from what is stored, so that the bound stays one rounding."""
    shapes, compute = shapes_for(algorithm, (131, 523)), "float64" if dtype == "float64" else "float32"
    opt, reference = (
        algorithm.cls(**options, rounding="nearest"),
        algorithm.reference_run(len(shapes), options),
    )
    params = [*map(device.put, arrays(shapes, 99, dtype))]
    for step in range(4):
        grads = arrays(shapes, step, dtype, 0.5)
        expected = reference.step([*map(device.read, params)], [grad.astype("f8") for grad in grads])
        opt.step(params, [*map(device.put, grads)])
        for index, (param, state) in enumerate(zip(params, reference.states, strict=True)):
            assert_rounded_once(device.get(param), expected[index], compute, f"step {step}, tensor {index}")
            assert opt.state[str(index)].keys() == state.keys()
            for slot, array in opt.state[str(index)].items():
                unit = reference.units.get(slot, 1)
                if slot == "ax" and dtype != compute:  # It takes in the weight as that was rounded.
                    state[slot] += (device.read(param) - expected[index]) / max(1, step - options["t0"])
                assert_rounded_once(device.get(array), state[slot] / unit, compute, slot)
                state[slot] = device.read(array) * unit
    if algorithm.cls is optim.Prodigy:
        assert opt.d == pytest.approx(reference.d, rel=1e-5) and opt.d > 1.5 * options["d0"]


@every_case(takes_sums=True)
def test_sums_have_the_same_bits_on_any_number_of_threads(set_threads, algorithm, options):
    shapes = shapes_for(algorithm, (200, 2100), (3, 900, 70))

    def final(threads):
        set_threads(threads)
        return bits(Cpu(), *take_steps(Cpu(), algorithm.cls(**options), shapes, range(3)))

    assert final(1) == final(2) == final(5)


@every_case(plain=False)
def test_the_layout_does_not_change_a_run(device, algorithm, options):
    shapes = [(37, 150), (3, 20, 40), (150, 37)]

    def scattered(array):
        return (
            np.repeat(array, 2, -1)[..., ::2][::-1].copy()[::-1]
            if array.ndim < 3
            else np.repeat(array, 2, 1)[:, ::2]
        )

    swapped = np.asfortranarray if device.is_gpu else lambda array: array.astype(">f8")
    _, expected = take_steps(device, algorithm.cls(**options), shapes, dtype="f8")
    for of_param, of_grad in (
        (np.asfortranarray, scattered),
        (scattered, np.asfortranarray),
        (swapped, swapped),
    ):
        opt, params = (
            algorithm.cls(**options),
            [device.put(of_param(p)) for p in arrays(shapes, 99, "f8")],
        )
        for step in range(4):
            opt.step(params, [device.put(of_grad(g)) for g in arrays(shapes, step, "f8", 0.5)])
        for param, right in zip(params, expected, strict=True):
            np.testing.assert_allclose(device.read(param), device.read(right), rtol=0, atol=1e-12)


@every_case(plain=False)
def test_guards_and_accumulation_act_on_the_gradient_and_a_skip_leaves_no_trace(device, algorithm, options):
    shapes, cls = shapes_for(algorithm), algorithm.cls
    features = {
        "clip_norm": 9,
        "clip_value": 0.8,
        "loss_scale": 4,
        "maximize": True,
        "accumulate": 2,
        "ema": 0.5,
    }
    opt, plain = cls(**options, **features), cls(**options, ema=0.5)
    params, expected = ([*map(device.put, arrays(shapes, 99, "f8"))] for _ in range(2))
    for step in range(4):
        halves = [arrays(shapes, 2 * step + half, "f8") for half in (0, 1)]
        if step == 2:
            halves[0][0][0, 0], before = np.nan, bits(device, opt, params)
        results = [opt.step(params, [device.put(np.asarray(4 * g)) for g in half]) for half in halves]
        if step == 2:
            assert not results[1].applied and bits(device, opt, params) == before
            continue
        means = [(a + b) / 2 for a, b in zip(*halves, strict=True)]
        factor = 9 / math.sqrt(sum(np.sum(g * g) for g in means))
        assert factor < 1
        plain.step(expected, [device.put(np.asarray(-np.clip(g * factor, -0.8, 0.8))) for g in means])
    with opt.averaged(params), plain.averaged(expected):
        for param, right in zip(params, expected, strict=True):
            np.testing.assert_allclose(device.read(param), device.read(right), rtol=0, atol=1e-12)


@every_case(plain=False)
def test_a_bfloat16_run_resumes_from_a_file_and_a_pickle(device, tmp_path, algorithm, options):
    def run(opt, steps, params=None):
        return take_steps(device, opt, shapes_for(algorithm), steps, params, "bfloat16")

    options = options | {
        "lr": optim.schedules.cosine(options["lr"], 9),
        "groups": {"1": {"lr_scale": 0.5}},
        "state_dtype": "bfloat16",
    }
    straight = bits(device, *run(algorithm.cls(**options), range(5)))
    opt, params = run(algorithm.cls(**options), range(2))
    opt.save(tmp_path / "opt")
    opt, _ = run(optim.load(tmp_path / "opt"), [2], params)
    assert bits(device, *run(pickle.loads(pickle.dumps(opt)), [3, 4], params)) == straight


@every_case(plain=False)
def test_a_16_bit_weight_is_seen_with_its_residual(device, algorithm, options):
    shapes, found = shapes_for(algorithm), []
    for dtype in ("bfloat16", "float32"):
        opt = algorithm.cls(**options)
        params = [device.put(p.astype(dtype)) for p in arrays(shapes, 99, "bfloat16")]
        for step in range(4):
            opt.step(params, [*map(device.put, arrays(shapes, step, "bfloat16", 0.5))])
        found.append({slot: device.get(own) for slot, own in opt.state["0"].items() if slot != "residual"})
        with opt.averaged(params) if algorithm.averages else contextlib.nullcontext():
            found[-1]["weight"] = device.get(params[0]).astype("bfloat16").astype("f4")
    for slot, array in found[0].items():
        np.testing.assert_allclose(array, found[1][slot], rtol=1e-5, atol=1e-6, err_msg=slot)


@every_case(plain=False)
def test_the_function_gives_the_bits_of_the_class_on_lists_with_new_state(device, algorithm, options):
    kernel, (opt, expected) = algorithm.kernel, take_steps(device, algorithm.cls(**options), MATRICES)
    params = [*map(device.put, arrays(MATRICES, 99))]
    state = kernels.new_state(kernel, params, **options)
    for step in range(4):
        kernel(
            params,
            [*map(device.put, arrays(MATRICES, step, mean=0.5))],
            **state,
            step=step + 1,
            **algorithm.keywords(options),
        )
    np.testing.assert_equal([*map(device.get, params)], [*map(device.get, expected)])
    for slot, array in opt.state["1"].items():
        np.testing.assert_array_equal(device.get(state[slot][1]), device.get(array))


@every_case(takes_sums=True)
def test_rows_are_refused_where_sums_are_taken(algorithm, options):
    opt, message = (
        algorithm.cls(**options),
        f"has Rows for a gradient, but {algorithm.kernel.__name__} takes sums",
    )
    with pytest.raises(TypeError, match=message):
        opt.step(np.ones((5, 3)), optim.Rows([1], np.ones((1, 3))))
    assert not opt.state


@every_case(takes_sums=False)
def test_a_touched_row_moves_as_a_tensor_of_its_own(algorithm, options):
    algorithm.cls(**options).step(table := np.ones((5, 3)), optim.Rows([1], np.ones((1, 3))))
    algorithm.cls(**options).step(row := np.ones(3), np.ones(3))
    np.testing.assert_array_equal(table, [[1] * 3, row, *[[1] * 3] * 3])


@every_case(needs_whole_matrices=False)
def test_they_get_the_bits_of_their_parts(algorithm, options):
    reals, grad = arrays([(4, 6)] * 2, 0, "f8")
    numbers, opts = reals.copy().view("c16"), [algorithm.cls(**options) for _ in range(2)]
    for _ in range(3):
        opts[0].step(numbers, grad.view("c16"))
        opts[1].step(reals, grad)
    np.testing.assert_array_equal(numbers.view("f8"), reals)


@every_case(needs_whole_matrices=True)
def test_an_algorithm_for_real_matrices_refuses_them(algorithm, options):
    with pytest.raises(TypeError, match="is complex, but .* works on real matrices"):
        algorithm.cls(**options).step(np.ones((4, 3), "c16"), np.ones((4, 3), "c16"))


@every_algorithm(plain=False)
def test_empty_tensors_zero_gradients_and_nan(device, algorithm):
    opt, shapes = algorithm.cls(), [(0, 3), (3, 0), (4, 2)]
    params = [device.full(shape, 0) for shape in shapes]
    for _ in range(2):
        opt.step(params, [device.full(shape, 0) for shape in shapes])
    assert not device.get(params[2]).any()
    opt.load_state_dict(opt.state_dict())
    opt.step(params, [device.full(shape, np.nan) for shape in shapes])
    assert np.isnan(device.get(params[2])).all()
    opt.load_state_dict(opt.state_dict())


@pytest.mark.parametrize(
    ("start", "grad", "expected"),
    [([0, 0], 1, [-0.1, -0.1]), ([3, 4], 0, [3, 4]), ([3, 4], 1, [2.6464, 3.6464])],
)
def test_lambs_ratio(device, start, grad, expected):
    optim.LAMB(0.1).step(param := device.array(start), device.full(2, grad))
    np.testing.assert_allclose(device.get(param), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["LAMB", "LARS"])
def test_a_ratio_to_a_vanishing_norm_stays_finite(device, name):
    ALGORITHMS[name].cls(1.0).step(param := device.full(4, 1e6), device.full(4, 1e-40))
    assert np.isfinite(device.get(param)).all()


def test_adafactor_with_a_row_of_zeros(device):
    optim.Adafactor(0.01).step(param := device.full((2, 3), 1), device.array([[0] * 3, [1] * 3]))
    np.testing.assert_allclose(device.get(param), [[1] * 3, [0.99] * 3], rtol=1e-6)


def test_adafactor_with_squares_beyond_float32(device):
    opt, param = optim.Adafactor(), device.full((2, 3), 1)
    for grad in (1e30, 1):
        opt.step(param, device.full((2, 3), grad))
    assert all(np.isfinite(device.get(own)).all() for own in (param, *opt.state["0"].values()))


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_muon_takes_a_filter_as_its_first_axis_by_the_rest(axes):
    matrix, grad = np.zeros((16, 4), "f4"), np.eye(16, 4, dtype="f4")
    param = np.zeros((16, 1, 2, 2), "f4").transpose(axes).copy().transpose(np.argsort(axes))
    optim.Muon(weight_decay=0).step([matrix, param], [grad, grad.reshape(param.shape)])
    np.testing.assert_array_equal(param.reshape(16, 4), matrix)
    assert 0.6 < -matrix[0, 0] / (1e-3 * math.sqrt(16 / 4)) < 1.3


def test_schedule_free_from_a_rate_of_zero(device):
    opt, param = optim.ScheduleFreeAdamW(lambda n: 0.1 * n), device.full(1, 1)
    step = opt.bind(param, device.full(1, 1))
    for expected in (1, 1, 0.9):
        with opt.averaged(param):
            assert device.get(param)[0] == pytest.approx(expected)
        step()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_prodigy_finds_its_step_size(device, dtype):
    opt, param = optim.Prodigy(), device.full(64, 1, dtype)
    assert opt.d == 1e-6
    for _ in range(10):
        opt.step(param, device.full(64, 1, dtype))
    assert opt.d == pytest.approx(3.86e-3, rel=0.01) and device.read(param)[0] == pytest.approx(
        0.989, abs=2e-3
    )


def test_prodigy_counts_an_idle_tensor_as_it_last_stood(device):
    opt, params = optim.Prodigy(d0=0.01), [device.full(1000, 1), device.full(1, 1)]
    for _ in range(5):
        opt.step(params, [device.full(1000, 1), device.full(1, 1)])
    before = opt.d
    opt.step(params, [None, device.full(1, 1)])
    assert (
        before <= opt.d < 1.1 * before
    )  # Without the idle one's denominator, it would be 1,000 times as much.


@every_algorithm(multiplies_matrices=False)
def test_no_step_makes_a_temporary(algorithm):
    step = algorithm.cls().bind(*arrays([(1000, 1000)] * 2, 0))
    step()
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (
            lambda p: optim.Muon().step([p, p[0].copy()], [p * 1, p[0] * 1]),
            r"'1' has shape \(3,\).*optim.Partition",
        ),
        (lambda p: optim.Muon(adjust_lr_fn="rms"), "adjust_lr_fn must be one of 'original'"),
        (lambda p: kernels.muon(p, p * 1, p * 0, adjust_lr_fn=1), "adjust_lr_fn must be one of"),
        (lambda p: optim.Muon(ns_steps=2.5), "ns_steps must be an integer"),
        (lambda p: optim.Adafactor(beta2_decay=0.8), "beta2_decay must be at most 0"),
        (lambda p: optim.Adafactor(eps=(1e-30, None)), "eps must be a real number"),
        (lambda p: optim.Rprop(etas=(1.2, 0.5)), "etas must be a factor between 0 and 1"),
        (lambda p: optim.ScheduleFreeAdamW(betas=(0, 0.9)), r"betas\[0\] must be above 0"),
        (lambda p: optim.Prodigy(d0=0), "d0 must be above 0"),
        (lambda p: optim.AdEMAMix(betas=(0.9, 0.999)), "betas must be 3 numbers"),
        (lambda p: kernels.adafactor(p, p * 1, p * 0, step=1), r"state must be \['row_var', 'col_var'\]"),
        (
            lambda p: kernels.adafactor(p, p * 1, None, p * 0, p * 0, step=1),
            r"row_var has shape \(2, 3\), but must",
        ),
        (lambda p: kernels.asgd(p, p * 1, p.astype("f2"), step=1), "ax has dtype float16, but .* float32"),
        (
            lambda p: kernels.schedulefreeadamw(p, p * 1, p * 1, p * 0, step=1, carried=[0] * 3),
            "float64 array",
        ),
    ],
)
def test_mistakes_with_an_algorithms_own_options_and_slots_write_nothing(mistake, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mistake(param := np.ones((2, 3), "f4"))
    assert (param == 1).all()


NovoGradCoefficients = collections.namedtuple("NovoGradCoefficients", "beta scale lr v")


def novograd_coefficients(o, progress):
    (before,), square = progress.carried, progress.sums[0]
    v = square if progress.step == 1 else o.betas[1] * before + (1 - o.betas[1]) * square
    return NovoGradCoefficients(o.betas[0], 1 / (math.sqrt(v) + o.eps), o.lr, v)


def novograd_rule(param, grad, state, c):
    m = c.beta * state[0] + c.scale * grad
    return param - c.lr * m, (m,)


def test_novograd_through_the_public_interface(device):
    sums = kernels.Sums(lambda param, grad, state, c: (grad,), squared=True)

    @kernels.algorithm(novograd_coefficients, novograd_rule, sums=sums, carries=["v"])
    def novograd(param, grad, exp_avg, *, step, lr=0.1, betas=(0.9, 0.25), eps=1e-8): ...

    class NovoGrad(optim.Optimizer, kernel=novograd): ...

    for options in ({}, {"skip_nonfinite": True}):
        opt, expected, m, v = NovoGrad(**options), np.ones(40_000), 0, None
        param = device.put(expected)
        for step in range(4):
            (grad,) = arrays([expected.shape], step, "f8", step)
            v = grad @ grad if v is None else 0.25 * v + 0.75 * (grad @ grad)
            m = 0.9 * m + grad / (math.sqrt(v) + 1e-8)
            expected = expected - 0.1 * m
            opt.step(param, device.put(grad))
        np.testing.assert_allclose(device.get(param), expected, rtol=1e-13)
