"""Other systems' optimizers and their saved state."""

import numpy as np
import pytest
from sklearn.neural_network import _stochastic_optimizers

from fusestep import optim
from fusestep.optim.compat import like, load_state
from support.algorithms import ALGORITHMS, where
from support.recorded import recorded, recording, replay


def reproduce(device, system, case):
    opt = like(system, case["optimizer"], **case["config"])
    if "initial_state" in case:
        load_state(opt, system, case["initial_state"])
    replay(device, opt, case, 1e-12 if case["dtype"] == "float64" else 1e-5)
    assert optim.from_config(opt.get_config()).get_config() == opt.get_config()
    return opt


@recorded("dfdx")
def test_dfdx(device, case):
    opt = reproduce(device, "dfdx", case)
    assert all(array.dtype == case["dtype"] for slots in opt.state.values() for array in slots.values())
    if "moment2" in case["state"] and case["dtype"] == "float32":
        np.testing.assert_allclose(
            device.get(opt.state["w"]["exp_avg_sq"]), case["state"]["moment2"]["w"], rtol=2e-6
        )


@recorded("luma")
def test_luma(device, case):
    reproduce(device, "luma", case)


@recorded("ruby-dnn")
def test_ruby_dnn(device, case):
    ours, loaded = reproduce(device, "ruby-dnn", case), like("ruby-dnn", case["optimizer"], **case["config"])
    load_state(loaded, "ruby-dnn", {"status": case["state"]})  # Their slots mean what ours do.
    for path, slots in loaded.state.items():
        for slot, array in slots.items():
            np.testing.assert_allclose(
                device.get(ours.state[path][slot]), array, rtol=0, atol=1e-5 * np.abs(array).max()
            )


@recorded("tfjs")
def test_tfjs(device, case):
    assert reproduce(device, "tfjs", case).steps == case["state"]["iter"]


@recorded("tensor-js")
def test_tensor_js(device, case):
    reproduce(device, "tensor-js", case)


def test_defaults_are_each_systems_own():
    for name, defaults in recording("ruby-dnn")["formats"]["defaults"].items():
        assert like("ruby-dnn", name, **defaults).get_config() == like("ruby-dnn", name).get_config()
    for system, name, key in (
        ("tfjs", "AdadeltaOptimizer", "getConfig_of_train_adadelta_defaults"),
        ("tensor-js", "Adam", "defaults"),
    ):
        assert (
            like(system, name, **recording(system)["formats"][key]).get_config()
            == like(system, name).get_config()
        )


def continue_case(device, opt, system, name, expected, tolerance):
    """The last two steps of a recorded case."""
    (case,) = [case for case in recording(system)["cases"] if case["name"] == name]
    replay(
        device,
        opt,
        case | {"params": case["expected"][5], "grads": case["grads"][6:], "expected": expected},
        tolerance,
    )


def test_resuming_a_ruby_dnn_dump(device):
    resume, opt = recording("ruby-dnn")["formats"]["resume"], like("ruby-dnn", "Adam")
    load_state(opt, "ruby-dnn", resume["dump"])
    continue_case(device, opt, "ruby-dnn", "adam", resume["expected_after_load"], 1e-6)
    load_state(opt, "ruby-dnn", resume["dump"], steps=6)  # With the count that the dump lost.
    (unbroken,) = [case["expected"][6:] for case in recording("ruby-dnn")["cases"] if case["name"] == "adam"]
    continue_case(device, opt, "ruby-dnn", "adam", unbroken, 1e-6)


def test_resuming_tfjs_weights(device):
    formats = recording("tfjs")["formats"]
    opt = like("tfjs", formats["className"], **formats["getConfig"])
    load_state(opt, "tfjs", formats["getWeights"])
    continue_case(device, opt, "tfjs", formats["case"], formats["expected_after_setWeights"], 1e-6)
    assert opt.steps == 8


