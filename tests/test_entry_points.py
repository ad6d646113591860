"""Every entry point accepts and refuses the same options, and gives the same bits for them."""

import copy
from math import inf, nan

import numba
import numpy as np
import pytest

from fusestep import kernels, optim
from fusestep.kernels import hyperparams

USUAL = {"lr": 0.5, "betas": (0.5, 0.75), "eps": 0.125, "weight_decay": 0.25}
# For each option: values that are good, and values that are bad.
VALUES = {
    "lr": ([0.0, 2.0], [-1.0, inf, nan]),
    "betas": ([(0.0, 0.999)], [(1.0, 0.5), (0.5, -0.1), (nan, 0.5)]),
    "eps": ([0.0], [-1e-8, inf]),
    "weight_decay": ([0.0, 3.0], [-0.1, inf, nan]),
    "decoupled_weight_decay": ([True, 0], [2, 0.5]),
    "maximize": ([True, 1], [-1, nan]),
    "grad_scale": ([-2.0, 0.0], [inf, -inf, nan]),
    "clip_value": ([0.5, inf], [0.0, -1.0, nan]),
    "zero_grads": ([True], [2]),
    "bounds": ([(0.0, 1.0), (1.0, 1.0), (-inf, inf)], [(inf, inf), (-inf, -inf), (1.0, 0.0), (nan, 1.0)]),
    "ema_decay": ([0.0, 0.5], [1.0, -0.5, nan]),
    "rounding": (["Nearest"], ["up", 0]),
    "seed": ([-3, 2**70, 2.0], [0.5, True, "1"]),
    "dtype": (["float32"], ["int8"]),
    "state_dtype": (["float32", "param"], ["int8"]),
    "lr_scale": ([1.0, 0.25, 0.0], [-1.0, inf, nan]),
    "clip_norm": ([inf], [0.0, nan]),
    "loss_scale": ([1.0], [0.0, inf, "static"]),
    "skip_nonfinite": ([True], [2]),
    "cautious_decay": ([False, 0], [2, 0.5]),
    "clip_tensor_norm": ([inf], [0.0, -1.0, nan]),
    "accumulate": ([1, 1.0], [0, 1.5]),
}


def by_function(param, grad, options):
    kernels.adam(param, grad, **kernels.new_state(kernels.adam, param, **options), step=1, **options)


def by_function_again(param, grad, options):
    """A kernel function remembers what it has approved, so this call follows one with the usual options."""
    state = kernels.new_state(kernels.adam, [param], ema_decay=0.5)
    kernels.adam([param.copy()], [grad], **copy.deepcopy(state), step=1, ema_decay=0.5, **USUAL)
    kernels.adam([param], [grad], **state, step=1, **{"ema_decay": 0.5} | options)


@numba.njit
def compiled(
    p,
    g,
    m,
    v,
    ema,
    lr,
    betas,
    eps,
    decay,
    decoupled,
    maximize,
    scale,
    clip,
    zero,
    bounds,
    ema_decay,
    cautious,
    lr_scale,
):
    kernels.jit.adam(
        p, g, m, v, step=1, lr=lr, betas=betas, eps=eps, weight_decay=decay, decoupled_weight_decay=decoupled,
        maximize=maximize, grad_scale=scale, clip_value=clip, zero_grads=zero, bounds=bounds, ema=ema,
        ema_decay=ema_decay, cautious_decay=cautious, lr_scale=lr_scale,
    )  # fmt: skip


def by_jit(param, grad, options):
    off = {"decoupled_weight_decay": 0, "maximize": 0, "grad_scale": 1, "clip_value": inf, "zero_grads": 0}
    given = (
        USUAL | off | {"bounds": (-inf, inf), "ema_decay": 0, "cautious_decay": 0, "lr_scale": 1} | options
    )
    # As floats, so that all the cases share one compilation.
    numbers = [value if type(value) is tuple else float(value) for value in given.values()]
    compiled(param, grad, *np.zeros((3, len(param)), "f4"), *numbers)


coefficients, update = kernels.scalar(kernels.adam)
update_one = numba.njit(lambda param, grad, c: update(param, grad, (0.0, 0.0), c))


def by_scalar(param, grad, options):
    c = coefficients(step=1, **options)
    param[:] = [update_one(*pair, c)[0] for pair in zip(param, grad, strict=True)]


def by_class(param, grad, options):
    optim.Adam(**options).step(param, grad)


def by_assignment(param, grad, options):
    opt = optim.Adam()
    for name, value in options.items():
        setattr(opt, name, value)
    opt.step(param, grad)


