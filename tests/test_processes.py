"""Threads, forks, interrupts and the disk cache."""

import concurrent.futures
import os
import sys
from importlib import metadata

import numpy as np
import pytest

from fusestep import kernels, optim
from fusestep.kernels.backends.cpu.pool import POOL
from support.algorithms import every_case
from support.devices import Cpu
from support.processes import python, run
from support.runs import bits, shapes_for, take_steps

LARGE = 2**22


def test_any_number_of_threads_gives_the_same_bits(rng, set_threads):
    start = [
        rng.normal(size=shape).astype(dtype)
        for shape, dtype in (((900, 700), "f4"), (300_001, "bfloat16"), (77, "f8"))
    ]
    grads = [np.asfortranarray(rng.normal(size=array.shape)) for array in start]
    results = set()
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        opt, params = optim.AdamW(clip_norm=1, rounding="stochastic"), [array.copy() for array in start]
        norms = [opt.step(params, grads).grad_norm for _ in range(3)]
        results.add((*norms, *(param.tobytes() for param in params)))
    assert len(results) == 1 and kernels.get_num_threads() == 7
    assert sum(POOL.workers[number].lock != 0 for number in range(6)) == 6  # Each has started.


@pytest.mark.parametrize("shared", [False, True], ids=["an-optimizer-each", "one-optimizer"])
def test_python_threads(device, shared):
    size = 9000 if device.is_gpu else LARGE
    runs = [(optim.SGD(1, momentum=1), device.full(size, 0)) for _ in range(2 - shared)]
    grad = device.full(size, 1)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda run: run[0].step(run[1], grad), runs * 20))
    assert all((device.get(param) == -210).all() and opt.steps == 20 for opt, param in runs)


def test_fork_and_spawn(tmp_path):
    (tmp_path / "child.py").write_text(
        "import numpy as np\n"
        "def step(opt):\n"
        f"    param = np.zeros({LARGE}, 'f4')\n"
        "    opt.step(param, np.ones_like(param))\n"
        "    assert (param == -opt.steps).all()\n"
    )
    code = """
        import multiprocessing, child
        kernels.set_num_threads(2)
        opt = optim.SGD(1, momentum=1)
        child.step(opt)
        for method in {"fork", "spawn"}.intersection(multiprocessing.get_all_start_methods()):
            process = multiprocessing.get_context(method).Process(target=child.step, args=(opt,))
            process.start()
            process.join()
            print(process.exitcode)
    """
    assert python(code, cwd=tmp_path).split() == ["0"] * (2 if os.name == "posix" else 1)


@pytest.mark.posix("fork")
def test_a_fork_while_another_thread_steps():
    code = f"""
        import os, signal, threading
        opt, param, grad = optim.SGD(1), np.zeros({LARGE}, "f4"), np.ones({LARGE}, "f4")
        step = opt.bind(param, grad)
        step(), step()
        threading.Thread(target=lambda: [step() for _ in iter(int, 1)], daemon=True).start()
        for _ in range(5):
            if not os.fork():
                signal.alarm(20)
                step()
                os._exit(int((param != -opt.steps).any()))
            print(os.wait()[1])
    """
    assert python(code).split() == ["0"] * 5  # And the interpreter exits with a step under way.


@pytest.mark.posix("interval timers")
def test_ctrl_c_leaves_whole_counted_steps():
    code = f"""
        import signal, time
        kernels.set_num_threads(2)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        opt, param = optim.SGD(1, skip_nonfinite=True), np.zeros({LARGE}, "f4")
        grads = [np.ones_like(param), np.ones_like(param)]
        for grad in grads:
            opt.step(param, grad)
        for delay in np.linspace(1e-5, 5e-3, 60):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    opt.step(param, grads[opt.steps % 2])
            except KeyboardInterrupt:
                assert param[-1] == -opt.steps and (param == param[-1]).all()
        print(opt.steps > 2)
    """
    assert python(code).strip() == "True"


