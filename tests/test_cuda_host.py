"""The real host code over the stand-in driver: launches, waits, streams, devices, and planted faults."""

import copy
import functools
import gc
import re
import sys
import types

import numpy as np
import pytest

from fusestep import kernels, optim
from support import soak
from support.devices import Gpu, GpuArray, tensors
from support.processes import python, run

gpu = Gpu()


@pytest.mark.parametrize(("options", "launches"), [({}, 2), ({"clip_norm": 1, "loss_scale": "dynamic"}, 4)])
@pytest.mark.parametrize("count", [1, 1000])
def test_launches_do_not_grow_and_the_host_never_waits(driver, count, options, launches):
    params, grads, opt = tensors(count), tensors(count), optim.AdamW(**options)
    gc.collect()  # Freeing an earlier test's arrays would count as waiting.
    driver.calls.clear()
    opt.step(params, grads)
    assert driver.waits == 0
    driver.calls.clear()
    result = opt.step(params, grads)
    assert (driver.calls["cuLaunchKernel"], driver.calls["cuMemcpyHtoDAsync"], driver.waits) == (
        launches,
        0,
        0,
    )
    assert result.applied and driver.waits == bool(options)
    assert gpu.get(params[-1]) == pytest.approx(0.998, abs=1e-4)


def test_queued_steps_each_see_their_own_addresses_and_rate(driver):
    opt, param, grads = optim.SGD(clip_norm=1e9), gpu.full(4, 0), [gpu.full(4, 10**k) for k in range(4)]
    driver.calls.clear()
    results = []
    for opt.lr, grad in zip((1, 2, 3, 4), grads, strict=True):
        results.append(opt.step(param, grad))
    assert driver.waits == 0 and (gpu.get(param) == -4321).all()
    for _ in range(10):  # Reuses the memory that the first results came through.
        opt.step(param, grads[0])
    assert [result.grad_norm for result in results] == [2, 20, 200, 2000]


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    "given",
    [
        None,
        0x30,
        types.SimpleNamespace(cuda_stream=0x30),
        types.SimpleNamespace(__cuda_stream__=lambda: (0, 0x30)),
    ],
)
def test_a_step_is_ordered_between_its_producers_work(driver, given, backwards):
    from cuda.bindings import driver as cu

    driver.backwards = backwards
    param, grad, late, seen = (
        GpuArray(np.full(4, v, "f4"), stream=s) for v, s in ((0, 0x20), (0, 0x40), (7, 1), (0, 1))
    )
    with param.device.current():
        cu.cuMemcpyDtoDAsync(grad.start, late.start, 16, 0x40)
        optim.SGD(1, momentum=0.5).step(param, grad, stream=given)
        cu.cuMemsetD8Async(grad.start, 0, 16, 0x40)
        cu.cuMemcpyDtoDAsync(seen.start, param.start, 16, 0x20)
    assert set(driver.launch_streams) == {0x20 if given is None else 0x30}
    assert (gpu.get(seen) == -7).all()


def test_graph_capture_is_refused(driver, monkeypatch):
    (param, grad), captured = tensors(2), GpuArray(np.ones(5, "f4"), stream=0x50)
    monkeypatch.setattr(driver, "capturing", {0x50})
    with pytest.raises(ValueError, match="graph"):
        kernels.sgd(param, grad, stream=0x50)
    with pytest.raises(ValueError, match="graph"):
        kernels.sgd(param, captured)


