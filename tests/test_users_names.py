"""A user's names and keys stay text, whatever they spell."""

import inspect

import numba
import numpy as np
import pytest

from fusestep import kernels, optim

OPTIONS = ("inf", "nan", "np", "run", "locals", "defaults", "implement", "len", "ValueError", "argument_0")


def kernel_named(name, slot):
    def declaration(): ...

    parameter = inspect.Parameter
    declaration.__name__ = name
    declaration.__signature__ = inspect.Signature(
        [parameter(buffer, parameter.POSITIONAL_OR_KEYWORD) for buffer in ("param", "grad", slot)]
        + [parameter("step", parameter.KEYWORD_ONLY, default=None)]
        + [parameter(option, parameter.KEYWORD_ONLY, default=0.25) for option in ("lr", *OPTIONS, "call")]
    )
    return kernels.algorithm(
        lambda o, progress: (o.lr * o.inf,), lambda p, g, state, c: (p - c[0] * g, (state[0] + g,))
    )(declaration)


@pytest.mark.parametrize("name", ["sgd-0.25", "lambda", "", "call", "100%s é\n"])
def test_a_kernel_may_have_any_name(name):
    kernel = kernel_named(name, "__call__")
    param, total = np.full(2, 10.0), np.zeros(2)
    kernel(param, np.ones(2), total, inf=2.0, call=1.0)
    assert (kernel.__name__, param.tolist(), total.tolist()) == (name, [9.5, 9.5], [1, 1])


def test_options_and_slots_hide_nothing_inside_njit():
    kernel = kernel_named("sgd-0.25 %s é", "function")

    @numba.njit
    def step(p, g, total, lr):
        kernel(p, g, total, lr=lr, inf=2.0, np=1.0, run=1.0, len=1.0, ValueError=1.0, bounds=(0.0, None))

    param, total = np.full(2, 10.0), np.zeros(2)
    step(param, np.ones(2), total, 0.25)
    assert (param.tolist(), total.tolist()) == ([9.5, 9.5], [1, 1])
    with pytest.raises(ValueError, match="lr must"):
        step(param, np.ones(2), total, -1.0)


@pytest.mark.parametrize("key", ["inf", "-inf", "nan", "function", "schedule"])
def test_keys_of_parts_and_groups_stay_text_in_a_file(tmp_path, key):
    for opt in (
        optim.Partition({"*": optim.SGD(1.0), key: optim.SGD(0.25)}),
        optim.SGD(1.0, groups={key: {"lr": 0.25}}),
    ):
        opt.save(tmp_path / "opt")
        params = {"w": np.ones(1), key: np.ones(1)}
        optim.load(tmp_path / "opt").step(params, {path: np.ones(1) for path in params})
        assert (params["w"][0], params[key][0]) == (0, 0.75)


def test_a_path_that_is_not_unicode_replaces_no_file(tmp_path):
    opt = optim.Adam()
    opt.step({"é😀": np.ones(1)}, {"é😀": np.ones(1)})
    opt.save(tmp_path / "opt")
    opt.step({"a\udc80": np.ones(1)}, {"a\udc80": np.ones(1)})
    with pytest.raises(ValueError, match="lone surrogate"):
        opt.save(tmp_path / "opt")
    assert list(optim.load(tmp_path / "opt").state) == ["é😀"]
