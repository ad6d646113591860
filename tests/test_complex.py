"""Complex tensors are stepped as pairs of reals."""

import numpy as np
import pytest

from fusestep import kernels, optim
from support.algorithms import every_algorithm, every_case
from support.runs import arrays

# These algorithms have more to show than their defaults do.
OPTIONS = {
    "SGD": {"momentum": 0.8, "nesterov": True},
    "Adagrad": {"initial_accumulator_value": 0.5},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Adam": {"amsgrad": True, "maximize": True},
}


def values(rng, dtype="complex128", shape=(5, 7)):
    return np.asarray(rng.normal(size=shape) + 1j * rng.normal(size=shape), dtype)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@every_algorithm(plain=True, in_torch=True)
def test_they_match_torch(device, rng, algorithm, dtype):
    torch = pytest.importorskip("torch")
    start, options = values(rng, dtype), {"lr": 0.05, "weight_decay": 0.1, **OPTIONS.get(algorithm.name, {})}
    param, tensor = device.put(start), torch.tensor(start)
    ours, theirs = algorithm.cls(**options), getattr(torch.optim, algorithm.name)([tensor], **options)
    for _ in range(7):
        tensor.grad = torch.tensor(grad := values(rng, dtype))
        theirs.step()
        ours.step(param, device.put(grad))
    tolerance = 1e-5 if dtype == "complex64" else 1e-7 if algorithm.torch_rounds else 1e-12
    np.testing.assert_allclose(device.get(param), tensor, rtol=0, atol=tolerance)
    for slot, array in ours.state["0"].items():
        np.testing.assert_allclose(device.get(array), theirs.state[tensor][slot], rtol=0, atol=tolerance)


LAYOUTS = {
    "C": lambda array: array,
    "F": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, 1)[::-1, ::2][::-1],
    "one": lambda array: array[0, 0, ...],
}


@pytest.mark.parametrize("grad_dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_feature_sees_the_parts(device, rng, layout, grad_dtype):
    def parts(array):
        return np.stack((array.real, array.imag), -1)

    options = {"lr": 0.3, "clip_norm": 1, "ema": 0.5, "bounds": (-1, 1), "accumulate": 2, "clip_value": 0.1}
    start = LAYOUTS[layout](values(rng))
    param, expected, ours, reals = (
        device.put(start),
        parts(start),
        optim.Adam(**options),
        optim.Adam(**options),
    )
    for _ in range(4):
        grad = device.put(host := values(rng, grad_dtype, start.shape))
        norm = ours.step(param, grad, zero_grads=True).grad_norm
        assert norm == pytest.approx(reals.step(expected, parts(host)).grad_norm)
        assert not device.get(grad).any()
    np.testing.assert_allclose(parts(device.get(param)), expected, rtol=0, atol=1e-12)
    with ours.averaged(param):
        np.testing.assert_allclose(parts(device.get(param)), reals.state["0"]["ema"], rtol=0, atol=1e-12)


def test_kernel_functions_and_rows(device):
    param, grad, buffer = (device.full(2, value, "complex64") for value in (0, 3 + 4j, 1j))
    kernels.sgd(param, grad, buffer, lr=1, momentum=0.5, step=2)
    assert (device.get(param) == -3 - 4.5j).all() and kernels.grad_norm(grad) == pytest.approx(50**0.5)
    table = np.zeros((3, 2), complex)
    optim.SGD(1).step(table, optim.Rows([1, 1], np.full((2, 2), 1j)))
    assert table[:, 0].tolist() == [0, -2j, 0]


def test_torch_tensors_and_their_lazy_conjugates():
    torch = pytest.importorskip("torch")
    param = torch.nn.Parameter(torch.tensor([1 + 2j]))
    param.abs().square().backward()
    optim.SGD(0.25).step([param])
    assert param.item() == pytest.approx(0.5 + 1j)
    optim.SGD(1).step(param, torch.tensor([1j]).conj())
    assert param.item() == pytest.approx(0.5 + 2j)


def test_real_and_complex_do_not_mix(device):
    real, paired = device.full(2, 1), device.full(2, 1, "complex64")
    for param, grad in ((real, paired), (paired, real)):
        with pytest.raises(TypeError, match="gradient 'w'.*complex"):
            optim.SGD().step({"w": param}, {"w": grad})
    assert (device.get(real) == 1).all() and (device.get(paired) == 1).all()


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