def test_making_freeing_or_reading_state_leaves_a_capture_intact(driver, monkeypatch):
    (param, grad), old, kept = tensors(2), optim.Adam(clip_norm=1), optim.Adam()
    new = optim.Adagrad(initial_accumulator_value=1)
    old.step(param, grad), kept.step(param, grad)
    gc.collect()
    driver.calls.clear()
    with monkeypatch.context() as capture:
        capture.setattr(driver, "capturing", {0x50})
        old.reset()
        gc.collect()
        assert driver.calls["cuMemFree"] == 1
        with pytest.raises(ValueError, match="graph"):
            new.step(param, grad, stream=0x50)
        cuda = types.SimpleNamespace(get_current_stream=lambda device: types.SimpleNamespace(ptr=0x50))
        capture.setitem(sys.modules, "cupy", types.SimpleNamespace(cuda=cuda))
        with pytest.raises(ValueError, match="graph"):
            kept.state_dict()
    assert not driver.ruined_by and not new.state and new.steps == 0
    assert new.step(param, grad).applied and (gpu.get(new.state["0"]["sum"]) == 2).all()


def test_state_takes_the_memory_that_a_pool_has_kept(driver, monkeypatch):
    param, grad = tensors(2)
    emptied = types.SimpleNamespace(free_all_blocks=lambda: setattr(driver, "full", False))
    monkeypatch.setattr(driver, "full", True)
    with pytest.raises(MemoryError):
        optim.Adam().step(param, grad)
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(get_default_memory_pool=lambda: emptied))
    assert optim.Adam().step(param, grad).applied


def test_state_comes_from_a_few_slabs_which_go_with_it(driver):
    params, grads, opt = tensors(1000, size=256), tensors(1000, size=256), optim.Adam()
    gc.collect()
    driver.calls.clear()
    opt.step(params, grads)
    assert driver.calls["cuMemsetD8Async"] < 10 and driver.calls["cuMemAlloc"] < 15
    kept = opt.state["999"]["exp_avg"]
    opt.reset()
    assert driver.calls["cuMemFree"] == driver.calls["cuMemsetD8Async"] - 1
    assert kept.copy_to_host() == pytest.approx(0.1) and (gpu.get(params[0]) == gpu.get(params[-1])).all()


def test_a_gpu_too_old_for_the_compilers_is_named(driver):
    from fusestep.kernels.backends.cuda import loop

    with pytest.raises(ValueError, match=r"capability 3\.0"):
        loop.decide_ptx((3, 0))


def test_one_tensor_must_be_on_one_device(driver):
    on_second = GpuArray(np.ones(5, "f4"), ordinal=1)
    for grad, where in ((np.ones(5, "f4"), "the CPU"), (on_second, "CUDA device 1")):
        with pytest.raises(ValueError, match=f"gradient 'w' is on {where}.*CUDA device 0"):
            optim.SGD().step({"w": gpu.full(5, 1)}, {"w": grad})
    with pytest.raises(ValueError, match="aligned"):
        kernels.sgd(gpu.full(2, 1), GpuArray(np.zeros(9, "u1")[1:].view("f4")))


def test_tensors_on_several_devices_share_one_norm(driver):
    def spread(values):
        cpu, first, second = (np.array([value], "f4") for value in values)
        return [cpu, GpuArray(first), GpuArray(second, ordinal=1)]

    opt, params = optim.SGD(1, momentum=0.5, clip_norm=3.5), spread([0, 0, 0])
    assert opt.step(params, spread([2, 3, 6])).grad_norm == 7
    bad = spread([1, 1, np.nan])
    assert not opt.step(params, bad, zero_grads=True).applied
    assert [gpu.get(array)[0] for array in params + bad] == [-1, -1.5, -3, 0, 0, 0]
    assert "device=1" in repr(opt.state["2"]["momentum_buffer"])


