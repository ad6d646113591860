"""Users' algorithms, through the mechanism of the built-in ones."""

import collections
import inspect
import math

import numba
import numpy as np
import pytest

from fusestep import kernels, optim
from support.adabelief import AdaBelief, adabelief
from support.processes import python
from support.reference import DTYPES, assert_rounded_once
from support.runs import arrays


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_class_in_every_dtype(device, rng, dtype):
    start, grad = rng.normal(size=(2, 99)).astype(dtype)
    param, opt = device.put(start), AdaBelief(0.1, clip_norm=1e3, rounding="nearest")
    opt.step(param, device.put(grad))
    compute = "f8" if dtype == "float64" else "f4"
    g = grad.astype("f8")
    variance = 0.001 * (0.9 * g) ** 2 + 1e-16
    assert_rounded_once(
        device.get(param), start.astype("f8") - 0.1 * g / (np.sqrt(variance / 0.001) + 1e-16), compute
    )
    assert_rounded_once(device.get(opt.state["0"]["exp_avg_var"]), variance, compute)


def test_it_has_a_signature_a_config_and_works_in_njit():
    assert inspect.signature(AdaBelief).parameters["betas"].default == (0.9, 0.999)
    assert type(optim.from_config(AdaBelief().get_config())) is AdaBelief
    inside, outside = np.ones((2, 4, 5))
    numba.njit(lambda a: adabelief(a[0], a[1], a[2], a[3], step=1))(inside)
    adabelief(*outside, step=1)
    assert (inside == outside).all() and inside[0, 0] < 1


def kernel_of(rule):
    @kernels.algorithm(lambda o, progress: (o.lr,), rule)
    def mine(param, grad, *, step=None, lr=1.0): ...

    return mine


def test_closures_and_helpers_do_not_share_a_kernel(device):
    def with_gain(gain):
        helper = numba.njit(lambda grad: gain * grad)
        return kernel_of(lambda param, grad, state, c: (param - c[0] * helper(grad), state))

    for gain in (2, 3):
        param = device.full(3, 0)
        with_gain(np.float32(gain))(param, device.full(3, 1))
        assert (device.get(param) == -gain).all()


def positive(grad):
    if grad < 0:
        raise ValueError
    return grad


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda param, grad, state, c: (param - positive(grad), state), "check="),
        (lambda param, grad, state, c: (param - 0.5 * grad, state), "literal"),
        (lambda param, grad, state, c: param - grad, r"must return \(param, state\)"),
        (lambda param, grad, state, c: (param - grad.nonsense, state), "nonsense"),
    ],
)
def test_a_rule_that_cannot_compile_gets_a_short_error(device, rule, cause):
    param = device.full(3, 0)
    with pytest.raises(TypeError, match=cause) as caught:
        kernel_of(rule)(param, device.full(3, 1))
    assert len(str(caught.value).splitlines()) <= 11 and not device.get(param).any()


def test_a_literal_is_explained_by_its_cause_alone(device):
    with pytest.raises(TypeError) as caught:
        kernel_of(lambda param, grad, state, c: (param - 1 * grad, state))(*(device.full(3, 1) for _ in "pg"))
    _, cause = str(caught.value).splitlines()
    assert cause.startswith("  its rule must return") and cause.endswith("pass it in as a coefficient")


def test_a_users_class_does_not_displace_a_built_in_one():
    class Adam(optim.Optimizer, kernel=adabelief): ...

    assert type(optim.from_config(optim.Adam().get_config())) is optim.Adam
    assert type(optim.from_config(Adam().get_config())) is Adam


def test_classes_of_one_name_are_never_confused():
    def define(module):
        return type("Namesake", (optim.SGD,), {"__module__": module})

    first = define("first")
    saved_while_alone, second = first().get_config(), define("second")
    assert [type(optim.from_config(cls().get_config())) for cls in (first, second)] == [first, second]
    with pytest.raises(ValueError, match="first and second"):
        optim.from_config(saved_while_alone)