def test_the_package_imports_its_parts_at_first_use():
    code = "import fusestep, sys; print('numpy' in sys.modules, fusestep.optim.SGD(), fusestep.__version__)"
    assert run(sys.executable, "-c", code).strip() == f"False SGD(lr=0.001) {metadata.version('fusestep')}"


def test_importing_is_light():
    code = """
        import sys
        from fusestep.kernels.backends.cpu import compiler
        assert not compiler._loaded
        optim.Adam().step(np.ones(3, "f2"), np.ones(3, "f2"))
        heavy = {"torch", "cupy", "cuda", "numba.cuda", "mpi4py", "ml_dtypes", "safetensors"}
        print(sorted(heavy & set(sys.modules)))
    """
    assert python(code).strip() == "[]"


STEP = """
    from numba.core import event
    with event.install_recorder("numba:compile") as compiled:
        param = np.ones(3)
        kernels.sgd(param, np.ones(3), lr=0.25)
    print(param[0], bool(compiled.buffer))
"""


def test_many_processes_fill_one_cache_and_damage_heals(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: python(STEP, FUSESTEP_CACHE_DIR=tmp_path), range(4)))
    assert {output.split()[0] for output in outputs} == {"0.75"}
    assert python(STEP, FUSESTEP_CACHE_DIR=tmp_path).split() == ["0.75", "False"]
    for number, file in enumerate(tmp_path.iterdir()):
        content = file.read_bytes()
        file.write_bytes(
            content[: len(content) // 2] if number % 2 else content[:900] + bytes(99) + content[999:]
        )
    assert python(STEP, FUSESTEP_CACHE_DIR=tmp_path).split() == ["0.75", "True"]
    assert python(STEP, FUSESTEP_CACHE_DIR=tmp_path).split() == ["0.75", "False"]


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()  # Unlike permissions, this stops root too.
    assert python(STEP, FUSESTEP_CACHE_DIR=tmp_path / "file" / "cache").split() == ["0.75", "True"]


@pytest.mark.integration
def test_an_edit_anywhere_in_an_algorithm_takes_effect(tmp_path):
    code = """
        import helpers, settings
        from helpers import helper
        GAIN = np.float32({gain})
        def rule(param, grad, state, c):
            return param {sign} c[0] * GAIN * helper(grad){extra}, state
        @kernels.algorithm(lambda o, progress: (o.lr * {rate},), rule)
        def mine(param, grad, *, step=None, lr=1.0): ...
        param = np.zeros(3)
        mine(param, np.full(3, 2.0))
        print(param[0])
    """
    edits = {"gain": 1, "sign": "-", "rate": 1, "helper": "x", "extra": "", "setting": 1}
    for edit, expected in [
        ({}, -2),
        ({"gain": 3}, -6),
        ({"sign": "+"}, 6),
        ({"rate": 5}, 30),
        ({"helper": "x * x"}, 60),
        ({"extra": " * settings.SCALE"}, 60),
        ({"setting": 2}, 120),
        ({"extra": " * helpers.helper(helpers.settings.SCALE)"}, 240),
        ({"setting": 3}, 540),
    ]:
        edits |= edit
        (tmp_path / "helpers.py").write_text(
            f"import settings\ndef helper(x):\n    return {edits['helper']}\n"
        )
        (tmp_path / "settings.py").write_text(f"SCALE = {edits['setting']}.0\n")
        assert float(python(code.format(**edits), cwd=tmp_path, PYTHONDONTWRITEBYTECODE=1)) == expected


@every_case(takes_sums=True)
def test_sums_have_the_same_bits_on_any_number_of_threads(set_threads, algorithm, options):
    shapes = shapes_for(algorithm, (200, 2100), (3, 900, 70))

    def final(threads):
        set_threads(threads)
        return bits(Cpu(), *take_steps(Cpu(), algorithm.cls(**options), shapes, range(3)))

    assert final(1) == final(2) == final(5)