def test_state_is_a_cuda_array_with_memory_of_its_own(driver):
    opt, grad = optim.SGD(momentum=0.5), np.asfortranarray(np.arange(6, dtype="f4").reshape(2, 3))
    opt.step(gpu.put(grad), gpu.put(grad))
    state = opt.state["0"]["momentum_buffer"]
    copied = copy.deepcopy(state)
    kernels.sgd(types.SimpleNamespace(__cuda_array_interface__=state.__cuda_array_interface__), copied, lr=3)
    assert (state.copy_to_host() == -2 * grad).all() and (copied.copy_to_host() == grad).all()


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1}])
def test_a_change_uploads_one_table_and_never_waits(driver, options):
    params, grads, opt = tensors(4), tensors(4), optim.Adam(**options)
    opt.step(params, grads)
    gc.collect()
    for opt.lr, given in ((1e-3, [None, *grads[1:]]), (0.5, [None, *grads[1:]]), (0.5, grads[::-1])):
        driver.calls.clear()
        opt.step(params, given)
        assert (driver.calls["cuMemcpyHtoDAsync"], driver.waits) == (1, 0)


def test_a_refused_step_leaves_the_devices_tables_to_be_sent(driver, monkeypatch):
    (param, first), second, opt = tensors(2), gpu.full(5, 10), optim.SGD(1)
    opt.step(param, first, stream=0x50)
    kernels.sgd(param, first, lr=1, stream=0x50)
    with monkeypatch.context() as capture:
        capture.setattr(driver, "capturing", {0x50})
        for step in (opt.step, functools.partial(kernels.sgd, lr=1)):
            with pytest.raises(ValueError, match="graph"):
                step(param, second, stream=0x50)
    opt.step(param, second, stream=0x50)
    kernels.sgd(param, second, lr=1, stream=0x50)
    assert (gpu.get(param) == -21).all() and opt.steps == 2


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1e9}])
@pytest.mark.parametrize(
    "call", ["cuStreamIsCapturing", "cuEventQuery", "cuMemcpyHtoDAsync", "cuLaunchKernel"]
)
def test_after_an_error_of_the_drivers_nothing_is_launched_or_counted(driver, monkeypatch, call, options):
    (param, first), second, opt = tensors(2), gpu.full(5, 10), optim.SGD(1, **options)
    assert all(opt.step(param, grad).applied for grad in (first, second, first))
    driver.launch_streams.clear()
    with monkeypatch.context() as patch:
        patch.setattr(driver, "failing", {call})
        with pytest.raises(RuntimeError, match="CUDA_ERROR_UNKNOWN"):
            opt.step(param, second)
    assert not driver.launch_streams and opt.steps == 3
    opt.step(param, second)
    assert (gpu.get(param) == -21).all() and opt.steps == 4


def test_a_step_on_another_gpus_stream_is_refused_and_leaves_no_copy_under_way(driver, monkeypatch):
    params, grads, refused, opt = tensors(5, 0), tensors(5), tensors(5, 100), optim.SGD(1)
    monkeypatch.setattr(driver, "foreign", {0x50})
    opt.step(params, grads)
    with pytest.raises(RuntimeError, match="another GPU"):
        opt.step(params, refused, stream=0x50)
    gc.collect()  # The next plan gets the same memory for its tables.
    for _ in range(2):
        opt.step(params, grads)
        driver.cuCtxSynchronize()  # That stream comes last.
    assert all((gpu.get(param) == -3).all() for param in params)


AT_EXIT = """
import atexit

@atexit.register  # Before any import, so that it runs after weakref's own handler.
def report():
    assert all(other.step(param, large).applied for _ in range(9))
    print(opt.steps, unread.grad_norm)

from fusestep import optim
from support import devices

driver = devices.emulated_driver()
param, small, large = (devices.Gpu().full(4, value) for value in (0, 1, 5))
opt, other = optim.SGD(clip_norm=1), optim.SGD(clip_norm=1)
unread = opt.step(param, small)
driver.cuCtxSynchronize()
"""


def test_an_unread_result_survives_until_the_last_exit_handler(driver):
    assert run(sys.executable, "-c", AT_EXIT).split() == ["1", "2.0"]


