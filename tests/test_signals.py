"""A signal, another thread or a fork finds only whole steps."""

import gc
import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

from fusestep import optim
from fusestep.kernels.compiler import cache
from support import resumable
from support.processes import python


def signal_at(point, action, within="fusestep."):
    """Runs `action` with SIGTERM sent before that line of fusestep's. False if it has fewer."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith(within):
            return None
        if event == "line" and next(lines) == point:
            signal.raise_signal(signal.SIGTERM)
        return trace

    gc.disable()  # Python ignores an exception in a finalizer, such as one of an earlier action's.
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
        gc.enable()
    return next(lines) > point


def finishes_on_another_thread(action):
    """It would wait for ever for a lock that this thread has left held."""
    finished = threading.Event()
    threading.Thread(target=lambda: (action(), finished.set()), daemon=True).start()
    return finished.wait(60)


@pytest.fixture
def on_sigterm():
    before = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize(
    "sampled", [True, pytest.param(False, marks=pytest.mark.integration)], ids=["sampled", "all"]
)
@pytest.mark.parametrize("interrupts", [False, True], ids=["saving", "interrupting"])
@pytest.mark.parametrize("kind", ["applied", "skipped", "unguarded", "two devices or rows"])
def test_a_signal_at_every_point_of_a_step(device, on_sigterm, kind, interrupts, sampled):
    def start():
        scale = None if kind == "unguarded" else optim.DynamicScale(4, interval=2)
        opt, params = optim.Adam(loss_scale=scale), {"a": device.full(3, 1), "b": device.full(3, 1)}
        grads = {"a": device.full(3, np.inf if kind == "skipped" else 1), "b": device.full(3, 2)}
        if kind == "two devices or rows":
            params["b"], grads["b"] = np.ones(3), optim.Rows([1], np.ones(1))
        opt.step(
            params,
            {
                "a": device.full(3, 1),
                "b": np.ones(3) if type(params["b"]) is np.ndarray else device.full(3, 1),
            },
        )
        cleared = [getattr(grad, "values", grad) for grad in grads.values()]

        def look():
            return resumable.fingerprint(device, opt, params), [device.get(grad).any() for grad in cleared]

        return lambda: opt.step(params, grads, zero_grads=True), look

    def handler(number, frame):
        if interrupts:
            raise KeyboardInterrupt
        seen.append(look())

    step, look = start()
    before, _, after = look(), step(), look()
    on_sigterm(handler)
    outcomes, point, finest = [], 0, 4 if device.is_gpu else 1  # The emulator is slow.
    stride = 12 if sampled else finest
    while True:
        (step, look), seen = start(), []
        if signal_at(point, step):
            outcomes += seen or [look()]
            assert outcomes[-1] in (before, after), point
            if look() == before:
                step()
            assert look() == after, point
        elif stride == finest:
            break
        else:  # Only the last few lines follow the update, so a sample goes back for them.
            point, stride = point - stride, finest
        point += stride
    assert before in outcomes and after in outcomes and len(outcomes) > 30
    assert finishes_on_another_thread(lambda: start()[0]())


def test_a_handler_may_use_the_device_at_any_point_of_allocating(device, on_sigterm):
    def handler(number, frame):
        opt.state_dict()
        raise KeyboardInterrupt

    def make_state():
        kept.append(optim.Adam())  # Python ignores an exception in a finalizer.
        kept[-1].step(param, grad)

    opt, kept, param, grad = optim.Adam(), [], device.full(3, 1), device.full(3, 1)
    opt.step(device.full(3, 1), grad)
    on_sigterm(handler)
    gc.collect()
    for point in itertools.count():
        if not signal_at(point, make_state, within="fusestep.kernels.backends."):
            break
    assert point > 10 and finishes_on_another_thread(make_state)


def test_ctrl_c_while_a_kernel_loads():
    code = """
        import signal, sys
        from fusestep.kernels.backends.cpu import compiler, loop

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts out ignoring it.

        def interrupt_at(point):
            def trace(frame, event, argument):
                in_llvm = frame.f_code.co_filename.endswith(("executionengine.py", "codegen.py"))
                if in_llvm and next(calls) == point:
                    signal.raise_signal(signal.SIGINT)
            return trace

        optim.SGD().step(np.ones(3), np.ones(3))
        for point in range(1000):
            compiler._loaded.clear()
            loop.update_loop.cache_clear()
            calls, param = iter(range(10**9)), np.ones(3)
            sys.settrace(interrupt_at(point))
            try:
                optim.SGD(1).step(param, np.ones(3))
                break
            except KeyboardInterrupt:
                sys.settrace(None)
                optim.SGD(1).step(param, np.ones(3))
                assert not param.any()
        print(point > 10, next(calls) <= point)
    """
    assert python(code).split() == ["True", "True"]


@pytest.mark.posix("fork")
def test_a_fork_while_another_thread_compiles(tmp_path):
    code = """
        import os, signal, threading
        from numba.core import event

        class Started(event.Listener):
            def on_start(self, event): started.set()
            def on_end(self, event): pass

        started = threading.Event()
        event.register("numba:compile", Started())
        thread = threading.Thread(target=kernels.sgd, args=(np.ones(3), np.ones(3)))
        thread.start()
        started.wait()
        if not os.fork():
            signal.alarm(60)
            kernels.sgd(param := np.ones(3, "f4"), np.ones(3, "f4"), lr=1)
            os._exit(int(param.any()))
        print(os.wait()[1])
    """
    assert python(code, FUSESTEP_CACHE_DIR=tmp_path).strip() == "0"


@pytest.mark.parametrize("member", ["steps", "loss_scale"])
def test_schedules_that_read_each_others_optimizer(device, member):
    def schedule(other):
        def rate(step):
            both_are_stepping.wait(20)
            return 0.1 * getattr(opts[other], member)

        return rate

    both_are_stepping = threading.Barrier(2)
    opts = [optim.SGD(schedule(other), clip_norm=1) for other in (1, 0)]
    runs = [
        lambda opt=opt: [opt.step(device.full(2, 1), device.full(2, 1)) for _ in range(5)] for opt in opts
    ]
    threads = [threading.Thread(target=run, daemon=True) for run in runs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert not any(thread.is_alive() for thread in threads) and [opt.steps for opt in opts] == [5, 5]


def test_the_cache_drops_what_has_long_been_unused(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSESTEP_CACHE_DIR", str(tmp_path))
    used, unused, new = (cache.key(name) for name in ("used", "unused", "new"))
    for name in (used, unused):
        cache.save(name, b"code")
    for name in (f"{unused}.{'0' * 32}", "notes.txt"):
        (tmp_path / name).touch()
    for file in tmp_path.iterdir():
        os.utime(file, (time.time() - 40 * 86_400,) * 2)
    assert cache.load(used) == b"code"
    cache._drop_unused.cache_clear()  # As in a new process.
    cache.save(new, b"code")
    assert set(os.listdir(tmp_path)) == {used, new, "notes.txt"}
