"""Muon's stacks, polynomials and dtypes, and the libraries that multiply its matrices."""

import copy
import pickle
import sys
import tracemalloc
import types

import numpy as np
import pytest

from fusestep import kernels, optim
from fusestep.kernels.algorithms import newton_schulz
from fusestep.kernels.algorithms.newton_schulz import POLAR_EXPRESS
from fusestep.kernels.arrays import products
from fusestep.kernels.arrays.views import flat_view
from fusestep.kernels.dispatch.transforms import Transforms
from support import devices, libraries, resident, runs

USUAL = (3.4445, -4.775, 2.0315)
PLAIN = {"lr": 1, "momentum": 0, "weight_decay": 0}


def by_singular_values(grad, triples=(USUAL,) * 5):
    left, values, right = np.linalg.svd(grad.astype("f8") / np.linalg.norm(grad), full_matrices=False)
    for a, b, c in triples:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right * max(1, grad.shape[0] / grad.shape[1]) ** 0.5


def change(grad, device=devices.Cpu(), **options):  # noqa: B008
    optim.Muon(**PLAIN, **options).step(param := device.put(np.zeros_like(grad)), device.put(grad))
    return -device.get(param)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("shape", "axes"), [((4, 9, 5), 1), ((2, 3, 4, 6), 2), ((3, 4, 2, 3), 1)])
def test_each_matrix_of_a_stack_is_its_own(device, rng, shape, axes):
    grad = rng.normal(size=shape).astype("f4")
    matrices = grad.reshape(-1, shape[axes], np.prod(shape[axes + 1 :]))
    matrices[0], matrices[1] = 0, 1e30 * matrices[1]
    found = change(grad, device, groups={"*": {"stack_axes": float(axes)}}).reshape(matrices.shape)
    assert not found[0].any()
    for own, matrix in zip(found[1:], matrices[1:], strict=True):
        assert error(own, by_singular_values(matrix.astype("f8"))) < 1e-4


def test_three_axes_are_refused_unless_the_option_is_given(device, rng):
    grad = rng.normal(size=(2, 5, 3))
    params = {"a": device.full((5, 3), 0, "f8"), "b": device.full(grad.shape, 0, "f8")}
    with pytest.raises(ValueError, match=r"'b' has shape .* pass stack_axes=1"):
        (opt := optim.Muon(**PLAIN)).step(params, grads := {"a": device.put(grad[0]), "b": device.put(grad)})
    assert not device.read(params["a"]).any()
    opt.stack_axes = 0
    opt.step(params, grads)
    np.testing.assert_allclose(-device.read(params["b"]), change(grad, stack_axes=0))
    with pytest.raises(ValueError, match=r"param has shape .* pass stack_axes=1"):
        kernels.muon(*np.ones((3, 2, 7, 11)))


@pytest.mark.parametrize(
    ("given", "triples"),
    [
        ([(2, -1.5, 0.5), USUAL], [(2, -1.5, 0.5), *[USUAL] * 4]),
        (np.array([(2, -1.5, 0.5), USUAL, (1.5, -0.5, 0)]), [(2, -1.5, 0.5), USUAL, *[(1.5, -0.5, 0)] * 3]),
        ([[2, -1.5, 0.5]] * 9, [(2, -1.5, 0.5)] * 5),
        ("Polar-Express", POLAR_EXPRESS[:5]),
    ],
)
def test_a_polynomial_for_each_iteration(rng, tmp_path, given, triples):
    grad, opt = rng.normal(size=(6, 9)), optim.Muon(**PLAIN, ns_coefficients=given)
    opt.save(tmp_path / "opt")
    for own in (opt, optim.load(tmp_path / "opt"), pickle.loads(pickle.dumps(opt))):
        own.step(param := np.zeros_like(grad), grad)
        assert error(-param, by_singular_values(grad, triples)) < 1e-12
    kernels.muon(other := np.zeros_like(grad), grad, np.zeros_like(grad), **PLAIN, ns_coefficients=given)
    assert (other == param).all()


