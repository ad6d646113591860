"""Bad input is refused by name, before anything is written."""

import numpy as np
import pytest

from fusestep import kernels, optim


def read_only(array):
    array.flags.writeable = False
    return array


BAD_PAIRS = {
    "integer": (np.ones(3, "i4"), np.ones(3), "int32"),
    "complex": (np.ones(3, "c8"), np.ones(3), "complex64"),
    "read-only": (read_only(np.ones(3)), np.ones(3), "read-only"),
    "self-overlapping": (np.lib.stride_tricks.as_strided(np.ones(1), (3,), (0,)), np.ones(3), "share memory"),
    "shape": (np.ones(3), np.ones((3, 1)), "shape"),
    "integer-gradient": (np.ones(3), np.ones(3, "i8"), "int64"),
}


@pytest.mark.parametrize("warm", [False, True], ids=["first-step", "later-step"])
@pytest.mark.parametrize(("param", "grad", "cause"), BAD_PAIRS.values(), ids=BAD_PAIRS)
def test_a_bad_tensor_stops_the_whole_step(device, param, grad, cause, warm):
    opt, good, ones = optim.SGD(1, momentum=0.5), device.full(3, 1, "f8"), device.full(3, 1, "f8")
    if warm:
        opt.step({"a": good, "b": [device.full(3, 1, "f8")]}, {"a": ones, "b": [ones]})
    with pytest.raises((TypeError, ValueError), match=f"'b/0'.*{cause}"):
        opt.step({"a": good, "b": [device.put(param)]}, {"a": ones, "b": [device.put(grad)]})
    with pytest.raises((TypeError, ValueError), match=rf"\[1\].*{cause}"):
        kernels.sgd([good, device.put(param)], [ones, device.put(grad)])
    assert (device.get(good) == 1 - warm).all() and opt.steps == warm and len(opt.state) == 2 * warm


@pytest.mark.parametrize(
    "param", [1.0, np.float32(1), "one", None, np.ma.ones(3), np.ones(3, object), b"abc"], ids=repr
)
def test_what_is_no_float_array_is_refused(param):
    opt = optim.SGD()
    opt.step({"w": np.ones(3)}, {"w": np.ones(3)})
    with pytest.raises(TypeError, match="parameter 'w'"):
        opt.step({"w": param}, {"w": np.ones(3)})


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"a": np.ones(1)}, "no entry for parameter 'b/0'"),
        ({"a": np.ones(1), "b": [np.ones(1)], "c": np.ones(1)}, "'c'"),
        ({"a": np.ones(1), "b": np.ones(1)}, "'b/0'"),
        ({"a": [np.ones(1)], "b": [np.ones(1)]}, "'a'"),
        (np.ones(1), "single array"),
    ],
)
def test_trees_that_differ(grads, message):
    opt, params = optim.SGD(1), {"a": np.ones(1), "b": [np.ones(1)]}
    opt.step(params, {"a": np.ones(1), "b": [np.ones(1)]})
    with pytest.raises(ValueError, match=message):
        opt.step(params, grads)
    assert params["a"] == 0


def test_a_cycle_and_a_repeated_path():
    cycle = [np.ones(1)]
    cycle += [cycle, cycle]
    with pytest.raises(ValueError, match="cycle"):
        optim.SGD().step(cycle, cycle)
    for tree in ({"a/b": np.ones(1), "a": {"b": np.ones(1)}}, {1: np.ones(1), "1": np.ones(1)}):
        with pytest.raises(ValueError, match="same path"):
            optim.SGD().step(tree, tree)


OVERLAPS = {
    "two-gradients": (lambda w: w, lambda w: w),
    "transposed": (lambda w: w, lambda w: w.T),
    "slices": (lambda w: w[:2], lambda w: w[1:3]),
    "strided": (lambda w: w[:, ::2], lambda w: w[:, 2:]),
}


@pytest.mark.parametrize("selectors", OVERLAPS.values(), ids=OVERLAPS)
def test_overlapping_parameters(device, selectors):
    base, a, b = device.views(np.ones((4, 4)), *selectors)
    with pytest.raises(ValueError, match="'a' and .*'b' share memory"):
        optim.SGD().step({"a": a, "b": b}, {"a": device.full(a.shape, 1), "b": device.full(b.shape, 1)})
    assert (device.get(base) == 1).all()


