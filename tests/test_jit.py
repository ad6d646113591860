"""The updates inside users' own compiled loops."""

import copy
import inspect
import textwrap

import numba
import numpy as np
import pytest

from fusestep import kernels
from fusestep.kernels import jit
from support import runs
from support.algorithms import carried_for, every_algorithm, every_case


@every_algorithm(takes_sums=False)
def test_every_update_gives_the_bits_it_gives_outside(rng, algorithm):
    kernel, options = algorithm.kernel, algorithm.keywords(next(iter(algorithm.cases.values())))
    names = [
        name
        for name, own in inspect.signature(kernel).parameters.items()
        if own.kind is not own.KEYWORD_ONLY and own.default is own.empty
    ]
    inside = dict(zip(names, rng.uniform(0.5, 1, (len(names), 3, 70)).astype("f4"), strict=True))
    inside |= carried_for(kernel)
    outside = copy.deepcopy(inside)
    # Numba cannot unpack keywords, so the call is written out.
    arguments = [*names, *(f"{name}={name}" for name in carried_for(kernel))]
    arguments += [f"{key}={value!r}" for key, value in options.items() if key != "lr"]
    source = f"""
        def steps({", ".join(inside)}):
            for t in (1, 2, 3, 9):
                jit.{kernel.__name__}({", ".join(arguments)}, step=t, lr=0.1 / t)
    """
    exec(textwrap.dedent(source), scope := {"jit": jit})
    start = inside["param"].copy()
    numba.njit(scope["steps"])(**inside)
    scope["steps"](**outside)
    np.testing.assert_equal(inside, outside)
    assert (inside["param"] != start).any() and all(np.isfinite(own).all() for own in inside.values())


def every_way_to_call(p, g, a, b, c, t):
    jit.sgd(p, g, a, step=t, momentum=0.5, dampening=0.5, weight_decay=0.1, maximize=True)
    jit.adagrad(p, g, b, lr=1, grad_scale=0.5, clip_value=0.25)
    jit.rmsprop(p, g, b, grad_avg=a, momentum_buffer=c, momentum=0.5, eps=0.1)
    jit.adamw(p, g, a, b, c, step=t, betas=(0, 0.5), weight_decay=1, zero_grads=True)


def test_optional_slots_and_common_options_give_the_bits_they_give_outside(rng):
    start = rng.uniform(0.5, 1, (5, 3, 70)).astype("f4")
    inside, outside = start.copy(), start.copy()
    numba.njit(every_way_to_call)(*inside, 9)
    every_way_to_call(*outside, 9)
    np.testing.assert_array_equal(inside, outside)
    assert not inside[1].any() and np.isfinite(inside).all()


@numba.njit
def step_rows(p, g, m, v, rows, step=2, lr=0.1):
    for row in rows:
        jit.adam(p[row], g[row], m[row], v[row], step=step, lr=lr)


@pytest.mark.parametrize(("dtypes", "order"), [("ffff", "C"), ("dfdd", "C"), ("fdff", "F")])
def test_rows_of_any_layout(rng, dtypes, order):
    inside = [np.array(rng.uniform(size=(4, 37)), dtype, order=order) for dtype in dtypes]
    outside = [array.copy() for array in inside]
    step_rows(*inside, (1, 3))
    kernels.adam(*(array[1::2] for array in outside), step=2, lr=0.1)
    np.testing.assert_equal(inside, outside)


def test_bad_input_is_refused_before_any_write():
    p, g, m, v = np.ones((4, 2, 3), "f4")
    with pytest.raises(ValueError, match="same shape"):
        step_rows(p, np.ones((2, 4), "f4"), m, v, (0, 1))
    with pytest.raises(ValueError, match="share memory"):
        step_rows(p, g, m, m, (0, 1))
    with pytest.raises(ValueError, match="step"):
        step_rows(p, g, m, v, (0, 1), 0, 0.1)
    with pytest.raises(ValueError, match="lr"):
        step_rows(p, g, m, v, (0, 1), 1, np.nan)
    with pytest.raises(ValueError, match="momentum_buffer"):
        numba.njit(lambda p, g: jit.sgd(p, g, momentum=0.9))(p, g)
    with pytest.raises(ValueError, match="nesterov"):
        numba.njit(lambda p, g: jit.sgd(p, g, nesterov=True))(p, g)
    with pytest.raises(TypeError, match="step"):
        numba.njit(lambda p, g, m: jit.adagrad(p, g, m, lr_decay=0.1))(p, g, m)
    with pytest.raises(numba.TypingError, match="needs step"):
        numba.njit(lambda p, g, m, v: jit.adam(p, g, m, v))(p, g, m, v)
    with pytest.raises(numba.TypingError, match="float32 or float64"):
        step_rows(p.astype("i4"), g, m, v, (0, 1))
    assert (p == 1).all()


