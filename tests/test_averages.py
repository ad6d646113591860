"""The moving average of the weights, and `averaged`."""

import copy
import types

import numpy as np
import pytest
from numba import njit

from fusestep import kernels, optim
from support import runs
from support.reference import DTYPES


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_average_follows_the_weight_with_its_residual(device, rng, dtype, order):
    start = rng.normal(size=(7, 41)).astype(dtype)
    param, opt = device.put(start), optim.SGD(1e-3, ema=0.75)
    weight = mean = start.astype("f8")
    for _ in range(5):
        opt.step(param, device.put(np.asarray(grad := rng.normal(size=(7, 41)), order=order)))
        weight = weight - 1e-3 * grad
        mean = 0.75 * mean + 0.25 * weight
    found = device.get(opt.state["0"]["ema"])
    assert found.dtype == ("f8" if dtype == "float64" else "f4")
    np.testing.assert_allclose(found, mean, rtol=0, atol=8 * np.finfo(found.dtype).eps)


def test_a_slow_average_of_bfloat16_weights_moves(device):
    param, grad = device.full(1, 1, "bfloat16"), device.full(1, 0)
    opt = optim.SGD(ema=0.999, state_dtype="bfloat16", momentum=0.5)
    opt.step(param, grad)
    opt.state["0"]["ema"][...] = 0
    for _ in range(1000):
        opt.step(param, grad)
    assert device.read(opt.state["0"]["ema"])[0] == pytest.approx(1 - 0.999**1000, abs=1e-4)


def test_it_rests_when_its_weight_does(device):
    params, opt = [device.full(1, 0) for _ in range(3)], optim.SGD(1, ema=0.5, skip_nonfinite=True)
    opt.groups = {"2": {"ema": None}}
    for second in (1, None, np.nan):
        opt.step(params, [device.full(1, 1), second and device.full(1, second), device.full(1, 1)])
    assert [device.read(opt.state[path]["ema"])[0] for path in "01"] == [-1.25, -0.5] and not opt.state["2"]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_average_that_is_filled_after_a_skipped_first_step_is_kept(device, accumulate):
    opt = optim.SGD(0.0, ema=0.5, skip_nonfinite=True, accumulate=accumulate)
    params = [device.array([0]), device.array([0])]
    for _ in range(accumulate):
        opt.step(params, [device.array([np.inf])] * 2)
    opt.state["1"]["ema"][...] = 2
    params[0][...] = params[1][...] = 4
    for _ in range(accumulate):
        opt.step(params, [device.array([1])] * 2)
    assert [device.get(opt.state[path]["ema"])[0] for path in "01"] == [4, 3]


def test_rows_move_their_own_average():
    table, opt = np.ones((3, 2)), optim.SGD(1, ema=0.5)
    opt.step(table, optim.Rows([1], np.ones((1, 2))))
    assert opt.state["0"]["ema"][:, 0].tolist() == [1, 0.5, 1]


def trained(device, dtype):
    params = {"w": device.put(np.linspace(1, 2, 12).reshape(3, 4).T.astype(dtype)), "idle": device.full(2, 7)}
    params["tied"], grad = params["w"], device.full((4, 3), 1)
    opt, grads = optim.Adam(0.1, ema=0.5), {"w": grad, "idle": None, "tied": grad}
    for _ in range(3):
        opt.step(params, grads)
    return opt, params, grads


@pytest.mark.parametrize("dtype", DTYPES)
def test_averaged_leaves_no_trace(device, tmp_path, dtype):
    (opt, params, grads), (twin, others, _) = trained(device, dtype), trained(device, dtype)
    with pytest.raises(ValueError, match="a step inside `averaged`"), opt.averaged(params):
        np.testing.assert_array_equal(
            device.get(params["w"]), device.get(opt.state["w"]["ema"]).astype(dtype)
        )
        assert (device.read(params["idle"]) == 7).all()
        with opt.averaged(params):
            opt.get_config()
        opt.step(params, grads)
    opt.save(tmp_path / "opt")
    opt = optim.load(tmp_path / "opt")
    with opt.averaged(params):
        assert (device.read(params["w"]) != device.read(others["w"])).all()
    for own, weights in ((opt, params), (twin, others)):
        own.step(weights, grads)
    assert device.get(params["w"]).tobytes() == device.get(others["w"]).tobytes()
    np.testing.assert_equal(opt.state_dict(), twin.state_dict())


def test_blocks_that_overlap_restore_the_weights_when_the_last_ends(device):
    opt, params, _ = trained(device, "float32")
    weights = device.get(params["w"])
    first, second = opt.averaged(params), opt.averaged(params)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    np.testing.assert_array_equal(device.get(params["w"]), device.get(opt.state["w"]["ema"]))
    second.__exit__(None, None, None)
    np.testing.assert_array_equal(device.get(params["w"]), weights)


def test_weights_that_have_become_tied_show_the_owners_average(device):
    params, opt = {"a": device.full(2, 1), "b": device.full(2, 5)}, optim.SGD(1, ema=0.5)
    opt.step(params, {"a": device.full(2, 1), "b": device.full(2, 1)})
    params["b"] = params["a"]
    with opt.averaged(params):
        assert (device.get(params["a"]) == 0.5).all()
    assert (device.get(params["a"]) == 0).all()


def test_an_unused_average_follows_its_weight_whatever_the_count(device):
    param, opt = device.full(2, 0), optim.SGD(0, ema=0.999)
    step = opt.bind(param, device.full(2, 1))
    opt.counts["0"] = 10
    param[...] = 5
    step()
    assert (device.get(opt.state["0"]["ema"]) == 5).all()