@pytest.mark.parametrize("columns", [2, 40])
def test_interleaved_views_are_fine_until_two_meet(device, columns):
    base, *params = device.views(
        np.zeros((5, columns)), *(lambda w, k=k: w[:, k] for k in [*range(columns), 1])
    )
    grads, opt = [device.full(5, k, "f8") for k in range(columns + 1)], optim.SGD(1)
    for _ in range(2):
        opt.step(params[:-1], grads[:-1])
    with pytest.raises(ValueError, match=f"'1' and .*'{columns}' share memory"):
        opt.step(params, grads)
    assert (device.get(base) == -2 * np.arange(columns)).all()


@pytest.mark.parametrize("moved", range(4), ids=["param", "grad", "exp_avg", "exp_avg_sq"])
def test_an_overlap_that_appears_in_a_later_call(device, moved):
    starts = [*range(0, 800, 10), 53]
    _, *pieces, stray = device.views(np.ones(800), *(lambda w, k=k: w[k : k + 5] for k in starts))
    shuffled = [pieces[k] for k in np.random.default_rng(0).permutation(80)]
    kernels.adam(*(shuffled[k::4] for k in range(4)), step=1)
    buffers = [pieces[k * 20 : k * 20 + 20] for k in range(4)]
    kernels.adam(*buffers, step=1)
    buffers[moved][19] = stray
    for _ in range(2):
        with pytest.raises(ValueError, match=r"param\[5\] and .*\[19\] share memory"):
            kernels.adam(*buffers, step=1)


def test_tied_weights(device):
    param, grad, opt = device.full(3, 1), device.full(3, 1), optim.SGD(0.1, momentum=0.5)
    opt.step({"w": param, "tied": param}, {"w": grad, "tied": grad})
    assert device.get(param) == pytest.approx(0.9) and list(opt.state) == ["w"]
    with pytest.raises(ValueError, match="'w' and .*'tied'"):
        opt.step({"w": param, "tied": param}, {"w": grad, "tied": device.full(3, 1)})
    opt.step({"tied": param, "w": param}, {"tied": grad, "w": None})
    assert device.get(param) == pytest.approx(0.75) and list(opt.state) == ["w"]
    kernels.sgd([param, param], [grad, grad], lr=0.25)
    assert device.get(param) == pytest.approx(0.5)
    with pytest.raises(ValueError, match="'w' and 'tied'.*groups"):
        optim.SGD(groups={"tied": {"lr": 1}}).step({"w": param, "tied": param}, {"w": grad, "tied": grad})


def test_bad_state(device):
    opt, param, grad = optim.Adam(), device.full(3, 1), device.full(3, 1)
    opt.step({"w": param}, {"w": grad})
    for array, cause in (
        (param, "share memory"),
        (device.full(4, 0), "shape"),
        (device.full(3, 0, "i4"), "dtype"),
    ):
        opt.state["w"]["exp_avg"] = array
        with pytest.raises((TypeError, ValueError), match=f"'exp_avg' of 'w'.*{cause}"):
            opt.step({"w": param}, {"w": grad})
    del opt.state["w"]["exp_avg"]
    with pytest.raises(ValueError, match="'w'.*exp_avg"):
        opt.step({"w": param}, {"w": grad})
    assert opt.steps == 1