def test_a_subclass_with_its_own_arguments_comes_back_as_it_was():
    class Halved(optim.SGD):
        def __init__(self, lr=1.0, momentum=0.9, **options):
            super().__init__(lr / 2, momentum=momentum, **options)
            self.note = "kept"

    class ByWidth(optim.SGD):
        def __init__(self, width):
            super().__init__(1 / width, momentum=0.5)

    twin = optim.from_config(Halved(0.5).get_config())
    assert (type(twin), twin.lr, twin.note, twin.get_config()["options"]["momentum"]) == (
        Halved,
        0.25,
        "kept",
        0.9,
    )
    partial = optim.from_config({"class": "Halved", "options": {"lr": 0.25}})
    assert partial.get_config() == twin.get_config()
    assert optim.from_config(ByWidth(8).get_config()).get_config() == ByWidth(8).get_config()


def test_a_subclass_with_methods_is_never_made_without_its_init():
    class Repeated(optim.SGD):
        times = 1

        def __init__(self, times):
            super().__init__(0.1, momentum=0.5)
            self.times = times

        def step(self, params, grads):
            for _ in range(self.times):
                super().step(params, grads)

    config = Repeated(3).get_config()
    with pytest.raises(TypeError, match=r"'times'.*as keywords"):
        optim.from_config(config)
    twin = optim.from_config(config, times=3, lr=0.2)
    assert (twin.times, twin.lr, twin.momentum) == (3, 0.2, 0.5)


@pytest.mark.parametrize(
    ("coefficients", "value"),
    [(lambda o, progress: (1 // int(o.knob - 1),), 2), (lambda o, progress: (-math.log2(1 - o.knob),), 0.5)],
)
def test_an_option_without_a_default_may_be_a_count_or_a_fraction(coefficients, value):
    @kernels.algorithm(coefficients, lambda param, grad, state, c: (param - c[0] * grad, state))
    def mine(param, grad, *, step=None, lr=1.0, knob): ...

    mine(param := np.zeros(1), np.ones(1), knob=value)
    assert param == -1


@pytest.mark.parametrize(
    "name", ["bounds", "ema", "ema_decay", "accumulate", "clip_norm", "grad_sum", "groups"]
)
@pytest.mark.parametrize("header", ["param, grad, {}, *, step, lr", "param, grad, *, step, lr, {}=1.0"])
def test_a_common_name_is_reserved(name, header):
    exec(f"def clashing({header.format(name)}): ...", scope := {})
    with pytest.raises(TypeError, match=f"'{name}', as every .* rename it, and pass renamed="):
        kernels.algorithm(lambda o, progress: (o.lr,), lambda p, g, state, c: (p, state))(scope["clashing"])


def test_coefficients_that_read_a_common_option_are_named():
    @kernels.algorithm(lambda o, progress: (o.weight_decay,), lambda p, g, state, c: (p, state))
    def nosy(param, grad, *, step=None, lr=1.0): ...

    with pytest.raises(TypeError, match="coefficients of nosy.*weight_decay"):
        nosy(np.ones(1), np.ones(1))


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


def test_a_programs_own_class_may_have_a_built_ins_name(tmp_path):
    own = """
        @kernels.algorithm(lambda o, progress: (o.shift,), lambda p, g, s, c: (p - c[0], s))
        def adabelief(param, grad, *, step, lr=1.0, shift=3.0): ...
        class AdaBelief(optim.Optimizer, kernel=adabelief): ...
    """
    optim.AdaBelief().save(tmp_path / "ours")
    python(own + '    AdaBelief(shift=5).save("theirs")', cwd=tmp_path)
    check = """    optim.load("theirs").step(param := np.zeros(1), np.ones(1))
        assert param == -5 and type(optim.load("ours")) is optim.AdaBelief
        assert type(optim.from_config({"class": "AdaBelief", "options": {}})) is AdaBelief
    """
    python(own + check, cwd=tmp_path)
    assert "define or import yours first" in python('optim.load("theirs")', cwd=tmp_path, status=1)
    assert type(optim.from_config({"class": "Adan", "options": {}})) is optim.Adan
