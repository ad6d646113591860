"""`kernels.jit` gives the kernel function's bits, in each format, rounding and layout."""

import copy
import sys

import numba
import numpy as np
import pytest

from fusestep import kernels
from fusestep.kernels import jit
from fusestep.kernels.formats.noise import integer_key, noise_key
from support.algorithms import ALGORITHMS, carried_for, where
from support.processes import run

SHAPE = (3, 11, 37)  # It has more than one block of noise, and rows that start at odd places.
HALVES = ("bfloat16", "float16")
ROUNDINGS = ("stochastic", "compensated", "nearest")
# Each is the dtype of the weights and gradients, that of the state, and the rounding.
FORMATS = [(dtype, dtype, rounding) for rounding in ROUNDINGS for dtype in HALVES]
FORMATS += [("float32", "float32", None), ("float64", "float64", None)]
MIXED_FORMATS = [
    ("bfloat16", "float32", None),
    ("float32", "bfloat16", None),
    ("float16", "float16", None),
    ("float32", "float16", "compensated"),
]


def reordered(array, axes):
    return np.ascontiguousarray(array.transpose(axes)).transpose(np.argsort(axes))


def spaced(array, index):
    return np.repeat(array, 2, axis=len(index) - 1)[index]


# Each takes an array and its number among the buffers, of which the parameter is 0.
LAYOUTS = {
    "C": lambda array, number: array.copy(),
    "Fortran": lambda array, number: array.copy("F"),
    "other axes": lambda array, number: reordered(array, (1, 2, 0)),
    "a Fortran parameter": lambda array, number: array.copy("C" if number else "F"),
    "a Fortran gradient": lambda array, number: array.copy("F" if number == 1 else "C"),
    "gaps between rows": lambda array, number: spaced(array, np.s_[:, ::2]),
    "backwards with gaps": lambda array, number: spaced(array, np.s_[::-1, :, ::-2]),
    "an axis of one": lambda array, number: array.copy("F")[:, 4:5],
    "empty": lambda array, number: array.copy()[:, :0],
}


def bits(array):
    return array.view("u2") if array.dtype.name in HALVES else array


def compare(rng, algorithm, dtype, state_dtype, rounding, layouts=LAYOUTS, order="A"):
    options = [*algorithm.cases.values()][-1]
    param, grad = rng.normal(size=(2, *SHAPE))
    grad[0] *= 1e-5  # Their squares underflow in float16.
    grad[1, 0, 0] = 6e4  # Its square overflows there.
    start = {"param": param.astype(dtype), "grad": grad.astype(dtype)}
    start |= kernels.new_state(algorithm.kernel, start["param"], state_dtype, **options)
    start.pop("carried", None)
    if rounding == "compensated":
        start["residual"] = np.zeros(SHAPE, "i2")
    keywords = algorithm.keywords(options) | {"rounding": rounding}
    half = next((array.dtype.name for array in start.values() if array.dtype.name in HALVES), None)
    names = [*start, *carried_for(algorithm.kernel), "step", "seed"]
    arguments = [*(f"{name}={name}" for name in names), *(f"{k}={v!r}" for k, v in keywords.items())]
    source = f"lambda {', '.join(names)}: kernel({', '.join(arguments)}, dtype={half!r})"
    # One signature that takes any layout needs only one compilation.
    kinds = [numba.typeof(bits(array)).copy(layout=order) for array in start.values()]
    kinds += [*map(numba.typeof, carried_for(algorithm.kernel).values()), numba.int64, numba.int64]
    compiled = numba.njit(tuple(kinds))(eval(source, {"kernel": algorithm.kernel}))
    for seed, (name, lay_out) in enumerate(layouts.items(), -2):
        found, expected = (
            {key: lay_out(array, number) for number, (key, array) in enumerate(start.items())}
            | carried_for(algorithm.kernel)
            for _ in range(2)
        )
        before = copy.deepcopy(found["param"])
        for step in (1, 2, 9):
            compiled(*map(bits, found.values()), step, seed)
            algorithm.kernel(**expected, **keywords, step=step, seed=seed)
        for key in found:
            np.testing.assert_array_equal(bits(found[key]), bits(expected[key]), f"{key}, {name}")
        assert name == "empty" or (found["param"] != before).any()


@pytest.mark.parametrize("formats", [*FORMATS[:4], *MIXED_FORMATS[:3]], ids=str)
def test_adamw_in_any_layout(rng, formats):
    compare(rng, ALGORITHMS["AdamW"], *formats)


@pytest.mark.parametrize(("name", "order"), [("C", "C"), ("Fortran", "F")])
def test_a_layout_that_the_signature_gives(rng, name, order):
    compare(rng, ALGORITHMS["AdamW"], *FORMATS[0], {name: LAYOUTS[name]}, order)


def each_algorithm_and_format():
    """CI gives each algorithm one of the formats, by turns. The other pairs are marked slow."""
    every_format = [*FORMATS, *MIXED_FORMATS]
    for number, algorithm in enumerate(where(takes_sums=False)):
        for place, formats in enumerate(every_format):
            mark = pytest.mark.integration if place == number % len(every_format) else pytest.mark.slow
            yield pytest.param(
                algorithm, formats, marks=mark, id="-".join([algorithm.name, *map(str, formats)])
            )