def test_zero_grads_refuses_shared_and_read_only_gradients(device):
    params, grad = [device.full(3, 1), device.full(3, 1)], device.full(3, 1)
    with pytest.raises(ValueError, match="gradient '0' and gradient '1' share memory"):
        optim.SGD().step(params, [grad, grad], zero_grads=True)
    with pytest.raises(ValueError, match="gradient '1' is read-only"):
        optim.SGD().step(params, [grad, device.put(read_only(np.ones(3)))], zero_grads=True)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("Adam", {"lr": -1}, "lr must be finite and at least 0"),
        ("Adam", {"lr": float("nan")}, "lr must be finite"),
        ("Adam", {"lr": "0.1"}, "lr must be a real number"),
        ("Adam", {"betas": (0.9, 1)}, "betas must each be below 1"),
        ("Adam", {"lr": np.ones(2)}, "lr (must be a real number|has 2 entries, but there are 1)"),
        ("Adam", {"betas": 0.9}, "betas must be 2 numbers"),
        ("Adam", {"eps": -1e-8}, "eps must be finite and at least 0"),
        ("Adam", {"weight_decay": float("inf")}, "weight_decay must be finite"),
        ("Adam", {"maximize": "no"}, "maximize must be True or False"),
        ("Adam", {"clip_value": 0}, "clip_value must be above 0"),
        ("Adam", {"rounding": "up"}, "rounding must be one of"),
        ("Adam", {"seed": 0.5}, "seed must be an integer"),
        ("Adam", {"weight_decy": 0.1}, "(no option|unexpected keyword argument) 'weight_decy'"),
        ("SGD", {"nesterov": True}, "nesterov needs momentum"),
        ("SGD", {"dampening": 2}, "dampening must be at most 1"),
        ("RMSprop", {"alpha": 1.5}, "alpha must be at most 1"),
        ("Adadelta", {"rho": 1.5}, "rho must be at most 1"),
    ],
    ids=str,
)
def test_options_out_of_range(name, options, cause):
    (option,) = options
    buffers = [np.ones(1) for _ in range({"SGD": 2, "RMSprop": 3}.get(name, 4))]
    with pytest.raises((TypeError, ValueError), match=cause):
        getattr(optim, name)(**options)
    in_a_group = f"has no option '{option}'" if option in ("clip_value", "seed") else cause
    with pytest.raises((TypeError, ValueError), match=rf"group '\*'.*{in_a_group}"):
        getattr(optim, name)(groups={"*": options})
    with pytest.raises((TypeError, ValueError), match=cause):
        getattr(kernels, name.lower())(*buffers, step=1, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"clip_norm": -1}, "clip_norm must be above 0"),
        ({"loss_scale": "auto"}, "loss_scale must be a number, .dynamic."),
        ({"loss_scale": 0}, "loss_scale must be above 0"),
        ({"state_dtype": "int8"}, "state_dtype must be one of"),
        ({"groups": ["*"]}, "groups must map patterns to options"),
    ],
    ids=str,
)
def test_class_options_out_of_range(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        optim.Adam(**options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, g, m, v: kernels.adam(p, g, m, v), "missing.*'step'"),
        (lambda p, g, m, v: kernels.adam(p, g, m, v, step=None), "needs step="),
        (lambda p, g, m, v: kernels.adam(p, g, m, v, step=0), "step must be at least 1"),
        (lambda p, g, m, v: kernels.adam(p, g, m, v, step=1.5), "step must be an integer"),
        (lambda p, g, m, v: kernels.adam([p], [g], [m], [v], step=[1, 2]), "step has 2"),
        (lambda p, g, m, v: kernels.adam(p, g, m, None, step=1), "needs the buffer exp_avg_sq"),
        (lambda p, g, m, v: kernels.adabound(p, g, m, v, step=1), "missing.*'base_lr'"),
        (lambda p, g, m, v: kernels.adagrad(p, g, m, lr_decay=0.1), "needs step="),
        (lambda p, g, m, v: kernels.sgd(p, g, m, momentum=0.9, dampening=0.1), "needs step="),
        (lambda p, g, m, v: kernels.sgd(p, g, rounding="stochastic"), "needs step="),
        (
            lambda p, g, m, v: kernels.sgd(p, g, m, rounding="compensated", residual=v.view("i2")),
            "stochastically",
        ),
        (lambda p, g, m, v: kernels.sgd(p, g, momentum=0.9), "momentum needs the buffer"),
        (lambda p, g, m, v: kernels.sgd(p, g, rounding="compensated"), "needs residual="),
        (lambda p, g, m, v: kernels.sgd(p, g, rounding="compensated", residual=m), "must be int16"),
        (lambda p, g, m, v: kernels.sgd(p, g, residual=m.view("i2")), "only used with"),
        (lambda p, g, m, v: kernels.sgd([p, m], [g]), "grad has 1"),
        (lambda p, g, m, v: kernels.sgd([p], g), "lists"),
        (lambda p, g, m, v: kernels.sgd(p, g, dtype="float64"), "untyped"),
        (lambda p, g, m, v: kernels.sgd(p, g, stream=7), "GPU"),
        (lambda p, g, m, v: kernels.set_num_threads(0), "threads must be from 1"),
    ],
)
def test_bad_calls_of_functions(call, message):
    buffers = [np.ones(3, "f2") for _ in range(4)]
    with pytest.raises((TypeError, ValueError), match=message):
        call(*buffers)
    assert (np.array(buffers) == 1).all()