@pytest.mark.parametrize("shape", [(128, 400), (600, 130)])
@pytest.mark.parametrize("rank", [3, 128])
@pytest.mark.parametrize(("polynomials", "steps"), [(USUAL, 5), (USUAL, 7), ("polar_express", 5)])
def test_oblong_matrices_lose_little_on_the_gram_matrix(rng, shape, rank, polynomials, steps):
    grad = rng.normal(size=(shape[0], rank)) * np.geomspace(1, 1e-3, rank) @ rng.normal(size=(rank, shape[1]))
    triples = POLAR_EXPRESS[:steps] if isinstance(polynomials, str) else [USUAL] * steps
    for dtype, tolerance in (("f8", 1e-10), ("f4", 5e-3)):
        found = change(grad.astype(dtype), ns_coefficients=polynomials, ns_steps=steps)
        assert error(found, by_singular_values(grad.astype(dtype), triples)) < tolerance


def test_the_unclamped_scale(rng):
    grad = rng.normal(size=(4, 16))
    assert error(change(grad, adjust_lr_fn="spectral_unclamped"), by_singular_values(grad) / 2) < 1e-12


@pytest.mark.parametrize(("dtype", "least", "most"), [(np.float32, 1e-8, 1e-5), ("bfloat16", 1e-3, 0.05)])
def test_the_dtype_of_the_products(device, rng, dtype, least, most):
    grad = rng.normal(size=(30, 20))
    assert least < error(change(grad, device, ns_dtype=dtype), by_singular_values(grad)) < most


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stack_axes": 1}, r"'b' has shape \(2, 2\), which leaves no matrices after stack_axes=1"),
        ({"stack_axes": -1}, "stack_axes must be at least 0"),
        ({"stack_axes": 0.5}, "stack_axes must be an integer"),
        ({"ns_dtype": "float16"}, "ns_dtype must be one of float32, bfloat16"),
        ({"ns_coefficients": "quintic"}, "ns_coefficients must be three numbers, a list"),
        ({"ns_coefficients": [(1, 2, 3), (1, 2)]}, "ns_coefficients must be three numbers"),
        ({"ns_coefficients": [(1, 2, np.nan)]}, "ns_coefficients must be finite"),
        ({"ns_coefficients": []}, "ns_coefficients must be three numbers"),
    ],
)
def test_bad_options_write_nothing(options, cause):
    params = {"a": np.ones((2, 2, 2, 2)), "b": np.ones((2, 2))}
    with pytest.raises((TypeError, ValueError), match=cause):
        optim.Muon(**options).step(params, copy.deepcopy(params))
    assert all((param == 1).all() for param in params.values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_batch_gives_the_bits_of_its_matrices_alone(dtype, library):
    put = pytest.importorskip("torch").from_numpy if library == "torch" else np.asarray
    shapes = [(64, 64), (33, 70), (64, 64), (0, 3), (33, 70), (64, 64), (256, 128), (256, 128)]
    grads, together, alone = ([*map(put, runs.arrays(shapes, seed))] for seed in (0, 1, 1))
    optim.Muon(ns_dtype=dtype).step(together, grads)
    for param, grad, expected in zip(alone, grads, together, strict=True):
        optim.Muon(ns_dtype=dtype).step(param, grad)
        assert (param == expected).all()


@pytest.mark.parametrize(
    ("features", "is_faster"),
    [("+avx2,-avx512bf16,-amx-bf16", False), ("+amx-bf16", True), ("+avx512bf16", True)],
)
def test_the_torch_class_picks_bfloat16_where_the_cpu_has_it(monkeypatch, rng, features, is_faster):
    torch = pytest.importorskip("torch")
    from fusestep.optim.torch import Muon

    def change_by(cls, **options):
        (param := torch.zeros(grad.shape)).grad = torch.from_numpy(grad)
        cls([param], **PLAIN, **options).step()
        return -param.numpy()

    grad, rule = rng.normal(size=(40, 24)).astype("f4"), products.multiplies_bfloat16
    monkeypatch.setattr(products, "multiplies_bfloat16", lambda own: rule(features))
    is_faster &= torch.backends.mkldnn.is_available()
    assert (change_by(Muon) == change_by(Muon, ns_dtype=torch.bfloat16 if is_faster else torch.float32)).all()
    assert Muon([torch.zeros(2, 2)]).state_dict()["param_groups"][0].get("ns_dtype") is None
    assert (change(grad, ns_dtype="fastest") == change(grad)).all()  # NumPy has no faster dtype.
    assert error(change_by(Muon, ns_dtype="float32"), change(grad)) < 1e-5
    if hasattr(torch.optim, "Muon"):
        assert error(change_by(Muon, ns_dtype="bfloat16"), change_by(torch.optim.Muon)) < 0.03


def test_products_on_the_host_warn(driver, rng, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.warns(UserWarning, match="copying its matrices to the CPU.*install CuPy"):
        change(rng.normal(size=(3, 3)), devices.Gpu())


@pytest.fixture(params=["numpy", "torch", "cupy"])
def multiplier(request, monkeypatch):
    """The device on which each library multiplies."""
    if request.param == "cupy":
        resident.cupy(monkeypatch, request.getfixturevalue("driver"))
        return devices.Gpu()
    put = pytest.importorskip("torch").tensor if request.param == "torch" else np.array
    return types.SimpleNamespace(put=put, get=np.asarray)


@pytest.mark.parametrize(("dtype", "scales"), [("f4", (3e37, 1e-30, 1e-39)), ("f8", (1e307, 1e160, 1e-170))])
def test_the_step_does_not_depend_on_the_gradients_scale(multiplier, rng, dtype, scales):
    grad = rng.normal(size=(64, 64))
    stack = np.array([grad * scale for scale in (1, *scales, 0)], dtype)
    together = change(stack, multiplier, eps=0, stack_axes=1)
    for *found, zero in (together, [change(matrix, multiplier, eps=0) for matrix in stack]):
        assert all(error(matrix, by_singular_values(grad)) < 1e-4 for matrix in found)
        assert not zero.any()


@pytest.mark.parametrize(("dtype", "eps"), [("f4", 1e-7), ("f8", 1e-7), ("f8", 1e-170)])
def test_a_norm_below_eps_gives_way_to_it(multiplier, dtype, eps):
    found = change(np.full((4, 4), eps / 100, dtype), multiplier, eps=eps, ns_steps=0)
    assert np.allclose(found, 0.01, rtol=1e-6, atol=0)


def test_the_gpu_clips_each_tensor_by_its_own_norm(driver, monkeypatch):
    resident.cupy(monkeypatch, driver)
    shapes, outcomes = [(9, 5), (4, 7), (0, 3), (9, 5)], []
    for device in (devices.Cpu(), devices.Gpu()):
        opt = optim.Muon(0.1, clip_tensor_norm=3, accumulate=2, groups={"3": {"momentum": 0.5}})
        params = [*map(device.put, runs.arrays(shapes, 0))]
        grads = [[device.put(grad * seed) for grad in runs.arrays(shapes, seed)] for seed in range(1, 7)]
        results = [opt.step(params, each) for each in grads][1::2]
        assert opt.steps == opt.counts["3"] == 3 and all(result.applied for result in results)
        norms = [[result.grad_norm, *result.grad_norms.values()] for result in results]
        outcomes.append([norms, *map(device.get, params), device.get(opt.state["1"]["momentum_buffer"])])
    for expected, found in zip(*outcomes, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("scale", [1, 3e37])
def test_the_products_take_only_memory_that_was_reserved(monkeypatch, rng, dtype, scale):
    update, peaks = Transforms.update, []

    def traced(*arguments):
        tracemalloc.start()
        update(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    grad = (scale * rng.normal(size=(2, 64, 8000))).astype("f4")
    change(grad, ns_dtype=dtype, stack_axes=1)
    monkeypatch.setattr(Transforms, "update", traced)
    change(grad, ns_dtype=dtype, stack_axes=1)
    assert peaks[0] < grad.nbytes / 16


@pytest.mark.parametrize(("stream", "handle"), [(0x70, 0x70), (0, 1), (2, 2)])
@pytest.mark.parametrize("library", ["cupy 13", "cupy 14", "torch"])
@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_librarys_products_run_in_its_own_memory_and_on_the_steps_stream(
    driver, monkeypatch, library, stream, handle
):
    """The library's CPU routines stand in for its GPU ones, on the host's view of the emulated memory."""
    from support.ptx import DEVICE_OFFSET

    memory, gpu = devices.Gpu().full(1 << 16, 0, "u1"), devices.Gpu()
    blocks = iter(flat_view(memory.start - DEVICE_OFFSET, 1 << 16, "uint8").reshape(2, -1))
    if library == "torch":
        convert = devices.torch_on_the_standin(monkeypatch, stream=0x60)
        entered = libraries.torch_streams(monkeypatch)
        from_numpy = sys.modules["torch"].from_numpy
        monkeypatch.setattr(products.TorchProducts, "_new_bytes", lambda *_: from_numpy(next(blocks)))
    else:
        cupy = libraries.cupy(monkeypatch, has_from_external=library == "cupy 14", stream=0x60)
        cupy.empty = lambda *_: next(blocks)
        entered = cupy.entered
        convert = lambda array: array  # noqa: E731
    monkeypatch.setattr(products.Products, "address", memory.start)
    opened = products.Products.opened

    def in_the_streams_order(*arguments):
        with memory.device.current():
            driver.cuStreamSynchronize(handle)
        return opened(*arguments)

    monkeypatch.setattr(products.Products, "opened", in_the_streams_order)
    grads = runs.arrays([(9, 5)] * 3, 0)
    params, on_gpu = [gpu.full((9, 5), 0) for _ in grads], [*map(gpu.put, grads)]
    driver.launch_streams.clear()
    optim.Muon(**PLAIN).step([*map(convert, params)], [*map(convert, on_gpu)], stream=stream)
    assert set(entered) == set(driver.launch_streams) == {handle} and len(driver.launch_streams) == 4
    assert all(error(-gpu.get(p), by_singular_values(g)) < 1e-4 for p, g in zip(params, grads, strict=True))


def test_a_list_of_coefficients_lasts_only_while_it_is_in_use(rng):
    grad = rng.normal(size=(3, 4))
    idle = optim.Muon(**PLAIN, ns_coefficients=[(2, -1.5, 0.5), USUAL])
    idle.step(np.zeros_like(grad), grad)
    busy = optim.Muon()
    before = len(newton_schulz._LISTS)
    for number in range(50):
        busy.ns_coefficients = [(2 + number / 100, -1.5, 0.25), USUAL]
        busy.step(np.zeros_like(grad), grad)
        kernels.muon(*np.ones((3, 2, 2)), ns_coefficients=[USUAL, (2, -1.5, number / 100)])
    assert len(newton_schulz._LISTS) <= before + 2
    idle.step(param := np.zeros_like(grad), grad)
    assert error(-param, by_singular_values(grad, [(2, -1.5, 0.5), *[USUAL] * 4])) < 1e-12


def test_coefficients_as_a_list_of_arrays():
    triples, params = [(3.4, -4.7, 2.0), (2.0, -1.5, 0.5)], np.zeros((2, 3, 4))
    for param, given in zip(params, (triples, [*np.array(triples)]), strict=True):
        optim.Muon(ns_coefficients=given).step(param, np.arange(12.0).reshape(3, 4))
    assert params[0].any() and (params[0] == params[1]).all()