def test_pinned_memory_is_reused_whether_results_are_read_kept_or_dropped(driver):
    params, grads, kept = tensors(3), tensors(3, size=5, value=2), []
    for turn in range(60):
        if turn == 10:
            driver.calls.clear()
        opt = optim.SGD(clip_norm=1)
        opt.step(params, grads)  # Its result goes unread, with the optimizer.
        kept.append(opt.step(params[:1], grads[:1]))
        assert kept[-1].applied and kernels.grad_norm(grads) == pytest.approx(60**0.5)
    assert driver.calls["cuMemHostAlloc"] == 0
    assert all(result.grad_norm == pytest.approx(20**0.5) for result in kept)


def test_an_unread_result_survives_later_steps(driver):
    param, small, large = (gpu.full(4, value) for value in (0, 1, 5))
    unread, other = optim.SGD(clip_norm=1).step(param, small), optim.SGD(clip_norm=1)
    assert all(other.step(param, large).grad_norm == 10 for _ in range(100))
    assert unread.grad_norm == 2


def test_a_use_after_free_is_reported_with_the_tables(driver):
    param, grad = tensors(2)
    kernels.sgd(param, grad)
    driver.memory.free(grad.start)  # Behind the back of the queued launch.
    grad.release.detach()
    driver.cuCtxSynchronize()
    (report,) = driver.faults
    driver.faults.clear()
    assert "of a freed allocation of 20" in report and f"{param.start:x} {grad.start:x}" in report


def test_random_steps_agree_with_the_cpu(driver):
    for seed in range(3):
        soak.episode(driver, seed)


def test_reductions_do_not_depend_on_the_order_of_threads(driver, rng):
    grad = gpu.put(rng.normal(size=30_000))
    forwards = kernels.grad_norm(grad)
    driver.backwards = True
    assert kernels.grad_norm(grad) == forwards


@pytest.mark.parametrize(
    ("edit", "symptom"),
    [
        ((r"setp\.ge\.s64(?![\s\S]*setp\.ge\.s64)", "setp.gt.s64"), "out of bounds"),
        ((r"(and\.b64\s+%rd\d+, %rd\d+), 15;", r"\1, 0;"), "misaligned"),
        ((r"bar\.sync\s+0;", ""), "wrong"),
    ],
    ids=["tail-off-by-one", "no-alignment-test", "no-barrier"],
)
def test_planted_faults_are_caught(driver, monkeypatch, edit, symptom):
    def outcome():
        grads = [gpu.full(259, 1), gpu.put(np.ones(66, "f4")[1:])]
        try:
            kernels.sgd(grads, [gpu.full(259, 0), gpu.full(65, 0)])
            return "right" if kernels.grad_norm(grads) == 18 else "wrong"
        except RuntimeError:
            return driver.faults.pop(0)
        finally:
            driver.faults.clear()

    assert (sound := outcome()) == "right", sound
    monkeypatch.setattr(gpu.full(1, 0).device, "_functions", {})
    monkeypatch.setattr("fusestep.kernels.api.norm._idle_for_norms", [])
    monkeypatch.setattr(kernels.sgd.__globals__["call"].__self__, "_idle", [])
    monkeypatch.setattr(driver, "tamper", lambda ptx: re.sub(*edit, ptx))
    assert symptom in outcome()


FOREIGN_ARRAY = """
    import sys, types
    sys.modules.update(dict.fromkeys(sys.argv[1:]))
    interface = dict(shape=(1,), typestr="<f4", data=(4096, False), version=3)
    array = types.SimpleNamespace(__cuda_array_interface__=interface)
    try:
        optim.SGD().step({"w": array}, {"w": array})
    except ValueError as error:
        print(error)
"""


def test_without_the_extra():
    assert re.match("parameter 'w'.*`cuda` extra", python(FOREIGN_ARRAY, "cuda.bindings"))


def test_without_a_driver():
    pytest.importorskip("numba_cuda", reason="needs the `cuda-tools` extra")
    assert re.match("parameter 'w'.*driver", python(FOREIGN_ARRAY, CUDA_VISIBLE_DEVICES=""))
