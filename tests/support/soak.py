"""Random steps on the emulated GPU, each episode compared with the CPU. For 30 minutes:

PYTHONPATH=tests python -m support.soak 30
"""

import copy
import gc
import itertools
import sys
import time
import warnings

import ml_dtypes  # noqa: F401 (lets NumPy find "bfloat16" by name)
import numpy as np

from fusestep import kernels, optim

from . import devices

SHAPES = [(), (0,), (1,), (7,), (259,), (3, 5), (33, 17), (2, 3, 4), (8193,)]
STREAMS = [None, 1, 0x20, 0x30]


def laid_out(rng, array):
    if not array.ndim or not array.size:
        return array
    spread = np.repeat(array, 2, axis=-1)
    offset = np.append(array.ravel()[:1], array)[1:].reshape(array.shape)
    return [array, np.asfortranarray(array), spread[..., ::2], array[::-1].copy()[::-1], offset][
        rng.integers(5)
    ]


def episode(driver, seed):
    """SGD with powers of two, on small whole numbers: both devices are exact, so the bits must agree."""
    rng, threshold = np.random.default_rng(seed), gc.get_threshold()
    dtype, grad_dtype = [("f4", "f4"), ("f8", "f8"), ("f4", "bfloat16")][rng.integers(3)]
    guards = [{}, {"skip_nonfinite": True}, {"loss_scale": optim.DynamicScale(2, interval=4)}][
        rng.integers(3)
    ]
    features = {"accumulate": 2, "ema": 0.5, "bounds": (-9, 9)} if rng.random() < 0.3 else {}
    shapes = [SHAPES[k] for k in rng.integers(len(SHAPES), size=rng.integers(1, 12))]
    ordinals = rng.integers(2, size=len(shapes)) * (rng.random() < 0.2)
    driver.backwards = bool(rng.integers(2))

    def put(k, array):
        return array if array is None else devices.GpuArray(array, int(ordinals[k]), rng.choice(STREAMS))

    expected = {k: laid_out(rng, np.zeros(shape, dtype)) for k, shape in enumerate(shapes)}
    params = {k: put(k, array) for k, array in expected.items()}
    on_cpu, on_gpu = (optim.SGD(1, momentum=1, **guards, **features) for _ in range(2))
    verdicts, kept = [], []
    gc.set_threshold(int(rng.choice([5, 700])))  # Finalizers then run at many points.
    try:
        for _ in range(12):
            chosen = rng.permutation(len(shapes))[
                : None if features else rng.integers(1, len(shapes) + 1)
            ].tolist()
            grads = {k: laid_out(rng, np.array(rng.integers(-3, 4, shapes[k]), grad_dtype)) for k in chosen}
            if guards and rng.random() < 0.2:
                grads[chosen[0]][...] = np.inf
            grads |= dict.fromkeys(k for k in chosen if rng.random() < 0.2)
            given, zero_grads = {k: put(k, grad) for k, grad in grads.items()}, bool(rng.integers(2))
            given_cycle = [given]
            given_cycle.append(given_cycle)  # So that it is the collector that frees them.
            kept += [given] * (rng.random() < 0.5)
            on_cpu.lr = on_gpu.lr = 0.5 ** int(rng.integers(3))
            if rng.random() < 0.2:
                assert np.isclose(kernels.grad_norm([*given.values()]), kernels.grad_norm([*grads.values()]))
            verdicts.append(
                (
                    on_gpu.step({k: params[k] for k in chosen}, given, zero_grads),
                    on_cpu.step({k: expected[k] for k in chosen}, grads, zero_grads),
                )
            )
            if (event := rng.random()) < 0.1:
                on_gpu = copy.deepcopy(on_gpu)
            elif event < 0.2:
                on_cpu.reset(), on_gpu.reset()
        assert all(ours.applied == theirs.applied for ours, theirs in verdicts), seed
        np.testing.assert_equal({k: param.copy_to_host() for k, param in params.items()}, expected, str(seed))
    finally:
        gc.set_threshold(*threshold)
        assert not driver.faults, driver.faults[0]


if __name__ == "__main__":
    driver, end = devices.emulated_driver(), time.monotonic() + 60 * float(sys.argv[1])
    warnings.filterwarnings("ignore", "no parameter claims")  # Copies are stepped on subsets.
    for seed in itertools.count():
        episode(driver, seed)
        if time.monotonic() > end:
            break
    print(f"{seed + 1} episodes and {driver.calls['cuLaunchKernel']} launches, with no fault")