def test_overlap_and_repeats_are_refused_in_any_layout():
    sgd, memory = numba.njit(lambda p, g: jit.sgd(p, g, lr=1.0)), np.ones(8)
    with pytest.raises(ValueError, match="must not share"):
        sgd(memory[:6].reshape(2, 3), memory[2:].reshape(3, 2).T)
    with pytest.raises(ValueError, match="must not share"):
        sgd(memory[:4], memory[5:1:-1])
    with pytest.raises(ValueError, match="elements that share"):
        sgd(np.lib.stride_tricks.as_strided(memory, (4,), (0,)), np.ones(4))
    with pytest.raises(ValueError, match="elements that share"):
        sgd(np.lib.stride_tricks.sliding_window_view(memory, 3, writeable=True), np.ones((6, 3)))
    assert (memory == 1).all()
    sgd(memory[::2], memory[1::2])
    sgd(memory[:4], np.broadcast_to(2.0, 4))
    assert memory.tolist() == [-2, -1, -2, -1, 0, 1, 0, 1]


def test_a_fractional_step_and_a_flag_that_is_no_flag_are_refused():
    with pytest.raises(ValueError, match="step"):
        step_rows(*np.ones((4, 2, 3), "f4"), (0, 1), 1.5, 0.1)
    with pytest.raises(TypeError, match="maximize"):
        numba.njit(lambda p, g: jit.sgd(p, g, maximize=0.5))(*np.ones((2, 3)))


def test_an_update_that_takes_sums_is_refused():
    with pytest.raises(numba.TypingError, match="lamb takes sums over whole tensors"):
        numba.njit(lambda p, g, m, v: kernels.lamb(p, g, m, v, step=1))(*np.ones((4, 70), "f4"))


def halves(dtype):
    param, grad = runs.arrays([(77,), (77,)], 0, dtype)
    grad[:3], param[3] = (np.inf, 0, np.nan), 65504
    return param, grad, *np.abs(runs.arrays([(77,)] * 2, 1))


@pytest.mark.parametrize(("dtype", "words"), [("float16", "i2"), ("bfloat16", "u2")])
def test_sixteen_bits_in_compiled_code(dtype, words):
    options = {"step": 3, "lr": 0.1, "weight_decay": 0.2, "clip_value": 1.5}
    kernels.adamw(*(expected := halves(dtype)), **options, rounding="nearest")
    coefficients, update = kernels.scalar(kernels.adamw, dtype, rounding="nearest")
    found = [halves(dtype), halves(dtype)]

    @numba.njit
    def by_jit(p, g, m, v):
        kernels.jit.adamw(
            p, g, m, v, step=3, lr=0.1, weight_decay=0.2, clip_value=1.5, dtype=dtype, rounding="nearest"
        )
        return kernels.jit.grad_norm(g[3:], dtype=dtype), kernels.jit.grad_norm(g[3::2], dtype=dtype)

    @numba.njit
    def by_scalar(p, g, m, v, c):
        for k in range(len(p)):
            p[k], (m[k], v[k]) = update(p[k], g[k], (m[k], v[k]), c)

    (p, g, *state), (q, h, *others) = found
    norms = by_jit(p.view(words), g.view(words), *state)
    by_scalar(q.view(words), h.view(words), *others, coefficients(**options))
    for own in found:
        np.testing.assert_equal([a.astype("f8") for a in own], [a.astype("f8") for a in expected])
    assert norms == (kernels.grad_norm(g[3:]), pytest.approx(kernels.grad_norm(g[3::2])))


@pytest.mark.integration
@every_case(takes_sums=False)
def test_every_rule_takes_bfloat16_bits(algorithm, options):
    (param, grad, *_), keywords = halves("bfloat16"), algorithm.keywords(options) | {"step": 1}
    state, expected = (kernels.new_state(algorithm.kernel, param, **options) for _ in range(2))
    given = ", ".join([*(f"{name}={name}" for name in state), *(f"{k}={v!r}" for k, v in keywords.items())])
    step = eval(
        f"lambda p, g, {', '.join(state)}: f(p, g, {given}, dtype='bfloat16')", {"f": algorithm.kernel}
    )
    numba.njit(step)((found := param.copy()).view("u2"), grad.view("u2"), *state.values())
    algorithm.kernel(param, grad, **expected, **keywords)
    np.testing.assert_equal([found.astype("f8"), state], [param.astype("f8"), expected])


def test_the_norm_in_compiled_code_cannot_overflow(rng):
    norm = numba.njit(lambda grad: kernels.jit.grad_norm(grad))
    for grad in (rng.normal(size=(200, 300)), np.full((2, 2), 1e200), np.zeros((0, 3))):
        assert norm(grad) == kernels.grad_norm(grad)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda w, x: kernels.jit.sgd(w, w[::-1]), 'with dtype="float16" or "bfloat16"'),
        (lambda w, x: kernels.jit.sgd(x, x[::-1], dtype="float16"), "param is already float32"),
        (lambda w, x: kernels.jit.sgd(w, x, dtype="int8"), "dtype must be one of"),
    ],
)
def test_bad_words_in_compiled_code(call, cause):
    with pytest.raises(numba.TypingError, match=cause):
        numba.njit(call)(np.zeros(2, "u2"), np.zeros(2, "f4"))
