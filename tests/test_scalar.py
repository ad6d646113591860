"""The rules by value, inside users' own kernels."""

import inspect
import itertools
import pickle

import numba
import numpy as np
import pytest

from fusestep import kernels
from support import devices
from support.adabelief import adabelief
from support.algorithms import carried_for, every_algorithm, where
from support.processes import python

COMMON = {"step": 7, "lr": 0.1, "weight_decay": 0.1, "maximize": True, "grad_scale": 2, "clip_value": 1.5}
# A row's last option set is the one with the most slots.
OPTIONS = {row.kernel: row.keywords([*row.cases.values()][-1]) for row in where(takes_sums=False)}


def slots_of(kernel):
    return [name for name, p in inspect.signature(kernel).parameters.items() if p.kind is not p.KEYWORD_ONLY][
        2:
    ]


@pytest.mark.parametrize("kernel", [*OPTIONS, adabelief], ids=lambda kernel: kernel.__name__)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_in_njit_it_gives_the_kernel_functions_bits(rng, kernel, dtype):
    slots, options = slots_of(kernel), OPTIONS.get(kernel, {}) | COMMON
    coefficients, update = kernels.scalar(kernel, dtype, slots=slots)
    one = numba.njit(lambda param, grad, state, c: update(param, grad, state, c))
    buffers = rng.uniform(0.1, 1, (2 + len(slots), 9)).astype(dtype)
    found = [
        one(p, g, tuple(state), coefficients(**options, **carried_for(kernel))) for p, g, *state in buffers.T
    ]
    kernel(*buffers, **options, **carried_for(kernel))
    assert [[p, *state] for p, state in found] == np.delete(buffers, 1, 0).T.tolist()


def bits_of(update, c, arrays):
    """Return the weights and the state after one step, in which each element knows its position."""
    one = numba.njit(lambda param, grad, state, c, i: update(param, grad, state, c, i))
    elements = zip(*(array.view("u2") for array in arrays[:2]), *arrays[2:], strict=True)
    found = [one(p, g, tuple(state), c, i) for i, (p, g, *state) in enumerate(elements)]
    return [[p, *state] for p, state in found]