def test_averaged_restores_any_bits(device):
    odd = np.array([0x7FA00001, 0x80000000, 1, 0xFF800000], "u4").view("f4")
    opt = optim.SGD(ema=0.5)
    opt.step(device.full(4, 1), device.full(4, 0))
    with opt.averaged(param := device.put(odd)):
        assert (device.read(param) == 1).all()
    assert device.get(param).tobytes() == odd.tobytes()


def test_averaged_takes_a_torch_models_parameters():
    torch = pytest.importorskip("torch")
    model, opt = torch.nn.Linear(1, 1), optim.SGD(1, ema=0.5)
    start = model.bias.item()
    model(torch.ones(1)).backward()
    opt.step(model.parameters())
    with opt.averaged(model.parameters()):
        assert model.bias.item() == pytest.approx(start - 0.5)
    assert model.bias.item() == pytest.approx(start - 1)


def test_averaged_refuses_before_it_writes(device):
    opt, params = optim.SGD(1, ema=0.5), {name: device.full(2, 1) for name in "ab"}
    opt.step(params, {name: device.full(2, 1) for name in "ab"})
    for own, given, message in (
        (optim.SGD(), params, "keeps no average; make it with ema="),
        (opt, [params["a"]], r"averages are of \['a', 'b'\]"),
        (opt, params | {"b": device.full(3, 1)}, "'ema' of 'b'.*shape"),
    ):
        with pytest.raises(ValueError, match=message), own.averaged(given):
            pass
    assert not device.read(params["a"]).any() and copy.copy(opt).step(params, None).applied


def test_kernel_functions_take_an_average(device):
    param, grad, mean = device.full(9, 1, "bfloat16"), device.full(9, 1), device.full(9, 1)
    kernels.sgd([param], [grad], lr=0.5, ema=[mean], ema_decay=0.75, step=1)
    assert (device.read(mean) == 0.875).all()
    for options, message in (
        ({"ema": mean}, "go together"),
        ({"ema_decay": 0.5}, "go together"),
        ({"ema": mean, "ema_decay": 1}, "below 1"),
        ({"ema": device.full(9, 1, "bfloat16"), "ema_decay": 0.5}, "ema.*float32"),
        ({"ema": grad, "ema_decay": 0.5}, "share memory"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            kernels.sgd(param, grad, lr=0.5, step=1, **options)
    assert (device.read(param) == 0.5).all()


def test_inside_njit():
    @njit
    def step(param, grad, mean):
        kernels.jit.sgd(param, grad, lr=4.0, ema=mean, ema_decay=0.5, bounds=(-1.0, None))

    param, grad, mean = np.ones((3, 5))
    step(param, grad, mean)
    assert (param == -1).all() and not mean.any()


@pytest.mark.parametrize("make", [optim.ScheduleFreeAdamW, optim.ASGD, lambda: optim.SGD(ema=0.5)])
def test_saving_inside_averaged_is_refused(device, tmp_path, make):
    opt = runs.stepped(make(), params := runs.ones(device, "a"), 2, device)
    with opt.averaged(params), pytest.raises(ValueError, match="save both outside the block"):
        opt.save(tmp_path / "opt")
    assert not (tmp_path / "opt").exists()


@pytest.mark.parametrize("ema", [None, 0.5])
def test_schedule_free_shows_its_own_average_once_however_deep_the_blocks(device, ema):
    opt = runs.stepped(optim.ScheduleFreeAdamW(0.1, ema=ema), params := runs.ones(device, "a"), 3, device)
    opt.ema = None
    with opt.averaged(params):
        with opt.averaged(params):
            assert device.read(params["a"]) == pytest.approx(0.8)
        assert device.read(params["a"]) == pytest.approx(0.8)
    assert device.read(params["a"]) == pytest.approx(0.79)


def test_every_weight_that_can_be_is_restored():
    leaves = {name: types.SimpleNamespace(data=np.ones(2), grad=np.ones(2)) for name in "abcd"}
    (opt := optim.SGD(1, ema=0.5)).step(leaves)
    with (
        pytest.raises(ValueError, match=r"\['a', 'd'\] still hold their averages") as caught,
        opt.averaged(leaves),
    ):
        leaves["a"].data.flags.writeable = False
        leaves["c"].data, leaves["d"].data = leaves["c"].data.copy(), leaves["d"].data[:1].copy()
    assert [leaf.data[0] for leaf in leaves.values()] == [0.5, 0, 0, 0.5]
    np.testing.assert_array_equal(caught.value.weights["a"], [0, 0])


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize("early", ["bind", "a skipped step"])
def test_an_average_starts_from_the_weights_of_its_first_step(device, early, reloads):
    param, opt = device.full(2, 0), optim.SGD(0, ema=0.999, skip_nonfinite=True)
    opt.bind(param, device.full(2, 1)) if early == "bind" else opt.step(param, device.full(2, np.nan))
    opt = copy.deepcopy(opt) if reloads else opt
    param[...] = 5
    for _ in range(2):
        with opt.averaged(param):
            assert (device.read(param) == 5).all()
        opt.step(param, device.full(2, 1))


def test_an_average_that_the_user_has_filled_in_is_kept(device):
    opt = optim.SGD(0, ema=0.5)
    step = opt.bind(device.full(2, 0), device.full(2, 1))
    opt.state["0"]["ema"][...] = 8
    step()
    assert (device.read(opt.state["0"]["ema"]) == 4).all()


def test_an_average_starts_when_its_schedule_first_gives_a_decay(device):
    opt = optim.SGD(1, ema=lambda steps: None if steps < 3 else 0.5)
    param = device.full(2, 0)
    for _ in range(4):
        opt.step(param, device.full(2, -1))
    assert device.get(opt.state["0"]["ema"]).tolist() == [3.5, 3.5]