def test_resuming_a_luma_state_dict(device):
    formats, opt = recording("luma")["formats"], like("luma", "RMSProp", lr=0.003)
    load_state(opt, "luma", formats["state_dict"], paths=["w", "b"])
    param = device.full(3, 0, "f8")
    opt.step({"b": param}, {"b": device.full(3, 1e-3, "f8")})
    square = 0.99 * np.array(formats["state_dict"]["tensors"]["1.square_avg"]) + 0.01 * 1e-6
    np.testing.assert_allclose(device.get(param), -0.003 * 1e-3 / (np.sqrt(square) + 1e-8), rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"momentum": 0.9, "dampening": 0.5}), ("Adam", {"amsgrad": True, "foreach": True})]
    + [(row.name, {}) for row in where(plain=True, in_torch=True)],
)
def test_taking_over_from_live_torch(device, rng, name, options):
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(rng.normal(size=shape)) for shape in ((2, 3), (4,))]
    theirs, ours = getattr(torch.optim, name)(tensors, **options), like("torch", name, **options)
    for step in range(9):
        if step == 4:
            load_state(ours, "torch", theirs.state_dict(), paths=["w", "b"])
            params = {path: device.put(tensor.numpy()) for path, tensor in zip("wb", tensors, strict=True)}
        for tensor in tensors[: 1 + bool(step)]:  # The second starts a step late.
            tensor.grad = torch.tensor(rng.normal(size=tensor.shape))
        theirs.step()
        if step >= 4:
            ours.step(
                params, {path: device.put(t.grad.numpy()) for path, t in zip("wb", tensors, strict=True)}
            )
    for param, tensor in zip(params.values(), tensors, strict=True):
        np.testing.assert_allclose(
            device.get(param), tensor.numpy(), rtol=0, atol=1e-9 if ALGORITHMS[name].torch_rounds else 1e-13
        )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGDOptimizer", {}),
        ("SGDOptimizer", {"nesterov": False}),
        ("SGDOptimizer", {"momentum": 0}),
        ("AdamOptimizer", {}),
        ("AdamOptimizer", {"beta_2": 0.8, "epsilon": 0.01}),
    ],
)
def test_live_sklearn(device, rng, name, options):
    expected = [rng.normal(size=(3, 4))]
    theirs, ours, param = (
        getattr(_stochastic_optimizers, name)(expected, **options),
        like("sklearn", name, **options),
        device.put(expected[0]),
    )
    for step in range(8):
        if step == 4:
            theirs.learning_rate = theirs.learning_rate_init = ours.lr = 0.03
        grad = rng.normal(size=(3, 4))
        theirs.update_params(expected, [grad])
        ours.step(param, device.put(grad))
    np.testing.assert_allclose(device.get(param), expected[0], rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: like("keras", "Adam"), "keras"),
        (lambda: like("luma", "Adam"), "RMSProp"),
        (lambda: like("tfjs", "AdadeltaOptimizer", lr=1), "learningRate"),
        (lambda: like("dfdx", "Adam", weight_decay=0.1), "L2"),
        (lambda: like("tensor-js", "Adam", backend="wasm"), "backend"),
        (lambda: like("sklearn", "SGDOptimizer", lr_schedule="adaptive"), "opt.lr"),
        (lambda: load_state(optim.Adam(), "dfdx", {}), "dfdx"),
        (lambda: load_state(optim.Adadelta(), "tfjs", {}), "like"),
        (lambda: load_state(like("dfdx", "RMSprop"), "torch", {"state": {}}), "like"),
        (lambda: load_state(optim.RMSprop(), "luma", {"0.square_avg": [1.0, None]}), "null"),
        (lambda: load_state(optim.Adam(), "torch", {}), "not the state"),
        (lambda: load_state(optim.Adam(), "luma", {"tensors": {"0.square_avg": [1.0]}}), "'0'"),
        (
            lambda: load_state(optim.RMSprop(), "luma", {"tensors": {"1.square_avg": [1.0]}}, paths=["w"]),
            "paths",
        ),
        (
            lambda: load_state(
                like("ruby-dnn", "AdaBound"), "ruby-dnn", recording("ruby-dnn")["formats"]["resume"]["dump"]
            ),
            "Adam",
        ),
    ],
)
def test_what_cannot_be_reproduced_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