def by_group(param, grad, options):
    optim.Adam(groups={"*": options}).step(param, grad)


def by_schedule(param, grad, options):
    schedules = {name: lambda step, value=value: value for name, value in options.items()}
    optim.Adam(**schedules).step(param, grad)


def by_partition(param, grad, options):
    whole = {name: value for name, value in options.items() if name not in USUAL}
    optim.Partition({"*": optim.Adam(**{name: options[name] for name in USUAL})}, **whole).step(param, grad)


def by_torch_class(param, grad, options):
    torch = pytest.importorskip("torch")
    from fusestep.optim.torch import Adam

    (tensor := torch.from_numpy(param)).grad = torch.from_numpy(grad)
    Adam([tensor], **options).step()


def has(*scopes, without=None):
    common = [option for option in hyperparams.TABLE if any(scope in option.scope for scope in scopes)]
    return [
        *USUAL,
        *(own.name for own in common if own.name not in USUAL and not (without and without in own.scope)),
    ]


ENTRY_POINTS = {
    by_function: has(hyperparams.KERNEL),
    by_function_again: has(hyperparams.KERNEL),
    # The types of these three decide what is compiled, so test_jit_rounding.py has them.
    by_jit: [name for name in has(hyperparams.JIT) if name not in ("dtype", "rounding", "seed")],
    by_scalar: has(hyperparams.SCALAR),
    by_class: has(hyperparams.CLASS),
    by_assignment: has(hyperparams.CLASS, without=hyperparams.FIXED),
    by_group: has(hyperparams.GROUP),
    by_schedule: has(hyperparams.SCHEDULE),
    by_partition: has(hyperparams.WHOLE, hyperparams.INHERITED),
    by_torch_class: [name for name in has(hyperparams.CLASS) if name != "lr_scale"],  # That key is timm's.
}
OF_KERNELS = (by_function, by_function_again, by_jit, by_scalar)


def arrays():
    return np.float32([1, -2, 0.25]), np.float32([3, 0.125, -1])


def test_every_common_option_has_values_here():
    assert VALUES.keys() == {*USUAL, *hyperparams.BY_NAME}


@pytest.mark.parametrize(
    ("entry_point", "name"),
    [(entry_point, name) for entry_point, names in ENTRY_POINTS.items() for name in names],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_good_values_give_the_same_bits_and_bad_ones_are_refused(entry_point, name):
    good, bad = VALUES[name]
    keyword = "ema" if name == "ema_decay" and entry_point not in OF_KERNELS else name
    for value in good:
        (found, grad), (expected, same_grad) = arrays(), arrays()
        entry_point(found, grad, USUAL | {keyword: value})
        by_function(expected, same_grad, USUAL | ({name: value} if name in ENTRY_POINTS[by_function] else {}))
        assert found.tobytes() == expected.tobytes() and grad.tobytes() == same_grad.tobytes(), value
    for value in bad:
        param, grad = arrays()
        with pytest.raises((TypeError, ValueError), match=f"{keyword}.* must"):
            entry_point(param, grad, USUAL | {keyword: value})
        assert param.tobytes() == arrays()[0].tobytes()


@pytest.mark.parametrize(
    "entry_point", [by_function, by_function_again, by_jit, by_scalar, by_class, by_group, by_torch_class]
)
def test_cautious_decay_must_be_decoupled(entry_point):
    (param, grad), cautious = arrays(), USUAL | {"cautious_decay": True}
    with pytest.raises(ValueError, match="cautious_decay needs decoupled decay"):
        entry_point(param, grad, cautious)
    entry_point(param, grad, cautious | {"decoupled_weight_decay": True})
    start = arrays()[0]  # Only the first weight moves towards 0, and so decays.
    assert param == pytest.approx(start - 0.5 * grad / (abs(grad) + 0.125) - [0.125, 0, 0])


@pytest.mark.parametrize("entry_point", ENTRY_POINTS, ids=lambda function: function.__name__)
def test_without_decay_an_infinite_weight_does_not_reach_the_moments(entry_point):
    param = np.float32([-inf])
    entry_point(param, np.float32([1]), USUAL | {"weight_decay": 0.0})
    assert param[0] == -inf  # NaN moments would make it NaN.


def test_nor_once_the_decay_has_been_turned_off(device):
    opt, grad = optim.Adam(weight_decay=0.1), device.full(1, 1)
    opt.step(device.full(1, 1), grad)
    opt.weight_decay = 0
    for own in (copy.deepcopy(opt), opt):
        own.step(param := device.full(1, -inf), grad)
        assert device.read(param) == -inf and np.isfinite(device.read(own.state["0"]["exp_avg"]))
