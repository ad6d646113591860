"""Elements pair by index, whatever the sizes, strides, alignments and dtypes."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from fusestep import kernels, optim
from support.algorithms import ALGORITHMS, every_case
from support.reference import DTYPES, assert_rounded_once
from support.runs import arrays, take_steps


@st.composite
def layouts(draw, ndim, on_gpu):
    order = draw(st.permutations(range(ndim)))
    steps = draw(
        st.just([1] * ndim) | st.lists(st.sampled_from([1, 1, 2, -1, -3]), min_size=ndim, max_size=ndim)
    )
    oddity = draw(st.sampled_from([None, None, "offset"] + ([] if on_gpu else ["unaligned", "swapped"])))
    return order, steps, oddity


def laid_out(values, layout):
    """The backing bytes, and a function from them to a view that holds `values`."""
    order, steps, oddity = layout
    dtype = (
        values.dtype.newbyteorder() if oddity == "swapped" and values.dtype != "bfloat16" else values.dtype
    )
    sizes = [values.shape[axis] * abs(steps[axis]) for axis in order]
    start = {"offset": dtype.itemsize, "unaligned": 1}.get(oddity, 0)
    backing = np.full(start + int(np.prod(sizes)) * dtype.itemsize, 0x3C, np.uint8)

    def view(backing):
        whole = backing[start:].view(dtype).reshape(sizes).transpose(np.argsort(order))
        return whole[(*(slice(None, None, step) for step in steps), ...)]

    view(backing)[...] = values
    return backing, view


SHAPES = st.lists(st.integers(1, 7), max_size=4) | st.sampled_from(
    [[0], [3, 0], [8191], [8193], [65537], [17, 33], [130, 150], [70, 4200], [2100, 35], [3, 40, 129]]
)
MIXES = [
    ("f8", "f4", "f8"),
    ("f4", "f4", "f4"),
    ("f4", "f8", "bfloat16"),
    ("f2", "f2", "f4"),
    ("bfloat16",) * 3,
]


@settings(max_examples=150)
@given(data=st.data(), shape=SHAPES, mix=st.sampled_from(MIXES), zero_grads=st.booleans())
def test_any_layout(device, data, shape, mix, zero_grads):
    rng, layout = np.random.default_rng(0), layouts(len(shape), device.is_gpu)
    shared = data.draw(layout)
    values = [np.asarray(rng.uniform(0.5, 2, shape)).astype(dtype) for dtype in (*mix, mix[-1])]
    hosts = [laid_out(array, data.draw(st.just(shared) | layout)) for array in values]
    backings, buffers = zip(*(device.views(backing, view) for backing, view in hosts), strict=True)

    kernels.adam(*buffers, step=3, lr=0.1, zero_grads=zero_grads, rounding="nearest")

    p, g, m, v = (array.astype("f8") for array in values)
    p, state = ALGORITHMS["Adam"].reference_step(p, g, {"exp_avg": m, "exp_avg_sq": v}, 3, lr=0.1)
    for expected, (before, view), backing in zip(
        (p, g * (not zero_grads), *state.values()), hosts, backings, strict=True
    ):
        after = np.array(device.get(backing))
        assert_rounded_once(
            view(after).astype(view(after).dtype.name), expected, "f8" if mix[0] == "f8" else "f4"
        )
        view(after)[...] = view(before)
        np.testing.assert_array_equal(after, before, "bytes between the elements have changed")


@pytest.mark.parametrize("param_dtype", DTYPES)
def test_every_dtype_mix_in_one_call(device, rng, param_dtype):
    mixes = [(param_dtype, grad, state) for grad in DTYPES for state in DTYPES]
    hosts = [[rng.normal(size=37).astype(dtype) for dtype in mix] for mix in mixes]
    buffers = [[device.put(array) for array in tensor] for tensor in hosts]
    kernels.sgd(*zip(*buffers, strict=True), lr=0.1, momentum=0.5, rounding="nearest")
    for (p, g, b), (param, _, velocity) in zip(hosts, buffers, strict=True):
        expected = 0.5 * b.astype("f8") + g.astype("f8")
        compute = "f8" if param_dtype == "float64" else "f4"
        assert_rounded_once(device.get(velocity), expected, compute)
        assert_rounded_once(device.get(param), p.astype("f8") - 0.1 * expected, compute)


GRID = np.array([[0, 2, 4], [1, 3, 5]], "f4")


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    "grad",
    [
        np.asfortranarray(GRID),
        GRID[::-1, ::-1],
        np.broadcast_to(GRID[0], (2, 3)),
        np.broadcast_to(np.float32(2), (2, 3)),
    ],
    ids=["transposed", "reversed", "broadcast-row", "broadcast-scalar"],
)
def test_gradients_pair_by_index(device, order, grad):
    param, opt = device.put(np.zeros((2, 3), "f4", order=order)), optim.SGD(1, momentum=0.5, clip_norm=1e9)
    result = opt.step(param, device.put(grad))
    np.testing.assert_array_equal(device.get(param), -grad)
    np.testing.assert_array_equal(device.get(opt.state["0"]["momentum_buffer"]), grad)
    assert result.grad_norm == pytest.approx(np.linalg.norm(grad))


def test_a_strided_parameter_is_updated_where_it_is(device):
    base, param = device.views(np.zeros(8, "f4"), lambda base: base[::2])
    optim.SGD(1).step(param, device.full(4, 1))
    assert device.get(base).tolist() == [-1, 0] * 4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_tails(device, dtype):
    sizes = [7, 16, 33, 64, 8191, 8192, 8193, 65535, 65536, 65537]
    params = [device.full(size, 1, dtype) for size in sizes]
    optim.SGD(0.5, rounding="nearest").step(params, [device.full(size, 1, dtype) for size in sizes])
    assert all((device.get(param) == 0.5).all() for param in params)


def test_an_array_without_axes(device):
    param = device.array(1.0, "f8")
    optim.SGD(0.1, momentum=0.9).step(param, device.array(2.0, "f8"))
    assert device.get(param) == 0.8


def test_one_step_count_for_each_tensor(device):
    steps = list(range(1, 301))  # More cohorts than a GPU's block has threads.
    buffers = [[device.full(2, 1, "f8") for _ in steps] for _ in range(4)]
    kernels.adam(*buffers, step=steps, lr=0.1)
    for step, param in zip(steps, buffers[0], strict=True):
        expected, _ = ALGORITHMS["Adam"].reference_step(
            1.0, 1.0, {"exp_avg": 1.0, "exp_avg_sq": 1.0}, step, lr=0.1
        )
        np.testing.assert_allclose(device.get(param), expected, rtol=1e-13)


@pytest.mark.slow
def test_more_than_two_to_the_31_elements():
    param = np.zeros(2**31 + 8, "f2")
    kernels.sgd(param, np.ones(param.shape, "f2"), lr=1)
    assert param.view("u2").min() == param.view("u2").max() == np.float16(-1).view("u2")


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