def test_assigning_a_fixed_option_is_an_error():
    with pytest.raises(AttributeError, match="rounding is fixed"):
        optim.AdamW().rounding = "nearest"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: optim.Adam([np.ones(2), np.ones(3)]), "passed to `step`"),
        (lambda: optim.Adam(eps=[1, [2]]), "eps must be a real"),
        (lambda: optim.SGD().step(iter([np.ones(2)]), [np.ones(2)]), "params is a list_iterator"),
        (lambda: kernels.sgd([np.ones(2)] * 2, [np.ones(2)] * 2, step=[1, [2]]), "step must be an integer"),
        (lambda: optim.SGD().step(np.ones(2), optim.Rows([0, [1]], [1, 1])), "indices in gradient"),
        (lambda: optim.SGD().step(np.ones(2), optim.Rows(np.ma.array([0], mask=True), [1])), "masked"),
        (lambda: optim.SGD().step(np.ones(2), optim.Rows([np.ma.array([0], mask=True)], [[1]])), "masked"),
        (
            lambda: optim.SGD().step(np.ones((2, 1)), optim.Rows([0], [np.ma.array([1.0], mask=True)])),
            "masked",
        ),
        (lambda: optim.SGD().step(np.ones((2, 1)), optim.Rows([0], [(np.ma.masked,)])), "masked"),
        (lambda: optim.SGD().step(np.ones(2), optim.Rows([0], [None])), "values in gradient"),
        (lambda: optim.schedules.exponential(1, 10, 1)(400), "overflows"),
        (lambda: optim.from_config({"class": "SGD", "options": {"groups": [1]}}), "groups must map"),
    ],
)
def test_slips_get_their_own_words(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_rows_that_contain_themselves_are_refused():
    cyclic = []
    cyclic += [cyclic, cyclic]
    for rows in (optim.Rows(cyclic, [1]), optim.Rows([0], cyclic)):
        with pytest.raises(TypeError, match="contain themselves"):
            optim.SGD().step(np.ones(2), rows)


def test_assignments_that_would_have_no_effect_are_refused():
    for opt, name in ((optim.Adam(), "learning_rate"), (optim.compat.like("ruby-dnn", "Adam"), "alpha")):
        with pytest.raises(AttributeError, match=name):
            setattr(opt, name, 0.5)


def test_a_refused_stream_leaves_no_state():
    opt = optim.Adam()
    for call in (opt.step, opt.bind):
        with pytest.raises(ValueError, match="stream="):
            call(np.ones(2), np.ones(2), stream=1)
    assert not opt.state


def test_a_mapping_that_hands_out_copies_is_refused(tmp_path):
    np.savez(tmp_path / "weights.npz", w=np.ones(2))
    with np.load(tmp_path / "weights.npz") as weights:
        for params, grads in ((weights, {"w": np.ones(2)}), ([weights], [{"w": np.ones(2)}])):
            with pytest.raises((TypeError, ValueError), match="params|parameter"):
                optim.SGD().step(params, grads)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (
            lambda p: optim.Muon().step([p, p[0].copy()], [p * 1, p[0] * 1]),
            r"'1' has shape \(3,\).*optim.Partition",
        ),
        (lambda p: optim.Muon(adjust_lr_fn="rms"), "adjust_lr_fn must be one of 'original'"),
        (lambda p: kernels.muon(p, p * 1, p * 0, adjust_lr_fn=1), "adjust_lr_fn must be one of"),
        (lambda p: optim.Muon(ns_steps=2.5), "ns_steps must be an integer"),
        (lambda p: optim.Adafactor(beta2_decay=0.8), "beta2_decay must be at most 0"),
        (lambda p: optim.Adafactor(eps=(1e-30, None)), "eps must be a real number"),
        (lambda p: optim.Rprop(etas=(1.2, 0.5)), "etas must be a factor between 0 and 1"),
        (lambda p: optim.ScheduleFreeAdamW(betas=(0, 0.9)), r"betas\[0\] must be above 0"),
        (lambda p: optim.Prodigy(d0=0), "d0 must be above 0"),
        (lambda p: optim.AdEMAMix(betas=(0.9, 0.999)), "betas must be 3 numbers"),
        (lambda p: kernels.adafactor(p, p * 1, p * 0, step=1), r"state must be \['row_var', 'col_var'\]"),
        (
            lambda p: kernels.adafactor(p, p * 1, None, p * 0, p * 0, step=1),
            r"row_var has shape \(2, 3\), but must",
        ),
        (lambda p: kernels.asgd(p, p * 1, p.astype("f2"), step=1), "ax has dtype float16, but .* float32"),
        (
            lambda p: kernels.schedulefreeadamw(p, p * 1, p * 1, p * 0, step=1, carried=[0] * 3),
            "float64 array",
        ),
    ],
)
def test_mistakes_with_an_algorithms_own_options_and_slots_write_nothing(mistake, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mistake(param := np.ones((2, 3), "f4"))
    assert (param == 1).all()