@pytest.mark.parametrize(
    "kernel",
    [pytest.param(k, marks=[] if k is kernels.adamw else pytest.mark.integration) for k in OPTIONS],
    ids=lambda kernel: kernel.__name__,
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bits_are_rounded_as_by_the_kernel_function(rng, kernel, dtype):
    slots, options = slots_of(kernel), OPTIONS[kernel] | COMMON | {"seed": 11}
    values = rng.uniform(0.1, 1, (2 + len(slots), 1100)).astype("f4")  # Random bits come in blocks of 1,024.
    values[1, ::2] *= -1  # Rprop moves a weight only if its gradient keeps its sign.
    results = []
    for rounding in (None, "nearest" if dtype == "bfloat16" else "stochastic"):
        arrays = [*values[:2].astype(dtype), *values[2:].copy()]
        coefficients, update = kernels.scalar(kernel, dtype, slots=slots, rounding=rounding)
        results.append(bits_of(update, coefficients(**options, **carried_for(kernel)), arrays))
        kernel(*arrays, **options, **carried_for(kernel), rounding=rounding)
        assert results[-1] == [*map(list, zip(arrays[0].view("u2"), *arrays[2:], strict=True))]
    assert results[0] != results[1]


@pytest.mark.parametrize("kernel", [kernels.adam, kernels.adagrad, kernels.sgd])
def test_extreme_values_give_the_kernel_functions_bits(kernel):
    slots = slots_of(kernel)
    options = {"step": 2} | ({"momentum": 0.9} if kernel is kernels.sgd else {})
    coefficients, update = kernels.scalar(kernel, slots=slots)
    one = numba.njit(lambda param, grad, state, c: update(param, grad, state, c))
    for grad, old in itertools.product((0, 1e-30, 1e30, -3e38, np.inf, -np.inf, np.nan), (0, 1e-38, 3e38)):
        buffers = np.float32([[1], [grad], *[[old]] * len(slots)])
        param, state = one(*buffers[:2, 0], tuple(buffers[2:, 0]), coefficients(**options))
        kernel(*buffers, **options)
        np.testing.assert_equal([param, *state], np.delete(buffers[:, 0], 1).tolist())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_cuda_kernel_draws_the_kernel_functions_random_bits(driver, rng, dtype):
    from fusestep.bench import cuda_scalar, gpu_arrays

    param, grad = rng.uniform(1, 2, (2, 1100)).astype(dtype)
    options = {"step": 5, "seed": 9, "lr": 2**-6}  # Its products are exact, with or without a GPU's fusion.
    coefficients, update = kernels.scalar(kernels.sgd, dtype, rounding="stochastic")
    arrays = [*map(gpu_arrays.own_array, (param.view("u2"), grad.view("u2"), np.zeros((1, 1), "f4")))]
    device, c = gpu_arrays.open_gpu().device(0), coefficients(**options)
    arguments = [word for array in arrays for word in cuda_scalar.as_numba_passes(array)]
    kernel = cuda_scalar.compiled(device, update, arrays[0], 0, c)
    with device.current():
        cuda_scalar.Launcher()(kernel, 5, arguments + cuda_scalar.as_words(c))
    kernels.sgd(param, grad, **options, rounding="stochastic")
    assert arrays[0].copy_to_host().tobytes() == param.tobytes()


def test_without_state_and_with_a_gradient_whose_square_overflows():
    coefficients, update = kernels.scalar(kernels.sgd)
    assert numba.njit(lambda c: update(1, 2.0, (), c))(coefficients(lr=0.25)) == (0.5, ())
    coefficients, adam = kernels.scalar(kernels.adam)
    assert np.isfinite(numba.njit(lambda c: adam(0, 1e30, (0, 0), c))(coefficients(step=1))[1]).all()


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: kernels.scalar(len), "made by kernels.algorithm"),
        (lambda: kernels.scalar(kernels.adam, "int8"), "dtype must be one of"),
        (lambda: kernels.scalar(kernels.adam, slots=["velocity"]), "no slot 'velocity'"),
        (lambda: kernels.scalar(kernels.adam)[0](lr=1), "missing.*'step'"),
        (lambda: kernels.scalar(kernels.adam)[0](step=1, beta=1), "unexpected.*'beta'"),
        (lambda: kernels.scalar(kernels.adam)[0](step=1, lr=-1), "lr must be finite"),
        (lambda: kernels.scalar(kernels.adagrad)[0](lr_decay=1), "needs step="),
        (lambda: kernels.scalar(kernels.sgd, rounding="up"), "rounding must be one of"),
        (lambda: kernels.scalar(kernels.sgd, "float16", rounding="compensated"), "keeps no residual"),
        (lambda: kernels.scalar(kernels.sgd, "bfloat16")[0](), 'step=.*rounding="nearest"'),
        (lambda: kernels.scalar(kernels.sgd)[0](seed=0.5), "seed must be an integer"),
        (lambda: kernels.scalar(kernels.sgd)[0](momentum=0.5), r"slots=\['momentum_buffer'\]"),
    ],
)
def test_mistakes_are_named(mistake, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mistake()


def test_other_state_or_coefficients_are_refused():
    coefficients, update = kernels.scalar(kernels.adam)
    with pytest.raises(numba.TypingError, match="tuple of 2 values"):
        numba.njit(lambda c: update(1.0, 1.0, (1.0,), c))(coefficients(step=1))
    with pytest.raises(numba.TypingError, match="own `coefficients`"):
        numba.njit(lambda c: update(1.0, 1.0, (1.0, 1.0), c))(kernels.scalar(kernels.adam, "f8")[0](step=1))


def test_each_algorithm_has_coefficients_of_its_own_type():
    made = {kernel: kernels.scalar(kernel, slots=slots_of(kernel)) for kernel in OPTIONS}
    found = {k: made[k][0](step=1, **OPTIONS[k], **carried_for(k)) for k in OPTIONS}
    assert len({*map(numba.typeof, found.values())}) == len(OPTIONS)
    update = made[kernels.adadelta][1]
    step = numba.njit(lambda c: update(1.0, 1.0, (1.0, 1.0), c))
    step(found[kernels.adadelta])
    with pytest.raises(numba.TypingError, match="adadelta needs the result of its own"):
        step(found[kernels.sgd])


def test_only_the_options_that_are_on_are_compiled():
    coefficients, update = kernels.scalar(kernels.sgd)
    step = numba.njit(lambda p, g, c: update(p, g, (), c)[0])
    options = ({"lr": 1}, {"lr": 0.5}, {"lr": 1, "clip_value": 2})
    assert [step(np.float32(0), np.float32(9), coefficients(**each)) for each in options] == [-9, -4.5, -2]
    plain, clipping = (code.count("fcmp") for code in step.inspect_llvm().values())
    assert plain < clipping


def test_another_process_finds_the_class_of_pickled_coefficients():
    """Numba's `cache=True` relies on this too, since it pickles a function's argument types."""
    saved = pickle.dumps(kernels.scalar(kernels.sgd)[0](lr=0.5, clip_value=1))
    made = "kernels.scalar(kernels.sgd)[0](lr=0.5, clip_value=1)"
    python(
        f"import pickle; from fusestep import kernels; c = pickle.loads({saved!r}); "
        f"assert c == {made} and type(c) is type({made})"
    )


def test_prange_takes_coefficients_however_they_were_made():
    coefficients, update = kernels.scalar(kernels.sgd)

    @numba.njit(parallel=True)
    def train(p, given):
        for step in range(3):
            c = given[step] if step < 2 else coefficients(lr=4)
            for i in numba.prange(p.size):
                p[i], _ = update(p[i], i, (), c)

    train(param := np.zeros(5, "f4"), (coefficients(lr=1), coefficients(lr=2)))
    assert param.tolist() == [0, -7, -14, -21, -28]


BITS = np.uint16(0x3F80)


@pytest.mark.parametrize(
    ("dtype", "arguments", "cause"),
    [
        ("bfloat16", (BITS, BITS, (BITS,), 0), "exp_avg must be a float32 number, not uint16 bits"),
        ("bfloat16", (1.0, BITS, (1.0,), 0), "must be uint16 bits of bfloat16"),
        ("bfloat16", (BITS, BITS, (1.0,), None), 'position as a fifth argument.*rounding="nearest"'),
        ("bfloat16", (BITS, BITS, (1.0,), 0.5), "position must be an integer"),
        ("float32", (1.0, BITS, (1.0,), 0), 'must be float32 numbers.*dtype="bfloat16"'),
    ],
)
def test_bits_and_numbers_are_not_taken_for_each_other(dtype, arguments, cause):
    coefficients, update = kernels.scalar(kernels.lion, dtype)
    with pytest.raises(numba.TypingError, match=cause):
        numba.njit(lambda c, p, g, state, i: update(p, g, state, c, i))(coefficients(step=1), *arguments)


def test_the_examples_kernel_has_no_float64_and_matches_the_kernel_function(driver, monkeypatch, rng):
    from fusestep.bench.cuda_scalar import Launcher
    from fusestep.bench.inspection import examine
    from fusestep.kernels.backends.cuda import compiler
    from support.processes import ROOT

    monkeypatch.syspath_prepend(ROOT / "examples")
    import fused_backward_cuda as example
    from numba.cuda.typing.typeof import typeof

    gpu, (images, errors) = devices.Gpu(), (rng.normal(size=(5, n)).astype("f4") for n in (64, 10))
    start, c = rng.uniform(0.1, 1, (3, 640)).astype("f4"), example.coefficients(step=3, lr=0.1)
    kinds = tuple(map(typeof, (*start, images, errors, c)))  # As a launch finds them.
    ptx = compiler.compile_ptx(lambda: example.backward_and_step, kinds, (9, 0), cacheable=False)
    assert examine(ptx, "sm_90")["f64_ops"] == 0

    arrays, arguments = [*map(gpu.put, (*start, images, errors))], []
    for array in arrays:  # As Numba passes them.
        arguments += [0, 0, int(np.prod(array.shape)), 4, array.start, *array.shape, *array.strides]
    device = arrays[0].device
    with device.current():
        Launcher()(device.function(ptx), 3, arguments + np.array(c).view("u4").tolist())
    kernels.adamw(start[0], (images.T @ errors).ravel(), *start[1:], step=3, lr=0.1)
    np.testing.assert_allclose([*map(gpu.get, arrays[:3])], start, rtol=1e-5, atol=1e-6)


@every_algorithm(takes_sums=True)
def test_a_rule_that_takes_sums_is_refused(algorithm):
    with pytest.raises(TypeError, match=f"{algorithm.kernel.__name__} takes sums over a whole tensor"):
        kernels.scalar(algorithm.kernel)


def in_njit(coefficients, options):
    """Call `coefficients` from compiled code, in which the options are known only at run time."""
    keywords = ", ".join(f"{name}={name}" for name in options)
    return numba.njit(eval(f"lambda {', '.join(options)}: f({keywords})", {"f": coefficients}))(**options)


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        pytest.param(kernel, dtype, marks=[] if kernel is kernels.nadam else pytest.mark.integration)
        for kernel in [*OPTIONS, adabelief]
        for dtype in ("bfloat16", "float64")
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_compiled_coefficients_are_pythons(kernel, dtype):
    coefficients, _ = kernels.scalar(kernel, dtype, slots=slots_of(kernel))
    options = OPTIONS.get(kernel, {}) | COMMON | {"seed": -12, "bounds": (None, 2.0)}
    ours, theirs = ({name: a + 0.5 for name, a in carried_for(kernel).items()} for _ in range(2))
    found, expected = in_njit(coefficients, options | ours), coefficients(**options, **theirs)
    assert np.array(found).dtype == np.array(expected).dtype
    # If only the run can tell that the decay is decoupled, the coupled kind is compiled in too.
    assert (type(found) is type(expected)) == (not options.get("decoupled_weight_decay"))
    np.testing.assert_equal([[*found], ours], [[*expected], theirs])


def test_a_compiled_loop_of_steps_gives_the_kernel_functions_bits(rng):
    coefficients, update = kernels.scalar(kernels.adamw, "bfloat16")

    @numba.njit
    def train(p, g, m, v, lr, first):
        for t in range(first, 9):
            c = coefficients(step=t, lr=lr / t)
            for i in range(p.size):
                p[i], (m[i], v[i]) = update(p[i], g[i], (m[i], v[i]), c, i)

    param, grad = rng.normal(size=(2, 1100)).astype("bfloat16")
    found, state, other_state = param.copy(), *np.zeros((2, 2, 1100), "f4")
    for lr, first, cause in ((-0.01, 1, "lr must be finite"), (-0.01, -1, "step must be an integer from 1")):
        with pytest.raises(ValueError, match=cause):
            train(found.view("u2"), grad.view("u2"), *state, lr, first)
    train(found.view("u2"), grad.view("u2"), *state, 0.01, 1)
    for t in range(1, 9):
        kernels.adamw(param, grad, *other_state, step=t, lr=0.01 / t)
    assert found.tobytes() == param.tobytes() and state.tobytes() == other_state.tobytes()


@pytest.mark.parametrize(
    ("kernel", "dtype", "options", "cause"),
    [
        (kernels.adam, "float32", {"lr": 0.1}, "needs step"),
        (kernels.adam, "float32", {"step": 1, "beta": 0.1}, "unexpected keyword argument 'beta'"),
        (kernels.adam, "float32", {"step": True}, "step must be an integer"),
        (kernels.adam, "float32", {"step": 1, "lr": "0.1"}, "lr must be finite"),
        (kernels.adagrad, "float32", {"lr_decay": 0.1}, "need step="),
        (kernels.sgd, "bfloat16", {"lr": 0.1}, 'step=.*rounding="nearest"'),
        (kernels.sgd, "float32", {"momentum": 0.5}, r"slots=\['momentum_buffer'\]"),
        (kernels.sgd, "float32", {"nesterov": True}, "momentum"),
        (kernels.sgd, "float32", {"weight_decay": 0.1, "cautious_decay": True}, "needs decoupled decay"),
    ],
)
def test_compiled_coefficients_name_mistakes(kernel, dtype, options, cause):
    with pytest.raises((TypeError, ValueError, numba.TypingError), match=cause):
        in_njit(kernels.scalar(kernel, dtype)[0], options)
