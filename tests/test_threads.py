"""Python threads that step at once. On a free-threaded Python, these run with no GIL."""

import os

import pytest

from support.processes import python


@pytest.mark.parametrize(
    ("given", "expected"), [("1", 1), (" 3 ", 3), ("4,2", 4), ("0", None), ("", None), ("many", None)]
)
def test_the_default_thread_count_follows_omp_num_threads(given, expected):
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    assert int(python("print(kernels.get_num_threads())", OMP_NUM_THREADS=given)) == (expected or cores)


def test_threads_that_start_together_in_a_new_process():
    """They race to compile, learn types and start workers, and share a kernel function and an optimizer."""
    code = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        kernels.set_num_threads(4)
        shared, common, start = optim.SGD(1, momentum=0.5, clip_norm=1e9), np.zeros(3), threading.Barrier(6)

        def work(number):
            kind = type("Own", (np.ndarray,), {})
            own, big, opt = np.zeros(7).view(kind), np.zeros(300_000), optim.SGD(1, accumulate=2)
            start.wait()
            for step in range(400):
                kernels.sgd([own], [np.ones(7)], lr=number)
                opt.step({f"w{step // 40}": own}, {f"w{step // 40}": np.ones(7)})
                shared.step({"common": common}, {"common": np.ones(3)})
                if not step % 40:
                    kernels.sgd(big, np.ones(big.size), lr=1)
                    shared.state_dict()
            return (own == -400 * number - 200).all() and (big == -10).all()

        with ThreadPoolExecutor(6) as pool:
            print(all(pool.map(work, range(6))), shared.steps, common[0])
    """
    assert python(code).split() == ["True", "2400", "-4798.0"]