@pytest.mark.parametrize(("algorithm", "formats"), [*each_algorithm_and_format()])
def test_every_algorithm_in_any_layout(rng, algorithm, formats):
    compare(rng, algorithm, *formats)


def test_a_seed_has_the_key_that_it_has_in_python():
    key = numba.njit(lambda seed: integer_key(seed))
    for seed in (
        0,
        9,
        10,
        -1,
        -10,
        1234567,
        10**18,
        2**63 - 1,
        -(2**63),
        np.uint64(2**64 - 1),
        np.int8(-128),
    ):
        assert key(seed) == noise_key(int(seed))


def test_a_seed_may_be_a_whole_float():
    step = numba.njit(lambda p, g, seed: jit.sgd(p, g, step=1, seed=seed, dtype="bfloat16"))
    found, expected, grad = np.ones((3, 500), "bfloat16")
    for seed in (0.5, np.nan, np.inf):
        with pytest.raises(TypeError, match="seed must be an integer"):
            step(bits(found), bits(grad), seed)
    step(bits(found), bits(grad), 7.0)
    kernels.sgd(expected, grad, step=1, seed=7)
    np.testing.assert_array_equal(bits(found), bits(expected))


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ("", r'pass step= \(counted from 1\), or rounding="nearest"'),
        ("rounding='stochastic'", "needs step="),
        ("rounding='up'", "rounding must be"),
        ("rounding=word", "rounding must be a constant string"),
        ("rounding='compensated'", "needs residual="),
        ("step=1, residual=r", "residual is only used with"),
        ("rounding='compensated', residual=g", "residual must be an int16 array"),
        ("rounding='compensated', residual=r.reshape(2, 2)", "residual has 2 dimensions"),
        ("step=1, seed=word", "seed must be an integer"),
        ("step=1, seed=True", "seed must be an integer"),
        ("step=1, seed=None", "seed must be an integer"),
    ],
)
def test_bad_rounding_does_not_compile(keywords, cause):
    step = eval(f"lambda p, g, r, word: jit.sgd(p, g, dtype='bfloat16', {keywords})")
    with pytest.raises(numba.TypingError, match=cause):
        numba.njit(step)(*np.ones((2, 4), "u2"), np.zeros(4, "i2"), "nearest")


def test_a_bad_residual_is_refused_before_any_write():
    step = numba.njit(lambda p, g, r: jit.sgd(p, g, dtype="bfloat16", rounding="compensated", residual=r))
    param, grad = np.ones((2, 4), "bfloat16")
    with pytest.raises(ValueError, match="same shape"):
        step(bits(param), bits(grad), np.zeros(3, "i2"))
    with pytest.raises(ValueError, match="share memory"):
        step(bits(param), bits(grad), param.view("i2"))
    assert (param == 1).all()
    step(bits(param), bits(grad), residual := np.zeros(4, "i2"))
    assert residual.all()


def test_a_caught_refusal_keeps_the_references_to_rows_in_balance():
    step_row = numba.njit(lambda table, grads, row, lr: jit.sgd(table[row], grads[row], lr=lr))

    @numba.njit
    def count_refusals(table, grads, rates):
        refusals = 0
        for row in range(len(table)):
            try:
                step_row(table, grads, row, rates[row])
                jit.sgd(table[row], grads[0, : 8 - row])  # Only the first row has the gradient's shape.
            except Exception:
                refusals += 1
        return refusals

    table, grads = np.ones((4, 8)), np.ones((4, 8))
    references = sys.getrefcount(table)
    assert count_refusals(table, grads, np.array([1, -1, np.nan, 0.5])) == 3
    assert table[:, 0].tolist() == [-0.001, 1, 1, 0.5]
    # A function that raises keeps its own references, so the count may only grow.
    assert sys.getrefcount(table) >= references


def test_options_are_not_positional():
    """Numba can turn keywords inside `try` into positional arguments, which would make `lr` the step."""
    with pytest.raises(numba.TypingError, match="takes only param, grad, sum by position"):
        numba.njit(lambda p, g, total: jit.adagrad(p, g, total, 1.0))(*np.ones((3, 4)))


@pytest.mark.integration
def test_a_cached_caller_with_fast_math_gives_the_same_bits_in_a_new_process(tmp_path):
    (script := tmp_path / "cached.py").write_text(
        """
import ml_dtypes, numba, numpy as np
from fusestep import kernels

@numba.njit(cache=True, fastmath=True)
def step(p, g, m, v, seed):
    kernels.jit.adam(p, g, m, v, step=3, seed=seed, dtype="bfloat16")

start = np.random.default_rng(0).uniform(size=(4, 600)).astype("bfloat16")
found, expected = start.copy(), start.copy()
step(*found.view("u2")[:, ::2], 5)
kernels.adam(*expected[:, ::2], step=3, seed=5)
print(found.tobytes() == expected.tobytes(), len(step.stats.cache_hits))
"""
    )
    assert [run(sys.executable, script).split() for _ in range(2)] == [["True", "0"], ["True", "1"]]
